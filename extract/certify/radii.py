"""The cascade with a bound on every merge.

Beside the rows runs a radius for each coordinate: on every word, the model's true residual vector lies within
it of the row that stands for it. Probes only propose merges here; what each merge moves is measured, coordinate
by coordinate, and added. A second radius also takes in float32 rounding, by the usual bound for sums of products.
"""

from dataclasses import replace

import numpy as np

from cachestate.automata.levelled.levels import Levels
from cachestate.automata.levelled.rows import FloatArray, IntArray, Numbering, number_rows
from cachestate.automata.levelled.threads import LOG_WEIGHT, Head, Threads
from cachestate.extractor.budget import Budget
from cachestate.extractor.cascade.liveness import COLUMNS, Linear, LiveBlock, LiveHead
from cachestate.extractor.cascade.residual import Residual
from cachestate.extractor.cascade.sweep import Sweep, Swept
from cachestate.extractor.cores import product
from cachestate.extractor.labels import Argmax, Number
from cachestate.extractor.survey import Bounds
from cachestate.extractor.task import Task
from cachestate.transformer.bounds import relu_error

ROUNDING = np.array([[0.0], [2.0**-24]])  # [kind, 1] the relative error of one operation: none, and float32's
HOPELESS = 1e3
SMALL_MLP = 100_000  # weights


def _moved(values: FloatArray, numbering: Numbering) -> FloatArray:
    return np.abs(values - values[numbering.first[numbering.number]]).max(0, initial=0)


def _rounding(size: FloatArray, linear: Linear) -> FloatArray:
    """[kind, out] for inputs no larger than `size`; zeros add no error, and the weights are rounded too."""
    return ROUNDING * 1.01 * ((linear.weight != 0).sum(0) + 2) * (size @ np.abs(linear.weight) + np.abs(linear.bias))


class BoundedSweep(Sweep):
    by_coordinate = True

    def __init__(self, task: Task, length: int, tolerance: float, budget: Budget) -> None:
        super().__init__(task, length, tolerance, budget)
        self.radius = np.zeros((len(ROUNDING), task.network.tokens.shape[1]))  # [kind, d_model]
        self.merged = self.inputs = self.radius[0]  # by the last `distinct`; and the radius of a block's input
        self.clusters: list[Numbering] = []
        self.bounds = np.full(len(ROUNDING), -np.inf)
        self.largest = self.radius[0]  # [d_model] no coordinate is larger

    def run(self) -> Swept:
        with np.errstate(over="ignore", invalid="ignore"):
            return replace(
                super().run(), bounds=Bounds(*np.nan_to_num(self.bounds, nan=-np.inf, posinf=np.inf).tolist())
            )

    def cluster(self, rows: FloatArray, share: float = 1.0) -> Numbering:
        self.clusters = [*self.clusters[-3:], super().cluster(rows, share)]
        return self.clusters[-1]

    def distinct(self, rows: Residual, probe: FloatArray) -> tuple[IntArray, FloatArray]:
        number, vectors = super().distinct(rows, probe)
        read, self.merged = np.count_nonzero(probe, axis=1) > 0, np.zeros(len(probe))
        self.merged[read] = rows.distance(self.clusters[-1].first[number], read)
        self.largest = np.maximum(vectors.max(0, initial=0), -vectors.min(0, initial=0)) + self.merged
        self.radius = self.radius + 2 * ROUNDING * self.largest  # the additions to the stream
        return number, vectors

    def inputs_of(self, block: LiveBlock, rows: Residual) -> tuple[IntArray, FloatArray]:
        found = super().inputs_of(block, rows)
        if self.task.network.blocks[block.number].key.bias.any():  # left out of our scores, but not of their rounding
            self.radius = self.radius + np.array([[0], [np.inf]])
        self.inputs = self.radius = np.where(block.before.any(1), self.radius + self.merged, 0)
        return found

    def head_tables(self, head: LiveHead, x: FloatArray, source: IntArray, prompt: FloatArray, levels: Levels) -> Head:
        tables = super().head_tables(head, x, source, prompt, levels)
        query, key, value, alike = self.clusters
        parts, size = [], np.maximum(self.largest, np.abs(prompt).max(0, initial=0))
        for linear, numbering in (head.query, query), (head.key, key), (head.value, value):
            read = linear.weight.any(1)
            spread = self.inputs @ np.abs(linear.weight) + _moved(x[:, read], numbering) @ np.abs(linear.weight[read])
            parts.append((linear(np.vstack([x[numbering.first], prompt])), spread + _rounding(size, linear)))
        (q, q_radius), (k, k_radius), (v, v_radius) = parts
        scores = q[: len(query.first)] @ k.T
        error = (np.abs(q) @ k_radius.T).max(0) + (np.abs(k) @ q_radius.T).max(0) + (q_radius * k_radius).sum(1)
        error += ROUNDING[:, 0] * ((k != 0).sum(1).max() + 4) * (np.abs(q) @ np.abs(k).T).max()
        scores, before = scores[:, : len(key.first)], scores[:, len(key.first) :]
        if len(prompt):
            scores = scores - np.logaddexp.reduce(before, axis=1, keepdims=True)
        claimed = tables.score[alike.number]
        seen, self.spread = np.isfinite(claimed), np.ptp(v, axis=0)
        self.score_error = 2 * error + np.abs(np.where(seen, scores - claimed, 0)).max(initial=0)
        self.unseen = np.exp(np.minimum(np.where(seen, -np.inf, scores).max(initial=-np.inf) + self.score_error, 0))
        self.value_error = v_radius + ROUNDING * (2 * (self.length + len(prompt)) + 8) * np.abs(v).max(0)
        if len(prompt) > 1:  # the prompt's own mean depends on the query
            weights = np.exp(before - np.logaddexp.reduce(before, axis=1, keepdims=True))
            self.value_error += _moved(weights @ v[len(value.first) :], alike) + np.outer(
                np.expm1(2 * error), self.spread
            )
        self.tables = tables
        return tables

    def reads(self, head: LiveHead, threads: Threads) -> tuple[FloatArray, IntArray]:
        """A summary's error is a mixture of its last error and the new value's, plus what this step adds."""
        added, entry = super().reads(head, threads)
        log_z, means = threads.summaries[:, 0] / LOG_WEIGHT, threads.summaries[:, 1 + COLUMNS :]
        old, score, value, new = threads.steps.T
        total, towards = (
            np.logaddexp(log_z[old], threads.scores[score]),
            self.tables.values[value, 1 + COLUMNS :] - means[old],
        )
        share, rest = np.exp(threads.scores[score] - total)[:, None], np.exp(log_z[old] - total)[:, None]
        merge = np.abs(means[old] + share * towards - means[new]).max(0, initial=0)
        merge = np.maximum(merge, np.abs(self.tables.start[:, 1 + COLUMNS :] - means[threads.start]).max(0))
        drift = max(
            np.abs(total - log_z[new]).max(initial=0),
            np.abs(self.tables.start[:, 0] / LOG_WEIGHT - log_z[threads.start]).max(),
        )
        pull, steps = (share * rest * np.abs(towards)).max(0, initial=0), self.length + 1
        skew, wander = (
            np.expm1(np.minimum(2 * self.score_error, 700)),
            np.expm1(np.minimum(steps * (drift + self.unseen), 700)),
        )
        # Errors in the scores move a mean step by step, which suits a pick, or once over its whole spread.
        by_scores = np.outer(skew * (1 + wander), np.minimum(steps * pull, self.spread / 2))
        step = merge + np.outer(wander, pull) + self.unseen[:, None] * (self.spread + 2 * self.value_error)
        error = self.value_error + by_scores + steps * step
        pairs = np.column_stack([threads.reads[:, 1], entry])
        distinct = pairs[number_rows(pairs).first]
        merged = np.abs(means[distinct[:, 0]] @ head.out - added[distinct[:, 1]]).max(0, initial=0)
        out = Linear(head.out, np.zeros(head.out.shape[1]))
        self.radius = self.radius + error @ np.abs(head.out) + merged + _rounding(np.abs(means).max(0), out)
        self.radius[skew > HOPELESS] = np.inf
        return added, entry

    def mlp(self, block: LiveBlock, rows: Residual) -> Residual:
        self.errors: list[FloatArray] = []
        rows = super().mlp(block, rows)
        self.radius = self.radius + np.max(self.errors, axis=0, initial=0)
        return rows

    def neurons(self, block: LiveBlock, x: FloatArray) -> FloatArray:
        """Row by row for the merges. For float32 too in a small MLP; in a large one, as if every neuron were on."""
        up, down, error = block.up, block.down, np.zeros_like(self.radius)
        if not self.errors:
            self.reading = np.where(up.weight.any(1), self.radius + self.merged, 0)
        usable, small = self.reading.max(1) < HOPELESS, up.weight.size < SMALL_MLP
        if usable[0] and self.reading[0].any():
            error[0] = relu_error(x, self.reading[0], up.weight, up.bias, down.weight, times=product)
        if usable[1] and (small or not self.errors):
            slack = _rounding(self.largest, up)[1]
            if small:
                peak = np.maximum(up(x), 0).max(0, initial=0)
                error[1] = relu_error(x, self.reading[1], up.weight, up.bias, down.weight, slack)
            else:
                peak = self.largest @ np.abs(up.weight) + np.abs(up.bias)
                error[1] = (self.reading[1] @ np.abs(up.weight) + slack) @ np.abs(down.weight)
            error[1] += _rounding(peak, down)[1]
        self.errors.append(np.where(usable[:, None], error, np.inf))
        return super().neurons(block, x)

    def read_out(self, vectors: FloatArray) -> tuple[IntArray, FloatArray]:
        labels, margins = super().read_out(vectors)
        output, labeller = Linear.of(self.task.network.output), self.task.labeller
        error = ((self.radius + self.merged) @ np.abs(output.weight) + _rounding(self.largest, output)).max(1)
        if not isinstance(labeller, Number):  # a probability moves by less than exp(2 * error) - 1
            self.bounds = margins.min(initial=np.inf) - 2 * (
                error if isinstance(labeller, Argmax) else np.expm1(2 * error)
            )
        return labels, margins
