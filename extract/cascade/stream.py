"""A plain forward pass through the live parts alone, with nothing merged."""

import math
from collections.abc import Sequence

import numpy as np

from cachestate.extractor.cascade.circuit import Circuit, LiveHead, array
from cachestate.models.network import Network
from cachestate.util.arrays import Columns, FloatArray
from cachestate.util.jit import in_place

UNDERFLOW = -746.0  # exp gives 0 below this, and slowly


def token_vectors(network: Network, tokens: Sequence[int]) -> FloatArray:
    """[token, d_model]"""
    if network.tokens.is_cpu and network.tokens.element_size() >= 4:  # numpy has these types, and indexes sooner
        return network.tokens.numpy().take(np.array(tokens, int), axis=0).astype(np.float64)
    return array(network.tokens[list(tokens)].double())


def live_stream(network: Network, circuit: Circuit, tokens: Sequence[int]) -> list[FloatArray]:
    """[2 * block + 1][position, d_model]: before each block's attention, before its MLP, and at the end."""
    assert network.positions is not None
    x = token_vectors(network, tokens) + array(network.positions)[: len(tokens)]
    is_causal = network.config.attention_dir == "causal"
    stream = [x]
    for block in circuit.blocks:
        middle = x + block.attention_bias
        for head in block.heads:
            _add(middle, head.writes, _attend(head, x, is_causal))
        x = middle + block.mlp_bias
        if block.mlp is not None:
            _add(x, block.mlp.writes, block.mlp.neurons(middle.take(block.mlp.gauge.columns, axis=1)))
        stream += [middle, x]
    return stream


def _attend(head: LiveHead, x: FloatArray, is_causal: bool) -> FloatArray:
    """[position, out] what the head adds."""
    values = head.value(x.take(head.value.reads, axis=1))
    if len(x) <= 1:  # a lone position has all the weight
        return values @ head.out
    queries = head.query(x.take(head.query.reads, axis=1))
    keys = x.take(head.key.reads, axis=1) @ head.key.weight
    weights = queries @ keys.T
    _softmax(weights, is_causal)
    return weights @ values @ head.out


@in_place
def _softmax(scores: FloatArray, is_causal: bool) -> None:
    for query in range(len(scores)):
        seen = query + 1 if is_causal else len(scores)
        top = scores[query, 0]
        for key in range(seen):
            top = scores[query, key] if scores[query, key] > top else top
        total = 0.0
        for key in range(seen):
            below = scores[query, key] - top
            scores[query, key] = 0.0 if below < UNDERFLOW else 1.0 if below == 0 else math.exp(below)
            total += scores[query, key]
        for key in range(len(scores)):
            scores[query, key] = scores[query, key] / total if key < seen else 0.0


@in_place
def _add(x: FloatArray, columns: Columns, added: FloatArray) -> None:
    for position in range(len(x)):
        for place in range(len(columns)):
            x[position, columns[place]] += added[position, place]
