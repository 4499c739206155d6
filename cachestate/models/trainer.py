"""Train a small transformer on an automaton or a stochastic process, with fresh samples at every step.

The *teacher* defines the data. It is an `Automaton`, whose states have *labels* (outputs) and may have next-symbol
probabilities (`emissions`); or a `Weighted` automaton, such as a hidden Markov model, which has only probabilities; or
a `World`, such as a game, which is given by a step function and may have labels. Words are sampled from a `Process`,
which gives the next symbol's probabilities after any prefix. For the three kinds of teacher, that is a `Pdfa`
(probabilistic deterministic automaton), a `BeliefFilter` (the forward algorithm), or `RandomPlay` (random legal moves).
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.automata.machine import Automaton, Weighted
from cachestate.automata.moore import DEAD, REJECT
from cachestate.automata.paths import label_numbers, live_states
from cachestate.automata.processes.process import Pdfa, Process, probabilities_along, process_states
from cachestate.automata.processes.weighted import BeliefFilter
from cachestate.automata.viterbi import Moves
from cachestate.automata.words import random_walks, random_words, words_with_runs
from cachestate.automata.worlds.random_play import RandomPlay
from cachestate.automata.worlds.rules import rules_of, world_automaton
from cachestate.automata.worlds.world import World
from cachestate.models.config import Config, vocabulary
from cachestate.models.network import Network
from cachestate.models.training_loop import TrainingLoop, Weights, initial_blocks, optimise, stored_version
from cachestate.models.transformer import Transformer
from cachestate.util.arrays import FloatArray, IntArray, ints
from cachestate.util.errors import Error, LimitError

OBJECTIVES = ("next", "labels")
# Each choice of position encoding, with its name in a model's config.
POSITION_ENCODINGS = {"learned": "standard", "none": "none", "alibi": "alibi", "rotary": "rotary"}
MAX_BYTES = 4e9  # the limit on the estimated memory of a training run
TEST_WORDS = 2048  # in `Trainer.test`
PROBE = "probe.W"  # [width, token] the weights of the auxiliary loss, which are trained but are no part of the model
DESCRIBING_WORDS = 16  # the number of seeded words that serve as a world's fingerprint in a checkpoint


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of a training run. They are validated when they are made.

    Attributes:
        objective: Predict the "next" symbol or the states' "labels". The default is "next" if there are probabilities
            or no labels. In a world, each legal move is equally likely to come next.
        max_length: The number of symbols in a training word.
        blocks: The number of transformer blocks.
        width: The width of the residual stream.
        heads: The number of attention heads in a block.
        position_encoding: "learned", "none", "alibi" or "rotary". With all but the first, the model takes any length.
        auxiliary_loss: Whether a linear probe on the first block's output is also trained to give the previous token.
            That makes a previous-token head form, which some languages need and their labels alone rarely teach. It
            has no effect on a model with one block, or with no position encoding.
        steps: The number of optimiser steps.
        batch: The number of words in a step.
        rate: The peak learning rate.
        seed: The seed for the initial weights and the words.
    """

    objective: str | None = None
    max_length: int = 23
    blocks: int = 2
    width: int = 48
    heads: int = 4
    position_encoding: str = field(default="learned", repr=False)  # see `Trainer.fit` for why these are not in the repr
    auxiliary_loss: bool = field(default=False, repr=False)
    steps: int = 3000
    batch: int = 64
    rate: float = 0.01
    seed: int = 0

    def __post_init__(self) -> None:
        if self.objective not in (None, *OBJECTIVES):
            raise Error(f"`objective=` must be {' or '.join(OBJECTIVES)}")
        if self.position_encoding not in [*POSITION_ENCODINGS]:
            raise Error(f"`position_encoding=` must be one of {', '.join(POSITION_ENCODINGS)}")
        for name, minimum in dict(max_length=1, blocks=1, width=1, heads=1, steps=0, batch=1, seed=0).items():
            if not isinstance(value := getattr(self, name), int) or value < minimum:
                raise Error(f"`{name}=` must be a whole number of at least {minimum}")
        if self.width % self.heads or not isinstance(self.rate, int | float) or not 0 < self.rate <= 1:
            raise Error("`width=` must be a multiple of `heads=`, and `rate=` must lie above 0 and at most at 1")
        tokens = self.batch * self.max_length
        # A rough count of bytes: weights with their optimiser state, activations, and attention scores.
        needed = self.blocks * (400 * self.width**2 + tokens * (200 * self.width + 16 * self.heads * self.max_length))
        if needed > MAX_BYTES:
            raise LimitError(
                f"training at this size needs about {needed / 1e9:.0f} GB (limit {MAX_BYTES / 1e9:.0f} GB)"
            )


def _without_illegal_words(automaton: Automaton) -> Automaton:
    """Remove the label of the state to which illegal moves lead (`missing`), so that no answer is taught there."""
    labels = [None if state == automaton.missing else label for state, label in enumerate(automaton.labels)]
    return replace(automaton, labels=labels)


class Trainer:
    """Samples training words from an automaton or a process, and trains a transformer on them.

    The objective is to predict either the next symbol or the automaton's label, at every position. For the next symbol,
    the target is its whole true distribution. That gives the usual loss in expectation, without the noise of one
    sample.
    """

    def __init__(self, teacher: Automaton | Weighted | World, settings: Settings) -> None:
        if isinstance(teacher, World) and teacher.label is not None and settings.objective != "next":
            # The string begins the error message for a world that is too large to become an automaton.
            teacher = _without_illegal_words(world_automaton(teacher, 'training on labels, unlike `objective="next"`,'))
        has_probabilities = not isinstance(teacher, Automaton) or teacher.emissions
        objective = settings.objective or ("next" if has_probabilities else "labels")
        if objective != "next" and not isinstance(teacher, Automaton):
            kind = "a process" if isinstance(teacher, Weighted) else "this world"
            raise Error(f'{kind} has no labels, so it takes only `objective="next"`')
        self.settings, self.alphabet = replace(settings, objective=objective), tuple(map(str, teacher.alphabet))
        self.outputs = self.alphabet  # the names of the logits
        self.source: Process  # samples the training words
        self.targets: FloatArray | None = None  # [state, output]; None for the source's next-symbol probabilities
        self.moves: Moves | None = None  # the automaton's transitions, if its labels are the targets
        # `description` is set to a text that identifies the teacher, so that only the same run resumes a checkpoint.
        if isinstance(teacher, Weighted):
            self.source, self.description = (
                BeliefFilter(teacher),
                f"{teacher.initial.tolist()} {teacher.matrices.tolist()}",
            )
        elif isinstance(teacher, World):
            self.source = RandomPlay(rules_of(teacher))
            self.alphabet = self.outputs = tuple(self.source.alphabet)  # the world's symbols, and one that ends a game
            # The rules cannot be written out, so some words that they allow stand for them.
            self.description = str(self.draw(DESCRIBING_WORDS, np.random.default_rng(0)).tolist())
        else:
            self.source = self._next_symbol_source(teacher) if objective == "next" else self._label_source(teacher)
            targets = self.source.emissions if self.targets is None else self.targets
            self.description = f"{teacher.delta} {targets.tolist()}"
        # Whether the empty word has a target.
        has_empty_word = not isinstance(teacher, Automaton) or teacher.labels[teacher.start] is not None
        # The model's tokens are a start token, which is the prompt before every word, and then the symbols.
        self.config = Config(
            vocab=tuple(vocabulary(self.alphabet)), outputs=self.outputs, prompt=(0,),
            alphabet=tuple(range(1, len(teacher.alphabet) + 1)), empty_word=has_empty_word,
            act_fn="gelu", normalization_type="LN",
            positional_embedding_type=POSITION_ENCODINGS[settings.position_encoding],
        )  # fmt: skip

    def _next_symbol_source(self, automaton: Automaton) -> Pdfa:
        """Return the automaton as a probabilistic automaton, which needs it to have emission probabilities."""
        try:
            return Pdfa.of(automaton)
        except Error as error:
            raise Error(f'{error}; add them, or give `objective="labels"`') from error

    def _label_source(self, automaton: Automaton) -> Pdfa:
        """Set the outputs and targets to the automaton's labels, and return a process that samples words.

        The process favours symbols that lead to a *live* state: any state but a sink that has no label, or whose label
        is `REJECT` (in a DFA) or `DEAD` (in any other automaton, where it marks forbidden words).
        """
        self.outputs = tuple(sorted({label for label in automaton.labels if label is not None}))
        self.targets = 1.0 * (label_numbers(automaton.labels, self.outputs)[:, None] == np.arange(len(self.outputs)))
        delta, live = np.array(automaton.delta), live_states(automaton, REJECT if automaton.is_dfa else DEAD)
        odds = np.where(live[delta], 1.0, 1 / self.settings.max_length)  # else most words would soon be in the sink
        self.moves = Moves(ints(delta), automaton.start, live_states(automaton, DEAD))
        return Pdfa(self.alphabet, delta, automaton.start, odds)

    def draw(self, count: int, rng: np.random.Generator, varies: bool = True) -> IntArray:
        """Sample words [word, position] of the training length.

        They come from the process, unless the targets are labels and `varies` is set. Then most are of the kinds on
        which a model would otherwise fail. Half of all words stay long in a few of the automaton's states. A third have
        long repetitions or skewed symbol frequencies, except that a symbol that would enter a rejecting sink is
        redrawn.
        """
        source, symbols, length = self.source, len(self.alphabet), self.settings.max_length
        varied = lingering = np.zeros((0, length), np.int32)
        if varies and self.moves is not None:
            lingering = self.moves.made_live(self.moves.lingering_walks(count // 2, length, rng), rng)
            varied = np.concatenate(
                [draw(symbols, count // 6, length, rng) for draw in (random_words, words_with_runs)]
            )

        def weights(states: np.ndarray, position: int) -> FloatArray:
            odds = source.probabilities(states)
            wanted = odds[: len(varied)] * np.eye(symbols)[varied[:, position]] if len(varied) else odds[:0]
            is_live = wanted.max(1, keepdims=True) == odds[: len(varied)].max(1, keepdims=True)
            return np.concatenate([np.where(is_live, wanted, odds[: len(varied)]), odds[len(varied) :]])

        walks = random_walks(source.start_states(count - len(lingering)), source.step, weights, length, rng)
        return np.concatenate([walks, lingering])

    def target_distributions(self, words: IntArray) -> FloatArray:
        """Return the target distribution [word, length + 1, output] after every prefix of the words."""
        if self.targets is None:
            return probabilities_along(self.source, words)
        return self.targets[process_states(self.source, words)]

    def losses(self, weights: Weights, words: IntArray) -> tuple[Tensor, Tensor]:
        """Return the model's cross-entropy in nats per position, and the targets' entropy, which is its minimum.

        If the weights include the `PROBE`, its cross-entropy is added to the model's.
        """
        targets = torch.from_numpy(self.target_distributions(words)).float()
        tokens = torch.from_numpy(np.pad(words + 1, [(0, 0), (1, 0)])).long()  # token 0 is the start token
        network, residuals = Network.from_weights(self.config, weights, torch.float32), list[Tensor]()
        logits = network.unembed(network.run(tokens, residuals=residuals)[0])
        loss = -(targets * logits.log_softmax(-1)).sum(-1).mean()
        if PROBE in weights:
            probed = F.layer_norm(residuals[1][:, 1:], [self.settings.width]) @ weights[PROBE]
            loss = loss + F.cross_entropy(probed.mT, tokens[:, :-1])
        return loss, -torch.xlogy(targets, targets).sum(-1).mean()

    def initial(self) -> Weights:
        """Return the seeded initial weights."""
        settings, generator = self.settings, torch.Generator().manual_seed(self.settings.seed)
        shapes = {"embed.W_E": len(self.alphabet) + 1}
        if settings.position_encoding == "learned":
            shapes["pos_embed.W_pos"] = settings.max_length + 1
        weights = {name: 0.5 * torch.randn(rows, settings.width, generator=generator) for name, rows in shapes.items()}
        weights["unembed.W_U"] = 0.02 * torch.randn(settings.width, len(self.outputs), generator=generator)
        # A lone logit gets no gradient from the softmax. It is later read by its sign, so it starts positive.
        weights["unembed.b_U"] = torch.full([len(self.outputs)], float(len(self.outputs) == 1))
        if settings.auxiliary_loss and settings.blocks > 1 and settings.position_encoding != "none":
            weights[PROBE] = torch.zeros(settings.width, len(self.alphabet) + 1)
        return weights | initial_blocks(settings.blocks, settings.width, settings.heads, generator)

    def model(self, weights: Weights) -> Transformer:
        """Return the transformer that has these weights."""
        return Transformer(self.config, {name: tensor for name, tensor in weights.items() if name != PROBE})

    @torch.inference_mode(False)
    @torch.enable_grad()  # whatever mode the caller has left torch in
    def fit(
        self,
        checkpoint: Path | None = None,
        progress: bool = False,
        observe: Callable[[int, Weights], None] = TrainingLoop.observe,
        saves_last_step: bool = False,
    ) -> Transformer:
        """Train a model and return it.

        Args:
            checkpoint: A file in which the run keeps its state, and from which it resumes.
            progress: Whether to show a progress bar.
            observe: A function that gets the step number and the weights, before the first step and after each. The
                default does nothing.
            saves_last_step: Whether the checkpoint is also written when the run has finished.
        """
        varies = stored_version(checkpoint) > 1  # a checkpoint of format 1 is resumed without the varied words

        def excess_loss(weights: Weights, rng: np.random.Generator) -> Tensor:
            return torch.sub(*self.losses(weights, self.draw(self.settings.batch, rng, varies)))

        # The text that identifies the run in a checkpoint. It must match existing checkpoints, so `position_encoding`
        # and `auxiliary_loss` appear only if they differ from their defaults.
        description = f"{self.settings} {self.alphabet} {self.description}"
        description += f" {self.settings.position_encoding}" * (self.settings.position_encoding != "learned")
        description += " auxiliary loss" * self.settings.auxiliary_loss
        course = self.settings.steps, self.settings.rate, self.settings.seed
        run = TrainingLoop(*course, checkpoint, description, progress, observe, saves_last_step=saves_last_step)
        return self.model(optimise(self.initial(), excess_loss, run))

    def test(self, model: Transformer) -> tuple[float, float]:
        """Return the model's loss on fresh words, and the least possible loss on the same words."""
        batches = max(TEST_WORDS // self.settings.batch, 1)
        rng = np.random.default_rng([self.settings.seed, self.settings.steps, 1])
        loss, optimum = np.mean(
            [self.losses(model.weights, self.draw(self.settings.batch, rng)) for _ in range(batches)], 0
        )
        return float(loss), float(optimum)
