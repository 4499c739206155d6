"""AALpy on our models, given every advantage: cached queries, float32, and tests in batches."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from aalpy.base import SUL, Oracle
from aalpy.learning_algs import run_KV, run_Lsharp, run_Lstar
from harness import backend_for

import cachestate as cs
from cachestate.automata.interop import from_object
from cachestate.automata.machine import as_automaton
from cachestate.automata.paths import LabelledWords
from cachestate.backends.labels import label_prefixes
from cachestate.backends.reference import ReferenceBackend
from cachestate.util.thread_pools import evaluating

LEARNERS = {"KV": run_KV, "L*": run_Lstar, "L#": run_Lsharp}
TEST_WORDS, BATCH = 2000, 100


class OutOfTime(Exception):
    pass


def float32_backend(model: cs.Transformer, **options: Any) -> ReferenceBackend:
    return backend_for(model, **options).in_float32()


class ModelSUL(SUL):
    """One forward pass answers a query and all its prefixes. The model cannot take a word past its positions."""

    def __init__(self, backend: ReferenceBackend, seconds: float) -> None:
        super().__init__()
        self.backend, self.task = backend, backend.task
        self.deadline = time.monotonic() + seconds
        self.word: list[str] = []

    def labels(self, words: np.ndarray) -> LabelledWords:
        if time.monotonic() > self.deadline or words.shape[1] > self.task.max_length:
            raise OutOfTime
        return label_prefixes(self.backend, words)

    def query(self, word: Sequence[str]) -> list[str]:
        found = self.labels(np.array([[self.task.alphabet.index(symbol) for symbol in word]], np.int32))
        return [found.names[max(label, 0)] for label in found.labels[0, 1 if word else 0 :]]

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
        task = self.model.task
        machine = as_automaton(from_object(hypothesis, task.alphabet))
        for _ in range(TEST_WORDS // BATCH):
            words = self.rng.integers(len(task.alphabet), size=(BATCH, task.max_length), dtype=np.int32)
            wrong = self.model.labels(words).differing(machine)[:, 1:]
            if wrong.any():
                length = wrong.any(0).argmax()
                return tuple(task.alphabet[symbol] for symbol in words[wrong[:, length].argmax(), : length + 1])
        return None


def learn(backend: ReferenceBackend, learner: str = "KV", seconds: float = 60) -> cs.Automaton | None:
    """None if the learner runs out of time, or asks about a word past the model's positions."""
    model = ModelSUL(backend, seconds)
    task = backend.task
    kind = "moore" if task.has_empty_word else "mealy"
    try:
        with evaluating():
            learnt = LEARNERS[learner](list(task.alphabet), model, BatchedTest(model, 0), kind, print_level=0)
    except OutOfTime:
        return None
    return as_automaton(from_object(learnt, task.alphabet))
