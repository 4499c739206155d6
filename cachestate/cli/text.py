"""Tables for the terminal: aligned columns, an automaton's transitions, and a weighted automaton's matrices."""

from collections.abc import Callable, Sequence

from cachestate.automata.machine import Automaton, Weighted
from cachestate.automata.moore import format_word
from cachestate.pipeline.statement import counted  # a number with its noun, such as "2 states"

MAX_ROWS = 200  # a longer transition table is useful only as a file
MAX_SHOWN_WEIGHTS = 400  # about a screenful


def columns(rows: list[list[str]]) -> str:
    """Format rows of cells as left-aligned columns."""
    cells = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in cells)


def transitions(automaton: Automaton, names: Sequence[str] | None = None, as_typed: Callable[[str], str] = str) -> str:
    """Return the transition table, with the states' `names` in place of their numbers if there are any.

    A state's *label* is its output. If the automaton has `emissions`, which map a label to the next symbol's
    probabilities, a transition is shown with its probability, or as "-" if that is 0. `as_typed` turns a symbol or a
    label into the text that a user would type, such as " cat" for the token "Ġcat".
    """
    names = names or list(map(str, range(automaton.states)))
    rows = [["state", "label", *(f"on {format_word([as_typed(symbol)])}" for symbol in automaton.alphabet)]]
    for state, (label, row) in enumerate(zip(automaton.labels[:MAX_ROWS], automaton.delta)):
        moves = [names[target] for target in row]
        if probabilities := (automaton.emissions or {}).get(label or ""):
            moves = [
                f"{names[target]} ({probability:.3g})" if probability else "-"
                for target, probability in zip(row, probabilities)
            ]
        rows.append([names[state], "(none)" if label is None else as_typed(label), *moves])
    rest = automaton.states - MAX_ROWS
    return columns(rows) + (f"\n... and {counted(rest, 'more state')}; --out writes them all" if rest > 0 else "")


def matrices(machine: Weighted) -> str:
    """Return a weighted automaton's initial vector, final vector and transition matrices as one table.

    If it has too many weights, return a note that says so instead.
    """
    if machine.matrices.size > MAX_SHOWN_WEIGHTS:
        return f"--out writes the matrices; {machine.matrices.size:,} weights are too many to print"
    rows = [["symbol", "from", *(f"to {state}" for state in range(machine.states))]]
    named = [("(initial)", "", machine.initial), ("(final)", "", machine.final)]
    named += [
        (symbol, str(state), row)
        for symbol, matrix in zip(machine.alphabet, machine.matrices)
        for state, row in enumerate(matrix)
    ]
    return columns(rows + [[name, state, *(f"{weight:z.3f}" for weight in row)] for name, state, row in named])
