"""The centres of `--labels distribution`, from the model's outputs on all short words."""

from dataclasses import replace
from itertools import product

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.processes.process import normalised, pruned
from cachestate.base.arrays import ints
from cachestate.question.labelling import batched_logits
from cachestate.question.predicting import chances_of, is_language_model, need_language_model, symbol_columns
from cachestate.question.readout import Distribution
from cachestate.question.runner import Runner

CENTRE_WORDS = 1024  # centres come from all pairs of short words, so there must be few
CENTRE_OUTPUTS = 64  # with more outputs than this, fewer words still


def centres_of(runner: Runner, tolerance: float, threshold: float | None) -> Distribution:
    """A language model's also get emissions. Those of `other` are the mean of the rest."""
    question = runner.question
    if threshold is not None:
        need_language_model(question, "--threshold with --labels distribution")
    readout = Distribution.around(_short_logits(runner, threshold), tolerance)
    if not is_language_model(question):
        return readout
    chances = normalised(readout.centres[:, symbol_columns(question)].double().numpy())
    emissions = pruned(np.vstack([chances, chances.mean(0)]), threshold or 0)
    return replace(readout, emissions=emissions, prunes=threshold is not None)


def _short_logits(runner: Runner, threshold: float | None) -> Tensor:
    """[word, output] for all possible words up to the length at which they number about a thousand, shortest first."""
    question = runner.question
    symbols = len(question.alphabet)
    most = CENTRE_WORDS / max(len(question.outputs) / CENTRE_OUTPUTS, 1)
    length = min(question.length, 1)
    while length < question.length and symbols ** (length + 1) <= most:
        length += 1
    words = ints(list(product(range(symbols), repeat=length)))
    logits = torch.cat(list(batched_logits(runner, words))).cpu()
    shortest = 0 if question.has_empty or not length else 1

    is_possible = np.ones(logits.shape[:2], bool)
    if threshold is not None:
        allows = pruned(chances_of(question, logits[:, shortest:-1]), threshold) > 0
        is_possible[:, shortest + 1 :] = np.take_along_axis(allows, words[:, shortest:, None], 2)[..., 0].cumprod(1)
    levels = [np.s_[:: symbols ** (length - size), size] for size in range(shortest, length + 1)]
    return torch.cat([logits[level][torch.from_numpy(is_possible[level])] for level in levels])
