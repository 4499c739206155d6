"""Enumeration with a shared cache.

A batch of prefixes grows a small subtree each in one pass through the blocks, so every word costs one token's
work, and a prefix's keys and values are copied once for a whole subtree. The walk is depth first, so memory
holds one batch for each stride, and a label for each word. It is repeated at greater depths while time lasts.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from tqdm import tqdm

from cachestate.automata.levelled.behaviour import stacked
from cachestate.automata.levelled.rows import FloatArray, IntArray, ints
from cachestate.extractor.budget import Budget
from cachestate.extractor.survey import Survey, behaviour_of
from cachestate.extractor.task import Branches, Task
from cachestate.transformer.block import Cache

SUBTREE = 40  # nodes at most; attention within a subtree is dense
BYTES_PER_WORD = 64  # its label, and the tables that minimising takes
FORBIDDEN = -2
GROWTH = 12  # each walk is about this many times the work of the last, so little is done twice

Job = tuple[Cache | None, np.ndarray, int]  # prefixes, the symbols that each allows, and their length


class _Late(Exception):
    pass


def run_tree(task: Task, budget: Budget) -> Survey:
    best, stopped = _Walk(task, 0, Budget(np.inf, budget.memory)).run(), None
    with budget.bar("tree", 1, "word") as bar:
        while best.length < task.length and not stopped:
            length, words, stopped = _next_length(best, task, budget)
            try:
                if length > best.length:
                    bar.unit_scale, bar.total, bar.n = True, words, 0
                    bar.set_description(f"words of up to {length} symbols", refresh=False)
                    best, stopped = _Walk(task, length, budget, bar).run(), None
            except _Late:
                stopped = "seconds"
            except MemoryError:
                stopped = "memory"
    return best.survey(stopped)


def _next_length(done: "_Walk", task: Task, budget: Budget) -> tuple[int, float, str | None]:
    """How far to walk next and about how many words that is; or the budget that allows no more."""
    counts = [1, *done.counts()]
    ratio = len(task.alphabet) if len(counts) < 3 else max((counts[-1] / max(counts[-3], 1)) ** 0.5, 1)
    walked, level, total = sum(counts), float(counts[-1]), float(sum(counts))
    pace = done.seconds / walked if done.length else 0  # the walk of length 0 times only the loading of libraries
    last_chance = pace * walked * GROWTH > budget.left / 4
    length = done.length
    while length < task.length:
        more = total + level * ratio
        if more * BYTES_PER_WORD > budget.memory / 2:
            return length, total, "memory"
        if more * pace >= 0.8 * budget.left:
            return length, total, "seconds"
        far = more > GROWTH * max(walked, 16) or length >= 2 * done.length + 4
        nearly_done = _remaining(level, ratio, task.length - length) < 4 * more
        if far and length > done.length and not (last_chance or nearly_done):
            break
        length, level, total = length + 1, level * ratio, more
    return length, total, None


def _remaining(level: float, ratio: float, steps: int) -> float:
    return level * sum(ratio ** min(step, 64) for step in range(1, min(steps, 200) + 1))


@dataclass
class _Walk:
    task: Task
    length: int
    budget: Budget
    bar: tqdm | None = None
    labels: list[list[IntArray]] = field(default_factory=list)  # [level][batch][live prefix, symbol]
    empty: int | None = None
    margins: FloatArray = field(default_factory=lambda: np.zeros(0))  # [length] the least
    seconds: float = 0.0
    words: int = 0
    subtrees: dict[int, Branches] = field(default_factory=dict)

    def run(self) -> "_Walk":
        task, started = self.task, time.monotonic()
        self.labels = [[] for _ in range(self.length)]
        self.margins = np.full(self.length + 1, np.inf)
        if task.has_empty:
            self.empty = int(self.label(next(task.batches_along(ints([[]])))[0], 0)[0])
        allows = task.labeller.allows()
        allowed = np.ones(len(task.alphabet), bool) if allows is None or self.empty is None else allows[self.empty]
        if not task.causal:
            self.one_by_one(allowed)
        elif self.length:
            past = task.network.run(task.tokens([task.prompt]))[1] if task.prompt else None
            self.descend(past, allowed[None], 0)
        self.seconds = max(time.monotonic() - started, 1e-9)
        return self

    def counts(self) -> list[int]:
        """The words tried at each length."""
        return [sum(batch.size for batch in level) for level in self.labels]

    def label(self, logits: FloatArray, lengths: np.ndarray | int, live: np.ndarray | None = None) -> IntArray:
        """`live` marks the rows that are words; the others follow a forbidden symbol."""
        self.words += len(logits)
        if self.words * BYTES_PER_WORD > self.budget.memory and self.length:
            raise MemoryError
        if self.budget.left < 0 and self.length:
            raise _Late
        if self.bar is not None:
            self.bar.update(len(logits))
        found, margins = self.task.labeller(logits if live is None else logits[live])
        np.minimum.at(self.margins, np.resize(lengths, len(logits))[slice(None) if live is None else live], margins)
        if live is None:
            return found
        labels = np.full(len(logits), FORBIDDEN, np.int32)
        labels[live] = found
        return labels

    def descend(self, past: Cache | None, allowed: np.ndarray, level: int) -> None:
        """Grow a stride from the prefixes in `past`, which allow the symbols `allowed` [prefix, symbol].

        Recursion would go as deep as the words are long, so the batches that wait are kept on a stack.
        """
        stack = [iter([(past, allowed, level)])]
        while stack:
            if (job := next(stack[-1], None)) is None:
                stack.pop()
            else:
                stack.append(self.stride(*job))

    def depth_at(self, level: int) -> int:
        """Strides are aligned to the end, where nearly all the words are. Forbidden symbols would waste a deep one."""
        symbols, depth = len(self.task.alphabet), 1
        while not self.task.sink and sum(symbols**d for d in range(1, depth + 2)) <= SUBTREE:
            depth += 1
        return (self.length - level - 1) % depth + 1

    def stride(self, past: Cache | None, allowed: np.ndarray, level: int) -> Iterator[Job]:
        task, symbols, depth, rows = self.task, len(self.task.alphabet), self.depth_at(level), len(allowed)
        bounds = np.cumsum([0] + [symbols**d for d in range(1, depth + 1)])
        branches = self.branches(depth)
        tokens = task.tokens(np.resize(task.symbols, bounds[-1])).expand(rows, -1)
        logits, cache = task.grow(tokens, branches, past)
        flat = logits.cpu().numpy().reshape(rows * bounds[-1], -1)
        labels = self.label(
            flat, level + np.repeat(np.arange(1, depth + 1), np.diff(bounds)), allowed.ravel() if task.sink else None
        ).reshape(rows, -1)
        for d in range(depth):
            self.labels[level + d].append(labels[:, bounds[d] : bounds[d + 1]].reshape(-1, symbols))
        if level + depth == self.length:
            return
        del logits, flat
        leaves = labels[:, bounds[-2] :]
        row, leaf = (leaves != FORBIDDEN).nonzero()
        before = cache.length - len(branches.depth)
        own = branches.sees[bounds[-2] : bounds[-1]].nonzero()[:, 1].view(-1, depth) + before
        columns = torch.cat([torch.arange(before, device=own.device).expand(len(own), -1), own], 1)
        new = len(self.branches(self.depth_at(level + depth)).depth)
        strides = 1 + (self.length if task.sink else self.length // depth)
        step = min(task.batch_rows(new, before + depth + new), self.rows_within_memory(before + depth + new, strides))
        for start in range(0, len(row), step):
            part = slice(start, start + step)
            index = task.tokens(row[part])[:, None], columns[task.tokens(leaf[part])]
            child = cache.map(lambda held, i=index: held.transpose(1, 2)[i].transpose(1, 2), before + depth)  # type: ignore[misc]
            allows = task.labeller.allows()
            onward = (
                np.ones((len(index[0]), symbols), bool) if allows is None else allows[leaves[row[part], leaf[part]]]
            )
            yield child, onward, level + depth

    def rows_within_memory(self, positions: int, strides: int) -> int:
        cache = sum(len(block.key.bias) + len(block.value.bias) for block in self.task.network.blocks)
        return max(int(min(self.budget.memory / 4, 6e8) / strides / (24 * positions * max(cache, 1))), 1)

    def branches(self, depth: int) -> Branches:
        """The complete tree of that depth, level by level."""
        made = self.subtrees
        if depth not in made:
            symbols = len(self.task.alphabet)
            size = sum(symbols**d for d in range(1, depth + 1))
            made[depth] = Branches.of(
                [n // symbols - 1 for n in range(size)], self.task.suffix, self.task.network.device
            )
        return made[depth]

    def one_by_one(self, allowed: np.ndarray) -> None:
        """A model that looks ahead has no cache: each word takes a forward pass of its own."""
        task, symbols = self.task, len(self.task.alphabet)
        words, live = np.zeros((1, 0), np.int32), allowed
        for level in self.labels:
            words = np.column_stack([np.repeat(words, symbols, 0), np.resize(np.arange(symbols), len(words) * symbols)])
            step = task.batch_rows(size := len(task.prompt) + words.shape[1] + len(task.suffix), size)
            labels = [np.zeros(0, np.int32)]
            for start in range(0, len(words), step):
                labels.append(
                    self.label(
                        task.last_logits(words[start : start + step]), words.shape[1], live[start : start + step]
                    )
                )
            found, allows = np.concatenate(labels), task.labeller.allows()
            level.append(found.reshape(-1, symbols))
            words, found = ints(words[found != FORBIDDEN]), found[found != FORBIDDEN]
            live = np.ones(len(words) * symbols, bool) if allows is None else allows[found].ravel()

    def survey(self, stopped: str | None) -> Survey:
        task, symbols = self.task, len(self.task.alphabet)
        names, first, targets, letters = task.names, [0, 1], [], []
        sink = np.zeros((0, symbols), np.int32)
        for level in self.labels:
            letter = np.concatenate([np.zeros((0, symbols), np.int32), *level, sink])
            live = letter != FORBIDDEN
            targets.append(first[-1] + np.where(live, live.cumsum(dtype=np.int32).reshape(live.shape) - 1, live.sum()))
            letters.append(np.where(live, letter, len(names) - 1))
            sink = np.full((int(not live.all()), symbols), FORBIDDEN, np.int32)
            first.append(first[-1] + int(live.sum()) + len(sink))
        levels = stacked(first, targets, letters, symbols).in_word_order()
        behaviour = behaviour_of(task.alphabet, names, levels, self.empty)
        return Survey(behaviour, "tree", stopped, float(self.margins.min()), margins=tuple(self.margins.tolist()))
