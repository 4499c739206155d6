"""Regions of words by their discounted counts of symbols, for a model of one block with ALiBi.

ALiBi multiplies a head's weight on the token at distance d by c^d, where c = exp(-slope). A symbol's *mass* in a head
is (1 - c) times the sum of those discounts, so the masses of a word of n symbols sum to 1 - c^n. Each symbol's *share*
of that sum, and the length, determine the head's output.

A region fixes the last few symbols, an interval of lengths, and an interval for each share. The unknown symbols before
the fixed ones are its *tail*. The intervals are tightened by what the automaton allows in a tail, and by the fact that
all heads read the same tail.
"""

from dataclasses import dataclass, replace

import numpy as np

from cachestate.automata.viterbi import Moves
from cachestate.backends.reference import ReferenceBackend
from cachestate.proof.any_length.one_block import OneBlock
from cachestate.proof.any_length.space import MAX_SPLIT_LENGTH, NO_SPLIT, Blocks, Regions, Space, halves
from cachestate.proof.domains.masses import Masses
from cachestate.tasks.conditions import Conditions
from cachestate.util.arrays import BoolArray, FloatArray
from cachestate.util.errors import LimitError

LENGTH, NEXT_SYMBOL, FIRST_SHARE = 0, 1, 2  # the axes; the shares follow by head, and within a head by symbol
HORIZON = 2048  # tails are tabulated up to this length, at which the flattest slope, 1/256, has discounted by e^-8
MAX_TABLE = 2e7  # floats in that table
PAD = 1e-12  # added to both sides of an interval of masses or shares, far above the rounding of the few steps to it
MIN_WIDTH = 1e-8  # an interval of shares that is narrower than this is not split
SYMBOL_OVER_WIDTH = 0.25  # the next symbol is fixed, instead of halving an interval, if it accounts for so much of it


@dataclass(frozen=True)
class TailRegions(Regions):
    """The words of `low` to `high` symbols that end in `known`, and whose shares are from `least` to `most`."""

    state: np.ndarray  # in which the words end, or another with the same label
    known: np.ndarray  # the fixed symbols, as a tuple
    mass: FloatArray  # [region, head, symbol] of the fixed symbols
    before: BoolArray  # [region, state] the states in which the tail may end
    low: FloatArray
    high: FloatArray  # may be infinite; the region is empty if it is below `low`
    least: FloatArray  # [region, head, symbol]
    most: FloatArray

    @property
    def fixed(self) -> np.ndarray:
        """The number of fixed symbols."""
        return np.array([*map(len, self.known)], int)


class AlibiSpace(Space[TailRegions]):
    """The task must have no tokens after the word. Raises `LimitError` if the automaton is too large."""

    def __init__(self, backend: ReferenceBackend, conditions: Conditions) -> None:
        self.model, self.moves, layout = OneBlock(backend, conditions), conditions.moves, backend.task.tokens
        self.slopes, self.symbols = self.model.block.slopes.cpu().numpy(), len(layout.symbols)
        self.noise, self.axes = self.symbols + 1, FIRST_SHARE + len(self.slopes) * self.symbols
        self.prompt = self._discounts(np.arange(len(layout.prompt))[::-1]).T  # [head, token], from the prompt's end
        self.tail_masses = self._largest_tail_masses(self.moves)

    def roots(self) -> TailRegions:
        """Return one region for each last symbol and each label."""
        signs, delta = self.model.conditions.signs, self.moves.delta
        is_reached = self.tail_masses[-1, :, 0, 0] >= 0
        groups: dict[tuple[int, bytes], list[int]] = {}  # the states from which a symbol leads to a label
        for state in np.flatnonzero(is_reached).tolist():
            for symbol, target in self.moves.out_of(state):
                if self.model.is_constrained(target):
                    groups.setdefault((symbol, signs[target].tobytes()), []).append(state)
        last, count = np.array([symbol for symbol, _ in groups], int), len(groups)
        shares = np.zeros((count, len(self.slopes), self.symbols))
        regions = TailRegions(
            state=delta[[states[0] for states in groups.values()], last],
            known=_tuples([(symbol,) for symbol in last.tolist()]),
            mass=self._symbol_mass(last, np.zeros(count)),
            before=np.array([np.isin(np.arange(len(delta)), states) for states in groups.values()]).reshape(
                count, len(delta)
            ),
            low=np.ones(count),
            high=np.full(count, np.inf),
            least=shares,
            most=shares + 1,
        )
        return self._tightened(regions)

    def shortest(self, regions: TailRegions) -> FloatArray:
        return np.where(regions.low > regions.high, np.inf, regions.low)

    def bound(self, regions: TailRegions) -> tuple[FloatArray, np.ndarray]:
        count, heads, symbols = regions.least.shape
        # Relative to the word's total, the prompt's last token has the mass (1 - c) c^n / (1 - c^n). That falls with n.
        least, most = (
            (1 - np.exp(-self.slopes)) / np.expm1(self.slopes * n[:, None]) for n in (regions.high, regions.low)
        )
        least, most = least * (1 - PAD), most * (1 + PAD)
        centre = np.concatenate([regions.least + regions.most, (least + most)[..., None] * self.prompt], 2) / 2
        generators = np.zeros((count, heads, self.noise, centre.shape[2]))
        generators[:, :, :symbols, :symbols] = (regions.most - regions.least)[..., None] / 2 * np.eye(symbols)
        generators[:, :, symbols, symbols:] = (most - least)[..., None] / 2 * self.prompt
        lower, influence = self.model.bound(self._last(regions), regions.state, Masses(centre, generators))
        return lower, self._best_axes(regions, influence)

    def _best_axes(self, regions: TailRegions, influence: FloatArray) -> np.ndarray:
        """Choose the split that most narrows the heads' outputs, given each noise symbol's [region, head, noise]."""
        rows, widths = np.arange(len(regions)), regions.most - regions.least
        of_shares = np.where(widths > MIN_WIDTH, influence[:, :, : self.symbols], 0)
        head = of_shares.sum(2).argmax(1)
        symbol = of_shares[rows, head].argmax(1)
        # An unknown length moves the prompt's mass, and also the shares of the fixed symbols.
        totals = self._totals(regions.low), self._totals(regions.high)
        by_length = (regions.mass * (1 / totals[0] - 1 / totals[1])[..., None] / (widths + PAD)).clip(0, 1)
        of_length = influence[:, :, -1].sum(1) + (of_shares * by_length).sum((1, 2))
        can_split_length = (regions.low < regions.high) & (regions.low < MAX_SPLIT_LENGTH)
        of_head = of_shares[rows, head].sum(1)
        next_share = (self._symbol_mass(symbol, regions.fixed).sum(2) / totals[0])[rows, head]
        fixes_symbol = (next_share > SYMBOL_OVER_WIDTH * widths[rows, head, symbol]) & (regions.high > regions.fixed)
        axes = np.where(
            fixes_symbol, NEXT_SYMBOL, np.where(of_head > 0, FIRST_SHARE + head * self.symbols + symbol, NO_SPLIT)
        )
        return np.where(can_split_length & (of_length >= of_head), LENGTH, axes)

    def children(self, regions: TailRegions, axes: np.ndarray) -> tuple[TailRegions, np.ndarray]:
        """Fixing the next symbol gives a child for each symbol, and a last one in which the tail is empty."""
        counts = np.where(axes == NEXT_SYMBOL, self.symbols + 1, 2)
        parent = np.arange(len(regions)).repeat(counts)
        old, axis, number = regions[parent], axes[parent], np.arange(len(parent)) - (counts.cumsum() - counts)[parent]
        (end, start), middle, fixed = halves(old.low, old.high), (old.least + old.most) / 2, old.fixed
        is_cut = axis[:, None, None] == np.arange(FIRST_SHARE, self.axes).reshape(-1, self.symbols)
        goes_on, ends = (
            (axis == NEXT_SYMBOL) & (number < self.symbols),
            (axis == NEXT_SYMBOL) & (number == self.symbols),
        )
        symbol = np.where(goes_on, number, 0)
        earlier = np.take_along_axis(old.before, self.moves.delta.T[symbol], 1)  # the states that lead into `before`
        children = TailRegions(
            state=old.state,
            known=_tuples([(a, *word) if more else word for word, a, more in zip(old.known, symbol.tolist(), goes_on)]),
            mass=old.mass + goes_on[:, None, None] * self._symbol_mass(symbol, fixed),
            before=np.where(goes_on[:, None], earlier, old.before),
            low=np.maximum(np.where((axis == LENGTH) & (number == 1), start, old.low), fixed + goes_on),
            high=np.where((axis == LENGTH) & (number == 0), end, np.where(ends, np.minimum(old.high, fixed), old.high)),
            least=np.where(is_cut & (number == 1)[:, None, None], middle, old.least),
            most=np.where(is_cut & (number == 0)[:, None, None], middle, old.most),
        )
        return self._tightened(children), counts

    def probe(self, regions: TailRegions) -> FloatArray:
        """Only the word with an empty tail is known."""
        is_word = (regions.low == regions.fixed) & regions.before[:, self.moves.start]
        prompt = ((1 - np.exp(-self.slopes)) * self._discounts(regions.low))[..., None] * self.prompt
        margins = self.model.margins(self._last(regions), regions.state, np.concatenate([regions.mass, prompt], 2))
        return np.where(is_word, margins, np.inf)

    def probed_word(self, regions: TailRegions, row: int) -> Blocks:
        return [(regions.known[row], 1)]

    def _tightened(self, regions: TailRegions) -> TailRegions:
        """Shrink the shares' intervals, and mark the regions that turn out to be empty."""
        fixed = regions.fixed
        fewest, longest = regions.low - fixed, np.maximum(regions.high - fixed, 0)  # symbols in the tail
        totals = self._totals(regions.low)[..., None], self._totals(np.maximum(regions.high, 1))[..., None]
        # The tail's own masses, which start from distance 0, are discounted by `scale` in the whole word.
        scale = np.maximum(self._discounts(fixed), PAD)[..., None]
        table = self.tail_masses[np.minimum(longest, HORIZON).astype(int)]  # [region, state, head, symbol]
        allowed = np.where(regions.before[..., None, None], table, -1).max(1, initial=-1)
        is_empty = allowed[:, 0, 0] < 0
        allowed = allowed + (longest > HORIZON)[:, None, None] * self._discounts(np.array([HORIZON]))[..., None] + PAD
        high = np.minimum((regions.most * totals[1] - regions.mass + PAD) / scale, allowed)
        low = (regions.least * totals[0] - regions.mass - 2 * PAD) / scale
        low = np.maximum(low, self._totals(fewest)[..., None] - _others(high) - PAD).clip(0)
        is_empty |= (low > high).any((1, 2))
        low, high = self._across_heads(low.clip(0, 1), high.clip(0, 1), longest)

        least = np.maximum(regions.least, (regions.mass + scale * low - 2 * PAD) / totals[1])
        most = np.minimum(regions.most, (regions.mass + scale * high + PAD) / totals[0])
        least, most = np.maximum(least, 1 - _others(most) - PAD), np.minimum(most, 1 - _others(least) + PAD)
        is_empty |= (least > most).any((1, 2))
        return replace(regions, high=np.where(is_empty, 0, regions.high), least=least, most=most)

    def _across_heads(self, low: FloatArray, high: FloatArray, longest: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Tighten each head's tail masses [region, head, symbol] by every other head's.

        Given a symbol's mass f in one head, its mass in a head with r times the slope is extreme if the symbol fills
        the start of the tail, or its end (the rearrangement inequality). These give 1 - (1 - f)^r and (f + e)^r - e^r,
        where e is the first head's discount at the longest tail's end. Both rise with f.
        """
        ratio = (self.slopes[:, None] / self.slopes)[..., None]  # [head, known head, 1]
        end = self._discounts(longest)[:, None, :, None]

        def extremes(masses: FloatArray) -> FloatArray:
            return np.array(
                [1 - (1 - masses[:, None]) ** ratio, (masses[:, None] + end).clip(0, 1) ** ratio - end**ratio]
            )

        # The powers are steep near 0 and 1, so their arguments are padded as well as their results.
        low, high = extremes((low - PAD).clip(0)).min(0).max(2), extremes((high + PAD).clip(0, 1)).max(0).min(2)
        return low - PAD, high + PAD

    def _largest_tail_masses(self, moves: Moves) -> FloatArray:
        """Return [length, state, head, symbol] the symbol's most mass in a live word of up to that length to the state.

        It is -1 if there is no such word. A further symbol a turns a mass f into c f + (1 - c) [a is that symbol]. The
        last row also covers the last `HORIZON` symbols of any longer word, which may begin in any reachable state.
        """
        shape = len(moves.delta), len(self.slopes), self.symbols
        if HORIZON * np.prod(shape) > MAX_TABLE:
            raise LimitError("the automaton is too large for a proof over discounted counts")
        source, symbol = (moves.live[moves.delta] & moves.live[:, None]).nonzero()
        target, gain = moves.delta[source, symbol], self._symbol_mass(symbol, 0 * symbol)

        def from_states(starts: BoolArray) -> FloatArray:
            table = np.full((HORIZON + 1, *shape), -1.0)
            table[0, starts] = 0
            for shorter, longer in zip(table, table[1:]):
                longer[:], is_reached = shorter, shorter[source, 0, 0] >= 0
                np.maximum.at(
                    longer, target[is_reached], (shorter[source] * np.exp(-self.slopes)[:, None] + gain)[is_reached]
                )
            return table

        table = from_states(np.arange(len(moves.delta)) == moves.start)
        table[-1] = from_states(table[-1, :, 0, 0] >= 0)[-1]
        return table

    def _last(self, regions: TailRegions) -> np.ndarray:
        return np.array([word[-1] for word in regions.known], int)

    def _discounts(self, distances: np.ndarray) -> FloatArray:
        """Return c^distance [region, head]."""
        return np.exp(-self.slopes * distances[:, None])

    def _totals(self, lengths: FloatArray) -> FloatArray:
        """Return the sum of all masses, 1 - c^length [region, head]."""
        return -np.expm1(-self.slopes * lengths[:, None])

    def _symbol_mass(self, symbol: np.ndarray, distance: np.ndarray) -> FloatArray:
        """Return the masses [region, head, symbol] of one symbol at that distance from the word's end."""
        return ((1 - np.exp(-self.slopes)) * self._discounts(distance))[..., None] * np.eye(self.symbols)[symbol, None]


def _others(values: FloatArray) -> FloatArray:
    """Return for each symbol the sum of the other symbols' values [..., symbol]."""
    return values.sum(-1, keepdims=True) - values


def _tuples(words: list[tuple[int, ...]]) -> np.ndarray:
    return np.fromiter(words, object, len(words))
