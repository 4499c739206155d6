"""Fitting the emissions of a probabilistic deterministic finite automaton (PDFA), and removing unneeded states.

A state's *emissions* are its next-symbol probabilities. Both steps use a sample of prefixes, each with a language
model's next-symbol probabilities. A prefix's *gap* is the total variation distance between the model's probabilities
and the emissions of the state that the prefix reaches. An *exception* is a prefix whose gap exceeds
`tolerance`, the largest distance that counts as agreement.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cachestate.automata.processes.process import (
    ZERO_PROBABILITY,
    Pdfa,
    normalised,
    process_states,
    pruned,
    total_variation,
)
from cachestate.util.arrays import FloatArray, IntArray
from cachestate.util.budget import Budget

MAX_REPLACEMENTS = 4  # the most states that are tried as replacements for each state
# Pruning may raise the number of exceptions by this fraction, so that a state is not kept just to fit a few of the
# model's errors.
EXCEPTION_GROWTH = 0.02
MIN_GAIN = 0.01  # a state is kept if removing it would raise the mean gap by more than this times the tolerance
WEISZFELD_STEPS = 4
MIN_GAP = 0.1  # in Weiszfeld's algorithm, gaps below this times the tolerance all get the same weight
WORK_PER_PROBABILITY = 600  # the cost of fitting one PDFA, in multiplications for each probability in the sample


@dataclass(frozen=True)
class WeightedSample:
    """Words with the model's next-symbol probabilities after each prefix, and a weight for each prefix."""

    words: IntArray  # [word, position]
    probabilities: FloatArray  # [word, length + 1, symbol]
    weights: FloatArray  # [word, length + 1] each prefix's weight in the fit; 0 where the probabilities are unknown
    threshold: float  # a symbol with a lower probability counts as impossible


@dataclass(frozen=True)
class Candidate:
    """A PDFA with fitted emissions, and its errors on the sample."""

    pdfa: Pdfa
    visits: FloatArray  # [state] the total weight of the prefixes that reach it
    exceptions: int  # the number of prefixes whose gap exceeds the tolerance
    mean_gap: float


def fit_emissions(
    pdfa: Pdfa, examples: WeightedSample, tolerance: float, extra_weights: FloatArray | float = 1.0
) -> Candidate:
    """Set each state's emissions to the weighted mean of the probabilities of the prefixes that reach it.

    Symbols that the given emissions rule out stay impossible. `extra_weights` [word, length + 1] multiplies the
    sample's weights.
    """
    states, count = process_states(pdfa, examples.words), len(pdfa.delta)  # each prefix's state [word, length + 1]
    weights = examples.weights * extra_weights
    # A prefix that contains an impossible symbol gets no weight.
    weights[:, 1:] *= np.logical_and.accumulate(pdfa.emissions[states[:, :-1], examples.words] > 0, axis=1)
    by_symbol = (column * weights for column in np.moveaxis(examples.probabilities, 2, 0))
    sums = np.column_stack([np.bincount(states.ravel(), column.ravel(), count) for column in by_symbol])
    visits = sums.sum(1)
    means = np.where(visits[:, None] > 0, sums, pdfa.emissions) * (pdfa.emissions > 0)
    emissions = pruned(normalised(means), examples.threshold)  # sets probabilities below the threshold to 0
    gaps = total_variation(emissions[states], examples.probabilities)
    exceptions = int(((gaps > tolerance) & (examples.weights > 0)).sum())
    return Candidate(replace(pdfa, emissions=emissions), visits, exceptions, np.average(gaps, weights=examples.weights))


def median_emissions(pdfa: Pdfa, examples: WeightedSample, tolerance: float) -> Pdfa:
    """Move each state's emissions towards the median of its prefixes' probabilities, by Weiszfeld's algorithm.

    The median minimises the mean gap, and is less affected by the model's occasional errors than the mean is.
    """
    states = process_states(pdfa, examples.words)
    for _ in range(WEISZFELD_STEPS):
        gaps = total_variation(pdfa.emissions[states], examples.probabilities)
        pdfa = fit_emissions(pdfa, examples, tolerance, 1 / gaps.clip(min=MIN_GAP * tolerance + ZERO_PROBABILITY)).pdfa
    return pdfa


def prune_states(
    pdfa: Pdfa, examples: WeightedSample, tolerance: float, neighbours: Sequence[Sequence[int]], budget: Budget
) -> Pdfa:
    """Greedily remove states, by redirecting all transitions into a state to a similar state.

    `neighbours[state]` lists the states that could replace it, in the order in which they are tried. A removal's *cost*
    is the rise in the mean gap. The removal is made if its cost is at most `MIN_GAIN` times the tolerance, and the
    number of exceptions stays within `EXCEPTION_GROWTH` of what it was before any pruning.

    The cheapest removals come first. Costs are updated lazily: a state's cost is recomputed only when it reaches the
    top of the heap. A removed state stays in the transition table, but is unreachable.
    """
    best = fit_emissions(pdfa, examples, tolerance)
    max_exceptions = best.exceptions * (1 + EXCEPTION_GROWTH)
    heap = [(-np.inf, state) for state in range(len(pdfa.delta)) if state != pdfa.start]
    while heap and not budget.is_spent():
        state = heapq.heappop(heap)[1]
        others = (
            [other for other in neighbours[state] if best.visits[other]][:MAX_REPLACEMENTS]
            if best.visits[state]
            else []
        )
        budget.spend(len(others) * WORK_PER_PROBABILITY * examples.probabilities.size)
        tables = (np.where(best.pdfa.delta == state, other, best.pdfa.delta) for other in others)
        tried = (fit_emissions(replace(best.pdfa, delta=delta), examples, tolerance) for delta in tables)
        without = min(
            (candidate for candidate in tried if candidate.exceptions <= max_exceptions),
            key=lambda candidate: candidate.mean_gap,
            default=None,
        )
        if without is None or (cost := without.mean_gap - best.mean_gap) > MIN_GAIN * tolerance:
            continue
        if heap and cost > heap[0][0]:
            heapq.heappush(heap, (cost, state))
        else:
            best = without
    return best.pdfa
