"""Describe each automaton state as a level set of a few features: a rule that says which of their values give it.

A *term* is a feature of a prefix, such as a count or an earlier symbol. Prefixes that agree on the chosen terms form a
*class*, which predicts its most common state. Each attention head has a *summary*, whose `terms` are the head's
*formula*: they describe what the head computes. The search starts from those terms, the position and the last symbol
(`intervention.symbol`). It greedily drops terms, sums them and takes them modulo a period, for as long as the state is
predicted no worse.

An `Intervention` holds sampled words, and the automaton's state after each prefix. The first `test_count` words are
held out to measure the accuracy, and terms are chosen on the rest, the *pool*. Its `pool` holds a flat index into
[position, word] for each distinct prefix of those, and `live` marks the prefixes outside the rejecting sink.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from string import ascii_uppercase
from typing import Any

import numpy as np

from cachestate.automata.layered.rows import number_rows  # each row's class of equal rows; each class's first row
from cachestate.automata.paths import live_states
from cachestate.interpret.head_formulas.candidates import Terms, drop_one, merge_remainders, merge_two, reduce_modulo
from cachestate.interpret.head_formulas.evaluation import TermEvaluator, topological_order, unroll
from cachestate.interpret.head_formulas.intervention import Intervention
from cachestate.interpret.head_formulas.rules import is_function, rule_for
from cachestate.interpret.head_formulas.summary import Summary
from cachestate.interpret.head_formulas.terms import Is, Modulo, Position, Term
from cachestate.util.arrays import IntArray, ints

POOL_WORDS = 3000  # the most words of the pool that are used
# The first n terms of a head's formula, for any n, are a possible starting point. The search tries this many of the
# most predictive ones, and also the terms of all heads together.
STARTS = 3
MAX_TERMS = 16  # the most terms when those of all heads are taken together
MAX_LOSS = 0.001  # the accuracy that one simplification may lose
MAX_TEXT_LENGTH = 50  # characters, split evenly among the terms; a longer term is abbreviated to a capital letter
MAX_STATES = 64  # the states of a larger automaton are not described
MIN_ACCURACY = 0.99  # terms that predict the state less well are fitted noise, and are not put forward as deciding it
MAX_MOVES = 300_000  # transitions per position in the product of the terms and the automaton, when checking all words


@dataclass(frozen=True)
class StateTerms:
    """The terms that decide the state."""

    terms: Terms = ()
    # Short names, such as "A", for the long ones and for long subterms whose value an `Is` tests. Subterms come first.
    names: dict[Term, str] = field(default_factory=dict)

    @staticmethod
    def of(terms: Terms) -> StateTerms:
        """Name the terms that need it. The position and the last symbol, which have no subterms (`parts`), go last."""
        terms = tuple(sorted(terms, key=lambda term: not term.parts))
        parts = topological_order(terms)
        tested = {part.of for part in parts if isinstance(part, Is) and len(part.of.text()) > MAX_TEXT_LENGTH}
        long = {term for term in terms if term.parts and len(term.text()) * len(terms) > MAX_TEXT_LENGTH}
        names = dict(zip((part for part in parts if part in tested | long), ascii_uppercase))
        return StateTerms(tuple(sorted(terms, key=lambda term: names.get(term, "a"))), names)

    def text(self, term: Term) -> str:
        """Return a term's short name, or else its text with the short names of its subterms."""
        return self.names.get(term) or term.with_names(self.names).text()

    @property
    def definitions(self) -> dict[str, str]:
        """What each short name stands for."""
        return {name: term.with_names(self.names).text() for term, name in self.names.items()}


@dataclass(frozen=True)
class StateTable:
    """Sampled prefixes with their states, on which sets of terms are scored as predictors of the state.

    An *index* identifies a prefix, as a flat index into [position, word].
    """

    intervention: Intervention
    evaluator: TermEvaluator  # evaluates terms on the held-out words, followed by some words of the pool
    states: IntArray  # [position, word]
    pool: np.ndarray  # the index of each distinct prefix of the pool that is outside the rejecting sink
    _scores: dict[Terms, float] = field(default_factory=dict)

    @staticmethod
    def of(intervention: Intervention) -> StateTable:
        """Build the table from the intervention's held-out words and the first words of its pool."""
        count = min(intervention.test_count + POOL_WORDS, len(intervention.words))
        position, word = np.divmod(intervention.pool, len(intervention.words))
        pool = (position * count + word)[(word < count) & intervention.live.ravel()[intervention.pool]]
        return StateTable(
            intervention, TermEvaluator(intervention.words[:count]), ints(intervention.states[:, :count]), pool
        )

    def rows(self, terms: Terms) -> np.ndarray:
        """Return the terms' values [index, 1 + term]. Column 0 is all zeros, in case there are no terms."""
        return np.column_stack([0 * self.states.ravel(), *(self.evaluator(term).ravel() for term in terms)])

    def votes(self, terms: Terms) -> tuple[IntArray, np.ndarray]:
        """Return each prefix's class [index], and the number of pool prefixes in each [class, state]."""
        self.intervention.budget.check_time()
        classes, first = number_rows(self.rows(terms))
        states = self.intervention.automaton.states
        pairs = classes[self.pool].astype(int) * states + self.states.ravel()[self.pool]
        return classes, np.bincount(pairs, minlength=len(first) * states).reshape(-1, states)

    def score(self, terms: Terms) -> float:
        """Return the share of the pool that is in its class's most common state.

        One prefix of each class is not counted, since it is needed to learn that state. This penalises small classes.
        """
        if terms not in self._scores:
            majority = self.votes(terms)[1].max(1)
            self._scores[terms] = float((majority - 1).clip(0).sum() / max(len(self.pool), 1))
        return self._scores[terms]

    def _simpler(self, terms: Terms, score: float) -> Iterator[Terms]:
        """Yield the simplifications of `terms`: one dropped, one taken modulo k, or two added or subtracted.

        A modulus k is offered only if it keeps the score and k + 1 does not, since any large modulus would keep it.
        """
        yield from drop_one(terms)
        for coarse, next_modulus in reduce_modulo(terms):  # the terms with one of them modulo k, and modulo k + 1
            if self.score(coarse) >= score - MAX_LOSS and self.score(next_modulus) < score - 2 * MAX_LOSS:
                yield coarse
        yield from merge_two(terms, lambda term: term.is_number)
        yield from merge_remainders(terms)

    def simplified(self, terms: Terms) -> Terms:
        """Apply the first simplification that keeps the score, until there is none."""
        score = self.score(terms)
        while True:
            better = ((other, self.score(other)) for other in self._simpler(terms, score))
            if (accepted := next((pair for pair in better if pair[1] >= score - MAX_LOSS), None)) is None:
                return terms
            terms, score = accepted


def history_dependence(intervention: Intervention) -> float:
    """Return the share of pool prefixes whose state is not the most common one for their position and last symbol."""
    votes = StateTable.of(intervention).votes((intervention.symbol, Position()))[1]
    return float((votes.sum(1) - votes.max(1)).sum() / max(votes.sum(), 1))


def level_sets(
    intervention: Intervention, summaries: Sequence[Summary], longest: int
) -> tuple[dict[str, Any], StateTerms]:
    """Return "level_sets" for the JSON report, and its terms if they predict the state reliably.

    The report has those "terms", the "definitions" of short names, a rule for each of the "states", and the rules'
    "accuracy". Its "exact_length", at most `longest`, says how far the terms determine the state on every live word.
    """
    if intervention.automaton.states > MAX_STATES:
        return {"accuracy": None, "exact_length": 0, "terms": [], "definitions": {}, "states": []}, StateTerms()
    table, basic_terms = StateTable.of(intervention), (intervention.symbol, Position())
    starts = [_with_remainders(summary.terms[: n + 1]) for summary in summaries for n in range(len(summary.terms))]
    starts = sorted(dict.fromkeys(starts), key=lambda terms: -table.score((*terms, *basic_terms)))
    together = tuple(dict.fromkeys(term for terms in starts for term in terms))[:MAX_TERMS]
    options = [table.simplified((*terms, *basic_terms)) for terms in dict.fromkeys([*starts[:STARTS], together])]
    # Simpler terms are preferred: `size` is the number of nodes in a term's expression tree.
    terms = max(options, key=lambda terms: table.score(terms) - MAX_LOSS * sum(term.size for term in terms))
    chosen = StateTerms.of(terms)
    terms, aliases = chosen.terms, chosen.names

    classes, votes = table.votes(terms)
    predicted = np.where(votes.any(1), votes.argmax(1), -1)  # [class] its state, or -1 if it is not in the pool
    guesses = predicted[classes].reshape(table.states.shape)[:, : intervention.test_count]
    truth = table.states[:, : intervention.test_count]
    live = intervention.live[:, : intervention.test_count]
    # `rows` [class, term] has the terms' values for each class that occurs in the pool, with the most common first.
    seen = np.argsort(-votes.sum(1), kind="stable")[: votes.any(1).sum()]
    rows = table.rows(terms)[np.unique(classes, return_index=True)[1][seen], 1:]
    states = []
    for state in np.unique(truth[live]).tolist():
        # A rule is a disjunction of conditions on the terms. Its `formula()` is in sympy, and its `text()` in words.
        rule = rule_for(terms, rows, predicted[seen] == state)
        accuracy = float((guesses == state)[truth == state].mean())
        states.append(
            {"state": state, "formula": str(rule.formula()), "text": rule.text(aliases), "accuracy": accuracy}
        )
    described = [{"formula": str(term.formula()), "text": term.text(), "name": aliases.get(term)} for term in terms]
    overall = {"accuracy": float((guesses == truth)[live].mean())}
    overall["exact_length"] = _deciding_length(intervention, terms, longest)
    is_reliable = overall["accuracy"] >= MIN_ACCURACY
    return overall | {"terms": described, "definitions": chosen.definitions, "states": states}, (
        chosen if is_reliable else StateTerms()
    )


def _deciding_length(intervention: Intervention, terms: Terms, longest: int) -> int:
    """Return the length up to which live words that agree on the terms are in one state, from all such words."""
    automaton = intervention.automaton
    delta, live = ints(automaton.delta), live_states(automaton, intervention.backend.task.user_sink)
    seen, length = np.zeros((0, 1 + len(terms)), np.int32), 0  # each distinct state with values of the terms
    for moves in unroll(terms, delta, live, longest, MAX_MOVES // len(automaton.alphabet)):
        intervention.budget.check_time()
        seen = np.concatenate([seen, np.column_stack([moves.state, *(moves.values[term] for term in terms)])])
        seen = seen[number_rows(seen).first]
        if not is_function(list(seen.T[1:]), seen[:, 0]):
            break
        length += 1
    return length


def _with_remainders(terms: Terms) -> Terms:
    """Return the terms and their `Modulo` subterms, which the model must have computed too."""
    return tuple(dict.fromkeys([*terms, *(part for part in topological_order(terms) if isinstance(part, Modulo))]))
