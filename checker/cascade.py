"""A bound over all words for a ReLU model without normalisation, one head at a time.

All words are held as a layered graph whose edges name residual vectors, with one radius that covers the
distance from each word's true vector. Under a query, a cache is the *bag* of the entries that are not
negligible, and two prefixes share a node only if their bags are equal for every query still to come. Vectors
that round alike share a name, and whatever that moves is added to the radius. So no choice here can be unsound.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch

from cachestate.checker.statement import Rejected, Statement
from cachestate.transformer.block import Affine, Block
from cachestate.transformer.bounds import Floats, relu_error

Graph = list[list[tuple[tuple[int, int], ...]]]  # [position][node][symbol] the next node, and the vector written
Bag = tuple[tuple[float, int], ...]  # a score and a value for each entry, sorted
Read = tuple[int, int, Bag]  # the reading vector, its query, and the bag under that query
UNSEEN = -1e9
NEGLIGIBLE = -36.0  # a score this far below the prompt's is bounded instead of kept
MAX_NODES = 5_000_000


def cascade_margins(statement: Statement) -> list[float]:
    network, config, symbols = statement.network, statement.network.config, len(statement.symbols)
    plain = (config.act_fn, config.normalization_type, config.attention_dir) == ("relu", None, "causal")
    if not plain or network.positions is None or config.gated_mlp or config.parallel_attn_mlp or statement.suffix:
        raise Rejected("its method is for causal ReLU models without normalisation")
    if not statement.length:
        return []
    prompts: list[torch.Tensor] = []
    network.run(torch.tensor([statement.prompt or [0]]), residuals=prompts)
    positions = len(statement.prompt) + torch.arange(statement.length)
    x = network.embed(torch.tensor(statement.symbols), positions[:, None]).flatten(0, 1).numpy()
    graph: Graph = [
        [tuple((0, position * symbols + a) for a in range(symbols))] for position in range(statement.length)
    ]
    radius, read = np.zeros(x.shape[1]), [network.output.weight.numpy().any(1)]
    for block in reversed(network.blocks):  # the coordinates that anything later reads
        read.insert(
            0,
            read[0]
            | np.hstack([part.weight.numpy() for part in (block.query, block.key, block.value, block.up)]).any(1),
        )

    for number, block in enumerate(network.blocks):
        source, inputs, before, prompt = (
            np.arange(len(x)),
            x,
            radius,
            prompts[number][0, : len(statement.prompt)].numpy(),
        )
        for head in range(block.heads):
            tables = _tables(block, head, inputs[source], before, prompt)
            graph, reads = _with_caches(graph, tables)
            (means, error), origin = _means(tables, reads, len(graph)), [vector for vector, _, _ in reads]
            out = block.out.weight.chunk(block.heads)[head].numpy()
            source, x, radius = source[origin], x[origin] + means @ out, radius + error @ np.abs(out)
        x, up, down = x + block.out.bias.numpy(), block.up, block.down
        parts = np.array_split(x, len(x) // 2048 + 1)
        radius = radius + np.max(
            [relu_error(p, radius, up.weight.numpy(), up.bias.numpy(), down.weight.numpy()) for p in parts], 0
        )
        x = np.vstack([part + block.mlp(torch.from_numpy(part)).numpy() for part in parts]) * read[number + 1]
        name, x, moved = _named(x)
        graph, radius = _merged(graph, name), (radius + moved) * read[number + 1]

    logits, error = network.unembed(torch.from_numpy(x)), (radius @ network.output.weight.abs().numpy()).max()
    loss = 2 * error if statement.claims.threshold is None else np.expm1(2 * error)
    pairs, least = {(0, statement.claims.start)}, []
    for level in graph:
        moves = {(*level[node][symbol], target) for node, state in pairs for symbol, target in statement.moves(state)}
        _, vectors, states = np.array(list(moves), int).reshape(-1, 3).T
        least.append(float(statement.claims.margins(logits[vectors], states).numpy().min(initial=np.inf) - loss))
        pairs = {(node, state) for node, _, state in moves}
    return least


def _named(rows: Floats) -> tuple[list[int], Floats, Floats]:
    """A name for each row, a row for each name, and how far any row is from its name's, by column."""
    names: dict[bytes, int] = {}
    name = [names.setdefault(row.tobytes(), len(names)) for row in rows.round(6) + 0.0]
    kept = rows[np.unique(name, return_index=True)[1]]
    return name, kept, np.abs(rows - kept[name]).max(0)


def _merged(graph: Graph, name: list[int]) -> Graph:
    """With the vectors renamed, and one node for those of a position whose edges are the same."""
    merged, after = [], [0] * (1 + max(node for edges in graph[-1] for node, _ in edges))
    for level in reversed(graph):
        nodes: dict[tuple, int] = {}
        after = [
            nodes.setdefault(tuple((after[node], name[vector]) for node, vector in edges), len(nodes))
            for edges in level
        ]
        merged.append(list(nodes))
    return merged[::-1]


@dataclass(frozen=True)
class _Head:
    """One head as tables. The last columns of `scores`, and the last rows of `values`, are the prompt's."""

    query: list[int]  # [vector]
    key: list[int]  # [vector]
    value: list[int]  # [vector]
    scores: Floats  # [query, key] UNSEEN where negligible
    values: Floats  # [value, d_head]
    prompt: int  # its length
    skew: float  # no true score is further than this from its entry in `scores`
    value_error: Floats  # [d_head]
    neglected: float  # the largest weight of one unseen entry


def _tables(block: Block, head: int, x: Floats, radius: Floats, prompt: Floats) -> _Head:
    def projected(affine: Affine, heads: int) -> tuple[list[int], Floats, Floats]:
        number = head * heads // block.heads
        weight, bias = affine.weight.chunk(heads, 1)[number].numpy(), affine.bias.chunk(heads)[number].numpy()
        name, rows, moved = _named(x @ weight + bias)
        return name, np.vstack([rows, prompt @ weight + bias]), radius @ np.abs(weight) + moved

    query, q, q_error = projected(block.query, block.heads)
    key, k, k_error = projected(block.key, block.kv_heads)
    value, v, v_error = projected(block.value, block.kv_heads)
    skew = ((np.abs(q) @ k_error).max() + (np.abs(k) @ q_error).max() + q_error @ k_error) / block.d_head**0.5
    scores, keys = q @ k.T / block.d_head**0.5, len(k) - len(prompt)
    if not (skew < 10 and np.abs(scores).max() < -UNSEEN / 10):  # or a weight that underflowed could matter
        raise Rejected("the attention scores cannot be bounded")
    below = scores - np.logaddexp.reduce(scores[:, keys:], axis=1, keepdims=True, initial=-np.inf)
    seen = (below > NEGLIGIBLE) | (np.arange(len(k)) >= keys)
    neglected = np.exp(np.where(seen, -np.inf, below).max() + 2 * skew)
    kind, scores, moved = _named(np.where(seen, scores, UNSEEN))  # queries with the same scores are one
    return _Head([kind[n] for n in query], key, value, scores, v, len(prompt), skew + moved.max(), v_error, neglected)


def _with_caches(graph: Graph, head: _Head) -> tuple[Graph, list[Read]]:
    """The graph whose nodes also hold a bag for each query still to come. Its edges name reads."""
    seeing = [{n: column[n] for n in (column > UNSEEN).nonzero()[0].tolist()} for column in head.scores.T]
    ahead = [[frozenset[int]()] * (1 + max(node for edges in graph[-1] for node, _ in edges))]
    for level in reversed(graph):
        ahead.insert(
            0, [frozenset().union(*(ahead[0][node] | {head.query[v]} for node, v in edges)) for edges in level]
        )
    nodes: dict[tuple[int, frozenset[tuple[int, Bag]]], int] = {(0, frozenset()): 0}
    reads: dict[Read, int] = {}
    new: Graph = []
    for level, future in zip(graph, ahead[1:]):
        old, nodes = nodes, {}
        new.append([])
        for node, held in old:
            edges = []
            for target, vector in level[node]:
                bags, asked, scores = dict(held), head.query[vector], seeing[head.key[vector]]
                for query in (future[target] | {asked}) & scores.keys():
                    bags[query] = tuple(sorted((*bags.get(query, ()), (scores[query], head.value[vector]))))
                kept = frozenset(item for item in bags.items() if item[0] in future[target])
                read = vector, asked, bags.get(asked, ())
                edges.append((nodes.setdefault((target, kept), len(nodes)), reads.setdefault(read, len(reads))))
            new[-1].append(tuple(edges))
        if sum(map(len, new)) + len(nodes) > MAX_NODES:
            raise Rejected("the caches are too many for this checker")
    return new, list(reads)


def _means(head: _Head, reads: list[Read], length: int) -> tuple[Floats, Floats]:
    """[read, d_head] what each read gives, and [d_head] how far the truth can be from that."""
    means, spread, prompt = {}, np.zeros(head.values.shape[1]), list(range(-head.prompt, 0))
    for asked, bag in {read[1:] for read in reads}:
        counts = Counter(bag)
        logs = np.append([score + np.log(count) for (score, _), count in counts.items()], head.scores[asked, prompt])
        weights, offered = (
            np.exp(logs - np.logaddexp.reduce(logs)),
            head.values[[value for _, value in counts] + prompt],
        )
        means[asked, bag] = weights @ offered
        spread = np.maximum(spread, weights @ np.abs(offered - means[asked, bag]))
    error = head.value_error + np.expm1(2 * head.skew) * spread + length * head.neglected * np.ptp(head.values, axis=0)
    return np.array([means[read[1:]] for read in reads]), error
