"""Linear probes for the belief state of a weighted automaton, as in Shai et al. (2024).

The *belief* after a prefix is the automaton's vector of state weights. For a hidden Markov model it is the posterior
over the hidden states. We fit a ridge regression from each layer of the residual stream to the belief, and report the
share of variance that it explains (R²). The control is an *untrained twin*: the same architecture with random weights.

The prefixes are sampled from the model itself, which the *backend* runs, and each distinct one counts once. All
predictions are cross-validated: a prefix's belief is predicted by a regression that was fitted to the other folds.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cachestate.automata.machine import Weighted
from cachestate.automata.processes.process import END, process_states, pruned
from cachestate.automata.processes.weighted import BeliefFilter
from cachestate.automata.words import choose
from cachestate.backends.generation import generate
from cachestate.backends.reference import ReferenceBackend
from cachestate.interpret.sample import float_limit, residuals
from cachestate.models.network import Network
from cachestate.util.arrays import FloatArray, IntArray
from cachestate.util.budget import WORK_PER_SECOND, Budget

MAX_WORDS, MIN_WORDS, LENGTH = 4000, 32, 16  # the most and the fewest words to sample, and their greatest length
MAX_WORK = 15 * WORK_PER_SECOND  # work is the budget's unit, about one multiplication
PASSES = 3  # forward passes: one to generate the words, and one each for the residual streams of model and twin
# A symbol with a probability below RARE / (alphabet size) is never drawn, because the model has had little training on
# what follows it.
RARE = 0.02
FOLDS = 5
RIDGE = 1e-6  # the penalty, relative to the mean variance; enough to cope with constant coordinates
MAX_FEATURES = 1024  # a wider input is randomly projected to this width


@dataclass(frozen=True)
class BeliefGeometry:
    """The true beliefs on sampled prefixes, and the probes' predictions of them."""

    machine: Weighted  # the weighted automaton
    beliefs: FloatArray  # [prefix, state]
    predicted: FloatArray  # [prefix, state] from all of the model's layers together
    predicted_by_twin: FloatArray  # [prefix, state] the same from the untrained twin
    # One row for each layer and one for all together: its name ("input"), and the R² of the probe on the model
    # ("explained") and on the twin ("twin").
    layers: list[dict[str, Any]]

    @property
    def report(self) -> dict[str, Any]:
        """The value of the "beliefs" key in the JSON report of `cachestate explain`."""
        return {"states": self.machine.states, "prefixes": len(self.beliefs), "layers": self.layers}


def probe_beliefs(
    backend: ReferenceBackend, twin: Network, machine: Weighted, budget: Budget, rng: np.random.Generator
) -> BeliefGeometry | None:
    """Probe each layer of the model and of its untrained `twin` for the beliefs of `machine`.

    Returns:
        The beliefs and their predictions, or None if there are too few prefixes or they all have the same belief.

    Raises:
        OutOfTime: If the budget's time runs out.
    """
    words = _generate_words(backend, budget, rng)
    rows, ends = _distinct_prefixes(words, [symbol == END for symbol in machine.alphabet])
    beliefs = process_states(BeliefFilter(machine), words)[rows, ends + 1]  # by forward filtering
    if len(beliefs) < 2 * FOLDS or np.allclose(beliefs, beliefs[0]):
        return None

    fold, predictions = rng.permutation(len(rows)) % FOLDS, []
    names = ["embedding", *(f"after block {block}" for block in range(len(backend.network.blocks))), "all layers"]
    table: list[dict[str, Any]] = [{"input": name} for name in names]
    for key, network in ("explained", backend.network), ("twin", twin):
        layers = [layer[rows, ends] for layer in residuals(backend, network, words)]
        for row, vectors in zip(table, [*layers, np.hstack(layers)]):
            budget.check_time()
            predicted = _cross_validated_ridge(vectors, beliefs, fold, rng)
            row[key] = float(1 - np.square(predicted - beliefs).mean(0).sum() / beliefs.var(0).sum())
        predictions.append(predicted)
    return BeliefGeometry(machine, beliefs, predictions[0], predictions[1], table)


def _generate_words(backend: ReferenceBackend, budget: Budget, rng: np.random.Generator) -> IntArray:
    """Sample words [word, position] from the model, and return the distinct ones in sorted order."""

    def pick(step: int, probabilities: FloatArray) -> IntArray:
        return choose(pruned(probabilities, RARE / probabilities.shape[1]), rng)  # `pruned` drops the rare symbols

    length, network = min(backend.task.max_length, LENGTH), backend.network  # `max_length` is the word length limit
    # The number of words is limited by the floats in their residual streams, and by the work of running them.
    by_memory = float_limit(budget.memory) / (length * (len(network.blocks) + 1) * network.tokens.shape[1])
    by_work = min(budget.work, MAX_WORK) / PASSES / backend.generation_work(length)
    count = int(np.clip(min(by_memory, by_work), MIN_WORDS, MAX_WORDS))
    return np.unique(generate(backend, count, length, pick, budget)[0], axis=0)


def _distinct_prefixes(words: IntArray, is_end: list[bool]) -> tuple[np.ndarray, ...]:
    """Return the row and the last position of each distinct prefix of `words`, which must be sorted.

    `is_end` [symbol] marks the end-of-word symbol. Prefixes that contain it are skipped.
    """
    is_new = np.logical_or.accumulate(np.diff(words, axis=0, prepend=-1) != 0, axis=1)
    return (is_new & ~np.logical_or.accumulate(np.array(is_end)[words], axis=1)).nonzero()


def _cross_validated_ridge(
    vectors: np.ndarray, beliefs: FloatArray, fold: np.ndarray, rng: np.random.Generator
) -> FloatArray:
    """Predict the beliefs [prefix, state] in each fold by a ridge regression that is fitted to the other folds.

    The normal equations for a fold are those of all prefixes, minus the fold's own contribution.
    """
    if vectors.shape[1] > MAX_FEATURES:
        vectors = vectors @ rng.standard_normal((vectors.shape[1], MAX_FEATURES), np.float32)
    inputs, targets = torch.from_numpy(vectors - vectors.mean(0)).double(), torch.from_numpy(beliefs)
    inputs = torch.nn.functional.pad(inputs / inputs.square().mean().sqrt().clamp(min=1e-30), (0, 1), value=1)
    gram = inputs.T @ inputs + RIDGE * len(inputs) * torch.eye(inputs.shape[1])
    moments, predicted = inputs.T @ targets, torch.empty_like(targets)
    for rows in (torch.from_numpy(fold == number) for number in range(FOLDS)):
        held_out = inputs[rows]
        predicted[rows] = held_out @ torch.linalg.solve(
            gram - held_out.T @ held_out, moments - held_out.T @ targets[rows]
        )
    return predicted.numpy()
