"""Checkpoints of other programs, each converted into our one model."""

from pathlib import Path
from typing import Any

from cachestate.automata.errors import Error
from cachestate.automata.files import PathLike, naming
from cachestate.transformer.checkpoints.pickles import read_torch_file
from cachestate.transformer.model import FORMAT, VERSION, Transformer


def read_model(path: PathLike) -> Transformer:
    with naming(path):
        return from_dictionary(read_torch_file(Path(path)))


def from_dictionary(content: Any) -> Transformer:
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise Error("not a cachestate model file")
    if type(content.get("version")) is not int or content["version"] != VERSION:
        raise Error(f"model format version {content.get('version')!r} is not one that this release reads")
    for key in ("config", "weights"):
        if key not in content:
            raise Error(f'the model file has no "{key}"')
    return Transformer.from_weights(content["config"], content["weights"])


def from_object(model: Any) -> Transformer:
    raise Error(f"a {type(model).__name__} is not a model that cachestate can read")
