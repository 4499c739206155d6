"""Which engine surveys a model: the cascade wherever it can be believed, and else the tree."""

from collections.abc import Iterator
from dataclasses import replace

from cachestate.automata.layered.behaviour import Behaviour
from cachestate.backends.backend import Backend
from cachestate.backends.reference import ReferenceBackend
from cachestate.extractor.cascade.engine import Cascaded, has_few_words, obstacle, run_cascade
from cachestate.extractor.cascade.merging import LooksAhead, NoGaps
from cachestate.extractor.observations import Observations
from cachestate.extractor.prefix_tree import PrefixTree
from cachestate.tasks.options import Options
from cachestate.util.budget import Budget
from cachestate.util.errors import warn
from cachestate.util.interrupts import INTERRUPT_REQUESTED
from cachestate.verification.schedule import Schedule


def observe(
    backend: Backend, options: Options, schedule: Schedule, budget: Budget, tree_share: float
) -> Iterator[Observations]:
    """The cascade's one survey; or the tree's of short words, and then, if it is asked for, one that goes deeper.

    The tree takes at most `tree_share` of what is left of the budget.
    """
    exact = backend.exact
    cascaded = Cascaded(None, None)
    hindrance = obstacle(exact) if isinstance(exact, ReferenceBackend) else "no weights that can be read"
    if isinstance(exact, ReferenceBackend) and options.engine != "tree" and hindrance is None:
        try:
            cascaded = run_cascade(exact, budget.part(schedule.cascade_share), options.seed, options.certify)
            hindrance = "merges that could change a label"
            if backend.rounding and cascaded.observations and cascaded.observations.min_margin <= backend.rounding:
                cascaded, hindrance = (
                    Cascaded(None, cascaded.observations.behaviour),
                    "rounding that could change a label",
                )
        except NoGaps:
            hindrance = "caches that do not fall into clean classes"
        except LooksAhead:
            hindrance = "a head that looks ahead"

    observations = cascaded.observations
    if observations is None or (options.engine == "auto" and _found_nothing_to_merge(observations)):
        if options.engine == "cascade":
            warn(f"the cascade cannot follow a model with {hindrance}, so the tree engine tries words instead")
        if not exact.is_causal and exact.task.tokens.reads_last and isinstance(exact, ReferenceBackend):
            warn(
                "this model's heads may look ahead, so it has no key-value cache: every word takes a forward pass of "
                "its own, and its label is the output at its last position (see `read_at=`)"
            )
        found = _from_tree(PrefixTree(backend), options, schedule, budget, tree_share)
    else:
        found = iter([observations])
    for observations in found:
        if cascaded.proposal is not None and _extends(cascaded.proposal, observations.behaviour):
            observations = replace(observations, proposal=cascaded.proposal)
        yield (
            replace(observations, stopped="interrupt")
            if observations.stopped and INTERRUPT_REQUESTED.is_set()
            else observations
        )


def _from_tree(
    tree: PrefixTree, options: Options, schedule: Schedule, budget: Budget, share: float
) -> Iterator[Observations]:
    reached = -1
    if options.fit != "exact":
        short = budget.part(schedule.short_share * share)
        yield (observations := tree.grow(short, schedule.short_words))
        if observations.stopped != "seconds":
            return
        reached, share = observations.length, (1 - schedule.short_share) * share
    if (observations := tree.grow(budget.part(share))).length > reached:
        yield observations


def _found_nothing_to_merge(observations: Observations) -> bool:
    return observations.stopped == "memory" and has_few_words(len(observations.behaviour.alphabet), observations.length)


def _extends(longer: Behaviour, behaviour: Behaviour) -> bool:
    return longer.length > behaviour.length and longer.truncated(behaviour.length).labels_alike(behaviour)
