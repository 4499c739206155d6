"""Activation patching on the key-value cache, to find which part holds the state of the model's extracted automaton.

Part of one prefix's cache is replaced with that of a *source* (or *donor*) prefix, which is in another state. The model
then reads a continuation. If the patched part holds the state, the labels are those that would have followed the
source.

The *backend* runs the model. Its *task* has the fixed tokens before and after every word (the *prompt* and the
*suffix*), and the *readout* that turns logits into *labels*, the model's answers. Only prefixes outside the automaton's
rejecting sink are used. The task's `user_sink` is the label that marks this sink, or None if there is no sink.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.automata.machine import Automaton
from cachestate.automata.paths import PathSampler, live_states, states_along
from cachestate.backends.labels import LabelTable
from cachestate.backends.reference import ReferenceBackend, TreeAttention
from cachestate.interpret.intervals import share
from cachestate.models.block import Block, Cache, run_blocks
from cachestate.util.budget import Budget
from cachestate.util.errors import Error

PAIRS, PREFIX, CONTINUATION = 400, 12, 4  # the most pairs of prefixes, and symbols in a prefix and in a continuation
MAX_PATCHED = 48  # the most heads, and the most blocks, that are patched one at a time


def swap_cache(
    own: Cache,
    donor: Cache,
    *,
    blocks: Iterable[int] | None = None,
    heads: Iterable[int] | None = None,
    positions: Iterable[int] | None = None,
) -> Cache:
    """Return a copy of one key-value cache, with some of its entries taken from another (activation patching).

    An entry is replaced if its block, its head and its position are all selected. Neither cache is changed, and each
    entry keeps the position encoding with which it was computed.

    The two prefixes may differ in length. Without `positions`, a selected head then gets all of the donor's entries and
    keeps none of its own, and the next symbol comes after the last entry that is left. So by default, the
    result is the donor's cache. A negative position counts from the end of each cache.

    Args:
        own: The cache to patch, from `Transformer.cache` or `Transformer.step`.
        donor: The cache to take keys and values from. It must come from the same model.
        blocks: The blocks to patch. By default, all.
        heads: The key-value heads to patch in each of those blocks. By default, all.
        positions: The token positions to patch, counted from 0 and including the model's prompt. By default, all.

    Returns:
        The patched cache, which `Transformer.step` can continue.

    Raises:
        Error: If the caches come from different models, or if a block, head or position is out of range in either.

    Example:
        >>> import cachestate as cs
        >>> model = cs.compile("zoo:parity", max_length=8)
        >>> own, donor = model.cache("0000"), model.cache("0100")
        >>> patched = cs.swap_cache(own, donor, positions=[2])  # the second symbol, since the prompt is at 0
        >>> [model.config["outputs"][model.step(cache, "0")[0].argmax()] for cache in (own, patched)]
        ['accept', 'reject']
        >>> cs.swap_cache(own, model.cache("1")).length
        2
    """
    if [(keys.shape[:2], keys.shape[3]) for keys in own.keys] != [
        (keys.shape[:2], keys.shape[3]) for keys in donor.keys
    ]:
        raise Error("the two caches must come from one model")
    size = max(own.length, donor.length)
    at, source = torch.ones(size, dtype=torch.bool), torch.arange(size)  # [position] is it patched, and from where
    if positions is not None:
        chosen, at = _checked(positions, min(own.length, donor.length), "positions"), ~at
        targets = [position % own.length for position in chosen]
        at[targets], source[targets] = True, torch.tensor([position % donor.length for position in chosen]).long()
    heads, masks = None if heads is None else list(heads), [torch.zeros(k.shape[1], size).bool() for k in own.keys]
    for mask in (masks[block] for block in _checked(blocks, len(masks), "blocks")):  # [kv_head, position]
        mask[_checked(heads, len(mask), "heads")] = at

    def mixed(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> list[Tensor]:
        """Combine two tensors [..., kv_head, position, coordinate] of each block, padded with zeros to one length."""
        pairs = ([F.pad(one, (0, 0, 0, size - one.shape[-2])) for one in pair] for pair in zip(ours, theirs))
        return [b[..., source, :].where(mask[..., None].to(a.device), a) for mask, (a, b) in zip(masks, pairs)]

    present = [part[..., 0] for part in mixed(_present(own), _present(donor))]
    length = max((int(part.nonzero()[:, 1].max()) + 1 for part in present if part.any()), default=donor.length)
    missing = tuple(~part[:, :length] for part in present)
    whole = Cache(tuple(mixed(own.keys, donor.keys)), tuple(mixed(own.values, donor.values)), size)
    cut = whole.map(lambda tensor: tensor[:, :, :length], length)
    return replace(cut, missing=missing) if any(part.any() for part in missing) else cut


def _checked(indices: Iterable[int] | None, size: int, name: str) -> list[int]:
    """Return the indices, or all `size` of them for None. Raise an `Error` if one is out of range."""
    chosen = list(range(size) if indices is None else indices)
    if not all(-size <= index < size for index in chosen):
        raise Error(f"the cache has {size} {name}, so {chosen} is out of range")
    return chosen


def _present(cache: Cache) -> list[Tensor]:
    """Return, for each block, where the cache has an entry [kv_head, position, 1]."""
    missing = cache.missing or [
        torch.zeros(keys.shape[1:3], dtype=torch.bool, device=keys.device) for keys in cache.keys
    ]
    return [~part[..., None] for part in missing]


def swap_residual(blocks: Sequence[Block], own: Cache, vector: Tensor, layer: int) -> Cache:
    """Return the cache `own` as it would be if `vector` had entered block `layer` at the last position.

    `vector` is [batch, 1, d_model]. The last position's keys and values are recomputed from that block on.
    """
    past = Cache(own.keys[layer:], own.values[layer:], own.length).map(lambda tensor: tensor[:, :, :-1], own.length - 1)
    later = run_blocks(blocks[layer:], vector, past)[1]
    return Cache(own.keys[:layer] + later.keys, own.values[:layer] + later.values, own.length)


def swap_table(
    backend: ReferenceBackend, automaton: Automaton, rng: np.random.Generator, budget: Budget
) -> list[dict[str, Any]]:
    """Patch each part of the cache in turn, and measure how often the labels then follow the source prefix.

    A position of the continuation counts only if neither word has entered the sink by then, and the unpatched model
    labels the two differently there.

    Returns:
        A row of the JSON report for each part, with the fraction of those positions that get the source's label, and
        its confidence interval. The key "swapped" says what was patched: the cache of a "block", of a "head" or of a
        "span" of positions, or the "residual" vector that enters a block at the last position. There are no rows if no
        sampled pair of prefixes leads to different labels, or if the model is not causal or does not answer at its last
        token.

    Raises:
        OutOfTime: If the budget's time runs out.
    """
    # A prefix has `length` symbols, and its continuation has `ahead`.
    ahead, blocks = min(CONTINUATION, backend.task.max_length // 2), backend.network.blocks
    length, sink = min(PREFIX, backend.task.max_length - ahead), backend.task.user_sink
    if not ahead or not backend.has_cache or not blocks:
        return []
    count = min(PAIRS, 4 * backend.cost.batch_rows(length + ahead, length + ahead))  # at most four batches of words
    words, sources = (PathSampler(automaton, length + ahead, sink).draw(2 * count, rng) for _ in range(2))
    sources[:, length:] = words[:, length:]
    states, source_states = states_along(automaton, words), states_along(automaton, sources)
    # [pair, position] whether the continuation has kept both words out of the sink so far
    live = live_states(automaton, sink)
    is_legal = live[states[:, length + 1 :]] & live[source_states[:, length + 1 :]]
    rows = ((states[:, length] != source_states[:, length]) & is_legal[:, 0]).nonzero()[0][:count]
    if not len(rows):
        return []
    residuals: list[Tensor] = []  # `run` appends the source's residual stream before each block
    original_cache = backend.network.run(backend.prompted(words[rows, :length]))[1]
    source_cache = backend.network.run(backend.prompted(sources[rows, :length]), residuals=residuals)[1]
    # The attention mask for the continuation. A copy of the suffix branches off after each of its symbols, so that one
    # forward pass gives the label at every position.
    layout = TreeAttention.chain(ahead, len(backend.task.tokens.suffix), backend.device)
    table = LabelTable(backend.task.readout.known_labels)  # gives each label an index

    def labels(cache: Cache) -> np.ndarray:
        """Return the label indices [pair, position] along the continuation."""
        budget.check_time()
        logits = backend.extend_cache(cache, words[rows, length:], layout)[0]
        return table.numbers(backend.task.readout.read(logits.flatten(0, 1))).reshape(len(rows), ahead)

    source_labels = labels(source_cache)
    differs = (source_labels != labels(original_cache)) & is_legal[rows]

    def row(what: str, cache: Cache, **where: Any) -> dict[str, Any]:
        """Return a report row, with the share of the positions in `differs` that get the source's label."""
        return {"swapped": what, **where, **share(labels(cache) == source_labels, differs)}

    def cache_row(what: str, **where: Any) -> dict[str, Any]:
        return row(
            what,
            swap_cache(original_cache, source_cache, **where),
            **{name: list(part) for name, part in where.items()},
        )

    if not differs.any():
        return []
    start, end, block_indices = (
        len(backend.task.tokens.prompt),
        original_cache.length,
        range(min(len(blocks), MAX_PATCHED)),
    )
    spans = [  # the last position, the three before it, and the rest of the prefix
        range(max(end - far, start), end - near) for near, far in ((0, 1), (1, 4), (4, end)) if end - near > start
    ]
    heads = [(b, h) for b in block_indices for h in range(blocks[b].kv_heads) if blocks[b].kv_heads > 1][:MAX_PATCHED]
    return [
        *(cache_row("block", blocks=[b]) for b in block_indices),
        *(cache_row("head", blocks=[b], heads=[h]) for b, h in heads),
        *(
            cache_row("span", blocks=part, positions=span)
            for part in [range(len(blocks)), *([b] for b in block_indices[:8])]  # in all blocks, and then in each
            for span in spans
        ),
        *(
            row("residual", swap_residual(blocks, original_cache, residuals[b][:, -1:], b), blocks=[b])
            for b in block_indices
        ),
    ]
