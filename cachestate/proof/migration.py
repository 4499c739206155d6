"""Upgrades a certificate by bounds from format version 1, by proving its claim again.

A certificate claims that a model gives an automaton's labels, with a *margin* (the gap to another label) for each word
length. One of the method "bounds" also has *hints*: the splits with which its checker replays a branch and bound. The
hints of version 1 are for bounds that the checker does not compute, so the prover searches for new ones for the same
margins. The checker then checks those as it does any others, and nothing in this module has to be trusted.
"""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from cachestate.models.transformer import Transformer
from cachestate.proof import stored_hints
from cachestate.proof.cases import can_bound
from cachestate.proof.certificate import parse
from cachestate.proof.checker.claim import claim_of
from cachestate.proof.fields import Rejected
from cachestate.proof.prover import Prover
from cachestate.util.budget import WORK_PER_SECOND, Budget
from cachestate.util.thread_pools import evaluating

MAX_WORK = 3600 * WORK_PER_SECOND  # an hour of computation, so that the check of a forged claim ends too


@evaluating()  # no gradients, and no floating-point warnings
def upgraded(model: Transformer, data: Any) -> Any:
    """Return a certificate's JSON data with hints that the checker can follow. Other kinds are returned unchanged.

    Raises:
        Rejected: If the certificate is malformed, is for another model, or its margins cannot be proved.
    """
    certificate = parse(data)
    if (data["version"], certificate.method) != (1, "bounds"):
        return data
    claim = claim_of(model, certificate, Budget(MAX_WORK))
    if not can_bound(claim.backend):
        raise Rejected("its method is not for this kind of model or task")
    # The prover must exceed the claimed margins, in place of its usual threshold.
    conditions = replace(claim.conditions, least_margin=np.array(certificate.margins))
    proof = Prover(claim.backend, conditions, claim.length).advance(claim.length, claim.budget)
    if unproved := [length for length in range(1, claim.length + 1) if length not in proof.margins]:
        raise Rejected(f"at length {unproved[0]} its margin of {certificate.margins[unproved[0]]:.4g} cannot be proved")
    return json.loads(json.dumps(data | {"version": 2} | stored_hints.to_dict(proof.hints)))
