"""States on a circle or a line, and arrows between states that have their places.

A point is a complex number, in Graphviz's units of 1/72 inch, with the imaginary axis up.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from cachestate.automata.formats.sketch import Ends, Sketch

HEAD = 10  # the length of Graphviz's arrowhead
LETTER, LINE = 7.5, 17  # about the width and the height of a letter of 14 points
ROOM = 50  # between two states, besides that for text
LOOP, LOOP_ANGLE = 46, 0.45  # how far its controls reach past the state; and half its opening, in radians
PARTED = 16  # each of two arrows that go opposite ways bends by so much
DETOURS = 0, 0.08, -0.08, 0.16, -0.16, 0.28, -0.28  # of the distance, to miss other states
ARCH = 0.28  # of the distance, for an arrow that passes over other states of a line
MAX_ORDERED = 40  # states. With more, finding a better order round a circle takes long and gains little.
NEAR = 20 + 20j  # a text with another arrow in a box so much larger could be taken for that one's
ALONG = np.array([0.5, 0.4, 0.6, 0.3, 0.7, 0.2, 0.8, 0.12, 0.88])  # where a text may stand, the best first
SAMPLES = np.linspace(0, 1, 200)


@dataclass(frozen=True)
class Arc:
    controls: np.ndarray  # [4] of a Bezier curve
    tip: complex  # of the arrowhead, which begins where the curve ends
    text: complex = 0j  # its middle


def text_size(lines: Sequence[str]) -> complex:
    return complex(LETTER * max(map(len, lines)), LINE * len(lines))


def spacing(sketch: Sketch, sizes: Mapping[int, complex]) -> float:
    """Between the middles of neighbours."""
    texts = [abs(text_size(lines)) for lines in sketch.arrows.values()]
    return max(map(abs, sizes.values())) + ROOM + (float(np.quantile(texts, 0.75)) if texts else 0)


def on_a_line(sketch: Sketch, gap: float) -> dict[int, complex]:
    return {state: complex(place * gap) for place, state in enumerate(sketch.states)}


def on_a_circle(sketch: Sketch, gap: float) -> dict[int, complex]:
    """Clockwise from the left, in an order that keeps the arrows short."""
    order, count = list(sketch.states), len(sketch.states)
    gap *= max(len(sketch.arrows) / count / 2, 1) ** 0.7  # many chords need room for their text
    corners = -np.exp(-2j * np.pi * np.arange(count) / count) * gap / (2 * np.sin(np.pi / max(count, 2)))
    ends = np.array(list(sketch.arrows), int).reshape(-1, 2)

    def length(order: list[int]) -> float:
        places = np.zeros(max(order) + 1, complex)
        places[order] = corners
        return round(float(np.abs(places[ends[:, 0]] - places[ends[:, 1]]).sum()), 6)

    for _ in range(3 if count <= MAX_ORDERED else 0):
        for source, target in permutations(range(1, count), 2):
            moved = order.copy()
            moved.insert(target, moved.pop(source))
            order = min(order, moved, key=length)
    return dict(zip(order, corners.tolist()))


class Router:
    def __init__(self, sketch: Sketch, places: Mapping[int, complex], sizes: Mapping[int, complex]) -> None:
        self.sketch, self.places, self.sizes = sketch, places, sizes
        self.is_line = not any(place.imag for place in places.values())
        self.gap = np.diff(sorted(place.real for place in places.values())).max(initial=0)

    def start_arrow(self, start: int) -> Arc:
        """From the left."""
        tip = self.places[start] - self.sizes[start].real / 2
        return Arc(tip - np.linspace(3 * HEAD, HEAD, 4), tip)

    def arcs(self) -> dict[Ends, Arc]:
        curves = {ends: self._loop(ends[0]) if ends[0] == ends[1] else self._bow(*ends) for ends in self.sketch.arrows}
        arcs = {ends: self._clipped(curve, *ends) for ends, curve in curves.items()}
        drawn = np.array([_at(arc.controls, SAMPLES[::5]) for arc in arcs.values()])
        taken = [(self.places[state], size) for state, size in self.sizes.items()]
        for place, (ends, arc) in enumerate(arcs.items()):
            size, others = text_size(self.sketch.arrows[ends]), np.delete(drawn, place, 0).ravel()
            middle = _text_place(arc.controls, size, others, np.array(taken), ends[0] == ends[1])
            arcs[ends] = Arc(arc.controls, arc.tip, middle)
            taken.append((middle, size))
        return arcs

    def _bow(self, source: int, target: int) -> np.ndarray:
        """Of two that go opposite ways, each bends to its left."""
        first, way = self.places[source], self.places[target] - self.places[source]
        least = PARTED / abs(way) * ((target, source) in self.sketch.arrows)
        bends = [least + detour for detour in DETOURS if detour >= 0 or not least]
        bends = [ARCH] if self.is_line and abs(way) > 1.5 * self.gap else bends
        others = [state for state in self.places if state not in (source, target)]
        middles = np.array([self.places[state] for state in others], complex)[:, None]
        radii = np.array([abs(self.sizes[state]) / 2 for state in others])[:, None]
        curves = [first + way * np.array([0, 0.25 + 1j * bend, 0.75 + 1j * bend, 1]) for bend in bends]
        return min(curves, key=lambda curve: (np.abs(_at(curve, SAMPLES[::4]) - middles) < radii).any(1).sum())

    def _loop(self, state: int) -> np.ndarray:
        """On the side that is furthest from the state's other arrows; upwards, other things being equal."""
        others = [other for ends in self.sketch.arrows if state in ends for other in ends if other != state]
        ways = [self.places[other] - self.places[state] for other in others] + [-1] * (state == self.sketch.start)
        sides = 1j * np.exp(2j * np.pi * np.arange(0, 16, 8 if self.is_line else 1) / 16)
        room = np.abs(np.angle(sides[:, None] / np.array(ways, complex))).min(1, initial=np.pi)
        side, half = sides[room.round(6).argmax()], self.sizes[state] / 2
        reach = LOOP + 1.4 * np.hypot(side.real * half.real, side.imag * half.imag)
        return self.places[state] + reach * side * np.array([0, np.exp(1j * LOOP_ANGLE), np.exp(-1j * LOOP_ANGLE), 0])

    def _clipped(self, curve: np.ndarray, source: int, target: int) -> Arc:
        points = _at(curve, SAMPLES)
        outside = (~self._holds(source, points) & ~self._holds(target, points)).nonzero()[0]
        first, last = (outside[0], outside[-1]) if len(outside) else (0, len(points) - 1)
        end = max((np.abs(points[: last + 1] - points[last]) >= HEAD).nonzero()[0].max(initial=0), first)
        times = SAMPLES[[first, end]]
        (start, stop), (leaving, arriving) = _at(curve, times), _slope(curve, times) * np.ptp(times) / 3
        return Arc(np.array([start, start + leaving, stop - arriving, stop]), points[last])

    def _holds(self, state: int, points: np.ndarray) -> np.ndarray:
        offsets, half = points - self.places[state], self.sizes[state] / 2
        if self.sketch.states[state].shape == "box":
            return (np.abs(offsets.real) < half.real) & (np.abs(offsets.imag) < half.imag)
        return np.abs(offsets) < half.real


def _at(curve: np.ndarray, t: np.ndarray) -> np.ndarray:
    return curve @ np.array([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])


def _slope(curve: np.ndarray, t: np.ndarray) -> np.ndarray:
    return 3 * np.diff(curve) @ np.array([(1 - t) ** 2, 2 * t * (1 - t), t**2])


def _text_place(curve: np.ndarray, size: complex, drawn: np.ndarray, taken: np.ndarray, is_loop: bool) -> complex:
    """Beside the curve, where it covers least of other `drawn` points and the `taken` boxes [box, (middle, size)]."""
    left = 1j * np.exp(1j * np.angle(_slope(curve, ALONG)))
    clear = (np.abs(left.real) * size.real + np.abs(left.imag) * size.imag) / 2 + 3
    sides = [1] if is_loop else [1, -1]
    options = np.concatenate([_at(curve, ALONG) + side * left * clear for side in sides])

    def covered(middles: np.ndarray, sizes: np.ndarray | complex) -> np.ndarray:
        gaps, reach = options[:, None] - middles, (size + sizes) / 2
        return ((np.abs(gaps.real) < reach.real) & (np.abs(gaps.imag) < reach.imag)).sum(1)

    crowding = covered(drawn, NEAR) + 3 * covered(drawn, 0j) + 200 * covered(*taken.T)  # text on text is worst
    return options[crowding.argmin()]
