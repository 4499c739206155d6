"""A backend that writes each word as a token sequence, in which one symbol may take several tokens.

A *backend* computes a model's logits on words, and `Backend` documents the methods that are overridden here. The *task*
says how a word is written in tokens (its `encoding`), and lists the answers among which the model chooses (its
`outputs`). The token sequences are run by a `Method`, which may compute their common prefixes only once.

An answer's *score* is its logit. If some answer has several tokens, every score is instead the sum of the log
probabilities of the answer's tokens. With *feedback*, the model's answer after each symbol is written into its input
before the next symbol, so a word's proper prefixes must be run before the word.

The scores of recent words are memoised, and the run's budget is charged only for the words that were really run. *Work*
is in units of about one multiplication. It is counted from the sizes of the forward passes, and not from the clock.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from cachestate.backends.backend import Backend, State, WholeWordBackend, Words
from cachestate.backends.callable import IMPOSSIBLE
from cachestate.backends.cost import GRANULE_WORK, BatchCost, Cost
from cachestate.backends.sequences.plain import Columns, Method
from cachestate.backends.suffix_trie import SuffixTrie
from cachestate.tasks.encoding import Symbols, Tokens, closing_token_count
from cachestate.tasks.task import Task
from cachestate.tasks.text_encoding import TextEncoding
from cachestate.util.arrays import FloatArray, IntArray
from cachestate.util.budget import Budget
from cachestate.util.errors import Error

MEMO_WORDS, MEMO_FLOATS = 2**15, 2**22  # the limits of the memo: about 15 MB of words, and 32 MB of scores
WORK_PER_WORD, WORK_PER_TOKEN = 2e5, 1e4  # Python's overhead, for tokenising a word and finding its shared prefix
BATCH_WORDS = 2**12  # the most words that are tokenised at once

_LOCK = threading.RLock()  # a method keeps state between passes, and several threads may share one backend


def answers_of(task: Task) -> tuple[Tokens, ...]:
    """Return each of the task's answers as indices into the model's logits: token ids, or a classifier's class."""
    encoding = task.encoding
    return encoding.answers if isinstance(encoding, TextEncoding) else tuple((output,) for output in task.output_ids)


def columns_of(task: Task) -> Columns:
    """Return the entries of the logits that the task's answers need."""
    answers = answers_of(task)
    ids = dict.fromkeys(token for answer in answers for token in answer)
    return Columns(tuple(ids), are_normalised=max(map(len, answers)) > 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class SequenceBackend(WholeWordBackend):
    """Computes the score of each answer after a word, and returns those scores as the word's logits.

    Attributes:
        task: How words become tokens, and scores become labels.
        methods: The ways to run the model, fastest first. A sequence goes to the first that takes its length.
        kind: What runs the model: "native" (cachestate's own forward pass), "transformers", or "callable".
        dtype: The float type in which the model computes.
        positions: The most tokens that the model takes.
        is_causal: Whether a token's logits are independent of later tokens.
        merges_prefixes: Whether the first method computes the common prefix of two sequences only once.
        referee: With feedback, the backend that runs the model's own forward pass, in its own dtype. It chooses the
            answer to feed back wherever rounding could change the choice.
        doubt: The referee is asked if the best score minus the second best is at most this.
        token_backend: The same model with each token as a symbol, which proofs need; None if there is none.
    """

    task: Task
    methods: tuple[Method, ...]
    kind: str = "callable"
    dtype: torch.dtype
    positions: int
    is_causal: bool = True
    merges_prefixes: bool = False
    referee: SequenceBackend | None = None
    doubt: float = 0.0
    token_backend: Backend | None = None
    # The memo: each recent word's scores [output] and, with feedback, the model's answer after each of its symbols.
    _scores: dict[Symbols, FloatArray] = field(default_factory=dict, init=False)
    _written: dict[Symbols, Symbols] = field(default_factory=dict, init=False)

    @property
    def cost(self) -> Cost:  # type: ignore[override]
        return self.methods[0].cost

    @property
    def shares_prefixes(self) -> bool:
        return self.merges_prefixes or self._has_feedback

    def with_referee(self, referee: Backend, doubt: float) -> Self:
        if not self._has_feedback or referee is self or (self.referee is referee and self.doubt == doubt):
            return self
        assert isinstance(referee, SequenceBackend)
        return replace(self, referee=referee, doubt=doubt)

    def text_of(self, word: Symbols) -> str:
        """Return the model's input for a word, as text. The task must spell its symbols by a `TextEncoding`."""
        assert isinstance(self.task.encoding, TextEncoding)
        with _LOCK:
            self.scores([word] if self._has_feedback else [])  # to find the answers that are fed back
            return self.task.encoding.text_of(word, self._written.get(word[:-1], ()))

    def run_words(self, words: Words) -> Tensor:
        return self.scores([*map(tuple, words.tolist())])

    def run_prefixes(self, words: Words) -> Tensor:
        ends = range(words.shape[1] + 1)
        prefixes = [word[:end] for word in map(tuple, words.tolist()) for end in ends]
        return self.scores(prefixes).view(len(words), len(ends), -1)

    def run_trie(self, prefixes: Tensor, suffixes: SuffixTrie) -> Tensor:
        endings = [row[:length] for row, length in zip(suffixes.words.tolist(), suffixes.lengths.tolist())]
        words = [(*prefix, *ending) for prefix in prefixes.tolist() for ending in endings]
        return self.scores(words).view(len(prefixes), len(endings), -1)

    def scores(self, words: Sequence[Symbols]) -> Tensor:
        """Return the scores [word, output] of words of any lengths."""
        with _LOCK:
            if len(self._scores) > min(MEMO_WORDS, MEMO_FLOATS / len(self.task.outputs)):
                self._scores.clear()
                self._written.clear()
            if not self.task.has_empty_word:
                self._scores[()] = np.zeros(len(self.task.outputs))  # a placeholder, which is never given a label
            for group in self._missing(words):
                for first in range(0, len(group), BATCH_WORDS):
                    self._compute(group[first : first + BATCH_WORDS])
            return torch.from_numpy(np.array([self._scores[word] for word in words]))

    @property
    def _has_feedback(self) -> bool:
        return isinstance(self.task.encoding, TextEncoding) and self.task.encoding.file.feedback

    def _missing(self, words: Sequence[Symbols]) -> list[list[Symbols]]:
        """Return the words that are not in the memo, in sorted groups that must be run in order.

        With feedback, their missing prefixes are included, and there is one group for each length, shortest first.
        """
        if not self._has_feedback:
            return [sorted(set(words) - self._scores.keys())]
        missing: set[Symbols] = set()
        for word in words:
            while word not in self._scores and word not in missing:
                missing.add(word)
                word = word[:-1]
        return [sorted(group) for _, group in groupby(sorted(missing, key=len), len)]

    def _compute(self, words: list[Symbols]) -> None:
        """Run the words, and remember their scores and, with feedback, their answers."""
        written = [self._written.get(word[:-1], ()) for word in words]
        # `IMPOSSIBLE` is a finite stand-in for a score of minus infinity.
        scores = self._answer_scores(self.task.encoding.sequences(words, written)).clip(min=IMPOSSIBLE)
        if self._has_feedback:
            answers, (second, best) = scores.argmax(1), np.sort(scores)[:, -2:].T
            if self.referee is not None and len(close := np.flatnonzero(best - second <= self.doubt)):
                answers[close] = self.referee.scores([words[row] for row in close]).numpy().argmax(1)
            self._written.update(zip(words, ((*before, answer) for before, answer in zip(written, answers.tolist()))))
        self._scores.update(zip(words, scores))

    def _answer_scores(self, inputs: list[Tokens]) -> FloatArray:
        """Return the scores [input, output] after those inputs."""
        answers, columns = answers_of(self.task), columns_of(self.task)
        if not columns.are_normalised:
            return self._logits(inputs)  # every answer is a single logit, so the columns are the answers
        # The log probability of an answer's token is read after the input and the answer's earlier tokens.
        answer_prefixes = {start: None for answer in answers for start in (answer[:end] for end in range(len(answer)))}
        logits = self._logits([tokens + start for start in answer_prefixes for tokens in inputs])
        logits_after = dict(zip(answer_prefixes, logits.reshape(len(answer_prefixes), len(inputs), -1)))
        column = {token: index for index, token in enumerate(columns.ids)}
        return np.column_stack(
            [
                sum(logits_after[answer[:end]][:, column[token]] for end, token in enumerate(answer))
                for answer in answers
            ]
        )

    def _logits(self, sequences: list[Tokens]) -> FloatArray:
        """Return the entries [sequence, column] that `columns_of` selects from the logits at each last token."""
        waiting, found = sorted(set(sequences)), dict[Tokens, FloatArray]()
        if (longest := max(map(len, waiting))) > self.positions:
            raise Error(
                f"a word takes {longest:,} tokens, and the model has {self.positions:,} positions; lower `max_length=`"
            )
        for method in self.methods:
            if taken := [tokens for tokens in waiting if len(tokens) <= method.max_tokens]:
                found.update(zip(taken, method.run(taken).double().numpy()))
                method.work += WORK_PER_WORD * len(taken) + WORK_PER_TOKEN * sum(map(len, taken))
                waiting = [tokens for tokens in waiting if len(tokens) > method.max_tokens]
        return np.array([found[tokens] for tokens in sequences])

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self))  # `replace` makes a copy with an empty memo

    # Charging the work that was done.

    @contextmanager
    def _charged_to(self, budget: Budget | None) -> Iterator[None]:
        """Charge the budget for the work that the methods do inside the context, plus a constant for the call."""
        methods = {*self.methods, *(self.referee.methods if self.referee else ())}
        with _LOCK:
            before = sum(method.work for method in methods)
            yield
            if budget is not None:
                budget.spend(sum(method.work for method in methods) - before + WORK_PER_WORD)

    def word_logits(self, words: Words, budget: Budget | None = None) -> Tensor:
        with self._charged_to(budget):
            return self.run_words(words)

    def prefix_batches(self, words: Words, budget: Budget | None = None) -> Iterator[Tensor]:
        step = self.prefix_batch(words.shape[1])
        for first in range(0, len(words), step):
            with self._charged_to(budget):
                logits = self.run_prefixes(words[first : first + step])
            yield logits

    def trie_logits(self, prefixes: Tensor, suffixes: SuffixTrie, budget: Budget | None = None) -> Tensor:
        with self._charged_to(budget):
            return self.run_trie(prefixes, suffixes)

    def decode(self, state: State, symbols: IntArray, length: int, budget: Budget) -> State:
        self.word_logits(state := self.extend(state, symbols), budget)  # so that `logits` finds them in the memo
        return state

    # Estimates of work, for planning. `cost.fixed_work` is the overhead of a forward pass, and
    # `cost.row_work(new, total)` is the work on a sequence of `total` tokens, of which only the last `new` are run.
    # `is_enumerated` says that all words of that length are run. A trie has `levels[d]` suffixes of d + 1 symbols.

    def words_work(self, count: int, length: int) -> float:
        passes = length if self._has_feedback else 1
        return passes * self.cost.fixed_work + count * self.labelling_work(length, is_enumerated=False)

    def work_per_word(self, length: int) -> float:
        return self._input_work(0) + length * self._node_work(length)

    def labelling_work(self, length: int, is_enumerated: bool) -> float:
        if is_enumerated and self.merges_prefixes:
            return self._node_work(length)
        return self.work_per_word(length) if self.shares_prefixes else self._input_work(length)

    def prefix_batch(self, length: int) -> int:
        return max(min(BATCH_WORDS, MEMO_FLOATS // len(self.task.outputs)) // (length + 1), 1)

    def trie_cost(self, length: int, levels: Sequence[float]) -> BatchCost:
        work = sum(levels) * self._node_work(length + len(levels))
        work += (self._input_work(length) - self._input_work(0)) * self.merges_prefixes  # the prefix's own symbols
        batch = min(GRANULE_WORK / work, BATCH_WORDS / sum(levels), MEMO_FLOATS / sum(levels) / len(self.task.outputs))
        # `GRANULE_WORK` is about a second's work. If one prefix with all its suffixes takes more, or exceeds a limit on
        # memory, the batch size is 0. That asks the caller for a shallower trie, unless it has only one level.
        return BatchCost(self.cost.fixed_work, work, max(int(batch), len(levels) == 1))

    def _input_work(self, length: int) -> float:
        """Estimate the work on the whole input of a word of that length."""
        encoding = self.task.encoding
        tokens = int(encoding.token_count(0) + length * encoding.tokens_per_symbol)
        return self.cost.row_work(tokens, tokens) + WORK_PER_WORD + WORK_PER_TOKEN * tokens

    def _node_work(self, length: int) -> float:
        """Estimate the work that a word of that length adds if its proper prefixes are run as well."""
        if not self.merges_prefixes:
            return self._input_work(length)
        encoding = self.task.encoding
        # Only the last symbol's tokens are new, and the *closing* tokens that follow every word, such as a question.
        new, total = encoding.tokens_per_symbol + closing_token_count(encoding), encoding.token_count(length) + 1
        return new * self.cost.row_work(total, total) / total + WORK_PER_WORD + WORK_PER_TOKEN * total
