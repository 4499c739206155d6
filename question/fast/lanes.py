"""The runner that puts a word in each lane of the processor's vectors, and a share of the words on each core."""

from __future__ import annotations

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from cachestate.base.arrays import BoolArray, IntArray, ints
from cachestate.base.pools import cores
from cachestate.question.cost import LANE_ROWS, Cost, Price, is_wide
from cachestate.question.fast.kernel import OWN_TOKEN, kernel
from cachestate.question.fast.weights import Weights, has_like_blocks
from cachestate.question.question import Question
from cachestate.question.runner import Reference, Words, separate_price
from cachestate.question.tails import Tails

MAX_WEIGHTS = 4_000_000  # a larger model is bound by matrix products alone, and torch's are as fast
MOST_LANES = 64  # on any processor
BYTES_PER_FLOAT = 4
NEAR_BYTES = 16e6  # of a batch's logits, counted as float64; so few stay near the processor
PIECES = 16  # of a batch for each core, so that none waits long for the others at the end
SHARED_FROM = 200_000  # multiplications of vectors; less is done before a second thread has started


def suits_lanes(reference: Reference) -> bool:
    question, cost = reference.question, reference.cost
    floats = question.tokens_in(question.length) * (cost.cached + 2 * reference.network.tokens.shape[1])
    return (
        reference.device.type == "cpu"
        and has_like_blocks(reference.network)
        and all(block.heads and block.d_head for block in reference.network.blocks)
        and _least_batch_bytes(reference) <= cost.batch_bytes
        and cost.weights <= MAX_WEIGHTS
        and floats * MOST_LANES * BYTES_PER_FLOAT <= 2 * cost.batch_bytes
        and question.pad_token not in question.symbols  # or else each word is read at a place of its own
    )


def _least_batch_bytes(reference: Reference) -> int:
    """No batch has fewer words than fill the lanes. Each is read at all its prefixes, or after each next symbol."""
    question = reference.question
    tokens = question.tokens_in(question.length) * (1 + len(question.suffix))
    floats = max(tokens, len(question.alphabet)) * len(question.outputs) + tokens + 1
    return LANE_ROWS[is_wide(reference.network)] * floats * 2 * BYTES_PER_FLOAT


@dataclass(frozen=True)
class Lanes:
    """Tokens are numbered by their places in the list of the symbols, the prompt and the suffix."""

    reference: Reference  # for the empty word
    weights: Weights
    cost: Cost

    @staticmethod
    def of(reference: Reference) -> Lanes:
        question = reference.question
        tokens = [*question.symbols, *question.prompt, *question.suffix]
        weights = Weights.of(reference.network, tokens, question.tokens_in(question.length))
        batch_bytes = min(reference.cost.batch_bytes, max(NEAR_BYTES, _least_batch_bytes(reference)))
        return Lanes(reference, weights, Cost.in_lanes(reference.network, batch_bytes))

    @property
    def question(self) -> Question:
        return self.reference.question

    @property
    def device(self) -> torch.device:
        return self.reference.device

    @property
    def is_causal(self) -> bool:
        return self.reference.is_causal

    @property
    def has_own_threads(self) -> bool:
        return True

    @property
    def has_cache(self) -> bool:
        return False

    @property
    def shares_prefixes(self) -> bool:
        return self.reference.shares_prefixes

    def last_logits(self, words: Words) -> Tensor:
        length = words.shape[1]
        if not length:
            return self.reference.last_logits(words[:1]).float().expand(len(words), -1)
        answers = np.where(np.arange(length) == length - 1, 0, -1)
        return self._run(words, np.arange(length), np.full(length, OWN_TOKEN), answers)[:, 0]

    def prefix_logits(self, words: Words) -> Tensor:
        length = words.shape[1]
        logits = self._run(words, np.arange(length), np.full(length, OWN_TOKEN), np.arange(length) + 1)
        logits[:, 0] = self._empty_logits
        return logits

    @cached_property
    def _empty_logits(self) -> Tensor:
        return self.reference.last_logits(ints([[]]))[0].float()

    def tail_logits(self, heads: Tensor, tails: Tails) -> Tensor:
        length, order = heads.shape[1], tails.depth_first
        places = np.concatenate([np.arange(length), length + tails.lengths[order] - 1])
        tokens = np.concatenate([np.full(length, OWN_TOKEN), tails.symbols[order]])
        return self._run(heads, places, tokens, np.concatenate([np.full(length, -1), order]))

    def tail_price(self, length: int, levels: Sequence[float]) -> Price:
        question, cost = self.question, self.cost
        before, after = len(question.prompt) + length, len(question.suffix)
        if self.shares_prefixes:
            work = cost.row_work(before, before)
            work += sum(cost.row_work(1 + after, before + depth + after) * size for depth, size in enumerate(levels, 1))
        else:
            work = separate_price(self, length, levels).per_head
        return cost.price(work, sum(levels) * len(question.outputs) + length)

    def _run(self, words: Words, places: np.ndarray, tokens: np.ndarray, answers: np.ndarray) -> Tensor:
        """[word, answer, output] The symbols `tokens` are put at `places` of the word, in turn. After each, the word
        up to there is read into its row of `answers`, unless that is negative.
        """
        shape, question = self.weights.shape, self.question
        assert places.max(initial=-1) < question.length  # the kernel checks no index
        steps = self._steps(places, tokens, answers)
        groups = math.ceil(len(words) / shape.lanes)
        rows, before = groups * shape.lanes, len(question.prompt)
        given = np.zeros((before + words.shape[1], rows), np.int32)
        given[before:, : len(words)] = np.asarray(words).T
        assert given.min(initial=0) >= 0 and given.max(initial=0) < len(question.symbols)
        logits = torch.empty(int(answers.max(initial=0)) + 1, shape.outputs, rows, dtype=torch.float32)
        positions, blocks = int(steps[:, 0].max(initial=0)) + 1, len(self.weights.tables["windows"])
        shared = self.weights.tables | {"steps": steps, "given": given, "logits": logits.numpy(), "rows": rows}
        shared |= {"step_count": len(steps), "block_count": blocks, "position_count": positions}

        threads = min(cores(), groups) if groups * len(steps) * self.cost.weights > SHARED_FROM else 1
        bounds = np.linspace(0, groups, min(groups, PIECES * threads if threads > 1 else 1) + 1).astype(int).tolist()
        pieces, function = iter(list(zip(bounds, bounds[1:]))), kernel(shape)

        def work() -> None:
            own = shared | self._scratch(positions, blocks)
            for first, end in pieces:  # each thread takes the next that is left
                function(own | {"first_group": first, "end_group": end})

        with ThreadPoolExecutor(max(threads - 1, 1)) as pool:
            helpers = [pool.submit(work) for _ in range(threads - 1)]
            work()
            for helper in helpers:
                helper.result()
        return logits.permute(2, 0, 1)[: len(words)]

    def _scratch(self, positions: int, blocks: int) -> dict[str, np.ndarray]:
        """torch aligns its memory to cache lines, and numpy does not."""
        shape = self.weights.shape
        vectors = {
            "work": shape.work_vectors,
            "stream": (1 if self.shares_prefixes else positions) * 2 * shape.width,
            "cache": blocks * positions * shape.cached,
            "scores": positions,
        }
        scratch = {name: torch.empty(size, shape.lanes, dtype=torch.float32).numpy() for name, size in vectors.items()}
        return scratch | {"common": np.empty(positions, np.int32)}

    def _steps(self, places: np.ndarray, tokens: np.ndarray, answers: np.ndarray) -> IntArray:
        """[step, field] with the prompt in front, and the suffix after each symbol at which the word is read."""
        question = self.question
        symbols, before, after = len(question.symbols), len(question.prompt), len(question.suffix)
        position = np.concatenate([np.arange(before), before + places])[:, None] + np.arange(1 + after)
        token = np.empty_like(position)
        token[:, 0] = np.concatenate([symbols + np.arange(before), tokens])
        token[:, 1:] = symbols + before + np.arange(after)
        answer = np.full_like(position, -1)
        answer[before:, -1] = answers
        is_taken = (answer[:, -1:] >= 0) | (np.arange(1 + after) == 0)
        position, token, answer = position[is_taken], token[is_taken], answer[is_taken]

        reads = answer >= 0
        first, end = (position, position + 1) if self.shares_prefixes else (0 * position, reads * (position + 1))
        return ints(np.column_stack([position, token, first, end, *self._read_range(position, reads), answer]))

    def _read_range(self, last: np.ndarray, reads: BoolArray) -> tuple[np.ndarray, np.ndarray]:
        """For rows of tokens that end at the positions `last`; empty for those that are not read."""
        question = self.question
        if question.read_at != "last":
            return 0 * last, reads * (last + 1 if question.read_at == "mean" else 1)
        padding = len(list(takewhile(lambda token: token == question.pad_token, reversed(question.suffix))))
        return last - padding, last - padding + reads
