"""The `config` of a model file: its architecture options, and the names and roles of its tokens.

Keys that TransformerLens also has keep its names. docs/models.md describes every key.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from cachestate.util.errors import Error

ACTIVATION_NAMES = "relu", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "silu"
CHOICES: dict[str, tuple] = {  # the allowed values of each key that has only a few
    "act_fn": ACTIVATION_NAMES,
    "head_act_fn": (None, *ACTIVATION_NAMES, "tanh"),
    "normalization_type": (None, "LN", "LNPre", "RMS", "RMSPre"),
    "attention_dir": ("causal", "bidirectional"),
    "positional_embedding_type": ("standard", "rotary", "sinusoidal", "alibi", "none"),
    "read_at": ("last", "first", "mean"),
    "empty_word": (True, False),
    "rotary_adjacent_pairs": (True, False),
    "gated_mlp": (True, False),
    "parallel_attn_mlp": (True, False),
    "numerical_output": (True, False),
    "multi_label": (True, False),
    "post_norm": (True, False),
    "embedding_norm": (True, False),
    "final_norm": (True, False),
}
BOS = "<bos>"  # the start token
UNLIMITED_POSITIONS = 65_536  # the context length assumed for a model that states none; far above any word tried


@dataclass(frozen=True)
class Config:
    """Everything about a model that its tensors do not show.

    The input for a word is the tokens of `prompt`, then one token of `alphabet` for each symbol, then those of
    `suffix`. A word's *label* is the model's answer for it, such as the output with the largest logit.
    """

    vocab: tuple[str, ...] | None = None  # None for a checkpoint that carries no token names
    outputs: tuple[str, ...] | None = None  # the names of the logits; None if the outputs are the tokens
    alphabet: tuple[int, ...] | None = None  # token ids; None means every token that is not in `prompt` or `special`
    prompt: tuple[int, ...] | None = None  # token ids; None means <bos>, if the vocabulary has it
    suffix: tuple[int, ...] | None = None  # token ids
    special: tuple[int, ...] | None = None  # ids of tokens, such as padding, that the default alphabet leaves out
    read_at: str = "last"  # the position whose logits label a word: "last", "first", or the "mean" of all
    pad_token: int | None = None  # a token id; if given, `read_at="last"` means the last token that is not this one
    empty_word: bool = True  # whether the empty word has a label
    numerical_output: bool = False  # the single output is a number, not a logit
    multi_label: bool = False  # a word's label is the set of outputs with a positive logit
    act_fn: str = "relu"
    normalization_type: str | None = None  # LayerNorm ("LN") or RMSNorm; the kinds that end in "Pre" have no weights
    eps: float = 1e-5  # of the norms
    attention_dir: str = "causal"
    positional_embedding_type: str = "standard"  # "standard" is a learned table
    n_ctx: int | None = None  # the context length
    rotary_dim: int | None = None  # how many of a head's dimensions are rotated
    rotary_base: float = 10_000.0
    rotary_adjacent_pairs: bool = False  # rotate dimension 2i with 2i + 1, instead of one half with the other
    n_key_value_heads: int | None = None
    gated_mlp: bool = False
    parallel_attn_mlp: bool = False  # attention and the MLP both read the block's input
    post_norm: bool = False  # a block's norms follow the residual additions, and do not precede attention and the MLP
    embedding_norm: bool = False  # a norm follows the sum of the token and position embeddings
    final_norm: bool = True  # a norm precedes the unembedding, if the model has norms
    head_act_fn: str | None = None  # the activation of a classification head's hidden layer, before the unembedding
    window_size: int | None = None  # a sliding window: a query attends to this many positions, including its own
    local_blocks: tuple[int, ...] | None = None  # the blocks that have the window; None for all

    @staticmethod
    def from_dict(given: Mapping[str, Any]) -> Config:
        """Return the config with these values, or raise an `Error` for an unknown key or an invalid value."""
        if not isinstance(given, Mapping):
            raise Error("the config must be a dictionary")
        known = {field.name for field in fields(Config)}
        for key in given:
            if key not in known:
                raise Error(f"unknown config key {key!r}")
        return Config(**{key: _checked(key, value) for key, value in given.items()})

    def to_dict(self) -> dict[str, Any]:
        """Return the keys that differ from their defaults, with lists in place of tuples."""
        changed = {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in changed.items()}


def _checked(key: str, value: Any) -> Any:
    """Validate the value of one key, and return it in the form in which `Config` stores it."""
    if key in CHOICES:
        if not isinstance(value, str | bool | None) or value not in CHOICES[key]:
            raise Error(f"config {key} = {value!r} is not implemented; it may be {', '.join(map(repr, CHOICES[key]))}")
        return value
    if value is None and getattr(Config, key) is None:
        return None
    if key in ("vocab", "outputs"):
        if not isinstance(value, list | tuple) or not all(isinstance(name, str | int | float) for name in value):
            raise Error(f"config {key} must be a list of names")
        return tuple(map(str, value))
    if key in ("alphabet", "prompt", "suffix", "special", "local_blocks"):
        if not isinstance(value, list | tuple) or not all(type(token) is int for token in value):
            raise Error(f"config {key} must be a list of {'block numbers' if key == 'local_blocks' else 'token ids'}")
        return tuple(value)
    # The remaining keys are numbers. Those whose default is None are integers, and the others are floats.
    is_integer = getattr(Config, key) is None
    if not isinstance(value, int if is_integer else int | float) or not 0 <= value < math.inf:
        raise Error(f"config {key} = {value!r} must be a {'whole ' * is_integer}number, and not negative")
    return value


def vocabulary(alphabet: Sequence[str]) -> list[str]:
    """Return token names for an alphabet: a start token whose name is not a symbol, and then the symbols."""
    start = BOS
    while start in alphabet:
        start = f"<{start}>"
    return [start, *alphabet]
