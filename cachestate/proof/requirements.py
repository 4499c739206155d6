"""Which letters a word must have in order to use an entry of a block's key-value table.

A proof bounds a transformer's activations on many words at once. The words are the paths of a layered DAG, whose edges
have *letters*: symbol indices, or one extra value for the fixed tokens that come before or after every word. An *entry*
bounds the keys and values of some of the words that take one edge. Those words share their last few letters, and may
have been singled out by their letters at earlier positions. The proof's branch and bound splits sets of words by
entries, and a set that must use certain entries can have only the letters that they allow. So such a split also narrows
the earlier blocks. In array shapes, a *row* is one such set of words.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from cachestate.util.arrays import BoolArray, FloatArray


@dataclass(frozen=True)
class Requirements:
    """Each *requirement* is that the letter at one position is in some set."""

    letters: scipy.sparse.csr_array  # [requirement, position * letter] 1 for the letters in that set
    of_entry: scipy.sparse.csr_array  # [entry, requirement] 1 if the entry has it

    @staticmethod
    def of(allowed: BoolArray) -> Requirements:
        """Return the requirements of entries whose words have only the `allowed` letters [entry, position, letter]."""
        (entries, positions, letters), (entry, position) = allowed.shape, np.nonzero(~allowed.all(2))
        keys = np.column_stack([position, np.packbits(allowed[entry, position], 1)])
        _, first, kind = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        row, letter = np.nonzero(allowed[entry[first], position[first]])
        return Requirements(
            _marks(row, position[first][row] * letters + letter, (len(first), positions * letters)),
            _marks(entry, kind.ravel(), (entries, len(first))),
        )

    @staticmethod
    def joined(groups: Sequence[Requirements]) -> Requirements:
        """Concatenate the entries of several groups."""
        letters, of_entry = zip(*((group.letters, group.of_entry) for group in groups))
        return Requirements(scipy.sparse.vstack(letters, "csr"), scipy.sparse.block_diag(of_entry, "csr"))

    def ruled_out(self, usable: BoolArray, position: np.ndarray, letters: int) -> BoolArray:
        """Return the letters [row, position, letter] that no word has if it uses only `usable` entries [row, entry].

        A word uses an entry at each position. So it cannot have a letter that all usable entries at one position
        forbid. `position` [entry] gives the entries' positions, and `letters` is the number of letters.
        """
        (row, entry), columns = usable.nonzero(), np.arange(self.letters.shape[1])
        positions = len(columns) // letters
        by_position = _marks(columns, columns // letters, (len(columns), positions))
        forbidden = (self.letters @ by_position).sign() @ by_position.T - self.letters  # the other letters there
        at_position = _marks(row * positions + position[entry], entry, (len(usable) * positions, len(position)))
        counts = (at_position @ self.of_entry @ forbidden).tocoo()  # [row * position, position * letter]
        by_all = counts.data == at_position.sum(1)[counts.row]
        result = np.zeros((len(usable), len(columns)), bool)
        result[counts.row[by_all] // positions, counts.col[by_all]] = True
        return result.reshape(len(usable), positions, letters)

    def by_letter(self, amounts: FloatArray, present: BoolArray) -> FloatArray:
        """Share each entry's amount [row, entry] among the `present` letters that each of its requirements allows.

        Returns the sums [row, position, letter].
        """
        shares = amounts @ self.of_entry[: amounts.shape[1]] / self._choices(present).T.clip(min=1)
        return (shares @ self.letters).reshape(present.shape) * present

    def _choices(self, present: BoolArray) -> FloatArray:
        """Return how many of the present letters [requirement, row] meet each requirement."""
        return self.letters @ present.reshape(len(present), -1).T


def _marks(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape)
