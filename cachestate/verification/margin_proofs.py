"""Turns lower bounds on a model's margins into `Proved` evidence.

A word's *margin* is the gap in logits between the expected label and the next best. The bounds come from running every
word, from branch and bound, or from the *cascade*: the exact extraction that merges equal key-value caches.

The *hypothesis* is the automaton that gives the expected labels. Its `detailed` form has them as they are read from the
logits, and not reduced to accept or reject. The *observations* are the model's labels (`behaviour`) and margins on all
words up to some length.
"""

from dataclasses import replace

from cachestate.backends.backend import Backend
from cachestate.extractor.observations import Observations
from cachestate.proof.reasons import LOOSE_BOUND, NEAR_TIE_REASON
from cachestate.tasks.readout import NEAR_TIE
from cachestate.verification.evidence import Proved
from cachestate.verification.hypothesis import Hypothesis


def proof_from_margins(backend: Backend, hypothesis: Hypothesis, method: str, margins: dict[int, float]) -> Proved:
    """Return a proof of the lengths whose bound exceeds `NEAR_TIE` after subtracting the model's own rounding.

    `margins` has a bound for each length, computed in float64. `backend.rounding` is how much of it the arithmetic in
    which the user runs the model may take away, and a margin below `NEAR_TIE` is too small to trust.
    """
    task = backend.task
    margins = {length: margin - backend.rounding for length, margin in margins.items()}
    # The cascade has one bound for all lengths, so a small one does not show a tie at any of them.
    why = LOOSE_BOUND if method == "cascade" else NEAR_TIE_REASON
    reasons = {length: why for length, margin in margins.items() if not margin > NEAR_TIE}
    margins = {length: margin for length, margin in margins.items() if margin > NEAR_TIE}
    if task.sink is not None:  # labels then forbid symbols, so a word's label depends on those of all its prefixes
        unbroken = Proved("", margins).length  # up to which no length is missing
        margins = {length: margin for length, margin in margins.items() if length <= unbroken}
    if 1 not in margins and (not task.has_empty or hypothesis.detailed.label(()) is None):
        margins.pop(0, None)  # the empty word has no label, so that would be a proof about no word at all
    return Proved(method, margins, reasons=reasons)


def proof_from_observations(
    backend: Backend, hypothesis: Hypothesis, observations: Observations, are_known_to_agree: bool = False
) -> Proved:
    """Return the proof that observed margins give, as far as the observed labels are the hypothesis's."""
    agreed = (
        observations.length if are_known_to_agree else observations.behaviour.compare(hypothesis.detailed).exact_length
    )
    # Past `provable_length`, agreeing with `detailed` would not imply agreeing with the user's automaton.
    margins = dict(enumerate(observations.margins[: min(agreed, hypothesis.provable_length(backend.task)) + 1]))
    if observations.merges is None:  # no caches were merged, so the words were run
        return proof_from_margins(backend, hypothesis, "enumeration", margins)
    proof = proof_from_margins(backend, hypothesis, "cascade", margins)
    return replace(proof, float32_margin=observations.merges.float32_margin)
