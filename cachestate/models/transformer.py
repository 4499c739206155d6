"""A model as users hold it: a config, named weights, and the model file."""

from __future__ import annotations

import hashlib
import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from cachestate.models.black_box import snapshot
from cachestate.models.block import Cache
from cachestate.models.buffers import with_buffers
from cachestate.models.caller import Caller
from cachestate.models.config import Config
from cachestate.models.conversion_check import UNLIKE, Answers, ConversionCheck
from cachestate.models.export import to_lens
from cachestate.models.function_checks import CheckedFunction, TokenLayout
from cachestate.models.model import Model, Origin
from cachestate.models.network import Network
from cachestate.models.shapes import check_weights, count_blocks
from cachestate.models.tokens import is_padded, with_roles
from cachestate.util.errors import Error, first_line, warn
from cachestate.util.files import PathLike, write_atomically

FORMAT, VERSION = "cachestate", 1
BUFFERS = (".mask", ".IGNORE", ".rotary_sin", ".rotary_cos")  # in a TransformerLens state, but not weights


class Transformer(Model):
    """Make one with `from_weights`, `load_model`, `compile` or `train`. It is evaluated in float64."""

    def __init__(self, config: Config, weights: Mapping[str, Tensor], origin: Origin | None = None) -> None:
        check_weights(config, weights)
        super().__init__(config, origin or Origin())
        self._weights = {name: tensor.detach() for name, tensor in weights.items()}
        self._unnamed: Transformer | None = None  # the model as it was read, if this one has other names or positions

    @staticmethod
    def from_weights(
        config: Mapping[str, Any], weights: Mapping[str, Any], *, reference: Callable[..., Any] | None = None
    ) -> Transformer:
        """From the `config` and `weights` of a model file; numpy arrays will do for tensors.

        The weights are copied, so the model stays as it is when their owner trains on. `reference` is the module or
        function that they came from; if its logits on random words are others, that is an error.
        """
        tensors = _tensors(weights)
        buffers = {name: tensors.pop(name) for name in list(tensors) if str(name).endswith(BUFFERS)}
        model = Transformer(Config.from_dict(config), tensors)  # refuses too many before any is copied
        if model._config.attention_dir != "causal":  # TransformerLens makes a causal mask all the same
            buffers = {name: tensor for name, tensor in buffers.items() if not name.endswith(".mask")}
        with_buffers(model._config, tensors, buffers)
        for name, tensor in model._weights.items():
            if isinstance(weights[name], Tensor):
                model._weights[name] = tensor.to("cpu", copy=True)
        if reference is None:
            return model
        found = check_conversion(model, live := Caller(snapshot(reference)))
        if not found.holds:
            raise Error(
                f"these weights give logits up to {found.gap:.3g} from the reference's, and rounding explains "
                f"{found.allowed:.1g}; check the shapes, and post_norm, act_fn, eps, attention_dir and read_at"
            )
        return with_origin(model, conversion_error=found.gap, live=live)

    @property
    def weights(self) -> dict[str, Tensor]:
        return dict(self._weights)

    def __repr__(self) -> str:
        blocks, width = count_blocks(self._weights), self._weights["embed.W_E"].shape[1]
        return f"Transformer({blocks} block{'s' * (blocks != 1)}, width {width}, {self._size:,} weights)"

    def with_vocab(self, vocab: Sequence[object]) -> Transformer:
        """The same model with these token names. Spare rows of a padded vocabulary are dropped."""
        names, weights = tuple(map(str, vocab)), self.weights
        tokens, own = len(weights["embed.W_E"]), self._config.outputs
        padded = is_padded(tokens, len(names))
        if len(names) != tokens and not padded:
            raise Error(f"`vocab=` names {len(names)} tokens, but the model has {tokens}")
        if padded:
            warn(f"the model's last {tokens - len(names)} tokens have no name, and are dropped as padding")
        predicts_tokens = weights["unembed.W_U"].shape[1] == tokens and own in (None, self._config.vocab)
        for name, axis in [("embed.W_E", 0), *[("unembed.W_U", 1), ("unembed.b_U", 0)] * predicts_tokens]:
            if padded and name in weights:
                weights[name] = weights[name].to_dense().narrow(axis, 0, len(names))
        config = self._config if self._config.vocab is not None else with_roles(self._config, names)
        return self._with_config(replace(config, vocab=names, outputs=names if predicts_tokens else own), weights)

    def save(self, path: PathLike) -> None:
        save_dictionary(self._as_dictionary(), path)

    def to_hooked_transformer(self, dtype: torch.dtype = torch.float32) -> Any:
        """The same function as a TransformerLens model. Token ids and outputs are in the order of `config`."""
        return to_lens(self._network, self._weights, self.positions, dtype)

    def cache(self, word: Iterable[object]) -> Cache:
        """The keys and values after the model's prompt and then `word`."""
        self._need_cache()
        return self._network.run(self._tokens(word, 0, self._prompt))[1]

    def step(self, cache: Cache, symbol: object) -> tuple[Tensor, Cache]:
        """The logits [output] after one more symbol, and the longer cache. `cache` stays as it was."""
        self._need_cache()
        x, cache = self._network.run(self._tokens([symbol], cache.length), cache)
        return self._network.unembed(x)[0, -1], cache

    def _forward(self, tokens: Tensor) -> Tensor:
        return self._network(tokens)

    def _with_config(self, config: Config, weights: Mapping[str, Tensor] | None = None) -> Transformer:
        changed = Transformer(config, weights or self._weights, self._origin)
        changed._unnamed = self._unnamed or self
        return changed

    @property
    def _size(self) -> int:
        return sum(tensor.numel() for tensor in self._weights.values())

    @property
    def _limit(self) -> int | None:
        table = self._weights.get("pos_embed.W_pos")
        sizes = self._config.n_ctx, None if table is None else len(table)
        return min((size for size in sizes if size is not None), default=None)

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

    def _need_cache(self) -> None:
        if self._config.attention_dir != "causal":
            raise Error("this model's attention looks both ways, so it has no key-value cache")


def network_of(model: Transformer) -> Network:
    """In float64, on the CPU."""
    return model._network


def hash_of(model: Transformer) -> str:
    return model._hash


def former_hashes(model: Transformer) -> Iterator[str]:
    """Those that earlier releases gave the same checkpoint: as it was read, and with the names that it has now."""
    for former in model._origin.former():
        yield former._hash
        if model._unnamed is not None:
            roles = {key: getattr(former._config, key) for key in ("prompt", "suffix", "special", "pad_token")}
            yield Transformer(replace(model._config, multi_label=False, **roles), model._weights)._hash


def unnamed(model: Transformer) -> Transformer:
    """The model as it was read, before it was given names or positions."""
    return model._unnamed or model


def with_origin(model: Transformer, **changes: Any) -> Transformer:
    """For a model that nobody else holds yet."""
    model._origin = replace(model._origin, **changes)
    return model


def check_conversion(
    model: Transformer, caller: Caller, without: Sequence[int] = (), positions: int | None = None
) -> ConversionCheck:
    """On rows of any tokens but those `without`, and of no more than `positions`."""
    tokens = sorted(set(range(len(model._weights["embed.W_E"]))) - set(without))
    if not tokens:
        return UNLIKE
    frame, positions = TokenLayout((), tuple(tokens)), min(positions or model.positions, model.positions)
    answers = Answers.of(CheckedFunction.of(caller, frame, positions), frame, positions, model._size)
    return answers.likeness(model._config, model._weights)


def _tensors(weights: Mapping[str, Any]) -> dict[str, Tensor]:
    if not isinstance(weights, Mapping):
        raise Error("the weights must be a dictionary from names to tensors")
    tensors = {}
    for name, values in weights.items():
        try:
            tensors[name] = values if isinstance(values, Tensor) else torch.as_tensor(values.copy())
        except (AttributeError, TypeError, ValueError, RuntimeError) as error:
            raise Error(f"the weight {name!r} is not a tensor ({first_line(error)})") from error
    return tensors


def save_dictionary(content: Mapping[str, Any], path: PathLike) -> None:
    torch.save(content, packed := io.BytesIO())  # straight to a file, torch would hide why a write failed
    write_atomically(path, packed.getbuffer())
