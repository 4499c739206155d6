"""The public machine classes, `Automaton` and `Weighted`.

They add comparison, conversion, saving and notebook display to `Moore` and `WeightedAutomaton`. They are separate
classes because the modules that implement those features import the base classes.
"""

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
    """An immutable, complete, deterministic Moore machine: it gives each word the label of the state where it ends.

    A DFA is the special case whose labels are `accept` and `reject`. `==` compares the alphabet, transitions, labels
    and start state as they are numbered; use `isomorphic` or `counterexample` to compare what two machines compute.

    Attributes:
        alphabet: The symbols, as distinct non-empty strings.
        delta: The transition table. `delta[state][i]` is the state after `alphabet[i]`.
        labels: Each state's label. True and False become `accept` and `reject`. Words that end in a state with the
            label None are left out of comparisons.
        start: The start state.
        names: An optional name for each state, for use in messages and reports.
        emissions: Optionally, for each label, the probability that each symbol comes next.
        missing: The absorbing state that was added as the target of the transitions that a file or another library's
            object left undefined. It is None if none was undefined. It is also None in a DFA, where the added state is
            an ordinary rejecting one.

    Raises:
        Error: If the alphabet, table, labels or emissions are malformed.

    Example:
        >>> import cachestate as cs
        >>> parity = cs.Automaton("01", delta=[[0, 1], [1, 0]], labels=["accept", "reject"])
        >>> parity.label("0110")
        'accept'
        >>> mod3 = cs.Automaton.from_function(
        ...     alphabet=[0, 1], start=0, step=lambda ones, bit: (ones + bit) % 3, label=lambda ones: ones == 0
        ... )
        >>> parity.counterexample(mod3)
        ('1', '1')
    """

    def counterexample(self, other: Automaton) -> Word | None:
        """Find a shortest word on which two machines disagree.

        Args:
            other: A machine over the same symbols, in any order.

        Returns:
            A tuple of symbols to which the machines give different labels, or None if there is none. Words that either
                machine leaves unlabelled are ignored.

        Raises:
            Error: If the alphabets differ.
        """
        return compare.counterexample(self, other)

    def isomorphic(self, other: Automaton) -> bool:
        """Check whether two machines are the same once they are minimised.

        Args:
            other: The machine to compare with.

        Returns:
            Whether the minimal machines differ only in the order of their states and symbols. If either gives the empty
                word no label, that word is ignored.
        """
        return compare.isomorphism(self, other) is not None

    def to_aalpy(self) -> Any:
        """Convert to AALpy's `Dfa` or `MooreMachine`, or to its `MealyMachine` if the empty word has no label."""
        return interop.to_aalpy(self)

    def to_automata_lib(self) -> Any:
        """Convert to automata-lib's `DFA`. Every label must be `accept` or `reject`."""
        return interop.to_automata_lib(self)

    def to_networkx(self) -> Any:
        """Convert to a networkx `MultiDiGraph`, with `label` on each node and edge, and `start` on the graph."""
        return interop.to_networkx(self)

    def _repr_svg_(self) -> str | None:
        return _picture(self)

    def save(self, path: PathLike, *, layout: str = "auto") -> None:
        """Write the machine's reachable states to a file, or draw them.

        Args:
            path: The file, whose extension selects the format: .json, .dot, .gv, .jff (JFLAP) or .att (AT&T text), or
                for a picture .svg, .png, .pdf or .tex (TikZ).
            layout: How a picture places the states: "auto", "circle" or "line".
        """
        write_automaton(self, path, layout)


@dataclass(frozen=True, eq=False, repr=False)
class Weighted(WeightedAutomaton):
    """An immutable weighted automaton that defines a stochastic process, a distribution over infinite words.

    The process begins with the word a1 ... an with probability `initial @ M[a1] @ ... @ M[an] @ final`, where M[a] is
    the matrix of the symbol a. A hidden Markov model is the special case with no negative entry (`is_markov`).

    Attributes:
        alphabet: The symbols, as distinct non-empty strings.
        initial: The initial weights [state].
        matrices: The transition weights [symbol, state, state]. `matrices[i]` is the matrix of `alphabet[i]`.
        final: The final weights [state], which are all 1 in the usual form of a hidden Markov model.

    Raises:
        Error: If the shapes disagree, the next symbol's probabilities do not sum to 1, or a short word has a
            probability below -0.01.

    Example:
        >>> import cachestate as cs
        >>> coin = cs.Weighted("HT", initial=[1], matrices=[[[0.25]], [[0.75]]], final=[1])
        >>> coin.probability("HT")
        0.1875
        >>> coin.is_markov
        True
    """

    def _repr_svg_(self) -> str | None:
        return _picture(self)

    def save(self, path: PathLike, *, layout: str = "auto") -> None:
        """Write the machine to a file, or draw it.

        Args:
            path: The file, whose extension selects the format. Only .json can be read back; .dot, .gv, .svg, .png, .pdf
                and .tex (TikZ) give pictures.
            layout: How an .svg, .png, .pdf or .tex picture places the states: "auto", "circle" or "line".
        """
        write_automaton(self, path, layout)


def _picture(machine: Moore | WeightedAutomaton) -> str | None:
    """Return an SVG for a notebook to display, or None if the machine is too large to draw."""
    try:
        picture = render(machine, "picture.svg")  # the name only selects the format
    except LimitError:
        return None
    return picture if isinstance(picture, str) else picture.decode()


def as_weighted(machine: WeightedAutomaton) -> Weighted:
    """Return the same weighted automaton as an instance of the public class."""
    return Weighted(machine.alphabet, machine.initial, machine.matrices, machine.final)


def as_automaton(machine: Moore) -> Automaton:
    """Return the same Moore machine as an instance of the public class."""
    return Automaton(**vars(machine))
