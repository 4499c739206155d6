"""Compiling a *source*, an automaton or a RASP program, into transformer weights, and verifying them against it.

The weights are built with Tracr, DeepMind's compiler for the RASP language, which is imported only when it is needed.
"""

from typing import TYPE_CHECKING

from cachestate.automata.machine import Automaton
from cachestate.automata.moore import format_word
from cachestate.backends.construction import reference_backend
from cachestate.backends.mixed_precision import MixedPrecisionBackend
from cachestate.models.transformer import Transformer
from cachestate.pipeline.expectations import Expected
from cachestate.pipeline.run import budget_for, run_once
from cachestate.pipeline.sources import RaspSource
from cachestate.tasks.options import Options
from cachestate.util.errors import Error, warn
from cachestate.verification.schedule import DEFAULT_SCHEDULE, Schedule

if TYPE_CHECKING:
    from cachestate.compiler.plan import Plan

CHECK_GB = 1.0  # the memory for verifying a compiled model; small, since Tracr's own data is still in memory


def make_plan(source: Automaton | RaspSource, length: int, strategy: str) -> "Plan":
    """Choose the RASP program and the model's sizes for words of up to that length, without building the weights.

    `strategy` names a way to write an automaton as a RASP program, or is "auto" for the one with the fewest weights.
    """
    from cachestate.compiler.plan import plan_automaton, plan_program

    if isinstance(source, Automaton):
        return plan_automaton(source, length, strategy)
    if strategy != "auto":
        raise Error("`strategy=` is for automata; a RASP program is compiled as it stands")
    return plan_program(source.expression, source.alphabet, length)


def build_checked(plan: "Plan", progress: bool = False, schedule: Schedule = DEFAULT_SCHEDULE) -> Transformer:
    """Build the planned weights, and verify them against `plan.truth`, the automaton that they should compute.

    Raise an `Error` if they give some word a wrong *label* (output), and warn if not every word could be checked.
    `schedule` gives the stages of the verification and their budgets.
    """
    # The "cascade" engine finds the labels of all words from the weights, by merging equal key-value caches.
    model, options = plan.build(), Options(engine="cascade", memory=CHECK_GB, progress=progress)
    backend = MixedPrecisionBackend(reference_backend(model, options)).without_float32()  # runs the model in float64
    expected = [Expected("its source", plan.truth)]  # the automaton, with the name that messages give it
    # `run_once` learns an automaton from the model and verifies it. Its `main` is the comparison with the expected one.
    result = run_once(backend, options, expected, schedule, budget_for(options, schedule)).main.result
    if (refuted := result.refutation) is not None:
        raise Error(
            f"the compiled weights are wrong, so they are discarded: {format_word(refuted.word)} gives "
            f"{refuted.model_label}, not {refuted.automaton_label}"
        )
    if not result.is_exact:  # not every word of up to the planned length is known to agree
        warn(f"the weights were checked on every word only up to length {result.exact_length}, and on samples past it")
    return model
