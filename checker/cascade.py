"""A bound over all words for a ReLU model without normalisation, one head at a time.

All words are held as a layered graph whose edges name residual vectors, with one radius that covers the
distance from each word's true vector. Under a query, a cache is the *bag* of the entries that are not
negligible, and two prefixes share a node only if their bags are equal for every query still to come. Vectors
that round alike share a name, and whatever that moves is added to the radius. So no choice here can be unsound.
"""

from collections import Counter
from collections.abc import Hashable

import numpy as np
import torch

from cachestate.checker.statement import Rejected, Statement
from cachestate.transformer.block import Block
from cachestate.transformer.bounds import Floats, relu_error

Graph = list[list[tuple[tuple[int, int], ...]]]  # [position][node][symbol] the next node, and the vector written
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
            graph, origin, added, error = _attend(graph, block, head, inputs[source], before, prompt)
            source, x, radius = source[origin], x[origin] + added, radius + error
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


def _attend(
    graph: Graph, block: Block, head: int, x: Floats, radius: Floats, prompt: Floats
) -> tuple[Graph, list[int], Floats, Floats]:
    """The graph after one head; for each of its vectors the old one, and what the head adds; and the error of that."""
    parts, shared = [], head // (block.heads // block.kv_heads)
    for affine, number, heads in (
        (block.query, head, block.heads),
        (block.key, shared, block.kv_heads),
        (block.value, shared, block.kv_heads),
    ):
        weight, bias = affine.weight.chunk(heads, 1)[number].numpy(), affine.bias.chunk(heads)[number].numpy()
        name, rows, moved = _named(x @ weight + bias)
        parts.append((name, np.vstack([rows, prompt @ weight + bias]), radius @ np.abs(weight) + moved))
    (query, q, q_error), (key, k, k_error), (value, v, v_error) = parts
    skew = ((np.abs(q) @ k_error).max() + (np.abs(k) @ q_error).max() + q_error @ k_error) / block.d_head**0.5
    scores, keys = q @ k.T / block.d_head**0.5, len(k) - len(prompt)
    floor = np.logaddexp.reduce(scores[:, keys:], axis=1, keepdims=True, initial=-np.inf)
    seen = (scores - floor > NEGLIGIBLE) | (np.arange(len(k)) >= keys)
    neglected = len(graph) * np.exp(np.where(seen, -np.inf, scores - floor).max() + 2 * skew)
    kind, scores, moved = _named(np.where(seen, scores, -1e9))  # queries with the same scores are one
    query, skew = [kind[name] for name in query], skew + moved.max()
    seeing = [
        {n: scores[n, column] for n in (scores[:, column] > -1e9).nonzero()[0].tolist()} for column in range(keys)
    ]

    ahead = [
        [frozenset[int]()] * (1 + max(node for edges in graph[-1] for node, _ in edges))
    ]  # the queries still to come
    for level in reversed(graph):
        ahead.insert(
            0, [frozenset().union(*(ahead[0][node] | {query[vector]} for node, vector in edges)) for edges in level]
        )
    nodes: dict[Hashable, int] = {(0, frozenset()): 0}
    reads: dict[tuple, int] = {}
    new: Graph = []
    for level, future in zip(graph, ahead[1:]):
        old, nodes = nodes, {}
        new.append([])
        for node, held in old:  # type: ignore[misc]
            edges = []
            for target, vector in level[node]:  # type: ignore[has-type]
                bags, asked = dict(held), query[vector]  # type: ignore[has-type]
                for n in (future[target] | {asked}) & seeing[key[vector]].keys():
                    bags[n] = tuple(sorted((*bags.get(n, ()), (seeing[key[vector]][n], value[vector]))))
                kept = frozenset(item for item in bags.items() if item[0] in future[target])
                edges.append(
                    (
                        nodes.setdefault((target, kept), len(nodes)),
                        reads.setdefault((vector, asked, bags.get(asked, ())), len(reads)),
                    )
                )
            new[-1].append(tuple(edges))
        if sum(map(len, new)) + len(nodes) > MAX_NODES:
            raise Rejected("the caches are too many for this checker")

    means, spread = {}, np.zeros(v.shape[1])
    for asked, bag in {(asked, bag) for _, asked, bag in reads}:
        counts = Counter(bag)
        logs = np.append([score + np.log(count) for (score, _), count in counts.items()], scores[asked, keys:])
        weights, offered = (
            np.exp(logs - np.logaddexp.reduce(logs)),
            v[[*(n for _, n in counts), *range(len(v) - len(prompt), len(v))]],
        )
        means[asked, bag] = weights @ offered
        spread = np.maximum(spread, weights @ np.abs(offered - means[asked, bag]))
    if not skew < 10:  # or a weight that underflowed could matter
        raise Rejected("the attention scores cannot be bounded")
    error = v_error + np.expm1(2 * skew) * spread + neglected * np.ptp(v, axis=0)
    out = block.out.weight.chunk(block.heads)[head].numpy()
    added = np.array([means[asked, bag] for _, asked, bag in reads]) @ out
    return new, [vector for vector, _, _ in reads], added, error @ np.abs(out)
