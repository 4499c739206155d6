"""From logits to labels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from cachestate.automata.errors import Error
from cachestate.automata.levelled.rows import BoolArray, FloatArray, IntArray, ints, number_rows

MAX_CENTRES = 64
NEAR_FRACTION = 5e-4
OTHER = "other"


def softmax(logits: FloatArray) -> FloatArray:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


class Labeller(ABC):
    """`names` may grow as new labels are met."""

    names: list[str]

    def __call__(self, logits: FloatArray) -> tuple[IntArray, FloatArray]:
        if not np.isfinite(logits).all():
            raise Error("the model's logits are NaN or infinite on some words")
        return self.label(logits)

    @abstractmethod
    def label(self, logits: FloatArray) -> tuple[IntArray, FloatArray]:
        """For logits [row, output]: each row's label, and its margin, the gap to getting another."""

    def allows(self) -> BoolArray | None:
        """[label, symbol] whether the symbol may follow; None if every word is live."""
        return None


class Argmax(Labeller):
    def __init__(self, outputs: Sequence[str]) -> None:
        numbers: dict[str, int] = {}
        self.label_of = ints([numbers.setdefault(name, len(numbers)) for name in outputs])
        self.names = list(numbers)

    def label(self, logits: FloatArray) -> tuple[IntArray, FloatArray]:
        label = self.label_of[logits.argmax(1)]
        return label, logits.max(1) - np.where(self.label_of == label[:, None], -np.inf, logits).max(1)


class Support(Labeller):
    def __init__(self, outputs: Sequence[str], symbols: Sequence[int], threshold: float | None) -> None:
        """`symbols` gives the output that says whether each symbol may come."""
        self.outputs, self.symbols, self.threshold = list(outputs), list(symbols), threshold
        self.names = []
        self.members: list[BoolArray] = []  # [label][output]
        self._numbers: dict[bytes, int] = {}

    def label(self, logits: FloatArray) -> tuple[IntArray, FloatArray]:
        scores = logits if self.threshold is None else softmax(logits) - self.threshold
        chosen = scores > 0
        number, first = number_rows(np.packbits(chosen, axis=1))
        return ints([self.number(chosen[row]) for row in first])[number], np.abs(scores).min(1)

    def number(self, members: BoolArray) -> int:
        if (key := members.tobytes()) not in self._numbers:
            self._numbers[key] = len(self.names)
            self.names.append(",".join(self.escaped(self.outputs[output]) for output in members.nonzero()[0]))
            self.members.append(members.copy())
        return self._numbers[key]

    @staticmethod
    def escaped(name: str) -> str:
        return name.replace("\\", "\\\\").replace(",", "\\,")

    def allows(self) -> BoolArray:
        return np.array([row[self.symbols] for row in self.members], bool).reshape(-1, len(self.symbols))


class Distribution(Labeller):
    def __init__(self, sample: FloatArray, tolerance: float) -> None:
        """Fixes the centres from the logits of short words: again and again, the middle of the densest ball."""
        points, self.tolerance = softmax(sample), tolerance
        near = np.array([self._distance(points, point) <= tolerance for point in points])
        left, centres = np.ones(len(points), bool), dict[int, FloatArray]()
        while left.any() and len(centres) < MAX_CENTRES:
            ball = near[((near & left).sum(1) * left).argmax()] & left
            centre = centres[int(ball.argmax())] = points[ball].mean(0)
            left &= ~ball & (self._distance(points, centre) > tolerance)
        self.centres = [centres[first] for first in sorted(centres)]
        self.names = [f"d{number}" for number in range(len(centres))] + [OTHER]

    @staticmethod
    def _distance(points: FloatArray, centre: FloatArray) -> FloatArray:
        return np.abs(points - centre).sum(1) / 2

    def label(self, logits: FloatArray) -> tuple[IntArray, FloatArray]:
        points = softmax(logits)
        distances = [self._distance(points, centre) for centre in self.centres]
        table = np.column_stack([*distances, np.full(len(points), self.tolerance)])
        nearest = np.partition(table, 1, axis=1)
        return ints(table.argmin(1)), nearest[:, 1] - nearest[:, 0]


class Number(Labeller):
    """A numerical output, named by the nearest fraction that an average over the positions can give."""

    def __init__(self, positions: int) -> None:
        self.positions, self.names = positions, []

    def label(self, logits: FloatArray) -> tuple[IntArray, FloatArray]:
        values, number = np.unique(logits[:, 0].round(7), return_inverse=True)
        labels, margins = [], []
        for value in values.tolist():
            fraction = float(Fraction(value).limit_denominator(self.positions))
            named = fraction if abs(fraction - value) < NEAR_FRACTION else round(value, 3)
            if str(named) not in self.names:
                self.names.append(str(named))
            labels.append(self.names.index(str(named)))
            margins.append(min(abs(NEAR_FRACTION - abs(other - value)) for other in (named, fraction)))
        return ints(labels)[number], np.array(margins)[number]
