"""Diagnoses why no small machine fits a model, and advises what to run next.

The evidence is the *growth*, the number of states that the words up to each length need, and the rank of the Hankel
matrix of the model's probabilities. The option `fit` chooses the machine to learn: "hidden" is a weighted automaton
from spectral learning, "probabilistic" is a probabilistic deterministic finite automaton (PDFA), and the others are
automata that are fitted to the model's labels (its answer on each word). A `Backend` computes the model's logits, and
its `Task` holds the alphabet and the greatest length of a word.
"""

from contextlib import suppress
from dataclasses import dataclass

from cachestate.backends.backend import Backend
from cachestate.backends.generation import is_language_model
from cachestate.extractor.probabilistic.corpus import min_corpus_work
from cachestate.pipeline.learning import Learned, find_spectrum
from cachestate.tasks.options import Options
from cachestate.tasks.task import Task
from cachestate.util.budget import WORK_PER_SECOND, Budget, OutOfTime
from cachestate.util.errors import LimitError
from cachestate.verification.schedule import Schedule

LOW_RANK, SHORT_RANGE, NO_STRUCTURE, OUT_OF_BUDGET = "low rank", "short range", "no structure", "out of budget"
# The budget for seeking a low rank, in units of about one multiplication. The Hankel matrix takes under a third of it.
RANK_WORK = 12 * WORK_PER_SECOND
MIN_LENGTH, MIN_WORDS = 4, 256  # the least length, and the fewest words of that length, for a pattern to show
# Growth is slow if doubling the length multiplies the states by at most this. A machine with two counters is at this
# limit, and one that memorises every word is far above it.
SLOW_GROWTH = 4


@dataclass(frozen=True)
class Diagnosis:
    """Why no small machine fits. The fields are those of `diagnosis` in the JSON report.

    Attributes:
        case: "low rank" (a weighted automaton should fit), "short range" (the words were too short to show
            whether the states are finitely many), "no structure" (neither of those), or "out of budget" (the run ended
            before there was a machine).
        rank: The rank of the model's Hankel matrix, if a low one was found.
        advice: What was seen, and which option to try next.
    """

    case: str
    rank: int | None
    advice: str


def diagnose(backend: Backend, learned: Learned, options: Options, schedule: Schedule, budget: Budget) -> Diagnosis:
    """Tell from the growth of the number of states, and from the rank of the Hankel matrix, why no machine fits."""
    task, by_labels = backend.task, learned.fitted is not None  # only an automaton for labels sets `fitted`
    if learned.is_cut_short:
        return Diagnosis(OUT_OF_BUDGET, learned.rank, "the run ended before there was a machine; raise `seconds=`")
    if learned.fit == "hidden":
        return _diagnose_spectral(task, learned.rank, options)
    is_sought, rank = _rank(backend, options, schedule, budget.within(work=RANK_WORK))
    if rank is not None:
        advice = f'the number of states keeps growing, but the probabilities have rank {rank}: run `fit="hidden"`'
        return Diagnosis(LOW_RANK, rank, advice)

    untried = '; `fit="hidden"` looks for a low rank' * (is_language_model(task) and not is_sought)
    growth, length = learned.growth, len(learned.growth) - 1
    # For a PDFA, `is_adequate` means that the number of states stopped growing. If it still does not fit, then it
    # merged prefixes that predict the next symbol alike but differ later ("drift apart" below).
    is_growing = by_labels or not learned.is_adequate
    if _is_too_short(task, length) or (is_growing and growth[-1] <= SLOW_GROWTH * growth[length // 2]):
        why = f"words of up to {length} symbols are too short to tell whether the number of states is finite"
        return Diagnosis(SHORT_RANGE, None, f"{why}: {_to_lengthen(task, length, options)}{untried}")
    what = (
        "the number of states multiplies with the length" if is_growing else "prefixes that predict alike drift apart"
    )
    what += ", and the probabilities have no low rank" * is_sought
    then = '`fit="exact"` gives the automaton that equals the model' if by_labels else "a wider `tolerance=` may help"
    return Diagnosis(NO_STRUCTURE, None, f"no structure shows: {what}; {then}{untried}")


def _rank(backend: Backend, options: Options, schedule: Schedule, budget: Budget) -> tuple[bool, int | None]:
    """Return whether a low rank was sought, and the rank if one was found.

    It is sought only for a language model, and only if the budget pays for the smallest useful sample of its words.
    """
    if is_language_model(backend.task) and min_corpus_work(backend) < budget.work:
        with suppress(OutOfTime, LimitError):
            _, spectrum = find_spectrum(backend, options, schedule, budget)  # the Hankel matrix's singular values
            if spectrum is not None:
                return True, spectrum.rank(options.tolerance)
    return False, None


def _diagnose_spectral(task: Task, rank: int | None, options: Options) -> Diagnosis:
    """Diagnose a model for which spectral learning gave no machine that fits."""
    if _is_too_short(task, length := task.max_length):
        advice = f"words of up to {length} symbols show too little: {_to_lengthen(task, length, options)}"
        return Diagnosis(SHORT_RANGE, rank, advice)
    what = "the singular values have no gap" if rank is None else f"rank {rank} leaves too much out"
    return Diagnosis(NO_STRUCTURE, rank, f'no linear structure shows: {what}; `fit="probabilistic"` allows more states')


def _is_too_short(task: Task, length: int) -> bool:
    return length < MIN_LENGTH or len(task.alphabet) ** length < MIN_WORDS


def _to_lengthen(task: Task, length: int, options: Options) -> str:
    """Return advice on how to get past words of that length."""
    if length < task.max_length:
        return "raise `seconds=`" + " or `max_states=`" * (options.fit == "probabilistic")
    return "it takes a model with more positions" if options.max_length is None else "raise `max_length=`"
