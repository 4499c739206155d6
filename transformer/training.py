"""A seeded training loop that can be stopped and resumed, for any loss over our blocks."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cachestate.base.errors import Error
from cachestate.base.files import naming
from cachestate.base.interrupts import deferred_interrupt
from cachestate.base.progress import progress_bar
from cachestate.transformer.checkpoints.pickles import read_torch_file
from cachestate.transformer.model import save_dictionary

FORMAT, VERSION = "cachestate-training", 1
SAVE_SECONDS = 20
Weights = dict[str, Tensor]


def initial_blocks(blocks: int, width: int, heads: int, generator: torch.Generator) -> Weights:
    """Pre-norm blocks with an MLP four times as wide, and the final norm."""
    size, weights = width // heads, {"ln_final.w": torch.ones(width), "ln_final.b": torch.zeros(width)}
    for number in range(blocks):
        shapes: dict[str, tuple[int, ...]] = {f"attn.W_{part}": (heads, width, size) for part in "QKV"}
        shapes |= {"attn.W_O": (heads, size, width), "mlp.W_in": (width, 4 * width), "mlp.W_out": (4 * width, width)}
        block = {
            "ln1.w": torch.ones(width),
            "ln2.w": torch.ones(width),
            "ln1.b": torch.zeros(width),
            "ln2.b": torch.zeros(width),
        }
        for name, shape in shapes.items():
            gain = 0.3 / blocks**0.5 if name.endswith(("W_O", "W_out")) else 1.0
            block[name] = torch.randn(shape, generator=generator) * gain / width**0.5
            block[name.replace("W_", "b_")] = torch.zeros((heads, size) if name[-1] in "QKV" else shape[-1])
        weights |= {f"blocks.{number}.{name}": tensor for name, tensor in block.items()}
    return weights


@dataclass(frozen=True)
class Run:
    steps: int
    rate: float
    seed: int
    checkpoint: Path | None  # where the state is kept until the run ends
    about: str  # everything else that decides the run; a checkpoint of another run is not resumed
    progress: bool = False
    observe: Callable[[int, Weights], None] = lambda step, weights: None  # before the first step, and after each


def optimise(weights: Weights, loss: Callable[[Weights, np.random.Generator], Tensor], run: Run) -> Weights:
    """Muon on the blocks' matrices and Adam on the rest. Each step draws its data from its own seed."""
    identity = f"{run.steps} {run.rate} {run.seed} {run.about}"
    state: dict[str, Any] = {"format": FORMAT, "version": VERSION, "run": identity, "step": 0, "weights": weights}
    state |= {moment: {name: torch.zeros_like(t) for name, t in weights.items()} for moment in ("mean", "square")}
    if run.checkpoint is not None and run.checkpoint.exists():
        with naming(run.checkpoint):
            state = read_torch_file(run.checkpoint)
            if not isinstance(state, dict) or (state.get("format"), state.get("run")) != (FORMAT, identity):
                raise Error("this checkpoint is of a run with other settings; remove it, or choose another --out")
    weights, saved = {name: t.requires_grad_() for name, t in state["weights"].items()}, time.monotonic()
    with (
        progress_bar("training", run.steps, "step", run.progress, initial=state["step"], leave=True) as bar,
        deferred_interrupt() as asked,
    ):
        run.observe(state["step"], weights)
        while state["step"] < run.steps:
            value = loss(weights, np.random.default_rng([run.seed, state["step"]]))
            gradients = dict(zip(weights, torch.autograd.grad(value, list(weights.values()))))
            state["step"] += 1
            _update(state, gradients, run.rate * min(state["step"] / 50, 1, 2 * (1 - (state["step"] - 1) / run.steps)))
            bar.set_postfix_str(f"gap to optimum {value.item():.4f}", refresh=False)
            bar.update()
            run.observe(state["step"], weights)
            if run.checkpoint is not None and (asked.is_set() or time.monotonic() - saved > SAVE_SECONDS):
                save_dictionary(state, run.checkpoint)
                saved = time.monotonic()
            if asked.is_set():
                raise KeyboardInterrupt
    return {name: tensor.detach() for name, tensor in weights.items()}


@torch.no_grad()
def _update(state: Mapping[str, Any], gradients: Weights, rate: float) -> None:
    scale = 1 / max(float(torch.linalg.vector_norm(torch.stack([g.norm() for g in gradients.values()]))), 1)
    for name, gradient in gradients.items():
        weight, mean, square = (state[part][name] for part in ("weights", "mean", "square"))
        mean.lerp_(gradient.mul_(scale), 0.1)
        if name.startswith("blocks.") and ".W_" in name:
            ahead = gradient.lerp_(mean, 0.9)
            by_head = name[-1] in "QKV"
            matrix = ahead.transpose(0, 1).flatten(1) if by_head else ahead.flatten(0, -2)
            step = _orthogonalised(matrix) * 0.2 * math.sqrt(max(matrix.shape))
            step = step.unflatten(1, (len(ahead), -1)).transpose(0, 1) if by_head else step.reshape(weight.shape)
            weight.mul_(1 - 0.03 * rate).sub_(step, alpha=rate)
        else:
            square.lerp_(gradient.square(), 0.02)
            weight.addcdiv_(mean, (square / (1 - 0.98 ** state["step"])).sqrt_().add_(1e-10), value=-rate)


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Newton-Schulz steps that bring every singular value near 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    x = matrix / (matrix.norm() + 1e-20)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
