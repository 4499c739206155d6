"""Tells the user of a slow model, before the run begins, what its time will buy."""

from cachestate.backends.mixed_precision import MixedPrecisionBackend
from cachestate.pipeline.statement import counted
from cachestate.tasks.options import Options
from cachestate.util.budget import HEADROOM, WORK_PER_SECOND
from cachestate.util.progress import announce

SLOW_WORDS = 100_000  # a model is slow if the whole budget pays for fewer words than this


def announce_speed(backend: MixedPrecisionBackend, options: Options, usual_seconds: float) -> None:
    """Say up to which length the budget could run every word, if the model is slow and that is short of its range."""
    if backend.kind != "transformers":
        return
    seconds, symbols = options.seconds or usual_seconds, len(backend.task.alphabet)
    work = seconds * WORK_PER_SECOND * (1 if options.seconds is None else HEADROOM)
    spent, words = 0.0, 0
    for length in range(backend.task.max_length + 1):
        if words >= SLOW_WORDS:
            return
        added = symbols**length * backend.labelling_work(length, is_enumerated=True)
        if length and spent + added > work:
            speed = float(f"{words * WORK_PER_SECOND / spent:.2g}")
            is_half_slow = backend.own.dtype.itemsize == 2 and backend.definitive.cost.is_timed
            hint = ', and `dtype="float32"` is faster on this machine' * is_half_slow
            announce(
                f"this model labels about {speed:,g} words a second, so {seconds:g} s would "
                f"run all words of up to {counted(length - 1, 'symbol')}; `seconds=` sets the time{hint}"
            )
            return
        spent, words = spent + added, words + symbols**length
