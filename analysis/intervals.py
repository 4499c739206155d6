"""Intervals by resampling whole sequences, since the positions of one sequence are not independent."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

RESAMPLES = 300


@lru_cache(maxsize=1)
def _weights(count: int) -> np.ndarray:
    """[resample, sequence]"""
    return np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES) / count


def bootstrap(statistic: Callable[[np.ndarray], Any], rows: np.ndarray) -> dict[str, Any]:
    """The statistic of the column means of `rows` [sequence, ...], and its 95% interval. None where it is undefined."""
    with np.errstate(divide="ignore", invalid="ignore"):
        value = statistic(rows.mean(0))
        resampled = np.array([statistic(means) for means in np.tensordot(_weights(len(rows)), rows, 1)])
    if not np.isfinite(value) or not np.isfinite(resampled).any():
        return {"value": None, "low": None, "high": None}
    low, high = np.quantile(resampled[np.isfinite(resampled)], [0.025, 0.975])
    return {"value": float(value), "low": float(low), "high": float(high)}


def share(hits: np.ndarray, counted: np.ndarray) -> dict[str, Any]:
    """The share of counted places [sequence, position] that are hits."""
    sums = np.column_stack([(hits & counted).sum(1), counted.sum(1)])
    return bootstrap(lambda means: means[0] / means[1], sums) | {"count": int(counted.sum())}


def interval_text(found: dict[str, Any]) -> str:
    return "-" if found["value"] is None else f"{found['value']:z.2f} ({found['low']:z.2f} to {found['high']:z.2f})"
