"""Growing a core past the tree, for an automaton whose states lie deeper than every word can be tried.

Each state is kept as one representative prefix, and is known by its labels after a list of continuations.
A sampled word on which the automaton differs adds a continuation, as in Rivest and Schapire's learner.
All of this rests on samples, so it only proposes: the result is measured like any other automaton.
"""

from collections.abc import Sequence

import numpy as np

from cachestate.automata.core import Examples
from cachestate.automata.machine import Automaton
from cachestate.automata.paths import Labelled, Paths, states_along
from cachestate.backends.backend import Backend
from cachestate.backends.labels import label_prefixes, needs_prefixes
from cachestate.util.arrays import IntArray, ints
from cachestate.util.budget import Budget

MAX_STATES = 200  # a learner that has not closed by then is listing the model's noise
RARE = 1 / 200  # of the examples: fewer exceptions are taken for the model's flaws, and not for missing states
MOVES_AT_ONCE = 256  # their rows fill a batch; those of thousands of symbols would fill the memory
Symbols = tuple[int, ...]


class _GiveUp(Exception):
    """The budget, the positions or the states have run out."""


def grow_core(
    backend: Backend, length: int, max_states: int, budget: Budget, rng: np.random.Generator
) -> Automaton | None:
    """The first automaton that explains sampled words of that length, if one is found."""
    table = _Table(backend, length, min(max_states, MAX_STATES), budget)
    count, sink = backend.exact.round_size(length), backend.task.sink
    try:
        while True:
            automaton = table.closed()
            paths = Paths(automaton, length, sink)
            words = np.concatenate([paths.draw(count, rng), paths.through_moves(count, rng)])
            examples = Examples.of(table.ask(words), sink)
            differing = examples.labelled.differing(automaton) & examples.counted
            if not differing.any() or (examples.explained_by(automaton) and differing.sum() < RARE * examples.size):
                return automaton.minimal()
            size, row = np.argwhere(differing.T)[0]  # the shortest
            table.split(automaton, table.shortened(automaton, tuple(words[row, :size].tolist())))
    except _GiveUp:
        return None


class _Table:
    def __init__(self, backend: Backend, length: int, max_states: int, budget: Budget) -> None:
        self.backend, self.exact = backend, backend.exact
        self.length, self.max_states, self.budget = length, max_states, budget
        self.alphabet = self.exact.task.alphabet
        self.prefixes: list[Symbols] = [()]  # [state]
        self.continuations: list[Symbols] = [()]
        self.known: dict[Symbols, str | None] = {}

    def check(self, length: int) -> None:
        if length > self.length or self.budget.is_spent():
            raise _GiveUp

    def ask(self, words: IntArray) -> Labelled:
        """At the price of float64, which also covers the table's own work between its many small batches."""
        self.check(words.shape[1])
        self.budget.spend(self.exact.prefixes_work(*words.shape))
        with self.backend.working():
            return label_prefixes(self.backend, words)

    def labels(self, words: Sequence[Symbols]) -> list[str | None]:
        new = [word for word in dict.fromkeys(words) if word not in self.known]
        if needs_prefixes(self.exact):
            self.learn_padded(new)
        else:
            for length in sorted(set(map(len, new))):
                self.learn_alone([word for word in new if len(word) == length], length)
        return [self.known[word] for word in words]

    def learn_padded(self, words: Sequence[Symbols]) -> None:
        """Words of all lengths in one batch, each as a prefix of a row."""
        longest = max(map(len, words), default=0)
        step = self.exact.prefix_batch(longest)
        for first in range(0, len(words), step):
            batch = words[first : first + step]
            found = self.ask(ints([word + (0,) * (longest - len(word)) for word in batch]))
            names = [*found.names, None]  # NO_LABEL picks the last
            self.known |= {word: names[row[len(word)]] for word, row in zip(batch, found.labels)}

    def learn_alone(self, words: Sequence[Symbols], length: int) -> None:
        """Words of one length, where labelling their prefixes too would take a pass for each."""
        task = self.exact.task
        if not length and not task.has_empty:
            self.known[()] = None
            return
        step = self.exact.word_batch(length)
        for first in range(0, len(words), step):
            batch = words[first : first + step]
            self.check(length)
            reading = task.readout.read(self.exact.word_logits(ints(batch), self.budget))
            self.known |= {word: reading.names[label] for word, label in zip(batch, reading.label)}

    def row(self, prefix: Symbols) -> tuple[str | None, ...]:
        return tuple(self.labels([prefix + continuation for continuation in self.continuations]))

    def learn_rows(self, prefixes: Sequence[Symbols]) -> None:
        """In one batch, so that `row` need not ask for each."""
        self.labels([prefix + continuation for prefix in prefixes for continuation in self.continuations])

    def closed(self) -> Automaton:
        """Adds a state for each move that leads to a row unlike all others."""
        symbols = range(len(self.alphabet))
        states_at_once = max(MOVES_AT_ONCE // len(symbols), 1)
        self.learn_rows(self.prefixes)
        states = {self.row(prefix): state for state, prefix in enumerate(self.prefixes)}
        delta: list[list[int]] = []
        while waiting := self.prefixes[len(delta) : len(delta) + states_at_once]:
            moves = [(*prefix, symbol) for prefix in waiting for symbol in symbols]
            self.learn_rows(moves)
            for move in moves:
                if states.setdefault(self.row(move), len(self.prefixes)) == len(self.prefixes):
                    self.prefixes.append(move)
            if len(self.prefixes) > self.max_states:
                raise _GiveUp
            delta += [[states[self.row((*prefix, symbol))] for symbol in symbols] for prefix in waiting]
        return Automaton(self.alphabet, delta, self.labels(self.prefixes))

    def shortened(self, automaton: Automaton, word: Symbols) -> Symbols:
        """Takes symbols out while the word still differs: a long continuation would not fit in the positions."""
        while True:
            shorter = [word[:place] + word[place + 1 :] for place in range(len(word))]
            claimed = [automaton.label(self.exact.task.spelt(candidate)) for candidate in shorter]
            differing = [candidate for candidate, a, b in zip(shorter, self.labels(shorter), claimed) if a != b]
            if not differing:
                return word
            word = differing[0]

    def split(self, automaton: Automaton, word: Symbols) -> None:
        """Puts a representative in place of ever more of the word. Where the label changes, two states were one."""
        states = states_along(automaton, ints([word]))[0]
        labels = self.labels([self.prefixes[state] + word[cut:] for cut, state in enumerate(states)])
        cut = max((cut for cut in range(1, len(labels)) if labels[cut] != labels[cut - 1]), default=len(word))
        if word[cut:] in self.continuations:
            raise _GiveUp
        self.continuations.append(word[cut:])
