"""Checkpoints of other programs, each converted into our one model."""

import re
from pathlib import Path
from typing import Any

from cachestate.automata.formats import READERS
from cachestate.base.errors import Error
from cachestate.base.files import PathLike, naming
from cachestate.transformer.checkpoints import huggingface
from cachestate.transformer.checkpoints.lens import from_lens
from cachestate.transformer.checkpoints.nanogpt import from_nanogpt
from cachestate.transformer.checkpoints.pickles import read_torch_file
from cachestate.transformer.model import FORMAT, VERSION, Transformer, set_tokenizer

FILE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".safetensors")


def read_model(name: PathLike) -> Transformer:
    path = Path(name)
    with naming(name):
        if str(name).startswith(("zoo:", "regex:")) or (path.suffix.lower() in READERS and path.name != "config.json"):
            raise Error("this is not a model; `compile` and `verify` take automata, and `check` takes the model first")
        local = path.exists() or path.suffix in FILE_SUFFIXES or (len(path.parts) > 1 and path.parent.is_dir())
        if not local and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(name)):
            return huggingface.from_folder(huggingface.download(str(name)))
        if path.is_file() and re.fullmatch(r"config\.json|model.*\.safetensors|pytorch_model.*\.bin", path.name):
            path = path.parent
        if path.is_dir():
            if (path / "config.json").exists() or not (path / "ckpt.pt").exists():
                return huggingface.from_folder(path)
            path /= "ckpt.pt"
        return from_dictionary(read_torch_file(path), path.parent)


def from_dictionary(content: Any, folder: Path | None = None) -> Transformer:
    if not isinstance(content, dict):
        raise Error(f"the file holds a {type(content).__name__}, not a checkpoint")
    if content.get("format") == FORMAT:
        if type(content.get("version")) is not int or content["version"] != VERSION:
            raise Error(f"model format version {content.get('version')!r} is not one that this release reads")
        for key in ("config", "weights"):
            if key not in content:
                raise Error(f'the model file has no "{key}"')
        return Transformer.from_weights(content["config"], content["weights"])
    if "model_args" in content:
        return from_nanogpt(content, folder)
    parts = [part for part in (content, *content.values()) if isinstance(part, dict)]
    if states := [part for part in parts if "embed.W_E" in part]:
        if not (configs := [part for part in parts if "d_model" in part]):
            raise Error(
                "a TransformerLens state does not say its activation or normalisation; "
                'save {"cfg": model.cfg.to_dict(), "state_dict": model.state_dict()}'
            )
        return from_lens(states[0], configs[0])
    raise Error("the architecture is unknown: this is not a cachestate, nanoGPT or TransformerLens checkpoint")


def from_object(model: Any) -> Transformer:
    packages = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    if isinstance(model, dict):
        return from_dictionary(model)
    if "transformers" in packages and hasattr(model, "state_dict"):
        return huggingface.from_state(model.state_dict(), model.config.to_dict(), {}, set())
    if "transformer_lens" in packages and hasattr(model, "cfg"):
        converted = from_lens(model.state_dict(), vars(model.cfg))
        if (tokenizer := model.tokenizer) is not None:
            names = tokenizer.convert_ids_to_tokens(range(min(len(tokenizer), model.cfg.d_vocab)))
            converted = converted.with_vocab(names + [f"<unused {n}>" for n in range(len(names), model.cfg.d_vocab)])
            set_tokenizer(converted, tokenizer.encode)
        return converted
    raise Error(f"a {type(model).__name__} is not a model that cachestate can read; see Transformer.from_weights")
