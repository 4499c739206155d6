"""Builds the readout for the option `labels="distribution"`, by clustering the output distributions on short words.

A *readout* is a rule from logits to labels. This one labels a word with the nearest cluster centre, or with `other` if
no centre is within the tolerance. The *backend* computes the model's logits. Its `task` gives the alphabet, the
`outputs` (the names of the logits) and the greatest word length. A *language model* predicts the next symbol.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.processes.process import normalised, pruned
from cachestate.automata.words import all_words
from cachestate.backends.backend import Backend
from cachestate.backends.generation import is_language_model, probabilities_of, require_language_model, symbol_columns
from cachestate.tasks.readout import Distribution

CENTRE_WORDS = 1024  # the most words of the greatest length; clustering compares all pairs, so they must be few
CENTRE_OUTPUTS = 64  # with more outputs than this, proportionally fewer words are used


def centres_of(backend: Backend, tolerance: float, threshold: float | None) -> Distribution:
    """Find the centres, and return the readout.

    For a language model each label also gets *emissions*, its next-symbol probabilities. The label `other` gets the
    mean of the centres' probabilities.

    Args:
        backend: Computes the model's logits.
        tolerance: The radius of a cluster, in total variation.
        threshold: If given, a symbol with a lower probability is impossible: `pruned` sets that probability to 0.
    """
    task = backend.task
    if threshold is not None:
        require_language_model(task, '`threshold=` with `labels="distribution"`')
    readout = Distribution.from_clusters(_short_logits(backend, threshold), tolerance)
    if not is_language_model(task):
        return readout
    # Only the outputs that are symbols of the alphabet are kept.
    probabilities = normalised(readout.centres[:, symbol_columns(task)].double().numpy())
    emissions = pruned(np.vstack([probabilities, probabilities.mean(0)]), threshold or 0)
    # With `prunes`, the readout rejects any word that contains an impossible symbol.
    return replace(readout, emissions=emissions, prunes=threshold is not None)


def _short_logits(backend: Backend, threshold: float | None) -> Tensor:
    """Return the logits [word, output] of all possible short words, shortest first.

    They go up to the greatest length, at least 1, that has at most `CENTRE_WORDS` words. A word is impossible if one of
    its symbols has a probability below `threshold`.
    """
    task = backend.task
    symbols = len(task.alphabet)
    max_words = CENTRE_WORDS / max(len(task.outputs) / CENTRE_OUTPUTS, 1)
    length = min(task.max_length, 1)
    while length < task.max_length and symbols ** (length + 1) <= max_words:
        length += 1
    words = all_words(symbols, length)
    logits = backend.prefix_logits(words).cpu()  # [word, prefix length, output]
    shortest = 0 if task.has_empty_word or not length else 1  # `has_empty_word`: the model gives the empty word logits

    is_possible = np.ones(logits.shape[:2], bool)
    if threshold is not None:
        allows = pruned(probabilities_of(task, logits[:, shortest:-1]), threshold) > 0
        is_possible[:, shortest + 1 :] = np.take_along_axis(allows, words[:, shortest:, None], 2)[..., 0].cumprod(1)
    # The words are in lexicographic order, so these strides select each prefix of each size once.
    levels = [np.s_[:: symbols ** (length - size), size] for size in range(shortest, length + 1)]
    return torch.cat([logits[level][torch.from_numpy(is_possible[level])] for level in levels])
