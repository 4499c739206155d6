"""Checking a *certificate*, a saved proof that a model computes an automaton, against a model as the user has it.

The proof is about weights that were converted to cachestate's `Transformer`. If they came from a torch module that is
still in memory, the *live* module, its forward pass must also agree with them.
"""

from typing import Any

from cachestate.backends.callable import LogitMismatch
from cachestate.backends.construction import own_forward_pass_of
from cachestate.backends.reference import ReferenceBackend
from cachestate.models.model import origin_of
from cachestate.models.transformer import Transformer, network_of
from cachestate.pipeline.model_run import why_rejected
from cachestate.proof.certificate import parse
from cachestate.proof.checker import Check, check_certificate
from cachestate.proof.fields import Rejected
from cachestate.proof.migration import upgraded
from cachestate.tasks.options import Options
from cachestate.util.thread_pools import evaluating


def check_with_live_model(model: Transformer, certificate: Any) -> Check:
    """Check the certificate's JSON data against the converted weights. Then compare any live module with the weights.

    That comparison is of logits, on some words of each certified length. A difference that rounding cannot explain
    rejects the certificate. The result says whether the certificate is accepted (`ok`), with a message.
    """
    try:
        found = check_certificate(model, upgraded(model, certificate))  # `upgraded` rewrites an older format
    except Rejected as reason:
        return Check(False, str(reason))
    if not found.ok or origin_of(model).live is None:  # `origin_of` records where the weights came from
        return found
    task = parse(certificate).task  # the certified words, their tokens, and how logits become labels
    options = Options(read_at=task.tokens.read_at)  # the position whose logits give a word's label
    # `backend` runs the converted weights in float64. `options.memory` is the default memory limit, in gigabytes.
    backend = ReferenceBackend.of(task, network_of(model), options.memory * 1e9)
    try:
        with evaluating():  # without gradients
            # Run the live module beside `backend`, and raise if their logits differ.
            own_forward_pass_of(model, backend, options).check_up_to(backend, task.max_length)
    except LogitMismatch as mismatch:
        return found if mismatch.is_rounding else Check(False, why_rejected(model, mismatch))
    return found
