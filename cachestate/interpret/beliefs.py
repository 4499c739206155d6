"""The geometry of a weighted automaton's beliefs, and how much of it a linear map reads from the residual stream.

The prefixes are the model's own, each counted once. They fall into folds, and a prefix's belief is only ever predicted
by a map that was fitted to the other folds.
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
from cachestate.interpret.sample import floats_within, residuals
from cachestate.models.network import Network
from cachestate.util.arrays import FloatArray, IntArray
from cachestate.util.budget import WORK_PER_SECOND, Budget

WORDS, FEWEST_WORDS, LENGTH = 4000, 32, 16
MAX_WORK = 15 * WORK_PER_SECOND
PASSES = 3  # drawing the words, and the residuals of the model and of its twin
RARE = 0.02  # over the number of symbols. After a less likely symbol a model is hardly trained, so none is drawn.
FOLDS = 5
RIDGE = 1e-6  # of the mean variance; enough for coordinates that never move
MAX_FEATURES = 1024  # a wider input is projected at random


@dataclass(frozen=True)
class Geometry:
    machine: Weighted
    beliefs: FloatArray  # [prefix, state]
    read: FloatArray  # [prefix, state] from all of the model's layers
    read_from_twin: FloatArray
    layers: list[dict[str, Any]]  # for each input, the share of the beliefs' variance that its map accounts for

    @property
    def report(self) -> dict[str, Any]:
        return {"states": self.machine.states, "prefixes": len(self.beliefs), "layers": self.layers}


def geometry_of(
    backend: ReferenceBackend, twin: Network, machine: Weighted, budget: Budget, rng: np.random.Generator
) -> Geometry | None:
    """None if the prefixes have too few beliefs to map. Raises `OutOfTime` if the clock runs out."""
    words = _own_words(backend, budget, rng)
    rows, ends = _distinct_prefixes(words, [own == END for own in machine.alphabet])
    beliefs = process_states(BeliefFilter(machine), words)[rows, ends + 1]
    if len(beliefs) < 2 * FOLDS or np.allclose(beliefs, beliefs[0]):
        return None

    fold, reads = rng.permutation(len(rows)) % FOLDS, []
    names = ["embedding", *(f"after block {block}" for block in range(len(backend.network.blocks))), "all layers"]
    table: list[dict[str, Any]] = [{"input": name} for name in names]
    for key, network in ("explained", backend.network), ("twin", twin):
        layers = [layer[rows, ends] for layer in residuals(backend, network, words)]
        for row, vectors in zip(table, [*layers, np.hstack(layers)]):
            budget.check_time()
            read = _held_out(vectors, beliefs, fold, rng)
            row[key] = float(1 - np.square(read - beliefs).mean(0).sum() / beliefs.var(0).sum())
        reads.append(read)
    return Geometry(machine, beliefs, reads[0], reads[1], table)


def _own_words(backend: ReferenceBackend, budget: Budget, rng: np.random.Generator) -> IntArray:
    def pick(step: int, probabilities: FloatArray) -> IntArray:
        return choose(pruned(probabilities, RARE / probabilities.shape[1]), rng)

    length, network = min(backend.task.max_length, LENGTH), backend.network
    by_memory = floats_within(budget.memory) / (length * (len(network.blocks) + 1) * network.tokens.shape[1])
    by_work = min(budget.work, MAX_WORK) / PASSES / backend.generation_work(length)
    count = int(np.clip(min(by_memory, by_work), FEWEST_WORDS, WORDS))
    return np.unique(generate(backend, count, length, pick, budget)[0], axis=0)


def _distinct_prefixes(words: IntArray, is_end: list[bool]) -> tuple[np.ndarray, ...]:
    """The row and the last position of each, for words in order. One that has ended is left out."""
    is_new = np.logical_or.accumulate(np.diff(words, axis=0, prepend=-1) != 0, axis=1)
    return (is_new & ~np.logical_or.accumulate(np.array(is_end)[words], axis=1)).nonzero()


def _held_out(vectors: np.ndarray, beliefs: FloatArray, fold: np.ndarray, rng: np.random.Generator) -> FloatArray:
    """[prefix, state] by ridge regression. A fold's normal equations are those of all prefixes, less its own."""
    if vectors.shape[1] > MAX_FEATURES:
        vectors = vectors @ rng.standard_normal((vectors.shape[1], MAX_FEATURES), np.float32)
    inputs, targets = torch.from_numpy(vectors - vectors.mean(0)).double(), torch.from_numpy(beliefs)
    inputs = torch.nn.functional.pad(inputs / inputs.square().mean().sqrt().clamp(min=1e-30), (0, 1), value=1)
    gram = inputs.T @ inputs + RIDGE * len(inputs) * torch.eye(inputs.shape[1])
    moments, read = inputs.T @ targets, torch.empty_like(targets)
    for rows in (torch.from_numpy(fold == number) for number in range(FOLDS)):
        own = inputs[rows]
        read[rows] = own @ torch.linalg.solve(gram - own.T @ own, moments - own.T @ targets[rows])
    return read.numpy()
