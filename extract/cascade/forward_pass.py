"""A plain forward pass on one word, through only the *live* heads and neurons: those that can affect the output.

The `Circuit` lists those parts, each with the residual coordinates that it `reads` and `writes`. The `Network` is the
whole model, of which only the embeddings (`tokens` and `positions`) and the direction of attention are used here.

The extraction of an automaton merges nearly equal vectors, and this pass does not, so it is an independent check of the
extracted labels. It also gives the residual vectors of the prompt, the fixed tokens before every word.
"""

import math
from collections.abc import Sequence

import numpy as np

from cachestate.extractor.cascade.circuit import Circuit, LiveHead, array  # `array` converts a tensor to numpy
from cachestate.models.network import Network
from cachestate.util.arrays import Columns, FloatArray
from cachestate.util.jit import in_place  # compiles a function with numba

UNDERFLOW = -746.0  # below this, exp returns 0 and is slow


def token_vectors(network: Network, tokens: Sequence[int]) -> FloatArray:
    """Return the tokens' embeddings [token, d_model] in float64."""
    if network.tokens.is_cpu and network.tokens.element_size() >= 4:  # numpy supports these types, and indexes faster
        return network.tokens.numpy().take(np.array(tokens, int), axis=0).astype(np.float64)
    return array(network.tokens[list(tokens)].double())


def live_stream(network: Network, circuit: Circuit, tokens: Sequence[int]) -> list[FloatArray]:
    """Return the residual stream [2 * blocks + 1][position, d_model] before each attention and MLP, and at the end."""
    assert network.positions is not None
    x = token_vectors(network, tokens) + array(network.positions)[: len(tokens)]
    is_causal = network.config.attention_dir == "causal"
    stream = [x]
    for block in circuit.blocks:
        middle = x + block.attention_bias  # the constant part of the attention output
        for head in block.heads:
            _add(middle, head.writes, _attend(head, x, is_causal))
        x = middle + block.mlp_bias
        if block.mlp is not None:  # `neurons` is the whole MLP, and `sketch.columns` are the coordinates that it reads
            _add(x, block.mlp.writes, block.mlp.neurons(middle.take(block.mlp.sketch.columns, axis=1)))
        stream += [middle, x]
    return stream


def _attend(head: LiveHead, x: FloatArray, is_causal: bool) -> FloatArray:
    """Return what the head adds [position, coordinate] to the coordinates that it writes. `head.out` is its W_O."""
    values = head.value(x.take(head.value.reads, axis=1))
    if len(x) <= 1:  # a single position gets all the attention
        return values @ head.out
    queries = head.query(x.take(head.query.reads, axis=1))  # already divided by the square root of d_head
    keys = x.take(head.key.reads, axis=1) @ head.key.weight  # a key bias would not change the softmax
    weights = queries @ keys.T
    _softmax(weights, is_causal)
    return weights @ values @ head.out


@in_place
def _softmax(scores: FloatArray, is_causal: bool) -> None:
    """Replace scores [query, key] by attention weights, in place."""
    for query in range(len(scores)):
        visible = query + 1 if is_causal else len(scores)
        top = scores[query, 0]
        for key in range(visible):
            top = scores[query, key] if scores[query, key] > top else top
        total = 0.0
        for key in range(visible):
            below = scores[query, key] - top
            scores[query, key] = 0.0 if below < UNDERFLOW else 1.0 if below == 0 else math.exp(below)
            total += scores[query, key]
        for key in range(len(scores)):
            scores[query, key] = scores[query, key] / total if key < visible else 0.0


@in_place
def _add(x: FloatArray, columns: Columns, added: FloatArray) -> None:
    """Compute `x[:, columns] += added` in place."""
    for position in range(len(x)):
        for index in range(len(columns)):
            x[position, columns[index]] += added[position, index]
