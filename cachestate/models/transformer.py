"""The public `Transformer` class, which holds a config and named weights, and the model file that stores them.

A model's input is its *prompt*, which is a fixed list of tokens such as <bos>, followed by one token for each symbol of
a word, and in some models by a fixed *suffix* such as [SEP]. Its *outputs* are the names of its logits, and its number
of *positions* is the most tokens that it takes. A model's `Origin` records where it came from, such as the module from
which its weights were converted. A *certificate* is a saved proof about a model, and identifies that model by its hash.
"""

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
from cachestate.models.conversion_check import INCOMPARABLE, ConversionCheck, ReferenceLogits
from cachestate.models.export import to_lens
from cachestate.models.function_checks import CheckedFunction, TokenLayout
from cachestate.models.model import Model, Origin
from cachestate.models.network import Network
from cachestate.models.shapes import check_weights, count_blocks
from cachestate.models.tokens import is_padded, with_roles
from cachestate.util.errors import Error, first_line, warn
from cachestate.util.files import PathLike, write_atomically

FORMAT, VERSION = "cachestate", 1  # these identify a model file
BUFFERS = (".mask", ".IGNORE", ".rotary_sin", ".rotary_cos")  # in a TransformerLens state dict, but not weights


class Transformer(Model):
    """A transformer whose weights are known, so that it can be analysed and reasoned about, and not only run.

    Make one with `Transformer.from_weights`, `load_model`, `compile` or `train`. Its methods take words as token names,
    and compute in float64 on the CPU. docs/models.md lists the weights and config keys.

    Example:
        >>> import cachestate as cs
        >>> model = cs.compile("zoo:parity", max_length=4)
        >>> logits, cache = model.step(model.cache("011"), "1")
        >>> model.config["outputs"][logits.argmax()]
        'reject'
        >>> logits.allclose(model.logits("0111")[-1])
        True
    """

    def __init__(self, config: Config, weights: Mapping[str, Tensor], origin: Origin | None = None) -> None:
        check_weights(config, weights)
        super().__init__(config, origin or Origin())
        self._weights = {name: tensor.detach() for name, tensor in weights.items()}
        # The model as it was loaded, if this is a copy that was given token or output names, or a number of positions.
        self._unnamed: Transformer | None = None

    @staticmethod
    def from_weights(
        config: Mapping[str, Any], weights: Mapping[str, Any], *, reference: Callable[..., Any] | None = None
    ) -> Transformer:
        """Make a transformer from the two dictionaries that a model file holds.

        Args:
            config: The architecture options and token names. Keys that are left out have their defaults.
            weights: Tensors or numpy arrays, under TransformerLens's names. They are copied, so the model does not
                change if the original goes on training.
            reference: The module or function that the weights came from. If given, its logits are compared with the new
                model's on random inputs.

        Returns:
            The model.

        Raises:
            Error: If the config is invalid, the weights do not fit it, or the reference's logits differ by more than
                rounding explains.
        """
        tensors = _tensors(weights)
        buffers = {name: tensors.pop(name) for name in list(tensors) if str(name).endswith(BUFFERS)}
        model = Transformer(Config.from_dict(config), tensors)  # checks the size limit before any tensor is copied
        if model._config.attention_dir != "causal":  # TransformerLens saves a causal mask even for such a model
            buffers = {name: tensor for name, tensor in buffers.items() if not name.endswith(".mask")}
        with_buffers(model._config, tensors, buffers)  # raises if a mask or a rotary table contradicts the config
        for name, tensor in model._weights.items():
            if isinstance(weights[name], Tensor):
                model._weights[name] = tensor.to("cpu", copy=True)
        if reference is None:
            return model
        # `live` runs a copy of the reference on token ids. It is kept so that later results can be checked against it.
        check = check_conversion(model, live := Caller(snapshot(reference)))
        if not check.holds:  # `gap` is the largest difference in logits
            raise Error(
                f"these weights give logits up to {check.gap:.3g} from the reference's, and rounding explains "
                f"{check.allowed:.1g}; check the shapes, and the config's post_norm, act_fn, eps, attention_dir and "
                "read_at (the token whose logits are the answer)"
            )
        return with_origin(model, conversion_error=check.gap, live=live)

    @property
    def weights(self) -> dict[str, Tensor]:
        """The weights by name, as stored. The dictionary is new, but its tensors are shared with the model."""
        return dict(self._weights)

    def __repr__(self) -> str:
        blocks, width = count_blocks(self._weights), self._weights["embed.W_E"].shape[1]
        return f"Transformer({blocks} block{'s' * (blocks != 1)}, width {width}, {self._size:,} weights)"

    def with_vocab(self, vocab: Sequence[object]) -> Transformer:
        """Return the same model with new token names.

        Args:
            vocab: The token names, in the order of their ids. Each is converted to a string. If the size of the model's
                vocabulary was rounded up, the spare rows need no names, and are dropped with a warning.

        Returns:
            A new model. If its outputs are its tokens, they get the same names.

        Raises:
            Error: If the number of names does not fit the embedding.
        """
        names, weights = tuple(map(str, vocab)), self.weights
        tokens, old_outputs = len(weights["embed.W_E"]), self._config.outputs
        padded = is_padded(tokens, len(names))  # whether the number of embeddings looks like len(names), rounded up
        if len(names) != tokens and not padded:
            raise Error(f"`vocab=` names {len(names)} tokens, but the model has {tokens}")
        if padded:
            warn(f"the model's last {tokens - len(names)} tokens have no name, and are dropped as padding")
        predicts_tokens = weights["unembed.W_U"].shape[1] == tokens and old_outputs in (None, self._config.vocab)
        for name, axis in [("embed.W_E", 0), *[("unembed.W_U", 1), ("unembed.b_U", 0)] * predicts_tokens]:
            if padded and name in weights:
                weights[name] = weights[name].to_dense().narrow(axis, 0, len(names))
        # If the model had no token names, `with_roles` uses the new ones to find its prompt and its special tokens.
        config = self._config if self._config.vocab is not None else with_roles(self._config, names)
        return self._with_config(
            replace(config, vocab=names, outputs=names if predicts_tokens else old_outputs), weights
        )

    def save(self, path: PathLike) -> None:
        """Write the config and the weights to a model file that `load_model` reads.

        Args:
            path: The file to write. An existing file is replaced atomically.

        Raises:
            Error: If the file cannot be written.
        """
        save_dictionary(self._as_dictionary(), path)

    def to_hooked_transformer(self, dtype: torch.dtype = torch.float32) -> Any:
        """Convert the model to TransformerLens.

        Args:
            dtype: The float type of the new model.

        Returns:
            A `HookedTransformer` that computes the same function. Its token ids and outputs are in the order of
                `config`.

        Raises:
            Error: If `transformer-lens<4` is not installed, or lacks a feature of the model, such as post-norm.
        """
        return to_lens(self._network, self._weights, self.positions, dtype)

    def cache(self, word: Iterable[object]) -> Cache:
        """Compute the key-value cache of the model's prompt followed by a word.

        Args:
            word: The token names of the symbols. A string is read as one symbol for each character.

        Returns:
            A cache for `step` or `cachestate.swap_cache`. Its `keys` and `values` hold one tensor
                [1, kv_head, position, d_head] for each block.

        Raises:
            Error: If attention is bidirectional, a symbol is not in the vocabulary, or the word is too long.
        """
        self._require_causal()
        return self._network.run(self._tokens(word, 0, self._prompt))[1]

    def step(self, cache: Cache, symbol: object) -> tuple[Tensor, Cache]:
        """Run one more symbol after a key-value cache.

        Args:
            cache: A cache from `cache`, `step` or `cachestate.swap_cache`. It is not modified.
            symbol: The token name of the next symbol.

        Returns:
            The logits [output] at the new position, and the extended cache.

        Raises:
            Error: If attention is bidirectional, the symbol is not in the vocabulary, or no position is left.
        """
        self._require_causal()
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
        """The number of weights."""
        return sum(tensor.numel() for tensor in self._weights.values())

    @property
    def _limit(self) -> int | None:
        """The most tokens that the config and the position embeddings allow, or None if neither sets a limit."""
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
        """The SHA-256 hash of the config and the stored tensors."""
        digest = hashlib.sha256(json.dumps(self.config, sort_keys=True).encode())
        for name, tensor in sorted(self._weights.items()):
            digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            sparse = None if tensor.layout == torch.strided else tensor.to_sparse_coo().coalesce()
            for part in [tensor] if sparse is None else [sparse.indices(), sparse.values()]:
                digest.update(part.cpu().contiguous().view(-1).view(torch.uint8).numpy().data if part.numel() else b"")
        return digest.hexdigest()

    def _require_causal(self) -> None:
        """Raise an `Error` unless the model is causal, and so has a key-value cache."""
        if self._config.attention_dir != "causal":
            raise Error("this model's attention looks both ways, so it has no key-value cache")


def network_of(model: Transformer) -> Network:
    """Return the model's forward pass, in float64 on the CPU."""
    return model._network


def hash_of(model: Transformer) -> str:
    """Return the SHA-256 hash of the config and weights, by which a certificate identifies the model."""
    return model._hash


def former_hashes(model: Transformer) -> Iterator[str]:
    """Yield the hashes that earlier releases gave the same checkpoint, which their certificates contain.

    Earlier releases of cachestate derived a different config from some checkpoints. `Origin.released_versions` builds
    the models that they made, and the hash of each is yielded. If `model` was given names or a number of positions
    after loading, each such hash is followed by the hash that the earlier model would have had with those changes.
    """
    for former in model._origin.released_versions():
        yield former._hash
        if model._unnamed is not None:
            token_roles = {key: getattr(former._config, key) for key in ("prompt", "suffix", "special", "pad_token")}
            yield Transformer(replace(model._config, multi_label=False, **token_roles), model._weights)._hash


def as_loaded(model: Transformer) -> Transformer:
    """Return the model as it was loaded, before it was given token or output names, or a number of positions."""
    return model._unnamed or model


def with_origin(model: Transformer, **changes: Any) -> Transformer:
    """Change fields of the model's `Origin` in place, and return it. Use it only on a newly made model."""
    model._origin = replace(model._origin, **changes)
    return model


def check_conversion(
    model: Transformer, caller: Caller, without: Sequence[int] = (), positions: int | None = None
) -> ConversionCheck:
    """Compare the model's logits with those of the original module or function, on random inputs.

    The inputs avoid the token ids in `without`, and have at most `positions` tokens.
    """
    tokens = sorted(set(range(len(model._weights["embed.W_E"]))) - set(without))
    if not tokens:
        return INCOMPARABLE  # a check that fails
    # The random inputs have no prompt. `answers` holds the original's logits on them.
    layout, positions = TokenLayout((), tuple(tokens)), min(positions or model.positions, model.positions)
    answers = ReferenceLogits.of(CheckedFunction.of(caller, layout, positions), layout, positions, model._size)
    return answers.compare(model._config, model._weights)


def _tensors(weights: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the weights as tensors. Arrays are copied, and tensors are not."""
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
    """Write a dictionary with `torch.save`, atomically."""
    torch.save(content, packed := io.BytesIO())  # writing to the file itself, torch would hide why a write failed
    write_atomically(path, packed.getbuffer())
