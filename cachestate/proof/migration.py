"""Upgrades a certificate (a saved proof) from an older format version, by proving its claim again.

A certificate claims that a model gives an automaton's labels, and states for each word length a *margin* by which the
right label beats the others. If its method is "bounds", the proof is a branch and bound, and the certificate includes
the splits as *hints*, so that the *checker* (`cachestate check`) can replay them. The checker cannot replay hints that
were made for other bounds, so the `Prover` searches for new ones that prove the same margins. The checker verifies
those like any others, so nothing in this module has to be trusted.
"""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from cachestate.models.transformer import Transformer
from cachestate.proof import stored_hints
from cachestate.proof.cases import can_bound
from cachestate.proof.certificate import VERSION, parse
from cachestate.proof.checker.claim import claim_of
from cachestate.proof.fields import Rejected
from cachestate.proof.prover import Prover
from cachestate.util.budget import WORK_PER_SECOND, Budget
from cachestate.util.thread_pools import evaluating

MAX_WORK = 3600 * WORK_PER_SECOND  # an hour of computation, so that the check of a forged claim ends too


@evaluating()  # no gradients, and no floating-point warnings
def upgraded(model: Transformer, data: Any) -> Any:
    """Return a certificate's JSON data with hints that the checker can follow.

    The data is returned unchanged unless it has an older version and the method "bounds".

    Raises:
        Rejected: If the certificate is malformed, is for another model, or its margins cannot be proved.
    """
    certificate = parse(data)
    if data["version"] == VERSION or certificate.method != "bounds":
        return data
    claim = claim_of(model, certificate, Budget(MAX_WORK))  # what is to be proved, for words of up to `claim.length`
    if not can_bound(claim.backend):  # `backend` is the model together with how its inputs and outputs are read
        raise Rejected("its method is not for this kind of model or task")
    # `conditions` are the inequalities that the labels demand of the logits. They must hold by the claimed margins.
    conditions = replace(claim.conditions, least_margin=np.array(certificate.margins))
    proof = Prover(claim.backend, conditions, claim.length).advance(claim.length, claim.budget)
    # `proof.margins` has a key for each length that was proved.
    if unproved := [length for length in range(1, claim.length + 1) if length not in proof.margins]:
        raise Rejected(f"at length {unproved[0]} its margin of {certificate.margins[unproved[0]]:.4g} cannot be proved")
    return json.loads(json.dumps(data | {"version": VERSION} | stored_hints.to_dict(proof.hints)))
