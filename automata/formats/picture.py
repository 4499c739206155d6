"""SVG and PNG, laid out by the Graphviz that pygraphviz bundles."""

from collections import defaultdict

import pydot
import pygraphviz

from cachestate.automata.formats.dot_writer import escape, state_nodes
from cachestate.automata.formats.graphviz import captured_messages
from cachestate.automata.moore import Moore, spell
from cachestate.base.errors import LimitError

MAX_ARROWS = 400  # past this the layout can take minutes, and nobody can read it
MAX_LISTED = 8  # symbols on one arrow


def arrows(automaton: Moore) -> dict[tuple[int, int], list[str]]:
    """Moves between the same two states share an arrow."""
    found = defaultdict(list)
    for state, row in enumerate(automaton.delta):
        for symbol, target in zip(automaton.alphabet, row):
            found[state, target].append(symbol)
    return found


def draw(automaton: Moore, kind: str) -> bytes:
    """In SVG, states have the ids `state-N`, and arrows `arrow-FROM-TO`."""
    if len(joined := arrows(automaton)) > MAX_ARROWS:
        raise LimitError(f"a picture holds up to {MAX_ARROWS} arrows, and this has {len(joined):,}; write .dot instead")
    graph = state_nodes(automaton)
    for (state, target), symbols in joined.items():
        listed = [spell([symbol]) for symbol in symbols[:MAX_LISTED]] + ["..."] * (len(symbols) > MAX_LISTED)
        label = f'" {escape(", ".join(listed))} "'
        graph.add_edge(pydot.Edge(f"s{state}", f"s{target}", label=label, id=f'"arrow-{state}-{target}"'))
    with captured_messages():
        laid = pygraphviz.AGraph(string=graph.to_string())
        for state in range(automaton.states):
            laid.get_node(f"s{state}").attr["id"] = f"state-{state}"
        for defaults in laid.node_attr, laid.edge_attr:
            defaults["fontname"] = "Helvetica"
        laid.graph_attr.update(size="60,60", nslimit="5", **({"dpi": "110"} if kind == "png" else {}))
        return laid.draw(format=kind, prog="dot")


def svg(automaton: Moore) -> bytes:
    return draw(automaton, "svg")


def png(automaton: Moore) -> bytes:
    return draw(automaton, "png")
