"""Regions of words by their discounted counts of symbols, for a model of one block with ALiBi.

The heads' outputs depend only on a word's last token and its *masses* [head, symbol + 1], the discounted counts that
`discounted_sums.py` defines. They are bounded whatever the length. A region fixes the last few symbols, an interval of
lengths, and a box around the masses. Heads of similar slope have similar masses, so the box lies along principal axes
that all heads share. The margin over the box is bounded with zonotopes. No word reaches most corners of a box, so that
bound is then raised by Lagrangian duality between the box and the real words.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cachestate.backends.reference import ReferenceBackend
from cachestate.proof.any_length.discounted_sums import HORIZON, DiscountedSums, Tails
from cachestate.proof.any_length.one_block import Forms, OneBlock
from cachestate.proof.any_length.space import MAX_SPLIT_LENGTH, NO_SPLIT, Blocks, Findings, Regions, Space, halves
from cachestate.proof.domains.masses import Masses
from cachestate.proof.domains.zonotope import ROUNDING
from cachestate.tasks.conditions import Conditions
from cachestate.util.arrays import FloatArray
from cachestate.util.errors import LimitError

LENGTH, NEXT_SYMBOL, FIRST_AXIS = 0, 1, 2  # the ways to split a region; the axes of its box follow
MAX_MASSES, MAX_MOVES = 256, 4096  # the most masses of a word, and transitions; with more, no proof would finish
PAD = 1e-10  # relative to a mass's size; it exceeds the rounding of a change of axes
MIN_SCALE = 1e-3  # of the largest; no direction of the masses counts for less, which keeps that rounding small
OWN_SHARE = 0.3  # how much of a mass's effect counts even if other heads cancel it
SIZE_STEP = 256.0  # sizes are rounded up to a power of this, so that many regions can share their axes
NODES = 48  # distances, and lengths, at which the masses' variation is sampled to choose the axes
TIE_BREAK = 1e-10  # of a covariance's trace; it separates equal eigenvalues, so that every computer finds the same axes
MIN_WIDTH = 1e-8  # a side of a box that is narrower than this is not split
LENGTH_RATIO = 1.5  # lengths are split first, until a region's longest words are less than this many times its shortest
# The next symbol is fixed, or the lengths are split, if these multiples of their effects exceed that of the box's
# widest side. Both give the box new axes, and so gain more than they seem to. A bisected box keeps its axes.
SYMBOL_FACTOR, LENGTH_FACTOR = 4, 2.5
DUAL_STEPS = 24  # of the subgradient method; more hardly raise a bound
AIM = 1.0  # the margin at which each of those steps aims. It is fixed, so that a checker takes the same steps.
DEFLECTION = 1.5  # of a step by the one before, against zigzagging (Camerini, Fratta and Maffioli, 1975)


@dataclass(frozen=True)
class TailRegions(Regions, Tails):
    """The words of `Tails` whose masses, along the axes of a frame, are from `least` to `most`."""

    state: np.ndarray  # in which the words end, or another with the same label
    known: np.ndarray  # the fixed symbols, as a tuple
    is_cut: np.ndarray  # whether the box has been bisected, so that it must keep its axes
    frame: np.ndarray  # an index into the space's `frames`
    least: FloatArray  # [region, axis]
    most: FloatArray


class _Frame(NamedTuple):
    """The coordinates of a box."""

    onto: FloatArray  # [axis, mass] the map from the masses
    back: FloatArray  # [axis, mass] the map to them
    sizes: FloatArray  # [head, symbol + 1] upper bounds on the masses of the regions that use it


class AlibiSpace(Space[TailRegions]):
    """Raises `LimitError` if the model or the automaton is too large."""

    def __init__(self, backend: ReferenceBackend, conditions: Conditions) -> None:
        self.model, self.moves, layout = OneBlock(backend, conditions), conditions.moves, backend.task.tokens
        self.slopes, self.symbols = self.model.block.slopes.cpu().numpy(), len(layout.symbols)
        self.shape = len(self.slopes), self.symbols + 1  # of a word's masses
        self.noise = self.shape[0] * self.shape[1]
        self.axes, self.sums = FIRST_AXIS + self.noise, DiscountedSums(self.moves, self.slopes)
        if self.noise > MAX_MASSES or self.moves.delta.size > MAX_MOVES:
            raise LimitError("the model or the automaton is too large for a proof over discounted counts")
        # The masses of the model's tokens are an affine function of a word's: `spread` [head, symbol + 1, token] and
        # `closing` [head, token]. The tokens are the symbols, then those of the prompt, then those of the suffix.
        prompt, suffix, discount = len(layout.prompt), len(layout.suffix), np.exp(-self.slopes)[:, None]
        self.spread = np.zeros((*self.shape, self.symbols + prompt + suffix))
        self.spread[:, : self.symbols, : self.symbols] = np.eye(self.symbols)
        self.spread[:, -1, self.symbols : self.symbols + prompt] = discount ** np.arange(prompt)[::-1]
        self.spread *= discount[..., None] ** suffix
        self.closing = np.pad(self.sums.unit[:, :suffix][:, ::-1], [(0, 0), (self.symbols + prompt, 0)])
        self.has_suffix = bool(suffix)
        self.frames: list[_Frame] = []
        self._frame_numbers: dict[tuple, int] = {}

    def roots(self) -> TailRegions:
        """Return one region for each last symbol and each label."""
        signs, delta = self.model.conditions.signs, self.moves.delta
        groups: dict[tuple[int, bytes], list[int]] = {}  # the states from which a symbol leads to a label
        for state in np.flatnonzero(self.moves.live).tolist():
            for symbol, target in self.moves.out_of(state):
                if self.model.is_constrained(target):
                    groups.setdefault((symbol, signs[target].tobytes()), []).append(state)
        last, ones = np.array([symbol for symbol, _ in groups], int), np.ones(len(groups), int)
        before = [np.isin(np.arange(len(delta)), states) for states in groups.values()]
        regions = TailRegions(
            fixed=ones,
            mass=self._symbol_mass(last, 0 * ones),
            before=np.array(before, bool).reshape(len(groups), len(delta)),
            low=1.0 * ones,
            high=np.inf * ones,
            state=delta[[states[0] for states in groups.values()], last],
            known=_tuples([(symbol,) for symbol in last.tolist()]),
            is_cut=ones < 0,
            frame=0 * ones,
            least=np.zeros((len(groups), self.noise)),
            most=np.zeros((len(groups), self.noise)),
        )
        return self._fitted(regions, np.arange(len(groups)))

    def shortest(self, regions: TailRegions) -> FloatArray:
        return np.where(regions.low > regions.high, np.inf, regions.low)

    def examine(self, regions: TailRegions, target: float, stop: float, effort: int = 1) -> Findings:
        count, query, started = len(regions), self._query(regions), self.sums.work
        onto, back, sizes = map(np.array, zip(*(self.frames[number] for number in regions.frame)))
        middle, half = (regions.least + regions.most) / 2, (regions.most - regions.least) / 2
        generators = np.einsum("rahc,hct->rhat", (half[..., None] * back).reshape(count, -1, *self.shape), self.spread)
        centre = self._token_masses((middle[:, None] @ back).reshape(count, *self.shape))
        error = PAD * np.einsum("rhc,hct->rht", sizes, self.spread)
        masses = Masses(centre, generators, error, self._totals(regions, query))
        forms, influence = self.model.bound(query, regions.state, masses)
        # The box's noise symbols, as an affine function of the masses.
        noise_map, noise_offset = onto / half[..., None], middle / half
        lower = self._raised(regions, forms, noise_map, noise_offset, target, effort * DUAL_STEPS)

        # Try the word that goes furthest against the weakest inequality.
        rows = np.arange(count)
        descent = -(forms.slopes[rows, forms.least.argmin(1), None] @ noise_map).reshape(count, *self.shape)
        _, extreme, lengths = self.sums.highest(regions, rows, descent)
        margins = self.model.margins(query, regions.state, self._token_masses(extreme))
        margins = np.where(np.isfinite(lengths), margins, np.inf)

        def word(row: int) -> Blocks:
            return [(self.sums.best_tail(regions, row, descent[row]) + regions.known[row], 1)]

        has_long_flaw = (margins <= target) | (regions.high >= stop) & np.isfinite(stop)
        axes = self._best_axes(regions, influence, noise_map, has_long_flaw)
        work = self.model.work(count, self.noise) + self.sums.work - started
        return Findings(lower, axes, margins, lengths, word, work)

    def _raised(
        self, regions: TailRegions, forms: Forms, noise_map: FloatArray, offset: FloatArray, target: float, steps: int
    ) -> FloatArray:
        """Return the margin bounds [region], after raising each inequality's by the subgradient method.

        An inequality is at least c + s e, for the noise symbols e of a word in the box. For any multipliers m, that is
        at least c + min((s - m) e) - sum(|m|), where the minimum is over all the region's words, in the box or not.
        If there is no such bound, c = s = 0 are used, and a positive result shows that the box holds no word.
        """
        least = forms.least.copy()  # [region, inequality]
        sizes = self.sums.sizes(regions).reshape(len(regions), -1, 1)
        magnitude = 1 + np.abs(offset) + (np.abs(noise_map) @ sizes)[..., 0]  # of the terms in a noise symbol
        row, inequality = (~(least > target)).nonzero()
        slopes, constant = forms.slopes[row, inequality], forms.constant[row, inequality]
        is_linear = np.isfinite(constant)
        slopes, constant = slopes * is_linear[:, None], np.where(is_linear, constant, 0)
        multipliers, previous, jobs = np.zeros_like(slopes), np.zeros_like(slopes), np.arange(len(row))
        for _ in range(steps):
            if not len(jobs):
                break
            at, own = row[jobs], multipliers[jobs]
            descent = own - slopes[jobs]
            directions = (descent[:, None] @ noise_map[at]).reshape(len(jobs), *self.shape)
            highest, masses, _ = self.sums.highest(regions, at, directions)
            rounding = ROUNDING * (np.abs(descent) * magnitude[at]).sum(1)
            value = constant[jobs] - highest + (descent * offset[at]).sum(1) - np.abs(own).sum(1) - rounding
            value = np.where(is_linear[jobs], value, np.where(value > 0, np.inf, value - PAD))
            is_bound = is_linear[jobs] | (value > 0)
            np.fmax.at(least, (at[is_bound], inequality[jobs[is_bound]]), value[is_bound])
            noise = (noise_map[at] @ masses.reshape(len(jobs), -1, 1))[..., 0] - offset[at]
            ascent = -noise - np.where(own == 0, -noise.clip(-1, 1), np.sign(own))
            against = np.minimum((ascent * previous[jobs]).sum(1), 0) / (np.square(previous[jobs]).sum(1) + 1e-300)
            is_open = (np.abs(ascent).max(1, initial=0) > MIN_WIDTH) & ~(least[at, inequality[jobs]] > target)
            previous[jobs] = step = ascent - DEFLECTION * against[:, None] * previous[jobs]
            size = (AIM - value).clip(AIM / 10) / (np.square(step).sum(1) + 1e-300)  # Polyak's step
            multipliers[jobs] = np.where(is_open[:, None], own + size[:, None] * step, own)
            jobs = jobs[is_open]
        return least.min(1)

    def _best_axes(
        self, regions: TailRegions, influence: FloatArray, noise_map: FloatArray, has_long_flaw: np.ndarray
    ) -> np.ndarray:
        """Choose the split that most narrows the heads' outputs. `influence` [region, axis] is each side's part."""
        influence = np.where(regions.most - regions.least > MIN_WIDTH, influence, 0)
        # How far each choice of the next symbol moves each noise symbol [region, axis, symbol].
        unit = self.sums.unit[:, regions.fixed.clip(max=HORIZON)].T
        moved = np.einsum("rahc,rh->rac", noise_map.reshape(*influence.shape, *self.shape), unit)[..., :-1]
        by_symbol = np.linalg.norm(influence * (np.ptp(moved, axis=2) / 2).clip(max=1), axis=1)
        shift = self._typical(regions.high) - self._typical(regions.low)
        moved = (noise_map @ shift.reshape(len(shift), -1, 1))[..., 0]
        by_length = LENGTH_FACTOR * np.linalg.norm(influence * (np.abs(moved) / 2).clip(max=1), axis=1)
        has_tail = (regions.high > regions.fixed) & (regions.fixed < HORIZON)
        fixes_symbol = has_tail & (np.where(regions.is_cut, 1, SYMBOL_FACTOR) * by_symbol >= influence.max(1))
        axes = np.where(influence.max(1) > 0, FIRST_AXIS + influence.argmax(1), NO_SPLIT)
        can_split_length = (regions.low < regions.high) & (regions.low < MAX_SPLIT_LENGTH)
        is_wide = (regions.high >= LENGTH_RATIO * regions.low) & (regions.low <= HORIZON) | (
            by_length >= influence.max(1)
        )
        splits_length = can_split_length & (has_long_flaw | is_wide)
        return np.where(splits_length, LENGTH, np.where(fixes_symbol, NEXT_SYMBOL, axes))

    def can_split(self, regions: TailRegions, axes: np.ndarray) -> np.ndarray:
        return np.where(axes == NEXT_SYMBOL, regions.fixed < HORIZON, regions.low < MAX_SPLIT_LENGTH)

    def children(self, regions: TailRegions, axes: np.ndarray) -> tuple[TailRegions, np.ndarray]:
        """Fixing the next symbol gives a child for each symbol, and a last one in which the tail is empty."""
        counts = np.where(axes == NEXT_SYMBOL, self.symbols + 1, 2)
        parent = np.arange(len(regions)).repeat(counts)
        old, axis, number = regions[parent], axes[parent], np.arange(len(parent)) - (counts.cumsum() - counts)[parent]
        end, middle = halves(old.low, old.high)[0], (old.least + old.most) / 2
        is_bisected = axis[:, None] == np.arange(FIRST_AXIS, self.axes)
        goes_on, ends = (
            (axis == NEXT_SYMBOL) & (number < self.symbols),
            (axis == NEXT_SYMBOL) & (number == self.symbols),
        )
        symbol = np.where(goes_on, number, 0)
        # The live states that lead into `before` by that symbol.
        earlier = np.take_along_axis(old.before, self.moves.delta.T[symbol], 1) & self.moves.live
        children = replace(
            old,
            fixed=old.fixed + goes_on,
            known=_tuples([(a, *word) if more else word for word, a, more in zip(old.known, symbol.tolist(), goes_on)]),
            mass=old.mass + goes_on[:, None, None] * self._symbol_mass(symbol, old.fixed),
            before=np.where(goes_on[:, None], earlier, old.before),
            low=np.maximum(np.where((axis == LENGTH) & (number == 1), end + 1, old.low), old.fixed + goes_on),
            high=np.where(
                (axis == LENGTH) & (number == 0), end, np.where(ends, old.high.clip(max=old.fixed), old.high)
            ),
            is_cut=old.is_cut | (axis >= FIRST_AXIS),
            least=np.where(is_bisected & (number == 1)[:, None], middle, old.least),
            most=np.where(is_bisected & (number == 0)[:, None], middle, old.most),
        )
        return self._fitted(children, np.flatnonzero((axis < FIRST_AXIS) & (children.low <= children.high))), counts

    def _fitted(self, regions: TailRegions, rows: np.ndarray) -> TailRegions:
        """Shrink those regions' boxes around their words, in place, and mark the ones that turn out to be empty."""
        for row in rows[~regions.is_cut[rows]].tolist():
            regions.frame[row], regions.least[row], regions.most[row] = (
                self._frame(regions[row : row + 1]),
                -np.inf,
                np.inf,
            )
        for row in rows.tolist():
            onto = self.frames[regions.frame[row]].onto.reshape(-1, *self.shape)
            highest = self.sums.highest(regions, np.full(2 * self.noise, row), np.concatenate([onto, -onto]))[0]
            regions.most[row] = np.minimum(regions.most[row], highest[: self.noise])
            regions.least[row] = np.maximum(regions.least[row], -highest[self.noise :])
        regions.high[rows] *= np.where((regions.least[rows] < regions.most[rows]).all(1), 1, -1)
        return regions

    def _frame(self, region: TailRegions) -> int:
        """Return the number of one region's frame: principal axes of the masses, scaled by their effect on heads."""
        fixed, low, high, (query,) = int(region.fixed[0]), region.low[0], region.high[0], self._query(region)
        sizes = SIZE_STEP ** np.ceil(np.emath.logn(SIZE_STEP, self.sums.sizes(region)[0]))
        if (key := (fixed, low, high, query, sizes.tobytes())) in self._frame_numbers:
            return self._frame_numbers[key]
        lengths, unit = np.linspace(low, min(high, low + HORIZON), NODES), self.sums.unit
        typical, even = (
            self._typical(lengths),
            np.append(np.full(self.symbols, 1 / self.symbols), 0),
        )
        # Neighbouring distances move the masses alike, so each node stands for a share of its distance.
        distances = np.unique(np.geomspace(1, max(min(high, HORIZON) - fixed, 1), NODES).round().astype(int))
        by_distance = (np.gradient(distances) * distances if len(distances) > 1 else distances) ** 0.5
        swaps = (np.eye(self.symbols + 1) - even)[:-1, None] * (by_distance * unit[:, fixed + distances - 1]).T[
            :, None, :, None
        ]
        deviations = np.concatenate([swaps.reshape(-1, *self.shape), (typical - typical.mean(0)) / NODES**0.5])
        if high > HORIZON:  # past it, each mass has a remainder that is bounded by itself
            remainders = np.column_stack(
                [*[self.sums.beyond] * self.symbols, self.sums.start_mass(lengths[:1].clip(HORIZON))[0]]
            )
            deviations = np.concatenate([deviations, np.diag(remainders.ravel() / 2).reshape(-1, *self.shape)])
        effects = self.model.effects(query, self._token_masses(typical.mean(0).clip(max=sizes)[None])[0], self.spread)
        effects = np.nan_to_num(effects * sizes[..., None], posinf=0, neginf=0).reshape(self.noise, -1)
        # The masses' effects may cancel between heads, but each one also widens its head's sum of weights.
        metric = effects @ effects.T
        metric = (
            metric + np.diag(OWN_SHARE * metric.diagonal()) + (MIN_SCALE**2 * metric.trace() or 1) * np.eye(self.noise)
        )
        root = np.linalg.cholesky(metric / metric.trace())
        scaled, generic = (deviations / sizes).reshape(len(deviations), -1) @ root, np.arange(1, self.noise + 1) ** 0.5
        covariance = scaled.T @ scaled
        axes = np.linalg.eigh(covariance + np.diag(TIE_BREAK * covariance.trace() * generic))[1].T[::-1]
        axes = axes * np.where(axes @ generic < 0, -1, 1)[:, None]
        self.frames.append(_Frame(axes @ root.T / sizes.ravel(), axes @ np.linalg.inv(root) * sizes.ravel(), sizes))
        return self._frame_numbers.setdefault(key, len(self.frames) - 1)

    def _typical(self, lengths: FloatArray) -> FloatArray:
        """Return the masses [length, head, symbol + 1] of words with all symbols equally frequent throughout."""
        discounts = np.exp(-self.slopes * lengths[:, None])[..., None]
        return np.concatenate(
            [np.tile((1 - discounts) / self.symbols, self.symbols), self.sums.unit[:, :1] * discounts], 2
        )

    def _totals(self, regions: TailRegions, query: np.ndarray) -> FloatArray:
        """Return bounds [low or high, region, head] on each head's sum of weights, which ignore the box."""
        weights = self.model.weights[query].cpu().numpy()  # [region, head, token]
        known, by_mass = (
            (self._token_masses(regions.mass) * weights).sum(2),
            np.einsum("rht,hct->rhc", weights, self.spread),
        )
        start, short, long = (np.exp(-self.slopes * n[:, None]) for n in (regions.fixed, regions.low, regions.high))
        prompt = self.sums.unit[:, 0] * by_mass[..., -1]
        least = known + (start - short) * by_mass[..., :-1].min(2) + long * prompt
        most = known + (start - long) * by_mass[..., :-1].max(2) + short * prompt
        return np.array([least * (1 - PAD), most * (1 + PAD)])

    def _token_masses(self, masses: FloatArray) -> FloatArray:
        """Return the masses [word, head, token] of the model's tokens, given the words' [word, head, symbol + 1]."""
        return np.einsum("rhc,hct->rht", masses, self.spread) + self.closing

    def _query(self, regions: TailRegions) -> np.ndarray:
        """Return each region's last token."""
        return np.array([self.closing.shape[1] - 1 if self.has_suffix else word[-1] for word in regions.known], int)

    def _symbol_mass(self, symbol: np.ndarray, distance: np.ndarray) -> FloatArray:
        """Return the masses [region, head, symbol + 1] of one symbol at that distance from the word's end."""
        return self.sums.unit[:, distance].T[..., None] * np.eye(self.symbols + 1)[symbol, None]


def _tuples(words: list[tuple[int, ...]]) -> np.ndarray:
    return np.fromiter(words, object, len(words))
