"""Pictures of machines, drawn by the Graphviz that pygraphviz bundles."""

from collections.abc import Iterable

import numpy as np
import pygraphviz

from cachestate.automata.formats import arcs
from cachestate.automata.formats.dot_writer import KIND, START, escape
from cachestate.automata.formats.graphviz import captured_messages
from cachestate.automata.formats.sketch import Sketch, sketch_of
from cachestate.automata.moore import Moore
from cachestate.automata.processes.weighted import WeightedAutomaton
from cachestate.util.errors import LimitError

MAX_ARROWS = 400  # past this nobody can read it
MAX_LAYERED = 90  # arrows. `dot` takes 15 s for 200, and ignores Ctrl-C; past this, states are placed by springs.
POINTS = 72  # to an inch


def _graph(sketch: Sketch) -> pygraphviz.AGraph:
    """In SVG, states get the ids `state-N`, and arrows `arrow-FROM-TO`."""

    def text(lines: Iterable[str], margin: str = "") -> str:
        return '"' + "\\n".join(f"{margin}{escape(line)}{margin}" for line in lines) + '"'

    rows = ['rankdir=LR; size="60,60"; nslimit=5; node [fontname=Helvetica]; edge [fontname=Helvetica]']
    for number, state in sketch.states.items():
        style = ", style=rounded" * (state.shape == "box")
        rows.append(f's{number} [label={text(state.lines)}, shape={state.shape}{style}, id="state-{number}"]')
    if sketch.start is not None:
        rows += [f'{START} [label="", shape=none, width=0, height=0]', f"{START} -> s{sketch.start}"]
    for (source, target), lines in sketch.arrows.items():
        rows.append(f's{source} -> s{target} [label={text(lines, " ")}, id="arrow-{source}-{target}"]')
    return pygraphviz.AGraph(strict=False, directed=True).from_string("digraph automaton {\n" + "\n".join(rows) + "}")


def laid_out(sketch: Sketch, layout: str) -> pygraphviz.AGraph:
    """With a `pos` for each node and edge, and an `lp` for each edge's text."""
    if (count := len(sketch.arrows)) > MAX_ARROWS:
        raise LimitError(f"a picture holds up to {MAX_ARROWS} arrows, and this has {count:,}; write .dot instead")
    with captured_messages():
        graph = _graph(sketch)
        if layout == "auto" and count <= MAX_LAYERED:
            graph.layout("dot")
            return graph
        sprung = _graph(Sketch(sketch.states, dict.fromkeys(sketch.arrows, []), None))
        sprung.layout("neato", "-Gmode=major -Gmaxiter=200")
    nodes = {state: sprung.get_node(f"s{state}").attr for state in sketch.states}
    sizes = {state: size_of(node) for state, node in nodes.items()}
    gap = arcs.spacing(sketch, sizes)
    if layout == "auto":
        places = _spread({state: point_of(node["pos"]) for state, node in nodes.items()}, gap)
    else:
        places = (arcs.on_a_circle if layout == "circle" else arcs.on_a_line)(sketch, gap)
    _pin(graph, arcs.Router(sketch, places, sizes))
    return graph


def _spread(places: dict[int, complex], gap: float) -> dict[int, complex]:
    """Scaled so that most have room, and then the rest pushed apart."""
    points, others = np.array(list(places.values())), ~np.eye(len(places), dtype=bool)
    points *= gap / np.median(np.abs(points[:, None] - points).min(1, where=others, initial=POINTS))
    for _ in range(50):
        ways = points[:, None] - points
        points += (np.exp(1j * np.angle(ways)) * (0.9 * gap - np.abs(ways)).clip(0)).sum(1, where=others) / 4
    return dict(zip(places, points.tolist()))


def _pin(graph: pygraphviz.AGraph, router: arcs.Router) -> None:
    def spelt(point: complex) -> str:
        return f"{point.real:.2f},{point.imag:.2f}"

    def spline(arc: arcs.Arc) -> str:
        return " ".join([f"e,{spelt(arc.tip)}", *map(spelt, arc.controls)])

    for state, place in router.places.items():
        size = router.sizes[state] / POINTS
        graph.get_node(f"s{state}").attr.update(pos=spelt(place), width=size.real, height=size.imag, fixedsize="true")
    for (source, target), arc in router.arcs().items():
        graph.get_edge(f"s{source}", f"s{target}").attr.update(pos=spline(arc), lp=spelt(arc.text))
    if (start := router.sketch.start) is not None:
        arc = router.start_arrow(start)
        graph.get_node(START).attr["pos"] = spelt(arc.controls[0])
        graph.get_edge(START, f"s{start}").attr["pos"] = spline(arc)


def point_of(text: str) -> complex:
    return complex(*map(float, text.split(",")[-2:]))


def size_of(attributes: dict[str, str]) -> complex:
    return POINTS * complex(float(attributes["width"]), float(attributes["height"]))


def draw(machine: Moore | WeightedAutomaton, kind: str, layout: str) -> bytes:
    graph = laid_out(sketch_of(machine), layout)
    graph.graph_attr.update({"dpi": "110"} if kind == "png" else {})
    with captured_messages():
        return graph.draw(format=kind, prog="nop2")


def svg(machine: Moore | WeightedAutomaton, layout: str = "auto") -> bytes:
    return draw(machine, "svg", layout)


def png(machine: Moore | WeightedAutomaton, layout: str = "auto") -> bytes:
    return draw(machine, "png", layout)


def pdf(machine: Moore | WeightedAutomaton, layout: str = "auto") -> bytes:
    return draw(machine, "pdf", layout)


def weighted_dot(machine: WeightedAutomaton) -> str:
    graph = _graph(sketch_of(machine))
    graph.graph_attr[KIND] = "weighted"
    return graph.to_string()
