"""The `Backend` protocol: a model's logits on words, and what they cost.

A backend implements four methods on an opaque batch of states, such as key-value caches: `start`, `extend`, `select`
and `logits`. Everything else has a default that is built on those. A backend that has a faster way overrides the
`run_*` methods, which each compute one batch. Callers use the `*_logits` methods, which charge the estimated *work*, in
units of about one multiplication, to a budget. All but `trie_logits` also split their input into batches.

The *task* fixes the alphabet, the tokens that stand for a word, the range of lengths, and the *readout*: the rule from
logits to a label. Its *outputs* are the logits that it uses. A label's *margin* is the gap in logits to another label,
and the label is a *close call* if its margin is small enough for rounding to matter. *Closing tokens* are fixed tokens
that follow every word.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.moore import Word
from cachestate.backends.cost import BatchCost, Cost
from cachestate.backends.suffix_trie import SuffixTrie
from cachestate.tasks.encoding import closing_token_count
from cachestate.tasks.task import Task
from cachestate.util.arrays import IntArray, ints
from cachestate.util.budget import Budget
from cachestate.util.thread_pools import torch_on_one_thread

Words = IntArray | Tensor  # [word, position] symbol indices; a tensor is on the backend's device
State = Any  # whatever a backend keeps about a batch of words of one length

MAX_WORD_WORK = 2e9  # a tenth of a second: the most for one word, in sampling or in a counterexample search
ENUMERATED_LENGTH = 7  # even on a slow model, all words of about this length can be run, and samples twice as long
MAX_OVERHEAD = 0.1  # the share of a batch's work that may be per-call overhead; less would make batches take seconds
ROUND_WORK = 4e9  # for the words that are sampled between two checks of the budget
ROUND_WORDS = 4, 128  # the fewest and the most words in such a round


class Backend(ABC):
    """Computes logits over the task's outputs.

    Attributes:
        task: How words become tokens, and logits become labels.
        cost: The coefficients from which work and memory are estimated. `Cost.per_token` makes simple ones.
        is_causal: Whether a token's logits are independent of later tokens.
        merges_prefixes: Whether every call computes a prefix that words share only once. Sorting the words helps.
        kind: What runs the model: "native" (cachestate's own forward pass), "transformers" or "callable".
        token_backend: If symbols are lists of tokens, a backend that takes each token as a symbol. Proofs that the
            model agrees with an automaton need that form.
    """

    task: Task
    cost: Cost
    is_causal: bool = True
    merges_prefixes: bool = False
    kind: str = "callable"
    token_backend: Backend | None = None

    @abstractmethod
    def start(self) -> State:
        """Return a batch that holds the empty word once."""

    @abstractmethod
    def extend(self, state: State, symbols: IntArray) -> State:
        """Return the batch with one or more symbols [word, position] appended to each word."""

    @abstractmethod
    def select(self, state: State, rows: np.ndarray) -> State:
        """Return a batch of the words at those rows, which may repeat."""

    @abstractmethod
    def logits(self, state: State) -> Tensor:
        """Return the logits [word, output]. If the task gives the empty word no label, any finite values suit it."""

    @property
    def device(self) -> torch.device:
        """The device of the logits."""
        return torch.device("cpu")

    @property
    def has_cache(self) -> bool:
        """Whether `extend` works only on the new symbols, instead of running each word again."""
        return True

    @property
    def shares_prefixes(self) -> bool:
        """Whether the logits of all prefixes of a word cost about as much as those of the word alone."""
        return self.has_cache

    @property
    def has_own_threads(self) -> bool:
        """Whether it computes on threads other than torch's."""
        return False

    @property
    def is_thread_safe(self) -> bool:
        """Whether several threads may each run a batch at the same time, on one core each."""
        return False

    def with_task(self, task: Task) -> Self:
        """Return the same backend for a task with another readout."""
        other = copy(self)
        object.__setattr__(other, "task", task)
        return other

    def with_referee(self, referee: Backend, doubt: float) -> Self:
        """Return a backend in which `referee` decides each fed-back answer whose margin is at most `doubt`.

        This matters only if the task writes the model's answer after each symbol into its input before the next.
        """
        return self

    def working(self) -> AbstractContextManager:
        """Return a context for a long run of calls, in which torch's idle threads do not spin beside the backend's."""
        return torch_on_one_thread() if self.has_own_threads else nullcontext()

    # One batch each, with nothing charged.

    def run_words(self, words: Words) -> Tensor:
        """Return the logits [word, output] of whole words."""
        return self.logits(self._state_of(words))

    def run_prefixes(self, words: Words) -> Tensor:
        """Return the logits [word, length + 1, output] of every prefix."""
        if not self.has_cache:
            return torch.stack([self.run_words(words[:, :end]) for end in range(words.shape[1] + 1)], 1)
        state = self._state_of(words[:, :0])
        logits = [self.logits(state)]
        for column in _array(words).T:
            logits.append(self.logits(state := self.extend(state, column[:, None])))
        return torch.stack(logits, 1)

    def run_trie(self, prefixes: Tensor, suffixes: SuffixTrie) -> Tensor:
        """Return the logits [prefix, suffix, output] of each prefix followed by each suffix."""
        # The trie's nodes are the suffixes, and `level` is the slice of those of one length. A node has a `parent` node
        # and a last symbol (`symbols`). `joined` writes out each prefix followed by each of some suffixes.
        levels, count = [], len(prefixes)
        state, parents = self._state_of(prefixes) if self.has_cache else None, slice(-1, 0)
        for length in range(1, int(suffixes.lengths[-1]) + 1):
            level = suffixes.level(length)
            if self.has_cache:
                rows = np.arange(count)[:, None] * (parents.stop - parents.start) + suffixes.parent[level]
                symbols = np.tile(suffixes.symbols[level], count)[:, None]
                state, parents = self.extend(self.select(state, rows.ravel() - parents.start), symbols), level
                logits = self.logits(state)
            else:
                logits = self.word_logits(suffixes.joined(prefixes, level, length))
            levels.append(logits.reshape(count, -1, len(self.task.outputs)))
        return torch.cat(levels, 1)

    def _state_of(self, words: Words) -> State:
        state = self.select(self.start(), np.zeros(len(words), np.int64))
        return self.extend(state, _array(words)) if words.shape[1] else state

    # Any number of words, charged to the budget if one is given.

    def word_logits(self, words: Words, budget: Budget | None = None) -> Tensor:
        """Return the logits [word, output] of whole words."""
        _charge(budget, self.words_work(*words.shape))
        step = self.word_batch(words.shape[1])
        return _joined(self.run_words(words[first : first + step]) for first in range(0, len(words), step))

    def prefix_batches(self, words: Words, budget: Budget | None = None) -> Iterator[Tensor]:
        """Yield the logits [word, length + 1, output] of every prefix, for one batch of words at a time."""
        _charge(budget, self.prefixes_work(*words.shape))
        step = self.prefix_batch(words.shape[1])
        for first in range(0, len(words), step):
            yield self.run_prefixes(words[first : first + step])

    def prefix_logits(self, words: Words, budget: Budget | None = None) -> Tensor:
        """Return the logits [word, length + 1, output] of every prefix."""
        return _joined(self.prefix_batches(words, budget))

    def trie_logits(self, prefixes: Tensor, suffixes: SuffixTrie, budget: Budget | None = None) -> Tensor:
        """Return the logits [prefix, suffix, output]. The caller sizes the batch by `trie_cost`."""
        _charge(budget, self.trie_cost(prefixes.shape[1], suffixes.level_sizes).work(len(prefixes)))
        return self.run_trie(prefixes, suffixes)

    def decode(self, state: State, symbols: IntArray, length: int, budget: Budget) -> State:
        """Do `extend` and charge its work. `length` is that of the words after `symbols` [word, position]."""
        tokens = self.task.encoding.token_count
        new = tokens(length) - tokens(length - symbols.shape[1]) if self.has_cache else tokens(length)
        budget.spend(self.cost.pass_work(len(symbols), new, tokens(length)))
        return self.extend(state, symbols)

    # Estimates of work, and batch sizes. To `cost`, a *row* is one token sequence in a batch, given as the number of
    # tokens to compute and the number in all, with the cached ones. A forward pass takes `fixed_work`, plus `row_work`
    # and `row_floats` of memory for each row. `filled` rounds a number of rows up to the groups that the hardware runs
    # together, and a pass over fewer than `full_rows` is no faster.

    def words_work(self, count: int, length: int) -> float:
        """Estimate the work of `word_logits` on so many words."""
        tokens = self.task.encoding.token_count(length)
        return self.cost.pass_work(count, tokens, tokens)

    def word_batch(self, length: int) -> int:
        """Return how many words make one batch of `run_words`."""
        tokens = self.task.encoding.token_count(length)
        return self.cost.batch_rows(tokens, tokens)

    def prefixes_work(self, count: int, length: int) -> float:
        """Estimate the work of `prefix_logits` on so many words."""
        passes = math.ceil(count / self.prefix_batch(length)) * len(self._pass_sizes(length))
        return passes * self.cost.fixed_work + self.cost.filled(count) * self.work_per_word(length)

    def work_per_word(self, length: int) -> float:
        """Estimate the work that one more word adds to a batch of `run_prefixes`."""
        return sum(self.cost.row_work(size, size) for size in self._pass_sizes(length))

    def labelling_work(self, length: int, is_enumerated: bool) -> float:
        """Estimate the work of one more word's label. `is_enumerated` says that all words of its length are run."""
        tokens = self.task.encoding.token_count(length)
        # If a label can forbid the next symbol (the task has a `sink`), all of a word's prefixes must be labelled too.
        return self.work_per_word(length) if self.task.sink else self.cost.row_work(tokens, tokens)

    def prefix_batch(self, length: int) -> int:
        """Return how many words make one batch of `run_prefixes`."""
        sizes = self._pass_sizes(length)
        most = self.cost.batch_rows(sizes[-1], sizes[-1])
        return max(most // len(sizes), min(most, self._amortising_batch(length)))

    def trie_cost(self, length: int, levels: Sequence[float]) -> BatchCost:
        """Estimate `run_trie` for prefixes of that length, and `levels[d]` suffixes of d + 1 symbols."""
        cost, tokens = self.cost, self.task.encoding.token_count
        sizes = [tokens(length + depth) for depth in range(len(levels) + 1)]
        new = np.diff(sizes).tolist() if self.has_cache else sizes[1:]
        work = sum(count * cost.row_work(added, size) for count, added, size in zip(levels, new, sizes[1:]))
        work += cost.row_work(sizes[0], sizes[0]) if self.has_cache else 0
        return cost.batch_cost(work, max(levels) * cost.row_floats(new[-1], sizes[-1]), passes=len(levels))

    def generation_work(self, length: int) -> float:
        """Estimate the work of generating one word, a symbol at a time, if it shares no prefix with another."""
        sizes = map(self.task.encoding.token_count, range(1, length + 1))
        return sum(self.cost.row_work(1 if self.has_cache else size, size) for size in sizes)

    def affordable_length(self, covered: int = -1) -> int:
        """Return the length up to which single words are worth running.

        A word that fills a language model's context takes minutes, so the work on one word is limited to
        `MAX_WORD_WORK`. The result is still at least 2 * `covered` + 2, if the task allows that length. `covered` is
        the length up to which all words have been run, and samples that are barely longer would add little.
        """
        if 2 * covered + 2 >= (longest := self.task.max_length):
            return longest
        return max(bisect_right(range(longest + 1), MAX_WORD_WORK, key=self.work_per_word) - 1, 2 * covered + 2)

    def round_size(self, length: int) -> int:
        """Return how many words to sample between two checks of the budget."""
        count = max(ROUND_WORK / (self.work_per_word(length) + 1), self._amortising_batch(length))
        return self.cost.filled(int(np.clip(count, ROUND_WORDS[0], max(ROUND_WORDS[1], self.cost.full_rows))))

    def _pass_sizes(self, length: int) -> list[int]:
        """Return the number of tokens in each forward pass that the prefixes of one word take."""
        encoding = self.task.encoding
        if self.shares_prefixes:  # the tokens up to the word's last symbol, each with its own closing tokens
            return [encoding.prefix_token_count(length) * (1 + closing_token_count(encoding))]
        return [encoding.token_count(end) for end in range(length + 1)]

    def _amortising_batch(self, length: int) -> int:
        """Return the batch size that keeps overhead small when each prefix takes its own forward pass."""
        if self.shares_prefixes:
            return 1
        return math.ceil((length + 1) * self.cost.fixed_work / MAX_OVERHEAD / (self.work_per_word(length) + 1))

    # Precision. Some backends only approximate the *definitive* logits, those of the model as the user runs it. The
    # defaults describe one that is definitive itself; `MixedPrecisionBackend` overrides them.

    @property
    def allowance(self) -> float:
        """The most by which each logit is assumed to differ from the definitive one."""
        return 0.0

    @property
    def threshold(self) -> float:
        """A label whose margin is at most this must go through `recheck`. It is 0 if no label has to."""
        return 0.0

    @property
    def rounding(self) -> float:
        """How much smaller a margin may be in the definitive logits than in those of `exact`."""
        return 0.0

    @property
    def ties(self) -> frozenset[int]:
        """The lengths at which `recheck` met a *tie*: a word whose label changes with rounding, say by batch size."""
        return frozenset()

    @property
    def exact(self) -> Backend:
        """The backend that runs the weights in float64, or calls the user's model if its weights are not known."""
        return self

    @property
    def precise(self) -> Backend:
        """A backend with the logits of `exact`, whose `recheck` still gives close calls to `definitive`."""
        return self

    @property
    def definitive(self) -> Backend:
        """The backend that runs the model as the user does, and so decides any label that is in doubt."""
        return self

    def recheck(self, words: IntArray, logits: Tensor, budget: Budget | None = None) -> Tensor:
        """Return the definitive logits [word, output] of words to which this backend gave `logits`."""
        return logits.double()

    def audit(self, word: Word | None) -> None:
        """Raise if an approximation that has been used is far from the definitive logits on this word."""
        return None

    def note_ties(self, lengths: Iterable[int]) -> None:
        """Record ties that a copy of this backend met in another process."""
        return None

    def is_undecidable(self, word: IntArray) -> bool:
        """Return whether the label of this word [1, length] depends on how the user's own code would round.

        That can be so only if that code is not available to run, as when only its weights were given.
        """
        return False


class WholeWordBackend(Backend):
    """A backend that keeps nothing between calls, so its state is the words themselves."""

    @abstractmethod
    def run_words(self, words: Words) -> Tensor: ...

    @property
    def has_cache(self) -> bool:
        return False

    def start(self) -> State:
        return ints([[]])

    def extend(self, state: State, symbols: IntArray) -> State:
        return ints(np.hstack([state, symbols]))

    def select(self, state: State, rows: np.ndarray) -> State:
        return state[rows]

    def logits(self, state: State) -> Tensor:
        return self.word_logits(state)


def _array(words: Words) -> IntArray:
    return ints(words.cpu() if isinstance(words, Tensor) else words)


def _charge(budget: Budget | None, work: float) -> None:
    if budget is not None:
        budget.spend(work)


def _joined(batches: Iterable[Tensor]) -> Tensor:
    parts = list(batches)
    return parts[0] if len(parts) == 1 else torch.cat(parts)
