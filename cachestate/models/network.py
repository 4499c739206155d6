"""The plain forward pass of a transformer in torch: embedding, blocks and unembedding.

Faster implementations elsewhere in cachestate are checked against this one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.models.block import HEAD_ACTIVATIONS, NO_NORM, Affine, Block, Cache, Norm, affine, run_blocks
from cachestate.models.config import UNLIMITED_POSITIONS, Config
from cachestate.models.shapes import count_blocks

LONG_INPUT = 64  # tokens; past this, it pays to run only the last query in the last block, if only it is needed
SINUSOID_BASE = 10_000.0  # as in "Attention is all you need"


@dataclass(frozen=True)
class Network:
    """A transformer as dense tensors on one device, computing in `dtype`. It knows tokens only by their ids."""

    config: Config
    # [token, d_model] The token embeddings. They keep the checkpoint's float type, and a row is cast when it is used.
    # In the methods, the arguments `tokens` and `positions` are indices into this table and the next.
    tokens: Tensor
    positions: Tensor | None  # [position, d_model] embeddings; None for rotary and ALiBi, which act inside attention
    blocks: tuple[Block, ...]
    norm: Norm  # after the last block
    output: Affine  # the unembedding, also in the checkpoint's float type until `with_outputs` selects its columns
    dtype: torch.dtype
    embedding_norm: Norm = NO_NORM
    head: Affine | None = None  # a classifier's hidden layer, between the final norm and the unembedding

    @staticmethod
    def from_weights(
        config: Config, weights: Mapping[str, Tensor], dtype: torch.dtype = torch.float64, device: str = "cpu"
    ) -> Network:
        """Build the network from a config and dense or sparse weights, which have TransformerLens's names."""

        def part(prefix: str) -> dict[str, Tensor]:
            names = [name for name in weights if name.startswith(prefix)]
            return {name.removeprefix(prefix): weights[name].to(device, dtype).to_dense() for name in names}

        def norm(name: str, is_present: bool) -> Norm:
            tensors = {f"ln.{kind}": tensor for kind, tensor in part(f"{name}.").items()}
            return Norm.from_weights(config, tensors, "ln") if is_present else NO_NORM

        outer = {name: weights[name].to(device).to_dense() for name in weights if name.startswith(("embed", "unembed"))}
        tokens = outer["embed.W_E"]
        return Network(
            config=config,
            tokens=tokens,
            positions=part("pos_embed.").get("W_pos", _fixed_positions(config, tokens[:1].to(dtype))),
            blocks=tuple(Block.from_weights(config, part(f"blocks.{n}."), n) for n in range(count_blocks(weights))),
            norm=norm("ln_final", config.final_norm),
            output=affine(outer, "unembed.W_U"),
            dtype=dtype,
            embedding_norm=norm("ln_embed", config.embedding_norm),
            head=affine(part("head."), "W_in") if config.head_act_fn else None,
        )

    @property
    def device(self) -> torch.device:
        """The device that holds the weights."""
        return self.tokens.device

    @property
    def maps(self) -> list[Affine]:
        """All of the network's affine maps."""
        maps = [self.output, self.head]
        for block in self.blocks:
            maps += [block.query, block.key, block.value, block.out, block.up, block.down, block.gate]
        return [affine for affine in maps if affine is not None]

    @property
    def floats_per_token(self) -> int:
        """An estimate of how many activations a token needs at once, including its keys and values."""
        # All blocks' keys and values are kept, but only one block at a time has its MLP (`up`) and attention at work.
        # The factors allow for temporary copies.
        widths = [len(block.key.bias) + len(block.value.bias) for block in self.blocks]
        working = [3 * len(block.up.bias) + 4 * len(block.query.bias) for block in self.blocks]
        return sum(widths) + max(working, default=0) + 6 * self.tokens.shape[1] + 3 * len(self.output.bias)

    def with_outputs(self, outputs: Sequence[int]) -> Network:
        """Return the same network with only these outputs, selected as by `select_outputs`."""
        weight, bias = self.output.weight, self.output.bias
        if len(bias) == 1 or list(outputs) != list(range(len(bias))):
            weight, bias = select_outputs(weight, outputs), select_outputs(bias, outputs)
        return replace(self, output=Affine(weight.to(self.dtype), bias.to(self.dtype)))

    def to(self, dtype: torch.dtype) -> Network:
        """Return the network computing in another float type. The large token and position tables are not cast."""
        parts = ("blocks", "norm", "output", "embedding_norm", "head")
        return replace(self, dtype=dtype, **{name: _cast(getattr(self, name), dtype) for name in parts})

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Return the first residual vectors [..., d_model] of token ids at the given positions."""
        x = F.embedding(tokens, self.tokens).to(self.dtype)  # unlike indexing, it sums its gradient in a fixed order
        return self.embedding_norm(x if self.positions is None else x + self.positions[positions].to(self.dtype))

    def unembed(self, x: Tensor) -> Tensor:
        """Return the logits [..., output] of the last block's residual vectors [..., d_model]."""
        return self._classify(self.norm(x))

    def _classify(self, x: Tensor) -> Tensor:
        """Apply the classification head, if there is one, and the unembedding."""
        if self.head is not None:
            x = HEAD_ACTIVATIONS[str(self.config.head_act_fn)](self.head(x))
        return Affine(self.output.weight.to(self.dtype), self.output.bias.to(self.dtype))(x)

    def pooled_logits(self, tokens: Tensor, read_at: str, pad_token: int | None) -> Tensor:
        """Return the logits [batch, output] of whole inputs [batch, position], pooled as by `pool_positions`.

        A mean over positions is taken after the final norm and before the classification head.
        """
        if read_at == "last" and pad_token is None and tokens.shape[1] > LONG_INPUT and self.blocks:
            return self.unembed(self._last_residual(tokens))
        return self.read_out(self.run(tokens)[0], tokens, read_at, pad_token)

    def read_out(self, x: Tensor, tokens: Tensor, read_at: str, pad_token: int | None) -> Tensor:
        """Return the pooled logits [batch, output], given the last block's output `x` [batch, position, d_model]."""
        if read_at == "mean":
            return self._classify(self.norm(x).mean(1))
        return self.unembed(pool_positions(x, tokens, read_at, pad_token))

    def _last_residual(self, tokens: Tensor) -> Tensor:
        """Return the last token's final residual vector [batch, d_model], with only its query in the last block."""
        positions, last = torch.arange(tokens.shape[1], device=self.device), self.blocks[-1]
        x = self.embed(tokens, positions)
        x = run_blocks(self.blocks[:-1], x)[0] if len(self.blocks) > 1 else x
        q, k, v = last.project(x, positions)
        mask = last.mask(torch.ones_like(positions, dtype=torch.bool)[None], positions[-1:], positions)
        return last.finish(x[:, -1:], last.attend(q[:, :, -1:], k, v, mask))[:, 0]

    def run(
        self, tokens: Tensor, past: Cache | None = None, residuals: list[Tensor] | None = None
    ) -> tuple[Tensor, Cache]:
        """Run tokens [batch, position] that follow `past` through the embedding and the blocks.

        Return the last residual vectors [batch, position, d_model] and the extended cache. If `residuals` is given, the
        embedding and the output of each block are appended to it.
        """
        start = 0 if past is None else past.length
        x = self.embed(tokens, torch.arange(start, start + tokens.shape[1], device=self.device))
        if residuals is not None:
            residuals.append(x)
        return run_blocks(self.blocks, x, past, residuals=residuals)

    def __call__(self, tokens: Tensor) -> Tensor:
        """Return the logits [batch, position, output] of token ids [batch, position]."""
        return self.unembed(self.run(tokens)[0])


def pool_positions(values: Tensor, tokens: Tensor, read_at: str, pad_token: int | None) -> Tensor:
    """Pool `values` [batch, position, size] over positions, into [batch, size].

    `read_at` is "first", "mean" or "last". "last" takes the last position at which `tokens` is not `pad_token`.
    """
    if read_at == "mean":
        return values.mean(1)
    if read_at == "first" or pad_token is None:
        return values[:, 0 if read_at == "first" else -1]
    indices = torch.arange(tokens.shape[1], device=tokens.device) * (tokens != pad_token)
    return values[torch.arange(len(values), device=tokens.device), indices.amax(1)]


def select_outputs(values: Tensor, outputs: Sequence[int]) -> Tensor:
    """Select outputs along the last axis.

    If there is only one output, a second that is always 0 is appended first. Comparing the two then gives the sign of
    the first.
    """
    if values.shape[-1] == 1:
        values = torch.cat([values, torch.zeros_like(values)], -1)
    return values[..., list(outputs)]


def _cast(part: Any, dtype: torch.dtype) -> Any:
    """Cast every tensor in a block, map, norm or tuple of them."""
    if isinstance(part, Tensor):
        return part.to(dtype)
    if isinstance(part, tuple):
        return tuple(_cast(inner, dtype) for inner in part)
    if isinstance(part, Block | Affine | Norm):
        return replace(part, **{name: _cast(inner, dtype) for name, inner in vars(part).items()})
    return part


def _fixed_positions(config: Config, like: Tensor) -> Tensor | None:
    """Return the position table [position, d_model] if it is fixed (sinusoidal or zero), and otherwise None.

    `like` [1, d_model] gives its width, type and device.
    """
    if config.positional_embedding_type == "none":
        return torch.zeros_like(like).expand(config.n_ctx or UNLIMITED_POSITIONS, -1)
    if config.positional_embedding_type != "sinusoidal":
        return None
    coordinate = torch.arange(like.shape[1], dtype=torch.float64)
    frequency = SINUSOID_BASE ** -((coordinate - coordinate % 2) / len(coordinate))
    angle = torch.arange(config.n_ctx or 0)[:, None] * frequency
    return torch.where(coordinate % 2 == 0, angle.sin(), angle.cos()).to(like)
