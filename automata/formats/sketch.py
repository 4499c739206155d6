"""What a picture of a machine shows, before anything has a place."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from cachestate.automata.moore import ACCEPT, Moore, spell
from cachestate.automata.processes.weighted import WeightedAutomaton

MAX_LISTED = 8  # symbols on one arrow
MAX_LINE = 200  # characters
FAINT = 0.005  # a weight that would be written as 0.00 gets no arrow

Ends = tuple[int, int]  # moves between the same two states share one arrow


@dataclass(frozen=True)
class State:
    lines: list[str]
    shape: str = "box"  # or "circle" or "doublecircle"


@dataclass(frozen=True)
class Sketch:
    states: dict[int, State]
    arrows: dict[Ends, list[str]]  # the lines beside each
    start: int | None


def sketch_of(machine: Moore | WeightedAutomaton) -> Sketch:
    whole = _of_automaton(machine) if isinstance(machine, Moore) else _of_weighted(machine)
    states = {number: State(_cut(state.lines), state.shape) for number, state in whole.states.items()}
    return Sketch(states, {ends: _cut(lines) for ends, lines in whole.arrows.items()}, whole.start)


def _cut(lines: list[str]) -> list[str]:
    return [line if len(line) <= MAX_LINE else line[:MAX_LINE] + "..." for line in lines]


def _of_automaton(automaton: Moore) -> Sketch:
    """With emissions, a move has its probability. Impossible ones, and states that only they enter, are left out."""
    moves, emissions = defaultdict(list), automaton.emissions or {}
    for state, (label, row) in enumerate(zip(automaton.labels, automaton.delta)):
        probabilities = emissions.get(label or "")
        for number, (symbol, target) in enumerate(zip(automaton.alphabet, row)):
            if probabilities is None:
                moves[state, target].append(spell([symbol]))
            elif probabilities[number] > 0:
                moves[state, target].append(f"{spell([symbol])}: {_chance(probabilities[number])}")
    entered = {automaton.start, *(target for source, target in moves if source != target)}
    states = {state: _state(automaton, state) for state in range(automaton.states) if state in entered or not emissions}
    arrows = {ends: _listed(own) if emissions else [", ".join(_listed(own))] for ends, own in moves.items()}
    return Sketch(states, {ends: lines for ends, lines in arrows.items() if ends[0] in states}, automaton.start)


def _state(automaton: Moore, state: int) -> State:
    label = automaton.labels[state]
    if label is None or automaton.is_dfa or _only_numbers_emissions(automaton, label):
        return State([f"s{state}"], "doublecircle" if label == ACCEPT else "circle")
    return State([f"s{state}", label if label.isprintable() and label.strip() else repr(label)])


def _only_numbers_emissions(automaton: Moore, label: str) -> bool:
    """Such as `d0`, where no two states share one. The arrows then say all that it does."""
    is_own = len(set(automaton.labels)) == automaton.states
    return is_own and label in (automaton.emissions or {}) and re.fullmatch(r"d\d+", label) is not None


def _of_weighted(machine: WeightedAutomaton) -> Sketch:
    states, moves = {}, defaultdict(list)
    for state, (initial, final) in enumerate(zip(machine.initial, machine.final)):
        ending = [] if np.allclose(machine.final, 1) else [f"final {final:z.2f}"]
        states[state] = State([f"s{state}", f"start {initial:z.2f}", *ending])
    for symbol, state, target in np.argwhere(np.abs(machine.matrices) >= FAINT).tolist():
        weight = machine.matrices[symbol, state, target]
        moves[state, target].append(f"{spell([machine.alphabet[symbol]])}: {weight:.2f}")
    return Sketch(states, {ends: _listed(own) for ends, own in moves.items()}, None)


def _chance(probability: float) -> str:
    """Near 0 and near 1 it takes more digits, so that a faint arrow and its sibling still add up."""
    if probability < FAINT:
        return f"{probability:.1g}"
    return f"{probability:.3f}" if 1 - FAINT < probability < 1 - FAINT / 10 else f"{probability:.2f}"


def _listed(moves: list[str]) -> list[str]:
    return moves[:MAX_LISTED] + ["..."] * (len(moves) > MAX_LISTED)
