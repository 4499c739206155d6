"""A language model read as a process: after a word, the softmax of its logits for the symbols.

With no token before it, the first symbol is not predicted. It counts as evenly drawn.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cachestate.base.arrays import FloatArray, IntArray, ints
from cachestate.base.budget import Budget
from cachestate.base.errors import Error, notify
from cachestate.question.labelling import last_logits, passes_work
from cachestate.question.question import Question
from cachestate.question.readout import Argmax, NotFinite
from cachestate.question.runner import Branches, Runner, is_caching
from cachestate.transformer.block import Cache

BATCHES = 4  # of rows are carried along at once: many words begin alike, and are then run only once
TRIED_WORDS, TRIED_LENGTH = 4, 6  # few enough to cost nothing beside a run
CLOSE, CLOSE_SHARE = 0.85, 0.25  # a runner-up with that share of the top's probability, after that share of prefixes

Pick = Callable[[int, FloatArray], np.ndarray]  # from the step and the chances [path, symbol] to a symbol [path]


def is_language_model(question: Question) -> bool:
    return not question.suffix and question.read_at == "last" and set(question.alphabet) <= set(question.outputs)


def need_language_model(question: Question, what: str) -> None:
    if not is_language_model(question):
        raise Error(
            f"{what} needs a language model, and this is read as a classifier: "
            "every symbol must be an output, at the last token, with no suffix"
        )


def symbol_columns(question: Question) -> list[int]:
    """[symbol] its place among the outputs."""
    column = {output: place for place, output in reversed(list(enumerate(question.outputs)))}
    return [column[symbol] for symbol in question.alphabet]


def chances_of(question: Question, logits: Tensor) -> FloatArray:
    """[..., symbol] for logits [..., output]."""
    chances = logits[..., symbol_columns(question)].double().softmax(-1).cpu().numpy()
    if not np.isfinite(chances.sum()):
        raise NotFinite("the model's logits are NaN or infinite on some words")
    return chances


def chances_after(runner: Runner, words: IntArray, budget: Budget) -> FloatArray:
    """[word, symbol]"""
    budget.spend(passes_work(runner, *words.shape))
    is_predicted = runner.question.has_empty or words.shape[1] > 0
    return chances_of(runner.question, last_logits(runner, words) * is_predicted)


def doubt_top_symbol(runner: Runner) -> None:
    """Where two symbols are about as likely, the top one follows the noise of training, and so would the states."""
    question = runner.question
    if not (isinstance(question.readout, Argmax) and is_language_model(question) and len(question.alphabet) > 1):
        return
    shape = TRIED_WORDS, min(question.length, TRIED_LENGTH)
    words = ints(np.random.default_rng(0).integers(len(question.alphabet), size=shape))
    chances = np.sort(chances_of(question, runner.prefix_logits(words)[:, 1:]))
    if chances.size and (chances[..., -2] > CLOSE * chances[..., -1]).mean() > CLOSE_SHARE:
        notify(
            "the two likeliest symbols are often nearly tied, so the top one says little; "
            "--fit probabilistic gives a language model's automaton with its probabilities"
        )


def probability_of(runner: Runner, word: IntArray) -> float:
    """That the model begins with it."""
    logits = runner.prefix_logits(word[None])[0]
    logits[0] *= runner.question.has_empty
    return float(chances_of(runner.question, logits)[np.arange(len(word)), word].prod())


@dataclass(frozen=True)
class Front:
    """Words of one length that can be continued, by their cache if the runner has one."""

    runner: Runner
    words: IntArray  # [word, position]
    chances: FloatArray  # [word, symbol]
    cache: Cache | None

    @staticmethod
    def of(runner: Runner, words: IntArray, budget: Budget) -> Front:
        if not is_caching(runner):
            return Front(runner, words, chances_after(runner, words, budget), None)
        empty = Front(runner, words[:1, :0], chances_after(runner, words[:1, :0], budget), runner.start())
        return empty.continued(np.zeros(len(words), np.int64), words, budget)

    def continued(self, rows: np.ndarray, symbols: IntArray, budget: Budget) -> Front:
        """Each of those rows, with its symbols [row, position]."""
        runner, words = self.runner, ints(np.hstack([self.words[rows], symbols]))
        if not is_caching(runner):
            return Front.of(runner, words, budget)
        cache = self.cache and self.cache.of_rows(torch.from_numpy(rows).to(runner.device))
        if not (added := symbols.shape[1]):
            return Front(runner, words, self.chances[rows], cache)
        budget.spend(runner.cost.pass_work(len(words), added, runner.question.tokens_in(words.shape[1])))
        logits, cache = runner.extend(cache, symbols, Branches.chain(added, 0, runner.device))
        return Front(runner, words, chances_of(runner.question, logits[:, -1]), cache)

    def stepped(self, rows: np.ndarray, symbols: np.ndarray, budget: Budget) -> tuple[Front, np.ndarray]:
        """Each of those rows with its one symbol; and its new row, which equal words share."""
        alphabet = self.chances.shape[1]
        moves, rows = np.unique(rows * alphabet + symbols, return_inverse=True)
        return self.continued(moves // alphabet, ints(moves % alphabet)[:, None], budget), rows

    def paths(self, rows: np.ndarray, steps: int, pick: Pick, budget: Budget) -> tuple[IntArray, FloatArray]:
        """A path from each of those rows: its symbols [path, step], and the chances [path, step + 1, symbol] on it.

        Raises `Late` if the clock runs out.
        """
        front, start = self, self.words.shape[1]
        along = [front.chances[rows]]
        for step in range(steps):
            budget.keep_time()
            front, rows = front.stepped(rows, pick(step, along[-1]), budget)
            along.append(front.chances[rows])
        return front.words[rows, start:], np.stack(along, 1)


def own_paths(runner: Runner, count: int, length: int, pick: Pick, budget: Budget) -> tuple[IntArray, FloatArray]:
    """As `Front.paths`, from the empty word."""
    start, step = Front.of(runner, ints([[]]), budget), paths_at_once(runner, length)
    sizes = [min(step, count - done) for done in range(0, count, step)]
    words, chances = zip(*(start.paths(np.zeros(size, np.int64), length, pick, budget) for size in sizes))
    return np.concatenate(words), np.concatenate(chances)


def paths_at_once(runner: Runner, length: int) -> int:
    """For words that end with so many symbols."""
    return BATCHES * runner.cost.batch_rows(1, runner.question.tokens_in(length))


def path_work(runner: Runner, length: int) -> float:
    """Of one path from the empty word, at most."""
    sizes = map(runner.question.tokens_in, range(1, length + 1))
    return sum(runner.cost.row_work(1 if runner.has_cache else size, size) for size in sizes)
