"""Activation patching on a counterexample: find the cache entries that cause the model's wrong label.

An *entry* is the key and value of one head at one position. A word's *label* is the model's answer on it, which is
wrong if it is not the automaton's.

A *neighbour* of the counterexample is another word with the same length and last symbol, to which the automaton gives
the same label. The *source* is the nearest one found, in Hamming distance, that the model labels correctly. Patching in
the source's whole cache therefore corrects the counterexample's label. We look for a minimal set of entries that still
does so, guided by the *signed margin*: the gap in logits between the model's label and the next best, negated if the
model's label is wrong.

The *backend* runs the model. Its *task* has the fixed tokens before and after every word (the *prompt* and the
*suffix*), and the *readout* that turns logits into labels, which `user_label` translates into the automaton's labels.
*Work* is the budget's unit, about one multiplication.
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

MAX_NEIGHBOURS, MIN_NEIGHBOURS = 20_000, 32  # limits on the number of words that are tried as the source
MAX_CHANGES = 16  # the largest Hamming distance to the source
BATCH = 1000  # neighbours in a batch, for estimating their work
WORK = 3 * WORK_PER_SECOND  # the budget for running the neighbours, and again for patching each entry once
MAX_ENTRIES = 2000  # if the two caches differ in more entries than this, patching is skipped
MAX_LISTED = 24  # the most entries that are reported as correcting the label by themselves


def patch_activations(
    backend: ReferenceBackend, automaton: Automaton, word: Word, budget: Budget
) -> dict[str, Any] | str:
    """Find a minimal set of cache entries whose patching gives `word` the automaton's label.

    Returns:
        The value of the "wrong_word" key in the JSON report. In it, "nearest" is the source, "changed" the positions at
        which the source differs from `word`, "mended_by" the minimal set, and "alone" the entries that suffice singly.
        Positions count from 1. If patching is not possible, the result is a sentence that says why.

    Raises:
        OutOfTime: If the budget's time runs out.
    """
    wrong, label = ints(symbol_numbers(backend.task.alphabet, word)), automaton.label(word)
    source, tried = _nearest_source(backend, automaton, wrong, budget)
    if source is None:
        return _about_no_source(len(word), tried)
    patcher = _Patcher(backend, wrong, source, str(label), budget)
    entries = patcher.entries
    # `row_work` is the work of one patched run: one new token, in a context of that length.
    if not 0 < len(entries) <= min(MAX_ENTRIES, WORK / backend.cost.row_work(1, len(wrong))):
        return f"The nearest word that is right differs in {len(entries):,} cache entries, so none were patched."
    margins = patcher.margins(entries[:, None] == entries)  # with each entry patched alone
    needed = _minimal_patch(patcher, entries, margins)
    reading = backend.task.readout.read(backend.word_logits(wrong[None]))  # has `label`, an index into `names`
    return {
        "word": word,
        "model_label": backend.task.user_label(reading.names[reading.label[0]]),
        "label": label,
        "nearest": backend.task.decode(source),
        "changed": (1 + (wrong != source).nonzero()[0]).tolist(),
        "mended_by": [patcher.describe(entry) for entry in np.sort(needed)],
        "alone": [
            patcher.describe(entries[n]) for n in np.argsort(-margins, kind="stable")[:MAX_LISTED] if margins[n] > 0
        ],
    }


def _about_no_source(length: int, tried: int) -> str:
    """Say what it means that none of the `tried` neighbours of a counterexample of that length is labelled rightly."""
    similar = "of the same length and last symbol that should get the same label"
    if not tried:
        return f"There is no other word {similar}, so no cache can be patched in."
    wrong = f"the other word{'s' * (tried > 1)} {similar} ({tried:,} tried) {'are' if tried > 1 else 'is'} wrong too"
    if tried < MIN_NEIGHBOURS:
        return f"No cache can be patched in, since {wrong}."
    return f"The flaw is at position {length}, and no earlier symbol is seen to cause it: {wrong}."


def _neighbours(delta: IntArray, word: IntArray, ends: BoolArray) -> Iterator[Callable[[int], IntArray]]:
    """Yield a function for each Hamming distance 1, 2, ... at which `word` has neighbours that end in `ends`.

    The function takes a limit, and returns up to that many such words. They keep the last symbol of `word`, and lead
    from state 0 of the transition table `delta` to a state in the mask `ends`. Words with late changes come first,
    because they leave most of the cache as it is.
    """
    # feasible[changes + 1, symbols read, state] says whether exactly so many more changes can lead to `ends`.
    feasible = np.zeros((1, len(word), len(delta)), bool)
    while len(feasible) <= min(MAX_CHANGES, len(word) - 1) + 1:
        is_unchanged, row = len(feasible) == 1, np.zeros_like(feasible[0])
        row[-1] = is_unchanged & ends[delta[:, word[-1]]]
        for position in reversed(range(len(word) - 1)):
            changed = np.delete(feasible[-1, position + 1][delta], word[position], 1).any(1)
            row[position] = row[position + 1][delta[:, word[position]]] | changed
        feasible = np.concatenate([feasible, row[None]])  # row 0 stands for -1 changes, and is all False
        if not is_unchanged and row[0, 0]:
            yield partial(_first_words, delta, word, feasible)


def _first_words(delta: IntArray, word: IntArray, feasible: BoolArray, limit: int) -> IntArray:
    """Return the first `limit` neighbours of `word`, at the distance of the last row of `feasible`."""
    words, states, rows = word[None].copy(), ints([0]), ints([len(feasible) - 1])
    for position in range(len(word) - 1):
        symbols = np.roll(np.arange(delta.shape[1]), -word[position])  # the word's own symbol first
        targets, next_rows = delta[states][:, symbols], rows[:, None] - (symbols != word[position])
        parent, choice = (indices[:limit] for indices in feasible[next_rows, position + 1, targets].nonzero())
        words, states, rows = words[parent], targets[parent, choice], next_rows[parent, choice]
        words[:, position] = symbols[choice]
    return words


def _nearest_source(
    backend: ReferenceBackend, automaton: Automaton, word: IntArray, budget: Budget
) -> tuple[IntArray | None, int]:
    """Return the source word or None, and the number of words tried. Ties in distance go to the largest margin."""
    task, label = backend.task, str(automaton.label(backend.task.decode(word)))
    # [state] whether it has that label (index 0 in the list) and is not the rejecting sink, labelled `user_sink`
    has_label = (label_numbers(automaton.labels, [label]) == 0) & live_states(automaton, task.user_sink)
    affordable = WORK / backend.words_work(BATCH, len(word)) * BATCH
    limit, tried = int(np.clip(affordable, MIN_NEIGHBOURS, MAX_NEIGHBOURS)), 0
    for first_words in _neighbours(ints(automaton.delta), word, has_label):
        budget.check_time()
        near = first_words(max((limit - tried) // 2, MIN_NEIGHBOURS))
        margins = _signed_margins(backend, backend.word_logits(near), label)
        tried += len(near)
        if margins.max() > 0:
            return near[margins.argmax()], tried
        if tried >= limit:
            break
    return None, tried


def _signed_margins(backend: ReferenceBackend, logits: torch.Tensor, label: str) -> np.ndarray:
    """Return the margin of each row of logits, negated where the model's label is not `label`."""
    reading = backend.task.readout.read(logits)
    is_right = np.array([backend.task.user_label(name) == label for name in reading.names])[reading.label]
    return np.where(is_right, reading.margin, -reading.margin)


class _Patcher:
    """Runs the counterexample's last symbol on a cache that has some entries from the source.

    An entry is identified by its flat index in [block, key-value head, position]. `entries` lists those in which the
    two caches differ.
    """

    def __init__(
        self, backend: ReferenceBackend, wrong: IntArray, source: IntArray, label: str, budget: Budget
    ) -> None:
        self.backend, self.last, self.label, self.budget = backend, wrong[None, -1:], label, budget
        # The two words' key-value caches, for the prompt and all symbols but the last.
        self.original, self.source_cache = (
            backend.network.run(backend.prompted(word[None, :-1]))[1] for word in (wrong, source)
        )
        self.first_change = len(backend.task.tokens.prompt) + int((wrong != source).argmax())
        self.shape = len(self.original.keys), max(keys.shape[1] for keys in self.original.keys), self.original.length
        self.entries = self._differing()

    def _differing(self) -> np.ndarray:
        differs = np.zeros(self.shape, bool)
        for block, (keys, source_keys, values, source_values) in enumerate(
            zip(self.original.keys, self.source_cache.keys, self.original.values, self.source_cache.values)
        ):
            unequal = (keys != source_keys).any(3) | (values != source_values).any(3)  # [1, head, position]
            differs[block, : unequal.shape[1], self.first_change :] = unequal[0, :, self.first_change :].cpu().numpy()
        return differs.ravel().nonzero()[0]

    def describe(self, entry: int) -> dict[str, int]:
        """Return an entry's block, head and position, where the word's first symbol is at position 1."""
        block, head, position = map(int, np.unravel_index(entry, self.shape))
        return {"block": block, "head": head, "position": position + 1 - len(self.backend.task.tokens.prompt)}

    def margins(self, chosen: BoolArray) -> np.ndarray:
        """Return the signed margin [row] after patching the entries that are `chosen` [row, differing entry]."""
        step = self.backend.word_batch(self.original.length)
        return np.concatenate(
            [self._batch_margins(chosen[first : first + step]) for first in range(0, len(chosen), step)]
        )

    def _batch_margins(self, chosen: BoolArray) -> np.ndarray:
        self.budget.check_time()
        masks = torch.zeros(len(chosen), int(np.prod(self.shape)), dtype=torch.bool)
        masks[:, self.entries] = torch.from_numpy(chosen)
        masks = masks.view(-1, *self.shape, 1).to(self.backend.device)

        def mixed(ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
            return tuple(b.where(masks[:, n, : a.shape[1]], a) for n, (a, b) in enumerate(zip(ours, theirs)))

        cache = Cache(
            mixed(self.original.keys, self.source_cache.keys),
            mixed(self.original.values, self.source_cache.values),
            self.original.length,
        )
        # The attention mask for the last symbol and the suffix.
        layout = TreeAttention.chain(1, len(self.backend.task.tokens.suffix), self.backend.device)
        logits, _ = self.backend.extend_cache(cache, self.last.repeat(len(chosen), 0), layout)
        return _signed_margins(self.backend, logits[:, 0], self.label)


def _minimal_patch(patcher: _Patcher, entries: np.ndarray, single_margins: np.ndarray) -> np.ndarray:
    """Return entries that correct the label together, but not if any one of them is omitted.

    Entries are added in order of their `single_margins`, the margin when each is patched alone, until the label is
    right. Then they are removed greedily for as long as it stays right.
    """
    order = np.argsort(-single_margins, kind="stable")
    rank = np.argsort(order)
    corrects = patcher.margins(rank <= np.arange(len(order))[:, None]) > 0
    chosen = rank <= (corrects.argmax() if corrects.any() else len(order))
    while chosen.sum() > 1:
        fewer = (chosen & ~np.eye(len(chosen), dtype=bool))[chosen]
        if (margins := patcher.margins(fewer)).max() <= 0:
            break
        chosen = fewer[margins.argmax()]
    return entries[chosen]
