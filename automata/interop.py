"""Machines as the objects of other libraries."""

import networkx as nx

from cachestate.automata.machine import Automaton


def to_networkx(automaton: Automaton) -> nx.MultiDiGraph:
    graph: nx.MultiDiGraph = nx.MultiDiGraph(start=automaton.start)
    graph.add_nodes_from((state, {"label": label}) for state, label in enumerate(automaton.labels))
    for state, row in enumerate(automaton.delta):
        for symbol, target in zip(automaton.alphabet, row):
            graph.add_edge(state, target, key=symbol, label=symbol)
    return graph
