"""From sampled words to a share with its 95% interval.

Prefixes of long words are not drawn as words of their own length would be: states with many continuations come up too
often. But within a state they are drawn evenly, and both shares of each state are known, so each prefix gets their
ratio as its weight.
"""

import numpy as np

from cachestate.util.arrays import FloatArray
from cachestate.verification.evidence import Rate

Z = 1.959964  # the normal distribution holds 95% within so many deviations
MAX_WEIGHT = 20  # a state that is drawn more rarely than that is partly left to the interval's ends


def rates(
    group: np.ndarray, wanted: FloatArray, drawn: FloatArray, tried: np.ndarray, failed: np.ndarray
) -> dict[int, Rate]:
    """For each group of states that has samples. All arrays are [state]: its group, its share of the words that are
    asked about and of those that are drawn, and how many words were tried and failed in it.
    """

    def summed(values: np.ndarray) -> np.ndarray:
        return np.bincount(group, values)

    wanted, drawn = (np.nan_to_num(shares / summed(shares)[group]) for shares in (wanted, drawn))
    weight = np.nan_to_num(np.minimum(wanted / drawn, MAX_WEIGHT))
    total, samples = summed(weight * tried), summed(tried)
    share = 1 - summed(weight * failed) / total
    low, high = wilson(share, total**2 / summed(weight**2 * tried))  # Kish's number of equally weighted samples

    # The samples speak for this part of the words. The rest may all agree, or all differ.
    seen = np.minimum(summed(weight * drawn), 1)
    low, high = np.minimum(seen * low, share), np.clip(seen * high + 1 - seen, share, 1)
    return {
        int(own): Rate(float(share[own]), int(samples[own]), float(low[own]), float(high[own]))
        for own in np.flatnonzero(total > 0)
    }


def wilson(share: FloatArray, samples: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The true shares p for which |share - p| <= Z sqrt(p (1 - p) / samples). It is sound at 0 and at 1 too."""
    pull = Z**2 / samples
    middle = (share + pull / 2) / (1 + pull)
    half = np.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return np.maximum(middle - half, 0), middle + half
