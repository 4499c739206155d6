"""All words as a layered graph, whose edges name the vector that each move writes. Plain tuples, and no tolerance."""

from dataclasses import dataclass

from cachestate.proof.fields import Rejected
from cachestate.util.budget import Budget

Edges = tuple[tuple[int, int], ...]  # [symbol] the next node, and the vector written
Graph = list[list[Edges]]  # [position][node]
Bag = tuple[tuple[float, int], ...]  # a score and a value for each entry of a cache, sorted
Bags = frozenset[tuple[int, Bag]]  # one for each query that sees anything

MAX_NODES = 5_000_000  # some GB of tuples


@dataclass(frozen=True)
class Read:
    vector: int  # at the reading position
    query: int
    bag: Bag  # all that this query sees of the word, its own position included


@dataclass(frozen=True)
class Lookup:
    """A head, as far as the graph needs it."""

    query: list[int]  # [vector]
    key: list[int]  # [vector]
    value: list[int]  # [vector]
    seen_by: list[dict[int, float]]  # [key] the score under each query that sees it


def chain(length: int, symbols: int) -> Graph:
    """One node at each position; the vectors are numbered position * symbols + symbol."""
    return [[tuple((0, position * symbols + symbol) for symbol in range(symbols))] for position in range(length)]


def renamed(graph: Graph, name: list[int]) -> Graph:
    """With `name[vector]` for each vector, and one node for those of a position whose edges are then the same."""
    merged = []
    new_node = [0] * _last_nodes(graph)
    for level in reversed(graph):
        nodes: dict[Edges, int] = {}
        rows = [tuple((new_node[node], name[vector]) for node, vector in edges) for edges in level]
        new_node = [nodes.setdefault(edges, len(nodes)) for edges in rows]
        merged.append(list(nodes))
    return merged[::-1]


def with_caches(graph: Graph, head: Lookup, budget: Budget) -> tuple[Graph, list[Read]]:
    """The graph whose nodes also hold a bag for each query that can still come. Its edges name the reads.

    Two prefixes share a node only if all those bags are equal, so every continuation reads the same of both.
    """
    nodes: dict[tuple[int, Bags], int] = {(0, frozenset()): 0}
    reads: dict[Read, int] = {}
    new: Graph = []
    for level, to_come in zip(graph, _queries_to_come(graph, head)[1:]):
        budget.check_time()
        old_nodes, nodes = nodes, {}
        room = MAX_NODES - sum(map(len, new))
        new.append([])
        for node, held in old_nodes:
            edges = []
            for target, vector in level[node]:
                asked, scores = head.query[vector], head.seen_by[head.key[vector]]
                bags = dict(held)
                for query in (to_come[target] | {asked}) & scores.keys():
                    bags[query] = tuple(sorted((*bags.get(query, ()), (scores[query], head.value[vector]))))
                kept = frozenset(item for item in bags.items() if item[0] in to_come[target])
                read = Read(vector, asked, bags.get(asked, ()))
                edges.append((nodes.setdefault((target, kept), len(nodes)), reads.setdefault(read, len(reads))))
            new[-1].append(tuple(edges))
            if len(nodes) > room:
                raise Rejected("the caches are too many for this checker")
    return new, list(reads)


def _queries_to_come(graph: Graph, head: Lookup) -> list[list[frozenset[int]]]:
    """[position][node] the queries that some continuation asks."""
    backwards = [[frozenset[int]()] * _last_nodes(graph)]
    for level in reversed(graph):
        after = backwards[-1]
        asked = [[after[node] | {head.query[vector]} for node, vector in edges] for edges in level]
        backwards.append([frozenset().union(*queries) for queries in asked])
    return backwards[::-1]


def _last_nodes(graph: Graph) -> int:
    return 1 + max(node for edges in graph[-1] for node, _ in edges)
