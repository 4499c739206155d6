"""Interval analysis that bounds how far the cascade's merges can move the logits.

The *cascade* finds a transformer's *label* (its answer) for every word in one *pass* through its blocks. It merges
nearly equal vectors into *classes*, keeps one representative of each, and yields a record of each operation. This
invariant is maintained from record to record: *on every word and at every position, each coordinate of the model's true
residual vector is within `radius` of the row (the stored vector) that stands for it.* At the end, the radius bounds the
error of every logit. If that error cannot close the smallest margin (the gap in logits between a word's label and the
next best), then no merge has changed a label. docs/derivations.md derives each bound.

A head is evaluated by *folding* one cache entry at a time into a running log Z and mean value. In such a step, `share`
is the new entry's fraction of the attention weight, and `rest` is 1 - share. That pair of log Z and mean is a
*summary*, and the one that a position finally gets is its *read*. The *prompt* is the fixed tokens before every word.

A `Merge` has `kept` (the representatives' `values`, in some `columns` of the residual stream), `prompt` (the prompt's
vectors, which are never merged) and `size` (a bound on the absolute value of each column). A field that ends in `moved`
is the furthest that a merge moved that quantity. `writes` lists the coordinates to which a head or an MLP adds. A
`Projection` is a head's queries, keys or values: its `rows` are the outputs of its map `linear` on the representatives.

A *drift* is a bound on how far an output moves when the input is off by a given error. For an MLP, the *crude* drift
uses the weights alone, and the tighter one also uses the rows. A bound that overflows is infinite or NaN, and in both
cases the margin is not proved.
"""

import numpy as np

from cachestate.automata.layered.query_states import EMPTY
from cachestate.extractor.cascade.records import (
    BlockInput,
    HeadRun,
    Merge,
    MlpRun,
    Outcome,
    Projection,
    Record,
    Skipped,
)
from cachestate.models.error_bounds import SCORE_ROUNDING, SMALLEST_FLOAT, mean_drift, score_drift
from cachestate.tasks.readout import Readout
from cachestate.util.arrays import FloatArray, ints

FLOAT32 = 2.0**-24  # float32's unit roundoff, the relative error of one operation; a value for `roundoff`
NEGLIGIBLE = 1e-40  # a crude bound below this is never worth tightening
SMALL_MLP = 50_000  # rows times neurons; tightening the bound for a larger MLP is expensive
SMALL_ERROR = 1e-9  # so a larger MLP keeps a crude bound that is below this
MIN_ERROR = 1e-200  # smaller bounds are raised to this, since arithmetic near underflow is slow
LARGE_FOR_FLOAT32 = 100_000  # weights; a larger MLP gets only the crude bound if `roundoff` is set, for speed


class Radii:
    """The error bound for each of `width` residual coordinates during one pass over words of up to `length` symbols.

    If `roundoff` is positive, the invariant is about the model evaluated with that relative error in each operation.
    """

    def __init__(self, width: int, length: int, roundoff: float = 0.0) -> None:
        self.length = length
        self.roundoff = roundoff
        # The prompt's vectors have no error until heads or neurons are skipped, or the prompt can attend to the word.
        self.prompt_is_exact = not roundoff
        self.radius = np.zeros(width)
        self.entering = self.radius  # the radius at the input of the current block, which all its heads read

    def update(self, record: Record) -> None:
        """Update the radius for the next record of the pass."""
        if isinstance(record, BlockInput):
            self.entering = np.zeros(len(self.radius))  # coordinates that the merge drops are never read again
            self.entering[record.merge.kept.columns] = self._after_merge(record.merge, self.radius)
            self.radius = self.entering.copy()
        elif isinstance(record, HeadRun):
            self.radius[record.head.writes] += self._head_error(record)
            self.prompt_is_exact &= record.max_later_score == -np.inf  # no query attends to a later position
        elif isinstance(record, MlpRun):
            self.radius[record.mlp.writes] = self._after_mlp(record)
        elif isinstance(record, Skipped):  # heads or neurons that were not run, so all that they add is error
            # On a residual vector x, they would add at most |x| @ gain + offset.
            self.radius += (record.size + self.radius) @ record.skip_bound.gain + record.skip_bound.offset
            self.prompt_is_exact = False

    def logit_error(self, outcome: Outcome) -> float:
        """Return a bound on the error of every logit, given the pass's last record. Call `update` on each first."""
        weight, bias = outcome.output.weight, outcome.output.bias  # the unembedding
        return float(
            self._after_affine(self._after_merge(outcome.merge, self.radius), outcome.merge, weight, bias).max()
        )

    def margin_bound(self, outcome: Outcome, readout: Readout) -> float:
        """Return a lower bound on the margin of every word, or minus infinity if there is none.

        `readout` is the rule that turns logits into labels, which says how much margin an error in them can cost.
        """
        margin = outcome.min_margin - readout.margin_lost(self.logit_error(outcome))
        return -np.inf if np.isnan(margin) else margin

    def _after_merge(self, merge: Merge, radius: FloatArray) -> FloatArray:
        """Return the error [column] after a merge: |true - kept| <= |true - row| + |row - kept|.

        With `roundoff`, this includes the rounding of the additions to the residual stream.
        """
        error = radius[merge.kept.columns] + merge.moved
        return error + 2 * self.roundoff * merge.size if self.roundoff else error

    def _after_affine(self, error: FloatArray, merge: Merge, weight: FloatArray, bias: FloatArray) -> FloatArray:
        """Return the error [out] after an affine map: |(x + e) @ W - x @ W| <= |e| @ |W|."""
        mapped = error @ np.abs(weight)
        return mapped + self._rounding(merge.size + error, weight, bias) if self.roundoff else mapped

    def _rounding(self, size: FloatArray, weight: FloatArray, bias: FloatArray | float = 0.0) -> FloatArray:
        """Return the rounding error [out] of an affine map whose inputs are at most `size` in absolute value.

        To first order, a sum of n non-zero products errs by n * roundoff times the sum of their absolute values. Two
        more terms cover the bias and the storing of the weights, and the factor 1.01 covers the higher orders.
        """
        terms = np.count_nonzero(weight, axis=0) + 2
        return 1.01 * self.roundoff * terms * (size @ np.abs(weight) + np.abs(bias))

    def _after_mlp(self, run: MlpRun) -> FloatArray:
        """Return the new radius [out] of the coordinates that the MLP writes."""
        neurons, merge, before = run.mlp.neurons, run.merge, self.radius[run.mlp.writes]
        error = self._after_merge(merge, self.radius)
        rounding = self._rounding(merge.size + error, neurons.up, neurons.bias) if self.roundoff else 0.0
        drift = neurons.crude_drift(error, rounding)
        if drift.max() < NEGLIGIBLE and not self.roundoff:
            return before + drift
        x = merge.kept.values if self.prompt_is_exact else np.vstack([merge.kept.values, merge.prompt])
        keeps_crude = drift.max() < SMALL_ERROR and len(x) * len(neurons.bias) > SMALL_MLP
        if not (keeps_crude or (self.roundoff and neurons.up.size > LARGE_FOR_FLOAT32)):
            drift = neurons.drift(x, error, rounding)
        if self.roundoff:
            max_activation = (merge.size + error) @ np.abs(neurons.up) + np.abs(neurons.bias)
            return before + drift + self._rounding(max_activation, neurons.down)

        after = before + drift
        _, inputs, outputs = np.intersect1d(merge.kept.columns, run.mlp.writes, assume_unique=True, return_indices=True)
        # An MLP that erases a coordinate by subtracting its value cancels its error too, so `drift_in_place` bounds
        # x + mlp(x) as a whole. The residual stream keeps the unmerged row, not the MLP's input, so `moved` is added.
        if len(inputs):
            in_place = neurons.drift_in_place(x, error, ints(inputs), ints(outputs)) + merge.moved[inputs]
            after[outputs] = np.minimum(after[outputs], in_place)
        return after

    def _projection_error(self, projection: Projection) -> FloatArray:
        """Bound the distance [d_head] from a true query, key or value to the one that represents its class."""
        linear, merge = projection.linear, projection.merge
        return self._after_affine(self._after_merge(merge, self.entering), merge, linear.weight, linear.bias)

    def _score_error(self, run: HeadRun) -> float:
        """Bound the distance from a true score to that of the representatives, up to a shift common to all keys."""
        queries, keys = np.abs(run.query.rows), np.abs(run.key.rows)
        error = score_drift(queries, self._projection_error(run.query), keys, self._projection_error(run.key))
        largest = (queries @ (keys.max(0, initial=0) + np.abs(run.head.key_bias))).max(initial=0)
        if not len(run.key.merge.prompt) and largest > -EMPTY / 2:
            return np.inf  # an empty cache is an entry with the very low score EMPTY, which could then get weight
        if not self.roundoff:
            return error + SCORE_ROUNDING * largest  # float64's own rounding, which matters for huge scores
        # The number of operations that round a score, counted generously.
        terms = np.count_nonzero(keys, axis=1).max(initial=0) + np.count_nonzero(run.head.key_bias) + 4
        return error + (SCORE_ROUNDING + terms * self.roundoff) * largest

    def _head_error(self, run: HeadRun) -> FloatArray:
        """Bound the distance [out] from the head's true output to the one that the pass used."""
        values, folds = run.value.rows, run.folds  # `folds` holds maxima over all folding steps
        steps = self.length + 1  # one merge for the initial summary, and one for each symbol
        score_error = self._score_error(run)
        value_error = self._projection_error(run.value)
        spread = values.max(0) - values.min(0) + 2 * value_error  # between any two values, true or representative

        # The prompt is one cache entry, whose value is the mean over its positions. That is the initial summary.
        prompt_error = run.start_moved
        # `mean_drift(e, d)` bounds the change of a softmax mean with mean absolute deviation d, if scores move by e.
        if len(run.value.merge.prompt) > 1:
            prompt_error = prompt_error + mean_drift(score_error, spread / 2)

        # Scores are relative to the prompt's log Z, which has the same error as a score. Moving the running log Z by e
        # is the same as moving all earlier scores by e.
        score_shift = 2 * score_error + run.score_moved + steps * folds.log_moved

        # Each step shrinks the error of the mean by `rest` <= 1, and adds its own merge.
        merged = steps * folds.moved

        # A step multiplies the mean absolute deviation by `rest`, and adds at most 2 * share * rest * |value - mean|.
        # The addition is nearly 0 for a head that picks one position, however wrong its scores are. Over all steps,
        # `folds.deviation` is the largest share * rest * |value - mean|, and `folds.mixing` the largest share * rest.
        deviation = folds.deviation + folds.mixing * merged + SMALLEST_FLOAT * spread
        by_scores = mean_drift(score_shift, np.minimum(2 * steps * deviation, spread / 2))

        # The pass left out entries with very low scores, and any positions after the query's. If their weight is w
        # relative to the entries that were used, they move the mean by at most w * spread.
        skipped_weight = self.length * np.exp(np.maximum(run.max_skipped_score, run.max_later_score) + score_shift)

        error = (
            value_error
            + prompt_error
            + merged
            + run.read_moved
            + np.minimum(by_scores + skipped_weight * spread, spread)
        )
        if not self.roundoff:
            return np.maximum(error, MIN_ERROR) @ np.abs(run.head.out)
        size = np.abs(values).max(0) + value_error
        entries = self.length + len(run.value.merge.prompt)
        error += (2 * entries + 8) * self.roundoff * size  # two sums over the entries, an exponential and a division
        return error @ np.abs(run.head.out) + self._rounding(size, run.head.out)
