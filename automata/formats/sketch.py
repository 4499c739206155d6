"""The content of a state diagram before layout: each state's text and shape, and each arrow's text.

A state's *label* is its output in a Moore machine, or None if it has none.
"""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from cachestate.automata.moore import ACCEPT, Moore, format_word
from cachestate.automata.processes.weighted import WeightedAutomaton

MAX_LISTED = 8  # the most symbols that are listed on one arrow
MAX_LINE = 200  # the most characters on one line
MIN_WEIGHT = 0.005  # a weight that would be written as 0.00 gets no arrow

Ends = tuple[int, int]  # source and target; transitions that have the same ones share an arrow


@dataclass(frozen=True)
class State:
    """The text and shape of one state."""

    lines: list[str]
    shape: str = "box"  # or "circle" or "doublecircle"


@dataclass(frozen=True)
class Sketch:
    """A state diagram without positions."""

    states: dict[int, State]
    arrows: dict[Ends, list[str]]  # the lines of text on each arrow
    start: int | None  # None for a weighted automaton, whose states show their initial weights


def sketch_of(machine: Moore | WeightedAutomaton) -> Sketch:
    """Return the diagram of a machine, with long lines truncated."""
    whole = _of_automaton(machine) if isinstance(machine, Moore) else _of_weighted(machine)
    states = {number: State(_truncated(state.lines), state.shape) for number, state in whole.states.items()}
    return Sketch(states, {ends: _truncated(lines) for ends, lines in whole.arrows.items()}, whole.start)


def _truncated(lines: list[str]) -> list[str]:
    return [line if len(line) <= MAX_LINE else line[:MAX_LINE] + "..." for line in lines]


def _of_automaton(automaton: Moore) -> Sketch:
    """Sketch a Moore machine.

    If its labels stand for next-symbol probabilities (`emissions`), each transition shows its probability. Impossible
    transitions, and states that only they enter, are left out.
    """
    moves, emissions = defaultdict(list), automaton.emissions or {}
    for state, (label, row) in enumerate(zip(automaton.labels, automaton.delta)):
        probabilities = emissions.get(label or "")
        for number, (symbol, target) in enumerate(zip(automaton.alphabet, row)):
            if probabilities is None:
                moves[state, target].append(format_word([symbol]))
            elif probabilities[number] > 0:
                moves[state, target].append(f"{format_word([symbol])}: {_format_probability(probabilities[number])}")
    entered = {automaton.start, *(target for source, target in moves if source != target)}
    states = {state: _state(automaton, state) for state in range(automaton.states) if state in entered or not emissions}
    arrows = {
        ends: _abbreviated(texts) if emissions else [", ".join(_abbreviated(texts))] for ends, texts in moves.items()
    }
    return Sketch(states, {ends: lines for ends, lines in arrows.items() if ends[0] in states}, automaton.start)


def _state(automaton: Moore, state: int) -> State:
    label = automaton.labels[state]
    if label is None or automaton.is_dfa or _is_redundant_label(automaton, label):
        return State([f"s{state}"], "doublecircle" if label == ACCEPT else "circle")
    return State([f"s{state}", label if label.isprintable() and label.strip() else repr(label)])


def _is_redundant_label(automaton: Moore, label: str) -> bool:
    """Return whether a label is only a generated name, such as `d0`, for the probabilities on the state's arrows.

    No label is redundant if two states share one, since the labels then show which states emit alike.
    """
    labels_are_distinct = len(set(automaton.labels)) == automaton.states
    return labels_are_distinct and label in (automaton.emissions or {}) and re.fullmatch(r"d\d+", label) is not None


def _of_weighted(machine: WeightedAutomaton) -> Sketch:
    states, moves = {}, defaultdict(list)
    for state, (initial, final) in enumerate(zip(machine.initial, machine.final)):
        ending = [] if np.allclose(machine.final, 1) else [f"final {final:z.2f}"]
        states[state] = State([f"s{state}", f"start {initial:z.2f}", *ending])
    for symbol, state, target in np.argwhere(np.abs(machine.matrices) >= MIN_WEIGHT).tolist():
        weight = machine.matrices[symbol, state, target]
        moves[state, target].append(f"{format_word([machine.alphabet[symbol]])}: {weight:.2f}")
    return Sketch(states, {ends: _abbreviated(texts) for ends, texts in moves.items()}, None)


def _format_probability(probability: float) -> str:
    """Format a probability with two decimals, or more if two would round it to 0 or 1. Over 0.9995 it is "1.00"."""
    if probability < MIN_WEIGHT:
        return f"{probability:.1g}"
    return f"{probability:.3f}" if 1 - MIN_WEIGHT < probability < 1 - MIN_WEIGHT / 10 else f"{probability:.2f}"


def _abbreviated(moves: list[str]) -> list[str]:
    return moves[:MAX_LISTED] + ["..."] * (len(moves) > MAX_LISTED)
