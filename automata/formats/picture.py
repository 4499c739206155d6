"""SVG and PNG, laid out by the Graphviz that pygraphviz bundles."""

from collections import defaultdict

import numpy as np
import pydot
import pygraphviz

from cachestate.automata.formats.dot_writer import KIND, escape, state_nodes
from cachestate.automata.formats.graphviz import captured_messages
from cachestate.automata.moore import Moore, spell
from cachestate.automata.processes.operators import Operators
from cachestate.base.errors import LimitError

MAX_ARROWS = 400  # past this the layout can take minutes, and nobody can read it
MAX_LISTED = 8  # symbols on one arrow
FAINT = 0.005  # a weight that would be written as 0.00 gets no arrow

Arrows = dict[tuple[int, int], list[str]]  # moves between the same two states share one


def _moves(automaton: Moore) -> Arrows:
    """With emissions, each has its probability, and impossible ones are left out."""
    found, emissions = defaultdict(list), automaton.emissions or {}
    for state, (label, row) in enumerate(zip(automaton.labels, automaton.delta)):
        chances = emissions.get(label or "")
        for number, (symbol, target) in enumerate(zip(automaton.alphabet, row)):
            if chances is None:
                found[state, target].append(spell([symbol]))
            elif chances[number] > 0:
                found[state, target].append(f"{spell([symbol])}: {_chance(chances[number])}")
    return found


def _chance(probability: float) -> str:
    return f"{probability:.2f}" if probability >= FAINT else f"{probability:.1g}"


def _automaton_graph(automaton: Moore) -> tuple[pydot.Dot, Arrows]:
    """A state that only impossible moves enter is left out."""
    moves = _moves(automaton)
    entered = {automaton.start, *(target for source, target in moves if source != target)}
    left_out = set(range(automaton.states)) - entered if automaton.emissions else set()
    return state_nodes(automaton, left_out), {ends: own for ends, own in moves.items() if ends[0] not in left_out}


def _weighted_graph(machine: Operators) -> tuple[pydot.Dot, Arrows]:
    graph = pydot.Dot("automaton", rankdir="LR", **{KIND: "weighted"})
    for state, (initial, final) in enumerate(zip(machine.initial, machine.final)):
        ending = "" if np.allclose(machine.final, 1) else f"\\nfinal {final:z.2f}"
        label = f'"s{state}\\nstart {initial:z.2f}{ending}"'
        graph.add_node(pydot.Node(f"s{state}", label=label, shape="box", style="rounded"))
    arrows = defaultdict(list)
    for symbol, state, target in np.argwhere(np.abs(machine.matrices) >= FAINT).tolist():
        weight = machine.matrices[symbol, state, target]
        arrows[state, target].append(f"{spell([machine.alphabet[symbol]])}: {weight:.2f}")
    return graph, arrows


def _graph(machine: Moore | Operators, most_arrows: float) -> pydot.Dot:
    graph, arrows = _automaton_graph(machine) if isinstance(machine, Moore) else _weighted_graph(machine)
    if len(arrows) > most_arrows:
        raise LimitError(f"a picture holds up to {MAX_ARROWS} arrows, and this has {len(arrows):,}; write .dot instead")
    between = ", " if isinstance(machine, Moore) and not machine.emissions else " \n "
    for (state, target), moves in arrows.items():
        listed = moves[:MAX_LISTED] + ["..."] * (len(moves) > MAX_LISTED)
        label = f'" {escape(between.join(listed))} "'
        graph.add_edge(pydot.Edge(f"s{state}", f"s{target}", label=label, id=f'"arrow-{state}-{target}"'))
    return graph


def draw(machine: Moore | Operators, kind: str) -> bytes:
    """In SVG, states have the ids `state-N`, and arrows `arrow-FROM-TO`."""
    text = _graph(machine, MAX_ARROWS).to_string()
    with captured_messages():
        laid = pygraphviz.AGraph(string=text)
        for state in range(machine.states):
            if laid.has_node(f"s{state}"):
                laid.get_node(f"s{state}").attr["id"] = f"state-{state}"
        for defaults in laid.node_attr, laid.edge_attr:
            defaults["fontname"] = "Helvetica"
        laid.graph_attr.update(size="60,60", nslimit="5", **({"dpi": "110"} if kind == "png" else {}))
        return laid.draw(format=kind, prog="dot")


def svg(machine: Moore | Operators) -> bytes:
    return draw(machine, "svg")


def png(machine: Moore | Operators) -> bytes:
    return draw(machine, "png")


def weighted_dot(machine: Operators) -> str:
    return _graph(machine, np.inf).to_string()
