"""A sample of words, with an automaton's state and a model's residual stream at each position.

It is the data for probing classifiers, which predict the state from the residual stream, and for plots. A state is
*live* unless it is the automaton's rejecting sink, and words are drawn uniformly from those that stay in live states.
The sample's size is limited by memory and by *work*, in units of about one multiplication.

The *backend* runs the model. Its *task* has the maximum word length, the *prompt* (the fixed tokens before every word),
and `user_sink`, the label by which the rejecting sink is recognised. A state's *label* is its Moore output.
"""

from dataclasses import dataclass

import numpy as np
import torch

from cachestate.automata.machine import Automaton
from cachestate.automata.paths import PathSampler, label_numbers, live_states, states_along
from cachestate.backends.reference import ReferenceBackend
from cachestate.models.network import Network
from cachestate.util.arrays import BoolArray, IntArray
from cachestate.verification.schedule import DEFAULT_SCHEDULE

LENGTH = 24  # symbols in a sampled word, unless the task's words are shorter
MAX_FLOATS = 40_000_000  # the most residual stream coordinates that are stored
BYTES_PER_FLOAT = 40  # includes the residuals of an untrained control model, and the copies that the probes make
MIN_WORDS = 12  # enough to train a probe and to test it
MAX_WORK = 1e12  # for all analyses of the sample; under a minute
# The forward passes that the analyses make: by the model and by the untrained control on the sample, and by the model
# on the sample's prefixes with short continuations.
PASSES = 6
PROBE_WORK_PER_POSITION = 1.2e7  # the measured work of training all probes, for each position of a word


@dataclass(frozen=True)
class Sample:
    """Words of one length, with the automaton's states and the model's residual vectors along them."""

    words: IntArray  # [word, position]
    states: IntArray  # [word, position] the automaton's state after that symbol
    live: BoolArray  # [word, position] whether that state is live
    label_of: IntArray  # [state] the index of the state's label
    layers: list[np.ndarray]  # [block + 1][word, position, d_model]: the embedding, then each block's output


def float_limit(memory: float) -> float:
    """Return how many residual stream coordinates may be stored in `memory` bytes."""
    return min(MAX_FLOATS, memory / BYTES_PER_FLOAT)


def draw_sample(
    backend: ReferenceBackend,
    automaton: Automaton,
    rng: np.random.Generator,
    words: IntArray | None = None,
    work: float = MAX_WORK,
    max_words: int = DEFAULT_SCHEDULE.probe_words,
) -> Sample:
    """Draw live words, and record the states and residual vectors along them.

    Args:
        backend: Runs the model.
        automaton: Gives the states, and says which words are live.
        rng: Draws the words.
        words: Words [word, position] to use instead of drawing any.
        work: The most work that all analyses of the sample should take together. `MIN_WORDS` are drawn regardless.
        max_words: The most words to draw.
    """
    network, sink = backend.network, backend.task.user_sink
    if words is None:
        length = min(backend.task.max_length, LENGTH)
        floats = length * (len(network.blocks) + 1) * network.tokens.shape[1]  # per word; `tokens` is the embedding
        word_work = PASSES * backend.cost.row_work(new=length, total=length) + length * PROBE_WORK_PER_POSITION
        by_memory, by_work = float_limit(backend.memory) / floats, min(work, MAX_WORK) / word_work
        count = int(max(min(max_words, by_memory, by_work), MIN_WORDS))
        words = PathSampler(automaton, length, sink).draw(count, rng)
    states = states_along(automaton, words)[:, 1:]
    label_of = label_numbers(automaton.labels, sorted({label or "" for label in automaton.labels}))
    return Sample(words, states, live_states(automaton, sink)[states], label_of, residuals(backend, network, words))


def residuals(backend: ReferenceBackend, network: Network, words: IntArray) -> list[np.ndarray]:
    """Return the residual stream [block + 1][word, position, d_model] of `network`, without the prompt's positions.

    The first array is the embedding, and the others are the blocks' outputs. `backend` supplies the prompt and the
    batch size.
    """
    batches, tokens = [], words.shape[1] + 1
    for batch in backend.prompted(words).split(backend.cost.batch_rows(new=tokens, total=tokens)):  # nothing is cached
        network.run(batch, residuals=(layers := []))  # type: ignore[var-annotated]
        # The pass has appended each residual stream to `layers`.
        batches.append([layer[:, len(backend.task.tokens.prompt) :].float().cpu() for layer in layers])
    return [torch.cat(parts).numpy() for parts in zip(*batches)]
