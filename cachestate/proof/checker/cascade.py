"""Check a certificate (a saved proof) of the method `cascade`, for a causal ReLU model without normalisation.

The certificate claims that the model gives an automaton's labels, with a *margin* (the gap in logits to any other
label) for each word length. The cascade covers all words by merging prefixes with equal key-value caches, head by head.
This is a simple implementation of it, separate from the one that makes certificates. All words are held as a layered
`Graph`, where `graph[position][node][symbol]` is the next node and the id of a residual vector. One *radius* per
coordinate bounds the distance from that vector to any word's true one. An imported function with `drift` in its name
bounds how far an output moves when its inputs move within such radii.

The `Claim` has the certificate, the model (`backend.network`), and the tokens that stand for a word (`task.tokens`): a
fixed *prompt*, one token for each symbol, and a fixed suffix, which must be empty here. Its `conditions` have the
automaton's transitions (`moves`), and give the margin for a state's label under the `readout`, the rule from logits to
labels.

For one query, a cache is reduced to a *bag*: the multiset of the (score, value id) pairs whose attention weight is not
negligible beside the prompt's. A *read* is a query with its bag, which together determine a head's output.

Vectors that round to the same value share an id, and the distance that this moves them is added to the radius. So every
choice of rounding is sound: one that is too coarse fails to bound the margin, and one that is too fine makes too many
nodes.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from cachestate.models.block import Affine, Block
from cachestate.models.error_bounds import SCORE_ROUNDING, SMALLEST_FLOAT, Relu, mean_drift, score_drift
from cachestate.models.network import Network
from cachestate.proof.checker.claim import Claim
from cachestate.proof.checker.graph import Bag, Graph, Lookup, chain, relabelled, with_caches
from cachestate.proof.fields import Rejected
from cachestate.util.arrays import BoolArray, FloatArray, ints

MAX_MAGNITUDE = 1e290  # beyond this, the model's own sums may overflow, even in coordinates that nothing reads


@dataclass(frozen=True)
class _Precision:
    """How vectors are rounded before they are compared, and which attention scores are dropped."""

    rounded: Callable[[FloatArray], FloatArray]
    negligible: float  # an entry whose score is this far below the prompt's is bounded instead of kept


def _leading_bits(values: FloatArray) -> FloatArray:
    """Round to 40 significant bits: enough to separate all that matters, and few enough to hide a sum's rounding."""
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.round(fraction * 2.0**40), exponent - 40)


PRECISIONS = (
    _Precision(lambda values: values.round(6), -36.0),  # for values near 1, as Tracr compiles them; exp(-36) is 2e-16
    _Precision(_leading_bits, -700.0),  # for any scale; exp(-700) is near the least float
)


class _TooCoarse(Rejected):
    """The margin bound is too low, and a finer precision might raise it."""


@dataclass(frozen=True)
class _Stream:
    """The residual stream on all words, at one depth of the model."""

    graph: Graph
    vectors: FloatArray  # [vector, d_model]
    radius: FloatArray  # [d_model] every word's true vector is within this of the vector on its last edge


@dataclass(frozen=True)
class _Head:
    """One head's scores and values. The last columns of `scores` and the last rows of `values` are the prompt's."""

    lookup: Lookup  # each vector's query, key and value, as indices into the arrays below
    scores: FloatArray  # [query, key] minus infinity where negligible
    values: FloatArray  # [value, d_value]
    prompt: int  # the number of tokens in the prompt
    score_error: float  # no true score is further than this from its entry in `scores`
    value_error: FloatArray  # [d_value]
    neglected: float  # the largest weight of one negligible entry


def check_cascade(claim: Claim) -> None:
    """Raise `Rejected` unless the model is supported and its bounds prove the claimed margins."""
    network, config = claim.backend.network, claim.backend.network.config
    plain = (config.act_fn, config.normalization_type, config.attention_dir) == ("relu", None, "causal")
    # `positions` is None without position embeddings, and `head` is a classifier's hidden layer. `has_cache` is False
    # if the label is not read at the last token.
    unusual = config.gated_mlp or config.parallel_attn_mlp or network.positions is None
    unusual = unusual or config.window_size is not None or network.head is not None
    if not plain or unusual or claim.backend.task.tokens.suffix or not claim.backend.has_cache:
        raise Rejected("its method is for causal ReLU models without normalisation")
    try:
        _check_margins(claim, _last_stream(claim, PRECISIONS[0]))
    except _TooCoarse:
        _check_margins(claim, _last_stream(claim, PRECISIONS[1]))


def _last_stream(claim: Claim, precision: _Precision) -> _Stream:
    """Propagate all words through the blocks, merging vectors after each block."""
    network, task = claim.backend.network, claim.backend.task
    start = len(task.tokens.prompt)
    prompts: list[torch.Tensor] = []  # [block][1, position, d_model] the prompt's residual stream before it
    network.run(torch.tensor([task.tokens.prompt or (0,)]), residuals=prompts)  # a dummy token if there is no prompt
    positions = start + torch.arange(claim.length)
    vectors = network.embed(torch.tensor(task.tokens.symbols), positions[:, None]).flatten(0, 1).numpy()
    # The `chain` graph has one node for each position, and one vector for each position and symbol.
    stream = _Stream(chain(claim.length, len(task.tokens.symbols)), vectors, np.zeros(vectors.shape[1]))
    for block, prompt, is_used in zip(network.blocks, prompts, _read_after(network)):
        stream = _after_mlp(block, _after_attention(block, stream, prompt[0, :start].numpy(), precision, claim))
        if not np.abs(stream.vectors).max() < MAX_MAGNITUDE:
            raise Rejected("the model's residual stream overflows")
        ids, vectors, moved = _merge_rows(stream.vectors * is_used, precision)
        stream = _Stream(relabelled(stream.graph, ids), vectors, np.where(is_used, stream.radius + moved, 0))
    return stream


def _read_after(network: Network) -> list[BoolArray]:
    """Return [block][d_model] a mask of the coordinates that a later block or the unembedding reads."""
    backwards = [np.asarray(network.output.weight.numpy().any(1))]
    for block in reversed(network.blocks[1:]):
        readers = np.hstack([part.weight.numpy() for part in (block.query, block.key, block.value, block.up)])
        backwards.append(backwards[-1] | readers.any(1))
    return backwards[::-1]


def _after_attention(block: Block, inputs: _Stream, prompt: FloatArray, precision: _Precision, claim: Claim) -> _Stream:
    """Add the heads' outputs to the stream, one head at a time. All of them read the block's input."""
    graph, vectors, radius = inputs.graph, inputs.vectors, inputs.radius
    source = np.arange(len(vectors))  # [vector] the id of the input vector that it derives from
    for number in range(block.heads):
        head = _head(block, number, inputs.vectors[source], inputs.radius, prompt, precision)
        # Split the nodes until each determines its bags. The edges then carry indices into `reads`.
        graph, reads = with_caches(graph, head.lookup, claim.budget)
        means, error = _means(head, [(read.query, read.bag) for read in reads], claim.length)
        reader = [read.vector for read in reads]  # [read] the id of the residual vector that its output is added to
        out = block.out.weight.chunk(block.heads)[number].numpy()
        source = source[reader]
        vectors = vectors[reader] + means @ out
        radius = radius + error @ np.abs(out)
    return _Stream(graph, vectors + block.out.bias.numpy(), radius)


def _after_mlp(block: Block, stream: _Stream) -> _Stream:
    """Add the MLP's output to the stream, and propagate the radius through it."""
    mlp = Relu(block.up.weight.numpy(), block.up.bias.numpy(), block.down.weight.numpy())
    # `mlp.chunk` rows are run at once. `evaluate_stably` orders the sums so that a step function built from ReLUs gives
    # exactly 0 or 1.
    chunks = np.array_split(stream.vectors, len(stream.vectors) // mlp.chunk + 1)
    added = np.vstack([mlp.evaluate_stably(chunk) for chunk in chunks]) + block.down.bias.numpy()
    radius = stream.radius + mlp.drift(stream.vectors, stream.radius)
    # A coordinate that the MLP both reads and writes may be erased, and its error with it. `drift_in_place` bounds
    # the error of such a coordinate after the MLP's output has been added.
    both = ints(np.flatnonzero(mlp.up.any(1) & mlp.down.any(0) & (stream.radius > 0)))
    radius[both] = np.minimum(radius[both], mlp.drift_in_place(stream.vectors, stream.radius, both, both))
    return _Stream(stream.graph, stream.vectors + added, radius)


def _head(
    block: Block, number: int, x: FloatArray, radius: FloatArray, prompt: FloatArray, precision: _Precision
) -> _Head:
    """Compute one head's distinct scores and values, with error bounds, for the vectors `x` within `radius`."""

    def projected(affine: Affine, heads: int) -> tuple[list[int], FloatArray, FloatArray]:
        """Return each vector's id, the projected rows [id + prompt position, d_head], and their error [d_head]."""
        chunk = number * heads // block.heads
        weight, bias = affine.weight.chunk(heads, 1)[chunk].numpy(), affine.bias.chunk(heads)[chunk].numpy()
        ids, rows, moved = _merge_rows(x @ weight + bias, precision)
        return ids, np.vstack([rows, prompt @ weight + bias]), radius @ np.abs(weight) + moved

    query, queries, query_error = projected(block.query, block.heads)
    key, keys, key_error = projected(block.key, block.kv_heads)
    value, values, value_error = projected(block.value, block.kv_heads)
    root, word_keys = block.d_head**0.5, len(keys) - len(prompt)
    scores = queries @ keys.T / root
    rounding = SCORE_ROUNDING * (np.abs(queries) @ np.abs(keys).T).max()
    score_error = (score_drift(np.abs(queries), query_error, np.abs(keys), key_error) + rounding) / root
    if not np.isfinite(scores).all():
        raise Rejected("the model's attention scores overflow")

    # Relative to the prompt, which every cache holds, an entry weighs exp(score - logsumexp(prompt's scores)). Both
    # terms of the difference may be off by `score_error`.
    relative = scores - np.logaddexp.reduce(scores[:, word_keys:], axis=1, keepdims=True, initial=-np.inf)
    seen = relative > precision.negligible
    seen[:, word_keys:] = True
    neglected = np.exp(relative.max(where=~seen, initial=-np.inf) + 2 * score_error)

    # Merge queries that attend to the same keys with the same scores. The mask is 0 or 1, so rounding cannot blur it.
    query_class, rows, moved = _merge_rows(np.hstack([np.where(seen, scores, 0), seen]), precision)
    scores = np.where(rows[:, len(keys) :] > 0, rows[:, : len(keys)], -np.inf)
    seen_by = [  # [key] the score of each query that attends to it
        {query_class: column[query_class] for query_class in np.isfinite(column).nonzero()[0].tolist()}
        for column in scores.T
    ]
    lookup = Lookup([query_class[ids] for ids in query], key, value, seen_by)
    return _Head(lookup, scores, values, len(prompt), score_error + moved.max(), value_error, neglected)


def _means(head: _Head, reads: list[tuple[int, Bag]], length: int) -> tuple[FloatArray, FloatArray]:
    """Return each query's softmax mean [read, d_value] over its bag and the prompt, and an error bound [d_value]."""
    spread = np.ptp(head.values, axis=0)
    # The largest mean absolute deviation of the values under any read. It starts at a bound for weights that underflow.
    deviation = SMALLEST_FLOAT * length * spread
    prompt = list(range(-head.prompt, 0))
    means = {}
    for query, bag in set(reads):
        counts = Counter(bag)
        logs = np.append([score + np.log(count) for (score, _), count in counts.items()], head.scores[query, prompt])
        weights = np.exp(logs - np.logaddexp.reduce(logs))
        values = head.values[[value for _, value in counts] + prompt]
        means[query, bag] = weights @ values
        deviation = np.maximum(deviation, weights @ np.abs(values - means[query, bag]))
    # Dropped entries of total relative weight w move the mean by at most w * spread.
    by_weights = mean_drift(head.score_error, deviation) + length * head.neglected * spread
    # Whatever the weights, the true mean and ours both lie within the values' range.
    return np.array([means[read] for read in reads]), head.value_error + np.fmin(by_weights, spread)


def _merge_rows(rows: FloatArray, precision: _Precision) -> tuple[list[int], FloatArray, FloatArray]:
    """Merge rows that round alike. Return each row's id, one row per id, and the largest change [column] to any row."""
    id_of: dict[bytes, int] = {}
    # + 0.0 turns -0.0 into 0.0
    ids = [id_of.setdefault(row.tobytes(), len(id_of)) for row in precision.rounded(rows) + 0.0]
    kept = rows[np.unique(ids, return_index=True)[1]]
    return ids, kept, np.abs(rows - kept[ids]).max(0)


def _check_margins(claim: Claim, stream: _Stream) -> None:
    """Walk the product of the graph and the automaton, outside the rejecting sink, and require each length's margin."""
    network, conditions = claim.backend.network, claim.conditions
    logits = network.unembed(torch.from_numpy(stream.vectors))
    # The most that the logits' error can take off a margin.
    lost = conditions.readout.margin_lost(float((stream.radius @ network.output.weight.abs().numpy()).max()))
    if not logits.isfinite().all():
        raise Rejected("the model's logits are NaN or infinite")
    pairs = {(0, conditions.moves.start)}  # (node, state)
    for length, layer in enumerate(stream.graph, 1):
        moves = {  # (next node, vector id, next state)
            (*layer[node][symbol], after) for node, state in pairs for symbol, after in conditions.moves.out_of(state)
        }
        _, vectors, states = np.array(list(moves), int).reshape(-1, 3).T
        margin = conditions.margins(logits[vectors], states).numpy().min(initial=np.inf)
        try:
            claim.require(length, float(margin - lost))  # raises if that is below the claimed margin
        except Rejected as reason:
            raise _TooCoarse(str(reason)) if lost else reason from None
        pairs = {(node, state) for node, _, state in moves}
