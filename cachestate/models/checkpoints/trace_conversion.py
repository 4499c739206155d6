"""Converting a hand-written module into cachestate's config and weights, from a trace of its forward pass.

The layers' names do not matter. The *steps* of a pass are written as letters (N for a norm, A for the linear maps that
feed attention, L for any other linear map), and matched against the usual patterns of a transformer block. What happens
between the steps, such as the activation or the positional encoding, is found by trying each usual choice on the
recorded vectors and keeping the one with the least error. The results are only proposals: the caller must check their
logits against the module's.

A step records its `input` and its outputs. A `LinearMaps` step is one or more maps (`parts`) of the same input, and
`joint` is their concatenation. The weights are collected in a `Conversion`, under TransformerLens's names. The
*config* is cachestate's description of the architecture.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations, product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cachestate.models.black_box import first_embedding
from cachestate.models.block import ACTIVATIONS, HEAD_ACTIVATIONS, Affine, Block
from cachestate.models.caller import Caller
from cachestate.models.checkpoints.conversion import Conversion
from cachestate.models.checkpoints.settings import ROTARY_BASE_KEYS, Settings, first_of
from cachestate.models.checkpoints.small_gpts import RMS_NORM_EPS
from cachestate.models.checkpoints.trace import LinearMaps, NormStep, Step, trace
from cachestate.models.config import Config

# The length of the traced word, which is enough to tell positional encodings apart. The trace treats any 11 x 11
# softmax as attention, which is safe because few models have 11 outputs.
TRACED_TOKENS = 11
# Pre-norm, post-norm and no norm, first with an MLP and then without.
BLOCK_PATTERNS = "NALNLL", "ALNLLN", "ALLL", "NAL", "ALN", "AL"
TRIED_ACTIVATIONS = "relu", "gelu", "gelu_new", "silu"

Proposal = tuple[dict[str, Any], dict[str, Tensor]]  # config and weights


@dataclass(frozen=True)
class TraceTarget:
    """A module to trace, with what is known about its input."""

    module: nn.Module
    caller: Caller  # calls the module on numpy token ids
    tokens: int  # the size of the vocabulary
    unpadded_tokens: tuple[int, ...]  # all tokens except padding, which the module may mask
    positions: int  # the number of positions to convert
    settings: Settings  # hyperparameters under the module's own names, from its attributes or from the user

    def steps(self) -> list[Step]:
        """Return the steps of a forward pass on one short word."""
        ids = np.resize(self.unpadded_tokens[::-1], min(TRACED_TOKENS, self.positions))
        return trace(self.module, self.caller, ids[None])

    def tables(self, step: int) -> tuple[Tensor, Tensor | None]:
        """Return the token and position embeddings whose sum is the input of the step with that index.

        The position embedding is None if the input does not depend on the position.
        """
        last = self.unpadded_tokens[-1]
        by_token = trace(self.module, self.caller, np.arange(self.tokens)[:, None], step + 1)[step].input
        by_position = trace(self.module, self.caller, np.full((1, self.positions), last), step + 1)[step].input
        if (by_position == by_position[0]).all():
            return by_token, None
        return by_token, by_position - by_position[0]


def proposals(target: TraceTarget, steps: Sequence[Step]) -> Iterator[Proposal]:
    """Yield a config and weights for each block pattern that the steps match.

    Around the blocks there may be norms, linear maps that belong to the embedding, and up to two that give the logits.
    Several patterns may match: the steps of BERT, which is post-norm, are also those of a pre-norm model with a final
    norm.
    """
    letters = "".join(step.letter for step in steps)
    for block in BLOCK_PATTERNS:
        norm = "N?" if "N" in block else ""
        if match := re.fullmatch(rf"L*({norm})((?:{block})+)({norm})(L{{0,2}})", letters):
            first_norm, stack, last_norm, head = (steps[slice(*match.span(group))] for group in (1, 2, 3, 4))
            blocks = [stack[first : first + len(block)] for first in range(0, len(stack), len(block))]
            try:
                assembly = _Assembly(target, *target.tables(match.start(1)))
                assembly.put_blocks(blocks, post_norm=block.endswith("N"))
                assembly.put_ends(first_norm, last_norm, head)
            except (RuntimeError, ValueError, IndexError):  # the sizes do not fit, or other words take other steps
                continue
            yield assembly.config, assembly.conversion.weights


class _Assembly:
    """Collects the config and the weights of one proposal."""

    def __init__(self, target: TraceTarget, tokens: Tensor, positions: Tensor | None) -> None:
        self.target = target
        self.conversion = Conversion({})
        self.conversion.weights |= {"embed.W_E": tokens} | ({} if positions is None else {"pos_embed.W_pos": positions})
        self.config: dict[str, Any] = {}

    def put_blocks(self, blocks: Sequence[Sequence[Step]], post_norm: bool) -> None:
        """Store the weights of all blocks. The choices that they share are inferred from the first."""
        maps = [[step for step in block if isinstance(step, LinearMaps)] for block in blocks]
        heads = _best_heads(maps[0][0], maps[0][1], self.position_choices())
        mlp = _best_mlp(*maps[0][2:]) if maps[0][2:] else None
        self.config |= heads.config(maps[0][0]) | {"post_norm": post_norm} | (mlp.config if mlp else {})
        for number, (block, (qkv, out, *rest)) in enumerate(zip(blocks, maps)):
            heads.put(self.conversion, f"blocks.{number}.", qkv, out)
            if mlp is not None:
                mlp.put(self.conversion, f"blocks.{number}.", *rest)
            for index, step in enumerate(step for step in block if isinstance(step, NormStep)):
                self.put_norm(f"blocks.{number}.ln{index + 1}", step)

    def position_choices(self) -> list[dict[str, Any]]:
        """Return the config entries of each positional encoding to try."""
        if "pos_embed.W_pos" in self.conversion.weights:  # learned embeddings, which are the default
            return [{}]
        base = first_of(self.target.settings, ROTARY_BASE_KEYS, 10_000)
        rotary = {"positional_embedding_type": "rotary", "rotary_base": base}
        others = [{"positional_embedding_type": kind} for kind in ("none", "alibi")]
        return [*others, rotary, rotary | {"rotary_adjacent_pairs": True}]

    def put_norm(self, name: str, step: NormStep) -> None:
        """Store a norm's weights. The first norm decides the kind and the epsilon for all."""
        width = step.input.shape[1]
        parameters = [tensor.detach().cpu().flatten() for tensor in step.module.parameters()]
        scale, shift = (
            parameters[0] if parameters else torch.ones(width),
            parameters[1] if parameters[1:] else torch.zeros(width),
        )
        stated = first_of(vars(step.module), ("eps", "variance_epsilon", "epsilon"))
        kinds: dict[str, Any] = {"LN": F.layer_norm, "RMS": F.rms_norm}

        def error(choice: tuple[str, float]) -> float:
            return _gap(kinds[choice[0]](step.input, [width], eps=choice[1]) * scale + shift, step.output)

        if "eps" not in self.config:
            kind, eps = min(product(kinds, [1e-5, 1e-6, RMS_NORM_EPS] if stated is None else [stated]), key=error)
            self.config |= {"normalization_type": kind, "eps": eps}
        self.conversion.weights |= {f"{name}.w": scale} | (
            {f"{name}.b": shift} if self.config["normalization_type"] == "LN" else {}
        )

    def put_ends(self, first_norm: Sequence[Any], last_norm: Sequence[Any], head: Sequence[Any]) -> None:
        """Store the steps outside the blocks: the embedding's norm, the final norm, and the output layers `head`."""
        for name, steps in ("ln_embed", first_norm), ("ln_final", last_norm):
            for step in steps:
                self.put_norm(name, step)
        # A model without any norm has no "eps", and keeps the default of "final_norm", which then has no effect.
        self.config |= {"embedding_norm": bool(first_norm), "final_norm": bool(last_norm) or "eps" not in self.config}
        if len(head) == 2:
            self.conversion.put("head.W_in", head[0].joint.weight, head[0].joint.bias)
            errors = {
                n: _gap(HEAD_ACTIVATIONS[n](head[0].outputs[0]), head[1].input) for n in (*TRIED_ACTIVATIONS, "tanh")
            }
            self.config["head_act_fn"] = min(errors, key=errors.__getitem__)
        if head:
            self.conversion.put("unembed.W_U", head[-1].joint.weight, head[-1].joint.bias)
        elif (table := first_embedding(self.target.module)) is not None:  # the unembedding is tied
            self.conversion.weights["unembed.W_U"] = table.weight.detach().cpu().T


@dataclass(frozen=True)
class _Heads:
    """One way in which attention may use the outputs of the linear maps that feed it."""

    by_head: bool  # whether the columns are ordered as [head, QKV, d_head], rather than [QKV, head, d_head]
    order: tuple[int, ...]  # the indices of query, key and value on the QKV axis
    divisor: str  # scores are divided by the square root of "d_head", of "d_model", or of "1"
    options: dict[str, Any]  # `Config` entries for the positional encoding and the direction of attention

    def split(self, qkv: LinearMaps) -> list[Affine]:
        """Return the query, key and value projections. `qkv.heads` is the number of attention heads."""
        joint = qkv.joint
        if self.by_head:
            weight, bias = (part.unflatten(-1, (qkv.heads, 3, -1)) for part in (joint.weight, joint.bias))
            three = [Affine(weight[:, :, index].flatten(1), bias[:, index].flatten()) for index in range(3)]
        elif len(qkv.parts) == 3:
            three = qkv.parts
        else:
            three = list(map(Affine, joint.weight.tensor_split(3, 1), joint.bias.tensor_split(3)))
        return [three[index] for index in self.order]

    def config(self, qkv: LinearMaps) -> dict[str, Any]:
        query, key, _ = self.split(qkv)
        kv_heads = qkv.heads * len(key.bias) // len(query.bias)
        return self.options | {"n_key_value_heads": kv_heads if kv_heads != qkv.heads else None}

    def put(self, conversion: Conversion, block: str, qkv: LinearMaps, out: LinearMaps) -> None:
        """Store the attention weights under the prefix `block`. An unusual scale of the scores is folded into W_Q."""
        query, key, value = self.split(qkv)
        d_head = len(query.bias) // qkv.heads
        if (square := {"d_head": d_head, "d_model": len(query.weight), "1": 1}[self.divisor]) != d_head:
            gain = math.sqrt(d_head / square)
            query = Affine(query.weight.double() * gain, query.bias.double() * gain)
        kv_heads = len(key.bias) // max(d_head, 1)
        for name, part, heads in ("Q", query, qkv.heads), ("K", key, kv_heads), ("V", value, kv_heads):
            conversion.put_heads(f"{block}attn.W_{name}", part.weight, part.bias, heads)
        conversion.put_out(f"{block}attn.W_O", out.joint.weight, out.joint.bias, qkv.heads)

    def error(self, qkv: LinearMaps, out: LinearMaps) -> float:
        """Return the largest difference between attention with this choice and the recorded output."""
        conversion, x = Conversion({}), qkv.input[None]
        positions = torch.arange(x.shape[1])
        try:
            self.put(conversion, "", qkv, out)
            block = Block.from_weights(
                Config(**self.options), {n: t.double() for n, t in conversion.weights.items()}, 0
            )
            mask = block.mask(positions <= positions[:, None], positions, positions)
            return _gap(block.out(block.attend(*block.project(x, positions), mask))[0], out.outputs[0])
        except (RuntimeError, ValueError):  # the sizes do not fit this choice
            return math.inf


def _best_heads(qkv: LinearMaps, out: LinearMaps, position_choices: list[dict[str, Any]]) -> _Heads:
    """Return the form of attention with the least error. The first wins a tie, so usual ones are listed first."""
    options = [
        encoding | {"attention_dir": direction}
        for encoding in position_choices
        for direction in ("causal", "bidirectional")
    ]
    choices = product((False, True), permutations(range(3)), ("d_head", "d_model", "1"), options)
    return min((_Heads(*choice) for choice in choices), key=lambda heads: heads.error(qkv, out))


@dataclass(frozen=True)
class _Mlp:
    """One choice of an MLP's activation and gating."""

    activation: str
    gate: int | None  # in a gated MLP, which half of the hidden columns (0 or 1) is the gate; otherwise None

    @property
    def config(self) -> dict[str, Any]:
        return {"act_fn": self.activation, "gated_mlp": self.gate is not None}

    def error(self, up: LinearMaps, down: LinearMaps) -> float:
        """Return the largest difference between this choice's hidden layer and the recorded one."""
        hidden, activation = torch.cat(up.outputs, 1), ACTIVATIONS[self.activation]
        if self.gate is None:
            return _gap(activation(hidden), down.input)
        halves = hidden.tensor_split(2, 1)
        return _gap(activation(halves[self.gate]) * halves[1 - self.gate], down.input)

    def put(self, conversion: Conversion, block: str, up: LinearMaps, down: LinearMaps) -> None:
        conversion.put(f"{block}mlp.W_out", down.joint.weight, down.joint.bias)
        if self.gate is None:
            conversion.put(f"{block}mlp.W_in", up.joint.weight, up.joint.bias)
            return
        weights, biases = up.joint.weight.tensor_split(2, 1), up.joint.bias.tensor_split(2)
        conversion.put(f"{block}mlp.W_gate", weights[self.gate], biases[self.gate])
        conversion.weights |= {f"{block}mlp.W_in": weights[1 - self.gate], f"{block}mlp.b_up": biases[1 - self.gate]}


def _best_mlp(up: LinearMaps, down: LinearMaps) -> _Mlp:
    gates = [0, 1] if len(up.joint.bias) == 2 * down.input.shape[1] else [None]
    return min((_Mlp(*choice) for choice in product(TRIED_ACTIVATIONS, gates)), key=lambda mlp: mlp.error(up, down))


def _gap(ours: Tensor, theirs: Tensor) -> float:
    """Return the largest absolute difference, which is infinite if the shapes differ or there is a NaN."""
    return float((ours - theirs).abs().max().nan_to_num(math.inf)) if ours.shape == theirs.shape else math.inf
