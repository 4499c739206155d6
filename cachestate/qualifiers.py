"""What qualifies a verdict: who limited the length, which words and outputs were scored, and in which arithmetic."""

from dataclasses import replace

import torch

from cachestate.question.evidence import Standing
from cachestate.question.fast.scout import Scout
from cachestate.question.question import Question
from cachestate.question.readout import Support
from cachestate.question.runner import Reference
from cachestate.statement import Qualifiers

NAMED_OUTPUTS = 4  # in a statement


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def qualifiers_of(
    scout: Scout, standing: Standing, word: str = "word", question: Question | None = None, by_cascade: bool = False
) -> Qualifiers:
    """`question` is the one that the standing is about, if that is not the scout's own."""
    question, proof = question or scout.exact.question, standing.proof
    is_proof = by_cascade or (proof is not None and proof.method == "bounds" and proof.length >= standing.exact_length)
    layout = scout.own.assumed_layout
    assumed = "" if layout is None else f"The weights came without their code, and were read as {layout}. "
    return Qualifiers(question.limited_by, _unscored(question) + assumed + _arithmetic(scout, is_proof), word)


def qualifiers_of_process(scout: Scout, standing: Standing) -> Qualifiers:
    """A machine with probabilities is compared only on the words to which it gives a chance."""
    return replace(qualifiers_of(scout, standing), condition=" that the machine allows")


def _unscored(question: Question) -> str:
    if not isinstance(readout := question.readout, Support) or not readout.unscored:
        return ""
    names = [name if name.isprintable() else repr(name) for name in readout.outputs if name in readout.unscored]
    listed = ", ".join(names[:NAMED_OUTPUTS]) + ", ..." * (len(names) > NAMED_OUTPUTS)
    return f"Outputs that the specification never names ({listed}) were not scored. "


def _arithmetic(scout: Scout, is_proof: bool) -> str:
    own, name = scout.own, type_name(scout.own.dtype)
    if not isinstance(scout.exact, Reference):
        return f"This holds for its own forward pass in {name}."
    if own.runner is scout.exact:
        if scout.has_used_float32 and not is_proof:
            return "This holds in float32, with close calls run again in float64."
        return "This holds for its weights in float64."
    whose = "cachestate's" if own.is_imitation else "its own"
    if is_proof:
        return f"This is proved in float64, with margins wider than the measured rounding of {whose} pass in {name}."
    if scout.used_threshold is None:
        return f"This holds for {whose} forward pass in {name}."
    return f"This holds in {name}: words were run on its converted weights, and close calls by {whose} forward pass."
