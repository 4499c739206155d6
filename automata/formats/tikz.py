"""A picture as TikZ, to be put in a paper with `\\input`. It needs no library of TikZ."""

from collections.abc import Iterable

from cachestate.automata.formats.dot_writer import START
from cachestate.automata.formats.picture import laid_out, point_of, size_of
from cachestate.automata.formats.sketch import sketch_of
from cachestate.automata.moore import Moore
from cachestate.automata.processes.weighted import WeightedAutomaton

SCALE = 0.6  # from Graphviz's letters of 14 points to those of \small
ESCAPES = str.maketrans(
    {sign: f"\\{sign}" for sign in "{}$&#%_"}
    | {sign: f"{{{sign}}}" for sign in "-`'!?,;:[]*"}  # which could join their neighbours, or be read as options
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", '"': r"\texttt{\char34}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)
OPENING = r"""% \usepackage{tikz}
\begin{tikzpicture}[x=1pt, y=1pt, font=\small, every node/.style={align=center, inner sep=1pt},
  box state/.style={draw, rounded corners}, circle state/.style={draw, circle},
  doublecircle state/.style={draw, circle, double, double distance=1.5pt, outer sep=1pt},
  move/.style={-stealth}]"""


def write(machine: Moore | WeightedAutomaton, layout: str = "auto") -> str:
    sketch = sketch_of(machine)
    graph, rows = laid_out(sketch, layout), [OPENING]
    for number, state in sketch.states.items():
        node = graph.get_node(f"s{number}").attr
        size = SCALE * size_of(node)
        least = f"minimum width={size.real:.0f}pt, minimum height={size.imag:.0f}pt"
        rows.append(rf"\node[{state.shape} state, {least}] (s{number}) at {_at(node['pos'])} {_text(state.lines)};")
    if sketch.start is not None:
        rows.append(_arrow(graph.get_edge(START, f"s{sketch.start}").attr["pos"]) + ";")
    for (source, target), lines in sketch.arrows.items():
        edge = graph.get_edge(f"s{source}", f"s{target}").attr
        rows.append(rf"{_arrow(edge['pos'])}; \node at {_at(edge['lp'])} {_text(lines)}; % s{source} to s{target}")
    return "\n  ".join(rows) + "\n\\end{tikzpicture}\n"


def _at(position: str) -> str:
    point = SCALE * point_of(position)
    return f"({point.real:z.1f},{point.imag:z.1f})"


def _arrow(spline: str) -> str:
    """Graphviz gives the tip first, then the start, and then three points for each piece."""
    tip, start, *rest = map(_at, spline.split())
    pieces = [f".. controls {one} and {other} .. {end}" for one, other, end in zip(*[iter(rest)] * 3)]
    return rf"\draw[move] {start} {' '.join(pieces)} -- {tip}"


def _text(lines: Iterable[str]) -> str:
    return "{" + r"\\ ".join(line.translate(ESCAPES) for line in lines) + "}"
