"""Readouts: the rules that turn a model's logits into a label and a margin.

A *label* is the model's answer for a word, and an *output* is the name of one logit. The *margin* is how far the
logits, or the scores derived from them, are from giving another label. A `Signed` readout also works in reverse, and
turns a label into inequalities on the logits. Some labels say which symbols may come next. Any other symbol then leads
to the *sink*, a rejecting state whose label is `DEAD`.

A readout remembers nothing between calls, so each `Reading` has its own list of label names.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.layered.rows import number_rows
from cachestate.automata.moore import DEAD
from cachestate.automata.set_labels import format_set, parse_set
from cachestate.util.arrays import BoolArray, FloatArray, IntArray, ints
from cachestate.util.errors import Error

NEAR_TIE = 1e-4  # float32 rounding can plausibly close a smaller margin
NEAR_FRACTION = 5e-4  # `Number` labels a value this near a fraction as that fraction; it is half of 0.001
MAX_CENTRES = 64  # the most clusters in a `Distribution`; an automaton with more labels would be unreadable
OTHER = "other"  # the label of a distribution that is in no cluster


class NotFinite(Error):
    """The logits are NaN or infinite, and so give no label."""


def require_finite(logits: Tensor) -> None:
    """Raise `NotFinite` if any logit is NaN or infinite."""
    if not (math.isfinite(logits.sum()) or logits.isfinite().all()):  # the sum is far quicker, but may overflow
        raise NotFinite("the model's logits are NaN or infinite on some words")


@dataclass(frozen=True)
class Reading:
    """The labels and margins of a batch of logits."""

    names: tuple[str, ...]  # the names of the labels
    label: IntArray  # [row] an index into `names`
    margin: FloatArray  # [row] the gap to getting another label


class Readout(ABC):
    """A rule that gives each row of logits a label and a margin."""

    @property
    def kind(self) -> str:
        """The name of the rule in reports and certificates."""
        return "argmax"

    @property
    def known_labels(self) -> tuple[str, ...]:
        """The labels that can be listed before any word is tried, in the order of the outputs."""
        return ()

    def read(self, logits: Tensor) -> Reading:
        """Return the labels and margins of logits [row, output]. Raise `NotFinite` if any is NaN or infinite."""
        require_finite(logits)
        names, label, margin = self._read(logits)
        return Reading(names, label, margin.cpu().numpy())

    @abstractmethod
    def _read(self, logits: Tensor) -> tuple[tuple[str, ...], IntArray, Tensor]:
        """Return the fields of a `Reading`, with the margins as a tensor."""

    @abstractmethod
    def margin_lost(self, error: float) -> float:
        """Return how far a margin can fall if each logit moves by at most `error`."""


class Signed(Readout):
    """A readout whose labels are inequalities on the logits, so that bounds on the logits can prove them.

    A label is encoded as *signs* [output]: +1 where the output must be high, -1 where it must be low, and 0 where it is
    unconstrained.
    """

    outputs: tuple[str, ...]

    @abstractmethod
    def signs(self, label: str) -> FloatArray | None:
        """Return the signs [output] of a label, or None if it has none, as when no logits get that label."""

    @abstractmethod
    def margins(self, logits: Tensor, signs: Tensor) -> Tensor:
        """Return the signed margins [...] of logits [..., output] against signs [..., output].

        Each is that of the tightest inequality: negative if one is violated, and infinite if there are none.
        """

    @abstractmethod
    def inequalities(self, signs: FloatArray) -> FloatArray:
        """Return rows [inequality, output] whose products with the logits must be positive. Needs `is_linear`."""

    @property
    def is_linear(self) -> bool:
        """Whether the inequalities are linear in the logits."""
        return True


class Ranked(Readout):
    """A readout that gives the label of the highest score. The margin is its lead over the best other label."""

    @abstractmethod
    def scores(self, logits: Tensor) -> Tensor:
        """Return the scores [..., score] of logits [..., output]."""

    @property
    @abstractmethod
    def label_of(self) -> IntArray:
        """The index [score] in `known_labels` of each score's label."""

    def _read(self, logits: Tensor) -> tuple[tuple[str, ...], IntArray, Tensor]:
        scores = self.scores(logits).double().cpu()
        label = self.label_of[scores.numpy().argmax(1)]  # the first score wins a tie
        rivals = scores.masked_fill(torch.from_numpy(self.label_of == label[:, None]), -torch.inf)
        return self.known_labels, label, scores.amax(1) - rivals.amax(1)


@dataclass(frozen=True)
class Argmax(Signed, Ranked):
    """The readout whose label is the name of the top output. Outputs that share a name share a label."""

    outputs: tuple[str, ...]

    @cached_property
    def known_labels(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.outputs))

    @cached_property
    def label_of(self) -> IntArray:
        index = {name: number for number, name in enumerate(self.known_labels)}
        return ints([index[name] for name in self.outputs])

    def scores(self, logits: Tensor) -> Tensor:
        return logits

    def margin_lost(self, error: float) -> float:
        return 2 * error  # the winner falls while its rival rises

    def signs(self, label: str) -> FloatArray | None:
        if self.outputs.count(label) != 1:
            return None
        return np.array([1.0 if output == label else -1.0 for output in self.outputs])

    def margins(self, logits: Tensor, signs: Tensor) -> Tensor:
        winner = (logits * (signs > 0)).sum(-1, keepdim=True)
        return torch.where(signs < 0, winner - logits, torch.inf).amin(-1)

    def inequalities(self, signs: FloatArray) -> FloatArray:
        return (signs > 0) - _unit_rows(signs < 0)


@dataclass(frozen=True)
class Legal(Argmax):
    """The readout of a model whose top output must be a legal move.

    The model's label is its top output, as for `Argmax`. The specification, such as the rules of a game, labels a word
    with the set of legal outputs. So the margin that `read` gives, the lead over the second output, does not say how
    near a word is to being wrong. `margins` does.
    """

    @property
    def kind(self) -> str:
        return "legal"

    def top_outputs(self, logits: Tensor) -> np.ndarray:
        """Return the index of the top output for each row of logits [row, output]. The first wins a tie."""
        require_finite(logits)
        return logits.cpu().numpy().argmax(1)

    def memberships(self, labels: Sequence[str | None]) -> BoolArray:
        """Return [label, output] whether the output is in a specification's label. None has no members."""
        column = {output: index for index, output in enumerate(self.known_labels)}
        members = [[column[name] for name in parse_set(label or "") if name in column] for label in labels]
        is_member = np.zeros((len(labels), len(column)), bool)
        is_member[np.repeat(np.arange(len(labels)), [*map(len, members)]), [*chain.from_iterable(members)]] = True
        return is_member[:, self.label_of]

    def signs(self, label: str) -> FloatArray | None:
        is_member = self.memberships([label])[0]
        return 2.0 * is_member - 1 if is_member.any() else None

    def margins(self, logits: Tensor, signs: Tensor) -> Tensor:
        """Return the lead of the best legal output over the best illegal one."""
        legal, illegal = (logits.where(chosen, -torch.inf).amax(-1) for chosen in (signs > 0, signs < 0))
        return torch.where((signs < 0).any(-1), legal - illegal, torch.inf)

    def inequalities(self, signs: FloatArray) -> FloatArray:
        """Return a sufficient condition: max(legal) - illegal >= mean(legal) - illegal > 0 for each illegal output."""
        return (signs > 0) / max((signs > 0).sum(), 1) - _unit_rows(signs < 0)


@dataclass(frozen=True)
class Support(Signed):
    """The readout whose label is the set of outputs with a probability above `threshold`.

    If `threshold` is None, it is the set of those with a logit above 0.
    """

    outputs: tuple[str, ...]
    threshold: float | None
    prunes: bool = True  # whether a symbol outside the set leads to the sink; not so for a multi-label classifier
    unscored: frozenset[str] = frozenset()  # outputs that are left out of every label, but not out of the softmax

    @property
    def kind(self) -> str:
        return "support" if self.prunes else "set"

    @cached_property
    def is_scored(self) -> BoolArray:
        """Whether each output [output] can be a member of a label."""
        return np.array([output not in self.unscored for output in self.outputs])

    def scored(self, values: Tensor) -> Tensor:
        """Return values [..., output] without the columns of the outputs in `unscored`."""
        return values[..., torch.from_numpy(self.is_scored)] if self.unscored else values

    def restricted(self, label: str) -> str:
        """Return the label without the outputs in `unscored`."""
        members = parse_set(label) - self.unscored
        return label if label == DEAD else format_set([output for output in self.outputs if output in members])

    def scores(self, logits: Tensor) -> Tensor:
        """Return scores [..., output] that are positive for the members of the set."""
        return logits if self.threshold is None else logits.softmax(-1) - self.threshold

    def _read(self, logits: Tensor) -> tuple[tuple[str, ...], IntArray, Tensor]:
        scores = self.scores(logits)
        chosen = (scores > 0).cpu().numpy() & self.is_scored
        label, first = number_rows(np.packbits(chosen, axis=1))  # each row's group of equal rows; each group's first
        names = tuple(format_set([self.outputs[output] for output in chosen[row].nonzero()[0]]) for row in first)
        return names, label, self.scored(scores).abs().amin(1)

    def margin_lost(self, error: float) -> float:
        if self.threshold is None:
            return error
        return float(np.expm1(2 * error))  # a probability p becomes at most p * exp(2 * error), and p <= 1

    def signs(self, label: str) -> FloatArray | None:
        if label == DEAD or self.restricted(label) != label:
            return None
        members = parse_set(label)
        return np.array([1.0 if output in members else -1.0 for output in self.outputs]) * self.is_scored

    def margins(self, logits: Tensor, signs: Tensor) -> Tensor:
        return torch.where(signs != 0, signs * self.scores(logits), torch.inf).amin(-1)

    def inequalities(self, signs: FloatArray) -> FloatArray:
        return _unit_rows(signs != 0) * signs

    @property
    def is_linear(self) -> bool:
        return self.threshold is None


@dataclass(frozen=True, eq=False)
class Distribution(Ranked):
    """The readout that clusters output distributions.

    The label is the nearest centre in total variation distance ("d0", "d1", ...), or "other" if none is within the
    tolerance.
    """

    centres: Tensor  # [centre, output]
    tolerance: float
    emissions: FloatArray | None = None  # [label, symbol] next-symbol probabilities, for a language model
    prunes: bool = False  # whether a symbol to which the label gives probability 0 leads to the sink

    @staticmethod
    def from_clusters(logits: Tensor, tolerance: float) -> "Distribution":
        """Choose the centres by greedy clustering of the distributions that logits [row, output] give.

        Each step finds the ball of radius `tolerance` around a remaining point that holds the most remaining points.
        Their mean becomes a centre, and the points in the ball or within the tolerance of that centre are removed.
        """
        points = logits.cpu().softmax(1)
        near = _total_variation(points, points) <= tolerance
        remaining = torch.ones(len(points), dtype=torch.bool)
        centres: dict[int, Tensor] = {}  # by the first row of their ball, which gives them their order
        while remaining.any() and len(centres) < MAX_CENTRES:
            neighbours = (near & remaining).sum(1) * remaining
            ball = near[neighbours.argmax()] & remaining
            centre = centres[int(ball.nonzero()[0])] = points[ball].mean(0)
            remaining &= ~ball & (_total_variation(points, centre[None])[:, 0] > tolerance)
        return Distribution(torch.stack([centres[first] for first in sorted(centres)]), tolerance)

    @property
    def kind(self) -> str:
        return "distribution"

    @property
    def known_labels(self) -> tuple[str, ...]:
        return (*(f"d{number}" for number in range(len(self.centres))), OTHER)

    @property
    def label_of(self) -> IntArray:
        return ints(np.arange(len(self.centres) + 1))

    def scores(self, logits: Tensor) -> Tensor:
        """Return minus the distance to each centre, and last minus the tolerance, which is the score of "other"."""
        distances = _total_variation(logits.flatten(0, -2).softmax(1), self.centres.to(logits))
        return -torch.nn.functional.pad(distances, (0, 1), value=self.tolerance).unflatten(0, logits.shape[:-1])

    def margin_lost(self, error: float) -> float:
        # The probabilities move by at most (exp(2 * error) - 1) / 2 in total variation, and so do both distances.
        return float(np.expm1(2 * error))


@dataclass(frozen=True)
class Number(Readout):
    """The readout for one numerical output, whose label is its value.

    Such an output is often an average over up to `positions` tokens, and so a fraction with at most that denominator.
    A value within `NEAR_FRACTION` of such a fraction is labelled with it, and any other is rounded to three decimals.
    """

    positions: int

    def _read(self, logits: Tensor) -> tuple[tuple[str, ...], IntArray, Tensor]:
        # Seven decimals are far finer than a label, and leave few distinct values for the loop below.
        values, value_of_row = np.unique(logits[:, 0].cpu().numpy().round(7), return_inverse=True)
        names: dict[str, int] = {}
        labels, margins = [], []
        for value in values.tolist():
            fraction = float(Fraction(value).limit_denominator(self.positions))
            named = fraction if abs(fraction - value) < NEAR_FRACTION else round(value, 3)
            labels.append(names.setdefault(str(named), len(names)))
            margins.append(min(abs(NEAR_FRACTION - abs(centre - value)) for centre in (named, fraction)))
        return tuple(names), ints(labels)[value_of_row], torch.from_numpy(np.array(margins)[value_of_row])

    def margin_lost(self, error: float) -> float:
        return error


def _total_variation(points: Tensor, centres: Tensor) -> Tensor:
    """Return the distances [point, centre] between two sets of distributions."""
    return torch.cdist(points, centres, p=1) / 2


def _unit_rows(chosen: np.ndarray) -> FloatArray:
    """Return the rows of an identity matrix that a boolean mask selects."""
    return (chosen.nonzero()[0][:, None] == np.arange(len(chosen))).astype(float)
