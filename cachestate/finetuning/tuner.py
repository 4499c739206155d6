"""Rounds of adversarial fine-tuning: training on the hardest words, which are searched for between steps.

The aim is a model that can be proved to give an automaton's labels. The proof bounds each word's *margin*, the gap in
logits between its label and a wrong one. Those bounds are tight if the *spread* is small: the distance of the heads'
outputs from their mean over words with the same state and last symbols. A hard word has a low margin or a big spread.

A pool holds hard words, and each is replaced by a mutated copy or another word if that is harder. A batch mixes the
hardest of them with new words, and with *suspects*: counterexamples, and words on which an attempted proof was weakest.

The *task* says how a word becomes tokens, and `moves` has the automaton's transitions. A *live* word is one that never
enters its rejecting sink, and only those are drawn. *Work* is in units of about one multiplication.
"""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.words import random_words, words_with_runs
from cachestate.finetuning.objective import MARGIN, Objective
from cachestate.finetuning.parameters import Parameters
from cachestate.models.config import Config
from cachestate.models.network import Network
from cachestate.models.optimisers import Weights
from cachestate.models.training_loop import TrainingLoop, optimise
from cachestate.tasks.conditions import Conditions
from cachestate.tasks.task import Task
from cachestate.util.arrays import IntArray, ints
from cachestate.util.budget import Budget, OutOfTime
from cachestate.util.interrupts import INTERRUPT_REQUESTED
from cachestate.verification.search.mutation import Mutator

BATCH_TOKENS, MIN_BATCH = 1500, 8  # small batches and many steps learn fastest on a processor
POOL, SEARCH_EVERY = 48, 2  # the number of hard words, and of steps between their updates
HARD_SHARE, SHIFTED_SHARE = 0.35, 0.3  # of a batch, for hard words and for suspects; the rest are new words
UNMOVED_SHARE = 0.25  # of the suspects that are drawn, which stay at their own positions
MAX_SUSPECTS, NEW_SUSPECTS = 512, 2  # the latest are kept, and each search adds at most so many mislabelled words
SAMPLE, SAMPLE_TOKENS = 256, 40_000  # the most words, and tokens, on which mean outputs and error rates are measured
# Measured memory. A token takes so many floats for each coordinate of the residual stream, neuron and output; in
# training it does so in every block. A weight has copies for the best and the original model, and for the optimiser.
FLOATS_PER_WIDTH, FLOATS_PER_NEURON, FLOATS_PER_OUTPUT, BYTES_PER_WEIGHT = 16, 4, 10, 70
# A proof needs no error at all. That is out of reach if after a round more than `OFTEN_WRONG` of the labels are wrong,
# and more than `STALLED` times as many as before it.
OFTEN_WRONG, STALLED = 0.02, 0.5
# The peak learning rate. Removing a rare flaw takes small steps, and shrinking only the spread takes large ones.
RATE_IF_WRONG, RATE_IF_RIGHT = 4e-3, 1e-2
# The penalty is the spread's weight in the loss. It is multiplied by `PENALTY_STEP` in each search that finds no low
# margin, and divided by it in the others.
FIRST_PENALTY, PENALTY_RANGE, PENALTY_STEP = 0.3, (0.05, 8.0), 1.03
# If all lengths are to be proved, each step also has long words.
MAX_LONG = 12_000  # symbols; by then a head with ALiBi hardly attends to the start
MAX_LONG_IF_DEEP = 300  # for several blocks, whose attention takes time that is quadratic in the length
LONG_TOKENS, LONG_SCORED = 6000, 12  # the tokens in one step's long words, and how many last positions enter the loss
LONG_SUSPECT_SHARE = 0.25  # of the steps, whose long words include a suspect; the others try new lengths
# The measured work for a step, a token and an attention score. A token also costs one unit for each weight.
WORK_PER_STEP, WORK_PER_TOKEN, WORK_PER_SCORE = 1.2e8, 1.5e4, 45


class Diverged(Exception):
    """The loss is no longer a finite number."""


class FineTuner:
    """Fine-tunes `parameters` until the logits meet `conditions`, the inequalities that each state's label demands."""

    def __init__(
        self, parameters: Parameters, config: Config, task: Task, conditions: Conditions, memory: float
    ) -> None:
        """`memory` is in bytes, and limits the passes without gradients. Training itself takes `needed_bytes`."""
        self.parameters, self.config, self.task, self.moves = parameters, config, task, conditions.moves
        self.length, self.batch = task.max_length, max(BATCH_TOKENS // task.max_length, MIN_BATCH)
        original = self.network(parameters.initial)
        weights, heads = sum(part.weight.numel() for part in original.maps), sum(b.heads for b in original.blocks)
        neurons = max((len(block.up.bias) for block in original.blocks), default=0)
        block_floats = FLOATS_PER_WIDTH * original.tokens.shape[1] + FLOATS_PER_NEURON * neurons
        # The bytes that one word takes in one block, and in the logits.
        in_block, in_logits = (
            4 * self.length * floats for floats in (block_floats, FLOATS_PER_OUTPUT * len(task.outputs))
        )
        self.needed_bytes = BYTES_PER_WEIGHT * weights + self.batch * (len(original.blocks) * in_block + in_logits)
        count = int(np.clip(min(SAMPLE_TOKENS / self.length, memory / 2 / in_logits), MIN_BATCH, SAMPLE))
        self.sample = self.new_words(count, self.length, np.random.default_rng(0))
        words_at_once = max(int(memory / 2 / (in_block + in_logits)), 1)
        self.objective = Objective(task, conditions, original, self.sample, words_at_once)
        has_long_words = task.scope.limit == math.inf and not all(block.window for block in original.blocks)
        self.longest = has_long_words * (MAX_LONG if len(original.blocks) == 1 else MAX_LONG_IF_DEEP)
        # A token costs about three times as much in training as in the search, which needs no gradients.
        tokens = self.length * (3 * self.batch + 2 * POOL / SEARCH_EVERY) + has_long_words * LONG_TOKENS
        self.step_work = WORK_PER_STEP + tokens * (WORK_PER_TOKEN + weights + WORK_PER_SCORE * heads * self.length)

    def network(self, tensors: Weights) -> Network:
        """Return the network with those values of the parameters, and with the task's outputs."""
        network = Network.from_weights(self.config, self.parameters.weights(tensors), torch.float32)
        return network.with_outputs(self.task.output_ids)

    def new_words(self, count: int, length: int, rng: np.random.Generator) -> IntArray:
        """Draw live words [word, position]: uniform or skewed, made of a few long runs, or staying long in states."""
        symbols, third = len(self.task.alphabet), count // 3
        words = (
            random_words(symbols, third, length, rng),
            words_with_runs(symbols, count - 2 * third, length, rng),
            self.moves.lingering_walks(third, length, rng),
        )
        return self.moves.made_live(rng.permutation(np.concatenate(words)), rng)

    @torch.no_grad()
    def has_stalled(self, before: Weights, after: Weights) -> bool:
        """Return whether the model is often wrong with the values `after`, and hardly less often than `before`."""
        scores = (self.objective.scores_in_batches(self.network(tensors), self.sample) for tensors in (before, after))
        old, new = (float((self.objective.margins(one) < 0).float().mean()) for one in scores)
        return new > max(OFTEN_WRONG, STALLED * old)

    @torch.inference_mode(False)
    @torch.enable_grad()  # whatever mode the caller has left torch in
    def run_round(
        self,
        tensors: Weights,
        number: int,
        rate: float,
        steps: int,
        suspects: Sequence[Sequence[int]],
        seed: int,
        budget: Budget,
    ) -> tuple[Weights, int, bool, list[list[int]]]:
        """Train from those values, for so many steps or until the budget's time ends.

        Returns:
            The new values, the steps that were taken, whether the last search found no wrong word, and the wrong words
            that earlier ones found.

        Raises:
            Diverged: If the loss is not finite.
            OutOfTime: If there is no time for a single step.
        """
        state, latest = _Round(self, suspects, np.random.default_rng([seed, number, steps])), dict(tensors)

        def loss(weights: Weights, rng: np.random.Generator) -> Tensor:
            latest.update(weights)
            budget.check_time()
            budget.spend(self.step_work)
            if not (value := state.loss(self.network(weights), rng)).isfinite():
                raise Diverged
            return value

        names = f"fine-tuning, round {number + 1}", "loss"
        loop = TrainingLoop(steps, rate, int(state.rng.integers(2**31)), None, "", budget.progress, names=names)
        try:
            latest = optimise(tensors, loss, loop)
        except OutOfTime:
            if INTERRUPT_REQUESTED.is_set() or not state.steps:
                raise
        values = {name: tensor.detach() for name, tensor in latest.items()}
        return values, state.steps, state.least_margin > 0, [word.tolist() for word in state.found]


class _Round:
    """The pool of hard words during one round, and the weight of the spread."""

    def __init__(self, tuner: FineTuner, suspects: Sequence[Sequence[int]], rng: np.random.Generator) -> None:
        self.tuner, self.objective, self.rng = tuner, tuner.objective, rng
        self.mutator = Mutator(len(tuner.task.alphabet), torch.device("cpu"), rng)
        # For the noise that the loss adds to the heads' outputs, so that the logits become insensitive to the spread.
        self.noise = torch.Generator().manual_seed(int(rng.integers(2**62)))
        self.long_suspects = [word for word in suspects if tuner.length < len(word) <= tuner.longest]
        short = [word for word in suspects if 0 < len(word) <= tuner.length]
        # The short suspects, continued to the full length, and their own lengths.
        self.suspects, self.lengths = tuner.new_words(len(short), tuner.length, rng), [*map(len, short)]
        for row, word in zip(self.suspects, short):
            row[: len(word)] = word
        self.suspects = tuner.moves.made_live(self.suspects, rng)
        self.found: deque[IntArray] = deque(maxlen=MAX_SUSPECTS // 2)  # the latest wrong words that the search met
        self.pool = np.concatenate([self.suspects[-POOL // 2 :], tuner.new_words(POOL, tuner.length, rng)])[:POOL]
        self.length, self.steps, self.penalty, self.least_margin = tuner.length, 0, FIRST_PENALTY, -math.inf

    def loss(self, network: Network, rng: np.random.Generator) -> Tensor:
        """Return the loss of the next step."""
        tuner, size = self.tuner, self.tuner.batch
        if self.steps % SEARCH_EVERY == 0:
            self.search(network, rng)
        self.steps += 1
        chosen = (
            rng.permutation(self.pool[:size])[: int(HARD_SHARE * size)],
            self.shifted(int(SHIFTED_SHARE * size), rng),
        )
        words = np.concatenate([*chosen, tuner.new_words(size - sum(map(len, chosen)), tuner.length, rng)])
        loss = self.objective.loss(network, words[:, : self.length], None, self.penalty, self.noise)
        if tuner.longest:
            loss = loss + self.objective.loss(network, self.long_words(rng), LONG_SCORED, self.penalty, self.noise)
        return loss

    @torch.no_grad()
    def search(self, network: Network, rng: np.random.Generator) -> None:
        """Try one replacement for each hard word and keep the harder, put the hardest first, and adapt the penalty."""
        tuner, moves = self.tuner, self.tuner.moves
        if not self.objective.scores_prefixes:  # a pass labels whole words only, so their length is drawn anew
            lengths = [
                tuner.length,
                int(rng.integers(tuner.length)) + 1,
                int(rng.choice(self.lengths or [tuner.length])),
            ]
            self.length = int(rng.choice(lengths))
        new, full = tuner.new_words(POOL + 1, tuner.length, rng), torch.full((POOL, 1), self.length)
        self.pool[rng.integers(POOL)] = new[-1]  # so that no word keeps its place for ever
        parents, states = (torch.from_numpy(part).long() for part in (self.pool, moves.states_along(self.pool)))
        mutants = self.mutator.children(parents, states, full, full, tuner.length).numpy()
        kinds = np.stack([mutants, self.shifted(POOL, rng), new[:-1]])
        both = np.stack([self.pool, moves.made_live(kinds[rng.integers(len(kinds), size=POOL), np.arange(POOL)], rng)])
        scores = self.objective.scores_in_batches(network, both.reshape(2 * POOL, -1)[:, : self.length])
        difficulty, harder = self.objective.difficulty(scores).view(2, POOL).max(0)
        self.pool = both[harder.numpy(), np.arange(POOL)][difficulty.argsort(descending=True).numpy()]
        margins = self.objective.margins(scores).amin(1)
        self.least_margin = float(margins.min())
        if len(wrong := both[1, margins[POOL:].numpy() < 0]):
            self.found += [*wrong[:NEW_SUSPECTS]]
            self.suspects = np.concatenate([self.suspects, wrong[:NEW_SUSPECTS]])[-MAX_SUSPECTS:]
        factor = PENALTY_STEP if self.least_margin > MARGIN / 2 else 1 / PENALTY_STEP
        self.penalty = float(np.clip(self.penalty * factor, *PENALTY_RANGE))

    def shifted(self, count: int, rng: np.random.Generator) -> IntArray:
        """Draw suspects, and shift most of them left or right, since a flaw often recurs at other positions.

        The vacated positions repeat the word's first or last symbol.
        """
        words, length = self.suspects if len(self.suspects) else self.pool, self.tuner.length
        shifts = rng.integers(-length // 2, length, size=(count, 1)) * (rng.random((count, 1)) > UNMOVED_SHARE)
        moved = np.take_along_axis(
            words[rng.integers(len(words), size=count)], (np.arange(length) - shifts).clip(0, length - 1), 1
        )
        return self.tuner.moves.made_live(moved, rng)

    def long_words(self, rng: np.random.Generator) -> IntArray:
        """Draw live words of one great length. About half end as a word of the pool does, and one may be a suspect."""
        tuner, ending = self.tuner, min(self.tuner.length, 4 * LONG_SCORED)
        suspect = (
            self.long_suspects[rng.integers(len(self.long_suspects))]
            if self.long_suspects and rng.random() < LONG_SUSPECT_SHARE
            else None
        )
        length = (
            round(tuner.length * (tuner.longest / tuner.length) ** rng.random()) if suspect is None else len(suspect)
        )
        words = tuner.new_words(4 + LONG_TOKENS // length, length, rng)[: max(LONG_TOKENS // length, 1)]
        half = (len(words) + rng.integers(2)) // 2
        words[:half, -ending:] = rng.permutation(self.pool)[np.arange(half) % POOL, -ending:]
        if suspect is not None:
            words[-1] = suspect
        return tuner.moves.made_live(ints(words), rng)
