"""Intervals by resampling whole sequences, since the positions of one sequence are not independent."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.stats

from cachestate.verification.intervals import wilson

RESAMPLES = 300
BATCH_FLOATS = 2_000_000  # of resampled rows at once, which is 16 MB
UNDEFINED = 1e100  # for a resample in which nothing is counted; scipy warns of a NaN


def bootstrap(statistic: Callable[[np.ndarray], Any], rows: np.ndarray) -> dict[str, Any]:
    """The statistic of the column means of `rows` [sequence, ...], and its 95% interval. None where it is undefined.

    The statistic is also given the means of many resamples at once, along a last axis.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        if len(rows) < 2 or not np.isfinite(value := statistic(rows.mean(0))):
            return {"value": None, "low": None, "high": None}

        def of_resamples(chosen: np.ndarray, axis: int) -> np.ndarray:
            found = statistic(np.moveaxis(rows[np.atleast_2d(chosen)].mean(1), 0, -1))
            return np.where(np.isfinite(found), found, UNDEFINED)

        found = scipy.stats.bootstrap(
            (np.arange(len(rows)),),
            of_resamples,
            n_resamples=RESAMPLES,
            batch=BATCH_FLOATS // rows.size + 1,
            method="percentile",
            rng=np.random.default_rng(0),
        ).bootstrap_distribution
    low, high = np.quantile(found[found < UNDEFINED], [0.025, 0.975])
    return {"value": float(value), "low": float(low), "high": float(high)}


def share(hits: np.ndarray, counted: np.ndarray) -> dict[str, Any]:
    """The share of counted places [sequence, position] that are hits.

    Resampling never shows an outcome that the sample lacks, so at a share of 0 or 1 the interval is Wilson's.
    """
    sums = np.column_stack([(hits & counted).sum(1), counted.sum(1)])
    found, words = bootstrap(lambda means: means[0] / means[1], sums), int(counted.any(1).sum())
    if found["value"] in (0, 1):
        low, high = wilson(np.array(found["value"]), np.array(words))
        found |= {"low": float(low), "high": min(float(high), 1.0)}
    return found | {"count": int(counted.sum()), "words": words}


def interval_text(found: dict[str, Any]) -> str:
    return "-" if found["value"] is None else f"{found['value']:z.2f} ({found['low']:z.2f} to {found['high']:z.2f})"
