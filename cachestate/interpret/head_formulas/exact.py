"""The formula that a head reads on every word, where the cascade has its exact classes.

A formula is a small machine that runs beside the head's own. It fits if, on every move of their product, the
head's input and the formula's value decide what later blocks see. The coarsest formula that fits is named, so a
count that is only used modulo 2 is named as that. Nothing depends on coordinates, so a rotation changes nothing.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from cachestate.automata.layered.behaviour import stacked
from cachestate.automata.layered.dag import LayeredDag
from cachestate.automata.layered.rows import number_rows
from cachestate.interpret.head_formulas.candidates import MAX_SUBSETS
from cachestate.interpret.head_formulas.rules import is_function
from cachestate.interpret.head_formulas.traces import HeadTrace
from cachestate.util.arrays import IntArray, ints

MAX_MODULUS = 64
MAX_QUEUES = 256  # of values on their way to a head that reads some positions back
Step = Callable[[IntArray, IntArray, IntArray], IntArray]  # old value, symbol, letter to new value


@dataclass(frozen=True)
class Exact:
    trace: HeadTrace
    kind: str  # "count", "count modulo", "last", "offset", "position" or "table"
    values: LayeredDag  # writes the summary's value
    symbols: tuple[int, ...] | None = None  # that it counts or looks for; None for the positions that it attends to
    number: int = 0  # the modulus, or the offset
    sources: tuple[tuple[int, int], ...] = ()  # positions, each with the one that it reads
    is_fetched: bool = False  # whether its values are the classes of what it fetches, and -1 for nothing
    is_own: bool = True  # False if the head does not tell the marked positions: the formula fits by what it is given


def exact_summary(trace: HeadTrace) -> Exact:
    if positional := _by_position(trace):
        return positional
    found = min(_formulas(trace), key=lambda own: (not own.is_own, len(np.unique(own.values.letter))), default=None)
    return found or Exact(trace, "table", trace.levels.rewritten(trace.read))


def _formulas(trace: HeadTrace) -> Iterator[Exact]:
    """Over the symbols first; then over what earlier blocks wrote."""
    count, attended = trace.levels.target.shape[1], trace.attended
    sizes = range(1, count + 1) if count <= MAX_SUBSETS else (1, count)
    subsets = [subset for size in sizes for subset in combinations(range(count), size)]
    subsets.append(tuple(np.flatnonzero(attended[trace.levels.letter].all(0)).tolist()))
    marks: list[tuple[tuple[int, ...] | None, Callable, Callable]] = [
        (subset, lambda a, _, chosen=subset: np.isin(a, chosen), lambda a, _: a)
        for subset in dict.fromkeys(filter(None, subsets))
    ]
    marks.append((None, lambda _, n: attended[n], lambda _, n: trace.value[n]))
    for symbols, marked, value in marks:
        is_own = _tells(trace, marked)
        levels, letter, tally = _beside(trace.levels, lambda old, a, n: old + marked(a, n))  # noqa: B023
        if _decides(trace, letter, tally):
            moduli = range(2, min(MAX_MODULUS, tally.max() * 2 // 3) + 1)
            if modulus := next((k for k in moduli if _decides(trace, letter, tally % k)), None):
                tally = tally % modulus
            kind = "count modulo" if modulus else "count"
            yield Exact(trace, kind, levels.rewritten(tally), symbols, modulus or 0, is_own=is_own)
        levels, letter, latest = _beside(trace.levels, lambda old, a, n: np.where(marked(a, n), 1 + value(a, n), old))  # noqa: B023
        if _decides(trace, letter, latest):
            yield Exact(trace, "last", levels.rewritten(latest - 1), symbols, is_fetched=symbols is None, is_own=is_own)


def _tells(trace: HeadTrace, marked: Callable) -> bool:
    """Whether the head attends to every marked position, and gets another value from any other that it attends to."""
    moves = trace.levels.letter[: trace.levels.first[-2]]  # [node, symbol]
    letters, symbols = moves.ravel(), np.arange(moves.size) % moves.shape[1]
    marks, seen = marked(symbols, letters), trace.attended[letters]
    return bool(seen[marks].all()) and is_function([trace.value[letters][seen]], marks[seen])


def _beside(levels: LayeredDag, step: Step) -> tuple[LayeredDag, IntArray, IntArray]:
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


def _decides(trace: HeadTrace, letter: IntArray, value: IntArray) -> bool:
    return is_function([trace.before[letter], value], trace.after[letter])


def _by_position(trace: HeadTrace) -> Exact | None:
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
    values, offsets = levels.rewritten(trace.read), {position - source for position, source in sources.items()}
    if len(offsets) == 1:
        offset = offsets.pop()
        fetched = _fetched_values(trace, offset)
        return Exact(trace, "offset", fetched or values, number=offset, is_fetched=fetched is not None)
    return Exact(trace, "position", values, sources=tuple(sources.items())) if sources else None


def _fetched_values(trace: HeadTrace, offset: int) -> LayeredDag | None:
    """The last values are kept as the digits of a number."""
    base = int(trace.value.max()) + 2
    if (queues := base ** (offset + 1)) > MAX_QUEUES:
        return None
    levels, letter, queue = _beside(trace.levels, lambda old, _, n: (old * base + 1 + trace.value[n]) % queues)
    fetched = queue // base**offset - 1
    return levels.rewritten(fetched) if _decides(trace, letter, fetched) else None
