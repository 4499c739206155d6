"""Converting a hand-written module by what its forward pass does, whatever its layers are called.

The steps of one pass are spelt as letters (N a norm, A the maps that feed attention, L any other linear map), and
matched against the usual orders of a block. What happens between the steps is found by trying each usual choice on
the recorded vectors. All this only proposes: a conversion is believed once its logits are the module's.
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
from cachestate.models.checkpoints.layers import Conversion
from cachestate.models.checkpoints.settings import ROTARY_BASE, Settings, first_of
from cachestate.models.checkpoints.small_gpts import RMS_NORM_EPS
from cachestate.models.checkpoints.trace import Maps, Normed, Step, trace
from cachestate.models.config import Config

TRACED_TOKENS = 11  # enough to show how positions act, and seldom a number of outputs, which a softmax may also span
BLOCKS = "NALNLL", "ALNLLN", "ALLL", "NAL", "ALN", "AL"  # pre-norm, post-norm and bare; with an MLP, and without
TRIED_ACTIVATIONS = "relu", "gelu", "gelu_new", "silu"

Proposal = tuple[dict[str, Any], dict[str, Tensor]]  # config and weights


@dataclass(frozen=True)
class Watched:
    module: nn.Module
    caller: Caller
    tokens: int
    plain: tuple[int, ...]  # the tokens that are not padding, which the module may mask
    positions: int  # as many as are to be converted
    settings: Settings

    def steps(self) -> list[Step]:
        ids = np.resize(self.plain[::-1], min(TRACED_TOKENS, self.positions))
        return trace(self.module, self.caller, ids[None])

    def tables(self, step: int) -> tuple[Tensor, Tensor | None]:
        """The tokens' and the positions' vectors, whose sum enters that step. None if positions add nothing."""
        last = self.plain[-1]
        by_token = trace(self.module, self.caller, np.arange(self.tokens)[:, None], step + 1)[step].input
        by_position = trace(self.module, self.caller, np.full((1, self.positions), last), step + 1)[step].input
        if (by_position == by_position[0]).all():
            return by_token, None
        return by_token, by_position - by_position[0]


def proposals(watched: Watched, steps: Sequence[Step]) -> Iterator[Proposal]:
    """One for each way to read the steps: BERT's order is also that of a pre-norm model with a last norm."""
    letters = "".join(step.letter for step in steps)
    for block in BLOCKS:
        norm = "N?" if "N" in block else ""
        if found := re.fullmatch(rf"L*({norm})((?:{block})+)({norm})(L{{0,2}})", letters):
            first_norm, stack, last_norm, head = (steps[slice(*found.span(group))] for group in (1, 2, 3, 4))
            blocks = [stack[first : first + len(block)] for first in range(0, len(stack), len(block))]
            try:
                assembly = _Assembly(watched, *watched.tables(found.start(1)))
                assembly.put_blocks(blocks, post_norm=block.endswith("N"))
                assembly.put_ends(first_norm, last_norm, head)
            except (RuntimeError, ValueError, IndexError):  # the sizes do not fit, or other words take other steps
                continue
            yield assembly.config, assembly.c.weights


class _Assembly:
    def __init__(self, watched: Watched, tokens: Tensor, positions: Tensor | None) -> None:
        self.watched = watched
        self.c = Conversion({})
        self.c.weights |= {"embed.W_E": tokens} | ({} if positions is None else {"pos_embed.W_pos": positions})
        self.config: dict[str, Any] = {}

    def put_blocks(self, blocks: Sequence[Sequence[Step]], post_norm: bool) -> None:
        """The first block shows the choices that all share."""
        maps = [[step for step in block if isinstance(step, Maps)] for block in blocks]
        heads = _best_heads(maps[0][0], maps[0][1], self.position_choices())
        mlp = _best_mlp(*maps[0][2:]) if maps[0][2:] else None
        self.config |= heads.config(maps[0][0]) | {"post_norm": post_norm} | (mlp.config if mlp else {})
        for number, (block, (feeding, out, *rest)) in enumerate(zip(blocks, maps)):
            heads.put(self.c, f"blocks.{number}.", feeding, out)
            if mlp is not None:
                mlp.put(self.c, f"blocks.{number}.", *rest)
            for place, step in enumerate(step for step in block if isinstance(step, Normed)):
                self.put_norm(f"blocks.{number}.ln{place + 1}", step)

    def position_choices(self) -> list[dict[str, Any]]:
        if "pos_embed.W_pos" in self.c.weights:
            return [{}]
        base = first_of(self.watched.settings, ROTARY_BASE, 10_000)
        rotary = {"positional_embedding_type": "rotary", "rotary_base": base}
        others = [{"positional_embedding_type": kind} for kind in ("none", "alibi")]
        return [*others, rotary, rotary | {"rotary_adjacent_pairs": True}]

    def put_norm(self, name: str, step: Normed) -> None:
        width = step.input.shape[1]
        own = [tensor.detach().cpu().flatten() for tensor in step.module.parameters()]
        scale, shift = own[0] if own else torch.ones(width), own[1] if own[1:] else torch.zeros(width)
        stated = first_of(vars(step.module), ("eps", "variance_epsilon", "epsilon"))
        kinds: dict[str, Any] = {"LN": F.layer_norm, "RMS": F.rms_norm}

        def error(choice: tuple[str, float]) -> float:
            return _gap(kinds[choice[0]](step.input, [width], eps=choice[1]) * scale + shift, step.output)

        if "eps" not in self.config:
            kind, eps = min(product(kinds, [1e-5, 1e-6, RMS_NORM_EPS] if stated is None else [stated]), key=error)
            self.config |= {"normalization_type": kind, "eps": eps}
        self.c.weights |= {f"{name}.w": scale} | (
            {f"{name}.b": shift} if self.config["normalization_type"] == "LN" else {}
        )

    def put_ends(self, first_norm: Sequence[Any], last_norm: Sequence[Any], head: Sequence[Any]) -> None:
        for name, steps in ("ln_embed", first_norm), ("ln_final", last_norm):
            for step in steps:
                self.put_norm(name, step)
        self.config |= {"embedding_norm": bool(first_norm), "final_norm": bool(last_norm) or "eps" not in self.config}
        if len(head) == 2:
            self.c.put("head.W_in", head[0].joint.weight, head[0].joint.bias)
            errors = {
                n: _gap(HEAD_ACTIVATIONS[n](head[0].outputs[0]), head[1].input) for n in (*TRIED_ACTIVATIONS, "tanh")
            }
            self.config["head_act_fn"] = min(errors, key=errors.__getitem__)
        if head:
            self.c.put("unembed.W_U", head[-1].joint.weight, head[-1].joint.bias)
        elif (table := first_embedding(self.watched.module)) is not None:  # a product with the tokens' own table
            self.c.weights["unembed.W_U"] = table.weight.detach().cpu().T


@dataclass(frozen=True)
class _Heads:
    """How attention is made of the maps that feed it."""

    by_head: bool  # whether their columns go query, key, value within each head, or head by head within each of those
    order: tuple[int, ...]  # where query, key and value stand among the three
    divisor: str  # scores are divided by the root of "d_head", of "d_model", or of "1"
    options: dict[str, Any]  # of our config

    def split(self, feeding: Maps) -> list[Affine]:
        joint = feeding.joint
        if self.by_head:
            weight, bias = (part.unflatten(-1, (feeding.heads, 3, -1)) for part in (joint.weight, joint.bias))
            three = [Affine(weight[:, :, place].flatten(1), bias[:, place].flatten()) for place in range(3)]
        elif len(feeding.parts) == 3:
            three = feeding.parts
        else:
            three = list(map(Affine, joint.weight.tensor_split(3, 1), joint.bias.tensor_split(3)))
        return [three[place] for place in self.order]

    def config(self, feeding: Maps) -> dict[str, Any]:
        query, key, _ = self.split(feeding)
        shared = feeding.heads * len(key.bias) // len(query.bias)
        return self.options | {"n_key_value_heads": shared if shared != feeding.heads else None}

    def put(self, c: Conversion, block: str, feeding: Maps, out: Maps) -> None:
        query, key, value = self.split(feeding)
        d_head = len(query.bias) // feeding.heads
        if (square := {"d_head": d_head, "d_model": len(query.weight), "1": 1}[self.divisor]) != d_head:
            gain = math.sqrt(d_head / square)
            query = Affine(query.weight.double() * gain, query.bias.double() * gain)
        shared = len(key.bias) // max(d_head, 1)
        for name, part, heads in ("Q", query, feeding.heads), ("K", key, shared), ("V", value, shared):
            c.put_heads(f"{block}attn.W_{name}", part.weight, part.bias, heads)
        c.put_out(f"{block}attn.W_O", out.joint.weight, out.joint.bias, feeding.heads)

    def error(self, feeding: Maps, out: Maps) -> float:
        c, x = Conversion({}), feeding.input[None]
        positions = torch.arange(x.shape[1])
        try:
            self.put(c, "", feeding, out)
            block = Block.from_weights(Config(**self.options), {n: t.double() for n, t in c.weights.items()}, 0)
            mask = block.mask(positions <= positions[:, None], positions, positions)
            return _gap(block.out(block.attend(*block.project(x, positions), mask))[0], out.outputs[0])
        except (RuntimeError, ValueError):  # the sizes do not fit this choice
            return math.inf


def _best_heads(feeding: Maps, out: Maps, position_choices: list[dict[str, Any]]) -> _Heads:
    """Of choices that do equally well, the first: so the usual ones come first."""
    options = [own | {"attention_dir": way} for own in position_choices for way in ("causal", "bidirectional")]
    choices = product((False, True), permutations(range(3)), ("d_head", "d_model", "1"), options)
    return min((_Heads(*choice) for choice in choices), key=lambda heads: heads.error(feeding, out))


@dataclass(frozen=True)
class _Mlp:
    activation: str
    gate: int | None  # which half of the first maps' columns goes through the activation, if only one does

    @property
    def config(self) -> dict[str, Any]:
        return {"act_fn": self.activation, "gated_mlp": self.gate is not None}

    def error(self, up: Maps, down: Maps) -> float:
        hidden, activation = torch.cat(up.outputs, 1), ACTIVATIONS[self.activation]
        if self.gate is None:
            return _gap(activation(hidden), down.input)
        halves = hidden.tensor_split(2, 1)
        return _gap(activation(halves[self.gate]) * halves[1 - self.gate], down.input)

    def put(self, c: Conversion, block: str, up: Maps, down: Maps) -> None:
        c.put(f"{block}mlp.W_out", down.joint.weight, down.joint.bias)
        if self.gate is None:
            c.put(f"{block}mlp.W_in", up.joint.weight, up.joint.bias)
            return
        weights, biases = up.joint.weight.tensor_split(2, 1), up.joint.bias.tensor_split(2)
        c.put(f"{block}mlp.W_gate", weights[self.gate], biases[self.gate])
        c.weights |= {f"{block}mlp.W_in": weights[1 - self.gate], f"{block}mlp.b_up": biases[1 - self.gate]}


def _best_mlp(up: Maps, down: Maps) -> _Mlp:
    gates = [0, 1] if len(up.joint.bias) == 2 * down.input.shape[1] else [None]
    return min((_Mlp(*choice) for choice in product(TRIED_ACTIVATIONS, gates)), key=lambda mlp: mlp.error(up, down))


def _gap(ours: Tensor, theirs: Tensor) -> float:
    return float((ours - theirs).abs().max().nan_to_num(math.inf)) if ours.shape == theirs.shape else math.inf
