"""Parsing DOT text with Graphviz's own library, which applies defaults and resolves edge chains and subgraphs."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

import pygraphviz
from pygraphviz import graphviz as gv

from cachestate.util.errors import Error

# The attributes of nodes and edges that can describe an automaton. `peripheries` is the number of a node's outlines.
ATTRIBUTES = ("label", "shape", "style", "peripheries", "initial", "probability", "dir")


@dataclass(frozen=True, eq=False)
class Node:
    """A DOT node with each of `ATTRIBUTES`, as "" where it is not set. Nodes are compared by identity."""

    name: str
    attributes: dict[str, str]

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Edge:
    """A DOT edge in the direction of its arrowhead, with each of `ATTRIBUTES`, as "" where it is not set."""

    source: Node
    target: Node
    attributes: dict[str, str]


@dataclass(frozen=True)
class Drawing:
    """A parsed DOT graph. `attributes` are those of the graph as a whole."""

    name: str
    attributes: dict[str, str]
    nodes: list[Node]
    edges: list[Edge]


@contextmanager
def captured_messages() -> Iterator[IO[bytes]]:
    """Redirect the process's standard error, where Graphviz prints its messages, to a temporary file. Yield it."""
    sys.stderr.flush()
    with tempfile.TemporaryFile() as messages:
        saved = os.dup(2)
        os.dup2(messages.fileno(), 2)
        try:
            yield messages
        finally:
            os.dup2(saved, 2)
            os.close(saved)


def parse(text: str) -> Drawing:
    """Parse the first graph in DOT text. Raise `Error` if it is invalid or undirected."""
    if "\0" in text:
        raise Error("not valid DOT: it holds a NUL character")
    with captured_messages() as messages:
        try:
            graph = pygraphviz.AGraph(strict=False, directed=True).from_string(text)
        except pygraphviz.DotError as error:
            messages.seek(0)
            errors = [
                line for line in messages.read().decode(errors="replace").splitlines() if line.startswith("Error")
            ]
            raise Error(
                f"not valid DOT: {errors[0].removeprefix('Error: ') if errors else 'it holds no graph'}"
            ) from error
    if not graph.directed:
        raise Error("the graph is undirected; an automaton is a digraph")
    # pygraphviz's own wrappers fail on a node with an empty name, so this walks the C library's handles. In
    # its names, `fst` is first, `nxt` is next, `out` is an outgoing edge, and an edge's `head` is its target.
    handles = list(_iterate(graph.handle, gv.agfstnode(graph.handle), gv.agnxtnode))
    nodes = {int(node): Node((gv.agnameof(node) or b"").decode(), _attributes(node)) for node in handles}
    edges = [
        Edge(nodes[int(node)], nodes[int(gv.aghead(edge))], _attributes(edge))
        for node in handles
        for edge in _iterate(graph.handle, gv.agfstout(graph.handle, node), gv.agnxtout)
    ]
    name = (gv.agnameof(graph.handle) or b"").decode()
    return Drawing(
        name, dict(graph.graph_attr), list(nodes.values()), [drawn for edge in edges for drawn in _as_drawn(edge)]
    )


def _as_drawn(edge: Edge) -> list[Edge]:
    """Return one edge for each arrowhead: `dir=back` reverses an edge, and `dir=both` gives both directions."""
    reversed_edge = Edge(edge.target, edge.source, edge.attributes)
    return {"back": [reversed_edge], "both": [edge, reversed_edge]}.get(edge.attributes["dir"], [edge])


def _iterate(graph: Any, item: Any, get_next: Callable) -> Iterator[Any]:
    """Yield the C library's handles from `item` on, using one of its `agnxt*` functions."""
    with suppress(StopIteration):
        while item is not None:
            yield item
            item = get_next(graph, item)


def _attributes(handle: Any) -> dict[str, str]:
    return {name: (gv.agget(handle, name.encode()) or b"").decode() for name in ATTRIBUTES}
