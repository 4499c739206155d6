"""Words, with the automaton's states and the model's residual vectors along them."""

from dataclasses import dataclass

import numpy as np
import torch

from cachestate.automata.machine import Automaton
from cachestate.automata.paths import Paths, label_numbers, live_states, states_along
from cachestate.backends.reference import ReferenceBackend
from cachestate.models.network import Network
from cachestate.util.arrays import BoolArray, IntArray
from cachestate.verification.schedule import DEFAULT_SCHEDULE

LENGTH = 24
MAX_FLOATS = 40_000_000  # residual coordinates kept
BYTES_PER_FLOAT = 40  # with the twin's, and the copies that the probes make
FEWEST_WORDS = 12  # to train a probe on, and to test it
MAX_WORK = 1e12  # under a minute
PASSES = 6  # over the sample: the model's, its twin's, and those of continuations
WORK_PER_PROBED = 1.2e7  # for each position, over all probes; measured, in the unit of `base/budget.py`


@dataclass(frozen=True)
class Sample:
    words: IntArray  # [word, position]
    states: IntArray  # [word, position] after that symbol
    live: BoolArray  # [word, position]
    label_of: IntArray  # [state] a number for its label
    layers: list[np.ndarray]  # [block + 1][word, position, d_model]: the embedding, then each block's output


def floats_within(memory: float) -> float:
    return min(MAX_FLOATS, memory / BYTES_PER_FLOAT)


def draw_sample(
    backend: ReferenceBackend,
    automaton: Automaton,
    rng: np.random.Generator,
    words: IntArray | None = None,
    work: float = MAX_WORK,
    most: int = DEFAULT_SCHEDULE.probe_words,
) -> Sample:
    """The words are drawn, unless they are given. All that is done with them should take no more than `work`."""
    network, sink = backend.network, backend.task.shown_sink
    if words is None:
        length = min(backend.task.max_length, LENGTH)
        floats = length * (len(network.blocks) + 1) * network.tokens.shape[1]
        word_work = PASSES * backend.cost.row_work(length, length) + length * WORK_PER_PROBED
        by_memory, by_work = floats_within(backend.memory) / floats, min(work, MAX_WORK) / word_work
        count = int(max(min(most, by_memory, by_work), FEWEST_WORDS))
        words = Paths(automaton, length, sink).draw(count, rng)
    states = states_along(automaton, words)[:, 1:]
    label_of = label_numbers(automaton.labels, sorted({label or "" for label in automaton.labels}))
    return Sample(words, states, live_states(automaton, sink)[states], label_of, residuals(backend, network, words))


def residuals(backend: ReferenceBackend, network: Network, words: IntArray) -> list[np.ndarray]:
    batches = []
    for batch in backend.prompted(words).split(backend.cost.batch_rows(words.shape[1] + 1, words.shape[1] + 1)):
        network.run(batch, residuals=(layers := []))  # type: ignore[var-annotated]
        batches.append([layer[:, len(backend.task.tokens.prompt) :].float().cpu() for layer in layers])
    return [torch.cat(parts).numpy() for parts in zip(*batches)]
