"""Growing a core past the tree, for an automaton whose states lie deeper than every word can be tried.

Each state is kept as one representative prefix, and is known by its labels after a list of continuations.
A sampled word on which the automaton goes wrong adds a continuation, as in Rivest and Schapire's learner.
All of this rests on samples, so it only proposes: the result is measured like any other automaton.
"""

from collections.abc import Sequence

import numpy as np

from cachestate.automata.core import explains, gather
from cachestate.automata.levelled.rows import ints
from cachestate.automata.machine import Automaton
from cachestate.automata.paths import Paths, label_numbers, states_along
from cachestate.extractor.budget import Budget
from cachestate.extractor.task import Task

MAX_STATES = 200
Symbols = tuple[int, ...]


class _OutOfRange(Exception):
    pass


def grow_core(task: Task, max_states: int, budget: Budget, rng: np.random.Generator) -> Automaton | None:
    """The first automaton that explains the sampled words, if one is found."""
    table = _Table(task, min(max_states, MAX_STATES), budget)
    count = task.handful
    try:
        while True:
            automaton = table.closed()
            paths = Paths(automaton, task.length, task.sink)
            words = np.concatenate([paths.draw(count, rng), paths.through_moves(count, rng)])
            evidence = gather(words, task, task.sink)
            labels = evidence.labels
            wrong = (label_numbers(automaton, task.names)[states_along(automaton, words)] != labels) & evidence.counted
            if not wrong.any() or (explains(automaton, evidence) and wrong.sum() < evidence.size / 200):
                return automaton.minimal()
            length = wrong.any(0).argmax()
            table.split(
                automaton, table.shortened(automaton, tuple(words[wrong[:, length].argmax(), :length].tolist()))
            )
    except _OutOfRange:
        return None


class _Table:
    def __init__(self, task: Task, max_states: int, budget: Budget) -> None:
        self.task, self.max_states, self.budget = task, max_states, budget
        self.prefixes: list[Symbols] = [()]
        self.continuations: list[Symbols] = [()]
        self.known: dict[Symbols, str | None] = {}

    def labels(self, words: Sequence[Symbols]) -> list[str | None]:
        if new := [word for word in dict.fromkeys(words) if word not in self.known]:
            longest = max(map(len, new))
            if longest > self.task.length or self.budget.left < 0:
                raise _OutOfRange
            found = self.task.labels_along(ints([word + (0,) * (longest - len(word)) for word in new]))
            names = [*self.task.names, None]
            self.known |= {word: names[row[len(word)]] for word, row in zip(new, found)}
        return [self.known[word] for word in words]

    def row(self, prefix: Symbols) -> tuple[str | None, ...]:
        return tuple(self.labels([prefix + continuation for continuation in self.continuations]))

    def closed(self) -> Automaton:
        symbols = range(len(self.task.alphabet))
        states, delta = {self.row(prefix): state for state, prefix in enumerate(self.prefixes)}, []
        for prefix in self.prefixes:
            self.labels([(*prefix, symbol, *rest) for symbol in symbols for rest in self.continuations])  # in one batch
            for symbol in symbols:
                if states.setdefault(self.row((*prefix, symbol)), len(self.prefixes)) == len(self.prefixes):
                    self.prefixes.append((*prefix, symbol))
            if len(self.prefixes) > self.max_states:
                raise _OutOfRange
            delta.append([states[self.row((*prefix, symbol))] for symbol in symbols])
        return Automaton(self.task.alphabet, delta, self.labels(self.prefixes))

    def shortened(self, automaton: Automaton, word: Symbols) -> Symbols:
        """Take symbols out while the word stays wrong: a long continuation would not fit in the model's positions."""
        shorter = [word[:place] + word[place + 1 :] for place in range(len(word))]
        for candidate, label in zip(shorter, self.labels(shorter)):
            if label != automaton.label(automaton.alphabet[symbol] for symbol in candidate):
                return self.shortened(automaton, candidate)
        return word

    def split(self, automaton: Automaton, word: Symbols) -> None:
        """Put a representative in place of ever more of the word; where the label changes, two states were confused."""
        states = states_along(automaton, ints([word]))[0]
        labels = self.labels([self.prefixes[state] + word[cut:] for cut, state in enumerate(states)])
        cut = max((cut for cut in range(1, len(labels)) if labels[cut] != labels[cut - 1]), default=len(word))
        if word[cut:] in self.continuations:
            raise _OutOfRange
        self.continuations.append(word[cut:])
