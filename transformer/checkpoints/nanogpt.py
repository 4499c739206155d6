"""nanoGPT's `ckpt.pt`, with the token names of its `meta.pkl`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cachestate.base.errors import Error, first_line
from cachestate.base.files import naming
from cachestate.transformer.checkpoints.families import gpt2
from cachestate.transformer.checkpoints.layers import Conversion
from cachestate.transformer.checkpoints.pickles import read_plain_pickle
from cachestate.transformer.model import Transformer, set_tokenizer, token_ids

ARGUMENTS = {"n_layer", "n_head", "n_embd", "block_size", "bias", "vocab_size", "dropout"}


def from_nanogpt(content: Mapping[str, Any], folder: Path | None) -> Transformer:
    arguments, conversion = content["model_args"], Conversion(content.get("model"))
    if not isinstance(arguments, dict) or not {"n_layer", "n_head"} <= set(arguments):
        raise Error("model_args must give n_layer and n_head")
    if strange := sorted(map(str, set(arguments) - ARGUMENTS)):
        raise Error(f"the option {strange[0]} in model_args is not implemented")
    try:
        config = gpt2(conversion, {**arguments, "activation_function": "gelu"}, transposed=True)
    except (RuntimeError, TypeError, ZeroDivisionError) as error:
        raise Error(f"the tensors do not have the sizes that model_args gives ({first_line(error)})") from error
    conversion.unembed(tied=True)
    model = Transformer.from_weights(config, conversion.finished())
    if folder is None or (names := _token_names(content, folder)) is None:
        return model
    model = model.with_vocab(names)
    set_tokenizer(model, lambda text: token_ids(names, text, "--prompt-text"))
    return model


def _token_names(content: Mapping[str, Any], folder: Path) -> list[str] | None:
    """From `meta.pkl` beside the checkpoint, or in the data folder where nanoGPT keeps it."""
    settings = content.get("config")
    dataset = str(settings.get("dataset")) if isinstance(settings, dict) else ""
    for path in folder / "meta.pkl", folder.resolve().parent / "data" / dataset / "meta.pkl":
        if path.is_file():
            with naming(path):
                meta = read_plain_pickle(path)
                try:
                    names = meta.get("itos") or {token: name for name, token in meta["stoi"].items()}
                    return [str(names[token]) for token in range(len(names))]
                except (AttributeError, KeyError, TypeError):
                    return None
    return None
