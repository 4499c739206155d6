"""The label of every short word, kept, so that an automaton can be fitted to them.

The tree grows in *strides*: every live word of the length reached gets every continuation of a few symbols. What a
stride takes is known before it starts, from counted work alone, so the plan is the same on any machine.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.layered.behaviour import Behaviour, stacked
from cachestate.automata.layered.cover import Covers
from cachestate.backends.backend import Backend
from cachestate.backends.cost import BatchCost
from cachestate.backends.labels import LabelTable, read_empty_word, read_logits
from cachestate.backends.suffix_trie import SuffixTrie
from cachestate.extractor.observations import Observations
from cachestate.util.arrays import BoolArray, IntArray, ints
from cachestate.util.budget import Budget, OutOfTime

MOST_NODES = 126  # in the tails of a stride. A stride that the clock cuts off is lost whole, so it must not be deep.
BYTES_PER_WORD = 64  # its label, and the tables that minimising takes
WORK_PER_WORD = 10_000  # reading its label, then minimising and covering it
WORK_PER_LEVEL = 4e6  # of a batch: the calls that read and file its labels
WORK_PER_KEPT = 75_000  # allows one word to be kept: where no small automaton fits, nearly all of them become states
FORBIDDEN = -2  # in place of the label of a word whose last symbol may not come


@dataclass(frozen=True)
class _Stride:
    depth: int  # 0 if none can be afforded
    limit: str | None = None  # the budget that forbids it


class PrefixTree:
    def __init__(self, backend: Backend, max_length: int | None = None) -> None:
        self.max_length = backend.task.max_length if max_length is None else max_length
        self.backend, self.task = backend, backend.task
        self.symbols = len(self.task.alphabet)
        self.table = LabelTable(self.task.readout.known_labels)
        self.allows = np.zeros((0, self.symbols), bool)  # [label, symbol]
        self.labels: list[IntArray] = []  # [level][live prefix, symbol] places in `table`; prefixes in their order
        self.live: list[np.ndarray] = []  # [level][live word] its place in that level's labels
        self.empty: int | None = None  # the label of the empty word
        self.margins = [math.inf]  # [length] the least
        if self.task.has_empty:
            reading = read_empty_word(backend)
            self.empty, self.margins = int(self.table.numbers(reading)[0]), [float(reading.margin[0])]

    @property
    def length(self) -> int:
        return len(self.labels)

    @property
    def prefixes(self) -> int:
        return len(self.live[-1]) if self.live else 1

    def grow(self, budget: Budget, most_words: float | None = None) -> Observations:
        """Further, until the range ends or the next stride would not fit. It may be called again."""
        most_words = budget.work / WORK_PER_KEPT if most_words is None else most_words
        stopped = None
        with self.backend.working():
            while self.length < self.max_length and not stopped:
                stride = self.plan(budget, most_words)
                stopped = stride.limit
                try:
                    if stride.depth:
                        self.stride(SuffixTrie.complete(self.symbols, stride.depth), budget)
                except OutOfTime:
                    stopped = "seconds"
        return Observations(Covers(self.behaviour()), stopped, min(self.margins), tuple(self.margins))

    def plan(self, budget: Budget, most_words: float) -> _Stride:
        """Strides are aligned to the last length that can be afforded, where nearly all the words are."""
        usual, left = self.best_depth(), self.max_length - self.length
        reach, limit = 0, None
        while reach < min(left, 2 * usual) and not limit:
            words: float = sum(level.size for level in self.labels)
            words += self.symbols * sum(map(self.forecast, range(reach + 1)))
            if words * BYTES_PER_WORD > budget.memory / 2:  # the other half is for the batches
                limit = "memory"
            elif words > most_words or self.work_to(reach + 1, usual) > budget.work:
                limit = "seconds"
            else:
                reach += 1
        return _Stride((reach - 1) % usual + 1) if reach else _Stride(0, limit)

    def forecast(self, further: int) -> float:
        """Live words that many symbols on, if they grow as over the last two levels. Many languages alternate."""
        counts = [1, *map(len, self.live)]
        ratio = (counts[-1] / max(counts[-3], 1)) ** 0.5 if len(counts) >= 3 else self.symbols
        return self.prefixes * max(ratio, 1) ** further

    def price(self, length: int, depth: int) -> BatchCost:
        levels = [self.symbols**size for size in range(1, depth + 1)]
        price = self.backend.trie_cost(length, levels)
        return price.plus(depth * WORK_PER_LEVEL, sum(levels) * WORK_PER_WORD)

    def work_to(self, reach: int, usual: int) -> float:
        ends = range(reach, 0, -usual)
        starts = [max(end - usual, 0) for end in ends]
        return sum(self.price(self.length + at, end - at).work(self.forecast(at)) for at, end in zip(starts, ends))

    def best_depth(self) -> int:
        """The one that gives most live words for its work. A deep stride shares more, and wastes more on dead words."""
        best, most = 1, 0.0
        for depth in range(1, MOST_NODES + 1):
            nodes = sum(self.symbols**size for size in range(1, depth + 1))
            if nodes > MOST_NODES or (price := self.price(self.length, depth)).is_excessive:
                break
            gain = sum(map(self.forecast, range(1, depth + 1))) / (price.work(self.prefixes) + 1)
            best, most = (depth, gain) if gain >= most else (best, most)
        return best

    def stride(self, suffixes: SuffixTrie, budget: Budget) -> None:
        price = self.price(self.length, suffixes.depth)
        levels: list[list[IntArray]] = [[] for _ in range(suffixes.depth)]
        margins = [math.inf] * suffixes.depth
        with budget.bar(
            f"words of up to {self.length + suffixes.depth} symbols", self.prefixes * len(suffixes), "word"
        ) as bar:
            bar.unit_scale, step = True, max(price.batch, 1)
            for first in range(0, self.prefixes, step):
                budget.check_time()
                if budget.work < -price.work(self.prefixes):  # rechecks have taken far more than was planned
                    raise OutOfTime
                numbers = np.arange(first, min(first + step, self.prefixes))
                budget.spend(price.overhead(len(numbers)))
                for level, labels in zip(levels, self.batch(numbers, suffixes, margins, budget)):
                    level.append(labels)
                bar.update(len(numbers) * len(suffixes))
        for level in levels:
            self.labels.append(np.concatenate([np.zeros((0, self.symbols), np.int32), *level]))
            self.live.append(np.flatnonzero(self.labels[-1] != FORBIDDEN))
        self.margins += margins

    def batch(self, numbers: np.ndarray, suffixes: SuffixTrie, margins: list[float], budget: Budget) -> list[IntArray]:
        """[depth][live prefix, symbol] the labels below those heads. It lowers `margins` [depth]."""
        prefixes = self.spelt(numbers)
        logits = self.backend.trie_logits(
            torch.from_numpy(prefixes).to(self.backend.device, torch.int64), suffixes, budget
        )
        if self.labels:
            labels = self.labels[-1].ravel()[self.live[-1][numbers]]
        else:
            labels = ints([-1 if self.empty is None else self.empty])
        found = []
        for depth in range(1, suffixes.depth + 1):
            is_live = self.allowed_after(labels)  # [head * node of the level above, symbol]
            own, endings = logits[:, suffixes.level(depth)], suffixes.words[suffixes.level(depth), :depth]
            grown = np.full(is_live.shape, FORBIDDEN, np.int32)
            if is_live.any():
                grown[is_live], margins[depth - 1] = self.read(
                    own, prefixes, endings, is_live, margins[depth - 1], budget
                )
            found.append(grown[labels != FORBIDDEN])
            labels = grown.ravel()
        return found

    def read(
        self, logits: Tensor, prefixes: IntArray, endings: IntArray, is_live: BoolArray, least: float, budget: Budget
    ) -> tuple[IntArray, float]:
        """The labels of the live words among logits [head, ending, output], and the least margin, if below `least`."""
        places = np.flatnonzero(is_live)

        def words(rows: np.ndarray) -> IntArray:
            prefix, ending = np.divmod(places[rows], len(endings))
            return np.hstack([prefixes[prefix], endings[ending]])

        rows = logits.flatten(0, 1)
        reading = read_logits(
            self.backend, rows if is_live.all() else rows[torch.from_numpy(places)], words, least, budget
        )
        return self.table.numbers(reading), min(least, float(reading.margin.min()))

    def spelt(self, numbers: np.ndarray) -> IntArray:
        """[head, position] the live words of the length reached that have those places in their order."""
        words = np.empty((len(numbers), self.length), np.int32)
        for position in reversed(range(self.length)):
            numbers, words[:, position] = np.divmod(self.live[position][numbers], self.symbols)
        return words

    def allowed_after(self, labels: IntArray) -> BoolArray:
        """[word, symbol] -1 stands for an empty word without a label."""
        if self.task.sink is None:
            return np.ones((len(labels), self.symbols), bool)
        self.allows = np.vstack([self.allows, self.task.allows(self.table.names[len(self.allows) :])])
        nothing, anything = np.zeros(self.symbols, bool), np.ones(self.symbols, bool)
        return np.vstack([self.allows, nothing, anything])[labels]  # FORBIDDEN and -1 pick the last two

    def behaviour(self) -> Behaviour:
        """Each level has a node for each live prefix, and then one for the sink if any word has died."""
        sink, symbols = self.task.sink, self.symbols
        names = self.table.names if sink is None else (*self.table.names, sink)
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
        return Behaviour(self.task.alphabet, names, levels, self.empty).trimmed()
