"""Why no small machine fits a model, and what to run next."""

from contextlib import suppress
from dataclasses import dataclass

from cachestate.base.budget import WORK_PER_SECOND, Budget, Late
from cachestate.base.errors import LimitError
from cachestate.extractor.futures.corpus import least_work
from cachestate.futures_run import FuturesRun, find_spectrum
from cachestate.question.predicting import is_language_model
from cachestate.run import Run

LOW_RANK, SHORT_RANGE, NO_STRUCTURE, OUT_OF_BUDGET = "low rank", "short range", "no structure", "out of budget"
RANK_WORK = 12 * WORK_PER_SECOND  # of which a spectrum takes under a third
FEWEST_SYMBOLS, FEWEST_WORDS = 4, 256  # in the longest words, and of those, for any pattern to show
SLOW_GROWTH = 4  # times the states at twice the length: two counters grow so, and a table of words far faster


@dataclass(frozen=True)
class Diagnosis:
    """The fields are those of the report's `diagnosis`."""

    case: str
    rank: int | None
    advice: str


def diagnose(run: Run | FuturesRun, budget: Budget) -> Diagnosis:
    if isinstance(run, FuturesRun) and run.is_cut_short:
        return Diagnosis(OUT_OF_BUDGET, run.rank, "the run ended before there was a machine; raise --seconds")
    if isinstance(run, FuturesRun) and run.options.fit == "hidden":
        return _without_a_rank(run)
    is_sought, rank = _rank(run, budget.within(work=RANK_WORK))
    if rank is not None:
        return Diagnosis(
            LOW_RANK, rank, f"the states keep growing, but the probabilities have rank {rank}: run --fit hidden"
        )

    untried = "; --fit hidden looks for a low rank" * (is_language_model(run.runner.question) and not is_sought)
    growth, length = run.growth, len(run.growth) - 1
    is_growing = isinstance(run, Run) or not run.is_closed
    if _is_too_short(run, length) or (is_growing and growth[-1] <= SLOW_GROWTH * growth[length // 2]):
        why = f"words of up to {length} symbols are too short to tell whether the states end"
        return Diagnosis(SHORT_RANGE, None, f"{why}: {_to_lengthen(run, length)}{untried}")
    what = "the states multiply with the length" if is_growing else "words with like futures do not stay alike"
    then = "--fit exact gives the automaton that equals it" if isinstance(run, Run) else "a wider --tolerance may do"
    return Diagnosis(
        NO_STRUCTURE, None, f"no structure shows: {what}{', and no rank is low' * is_sought}; {then}{untried}"
    )


def _rank(run: Run | FuturesRun, budget: Budget) -> tuple[bool, int | None]:
    """Whether one was sought, and which was found."""
    if is_language_model(run.runner.question) and least_work(run.runner) < budget.work:
        with suppress(Late, LimitError):
            if (spectrum := find_spectrum(run.runner, run.options, budget)[1]) is not None:
                return True, spectrum.rank(run.options.tolerance)
    return False, None


def _without_a_rank(run: FuturesRun) -> Diagnosis:
    length = run.runner.question.length
    if _is_too_short(run, length):
        return Diagnosis(
            SHORT_RANGE, run.rank, f"words of up to {length} symbols show too little: {_to_lengthen(run, length)}"
        )
    what = "the singular values have no gap" if run.rank is None else f"rank {run.rank} leaves too much out"
    return Diagnosis(
        NO_STRUCTURE, run.rank, f"no linear structure shows: {what}; --fit probabilistic takes more states"
    )


def _is_too_short(run: Run | FuturesRun, length: int) -> bool:
    return length < FEWEST_SYMBOLS or len(run.runner.question.alphabet) ** length < FEWEST_WORDS


def _to_lengthen(run: Run | FuturesRun, length: int) -> str:
    if length < run.runner.question.length:
        return "raise --seconds" + " or --max-states" * isinstance(run, FuturesRun)
    return "it takes a model with more positions" if run.options.max_length is None else "raise --max-length"
