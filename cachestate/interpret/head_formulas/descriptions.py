"""Exact summaries in words, and what they decide, from every combination of their values that any word gives.

A head may count positions that earlier blocks marked, or fetch what they wrote. Both are spelt out in terms of the
symbol, the position and the earlier heads' values.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
import sympy

from cachestate.automata.layered.rows import number_rows
from cachestate.automata.machine import Automaton
from cachestate.automata.paths import live_states
from cachestate.interpret.head_formulas.evaluation import unrolled
from cachestate.interpret.head_formulas.exact import Exact
from cachestate.interpret.head_formulas.rules import Rule, is_function, rule_for
from cachestate.interpret.head_formulas.summary import Summary, name_of
from cachestate.interpret.head_formulas.terms import NOW, Count, Is, Last, Modulo, Node, Position, Symbol, Tabled, Term
from cachestate.util.arrays import BoolArray, IntArray, ints

MAX_JOINT = 200_000  # combinations of all heads' classes at one position
MAX_PAIRED_STATES = 24
MAX_SPELT_VALUES = 4
MAX_SOURCES = 6  # that are listed


@dataclass(frozen=True)
class Columns:
    """Of one head."""

    summary: Tabled
    is_attended: Tabled  # at each position
    written: Tabled  # the class of what it would fetch from there


@dataclass(frozen=True)
class Joint:
    symbol: Symbol
    heads: list[Columns]
    values: dict[Term, IntArray]  # [row]
    states: IntArray  # [row]
    length: int

    @staticmethod
    def of(found: Sequence[Exact], automaton: Automaton) -> Joint:
        symbol, heads = Symbol(tuple(automaton.alphabet)), []
        for exact in found:
            trace = exact.trace
            machines = exact.values, trace.levels.rewritten(ints(trace.attended)), trace.levels.rewritten(trace.value)
            heads.append(Columns(*(Tabled(Node(symbol, own.minimal()), (trace.block, trace.head)) for own in machines)))
        terms = [symbol, Position(), *(term for head in heads for term in vars(head).values())]
        length, levels = min(exact.values.length for exact in found), []
        for moves in unrolled(terms, ints(automaton.delta), np.ones(automaton.states, bool), length, MAX_JOINT):
            rows = np.column_stack([moves.state, *(moves.values[term] for term in terms)])
            levels.append(rows[number_rows(rows).first])
        states, *columns = np.concatenate(levels).T
        return Joint(symbol, heads, dict(zip(terms, columns)), states, len(levels))

    def deciding(self, result: IntArray, known: Sequence[Term], rows: BoolArray) -> list[Term] | None:
        """Known terms that decide the result in those rows, and none to spare. The earliest are kept by preference."""

        def decide(terms: Sequence[Term]) -> bool:
            return is_function([self.values[term][rows] for term in terms], result[rows])

        if not decide(kept := list(known)):
            return None
        for term in reversed(known):
            if decide(fewer := [other for other in kept if other != term]):
                kept = fewer
        return kept

    def rule(self, chosen: BoolArray, terms: Sequence[Term], rows: BoolArray) -> Rule:
        table = np.column_stack([chosen, *(self.values[term] for term in terms)])[rows]
        table = table[number_rows(table).first]
        return rule_for(terms, table[:, 1:], table[:, 0] > 0)


def spelt(found: Sequence[Exact], joint: Joint) -> Iterator[Summary]:
    said: list[Tabled] = []
    for exact, own in zip(found, joint.heads):
        known = [joint.symbol, *(term for term in reversed(said) if term.head[0] < exact.trace.block), Position()]
        if exact.symbols is not None:
            (formula, text), length = _over_symbols(exact, joint.symbol), exact.values.length
            labels = joint.symbol.alphabet if exact.kind == "last" else None
        else:
            (formula, text), length = _over_blocks(exact, own, known, joint), joint.length
            labels = _names_of_fetched(own, known, joint) if exact.is_fetched else None
        said.append(term := replace(own.summary, labels=labels))
        joint.values[term] = joint.values[own.summary]
        figures = {"classes_checked": len(exact.trace.levels.target)}
        yield Summary(term.head, exact.kind, formula, text, length, (term,), exact.kind != "table", figures)


def _over_symbols(exact: Exact, symbol: Symbol) -> tuple[sympy.Basic, str]:
    mark = Is(symbol, exact.symbols or ())
    term = {"count": Count(mark), "count modulo": Modulo(Count(mark), exact.number), "last": Last(symbol, mark)}
    return term[exact.kind].formula(), term[exact.kind].text()


def _over_blocks(exact: Exact, own: Columns, known: Sequence[Term], joint: Joint) -> tuple[sympy.Basic, str]:
    value, marked = sympy.Function("value"), joint.values[own.is_attended] > 0
    if exact.kind == "table":
        count = len(np.unique(exact.values.letter))
        return sympy.Function("table")(sympy.Symbol("w")), f"one of {count} values, which no formula fits"
    if exact.kind == "offset":
        return value(NOW - exact.number), _fetched(exact, own, known, joint, f"{exact.number} back")
    if exact.kind == "position":
        pairs = [f"{position + 1} reads {source + 1}" for position, source in exact.sources if position != source]
        listed = ", ".join(pairs[:MAX_SOURCES] + ["..."] * (len(pairs) > MAX_SOURCES))
        return value(sympy.Function("source")(NOW)), _fetched(
            exact, own, known, joint, f"at a fixed position ({listed})"
        )

    everywhere = np.ones(len(marked), bool)
    if (terms := joint.deciding(ints(marked), known, everywhere)) is None:
        mark, where = sympy.Symbol("marked"), "earlier blocks left a mark that no summary decides"
    else:
        rule = joint.rule(marked, terms, everywhere)
        mark, where = rule.formula(), rule.text()
    if exact.kind == "last":
        return value(sympy.Function("last")(mark)), _fetched(
            exact, own, known, joint, f"at the last position where {where}"
        )
    if exact.kind == "count":
        return sympy.Function("count")(mark), f"the count of positions where {where}"
    formula = sympy.Mod(sympy.Function("count")(mark), exact.number, evaluate=False)
    return formula, f"the count, modulo {exact.number}, of positions where {where}"


def _copied(own: Columns, known: Sequence[Term], joint: Joint) -> Term | None:
    """The known term that a head fetches, if it fetches just that."""
    written, rows = joint.values[own.written], joint.values[own.is_attended] > 0
    terms = joint.deciding(written, known, rows) or []
    return terms[0] if len(terms) == 1 and is_function([written[rows]], joint.values[terms[0]][rows]) else None


def _names_of_fetched(own: Columns, known: Sequence[Term], joint: Joint) -> tuple[str, ...] | None:
    """[class] a copy has the values of what it copies."""
    if (term := _copied(own, known, joint)) is None:
        return None
    written, rows = joint.values[own.written], joint.values[own.is_attended] > 0
    values = dict(zip(written[rows].tolist(), joint.values[term][rows].tolist()))
    classes = range(int(own.written.node.levels.letter.max()) + 1)
    return tuple(term.shown(values[one]) if one in values else "other" for one in classes)


def _fetched(exact: Exact, own: Columns, known: Sequence[Term], joint: Joint, place: str) -> str:
    """What a head takes from that place."""
    written, rows = joint.values[own.written], joint.values[own.is_attended] > 0
    if not (terms := joint.deciding(written, known, rows)):
        return f"what earlier blocks wrote {place}"
    if copied := _copied(own, known, joint):
        return f"{copied.text()} {place}"
    if len(classes := np.unique(written[rows])) > MAX_SPELT_VALUES:
        return f"a function of {' and '.join(term.text() for term in terms)}, {place}"
    cases = [f"{f'{one} if ' * exact.is_fetched}({joint.rule(written == one, terms, rows).text()})" for one in classes]
    return f"which of these held {place}: {', '.join(cases)}"


def decisions(joint: Joint, automaton: Automaton, sink: str | None) -> dict[str, Any]:
    """What decides the state on every word in range, and which heads' values never coincide for two states."""
    live = live_states(automaton, sink)[joint.states]
    states, positions, last = joint.states[live], joint.values[Position()][live], joint.values[joint.symbol][live]
    columns = {name_of(head.summary.head): joint.values[head.summary][live] for head in joint.heads}
    helps = {"the summaries": [], "the summaries and the last symbol": [last]}
    helps["the summaries, the last symbol and the position"] = [last, positions]
    decided = next((name for name, more in helps.items() if is_function([*columns.values(), *more], states)), None)
    pairs = []
    for one, other in combinations(range(automaton.states if automaton.states <= MAX_PAIRED_STATES else 0), 2):
        both = (states == one) | (states == other)
        apart = [name for name, own in columns.items() if is_function([own[both], positions[both]], states[both])]
        pairs.append({"states": [one, other], "told_apart_by": apart})
    return {"decided_by": decided, "length": joint.length, "pairs": pairs}
