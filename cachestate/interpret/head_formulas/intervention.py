"""Test a formula for what a head reads by resample ablation, as in causal scrubbing (Chan et al., 2022).

A head's *read* is its attention-weighted mean of values, and its *write* is that after the output projection. A formula
is a sequence of terms, such as counts or earlier symbols. Prefixes that agree in position, last symbol and those terms
form a *class*. At every position of a test word, the head's read is replaced with its read after a *source* prefix:
another member of the same class. If the formula captures all that the model uses of the head, no *label* (the model's
answer after a prefix) changes.

The first words of the sample are held out for testing. The rest are the *pool*, on which formulas are chosen and from
which sources are drawn. An *index* identifies a prefix of one of the words, as a flat index into [position, word]. A
prefix is *live* if it has not entered the rejecting sink (labelled `user_sink`) of the automaton fitted to the model.

The *backend* runs the model. Its *task* has the fixed tokens before and after every word (the *prompt* and the
*suffix*), and the *readout* that turns logits into labels. *Work* is the budget's unit, about one multiplication.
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
from cachestate.automata.paths import PathSampler, live_moves, live_states, states_along
from cachestate.backends.labels import LabelTable
from cachestate.backends.reference import ReferenceBackend, TreeAttention
from cachestate.interpret.head_formulas.evaluation import TermEvaluator
from cachestate.interpret.head_formulas.terms import Position, Symbol, Term
from cachestate.models.block import Affine
from cachestate.util.arrays import BoolArray, IntArray, ints
from cachestate.util.budget import Budget, generator
from cachestate.verification.schedule import Schedule

Head = tuple[int, int]  # the block, and the head within it
# A hook takes the slice of the words that is in a batch, a block's index and that block's reads [word, position, head,
# size], and returns the reads to use instead.
Hook = Callable[[slice, int, Tensor], Tensor]

MIN_TEST_WORDS = 16
MIN_POOL_WORDS = 64
MAX_FLOATS = 60_000_000  # the most coordinates of reads that are stored
# Memory for each coordinate of a read, and for each index's term values and classes. Both include temporary copies.
BYTES_PER_READ, BYTES_PER_INDEX = 20, 3000
DRAWN_AT_ONCE = 1_000_000  # the limit on words times alphabet size in one batch of draws
PASSES_PER_HEAD = 8  # forward passes on the test words: with no formula, with the head's, and with simpler ones
CACHED_PARTITIONS = 16  # partitions into classes; the next formula is usually the last one with one more term
MATCHING_WORK = 1500  # the work for each index, whenever sources are drawn


@dataclass(frozen=True)
class HookedAffine(Affine):
    """An affine map whose input first passes through a hook."""

    hook: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(self.hook(x))


def hooked_labels(
    backend: ReferenceBackend, words: IntArray, hook: Hook, table: LabelTable, budget: Budget
) -> IntArray:
    """Return each prefix's label [position, word] as its number in `table`, with `hook` applied to the heads' reads."""
    batches = hooked_logits(backend, words, hook, budget)
    labels = [table.numbers(backend.task.readout.read(logits.flatten(0, 1))) for logits in batches]
    return ints(np.concatenate(labels).reshape(words.shape).T)


def hooked_logits(backend: ReferenceBackend, words: IntArray, hook: Hook, budget: Budget) -> Iterator[Tensor]:
    """Yield the logits [word, position, output] in batches, with `hook` applied to the heads' reads.

    If the task appends suffix tokens to each prefix, a head's reads at those tokens are concatenated to its read at the
    prefix's last position.
    """
    length, copies = words.shape[1], 1 + len(backend.task.tokens.suffix)  # the tokens that are run for each symbol
    # `chain` is the attention mask for the word, with a copy of the suffix after each of its symbols.
    chain, prompt = TreeAttention.chain(length, copies - 1, backend.device), backend.prompt_cache()

    def regrouped(rows: slice, block_index: int, read: Tensor) -> Tensor:
        """Apply `hook` to the input [word, token, heads * d_head] of the output projection `block.out`."""
        heads = backend.network.blocks[block_index].heads
        by_head = read.unflatten(2, (heads, read.shape[2] // max(heads, 1))).unflatten(1, (copies, length))
        new = hook(rows, block_index, by_head.permute(0, 2, 3, 1, 4).flatten(3))
        return new.unflatten(3, (copies, by_head.shape[4])).permute(0, 3, 1, 2, 4).reshape(read.shape)

    step = backend.cost.batch_rows(copies * length, copies * length + len(backend.task.tokens.prompt))
    for rows in (slice(first, first + step) for first in range(0, len(words), step)):
        budget.check_time()
        blocks = tuple(
            replace(block, out=HookedAffine(block.out.weight, block.out.bias, partial(regrouped, rows, block_index)))
            for block_index, block in enumerate(backend.network.blocks)
        )
        past = prompt and prompt.map(lambda tensor, rows=rows: tensor.expand(len(words[rows]), -1, -1, -1))  # type: ignore[misc]
        hooked = replace(backend, network=replace(backend.network, blocks=blocks))
        yield hooked.extend_cache(past, words[rows], chain)[0]  # the logits, without the new key-value cache
    budget.spend(len(words) * backend.work_per_word(length))


def logit_range(changes: Tensor) -> Tensor:
    """Return the largest change in a logit or in the gap between two, given the logits' `changes` [..., output]."""
    return changes.amax(-1).clamp(min=0) - changes.amin(-1).clamp(max=0)


def min_work(backend: ReferenceBackend, heads: int, length: int) -> float:
    """Estimate the work of testing that many heads on the smallest allowed sample of words of that length."""
    passes = PASSES_PER_HEAD * heads + 1
    return passes * backend.cost.fixed_work + (passes * MIN_TEST_WORDS + MIN_POOL_WORDS) * backend.work_per_word(length)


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
    """Draw distinct live words [word, position], and return them with the number that are held out for testing.

    If no word of that length is live, words that enter the sink are drawn instead. Half of `work` is for the one
    forward pass over the pool, and half for the repeated passes over the test words. `schedule` gives upper limits on
    the numbers of words in the pool and of test words.
    """
    paths, rng = PathSampler(automaton, length, backend.task.user_sink), generator(seed, stage="summaries")
    # `affordable` counts the words that can be drawn and run. `paths.work(n)` is the work of drawing n words.
    affordable = work / 2 / (backend.work_per_word(length) + paths.work(1) - paths.work(0))
    # `floats` is the number of coordinates in all reads on one word.
    floats = (
        length * (1 + len(backend.task.tokens.suffix)) * sum(len(block.out.weight) for block in backend.network.blocks)
    )
    by_memory = min(MAX_FLOATS / (floats + 1), budget.memory / (BYTES_PER_READ * floats + BYTES_PER_INDEX * length))
    test_count = int(
        np.clip(
            min(affordable / (PASSES_PER_HEAD * heads + 1), by_memory / 4), MIN_TEST_WORDS, schedule.formula_test_words
        )
    )
    pool_count = int(np.clip(min(affordable, by_memory), MIN_POOL_WORDS, schedule.formula_pool_words))
    step, batches = DRAWN_AT_ONCE // len(automaton.alphabet), []
    for first in range(0, test_count + pool_count, step):
        budget.check_time()
        batches.append(paths.draw(min(step, test_count + pool_count - first), rng))
    words = np.concatenate(batches)
    words = words[number_rows(words).first]  # the first occurrence of each distinct row
    return words, max(len(words) * test_count // (test_count + pool_count), min(len(words) // 3, MIN_TEST_WORDS), 1)


@dataclass(frozen=True)
class Intervention:
    """A sample of words with every head's reads on them, on which resample ablations are run and cached.

    Where a method takes `formulas`, it ablates all the heads in that mapping at once. A head whose formula is empty has
    its sources matched only by position and last symbol.
    """

    backend: ReferenceBackend
    automaton: Automaton
    words: IntArray  # [word, position]
    evaluator: TermEvaluator  # gives the values of terms on the words
    test_count: int  # how many of the words, from the first, are held out for testing
    reads: list[Tensor]  # [block][position, word, head, size]
    labels: IntArray  # [position, word] the unmodified model's labels, as numbers in `table`
    table: LabelTable  # gives each distinct label a number
    budget: Budget
    seed: int
    _sources: dict[tuple[Head, tuple[Term, ...]], np.ndarray] = field(default_factory=dict)
    _classes: dict[tuple[Term, ...], IntArray] = field(default_factory=dict)
    _unchanged: dict[frozenset, BoolArray] = field(default_factory=dict)

    @staticmethod
    def of(
        backend: ReferenceBackend, automaton: Automaton, words: IntArray, test_count: int, budget: Budget, seed: int
    ) -> Intervention:
        """Run the model on `words`, and record its labels and reads. The first `test_count` words are held out."""
        reads: dict[int, Tensor] = {}

        def keep(rows: slice, block: int, read: Tensor) -> Tensor:
            if block not in reads:
                reads[block] = read.new_empty(words.shape[1], len(words), *read.shape[2:])
            reads[block][:, rows] = read.transpose(0, 1)
            return read

        table = LabelTable(backend.task.readout.known_labels)
        labels = hooked_labels(backend, words, keep, table, budget)
        return Intervention(
            backend, automaton, words, TermEvaluator(words), test_count, [*reads.values()], labels, table, budget, seed
        )

    @property
    def heads(self) -> list[Head]:
        """All heads of the model, in order."""
        return [(block, head) for block, reads in enumerate(self.reads) for head in range(reads.shape[2])]

    @cached_property
    def symbol(self) -> Symbol:
        """The term for the current symbol."""
        return Symbol(self.backend.task.alphabet)

    @cached_property
    def states(self) -> IntArray:
        """The automaton's state [position, word] after each prefix."""
        return ints(states_along(self.automaton, self.words)[:, 1:].T)

    @cached_property
    def live(self) -> BoolArray:
        """Whether each prefix [position, word] is live. All are, unless no word of the sampled length is live."""
        return live_states(self.automaton, self.backend.task.user_sink)[self.states]

    @cached_property
    def prefixes(self) -> IntArray:
        """A number [position, word] for each prefix, which is equal for equal prefixes."""
        numbers, prefix, offset = [], np.zeros(self.labels.shape[1], np.int32), 0
        for symbols in self.evaluator.symbols:
            prefix, first = number_rows(np.column_stack([prefix, symbols]))
            numbers.append(prefix + offset)
            offset += len(first)
        return ints(numbers)

    @cached_property
    def held_out(self) -> np.ndarray:
        """The indices [position, test word] of the test words' prefixes."""
        return np.arange(self.labels.size).reshape(self.labels.shape)[:, : self.test_count].copy()

    @cached_property
    def pool(self) -> np.ndarray:
        """The indices of the pool's prefixes, with each distinct prefix once."""
        indices = np.arange(self.labels.size).reshape(self.labels.shape)[:, self.test_count :].ravel()
        return indices[number_rows(self.prefixes.reshape(-1, 1)[indices]).first]

    @cached_property
    def is_exhaustive(self) -> BoolArray:
        """For each position, whether the pool holds every live prefix that ends there."""
        moves = live_moves(self.automaton, self.backend.task.user_sink)
        pooled = np.bincount(self.pool // self.labels.shape[1], minlength=len(self.labels))
        return count_by_end_state(moves, len(self.labels), np.inf).sum(1)[1:] <= pooled

    def classes(self, terms: Sequence[Term]) -> IntArray:
        """Return a class number for each index, which is equal where position, last symbol and `terms` all agree."""
        if not terms:
            return (self.evaluator(Position()) * len(self.symbol.alphabet) + self.evaluator.symbols).ravel()
        if (key := tuple(terms)) not in self._classes:
            finer = np.column_stack([self.classes(terms[:-1]), self.evaluator(terms[-1]).ravel()])
            self._classes[key] = number_rows(finer).number  # equal rows get equal numbers
            if len(self._classes) > CACHED_PARTITIONS:
                del self._classes[next(iter(self._classes))]
        return self._classes[key]

    def source_indices(self, head: Head, terms: Sequence[Term]) -> np.ndarray:
        """Draw the index of a source [position, test word]: a different prefix of the same class, from the pool.

        Where the pool has no such prefix, terms are dropped from the end until it has one. If it never does, the prefix
        is its own source. No terms are dropped where the pool `is_exhaustive`: the prefix is then alone in its class,
        and is its own source too.
        """
        if (key := (head, tuple(terms))) not in self._sources:
            self.budget.spend(MATCHING_WORK * self.labels.size)
            uniforms = np.random.default_rng([self.seed, *head]).random(self.held_out.shape)
            drawn = _draw_sources(self.classes(terms), self.prefixes.ravel(), self.pool, self.held_out, uniforms)
            coarser = self.source_indices(head, terms[:-1]) if terms else self.held_out
            self._sources[key] = np.where(
                drawn >= 0, drawn, np.where(self.is_exhaustive[:, None], self.held_out, coarser)
            )
        return self._sources[key]

    def unchanged(self, formulas: Mapping[Head, Sequence[Term]]) -> BoolArray:
        """Return whether each label [position, test word] is unchanged by the ablation."""
        if (key := frozenset((head, tuple(terms)) for head, terms in formulas.items())) not in self._unchanged:
            self._unchanged[key] = self._unchanged_with(
                {head: self.source_indices(head, terms) for head, terms in formulas.items()}
            )
        return self._unchanged[key]

    def _unchanged_with(self, sources: Mapping[Head, np.ndarray]) -> BoolArray:
        """Return whether each label is unchanged when each head takes its reads from the given indices."""
        labels = hooked_labels(
            self.backend, self.words[: self.test_count], self._replacing_hook(sources), self.table, self.budget
        )
        return labels == self.labels[:, : self.test_count]

    def _replacing_hook(self, sources: Mapping[Head, np.ndarray]) -> Hook:
        """Return a hook that replaces each head's reads with those at its `sources` [position, test word]."""
        replacements = {head: self.read_at(head, indices.T) for head, indices in sources.items()}

        def swap(rows: slice, block: int, read: Tensor) -> Tensor:
            read = read.clone() if any(head_block == block for head_block, _ in replacements) else read
            for head in (head for head_block, head in replacements if head_block == block):
                read[:, :, head] = replacements[block, head][rows]
            return read

        return swap

    def kept_by_length(self, formulas: Mapping[Head, Sequence[Term]]) -> list[float | None]:
        """Return the result of `kept` for each position separately, or None where no test prefix is live."""
        pairs = zip(self.unchanged(formulas), self.live[:, : self.test_count])
        return [float(row[live].mean()) if live.any() else None for row, live in pairs]

    def kept(self, formulas: Mapping[Head, Sequence[Term]]) -> float:
        """Return the share of live test prefixes whose label is unchanged by the ablation."""
        return self._share(self.unchanged(formulas))

    def _share(self, unchanged: BoolArray) -> float:
        return float(unchanged[self.live[:, : self.test_count]].mean())

    def kept_directly(self, head: Head, terms: Sequence[Term]) -> float:
        """Return the result of `kept` for the head's direct effect, through the MLPs and the output alone.

        The heads of later blocks are frozen at their original reads.
        """
        later = {other: self.held_out for other in self.heads if other[0] > head[0]}
        return self._share(self._unchanged_with(later | {head: self.source_indices(head, terms)}))

    def logit_effect(self, head: Head) -> float:
        """Return the mean `logit_range` of ablating the head with no formula, over the prefixes whose label changes."""
        original, ablated = (
            hooked_logits(self.backend, self.words[: self.test_count], self._replacing_hook(sources), self.budget)
            for sources in ({}, {head: self.source_indices(head, ())})
        )
        moved = torch.cat([logit_range(new - old) for old, new in zip(original, ablated, strict=True)])
        lost = ~self.unchanged({head: ()}) & self.live[:, : self.test_count]
        return float(moved.cpu().numpy().T[lost].sum() / max(lost.sum(), 1))

    def read_at(self, head: Head, indices: np.ndarray) -> Tensor:
        """Return the head's reads [..., size] at those indices."""
        reads = self.reads[head[0]]
        return reads.flatten(0, 1)[:, head[1]][torch.from_numpy(indices).to(reads.device)]

    def written_at(self, head: Head, indices: np.ndarray) -> Tensor:
        """Return the head's writes [..., size] at those indices, in an orthonormal basis of the head's output space.

        Lengths and angles are therefore those of the residual stream.
        """
        block = self.backend.network.blocks[head[0]]
        out = block.out.weight.unflatten(0, (block.heads, -1))[head[1]]
        square = torch.linalg.qr(out.T)[1].T  # out = square @ (orthonormal rows)
        return (self.read_at(head, indices).unflatten(-1, (-1, len(out))) @ square).flatten(-2)

    def explained(self, head: Head, terms: Sequence[Term]) -> float:
        """Return the share of the variance of the head's writes that `terms` explain, beyond position and last symbol.

        The mean squared distance between two members of a class is twice its variance. So distances to the sources,
        with and without the terms, give the ratio of the variances.
        """
        written = self.written_at(head, self.held_out)
        residual, total = (
            float((self.written_at(head, self.source_indices(head, chosen)) - written).square().sum())
            for chosen in (terms, ())
        )
        return 1 - residual / total if total else 0.0


def _draw_sources(
    classes: IntArray, prefixes: IntArray, pool: np.ndarray, targets: np.ndarray, uniforms: np.ndarray
) -> np.ndarray:
    """Return, for each index in `targets`, the index of a different prefix of its class in the pool, or -1.

    `classes` and `prefixes` give each index's class and a number that is equal for equal prefixes. `uniforms` holds a
    random number in [0, 1) for each target, which picks among the eligible prefixes.
    """
    members = pool[np.argsort(classes[pool], kind="stable")]
    sizes = np.bincount(classes[pool], minlength=classes.max() + 1)
    rank_of = np.full(prefixes.max() + 1, len(members))  # [prefix] its rank in `members`, or past the end if absent
    rank_of[prefixes[members]] = np.arange(len(members))
    rank = rank_of[prefixes[targets]]
    others = sizes[classes[targets]] - (rank < len(members))
    picked = (sizes.cumsum() - sizes)[classes[targets]] + (uniforms * others).astype(int)
    picked += picked >= rank
    return np.where(others > 0, members.take(picked, mode="clip"), -1)
