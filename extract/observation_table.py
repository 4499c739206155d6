"""Active automaton learning, for states that only words too long to enumerate can reach or distinguish.

This is L* with Rivest and Schapire's handling of counterexamples. Each state has one representative prefix, and is
identified by the model's *labels* (its answers) after a list of suffixes. Equivalence queries are answered by sampling,
and each counterexample adds one suffix.

The target is the *core*: the small automaton that the model follows apart from its errors. So rare disagreements are
tolerated. The result rests on samples, and is verified against the model afterwards.

The *backend* runs the model, and `backend.exact` does so at full precision. Its `task` has the alphabet, the `readout`
that turns logits into labels, and the label of the rejecting `sink`, if there is one. A label may list the symbols that
can come next, and any other symbol then leads to the sink. A *move* is a transition. The *budget* limits time and
*work*, an estimated number of multiplications.
"""

from collections.abc import Sequence

import numpy as np

from cachestate.automata.core import Examples
from cachestate.automata.machine import Automaton
from cachestate.automata.paths import LabelledWords, PathSampler, states_along
from cachestate.backends.backend import Backend
from cachestate.backends.labels import label_prefixes, needs_prefixes
from cachestate.util.arrays import IntArray, ints
from cachestate.util.budget import Budget

MAX_STATES = 200  # a table that is not closed by then is memorising the model's errors
MAX_ERROR_RATE = 1 / 200  # of sampled prefixes; rarer disagreements are the model's errors, not missing states
MOVES_AT_ONCE = 256  # enough table rows to fill a batch, without exhausting memory on a large alphabet
Symbols = tuple[int, ...]


class _GiveUp(Exception):
    """The budget, the word length or the number of states has run out, or no new suffix was found."""


def grow_core(
    backend: Backend, length: int, max_states: int, budget: Budget, rng: np.random.Generator
) -> Automaton | None:
    """Return the first hypothesis that explains the labels of sampled words of `length`, or None on giving up.

    It explains them if it disagrees on less than `MAX_ERROR_RATE` of their distinct prefixes (the `Examples`), and
    `explained_by` holds: the disagreements are very few, or take far fewer bits to list than the labels do.
    """
    table = _Table(backend, length, min(max_states, MAX_STATES), budget)
    count, sink = backend.exact.round_size(length), backend.task.sink  # `count` words are drawn at a time
    try:
        while True:
            automaton = table.close()
            paths = PathSampler(automaton, length, sink)
            # Half are drawn uniformly from the words outside the sink, and half are spread evenly over the transitions.
            words = np.concatenate([paths.draw(count, rng), paths.through_moves(count, rng)])
            examples = Examples.of(table.query(words), sink)
            # [word, length + 1] where the model and the hypothesis differ. `counted` marks each distinct prefix once.
            differing = examples.labelled.differing(automaton) & examples.counted
            if not differing.any() or (
                examples.explained_by(automaton) and differing.sum() < MAX_ERROR_RATE * examples.size
            ):
                return automaton.minimal()
            size, row = np.argwhere(differing.T)[0]  # the shortest counterexample
            table.split(automaton, table.shortened(automaton, tuple(words[row, :size].tolist())))
    except _GiveUp:
        return None


class _Table:
    """The observation table, with a cache of the labels that have been queried."""

    def __init__(self, backend: Backend, length: int, max_states: int, budget: Budget) -> None:
        self.backend, self.exact = backend, backend.exact
        self.length, self.max_states, self.budget = length, max_states, budget
        self.alphabet = self.exact.task.alphabet
        self.prefixes: list[Symbols] = [()]  # [state] its representative
        self.suffixes: list[Symbols] = [()]
        self.cache: dict[Symbols, str | None] = {}

    def check(self, length: int) -> None:
        """Give up if words of this length are too long, or the budget is spent."""
        if length > self.length or self.budget.is_spent():
            raise _GiveUp

    def query(self, words: IntArray) -> LabelledWords:
        """Label every prefix of words [word, position].

        The budget is charged as if the words ran at full precision, even on a faster backend. The surplus covers the
        table's bookkeeping between its many small batches.
        """
        self.check(words.shape[1])
        self.budget.spend(self.exact.prefixes_work(*words.shape))
        with self.backend.working():  # keeps torch's idle threads from slowing the backend's
            return label_prefixes(self.backend, words)

    def labels(self, words: Sequence[Symbols]) -> list[str | None]:
        """Return each word's label, querying the model for those that are not cached."""
        new = [word for word in dict.fromkeys(words) if word not in self.cache]
        # All prefixes are labelled if that costs nothing more, or if a prefix's label may send the word to the sink.
        if needs_prefixes(self.exact):
            self.query_padded(new)
        else:
            for length in sorted(set(map(len, new))):
                self.query_whole_words([word for word in new if len(word) == length], length)
        return [self.cache[word] for word in words]

    def query_padded(self, words: Sequence[Symbols]) -> None:
        """Cache the labels of words of mixed lengths, by padding them and reading the label of the right prefix."""
        longest = max(map(len, words), default=0)
        step = self.exact.prefix_batch(longest)  # the words in a batch
        for first in range(0, len(words), step):
            batch = words[first : first + step]
            labelled = self.query(ints([word + (0,) * (longest - len(word)) for word in batch]))
            names = [*labelled.names, None]  # a prefix without a label has the index -1, which selects None
            self.cache |= {word: names[row[len(word)]] for word, row in zip(batch, labelled.labels)}

    def query_whole_words(self, words: Sequence[Symbols], length: int) -> None:
        """Cache the labels of words of one length, without their prefixes, which could each cost a forward pass."""
        task = self.exact.task
        if not length and not task.has_empty_word:  # the model gives the empty word no label
            self.cache[()] = None
            return
        step = self.exact.word_batch(length)
        for first in range(0, len(words), step):
            batch = words[first : first + step]
            self.check(length)
            reading = task.readout.read(self.exact.word_logits(ints(batch), self.budget))
            # `reading.label` [word] holds indices into the label strings, `reading.names`.
            self.cache |= {word: reading.names[label] for word, label in zip(batch, reading.label)}

    def row(self, prefix: Symbols) -> tuple[str | None, ...]:
        """Return the labels of `prefix` followed by each suffix."""
        return tuple(self.labels([prefix + suffix for suffix in self.suffixes]))

    def query_rows(self, prefixes: Sequence[Symbols]) -> None:
        """Query the rows of these prefixes in one batch, so that `row` finds them cached."""
        self.labels([prefix + suffix for prefix in prefixes for suffix in self.suffixes])

    def close(self) -> Automaton:
        """Close the table, by adding a state for each transition that leads to a new row, and return the hypothesis."""
        symbols = range(len(self.alphabet))
        states_at_once = max(MOVES_AT_ONCE // len(symbols), 1)
        self.query_rows(self.prefixes)
        states = {self.row(prefix): state for state, prefix in enumerate(self.prefixes)}
        delta: list[list[int]] = []
        while pending := self.prefixes[len(delta) : len(delta) + states_at_once]:
            moves = [(*prefix, symbol) for prefix in pending for symbol in symbols]
            self.query_rows(moves)
            for move in moves:
                if states.setdefault(self.row(move), len(self.prefixes)) == len(self.prefixes):
                    self.prefixes.append(move)
            if len(self.prefixes) > self.max_states:
                raise _GiveUp
            delta += [[states[self.row((*prefix, symbol))] for symbol in symbols] for prefix in pending]
        return Automaton(self.alphabet, delta, self.labels(self.prefixes))

    def shortened(self, automaton: Automaton, word: Symbols) -> Symbols:
        """Delete symbols while `word` stays a counterexample, since a long suffix could make queries too long."""
        while True:
            shorter = [word[:index] + word[index + 1 :] for index in range(len(word))]
            # `decode` turns symbol indices into the symbols themselves.
            predicted = [automaton.label(self.exact.task.decode(candidate)) for candidate in shorter]
            differing = [candidate for candidate, a, b in zip(shorter, self.labels(shorter), predicted) if a != b]
            if not differing:
                return word
            word = differing[0]

    def split(self, automaton: Automaton, word: Symbols) -> None:
        """Add a suffix of the counterexample `word` that splits a state of the hypothesis.

        Longer and longer prefixes of the word are replaced by their state's representative. Where the label changes,
        the remaining suffix distinguishes two prefixes that the hypothesis had merged.
        """
        states = states_along(automaton, ints([word]))[0]
        labels = self.labels([self.prefixes[state] + word[cut:] for cut, state in enumerate(states)])
        cut = max((cut for cut in range(1, len(labels)) if labels[cut] != labels[cut - 1]), default=len(word))
        if word[cut:] in self.suffixes:
            raise _GiveUp
        self.suffixes.append(word[cut:])
