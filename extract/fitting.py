"""From a survey to an automaton: the one that equals the model, or the one that it follows but for its flaws."""

from dataclasses import dataclass, replace
from typing import Any

from cachestate.automata.core import Core, Examples, find_core
from cachestate.automata.levelled.cover import Cover, Covers
from cachestate.automata.machine import Automaton
from cachestate.automata.paths import Paths
from cachestate.base.budget import Budget, generator
from cachestate.extractor.rates import affordable_length, round_size
from cachestate.extractor.survey import Survey
from cachestate.extractor.tree.growth import grow_core
from cachestate.question.fast.scout import Scout
from cachestate.question.labelling import label_prefixes, prefix_work
from cachestate.question.options import Options


@dataclass(frozen=True)
class Fitted:
    fit: str  # "exact" or "core"
    automaton: Automaton
    detailed: Automaton  # with the readout's own labels, before --accept made them yes or no
    cover: Cover  # says whether the range leaves any choice
    explains: bool  # False if even the best candidate explains little
    candidates: list[dict[str, Any]]

    @property
    def is_settled(self) -> bool:
        """Whether more words would be unlikely to give another automaton."""
        return self.fit == "core" and self.explains and self.cover.moves_fixed


def fit_automaton(scout: Scout, survey: Survey, options: Options, budget: Budget) -> Fitted:
    question = scout.exact.question
    covers = survey.covers if survey.proposal is None else Covers(survey.proposal)
    length = covers.behaviour.length
    if (options.fit or ("core" if survey.engine == "tree" and survey.proposal is None else "exact")) == "exact":
        detailed = cover = covers.at(length)
        if question.accept is not None:
            cover = Covers(covers.behaviour.renamed(question.shown)).at(length)
        return Fitted("exact", cover.automaton, detailed.automaton, cover, True, [])

    core = find_core(covers, options.max_states, question.sink, options.seed, budget)
    if length < affordable_length(scout.exact, length):
        core = _grown(scout, survey, core, options, budget)
    candidates = [
        {"states": machine.states, "exact_length": survey.behaviour.compare(machine).exact_length, "agreement": share}
        for machine, share in core.candidates
    ]
    machine = core.cover.automaton
    return Fitted("core", question.shown_automaton(machine), machine, core.cover, core.fits, candidates)


def _grown(scout: Scout, survey: Survey, core: Core, options: Options, budget: Budget) -> Core:
    """If the core fails on longer words, one grown from them replaces it, provided that it is exact on the survey."""

    def is_exact(machine: Automaton) -> bool:
        return survey.behaviour.compare(machine).exact_length == survey.length

    runner = scout.exact
    old, sink = core.cover.automaton, runner.question.sink
    if budget.is_spent() or not (core.fits or is_exact(old)):
        return core
    rng = generator(options.seed, "growing the core")
    length = affordable_length(runner, survey.length)
    words = Paths(old, length, sink).draw(round_size(runner, length), rng)
    budget.spend(prefix_work(runner, len(words), length))
    examples = Examples.of(label_prefixes(runner, words), sink)
    if core.fits and examples.explained_by(old):
        return core
    new = grow_core(scout, length, options.max_states, budget, rng)
    if new is None or None in new.labels or not is_exact(new):
        return core
    candidates = [*core.candidates, (new, examples.agreement(new))]
    return replace(core, cover=Cover(new, moves_fixed=False), fits=True, candidates=candidates)
