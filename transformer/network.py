"""The forward pass, in three parts: embed, blocks, unembed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cachestate.transformer.block import Affine, Block, Cache, Norm, affine, run_blocks
from cachestate.transformer.config import Config
from cachestate.transformer.shapes import count_blocks


@dataclass(frozen=True)
class Network:
    """A model's tensors, dense and of one type on one device. It knows tokens only by their ids."""

    config: Config
    tokens: Tensor  # [token, d_model], in the type in which it was stored: it can be large, and few rows are used
    positions: Tensor | None  # [position, d_model]
    blocks: tuple[Block, ...]
    norm: Norm
    output: Affine  # stored like `tokens` until `reading` picks its columns
    dtype: torch.dtype

    @staticmethod
    def from_weights(
        config: Config, weights: Mapping[str, Tensor], dtype: torch.dtype = torch.float64, device: str = "cpu"
    ) -> Network:
        def part(prefix: str) -> dict[str, Tensor]:
            names = [name for name in weights if name.startswith(prefix)]
            return {name.removeprefix(prefix): weights[name].to(device, dtype).to_dense() for name in names}

        blocks = tuple(Block.from_weights(config, part(f"blocks.{n}.")) for n in range(count_blocks(weights)))
        final = {f"ln.{name}": tensor for name, tensor in part("ln_final.").items()}
        outer = {name: weights[name].to(device).to_dense() for name in weights if name.startswith(("embed", "unembed"))}
        norm, output = Norm.from_weights(config, final, "ln"), affine(outer, "unembed.W_U")
        return Network(config, outer["embed.W_E"], part("pos_embed.").get("W_pos"), blocks, norm, output, dtype)

    @property
    def device(self) -> torch.device:
        return self.tokens.device

    @property
    def floats_per_token(self) -> int:
        """About how many activations a token needs at once, its keys and values included."""
        widths = [len(block.key.bias) + len(block.value.bias) for block in self.blocks]
        working = [3 * len(block.up.bias) + 4 * len(block.query.bias) for block in self.blocks]
        return sum(widths) + max(working, default=0) + 6 * self.tokens.shape[1] + 3 * len(self.output.bias)

    def reading(self, outputs: Sequence[int]) -> Network:
        """The same network with only these outputs."""
        columns = list(outputs)
        weight, bias = self.output.weight[:, columns], self.output.bias[columns]
        return replace(self, output=Affine(weight.to(self.dtype), bias.to(self.dtype)))

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self.tokens[tokens].to(self.dtype)
        return x if self.positions is None else x + self.positions[positions]

    def unembed(self, x: Tensor) -> Tensor:
        return Affine(self.output.weight.to(self.dtype), self.output.bias.to(self.dtype))(self.norm(x))

    def run(
        self, tokens: Tensor, past: Cache | None = None, residuals: list[Tensor] | None = None
    ) -> tuple[Tensor, Cache]:
        """The last residual vectors [batch, position, d_model] of tokens that follow `past`, and the longer cache."""
        start = 0 if past is None else past.length
        x = self.embed(tokens, torch.arange(start, start + tokens.shape[1], device=self.device))
        if residuals is not None:
            residuals.append(x)
        return run_blocks(self.blocks, x, past, residuals=residuals)

    def __call__(self, tokens: Tensor) -> Tensor:
        """Logits [batch, position, output]."""
        return self.unembed(self.run(tokens)[0])
