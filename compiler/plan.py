"""The compiler's entry point: plan a transformer for a RASP program or an automaton.

Planning gives the model's exact size without building any weights. So a model that is too large is refused early, and
the *strategies* (ways to write an automaton in RASP) can be compared cheaply. `Plan.build` then builds the weights with
Tracr.

A *label* is the output for a word, such as "accept". A RASP expression is *lowered* to a flat list of variables, and a
variable's *table* lists the values that it can take. The heads and neurons that compute the variables are the *parts*,
and a `Layout` assigns those to blocks and residual dimensions. `layout.size` is the number of weights.

RASP (Weiss et al. 2021) is a language for transformer computations, and Tracr (Lindner et al. 2023) is its compiler.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from cachestate.automata.layered.cover import Covers
from cachestate.automata.machine import Automaton
from cachestate.compiler.assembly import Layout, assemble, lay_out
from cachestate.compiler.inference import infer_tables
from cachestate.compiler.parts import program_parts
from cachestate.compiler.program import Program, lower
from cachestate.compiler.semantics import Semantics, causal_semantics
from cachestate.compiler.strategies import AUTOMATIC, CONSTANT_DEPTH, STRATEGIES
from cachestate.models.config import vocabulary
from cachestate.models.transformer import Transformer
from cachestate.util.errors import Error, LimitError

MAX_LENGTH = 1024
MEMORY_GB = 4
DEPTH_COST = 1.5  # multiplies the size of a model whose depth grows with the length, when choosing a strategy
BYTES_PER_WEIGHT = 24  # a float64, and the copies made in building and loading a model


@dataclass(frozen=True)
class Plan:
    """The layout of a transformer whose weights are not built yet."""

    layout: Layout
    alphabet: tuple[str, ...]
    outputs: tuple[str, ...]  # the label that each logit stands for
    truth: Automaton  # what the model must compute on words up to the planned length
    strategy: str | None = None  # None for a RASP program
    rejected_strategies: tuple[str, ...] = ()  # for `auto`: each other strategy's size, or why it does not apply

    def build(self) -> Transformer:
        """Build the weights and return the model."""
        # The empty word's label, which the model gives at its start token (id 0). A RASP program has none.
        start = self.truth.labels[self.truth.start] if self.strategy else None
        weights = assemble(self.layout, None if start is None else self.outputs.index(start))
        tokens = {"vocab": vocabulary(self.alphabet), "alphabet": list(range(1, len(self.alphabet) + 1)), "prompt": [0]}
        return Transformer.from_weights({**tokens, "outputs": self.outputs, "empty_word": start is not None}, weights)


def plan_program(expression: Any, alphabet: Sequence[Any], length: int) -> Plan:
    """Plan a model for a RASP expression, with causal attention, on words of up to `length` symbols."""
    program, semantics = _evaluated(expression, alphabet, length)
    outputs = tuple(dict.fromkeys(semantics.labels))
    index_of = {label: number for number, label in enumerate(outputs)}
    parts = program_parts(program, semantics.tables, [index_of[label] for label in semantics.labels], len(outputs))
    return _within_limit(Plan(lay_out(parts, length), semantics.behaviour.alphabet, outputs, _cover(semantics, length)))


def program_automaton(expression: Any, alphabet: Sequence[Any], length: int) -> Automaton:
    """Return the minimal automaton that agrees with a RASP expression on words of up to `length` symbols."""
    return _cover(_evaluated(expression, alphabet, length)[1], length)


def _evaluated(expression: Any, alphabet: Sequence[Any], length: int) -> tuple[Program, Semantics]:
    """Validate the arguments, lower the expression, and evaluate it on all words of up to `length` symbols at once.

    The `Semantics` has every word's label (`behaviour`), the variables' `tables`, and in `labels` the label for each
    value of the output variable.
    """
    _check_length(length)
    Automaton(alphabet, [[0] * len(alphabet)], [""])  # raises if the alphabet is invalid
    program = lower(expression, alphabet)
    return program, causal_semantics(program, max(length, 1))


def _cover(semantics: Semantics, length: int) -> Automaton:
    """Return a minimal cover automaton: one with the fewest states that gives the program's labels up to `length`."""
    return Covers(semantics.behaviour).at(length).automaton


def plan_automaton(automaton: Automaton, length: int, strategy: str) -> Plan:
    """Plan a model that computes an automaton on words of up to `length` symbols.

    `strategy` is a key of `STRATEGIES`, or "auto" to try those in `AUTOMATIC` and take the one with the fewest weights,
    after the penalty `DEPTH_COST`. Raises `Error` if it does not apply, and `LimitError` if the model is too large.
    """
    _check_length(length)
    if strategy != "auto":
        if strategy not in STRATEGIES:
            raise Error(f'there is no strategy "{strategy}"; choose auto, {", ".join(STRATEGIES)}')
        try:
            return _within_limit(_planned(automaton, length, strategy))
        except Error as error:
            raise type(error)(f"the {strategy} strategy does not fit: {error}") from error
    plans, notes = [], {}
    for name in AUTOMATIC:
        try:
            plans.append(_planned(automaton, length, name))
            notes[name] = f"{plans[-1].layout.size:,} weights"
        except Error as error:
            notes[name] = str(error)
    if not plans:
        raise LimitError(f"no strategy can compile this automaton; for the {name}, {notes[name]}")
    best = min(plans, key=lambda plan: plan.layout.size * (1 if plan.strategy in CONSTANT_DEPTH else DEPTH_COST))
    others = tuple(f"{name}: {note}" for name, note in notes.items() if name != best.strategy)
    return _within_limit(Plan(best.layout, best.alphabet, best.outputs, best.truth, best.strategy, others))


def _planned(automaton: Automaton, length: int, strategy: str) -> Plan:
    """Plan a model with one strategy, without checking its size."""
    minimal, positions = automaton.minimal(), max(length, 1)
    outputs = tuple(sorted({label for label in minimal.labels if label is not None}))
    if not outputs:
        raise Error("no state has a label")
    if automaton.is_partial:  # some non-empty words have no label, so any output will do for them
        automaton = replace(automaton, labels=[outputs[0] if label is None else label for label in automaton.labels])
    index_of = {label: number for number, label in enumerate(outputs)}
    expression = STRATEGIES[strategy](automaton, index_of, positions)  # from symbol indices to indices into `outputs`
    program = lower(expression, range(len(automaton.alphabet)))
    tables = infer_tables(program, positions)
    parts = program_parts(program, tables, tables[program.output].values, len(outputs))
    return Plan(lay_out(parts, length), tuple(automaton.alphabet), outputs, minimal, strategy)


def _check_length(length: int) -> None:
    if not isinstance(length, int) or not 0 <= length <= MAX_LENGTH:
        raise LimitError(f"`max_length=` must be a whole number from 0 to {MAX_LENGTH}, not {length!r}")


def _within_limit(plan: Plan) -> Plan:
    """Return the plan, or raise `LimitError` if the model would not fit in memory."""
    needed = plan.layout.size * BYTES_PER_WEIGHT / 1e9
    if needed > MEMORY_GB:
        length = plan.layout.length
        other = ' or `strategy="auto"`' if plan.strategy and not plan.rejected_strategies else ""
        raise LimitError(
            f"the model needs about {needed:.1f} GB at length {length} (limit {MEMORY_GB} GB); "
            f"try `max_length={max(min(int(length * MEMORY_GB / needed), length - 1), 1)}`{other}"
        )
    return plan
