"""Saved buffers, such as masks and rotary tables: each is honoured, or held against the config."""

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

ROTARY = re.compile(r"freq|sin|cos")
RULED_OUT = -1e3  # a score this low, as GPT-2 and TransformerLens give masked positions, has no weight in a softmax
SPEED_STEPS = 64  # of its type: the error of a speed that is recovered from a stored sine
BASE_DIGITS = 3  # bases are round numbers, such as 10,000 or 500,000

Pattern = tuple[str, int | None]  # the direction of attention, and its window


def with_buffers(
    config: Config, weights: Mapping[str, Tensor], buffers: Mapping[str, Tensor], stated: set[str] | None = None
) -> Config:
    """The config that the buffers show. Its `stated` keys, by default all, may not change.

    Raises:
        Error: if a buffer contradicts a stated key, or holds what no config describes.
    """
    masks: dict[str, Tensor] = {}
    for name, tensor in buffers.items():
        kind = name.rpartition(".")[2]
        if not tensor.numel():  # a placeholder, which the forward pass fills
            continue
        if kind in ("masked_bias", "IGNORE"):
            _require(name, bool((tensor <= RULED_OUT).all()), "does not rule masked positions out")
        elif kind.endswith("_ids"):
            usual = torch.arange(tensor.numel()) * (kind == "position_ids")
            _require(name, bool((tensor.flatten() == usual).all()), "is not the usual one")
        elif ROTARY.search(kind):
            config = _changed(config, name, _rotary(name, tensor, config, weights), stated)
        else:
            masks[name] = tensor
    if masks:
        config = _changed(config, next(iter(masks)), _masking(masks, config, count_blocks(weights)), stated)
    return config


def _require(name: str, holds: bool, fault: str) -> None:
    if not holds:
        raise Error(f"the buffer {name} {fault}, which is not implemented; give a Python file that defines `model`")


def _changed(config: Config, name: str, shown: Mapping[str, object], stated: set[str] | None) -> Config:
    changes = {key: value for key, value in shown.items() if getattr(config, key) != value}
    if clashes := {key: value for key, value in changes.items() if stated is None or key in stated}:
        raise Error(f"the buffer {name} contradicts the config: it shows {json.dumps(clashes)}; correct the config")
    return replace(config, **changes)  # type: ignore[arg-type]


def _pattern(name: str, mask: Tensor) -> Pattern:
    """A position may always look at itself, so the diagonal shows which of the mask's two values means "allowed"."""
    _require(name, mask.dim() >= 2 and mask.shape[-1] == mask.shape[-2] > 0, "is no square mask")
    is_allowed, size = mask == mask.flatten()[0], mask.shape[-1]
    blocked = mask[~is_allowed].double()
    is_mask = bool((blocked <= RULED_OUT).all()) or set(mask.unique().tolist()) <= {0, 1}
    _require(name, is_mask, "adds a bias to the attention scores")
    if is_allowed.all():
        return "bidirectional", None
    window, distance = int(is_allowed.flatten()[-size:].sum()), torch.arange(size)[:, None] - torch.arange(size)
    is_band = bool((is_allowed == ((distance >= 0) & (distance < window))).all())
    _require(name, is_band, "is a mask that is neither causal nor a sliding window")
    return "causal", window if window < size else None


def _masking(masks: Mapping[str, Tensor], config: Config, blocks: int) -> dict[str, object]:
    """The keys of the config that give each block the pattern of its mask."""
    size, first = min(mask.shape[-1] if mask.dim() else 0 for mask in masks.values()), next(iter(masks))
    patterns: dict[int, Pattern] = {}
    for name, mask in masks.items():
        number = re.search(r"\.(\d{1,5})\.", name)
        patterns |= dict.fromkeys([int(number[1])] if number else range(blocks), _pattern(name, mask))
    window = config.window_size if (config.window_size or size) < size else None
    local = range(blocks) if config.local_blocks is None else config.local_blocks
    if all(found == (config.attention_dir, window if block in local else None) for block, found in patterns.items()):
        return {}
    directions, windows = ({pattern[part] for pattern in patterns.values()} - {None} for part in (0, 1))
    _require(first, len(directions) == 1 >= len(windows), "differs from another block's mask")
    local = tuple(block for block, (_, own) in sorted(patterns.items()) if own is not None)
    return {
        "attention_dir": directions.pop(),
        "window_size": windows.pop() if windows else None,
        "local_blocks": local if 0 < len(local) < blocks else None,
    }


def _rotary(name: str, table: Tensor, config: Config, weights: Mapping[str, Tensor]) -> dict[str, object]:
    """Pair i of n turns by base^(-i / n) for each position, so by an angle of at most 1 at position 1."""
    _require(
        name, config.positional_embedding_type == "rotary", "turns queries and keys in a model that adds positions"
    )
    if "cos" in name.rpartition(".")[2]:  # small angles are lost in a cosine; the sine beside it shows them
        return {}
    shown: dict[str, object] = {}
    row = table.flatten() if table.squeeze().dim() < 2 and "freq" in name else table.flatten(0, -2)[1]
    speeds = (row.angle() if row.is_complex() else row.double().asin() if "sin" in name else row).double()
    for is_adjacent, (one, other) in {True: (speeds[::2], speeds[1::2]), False: speeds.tensor_split(2)}.items():
        if torch.equal(one, other):  # the table has a column for each coordinate, and not for each pair
            shown, speeds = {"rotary_adjacent_pairs": is_adjacent} if len(one) > 1 else {}, one
            break
    pairs, d_head = len(speeds), weights["blocks.0.attn.W_Q"].shape[2]
    shown |= {} if 2 * pairs == (config.rotary_dim or d_head) else {"rotary_dim": 2 * pairs}
    step = machine_epsilon(table.dtype)

    def fits(base: float) -> bool:
        return torch.allclose(speeds, base ** -(torch.arange(pairs).double() / pairs), min(SPEED_STEPS * step, 0.02), 0)

    if not fits(config.rotary_base):
        base = float(f"{float(speeds[-1].abs() ** (-pairs / max(pairs - 1, 1))):.{BASE_DIGITS}g}")
        _require(name, fits(base), "holds scaled rotary positions")
        shown["rotary_base"] = base
    return shown
