"""Regions of words by their counts of symbols, for a model of one block that has no positions.

Such a model's answer depends only on the counts and on the last token. The counts that lead to an automaton's state are
a union of linear sets: a base plus any multiples n_i of some periods (see `automata/parikh.py`). A region bounds the
largest multiple, its *scale* s, and each *ratio* n_i / s. Divided by s, the counts are (1 / s) base + sum(ratio_i
period_i), which is a bounded set even if s has no upper bound. So finitely many regions can cover every length.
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

SCALE = 0  # the axis that splits the scale; axis i + 1 splits ratio i
OUTWARDS = 1e-15  # several times the relative error of a product or a quotient, so that intervals only grow by rounding


@dataclass(frozen=True)
class CountRegions(Regions):
    """The words of a case whose scale is from `low` to `high`, and whose ratios are from `least` to `most`."""

    case: np.ndarray
    low: FloatArray
    high: FloatArray  # may be infinite; the region is empty if it is below `low`
    least: FloatArray  # [region, period]
    most: FloatArray


class CountSpace(Space[CountRegions]):
    """A *case* is a linear set of words followed by one more symbol. Raises `LimitError` if there are too many."""

    def __init__(self, backend: ReferenceBackend, conditions: Conditions) -> None:
        self.model, layout, moves = OneBlock(backend, conditions), backend.task.tokens, conditions.moves
        self.cases = [
            (words, symbol, state)
            for words in parikh_image(moves)
            for symbol, state in moves.out_of(words.state)
            if self.model.is_constrained(state)
        ]
        symbols, fixed = len(layout.symbols), len(layout.prompt) + len(layout.suffix)
        self.symbols, self.has_suffix = symbols, bool(layout.suffix)
        self.noise = self.axes = 1 + max((len(words.cycles) for words, _, _ in self.cases), default=0)
        # [case, the base and each period, token]
        self.counts = np.zeros((len(self.cases), self.noise, symbols + fixed))
        for counts, (words, symbol, _) in zip(self.counts, self.cases):
            counts[: 1 + len(words.cycles), :symbols] = [words.counts, *(cycle.counts for cycle in words.cycles)]
            counts[0, symbol] += 1
            counts[0, symbols:] = 1
        self.lengths = self.counts[:, :, :symbols].sum(2)  # [case, the base and each period]
        self.query = np.array([symbols + fixed - 1 if layout.suffix else symbol for _, symbol, _ in self.cases], int)
        self.state = np.array([state for _, _, state in self.cases], int)

    def roots(self) -> CountRegions:
        """Return for each case its base word, and for each period the words in which its multiple is the largest."""
        pairs = [(case, largest) for case, lengths in enumerate(self.lengths) for largest in np.flatnonzero(lengths)]
        case, largest = np.array(pairs, int).reshape(-1, 2).T
        least = (largest[:, None] == np.arange(1, self.noise)).astype(float)
        most = (self.lengths[case, 1:] > 0) * (largest[:, None] > 0)
        return CountRegions(case, np.ones(len(case)), np.where(largest > 0, np.inf, 1.0), least, most.astype(float))

    def shortest(self, regions: CountRegions) -> FloatArray:
        lengths = (self._smallest_multiples(regions) * self.lengths[regions.case]).sum(1)
        return np.where((regions.low > regions.high) | (regions.least > regions.most).any(1), np.inf, lengths)

    def examine(self, regions: CountRegions, target: float, stop: float, effort: int = 1) -> Findings:
        """The word that is tried is a shortest one."""
        low = np.column_stack([(1 - OUTWARDS) / regions.high, regions.least])  # the weights of the base and the periods
        high = np.column_stack([(1 + OUTWARDS) / regions.low, regions.most])
        counts = self.counts[regions.case]
        masses = Masses(((low + high) / 2)[:, None] @ counts, (((high - low) / 2)[..., None] * counts)[:, None])
        query, state, multiples = self.query[regions.case], self.state[regions.case], self._smallest_multiples(regions)
        forms, influence = self.model.bound(query, state, masses)
        has_choice = _floor(regions.most, regions.high) > _ceil(regions.least, regions.low)
        is_wide = (regions.most - regions.least) * MAX_SPLIT_LENGTH > regions.most
        can_split = np.column_stack(
            [(regions.high > regions.low) & (regions.low < MAX_SPLIT_LENGTH), has_choice & is_wide]
        )
        axes = np.where(can_split.any(1), np.where(can_split, influence, -1).argmax(1), NO_SPLIT)

        def word(row: int) -> Blocks:
            words, symbol, _ = self.cases[regions.case[row]]
            return [*words.runs([*map(int, multiples[row, 1:])]), ((symbol,), 1)]

        margins = self.model.margins(query, state, multiples[:, None] @ counts)
        work = self.model.work(len(regions), self.noise)
        return Findings(forms.least.min(1), axes, margins, self.shortest(regions), word, work)

    def children(self, regions: CountRegions, axes: np.ndarray) -> tuple[CountRegions, np.ndarray]:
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
        """Return the logits [1, output] of a non-empty word, from its counts."""
        counts = np.ones(self.counts.shape[2])
        counts[: self.symbols] = sum(
            times * np.bincount(block, minlength=self.symbols) for block, times in word if block
        )
        return self.model.logits(
            np.array([len(counts) - 1 if self.has_suffix else word[-1][0][-1]]), counts[None, None]
        )

    def _smallest_multiples(self, regions: CountRegions) -> FloatArray:
        """Return lower bounds [region, the base and each period] on the multiples. They make a word of the case."""
        return np.column_stack([np.ones(len(regions)), _ceil(regions.least, regions.low)])


def _tightened(regions: CountRegions) -> CountRegions:
    """Shrink regions around their whole numbers: ceil(least low) <= n <= floor(most high), and n <= most s."""
    fewest, largest = _ceil(regions.least, regions.low), _floor(regions.most, regions.high)
    needed = np.divide(fewest, regions.most, out=np.zeros_like(fewest), where=regions.most > 0)
    low = np.maximum(regions.low, np.ceil(needed * (1 - OUTWARDS)).max(1, initial=0))
    least = np.maximum(regions.least, fewest / regions.high[:, None] * (1 - OUTWARDS))
    most = np.minimum(regions.most, largest / low[:, None] * (1 + OUTWARDS))
    return replace(regions, low=low, least=least, most=most)


def _ceil(ratios: FloatArray, scale: FloatArray) -> FloatArray:
    return np.ceil(ratios * scale[:, None] * (1 - OUTWARDS))


def _floor(ratios: FloatArray, scale: FloatArray) -> FloatArray:
    products = np.multiply(ratios, scale[:, None], out=np.zeros_like(ratios), where=ratios > 0)  # 0, not 0 times inf
    return np.floor(products * (1 + OUTWARDS))
