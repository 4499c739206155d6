"""Regions of words by their counts of symbols, for a model of one block that has no positional encoding.

A *region* is a set of words with the same last token and label. Branch and bound splits regions until each has a high
enough lower bound on its words' *margin*: how far the logits are from giving another label than the automaton's.

Such a model's answer depends only on the last token and on the proportions of the tokens' counts. The count vectors
that lead to an automaton's state are a union of linear sets: a *base* vector plus any multiples n_i of some *periods*,
which are the counts of cycles (see `automata/parikh.py`). A region bounds the largest multiple, its *scale* s, and each
*ratio* n_i / s. Divided by s, the counts are (1 / s) base + sum(ratio_i period_i), which is a bounded set even if s has
no upper bound. So finitely many regions can cover every length.
"""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from cachestate.automata.parikh import parikh_image
from cachestate.backends.reference import ReferenceBackend
from cachestate.proof.any_length.one_block import OneBlock
from cachestate.proof.any_length.space import MAX_SPLIT_LENGTH, NO_SPLIT, Blocks, Findings, Regions, Space, halves
from cachestate.proof.domains.masses import Masses
from cachestate.tasks.conditions import Conditions
from cachestate.util.arrays import FloatArray

SCALE = 0  # an *axis* is a way to split a region: this one splits the scale, and axis i + 1 splits ratio i
OUTWARDS = 1e-15  # intervals are widened by this share, which exceeds the rounding of a product or a quotient


@dataclass(frozen=True)
class CountRegions(Regions):
    """A batch of regions: the words whose scale is from `low` to `high`, with ratios from `least` to `most`."""

    case: np.ndarray  # [region] an index into `CountSpace.cases`, which gives the base, the periods and the last symbol
    low: FloatArray  # [region]
    high: FloatArray  # may be infinite; the region is empty if it is below `low`
    least: FloatArray  # [region, period]
    most: FloatArray


class CountSpace(Space[CountRegions]):
    """The regions for one model and one automaton. `Space` describes the public methods.

    `backend` holds the model, and `conditions` the automaton's transitions and its labels as inequalities on the
    logits. The model reads a fixed prompt, then one token for each symbol of the word, and then a fixed suffix. A
    *case* is a linear set of words, a last symbol that follows them, and the state to which that symbol leads.

    Raises:
        LimitError: If the automaton has too many states, cycles or linear sets.
    """

    def __init__(self, backend: ReferenceBackend, conditions: Conditions) -> None:
        self.model, layout, moves = OneBlock(backend, conditions), backend.task.tokens, conditions.moves
        self.cases = [
            (words, symbol, state)
            for words in parikh_image(moves)
            for symbol, state in moves.out_of(words.state)
            if self.model.is_constrained(state)  # whether its label demands anything of the logits
        ]
        symbols, fixed = len(layout.symbols), len(layout.prompt) + len(layout.suffix)
        self.symbols, self.has_suffix = symbols, bool(layout.suffix)
        # A region's zonotope has `noise` generators, one for 1 / s and one for each ratio. Each of these can be split.
        self.noise = self.axes = 1 + max((len(words.cycles) for words, _, _ in self.cases), default=0)
        # [case, the base and each period, token] The tokens are the symbols, then those of the prompt and the suffix.
        # The base also counts the last symbol, the prompt and the suffix.
        self.counts = np.zeros((len(self.cases), self.noise, symbols + fixed))
        for counts, (words, symbol, _) in zip(self.counts, self.cases):
            counts[: 1 + len(words.cycles), :symbols] = [words.counts, *(cycle.counts for cycle in words.cycles)]
            counts[0, symbol] += 1
            counts[0, symbols:] = 1
        self.lengths = self.counts[:, :, :symbols].sum(2)  # [case, the base and each period]
        # [case] the last token, whose query the heads use
        self.query = np.array([symbols + fixed - 1 if layout.suffix else symbol for _, symbol, _ in self.cases], int)
        self.state = np.array([state for _, _, state in self.cases], int)

    def roots(self) -> CountRegions:
        """Return regions that cover all cases.

        A case has one region for its base alone, and one for each period, in which that period's multiple is the
        largest, so that its ratio is 1.
        """
        pairs = [(case, largest) for case, lengths in enumerate(self.lengths) for largest in np.flatnonzero(lengths)]
        case, largest = np.array(pairs, int).reshape(-1, 2).T
        least = (largest[:, None] == np.arange(1, self.noise)).astype(float)
        most = (self.lengths[case, 1:] > 0) * (largest[:, None] > 0)
        return CountRegions(case, np.ones(len(case)), np.where(largest > 0, np.inf, 1.0), least, most.astype(float))

    def shortest(self, regions: CountRegions) -> FloatArray:
        lengths = (self._smallest_multiples(regions) * self.lengths[regions.case]).sum(1)
        return np.where((regions.low > regions.high) | (regions.least > regions.most).any(1), np.inf, lengths)

    def examine(self, regions: CountRegions, target: float, stop: float, effort: int = 1) -> Findings:
        """Bound the regions' margins with zonotopes, and try for each region the word with its smallest multiples."""
        low = np.column_stack([(1 - OUTWARDS) / regions.high, regions.least])  # the weights of the base and the periods
        high = np.column_stack([(1 + OUTWARDS) / regions.low, regions.most])
        counts = self.counts[regions.case]
        # The counts divided by s, as the centre and the generators of a zonotope that all heads share.
        masses = Masses(((low + high) / 2)[:, None] @ counts, (((high - low) / 2)[..., None] * counts)[:, None])
        query, state, multiples = self.query[regions.case], self.state[regions.case], self._smallest_multiples(regions)
        # `forms.least` [region, inequality] is a lower bound on the amount by which each inequality holds.
        forms, influence = self.model.bound(query, state, masses)
        # A ratio is split only if its multiple can take several values, and float64 can still resolve its interval.
        has_choice = _floor(regions.most, regions.high) > _ceil(regions.least, regions.low)
        is_wide = (regions.most - regions.least) * MAX_SPLIT_LENGTH > regions.most
        can_split = np.column_stack(
            [(regions.high > regions.low) & (regions.low < MAX_SPLIT_LENGTH), has_choice & is_wide]
        )
        # `influence` [region, axis] is how much each interval widens the heads' outputs.
        axes = np.where(can_split.any(1), np.where(can_split, influence, -1).argmax(1), NO_SPLIT)

        def word(row: int) -> Blocks:  # a word as pairs of a subword and its number of repetitions
            words, symbol, _ = self.cases[regions.case[row]]
            return [*words.runs([*map(int, multiples[row, 1:])]), ((symbol,), 1)]

        margins = self.model.margins(query, state, multiples[:, None] @ counts)
        work = self.model.work(len(regions), self.noise)  # the cost, in units of about one multiplication
        return Findings(forms.least.min(1), axes, margins, self.shortest(regions), word, work)

    def children(self, regions: CountRegions, axes: np.ndarray) -> tuple[CountRegions, np.ndarray]:
        """Split each region in two: one of its ratios at the midpoint, or its interval of scales.

        The interval of scales is split at its geometric mean or, if it is infinite, at a fixed multiple of its start.
        """
        both = regions[np.arange(len(regions)).repeat(2)]
        axis, is_second = axes.repeat(2), np.tile([False, True], len(regions))
        (end, start), middle = halves(both.low, both.high), (both.least + both.most) / 2
        is_cut = axis[:, None] == np.arange(1, self.noise)  # [child, period]
        children = replace(
            both,
            low=np.where((axis == SCALE) & is_second, start, both.low),
            high=np.where((axis == SCALE) & ~is_second, end, both.high),
            least=np.where(is_cut & is_second[:, None], middle, both.least),
            most=np.where(is_cut & ~is_second[:, None], middle, both.most),
        )
        return _tightened(children), np.full(len(regions), 2)

    def logits_of(self, word: Blocks) -> Tensor:
        """Return the logits [1, output] of a non-empty word, from its counts and without writing the word out."""
        counts = np.ones(self.counts.shape[2])
        counts[: self.symbols] = sum(
            times * np.bincount(block, minlength=self.symbols) for block, times in word if block
        )
        return self.model.logits(
            np.array([len(counts) - 1 if self.has_suffix else word[-1][0][-1]]), counts[None, None]
        )

    def _smallest_multiples(self, regions: CountRegions) -> FloatArray:
        """Return lower bounds [region, the base and each period] on the multiples. The base's multiple is 1.

        They are whole numbers, so they describe a word of the region's case.
        """
        return np.column_stack([np.ones(len(regions)), _ceil(regions.least, regions.low)])


def _tightened(regions: CountRegions) -> CountRegions:
    """Shrink the regions' intervals, using that each multiple n is a whole number.

    From least <= n / s <= most and low <= s <= high, it follows that ceil(least low) <= n <= floor(most high). Those
    bounds on n then tighten the bounds on n / s, and the lower bound s >= n / most.
    """
    fewest, largest = _ceil(regions.least, regions.low), _floor(regions.most, regions.high)
    needed = np.divide(fewest, regions.most, out=np.zeros_like(fewest), where=regions.most > 0)
    low = np.maximum(regions.low, np.ceil(needed * (1 - OUTWARDS)).max(1, initial=0))
    least = np.maximum(regions.least, fewest / regions.high[:, None] * (1 - OUTWARDS))
    most = np.minimum(regions.most, largest / low[:, None] * (1 + OUTWARDS))
    return replace(regions, low=low, least=least, most=most)


def _ceil(ratios: FloatArray, scale: FloatArray) -> FloatArray:
    """Return ceil(ratio * scale) [region, period]. Rounding can only make it lower."""
    return np.ceil(ratios * scale[:, None] * (1 - OUTWARDS))


def _floor(ratios: FloatArray, scale: FloatArray) -> FloatArray:
    """Return floor(ratio * scale) [region, period]. Rounding can only make it higher."""
    products = np.multiply(ratios, scale[:, None], out=np.zeros_like(ratios), where=ratios > 0)  # 0, not 0 times inf
    return np.floor(products * (1 + OUTWARDS))
