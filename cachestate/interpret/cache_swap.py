"""Cache swap: put one prefix's keys and values in another's cache, and see whose future the model follows."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.machine import Automaton
from cachestate.automata.paths import Paths, live_states, states_along
from cachestate.backends.labels import LabelTable
from cachestate.backends.reference import ReferenceBackend, TreeAttention
from cachestate.interpret.intervals import share
from cachestate.models.block import Block, Cache, run_blocks
from cachestate.util.budget import Budget
from cachestate.util.errors import Error

PAIRS, PREFIX, CONTINUATION = 400, 12, 4
MAX_ROWS = 48  # of single heads, and of single blocks


def swap_cache(
    own: Cache,
    donor: Cache,
    *,
    blocks: Iterable[int] | None = None,
    heads: Iterable[int] | None = None,
    positions: Iterable[int] | None = None,
) -> Cache:
    """`own` with the donor's keys and values in the given blocks, key-value heads and positions; by default, all."""
    if [keys.shape for keys in own.keys] != [keys.shape for keys in donor.keys]:
        raise Error("the two caches must come from one model, and from prefixes of one length")
    chosen = [None if part is None else list(part) for part in (blocks, heads, positions)]

    def mask(axis: int, size: int) -> Tensor:
        if not all(-size <= place < size for place in chosen[axis] or ()):
            raise Error(
                f"the cache has {size} {('blocks', 'heads', 'positions')[axis]}, so {chosen[axis]} is out of range"
            )
        picked = torch.zeros(size, dtype=torch.bool)
        picked[slice(None) if chosen[axis] is None else chosen[axis]] = True
        return picked

    def mixed(ours: tuple[Tensor, ...], theirs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(
            torch.where((mask(1, a.shape[1])[:, None] & mask(2, own.length))[..., None].to(a.device), b, a)
            if swapped
            else a
            for a, b, swapped in zip(ours, theirs, mask(0, len(ours)))
        )

    return Cache(mixed(own.keys, donor.keys), mixed(own.values, donor.values), own.length)


def swap_residual(blocks: Sequence[Block], own: Cache, vector: Tensor, layer: int) -> Cache:
    """`own` as it would be had `vector` [batch, 1, d_model] entered block `layer` at the last position."""
    past = Cache(own.keys[layer:], own.values[layer:], own.length).map(lambda held: held[:, :, :-1], own.length - 1)
    later = run_blocks(blocks[layer:], vector, past)[1]
    return Cache(own.keys[:layer] + later.keys, own.values[:layer] + later.values, own.length)


def swap_map(
    backend: ReferenceBackend, automaton: Automaton, rng: np.random.Generator, budget: Budget
) -> list[dict[str, Any]]:
    """Where the model labels the continuations of two prefixes differently: the share that follows the donor.

    Raises `OutOfTime` if the clock runs out.
    """
    ahead, blocks = min(CONTINUATION, backend.task.max_length // 2), backend.network.blocks
    length, sink = min(PREFIX, backend.task.max_length - ahead), backend.task.shown_sink
    if not ahead or not backend.has_cache or not blocks:
        return []
    count = min(PAIRS, 4 * backend.cost.batch_rows(length + ahead, length + ahead))
    own, donor = (Paths(automaton, length + ahead, sink).draw(2 * count, rng) for _ in range(2))
    donor[:, length:] = own[:, length:]
    ours, theirs = states_along(automaton, own), states_along(automaton, donor)
    rows = ((ours[:, length] != theirs[:, length]) & live_states(automaton, sink)[theirs[:, length]]).nonzero()[0][
        :count
    ]
    if not len(rows):
        return []
    residuals: list[Tensor] = []
    own_cache = backend.network.run(backend.prompted(own[rows, :length]))[1]
    donor_cache = backend.network.run(backend.prompted(donor[rows, :length]), residuals=residuals)[1]
    branches = TreeAttention.chain(ahead, len(backend.task.tokens.suffix), backend.device)
    table = LabelTable(backend.task.readout.known_labels)

    def labels(cache: Cache) -> np.ndarray:
        """[pair, position] along the continuation."""
        budget.check_time()
        logits = backend.extend_cache(cache, own[rows, length:], branches)[0]
        return table.numbers(backend.task.readout.read(logits.flatten(0, 1))).reshape(len(rows), ahead)

    wanted = labels(donor_cache)
    telling = wanted != labels(own_cache)

    def row(what: str, cache: Cache, **where: Any) -> dict[str, Any]:
        return {"swapped": what, **where, **share(labels(cache) == wanted, telling)}

    def keys(what: str, **where: Any) -> dict[str, Any]:
        return row(
            what, swap_cache(own_cache, donor_cache, **where), **{name: list(part) for name, part in where.items()}
        )

    if not telling.any():
        return []
    start, end, numbers = len(backend.task.tokens.prompt), own_cache.length, range(min(len(blocks), MAX_ROWS))
    spans = [range(max(end - far, start), end - near) for near, far in ((0, 1), (1, 4), (4, end)) if end - near > start]
    heads = [(b, h) for b in numbers for h in range(blocks[b].kv_heads) if blocks[b].kv_heads > 1][:MAX_ROWS]
    return [
        *(keys("block", blocks=[b]) for b in numbers),
        *(keys("head", blocks=[b], heads=[h]) for b, h in heads),
        *(
            keys("span", blocks=part, positions=span)
            for part in [range(len(blocks)), *([b] for b in numbers[:8])]
            for span in spans
        ),
        *(row("residual", swap_residual(blocks, own_cache, residuals[b][:, -1:], b), blocks=[b]) for b in numbers),
    ]
