"""All words as a layered DAG, whose edges carry the id of the residual vector at their position.

This is part of the checker for a certificate: a saved proof that a transformer gives an automaton's labels on all words
up to a length. The checker merges prefixes with equal key-value caches, head by head. `cascade.py` does the arithmetic:
it computes the vectors, gives nearly equal ones the same id, and bounds the resulting errors. This module merges the
prefixes, by exact comparisons of those ids and of attention scores.

A query *attends to* a key if `Lookup.seen_by` lists a score for the pair. The caller omits the pairs whose attention
weight is negligible, and bounds their effect itself.
"""

from dataclasses import dataclass

from cachestate.proof.fields import Rejected
from cachestate.util.budget import Budget

Edges = tuple[tuple[int, int], ...]  # [symbol] the next node, and the vector's id
Graph = list[list[Edges]]  # [position][node]
Bag = tuple[tuple[float, int], ...]  # a multiset: the sorted (score, value id) pairs that one query attends to
Bags = frozenset[tuple[int, Bag]]  # (query id, bag) for each query that attends to anything

MAX_NODES = 5_000_000  # some GB of tuples


@dataclass(frozen=True)
class Read:
    """All that determines one head's output at one position, with the residual vector that it is added to."""

    vector: int  # its id
    query: int  # its id
    bag: Bag  # the cache entries that the query attends to, including the one at its own position


@dataclass(frozen=True)
class Lookup:
    """One attention head, with its queries, keys and values reduced to ids."""

    query: list[int]  # [vector] the id of the query that it gives; likewise for the key and the value
    key: list[int]  # [vector]
    value: list[int]  # [vector]
    seen_by: list[dict[int, float]]  # [key] the attention score, by the id of each query that attends to that key


def chain(length: int, symbols: int) -> Graph:
    """Return the graph with one node per position, whose vector ids are position * symbols + symbol."""
    return [[tuple((0, position * symbols + symbol) for symbol in range(symbols))] for position in range(length)]


def relabelled(graph: Graph, new_id: list[int]) -> Graph:
    """Replace each vector id by `new_id[vector]`, and merge the nodes of a layer whose edges then coincide."""
    merged = []
    new_node = [0] * _last_nodes(graph)
    for layer in reversed(graph):
        nodes: dict[Edges, int] = {}
        rows = [tuple((new_node[node], new_id[vector]) for node, vector in edges) for edges in layer]
        new_node = [nodes.setdefault(edges, len(nodes)) for edges in rows]
        merged.append(list(nodes))
    return merged[::-1]


def with_caches(graph: Graph, head: Lookup, budget: Budget) -> tuple[Graph, list[Read]]:
    """Refine the graph so that each node also determines the head's bag for every query that can still follow.

    Two prefixes share a node only if all those bags are equal, so the head gives the same outputs on every continuation
    of both. The new graph's edges carry indices into the list of `Read`s that is returned with it. Past `MAX_NODES`,
    this raises `Rejected`, which means that the certificate is not accepted.
    """
    nodes: dict[tuple[int, Bags], int] = {(0, frozenset()): 0}
    reads: dict[Read, int] = {}
    new: Graph = []
    for layer, future in zip(graph, _queries_to_come(graph, head)[1:]):
        budget.check_time()
        old_nodes, nodes = nodes, {}
        room = MAX_NODES - sum(map(len, new))
        new.append([])
        for node, old_bags in old_nodes:
            edges = []
            for target, vector in layer[node]:
                own_query, scores = head.query[vector], head.seen_by[head.key[vector]]
                bags = dict(old_bags)
                for query in (future[target] | {own_query}) & scores.keys():
                    bags[query] = tuple(sorted((*bags.get(query, ()), (scores[query], head.value[vector]))))
                kept = frozenset(item for item in bags.items() if item[0] in future[target])
                read = Read(vector, own_query, bags.get(own_query, ()))
                edges.append((nodes.setdefault((target, kept), len(nodes)), reads.setdefault(read, len(reads))))
            new[-1].append(tuple(edges))
            if len(nodes) > room:
                raise Rejected("the caches are too many for this checker")
    return new, list(reads)


def _queries_to_come(graph: Graph, head: Lookup) -> list[list[frozenset[int]]]:
    """Return [position][node] the set of queries that occur on some continuation."""
    backwards = [[frozenset[int]()] * _last_nodes(graph)]
    for layer in reversed(graph):
        after = backwards[-1]
        asked = [[after[node] | {head.query[vector]} for node, vector in edges] for edges in layer]
        backwards.append([frozenset().union(*queries) for queries in asked])
    return backwards[::-1]


def _last_nodes(graph: Graph) -> int:
    """Return the number of nodes after the last position."""
    return 1 + max(node for edges in graph[-1] for node, _ in edges)
