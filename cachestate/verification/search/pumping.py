"""Searches for long counterexamples among words u v^k w, where v is a loop of the automaton, as in the pumping lemma.

Long random words all have about the same symbol frequencies, so they miss a failure that needs a long repetition. Here
each *family* (u, v, w) is tried at a length that doubles in each round. A word's *margin* is the gap in logits between
the automaton's label and the best other one. The families whose margin is least or falls fastest go on to the next
round, as many as the budget pays for. Once a word is wrong, bisection on k shortens it.

The *backend* computes the model's logits, and its *task* says how they become labels. The *hypothesis* holds the
automaton, and `Moves` is its transition table. A word is *wrong* if the model's label is not the automaton's. The
budget limits the time and the *work*, an estimate of the number of multiplications.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, islice, product
from typing import NamedTuple

import numpy as np
import torch

from cachestate.automata.viterbi import Moves
from cachestate.backends.backend import Backend
from cachestate.models.caller import UserCodeError
from cachestate.tasks.readout import NEAR_TIE
from cachestate.util.arrays import FloatArray, ints
from cachestate.util.budget import Budget, OutOfTime
from cachestate.verification.comparators import user_comparator_for
from cachestate.verification.counterexamples import confirm
from cachestate.verification.evidence import Evidence, LeastMargins
from cachestate.verification.hypothesis import Hypothesis
from cachestate.verification.long_words import confirm_whole, for_long_words, longest_in_memory

Symbols = tuple[int, ...]

FIRST_LENGTH = 16  # the word length in the first round
MAX_FAMILIES = 2048  # in the first round; a random choice of them if there are more
PREFIXES, LOOPS, ENDINGS = 32, 16, 8  # how many of the shortest words are tried as u, as v and as w
MAX_STATES = 256  # the most states that get a prefix and loops of their own
ROUND_SHARE = 0.3  # the fraction of the remaining work that one round may take, which limits its number of families
SHORTENED = 4  # how many of the wrong families are bisected at a time, those with the lowest margins first


class Family(NamedTuple):
    """The words u v^k w for all k >= 0, where u is `prefix`, v is `loop` and w is `ending`."""

    prefix: Symbols
    loop: Symbols
    ending: Symbols

    def word(self, length: int) -> Symbols:
        """Return the longest word of at most that length, or the one with k = 0 if none is so short."""
        return (
            self.prefix + self.loop * ((length - len(self.prefix) - len(self.ending)) // len(self.loop)) + self.ending
        )


def pump(
    backend: Backend, hypothesis: Hypothesis, shortest: int, longest: int, budget: Budget, rng: np.random.Generator
) -> list[Evidence]:
    """Search the lengths from `shortest` to `longest`. Return the least margins seen, and any counterexamples found."""
    if backend.task.sink is not None and not backend.exact.shares_prefixes:
        # The labels say which symbols may come next, so a word's label depends on those of all its prefixes. The model
        # at full precision (`backend.exact`) would need a separate forward pass for each prefix.
        return []
    longest = min(longest, longest_in_memory(backend.exact, budget.memory))
    search = _Pumping(for_long_words(backend, longest), hypothesis, shortest, budget)
    families = _families(hypothesis.moves, rng)
    # A model that is given as the user's own code may raise on an input that is longer than any it has had before.
    with suppress(OutOfTime, UserCodeError), budget.bar("pumping", longest.bit_length(), "round") as bar:
        # `before` [family] holds the margins of the previous round.
        length, before = min(FIRST_LENGTH, longest), np.full(len(families), -np.inf)
        while kept := min(len(families), int(ROUND_SHARE * budget.work / search.word_work(length))):
            families, before = families[:kept], before[:kept]
            margins = search.margins([family.word(length) for family in families])
            if search.shorten([families[row] for row in margins.argsort()], length) or length == longest:
                break
            # Sort by the margin that is predicted for the next round, if it falls again by as much as in this one.
            with np.errstate(invalid="ignore"):  # a word with no label has an infinite margin
                order = (margins - np.nan_to_num(before - margins).clip(0)).argsort(kind="stable")
            families, before, length = [families[row] for row in order], margins[order], min(2 * length, longest)
            bar.update()
    return [LeastMargins(search.least), *search.found]


@dataclass
class _Pumping:
    """Runs the words of families, and keeps the least margins and the confirmed counterexamples."""

    backend: Backend
    hypothesis: Hypothesis
    shortest: int  # no shorter word is wrong
    budget: Budget

    def __post_init__(self) -> None:
        self.comparator = user_comparator_for(self.backend.task, self.hypothesis.automaton.labels, self.backend.device)
        self.least: dict[int, float] = {}  # the least margin that was seen at each length
        self.found: list[Evidence] = []
        self.known: dict[int, float] = {}  # caches each word's margin by its hash, since a round asks for it twice

    def word_work(self, length: int) -> float:
        """Estimate the work of running one more word of that length."""
        return self.backend.labelling_work(length, is_enumerated=False) + 1

    def margins(self, words: Sequence[Symbols]) -> FloatArray:
        """Return each word's margin, which is negative if the word is wrong, and infinite if it has no label."""
        for length, group in groupby(sorted({word for word in words if hash(word) not in self.known}, key=len), len):
            while batch := [*islice(group, self.backend.word_batch(length))]:
                self.budget.check_time()
                states = torch.from_numpy(self.hypothesis.moves.states_along(symbols := ints(batch))[:, -1]).long()
                logits = self.backend.word_logits(symbols, self.budget)
                margins = self.comparator.signed_margin(logits, states.to(logits.device)).nan_to_num(
                    torch.inf, torch.inf
                )
                self.known.update(zip(map(hash, batch), margins.tolist()))
                self.least[length] = min(float(margins.min()), self.least.get(length, np.inf))
        return np.array([self.known[hash(word)] for word in words])

    def shorten(self, families: list[Family], length: int) -> bool:
        """Look for a short counterexample among the families that are wrong at that length. Return whether one is kept.

        Bisect the few with the lowest margins, and confirm the shortest result. Then repeat at one symbol less than
        that result, with the families that are still wrong there.
        """
        while length >= self.shortest and not self.budget.is_out_of_time():
            margins = self.margins([family.word(length) for family in families])
            families = [families[row] for row in margins.argsort() if margins[row] < -NEAR_TIE]
            word = min((self.bisected(family, length) for family in families[:SHORTENED]), key=len, default=None)
            if word is None or not self.confirmed(word):
                break
            length = min(length, len(word)) - 1
        return bool(self.found)

    def bisected(self, family: Family, high: int) -> Symbols:
        """Bisect on the length, and return a word of the family with margin < -NEAR_TIE, so wrong beyond rounding.

        `family.word(high)` must be such a word. The word with one loop fewer than the result is not, but a still
        shorter one may be, since margins need not be monotone in the length.
        """
        low = self.shortest - 1
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self.margins([family.word(middle)])[0] < -NEAR_TIE else (middle, high)
        return family.word(high)

    def confirmed(self, symbols: Symbols) -> bool:
        """Check the word again at full precision. If it is wrong, add it to `found` and return True.

        If one forward pass gives the labels of all prefixes (`shares_prefixes`), add its shortest wrong prefix instead.
        """
        backend, word = self.backend, self.backend.task.decode(symbols)
        if backend.shares_prefixes:
            refuted = confirm(backend, self.hypothesis, word)
        else:
            refuted = confirm_whole(backend, self.hypothesis, word)
        self.found += refuted
        return bool(refuted)


def _families(moves: Moves, rng: np.random.Generator) -> list[Family]:
    """Return families whose words stay out of the rejecting sink, in random order."""
    # Each prefix with its end state: the shortest words overall, and a shortest word to each state.
    prefixes = {**dict(islice(_paths(moves, moves.start), PREFIXES)), **_shortest_paths(moves, moves.start)}
    loops, endings = {}, {}
    for state in set(prefixes.values()):
        short = dict(islice(_paths(moves, state), LOOPS))
        # Each symbol also gets the shortest cycle that begins with it.
        for symbol, target in moves.out_of(state):
            short |= {(symbol, *path): end for path, end in _shortest_paths(moves, target).items()}
        loops[state] = [path for path, end in short.items() if end == state and _is_primitive(path)]
        endings[state] = [path for path, _ in islice(_paths(moves, state), ENDINGS)]
    families = [
        Family(prefix, loop, ending)
        for prefix, state in prefixes.items()
        for loop, ending in product(loops[state], endings[state])
        if prefix[-len(loop) :] != loop and ending[: len(loop)] != loop  # those words belong to a shorter family
    ]
    return [families[index] for index in rng.permutation(len(families))[:MAX_FAMILIES]]


def _paths(moves: Moves, start: int) -> Iterator[tuple[Symbols, int]]:
    """Yield the words from `start` that avoid the rejecting sink, shortest first, each with its end state."""
    paths: list[tuple[Symbols, int]] = [((), start)]
    for path, state in paths:
        yield path, state
        paths += [((*path, symbol), target) for symbol, target in moves.out_of(state)]


def _shortest_paths(moves: Moves, start: int) -> dict[Symbols, int]:
    """Return a shortest word to each of the `MAX_STATES` nearest states outside the sink, mapped to that state."""
    paths: dict[int, Symbols] = {start: ()}
    for state in (queue := [start]):
        for symbol, target in moves.out_of(state):
            if target not in paths and len(paths) < MAX_STATES:
                paths[target] = (*paths[state], symbol)
                queue.append(target)
    return {path: state for state, path in paths.items()}


def _is_primitive(word: Symbols) -> bool:
    """Return whether the word is not empty, and not a repetition of a shorter one."""
    return bool(word) and all(word != word[size:] + word[:size] for size in range(1, len(word)))
