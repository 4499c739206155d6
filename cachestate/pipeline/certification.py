"""Turns a run's proof into a certificate that `cachestate check` accepts.

A certificate states a lower bound, for each length, on the *margin*: the gap in logits between the expected label and
the next best. The proof is by enumeration of all words, by bounds from the weights, or by the *cascade*, the exact
extraction that merges equal key-value caches.
"""

import json
from dataclasses import replace
from typing import Any

from cachestate.automata.counting import count_by_end_state
from cachestate.automata.paths import live_moves
from cachestate.extractor.prefix_tree import PrefixTree
from cachestate.models.transformer import Transformer, as_loaded, hash_of
from cachestate.pipeline.run import Run
from cachestate.proof.certificate import Certificate, to_dict
from cachestate.proof.checker import check_certificate
from cachestate.proof.hints import Hints
from cachestate.tasks.conditions import has_conditions
from cachestate.tasks.scope import UpTo
from cachestate.tasks.task import Task
from cachestate.util.budget import Budget
from cachestate.util.errors import Error, warn
from cachestate.util.thread_pools import evaluating
from cachestate.verification.bounds_stage import ProvedByBounds
from cachestate.verification.evidence import Proved
from cachestate.verification.hypothesis import Hypothesis
from cachestate.verification.margin_proofs import proof_from_observations

CLAIMED_SHARE = 0.9  # of each bound is claimed, since the checker computes its own, which may differ in the last digits
LARGEST_MARGIN = 1e9  # stands for "no word of this length has a label to get wrong", since JSON has no infinity
SLOW_CHECK = 1e7  # words; checking so many takes some minutes, even for the smallest model
# The checker's share of the remaining time. The rest is for enumeration, if it rejects the cascade's proof.
CHECKING_SHARE = 0.5


@evaluating()
def certificate_of(model: Transformer, run: Run) -> dict[str, Any]:
    """Return the certificate for a run's main proof, as JSON data.

    Proofs by enumeration and by bounds are checked in the same arithmetic that found them. The cascade has an
    independent checker, which handles fewer models. So that certificate is checked here, and if it fails, it is
    replaced by one that enumerates words as far as the budget goes.
    """
    task, hypothesis, proof = run.main.task, run.main.hypothesis, run.main.result.proof
    if not has_conditions(task):
        raise Error('a certificate needs `labels="argmax"` or `labels="support"`, and outputs with distinct names')
    assert proof is not None and hypothesis is not None
    certificate = certificate_data(model, task, hypothesis, proof)
    if proof.method == "enumeration":
        _warn_if_slow_to_check(task, hypothesis, proof.length)
    if proof.method != "cascade" or proof.length < 0:
        return certificate
    budget = Budget.of(run.schedule.seconds, run.seconds_left, run.options.memory, run.options.progress)
    assert run.learned.observations is not None and run.learned.observations.merges is not None
    if (
        run.learned.observations.merges.is_plain
        and check_certificate(model, certificate, budget.part(CHECKING_SHARE)).ok
    ):
        return certificate
    # Without float32, the enumeration goes only as far as the checker can repeat it in the same time.
    backend = run.backend.without_float32().with_task(task)
    observations = PrefixTree(backend).grow(budget.part(run.schedule.tree_share))
    enumerated = proof_from_observations(backend, hypothesis, observations)
    if enumerated.length < proof.length:
        warn(
            f"the checker cannot follow the cascade's proof for this model, so the certificate is by enumeration, "
            f"and reaches length {enumerated.length}, not {proof.length}"
        )
    return certificate_data(model, task, hypothesis, enumerated)


def _warn_if_slow_to_check(task: Task, hypothesis: Hypothesis, length: int) -> None:
    """Warn if a certificate by enumeration has so many words that checking it will be slow."""
    words = count_by_end_state(live_moves(hypothesis.detailed, task.sink), max(length, 0)).sum()
    if words > SLOW_CHECK:
        warn(
            f"`cachestate check` will run this certificate's {words / 1e6:,.0f} million words by plain float64 passes, "
            "which takes far longer than this run; a smaller `max_length=` gives one that is checked sooner"
        )


def certificate_data(model: Transformer, task: Task, hypothesis: Hypothesis, proof: Proved) -> dict[str, Any]:
    """Return the certificate for a proof as JSON data, without checking it."""
    certificate = Certificate(
        model_hash=hash_of(model),
        unnamed_hash=None if as_loaded(model) is model else hash_of(as_loaded(model)),
        task=replace(task, scope=UpTo(proof.length)),
        automaton=hypothesis.detailed,
        margins=tuple(CLAIMED_SHARE * min(proof.margins[length], LARGEST_MARGIN) for length in range(proof.length + 1)),
        method=proof.method,
        hints=proof.hints.up_to(proof.length) if isinstance(proof, ProvedByBounds) else Hints(),
    )
    return json.loads(json.dumps(to_dict(certificate)))
