"""Many residual vectors as sums of rows from a few small tables, so that they need never be written out."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cachestate.automata.levelled.rows import BoolArray, FloatArray, IntArray, number_rows


@dataclass(frozen=True)
class Residual:
    tables: tuple[FloatArray, ...]  # [term][entry, d_model]
    entries: tuple[IntArray, ...]  # [term][row]
    constant: FloatArray  # [d_model]

    @staticmethod
    def of(vectors: FloatArray) -> Residual:
        return Residual((vectors,), (np.arange(len(vectors), dtype=np.int32),), np.zeros(vectors.shape[1]))

    def __len__(self) -> int:
        return len(self.entries[0])

    def plus(self, table: FloatArray, entry: IntArray) -> Residual:
        return Residual((*self.tables, table), (*self.entries, entry), self.constant)

    def shifted(self, vector: FloatArray) -> Residual:
        return Residual(self.tables, self.entries, self.constant + vector)

    def select(self, rows: IntArray) -> Residual:
        return Residual(self.tables, tuple(entry[rows] for entry in self.entries), self.constant)

    def probed(self, probe: FloatArray) -> FloatArray:
        """[row, column], up to a constant."""
        total = (self.tables[0] @ probe).take(self.entries[0], axis=0)
        for table, entry in zip(self.tables[1:], self.entries[1:]):
            total += (table @ probe).take(entry, axis=0)
        return total

    def distance(self, other: IntArray, columns: BoolArray) -> FloatArray:
        """For each chosen column, the furthest that any row is from the row that `other` names for it."""
        rows, total = (other != np.arange(len(other))).nonzero()[0], np.zeros(len(columns))
        filled = [table.any(0) & columns for table in self.tables]
        for table, entry, own in zip(self.tables, self.entries, filled):  # term by term, only distinct pairs count
            pairs = np.column_stack([entry[rows], entry[other[rows]]])
            pairs = pairs[pairs[:, 0] != pairs[:, 1]]
            one, two = pairs[number_rows(pairs).first].T
            part = table.compress(own, axis=1)
            total[own] += np.abs(part[one] - part[two]).max(0, initial=0)
        if (shared := (np.sum(filled, axis=0) > 1) & (total > 0)).any():  # there the terms may cancel
            sums = np.sum([t.compress(shared, axis=1)[entry] for t, entry in zip(self.tables, self.entries)], axis=0)
            total[shared] = np.abs(sums - sums[other]).max(0)
        return total[columns]

    def vectors(self) -> FloatArray:
        total = self.tables[0].take(self.entries[0], axis=0)
        total += self.constant
        for table, entry in zip(self.tables[1:], self.entries[1:]):
            total += table.take(entry, axis=0)
        return total
