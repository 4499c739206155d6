"""A seeded training loop that can be stopped and resumed, for any loss over our blocks."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cachestate.models.checkpoints.pickles import read_torch_file
from cachestate.models.optimisers import Optimisers, Weights
from cachestate.models.transformer import save_dictionary
from cachestate.util.errors import Error
from cachestate.util.files import naming
from cachestate.util.interrupts import deferred_interrupt
from cachestate.util.progress import progress_bar

FORMAT, VERSION = "cachestate-training", 1
SAVE_SECONDS = 20
WARM_UP = 50  # steps; the rate also falls to 0 over the second half of a run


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
class TrainingLoop:
    steps: int
    rate: float
    seed: int
    checkpoint: Path | None  # where the state is kept until the run ends
    about: str  # everything else that decides the run; a checkpoint of another run is not resumed
    progress: bool = False
    observe: Callable[[int, Weights], None] = lambda step, weights: None  # before the first step, and after each


def optimise(weights: Weights, loss: Callable[[Weights, np.random.Generator], Tensor], run: TrainingLoop) -> Weights:
    """Each step draws its data from its own seed."""
    identity = f"{run.steps} {run.rate} {run.seed} {run.about}"
    state: dict[str, Any] = {"format": FORMAT, "version": VERSION, "run": identity, "step": 0, "weights": weights}
    state |= {moment: {name: torch.zeros_like(t) for name, t in weights.items()} for moment in ("mean", "square")}
    if run.checkpoint is not None and run.checkpoint.exists():
        with naming(run.checkpoint):
            state = read_torch_file(run.checkpoint)
            if not isinstance(state, dict) or (state.get("format"), state.get("run")) != (FORMAT, identity):
                raise Error("this checkpoint is of a run with other settings; remove it, or choose another file")
    optimisers, saved = Optimisers(state), time.monotonic()
    with (
        progress_bar("training", run.steps, "step", run.progress, initial=optimisers.step, leave=True) as bar,
        deferred_interrupt() as asked,
    ):
        run.observe(optimisers.step, optimisers.weights)
        while (step := optimisers.step) < run.steps:
            value = loss(optimisers.weights, np.random.default_rng([run.seed, step]))
            optimisers.descend(value, run.rate * min((step + 1) / WARM_UP, 1, 2 * (1 - step / run.steps)))
            bar.set_postfix_str(f"gap to optimum {value.item():.4f}", refresh=False)
            bar.update()
            run.observe(optimisers.step, optimisers.weights)
            if run.checkpoint is not None and (asked.is_set() or time.monotonic() - saved > SAVE_SECONDS):
                save_dictionary(state | optimisers.stored, run.checkpoint)
                saved = time.monotonic()
            if asked.is_set():
                raise KeyboardInterrupt
    return optimisers.stored["weights"]
