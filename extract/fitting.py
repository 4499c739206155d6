"""Fitting an automaton to the model's labels for all words up to a length.

The "exact" fit is the minimal cover automaton: the fewest states that reproduce every observed label. The "core" fit is
the small automaton that the model follows apart from its errors, chosen by minimum description length.

Those labels are the *observations*. A `behaviour` is a table of them, and `Covers` gives its cover automaton at each
length. The *backend* runs the model, and `backend.exact`, which is unrelated to the exact fit, does so at full
precision. Its `task` says how logits become labels, and `task.sink` is the label of the rejecting sink, if there is
one. If `task.accept` is set, the user sees each label reduced to accept or reject, which `task.user_label` does.
"""

from dataclasses import dataclass, replace
from typing import Any

from cachestate.automata.core import Core, Examples, find_core
from cachestate.automata.layered.cover import Cover, Covers
from cachestate.automata.machine import Automaton
from cachestate.automata.paths import PathSampler
from cachestate.backends.backend import Backend
from cachestate.backends.labels import label_prefixes
from cachestate.extractor.observation_table import grow_core
from cachestate.extractor.observations import Observations
from cachestate.tasks.options import Options
from cachestate.util.budget import Budget, generator


@dataclass(frozen=True)
class Fitted:
    """A fitted automaton, and how well the observations determine it."""

    fit: str  # "exact" or "core"
    automaton: Automaton  # with the labels that the user sees
    detailed: Automaton  # with the labels as they are read from the logits, before any reduction
    cover: Cover  # an automaton with `moves_fixed`: whether the observed words determine its transitions uniquely
    explains: bool  # `Core.fits`: False if even the best candidate for the core errs too often, or only memorises
    # For each candidate for the core: its number of "states", the "exact_length" up to which it gives every word the
    # model's label, and its rate of "agreement" on sampled words.
    candidates: list[dict[str, Any]]
    is_fallback: bool = False  # whether the core holds only on short words, so that longer ones may show a larger one

    @property
    def is_settled(self) -> bool:
        """Whether observing more words would be unlikely to give a different automaton."""
        return self.fit == "core" and self.explains and self.cover.moves_fixed and not self.is_fallback


def fit_automaton(backend: Backend, observations: Observations, options: Options, budget: Budget) -> Fitted:
    """Fit an automaton to the observations, or to their `proposal` (unproved labels for longer words) if any.

    Unless `options.fit` says otherwise, labels from the cascade (extraction by merging key-value caches) get the exact
    fit, and labels from running every word (the "tree" engine) get the core. A proposal counts as the cascade's.
    """
    task = backend.task
    covers = observations.covers if observations.proposal is None else Covers(observations.proposal)
    length = covers.behaviour.length
    default_fit = "core" if observations.engine == "tree" and observations.proposal is None else "exact"
    if (options.fit or default_fit) == "exact":
        detailed = cover = covers.at(length)
        if task.accept is not None:
            cover = Covers(covers.behaviour.renamed(task.user_label)).at(length)
        return Fitted("exact", cover.automaton, detailed.automaton, cover, explains=True, candidates=[])

    core = find_core(covers, options.max_states, task.sink, options.seed, budget)
    if length < backend.exact.affordable_length(length):  # longer words are still cheap enough to sample
        core = _refine_core(backend, observations, core, options, budget)
    candidates = [
        {
            "states": machine.states,
            "exact_length": observations.behaviour.compare(machine).exact_length,
            "agreement": agreement,
        }
        for machine, agreement in core.candidates
    ]
    machine = core.cover.automaton
    return Fitted("core", task.with_user_labels(machine), machine, core.cover, core.fits, candidates, core.is_fallback)


def _refine_core(backend: Backend, observations: Observations, core: Core, options: Options, budget: Budget) -> Core:
    """Test the core on longer sampled words, and try active learning if it fails there.

    The actively learned automaton replaces the core only if it agrees with all observations.
    """

    def matches_observations(machine: Automaton) -> bool:
        return observations.behaviour.compare(machine).exact_length == observations.length

    exact_backend = backend.exact
    old, sink = core.cover.automaton, exact_backend.task.sink
    if budget.is_spent() or core.is_fallback or not (core.fits or matches_observations(old)):
        return core
    rng = generator(options.seed, "growing the core")
    length = exact_backend.affordable_length(observations.length)
    # `round_size` words, one batch, are drawn uniformly outside the sink. The `Examples` are their distinct prefixes.
    words = PathSampler(old, length, sink).draw(exact_backend.round_size(length), rng)
    examples = Examples.of(label_prefixes(exact_backend, words, budget), sink)
    if core.fits and examples.explained_by(old):  # few disagreements on the observed words, and on the longer ones
        return core
    new = grow_core(backend, length, options.max_states, budget, rng)  # by Angluin's L* algorithm
    if new is None or None in new.labels or not matches_observations(new):  # a label of None marks an unlabelled state
        return core
    candidates = [*core.candidates, (new, examples.agreement(new))]
    return replace(core, cover=Cover(new, moves_fixed=False), fits=True, candidates=candidates)
