"""Words, with the automaton's states and the model's residual vectors along them."""

from dataclasses import dataclass

import numpy as np
import torch

from cachestate.automata.levelled.rows import BoolArray, IntArray
from cachestate.automata.machine import Automaton
from cachestate.automata.paths import Paths, label_numbers, live_states, states_along
from cachestate.extractor.task import Task
from cachestate.transformer.network import Network

WORDS, LENGTH = 900, 24
MAX_FLOATS = 40_000_000  # residual coordinates kept
MAX_WORK = 3e11  # weights times tokens


@dataclass(frozen=True)
class Sample:
    words: IntArray  # [word, position]
    states: IntArray  # [word, position] after that symbol
    live: BoolArray  # [word, position]
    label_of: IntArray  # [state] a number for its label
    layers: list[np.ndarray]  # [block + 1][word, position, d_model]: the embedding, then each block's output


def draw_sample(task: Task, automaton: Automaton, rng: np.random.Generator, words: IntArray | None = None) -> Sample:
    sink, length, network = task.shown_sink, min(task.length, LENGTH), task.network
    if words is None:
        floats, weights = (
            (len(network.blocks) + 1) * network.tokens.shape[1],
            sum(3 * b.up.weight.numel() for b in network.blocks),
        )
        count = int(max(min(WORDS, MAX_FLOATS / floats / length, MAX_WORK / max(weights, 1) / length / 10), 12))
        words = Paths(automaton, length, sink).draw(count, rng)
    states = states_along(automaton, words)[:, 1:]
    label_of = label_numbers(automaton, sorted({label or "" for label in automaton.labels}))
    return Sample(words, states, live_states(automaton, sink)[states], label_of, residuals(task, network, words))


def residuals(task: Task, network: Network, words: IntArray) -> list[np.ndarray]:
    batches = []
    for batch in task.prompted(words).split(task.batch_rows(words.shape[1] + 1, words.shape[1] + 1)):
        network.run(batch, residuals=(layers := []))  # type: ignore[var-annotated]
        batches.append([layer[:, len(task.prompt) :].float().cpu() for layer in layers])
    return [torch.cat(parts).numpy() for parts in zip(*batches)]
