"""From a name to a model: which files it stands for, and what in them is the state and what the config."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from cachestate.automata.formats import READERS
from cachestate.automata.interop import optional
from cachestate.base.errors import Error, first_line
from cachestate.base.files import PathLike, naming
from cachestate.transformer.checkpoints.huggingface import family_of
from cachestate.transformer.checkpoints.layouts import from_state
from cachestate.transformer.checkpoints.modules import is_module, settings_of, state_of
from cachestate.transformer.checkpoints.pickles import read_torch_file
from cachestate.transformer.checkpoints.settings import (
    Missing,
    Settings,
    fields_of,
    flattened,
    held_in,
    kind_of,
    read_json,
)
from cachestate.transformer.model import FORMAT, VERSION, Transformer

FILE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".safetensors")
# What a folder stands for, in the order in which transformers looks; and then nanoGPT's.
USUAL_FILES = (
    "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json", "ckpt.pt",
)  # fmt: skip
SHARD = re.compile(r"(.*)-\d+-of-(\d+\.\w+)")
CONFIG_FILES = "train_config.json", "config.json"  # of the two, the later is believed
STATE_KEYS = (
    "state_dict",
    "model",
    "model_state_dict",
    "model_state",
    "weights",
)  # the model's own, beside an average's or an optimiser's
HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\S+))?")
HUB_FILES = "config.json", "tokenizer*.json", "vocab.json", "vocab.txt", "merges.txt", "added_tokens.json"


def read_model(name: PathLike, given: Settings) -> Transformer:
    """`given` is `--config`."""
    path = Path(name)
    with naming(name):
        if str(name).startswith(("zoo:", "regex:")) or (path.suffix.lower() in READERS and path.name != "config.json"):
            raise Error("this is not a model; `compile` and `verify` take automata, and `check` takes the model first")
        local = path.exists() or path.suffix in FILE_SUFFIXES or (len(path.parts) > 1 and path.parent.is_dir())
        if not local and (on_hub := HUB_NAME.fullmatch(str(name))):
            path = _download(*on_hub.groups())
        if path.name == "config.json" and path.is_file():
            path = path.parent
        files = _files_in(path) if path.is_dir() else _shards(path)
        if files == [path]:
            return from_content(_read(path), given, path.parent)
        contents = []
        for file in files:
            with naming(file.name):
                contents.append(_read(file))
        if len(files) > 1:
            contents = [{key: tensor for shard in contents for key, tensor in _state_in(shard).items()}]
        return from_content(contents[0], given, files[0].parent)


def from_content(content: Any, given: Settings, folder: Path | None = None) -> Transformer:
    """`given` is believed before the checkpoint's own settings, and those before a config file in `folder`."""
    if isinstance(content, Mapping) and isinstance(content.get("format"), str) and content["format"] == FORMAT:
        return _our_own(content)
    state, own = _state_in(content), _settings_in(content)
    if own or folder is None:
        try:
            return from_state(state, own | dict(given), folder)
        except Missing:
            if folder is None:
                raise
    beside = {key: value for path in _config_files(folder) for key, value in flattened(read_json(path)).items()}
    return from_state(state, beside | own | dict(given), folder)


def _our_own(content: Mapping[str, Any]) -> Transformer:
    if type(content.get("version")) is not int or content["version"] != VERSION:
        raise Error(f"model format version {content.get('version')!r} is not one that this release reads")
    for key in ("config", "weights"):
        if key not in content:
            raise Error(f'the model file has no "{key}"')
    return Transformer.from_weights(content["config"], content["weights"])


def _config_files(folder: Path) -> list[Path]:
    """A trainer's `checkpoints/` lies in the folder of its run, where the settings are."""
    folders = [folder.resolve().parent, folder] if folder.resolve().name == "checkpoints" else [folder]
    return [own / name for own in folders for name in CONFIG_FILES if (own / name).is_file()]


def _is_state(part: Any) -> bool:
    """A dictionary of metrics may hold tensors too, but under plain names."""
    if not isinstance(part, Mapping):
        return False
    return all(isinstance(value, Tensor) for value in part.values()) and any("." in str(name) for name in part)


def _state_in(content: Any) -> Mapping[str, Tensor]:
    if is_module(content):
        return state_of(content)
    if not isinstance(content, Mapping):
        raise Error(f"the file holds a {kind_of(content).removeprefix('builtins.')}, not a checkpoint")
    inner = [item for part in content.values() if isinstance(part, Mapping) for item in part.items()]
    for items in content.items(), inner:
        found = {key: part for key, part in items if _is_state(part) or is_module(part)}
        keys = [key for key in STATE_KEYS if key in found][:1] or list(found)
        if len(keys) > 1 and "embed.W_E" not in fields_of(found[keys[0]]):  # of those, the first has always been read
            raise Error(
                f"the file holds several models ({', '.join(map(str, keys))}); save the one that you mean alone"
            )
        if keys:
            return _state_in(found[keys[0]])
    if not (tensors := {key: value for key, value in content.items() if isinstance(value, Tensor)}):
        raise Error("the architecture is unknown: the file holds no dictionary of tensors")
    return tensors


def _settings_in(content: Any) -> dict[str, Any]:
    """A library's own config stands alone: what is saved beside it is the trainer's, and may be stale."""
    if is_module(content):
        return settings_of(content)
    if isinstance(arguments := content.get("model_args"), Mapping):
        return {"dataset": held_in(content).get("dataset", ""), **flattened(arguments), "model_args": list(arguments)}
    for part in content, *content.values():
        if {"d_model", "d_head"} <= set(fields_of(part)):  # TransformerLens's, under any key
            own = {key: value for key, value in fields_of(part).items() if not isinstance(value, Mapping | Tensor)}
            return flattened(own)
    found = {key: value for part in content.values() if is_module(part) for key, value in settings_of(part).items()}
    sized = [flattened(part) for part in content.values() if isinstance(part, Mapping) and "d_model" in part]
    return found | held_in(content) | (sized[0] if sized else {})


def _read(path: Path) -> Any:
    if path.suffix != ".safetensors":
        return read_torch_file(path)
    try:
        with safe_open(path, "pt") as file:
            state, notes = {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
        # Of tied tensors only one is stored, and the notes say which others it stands for.
        return state | {name: state[kept] for name, kept in notes.items() if kept in state and name not in state}
    except OSError as error:
        raise Error(f"cannot be read ({first_line(error)})") from error
    except (SafetensorError, TypeError) as error:
        raise Error(f"the file is cut off or damaged ({first_line(error)})") from error


def _files_in(folder: Path) -> list[Path]:
    settings = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    if "architectures" in settings:
        family_of(settings)  # before any weights are read
    chosen = [Path(str(settings["transformers_weights"])).name] if "transformers_weights" in settings else USUAL_FILES
    for name in chosen:
        if (path := folder / name).is_file():
            return _listed(path) if name.endswith(".index.json") else [path]
    files = sorted(path for path in folder.iterdir() if path.suffix in FILE_SUFFIXES)
    files = [path for path in files if path.name.startswith(("model", "pytorch_model"))] or files
    if not files:
        raise Error("the folder holds neither model.safetensors nor any other checkpoint")
    if _shards(files[0]) != files:
        raise Error(f"the folder holds several checkpoints ({files[0].name}, {files[-1].name}); name one")
    return files


def _listed(index: Path) -> list[Path]:
    if not isinstance(places := read_json(index).get("weight_map"), dict) or not places:
        raise Error(f"{index.name} lists no files")
    return [index.parent / name for name in sorted({Path(str(place)).name for place in places.values()})]


def _shards(path: Path) -> list[Path]:
    """A file that is one of several parts stands for them all."""
    if not (own := SHARD.fullmatch(path.name)) or not path.is_file():
        return [path]
    parts = {other: SHARD.fullmatch(other.name) for other in path.parent.iterdir()}
    return sorted(other for other, part in parts.items() if part and part.groups() == own.groups())


def _download(name: str, revision: str | None) -> Path:
    hub = optional("huggingface_hub", "transformers")
    try:
        for weights in "model*.safetensors*", "pytorch_model*.bin*":
            folder = Path(hub.snapshot_download(name, revision=revision, allow_patterns=[*HUB_FILES, weights]))
            if any(folder.glob(weights)):
                break
        return folder
    except Exception as error:  # the hub's errors come from whichever HTTP library it uses
        which = "of that name" if revision is None else "of that name at that revision"
        raise Error(f"there is no such file, and Hugging Face gave no model {which} ({first_line(error)})") from error
