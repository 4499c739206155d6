"""A transformer that predicts the next state of an unknown linear system from the episode so far.

It uses cachestate's blocks. Its inputs are real vectors, so `embed.W_E` is a linear map and not a table of tokens.
"""

from pathlib import Path

import numpy as np
import torch
from episodes import STEPS, bayes_predictions, draw
from torch import Tensor

from cachestate.models.block import Cache, run_blocks
from cachestate.models.config import Config
from cachestate.models.network import Network
from cachestate.models.training_loop import TrainingLoop, Weights, initial_blocks, optimise
from cachestate.models.transformer import Transformer

CONFIG = Config(act_fn="gelu_new", normalization_type="LN")
BATCH, RATE, HEADS = 48, 0.004, 4


def predict(network: Network, inputs: Tensor, past: Cache | None = None) -> tuple[Tensor, Cache]:
    """Return the predicted next states [episode, step, 2] of inputs [episode, step, 3], and the extended cache."""
    x, cache = run_blocks(network.blocks, embed(network, inputs, 0 if past is None else past.length), past)
    return network.unembed(x), cache


def embed(network: Network, inputs: Tensor, start: int = 0) -> Tensor:
    """Return the first residual vectors of inputs [episode, step, 3] whose first position is `start`."""
    return inputs @ network.tokens.to(inputs) + network.positions[start : start + inputs.shape[1]]


def train(steps: int, blocks: int, width: int, checkpoint: Path | None, seed: int = 0) -> Transformer:
    """Train on fresh episodes at every step, and return the model with its weights in float16."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {"embed.W_E": (3, width), "pos_embed.W_pos": (STEPS, width), "unembed.W_U": (width, 2)}
    scales = {"embed.W_E": 0.3, "pos_embed.W_pos": 0.5, "unembed.W_U": 0.01}
    weights = {name: scales[name] * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    weights |= {"unembed.b_U": torch.zeros(2)} | initial_blocks(blocks, width, HEADS, generator)

    def excess_loss(weights: Weights, rng: np.random.Generator) -> Tensor:
        """Return the squared error against the noise-free next state, minus that of the Bayes predictor.

        The second term has no gradient. It makes the progress bar show the distance from the optimum.
        """
        episodes = draw(BATCH, rng)
        predicted = predict(
            Network.from_weights(CONFIG, weights, torch.float32), torch.tensor(episodes.inputs).float()
        )[0]
        bayes_loss = np.square(bayes_predictions(episodes) - episodes.clean).sum(2).mean()
        return (predicted - torch.tensor(episodes.clean).float()).square().sum(2).mean() - bayes_loss

    trained = optimise(
        weights,
        excess_loss,
        TrainingLoop(steps, RATE, seed, checkpoint, f"system identification {blocks} {width}", True),
    )
    return Transformer(CONFIG, {name: tensor.half() for name, tensor in trained.items()})
