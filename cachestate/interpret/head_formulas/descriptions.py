"""Write each attention head's formula in sympy and in English, and find which heads determine the automaton's state.

A head's *formula* says what it computes from the word. A head may count the *marked* positions, those that it attends
to, or *fetch* what earlier blocks wrote at another position. The marks and the fetched values are described by *terms*,
which have a value at each position: the symbol, the position and the values of earlier heads' formulas. The
descriptions come from a *joint table* of every combination of those values that any word produces, so they hold on all
words up to the table's length. A head's formula with its description is its *summary*. The *automaton* is the one that
was extracted from the model.

An `ExactFormula` is a formula that holds on every word up to a length. Equal vectors are numbered as one *class*, and
a transducer has a layer of nodes for each position, and outputs integers called *letters*. The formula's fields are:

- `kind`: "count", "count modulo" or "last" of the marked positions; "offset" if the head fetches from a fixed distance
  back; "position" if it fetches from fixed positions, which `sources` lists; or "table" if no formula fits.
- `number`: the modulus or the offset.
- `symbols`: the marked symbols, if the symbol alone decides which positions are marked; otherwise None.
- `values`: a transducer that outputs the formula's value. If `is_fetched`, that is the class of the fetched vector.
- `trace`: its transducer `dag` outputs a letter for the head's input and result at each position. For each letter,
  `attended` says whether any query attends to the position, and `value` is the class of the position's value vector.

A `Tabled` term has the outputs of the transducer `node.levels` as values. The term's `head` is (block, head), and its
`labels` name its values. `NOW` is the sympy symbol for the current position.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
import sympy

from cachestate.automata.layered.rows import number_rows  # each row's class of equal rows; each class's first row
from cachestate.automata.machine import Automaton
from cachestate.automata.paths import live_states
from cachestate.interpret.head_formulas.evaluation import unroll
from cachestate.interpret.head_formulas.exact import ExactFormula
from cachestate.interpret.head_formulas.rules import Rule, is_function, rule_for
from cachestate.interpret.head_formulas.summary import Summary, head_name
from cachestate.interpret.head_formulas.terms import NOW, Count, Is, Last, Modulo, Node, Position, Symbol, Tabled, Term
from cachestate.util.arrays import BoolArray, IntArray, ints

MAX_JOINT = 200_000  # the joint table ends at a position with more combinations of all transducers' nodes than this
MAX_PAIRED_STATES = 24  # with more states than this, `decisions` does not say which heads tell each pair apart
MAX_LISTED_VALUES = 4  # the most fetched values that each get their own rule
MAX_SOURCES = 6  # the most pairs of positions that are listed for a head that attends to fixed positions


@dataclass(frozen=True)
class Columns:
    """The three columns of the joint table that belong to one head."""

    summary: Tabled  # the value of the head's formula
    is_attended: Tabled  # whether the head attends to this position, from here or later
    written: Tabled  # the class of the value vector that it would fetch from this position


@dataclass(frozen=True)
class JointTable:
    """Every combination of state, symbol, position and the heads' values that occurs on some word."""

    symbol: Symbol  # the term for the current symbol
    heads: list[Columns]
    values: dict[Term, IntArray]  # [row] the column of each term
    states: IntArray  # [row] the automaton's state
    length: int  # of the longest words covered

    @staticmethod
    def of(formulas: Sequence[ExactFormula], automaton: Automaton) -> JointTable:
        """Build the table by unrolling the product of the automaton and the heads' transducers."""
        symbol, heads = Symbol(tuple(automaton.alphabet)), []
        for exact in formulas:
            trace = exact.trace
            # `rewritten(table)` replaces each output letter by `table[letter]`.
            machines = exact.values, trace.dag.rewritten(ints(trace.attended)), trace.dag.rewritten(trace.value)
            heads.append(Columns(*(Tabled(Node(symbol, dag.minimal()), (trace.block, trace.head)) for dag in machines)))
        terms = [symbol, Position(), *(term for head in heads for term in vars(head).values())]
        length, layers = min(exact.values.length for exact in formulas), []
        # `moves` has the state and each term's value after every transition of the product at one position.
        for moves in unroll(terms, ints(automaton.delta), np.ones(automaton.states, bool), length, MAX_JOINT):
            rows = np.column_stack([moves.state, *(moves.values[term] for term in terms)])
            layers.append(rows[number_rows(rows).first])
        states, *columns = np.concatenate(layers).T
        return JointTable(symbol, heads, dict(zip(terms, columns)), states, len(layers))

    def deciding(self, result: IntArray, known: Sequence[Term], rows: BoolArray) -> list[Term] | None:
        """Return a minimal subset of the `known` terms that determines `result` in the selected `rows`.

        Terms that come earlier in `known` are preferred. Return None if even all of them together do not determine it.
        """

        def decide(terms: Sequence[Term]) -> bool:
            return is_function([self.values[term][rows] for term in terms], result[rows])

        if not decide(kept := list(known)):
            return None
        for term in reversed(known):
            if decide(fewer := [other for other in kept if other != term]):
                kept = fewer
        return kept

    def rule(self, chosen: BoolArray, terms: Sequence[Term], rows: BoolArray) -> Rule:
        """Return a Boolean condition on `terms` that says which of the selected `rows` are `chosen`."""
        table = np.column_stack([chosen, *(self.values[term] for term in terms)])[rows]
        table = table[number_rows(table).first]
        return rule_for(terms, table[:, 1:], table[:, 0] > 0)


def exact_summaries(formulas: Sequence[ExactFormula], joint: JointTable) -> Iterator[Summary]:
    """Yield each head's summary in order, and add its term to `joint` so that later heads can refer to it."""
    earlier: list[Tabled] = []
    for exact, columns in zip(formulas, joint.heads):
        known = [joint.symbol, *(term for term in reversed(earlier) if term.head[0] < exact.trace.block), Position()]
        if exact.symbols is not None:  # the marked positions are simply those that hold these symbols
            (formula, text), length = _over_symbols(exact, joint.symbol), exact.values.length
            labels = joint.symbol.alphabet if exact.kind == "last" else None
        else:
            (formula, text), length = _over_blocks(exact, columns, known, joint), joint.length
            labels = _names_of_fetched(columns, known, joint) if exact.is_fetched else None
        earlier.append(term := replace(columns.summary, labels=labels))
        joint.values[term] = joint.values[columns.summary]
        # For the report: the number of nodes of the head's transducer, each a set of equivalent key-value caches.
        metrics = {"classes_checked": len(exact.trace.dag.target)}
        is_exact = exact.kind != "table"
        yield Summary(term.head, exact.kind, formula, text, length, (term,), is_exact, metrics)


def _over_symbols(exact: ExactFormula, symbol: Symbol) -> tuple[sympy.Basic, str]:
    """Return the expression and the text of a formula that marks a set of symbols."""
    mark = Is(symbol, exact.symbols or ())  # the term that is true where the symbol is one of these
    term = {"count": Count(mark), "count modulo": Modulo(Count(mark), exact.number), "last": Last(symbol, mark)}
    return term[exact.kind].formula(), term[exact.kind].text()


def _over_blocks(
    exact: ExactFormula, columns: Columns, known: Sequence[Term], joint: JointTable
) -> tuple[sympy.Basic, str]:
    """Return the expression and the text of a formula over what earlier blocks wrote, using the `known` terms."""
    value, marked = sympy.Function("value"), joint.values[columns.is_attended] > 0
    if exact.kind == "table":
        count = len(np.unique(exact.values.letter))
        return sympy.Function("table")(sympy.Symbol("w")), f"one of {count} values, which no formula fits"
    if exact.kind == "offset":
        distance = f"{exact.number} position{'s' * (exact.number != 1)} back"
        return value(NOW - exact.number), _fetched(exact, columns, known, joint, distance)
    if exact.kind == "position":
        pairs = [
            f"position {position + 1} attends to {source + 1}"
            for position, source in exact.sources
            if position != source
        ]
        listed = ", ".join(pairs[:MAX_SOURCES] + ["..."] * (len(pairs) > MAX_SOURCES))
        return value(sympy.Function("source")(NOW)), _fetched(
            exact, columns, known, joint, f"at a fixed position ({listed}; no other attends to an earlier symbol)"
        )

    everywhere = np.ones(len(marked), bool)
    if (terms := joint.deciding(ints(marked), known, everywhere)) is None:
        mark, where = sympy.Symbol("marked"), "earlier blocks left a mark that no summary decides"
    else:
        rule = joint.rule(marked, terms, everywhere)
        mark, where = rule.formula(), rule.text()
    if exact.kind == "last":
        return value(sympy.Function("last")(mark)), _fetched(
            exact, columns, known, joint, f"at the last position where {where}"
        )
    if exact.kind == "count":
        return sympy.Function("count")(mark), f"the count of positions where {where}"
    formula = sympy.Mod(sympy.Function("count")(mark), exact.number, evaluate=False)
    return formula, f"the count, modulo {exact.number}, of positions where {where}"


def _copied(columns: Columns, known: Sequence[Term], joint: JointTable) -> Term | None:
    """Return the known term that corresponds one to one with what the head fetches, if there is one."""
    written, rows = joint.values[columns.written], joint.values[columns.is_attended] > 0
    terms = joint.deciding(written, known, rows) or []
    return terms[0] if len(terms) == 1 and is_function([written[rows]], joint.values[terms[0]][rows]) else None


def _names_of_fetched(columns: Columns, known: Sequence[Term], joint: JointTable) -> tuple[str, ...] | None:
    """Name each class of fetched value after the value of the copied term. Return None if no term is copied."""
    if (term := _copied(columns, known, joint)) is None:
        return None
    written, rows = joint.values[columns.written], joint.values[columns.is_attended] > 0
    values = dict(zip(written[rows].tolist(), joint.values[term][rows].tolist()))
    classes = range(int(columns.written.node.levels.letter.max()) + 1)
    return tuple(term.format_value(values[one]) if one in values else "other" for one in classes)


def _fetched(exact: ExactFormula, columns: Columns, known: Sequence[Term], joint: JointTable, location: str) -> str:
    """Describe what a head fetches. `location` is the phrase for where from, such as "2 positions back"."""
    written, rows = joint.values[columns.written], joint.values[columns.is_attended] > 0
    if not (terms := joint.deciding(written, known, rows)):
        return f"what earlier blocks wrote {location}"
    if copied := _copied(columns, known, joint):
        return f"{copied.text()} {'from ' * (exact.kind == 'offset')}{location}"
    if len(classes := np.unique(written[rows])) > MAX_LISTED_VALUES:
        return f"a function of {' and '.join(term.text() for term in terms)}, {location}"
    cases = [f"{f'{one} if ' * exact.is_fetched}({joint.rule(written == one, terms, rows).text()})" for one in classes]
    return f"which of these held {location}: {', '.join(cases)}"


def decisions(joint: JointTable, automaton: Automaton, sink: str | None) -> dict[str, Any]:
    """Return the JSON report's entries on what determines the state, outside the rejecting sink (labelled `sink`).

    "decided_by" says whether the summaries do so alone, or need the last symbol or the position too; it is None if even
    those do not suffice. "pairs" lists, for each pair of states, the heads whose value, together with the position,
    always tells the two apart.
    """
    live = live_states(automaton, sink)[joint.states]
    states, positions, last = joint.states[live], joint.values[Position()][live], joint.values[joint.symbol][live]
    columns = {head_name(head.summary.head): joint.values[head.summary][live] for head in joint.heads}
    extra_columns = {"the summaries": [], "the summaries and the last symbol": [last]}
    extra_columns["the summaries, the last symbol and the position"] = [last, positions]
    decided = next(
        (name for name, more in extra_columns.items() if is_function([*columns.values(), *more], states)), None
    )
    pairs = []
    for one, other in combinations(range(automaton.states if automaton.states <= MAX_PAIRED_STATES else 0), 2):
        both = (states == one) | (states == other)
        apart = [name for name, column in columns.items() if is_function([column[both], positions[both]], states[both])]
        pairs.append({"states": [one, other], "told_apart_by": apart})
    return {"decided_by": decided, "length": joint.length, "pairs": pairs}
