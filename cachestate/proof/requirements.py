"""Which letters a word must have in order to use an entry of a block's key-value table.

The words are the paths of a layered DAG, whose edges have *letters*: symbol indices, or a mark for a fixed token. An
*entry* bounds the keys and values of some of the words that take one edge. Those words share their last few letters,
and may have been singled out by their letters at earlier positions. Branch and bound splits words by letters too, and a
set of words that cannot meet an entry's requirements leaves that entry out. So its splits also tighten the tables.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse

from cachestate.util.arrays import BoolArray, FloatArray


@dataclass(frozen=True)
class Requirements:
    """Each *requirement* is that the letter at one position is in some set."""

    position: np.ndarray  # [requirement]
    letters: BoolArray  # [requirement, letter]
    of_entry: scipy.sparse.csr_array  # [entry, requirement] 1 if the entry has it

    @staticmethod
    def of(allowed: BoolArray) -> Requirements:
        """Return the requirements of entries whose words have only the `allowed` letters [entry, position, letter]."""
        entry, position = np.nonzero(~allowed.all(2))
        kinds, kind = np.unique(np.column_stack([position, allowed[entry, position]]), axis=0, return_inverse=True)
        of_entry = scipy.sparse.csr_array((np.ones(len(entry)), (entry, kind.ravel())), (len(allowed), len(kinds)))
        return Requirements(kinds[:, 0], kinds[:, 1:] > 0, of_entry)

    def __add__(self, later: Requirements) -> Requirements:
        """Return the requirements of these entries, followed by those of `later`."""
        of_entry = scipy.sparse.block_diag([self.of_entry, later.of_entry], "csr")
        return Requirements(
            np.append(self.position, later.position), np.vstack([self.letters, later.letters]), of_entry
        )

    def are_met(self, present: BoolArray) -> BoolArray:
        """Return which entries [row, entry] may be used by words with the letters `present` [row, position, letter]."""
        is_unmet = ~(present[:, self.position] & self.letters).any(2)
        return np.ascontiguousarray((self.of_entry @ is_unmet.T).T == 0)

    def by_letter(self, amounts: FloatArray, present: BoolArray) -> FloatArray:
        """Share each entry's amount [row, entry] among the `present` letters that each of its requirements allows.

        Returns the sums [row, position, letter].
        """
        is_allowed = present[:, self.position] & self.letters  # [row, requirement, letter]
        shares = amounts @ self.of_entry[: amounts.shape[1]] / is_allowed.sum(2).clip(min=1)
        sums = np.zeros(present.shape)
        np.add.at(sums.swapaxes(0, 1), self.position, (shares[..., None] * is_allowed).swapaxes(0, 1))
        return sums
