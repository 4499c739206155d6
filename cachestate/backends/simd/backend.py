"""A float32 backend for small models on the CPU, which runs one word in each SIMD lane.

A *backend* computes a model's logits on words. Its *task* gives the tokens that stand for a word (a prompt, one token
for each symbol, and a suffix), and the positions at which the logits are read (`read_at`). A `SuffixTrie` holds another
kind of suffix: the continuations of a prefix. The *reference* backend runs the same model in torch, and its `network`
has the weights. A `Cost` estimates memory and *work*, which is counted in multiplications.

A call is translated into a list of *steps* for the compiled kernel (see `kernel.py`). A step writes a token at a
position, runs some positions through the blocks, and may store logits, as one *answer* for each word. The words are
split into groups of one word per lane, and the groups are shared among threads.
"""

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

from cachestate.backends.backend import WholeWordBackend, Words
from cachestate.backends.cost import SIMD_ROWS, BatchCost, Cost, is_wide
from cachestate.backends.reference import ReferenceBackend
from cachestate.backends.simd.kernel import WORD_TOKEN, kernel
from cachestate.backends.simd.weights import Weights, has_uniform_blocks
from cachestate.backends.suffix_trie import SuffixTrie
from cachestate.tasks.task import Task
from cachestate.util.arrays import BoolArray, IntArray, ints
from cachestate.util.thread_pools import cores

MAX_WEIGHTS = 4_000_000  # a larger model spends its time in matrix products, and torch's are as fast
MAX_LANES = 64  # the most words that the kernel runs side by side, on any processor
BYTES_PER_FLOAT = 4
LOGIT_BYTES = 16e6  # of logits in a batch, counted as float64; this little stays in the processor's cache
CHUNKS_PER_THREAD = 16  # a batch is split this finely, so that no thread waits long for the others at the end
MIN_THREADED_WORK = 200_000  # vector multiplications; a smaller batch is done before a second thread has started


def suits_simd(reference: ReferenceBackend) -> bool:
    """Return whether the SIMD backend can run this model and task within the memory limit."""
    task, cost = reference.task, reference.cost
    # For one word, at each position: the keys and values (`cached`), and two vectors as wide as the token embedding.
    floats = task.encoding.token_count(task.max_length) * (cost.cached + 2 * reference.network.tokens.shape[1])
    return (
        reference.device.type == "cpu"
        and has_uniform_blocks(reference.network)  # all blocks have the same shape
        and all(block.heads and block.d_head for block in reference.network.blocks)
        and _least_batch_bytes(reference) <= cost.batch_bytes
        and cost.weights <= MAX_WEIGHTS
        and floats * MAX_LANES * BYTES_PER_FLOAT <= 2 * cost.batch_bytes
        # Logits are read at the last token that is not padding, and that must be the same position in every word.
        and task.tokens.pad_token not in task.tokens.symbols
    )


def _least_batch_bytes(reference: ReferenceBackend) -> int:
    """Return the memory for the smallest batch, which has just enough words to fill the lanes.

    Each word needs logits either at all its prefixes or after each possible next symbol.
    """
    task = reference.task
    tokens = task.encoding.token_count(task.max_length) * (1 + len(task.tokens.suffix))
    floats = max(tokens, len(task.alphabet)) * len(task.outputs) + tokens + 1
    # `SIMD_ROWS` has the number of words in such a batch, for a model with few weights per block and one with many.
    return SIMD_ROWS[is_wide(reference.network)] * floats * 2 * BYTES_PER_FLOAT


@dataclass(frozen=True)
class SimdBackend(WholeWordBackend):
    """Computes logits with the compiled kernel.

    The kernel does not use the model's token ids. It numbers the task's symbols first, then the tokens of the prompt,
    and then those of the suffix.
    """

    task: Task
    reference: ReferenceBackend  # computes the logits of the empty word
    weights: Weights  # the kernel's arrays (`tables`), and the sizes that it is compiled for (`shape`)
    cost: Cost

    @staticmethod
    def of(reference: ReferenceBackend) -> SimdBackend:
        """Make the SIMD backend for the same model and task. `suits_simd` must hold."""
        task = reference.task
        tokens = [*task.tokens.symbols, *task.tokens.prompt, *task.tokens.suffix]
        weights = Weights.of(reference.network, tokens, task.encoding.token_count(task.max_length))
        batch_bytes = min(reference.cost.batch_bytes, max(LOGIT_BYTES, _least_batch_bytes(reference)))
        return SimdBackend(task, reference, weights, Cost.for_simd(reference.network, batch_bytes))

    @cached_property
    def is_causal(self) -> bool:  # type: ignore[override]
        return self.reference.is_causal

    @property
    def is_thread_safe(self) -> bool:
        return True

    @property
    def has_own_threads(self) -> bool:
        return True

    @property
    def shares_prefixes(self) -> bool:
        """Whether a key-value cache can be reused, so that the logits of a word's prefixes cost little extra."""
        return self.reference.shares_prefixes

    def run_words(self, words: Words) -> Tensor:
        """Return the logits [word, output]."""
        length = words.shape[1]
        if not length:
            return self.reference.word_logits(words[:1]).float().expand(len(words), -1)
        answers = np.where(np.arange(length) == length - 1, 0, -1)
        return self._run(words, np.arange(length), np.full(length, WORD_TOKEN), answers)[:, 0]

    def run_prefixes(self, words: Words) -> Tensor:
        """Return the logits [word, length + 1, output] of every prefix."""
        length = words.shape[1]
        logits = self._run(words, np.arange(length), np.full(length, WORD_TOKEN), np.arange(length) + 1)
        logits[:, 0] = self._empty_logits
        return logits

    @cached_property
    def _empty_logits(self) -> Tensor:
        return self.reference.word_logits(ints([[]]))[0].float()

    def run_trie(self, prefixes: Tensor, suffixes: SuffixTrie) -> Tensor:
        """Return the logits [prefix, continuation, output] of each prefix followed by each continuation."""
        length, order = prefixes.shape[1], suffixes.depth_first
        indices = np.concatenate([np.arange(length), length + suffixes.lengths[order] - 1])
        tokens = np.concatenate([np.full(length, WORD_TOKEN), suffixes.symbols[order]])
        return self._run(prefixes, indices, tokens, np.concatenate([np.full(length, -1), order]))

    def trie_cost(self, length: int, levels: Sequence[float]) -> BatchCost:
        """Estimate `run_trie` for prefixes of that length, and `levels[d]` continuations of d + 1 symbols."""
        task, cost = self.task, self.cost
        prefix, suffix = task.encoding.prefix_token_count(length), len(task.tokens.suffix)  # in tokens
        if self.shares_prefixes:
            work = cost.row_work(prefix, prefix)  # for one word, given its new tokens and all its tokens
            work += sum(
                cost.row_work(1 + suffix, prefix + depth + suffix) * size for depth, size in enumerate(levels, 1)
            )
        else:
            work = super().trie_cost(length, levels).per_row
        return cost.batch_cost(work, floats=sum(levels) * len(task.outputs) + length)

    def _run(self, words: Words, indices: np.ndarray, tokens: np.ndarray, answers: np.ndarray) -> Tensor:
        """Run the kernel, and return the logits [word, answer, output].

        Args:
            words: [word, position] the symbols that differ between words.
            indices: [step] the index in the word at which each step writes a symbol.
            tokens: [step] that symbol, or `WORD_TOKEN` for the one that each word has there.
            answers: [step] which answer gets the logits of the word up to that index; negative if they are not wanted.
        """
        shape, task = self.weights.shape, self.task
        assert indices.max(initial=-1) < task.max_length  # the kernel checks no index
        steps = self._steps(indices, tokens, answers)
        groups = math.ceil(len(words) / shape.lanes)
        rows, prompt = groups * shape.lanes, len(task.tokens.prompt)
        given = np.zeros((prompt + words.shape[1], rows), np.int32)  # [position, word] each word's own tokens
        given[prompt:, : len(words)] = np.asarray(words).T
        assert given.min(initial=0) >= 0 and given.max(initial=0) < len(task.tokens.symbols)
        logits = torch.empty(int(answers.max(initial=0)) + 1, shape.outputs, rows, dtype=torch.float32)
        # "windows" has one entry for each block: the size of its attention window.
        positions, blocks = int(steps[:, 0].max(initial=0)) + 1, len(self.weights.tables["windows"])
        arguments = self.weights.tables | {"steps": steps, "given": given, "logits": logits.numpy(), "rows": rows}
        arguments |= {"step_count": len(steps), "block_count": blocks, "position_count": positions}

        threads = min(cores(), groups) if groups * len(steps) * self.cost.weights > MIN_THREADED_WORK else 1
        bounds = (
            np.linspace(0, groups, min(groups, CHUNKS_PER_THREAD * threads if threads > 1 else 1) + 1)
            .astype(int)
            .tolist()
        )
        chunks, function = iter(list(zip(bounds, bounds[1:]))), kernel(shape)

        def run_chunks() -> None:
            thread_arguments = arguments | self._scratch(positions, blocks)
            for first, end in chunks:  # the threads share this iterator, so each takes the next chunk
                function(thread_arguments | {"first_group": first, "end_group": end})

        with ThreadPoolExecutor(max(threads - 1, 1)) as pool:
            futures = [pool.submit(run_chunks) for _ in range(threads - 1)]
            run_chunks()
            for future in futures:
                future.result()
        return logits.permute(2, 0, 1)[: len(words)]

    def _scratch(self, positions: int, blocks: int) -> dict[str, np.ndarray]:
        """Allocate one thread's working memory, with torch because numpy does not align to cache lines."""
        shape = self.weights.shape
        vectors = {  # the number of SIMD vectors, by the name of the kernel's parameter
            "work": shape.work_vectors,  # temporaries
            "stream": (1 if self.shares_prefixes else positions) * 2 * shape.width,  # the residual, raw and normed
            "cache": blocks * positions * shape.cached,
            "scores": positions,
        }
        scratch = {name: torch.empty(size, shape.lanes, dtype=torch.float32).numpy() for name, size in vectors.items()}
        return scratch | {"common": np.empty(positions, np.int32)}  # the tokens that all lanes share

    def _steps(self, indices: np.ndarray, tokens: np.ndarray, answers: np.ndarray) -> IntArray:
        """Return the kernel's steps [step, field] for the arguments of `_run`.

        The fields are the position, the token, the range of positions to run, the range to read logits from, and the
        answer. Steps are added for the prompt at the start, and for the task's suffix after each symbol at which logits
        are read.
        """
        task = self.task
        symbols, prompt, suffix = len(task.tokens.symbols), len(task.tokens.prompt), len(task.tokens.suffix)
        position = np.concatenate([np.arange(prompt), prompt + indices])[:, None] + np.arange(1 + suffix)
        token = np.empty_like(position)
        token[:, 0] = np.concatenate([symbols + np.arange(prompt), tokens])
        token[:, 1:] = symbols + prompt + np.arange(suffix)
        answer = np.full_like(position, -1)
        answer[prompt:, -1] = answers
        is_taken = (answer[:, -1:] >= 0) | (np.arange(1 + suffix) == 0)
        position, token, answer = position[is_taken], token[is_taken], answer[is_taken]

        reads = answer >= 0
        # A causal model read at its last token runs only the new position. Any other runs them all for each read.
        first, end = (position, position + 1) if self.shares_prefixes else (0 * position, reads * (position + 1))
        return ints(np.column_stack([position, token, first, end, *self._read_range(position, reads), answer]))

    def _read_range(self, last: np.ndarray, reads: BoolArray) -> tuple[np.ndarray, np.ndarray]:
        """Return the range of positions whose mean gives the logits, for sequences that end at `last`.

        The range is empty where `reads` is false.
        """
        task = self.task
        if task.tokens.read_at != "last":  # the mean of all positions, or else the first position
            return 0 * last, reads * (last + 1 if task.tokens.read_at == "mean" else 1)
        # Otherwise they are read at the last token that is not padding.
        padding = len(list(takewhile(lambda token: token == task.tokens.pad_token, reversed(task.tokens.suffix))))
        return last - padding, last - padding + reads
