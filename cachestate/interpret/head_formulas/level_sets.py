"""Each state in terms of the summaries' values, and how often those decide it.

From the heads' terms, the position and the last symbol, terms are dropped, added up and taken modulo something for as
long as they tell the state as well. That is judged on the pool, and the accuracy on the held-out words.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from string import ascii_uppercase
from typing import Any

import numpy as np

from cachestate.automata.layered.rows import number_rows
from cachestate.interpret.head_formulas.candidates import Terms, coarsened, dropped, merged
from cachestate.interpret.head_formulas.evaluation import Along, in_order
from cachestate.interpret.head_formulas.intervention import Intervention
from cachestate.interpret.head_formulas.rules import rule_for
from cachestate.interpret.head_formulas.summary import Summary
from cachestate.interpret.head_formulas.terms import Modulo, Position
from cachestate.util.arrays import IntArray, ints

WORDS = 3000  # of the pool
STARTS = 3  # of the heads' formulas, those that tell most, beside all terms together
MAX_TERMS = 16  # in a start
LOST = 0.001  # of the accuracy may go at each step
LONGEST_TEXT = 50  # of the terms in a rule; one with more than its share of this is given a letter
MAX_STATES = 64  # that are described


@dataclass(frozen=True)
class Table:
    trial: Intervention
    along: Along  # the tested words, and then some of the pool
    states: IntArray  # [position, word]
    pool: np.ndarray  # flattened places, with each live prefix once
    _scores: dict[Terms, float] = field(default_factory=dict)

    @staticmethod
    def of(trial: Intervention) -> Table:
        count = min(trial.tested + WORDS, len(trial.words))
        position, word = np.divmod(trial.pool, len(trial.words))
        pool = (position * count + word)[(word < count) & trial.live.ravel()[trial.pool]]
        return Table(trial, Along(trial.words[:count]), ints(trial.states[:, :count]), pool)

    def rows(self, terms: Terms) -> np.ndarray:
        """[place, term], behind a column of 0."""
        return np.column_stack([0 * self.states.ravel(), *(self.along(term).ravel() for term in terms)])

    def votes(self, terms: Terms) -> tuple[IntArray, np.ndarray]:
        """[place] its class, and [class, state] how many of the pool are there."""
        self.trial.budget.check_time()
        classes, first = number_rows(self.rows(terms))
        states = self.trial.automaton.states
        pairs = classes[self.pool].astype(int) * states + self.states.ravel()[self.pool]
        return classes, np.bincount(pairs, minlength=len(first) * states).reshape(-1, states)

    def score(self, terms: Terms) -> float:
        """The share of the pool that is in its class's commonest state, less the one of each class that shows which."""
        if terms not in self._scores:
            most = self.votes(terms)[1].max(1)
            self._scores[terms] = float((most - 1).clip(0).sum() / max(len(self.pool), 1))
        return self._scores[terms]

    def _simpler(self, terms: Terms, score: float) -> Iterator[Terms]:
        yield from dropped(terms)
        for coarse, next_one in coarsened(terms):
            if self.score(coarse) >= score - LOST and self.score(next_one) < score - 2 * LOST:
                yield coarse
        yield from merged(terms, lambda term: term.is_number)

    def simplified(self, terms: Terms) -> Terms:
        score = self.score(terms)
        while True:
            better = ((other, self.score(other)) for other in self._simpler(terms, score))
            if (found := next((pair for pair in better if pair[1] >= score - LOST), None)) is None:
                return terms
            terms, score = found


def untold(trial: Intervention) -> float:
    """The share of the pool's prefixes whose state is not the commonest one for their position and last symbol."""
    votes = Table.of(trial).votes((trial.symbol, Position()))[1]
    return float((votes.sum(1) - votes.max(1)).sum() / max(votes.sum(), 1))


def level_sets(trial: Intervention, summaries: Sequence[Summary]) -> dict[str, Any]:
    if trial.automaton.states > MAX_STATES:
        return {"accuracy": None, "terms": [], "states": []}
    table, plain = Table.of(trial), (trial.symbol, Position())
    starts = [_with_remainders(summary.terms[: n + 1]) for summary in summaries for n in range(len(summary.terms))]
    starts = sorted(dict.fromkeys(starts), key=lambda terms: -table.score((*terms, *plain)))
    together = tuple(dict.fromkeys(term for terms in starts for term in terms))[:MAX_TERMS]
    found = [table.simplified((*terms, *plain)) for terms in dict.fromkeys([*starts[:STARTS], together])]
    terms = max(found, key=lambda terms: table.score(terms) - LOST * sum(term.size for term in terms))

    classes, votes = table.votes(terms)
    told = np.where(votes.any(1), votes.argmax(1), -1)  # [class]
    guesses, truth = told[classes].reshape(table.states.shape)[:, : trial.tested], table.states[:, : trial.tested]
    live = trial.live[:, : trial.tested]
    seen = np.argsort(-votes.sum(1), kind="stable")[: votes.any(1).sum()]
    rows = table.rows(terms)[np.unique(classes, return_index=True)[1][seen], 1:]
    longest = LONGEST_TEXT / max(len(terms), 1)
    letters = dict(zip((term for term in terms if len(term.text()) > longest), ascii_uppercase))
    states = []
    for state in np.unique(truth[live]).tolist():
        rule, accuracy = rule_for(terms, rows, told[seen] == state), float((guesses == state)[truth == state].mean())
        states.append(
            {"state": state, "formula": str(rule.formula()), "text": rule.text(letters), "accuracy": accuracy}
        )
    said = [{"formula": str(term.formula()), "text": term.text(), "name": letters.get(term)} for term in terms]
    return {"accuracy": float((guesses == truth)[live].mean()), "terms": said, "states": states}


def _with_remainders(terms: Terms) -> Terms:
    """And those that they are made from: the model must have worked them out too."""
    return tuple(dict.fromkeys([*terms, *(part for part in in_order(terms) if isinstance(part, Modulo))]))
