"""Loads a model from a checkpoint, a Python file, a state dict, a Tracr model, a module or a function.

The result is a `Transformer` if the weights can be converted to cachestate's own architecture, and otherwise a
`BlackBox`, which can only be called.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cachestate.models.black_box import BlackBox, count_tokens
from cachestate.models.checkpoints import reference
from cachestate.models.checkpoints.checkpoint_files import from_content, read_model, read_tokenizer
from cachestate.models.checkpoints.live import from_callable
from cachestate.models.checkpoints.settings import ACTIVATION_KEYS, first_of, read_config
from cachestate.models.checkpoints.tokenizer import Tokenizer, describe_tokenizer, with_tokenizer
from cachestate.models.model import config_of, with_outputs_and_positions
from cachestate.models.shapes import MAX_WEIGHTS
from cachestate.models.transformer import Transformer
from cachestate.util.errors import Error
from cachestate.util.files import PathLike, errors_prefixed_with
from cachestate.util.scripts import run_script


@dataclass(frozen=True)
class ModelDescription:
    """What the user says about a model: the arguments of `load_model`, or variables of those names in a Python file."""

    vocab: Any = None  # the token names
    outputs: Any = None  # the names of a classifier's logits
    positions: Any = None  # the most tokens that the model takes
    config: Any = None  # what a bare state dict does not show, such as the number of heads; not read from a Python file
    tokenizer: Any = None  # a tokenizer of `transformers`, or the folder or Hub name of one
    max_converted: int = MAX_WEIGHTS  # a language model of `transformers` with more weights is left to that library


def load(source: Any, given: ModelDescription, later_vocab: Sequence[str] | None = None) -> Transformer | BlackBox:
    """Load a model, and apply the token names, output names and position limit that the user gave.

    `later_vocab` is a list of token names that the caller will give the model afterwards. It is needed already here,
    because a module is converted by running it on trial inputs, and the names show which token ids exist and which of
    them are padding.
    """
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".py":
        return _from_script(source, given, later_vocab)
    vocab, outputs = _names(given.vocab, "vocab"), _names(given.outputs, "outputs")
    if given.positions is not None and (type(given.positions) is not int or given.positions < 1):
        raise Error(f"`positions` must be a whole number of at least 1, not {given.positions!r}")
    config = read_config(given.config)
    # The config may hold *reference logits*, which the user's own code gave on a few inputs. The loaded weights must
    # reproduce them, and unless the config names an activation function, the one that matches best is chosen.
    logits = config.pop(reference.KEY, None)
    model = _load_by_type(source, config, later_vocab or vocab, given)
    if given.tokenizer is not None:
        model = _with_given_tokenizer(model, given.tokenizer)
    elif config_of(model).vocab is None and not (later_vocab or vocab) and (name := _loaded_from(source)):
        model = _with_given_tokenizer(model, name, is_required=False)
    if logits is not None:
        model = reference.matched_to(model, logits, keeps_activation=first_of(config, ACTIVATION_KEYS) is not None)
    return with_outputs_and_positions(model if vocab is None else model.with_vocab(vocab), outputs, given.positions)


def _load_by_type(
    source: Any, config: Mapping[str, Any], vocab: Sequence[str] | None, given: ModelDescription
) -> Transformer | BlackBox:
    """Load a model by the type of its source, without applying the user's names."""
    if isinstance(source, Transformer | BlackBox):
        return source
    if type(source).__module__.startswith("tracr."):
        from cachestate.compiler.tracr_model import from_tracr

        return from_tracr(source)
    if isinstance(source, str | os.PathLike):
        return read_model(source, config, given.max_converted)
    if isinstance(source, Mapping):
        return from_content(source, config)  # a state dict, or a checkpoint file's dictionary
    if callable(source) and not isinstance(source, type):
        return from_callable(source, config, vocab, given.positions, given.max_converted)
    kind = f"the class {source.__name__}" if isinstance(source, type) else f"a {type(source).__name__}"
    raise Error(f"{kind} is not a model; give a checkpoint, a module, or a function from token ids to logits")


def _loaded_from(source: Any) -> str:
    """Return the folder or Hub name from which `transformers` loaded this `nn.Module`, or ""."""
    is_from_library = type(getattr(source, "config", None)).__module__.startswith("transformers.")
    return getattr(source, "name_or_path", "") if is_from_library else ""


def _is_tokenizer(given: Any) -> bool:
    return any(kind.__name__ == "PreTrainedTokenizerBase" for kind in type(given).__mro__)


def _with_given_tokenizer(
    model: Transformer | BlackBox, given: Any, is_required: bool = True
) -> Transformer | BlackBox:
    """Return the model with the token names, the start token and the text encoding of a tokenizer."""
    tokens = count_tokens(model) if isinstance(model, BlackBox) else len(model.weights["embed.W_E"])
    if not isinstance(given, str | os.PathLike):
        if not _is_tokenizer(given):
            raise Error(
                f"`tokenizer=` takes a tokenizer of transformers, or its folder or name, not a {type(given).__name__}"
            )
        tokenizer: Tokenizer | None = describe_tokenizer(given)
    elif is_required:
        if (tokenizer := read_tokenizer(given, tokens or MAX_WEIGHTS)) is None:
            raise Error(f"{given}: there is no tokenizer here that fits the model")
    else:
        tokenizer = None
        with suppress(Error):  # the folder may be gone
            tokenizer = read_tokenizer(given, tokens or MAX_WEIGHTS)
    if tokenizer is None:
        return model
    settings = {"eos_token_id": getattr(tokenizer.library, "eos_token_id", None)}
    return with_tokenizer(model, tokenizer, tokens or max(tokenizer.names) + 1, settings)


def _from_script(path: PathLike, given: ModelDescription, later_vocab: Sequence[str] | None) -> Transformer | BlackBox:
    """Run a Python file and load the `model` that it defines. The caller's arguments override the file's variables."""
    with errors_prefixed_with(path):
        names = run_script(path, ["model"])  # the file's global variables, which must include `model`
        if isinstance(names["model"], str | os.PathLike):
            raise Error("`model` must be a module or a function, not a name; give that name itself as MODEL")
        from_file: dict[str, Any] = {key: names.get(key) for key in ("vocab", "outputs", "positions")}
        # A script that names its tokens may hold a `tokenizer` for purposes of its own.
        if from_file["vocab"] is None and not (given.vocab or later_vocab) and _is_tokenizer(names.get("tokenizer")):
            from_file["tokenizer"] = names["tokenizer"]
        merged = ModelDescription(**from_file | {key: value for key, value in vars(given).items() if value is not None})
        return load(names["model"], merged, later_vocab)


def _names(names: Any, what: str) -> tuple[str, ...] | None:
    """Return names in the order of their ids, from a list, or a dictionary from names to ids or from ids to names.

    `what` is the argument's name, for error messages.
    """
    if names is None:
        return None
    if isinstance(names, Mapping):
        by_id = {token: name for name, token in names.items()} if all(type(t) is int for t in names.values()) else names
        if set(by_id) != set(range(len(names))):
            raise Error(f"the ids in `{what}` must be 0, 1, 2 and so on, with no gap")
        names = [by_id[token] for token in range(len(names))]
    if not isinstance(names, Iterable) or isinstance(names, set | frozenset):
        raise Error(f"`{what}` must be a list of names in the order of their ids, not a {type(names).__name__}")
    return tuple(map(str, names))
