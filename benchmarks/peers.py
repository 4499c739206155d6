"""AALpy on our models, given every advantage: cached queries, float32, and tests in batches."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from aalpy.base import SUL, Oracle
from aalpy.learning_algs import run_KV, run_Lsharp, run_Lstar

import cachestate as cs
from cachestate.automata.interop import from_object
from cachestate.automata.paths import label_numbers, states_along
from cachestate.base.pools import evaluating
from cachestate.extractor.reading import read_task
from cachestate.extractor.task import Task
from cachestate.question.options import Options
from cachestate.transformer.network import Network

LEARNERS = {"KV": run_KV, "L*": run_Lstar, "L#": run_Lsharp}
TEST_WORDS, BATCH = 2000, 100


class OutOfTime(Exception):
    pass


def float32_task(model: cs.Transformer, **options: Any) -> Task:
    task = read_task(model, Options(**options))
    return replace(
        task, network=Network.from_weights(model._config, model.weights, torch.float32).reading(task.output_ids)
    )


class ModelSUL(SUL):
    """One forward pass answers a query and all its prefixes. The model cannot take a word past its positions."""

    def __init__(self, task: Task, seconds: float) -> None:
        super().__init__()
        self.task, self.deadline = task, time.monotonic() + seconds
        self.word: list[str] = []

    def labels(self, words: np.ndarray) -> np.ndarray:
        if time.monotonic() > self.deadline or words.shape[1] > self.task.length:
            raise OutOfTime
        return self.task.labels_along(words)

    def query(self, word: Sequence[str]) -> list[str]:
        labels = self.labels(np.array([[self.task.alphabet.index(symbol) for symbol in word]], np.int32))[0]
        names = self.task.names
        return [names[max(label, 0)] for label in (labels[1:] if word else labels)]

    def pre(self) -> None:
        self.word = []

    def post(self) -> None:
        pass

    def step(self, letter: str | None) -> str:
        self.word += [] if letter is None else [letter]
        return self.query(self.word)[-1]


class BatchedTest(Oracle):
    """Random words of full length. Stops at the first batch with a difference, and gives its shortest wrong prefix."""

    def __init__(self, model: ModelSUL, seed: int) -> None:
        super().__init__(list(model.task.alphabet), model)
        self.model, self.rng = model, np.random.default_rng(seed)

    def find_cex(self, hypothesis: Any) -> tuple[str, ...] | None:
        task, machine = self.model.task, from_object(hypothesis, self.model.task.alphabet)
        for _ in range(TEST_WORDS // BATCH):
            words = self.rng.integers(len(task.alphabet), size=(BATCH, task.length), dtype=np.int32)
            labels = self.model.labels(words)
            wrong = (labels != label_numbers(machine, task.names)[states_along(machine, words)])[:, 1:]
            if wrong.any():
                length = wrong.any(0).argmax()
                return tuple(task.alphabet[symbol] for symbol in words[wrong[:, length].argmax(), : length + 1])
        return None


def learn(task: Task, learner: str = "KV", seconds: float = 60) -> cs.Automaton | None:
    """None if the learner runs out of time, or asks about a word past the model's positions."""
    model = ModelSUL(task, seconds)
    kind = "moore" if task.has_empty else "mealy"
    try:
        with evaluating():
            learnt = LEARNERS[learner](list(task.alphabet), model, BatchedTest(model, 0), kind, print_level=0)
    except OutOfTime:
        return None
    return from_object(learnt, task.alphabet)
