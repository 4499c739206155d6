"""Check a proof that a model agrees with an automaton on very long words, or at every length, by replaying its splits.

A `Space` covers the words of every length by sets called *regions*, and bounds each region's *margin*: how far the
logits are from giving another label. The ways to split a region are numbered, and are called *axes*. The
certificate (the saved proof) lists each region's axis, in breadth-first order. The leaves of any such tree cover its
roots, so it is enough to bound the margin at each leaf that may have a word of a claimed length.

The `Claim` holds the certificate and the model (`backend`). The certificate lists a margin for each length up to
`claim.length`. It may also claim longer words, up to its `reach`, which may be infinite. Its `method` names the kind of
proof, and its `task` says how words become tokens, and logits become labels.
"""

import numpy as np

from cachestate.models.model import limit_of
from cachestate.models.transformer import Transformer
from cachestate.proof.any_length.methods import (
    ENDLESS,
    SPACES,
    endless_conditions,
    one_block_method,
    sufficient_length,
)
from cachestate.proof.any_length.space import NO_SPLIT, Regions, Space
from cachestate.proof.checker.claim import Claim
from cachestate.proof.checker.regions import STEPS_FACTOR
from cachestate.proof.fields import Rejected
from cachestate.util.errors import LimitError


def check_splits(claim: Claim) -> None:
    """Raise `Rejected` unless the splits prove the claimed margins for all non-empty words up to the `reach`.

    A region may span many lengths, so each leaf must meet the largest margin that is claimed for a non-empty word.
    """
    certificate = claim.certificate
    if one_block_method(claim.backend) != certificate.method:
        raise Rejected("its method is not for this kind of model or task")
    conditions = endless_conditions(certificate.task, certificate.automaton)
    # `conditions` holds the labels as inequalities on the logits. Its `length` is the word length up to which they can
    # be met at all, and `ENDLESS` is an integer that stands for infinity.
    if conditions.length < min(certificate.reach, ENDLESS):
        raise Rejected(f"at length {conditions.length + 1} its automaton gives a label that no logits can")
    try:
        space = SPACES[certificate.method](claim.backend, conditions)
    except LimitError as error:
        raise Rejected(str(error)) from error
    regions, axes = space.roots(), np.array(certificate.splits, int)
    while len(regions):  # one level of the tree at a time
        claim.budget.check_time()
        chosen, axes = axes[: len(regions)], axes[len(regions) :]
        if len(chosen) < len(regions) or chosen.min() < NO_SPLIT or chosen.max() >= space.axes:
            raise Rejected("its splits do not form a tree of this model's regions")
        shortest = space.shortest(regions)
        is_leaf, has_words = chosen == NO_SPLIT, np.isfinite(shortest)
        if (~is_leaf & ~(has_words & space.can_split(regions, chosen))).any():
            raise Rejected("it splits a region that has no words, or that cannot be split so")
        _check_leaves(claim, space, regions[np.flatnonzero(is_leaf & has_words & (shortest <= certificate.reach))])
        regions = space.children(regions[np.flatnonzero(~is_leaf)], chosen[~is_leaf])[0]


def _check_leaves(claim: Claim, space: Space, leaves: Regions) -> None:
    """Raise `Rejected` unless each leaf's bound reaches the largest margin that is claimed for a non-empty word.

    Each bound is tightened iteratively. It gets `STEPS_FACTOR` times as many iterations as when the proof was found,
    since rounding differs between computers.
    """
    size, claimed = space.model.batch_size(space.noise), max(claim.certificate.margins[1:])
    for first in range(0, len(leaves), size):
        claim.budget.check_time()
        lower = space.examine(batch := leaves[first : first + size], claimed, np.inf, STEPS_FACTOR).lower
        if not lower.min() >= claimed:
            length = space.shortest(batch)[lower.argmin()]
            raise Rejected(
                f"from length {length:,.0f} on, the margin is bounded by {lower.min():.4g}, not by {claimed:.4g}"
            )


def check_reach(model: Transformer, claim: Claim) -> None:
    """If the certificate claims more lengths than it lists margins for, require that its method can show them."""
    certificate = claim.certificate
    if certificate.reach <= claim.length:
        return
    limit = limit_of(model)  # the most tokens that the model takes, or None
    if not claim.length or (limit is not None and certificate.reach > certificate.task.encoding.longest_word(limit)):
        raise Rejected("it reaches past the model's positions, or has no margin for longer words")
    if certificate.method == one_block_method(claim.backend):
        return  # `check_splits` covers the whole reach
    # With a sliding window in every block, a proof up to the length `needed` implies all longer words.
    needed = sufficient_length(claim.backend, certificate.automaton)
    if needed is None or needed > claim.length:
        raise Rejected("it claims longer words than it proves, and no sliding window makes those follow")
