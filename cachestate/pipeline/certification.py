"""Turns a run's proof that a model agrees with an automaton into a certificate that `cachestate check` accepts.

A certificate states a lower bound, for each word length, on the *margin*: the gap in logits between the expected label
and the next best. Of the methods of proof, "enumeration" runs all words, "bounds" branches and bounds on sets of words,
and two others branch on the counts of symbols. The *cascade* covers all words too, but merges prefixes whose key-value
caches are equivalent. The *checker* is the code behind `cachestate check`, which proves the stated margins again.

A `Run` holds the results of extracting and verifying an automaton. A `Task` says how the model is read: its alphabet,
its tokens and its rule from logits to labels. A `Hypothesis` is the automaton that the model was verified against. Its
`detailed` form has the labels that the logits give, before any mapping to accept and reject.
"""

import json
from dataclasses import replace
from typing import Any

from cachestate.automata.counting import count_by_end_state
from cachestate.automata.paths import live_moves
from cachestate.extractor.prefix_tree import PrefixTree
from cachestate.models.model import Model
from cachestate.models.transformer import Transformer, as_loaded, hash_of
from cachestate.pipeline.run import Run
from cachestate.proof.certificate import Certificate, to_dict
from cachestate.proof.checker import check_certificate, token_lists
from cachestate.proof.hints import Hints
from cachestate.tasks.conditions import has_conditions
from cachestate.tasks.scope import UpTo
from cachestate.tasks.task import Task
from cachestate.tasks.text_encoding import TextEncoding
from cachestate.util.budget import Budget
from cachestate.util.errors import Error, warn
from cachestate.util.thread_pools import evaluating
from cachestate.verification.bounds_stage import ProvedByBounds
from cachestate.verification.evidence import Proved
from cachestate.verification.hypothesis import Hypothesis
from cachestate.verification.margin_proofs import proof_from_observations
from cachestate.verification.one_block_stage import ProvedBySplits
from cachestate.verification.token_proofs import ProvedOnTokens

CLAIMED_SHARE = 0.9  # of each proved margin is claimed, since the checker's may differ in the last digits
LARGEST_MARGIN = 1e9  # stands for "no word of this length has a label to get wrong", since JSON has no infinity
SLOW_CHECK = 1e7  # words; checking so many takes some minutes, even for the smallest model
# The checker's share of the remaining time. The rest is for enumeration, if the cascade's proof is rejected.
CHECKING_SHARE = 0.5


@evaluating()  # no gradients, and no floating-point warnings
def certificate_of(model: Model, run: Run) -> dict[str, Any]:
    """Return, as JSON data, the certificate for the last automaton that the user expected, or else the extracted one.

    The checker repeats a proof by enumeration or by bounds in the same arithmetic, so such a certificate is returned
    unchecked. But the checker has its own implementation of the cascade, which handles fewer models. So a certificate
    by the cascade is checked here. If it fails, it is replaced by one that enumerates words as far as the budget goes.
    """
    if not run.options.certify:
        raise Error("there is a certificate only with certify=True")
    assert isinstance(model, Transformer)  # a run that certifies has refused any other model
    # `run.main` is the verification against the automaton that is to be certified.
    task, hypothesis, proof = run.main.task, run.main.hypothesis, run.main.result.proof
    if not has_conditions(task):  # a label must amount to inequalities on the logits
        raise Error('a certificate needs `labels="argmax"` or `labels="support"`, and outputs with distinct names')
    if isinstance(task.encoding, TextEncoding):
        return _token_list_certificate(model, hypothesis, proof)
    assert proof is not None and hypothesis is not None
    certificate = certificate_data(model, task, hypothesis, proof)
    if proof.method == "enumeration":
        _warn_if_slow_to_check(task, hypothesis, proof.listed_length)
    if proof.method != "cascade" or proof.length < 0:  # a length of -1 means that nothing was proved
        return certificate
    # `schedule` holds the run's default time and how that is shared out. `merges` describes what the cascade merged.
    budget = Budget.of(run.schedule.seconds, run.seconds_left, run.options.memory, run.options.progress)
    assert run.learned.observations is not None and run.learned.observations.merges is not None
    if (
        run.learned.observations.merges.is_plain  # whether the checker's cascade supports this model
        and check_certificate(model, certificate, budget.part(CHECKING_SHARE)).ok
    ):
        return certificate
    # Enumerate in float64, as the checker does, so that checking takes about as long as this.
    backend = run.backend.without_float32().with_task(task)
    # The prefix tree runs all words, shortest first, until its share of the budget is spent.
    observations = PrefixTree(backend).grow(budget.part(run.schedule.tree_share))
    enumerated = proof_from_observations(backend, hypothesis, observations)
    if enumerated.length < proof.length:
        warn(
            f"the checker cannot follow the cascade's proof for this model, so the certificate is by enumeration, "
            f"and reaches length {enumerated.length}, not {proof.length}"
        )
    return certificate_data(model, task, hypothesis, enumerated)


def _token_list_certificate(model: Transformer, hypothesis: Hypothesis | None, proof: Proved | None) -> dict[str, Any]:
    """Return the certificate for a model whose symbols are each written as text or as a list of tokens.

    It is about `proof.image`, the automaton rewritten to read single tokens. Its entry "task" restates it for symbols.
    """
    if hypothesis is None or not isinstance(proof, ProvedOnTokens):
        raise Error(
            'with `task=`, a certificate needs `labels="argmax"`, and one label for all words with the same tokens'
        )
    certificate = certificate_data(model, proof.token_task, proof.image, proof.token_proof)
    if proof.method == "enumeration":
        _warn_if_slow_to_check(proof.token_task, proof.image, proof.token_proof.length)
    return certificate | {
        "task": token_lists.to_dict(hypothesis.automaton, proof.substitution, proof.length, proof.max_length)
    }


def _warn_if_slow_to_check(task: Task, hypothesis: Hypothesis, length: int) -> None:
    """Warn if a certificate by enumeration has so many words that checking it will be slow."""
    # A forbidden symbol leads to the *sink*, a state that rejects for ever. Words that enter it need not be run, and
    # `live_moves` is the transition table with the other states marked.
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
        # The hash before the user named the tokens and outputs, so that the model's file matches without those names.
        unnamed_hash=None if as_loaded(model) is model else hash_of(as_loaded(model)),
        task=replace(task, scope=UpTo(proof.listed_length)),  # the longest length that gets a margin of its own
        automaton=hypothesis.detailed,
        margins=tuple(
            CLAIMED_SHARE * min(proof.margins[length], LARGEST_MARGIN) for length in range(proof.listed_length + 1)
        ),
        method=proof.method,
        # The splits that branch and bound chose, so that the checker need not search for them.
        hints=proof.hints.up_to(proof.length) if isinstance(proof, ProvedByBounds) else Hints(),
        reach=proof.reach,  # the least of the margins also holds up to this length, which may be infinite
        splits=tuple(proof.search.splits()) if isinstance(proof, ProvedBySplits) else (),
    )
    return json.loads(json.dumps(to_dict(certificate)))
