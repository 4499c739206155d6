"""What `--certify` establishes, length by length, and the certificate that says so."""

from dataclasses import dataclass, replace
from typing import Any

from cachestate.automata.errors import Error
from cachestate.automata.formats.json_file import to_dict
from cachestate.automata.machine import Automaton, Word
from cachestate.extractor.budget import Budget
from cachestate.extractor.certify import one_block
from cachestate.extractor.certify.witness import claims_of
from cachestate.extractor.measure import confirmed, shortest
from cachestate.extractor.result import NEAR_TIE, Result
from cachestate.extractor.survey import Survey
from cachestate.extractor.task import Task
from cachestate.extractor.tree.engine import run_tree

FORMAT, VERSION = "cachestate-certificate", 1
CLAIMED = 0.9  # of each bound; the checker finds its own, which may differ in the last places
LARGEST_MARGIN = 1e9  # stands for "no word of this length has a label to get wrong"


@dataclass(frozen=True)
class Proof:
    method: str
    margins: dict[int, float]  # a lower bound for each length that is proved
    wrong: Word | None = None
    cases: list[dict[str, Any]] | None = None

    @property
    def length(self) -> int:
        return next(length for length in range(len(self.margins) + 1) if length not in self.margins) - 1


def certified(result: Result, automaton: Automaton, budget: Budget) -> Result:
    """`automaton` is the result's, before `--accept` coarsened its labels."""
    task, survey = result._task, result._survey
    proof = _proof(task, survey, automaton, result.counterexample, budget)
    if (
        task.accept is not None
        and (parting := task.shown_automaton(automaton).counterexample(result.automaton)) is not None
    ):
        proof = replace(proof, margins={length: m for length, m in proof.margins.items() if length < len(parting)})
    word = shortest(result.counterexample, confirmed(task, result.automaton, proof.wrong))
    refuted = {row.length for row in result.agreement if row.share < 1} | ({len(word)} if word is not None else set())
    lengths = [
        {
            "length": n,
            "status": "proved" if n in proof.margins else "refuted" if n in refuted else "open",
            "margin": margin,
        }
        for n in range(task.length + 1)
        for margin in [min(proof.margins[n], LARGEST_MARGIN) if n in proof.margins else None]
    ]
    margins = [min(proof.margins[n], LARGEST_MARGIN) for n in range(proof.length + 1)]
    summary: dict[str, Any] = {"method": proof.method, "min_margin": min(margins, default=None), "lengths": lengths}
    if proof.method == "cascade" and survey.bounds:
        holds = survey.bounds.float32 > 0
        summary["float32"] = {
            "holds": holds,
            "min_margin": min(survey.bounds.float32, LARGEST_MARGIN) if holds else None,
        }
    exact = max(result.exact_length, proof.length)
    return replace(
        result, certified_length=proof.length, exact_length=exact, counterexample=word,
        agreement=[row for row in result.agreement if row.length > exact],
        _more=result._more | {"certification": summary},
        _certificate=lambda: _certificate(result, automaton, proof, margins),
    )  # fmt: skip


def _proof(task: Task, survey: Survey, automaton: Automaton, wrong: Word | None, budget: Budget) -> Proof:
    if survey.bounds and survey.bounds.float64 > NEAR_TIE:
        return Proof(
            "cascade", dict.fromkeys(range(survey.behaviour.compare(automaton).exact_length + 1), survey.bounds.float64)
        )
    claims = claims_of(task, automaton)
    by_bounds = claims is not None and one_block.applies(task, claims)
    if survey.engine != "tree":  # the merges could not be bounded
        survey = run_tree(task, budget.share(0.1 if by_bounds else 0.5))
    exact = survey.behaviour.compare(automaton).exact_length
    tried = Proof(
        "enumeration", {n: margin for n, margin in enumerate(survey.margins[: exact + 1]) if margin > NEAR_TIE}
    )
    if claims is None or not by_bounds or exact < survey.behaviour.length or 0 not in tried.margins:
        return tried
    found = one_block.prove(task, claims, task.length if wrong is None else len(wrong) - 1, budget)
    word = found.wrong and tuple(task.alphabet[symbol] for symbol in found.wrong)
    proof = Proof("bounds", {0: tried.margins[0], **found.margins}, word or None, found.cases)
    return proof if proof.length >= tried.length else replace(tried, wrong=proof.wrong)


def _certificate(result: Result, automaton: Automaton, proof: Proof, margins: list[float]) -> dict[str, Any]:
    task, options = result._task, result._options
    if claims_of(task, automaton) is None:
        raise Error("a certificate needs --labels argmax or support, and outputs with names of their own")
    return {
        "format": FORMAT,
        "version": VERSION,
        "model_hash": result._model._hash,
        "automaton": to_dict(automaton),
        "symbols": task.symbols,
        "prompt": task.prompt,
        "suffix": task.suffix,
        "outputs": dict(zip(task.outputs, task.output_ids)),
        "labels": options.labels,
        "threshold": options.threshold,
        "empty_word": task.has_empty,
        "length": proof.length,
        "margins": [CLAIMED * margin for margin in margins],
        "method": proof.method,
        "cases": [case for case in proof.cases or () if case["length"] <= proof.length],
    }
