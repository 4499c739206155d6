"""A model as users hold it: a config, named weights, and the model file."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from cachestate.base.errors import Error, first_line, notify
from cachestate.base.files import PathLike, replacing
from cachestate.transformer.block import Cache
from cachestate.transformer.config import BOS, Config
from cachestate.transformer.export import to_lens
from cachestate.transformer.network import Network
from cachestate.transformer.shapes import check_weights, count_blocks

FORMAT, VERSION = "cachestate", 1
MAX_PADDING = 64  # nanoGPT and others round the vocabulary up to a multiple of 8, or of this
STAND_INS = str.maketrans("Ġ▁Ċ", "  \n")
BUFFERS = (".mask", ".IGNORE", ".rotary_sin", ".rotary_cos")  # in a TransformerLens state, but not weights


class Transformer:
    """Make one with `from_weights`, `load_model`, `compile` or `train`. It is evaluated in float64."""

    def __init__(self, config: Config, weights: Mapping[str, Tensor]) -> None:
        check_weights(config, weights)
        self._config, self._weights = config, {name: tensor.detach() for name, tensor in weights.items()}
        self._encode: Callable[[str], list[int]] | None = None  # the checkpoint's tokenizer, if it has one
        self._unnamed: Transformer | None = None  # the model that `with_vocab` first made this one from

    @staticmethod
    def from_weights(config: Mapping[str, Any], weights: Mapping[str, Any]) -> Transformer:
        """From the `config` and `weights` of a model file; numpy arrays will do for tensors.

        The weights are copied, so the model stays as it is when their owner trains on.
        """
        if not isinstance(weights, Mapping):
            raise Error("the weights must be a dictionary from names to tensors")
        tensors = {}
        for name, values in weights.items():
            if str(name).endswith(BUFFERS):
                continue
            try:
                tensors[name] = values if isinstance(values, Tensor) else torch.as_tensor(values.copy())
            except (AttributeError, TypeError, ValueError, RuntimeError) as error:
                raise Error(f"the weight {name!r} is not a tensor ({first_line(error)})") from error
        model = Transformer(Config.from_dict(config), tensors)  # which refuses too many weights before any is copied
        for name, tensor in model._weights.items():
            if isinstance(weights[name], Tensor):
                model._weights[name] = tensor.clone()
        return model

    @property
    def config(self) -> dict[str, Any]:
        return self._config.to_dict()

    @property
    def weights(self) -> dict[str, Tensor]:
        return dict(self._weights)

    @property
    def positions(self) -> int:
        """How many tokens the model takes, the prompt's included."""
        table = self._weights.get("pos_embed.W_pos")
        return min(size for size in (self._config.n_ctx, None if table is None else len(table)) if size is not None)

    def __repr__(self) -> str:
        blocks, width = count_blocks(self._weights), self._weights["embed.W_E"].shape[1]
        size = sum(tensor.numel() for tensor in self._weights.values())
        return f"Transformer({blocks} block{'s' * (blocks != 1)}, width {width}, {size:,} weights)"

    def with_vocab(self, vocab: Sequence[object]) -> Transformer:
        """The same model with these token names. Spare rows of a padded vocabulary are dropped."""
        names, weights = tuple(map(str, vocab)), self.weights
        tokens, own = len(weights["embed.W_E"]), self._config.outputs
        padded = tokens % 8 == 0 and max(tokens - MAX_PADDING, 0) < len(names) < tokens
        if len(names) != tokens and not padded:
            raise Error(f"--vocab names {len(names)} tokens, but the model has {tokens}")
        if padded:
            notify(f"the model's last {tokens - len(names)} tokens have no name, and are dropped as padding")
        predicts_tokens = weights["unembed.W_U"].shape[1] == tokens and own in (None, self._config.vocab)
        for name, axis in [("embed.W_E", 0), *[("unembed.W_U", 1), ("unembed.b_U", 0)] * predicts_tokens]:
            if padded and name in weights:
                weights[name] = weights[name].to_dense().narrow(axis, 0, len(names))
        config = replace(self._config, vocab=names, outputs=names if predicts_tokens else own)
        marked = [*(config.prompt or ()), *(config.special or ())]
        misnamed = BOS in names and not all(is_bracketed(names[token]) for token in marked if token < len(names))
        if self._config.vocab is None and (misnamed or max(marked, default=0) >= len(names)):
            config = replace(config, prompt=None, special=None)  # a library's default ids, which nobody changed
        renamed = Transformer(config, weights)
        renamed._encode = self._encode
        renamed._unnamed = self._unnamed or self
        return renamed

    def save(self, path: PathLike) -> None:
        save_dictionary(self._as_dictionary(), path)

    def to_hooked_transformer(self, dtype: torch.dtype = torch.float32) -> Any:
        """The same function as a TransformerLens model. Token ids and outputs are in the order of `config`."""
        return to_lens(self._network, self._weights, self.positions, dtype)

    def logits(self, word: Iterable[object]) -> Tensor:
        """[position, output] along the model's prompt and then `word`."""
        return self._network(self._tokens(word, 0, self._prompt))[0]

    def cache(self, word: Iterable[object]) -> Cache:
        """The keys and values after the model's prompt and then `word`."""
        self._need_cache()
        return self._network.run(self._tokens(word, 0, self._prompt))[1]

    def step(self, cache: Cache, symbol: object) -> tuple[Tensor, Cache]:
        """The logits [output] after one more symbol, and the longer cache. `cache` stays as it was."""
        self._need_cache()
        x, cache = self._network.run(self._tokens([symbol], cache.length), cache)
        return self._network.unembed(x)[0, -1], cache

    def _as_dictionary(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, "config": self.config, "weights": self.weights}

    @cached_property
    def _network(self) -> Network:
        return Network.from_weights(self._config, self._weights)

    @cached_property
    def _hash(self) -> str:
        """SHA-256 of the config and the stored tensors."""
        digest = hashlib.sha256(json.dumps(self.config, sort_keys=True).encode())
        for name, tensor in sorted(self._weights.items()):
            digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            sparse = None if tensor.layout == torch.strided else tensor.to_sparse_coo().coalesce()
            for part in [tensor] if sparse is None else [sparse.indices(), sparse.values()]:
                digest.update(part.cpu().contiguous().view(-1).view(torch.uint8).numpy().data if part.numel() else b"")
        return digest.hexdigest()

    @property
    def _prompt(self) -> tuple[int, ...]:
        vocab = self._config.vocab or ()
        if self._config.prompt is not None:
            return self._config.prompt
        return (vocab.index(BOS),) if BOS in vocab else ()

    def _need_cache(self) -> None:
        if self._config.attention_dir != "causal":
            raise Error("this model's attention looks both ways, so it has no key-value cache")

    def _tokens(self, word: Iterable[object], start: int, prompt: Sequence[int] = ()) -> Tensor:
        if self._config.vocab is None:
            raise Error("the checkpoint carries no token names; give them with load_model(..., vocab=[...])")
        tokens = [*prompt, *token_ids(self._config.vocab, word, "the word")]
        if start + len(tokens) > self.positions:
            raise Error(f"that takes {start + len(tokens)} positions, and the model has {self.positions}")
        return torch.tensor([tokens], dtype=torch.long)


# What the other packages may know of a model. These are functions, since a method would be public for good.


def config_of(model: Transformer) -> Config:
    return model._config


def network_of(model: Transformer) -> Network:
    """In float64, on the CPU."""
    return model._network


def prompt_of(model: Transformer) -> tuple[int, ...]:
    return model._prompt


def hash_of(model: Transformer) -> str:
    return model._hash


def unnamed(model: Transformer) -> Transformer:
    """The model as it was before any `with_vocab`."""
    return model._unnamed or model


def set_tokenizer(model: Transformer, encode: Callable[[str], list[int]]) -> None:
    model._encode = encode


def encode_text(model: Transformer, text: str) -> list[int]:
    if model._encode is None:
        raise Error("--prompt-text needs a checkpoint with a tokenizer; give the tokens with --prompt")
    return model._encode(text)


def is_bracketed(name: str) -> bool:
    return name.startswith("<") and name.endswith(">")


def token_ids(vocab: Sequence[str], names: Iterable[object], where: str) -> list[int]:
    """A tokenizer's stand-ins for a space and a line break may be typed as what they stand for."""
    backwards = list(enumerate(vocab))[::-1]
    ids = {name.translate(STAND_INS): token for token, name in backwards} | {name: token for token, name in backwards}
    try:
        return [ids[str(name)] for name in names]
    except KeyError as error:
        some = ", ".join(map(repr, vocab[:12])) + (", ..." if len(vocab) > 12 else "")
        raise Error(f"{where} holds {error}, which is not among {some}") from error


def save_dictionary(content: Mapping[str, Any], path: PathLike) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        torch.save(content, file)
