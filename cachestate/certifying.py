"""From a run's proof to a certificate that the checker accepts."""

import json
from dataclasses import replace
from typing import Any

from cachestate.automata.paths import live_moves
from cachestate.automata.ranking import words_by_end
from cachestate.base.budget import Budget
from cachestate.base.errors import Error, notify
from cachestate.base.pools import evaluating
from cachestate.extractor.tree.engine import Tree
from cachestate.holding import Holder, Subject
from cachestate.proof.certificate import Certificate, to_dict
from cachestate.proof.checker import check_certificate
from cachestate.proving import ProvedByBounds
from cachestate.question.conditions import has_conditions
from cachestate.question.evidence import Proved
from cachestate.question.fast.scout import Scout
from cachestate.question.question import Question
from cachestate.run import SECONDS, TREE_SHARE, Held, Run
from cachestate.transformer.model import Transformer, hash_of, unnamed

CLAIMED = 0.9  # of each bound; the checker finds its own, which may differ in the last places
LARGEST_MARGIN = 1e9  # stands for "no word of this length has a label to get wrong", since JSON has no infinity
SLOW_CHECK = 1e7  # words: some minutes for the smallest model
CHECKING_SHARE = 0.5  # of what --seconds has left; the rest is for trying words if the checker cannot follow


@evaluating()
def certificate_of(model: Transformer, run: Run, held: Held) -> dict[str, Any]:
    """Enumeration and bounds are checked by the arithmetic that settled their margins.

    The cascade has a checker of its own, which may fail to follow. So that one is tried here, and if it fails the words
    are enumerated as far as they go.
    """
    if not has_conditions(run.runner.question):
        raise Error("a certificate needs --labels argmax or support, and outputs with names of their own")
    proof = held.standing.proof
    assert proof is not None
    first = written(model, held.question, held.subject, proof)
    if proof.method == "enumeration":
        _note_slow_check(run.runner.question, held.subject, proof.length)
    if proof.method != "cascade" or proof.length < 0:
        return first
    budget = Budget.of(SECONDS, run.seconds_left, run.options.memory, run.options.progress)
    assert run.survey.merges is not None
    if run.survey.merges.is_plain and check_certificate(model, first, budget.part(CHECKING_SHARE)).ok:
        return first
    # Without float32, so that it goes only as far as the checker can follow in as much time.
    scout = Scout.plain(run.runner, run.scout.own).asking(held.question)
    survey = Tree(scout).grow(budget.part(TREE_SHARE))
    tried = Holder(scout, run.survey, run.options).surveyed_proof(held.subject, survey)
    if tried.length < proof.length:
        notify(
            f"the checker cannot follow the cascade's proof for this model, so the certificate is by enumeration, "
            f"and reaches length {tried.length}, not {proof.length}"
        )
    return written(model, held.question, held.subject, tried)


def _note_slow_check(question: Question, subject: Subject, length: int) -> None:
    words = words_by_end(live_moves(subject.detailed, question.sink), max(length, 0)).sum()
    if words > SLOW_CHECK:
        notify(
            f"`cachestate check` will run this certificate's {words / 1e6:,.0f} million words by plain float64 passes, "
            "which takes far longer than this run; a smaller --max-length gives one that is checked sooner"
        )


def written(model: Transformer, question: Question, subject: Subject, proof: Proved) -> dict[str, Any]:
    certificate = Certificate(
        model_hash=hash_of(model),
        unnamed_hash=None if unnamed(model) is model else hash_of(unnamed(model)),
        question=replace(question, length=proof.length),
        automaton=subject.detailed,
        margins=tuple(CLAIMED * min(proof.margins[length], LARGEST_MARGIN) for length in range(proof.length + 1)),
        method=proof.method,
        hints=proof.hints.up_to(proof.length) if isinstance(proof, ProvedByBounds) else (),
    )
    return json.loads(json.dumps(to_dict(certificate)))
