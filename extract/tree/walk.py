"""Every word up to one length, with a shared cache.

A batch of prefixes grows a small subtree each in one pass through the blocks. That is a *stride*. So a word costs one
token's work, and a prefix's keys and values are copied once for a whole subtree. The walk is depth first, so memory
holds one batch for each stride, and a label for each word.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.levelled.behaviour import Behaviour, stacked
from cachestate.base.arrays import BoolArray, IntArray, ints
from cachestate.base.budget import Budget
from cachestate.question.called import Called
from cachestate.question.labelling import LabelTable
from cachestate.question.question import Question
from cachestate.question.runner import Branches, Runner, is_caching
from cachestate.transformer.block import Cache

SUBTREE = 40  # nodes at most: attention within a subtree is dense, so a larger one wastes scores
BYTES_PER_WORD = 64  # its label, and the tables that minimising takes
WORK_PER_WORD = 10_000  # reading its label, then minimising and covering it
WORK_PER_BATCH = 2e7  # the calls round each pass
WAITING_BYTES = 6e8  # for the caches of all strides that wait; more would gain no speed
BYTES_PER_CACHED = 24  # a float64, in the parent's cache, the child's, and the longer one that a pass makes
OVERDRAFT = 0.5  # of the work allowed. A forecast can be short, and a walk that is cut off is lost whole.
FORBIDDEN = -2  # in place of the label of a word whose last symbol may not come


class OutOfBudget(Exception):
    def __init__(self, budget: str) -> None:
        self.budget = budget  # "seconds" or "memory"


@dataclass(frozen=True)
class Walked:
    question: Question
    names: tuple[str, ...]
    empty: int | None  # the label of the empty word
    labels: list[IntArray]  # [level][live prefix, symbol] places in `names`; prefixes in the order of their words
    margins: list[float]  # [length] the least
    work: float

    @property
    def length(self) -> int:
        return len(self.labels)

    @property
    def counts(self) -> list[int]:
        """[level] the words that were tried."""
        return [level.size for level in self.labels]

    def behaviour(self) -> Behaviour:
        """Each level has a node for each live prefix, and then one for the sink if any word has died."""
        symbols = len(self.question.alphabet)
        names = self.names if self.question.sink is None else (*self.names, self.question.sink)
        first, targets, letters = [0, 1], [], []
        sink_row = np.zeros((0, symbols), np.int32)
        for level in self.labels:
            letter = np.concatenate([level, sink_row])
            live = letter != FORBIDDEN
            live_nodes = int(live.sum())
            node = np.where(live, live.cumsum(dtype=np.int32).reshape(live.shape) - 1, live_nodes)
            targets.append(first[-1] + node)
            letters.append(np.where(live, letter, len(names) - 1))
            sink_row = np.full((0 if live.all() else 1, symbols), FORBIDDEN, np.int32)
            first.append(first[-1] + live_nodes + len(sink_row))
        levels = stacked(first, targets, letters, symbols).in_word_order()
        return Behaviour(self.question.alphabet, names, levels, self.empty).trimmed()


@dataclass(frozen=True)
class _Batch:
    """Prefixes of one length that wait to be grown."""

    length: int
    cache: Cache | None
    allowed: BoolArray  # [prefix, symbol] what may come next


def walk(runner: Runner, length: int, budget: Budget, tried: Callable[[int], object] = lambda words: None) -> Walked:
    """`tried` is told of each batch of words. Raises `OutOfBudget` if the walk cannot be finished."""
    return _Walk(runner, length, budget, tried).run()


class _Walk:
    def __init__(self, runner: Runner, length: int, budget: Budget, tried: Callable[[int], object]) -> None:
        self.runner, self.question = runner, runner.question
        self.symbols = len(self.question.alphabet)
        self.length, self.budget, self.tried = length, budget, tried
        self.most_work = (1 + OVERDRAFT) * budget.work
        self.table = LabelTable(self.question.readout.known_labels)
        self.allows = np.zeros((0, self.symbols), bool)  # [label, symbol]
        self.labels: list[list[IntArray]] = [[] for _ in range(length)]  # [level][batch] in the order of the words
        self.margins = np.full(length + 1, np.inf)
        self.subtrees: dict[int, Branches] = {}  # by depth
        self.words = 0
        self.work = 0.0

    def run(self) -> Walked:
        empty = None
        allowed = np.ones((1, self.symbols), bool)
        if self.question.has_empty:
            labels = self.label(self.runner.last_logits(ints([[]]))[None], [0], np.ones((1, 1), bool))
            empty = int(labels[0, 0])
            allowed = self.allowed_after(labels[0])
        if is_caching(self.runner) and self.length:
            self.descend(_Batch(0, self.runner.start(), allowed))
        elif isinstance(self.runner, Called) and self.runner.shares_prefixes and self.length and not self.question.sink:
            self.by_longest_words(self.runner)
        else:
            self.one_by_one(allowed)
        levels = [np.concatenate([ints([]), *batches], None).reshape(-1, self.symbols) for batches in self.labels]
        return Walked(self.question, self.table.names, empty, levels, self.margins.tolist(), self.work)

    def pay(self, rows: int, words: int, new: int, total: int) -> None:
        """Before a pass that labels `words` words, with `rows` rows of `new` tokens that fill `total` positions."""
        work = self.runner.cost.pass_work(rows, new, total) + words * WORK_PER_WORD + WORK_PER_BATCH
        self.words += words
        self.work += work
        if self.words * BYTES_PER_WORD > self.budget.memory:
            raise OutOfBudget("memory")
        if self.work > self.most_work or self.budget.is_late():
            raise OutOfBudget("seconds")
        self.budget.spend(work)
        self.tried(words)

    def label(self, logits: Tensor, lengths: np.ndarray | list[int], live: BoolArray) -> IntArray:
        """[row, node] for logits [row, node, output] of words with `lengths` [node], where they are `live`."""
        rows = logits.flatten(0, 1) if live.all() else logits[torch.from_numpy(live)]
        reading = self.question.readout.read(rows)
        labels = np.full(live.shape, FORBIDDEN, np.int32)
        labels[live] = self.table.numbers(reading)
        margins = np.full(live.shape, np.inf)
        margins[live] = reading.margin
        np.minimum.at(self.margins, lengths, margins.min(0))
        return labels

    def allowed_after(self, labels: IntArray) -> BoolArray:
        """[word, symbol] for the labels [word] of live words."""
        if self.question.sink is None:
            return np.ones((len(labels), self.symbols), bool)
        if labels.max(initial=-1) >= len(self.allows):
            self.allows = np.vstack([self.allows, self.question.allows(self.table.names[len(self.allows) :])])
        return self.allows[labels]

    def descend(self, root: _Batch) -> None:
        """Recursion would go as deep as the words are long, so the batches that wait are kept on a stack."""
        stack = [iter([root])]
        while stack:
            if (batch := next(stack[-1], None)) is None:
                stack.pop()
            else:
                stack.append(self.stride(batch))

    def depth_at(self, length: int) -> int:
        """Strides are aligned to the end, where nearly all the words are. Forbidden symbols would waste a deep one."""
        deepest = 1
        while self.question.sink is None and self.level_starts(deepest + 1)[-1] <= SUBTREE:
            deepest += 1
        return (self.length - length - 1) % deepest + 1

    def level_starts(self, depth: int) -> list[int]:
        """[depth + 1] the first node of each level of a complete subtree, and then the number of nodes."""
        return [sum(self.symbols**above for above in range(1, level + 1)) for level in range(depth + 1)]

    def subtree(self, depth: int) -> Branches:
        if depth not in self.subtrees:
            parents = [node // self.symbols - 1 for node in range(self.level_starts(depth)[-1])]
            self.subtrees[depth] = Branches.of(parents, len(self.question.suffix), self.runner.device)
        return self.subtrees[depth]

    def stride(self, batch: _Batch) -> Iterator[_Batch]:
        """Labels the subtrees of a batch, and gives their live leaves as new batches."""
        depth = self.depth_at(batch.length)
        starts, branches = self.level_starts(depth), self.subtree(depth)
        rows, nodes, new = len(batch.allowed), starts[-1], len(branches.depth)
        self.pay(rows, rows * nodes, new, len(self.question.prompt) + batch.length + new)

        symbols = np.broadcast_to(ints(np.arange(nodes) % self.symbols), (rows, nodes))
        assert is_caching(self.runner)
        logits, cache = self.runner.extend(batch.cache, symbols, branches)
        lengths = batch.length + np.repeat(np.arange(1, depth + 1), np.diff(starts))
        live = batch.allowed if depth == 1 else np.ones((rows, nodes), bool)  # nothing is forbidden in a deeper one
        labels = self.label(logits, lengths, live)
        for level in range(depth):
            own = labels[:, starts[level] : starts[level + 1]]
            self.labels[batch.length + level].append(own.reshape(-1, self.symbols))
        if batch.length + depth == self.length:
            return iter(())
        return self.leaves(batch.length + depth, labels[:, starts[-2] :], branches.sees[starts[-2] : nodes], cache)

    def leaves(self, length: int, labels: IntArray, sees: Tensor, cache: Cache) -> Iterator[_Batch]:
        """For leaves with `labels` [row, leaf], each of which `sees` [leaf, token] its path among the new tokens."""
        device = self.runner.device
        before = cache.length - sees.shape[1]
        path = sees.nonzero()[:, 1].view(len(sees), -1) + before
        columns = torch.cat([torch.arange(before, device=device).expand(len(sees), -1), path], 1)  # [leaf, position]
        row, leaf = (labels != FORBIDDEN).nonzero()
        step = self.batch_size(length, columns.shape[1])
        for first in range(0, len(row), step):
            part = slice(first, first + step)
            own_rows, own_leaves = (torch.from_numpy(numbers[part]).to(device) for numbers in (row, leaf))
            allowed = self.allowed_after(labels[row[part], leaf[part]])
            yield _Batch(length, cache.picked(own_rows, columns[own_leaves]), allowed)

    def batch_size(self, length: int, positions: int) -> int:
        """For prefixes of that length, whose caches fill `positions`. A batch waits in memory for each stride."""
        new = len(self.subtree(self.depth_at(length)).depth)
        strides = 1 + self.length // self.depth_at(length)
        row_bytes = BYTES_PER_CACHED * (positions + new) * max(self.runner.cost.cached, 1)
        waiting = int(min(self.budget.memory / 4, WAITING_BYTES) / strides / row_bytes)
        return max(min(self.runner.cost.batch_rows(new, positions + new), waiting), 1)

    def by_longest_words(self, runner: Called) -> None:
        """Without a cache, but causal: a pass over each word of the full length labels all the shorter ones too.

        A batch is a few heads, each with every tail.
        """
        tokens = len(self.question.prompt) + self.length
        most = runner.cost.batch_rows(tokens, tokens)
        depth = max(size for size in range(self.length + 1) if self.symbols**size <= most)
        tails = _spelt(np.arange(self.symbols**depth), self.symbols, depth)
        heads, step = self.symbols ** (self.length - depth), _round_down(most // len(tails))
        split = self.length - depth
        batch = np.empty((step, len(tails), self.length), np.int32)  # [head, tail, position]
        batch[:, :, split:] = tails
        for head in range(0, heads, step):
            own = _spelt(np.arange(head, min(head + step, heads)), self.symbols, split)
            batch[: len(own), :, :split] = own[:, None]
            words = batch[: len(own)].reshape(-1, self.length)
            rows, lengths = _new_prefixes(head * len(tails), len(words), self.symbols, self.length)
            self.pay(len(words), len(rows), tokens, tokens)
            reading = self.question.readout.read(runner.logits_at(words, rows, lengths))
            labels, firsts = self.table.numbers(reading), np.flatnonzero(np.diff(lengths, prepend=0))
            np.minimum.at(self.margins, lengths[firsts], np.minimum.reduceat(reading.margin, firsts))
            for length, own in zip(lengths[firsts], np.split(labels, firsts[1:])):
                self.labels[length - 1].append(own)

    def one_by_one(self, allowed: BoolArray) -> None:
        """Without a cache: each word that may come takes a forward pass of its own."""
        words = np.zeros((1, 0), np.int32)
        for length, level in enumerate(self.labels, 1):
            prefix, symbol = allowed.nonzero()
            words = np.column_stack([words[prefix], ints(symbol)])
            tokens = len(self.question.prompt) + length + len(self.question.suffix)
            step = _round_down(self.runner.cost.batch_rows(tokens, tokens))
            found = np.empty(len(words), np.int32)
            for first in range(0, len(words), step):
                batch = words[first : first + step]
                self.pay(len(batch), len(batch), tokens, tokens)
                logits = self.runner.last_logits(batch)
                found[first : first + step] = self.label(logits[:, None], [length], np.ones((len(batch), 1), bool))[
                    :, 0
                ]
            labels = np.full(allowed.shape, FORBIDDEN, np.int32)
            labels[allowed] = found
            level.append(labels)
            allowed = self.allowed_after(found)


def _spelt(numbers: np.ndarray, symbols: int, length: int) -> IntArray:
    """[word, position] the words of that length with those places in their order."""
    return ints(numbers[:, None] // symbols ** np.arange(length - 1, -1, -1) % symbols)


def _new_prefixes(first: int, count: int, symbols: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and the lengths, shortest first, of the prefixes that no earlier word has, among words in order.

    A prefix that is k symbols short of the full length is new in each word whose number symbols^k divides.
    """
    spans = [symbols**missing for missing in reversed(range(length))]
    rows = [np.arange(-first % span, count, span) for span in spans]
    return np.concatenate(rows), np.repeat(np.arange(1, length + 1), list(map(len, rows)))


def _round_down(rows: int) -> int:
    """To a power of two, so that a library that compiles for each shape meets few."""
    return 1 << (rows.bit_length() - 1)
