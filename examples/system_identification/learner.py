"""The project's own blocks, with a linear map in place of the token embedding."""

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
    """The next states [episode, step, 2] for inputs [episode, step, 3] that follow `past`."""
    x, cache = run_blocks(network.blocks, embed(network, inputs, 0 if past is None else past.length), past)
    return network.unembed(x), cache


def embed(network: Network, inputs: Tensor, start: int = 0) -> Tensor:
    return inputs @ network.tokens.to(inputs) + network.positions[start : start + inputs.shape[1]]


def train(steps: int, blocks: int, width: int, checkpoint: Path | None, seed: int = 0) -> Transformer:
    generator = torch.Generator().manual_seed(seed)
    shapes = {"embed.W_E": (3, width), "pos_embed.W_pos": (STEPS, width), "unembed.W_U": (width, 2)}
    scales = {"embed.W_E": 0.3, "pos_embed.W_pos": 0.5, "unembed.W_U": 0.01}
    weights = {name: scales[name] * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    weights |= {"unembed.b_U": torch.zeros(2)} | initial_blocks(blocks, width, HEADS, generator)

    def gap(weights: Weights, rng: np.random.Generator) -> Tensor:
        """Squared error against the noise-free next state, less Bayes's, which is a constant shown for progress."""
        episodes = draw(BATCH, rng)
        predicted = predict(
            Network.from_weights(CONFIG, weights, torch.float32), torch.tensor(episodes.inputs).float()
        )[0]
        least = np.square(bayes_predictions(episodes) - episodes.clean).sum(2).mean()
        return (predicted - torch.tensor(episodes.clean).float()).square().sum(2).mean() - least

    trained = optimise(
        weights, gap, TrainingLoop(steps, RATE, seed, checkpoint, f"system identification {blocks} {width}", True)
    )
    return Transformer(CONFIG, {name: tensor.half() for name, tensor in trained.items()})
