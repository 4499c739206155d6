"""The `Method` protocol for computing a model's logits after many token sequences, and two methods that use batches.

A *row* is one sequence in a batch. A *read* is a place in the batch, a row and a position, whose logits are wanted. A
*column* is an entry of the logit vector that is wanted. *Work* is in units of about one multiplication.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from cachestate.backends.cost import Cost
from cachestate.models.network import select_outputs
from cachestate.tasks.encoding import Tokens

# Runs token ids [row, position], and returns the logits [read, column] at the given rows [read] and positions [read].
Forward = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Columns:
    """The entries of a logit vector that are wanted, by their `ids`, such as the tokens of the possible answers."""

    ids: tuple[int, ...]
    are_normalised: bool  # whether log probabilities are wanted, which depend on the whole vector

    def of(self, logits: Tensor) -> Tensor:
        """Return those entries of whole logit vectors [read, output]."""
        if self.are_normalised:
            logits = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
        return select_outputs(logits, self.ids)


@dataclass(eq=False, kw_only=True)
class Method(ABC):
    """Computes the logits at the last token of each of many sequences, and counts the work that this takes."""

    cost: Cost  # estimates the time and the memory of a forward pass
    max_tokens: float = np.inf  # a longer sequence needs another method
    work: float = 0.0  # spent so far, in units of about one multiplication

    @abstractmethod
    def run(self, sequences: Sequence[Tokens]) -> Tensor:
        """Return the logits [sequence, column] on the CPU. The sequences are distinct, sorted and not empty."""


@dataclass(eq=False)
class SeparatePasses(Method):
    """Gives each sequence a row of its own, in batches of one length. It suits any model."""

    forward: Forward

    def run(self, sequences: Sequence[Tokens]) -> Tensor:
        return _run_rows(self, self.forward, sequences, np.arange(len(sequences)), len)


@dataclass(eq=False)
class SharedPasses(Method):
    """Runs a causal model in batches that are padded at the end.

    A sequence that is a prefix of another gets no row of its own, and is read from the longer one's row.
    """

    forward: Forward

    def run(self, sequences: Sequence[Tokens]) -> Tensor:
        return _run_rows(self, self.forward, sequences, containing_rows(sequences), _padded_length)


def containing_rows(sequences: Sequence[Tokens]) -> np.ndarray:
    """Return for each of the sorted sequences the index of a maximal one that has it as a prefix.

    A sequence is *maximal* if it is not a prefix of any other, and then it gets its own index.
    """
    rows = np.arange(len(sequences))
    for index in reversed(range(len(sequences) - 1)):
        if sequences[index + 1][: len(sequences[index])] == sequences[index]:
            rows[index] = rows[index + 1]
    return rows


def padded(sequences: Sequence[Tokens]) -> Tensor:
    """Return the sequences as ids [sequence, position], each padded at the end with copies of its last token."""
    longest = max(map(len, sequences))
    return torch.from_numpy(
        np.array([tokens + tokens[-1:] * (longest - len(tokens)) for tokens in sequences], np.int64)
    )


def _padded_length(tokens: Tokens) -> int:
    """Round the length up to three significant bits, so that padding adds at most a quarter to a row."""
    step = 1 << max(len(tokens).bit_length() - 3, 0)
    return -(-len(tokens) // step) * step


def _run_rows(
    method: Method, forward: Forward, sequences: Sequence[Tokens], row_of: np.ndarray, size: Callable[[Tokens], int]
) -> Tensor:
    """Return the logits [sequence, column] at each sequence's last token, and add the work to `method.work`.

    `row_of[i]` is the index of the sequence whose row gives the logits of sequence i. Rows share a batch only if `size`
    gives them the same number of tokens.
    """
    lengths, order, logits = np.array([*map(len, sequences)]), [], []
    for rows in _batches(method.cost, {row: size(sequences[row]) for row in np.unique(row_of).tolist()}):
        # `served` has the indices of the sequences that are read from these rows.
        ids, served = padded([sequences[row] for row in rows]), np.flatnonzero(np.isin(row_of, rows))
        reads = np.searchsorted(rows, row_of[served]), lengths[served] - 1
        logits.append(forward(ids, *map(torch.from_numpy, reads)).cpu())
        order.append(served)
        method.work += method.cost.pass_work(len(ids), ids.shape[1], ids.shape[1])
    return torch.cat(logits)[torch.from_numpy(np.concatenate(order).argsort())]


def _batches(cost: Cost, sizes: dict[int, int]) -> Iterator[list[int]]:
    """Split rows into batches, given each row's number of tokens. The rows of a batch have one size and are sorted."""
    for size, group in groupby(sorted(sizes, key=sizes.__getitem__), sizes.__getitem__):
        rows, step = [*group], cost.batch_rows(size, size)
        yield from (rows[first : first + step] for first in range(0, len(rows), step))
