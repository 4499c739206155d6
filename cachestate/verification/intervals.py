"""Estimates how often a model agrees with an automaton, with a 95% interval, from importance-weighted words.

The interval is Wilson's score interval, with Kish's effective sample size.

The samples at one length are prefixes of longer words, which are drawn uniformly from those that avoid the automaton's
rejecting sink. The prefixes are not uniform themselves, since states with many such continuations come up too often.
But they are uniform within each state, so a prefix is weighted by its state's share of the target distribution (by
default, uniform words of that length) divided by its share of the sampling distribution.
"""

import numpy as np

from cachestate.util.arrays import FloatArray
from cachestate.verification.evidence import Rate

Z = 1.959964  # a normal distribution holds 95% within so many standard deviations
MAX_WEIGHT = 20  # weights are clipped here, and the probability that is lost widens the interval


def rates(
    group: np.ndarray, wanted: FloatArray, drawn: FloatArray, tried: np.ndarray, failed: np.ndarray
) -> dict[int, Rate]:
    """Return the rate of agreement for each group of states that has samples.

    Args:
        group: [state] the index of its group. For example, states may be grouped by their output.
        wanted: [state] its share of the target distribution.
        drawn: [state] its share of the sampling distribution.
        tried: [state] the number of samples that end in it.
        failed: [state] on how many of those the model disagrees with the automaton.
    """

    def summed(values: np.ndarray) -> np.ndarray:
        return np.bincount(group, values)

    wanted, drawn = (np.nan_to_num(shares / summed(shares)[group]) for shares in (wanted, drawn))
    weight = np.nan_to_num(np.minimum(wanted / drawn, MAX_WEIGHT))
    total, samples = summed(weight * tried), summed(tried)
    share = 1 - summed(weight * failed) / total
    low, high = wilson(share, total**2 / summed(weight**2 * tried))  # Kish's effective sample size

    # The clipped weights represent only this share of the words. The rest may all agree, or all differ.
    represented = np.minimum(summed(weight * drawn), 1)
    low, high = np.minimum(represented * low, share), np.clip(represented * high + 1 - represented, share, 1)
    return {
        int(index): Rate(float(share[index]), int(samples[index]), float(low[index]), float(high[index]))
        for index in np.flatnonzero(total > 0)
    }


def wilson(share: FloatArray, samples: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the ends of Wilson's 95% interval: the p for which |share - p| <= Z sqrt(p (1 - p) / samples).

    Unlike the normal interval, it is also valid for a share of 0 or 1.
    """
    correction = Z**2 / samples
    middle = (share + correction / 2) / (1 + correction)
    half = np.sqrt(correction * share * (1 - share) + correction**2 / 4) / (1 + correction)
    return np.maximum(middle - half, 0), middle + half


def rate_of(tried: int, failed: int, is_counted: bool) -> Rate:
    """Return the rate of agreement on unweighted words. `is_counted` means that every word was tried, not a sample."""
    share = 1 - failed / tried
    if is_counted:
        return Rate(share, samples=None, low=share, high=share)
    low, high = wilson(np.array(share), np.array(tried))
    return Rate(share, tried, min(float(low), share), float(np.clip(high, share, 1)))


def mean_interval(values: FloatArray) -> tuple[float, float]:
    """Return a 95% interval for the mean of independent values between 0 and 1.

    With mean m, their variance is at most m (1 - m), which values of 0 and 1 attain. So Wilson's interval is used with
    the number of values multiplied by m (1 - m) / variance. That ratio is estimated after adding a 0 and a 1, so that a
    few equal values do not give a narrow interval.
    """
    mean, padded = float(values.mean()), np.append(values, [0, 1])
    low, high = wilson(np.array(mean), len(values) * padded.mean() * (1 - padded.mean()) / padded.var())
    return min(float(low), mean), float(np.clip(high, mean, 1))
