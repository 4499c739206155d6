"""Searching the weights for a word on which model and automaton differ, at any depth.

The gradient of the margin scores each (position, symbol), and Viterbi over the automaton gives the best live
word under those scores. A population of words descends that way. Once a wrong word is known, the search goes
on from its deletions, at ever shorter lengths.
"""

from dataclasses import replace

import numpy as np
import torch

from cachestate.automata.errors import Error
from cachestate.automata.levelled.rows import FloatArray, IntArray, ints
from cachestate.automata.machine import ACCEPT, REJECT, Automaton, Word, symbol_numbers
from cachestate.automata.paths import live_states, states_along
from cachestate.extractor.budget import Budget
from cachestate.extractor.certify.viterbi import best_words
from cachestate.extractor.labels import Argmax, Support
from cachestate.extractor.measure import confirmed
from cachestate.extractor.task import Branches, Task
from cachestate.transformer.block import run_blocks
from cachestate.transformer.claims import Claims

POPULATION, ROUNDS = 48, 10
PASSES = 3  # over all lengths, before giving up with time left
PATIENCE = 4  # failures in a row to find a shorter word


def claims_of(task: Task, automaton: Automaton) -> Claims | None:
    """None if the labels are not conditions on the logits."""
    labeller = task.labeller
    try:
        if isinstance(labeller, Support) and task.accept is not None and automaton.is_dfa:
            delta, live = ints(automaton.delta), live_states(automaton, REJECT)
            signs = np.zeros((automaton.states, len(task.outputs)))
            signs[:, labeller.symbols] = live[delta]
            signs[:, task.outputs.index(task.accept)] = [2 * (label == ACCEPT) - 1 for label in automaton.labels]
            return Claims(delta, automaton.start, live, signs * live[:, None], False, labeller.threshold)
        if isinstance(labeller, Support):
            return Claims.of(automaton, task.outputs, "support", labeller.threshold)
        return Claims.of(automaton, task.outputs, "argmax", None) if isinstance(labeller, Argmax) else None
    except Error:
        return None


def find_witness(
    task: Task, automaton: Automaton, known: Word | None, above: int, budget: Budget, rng: np.random.Generator
) -> Word | None:
    """A confirmed wrong word, no longer than `known`. No word of up to `above` symbols is wrong."""
    claims = claims_of(task, automaton)
    if claims is None or not task.causal or above >= (task.length if known is None else len(known) - 1):
        return known
    search = _Search(task, automaton, claims, budget, rng, known)
    with budget.bar("searching for a wrong word", PASSES, "pass") as bar:
        for _ in range(PASSES):
            longest = task.length if search.best is None else max(len(search.best) - 1, above + 1, 1)
            for length in np.unique(np.geomspace(max(above + 1, 1), longest, 8).round().astype(int)).tolist():
                if search.best is None or length < len(search.best):
                    search.descend(search.random_words(length))
            bar.update()
        failures = 0
        while search.best is not None and len(search.best) > above + 1 and failures < PATIENCE and budget.left > 0:
            before = len(search.best)
            length = max(before - 1 - [before // 6, 1, 0, 2][failures], above + 1)
            search.descend(np.concatenate([search.deletions(length), search.random_words(length)[: search.size // 4]]))
            failures = failures + 1 if len(search.best) == before else 0
    return search.best


class _Search:
    def __init__(
        self,
        task: Task,
        automaton: Automaton,
        claims: Claims,
        budget: Budget,
        rng: np.random.Generator,
        best: Word | None,
    ) -> None:
        self.task, self.automaton, self.claims, self.budget, self.rng, self.best = (
            task,
            automaton,
            claims,
            budget,
            rng,
            best,
        )
        self.size = min(POPULATION, task.handful)
        self.network = replace(task.network, tokens=task.network.tokens[[*task.symbols, *task.prompt, *task.suffix]])

    def random_words(self, length: int) -> IntArray:
        """Some with all symbols alike, some leaning far towards a few, since flaws sit at extremes."""
        symbols, rng = len(self.task.alphabet), self.rng
        leaning = rng.standard_normal((4 * self.size, 1, symbols)) * rng.choice([0, 1, 3], (4 * self.size, 1, 1))
        ends = np.resize(rng.permutation(self.claims.live.nonzero()[0]), len(leaning))
        words, sums = best_words(self.claims, rng.standard_normal((len(ends), length, symbols)) + leaning, ends)
        return words[np.isfinite(sums)][: self.size]

    def deletions(self, length: int) -> IntArray:
        """The live words of that length that are nearest to the best word with some symbols taken out."""
        word, count = ints(symbol_numbers(self.task.alphabet, self.best or ())), 3 * self.size
        surplus, kept = len(word) - length, []
        for row in range(count):
            start = self.rng.integers(length + 1)
            kept.append(
                np.delete(
                    word, self.rng.choice(len(word), surplus, False) if row % 2 else slice(start, start + surplus)
                )
            )
        likeness = np.eye(len(self.task.alphabet))[np.array(kept)] + 0.01 * self.rng.random((count, length, 1))
        words, sums = best_words(self.claims, likeness, np.full(count, self.automaton.state_of(self.best or ())))
        return words[np.isfinite(sums)]

    def descend(self, words: IntArray) -> None:
        """Keeps the better half of parents and children, until a shorter wrong word turns up."""
        known, margins, slopes = self.best, np.zeros(0), np.zeros((0, words.shape[1], len(self.task.alphabet)))
        parents = words[:0]
        for _ in range(ROUNDS):
            for start in range(0, len(words), self.size):
                if self.budget.left < 0 or self.best is not known:
                    return
                margin, slope = self.evaluate(batch := words[start : start + self.size])
                parents, margins = np.concatenate([parents, batch]), np.concatenate([margins, margin])
                slopes = np.concatenate([slopes, slope])
            if not len(parents):
                return
            order = np.unique(parents, axis=0, return_index=True)[1]
            order = order[np.argsort(margins[order])]
            ends = states_along(self.automaton, parents[order])[:, -1]
            rank = np.array([np.sum(ends[:place] == end) for place, end in enumerate(ends)])  # every end state stays in
            keep = np.argsort(rank, kind="stable")[: max(self.size // 2, 1)]
            parents, margins, slopes = parents[order[keep]], margins[order[keep]], slopes[order[keep]]
            pull = np.resize(slopes - slopes.mean(2, keepdims=True), (self.size, *slopes.shape[1:]))
            pull = pull * self.rng.uniform(0.3, 1.7, (*pull.shape[:2], 1))
            stay = np.abs(pull).max((1, 2), keepdims=True) * self.rng.random((self.size, 1, 1)) ** 3
            onehot = np.eye(slopes.shape[2])[np.resize(parents, pull.shape[:2])]
            words = best_words(self.claims, stay * onehot - pull, np.resize(ends[keep], self.size))[0]

    @torch.enable_grad()
    def evaluate(self, words: IntArray) -> tuple[FloatArray, FloatArray]:
        """Each word's margin, and its gradient [word, position, symbol]. Notes any wrong prefix on the way."""
        task, network, symbols, start = self.task, self.network, len(self.task.symbols), len(self.task.prompt)
        size = start + words.shape[1]
        branches = Branches.of(range(-1, size - 1), range(symbols + start, len(network.tokens)), network.device)
        tokens = task.tokens(np.hstack([np.tile(symbols + np.arange(start), (len(words), 1)), words]))
        x = network.embed(
            torch.cat([tokens, branches.suffix.expand(len(words), -1)], 1), branches.depth
        ).requires_grad_()
        last = run_blocks(network.blocks, x, positions=branches.depth, sees=branches.sees)[0][
            :, branches.answers[start:]
        ]
        margins = self.claims.margins(network.unembed(last), states_along(self.automaton, words)[:, 1:])
        slopes = (
            torch.autograd.grad(margins[:, -1].clamp(max=1e9).sum(), x)[0][:, start:size]
            @ network.tokens[:symbols].to(x).T
        )
        values = margins.detach().cpu().numpy()
        for position, row in np.argwhere(values.T <= 0)[:4]:
            word = tuple(task.alphabet[symbol] for symbol in words[row, : position + 1])
            if (self.best is None or len(word) < len(self.best)) and confirmed(task, self.automaton, word):
                self.best = word
        return values[:, -1], slopes.cpu().numpy()
