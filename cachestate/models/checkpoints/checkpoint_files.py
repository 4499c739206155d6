"""Loading a model from a file, a folder or a name on the Hugging Face Hub.

This module resolves the name to files, finds the state dict and the *settings* (hyperparameters, such as the number of
heads) among their contents, and passes both to the converter for their layout (the way in which a library names and
shapes its tensors). A *config* is a file or an object that holds settings, and `given` holds those that the user passed
as `config=`. Pickled objects are read without running their code, as `Record`s of their attributes.

The result is cachestate's own `Transformer`. A model of the Hugging Face package `transformers` that cannot be
converted to one becomes a black box, which can only be called. `library` is cachestate's module that loads all models
of that package, and a `library.Source` describes one: its settings, the keys that the user gave, its folder, and a
function that reads its tensors.
"""

import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from cachestate.automata.formats import READERS
from cachestate.models.black_box import BlackBox
from cachestate.models.buffers import with_buffers
from cachestate.models.checkpoints import transformers_loader as library
from cachestate.models.checkpoints.conversion import Conversion
from cachestate.models.checkpoints.huggingface import family_of
from cachestate.models.checkpoints.keys import NETWORK_KEY
from cachestate.models.checkpoints.layouts import from_file, layout_of, unknown_layout
from cachestate.models.checkpoints.modules import class_name, is_module, settings_of, state_of
from cachestate.models.checkpoints.pickled_classes import attributes_of, check_against_rebuilt, check_classes
from cachestate.models.checkpoints.pickles import read_torch_file
from cachestate.models.checkpoints.settings import (
    HEAD_COUNT_KEYS,
    MissingSetting,
    Settings,
    fields_of,
    flattened,
    nested_settings,
    qualified_name,
    read_json,
)
from cachestate.models.checkpoints.sizes import complete_config
from cachestate.models.checkpoints.tokenizer import Tokenizer
from cachestate.models.model import config_of
from cachestate.models.transformer import FORMAT, VERSION, Transformer
from cachestate.util.errors import Error, first_line, warn
from cachestate.util.files import PathLike, errors_prefixed_with

FILE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".safetensors")
USUAL_FILES = "model.safetensors", "pytorch_model.bin", "ckpt.pt"  # sought in a folder; the last is nanoGPT's
# The files in which `transformers` saves weights.
LIBRARY_FILES = [f"{name}{ending}" for name in USUAL_FILES[:2] for ending in ("", ".index.json")]
# Files that the `Trainer` of `transformers` saves beside them, which hold no weights of the model.
TRAINER_FILES = "training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state.pth", "scaler.pt"
STATE_KEY = "state_key"  # the key of `config=` that chooses among several models in one file
SHARD = re.compile(r"(.*)-\d+-of-(\d+\.\w+)")  # as in model-00001-of-00002.safetensors
CONFIG_FILES = "train_config.json", "config.json"  # the second overrides the first
# The usual keys of the model's weights, as opposed to a moving average or the optimiser's state.
STATE_KEYS = "state_dict", "model", "model_state_dict", "model_state", "weights"
HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\S+))?")
TOKENIZER_FILES = "tokenizer*", "*tokens*.json", "vocab.*", "merges.txt", "spiece.model", "chat_template*"
HUB_FILES = "*config.json", *TOKENIZER_FILES  # what is downloaded besides the weights


def read_model(name: PathLike, given: Settings, max_converted: int) -> Transformer | BlackBox:
    """Load the model in a file, in a folder, or on the Hub under NAME or NAME@REVISION.

    A language model of `transformers` with more than `max_converted` weights is not converted, and is a black box.
    """
    path = Path(name)
    with errors_prefixed_with(name):
        # These prefixes, and the file suffixes in `READERS`, name automata. The message names cachestate's commands.
        if str(name).startswith(("zoo:", "regex:")) or (path.suffix.lower() in READERS and path.name != "config.json"):
            raise Error("this is not a model; `compile` and `verify` take automata, and `check` takes the model first")
        path, fetch = _locate(name)
        settings = _library_settings(path, given) if path.is_dir() else None
        has_other_files = path.is_dir() and any(file.suffix in FILE_SUFFIXES for file in path.iterdir())
        if settings is not None and has_other_files and not _has_library_weights(path, settings):
            settings = None  # the folder has a config of `transformers`, but its weights were saved in another way
        source = None if settings is None else library.Source(settings, given, path, partial(_stored_state, path))
        # `left_to_library` returns a black box for a language model that is too large to convert, and otherwise None.
        if source is not None and (model := library.left_to_library(source, fetch, max_converted)) is not None:
            return model
        fetch()
        if source is not None and _has_library_weights(path, source.settings):
            return library.from_folder(source)
        files = _files_in(path) if path.is_dir() else _shards(path)
        return from_content(_read(path) if files == [path] else _content_of(files), given, files[0].parent)


def read_tokenizer(name: PathLike, tokens: int) -> Tokenizer | None:
    """Load the tokenizer in a folder or on the Hub, if there is one, for a model whose vocabulary size is `tokens`."""
    with errors_prefixed_with(name), library.quietly():
        return Tokenizer.in_folder(_locate(name)[0], tokens)


def _locate(name: PathLike) -> tuple[Path, Callable[[], Path]]:
    """Return the local path for a name, and a function that returns the same path once the weights are there.

    For a name on the Hub, only the config and the tokenizer are downloaded at once, so that a model that is refused
    costs no download of its weights.
    """
    path = Path(name)
    is_local = path.exists() or path.suffix in FILE_SUFFIXES or (len(path.parts) > 1 and path.parent.is_dir())
    if not is_local and (on_hub := HUB_NAME.fullmatch(str(name))):
        with library.quietly():
            return _snapshot(on_hub[1], on_hub[2], HUB_FILES), partial(_download, on_hub[1], on_hub[2])
    path = path.parent if path.name == "config.json" and path.is_file() else path
    return path, partial(Path, path.absolute())


def _library_settings(folder: Path, given: Settings) -> Settings | None:
    """Return the config of a folder that `transformers` saved, or None for any other folder.

    A folder that holds only a PEFT adapter gets the config of its base model.
    """
    if (folder / library.ADAPTER).is_file() and not (folder / "config.json").is_file():
        base = str(read_json(folder / library.ADAPTER).get("base_model_name_or_path"))
        with errors_prefixed_with(f"its base model {base}"):
            return read_json(_locate(base)[0] / "config.json") | dict(given)
    settings = (read_json(folder / "config.json") if (folder / "config.json").is_file() else {}) | dict(given)
    is_saved = "model_type" in settings and ("transformers_version" in settings or "architectures" in settings)
    return settings if is_saved else None


def _has_library_weights(folder: Path, settings: Settings) -> bool:
    """Return whether the folder's weights, or its adapter, are in files that `transformers` looks for."""
    names = *LIBRARY_FILES, library.ADAPTER
    return "transformers_weights" in settings or any((folder / name).is_file() for name in names)


def _content_of(files: list[Path]) -> Any:
    """Return the content of a single file, or the merged state dict of several shards."""
    contents = []
    for file in files:
        with errors_prefixed_with(file.name):
            contents.append(_read(file))
    return (
        contents[0]
        if len(files) == 1
        else {key: tensor for shard in contents for key, tensor in _state_in(shard).items()}
    )


def _stored_state(folder: Path) -> Mapping[str, Tensor]:
    return _state_in(_content_of(_files_in(folder)))


def from_content(content: Any, given: Settings, folder: Path | None = None) -> Transformer | BlackBox:
    """Build a model from the content of a checkpoint.

    `given` overrides the checkpoint's own settings, which override a config file in `folder`. That file is read only if
    the checkpoint has no settings, or lacks one that is needed. Last come stray top-level values (`_loose_settings`).
    """
    if isinstance(content, Mapping) and isinstance(content.get("format"), str) and content["format"] == FORMAT:
        # This is cachestate's own model file.
        model = _from_model_file(content)
        stored = vars(config_of(model)) | model.config  # `model.config` alone omits the settings at their defaults
        if changed := [key for key, value in given.items() if value not in (None, stored.get(key))]:
            raise Error(f"a model file holds its whole config, and `config=` cannot change its {', '.join(changed)}")
        return model
    given = dict(given)
    chosen, stored_settings = _model_in(content, given.pop(STATE_KEY, None)), _settings_in(content)
    loose = _loose_settings(content)
    if stored_settings or folder is None:
        try:
            return _from_state(chosen, loose | stored_settings | given, given, folder)
        except MissingSetting:
            if folder is None:
                raise
    beside = {key: value for path in _config_files(folder) for key, value in flattened(read_json(path)).items()}
    return _from_state(chosen, loose | beside | stored_settings | given, given, folder)


def _from_state(chosen: Any, settings: Settings, given: Settings, folder: Path | None) -> Transformer | BlackBox:
    """Convert `chosen`, which is a state dict or the `Record` of a pickled module."""
    is_pickled, state = is_module(chosen), _tensors_in(chosen)
    c = Conversion(state)  # holds the tensors while they are renamed and reshaped; sets masks aside in `c.buffers`
    if (layout := layout_of(c, settings)) is not None:
        model = from_file(c, layout, settings, given, attributes_of(chosen) if is_pickled else {}, folder)
        if is_pickled:
            check_classes(chosen, config_of(model), given)  # raises if a submodule's class contradicts the result
        return model
    # Otherwise it must be a model of `transformers`, whose family is its `model_type`.
    if (family := family_of(c, settings)) is None:
        raise unknown_layout(c)
    # `complete_config` infers missing sizes from the tensors, and renames any of the `HEAD_COUNT_KEYS` (the usual names
    # for the number of heads) to the family's own. So those do not count among the user's `explicit` keys.
    settings, explicit = complete_config(c, settings, family), given.keys() - set(HEAD_COUNT_KEYS)
    if is_pickled and qualified_name(chosen).startswith("transformers."):
        settings["architectures"] = [class_name(chosen)]
    # `transformers` rebuilds the module from the settings. A pickled module must have the same layers as that one.
    check = partial(check_against_rebuilt, chosen) if is_pickled else lambda module: None
    rebuilt = library.from_tensors(c, library.Source(settings, explicit, folder, partial(dict, state)), check)
    if isinstance(rebuilt, Transformer):
        with_buffers(config_of(rebuilt), rebuilt.weights, c.buffers)  # raises if a saved mask contradicts the config
    return rebuilt


def _from_model_file(content: Mapping[str, Any]) -> Transformer:
    """Load the content of a file in cachestate's own format."""
    if type(content.get("version")) is not int or content["version"] != VERSION:
        raise Error(f"model format version {content.get('version')!r} is not one that this release reads")
    for key in ("config", "weights"):
        if key not in content:
            raise Error(f'the model file has no "{key}"')
    return Transformer.from_weights(content["config"], content["weights"])


def _config_files(folder: Path) -> list[Path]:
    """Return the config files in the folder. For a trainer's `checkpoints/`, those in its parent come first."""
    folders = [folder.resolve().parent, folder] if folder.resolve().name == "checkpoints" else [folder]
    return [directory / name for directory in folders for name in CONFIG_FILES if (directory / name).is_file()]


def _is_state(part: Any) -> bool:
    """Return whether this is a state dict: all tensors, and unlike a dictionary of metrics, with a dot in some key."""
    if not isinstance(part, Mapping):
        return False
    return all(isinstance(value, Tensor) for value in part.values()) and any("." in str(name) for name in part)


def _state_in(content: Any) -> Mapping[str, Tensor]:
    return _tensors_in(_model_in(content))


def _tensors_in(chosen: Any) -> Mapping[str, Tensor]:
    """Return a state dict unchanged, or all of a module's tensors, including those that `state_dict` leaves out."""
    return state_of(chosen, whole=True) if is_module(chosen) else chosen


def _model_in(content: Any, wanted: object = None) -> Any:
    """Return the state dict or module under the key `wanted`.

    By default, take the one under a key in `STATE_KEYS`, or else the only one, which may be `content` itself.
    """
    if not is_module(content) and not isinstance(content, Mapping):
        raise Error(f"the file holds a {qualified_name(content).removeprefix('builtins.')}, not a checkpoint")
    if not (models := {} if is_module(content) else _models_in(content)):
        if wanted is not None:
            raise Error(f"the file holds one model under no key, so {STATE_KEY} has nothing to choose")
        if is_module(content):
            return content
        if not (tensors := {key: value for key, value in content.items() if isinstance(value, Tensor)}):
            raise Error("the architecture is unknown: the file holds no dictionary of tensors")
        return tensors
    key = None if wanted is None else str(wanted)
    if key is None:
        usual = (key for name in STATE_KEYS for key in models if key.rpartition(".")[2] == name)
        outer = [key for key in models if key in content] or list(models)  # top-level keys come before nested ones
        key = next((key for key in usual if key in outer), outer[0] if len(outer) == 1 else None)
    others = [other for other in models if other != key]
    advice = f"`config='{json.dumps({STATE_KEY: others[0]})}'`" if others else ""
    if key not in models:
        raise Error(f"the file holds the models {', '.join(models)}; choose one as in {advice}")
    if others and wanted is None:
        warn(f"the weights are read from {key}; the file also holds {', '.join(others)}: choose with {advice}")
    return models[key]


def _models_in(content: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the state dicts and modules by key. A nested one's key is a path, such as `ema.module`."""
    parts = {str(key): part for key, part in content.items()}
    for key, part in content.items():
        parts |= {f"{key}.{name}": inner for name, inner in part.items()} if isinstance(part, Mapping) else {}
    return {key: part for key, part in parts.items() if _is_state(part) or is_module(part)}


def _loose_settings(content: Any) -> dict[str, Any]:
    """Return the top-level numbers and strings whose keys suggest an architecture setting, such as `n_head`."""
    items = content.items() if isinstance(content, Mapping) else ()
    plain = {key: value for key, value in items if isinstance(key, str) and isinstance(value, int | float | str)}
    return {key: value for key, value in flattened(plain).items() if NETWORK_KEY.search(key)}


def _settings_in(content: Any) -> dict[str, Any]:
    """Return the settings that a checkpoint holds.

    If it has nanoGPT's `model_args` or a TransformerLens config, only that is used (with nanoGPT's dataset name). Any
    other settings in such a checkpoint are those of the training script, and may be stale.
    """
    if is_module(content):
        return settings_of(content)
    if isinstance(arguments := content.get("model_args"), Mapping):
        return {
            "dataset": nested_settings(content).get("dataset", ""),
            **flattened(arguments),
            "model_args": list(arguments),  # its keys, so that the converter can check for unknown ones
        }
    for part in content, *content.values():
        if {"d_model", "d_head"} <= set(fields_of(part)):  # a TransformerLens config, under any key
            scalars = {key: value for key, value in fields_of(part).items() if not isinstance(value, Mapping | Tensor)}
            return flattened(scalars)
    from_modules = {
        key: value for part in content.values() if is_module(part) for key, value in settings_of(part).items()
    }
    # `flattened` lifts nested settings to the top level, and `nested_settings` collects those under keys like `config`.
    with_d_model = [flattened(part) for part in content.values() if isinstance(part, Mapping) and "d_model" in part]
    return from_modules | nested_settings(content) | (with_d_model[0] if with_d_model else {})


def _read(path: Path) -> Any:
    if path.suffix != ".safetensors":
        return read_torch_file(path)
    try:
        with safe_open(path, "pt") as file:
            state, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
        # Tied tensors are stored once, and the metadata maps each other name to the stored one.
        return state | {name: state[kept] for name, kept in metadata.items() if kept in state and name not in state}
    except OSError as error:
        raise Error(f"cannot be read ({first_line(error)})") from error
    except (SafetensorError, TypeError) as error:
        raise Error(f"the file is cut off or damaged ({first_line(error)})") from error


def _files_in(folder: Path) -> list[Path]:
    """Return the folder's checkpoint file, or its shards. Raise if the folder has no checkpoint, or several."""
    if (usual := next((folder / name for name in USUAL_FILES if (folder / name).is_file()), None)) is not None:
        return [usual]
    files = sorted(path for path in folder.iterdir() if path.suffix in FILE_SUFFIXES and path.name not in TRAINER_FILES)
    files = [path for path in files if SHARD.fullmatch(path.name)] or files
    files = [path for path in files if path.name.startswith(("model", "pytorch_model"))] or files
    if not files and (runs := sorted(folder.glob("checkpoint-*"), key=lambda path: (len(path.name), path.name))):
        raise Error(f"this is the folder of a training run; name one of its checkpoints, such as {runs[-1]}")
    if not files:
        raise Error("the folder holds neither model.safetensors nor any other checkpoint")
    files = [path for path in files if path.suffix == ".safetensors" and SHARD.fullmatch(path.name)] or files
    if _shards(files[0]) != files:
        raise Error(f"the folder holds several checkpoints ({files[0].name}, {files[-1].name}); name one")
    return files


def _shards(path: Path) -> list[Path]:
    """Return all shards of the checkpoint to which this file belongs, or only the file if it is not a shard."""
    if not (shard := SHARD.fullmatch(path.name)) or not path.is_file():
        return [path]
    parts = {other: SHARD.fullmatch(other.name) for other in path.parent.iterdir()}
    return sorted(other for other, part in parts.items() if part and part.groups() == shard.groups())


def _download(name: str, revision: str | None) -> Path:
    """Download a model's weights from the Hub, and return its folder."""
    for weights in "*model*.safetensors*", "*model*.bin*":
        if any((folder := _snapshot(name, revision, (*HUB_FILES, weights))).glob(weights)):
            break
    return folder


def _snapshot(name: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    """Download the files that match the patterns into the Hub's cache, and return their folder."""
    import huggingface_hub

    try:
        ignored = ["*/*", "openvino*"]
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=[*patterns], ignore_patterns=ignored
            )
        )
    except Exception as error:  # the hub's errors come from whichever HTTP library it uses
        which = "of that name" if revision is None else "of that name at that revision"
        raise Error(f"there is no such file, and Hugging Face gave no model {which} ({first_line(error)})") from error
