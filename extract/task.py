"""A model read as a function from words to labels: which tokens are symbols, what surrounds a word, what a label is."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cachestate.automata.levelled.rows import FloatArray, IntArray, ints
from cachestate.automata.machine import ACCEPT, DEAD, REJECT, Automaton
from cachestate.extractor.labels import Labeller, Support
from cachestate.transformer.block import Cache, run_blocks
from cachestate.transformer.network import Network

WORD_WORK = 1e9  # weights times symbols


@dataclass(frozen=True)
class Branches:
    """New tokens that form a tree, laid side by side so that one pass through the blocks serves them all."""

    depth: Tensor  # [token] positions after the past
    sees: Tensor  # [token, token] itself and its ancestors
    answers: Tensor  # [node] the token at which that node's label is read
    suffix: Tensor  # the tokens that come after those of the nodes

    @staticmethod
    def of(parents: Sequence[int], suffix: Sequence[int], device: torch.device) -> Branches:
        """Each node names an earlier one as its parent, or -1. Each gets its own copy of the suffix."""
        parents, answers = list(parents), list(range(len(parents)))
        for _ in suffix:
            parents += answers
            answers = list(range(len(parents) - len(answers), len(parents)))
        sees = np.eye(len(parents), dtype=bool)
        for token, parent in enumerate(parents):
            if parent >= 0:
                sees[token] |= sees[parent]
        arrays = sees.sum(1) - 1, sees, np.array(answers, int), np.repeat(np.array(suffix, int), len(answers))
        return Branches(*(torch.from_numpy(array).to(device) for array in arrays))


@dataclass(frozen=True, kw_only=True)
class Task:
    network: Network  # with only the outputs that labels are made from
    alphabet: tuple[str, ...]
    symbols: tuple[int, ...]  # their tokens
    prompt: tuple[int, ...]
    suffix: tuple[int, ...]
    vocab: tuple[str, ...]
    outputs: tuple[str, ...]
    output_ids: tuple[int, ...]
    length: int
    has_empty: bool  # whether the empty word has a label
    labeller: Labeller
    accept: str | None
    batch_bytes: float

    @property
    def causal(self) -> bool:
        return self.network.config.attention_dir == "causal"

    @property
    def sink(self) -> str | None:
        """The label of words that the model forbids, before `shown`."""
        return DEAD if isinstance(self.labeller, Support) else None

    @property
    def shown_sink(self) -> str | None:
        """The label of forbidden words, as the automaton carries it."""
        return self.sink and self.shown(self.sink)

    def shown(self, label: str) -> str:
        """A label as the automaton carries it: with --accept, a set of outputs comes down to yes or no."""
        if self.accept is None or not isinstance(self.labeller, Support):
            return label
        live = label in self.labeller.names
        accepts = live and self.labeller.members[self.labeller.names.index(label)][self.outputs.index(self.accept)]
        return ACCEPT if accepts else REJECT

    def shown_automaton(self, automaton: Automaton) -> Automaton:
        if self.accept is None:
            return automaton
        return replace(automaton, labels=[self.shown(label or "") for label in automaton.labels]).minimal()

    def affordable(self, covered: int) -> Task:
        """The range in which single words are tried. One word through all of a language model's positions takes
        minutes.
        """
        return replace(self, length=min(self.length, max(2 * covered + 2, int(WORD_WORK / self.work))))

    @property
    def work(self) -> int:
        """About how many multiplications a token takes."""
        return 1 + sum(4 * block.query.weight.numel() + 2 * block.up.weight.numel() for block in self.network.blocks)

    @property
    def handful(self) -> int:
        """How many words of full length make one round of a search."""
        return int(min(max(4 * WORD_WORK / self.work / (self.length + 1), 4), 128))

    def batch_rows(self, new: int, total: int) -> int:
        """How many rows of `new` tokens, in caches of `total`, make one batch."""
        blocks = self.network.blocks
        cache = total * sum(len(block.key.bias) + len(block.value.bias) for block in blocks)
        scores = 2 * new * total * max((block.heads for block in blocks), default=0)
        return max(int(self.batch_bytes / 8 / (new * self.network.floats_per_token + 2 * cache + scores + 1)), 1)

    def tokens(self, ids: ArrayLike) -> Tensor:
        return torch.as_tensor(np.asarray(ids, np.int64), device=self.network.device)

    def grow(self, tokens: Tensor, branches: Branches, past: Cache | None) -> tuple[Tensor, Cache]:
        """Logits [row, node, output] of the nodes `tokens` [row, node], and the cache with all new tokens."""
        tokens = torch.cat([tokens, branches.suffix.expand(len(tokens), -1)], 1)
        positions = branches.depth + (0 if past is None else past.length)
        x = self.network.embed(tokens, positions)
        x, cache = run_blocks(self.network.blocks, x, past, positions=positions, sees=branches.sees)
        return self.network.unembed(x[:, branches.answers] if self.suffix else x), cache

    def batches_along(self, words: IntArray) -> Iterator[FloatArray]:
        """Logits [word, length + 1, output] of every prefix, by plain forward passes, batch by batch."""
        tokens = self.prompted(words)
        size, start = tokens.shape[1], len(self.prompt)
        branches = Branches.of(range(-1, size - 1), self.suffix, self.network.device)
        for batch in tokens.split(self.batch_rows(len(branches.depth), len(branches.depth))):
            if self.causal and size:
                logits = self.grow(batch, branches, None)[0][:, max(start - 1, 0) :]
            else:  # every prefix needs a pass of its own
                ends = [self._last(batch[:, :end]) for end in range(max(start, 1), size + 1)]
                logits = torch.stack(ends, 1) if ends else torch.zeros(len(batch), 0, len(self.outputs))
            if not start:
                empty = self._last(batch[:, :0]) if self.suffix else logits.new_zeros(len(batch), len(self.outputs))
                logits = torch.cat([empty[:, None], logits], 1)
            yield logits.cpu().numpy()

    def last_logits(self, words: IntArray) -> FloatArray:
        """[word, output] by a plain forward pass."""
        return self._last(self.prompted(words)).cpu().numpy()

    def prompted(self, words: IntArray) -> Tensor:
        return self.tokens(np.hstack([np.tile(self.prompt, (len(words), 1)), np.array(self.symbols)[words]]))

    def _last(self, tokens: Tensor) -> Tensor:
        tokens = torch.cat([tokens, self.tokens(self.suffix).expand(len(tokens), -1)], 1)
        return self.network.unembed(self.network.run(tokens)[0][:, -1])

    def labels_along(self, words: IntArray) -> IntArray:
        """[word, length + 1] places in `names`; -1 for an empty word without a label."""
        rows = [np.zeros((0, words.shape[1] + 1), np.int32)]
        for logits in self.batches_along(words) if len(words) else ():
            live = logits[:, 0 if self.has_empty else 1 :]
            labels = self.labeller(live.reshape(-1, live.shape[2]))[0].reshape(live.shape[:2])
            rows.append(labels if self.has_empty else np.pad(labels, [(0, 0), (1, 0)], constant_values=-1))
        labels = np.concatenate(rows)
        if (allows := self.labeller.allows()) is not None:
            allowed = np.vstack([allows, np.ones(len(self.alphabet), bool)])[labels[:, :-1], words]
            labels[:, 1:][~np.logical_and.accumulate(allowed, axis=1)] = len(allows)
        return labels

    @property
    def names(self) -> tuple[str, ...]:
        """The labels met so far. The sink's comes last, so its place holds only until more are met."""
        return (*self.labeller.names, *([self.sink] if self.sink else []))

    def label(self, word: Sequence[str]) -> str | None:
        """One word's label, as shown, by a plain forward pass."""
        label = self.labels_along(ints([[self.alphabet.index(symbol) for symbol in word]]))[0, -1]
        return None if label < 0 else self.shown(self.names[label])
