"""Why a word gets another label than the automaton's: which entries of its cache are at fault.

The nearest word that the model labels rightly, with that label and the same last symbol, is the donor. With all of
its cache the last symbol gets the right label. Entries are given back for as long as that stays so.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from cachestate.automata.machine import Automaton
from cachestate.automata.moore import Word, symbol_numbers
from cachestate.automata.paths import label_numbers, live_states
from cachestate.backends.reference import ReferenceBackend, TreeAttention
from cachestate.models.block import Cache
from cachestate.util.arrays import BoolArray, IntArray, ints
from cachestate.util.budget import WORK_PER_SECOND, Budget

MAX_NEIGHBOURS, FEWEST_NEIGHBOURS = 20_000, 32
MAX_CHANGES = 16  # with more, a word is not near
BATCH = 1000  # neighbours
WORK = 3 * WORK_PER_SECOND  # for the neighbours, and for trying each entry once
MAX_ENTRIES = 2000
MAX_LISTED = 24  # swaps that mend it alone


def patch_activations(
    backend: ReferenceBackend, automaton: Automaton, word: Word, budget: Budget
) -> dict[str, Any] | None:
    """None if no near word is right, or the cache is too large. Raises `OutOfTime` if the clock runs out."""
    wrong, label = ints(symbol_numbers(backend.task.alphabet, word)), automaton.label(word)
    if (right := _nearest_right(backend, automaton, wrong, budget)) is None:
        return None
    swaps = _Swaps(backend, wrong, right, str(label), budget)
    entries = swaps.entries
    if not 0 < len(entries) <= min(MAX_ENTRIES, WORK / backend.cost.row_work(1, len(wrong))):
        return None
    leads = swaps.leads(entries[:, None] == entries)
    needed = _fewest(swaps, entries, leads)
    given = backend.task.readout.read(backend.word_logits(wrong[None]))
    return {
        "word": word,
        "model_label": backend.task.shown(given.names[given.label[0]]),
        "label": label,
        "nearest": backend.task.spelt(right),
        "changed": (1 + (wrong != right).nonzero()[0]).tolist(),
        "mended_by": [swaps.named(entry) for entry in np.sort(needed)],
        "alone": [swaps.named(entries[n]) for n in np.argsort(-leads, kind="stable")[:MAX_LISTED] if leads[n] > 0],
    }


def _neighbours(delta: IntArray, word: IntArray, ends: BoolArray) -> Iterator[Callable[[int], IntArray]]:
    """For 1, 2, ... changed symbols, a function that gives up to so many such words that lead from state 0 to `ends`.

    The last symbol stays. Late changes come first, since they leave most of the cache.
    """
    ahead = np.zeros((1, len(word), len(delta)), bool)  # [changes to come, symbols read, state] whether it can end so
    while len(ahead) <= min(MAX_CHANGES, len(word) - 1) + 1:
        is_plain, row = len(ahead) == 1, np.zeros_like(ahead[0])
        row[-1] = is_plain & ends[delta[:, word[-1]]]
        for place in reversed(range(len(word) - 1)):
            changed = np.delete(ahead[-1, place + 1][delta], word[place], 1).any(1)
            row[place] = row[place + 1][delta[:, word[place]]] | changed
        ahead = np.concatenate([ahead, row[None]])  # its first row is for -1 changes
        if not is_plain and row[0, 0]:
            yield partial(_first_words, delta, word, ahead)


def _first_words(delta: IntArray, word: IntArray, ahead: BoolArray, most: int) -> IntArray:
    words, states, rows = word[None].copy(), ints([0]), ints([len(ahead) - 1])
    for place in range(len(word) - 1):
        symbols = np.roll(np.arange(delta.shape[1]), -word[place])  # its own first
        targets, left = delta[states][:, symbols], rows[:, None] - (symbols != word[place])
        parent, choice = (found[:most] for found in ahead[left, place + 1, targets].nonzero())
        words, states, rows = words[parent], targets[parent, choice], left[parent, choice]
        words[:, place] = symbols[choice]
    return words


def _nearest_right(backend: ReferenceBackend, automaton: Automaton, word: IntArray, budget: Budget) -> IntArray | None:
    """Of equally near ones, that with the widest margin."""
    task, label = backend.task, str(automaton.label(backend.task.spelt(word)))
    is_like = (label_numbers(automaton.labels, [label]) == 0) & live_states(automaton, task.shown_sink)
    affordable = WORK / backend.words_work(BATCH, len(word)) * BATCH
    left = int(np.clip(affordable, FEWEST_NEIGHBOURS, MAX_NEIGHBOURS))
    for first_words in _neighbours(ints(automaton.delta), word, is_like):
        budget.check_time()
        near = first_words(max(left // 2, FEWEST_NEIGHBOURS))
        leads = _leads(backend, backend.word_logits(near), label)
        if leads.max() > 0:
            return near[leads.argmax()]
        if (left := left - len(near)) <= 0:
            break
    return None


def _leads(backend: ReferenceBackend, logits: torch.Tensor, label: str) -> np.ndarray:
    """[row] the margin, which is negative for any other label."""
    reading = backend.task.readout.read(logits)
    is_right = np.array([backend.task.shown(name) == label for name in reading.names])[reading.label]
    return np.where(is_right, reading.margin, -reading.margin)


class _Swaps:
    """An *entry* is a key and its value. They are numbered by block, key-value head and position."""

    def __init__(self, backend: ReferenceBackend, wrong: IntArray, right: IntArray, label: str, budget: Budget) -> None:
        self.backend, self.last, self.label, self.budget = backend, wrong[None, -1:], label, budget
        self.own, self.donor = (backend.network.run(backend.prompted(word[None, :-1]))[1] for word in (wrong, right))
        self.first_change = len(backend.task.tokens.prompt) + int((wrong != right).argmax())
        self.shape = len(self.own.keys), max(keys.shape[1] for keys in self.own.keys), self.own.length
        self.entries = self._differing()

    def _differing(self) -> np.ndarray:
        differs = np.zeros(self.shape, bool)
        for block, parts in enumerate(zip(self.own.keys, self.donor.keys, self.own.values, self.donor.values)):
            gaps = (parts[0] != parts[1]).any(3) | (parts[2] != parts[3]).any(3)
            differs[block, : gaps.shape[1], self.first_change :] = gaps[0, :, self.first_change :].cpu().numpy()
        return differs.ravel().nonzero()[0]

    def named(self, entry: int) -> dict[str, int]:
        block, head, position = map(int, np.unravel_index(entry, self.shape))
        return {"block": block, "head": head, "position": position + 1 - len(self.backend.task.tokens.prompt)}

    def leads(self, chosen: BoolArray) -> np.ndarray:
        """[row] of the right label, with the donor's entries that are `chosen` [row, differing entry]."""
        step = self.backend.word_batch(self.own.length)
        return np.concatenate([self._leads(chosen[first : first + step]) for first in range(0, len(chosen), step)])

    def _leads(self, chosen: BoolArray) -> np.ndarray:
        self.budget.check_time()
        masks = torch.zeros(len(chosen), int(np.prod(self.shape)), dtype=torch.bool)
        masks[:, self.entries] = torch.from_numpy(chosen)
        masks = masks.view(-1, *self.shape, 1).to(self.backend.device)

        def mixed(ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
            return tuple(b.where(masks[:, n, : a.shape[1]], a) for n, (a, b) in enumerate(zip(ours, theirs)))

        cache = Cache(mixed(self.own.keys, self.donor.keys), mixed(self.own.values, self.donor.values), self.own.length)
        branches = TreeAttention.chain(1, len(self.backend.task.tokens.suffix), self.backend.device)
        logits = self.backend.extend_cache(cache, self.last.repeat(len(chosen), 0), branches)[0][:, 0]
        return _leads(self.backend, logits, self.label)


def _fewest(swaps: _Swaps, entries: np.ndarray, alone: np.ndarray) -> np.ndarray:
    """Entries that mend it together, and no longer do if any one is left out."""
    order = np.argsort(-alone, kind="stable")
    rank = np.argsort(order)
    mends = swaps.leads(rank <= np.arange(len(order))[:, None]) > 0
    chosen = rank <= (mends.argmax() if mends.any() else len(order))
    while chosen.sum() > 1:
        fewer = (chosen & ~np.eye(len(chosen), dtype=bool))[chosen]
        if (leads := swaps.leads(fewer)).max() <= 0:
            break
        chosen = fewer[leads.argmax()]
    return entries[chosen]
