"""Find a formula for what a head reads that holds on every word, from the head's exact transducer.

The transducer is a `HeadTrace`: a layered DAG whose transitions each read a symbol and output a *letter*, which stands
for the head's input and output at that position. `dag.target` and `dag.letter` are [node, symbol], and
`dag.rewritten(new)` replaces each letter i by `new[i]`. Equal vectors are numbered alike, as one *class*. The trace has
arrays that map each letter to a class:

- `input_class`, of the residual vector that enters the head, and `query`, `key` and `value`, of its projections.
- `read_class`, of what the head *reads*: its attention-weighted mean of values.
- `output_class`, of the head's *output*: the residual vector that later blocks see, after the MLP has run too.

A query *attends* to a key if the key's attention score is within a fixed distance of the query's best score.

A formula is a small machine too, such as a counter of *marked* positions (those that meet some condition). It *fits*
if, on every transition of its product with the transducer, the head's input and the formula's value determine the
head's output.

Formulas with few values are preferred, so a count that is only used modulo 2 is reported as that. Only equality of
vectors is used, so rotating the residual stream does not change the result.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from cachestate.automata.layered.behaviour import dag_from_layers
from cachestate.automata.layered.dag import LayeredDag
from cachestate.automata.layered.rows import number_rows  # each row's class of equal rows; each class's first row
from cachestate.interpret.head_formulas.candidates import MAX_SUBSETS
from cachestate.interpret.head_formulas.rules import is_function
from cachestate.interpret.head_formulas.traces import HeadTrace
from cachestate.util.arrays import IntArray, ints

MAX_MODULUS = 64
MAX_QUEUES = 256  # the most distinct contents of the queue in `_fetched_values`
# Maps a formula's old value, the symbol and the letter to its new value.
Step = Callable[[IntArray, IntArray, IntArray], IntArray]


@dataclass(frozen=True)
class ExactFormula:
    """The formula that fits one head."""

    trace: HeadTrace
    # "count" or "count modulo" of the marked positions; "last", which recalls the last marked one; "offset" if the head
    # attends a fixed distance back; "position" if it attends to other fixed positions; or "table" if no formula fits.
    kind: str
    values: LayeredDag  # a transducer that outputs the formula's value or, where there is none, the `read_class`
    symbols: tuple[int, ...] | None = None  # the marked symbols; None marks the positions that the head attends to
    number: int = 0  # the modulus, or the offset
    sources: tuple[tuple[int, int], ...] = ()  # for "position", pairs of a position and the one that it attends to
    is_fetched: bool = False  # whether `values` outputs the class of the value vector that the head copies (or -1)
    # False if the head does not distinguish the marked positions, so that the formula fits only because of what is
    # already in the head's input.
    is_computed_by_head: bool = True


def exact_formula(trace: HeadTrace) -> ExactFormula:
    """Return the best formula for a head, or one of the kind "table" if none fits.

    A purely positional formula ("offset" or "position") comes first. Otherwise one with `is_computed_by_head` is
    preferred, and then the one with the fewest values.
    """
    if positional := _by_position(trace):
        return positional
    best = min(
        _formulas(trace),
        key=lambda formula: (not formula.is_computed_by_head, len(np.unique(formula.values.letter))),
        default=None,
    )
    return best or ExactFormula(trace, "table", trace.dag.rewritten(trace.read_class))


def _formulas(trace: HeadTrace) -> Iterator[ExactFormula]:
    """Yield every count and last occurrence that fits: first over sets of symbols, then over the attended positions."""
    symbol_count, attended = trace.dag.target.shape[1], trace.attended  # [letter] whether any query attends to it
    # A large alphabet has too many subsets, so only single symbols and the whole alphabet are tried.
    sizes = range(1, symbol_count + 1) if symbol_count <= MAX_SUBSETS else (1, symbol_count)
    subsets = [subset for size in sizes for subset in combinations(range(symbol_count), size)]
    # One more candidate: the symbols that are attended to wherever they occur.
    subsets.append(tuple(np.flatnonzero(attended[trace.dag.letter].all(0)).tolist()))
    # Each entry has the marked symbols and two functions of the symbol `a` and the letter `n`: whether the position is
    # marked, and the value to remember if it is the last marked one.
    marks: list[tuple[tuple[int, ...] | None, Callable, Callable]] = [
        (subset, lambda a, _, chosen=subset: np.isin(a, chosen), lambda a, _: a)
        for subset in dict.fromkeys(filter(None, subsets))
    ]
    marks.append((None, lambda _, n: attended[n], lambda _, n: trace.value[n]))
    for symbols, marked, value in marks:
        is_computed_by_head = _distinguishes(trace, marked)
        dag, letter, counts = _product(trace.dag, lambda old, a, n: old + marked(a, n))  # noqa: B023
        if _determines_output(trace, letter, counts):
            # A modulus near the largest count would hardly wrap around, and so could fit by accident.
            moduli = range(2, min(MAX_MODULUS, counts.max() * 2 // 3) + 1)
            if modulus := next((k for k in moduli if _determines_output(trace, letter, counts % k)), None):
                counts = counts % modulus
            kind = "count modulo" if modulus else "count"
            yield ExactFormula(
                trace, kind, dag.rewritten(counts), symbols, modulus or 0, is_computed_by_head=is_computed_by_head
            )
        dag, letter, latest = _product(trace.dag, lambda old, a, n: np.where(marked(a, n), 1 + value(a, n), old))  # noqa: B023
        if _determines_output(trace, letter, latest):
            yield ExactFormula(
                trace,
                "last",
                dag.rewritten(latest - 1),
                symbols,
                is_fetched=symbols is None,
                is_computed_by_head=is_computed_by_head,
            )


def _distinguishes(trace: HeadTrace, marked: Callable) -> bool:
    """Return whether the head attends to every marked position, and can recognise those by their value vectors.

    That is, no value vector occurs both at a marked position and at an unmarked one that is attended to.
    """
    moves = trace.dag.letter[: trace.dag.first[-2]]  # [node, symbol]; `first` has each layer's first node
    letters, symbols = moves.ravel(), np.arange(moves.size) % moves.shape[1]
    marks, seen = marked(symbols, letters), trace.attended[letters]
    return bool(seen[marks].all()) and is_function([trace.value[letters][seen]], marks[seen])


def _product(dag: LayeredDag, step: Step) -> tuple[LayeredDag, IntArray, IntArray]:
    """Return the product of a DAG with a formula that starts at 0 and is updated by `step`.

    Also return, for each letter of the product, the DAG's letter and the formula's value.
    """
    symbols = dag.target.shape[1]
    node, value, first, targets, written = ints([0]), ints([0]), [0, 1], [], []
    for _ in range(dag.length):
        letter, node = dag.letter[node].ravel(), dag.target[node].ravel()
        value = step(value.repeat(symbols), ints(np.arange(len(letter)) % symbols), letter)
        number, kept = number_rows(np.column_stack([node, value]))
        targets.append(first[-1] + number.reshape(-1, symbols))
        written.append(np.column_stack([letter, value]))
        first.append(first[-1] + len(kept))
        node, value = node[kept], value[kept]
    number, kept = number_rows(pairs := np.concatenate(written))
    return dag_from_layers(first, targets, [number.reshape(-1, symbols)], symbols), pairs[kept, 0], pairs[kept, 1]


def _determines_output(trace: HeadTrace, letter: IntArray, value: IntArray) -> bool:
    """Return whether the head's input and the formula's `value` determine the head's output, for these letters."""
    return is_function([trace.input_class[letter], value], trace.output_class[letter])


def _by_position(trace: HeadTrace) -> ExactFormula | None:
    """Return a formula if, at each position, the head attends to at most one position, whatever the word."""
    dag, sources = trace.dag, dict[int, int]()
    written = [np.unique(dag.letter[start:end]) for start, end in zip(dag.first[:-2], dag.first[1:])]
    for position, letters in enumerate(written):
        rows = trace.attends[np.unique(trace.query[letters])]  # [query, key] whether the query attends to the key
        seen = {earlier: rows[:, trace.key[written[earlier]]] for earlier in range(position + 1)}
        seen = {earlier: attends for earlier, attends in seen.items() if attends.any()}
        if len(seen) > 1 or not all(attends.all() for attends in seen.values()):
            return None
        if seen:
            sources[position] = min(seen)
    values, offsets = dag.rewritten(trace.read_class), {position - source for position, source in sources.items()}
    if len(offsets) == 1:
        offset = offsets.pop()
        fetched = _fetched_values(trace, offset)
        return ExactFormula(trace, "offset", fetched or values, number=offset, is_fetched=fetched is not None)
    return ExactFormula(trace, "position", values, sources=tuple(sources.items())) if sources else None


def _fetched_values(trace: HeadTrace, offset: int) -> LayeredDag | None:
    """Return a transducer that outputs the class of the value vector `offset` positions back.

    The recent classes are queued as the digits of one number. Return None if that queue has too many states, or if the
    class does not determine the head's output.
    """
    base = int(trace.value.max()) + 2
    if (queues := base ** (offset + 1)) > MAX_QUEUES:
        return None
    dag, letter, queue = _product(trace.dag, lambda old, _, n: (old * base + 1 + trace.value[n]) % queues)
    fetched = queue // base**offset - 1
    return dag.rewritten(fetched) if _determines_output(trace, letter, fetched) else None
