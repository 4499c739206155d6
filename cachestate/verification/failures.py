"""Collects many distinct words that a model gets wrong, chooses varied ones, and confirms them.

A word is *wrong* if the model's label (its answer) differs from that of the *specification*, a state machine. It is
*minimal* if no proper prefix of it is known to be wrong; prefixes that need forward passes of their own may not have
been run. Minimal words are preferred, since the longer words that begin with one mostly repeat its mistake. They are
spread evenly over the lengths, and within a length over the specification's states.

A label may list the symbols that can come next, and then *forbids* any word that goes on with another.

The *backend* computes the model's logits. Its `definitive` form is the model's own forward pass, and its `exact` form
runs the weights in float64, if they are known.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from cachestate.automata.moore import Word
from cachestate.automata.spec import Spec
from cachestate.backends.backend import Backend
from cachestate.backends.labels import batches_by_length, needs_prefixes
from cachestate.util.arrays import BoolArray, IntArray
from cachestate.util.budget import Budget
from cachestate.verification.comparators import user_comparator_for
from cachestate.verification.judging import label_against

Symbols = tuple[int, ...]

CHOSEN_AT_ONCE = 256  # candidates, of which those of one length are run together


@dataclass(frozen=True)
class Failure:
    """A word that the model's own forward pass gets wrong.

    Attributes:
        word: Its symbols.
        expected: The specification's label. If any legal move of a game is right, it is those moves, joined by commas.
        got: The model's label.
        margin: The logit of the expected label minus that of the best other one, so at most 0. If labels
            depend on a threshold of probability, it is the signed distance from that threshold. It is None if the
            model has no way to give that label, or if the specification forbids the word itself.
    """

    word: Word
    expected: str
    got: str
    margin: float | None


class FailurePool:
    """Holds up to `capacity` minimal wrong words of each length, and as many others."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        # For minimal words and for others: by length, each word with a number for the state in which it ends.
        self.minimal: dict[int, dict[Symbols, int]] = defaultdict(dict)
        self.others: dict[int, dict[Symbols, int]] = defaultdict(dict)

    def __len__(self) -> int:
        return self.minimal_count + sum(map(len, self.others.values()))

    @property
    def minimal_count(self) -> int:
        """The number of minimal words."""
        return sum(map(len, self.minimal.values()))

    @property
    def shortest(self) -> Symbols | None:
        """The alphabetically first of the shortest words, or None if there is no word."""
        return min(self.minimal[min(self.minimal)]) if self.minimal else None

    def add(self, words: IntArray, states: np.ndarray, is_wrong: BoolArray) -> None:
        """Keep the wrong prefixes of the words. `states` and `is_wrong` have the shape [word, length + 1]."""
        is_first = is_wrong & (is_wrong.cumsum(1) == 1)
        for kept, chosen in (self.minimal, is_first), (self.others, is_wrong & ~is_first):
            for length in np.flatnonzero(chosen.any(0)).tolist():
                if (room := self.capacity - len(kept[length])) > 0:
                    rows = np.flatnonzero(chosen[:, length])
                    found = dict(zip(map(tuple, words[rows, :length].tolist()), states[rows, length].tolist()))
                    kept[length].update([item for item in found.items() if item[0] not in kept[length]][:room])

    def varied(self, rng: np.random.Generator) -> Iterator[Symbols]:
        """Yield every word once, minimal ones first, and round-robin over the lengths and the end states."""
        ranked = [
            (is_other, turn, length, word)
            for is_other, kept in enumerate((self.minimal, self.others))
            for length, words in kept.items()
            for turn, word in enumerate(_alternating_states(words, rng))
        ]
        return iter(dict.fromkeys(word for *_, word in sorted(ranked)))


def _alternating_states(state_of: dict[Symbols, int], rng: np.random.Generator) -> list[Symbols]:
    """Shuffle the words, and then let the states in which they end take turns."""
    words, seen, turns = list(state_of), Counter[int](), {}
    for word in (words[index] for index in rng.permutation(len(words))):
        seen[state_of[word]] += 1
        turns[word] = seen[state_of[word]]
    return sorted(turns, key=turns.__getitem__)


def confirmed_failures(
    backend: Backend, spec: Spec, candidates: Iterator[Symbols], count: int, noise: float, budget: Budget
) -> list[Failure]:
    """Return the first `count` candidates that the model's own forward pass gets wrong, shortest first.

    `noise` is how far that pass's logits move with the way of calling it, such as the batch size. A word is left out
    if that could bring its margin to 0. The first batch is confirmed even if the time has run out.
    """
    failures: list[Failure] = []
    while chosen := [*islice(candidates, min(count - len(failures), CHOSEN_AT_ONCE))]:
        for batch in batches_by_length(backend.definitive, chosen):
            failures += _confirmed(backend, spec, batch, noise)
            if budget.is_out_of_time():
                count = len(failures)  # which ends the outer loop too
                break
    return sorted(failures, key=lambda failure: (len(failure.word), failure.word))


def _confirmed(backend: Backend, spec: Spec, words: IntArray, noise: float) -> Iterator[Failure]:
    """Yield the failures among words [word, position] of one length."""
    # `trace.label_indices` [word, prefix length] are the expected labels, as indices into `trace.labels`. The model's
    # are `labelled.labels`, as indices into `labelled.names`.
    task, exact, trace = backend.task, backend.exact, spec.trace(words).compact()
    labelled = label_against(backend.definitive, words, trace, with_prefixes=False)
    comparator = user_comparator_for(task, trace.labels, exact.device)  # computes `Failure.margin` from logits
    symbols, expected = (
        torch.from_numpy(array).to(exact.device, torch.int64) for array in (words, trace.label_indices)
    )
    if needs_prefixes(exact):  # the prefixes' logits come free, or the model may forbid a symbol after a prefix
        margins = comparator.signed_margin_along(exact.prefix_logits(words), symbols, expected)[:, -1]
    else:
        margins = comparator.signed_margin(exact.word_logits(words), expected[:, -1])
    for row in np.flatnonzero(labelled.differing_from(trace.labels, trace.label_indices)[:, -1]).tolist():
        # A word that the specification forbids has an infinite margin, since no label is expected of the logits there.
        # `margin_lost` is how far the noise can move a margin.
        if not -task.readout.margin_lost(noise) < (margin := float(margins[row])) < math.inf:
            yield Failure(
                task.decode(words[row]),
                expected=str(trace.labels[trace.label_indices[row, -1]]),
                got=labelled.names[labelled.labels[row, -1]],
                margin=margin if math.isfinite(margin) else None,
            )
