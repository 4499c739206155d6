"""A run of `--fit probabilistic` or `--fit hidden`: draw the model's own words, fit a machine, and measure it."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from cachestate.automata.compare import opened
from cachestate.automata.machine import Automaton, Weighted, as_automaton
from cachestate.automata.processes.beliefs import automaton_of
from cachestate.automata.processes.operators import Believer
from cachestate.automata.processes.process import Chain
from cachestate.base.budget import Budget, Late, generator
from cachestate.base.interrupts import ASKED
from cachestate.extractor.futures.corpus import Corpus
from cachestate.extractor.futures.distance import Distance, Measured, measure
from cachestate.extractor.futures.gaps import Pair
from cachestate.extractor.futures.hidden import hidden_machine
from cachestate.extractor.futures.merging import merge_futures
from cachestate.extractor.futures.spectrum import Spectrum, spectrum_of
from cachestate.question.evidence import Standing, weigh
from cachestate.question.fast.scout import Scout
from cachestate.question.options import Options
from cachestate.question.runner import Runner

# Each is a share of what the stages before it have left.
CORPUS_SHARE = 0.1
SPECTRUM_SHARE = 0.22
FITTING_SHARE = 0.55
MEASURING_SHARE = 0.4  # each further length costs as much as all before it, and samples are nearly as good
PRUNED_SHARE = 0.2  # of the tolerance is the most that the default threshold can take from a state's emissions
DROPPED_SHARE = 0.5  # of the tolerance is the most that it can take from the probability of the words in range


@dataclass(frozen=True)
class FuturesRun:
    scout: Scout
    options: Options
    machine: Automaton | Weighted | None = None  # None if there is no rank, or the budget ended before any was found
    measured: Measured | None = None
    growth: list[int] = field(default_factory=list)  # of a probabilistic automaton
    is_closed: bool = True  # False if that was still getting new states
    spectrum: Spectrum | None = None
    is_cut_short: bool = False  # the clock or Ctrl-C ended it before there was a machine
    was_interrupted: bool = False

    engine = "futures"
    min_margin = float("inf")  # there are no labels

    @property
    def runner(self) -> Runner:
        return self.scout.exact

    @property
    def rank(self) -> int | None:
        return self.spectrum.rank(self.options.tolerance) if self.spectrum else None

    @property
    def distance(self) -> Distance | None:
        return self.measured.distance if self.measured else None

    @property
    def standing(self) -> Standing:
        return self.measured.standing if self.measured else weigh([], self.runner.question.length)

    @property
    def fits(self) -> bool:
        """At most a share t of the model's words may be further than t from the machine, for the tolerance t."""
        return self.is_closed and self.distance is not None and self.distance.beyond_tolerance <= self.options.tolerance

    @property
    def covered_length(self) -> int:
        return self.standing.compared_length

    @property
    def stopped(self) -> str | None:
        if self.covered_length == self.runner.question.length or not (self.measured or self.is_cut_short):
            return None
        return "interrupt" if self.was_interrupted else "seconds"


def run_futures(scout: Scout, options: Options, budget: Budget) -> FuturesRun:
    run = FuturesRun(scout, options, is_cut_short=True)
    with suppress(Late):
        run = (fit_hidden if options.fit == "hidden" else _fit_probabilistic)(scout, options, budget)
    if run.machine is not None:
        run = replace(run, measured=measure_own(scout, run.machine, options, budget.part(MEASURING_SHARE)))
    return replace(run, was_interrupted=ASKED.is_set())


def measure_own(scout: Scout, machine: Automaton | Weighted, options: Options, budget: Budget) -> Measured:
    """An extracted automaton may have a label on its start that the model never gave."""
    if isinstance(machine, Automaton) and not scout.exact.question.has_empty:
        machine = opened(machine)
    return measure_against(scout, machine, options, budget)


def measure_against(scout: Scout, machine: Automaton | Weighted, options: Options, budget: Budget) -> Measured:
    process = Believer(machine) if isinstance(machine, Weighted) else Chain.of(machine)
    pair = Pair(scout, process, options.threshold or 0, options.tolerance)
    return measure(pair, budget, generator(options.seed, "measuring"))


def find_spectrum(runner: Runner, options: Options, budget: Budget) -> tuple[Corpus, Spectrum | None]:
    """Raises `Late` if the clock runs out."""
    corpus = _corpus(runner, options.threshold or 0, options, budget)
    rng = generator(options.seed, "the spectrum")
    return corpus, spectrum_of(runner, corpus, budget.vital_part(SPECTRUM_SHARE), rng)


def fit_hidden(scout: Scout, options: Options, budget: Budget) -> FuturesRun:
    """Not yet measured. Raises `Late` if the clock runs out before there is a spectrum."""
    corpus, spectrum = find_spectrum(scout.exact, options, budget)
    run = FuturesRun(scout, options, spectrum=spectrum)
    if spectrum is None or run.rank is None:
        return run
    alphabet, rng = scout.exact.question.alphabet, generator(options.seed, "hidden states")
    machine = hidden_machine(alphabet, spectrum, run.rank, corpus, options.tolerance, budget.part(FITTING_SHARE), rng)
    return replace(run, machine=machine, is_cut_short=machine is None)


def _fit_probabilistic(scout: Scout, options: Options, budget: Budget) -> FuturesRun:
    runner, question = scout.exact, scout.exact.question
    if options.threshold is None:
        usual = PRUNED_SHARE * options.tolerance / len(question.alphabet)
        corpus = _corpus(runner, usual, options, budget, DROPPED_SHARE * options.tolerance)
    else:
        corpus = _corpus(runner, options.threshold, options, budget)
    rng = generator(options.seed, "merging")
    merged = merge_futures(runner, corpus, options.tolerance, options.max_states, budget.part(FITTING_SHARE), rng)
    automaton = as_automaton(automaton_of(merged.chain, question.has_empty))
    return FuturesRun(scout, options, automaton, growth=merged.growth, is_closed=merged.is_closed)


def _corpus(runner: Runner, threshold: float, options: Options, budget: Budget, most_dropped: float = 1.0) -> Corpus:
    rng = generator(options.seed, "the corpus")
    return Corpus.drawn(runner, threshold, budget.vital_part(CORPUS_SHARE), rng, most_dropped)
