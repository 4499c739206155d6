"""Machines as users hold them: they can also compare, convert and save themselves."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cachestate.automata import compare, interop
from cachestate.automata.formats import render, write_automaton
from cachestate.automata.moore import Moore, Word
from cachestate.automata.processes.weighted import WeightedAutomaton
from cachestate.util.errors import LimitError
from cachestate.util.files import PathLike


@dataclass(frozen=True)
class Automaton(Moore):
    """A complete Moore machine. A DFA is one whose labels are `accept` and `reject`.

    `delta[state][i]` is the state after `alphabet[i]`. A state with the label None is not scored.
    `emissions` gives, for each label, the probabilities of the next symbol. In a machine that was read from a file and
    is no DFA, `missing` is the sink that was added for its missing moves.
    """

    def counterexample(self, other: Automaton) -> Word | None:
        """A shortest word to which both give a label, and not the same one; or None."""
        return compare.counterexample(self, other)

    def isomorphic(self, other: Automaton) -> bool:
        """Whether the minimal machines are the same, but for the order of states and symbols."""
        return compare.isomorphism(self, other) is not None

    def to_aalpy(self) -> Any:
        """A Dfa, a MooreMachine or, if the empty word is open, a MealyMachine."""
        return interop.to_aalpy(self)

    def to_automata_lib(self) -> Any:
        return interop.to_automata_lib(self)

    def to_networkx(self) -> Any:
        """A MultiDiGraph with `label` on nodes and edges, and `start` on the graph."""
        return interop.to_networkx(self)

    def _repr_svg_(self) -> str | None:
        return _picture(self)

    def save(self, path: PathLike, *, layout: str = "auto") -> None:
        """Write the machine in the format that the extension names. A picture's layout may be "circle" or "line"."""
        write_automaton(self, path, layout)


@dataclass(frozen=True, eq=False, repr=False)
class Weighted(WeightedAutomaton):
    """A weighted automaton: a process begins with a word with the probability `initial @ M[a1] @ ... @ final`.

    `matrices[i]` is the M of `alphabet[i]`. A hidden Markov model is one with no negative entry.
    """

    def _repr_svg_(self) -> str | None:
        return _picture(self)

    def save(self, path: PathLike, *, layout: str = "auto") -> None:
        """Write it as JSON, or draw it, as the extension says."""
        write_automaton(self, path, layout)


def _picture(machine: Moore | WeightedAutomaton) -> str | None:
    try:
        picture = render(machine, "picture.svg")
    except LimitError:
        return None
    return picture if isinstance(picture, str) else picture.decode()


def as_weighted(machine: WeightedAutomaton) -> Weighted:
    return Weighted(machine.alphabet, machine.initial, machine.matrices, machine.final)


def as_automaton(machine: Moore) -> Automaton:
    """What a reader gave, with the methods that users expect."""
    return Automaton(**vars(machine))
