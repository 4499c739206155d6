"""Checking a certificate against a model as the user has it, which may include a live module."""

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
    """Run the checker, which sees only converted weights. Then compare any live module with those weights."""
    try:
        found = check_certificate(model, upgraded(model, certificate))
    except Rejected as reason:
        return Check(False, str(reason))
    if not found.ok or origin_of(model).live is None:
        return found
    task = parse(certificate).task
    options = Options(read_at=task.tokens.read_at)
    backend = ReferenceBackend.of(task, network_of(model), options.memory * 1e9)
    try:
        with evaluating():
            own_forward_pass_of(model, backend, options).check_up_to(backend, task.max_length)
    except LogitMismatch as mismatch:
        return found if mismatch.is_rounding else Check(False, why_rejected(model, mismatch))
    return found
