"""The forward pass of transformer blocks, and the key-value cache that it reads and extends.

Weights have TransformerLens's names. Vectors multiply matrices from the left, as in `x @ weight`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.models.config import Config

_gelu_tanh = partial(F.gelu, approximate="tanh")
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": _gelu_tanh,
    "gelu_fast": _gelu_tanh,
    "gelu_pytorch_tanh": _gelu_tanh,
    "silu": F.silu,
}
HEAD_ACTIVATIONS = ACTIVATIONS | {"tanh": torch.tanh}  # for the hidden layer of a classifier on top of the blocks

# On a GPU, torch's norms give each row a whole thread block. For many narrow rows, elementwise operations are faster.
NARROW_WIDTH, MANY_ROWS = 64, 100_000
MAX_MASK = 2**21  # pairs of a query and a key in one pass, which take 16 MB for each head with ALiBi


@dataclass(frozen=True)
class Cache:
    """The keys and values of a batch of prefixes of one length, for each block."""

    keys: tuple[Tensor, ...]  # [block][prefix, kv_head, position, d_head], with rotary positions applied
    values: tuple[Tensor, ...]  # [block][prefix, kv_head, position, d_head]
    length: int  # the number of positions, including any fixed tokens such as <bos>
    # [block][kv_head, position] True where a head has no key and value. That happens only when `swap_cache` (activation
    # patching) mixes heads from prefixes of different lengths. None means that nothing is missing.
    missing: tuple[Tensor, ...] | None = None

    def map(self, change: Callable[[Tensor], Tensor], length: int | None = None) -> Cache:
        """Return a cache with `change` applied to every tensor, and with a new length if one is given."""
        keys, values = tuple(map(change, self.keys)), tuple(map(change, self.values))
        return Cache(keys, values, self.length if length is None else length, self.missing)

    def of_rows(self, rows: Tensor) -> Cache:
        """Return the cache of the prefixes with those indices."""
        return self.map(lambda tensor: tensor[rows])


@dataclass(frozen=True)
class Affine:
    """The map x -> x @ weight + bias."""

    weight: Tensor  # [in, out]
    bias: Tensor  # [out]

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.T, self.bias)


@dataclass(frozen=True)
class Norm:
    """A LayerNorm or an RMSNorm. `kind` is the config's `normalization_type`, and None gives the identity."""

    kind: str | None
    weight: Tensor | None
    bias: Tensor | None
    eps: float

    @staticmethod
    def from_weights(config: Config, weights: Mapping[str, Tensor], name: str) -> Norm:
        """Return the norm whose scale and bias, if it has any, are the weights `{name}.w` and `{name}.b`."""
        return Norm(config.normalization_type, weights.get(f"{name}.w"), weights.get(f"{name}.b"), config.eps)

    def __call__(self, x: Tensor) -> Tensor:
        if self.kind is None:
            return x
        if x.is_cuda and x.shape[-1] <= NARROW_WIDTH and x.shape[:-1].numel() >= MANY_ROWS:
            return self._in_steps(x)
        if self.kind.startswith("RMS"):
            return F.rms_norm(x, x.shape[-1:], self.weight, self.eps)
        return F.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps)

    def _in_steps(self, x: Tensor) -> Tensor:
        """Compute the norm with elementwise operations and means, instead of torch's fused kernel."""
        is_centred = not str(self.kind).startswith("RMS")
        x = x - x.mean(-1, keepdim=True) if is_centred else x
        x = x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        x = x if self.weight is None else x * self.weight
        return x + self.bias if is_centred and self.bias is not None else x


NO_NORM = Norm(None, None, None, 0.0)


def affine(weights: Mapping[str, Tensor], name: str) -> Affine:
    """Return the affine map of a weight such as `attn.W_Q`, with its heads concatenated. A missing bias is zero."""
    weight, bias = weights[name], weights.get(name.replace("W_", "b_"))
    if weight.dim() == 3:
        weight = weight.flatten(0, 1) if name.endswith("O") else weight.transpose(0, 1).flatten(1)
    return Affine(weight, weight.new_zeros(weight.shape[1]) if bias is None else bias.flatten())


@dataclass(frozen=True)
class Block:
    """One transformer block: attention and an MLP, each with a norm and a residual connection.

    A block without an MLP is stored as having an MLP with no neurons. With `config.post_norm`, each norm follows its
    residual addition. With `config.parallel_attn_mlp`, the MLP reads the block's input, as attention does.
    """

    config: Config
    heads: int
    kv_heads: int  # the number of key and value heads, which groups of query heads may share
    norm1: Norm
    query: Affine
    key: Affine
    value: Affine
    out: Affine  # W_O
    norm2: Norm
    up: Affine  # from the residual stream to the MLP's neurons
    gate: Affine | None  # in a gated MLP, the map whose activation multiplies `up`
    down: Affine  # from the neurons back to the residual stream
    window: int | None = None  # the size of a sliding attention window, including the query's position

    @staticmethod
    def from_weights(config: Config, weights: Mapping[str, Tensor], number: int) -> Block:
        """Return the block with that number, from its tensors named without the `blocks.N.` prefix."""
        queries, keys = weights["attn.W_Q"], weights["attn.W_K"]
        width = queries.shape[1]
        has_mlp = "mlp.W_in" in weights
        weights = {"mlp.W_in": queries.new_zeros(width, 0), "mlp.W_out": queries.new_zeros(0, width), **weights}
        query, key, value, out = (affine(weights, f"attn.W_{part}") for part in "QKVO")
        gate = affine(weights, "mlp.W_gate") if "mlp.W_gate" in weights else None
        norm1, norm2 = (Norm.from_weights(config, weights, name) for name in ("ln1", "ln2"))
        if config.post_norm and not has_mlp:
            norm2 = NO_NORM
        up, down = affine(weights, "mlp.W_in"), affine(weights, "mlp.W_out")
        if gate:
            # As in TransformerLens, b_in is added after the product with the gate, so it is folded into the bias of
            # `down`. A bias that is added before that product is named b_up.
            up, down = Affine(up.weight, weights.get("mlp.b_up", 0 * up.bias)), Affine(down.weight, down(up.bias))
        # `local_blocks` lists the blocks that have a sliding window; None means all.
        window = config.window_size if config.local_blocks is None or number in config.local_blocks else None
        return Block(config, len(queries), len(keys), norm1, query, key, value, out, norm2, up, gate, down, window)

    @property
    def d_head(self) -> int:
        """The size of one head's queries and keys."""
        return len(self.query.bias) // max(self.heads, 1)

    @property
    def slopes(self) -> Tensor:
        """The ALiBi slopes [head]: head h = 1, 2, ... lowers a score by 2^(-8 h / heads) per position of distance."""
        weight = self.query.weight
        return 2 ** (-8 * torch.arange(1, self.heads + 1, dtype=weight.dtype, device=weight.device) / self.heads)

    def project(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, keys and values [batch, head, position, d_head] of x [batch, position, d_model]."""
        x = x if self.config.post_norm else self.norm1(x)
        parts = (self.query, self.heads), (self.key, self.kv_heads), (self.value, self.kv_heads)
        q, k, v = (
            part(x).unflatten(-1, (heads, len(part.bias) // max(heads, 1))).transpose(1, 2) for part, heads in parts
        )
        if self.config.positional_embedding_type == "rotary":
            q, k = self.rotate(q, positions), self.rotate(k, positions)
        return q, k, v

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        """Apply rotary position embeddings to queries or keys [batch, head, position, d_head]."""
        half = (self.d_head if self.config.rotary_dim is None else self.config.rotary_dim) // 2
        frequency = self.config.rotary_base ** -(torch.arange(half, dtype=x.dtype, device=x.device) / half)
        angle = positions[:, None] * frequency
        adjacent = self.config.rotary_adjacent_pairs  # pair coordinate 2i with 2i + 1, and not i with half + i
        a, b = (
            (x[..., 0 : 2 * half : 2], x[..., 1 : 2 * half : 2])
            if adjacent
            else (x[..., :half], x[..., half : 2 * half])
        )
        rotated = torch.stack(
            [a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()], -1 if adjacent else -2
        )
        return torch.cat([rotated.flatten(-2), x[..., 2 * half :]], -1)

    def mask(self, sees: Tensor, queries: Tensor, keys: Tensor) -> Tensor | None:
        """Return the attention mask for queries and keys at the given positions.

        Args:
            sees: [query, key] whether the query may attend to the key, if attention is causal.
            queries: [query] positions.
            keys: [key] positions.

        Returns:
            For ALiBi, a bias [head, query, key] to add to the scores. Otherwise a boolean mask [query, key] of the
                allowed pairs, or None if attention is bidirectional.
        """
        is_causal = self.config.attention_dir == "causal"
        if self.window is not None:
            sees = sees & (queries[:, None] - keys < self.window)
        if self.config.positional_embedding_type != "alibi":
            return sees if is_causal else None
        bias = -self.slopes[:, None, None] * (queries[:, None] - keys).abs()  # [head, query, key]
        return bias.masked_fill(~sees, -torch.inf) if is_causal else bias

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """Return the concatenated outputs of the heads [batch, position, heads * d_head], before `W_O`."""
        if not q.numel():
            return q.new_zeros(q.shape[0], q.shape[2], len(self.out.weight))
        if mask is not None and mask.dim() == 3:  # torch's fused kernel takes a mask of two axes or of four
            mask = mask[None]
        read = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=self.kv_heads != self.heads)
        return read.transpose(1, 2).flatten(2)

    def mlp(self, x: Tensor) -> Tensor:
        """Return the output of the MLP, without its norm or residual connection."""
        activation = ACTIVATIONS[self.config.act_fn]
        return self.down(activation(self.up(x)) if self.gate is None else activation(self.gate(x)) * self.up(x))

    def finish(self, x: Tensor, read: Tensor) -> Tensor:
        """Return the block's output, given its input `x` and the heads' outputs `read`, as `attend` returns them."""
        return self.after_heads(x, self.out(read))

    def after_heads(self, x: Tensor, written: Tensor) -> Tensor:
        """Return the block's output, given its input `x` and what attention adds to the residual stream."""
        middle = x + written
        if self.config.post_norm:
            middle = self.norm1(middle)
            return self.norm2(middle + self.mlp(middle))
        return middle + self.mlp(self.norm2(x if self.config.parallel_attn_mlp else middle))


def run_blocks(
    blocks: Sequence[Block],
    x: Tensor,
    past: Cache | None = None,
    *,
    positions: Tensor | None = None,
    sees: Tensor | None = None,
    residuals: list[Tensor] | None = None,
) -> tuple[Tensor, Cache]:
    """Run new tokens through the blocks, after the tokens in `past`.

    Args:
        blocks: The blocks, in order.
        x: [batch, new, d_model] the residual vectors of the new tokens.
        past: The cache of earlier tokens, to which every new token may attend.
        positions: [new] the positions of the new tokens. By default they are consecutive.
        sees: [new, new] whether one new token may attend to another. By default it is the causal mask. Together with
            `positions` it lets the new tokens form a tree of continuations, in which each sees only its ancestors.
        residuals: A list to which the output of each block is appended.

    Returns:
        The last block's output [batch, new, d_model], and the cache extended by the new tokens.
    """
    before, new = 0 if past is None else past.length, x.shape[1]
    piece = max(MAX_MASK // (before + new + 1), 1)
    if (
        new > piece
        and positions is sees is residuals is None
        and all(b.config.attention_dir == "causal" for b in blocks)
    ):
        outputs = []  # a long input is run in pieces, so that memory grows only linearly with its length
        for part in x.split(piece, 1):
            output, past = run_blocks(blocks, part, past)
            outputs.append(output)
        assert past is not None
        return torch.cat(outputs, 1), past
    if positions is None:
        positions = torch.arange(before, before + new, device=x.device)
    if sees is None:
        sees = torch.ones(new, new, dtype=torch.bool, device=x.device).tril()
    sees = torch.cat([sees.new_ones(new, before), sees], 1)
    all_positions = torch.cat([torch.arange(before, device=x.device), positions])
    keys, values = [], []
    missing = tuple(F.pad(part, (0, new)) for part in past.missing) if past and past.missing else None
    for number, block in enumerate(blocks):
        q, k, v = block.project(x, positions)
        if past is not None and before:
            k, v = torch.cat([past.keys[number], k], 2), torch.cat([past.values[number], v], 2)
        mask = block.mask(sees, positions, all_positions)
        if missing and mask is not None:
            hidden = missing[number].repeat_interleave(block.heads // max(block.kv_heads, 1), 0)[:, None]
            mask = mask & ~hidden if mask.dtype == torch.bool else mask.masked_fill(hidden, -torch.inf)
        x = block.finish(x, block.attend(q, k, v, mask))
        keys.append(k)
        values.append(v)
        if residuals is not None:
            residuals.append(x)
    return x, Cache(tuple(keys), tuple(values), before + new, missing)
