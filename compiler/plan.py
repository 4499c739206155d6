"""The compiler's top: plan a model, refuse it if it is too large, and only then let Tracr build it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from cachestate.automata.layered.cover import Covers
from cachestate.automata.machine import Automaton
from cachestate.compiler.assembly import Layout, assemble, lay_out
from cachestate.compiler.inference import infer_tables
from cachestate.compiler.meaning import Meaning, causal_meaning
from cachestate.compiler.parts import program_parts
from cachestate.compiler.program import Program, lower
from cachestate.compiler.strategies import AUTOMATIC, CONSTANT_DEPTH, STRATEGIES
from cachestate.models.config import vocabulary
from cachestate.models.transformer import Transformer
from cachestate.util.errors import Error, LimitError

MAX_LENGTH = 1024
MEMORY_GB = 4
DEPTH_COST = 1.5  # a model whose depth grows with the length must be this much smaller to be chosen
BYTES_PER_WEIGHT = 24  # float64, and the copies that building and reading a model make


@dataclass(frozen=True)
class Plan:
    layout: Layout
    alphabet: tuple[str, ...]
    outputs: tuple[str, ...]
    truth: Automaton  # what the weights must compute in range
    strategy: str | None = None  # None for a RASP program
    passed_over: tuple[str, ...] = ()  # what `auto` found of the other strategies

    def build(self) -> Transformer:
        start = self.truth.labels[self.truth.start] if self.strategy else None  # RASP has no empty word
        weights = assemble(self.layout, None if start is None else self.outputs.index(start))
        tokens = {"vocab": vocabulary(self.alphabet), "alphabet": list(range(1, len(self.alphabet) + 1)), "prompt": [0]}
        return Transformer.from_weights({**tokens, "outputs": self.outputs, "empty_word": start is not None}, weights)


def plan_program(expression: Any, alphabet: Sequence[Any], length: int) -> Plan:
    program, meaning = _understood(expression, alphabet, length)
    outputs = tuple(dict.fromkeys(meaning.labels))
    place = {label: number for number, label in enumerate(outputs)}
    parts = program_parts(program, meaning.tables, [place[label] for label in meaning.labels], len(outputs))
    return _within_limit(Plan(lay_out(parts, length), meaning.behaviour.alphabet, outputs, _cover(meaning, length)))


def program_automaton(expression: Any, alphabet: Sequence[Any], length: int) -> Automaton:
    return _cover(_understood(expression, alphabet, length)[1], length)


def _understood(expression: Any, alphabet: Sequence[Any], length: int) -> tuple[Program, Meaning]:
    _check_length(length)
    Automaton(alphabet, [[0] * len(alphabet)], [""])  # checks the alphabet
    program = lower(expression, alphabet)
    return program, causal_meaning(program, max(length, 1))


def _cover(meaning: Meaning, length: int) -> Automaton:
    return Covers(meaning.behaviour).at(length).automaton


def plan_automaton(automaton: Automaton, length: int, strategy: str) -> Plan:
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
    minimal, positions = automaton.minimal(), max(length, 1)
    outputs = tuple(sorted({label for label in minimal.labels if label is not None}))
    if not outputs:
        raise Error("no state has a label")
    if automaton.is_partial:  # any output will do for a state that is not scored
        automaton = replace(automaton, labels=[outputs[0] if label is None else label for label in automaton.labels])
    place = {label: number for number, label in enumerate(outputs)}
    program = lower(STRATEGIES[strategy](automaton, place, positions), range(len(automaton.alphabet)))
    tables = infer_tables(program, positions)
    parts = program_parts(program, tables, tables[program.output].values, len(outputs))
    return Plan(lay_out(parts, length), tuple(automaton.alphabet), outputs, minimal, strategy)


def _check_length(length: int) -> None:
    if not isinstance(length, int) or not 0 <= length <= MAX_LENGTH:
        raise LimitError(f"`max_length=` must be a whole number from 0 to {MAX_LENGTH}, not {length!r}")


def _within_limit(plan: Plan) -> Plan:
    needed = plan.layout.size * BYTES_PER_WEIGHT / 1e9
    if needed > MEMORY_GB:
        length = plan.layout.length
        other = ' or `strategy="auto"`' if plan.strategy and not plan.passed_over else ""
        raise LimitError(
            f"the model needs about {needed:.1f} GB at length {length} (limit {MEMORY_GB} GB); "
            f"try `max_length={max(min(int(length * MEMORY_GB / needed), length - 1), 1)}`{other}"
        )
    return plan
