"""Turns lower bounds on a model's margins into `Proved` evidence.

A word's *margin* is the gap in logits between the expected label and the next best. The bounds come from running every
word, from branch and bound, or from the *cascade*: the exact extraction that merges equal key-value caches.

The *hypothesis* holds the automaton that gives the expected labels. The user may see those reduced to accept or reject,
while `hypothesis.detailed` is a matching automaton with the labels as the logits give them. The *observations*
are the model's labels (`behaviour`) and margins on all words up to some length. The *backend* runs the model, and its
`task` says which words are tested and how their labels are read.
"""

from dataclasses import replace

from cachestate.backends.backend import Backend
from cachestate.extractor.observations import Observations
from cachestate.proof.reasons import LOOSE_BOUND, NEAR_TIE_REASON
from cachestate.tasks.readout import NEAR_TIE
from cachestate.verification.evidence import Proved
from cachestate.verification.hypothesis import Hypothesis


def proof_from_margins(backend: Backend, hypothesis: Hypothesis, method: str, margins: dict[int, float]) -> Proved:
    """Return the lengths at which the labels are proved, and for each length whose bound is too small, the reason.

    `margins` maps each length to a bound that `method` computed in float64. In the user's own arithmetic, such as
    float32, a margin may be smaller by `backend.rounding`. What is left must exceed `NEAR_TIE`, the least margin that
    is trusted.
    """
    task = backend.task
    margins = {length: margin - backend.rounding for length, margin in margins.items()}
    # The cascade has one bound for all lengths, so a small one does not show a tie at any of them.
    why = LOOSE_BOUND if method == "cascade" else NEAR_TIE_REASON
    reasons = {length: why for length, margin in margins.items() if not margin > NEAR_TIE}
    margins = {length: margin for length, margin in margins.items() if margin > NEAR_TIE}
    # With a `sink`, each label says which symbols may come next, and any other symbol leads to that rejecting state. So
    # a length is proved only if all shorter ones are.
    if task.sink is not None:
        unbroken = Proved(method, margins).length  # the greatest length up to which none is missing
        margins = {length: margin for length, margin in margins.items() if length <= unbroken}
    if 1 not in margins and (not task.has_empty_word or hypothesis.detailed.label(()) is None):
        margins.pop(0, None)  # the empty word has no label, so length 0 alone would be a proof about no word at all
    return Proved(method, margins, reasons=reasons)


def proof_from_observations(
    backend: Backend, hypothesis: Hypothesis, observations: Observations, are_known_to_agree: bool = False
) -> Proved:
    """Return a proof from the observed margins, up to the length to which the observed labels match the hypothesis.

    With `are_known_to_agree`, the caller vouches that all of them match, and they are not compared.
    """
    agreed = (
        observations.length if are_known_to_agree else observations.behaviour.compare(hypothesis.detailed).exact_length
    )
    # Reduced to accept or reject, `detailed` may part from the user's automaton. It does not up to `provable_length`.
    margins = dict(enumerate(observations.margins[: min(agreed, hypothesis.provable_length(backend.task)) + 1]))
    if observations.merges is None:  # no caches were merged, so the words were run
        return proof_from_margins(backend, hypothesis, "enumeration", margins)
    proof = proof_from_margins(backend, hypothesis, "cascade", margins)
    # `float32_margin` is the cascade's bound after allowing for float32 rounding, or None if it made no such bound.
    return replace(proof, float32_margin=observations.merges.float32_margin)
