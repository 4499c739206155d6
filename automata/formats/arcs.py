"""Geometry for state diagrams: placing states on a circle or a line, and routing arrows between placed states.

A point is a complex number, in Graphviz's units of 1/72 inch, with the imaginary axis up. A size is the complex number
width + height * 1j. An arrow is a cubic Bezier curve, given by its four control points. Its *bend* is how far the two
inner points lie to the left of the straight line. A `Sketch` is a diagram before layout: it holds the shape of each
state, and maps each arrow's `Ends` (source, target) to the lines of its label.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from cachestate.automata.formats.sketch import Ends, Sketch

ARROWHEAD = 10  # the length of Graphviz's arrowhead
CHAR_WIDTH, LINE_HEIGHT = 7.5, 17  # approximate, for a font of 14 points
STATE_GAP = 50  # the space between two states, in addition to the room for an arrow's label
# How far a self-loop's two inner control points lie past its state, and half of the angle between them, in radians.
LOOP_REACH, LOOP_ANGLE = 46, 0.45
OPPOSITE_BEND = 16  # the bend of each of two arrows that join the same states in opposite directions
DETOURS = 0, 0.08, -0.08, 0.16, -0.16, 0.28, -0.28  # bends to try, as fractions of the distance, to miss other states
ARCH = 0.28  # the bend, as a fraction of the distance, of an arrow that passes over other states on a line
MAX_REORDERED_STATES = 40  # with more, improving the order around a circle takes long and gains little
LABEL_CLEARANCE = 20 + 20j  # another arrow in a box this much larger than a label could be taken for its owner
# The curve parameters at which a label may be placed, the best first.
LABEL_TIMES = np.array([0.5, 0.4, 0.6, 0.3, 0.7, 0.2, 0.8, 0.12, 0.88])
SAMPLES = np.linspace(0, 1, 200)  # the curve parameters at which an arrow is tested for collisions


@dataclass(frozen=True)
class Arc:
    """A routed arrow."""

    controls: np.ndarray  # [4] the control points of its curve
    tip: complex  # the tip of the arrowhead, which begins where the curve ends
    text: complex = 0j  # the centre of the arrow's label


def text_size(lines: Sequence[str]) -> complex:
    """Estimate the size of some lines of text."""
    return complex(CHAR_WIDTH * max(map(len, lines)), LINE_HEIGHT * len(lines))


def spacing(sketch: Sketch, sizes: Mapping[int, complex]) -> float:
    """Return the distance to leave between the centres of neighbouring states, given each state's size."""
    texts = [abs(text_size(lines)) for lines in sketch.arrows.values()]
    return max(map(abs, sizes.values())) + STATE_GAP + (float(np.quantile(texts, 0.75)) if texts else 0)


def on_a_line(sketch: Sketch, gap: float) -> dict[int, complex]:
    """Place the states from left to right, `gap` apart."""
    return {state: complex(index * gap) for index, state in enumerate(sketch.states)}


def on_a_circle(sketch: Sketch, gap: float) -> dict[int, complex]:
    """Place the states clockwise from the left, in an order that a local search picks to keep the arrows short."""
    order, count = list(sketch.states), len(sketch.states)
    gap *= max(len(sketch.arrows) / count / 2, 1) ** 0.7  # the more arrows, the more room their labels need
    places = -np.exp(-2j * np.pi * np.arange(count) / count) * gap / (2 * np.sin(np.pi / max(count, 2)))
    ends = np.array(list(sketch.arrows), int).reshape(-1, 2)

    def total_length(order: list[int]) -> float:
        positions = np.zeros(max(order) + 1, complex)
        positions[order] = places
        return round(float(np.abs(positions[ends[:, 0]] - positions[ends[:, 1]]).sum()), 6)

    for _ in range(3 if count <= MAX_REORDERED_STATES else 0):
        for source, target in permutations(range(1, count), 2):
            moved = order.copy()
            moved.insert(target, moved.pop(source))
            order = min(order, moved, key=total_length)
    return dict(zip(order, places.tolist()))


class Router:
    """Routes a sketch's arrows and places their labels, given the centre and size of each state."""

    def __init__(self, sketch: Sketch, positions: Mapping[int, complex], sizes: Mapping[int, complex]) -> None:
        self.sketch, self.positions, self.sizes = sketch, positions, sizes
        self.is_line = not any(position.imag for position in positions.values())
        # If the states are on a line, this is the distance between neighbours.
        self.gap = np.diff(sorted(position.real for position in positions.values())).max(initial=0)

    def start_arrow(self, start: int) -> Arc:
        """Return the arrow that points at the start state from the left."""
        tip = self.positions[start] - self.sizes[start].real / 2
        return Arc(tip - np.linspace(3 * ARROWHEAD, ARROWHEAD, 4), tip)

    def arcs(self) -> dict[Ends, Arc]:
        """Route every arrow, and place the labels greedily, one after another."""
        curves = {
            ends: self._loop(ends[0]) if ends[0] == ends[1] else self._curve(*ends) for ends in self.sketch.arrows
        }
        arcs = {ends: self._clipped(curve, *ends) for ends, curve in curves.items()}
        drawn = np.array([_points_at(arc.controls, SAMPLES[::5]) for arc in arcs.values()])
        taken = [(self.positions[state], size) for state, size in self.sizes.items()]
        for index, (ends, arc) in enumerate(arcs.items()):
            size, others = text_size(self.sketch.arrows[ends]), np.delete(drawn, index, 0).ravel()
            centre = _label_position(arc.controls, size, others, np.array(taken), ends[0] == ends[1])
            arcs[ends] = Arc(arc.controls, arc.tip, centre)
            taken.append((centre, size))
        return arcs

    def _curve(self, source: int, target: int) -> np.ndarray:
        """Return the curve between two states' centres that crosses the fewest other states.

        If two arrows join the same states in opposite directions, each bends to its own left.
        """
        first, offset = self.positions[source], self.positions[target] - self.positions[source]
        min_bend = OPPOSITE_BEND / abs(offset) * ((target, source) in self.sketch.arrows)
        bends = [min_bend + detour for detour in DETOURS if detour >= 0 or not min_bend]
        bends = [ARCH] if self.is_line and abs(offset) > 1.5 * self.gap else bends
        others = [state for state in self.positions if state not in (source, target)]
        centres = np.array([self.positions[state] for state in others], complex)[:, None]
        radii = np.array([abs(self.sizes[state]) / 2 for state in others])[:, None]
        curves = [first + offset * np.array([0, 0.25 + 1j * bend, 0.75 + 1j * bend, 1]) for bend in bends]
        return min(curves, key=lambda curve: (np.abs(_points_at(curve, SAMPLES[::4]) - centres) < radii).any(1).sum())

    def _loop(self, state: int) -> np.ndarray:
        """Return a self-loop on the side furthest from the state's other arrows, preferring the top."""
        others = [other for ends in self.sketch.arrows if state in ends for other in ends if other != state]
        # The directions in which the other arrows leave. The start arrow comes from the left, which is -1.
        directions = [self.positions[other] - self.positions[state] for other in others] + [-1] * (
            state == self.sketch.start
        )
        sides = 1j * np.exp(2j * np.pi * np.arange(0, 16, 8 if self.is_line else 1) / 16)
        clearance = np.abs(np.angle(sides[:, None] / np.array(directions, complex))).min(1, initial=np.pi)
        side, half = sides[clearance.round(6).argmax()], self.sizes[state] / 2
        reach = LOOP_REACH + 1.4 * np.hypot(side.real * half.real, side.imag * half.imag)
        return self.positions[state] + reach * side * np.array(
            [0, np.exp(1j * LOOP_ANGLE), np.exp(-1j * LOOP_ANGLE), 0]
        )

    def _clipped(self, curve: np.ndarray, source: int, target: int) -> Arc:
        """Cut a curve to the part outside its two states, and leave space for the arrowhead."""
        points = _points_at(curve, SAMPLES)
        outside = (~self._contains(source, points) & ~self._contains(target, points)).nonzero()[0]
        first, last = (outside[0], outside[-1]) if len(outside) else (0, len(points) - 1)
        end = max((np.abs(points[: last + 1] - points[last]) >= ARROWHEAD).nonzero()[0].max(initial=0), first)
        times = SAMPLES[[first, end]]
        (start, stop), (leaving, arriving) = _points_at(curve, times), _tangents_at(curve, times) * np.ptp(times) / 3
        return Arc(np.array([start, start + leaving, stop - arriving, stop]), points[last])

    def _contains(self, state: int, points: np.ndarray) -> np.ndarray:
        """Return which points lie inside a state's outline."""
        offsets, half = points - self.positions[state], self.sizes[state] / 2
        if self.sketch.states[state].shape == "box":
            return (np.abs(offsets.real) < half.real) & (np.abs(offsets.imag) < half.imag)
        return np.abs(offsets) < half.real


def _points_at(curve: np.ndarray, t: np.ndarray) -> np.ndarray:
    return curve @ np.array([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])


def _tangents_at(curve: np.ndarray, t: np.ndarray) -> np.ndarray:
    return 3 * np.diff(curve) @ np.array([(1 - t) ** 2, 2 * t * (1 - t), t**2])


def _label_position(curve: np.ndarray, size: complex, drawn: np.ndarray, taken: np.ndarray, is_loop: bool) -> complex:
    """Return the centre beside a curve at which a label of that size overlaps least.

    `drawn` holds points on the other arrows, and `taken` [box, (centre, size)] the states and the earlier labels.
    """
    left = 1j * np.exp(1j * np.angle(_tangents_at(curve, LABEL_TIMES)))
    distance = (np.abs(left.real) * size.real + np.abs(left.imag) * size.imag) / 2 + 3
    sides = [1] if is_loop else [1, -1]  # the curve's left and right; a loop's label goes on its left only
    options = np.concatenate([_points_at(curve, LABEL_TIMES) + side * left * distance for side in sides])

    def covered(centres: np.ndarray, sizes: np.ndarray | complex) -> np.ndarray:
        """Count how many of these boxes the label would overlap at each of `options`."""
        gaps, reach = options[:, None] - centres, (size + sizes) / 2
        return ((np.abs(gaps.real) < reach.real) & (np.abs(gaps.imag) < reach.imag)).sum(1)

    # Covering a state or another label is worst.
    crowding = covered(drawn, LABEL_CLEARANCE) + 3 * covered(drawn, 0j) + 200 * covered(*taken.T)
    return options[crowding.argmin()]
