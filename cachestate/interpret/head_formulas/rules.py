"""Describe a set of rows of a table by a short rule in disjunctive normal form.

Each column holds the values of a *term*, a feature of a word's prefix such as a count or an earlier symbol. A rule is a
few *cases*, each a conjunction of conditions on single terms. Rules are learnt by sequential covering.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import sympy

from cachestate.automata.layered.rows import number_rows  # each row's class of equal rows; each class's first row
from cachestate.interpret.head_formulas.terms import Is, Term
from cachestate.util.arrays import BoolArray

MAX_CASES = 8  # in a rule; any further ones are abbreviated as "rarer cases"
MAX_LISTED = 6  # the most values of one term that a condition lists


@dataclass(frozen=True)
class Rule:
    """A disjunction of cases, each of which is a conjunction of conditions."""

    cases: list[list[Is]]  # the condition `Is(of, values)` says that the term `of` has one of those values
    is_complete: bool  # False if further cases were omitted

    def text(self, aliases: Mapping[Term, str] | None = None) -> str:
        """Return the rule in English. A term that is in `aliases` is called by that short name."""
        cases = [
            " and ".join(_condition(condition, aliases or {}) for condition in case) or "always" for case in self.cases
        ]
        return "; or ".join(cases + ["in rarer cases"] * (not self.is_complete)) or "never"

    def formula(self) -> sympy.Basic:
        """Return the rule as a sympy expression, in which the symbol `other` stands for any omitted cases."""
        cases = [sympy.And(*(condition.formula() for condition in case)) for case in self.cases]
        return sympy.Or(*cases, *[sympy.Symbol("other")] * (not self.is_complete))


def _condition(condition: Is, aliases: Mapping[Term, str]) -> str:
    """Return one condition in English."""
    term = condition.of
    name, listed = aliases.get(term, term.phrase()), list(map(term.quoted_value, condition.values))
    return f"{name} is one of {len(listed)} values" if len(listed) > MAX_LISTED else f"{name} is {' or '.join(listed)}"


def rule_for(terms: Sequence[Term], rows: np.ndarray, chosen: BoolArray) -> Rule:
    """Return a rule that covers only `chosen` rows, and all of them unless that takes more than `MAX_CASES` cases.

    `rows` [row, term] must be distinct, with the most common first. Each case starts from the first uncovered row, and
    is generalised for as long as it covers only chosen rows.
    """
    cases: list[list[Is]] = []
    uncovered = chosen.copy()
    while uncovered.any() and len(cases) < MAX_CASES:
        # [row, term] whether the row meets the case's condition on that term, at first equality with the starting row
        holds = rows == rows[uncovered.argmax()]
        for column in reversed(range(len(terms))):  # drop whole conditions first, and then widen the others
            holds[:, column] |= not (np.delete(holds, column, 1).all(1) & ~chosen).any()
        for column in (~holds.all(0)).nonzero()[0]:
            others = np.delete(holds, column, 1).all(1)
            allowed = np.setdiff1d(rows[others & chosen, column], rows[others & ~chosen, column])
            holds[:, column] = np.isin(rows[:, column], allowed)
        columns = (~holds.all(0)).nonzero()[0]
        cases.append([Is(terms[n], tuple(np.unique(rows[holds[:, n], n]).tolist())) for n in columns])
        uncovered &= ~holds.all(1)
    return Rule(cases, not uncovered.any())


def is_function(arguments: Sequence[np.ndarray], result: np.ndarray) -> bool:
    """Return whether rows that agree in all the `arguments` columns also agree in `result`."""
    # The column of zeros keeps the table well formed if there are no arguments.
    distinct_arguments = len(number_rows(np.column_stack([0 * result, *arguments])).first)
    return distinct_arguments == len(number_rows(np.column_stack([result, *arguments])).first)
