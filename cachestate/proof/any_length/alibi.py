"""Regions of words by their discounted counts of symbols, for a model of one block with ALiBi.

A *region* is a set of words with the same last token and label. Branch and bound splits regions until each has a high
enough lower bound on its words' *margin*: how far the logits are from giving another label than the automaton's.

ALiBi multiplies a head's weight on the token at distance d from the end by c^d, where c = exp(-slope). So the heads'
outputs depend only on a word's last token and its *masses* [head, symbol + 1]: for each symbol the sum of (1 - c) c^d
over its occurrences, and then the *start mass* (1 - c) c^n, for a word of n symbols. All lie in [0, 1], whatever n is.

A region fixes the last few symbols, an interval of lengths, and a box around the masses. The free symbols before the
fixed ones are the *tail*. Heads of similar slope have similar masses, so the box lies along principal axes that all
heads share, called its *frame*. The margin over the box is bounded with zonotopes, in which each axis has a *noise
symbol* that runs from -1 to 1 across the box. No word reaches most corners of a box, so that bound is then raised by
Lagrangian duality: `DiscountedSums.highest` maximises any linear function of the masses over the real words, by a
Viterbi pass over their last `HORIZON` symbols. `DiscountedSums.unit` [head, distance] holds the values (1 - c) c^d.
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

LENGTH, NEXT_SYMBOL, FIRST_AXIS = 0, 1, 2  # the ways to split a region; FIRST_AXIS + i bisects axis i of its box
MAX_MASSES, MAX_MOVES = 256, 4096  # the most masses of a word, and transitions; with more, no proof would finish
PAD = 1e-10  # times a mass's *size*, which is an upper bound on it; this exceeds the rounding of a change of axes
# Principal axes are found in a metric that measures the masses' effect on the residual stream. Two terms regularise it.
MIN_SCALE = 1e-3  # its square times the trace is added to the diagonal, which keeps a change of axes well conditioned
OWN_SHARE = 0.3  # the diagonal grows by this share, so that a mass counts even if other heads cancel its effect
SIZE_STEP = 256.0  # sizes are rounded up to a power of this, so that many regions can share a frame
NODES = 48  # how many distances, and how many lengths, are sampled to estimate the covariance of the masses
TIE_BREAK = 1e-10  # of a covariance's trace; it separates equal eigenvalues, so that every computer finds the same axes
MIN_WIDTH = 1e-8  # a side of a box that is narrower than this is not split, and a smaller subgradient counts as 0
LENGTH_RATIO = 1.5  # lengths are split first, until a region's longest words are less than this many times its shortest
# The estimated gains from fixing one more symbol, and from splitting the lengths, are multiplied by these before they
# are compared with the gain from bisecting the box. Both splits also fit a new frame, unless the box was ever bisected.
SYMBOL_FACTOR, LENGTH_FACTOR = 4, 2.5
DUAL_STEPS = 24  # of the subgradient method; more hardly raise a bound
AIM = 1.0  # the target value in Polyak's step size. It is fixed, so that the proof's checker takes the same steps.
# Against zigzagging, a step loses this multiple of its component that opposes the previous step (Camerini, Fratta and
# Maffioli, 1975).
DEFLECTION = 1.5


@dataclass(frozen=True)
class TailRegions(Regions, Tails):
    """A batch of regions: the words whose masses, along the axes of a frame, are from `least` to `most`.

    The fields of `Tails` restrict the words further. They have `low` to `high` symbols, of which the last `fixed` are
    known and have the masses `mass`. The tail must lead to one of the states marked in `before`.
    """

    state: np.ndarray  # [region] an automaton state that has the words' label
    known: np.ndarray  # [region] the fixed symbols, as a tuple
    is_cut: np.ndarray  # [region] whether the box has been bisected, so that it must keep its frame
    frame: np.ndarray  # [region] an index into `AlibiSpace.frames`
    least: FloatArray  # [region, axis]
    most: FloatArray


class _Frame(NamedTuple):
    """The coordinate system of a box. Here a word's masses are flattened to one vector."""

    onto: FloatArray  # [axis, mass] coordinates = onto @ masses
    back: FloatArray  # [axis, mass] masses = coordinates @ back
    sizes: FloatArray  # [head, symbol + 1] upper bounds on the masses of the regions that use it


class AlibiSpace(Space[TailRegions]):
    """The regions for one model and one automaton. `Space` describes the public methods.

    `backend` holds the model, and `conditions` the automaton's transitions and its labels as inequalities on the
    logits. The model reads a fixed prompt, then one token for each symbol of the word, and then a fixed suffix.

    Raises:
        LimitError: If the model or the automaton is too large.
    """

    def __init__(self, backend: ReferenceBackend, conditions: Conditions) -> None:
        self.model, self.moves, layout = OneBlock(backend, conditions), conditions.moves, backend.task.tokens
        self.slopes, self.symbols = self.model.block.slopes.cpu().numpy(), len(layout.symbols)
        self.shape = len(self.slopes), self.symbols + 1  # of a word's masses
        self.noise = self.shape[0] * self.shape[1]  # a box has as many axes, and noise symbols, as there are masses
        self.axes, self.sums = FIRST_AXIS + self.noise, DiscountedSums(self.moves, self.slopes)
        if self.noise > MAX_MASSES or self.moves.delta.size > MAX_MOVES:
            raise LimitError("the model or the automaton is too large for a proof over discounted counts")
        # The masses of the model's tokens are masses @ spread + closing. The tokens are the symbols, then those of the
        # prompt, then those of the suffix. `spread` [head, symbol + 1, token] gives the prompt its masses from the
        # start mass, and discounts everything by the suffix's length. `closing` [head, token] is the suffix's masses.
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
        # For a symbol and a label, the states from which that symbol leads to that label. A label is identified by its
        # state's row of `signs`, which says which logits must be high and which low.
        groups: dict[tuple[int, bytes], list[int]] = {}
        for state in np.flatnonzero(self.moves.live).tolist():  # omits sinks that reject or have no label
            for symbol, target in self.moves.out_of(state):
                if self.model.is_constrained(target):  # whether its label demands anything of the logits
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
        count, query, work_before = len(regions), self._query(regions), self.sums.work
        onto, back, sizes = map(np.array, zip(*(self.frames[number] for number in regions.frame)))
        middle, half = (regions.least + regions.most) / 2, (regions.most - regions.least) / 2
        # The box as a zonotope of token masses. In subscripts, r is a region, a an axis, h a head, c a symbol or the
        # start mass, and t a token.
        generators = np.einsum("rahc,hct->rhat", (half[..., None] * back).reshape(count, -1, *self.shape), self.spread)
        centre = self._token_masses((middle[:, None] @ back).reshape(count, *self.shape))
        error = PAD * np.einsum("rhc,hct->rht", sizes, self.spread)
        masses = Masses(centre, generators, error, self._totals(regions, query))
        forms, influence = self.model.bound(query, regions.state, masses)
        # A word's noise symbols are noise_map @ masses - noise_offset, with `noise_map` [region, axis, mass].
        noise_map, noise_offset = onto / half[..., None], middle / half
        lower = self._raised(regions, forms, noise_map, noise_offset, target, effort * DUAL_STEPS)

        # Try the word that minimises the linear bound on the weakest inequality. It need not lie in the box.
        rows = np.arange(count)
        descent = -(forms.slopes[rows, forms.least.argmin(1), None] @ noise_map).reshape(count, *self.shape)
        _, worst_masses, lengths = self.sums.highest(regions, rows, descent)
        margins = self.model.margins(query, regions.state, self._token_masses(worst_masses))
        margins = np.where(np.isfinite(lengths), margins, np.inf)

        def word(row: int) -> Blocks:  # a list of (symbols, number of repetitions)
            return [(self.sums.best_tail(regions, row, descent[row]) + regions.known[row], 1)]

        # Split by length if that word fails, to find a shorter one, or to cut off the unneeded lengths from `stop` on.
        prefers_length = (margins <= target) | (regions.high >= stop) & np.isfinite(stop)
        axes = self._best_axes(regions, influence, noise_map, prefers_length)
        # `work` is the cost of the batch, in units of about one multiplication.
        work = self.model.work(count, self.noise) + self.sums.work - work_before
        return Findings(lower, axes, margins, lengths, word, work)

    def _raised(
        self, regions: TailRegions, forms: Forms, noise_map: FloatArray, offset: FloatArray, target: float, steps: int
    ) -> FloatArray:
        """Return the margin bounds [region], after raising each inequality's bound by the subgradient method.

        `forms` says that an inequality's value is at least c + s e, with its `constant` c and `slopes` s, for the noise
        symbols e of a word in the box. There |e| <= 1, so for any Lagrange multipliers m the value is at least
        c + min((s - m) e) - sum(|m|), where the minimum is over all the region's words, in the box or not. If `forms`
        has no linear bound, c = s = 0 are used, and a positive result shows that the box holds no word.

        A word has e = noise_map @ masses - offset. A bound is raised until it exceeds `target`, in at most `steps`.
        """
        least = forms.least.copy()  # [region, inequality]
        sizes = self.sums.sizes(regions).reshape(len(regions), -1, 1)
        magnitude = 1 + np.abs(offset) + (np.abs(noise_map) @ sizes)[..., 0]  # bounds the terms summed in each e
        row, inequality = (~(least > target)).nonzero()  # each such pair is one job
        slopes, constant = forms.slopes[row, inequality], forms.constant[row, inequality]
        is_linear = np.isfinite(constant)
        slopes, constant = slopes * is_linear[:, None], np.where(is_linear, constant, 0)
        multipliers, previous, jobs = np.zeros_like(slopes), np.zeros_like(slopes), np.arange(len(row))
        for _ in range(steps):
            if not len(jobs):
                break
            job_rows, current = row[jobs], multipliers[jobs]
            descent = current - slopes[jobs]
            directions = (descent[:, None] @ noise_map[job_rows]).reshape(len(jobs), *self.shape)
            highest, masses, _ = self.sums.highest(regions, job_rows, directions)
            rounding = ROUNDING * (np.abs(descent) * magnitude[job_rows]).sum(1)
            value = constant[jobs] - highest + (descent * offset[job_rows]).sum(1) - np.abs(current).sum(1) - rounding
            value = np.where(is_linear[jobs], value, np.where(value > 0, np.inf, value - PAD))
            is_bound = is_linear[jobs] | (value > 0)
            np.fmax.at(least, (job_rows[is_bound], inequality[jobs[is_bound]]), value[is_bound])
            noise = (noise_map[job_rows] @ masses.reshape(len(jobs), -1, 1))[..., 0] - offset[job_rows]
            # A subgradient with respect to the multipliers. Where a multiplier is 0, the smallest one is taken.
            ascent = -noise - np.where(current == 0, -noise.clip(-1, 1), np.sign(current))
            opposed = np.minimum((ascent * previous[jobs]).sum(1), 0) / (np.square(previous[jobs]).sum(1) + 1e-300)
            is_open = (np.abs(ascent).max(1, initial=0) > MIN_WIDTH) & ~(least[job_rows, inequality[jobs]] > target)
            previous[jobs] = step = ascent - DEFLECTION * opposed[:, None] * previous[jobs]
            size = (AIM - value).clip(AIM / 10) / (np.square(step).sum(1) + 1e-300)  # Polyak's step
            multipliers[jobs] = np.where(is_open[:, None], current + size[:, None] * step, current)
            jobs = jobs[is_open]
        return least.min(1)

    def _best_axes(
        self, regions: TailRegions, influence: FloatArray, noise_map: FloatArray, prefers_length: np.ndarray
    ) -> np.ndarray:
        """Return the split [region] that is estimated to narrow the heads' outputs the most, or `NO_SPLIT`.

        `influence` [region, axis] is how much each side of the box widens those outputs, and `noise_map` is as in
        `examine`. A region marked in `prefers_length` is split by length if it can be.
        """
        influence = np.where(regions.most - regions.least > MIN_WIDTH, influence, 0)
        # How far each choice of the next symbol moves each noise symbol [region, axis, symbol].
        unit = self.sums.unit[:, regions.fixed.clip(max=HORIZON)].T
        moved = np.einsum("rahc,rh->rac", noise_map.reshape(*influence.shape, *self.shape), unit)[..., :-1]
        by_symbol = np.linalg.norm(influence * (np.ptp(moved, axis=2) / 2).clip(max=1), axis=1)
        # How far typical masses move from the region's shortest length to its longest.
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
        splits_length = can_split_length & (prefers_length | is_wide)
        return np.where(splits_length, LENGTH, np.where(fixes_symbol, NEXT_SYMBOL, axes))

    def can_split(self, regions: TailRegions, axes: np.ndarray) -> np.ndarray:
        return np.where(axes == NEXT_SYMBOL, regions.fixed < HORIZON, regions.low < MAX_SPLIT_LENGTH)

    def children(self, regions: TailRegions, axes: np.ndarray) -> tuple[TailRegions, np.ndarray]:
        """Split each region, and return the children and how many [region] each has.

        `NEXT_SYMBOL` fixes the tail's last symbol. That gives a child for each symbol, and a last child in which the
        tail is empty. Every other split gives two halves.
        """
        counts = np.where(axes == NEXT_SYMBOL, self.symbols + 1, 2)
        parent = np.arange(len(regions)).repeat(counts)
        # For each child: its parent's region, the split, and its index among its parent's children.
        old, axis, sibling = regions[parent], axes[parent], np.arange(len(parent)) - (counts.cumsum() - counts)[parent]
        end, middle = halves(old.low, old.high)[0], (old.least + old.most) / 2
        is_bisected = axis[:, None] == np.arange(FIRST_AXIS, self.axes)
        adds_symbol, has_no_tail = (
            (axis == NEXT_SYMBOL) & (sibling < self.symbols),
            (axis == NEXT_SYMBOL) & (sibling == self.symbols),
        )
        symbol = np.where(adds_symbol, sibling, 0)
        # The states that lead into `before` by that symbol. Sinks that reject or have no label are left out.
        earlier = np.take_along_axis(old.before, self.moves.delta.T[symbol], 1) & self.moves.live
        children = replace(
            old,
            fixed=old.fixed + adds_symbol,
            known=_tuples(
                [(a, *word) if more else word for word, a, more in zip(old.known, symbol.tolist(), adds_symbol)]
            ),
            mass=old.mass + adds_symbol[:, None, None] * self._symbol_mass(symbol, old.fixed),
            before=np.where(adds_symbol[:, None], earlier, old.before),
            low=np.maximum(np.where((axis == LENGTH) & (sibling == 1), end + 1, old.low), old.fixed + adds_symbol),
            high=np.where(
                (axis == LENGTH) & (sibling == 0), end, np.where(has_no_tail, old.high.clip(max=old.fixed), old.high)
            ),
            is_cut=old.is_cut | (axis >= FIRST_AXIS),
            least=np.where(is_bisected & (sibling == 1)[:, None], middle, old.least),
            most=np.where(is_bisected & (sibling == 0)[:, None], middle, old.most),
        )
        return self._fitted(children, np.flatnonzero((axis < FIRST_AXIS) & (children.low <= children.high))), counts

    def _fitted(self, regions: TailRegions, rows: np.ndarray) -> TailRegions:
        """Shrink the boxes of `rows` around their words, in place, with a new frame for each that was never bisected.

        A region whose box turns out to be empty is marked by negating `high`, which puts it below `low`.
        """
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
        """Return the index in `frames` of the frame for a batch of one region, and create that frame if it is new.

        Its axes are the principal axes of the masses' estimated covariance, in a metric that measures how far the
        masses move the residual stream.
        """
        fixed, low, high, (query,) = int(region.fixed[0]), region.low[0], region.high[0], self._query(region)
        sizes = SIZE_STEP ** np.ceil(np.emath.logn(SIZE_STEP, self.sums.sizes(region)[0]))
        if (key := (fixed, low, high, query, sizes.tobytes())) in self._frame_numbers:
            return self._frame_numbers[key]
        lengths, unit = np.linspace(low, min(high, low + HORIZON), NODES), self.sums.unit
        typical, uniform = (
            self._typical(lengths),
            np.append(np.full(self.symbols, 1 / self.symbols), 0),
        )
        # Symbols at similar distances move the masses alike, so only some distances are sampled. A sample's variance
        # is weighted by its distance times the spacing of the samples there.
        distances = np.unique(np.geomspace(1, max(min(high, HORIZON) - fixed, 1), NODES).round().astype(int))
        sample_weight = (np.gradient(distances) * distances if len(distances) > 1 else distances) ** 0.5
        # [distance, symbol, head, symbol + 1] how the masses move if that symbol replaces a uniform mix of symbols
        swaps = (np.eye(self.symbols + 1) - uniform)[:-1, None] * (sample_weight * unit[:, fixed + distances - 1]).T[
            :, None, :, None
        ]
        deviations = np.concatenate([swaps.reshape(-1, *self.shape), (typical - typical.mean(0)) / NODES**0.5])
        if high > HORIZON:  # what lies past the horizon is bounded for each mass separately, so it varies freely
            remainders = np.column_stack(
                [*[self.sums.beyond] * self.symbols, self.sums.start_mass(lengths[:1].clip(HORIZON))[0]]
            )
            deviations = np.concatenate([deviations, np.diag(remainders.ravel() / 2).reshape(-1, *self.shape)])
        effects = self.model.effects(query, self._token_masses(typical.mean(0).clip(max=sizes)[None])[0], self.spread)
        effects = np.nan_to_num(effects * sizes[..., None], posinf=0, neginf=0).reshape(self.noise, -1)
        # The masses' effects may cancel between heads, but each still loosens the bounds on a softmax denominator.
        metric = effects @ effects.T
        metric = (
            metric + np.diag(OWN_SHARE * metric.diagonal()) + (MIN_SCALE**2 * metric.trace() or 1) * np.eye(self.noise)
        )
        root = np.linalg.cholesky(metric / metric.trace())
        scaled, generic = (deviations / sizes).reshape(len(deviations), -1) @ root, np.arange(1, self.noise + 1) ** 0.5
        # `generic` has distinct entries. It breaks ties between eigenvalues, and fixes the sign of each axis.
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
        """Return bounds [low or high, region, head] on each head's softmax denominator. They do not use the box.

        In a word of n symbols the tail's masses sum to c^fixed - c^n. At the extremes, all of that belongs to the
        symbol with the lowest attention weight, or to the one with the highest.
        """
        weights = self.model.weights[query].cpu().numpy()  # [region, head, token]
        known, by_mass = (
            (self._token_masses(regions.mass) * weights).sum(2),
            np.einsum("rht,hct->rhc", weights, self.spread),
        )
        at_fixed, at_shortest, at_longest = (
            np.exp(-self.slopes * n[:, None]) for n in (regions.fixed, regions.low, regions.high)
        )
        prompt = self.sums.unit[:, 0] * by_mass[..., -1]
        least = known + (at_fixed - at_shortest) * by_mass[..., :-1].min(2) + at_longest * prompt
        most = known + (at_fixed - at_longest) * by_mass[..., :-1].max(2) + at_shortest * prompt
        return np.array([least * (1 - PAD), most * (1 + PAD)])

    def _token_masses(self, masses: FloatArray) -> FloatArray:
        """Return the masses [word, head, token] of the model's tokens, given the words' [word, head, symbol + 1]."""
        return np.einsum("rhc,hct->rht", masses, self.spread) + self.closing

    def _query(self, regions: TailRegions) -> np.ndarray:
        """Return each region's last token, whose query the heads use, as an index into the tokens of `spread`."""
        return np.array([self.closing.shape[1] - 1 if self.has_suffix else word[-1] for word in regions.known], int)

    def _symbol_mass(self, symbol: np.ndarray, distance: np.ndarray) -> FloatArray:
        """Return the masses [region, head, symbol + 1] of one symbol at that distance from the word's end."""
        return self.sums.unit[:, distance].T[..., None] * np.eye(self.symbols + 1)[symbol, None]


def _tuples(words: list[tuple[int, ...]]) -> np.ndarray:
    """Return an array [word] of tuples. `np.array` would turn tuples of equal length into a second dimension."""
    return np.fromiter(words, object, len(words))
