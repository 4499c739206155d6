"""Collects what qualifies a result: which words and outputs were scored, and in which arithmetic."""

import torch

from cachestate.automata.machine import Automaton
from cachestate.automata.moore import reachable
from cachestate.automata.paths import live_states
from cachestate.backends.mixed_precision import MixedPrecisionBackend
from cachestate.backends.reference import ReferenceBackend
from cachestate.pipeline.checking import Checked
from cachestate.pipeline.expectations import Expected
from cachestate.pipeline.run import Run
from cachestate.pipeline.statement import Claim
from cachestate.tasks.readout import Support
from cachestate.tasks.task import Task

NAMED_OUTPUTS = 4  # the most that a statement lists


def type_name(dtype: torch.dtype) -> str:
    """Return a dtype's name, such as "float32"."""
    return str(dtype).removeprefix("torch.")


def claim_of(run: Run, checked: Checked, expected: Expected | None = None) -> Claim:
    """Return the claim about an expected machine or, by default, about the learned one."""
    result, hypothesis, layout = checked.result, checked.hypothesis, run.backend.own.assumed_layout
    by_bounds = (
        result.proof is not None and result.proof.method == "bounds" and result.proof.length >= result.exact_length
    )
    is_proof = by_bounds or (hypothesis is not None and run.is_by_cascade(result))
    assumed = "" if layout is None else f"The weights came without their code, and were read as {layout}. "
    has_empty = checked.task.has_empty and (hypothesis is None or hypothesis.automaton.label(()) is not None)
    return Claim(
        result=result,
        closing=_unscored(checked.task) + assumed + _arithmetic(run.backend, is_proof),
        as_typed=checked.task.as_typed,
        has_empty=has_empty,
        tolerance=run.options.tolerance if hypothesis is None else None,
        is_partial=expected is not None and hypothesis is not None and hypothesis.automaton.is_partial,
        needed_length=0 if expected is None else max(_needed_length(expected), int(not has_empty)),
    )


def _needed_length(expected: Expected) -> int:
    """Return the length at which words reach every state that the specification defines."""
    if not isinstance(expected.machine, Automaton):
        return 0
    minimal = expected.machine.minimal()
    is_defined = live_states(minimal, None)
    return max(length for state, length in reachable(minimal).items() if is_defined[state])


def _unscored(task: Task) -> str:
    """Return the sentence about outputs that were not scored, if there are any."""
    if not isinstance(readout := task.readout, Support) or not readout.unscored:
        return ""
    names = [task.as_typed(name) for name in readout.outputs if name in readout.unscored]
    names = [name if name.isprintable() else repr(name) for name in names]
    listed = ", ".join(names[:NAMED_OUTPUTS]) + ", ..." * (len(names) > NAMED_OUTPUTS)
    return f"Outputs that the specification never names ({listed}) were not scored. "


def _arithmetic(backend: MixedPrecisionBackend, is_proof: bool) -> str:
    """Return the sentence that names the arithmetic in which a result holds."""
    own, name = backend.own, type_name(backend.own.dtype)
    if not isinstance(backend.exact, ReferenceBackend):
        return f"This holds for its own forward pass in {name}."
    if own.backend is backend.exact:
        if backend.has_used_float32 and not is_proof:
            return "This holds in float32; words were run again in float64 wherever rounding could change the label."
        return "This holds for its weights in float64."
    whose = "cachestate's" if own.is_imitation else "its own"
    if is_proof:
        return f"This is proved in float64, with margins wider than the measured rounding of {whose} pass in {name}."
    if backend.used_threshold is None:
        return f"This holds for {whose} forward pass in {name}."
    return (
        f"This holds in {name}: words were run on its converted weights, and again by {whose} forward pass "
        "wherever rounding could change the label."
    )
