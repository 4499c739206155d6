"""Maximise a linear function of the discounted symbol counts over an automaton's words, by the Viterbi algorithm.

ALiBi multiplies a head's weight on the token at distance d from the end by c^d, where c = exp(-slope). A word of n
symbols has the *masses* [head, symbol + 1]: for each symbol, the sum of (1 - c) c^d over its occurrences, and then the
*start mass* (1 - c) c^n, from which the weights of a prompt before the word follow. A linear function of the masses is
a sum of one score for each distance. So a pass from the word's end to its start finds the word that maximises it, with
all heads reading that one word.

Only *live* words count, which never enter a rejecting sink. *Work* is a cost, in units of about one multiplication.
"""

from dataclasses import dataclass

import numpy as np

from cachestate.automata.viterbi import Moves
from cachestate.util.arrays import BoolArray, FloatArray
from cachestate.util.jit import in_place

HORIZON = 2048  # the greatest distance in a pass; the flattest slope, 1/256, has then discounted by e^-8
# A mass's *size* is an upper bound on it, and is at least this. The allowance for rounding is relative to each size,
# and not absolute, since a head may weight a tiny mass very heavily.
MIN_SIZE = 1e-150
MIN_DISCOUNT = 1e-170  # a smaller discount c^d is taken as 0, since subnormal numbers are slow
PAD = 1e-12  # times a mass's size; this exceeds the dropped discounts, and the rounding of a sum of `HORIZON` terms
WORK_PER_CALL = 3e6  # the overhead of one batch of passes
WORK_PER_TERM, WORK_PER_MOVE = 4, 40  # measured, for each distance: per head and symbol, and per transition


@dataclass(frozen=True)
class Tails:
    """A batch of sets of words, one in each row.

    A row holds the live words of `low` to `high` symbols whose last `fixed` symbols are known. The free symbols before
    those are the *tail*.
    """

    fixed: np.ndarray  # [row]
    mass: FloatArray  # [row, head, symbol + 1] of the fixed symbols
    before: BoolArray  # [row, state] the states in which the tail may end
    low: FloatArray  # [row]
    high: FloatArray  # may be infinite


class DiscountedSums:
    """Maximises linear functions of the masses, for an automaton's transitions `moves` and the heads' `slopes`."""

    def __init__(self, moves: Moves, slopes: FloatArray) -> None:
        self.moves, self.slopes = moves, slopes
        discounts = np.exp(-slopes[:, None] * np.arange(HORIZON + 1))
        # [head, distance] the mass (1 - c) c^d of one symbol
        self.unit = -np.expm1(-slopes[:, None]) * np.where(discounts > MIN_DISCOUNT, discounts, 0)
        self.beyond = discounts[:, -1]  # [head] the most mass that lies at `HORIZON` or further
        self.work = 0.0  # of all passes so far

    def start_mass(self, lengths: FloatArray) -> FloatArray:
        """Return the start mass [length, head] of words of those lengths."""
        return self.unit[:, 0] * np.exp(-self.slopes * lengths[:, None])

    def sizes(self, tails: Tails) -> FloatArray:
        """Return upper bounds [row, head, symbol + 1] on the masses. A tail adds at most c^fixed to a symbol's."""
        sizes = tails.mass + (self.unit[:, tails.fixed] / self.unit[:, :1]).T[..., None]
        sizes[..., -1] = self.start_mass(tails.low)
        return sizes.clip(MIN_SIZE)

    def highest(
        self, tails: Tails, rows: np.ndarray, directions: FloatArray
    ) -> tuple[FloatArray, FloatArray, np.ndarray]:
        """Maximise sum(direction * masses) over a set of words, for each job of a batch.

        Args:
            tails: The sets of words.
            rows: [job] The row of `tails` that each job searches.
            directions: [job, head, symbol + 1] The coefficients of each job's linear function.

        Returns:
            An upper bound [job] on the maximum, which is minus infinity if there is no word; the masses
            [job, head, symbol + 1] of the best word found; and that word's length [job]. The length is infinite if
            there is no word, or if only its last `HORIZON` symbols were chosen, and then the masses cover only those.
        """
        values, masses, lengths, _ = self._run(tails, rows, directions)
        return values, masses, lengths

    def best_tail(self, tails: Tails, row: int, direction: FloatArray) -> tuple[int, ...]:
        """Return the tail of the word whose masses `highest` gives for one job. Its length must be finite."""
        _, _, (length,), symbols = self._run(tails, np.array([row]), direction[None])
        return tuple(symbols[tails.fixed[row] : int(length)][::-1].tolist())

    def _run(self, tails: Tails, rows: np.ndarray, directions: FloatArray) -> tuple[np.ndarray, ...]:
        """Return the three results of `highest`, and the symbols [distance] of the last job's tail."""
        moves, directions, (states, symbols) = self.moves, np.ascontiguousarray(directions), self.moves.delta.shape
        fixed, low, high = tails.fixed[rows], tails.low[rows], tails.high[rows]
        # `rest` [job] bounds the score of everything past the horizon. Each head separately gives all its remaining
        # mass to its best symbol, and takes the start mass of the shortest or the longest length, whichever is better.
        start_scores = (directions[..., -1] * self.start_mass(length) for length in (low.clip(HORIZON), high))
        rest = directions[..., :-1].max(2).clip(0) @ self.beyond + np.maximum(*start_scores).sum(1)
        rest = np.where(high > HORIZON, rest, -np.inf)
        spans = np.column_stack([fixed, low, high.clip(max=HORIZON)]).astype(np.int64)
        values, masses, lengths = np.empty(len(rows)), tails.mass[rows], np.empty(len(rows))
        fixed_score = (masses * directions).sum((1, 2))
        scores, best, word = (
            np.empty((symbols + 1, HORIZON + 1)),
            np.empty((HORIZON + 1, states)),
            np.empty(HORIZON, int),
        )
        problem = moves.delta, moves.live, moves.start, self.unit, spans, tails.before[rows], directions, rest
        _viterbi(*problem, scores, best, word, values, masses, lengths)
        per_distance = WORK_PER_TERM * directions[0].size + WORK_PER_MOVE * moves.delta.size if len(rows) else 0
        self.work += WORK_PER_CALL + per_distance * float((spans[:, 2] - fixed).clip(0).sum())
        return (
            values + fixed_score + PAD * (np.abs(directions) * self.sizes(tails)[rows]).sum((1, 2)),
            masses,
            lengths,
            word,
        )


@in_place  # compiled with numba
def _viterbi(
    delta: np.ndarray,
    live: BoolArray,
    start: int,
    unit: FloatArray,
    spans: np.ndarray,
    before: BoolArray,
    directions: FloatArray,
    rest: FloatArray,
    scores: FloatArray,
    best: FloatArray,
    word: np.ndarray,
    values: FloatArray,
    masses: FloatArray,
    lengths: FloatArray,
) -> None:
    """Fill in each job's best score for a tail (`values`) and that word's length, and add the tail to its `masses`.

    `delta` [state, symbol], `live` and `start` are the automaton. `spans` [job, 3] holds `fixed`, `low` and `high`, the
    last clipped to `HORIZON`, and `rest` [job] bounds the score past the horizon. The start mass counts as the tail's.

    Three arrays are scratch space. `scores` [symbol + 1, distance] is what a symbol, or the word's start, adds at each
    distance. `best` [distance, state] is the best score of the tail's symbols at smaller distances, if they are read
    from that state. `word` [distance] is left with the last job's symbols.
    """
    (states, symbols), heads = delta.shape, len(unit)
    for job in range(len(spans)):
        fixed, low, high = spans[job, 0], spans[job, 1], spans[job, 2]
        values[job], lengths[job], length, state = -np.inf, np.inf, fixed, start
        if high < fixed:
            continue
        for column in range(symbols + 1):
            score = scores[column, fixed : high + 1]
            score[:] = 0.0
            for head in range(heads):
                factor, discounts = directions[job, head, column], unit[head, fixed : high + 1]
                for index in range(len(score)):
                    score[index] += factor * discounts[index]
        for source in range(states):
            best[fixed, source] = 0.0 if before[job, source] and live[source] else -np.inf
        for distance in range(fixed, high):
            for source in range(states):
                top = -np.inf
                for symbol in range(symbols if live[source] else 0):
                    top = max(top, best[distance, delta[source, symbol]] + scores[symbol, distance])
                best[distance + 1, source] = top
        # Choose the length: the word begins in the start state, at any allowed distance.
        for distance in range(max(low, fixed), high + 1):
            if best[distance, start] + scores[symbols, distance] > values[job]:
                values[job], lengths[job], length = (
                    best[distance, start] + scores[symbols, distance],
                    distance,
                    distance,
                )
        for source in range(states):  # a word that is longer than the horizon may be in any state there
            if best[high, source] + rest[job] > values[job]:
                values[job], lengths[job], length, state = best[high, source] + rest[job], np.inf, high, source
        for head in range(heads if lengths[job] < np.inf else 0):
            masses[job, head, symbols] += unit[head, length]
        # Trace the best path, from the word's start to the fixed symbols.
        for distance in range(length - 1, fixed - 1, -1):
            top, chosen = -np.inf, 0
            for symbol in range(symbols):
                if best[distance, delta[state, symbol]] + scores[symbol, distance] > top:
                    top, chosen = best[distance, delta[state, symbol]] + scores[symbol, distance], symbol
            word[distance], state = chosen, delta[state, chosen]
            for head in range(heads):
                masses[job, head, chosen] += unit[head, distance]
