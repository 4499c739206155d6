"""Infer config values from a checkpoint's buffers, such as attention masks and rotary tables.

The *config* is cachestate's record of a model's architecture. Buffers are saved tensors that are not weights. Each one
either sets config values or is checked against them, so that a checkpoint is never run with another mask or other
positions than those it was saved with.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from cachestate.models.config import Config
from cachestate.models.function_checks import machine_epsilon
from cachestate.models.shapes import count_blocks
from cachestate.util.errors import Error

ROTARY = re.compile(r"freq|sin|cos")  # found in the names of rotary tables
MASKED_SCORE = -1e3  # a score this low, as GPT-2 and TransformerLens give masked positions, has no weight in a softmax
FREQUENCY_EPSILONS = 64  # the relative error of a frequency recovered from a stored sine, in machine epsilons
BASE_DIGITS = 3  # significant digits; rotary bases are round numbers, such as 10,000 or 500,000

Pattern = tuple[str, int | None]  # "causal" or "bidirectional", and the size of the sliding window if there is one


def with_buffers(
    config: Config, weights: Mapping[str, Tensor], buffers: Mapping[str, Tensor], stated: set[str] | None = None
) -> Config:
    """Return the config, updated with the values that the buffers imply.

    Args:
        config: The config so far.
        weights: The model's weights, which give the number of blocks and the head size.
        buffers: The buffers, by name.
        stated: The config keys that were given explicitly, and so may not change. None means all keys.

    Raises:
        Error: If a buffer contradicts a stated key, or implies an architecture that `Config` cannot express.
    """
    masks: dict[str, Tensor] = {}
    for name, tensor in buffers.items():
        kind = name.rpartition(".")[2]
        if not tensor.numel():  # a placeholder, which the forward pass fills
            continue
        if kind in ("masked_bias", "IGNORE"):  # GPT-2's and TransformerLens's names for the score of a masked position
            _require(name, bool((tensor <= MASKED_SCORE).all()), "does not rule masked positions out")
        elif kind.endswith("_ids"):  # position ids must count from 0, and token type ids must all be 0
            usual = torch.arange(tensor.numel()) * (kind == "position_ids")
            _require(name, bool((tensor.flatten() == usual).all()), "is not the usual one")
        elif ROTARY.search(kind):
            config = _apply_implied(config, name, _rotary_values(name, tensor, config, weights), stated)
        else:
            masks[name] = tensor
    if masks:
        config = _apply_implied(config, next(iter(masks)), _mask_values(masks, config, count_blocks(weights)), stated)
    return config


def _require(name: str, holds: bool, fault: str) -> None:
    """Unless `holds`, raise an `Error` that says that the buffer `name` has this fault."""
    if not holds:
        raise Error(f"the buffer {name} {fault}, which is not implemented; give a Python file that defines `model`")


def _apply_implied(config: Config, name: str, implied: Mapping[str, object], stated: set[str] | None) -> Config:
    """Apply the config values that the buffer `name` implies, or raise if one contradicts a stated key."""
    changes = {key: value for key, value in implied.items() if getattr(config, key) != value}
    if clashes := {key: value for key, value in changes.items() if stated is None or key in stated}:
        raise Error(f"the buffer {name} contradicts the config: it shows {json.dumps(clashes)}; correct the config")
    return replace(config, **changes)  # type: ignore[arg-type]


def _mask_pattern(name: str, mask: Tensor) -> Pattern:
    """Return the attention direction and window that a mask encodes.

    A position may always attend to itself, so the diagonal shows which of the mask's two values means "allowed".
    """
    _require(name, mask.dim() >= 2 and mask.shape[-1] == mask.shape[-2] > 0, "is no square mask")
    is_allowed, size = mask == mask.flatten()[0], mask.shape[-1]
    blocked = mask[~is_allowed].double()
    is_mask = bool((blocked <= MASKED_SCORE).all()) or set(mask.unique().tolist()) <= {0, 1}
    _require(name, is_mask, "adds a bias to the attention scores")
    if is_allowed.all():
        return "bidirectional", None
    window, distance = int(is_allowed.flatten()[-size:].sum()), torch.arange(size)[:, None] - torch.arange(size)
    is_band = bool((is_allowed == ((distance >= 0) & (distance < window))).all())
    _require(name, is_band, "is a mask that is neither causal nor a sliding window")
    return "causal", window if window < size else None


def _mask_values(masks: Mapping[str, Tensor], config: Config, blocks: int) -> dict[str, object]:
    """Return the config values that give each block the pattern of its mask; none if the config already does.

    A mask belongs to the block whose number is in its name, or else to all. `config.local_blocks` lists the blocks that
    use the sliding window, and None there means all of them.
    """
    size, first = min(mask.shape[-1] if mask.dim() else 0 for mask in masks.values()), next(iter(masks))
    patterns: dict[int, Pattern] = {}
    for name, mask in masks.items():
        number = re.search(r"\.(\d{1,5})\.", name)
        patterns |= dict.fromkeys([int(number[1])] if number else range(blocks), _mask_pattern(name, mask))
    window = config.window_size if (config.window_size or size) < size else None
    local = range(blocks) if config.local_blocks is None else config.local_blocks
    if all(
        block_pattern == (config.attention_dir, window if block in local else None)
        for block, block_pattern in patterns.items()
    ):
        return {}
    directions, windows = ({pattern[part] for pattern in patterns.values()} - {None} for part in (0, 1))
    _require(first, len(directions) == 1 and len(windows) <= 1, "differs from another block's mask")
    local = tuple(block for block, (_, block_window) in sorted(patterns.items()) if block_window is not None)
    return {
        "attention_dir": directions.pop(),
        "window_size": windows.pop() if windows else None,
        "local_blocks": local if 0 < len(local) < blocks else None,
    }


def _rotary_values(name: str, table: Tensor, config: Config, weights: Mapping[str, Tensor]) -> dict[str, object]:
    """Return the config values that a table of rotary frequencies, sines or complex rotations implies.

    Pair i of n rotates by the frequency base^(-i / n) per position. So the angles at position 1 are the frequencies,
    and since they are at most 1, an arcsine recovers them.
    """
    _require(
        name, config.positional_embedding_type == "rotary", "turns queries and keys in a model that adds positions"
    )
    if "cos" in name.rpartition(".")[2]:  # a cosine loses small angles, so only the sine table is used
        return {}
    implied: dict[str, object] = {}
    is_frequency_list = table.squeeze().dim() < 2 and "freq" in name  # otherwise it has a row for each position
    row = table.flatten() if is_frequency_list else table.flatten(0, -2)[1]
    frequencies = (row.angle() if row.is_complex() else row.double().asin() if "sin" in name else row).double()
    # The two coordinates of a rotated pair are either adjacent, or at the same place in the two halves.
    for is_adjacent, (one, other) in {
        True: (frequencies[::2], frequencies[1::2]),
        False: frequencies.tensor_split(2),
    }.items():
        if torch.equal(one, other):  # the table has a column for each coordinate, and not for each pair
            implied, frequencies = {"rotary_adjacent_pairs": is_adjacent} if len(one) > 1 else {}, one
            break
    pairs, d_head = len(frequencies), weights["blocks.0.attn.W_Q"].shape[2]
    implied |= {} if 2 * pairs == (config.rotary_dim or d_head) else {"rotary_dim": 2 * pairs}
    epsilon = machine_epsilon(table.dtype)

    def fits(base: float) -> bool:
        expected = base ** -(torch.arange(pairs).double() / pairs)
        return torch.allclose(frequencies, expected, rtol=min(FREQUENCY_EPSILONS * epsilon, 0.02), atol=0)

    if not fits(config.rotary_base):
        base = float(f"{float(frequencies[-1].abs() ** (-pairs / max(pairs - 1, 1))):.{BASE_DIGITS}g}")
        _require(name, fits(base), "holds scaled rotary positions")
        implied["rotary_base"] = base
    return implied
