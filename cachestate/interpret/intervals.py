"""95% confidence intervals by the percentile bootstrap.

The data are measurements at each position of some words. Whole words are resampled, because the positions within one
word are not independent. An *estimate* is a dictionary with the keys "value", "low" and "high".
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.stats

from cachestate.verification.intervals import wilson

RESAMPLES = 300
BATCH_FLOATS = 2_000_000  # floats of resampled rows that are held at once, which is 16 MB
UNDEFINED = 1e100  # marks a resample on which the statistic is undefined, because scipy warns about NaN


def bootstrap(statistic: Callable[[np.ndarray], Any], rows: np.ndarray) -> dict[str, Any]:
    """Estimate a statistic of the column means of `rows` [word, ...], with its 95% interval.

    `statistic` must also accept the means of many resamples at once, stacked along a last axis. All three numbers are
    None if the statistic is undefined, or if there are fewer than two rows.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        if len(rows) < 2 or not np.isfinite(value := statistic(rows.mean(0))):
            return {"value": None, "low": None, "high": None}

        def of_resamples(indices: np.ndarray, axis: int) -> np.ndarray:
            values = statistic(np.moveaxis(rows[np.atleast_2d(indices)].mean(1), 0, -1))
            return np.where(np.isfinite(values), values, UNDEFINED)

        distribution = scipy.stats.bootstrap(
            (np.arange(len(rows)),),
            of_resamples,
            n_resamples=RESAMPLES,
            batch=BATCH_FLOATS // rows.size + 1,
            method="percentile",
            rng=np.random.default_rng(0),
        ).bootstrap_distribution
    low, high = np.quantile(distribution[distribution < UNDEFINED], [0.025, 0.975])
    return {"value": float(value), "low": float(low), "high": float(high)}


def share(hits: np.ndarray, counted: np.ndarray) -> dict[str, Any]:
    """Estimate the share of the `counted` positions that are `hits`. Both are masks [word, position].

    A bootstrap never yields an outcome that the sample lacks, so for a share of 0 or 1 the Wilson interval is used
    instead. The estimate also has "count" and "words": how many positions and how many words were counted.
    """
    sums = np.column_stack([(hits & counted).sum(1), counted.sum(1)])
    estimate, words = bootstrap(lambda means: means[0] / means[1], sums), int(counted.any(1).sum())
    if estimate["value"] in (0, 1):
        low, high = wilson(np.array(estimate["value"]), np.array(words))
        estimate |= {"low": float(low), "high": min(float(high), 1.0)}
    return estimate | {"count": int(counted.sum()), "words": words}


def interval_text(estimate: dict[str, Any]) -> str:
    """Format an estimate as "0.50 (0.45 to 0.55)", or as "-" if it is undefined."""
    return (
        "-"
        if estimate["value"] is None
        else f"{estimate['value']:z.2f} ({estimate['low']:z.2f} to {estimate['high']:z.2f})"
    )
