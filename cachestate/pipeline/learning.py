"""The learning step: from a model to an automaton, a probabilistic DFA (PDFA) or a weighted automaton.

The option `fit` chooses among them. Two fits use the model's *labels*, its discrete outputs on words: "exact" is the
smallest automaton that gives every observed label, and "core" is a smaller one that may disagree on a few words, which
are taken for the model's errors. Two use the next-symbol probabilities, on a *corpus* of words that the model
generates: "probabilistic" is a PDFA, and "hidden" is a weighted automaton.

Learning sees only the model, and never the machine that the user expects. A `Backend` computes the model's logits, and
its `task` has the alphabet and the way to read labels. `backend.exact` computes them without the shortcut of float32.

The `Schedule` gives each step's share of the budget, which counts time and *work* (in units of about a multiplication).
`budget.part` takes a share of both, and `budget.work_share` a share of the work alone.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from cachestate.automata.machine import Automaton, Weighted, as_automaton
from cachestate.automata.processes.beliefs import pdfa_to_moore
from cachestate.backends.backend import Backend
from cachestate.extractor.fitting import Fitted, fit_automaton
from cachestate.extractor.observations import Observations
from cachestate.extractor.probabilistic.corpus import Corpus
from cachestate.extractor.probabilistic.hankel import Spectrum, spectrum_of
from cachestate.extractor.probabilistic.pdfa import learn_pdfa
from cachestate.extractor.probabilistic.spectral import fit_weighted_automaton
from cachestate.pipeline.engines import observe
from cachestate.proof.cases import can_bound
from cachestate.tasks.options import PROBABILISTIC_FITS, Options
from cachestate.util.budget import WORK_PER_SECOND, Budget, OutOfTime, generator
from cachestate.verification.schedule import Schedule

# A PDFA treats a symbol whose probability is below a threshold as impossible. These limit what the default threshold
# removes, as fractions of the tolerance (the total variation within which two distributions count as equal).
MAX_PRUNED = 0.2  # the probability removed from one state's next-symbol distribution
MAX_DROPPED = 0.5  # the total probability of the words, up to the greatest length, that are ruled out


@dataclass(frozen=True, kw_only=True)
class Learned:
    """What a learner has found. The fields from `growth` on are set by only some learners."""

    fit: str  # "exact", "core", "probabilistic" or "hidden"; or "none" for a run that only observes the model
    machine: Automaton | Weighted | None = None
    is_adequate: bool = True  # False if the learner itself found that no small machine explains the model
    is_cut_short: bool = False  # the clock or Ctrl-C ended learning before there was a machine
    growth: list[int] = field(default_factory=list)  # [length] the number of states needed for words up to that length
    observations: Observations | None = None  # the model's labels for all words up to some length
    fitted: Fitted | None = None  # the automaton for those labels, and how well they determine it
    spectrum: Spectrum | None = None  # the singular value decomposition of the Hankel matrix
    rank: int | None = None  # the number of singular values before their sharpest drop


def learn(backend: Backend, options: Options, schedule: Schedule, budget: Budget, expected: int = 0) -> Learned:
    """Run the learner that the options ask for.

    `expected` is the number of the user's automata that will be verified afterwards, from the same budget.
    """
    if options.fit not in PROBABILISTIC_FITS:
        return _learn_from_labels(backend, options, schedule, budget, expected)
    with suppress(OutOfTime):
        return (learn_weighted if options.fit == "hidden" else _learn_pdfa)(backend.exact, options, schedule, budget)
    return Learned(fit=str(options.fit), is_cut_short=True)


def _learn_from_labels(
    backend: Backend, options: Options, schedule: Schedule, budget: Budget, expected: int
) -> Learned:
    """Observe the labels of all short words and fit an automaton. Go on to longer words while it may yet change."""
    # `tree_share` is the share of the budget for running the model on every word, along a prefix tree. It is smaller if
    # the user wants a proof (`certify`) that can be made by bounding the logits. Each of the `expected` automata adds
    # to the total budget, so the share is scaled down to leave that addition for verifying them.
    is_for_bounds = options.certify and can_bound(backend.exact)
    tree_share = schedule.tree_share_before_bounds if is_for_bounds else schedule.tree_share
    tree_share *= schedule.total_seconds(options.certify) / schedule.total_seconds(options.certify, expected)
    for observations in observe(backend, options, schedule, budget, tree_share):
        # For the active learner, which looks for states that only longer words reach.
        growing = budget.part(schedule.growth_share).within(work=schedule.growth_seconds * WORK_PER_SECOND)
        fitted = fit_automaton(backend, observations, options, growing)
        if fitted.is_settled or not schedule.deepens_tree:  # longer words are unlikely to matter, or are not wanted
            break
    machine = fitted.automaton
    if emissions := backend.task.emissions:  # each label stands for a next-symbol distribution
        machine = replace(
            machine, emissions={label: row for label, row in emissions.items() if label in machine.labels}
        )
    return Learned(
        fit=fitted.fit,
        machine=machine,
        is_adequate=fitted.explains,  # False if it disagrees with the model on too many words
        growth=observations.covers.growth,  # the size of the minimal cover automaton for each length
        observations=observations,
        fitted=fitted,
    )


def find_spectrum(
    backend: Backend, options: Options, schedule: Schedule, budget: Budget
) -> tuple[Corpus, Spectrum | None]:
    """Generate words from the model, and compute the singular values of its Hankel matrix on them.

    Raises:
        OutOfTime: If the clock runs out.
    """
    corpus = _corpus(backend, options.threshold or 0, options.seed, budget.work_share(schedule.corpus_share))
    rng = generator(options.seed, "the spectrum")
    return corpus, spectrum_of(backend, corpus, budget.work_share(schedule.hankel_share), rng)


def learn_weighted(backend: Backend, options: Options, schedule: Schedule, budget: Budget) -> Learned:
    """Learn a weighted automaton by the spectral method. Raises `OutOfTime` if there is no time for the spectrum."""
    corpus, spectrum = find_spectrum(backend, options, schedule, budget)
    if spectrum is None or (rank := spectrum.rank(options.tolerance)) is None:
        return Learned(fit="hidden", spectrum=spectrum)
    rng, fitting = generator(options.seed, "hidden states"), budget.part(schedule.fitting_share)
    machine = fit_weighted_automaton(backend.task.alphabet, spectrum, rank, corpus, options.tolerance, fitting, rng)
    return Learned(fit="hidden", machine=machine, is_cut_short=machine is None, spectrum=spectrum, rank=rank)


def _learn_pdfa(backend: Backend, options: Options, schedule: Schedule, budget: Budget) -> Learned:
    """Learn a probabilistic deterministic finite automaton by state merging, on words that the model generates."""
    task, generating = backend.task, budget.work_share(schedule.corpus_share)
    if options.threshold is None:
        threshold = MAX_PRUNED * options.tolerance / len(task.alphabet)
        corpus = _corpus(backend, threshold, options.seed, generating, MAX_DROPPED * options.tolerance)
    else:
        corpus = _corpus(backend, options.threshold, options.seed, generating)
    rng, fitting = generator(options.seed, "merging"), budget.part(schedule.fitting_share)
    merged = learn_pdfa(backend, corpus, options.tolerance, options.max_states, fitting, rng)
    machine = as_automaton(pdfa_to_moore(merged.pdfa, task.has_empty_word))
    # `is_closed` is False if new states were still appearing when the learner reached a limit.
    return Learned(fit="probabilistic", machine=machine, is_adequate=merged.is_closed, growth=merged.growth)


def _corpus(backend: Backend, threshold: float, seed: int, budget: Budget, max_dropped: float = 1.0) -> Corpus:
    """Generate words from the model. A symbol with a probability below `threshold` counts as impossible."""
    return Corpus.drawn(backend, threshold, budget, generator(seed, "the corpus"), max_dropped)
