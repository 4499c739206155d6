"""A seeded training loop that can be interrupted and resumed, for any loss on a transformer's weights."""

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
from cachestate.util.files import errors_prefixed_with
from cachestate.util.interrupts import deferred_interrupt
from cachestate.util.progress import progress_bar

# These identify a checkpoint file. Version 1 has the same keys, but its training data had no words that were chosen to
# be hard, such as long repetitions of a symbol. A caller that resumes it must leave those out too.
FORMAT, VERSION = "cachestate-training", 2
SAVE_SECONDS = 20  # between writes of the checkpoint
WARM_UP_STEPS = 50  # the learning rate rises linearly over these, and falls to 0 over the second half of a run


def initial_blocks(blocks: int, width: int, heads: int, generator: torch.Generator) -> Weights:
    """Return initial weights for pre-norm blocks, whose MLPs have 4 * `width` neurons, and for the final norm.

    They are named as in TransformerLens.
    """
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
    """The settings of one call of `optimise`."""

    steps: int
    rate: float  # the peak learning rate
    seed: int
    checkpoint: Path | None  # the file in which weights and optimiser state are saved, for resuming
    description: str  # everything else that determines the run; a checkpoint of a different run is refused
    progress: bool = False  # whether to show a progress bar
    # Called with the number of steps done and the weights, before the first step and after each one.
    observe: Callable[[int, Weights], None] = lambda step, weights: None
    # The progress bar's names for the run and for its loss. The default suits a loss minus its least possible value.
    names: tuple[str, str] = "training", "gap to optimum"
    saves_last_step: bool = False  # whether the checkpoint is also written when the run has finished


def stored_version(checkpoint: Path | None) -> int:
    """Return the format version of the checkpoint, or the present one if there is no such file."""
    if checkpoint is None or not checkpoint.exists():
        return VERSION
    with errors_prefixed_with(checkpoint):
        state = read_torch_file(checkpoint)
    return state.get("version", VERSION) if isinstance(state, dict) else VERSION


def optimise(weights: Weights, loss: Callable[[Weights, np.random.Generator], Tensor], run: TrainingLoop) -> Weights:
    """Minimise the loss, starting from `weights` or from the run's checkpoint, and return the final weights.

    `loss` gets the weights and a generator that is seeded for that step alone, so a resumed run draws the same data.
    The checkpoint is written every `SAVE_SECONDS`, and on Ctrl-C before `KeyboardInterrupt` is raised.
    """
    identity = f"{run.steps} {run.rate} {run.seed} {run.description}"
    state: dict[str, Any] = {"format": FORMAT, "version": VERSION, "run": identity, "step": 0, "weights": weights}
    # The optimisers' running averages of the gradient and of its square.
    state |= {moment: {name: torch.zeros_like(t) for name, t in weights.items()} for moment in ("mean", "square")}
    if run.checkpoint is not None and run.checkpoint.exists():
        with errors_prefixed_with(run.checkpoint):
            state = read_torch_file(run.checkpoint)
            if not isinstance(state, dict) or (state.get("format"), state.get("run")) != (FORMAT, identity):
                raise Error("this checkpoint is of a run with other settings; remove it, or choose another file")
    # `Optimisers` applies Muon and Adam. `descend` takes one step, and `stored` has `state`'s updated entries.
    optimisers, saved = Optimisers(state), time.monotonic()
    with (
        progress_bar(run.names[0], run.steps, "step", run.progress, initial=optimisers.step, leave=True) as bar,
        deferred_interrupt() as interrupted,
    ):
        run.observe(optimisers.step, optimisers.weights)
        while (step := optimisers.step) < run.steps:
            value = loss(optimisers.weights, np.random.default_rng([run.seed, step]))
            optimisers.descend(value, run.rate * min((step + 1) / WARM_UP_STEPS, 1, 2 * (1 - step / run.steps)))
            bar.set_postfix_str(f"{run.names[1]} {value.item():.4f}", refresh=False)
            bar.update()
            run.observe(optimisers.step, optimisers.weights)
            is_due = time.monotonic() - saved > SAVE_SECONDS or (run.saves_last_step and optimisers.step == run.steps)
            if run.checkpoint is not None and (interrupted.is_set() or is_due):
                save_dictionary(state | optimisers.stored, run.checkpoint)
                saved = time.monotonic()
            if interrupted.is_set():
                raise KeyboardInterrupt
    return optimisers.stored["weights"]
