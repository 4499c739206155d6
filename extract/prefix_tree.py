"""Run the model on every short word and store its answers (*labels*) in a prefix tree, for fitting an automaton.

The prefix tree grows in *strides*. One stride extends every live word of the current length by every suffix of up to a
few symbols. A *level* holds the words of one length. A label may say which symbols are allowed next, and any other
symbol then leads to a rejecting sink. A word is *live* if it has not entered the sink.

Strides are planned from estimated *work* (the budget's unit, about one multiplication) and not from timings, so the
plan is the same on any machine. A word's *margin* is the gap in logits between its label and the next best. The
*backend* runs the model, and its `task` has the alphabet, the `readout` that turns logits into labels, and the sink's
label (`sink`, None if labels forbid nothing).
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.layered.behaviour import Behaviour, dag_from_layers
from cachestate.automata.layered.cover import Covers
from cachestate.backends.backend import Backend
from cachestate.backends.cost import BatchCost
from cachestate.backends.labels import LabelTable, read_empty_word, read_logits
from cachestate.backends.suffix_trie import SuffixTrie
from cachestate.extractor.observations import Observations
from cachestate.util.arrays import BoolArray, IntArray, ints
from cachestate.util.budget import Budget, OutOfTime

MAX_TRIE_NODES = 126  # in a stride's suffix trie; kept small because a stride that times out is lost entirely
BYTES_PER_WORD = 64  # for its label and the tables that minimisation needs
WORK_PER_WORD = 10_000  # for reading its label, minimising the tree, and fitting an automaton to it
WORK_PER_LEVEL = 4e6  # for the calls that read and store the labels of one depth of one batch
# By default, one word is stored per this much work in the budget. The limit is needed because most words become states
# if no small automaton fits.
WORK_PER_STORED_WORD = 75_000
FORBIDDEN = -2  # stored instead of a label when the word's last symbol is not allowed


@dataclass(frozen=True)
class _Stride:
    """The plan for the next stride."""

    depth: int  # the number of symbols to add; 0 if no stride is affordable
    limit: str | None = None  # why `depth` is 0: "memory", or "seconds" if the work or the words would be too many


class PrefixTree:
    """The model's labels for all words up to a length, which `grow` increases."""

    def __init__(self, backend: Backend, max_length: int | None = None) -> None:
        self.max_length = backend.task.max_length if max_length is None else max_length
        self.backend, self.task = backend, backend.task
        self.symbols = len(self.task.alphabet)
        self.table = LabelTable(self.task.readout.known_labels)  # gives each label an index
        self.allows = np.zeros((0, self.symbols), bool)  # [label, symbol] whether that symbol may follow
        # [level][live prefix, symbol] the label of that prefix and symbol, as an index into `table`. Level 0 holds the
        # words of one symbol, and the prefixes are in lexicographic order.
        self.labels: list[IntArray] = []
        self.live: list[np.ndarray] = []  # [level][live word] its index in that level's flattened labels
        self.empty: int | None = None  # the label of the empty word
        self.margins = [math.inf]  # [length] the smallest margin
        if self.task.has_empty_word:  # the model gives the empty word a label
            reading = read_empty_word(backend)  # its label and its margin
            self.empty, self.margins = int(self.table.numbers(reading)[0]), [float(reading.margin[0])]

    @property
    def length(self) -> int:
        """The length up to which all words are labelled."""
        return len(self.labels)

    @property
    def prefixes(self) -> int:
        """The number of live words of the current length, which the next stride extends."""
        return len(self.live[-1]) if self.live else 1

    def grow(self, budget: Budget, max_words: float | None = None) -> Observations:
        """Add strides until `max_length` is reached or the next is unaffordable, and return all labels so far.

        At most about `max_words` words are stored; the default depends on the budget. A later call continues from where
        this one stopped.
        """
        max_words = budget.work / WORK_PER_STORED_WORD if max_words is None else max_words
        stopped = None
        with self.backend.working():  # keeps torch's idle threads from competing with the backend's
            while self.length < self.max_length and not stopped:
                stride = self.plan(budget, max_words)
                stopped = stride.limit
                try:
                    if stride.depth:
                        self.stride(SuffixTrie.complete(self.symbols, stride.depth), budget)
                except OutOfTime:
                    stopped = "seconds"
        # `Covers` finds the smallest automata that give these labels. `stopped` says why `max_length` was not reached.
        return Observations(Covers(self.behaviour()), stopped, min(self.margins), tuple(self.margins))

    def plan(self, budget: Budget, max_words: float) -> _Stride:
        """Choose the next stride.

        `reach` is the number of further symbols that can be afforded, looking at most two strides ahead. The last level
        has the most words, so the stride that ends there should have the most efficient depth. If that depth does
        not divide `reach`, the remainder is therefore taken first.
        """
        usual_depth, left = self.best_depth(), self.max_length - self.length
        reach, limit = 0, None
        while reach < min(left, 2 * usual_depth) and not limit:
            words: float = sum(level.size for level in self.labels)
            words += self.symbols * sum(map(self.forecast, range(reach + 1)))
            if words * BYTES_PER_WORD > budget.memory / 2:  # the other half is for the batches
                limit = "memory"
            elif words > max_words or self.work_to(reach + 1, usual_depth) > budget.work:
                limit = "seconds"
            else:
                reach += 1
        return _Stride((reach - 1) % usual_depth + 1) if reach else _Stride(0, limit)

    def forecast(self, further: int) -> float:
        """Estimate the number of live words that are `further` symbols longer than the current length.

        The growth rate is averaged over the last two levels, because in many languages it alternates.
        """
        counts = [1, *map(len, self.live)]
        ratio = (counts[-1] / max(counts[-3], 1)) ** 0.5 if len(counts) >= 3 else self.symbols
        return self.prefixes * max(ratio, 1) ** further

    def stride_cost(self, length: int, depth: int) -> BatchCost:
        """Estimate the cost of a stride of `depth` symbols from prefixes of `length`.

        The result has the number of prefixes in a `batch`, and gives the `work` for any number of prefixes. It
        `is_excessive` if even the smallest batch takes too much memory or time.
        """
        suffix_counts = [self.symbols**size for size in range(1, depth + 1)]
        cost = self.backend.trie_cost(length, suffix_counts)
        return cost.plus(depth * WORK_PER_LEVEL, sum(suffix_counts) * WORK_PER_WORD)  # per batch, and per prefix

    def work_to(self, reach: int, usual_depth: int) -> float:
        """Estimate the work of adding `reach` symbols in strides of `usual_depth`, with any shorter stride first."""
        ends = range(reach, 0, -usual_depth)
        starts = [max(end - usual_depth, 0) for end in ends]
        return sum(
            self.stride_cost(self.length + at, end - at).work(self.forecast(at)) for at, end in zip(starts, ends)
        )

    def best_depth(self) -> int:
        """Return the stride depth that labels the most live words per unit of work.

        A deeper stride shares more computation between words, but wastes more on words that are not live.
        """
        best, best_gain = 1, 0.0
        for depth in range(1, MAX_TRIE_NODES + 1):
            nodes = sum(self.symbols**size for size in range(1, depth + 1))
            if nodes > MAX_TRIE_NODES or (cost := self.stride_cost(self.length, depth)).is_excessive:
                break
            gain = sum(map(self.forecast, range(1, depth + 1))) / (cost.work(self.prefixes) + 1)
            best, best_gain = (depth, gain) if gain >= best_gain else (best, best_gain)
        return best

    def stride(self, suffixes: SuffixTrie, budget: Budget) -> None:
        """Label every live word followed by every suffix. If `OutOfTime` is raised, no level is added."""
        cost = self.stride_cost(self.length, suffixes.depth)
        levels: list[list[IntArray]] = [[] for _ in range(suffixes.depth)]
        margins = [math.inf] * suffixes.depth
        with budget.bar(
            f"words of up to {self.length + suffixes.depth} symbols", self.prefixes * len(suffixes), "word"
        ) as bar:
            bar.unit_scale, step = True, max(cost.batch, 1)
            for first in range(0, self.prefixes, step):
                budget.check_time()
                # Words with small margins are run again at full precision, which can overdraw the budget by far.
                if budget.work < -cost.work(self.prefixes):
                    raise OutOfTime
                indices = np.arange(first, min(first + step, self.prefixes))
                budget.spend(cost.overhead(len(indices)))  # the backend charges for the forward passes itself
                for level, labels in zip(levels, self.batch(indices, suffixes, margins, budget)):
                    level.append(labels)
                bar.update(len(indices) * len(suffixes))
        for level in levels:
            self.labels.append(np.concatenate([np.zeros((0, self.symbols), np.int32), *level]))
            self.live.append(np.flatnonzero(self.labels[-1] != FORBIDDEN))
        self.margins += margins

    def batch(self, indices: np.ndarray, suffixes: SuffixTrie, margins: list[float], budget: Budget) -> list[IntArray]:
        """Return the labels [depth][live prefix, symbol] of the extensions of the live words at `indices`.

        `margins` [depth] is lowered in place to the smallest margins seen.
        """
        prefixes = self.decode(indices)
        logits = self.backend.trie_logits(
            torch.from_numpy(prefixes).to(self.backend.device, torch.int64), suffixes, budget
        )
        if self.labels:
            labels = self.labels[-1].ravel()[self.live[-1][indices]]
        else:
            labels = ints([-1 if self.empty is None else self.empty])
        levels = []
        for depth in range(1, suffixes.depth + 1):
            is_live = self.allowed_after(labels)  # [prefix * trie node of the previous depth, symbol]
            level_logits, endings = logits[:, suffixes.level(depth)], suffixes.words[suffixes.level(depth), :depth]
            new_labels = np.full(is_live.shape, FORBIDDEN, np.int32)
            if is_live.any():
                new_labels[is_live], margins[depth - 1] = self.read(
                    level_logits, prefixes, endings, is_live, margins[depth - 1], budget
                )
            levels.append(new_labels[labels != FORBIDDEN])
            labels = new_labels.ravel()
        return levels

    def read(
        self,
        logits: Tensor,
        prefixes: IntArray,
        endings: IntArray,
        is_live: BoolArray,
        min_margin: float,
        budget: Budget,
    ) -> tuple[IntArray, float]:
        """Return the labels of the live words among logits [prefix, ending, output], and the updated `min_margin`.

        The `endings` [ending, position] are the suffixes of one length.
        """
        live_indices = np.flatnonzero(is_live)

        def words(rows: np.ndarray) -> IntArray:
            prefix, ending = np.divmod(live_indices[rows], len(endings))
            return np.hstack([prefixes[prefix], endings[ending]])

        rows = logits.flatten(0, 1)
        # `read_logits` calls `words` to run again those whose margins are too small for the backend's precision.
        reading = read_logits(
            self.backend, rows if is_live.all() else rows[torch.from_numpy(live_indices)], words, min_margin, budget
        )
        return self.table.numbers(reading), min(min_margin, float(reading.margin.min()))

    def decode(self, indices: np.ndarray) -> IntArray:
        """Return the live words [word, position] of the current length that have these indices in sorted order."""
        words = np.empty((len(indices), self.length), np.int32)
        for position in reversed(range(self.length)):
            indices, words[:, position] = np.divmod(self.live[position][indices], self.symbols)
        return words

    def allowed_after(self, labels: IntArray) -> BoolArray:
        """Return which symbols [word, symbol] each label allows next. The label -1 is an unlabelled empty word."""
        if self.task.sink is None:
            return np.ones((len(labels), self.symbols), bool)
        self.allows = np.vstack([self.allows, self.task.allows(self.table.names[len(self.allows) :])])
        nothing, anything = np.zeros(self.symbols, bool), np.ones(self.symbols, bool)
        return np.vstack([self.allows, nothing, anything])[labels]  # FORBIDDEN and -1 select the last two rows

    def behaviour(self) -> Behaviour:
        """Return the labels as a minimised layered DAG. An edge's *letter* is the label of the words that end with it.

        Before minimisation, each layer has a node for each live prefix, and then one for the sink if any word has
        entered it.
        """
        sink, symbols = self.task.sink, self.symbols
        names = self.table.names if sink is None else (*self.table.names, sink)
        first, targets, letters = [0, 1], [], []  # each layer's first node, and its edges [node, symbol]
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
        dag = dag_from_layers(first, targets, letters, symbols).in_word_order()  # nodes sorted by their least word
        return Behaviour(self.task.alphabet, names, dag, self.empty).trimmed()  # without the labels that never occur


def observe_single_symbols(backend: Backend, max_length: int) -> Observations:
    """Return the labels of the empty word and, if `max_length` allows, of the words of one symbol."""
    return PrefixTree(backend, min(max_length, 1)).grow(Budget())
