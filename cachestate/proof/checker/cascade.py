"""A bound over all words for a ReLU model without normalisation, one head at a time.

All words are held as a graph (`graph.py`) whose edges name residual vectors, with one radius that covers the
distance from each word's true vector. Under a query, a cache is the *bag* of the entries that are not negligible.
Vectors that round alike share a name, and whatever that moves is added to the radius. So no choice of rounding can
be unsound: too coarse a one fails to bound the margin, and too fine a one makes too many nodes.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from cachestate.models.block import Affine, Block
from cachestate.models.error_bounds import LEAST_FLOAT, SCORE_ROUNDING, Relu, mean_drift, score_drift
from cachestate.models.network import Network
from cachestate.proof.checker.claim import Claim
from cachestate.proof.checker.graph import Bag, Graph, Lookup, chain, renamed, with_caches
from cachestate.proof.fields import Rejected
from cachestate.util.arrays import BoolArray, FloatArray, ints

LARGEST = 1e290  # past it the model's own sums may overflow, even where nothing reads them


@dataclass(frozen=True)
class _Precision:
    in_float32: Callable[[FloatArray], FloatArray]
    negligible: float  # an entry whose score is this far below the prompt's is bounded instead of kept


def _leading_bits(values: FloatArray) -> FloatArray:
    """Forty of them: enough to part all that matters, and few enough to hide the rounding of a sum."""
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.round(fraction * 2.0**40), exponent - 40)


PRECISIONS = (
    _Precision(lambda values: values.round(6), -36.0),  # for values near 1, as in a compiled model; exp(-36) is 2e-16
    _Precision(_leading_bits, -700.0),  # for any scale; exp(-700) is near the least float
)


class _TooCoarse(Rejected):
    """The bounds fail, and finer ones might not."""


@dataclass(frozen=True)
class _Stream:
    graph: Graph
    vectors: FloatArray  # [vector, d_model]
    radius: FloatArray  # [d_model] every word's true vector is this near to the one that its last edge names


@dataclass(frozen=True)
class _Head:
    """The last columns of `scores`, and the last rows of `values`, are the prompt's."""

    lookup: Lookup
    scores: FloatArray  # [query, key] minus infinity where negligible
    values: FloatArray  # [value, d_value]
    prompt: int  # its length
    skew: float  # no true score is further than this from its entry in `scores`
    value_error: FloatArray  # [d_value]
    neglected: float  # the largest weight of one negligible entry


def check_cascade(claim: Claim) -> None:
    network, config = claim.backend.network, claim.backend.network.config
    plain = (config.act_fn, config.normalization_type, config.attention_dir) == ("relu", None, "causal")
    unusual = config.gated_mlp or config.parallel_attn_mlp or network.positions is None
    unusual = unusual or config.window_size is not None or network.head is not None
    if not plain or unusual or claim.backend.task.tokens.suffix or not claim.backend.has_cache:
        raise Rejected("its method is for causal ReLU models without normalisation")
    try:
        _check_margins(claim, _last_stream(claim, PRECISIONS[0]))
    except _TooCoarse:
        _check_margins(claim, _last_stream(claim, PRECISIONS[1]))


def _last_stream(claim: Claim, precision: _Precision) -> _Stream:
    network, task = claim.backend.network, claim.backend.task
    start = len(task.tokens.prompt)
    prompts: list[torch.Tensor] = []  # [block][1, position, d_model] what enters it
    network.run(torch.tensor([task.tokens.prompt or (0,)]), residuals=prompts)
    positions = start + torch.arange(claim.length)
    vectors = network.embed(torch.tensor(task.tokens.symbols), positions[:, None]).flatten(0, 1).numpy()
    stream = _Stream(chain(claim.length, len(task.tokens.symbols)), vectors, np.zeros(vectors.shape[1]))
    for block, prompt, read in zip(network.blocks, prompts, _read_after(network)):
        stream = _after_mlp(block, _after_attention(block, stream, prompt[0, :start].numpy(), precision, claim))
        if not np.abs(stream.vectors).max() < LARGEST:
            raise Rejected("the model's residual stream overflows")
        name, vectors, moved = _named(stream.vectors * read, precision)
        stream = _Stream(renamed(stream.graph, name), vectors, np.where(read, stream.radius + moved, 0))
    return stream


def _read_after(network: Network) -> list[BoolArray]:
    """[block][d_model] the coordinates that a later block or the output reads."""
    backwards = [np.asarray(network.output.weight.numpy().any(1))]
    for block in reversed(network.blocks[1:]):
        readers = np.hstack([part.weight.numpy() for part in (block.query, block.key, block.value, block.up)])
        backwards.append(backwards[-1] | readers.any(1))
    return backwards[::-1]


def _after_attention(block: Block, inputs: _Stream, prompt: FloatArray, precision: _Precision, claim: Claim) -> _Stream:
    """The heads come one at a time, and all read the block's input."""
    graph, vectors, radius = inputs.graph, inputs.vectors, inputs.radius
    source = np.arange(len(vectors))  # [vector] the input that it was made from
    for number in range(block.heads):
        head = _head(block, number, inputs.vectors[source], inputs.radius, prompt, precision)
        graph, reads = with_caches(graph, head.lookup, claim.budget)
        means, error = _means(head, [(read.query, read.bag) for read in reads], claim.length)
        reader = [read.vector for read in reads]
        out = block.out.weight.chunk(block.heads)[number].numpy()
        source = source[reader]
        vectors = vectors[reader] + means @ out
        radius = radius + error @ np.abs(out)
    return _Stream(graph, vectors + block.out.bias.numpy(), radius)


def _after_mlp(block: Block, stream: _Stream) -> _Stream:
    mlp = Relu(block.up.weight.numpy(), block.up.bias.numpy(), block.down.weight.numpy())
    chunks = np.array_split(stream.vectors, len(stream.vectors) // mlp.chunk + 1)
    added = np.vstack([mlp.carefully(chunk) for chunk in chunks]) + block.down.bias.numpy()
    radius = stream.radius + mlp.drift(stream.vectors, stream.radius)
    both = ints(np.flatnonzero(mlp.up.any(1) & mlp.down.any(0) & (stream.radius > 0)))
    radius[both] = np.minimum(radius[both], mlp.drift_in_place(stream.vectors, stream.radius, both, both))
    return _Stream(stream.graph, stream.vectors + added, radius)


def _head(
    block: Block, number: int, x: FloatArray, radius: FloatArray, prompt: FloatArray, precision: _Precision
) -> _Head:
    def projected(affine: Affine, heads: int) -> tuple[list[int], FloatArray, FloatArray]:
        """Each vector's name; the rows [name + prompt position, d_head]; and [d_head] their error."""
        own = number * heads // block.heads
        weight, bias = affine.weight.chunk(heads, 1)[own].numpy(), affine.bias.chunk(heads)[own].numpy()
        name, rows, moved = _named(x @ weight + bias, precision)
        return name, np.vstack([rows, prompt @ weight + bias]), radius @ np.abs(weight) + moved

    query, queries, query_error = projected(block.query, block.heads)
    key, keys, key_error = projected(block.key, block.kv_heads)
    value, values, value_error = projected(block.value, block.kv_heads)
    root, word_keys = block.d_head**0.5, len(keys) - len(prompt)
    scores = queries @ keys.T / root
    rounding = SCORE_ROUNDING * (np.abs(queries) @ np.abs(keys).T).max()
    skew = (score_drift(np.abs(queries), query_error, np.abs(keys), key_error) + rounding) / root
    if not np.isfinite(scores).all():
        raise Rejected("the model's attention scores overflow")

    # Beside the prompt, which every cache holds, an entry weighs exp(its score - the prompt's log Z), and both err.
    beside_prompt = scores - np.logaddexp.reduce(scores[:, word_keys:], axis=1, keepdims=True, initial=-np.inf)
    seen = beside_prompt > precision.negligible
    seen[:, word_keys:] = True
    neglected = np.exp(beside_prompt.max(where=~seen, initial=-np.inf) + 2 * skew)

    # Queries that see the same keys with the same scores are one. The mask is 0 or 1, so rounding cannot blur it.
    kind, rows, moved = _named(np.hstack([np.where(seen, scores, 0), seen]), precision)
    scores = np.where(rows[:, len(keys) :] > 0, rows[:, : len(keys)], -np.inf)
    seen_by = [{kind: column[kind] for kind in np.isfinite(column).nonzero()[0].tolist()} for column in scores.T]
    lookup = Lookup([kind[name] for name in query], key, value, seen_by)
    return _Head(lookup, scores, values, len(prompt), skew + moved.max(), value_error, neglected)


def _means(head: _Head, reads: list[tuple[int, Bag]], length: int) -> tuple[FloatArray, FloatArray]:
    """[read, d_value] what each query reads of its bag, and [d_value] how far the truth can be from that."""
    spread = np.ptp(head.values, axis=0)
    deviation = LEAST_FLOAT * length * spread  # the largest mean absolute deviation under any read
    prompt = list(range(-head.prompt, 0))
    means = {}
    for query, bag in set(reads):
        counts = Counter(bag)
        logs = np.append([score + np.log(count) for (score, _), count in counts.items()], head.scores[query, prompt])
        weights = np.exp(logs - np.logaddexp.reduce(logs))
        offered = head.values[[value for _, value in counts] + prompt]
        means[query, bag] = weights @ offered
        deviation = np.maximum(deviation, weights @ np.abs(offered - means[query, bag]))
    # Entries that were left out, with a weight w beside the rest, move the mean by at most w * spread.
    by_weights = mean_drift(head.skew, deviation) + length * head.neglected * spread
    # And whatever the weights, the true mean and ours both lie among the values.
    return np.array([means[read] for read in reads]), head.value_error + np.fmin(by_weights, spread)


def _named(rows: FloatArray, precision: _Precision) -> tuple[list[int], FloatArray, FloatArray]:
    """A name for each row, a row for each name, and [column] how far any row is from its name's."""
    names: dict[bytes, int] = {}
    name = [names.setdefault(row.tobytes(), len(names)) for row in precision.in_float32(rows) + 0.0]  # + 0.0 mends -0.0
    kept = rows[np.unique(name, return_index=True)[1]]
    return name, kept, np.abs(rows - kept[name]).max(0)


def _check_margins(claim: Claim, stream: _Stream) -> None:
    """Walks the graph and the automaton together, along the live words."""
    network, conditions = claim.backend.network, claim.conditions
    logits = network.unembed(torch.from_numpy(stream.vectors))
    lost = conditions.readout.margin_lost(float((stream.radius @ network.output.weight.abs().numpy()).max()))
    if not logits.isfinite().all():
        raise Rejected("the model's logits are NaN or infinite")
    pairs = {(0, conditions.moves.start)}
    for length, level in enumerate(stream.graph, 1):
        moves = {
            (*level[node][symbol], after) for node, state in pairs for symbol, after in conditions.moves.out_of(state)
        }
        _, vectors, states = np.array(list(moves), int).reshape(-1, 3).T
        margin = conditions.margins(logits[vectors], states).numpy().min(initial=np.inf)
        try:
            claim.require(length, float(margin - lost))
        except Rejected as reason:
            raise _TooCoarse(str(reason)) if lost else reason from None
        pairs = {(node, state) for node, _, state in moves}
