"""DOT text as Graphviz itself reads it: defaults applied, chains and subgraphs resolved."""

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

ATTRIBUTES = ("label", "shape", "style", "peripheries", "initial", "probability", "dir")


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    attributes: dict[str, str]

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Edge:
    source: Node
    target: Node
    attributes: dict[str, str]


@dataclass(frozen=True)
class Drawing:
    name: str
    attributes: dict[str, str]
    nodes: list[Node]
    edges: list[Edge]


@contextmanager
def captured_messages() -> Iterator[IO[bytes]]:
    """Graphviz prints its complaints straight to the process's standard error."""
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
    if "\0" in text:
        raise Error("not valid DOT: it holds a NUL character")
    with captured_messages() as messages:
        try:
            graph = pygraphviz.AGraph(strict=False, directed=True).from_string(text)
        except pygraphviz.DotError as error:
            messages.seek(0)
            said = [line for line in messages.read().decode(errors="replace").splitlines() if line.startswith("Error")]
            raise Error(f"not valid DOT: {said[0].removeprefix('Error: ') if said else 'it holds no graph'}") from error
    if not graph.directed:
        raise Error("the graph is undirected; an automaton is a digraph")
    # pygraphviz's own wrappers fail on a node with an empty name, so this walks the C library's handles.
    handles = list(_each(graph.handle, gv.agfstnode(graph.handle), gv.agnxtnode))
    nodes = {int(node): Node((gv.agnameof(node) or b"").decode(), _attributes(node)) for node in handles}
    edges = [
        Edge(nodes[int(node)], nodes[int(gv.aghead(edge))], _attributes(edge))
        for node in handles
        for edge in _each(graph.handle, gv.agfstout(graph.handle, node), gv.agnxtout)
    ]
    name = (gv.agnameof(graph.handle) or b"").decode()
    return Drawing(
        name, dict(graph.graph_attr), list(nodes.values()), [drawn for edge in edges for drawn in _as_drawn(edge)]
    )


def _as_drawn(edge: Edge) -> list[Edge]:
    turned = Edge(edge.target, edge.source, edge.attributes)
    return {"back": [turned], "both": [edge, turned]}.get(edge.attributes["dir"], [edge])


def _each(graph: Any, item: Any, following: Callable) -> Iterator[Any]:
    with suppress(StopIteration):
        while item is not None:
            yield item
            item = following(graph, item)


def _attributes(handle: Any) -> dict[str, str]:
    return {name: (gv.agget(handle, name.encode()) or b"").decode() for name in ATTRIBUTES}
