"""A probabilistic automaton's emissions, fitted to examples; and its states that the examples do not need, dropped."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cachestate.automata.processes.process import NEVER, Pdfa, normalised, process_states, pruned, total_variation
from cachestate.util.arrays import FloatArray, IntArray
from cachestate.util.budget import Budget

RIVALS = 4  # are tried in the place of each state
NOISE = 0.02  # by this share the exceptions may grow when a state goes: a model's flaws earn none
EARNED = 0.01  # of the tolerance: a state that lowers the mean gap by more is worth having
CENTRING_STEPS = 4
NEAR = 0.1  # of the tolerance: examples within that of their emissions all pull alike
WORK_PER_CHANCE = 600  # of the examples, for each machine that is tried


@dataclass(frozen=True)
class WeightedSample:
    words: IntArray  # [word, position]
    probabilities: FloatArray  # [word, length + 1, symbol]
    weights: FloatArray  # [word, length + 1] for the emissions; 0 where the chances are not known
    threshold: float


@dataclass(frozen=True)
class Candidate:
    chain: Pdfa
    visits: FloatArray  # [state]
    exceptions: int  # prefixes that are past the tolerance
    mean_gap: float


def fitted(chain: Pdfa, examples: WeightedSample, tolerance: float, pull: FloatArray | float = 1.0) -> Candidate:
    """With the mean chances in each state as its emissions. What the given ones rule out stays so.

    `pull` [word, length + 1] weighs the examples further.
    """
    states, count = process_states(chain, examples.words), len(chain.delta)
    weights = examples.weights * pull
    weights[:, 1:] *= np.logical_and.accumulate(chain.emissions[states[:, :-1], examples.words] > 0, axis=1)
    by_symbol = (own * weights for own in np.moveaxis(examples.probabilities, 2, 0))
    sums = np.column_stack([np.bincount(states.ravel(), own.ravel(), count) for own in by_symbol])
    visits = sums.sum(1)
    means = np.where(visits[:, None] > 0, sums, chain.emissions) * (chain.emissions > 0)
    emissions = pruned(normalised(means), examples.threshold)
    gaps = total_variation(emissions[states], examples.probabilities)
    exceptions = int(((gaps > tolerance) & (examples.weights > 0)).sum())
    return Candidate(
        replace(chain, emissions=emissions), visits, exceptions, np.average(gaps, weights=examples.weights)
    )


def centred(chain: Pdfa, examples: WeightedSample, tolerance: float) -> Pdfa:
    """With emissions nearer to the least mean gap, by Weiszfeld's steps. A model's flaws pull a mean, and not those."""
    states = process_states(chain, examples.words)
    for _ in range(CENTRING_STEPS):
        gaps = total_variation(chain.emissions[states], examples.probabilities)
        chain = fitted(chain, examples, tolerance, 1 / gaps.clip(min=NEAR * tolerance + NEVER)).chain
    return chain


def pruned_pdfa(
    chain: Pdfa, examples: WeightedSample, tolerance: float, rivals: Sequence[Sequence[int]], budget: Budget
) -> Pdfa:
    """All moves into a state go to one of its `rivals` [state], if that adds no exceptions and little to the mean gap.

    The states that are missed least go first. What a state's going costs is only worked out anew when its turn comes.
    """
    best = fitted(chain, examples, tolerance)
    allowed = best.exceptions * (1 + NOISE)
    waiting = [(-np.inf, state) for state in range(len(chain.delta)) if state != chain.start]
    while waiting and not budget.is_spent():
        state = heapq.heappop(waiting)[1]
        others = [other for other in rivals[state] if best.visits[other]][:RIVALS] if best.visits[state] else []
        budget.spend(len(others) * WORK_PER_CHANCE * examples.probabilities.size)
        tables = (np.where(best.chain.delta == state, other, best.chain.delta) for other in others)
        tried = (fitted(replace(best.chain, delta=delta), examples, tolerance) for delta in tables)
        without = min((own for own in tried if own.exceptions <= allowed), key=lambda own: own.mean_gap, default=None)
        if without is None or (cost := without.mean_gap - best.mean_gap) > EARNED * tolerance:
            continue
        if waiting and cost > waiting[0][0]:
            heapq.heappush(waiting, (cost, state))
        else:
            best = without
    return best.chain
