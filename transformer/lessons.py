"""Training a small transformer on an automaton, with fresh samples at every step."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.machine import Automaton
from cachestate.automata.moore import DEAD, REJECT
from cachestate.automata.paths import choose, label_numbers, live_states, states_along
from cachestate.base.arrays import IntArray
from cachestate.base.errors import Error, LimitError
from cachestate.transformer.config import Config, vocabulary
from cachestate.transformer.model import Transformer
from cachestate.transformer.network import Network
from cachestate.transformer.training import Run, Weights, initial_blocks, optimise

OBJECTIVES = ("next", "labels")
MAX_BYTES = 4e9
TEST_WORDS = 2048


@dataclass(frozen=True, kw_only=True)
class Settings:
    objective: str | None = None  # by default "next" if the automaton has emissions, else "labels"
    max_length: int = 23
    blocks: int = 2
    width: int = 48
    heads: int = 4
    steps: int = 3000
    batch: int = 64
    rate: float = 0.01
    seed: int = 0

    def __post_init__(self) -> None:
        if self.objective not in (None, *OBJECTIVES):
            raise Error(f"--objective must be {' or '.join(OBJECTIVES)}")
        for name, least in dict(max_length=1, blocks=1, width=1, heads=1, steps=0, batch=1, seed=0).items():
            if not isinstance(value := getattr(self, name), int) or value < least:
                raise Error(f"--{name.replace('_', '-')} must be a whole number of at least {least}")
        if self.width % self.heads or not 0 < self.rate <= 1:
            raise Error("--width must be a multiple of --heads, and --rate must lie above 0 and at most at 1")
        tokens = self.batch * self.max_length
        needed = self.blocks * (400 * self.width**2 + tokens * (200 * self.width + 16 * self.heads * self.max_length))
        if needed > MAX_BYTES:
            raise LimitError(
                f"training at this size needs about {needed / 1e9:.0f} GB (limit {MAX_BYTES / 1e9:.0f} GB)"
            )


class Lesson:
    """What is drawn, and what the model should say. The target is the whole distribution of the next symbol:
    that is the usual loss in expectation, without the noise of one sample."""

    def __init__(self, automaton: Automaton, settings: Settings) -> None:
        objective = settings.objective or ("next" if automaton.emissions else "labels")
        self.automaton, self.settings = automaton, replace(settings, objective=objective)
        self.delta = np.array(automaton.delta)
        if objective == "next":
            self.outputs = tuple(automaton.alphabet)
            self.targets = self.draws = self._emissions()
        else:
            self.outputs = tuple(sorted({label for label in automaton.labels if label is not None}))
            self.targets = 1.0 * (label_numbers(automaton, self.outputs)[:, None] == np.arange(len(self.outputs)))
            live = live_states(automaton, REJECT if automaton.is_dfa else DEAD)
            self.draws = np.where(live[self.delta], 1.0, 1 / settings.max_length)  # or most words would die at once
        self.config = Config(
            vocab=tuple(vocabulary(automaton.alphabet)), outputs=self.outputs, prompt=(0,),
            alphabet=tuple(range(1, len(automaton.alphabet) + 1)), empty_word=None not in automaton.labels,
            act_fn="gelu", normalization_type="LN",
        )  # fmt: skip

    def _emissions(self) -> np.ndarray:
        emissions = self.automaton.emissions or {}
        for label in self.automaton.labels:
            if label not in emissions:
                raise Error(
                    f"the automaton has no emissions for the label {label!r}; add them, or give --objective labels"
                )
        table = np.array([emissions[label or ""] for label in self.automaton.labels], float)
        return table / table.sum(1, keepdims=True)

    def draw(self, count: int, rng: np.random.Generator) -> IntArray:
        words, state = np.empty((count, self.settings.max_length), np.int32), np.full(count, self.automaton.start)
        for position in range(self.settings.max_length):
            words[:, position] = choose(self.draws[state], rng)
            state = self.delta[state, words[:, position]]
        return words

    def losses(self, weights: Weights, words: IntArray) -> tuple[Tensor, Tensor]:
        """The model's cross-entropy in nats for each symbol, and the least that any model can have."""
        targets = torch.from_numpy(self.targets[states_along(self.automaton, words)]).float()
        tokens = torch.from_numpy(np.pad(words + 1, [(0, 0), (1, 0)])).long()
        logits = Network.from_weights(self.config, weights, torch.float32)(tokens)
        return -(targets * logits.log_softmax(-1)).sum(-1).mean(), -torch.xlogy(targets, targets).sum(-1).mean()

    def initial(self) -> Weights:
        settings, generator = self.settings, torch.Generator().manual_seed(self.settings.seed)
        shapes = {"embed.W_E": len(self.automaton.alphabet) + 1, "pos_embed.W_pos": settings.max_length + 1}
        weights = {name: 0.5 * torch.randn(rows, settings.width, generator=generator) for name, rows in shapes.items()}
        weights["unembed.W_U"] = 0.02 * torch.randn(settings.width, len(self.outputs), generator=generator)
        weights["unembed.b_U"] = torch.full([len(self.outputs)], float(len(self.outputs) == 1))  # read by its sign
        return weights | initial_blocks(settings.blocks, settings.width, settings.heads, generator)

    def teach(
        self,
        checkpoint: Path | None = None,
        progress: bool = False,
        observe: Callable[[int, Weights], None] = Run.observe,
    ) -> Transformer:
        def gap(weights: Weights, rng: np.random.Generator) -> Tensor:
            return torch.sub(*self.losses(weights, self.draw(self.settings.batch, rng)))

        about = f"{self.settings} {self.automaton.alphabet} {self.automaton.delta} {self.targets.tolist()}"
        run = Run(self.settings.steps, self.settings.rate, self.settings.seed, checkpoint, about, progress, observe)
        return Transformer(self.config, optimise(self.initial(), gap, run))

    def test(self, model: Transformer) -> tuple[float, float]:
        """The loss on fresh words, and the optimum on the same words."""
        batches = max(TEST_WORDS // self.settings.batch, 1)
        rng = np.random.default_rng([self.settings.seed, self.settings.steps, 1])
        loss, optimum = np.mean(
            [self.losses(model.weights, self.draw(self.settings.batch, rng)) for _ in range(batches)], 0
        )
        return float(loss), float(optimum)
