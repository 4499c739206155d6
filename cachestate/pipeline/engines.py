"""Chooses the engine that finds a model's *label* (its answer) for every word up to some length.

The *cascade* derives the labels from the weights, by merging equal key-value caches head by head. By default it is used
if it supports the model and its merges provably change no label. Otherwise the *tree* engine runs the model on a prefix
tree of words. Labels that the cascade finds but cannot prove are kept as a *proposal*, which may suggest an automaton.

A `Backend` computes the model's logits, and a word's *margin* is the gap in logits between its label and the next best.
`Observations` hold the labels of all words up to a `length` (their `behaviour`), the smallest margin, and the reason
why the engine `stopped` early, if it did. The `Schedule` gives each step's share of the budget.
"""

from collections.abc import Iterator
from dataclasses import replace

from cachestate.automata.layered.behaviour import Behaviour
from cachestate.backends.backend import Backend
from cachestate.backends.reference import ReferenceBackend
from cachestate.extractor.cascade.engine import CascadeResult, has_few_words, run_cascade, unsupported_feature
from cachestate.extractor.cascade.merging import LooksAhead, NoClusters
from cachestate.extractor.observations import Observations
from cachestate.extractor.prefix_tree import PrefixTree, observe_single_symbols
from cachestate.tasks.options import Options
from cachestate.util.budget import Budget
from cachestate.util.errors import warn
from cachestate.util.interrupts import INTERRUPT_REQUESTED
from cachestate.verification.schedule import Schedule


def observe(
    backend: Backend, options: Options, schedule: Schedule, budget: Budget, tree_share: float | None
) -> Iterator[Observations]:
    """Yield observations of the model, each for longer words than the one before.

    The cascade yields once. The tree yields short words first, and goes deeper only if the caller asks for another
    item. The tree takes at most `tree_share` of the remaining budget. If that is None, it stops at words of one symbol.
    """
    exact = backend.exact  # a `ReferenceBackend`, which runs the weights in float64, if they are available
    cascaded = CascadeResult(None, None)  # the proved observations, and the proposal
    # Why the cascade cannot be used, or None. It completes the phrase "a model with ..." in the warning below.
    reason = unsupported_feature(exact) if isinstance(exact, ReferenceBackend) else _why_no_network(exact)
    # `options.engine` is "auto", "cascade" or "tree", and `options.certify` asks for a proof that can be saved.
    if isinstance(exact, ReferenceBackend) and options.engine != "tree" and reason is None:
        try:
            cascaded = run_cascade(exact, budget.part(schedule.cascade_share), options.seed, options.certify)
            reason = "merges that could change a label"
            # `rounding` is how much of a margin the model's own arithmetic, such as float32, may take away.
            if backend.rounding and cascaded.observations and cascaded.observations.min_margin <= backend.rounding:
                cascaded, reason = (
                    CascadeResult(None, cascaded.observations.behaviour),
                    "rounding that could change a label",
                )
        except NoClusters:
            reason = "caches that do not fall into well-separated classes"
        except LooksAhead:
            reason = "a head that looks ahead"

    observations = cascaded.observations
    candidates: Iterator[Observations]
    if observations is None or (options.engine == "auto" and _found_nothing_to_merge(observations)):
        if options.engine == "cascade":
            warn(f"the cascade cannot follow a model with {reason}, so the tree engine tries words instead")
        # `reads_last` means that a word's label is read from the logits at its last token.
        if isinstance(exact, ReferenceBackend) and not exact.is_causal and exact.task.tokens.reads_last:
            warn(
                "this model's heads may look ahead, so it has no key-value cache: every word takes a forward pass of "
                "its own, and its label is the output at its last position (see `read_at=`)"
            )
        if tree_share is None:
            candidates = iter([observe_single_symbols(backend, backend.task.max_length)])
        else:
            candidates = _from_tree(PrefixTree(backend), options, schedule, budget, tree_share)
    else:
        candidates = iter([observations])
    for observations in candidates:
        if cascaded.proposal is not None and _extends(cascaded.proposal, observations.behaviour):
            observations = replace(observations, proposal=cascaded.proposal)
        yield (
            replace(observations, stopped="interrupt")
            if observations.stopped and INTERRUPT_REQUESTED.is_set()
            else observations
        )


def _why_no_network(backend: Backend) -> str:
    """Say why the cascade cannot use this backend. The kind "native" means that cachestate runs the weights itself."""
    return "symbols of several tokens" if backend.kind == "native" else "no weights that can be read"


def _from_tree(
    tree: PrefixTree, options: Options, schedule: Schedule, budget: Budget, share: float
) -> Iterator[Observations]:
    """Yield the labels of the shortest words (at most `schedule.short_words`), and then as many as the budget allows.

    The two steps together take at most `share` of the budget. The first is skipped for `fit="exact"`, which asks for an
    automaton that equals the model on as many words as possible.
    """
    reached = -1
    if options.fit != "exact":
        short = budget.part(schedule.short_share * share)
        yield (observations := tree.grow(short, schedule.short_words))
        if observations.stopped != "seconds":  # "seconds" means that only the budget kept the tree from going deeper
            return
        reached, share = observations.length, (1 - schedule.short_share) * share
    if (observations := tree.grow(budget.part(share))).length > reached:
        yield observations


def _found_nothing_to_merge(observations: Observations) -> bool:
    """Return whether the cascade ran out of memory at a length with so few words that the tree can run them all.

    That suggests that hardly any caches were equal.
    """
    return observations.stopped == "memory" and has_few_words(len(observations.behaviour.alphabet), observations.length)


def _extends(longer: Behaviour, behaviour: Behaviour) -> bool:
    """Return whether `longer` covers longer words than `behaviour`, and agrees with it on the shorter ones."""
    return longer.length > behaviour.length and longer.truncated(behaviour.length).labels_alike(behaviour)
