"""A formula for what each head reads of the cache.

A formula is a small machine that runs beside the head's own. It fits if, on every move of their product, the
head's input and the formula's value decide what later blocks see. The coarsest formula that fits is named, so a
count that is only used modulo 2 is named as that. Nothing depends on coordinates, so a rotation changes nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
import sympy

from cachestate.analysis.heads import HeadTrace
from cachestate.automata.levelled.behaviour import stacked
from cachestate.automata.levelled.levels import Levels
from cachestate.automata.levelled.rows import number_rows
from cachestate.automata.machine import Automaton
from cachestate.automata.paths import live_states
from cachestate.base.arrays import IntArray, ints

MAX_MODULUS = 64
MAX_JOINT = 200_000  # combinations of all heads' classes at one position
MAX_PAIRED_STATES = 24
Step = Callable[[IntArray, IntArray, IntArray], IntArray]  # old value, symbol, letter to new value


@dataclass(frozen=True)
class Summary:
    trace: HeadTrace
    kind: str  # "count", "count modulo", "last", "offset", "position" or "table"
    formula: sympy.Expr
    text: str
    values: Levels  # writes the summary's value

    @property
    def name(self) -> str:
        return f"{self.trace.block}.{self.trace.head}"

    def to_dict(self) -> dict[str, Any]:
        place = {"block": self.trace.block, "head": self.trace.head, "classes_checked": len(self.trace.levels.target)}
        return place | {"kind": self.kind, "formula": str(self.formula), "text": self.text}


def summarise(trace: HeadTrace, alphabet: Sequence[str]) -> Summary:
    if positional := _by_position(trace):
        return positional
    if found := list(_formulas(trace, alphabet)):
        return min(found, key=lambda summary: len(np.unique(summary.values.letter)))
    text = f"one of {len(set(trace.read.tolist()))} values, which no formula fits"
    return Summary(trace, "table", sympy.Function("table")(sympy.Symbol("w")), text, trace.levels.rewritten(trace.read))


def _formulas(trace: HeadTrace, alphabet: Sequence[str]) -> Iterator[Summary]:
    """Over the symbols first; then over what earlier blocks wrote, which has no name."""
    count, last, symbols = sympy.Function("count"), sympy.Function("last"), range(len(alphabet))
    sizes = range(1, len(alphabet) + 1) if len(alphabet) <= 5 else (1, len(alphabet))
    attended = trace.attends.sum(0)[trace.key] > 0
    subsets = [subset for size in sizes for subset in combinations(symbols, size)]
    subsets.append(tuple(np.flatnonzero(attended[trace.levels.letter].all(0)).tolist()))
    marks: list[tuple[list[str], str, Callable, Callable]] = [
        (names, " or ".join(names), lambda a, _, chosen=subset: np.isin(a, chosen), lambda a, _: a)
        for subset in dict.fromkeys(filter(None, subsets))
        for names in [[alphabet[symbol] for symbol in subset]]
    ]
    marks.append(
        (["marked"], "positions that earlier blocks marked", lambda _, n: attended[n], lambda _, n: trace.value[n])
    )
    for names, text, marked, value in marks:
        arguments = [sympy.Symbol(name) for name in names]
        levels, letter, tally = _beside(trace.levels, lambda old, a, n: old + marked(a, n))  # noqa: B023
        if _decides(trace, letter, tally):
            modulus = next(
                (k for k in range(2, min(MAX_MODULUS, tally.max() * 2 // 3) + 1) if _decides(trace, letter, tally % k)),
                None,
            )
            if modulus is None:
                yield Summary(trace, "count", count(*arguments), f"the count of {text}", levels.rewritten(tally))
            else:
                formula, said = sympy.Mod(count(*arguments), modulus), f"the count of {text} modulo {modulus}"
                yield Summary(trace, "count modulo", formula, said, levels.rewritten(tally % modulus))
        levels, letter, latest = _beside(trace.levels, lambda old, a, n: np.where(marked(a, n), 1 + value(a, n), old))  # noqa: B023
        if _decides(trace, letter, latest):
            yield Summary(trace, "last", last(*arguments), f"the last occurrence of {text}", levels.rewritten(latest))


def _beside(levels: Levels, step: Step) -> tuple[Levels, IntArray, IntArray]:
    """The product with a formula that starts at 0; and for each of its letters, the old letter and the value."""
    symbols = levels.target.shape[1]
    node, value, first, targets, written = ints([0]), ints([0]), [0, 1], [], []
    for _ in range(levels.length):
        letter, node = levels.letter[node].ravel(), levels.target[node].ravel()
        value = step(value.repeat(symbols), ints(np.arange(len(letter)) % symbols), letter)
        number, kept = number_rows(np.column_stack([node, value]))
        targets.append(first[-1] + number.reshape(-1, symbols))
        written.append(np.column_stack([letter, value]))
        first.append(first[-1] + len(kept))
        node, value = node[kept], value[kept]
    number, kept = number_rows(pairs := np.concatenate(written))
    return stacked(first, targets, [number.reshape(-1, symbols)], symbols), pairs[kept, 0], pairs[kept, 1]


def _is_function(arguments: Sequence[np.ndarray], result: np.ndarray) -> bool:
    return len(number_rows(np.column_stack(arguments)).first) == len(
        number_rows(np.column_stack([*arguments, result])).first
    )


def _decides(trace: HeadTrace, letter: IntArray, value: IntArray) -> bool:
    return _is_function([trace.before[letter], value], trace.after[letter])


def _by_position(trace: HeadTrace) -> Summary | None:
    """A head that, at each position, attends to at most one position whatever the word."""
    levels, sources = trace.levels, dict[int, int]()
    written = [np.unique(levels.letter[start:end]) for start, end in zip(levels.first[:-2], levels.first[1:])]
    for position, letters in enumerate(written):
        rows = trace.attends[np.unique(trace.query[letters])]
        seen = {earlier: rows[:, trace.key[written[earlier]]] for earlier in range(position + 1)}
        seen = {earlier: block for earlier, block in seen.items() if block.any()}
        if len(seen) > 1 or not all(block.all() for block in seen.values()):
            return None
        if seen:
            sources[position] = min(seen)
    value, now, values = sympy.Function("value"), sympy.Symbol("t"), levels.rewritten(trace.read)
    if len(offsets := {position - source for position, source in sources.items()}) == 1:
        (offset,) = offsets
        return Summary(trace, "offset", value(now - offset), f"the value at offset {offset}", values)
    pairs = ", ".join(
        f"{position + 1} reads {source + 1}" for position, source in sources.items() if position != source
    )
    summary = Summary(trace, "position", value(sympy.Function("source")(now)), "the value at a fixed position", values)
    return replace(summary, text=f"{summary.text}: {pairs[:60]}{'...' * (len(pairs) > 60)}") if sources else None


def level_sets(summaries: Sequence[Summary], automaton: Automaton, sink: str | None) -> dict[str, Any]:
    """What decides the state on every word in range, and which heads' values never coincide for two states."""
    if not summaries:
        return {"decided_by": None, "pairs": []}
    delta, symbols, machines = ints(automaton.delta), len(automaton.alphabet), [s.values for s in summaries]
    nodes, state, seen = np.zeros((1, len(machines)), np.int32), ints([automaton.start]), []
    for position in range(min(machine.length for machine in machines)):
        state, symbol = delta[state].ravel(), np.arange(len(state) * symbols) % symbols
        values = [machine.letter[column].ravel() for machine, column in zip(machines, nodes.T)]
        nodes = np.column_stack([machine.target[column].ravel() for machine, column in zip(machines, nodes.T)])
        rows = np.column_stack([state, np.full(len(state), position), symbol, *values])
        seen.append(rows[number_rows(rows).first])
        kept = number_rows(np.column_stack([nodes, state])).first
        nodes, state = nodes[kept], state[kept]
        if len(kept) > MAX_JOINT:
            break
    rows = np.concatenate(seen)
    states, positions, last, *columns = rows[live_states(automaton, sink)[rows[:, 0]]].T
    helps = {"the summaries": [], "the summaries and the last symbol": [last]}
    helps["the summaries, the last symbol and the position"] = [last, positions]
    decided = next((name for name, more in helps.items() if _is_function([*columns, *more], states)), None)
    pairs = []
    for one, other in combinations(range(automaton.states if automaton.states <= MAX_PAIRED_STATES else 0), 2):
        both = (states == one) | (states == other)
        apart = [
            s.name
            for s, column in zip(summaries, columns)
            if _is_function([column[both], positions[both]], states[both])
        ]
        pairs.append({"states": [one, other], "told_apart_by": apart})
    return {"decided_by": decided, "length": len(seen), "pairs": pairs}
