r"""Writing a state diagram as a TikZ picture, for a paper to `\input`. It needs no TikZ library."""

from collections.abc import Iterable

from cachestate.automata.formats.dot_writer import START  # the invisible node from which the start arrow comes
from cachestate.automata.formats.picture import lay_out, node_size, parse_point
from cachestate.automata.formats.sketch import sketch_of
from cachestate.automata.moore import Moore
from cachestate.automata.processes.weighted import WeightedAutomaton

SCALE = 0.6  # shrinks Graphviz's layout, which is for a 14-point font, to suit LaTeX's \small
ESCAPES = str.maketrans(
    {sign: f"\\{sign}" for sign in "{}$&#%_"}
    | {sign: f"{{{sign}}}" for sign in "-`'!?,;:[]*"}  # could form ligatures, or be read as options
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", '"': r"\texttt{\char34}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)
HEADER = r"""% \usepackage{tikz}
\begin{tikzpicture}[x=1pt, y=1pt, font=\small, every node/.style={align=center, inner sep=1pt},
  box state/.style={draw, rounded corners}, circle state/.style={draw, circle},
  doublecircle state/.style={draw, circle, double, double distance=1.5pt, outer sep=1pt},
  move/.style={-stealth}]"""


def write(machine: Moore | WeightedAutomaton, layout: str = "auto") -> str:
    """Format a machine as a `tikzpicture`, with the states placed by Graphviz.

    `layout` says how the states are arranged: "circle", "line" or "auto".
    """
    sketch = sketch_of(machine)  # the text and shape of each state, and the label of each arrow
    # Graphviz's layout gives each node and edge a `pos`, and each edge's label a position `lp`.
    graph, rows = lay_out(sketch, layout), [HEADER]
    for number, state in sketch.states.items():
        node = graph.get_node(f"s{number}").attr  # its Graphviz attributes
        size = SCALE * node_size(node)  # in points, as the complex number width + height * 1j
        min_size = f"minimum width={size.real:.0f}pt, minimum height={size.imag:.0f}pt"
        rows.append(
            rf"\node[{state.shape} state, {min_size}] (s{number}) at {_coordinate(node['pos'])} {_text(state.lines)};"
        )
    if sketch.start is not None:
        rows.append(_arrow(graph.get_edge(START, f"s{sketch.start}").attr["pos"]) + ";")
    for (source, target), lines in sketch.arrows.items():
        edge = graph.get_edge(f"s{source}", f"s{target}").attr
        rows.append(
            rf"{_arrow(edge['pos'])}; \node at {_coordinate(edge['lp'])} {_text(lines)}; % s{source} to s{target}"
        )
    return "\n  ".join(rows) + "\n\\end{tikzpicture}\n"


def _coordinate(position: str) -> str:
    """Convert a Graphviz point to a TikZ coordinate."""
    point = SCALE * parse_point(position)  # x + y * 1j
    return f"({point.real:z.1f},{point.imag:z.1f})"


def _arrow(spline: str) -> str:
    """Convert a Graphviz spline, which lists the arrow's tip, its start, and three points per Bezier piece."""
    tip, start, *rest = map(_coordinate, spline.split())
    pieces = [f".. controls {one} and {other} .. {end}" for one, other, end in zip(*[iter(rest)] * 3)]
    return rf"\draw[move] {start} {' '.join(pieces)} -- {tip}"


def _text(lines: Iterable[str]) -> str:
    """Escape lines of text for LaTeX, and join them as the content of a node."""
    return "{" + r"\\ ".join(line.translate(ESCAPES) for line in lines) + "}"
