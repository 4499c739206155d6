"""Words, what every head reads along them, and the test: which labels survive if heads read what they did elsewhere.

A *place* is a position in a word. The first words are held out for tests. The others are the *pool*: formulas are
chosen on it, and it gives the donors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.counting import count_by_end_state
from cachestate.automata.layered.rows import number_rows
from cachestate.automata.machine import Automaton
from cachestate.automata.paths import Paths, live_moves, live_states, states_along
from cachestate.backends.labels import LabelTable
from cachestate.backends.reference import ReferenceBackend, TreeAttention
from cachestate.interpret.head_formulas.evaluation import Along
from cachestate.interpret.head_formulas.terms import Position, Symbol, Term
from cachestate.models.block import Affine
from cachestate.util.arrays import BoolArray, IntArray, ints
from cachestate.util.budget import Budget, generator
from cachestate.verification.schedule import Schedule

Head = tuple[int, int]  # block, and head in it
Tap = Callable[
    [slice, int, Tensor], Tensor
]  # from words, a block and its reads [word, position, head, size] to new ones

FEWEST_TESTED = 16  # words
FEWEST_POOLED = 64
MAX_FLOATS = 60_000_000  # of reads
BYTES_PER_READ, BYTES_PER_PLACE = 20, 3000  # with their copies; the second is for the terms' values and the classes
DRAWN_AT_ONCE = 1_000_000  # words times symbols
PASSES_PER_HEAD = 8  # over the tested words: without it, with its formula, and with simpler ones
KEPT_CLASSES = 16  # partitions, since the next formula is mostly the last with one more term
WORK_PER_MATCHED = 1500  # each place, whenever donors are found


@dataclass(frozen=True)
class Tapped(Affine):
    tap: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(self.tap(x))


def tapped_labels(backend: ReferenceBackend, words: IntArray, tap: Tap, table: LabelTable, budget: Budget) -> IntArray:
    """[position, word]"""
    batches = tapped_logits(backend, words, tap, budget)
    found = [table.numbers(backend.task.readout.read(logits.flatten(0, 1))) for logits in batches]
    return ints(np.concatenate(found).reshape(words.shape).T)


def tapped_logits(backend: ReferenceBackend, words: IntArray, tap: Tap, budget: Budget) -> Iterator[Tensor]:
    """Batches [word, position, output]. A head's read at a position includes those in the suffix that follows it."""
    length, copies = words.shape[1], 1 + len(backend.task.tokens.suffix)
    chain, prompt = TreeAttention.chain(length, copies - 1, backend.device), backend.prompt_cache()

    def regrouped(rows: slice, number: int, read: Tensor) -> Tensor:
        heads = backend.network.blocks[number].heads
        apart = read.unflatten(2, (heads, read.shape[2] // max(heads, 1))).unflatten(1, (copies, length))
        new = tap(rows, number, apart.permute(0, 2, 3, 1, 4).flatten(3))
        return new.unflatten(3, (copies, apart.shape[4])).permute(0, 3, 1, 2, 4).reshape(read.shape)

    step = backend.cost.batch_rows(copies * length, copies * length + len(backend.task.tokens.prompt))
    for rows in (slice(first, first + step) for first in range(0, len(words), step)):
        budget.check_time()
        blocks = tuple(
            replace(block, out=Tapped(block.out.weight, block.out.bias, partial(regrouped, rows, number)))
            for number, block in enumerate(backend.network.blocks)
        )
        past = prompt and prompt.map(lambda held, rows=rows: held.expand(len(words[rows]), -1, -1, -1))  # type: ignore[misc]
        yield replace(backend, network=replace(backend.network, blocks=blocks)).extend_cache(past, words[rows], chain)[
            0
        ]
    budget.spend(len(words) * backend.work_per_word(length))


def spans(moves: Tensor) -> Tensor:
    """[...] how far one logit moves against another, or against 0, for moves [..., output]."""
    return moves.amax(-1).clamp(min=0) - moves.amin(-1).clamp(max=0)


def least_work(backend: ReferenceBackend, heads: int, length: int) -> float:
    passes = PASSES_PER_HEAD * heads + 1
    return passes * backend.cost.fixed_work + (passes * FEWEST_TESTED + FEWEST_POOLED) * backend.work_per_word(length)


def draw_words(
    backend: ReferenceBackend,
    automaton: Automaton,
    heads: int,
    length: int,
    work: float,
    schedule: Schedule,
    budget: Budget,
    seed: int,
) -> tuple[IntArray, int]:
    """Distinct live words, and how many of them are for tests. Half of the work is for the pool's pass."""
    paths, rng = Paths(automaton, length, backend.task.shown_sink), generator(seed, "summaries")
    affordable = work / 2 / (backend.work_per_word(length) + paths.work(1) - paths.work(0))
    floats = (
        length * (1 + len(backend.task.tokens.suffix)) * sum(len(block.out.weight) for block in backend.network.blocks)
    )
    fitting = min(MAX_FLOATS / (floats + 1), budget.memory / (BYTES_PER_READ * floats + BYTES_PER_PLACE * length))
    tested = int(
        np.clip(
            min(affordable / (PASSES_PER_HEAD * heads + 1), fitting / 4), FEWEST_TESTED, schedule.formula_test_words
        )
    )
    pooled = int(np.clip(min(affordable, fitting), FEWEST_POOLED, schedule.formula_pool_words))
    step, batches = DRAWN_AT_ONCE // len(automaton.alphabet), []
    for first in range(0, tested + pooled, step):
        budget.check_time()
        batches.append(paths.draw(min(step, tested + pooled - first), rng))
    words = np.concatenate(batches)
    words = words[number_rows(words).first]
    return words, max(len(words) * tested // (tested + pooled), min(len(words) // 3, FEWEST_TESTED), 1)


@dataclass(frozen=True)
class Intervention:
    backend: ReferenceBackend
    automaton: Automaton
    words: IntArray  # [word, position]
    along: Along
    tested: int
    reads: list[Tensor]  # [block][position, word, head, size]
    labels: IntArray  # [position, word] the model's own
    table: LabelTable
    budget: Budget
    seed: int
    _donors: dict[tuple[Head, tuple[Term, ...]], np.ndarray] = field(default_factory=dict)
    _classes: dict[tuple[Term, ...], IntArray] = field(default_factory=dict)
    _survivors: dict[frozenset, BoolArray] = field(default_factory=dict)

    @staticmethod
    def of(
        backend: ReferenceBackend, automaton: Automaton, words: IntArray, tested: int, budget: Budget, seed: int
    ) -> Intervention:
        reads: dict[int, Tensor] = {}

        def keep(rows: slice, block: int, read: Tensor) -> Tensor:
            if block not in reads:
                reads[block] = read.new_empty(words.shape[1], len(words), *read.shape[2:])
            reads[block][:, rows] = read.transpose(0, 1)
            return read

        table = LabelTable(backend.task.readout.known_labels)
        labels = tapped_labels(backend, words, keep, table, budget)
        return Intervention(
            backend, automaton, words, Along(words), tested, [*reads.values()], labels, table, budget, seed
        )

    @property
    def heads(self) -> list[Head]:
        return [(block, head) for block, reads in enumerate(self.reads) for head in range(reads.shape[2])]

    @cached_property
    def symbol(self) -> Symbol:
        return Symbol(self.backend.task.alphabet)

    @cached_property
    def states(self) -> IntArray:
        """[position, word]"""
        return ints(states_along(self.automaton, self.words)[:, 1:].T)

    @cached_property
    def live(self) -> BoolArray:
        """[position, word] False only past the end of a finite language's words."""
        return live_states(self.automaton, self.backend.task.shown_sink)[self.states]

    @cached_property
    def prefixes(self) -> IntArray:
        """[position, word] a number for each distinct one."""
        found, prefix, before = [], np.zeros(self.labels.shape[1], np.int32), 0
        for symbols in self.along.symbols:
            prefix, first = number_rows(np.column_stack([prefix, symbols]))
            found.append(prefix + before)
            before += len(first)
        return ints(found)

    @cached_property
    def held_out(self) -> np.ndarray:
        """[position, tested word] its place, flattened."""
        return np.arange(self.labels.size).reshape(self.labels.shape)[:, : self.tested].copy()

    @cached_property
    def pool(self) -> np.ndarray:
        """Its places, flattened, with each prefix once."""
        places = np.arange(self.labels.size).reshape(self.labels.shape)[:, self.tested :].ravel()
        return places[number_rows(self.prefixes.reshape(-1, 1)[places]).first]

    @cached_property
    def is_whole(self) -> BoolArray:
        """[position] whether the pool holds every live prefix that ends there."""
        moves = live_moves(self.automaton, self.backend.task.shown_sink)
        pooled = np.bincount(self.pool // self.labels.shape[1], minlength=len(self.labels))
        return count_by_end_state(moves, len(self.labels), np.inf).sum(1)[1:] <= pooled

    def classes(self, terms: Sequence[Term]) -> IntArray:
        """[place] alike where position, last symbol and these terms are."""
        if not terms:
            return (self.along(Position()) * len(self.symbol.alphabet) + self.along.symbols).ravel()
        if (key := tuple(terms)) not in self._classes:
            finer = np.column_stack([self.classes(terms[:-1]), self.along(terms[-1]).ravel()])
            self._classes[key] = number_rows(finer).number
            if len(self._classes) > KEPT_CLASSES:
                del self._classes[next(iter(self._classes))]
        return self._classes[key]

    def donors(self, head: Head, terms: Sequence[Term]) -> np.ndarray:
        """[position, tested word] a place of the pool in the same class, after another prefix.

        If there is none, the last terms are given up one by one. But a class that is known to hold one prefix only
        keeps its own read, since the formula then spells the prefix out.
        """
        if (key := (head, tuple(terms))) not in self._donors:
            self.budget.spend(WORK_PER_MATCHED * self.labels.size)
            lots = np.random.default_rng([self.seed, *head]).random(self.held_out.shape)
            drawn = _another(self.classes(terms), self.prefixes.ravel(), self.pool, self.held_out, lots)
            coarser = self.donors(head, terms[:-1]) if terms else self.held_out
            self._donors[key] = np.where(drawn >= 0, drawn, np.where(self.is_whole[:, None], self.held_out, coarser))
        return self._donors[key]

    def survivors(self, formulas: Mapping[Head, Sequence[Term]]) -> BoolArray:
        """[position, tested word] whether the label stays when these heads all read what their donors did."""
        if (key := frozenset((head, tuple(terms)) for head, terms in formulas.items())) not in self._survivors:
            self._survivors[key] = self._stay({head: self.donors(head, terms) for head, terms in formulas.items()})
        return self._survivors[key]

    def _stay(self, donors: Mapping[Head, np.ndarray]) -> BoolArray:
        labels = tapped_labels(self.backend, self.words[: self.tested], self._swap(donors), self.table, self.budget)
        return labels == self.labels[:, : self.tested]

    def _swap(self, donors: Mapping[Head, np.ndarray]) -> Tap:
        given = {head: self.read_at(head, places.T) for head, places in donors.items()}

        def swap(rows: slice, block: int, read: Tensor) -> Tensor:
            read = read.clone() if any(own == block for own, _ in given) else read
            for head in (head for own, head in given if own == block):
                read[:, :, head] = given[block, head][rows]
            return read

        return swap

    def kept_by_length(self, formulas: Mapping[Head, Sequence[Term]]) -> list[float | None]:
        pairs = zip(self.survivors(formulas), self.live[:, : self.tested])
        return [float(row[live].mean()) if live.any() else None for row, live in pairs]

    def kept(self, formulas: Mapping[Head, Sequence[Term]]) -> float:
        return self._share(self.survivors(formulas))

    def _share(self, stays: BoolArray) -> float:
        return float(stays[self.live[:, : self.tested]].mean())

    def kept_directly(self, head: Head, terms: Sequence[Term]) -> float:
        """While the heads of later blocks read what they did, so that only the MLPs and the output see the donor."""
        later = {other: self.held_out for other in self.heads if other[0] > head[0]}
        return self._share(self._stay(later | {head: self.donors(head, terms)}))

    def sway(self, head: Head) -> float:
        """Where a label is lost without the head: the span of the logits' move, on average."""
        own, without = (
            tapped_logits(self.backend, self.words[: self.tested], self._swap(donors), self.budget)
            for donors in ({}, {head: self.donors(head, ())})
        )
        moved = torch.cat([spans(new - old) for old, new in zip(own, without, strict=True)])
        lost = ~self.survivors({head: ()}) & self.live[:, : self.tested]
        return float(moved.cpu().numpy().T[lost].sum() / max(lost.sum(), 1))

    def read_at(self, head: Head, places: np.ndarray) -> Tensor:
        """[..., size]"""
        reads = self.reads[head[0]]
        return reads.flatten(0, 1)[:, head[1]][torch.from_numpy(places).to(reads.device)]

    def written_at(self, head: Head, places: np.ndarray) -> Tensor:
        """[..., size] in axes of its own, with the lengths and angles of what the head adds to the residual stream."""
        block = self.backend.network.blocks[head[0]]
        out = block.out.weight.unflatten(0, (block.heads, -1))[head[1]]
        square = torch.linalg.qr(out.T)[1].T  # out = square @ (orthonormal rows)
        return (self.read_at(head, places).unflatten(-1, (-1, len(out))) @ square).flatten(-2)

    def explained(self, head: Head, terms: Sequence[Term]) -> float:
        """Two members of a class differ, in mean square, by twice its variance. So this is a share of variance."""
        written = self.written_at(head, self.held_out)
        left, whole = (
            float((self.written_at(head, self.donors(head, chosen)) - written).square().sum()) for chosen in (terms, ())
        )
        return 1 - left / whole if whole else 0.0


def _another(
    classes: IntArray, prefixes: IntArray, pool: np.ndarray, wanted: np.ndarray, lots: np.ndarray
) -> np.ndarray:
    """For each wanted place, the member of its class in the pool that its lot picks among other prefixes; or -1."""
    members = pool[np.argsort(classes[pool], kind="stable")]
    sizes = np.bincount(classes[pool], minlength=classes.max() + 1)
    rank_of = np.full(prefixes.max() + 1, len(members))  # [prefix] among the members; past them all if it is none
    rank_of[prefixes[members]] = np.arange(len(members))
    own = rank_of[prefixes[wanted]]
    others = sizes[classes[wanted]] - (own < len(members))
    picked = (sizes.cumsum() - sizes)[classes[wanted]] + (lots * others).astype(int)
    picked += picked >= own
    return np.where(others > 0, members.take(picked, mode="clip"), -1)
