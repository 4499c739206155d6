"""A column of a table in terms of its other columns, as a few cases that a person can read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import sympy

from cachestate.automata.layered.rows import number_rows
from cachestate.interpret.head_formulas.terms import Is, Term
from cachestate.util.arrays import BoolArray

MAX_CASES = 8  # are spelt out
MAX_LISTED = 6  # values of one term


@dataclass(frozen=True)
class Rule:
    cases: list[list[Is]]  # any of them, each with all its conditions
    is_whole: bool  # False if there are more

    def text(self, letters: Mapping[Term, str] | None = None) -> str:
        """A term that has a letter is called by that."""
        cases = [" and ".join(_condition(own, letters or {}) for own in case) or "always" for case in self.cases]
        return "; or ".join(cases + ["in rarer cases"] * (not self.is_whole)) or "never"

    def formula(self) -> sympy.Basic:
        cases = [sympy.And(*(condition.formula() for condition in case)) for case in self.cases]
        return sympy.Or(*cases, *[sympy.Symbol("other")] * (not self.is_whole))


def _condition(condition: Is, letters: Mapping[Term, str]) -> str:
    name, listed = letters.get(condition.of, condition.of.phrase()), list(map(condition.of.shown, condition.values))
    return f"{name} is one of {len(listed)} values" if len(listed) > MAX_LISTED else f"{name} is {' or '.join(listed)}"


def rule_for(terms: Sequence[Term], rows: np.ndarray, chosen: BoolArray) -> Rule:
    """For distinct `rows` [row, term], the commonest first. A case grows while it takes in only chosen ones."""
    cases: list[list[Is]] = []
    left = chosen.copy()
    while left.any() and len(cases) < MAX_CASES:
        inside = rows == rows[left.argmax()]  # [row, term] whether that condition holds
        for column in reversed(range(len(terms))):  # a whole condition goes, where it can
            inside[:, column] |= not (np.delete(inside, column, 1).all(1) & ~chosen).any()
        for column in (~inside.all(0)).nonzero()[0]:
            others = np.delete(inside, column, 1).all(1)
            allowed = np.setdiff1d(rows[others & chosen, column], rows[others & ~chosen, column])
            inside[:, column] = np.isin(rows[:, column], allowed)
        columns = (~inside.all(0)).nonzero()[0]
        cases.append([Is(terms[n], tuple(np.unique(rows[inside[:, n], n]).tolist())) for n in columns])
        left &= ~inside.all(1)
    return Rule(cases, not left.any())


def is_function(arguments: Sequence[np.ndarray], result: np.ndarray) -> bool:
    alone = len(number_rows(np.column_stack([0 * result, *arguments])).first)
    return alone == len(number_rows(np.column_stack([result, *arguments])).first)
