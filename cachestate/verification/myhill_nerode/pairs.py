"""Draws pairs of prefixes, to test whether a model treats two prefixes alike just when they lead to the same state.

The states are those of a machine with legal and illegal moves, such as a game. Its *rules* are a `Spec`, which steps
batches of states and says which moves are `allowed`. A pair is two different legal words of one length, each with a
legal move after it. They lead to one state, or to two.

If the rules are a transition table, the state or the two states are drawn uniformly, then a length at which they have
such words, and then the words. Otherwise the length is drawn uniformly, and the words come from random play. Such rules
cannot be run backwards, so a second word to a state is found by shuffling or redrawing a *window* of a few consecutive
moves at a time, or else among the other words that were played.
"""

from collections.abc import Hashable
from typing import Protocol

import numpy as np

from cachestate.automata.breadth_first import ILLEGAL
from cachestate.automata.spec import Spec
from cachestate.automata.words import choose
from cachestate.automata.worlds.rules import TableRules
from cachestate.util.arrays import BoolArray, IntArray, ints

Pair = IntArray  # [2, position]

MIN_CANDIDATES = 256  # in one attempt to draw pairs, so that an attempt that finds none means that there are few
EDITS = 24  # windows that are changed in each word; with fewer, long words would be left mostly as they were
# Each window's size, and whether its moves are drawn anew instead of shuffled. They are used in turn. A window of 3
# can swap two moves of one player, and one of 1 finds two equivalent symbols.
WINDOWS = (3, False), (2, True), (3, False), (4, False), (1, True), (2, False)
TABLE_OVERSAMPLING = 64  # candidates for each pair; in a game, two states share a length about one time in ten
MAX_ATTEMPTED = 4096  # pairs in one attempt, so that its candidates take some tens of megabytes
PLAY_OVERSAMPLING = 1.25  # games for each pair, since some end early or give no second word


class PairSource(Protocol):
    """Draws pairs of prefixes."""

    def draw(self, count: int, same_state: bool, rng: np.random.Generator) -> list[Pair]:
        """Make one attempt at `count` independent pairs. It may give fewer."""


def pair_source(rules: Spec, longest: int) -> PairSource:
    """Return the source of pairs whose words have 1 to `longest` symbols."""
    return _TablePairs(rules, longest) if isinstance(rules, TableRules) else _PlayedPairs(rules, longest)


class _TablePairs:
    """Draws states uniformly, and samples words to them backwards, in proportion to the counts of paths."""

    def __init__(self, rules: TableRules, longest: int) -> None:
        states = len(rules.delta)
        sources, self.symbols = (rules.delta != ILLEGAL).nonzero()
        order = np.argsort(targets := rules.delta[sources, self.symbols], kind="stable")
        # The legal moves, sorted by target. Those into state s are numbered from `bounds[s]` up to `bounds[s + 1]`.
        self.sources, self.symbols, targets = sources[order], self.symbols[order], targets[order]
        self.bounds = np.searchsorted(targets, np.arange(states + 1))
        self.counts = np.zeros((longest + 1, states))  # [length, state] the number of words to it, which may be huge
        self.counts[0, rules.start] = 1
        for length in range(longest):
            self.counts[length + 1] = np.bincount(targets, self.counts[length, self.sources], states).clip(max=1e300)
        self.goes_on = (rules.delta != ILLEGAL).any(1)  # [state] whether it has a legal move

    def draw(self, count: int, same_state: bool, rng: np.random.Generator) -> list[Pair]:
        needed = 2 if same_state else 1  # distinct words to each state
        has_words = (self.counts[1:] >= needed).T & self.goes_on[:, None]  # [state, length - 1]
        if not len(eligible := np.flatnonzero(has_words.any(1))):
            return []
        count = min(count, MAX_ATTEMPTED)
        first, second = rng.choice(eligible, (2, TABLE_OVERSAMPLING * max(count, MIN_CANDIDATES)))
        second = first if same_state else second
        shared = has_words[first] & has_words[second] & (same_state | (first != second))[:, None]
        rows = np.flatnonzero(shared.any(1))[:count]
        pairs = []
        for one, other, length in zip(first[rows], second[rows], 1 + choose(1.0 * shared[rows], rng)):
            pair = [self.word_to(one, length, rng)] * 2
            while pair[1] == pair[0]:
                pair[1] = self.word_to(other, length, rng)
            pairs.append(ints(pair))
        return pairs

    def word_to(self, state: int, length: int, rng: np.random.Generator) -> list[int]:
        """Draw uniformly one of the words of that length that lead to the state."""
        backwards = []
        for position, point in zip(reversed(range(length)), rng.random(length)):
            first = self.bounds[state]
            totals = self.counts[position, self.sources[first : self.bounds[state + 1]]].cumsum()
            move = first + totals.searchsorted(point * totals[-1], "right")
            backwards.append(int(self.symbols[move]))
            state = self.sources[move]
        return backwards[::-1]


class _PlayedPairs:
    """Draws words by random play."""

    def __init__(self, rules: Spec, longest: int) -> None:
        self.rules, self.longest = rules, longest

    def draw(self, count: int, same_state: bool, rng: np.random.Generator) -> list[Pair]:
        count = min(count, MAX_ATTEMPTED)
        lengths = rng.integers(1, self.longest + 1, max(int(PLAY_OVERSAMPLING * count), MIN_CANDIDATES))
        words, states, goes_on = self.play(lengths, rng)
        rows = np.arange(len(lengths))
        if same_state:  # `lengths * goes_on` gives a game that ended early the length 0, so that it is left alone
            others = self.rerouted(words, states.copy(), lengths * goes_on, rng)
            self.add_collisions(others, words, states, lengths * goes_on)
            is_pair = (others != words).any(1)
        else:
            others, other_states, other_goes_on = self.play(lengths, rng)
            is_pair = other_goes_on & ~self.are_equal(states[rows, lengths], other_states[rows, lengths])
        chosen = np.flatnonzero(is_pair & goes_on)[:count]
        return [np.stack([words[row, : lengths[row]], others[row, : lengths[row]]]) for row in chosen]

    def play(self, lengths: np.ndarray, rng: np.random.Generator) -> tuple[IntArray, np.ndarray, BoolArray]:
        """Play one random game for each length.

        Returns:
            The words [word, position], padded with -1; their states [word, position + 1, ...]; and whether each word
                reached its length with a legal move after it.
        """
        words = np.full((len(lengths), lengths.max()), -1, np.int32)
        states = np.stack([self.rules.start_states(len(lengths))] * (lengths.max() + 1), 1)
        rows, goes_on = np.arange(len(lengths)), np.zeros(len(lengths), bool)
        for position in range(lengths.max() + 1):
            allowed = self.rules.allowed(states[rows, position])
            goes_on[rows] = allowed.any(1)
            is_playing = goes_on[rows] & (position < lengths[rows])
            if not len(rows := rows[is_playing]):
                break
            words[rows, position] = choose(allowed[is_playing].astype(float), rng)
            states[rows, position + 1] = self.rules.step(states[rows, position], words[rows, position])
        return words, states, goes_on

    def rerouted(self, words: IntArray, states: np.ndarray, lengths: np.ndarray, rng: np.random.Generator) -> IntArray:
        """Return words to the same states, made by changing windows of moves. `states` is updated in place.

        A window is shuffled, and a move that is then illegal is replaced by a random legal one. In some windows, all
        moves are drawn anew. The change is kept if the window still ends in the same state.
        """
        words = words.copy()
        for edit in range(EDITS):
            size, is_new = WINDOWS[edit % len(WINDOWS)]
            if not len(rows := np.flatnonzero(lengths >= size)):
                continue
            window = rng.integers(lengths[rows] - size + 1)[:, None] + np.arange(size)
            moves, is_legal = rng.permuted(words[rows[:, None], window], axis=1), np.ones(len(rows), bool)
            path = [states[rows, window[:, 0]]]
            for column in moves.T:
                allowed = self.rules.allowed(path[-1])
                is_redrawn = ~allowed[np.arange(len(rows)), column] | is_new
                column[is_redrawn], is_legal = choose(allowed[is_redrawn].astype(float), rng), is_legal & allowed.any(1)
                path.append(self.rules.step(path[-1], column))
            kept = is_legal & self.are_equal(path[-1], states[rows, window[:, -1] + 1])
            words[rows[kept, None], window[kept]] = moves[kept]
            states[rows[kept, None], window[kept] + 1] = np.stack(path[1:], 1)[kept]
        return words

    def add_collisions(self, others: IntArray, words: IntArray, states: np.ndarray, lengths: np.ndarray) -> None:
        """Where `others` still equals `words`, put another game's prefix that leads to the same state, if one does."""
        is_alone = (others == words).all(1) & (lengths > 0)
        for length in np.unique(lengths[is_alone]).tolist():
            games = np.flatnonzero(words[:, length - 1] >= 0)
            key_of = dict(zip(games.tolist(), self.rules.keys(states[games, length])))
            by_state: dict[Hashable, list[int]] = {}
            for game, key in key_of.items():
                by_state.setdefault(key, []).append(game)
            for row in np.flatnonzero(is_alone & (lengths == length)).tolist():
                prefixes = words[by_state[key_of[row]], :length]
                for prefix in prefixes[(prefixes != words[row, :length]).any(1)][:1]:
                    others[row, :length] = prefix

    def are_equal(self, states: np.ndarray, others: np.ndarray) -> BoolArray:
        """Compare two batches of states, row by row."""
        return np.array([one == other for one, other in zip(self.rules.keys(states), self.rules.keys(others))], bool)
