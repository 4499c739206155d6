"""The Parikh image of an automaton: which vectors of symbol counts lead to each state, as a union of linear sets.

A linear set is {base + n_1 period_1 + ... + n_k period_k : all n_i >= 0}. As in the proof of Parikh's theorem, each
base is the counts of a short path from the start state, and its periods are the counts of the simple cycles among the
states on that path. The paths are found by breadth-first search, which drops a path if an earlier set includes its set.

`Moves` is the automaton's transition table. Only words that stay in its `live` states are considered, which usually
means all states but a rejecting sink.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from cachestate.automata.viterbi import Moves
from cachestate.util.errors import LimitError

Counts = tuple[int, ...]  # [symbol] how often it occurs in a word
Path = tuple[int, ...]  # symbol indices

# The limits on the automaton's states, the steps of the search for cycles, the linear sets, and the periods in one set.
# A proof about a transformer has to cover every set, and would not finish past these limits.
MAX_STATES, MAX_STEPS, MAX_SETS, MAX_PERIODS = 64, 20_000, 400, 12


@dataclass(frozen=True)
class Cycle:
    """A simple cycle from the state `start` back to it."""

    start: int
    states: frozenset[int]
    symbols: Path
    counts: Counts


@dataclass(frozen=True)
class LinearSet:
    """The counts of the words that follow `path` to `state`, with each of the `cycles` taken any number of times."""

    path: Path
    states: tuple[int, ...]  # along the path, from the start state
    counts: Counts  # of the path
    cycles: tuple[Cycle, ...]

    @property
    def state(self) -> int:
        """The state in which all these words end."""
        return self.states[-1]

    def runs(self, times: Sequence[int]) -> list[tuple[Path, int]]:
        """Return a word that follows `path` and takes `cycles[i]` `times[i]` times, as pairs (block, repetitions).

        Each cycle is inserted where the path first visits the cycle's start state.
        """
        runs = []
        for position, state in enumerate(self.states):
            is_first_visit = self.states.index(state) == position
            runs += [
                (cycle.symbols, n) for cycle, n in zip(self.cycles, times) if cycle.start == state and is_first_visit
            ]
            runs.append((self.path[position : position + 1], 1))
        return runs

    def includes(self, other: "LinearSet") -> bool:
        """Test a sufficient condition for `other` to be a subset of this set, with the same end state.

        The difference of the two bases, and each of the other's periods, must be a sum of this set's periods.
        """
        periods = tuple(cycle.counts for cycle in self.cycles)
        needed = _minus(other.counts, self.counts), *(cycle.counts for cycle in other.cycles)
        return other.state == self.state and all(_is_sum_of(counts, periods) for counts in needed)


def parikh_image(moves: Moves) -> list[LinearSet]:
    """Return linear sets such that those ending in a state hold exactly the counts of the words that lead to it.

    Raises:
        LimitError: If the automaton has too many states, cycles or sets.
    """
    cycles, symbols = sorted(_simple_cycles(moves), key=lambda cycle: len(cycle.symbols)), moves.delta.shape[1]

    def linear_set(path: Path, states: tuple[int, ...]) -> LinearSet:
        kept: list[Cycle] = []  # a cycle whose counts are a sum of shorter ones adds nothing
        for cycle in (cycle for cycle in cycles if cycle.states <= set(states)):
            kept += [] if _is_sum_of(cycle.counts, tuple(other.counts for other in kept)) else [cycle]
            _require(len(kept) <= MAX_PERIODS)
        return LinearSet(path, states, _counts(path, symbols), tuple(kept))

    # The list grows during the loop. At its end, appending any symbol to the words of a listed set gives counts that
    # are in a listed set. So by induction on the length, the listed sets hold the counts of every word.
    sets = [linear_set((), (moves.start,))]
    for known in sets:
        for symbol, target in moves.out_of(known.state):
            longer = linear_set((*known.path, symbol), (*known.states, target))
            sets += [] if any(other.includes(longer) for other in sets) else [longer]
            _require(len(sets) <= MAX_SETS)
    return [one for number, one in enumerate(sets) if not any(later.includes(one) for later in sets[number + 1 :])]


def _simple_cycles(moves: Moves) -> Iterator[Cycle]:
    """Yield each simple cycle once, starting at its lowest-numbered state, by depth-first search."""
    _require(len(moves.delta) <= MAX_STATES)
    stack: list[tuple[Path, Path]] = [((state,), ()) for state in range(len(moves.delta)) if moves.live[state]]
    for _ in range(MAX_STEPS):
        if not stack:
            return
        states, path = stack.pop()
        for symbol, target in moves.out_of(states[-1]):
            if target == states[0]:
                yield Cycle(target, frozenset(states), (*path, symbol), _counts((*path, symbol), moves.delta.shape[1]))
            elif target > states[0] and target not in states:
                stack.append(((*states, target), (*path, symbol)))
    _require(not stack)


def _is_sum_of(counts: Counts, periods: tuple[Counts, ...]) -> bool:
    """Return whether the counts are a sum of the periods, each taken any number of times."""

    @cache
    def is_sum(rest: Counts) -> bool:
        return min(rest) >= 0 and (not any(rest) or any(is_sum(_minus(rest, period)) for period in periods))

    return is_sum(counts)


def _counts(path: Path, symbols: int) -> Counts:
    return tuple(map(path.count, range(symbols)))


def _minus(one: Counts, other: Counts) -> Counts:
    return tuple(a - b for a, b in zip(one, other))


def _require(is_within_limit: bool) -> None:
    if not is_within_limit:
        raise LimitError("the automaton is too large for a proof over counts of symbols")
