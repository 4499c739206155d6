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
        total = np.zeros(columns.sum())
        tables = [table[:, columns] for table in self.tables]
        shared = sum(table.any(0).astype(int) for table in tables) > 1
        for table, entry in zip(tables, self.entries):  # a column that one table fills needs only its distinct pairs
            pairs = np.column_stack([entry, entry[other]])
            one, two = pairs[number_rows(pairs).first].T
            total += np.abs(table[one] - table[two]).max(0, initial=0)
        if (shared := shared & (total > 0)).any():
            sums = sum(table[:, shared][entry] for table, entry in zip(tables, self.entries))
            total[shared] = np.abs(sums - sums[other]).max(0)  # type: ignore[index]
        return total

    def vectors(self) -> FloatArray:
        total = self.tables[0].take(self.entries[0], axis=0)
        total += self.constant
        for table, entry in zip(self.tables[1:], self.entries[1:]):
            total += table.take(entry, axis=0)
        return total
