"""Drawing state diagrams as SVG, PNG and PDF, with the Graphviz that pygraphviz bundles.

A `Sketch` is a diagram before layout: the text and shape of each state, and the label of each arrow. With the layout
"auto", Graphviz's `dot` lays out a small sketch, and the spring model of `neato` places the states of a larger one. The
module `arcs` places them for the layouts "circle" and "line", and routes the arrows whenever `dot` does not.

Points (x + y * 1j) and sizes (width + height * 1j) are complex numbers, in units of 1/72 inch.
"""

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

MAX_ARROWS = 400  # a picture with more is unreadable
MAX_DOT_ARROWS = 90  # `dot` takes 15 s for 200 arrows and ignores Ctrl-C, so `neato` is used above this
POINTS_PER_INCH = 72


def _graph(sketch: Sketch) -> pygraphviz.AGraph:
    """Build a sketch's Graphviz graph. In SVG, states get the ids `state-N`, and arrows `arrow-FROM-TO`."""

    def text(lines: Iterable[str], margin: str = "") -> str:
        return '"' + "\\n".join(f"{margin}{escape(line)}{margin}" for line in lines) + '"'

    # `size` limits the picture to so many inches, and `nslimit` the iterations in which `dot` positions the nodes.
    rows = ['rankdir=LR; size="60,60"; nslimit=5; node [fontname=Helvetica]; edge [fontname=Helvetica]']
    for number, state in sketch.states.items():
        style = ", style=rounded" * (state.shape == "box")
        rows.append(f's{number} [label={text(state.lines)}, shape={state.shape}{style}, id="state-{number}"]')
    if sketch.start is not None:  # START is the invisible node from which the start arrow comes
        rows += [f'{START} [label="", shape=none, width=0, height=0]', f"{START} -> s{sketch.start}"]
    for (source, target), lines in sketch.arrows.items():
        rows.append(f's{source} -> s{target} [label={text(lines, " ")}, id="arrow-{source}-{target}"]')
    return pygraphviz.AGraph(strict=False, directed=True).from_string("digraph automaton {\n" + "\n".join(rows) + "}")


def lay_out(sketch: Sketch, layout: str) -> pygraphviz.AGraph:
    """Lay out a sketch, and return a graph with a `pos` for each node and edge.

    The attribute `lp` is the position of an edge's label. `layout` is "auto", "circle" or "line".
    """
    if (count := len(sketch.arrows)) > MAX_ARROWS:
        raise LimitError(f"a picture holds up to {MAX_ARROWS} arrows, and this has {count:,}; write .dot instead")
    with captured_messages():  # keeps Graphviz's warnings off the terminal
        graph = _graph(sketch)
        if layout == "auto" and count <= MAX_DOT_ARROWS:
            graph.layout("dot")
            return graph
        spring_graph = _graph(Sketch(sketch.states, dict.fromkeys(sketch.arrows, []), None))
        spring_graph.layout("neato", "-Gmode=major -Gmaxiter=200")
    nodes = {state: spring_graph.get_node(f"s{state}").attr for state in sketch.states}
    sizes = {state: node_size(node) for state, node in nodes.items()}
    gap = arcs.spacing(sketch, sizes)  # the distance to leave between the centres of neighbouring states
    if layout == "auto":
        positions = _spread({state: parse_point(node["pos"]) for state, node in nodes.items()}, gap)
    else:
        positions = (arcs.on_a_circle if layout == "circle" else arcs.on_a_line)(sketch, gap)
    _pin(graph, arcs.Router(sketch, positions, sizes))
    return graph


def _spread(positions: dict[int, complex], gap: float) -> dict[int, complex]:
    """Scale the positions so that the median nearest neighbour is `gap` away, and then push close states apart."""
    points, others = np.array(list(positions.values())), ~np.eye(len(positions), dtype=bool)
    points *= gap / np.median(np.abs(points[:, None] - points).min(1, where=others, initial=POINTS_PER_INCH))
    for _ in range(50):
        offsets = points[:, None] - points
        directions, overlaps = np.exp(1j * np.angle(offsets)), (0.9 * gap - np.abs(offsets)).clip(0)
        points += (directions * overlaps).sum(1, where=others) / 4
    return dict(zip(positions, points.tolist()))


def _pin(graph: pygraphviz.AGraph, router: arcs.Router) -> None:
    """Write the router's positions and curves into the graph's attributes, so that Graphviz draws them unchanged."""

    def coordinates(point: complex) -> str:
        return f"{point.real:.2f},{point.imag:.2f}"

    def spline(arc: arcs.Arc) -> str:
        """Format an arrow for Graphviz: the tip of its head, and then its Bezier control points."""
        return " ".join([f"e,{coordinates(arc.tip)}", *map(coordinates, arc.controls)])

    for state, position in router.positions.items():
        size = router.sizes[state] / POINTS_PER_INCH
        graph.get_node(f"s{state}").attr.update(
            pos=coordinates(position), width=size.real, height=size.imag, fixedsize="true"
        )
    for (source, target), arc in router.arcs().items():  # `arc.text` is the centre of the arrow's label
        graph.get_edge(f"s{source}", f"s{target}").attr.update(pos=spline(arc), lp=coordinates(arc.text))
    if (start := router.sketch.start) is not None:
        arc = router.start_arrow(start)
        graph.get_node(START).attr["pos"] = coordinates(arc.controls[0])
        graph.get_edge(START, f"s{start}").attr["pos"] = spline(arc)


def parse_point(text: str) -> complex:
    """Parse a Graphviz point, `x,y` or `e,x,y`."""
    return complex(*map(float, text.split(",")[-2:]))


def node_size(attributes: dict[str, str]) -> complex:
    """Return a node's size in 1/72 inch, as width + height * 1j."""
    return POINTS_PER_INCH * complex(float(attributes["width"]), float(attributes["height"]))


def draw(machine: Moore | WeightedAutomaton, file_format: str, layout: str) -> bytes:
    """Draw a machine in the Graphviz output format `file_format`."""
    graph = lay_out(sketch_of(machine), layout)
    graph.graph_attr.update({"dpi": "110"} if file_format == "png" else {})
    with captured_messages():
        return graph.draw(format=file_format, prog="nop2")  # "nop2" keeps the positions that are already set


def svg(machine: Moore | WeightedAutomaton, layout: str = "auto") -> bytes:
    """Draw a machine as SVG."""
    return draw(machine, "svg", layout)


def png(machine: Moore | WeightedAutomaton, layout: str = "auto") -> bytes:
    """Draw a machine as PNG."""
    return draw(machine, "png", layout)


def pdf(machine: Moore | WeightedAutomaton, layout: str = "auto") -> bytes:
    """Draw a machine as PDF."""
    return draw(machine, "pdf", layout)


def weighted_dot(machine: WeightedAutomaton) -> str:
    """Format a weighted automaton as DOT, for viewing only.

    The weights are rounded, so the graph attribute `KIND` is set to a value that makes cachestate refuse to read it.
    """
    graph = _graph(sketch_of(machine))
    graph.graph_attr[KIND] = "weighted"
    return graph.to_string()
