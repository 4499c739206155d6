"""Timing, peak memory, and tables."""

import multiprocessing
import resource
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import cachestate.api  # noqa: F401  (loaded once here, so that no job pays for it)
from cachestate.backends.construction import reference_backend
from cachestate.backends.reference import ReferenceBackend
from cachestate.models.transformer import Transformer
from cachestate.tasks.options import Options

ROOT = Path(__file__).resolve().parent.parent
PUBLISHED_VARIABLE = "CACHESTATE_PUBLISHED"  # passes the folder of --published on to the jobs


def isolated(job: Callable, *arguments: Any) -> tuple[Any, float]:
    """The job's result and the peak memory in MB of a process of its own, libraries included."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_with_peak, job, arguments).result()


def _with_peak(job: Callable, arguments: Sequence) -> tuple[Any, float]:
    return job(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def timed(job: Callable[[], Any], repeats: int = 1) -> tuple[Any, float]:
    """The result, and the best time of several runs. A run that takes over five seconds is not repeated."""
    best = float("inf")
    for _ in range(repeats):
        started = time.perf_counter()
        result = job()
        best = min(best, time.perf_counter() - started)
        if best > 5:
            break
    return result, best


def warm_up() -> None:
    """Loads the compiled loops, which counts as importing."""
    cachestate.api.extract(ROOT / "tests" / "data" / "model-v1.pt")


def backend_for(model: Transformer, **options: Any) -> ReferenceBackend:
    settings = Options(**options)
    return reference_backend(model if settings.vocab is None else model.with_vocab(settings.vocab), settings)


def header(*names: str) -> None:
    row(*names)
    row(*["---"] * len(names))


def row(*cells: object) -> None:
    shown = (f"{c:,.0f}" if c >= 100 else f"{c:.3g}" for c in cells if isinstance(c, float))
    print("|", " | ".join(next(shown) if isinstance(c, float) else str(c) for c in cells), "|", flush=True)
