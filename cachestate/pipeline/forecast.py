"""Tells the user of a slow language model in advance how many words can be run in the time allowed.

A *word* is an input, a string over a fixed alphabet. To run or *label* it is to compute the model's answer to it.
"""

from cachestate.backends.mixed_precision import MixedPrecisionBackend
from cachestate.pipeline.statement import counted
from cachestate.tasks.options import Options
from cachestate.util.budget import HEADROOM, WORK_PER_SECOND
from cachestate.util.progress import announce

SLOW_WORDS = 100_000  # a model is slow if fewer words than this can be run in the time allowed


def announce_speed(backend: MixedPrecisionBackend, options: Options, usual_seconds: float) -> None:
    """Print the model's speed, and the length up to which all words could be run in the time allowed.

    Nothing is printed unless `transformers` runs the model, it is slow, and that length is below the maximum word
    length.

    Args:
        backend: Runs the model, and estimates the *work* of labelling a word, in units of about one multiplication.
        options: The user's options. `options.seconds` is the time limit, if there is one.
        usual_seconds: The time that is planned for if there is no limit.
    """
    if backend.kind != "transformers":
        return
    seconds, symbols = options.seconds or usual_seconds, len(backend.task.alphabet)
    # Only the fraction `HEADROOM` of a time limit is planned for, so that a slower machine still finishes.
    work = seconds * WORK_PER_SECOND * (1 if options.seconds is None else HEADROOM)
    spent, words = 0.0, 0
    for length in range(backend.task.max_length + 1):
        if words >= SLOW_WORDS:
            return
        added = symbols**length * backend.labelling_work(length, is_enumerated=True)
        if length and spent + added > work:
            speed = float(f"{words * WORK_PER_SECOND / spent:.2g}")
            # `own` and `definitive` refer to the model as its user runs it. `is_timed` means that this was found to be
            # far slower than its size suggests.
            is_slow_in_half_precision = backend.own.dtype.itemsize == 2 and backend.definitive.cost.is_timed
            hint = ', and `dtype="float32"` is faster on this machine' * is_slow_in_half_precision
            announce(
                f"this model labels about {speed:,g} words a second, so {seconds:g} s would "
                f"run all words of up to {counted(length - 1, 'symbol')}; `seconds=` sets the time{hint}"
            )
            return
        spent, words = spent + added, words + symbols**length
