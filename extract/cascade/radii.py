"""The cascade's merges, held against the margin.

One statement is kept true from record to record: *on every word, at every position, each coordinate of the model's
true residual vector lies within `radius` of the row that stands for it.* At the end the radius bounds the error of
every logit. If that cannot close the least margin, no merge has changed a label. docs/method.md derives each step.

A bound that overflows is infinite or NaN, and either way the margin is not proved.
"""

import numpy as np

from cachestate.automata.layered.query_states import EMPTY
from cachestate.extractor.cascade.records import Entered, HeadRun, Merge, MlpRun, Outcome, Projection, Record, Skipped
from cachestate.models.error_bounds import LEAST_FLOAT, SCORE_ROUNDING, mean_drift, score_drift
from cachestate.tasks.readout import Readout
from cachestate.util.arrays import FloatArray, ints

FLOAT32 = 2.0**-24  # the relative error of one operation
NOTHING = 1e-40  # a crude bound below this is never worth tightening
SMALL_MLP = 50_000  # rows times neurons. In a larger MLP tightening is costly...
HARMLESS = 1e-9  # ...and is left out below this
LEAST_ERROR = 1e-200  # smaller bounds are raised to this, since arithmetic near underflow is slow
LARGE_FOR_FLOAT32 = 100_000  # weights; the float32 bound takes a larger MLP crudely, to keep --certify quick


class Radii:
    """With `unit` above 0 the statement is about the model evaluated with that relative error in each operation."""

    def __init__(self, width: int, length: int, unit: float = 0.0) -> None:
        self.length = length
        self.unit = unit
        self.prompt_is_exact = not unit  # until a part is skipped, or the prompt can see the word
        self.radius = np.zeros(width)
        self.entering = self.radius  # the radius at the input of the current block, which all its heads read

    def take(self, record: Record) -> None:
        if isinstance(record, Entered):
            self.entering = np.zeros(len(self.radius))  # a coordinate that is no longer held is never read again
            self.entering[record.merge.kept.columns] = self._after(record.merge, self.radius)
            self.radius = self.entering.copy()
        elif isinstance(record, HeadRun):
            self.radius[record.head.writes] += self._head_error(record)
            self.prompt_is_exact &= record.top_later == -np.inf
        elif isinstance(record, MlpRun):
            self.radius[record.mlp.writes] = self._after_mlp(record)
        elif isinstance(record, Skipped):
            self.radius += (record.size + self.radius) @ record.spill.gain + record.spill.offset
            self.prompt_is_exact = False

    def logit_error(self, outcome: Outcome) -> float:
        weight, bias = outcome.output.weight, outcome.output.bias
        return float(self._through(self._after(outcome.merge, self.radius), outcome.merge, weight, bias).max())

    def least_margin(self, outcome: Outcome, readout: Readout) -> float:
        """No word has a smaller margin; minus infinity if nothing can be said."""
        margin = outcome.min_margin - readout.margin_lost(self.logit_error(outcome))
        return -np.inf if np.isnan(margin) else margin

    def _after(self, merge: Merge, radius: FloatArray) -> FloatArray:
        """[column] |true - kept| <= |true - row| + |row - kept|. The stream's own additions are rounded too."""
        error = radius[merge.kept.columns] + merge.moved
        return error + 2 * self.unit * merge.size if self.unit else error

    def _through(self, error: FloatArray, merge: Merge, weight: FloatArray, bias: FloatArray) -> FloatArray:
        """[out] |(x + e) @ W - x @ W| <= |e| @ |W|"""
        moved = error @ np.abs(weight)
        return moved + self._rounding(merge.size + error, weight, bias) if self.unit else moved

    def _rounding(self, size: FloatArray, weight: FloatArray, bias: FloatArray | float = 0.0) -> FloatArray:
        """[out] A sum of n products errs by n units of the sum of their sizes, to first order.

        Zeros add nothing. Two more units are for the bias and for storing the weights; 1.01 covers the higher orders.
        """
        terms = np.count_nonzero(weight, axis=0) + 2
        return 1.01 * self.unit * terms * (size @ np.abs(weight) + np.abs(bias))

    def _after_mlp(self, run: MlpRun) -> FloatArray:
        """[out] the radius of the coordinates that it writes."""
        neurons, merge, before = run.mlp.neurons, run.merge, self.radius[run.mlp.writes]
        error = self._after(merge, self.radius)
        slack = self._rounding(merge.size + error, neurons.up, neurons.bias) if self.unit else 0.0
        drift = neurons.crude_drift(error, slack)
        if drift.max() < NOTHING and not self.unit:
            return before + drift
        x = merge.kept.values if self.prompt_is_exact else np.vstack([merge.kept.values, merge.prompt])
        harmless = drift.max() < HARMLESS and len(x) * len(neurons.bias) > SMALL_MLP
        if not (harmless or (self.unit and neurons.up.size > LARGE_FOR_FLOAT32)):
            drift = neurons.drift(x, error, slack)
        if self.unit:
            top = (merge.size + error) @ np.abs(neurons.up) + np.abs(neurons.bias)
            return before + drift + self._rounding(top, neurons.down)

        after = before + drift
        _, inputs, outputs = np.intersect1d(merge.kept.columns, run.mlp.writes, assume_unique=True, return_indices=True)
        if len(inputs):  # the stream keeps its own row, and not the one that the MLP was given, hence `moved`
            in_place = neurons.drift_in_place(x, error, ints(inputs), ints(outputs)) + merge.moved[inputs]
            after[outputs] = np.minimum(after[outputs], in_place)
        return after

    def _projection_error(self, projection: Projection) -> FloatArray:
        """[d_head] from a true query, key or value to the row of its class."""
        linear, merge = projection.linear, projection.merge
        return self._through(self._after(merge, self.entering), merge, linear.weight, linear.bias)

    def _score_error(self, run: HeadRun) -> float:
        """From a true score to the product of the two rows, but for a shift that is common to all keys."""
        queries, keys = np.abs(run.query.rows), np.abs(run.key.rows)
        error = score_drift(queries, self._projection_error(run.query), keys, self._projection_error(run.key))
        largest = (queries @ (keys.max(0, initial=0) + np.abs(run.head.key_bias))).max(initial=0)
        if not len(run.key.merge.prompt) and largest > -EMPTY / 2:
            return np.inf  # an empty cache is an entry with the score EMPTY, and that would then have weight
        if not self.unit:
            return error + SCORE_ROUNDING * largest
        terms = np.count_nonzero(keys, axis=1).max(initial=0) + np.count_nonzero(run.head.key_bias) + 4
        return error + (SCORE_ROUNDING + terms * self.unit) * largest

    def _head_error(self, run: HeadRun) -> FloatArray:
        """[out] from what the head truly adds to the stream to what the pass added."""
        values, folds = run.value.rows, run.folds
        steps = self.length + 1  # a thread starts once, and folds once for each symbol
        score_error = self._score_error(run)
        value_error = self._projection_error(run.value)
        spread = values.max(0) - values.min(0) + 2 * value_error  # between any two values, true or kept

        # The prompt is one entry, whose value is the mean over its positions.
        prompt_error = run.start_moved
        if len(run.value.merge.prompt) > 1:
            prompt_error = prompt_error + mean_drift(score_error, spread / 2)

        # A score counts from the prompt's log Z, which errs as a score does. Moving a thread's log Z by e is the
        # same as moving all earlier scores by e.
        skew = 2 * score_error + run.score_moved + steps * folds.log_moved

        # Each step shrinks the error of the mean by `rest` <= 1, and adds its own merge.
        merged = steps * folds.moved

        # A step multiplies the mean absolute deviation by `rest`, and adds at most 2 * share * rest * |value - mean|.
        # That is nearly 0 for a head that picks one position, however wrong its scores are.
        pull = folds.pull + folds.mixing * merged + LEAST_FLOAT * spread
        by_scores = mean_drift(skew, np.minimum(2 * steps * pull, spread / 2))

        # Entries that were left out, with a weight w beside the rest, move the mean by at most w * spread.
        left_out = self.length * np.exp(np.maximum(run.top_unseen, run.top_later) + skew)

        error = value_error + prompt_error + merged + run.read_moved + np.minimum(by_scores + left_out * spread, spread)
        if not self.unit:
            return np.maximum(error, LEAST_ERROR) @ np.abs(run.head.out)
        size = np.abs(values).max(0) + value_error
        entries = self.length + len(run.value.merge.prompt)
        error += (2 * entries + 8) * self.unit * size  # two sums over the entries, an exponential and a division
        return error @ np.abs(run.head.out) + self._rounding(size, run.head.out)
