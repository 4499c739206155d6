"""From a survey to an automaton: the one that equals the model, or the one that it follows but for its flaws."""

from dataclasses import dataclass, replace
from typing import Any

from cachestate.automata.core import Core, Examples, find_core
from cachestate.automata.layered.cover import Cover, Covers
from cachestate.automata.machine import Automaton
from cachestate.automata.paths import Paths
from cachestate.backends.backend import Backend
from cachestate.backends.labels import label_prefixes
from cachestate.extractor.observation_table import grow_core
from cachestate.extractor.observations import Observations
from cachestate.tasks.options import Options
from cachestate.util.budget import Budget, generator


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


def fit_automaton(backend: Backend, observations: Observations, options: Options, budget: Budget) -> Fitted:
    task = backend.task
    covers = observations.covers if observations.proposal is None else Covers(observations.proposal)
    length = covers.behaviour.length
    if (
        options.fit or ("core" if observations.engine == "tree" and observations.proposal is None else "exact")
    ) == "exact":
        detailed = cover = covers.at(length)
        if task.accept is not None:
            cover = Covers(covers.behaviour.renamed(task.shown)).at(length)
        return Fitted("exact", cover.automaton, detailed.automaton, cover, True, [])

    core = find_core(covers, options.max_states, task.sink, options.seed, budget)
    if length < backend.exact.affordable_length(length):
        core = _grown(backend, observations, core, options, budget)
    candidates = [
        {
            "states": machine.states,
            "exact_length": observations.behaviour.compare(machine).exact_length,
            "agreement": share,
        }
        for machine, share in core.candidates
    ]
    machine = core.cover.automaton
    return Fitted("core", task.shown_automaton(machine), machine, core.cover, core.fits, candidates)


def _grown(backend: Backend, observations: Observations, core: Core, options: Options, budget: Budget) -> Core:
    """If the core fails on longer words, one grown from them replaces it, provided that it is exact on the survey."""

    def is_exact(machine: Automaton) -> bool:
        return observations.behaviour.compare(machine).exact_length == observations.length

    exact = backend.exact
    old, sink = core.cover.automaton, exact.task.sink
    if budget.is_spent() or not (core.fits or is_exact(old)):
        return core
    rng = generator(options.seed, "growing the core")
    length = exact.affordable_length(observations.length)
    words = Paths(old, length, sink).draw(exact.round_size(length), rng)
    examples = Examples.of(label_prefixes(exact, words, budget), sink)
    if core.fits and examples.explained_by(old):
        return core
    new = grow_core(backend, length, options.max_states, budget, rng)
    if new is None or None in new.labels or not is_exact(new):
        return core
    candidates = [*core.candidates, (new, examples.agreement(new))]
    return replace(core, cover=Cover(new, moves_fixed=False), fits=True, candidates=candidates)
