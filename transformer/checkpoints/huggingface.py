"""Hugging Face folders, names and live models. A folder needs no more than `safetensors`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from cachestate.automata.formats.json_file import parse
from cachestate.automata.interop import optional
from cachestate.base.errors import Error, first_line, notify
from cachestate.base.files import naming, read_text
from cachestate.transformer.checkpoints import families
from cachestate.transformer.checkpoints.layers import Conversion
from cachestate.transformer.checkpoints.pickles import read_torch_file
from cachestate.transformer.model import Transformer, set_tokenizer

FAMILIES: dict[str, Any] = {"gpt2": families.gpt2, "gpt_neox": families.gpt_neox}
FAMILIES |= dict.fromkeys(["llama", "mistral", "qwen2"], families.llama)
NOT_IMPLEMENTED = re.compile(
    r"add_cross_attention|auto_map|quantization_config|pruned_heads|rope_interleaved|clip_qkv|.*softcap.*|.*alibi.*"
    r"|.*_multiplier|logit_scale|use_qk_norm|is_encoder_decoder"
)
# Options that are read, that are seen in the tensors, or that change nothing in a forward pass.
UNDERSTOOD = re.compile(
    r"_.*|n_.*|num_.*|summary_.*|(use_)?(return_dict.*|cache|bfloat16)|output_.*|.*drop.*|.*_token_id|.*_size|.*_bias|.*dtype"
    r"|rope_.*|rotary_.*|scale_attn_.*|.*norm_eps.*|hidden_act|activation_function|architectures|model_type|head_dim"
    r"|id2label|label2id|initializer_range|transformers_version|task_specific_params|tie_.*|pretraining_tp|problem_type"
    r"|reorder_and_upcast_attn|use_parallel_residual|partial_rotary_factor|(use_)?sliding_window|max_.*|layer_types"
    r"|is_llama_config|is_decoder|gradient_checkpointing|loss_type|chunk_size_feed_forward"
)


def download(name: str) -> Path:
    hub = optional("huggingface_hub", "transformers")
    wanted = ["config.json", "tokenizer*.json", "vocab.json", "merges.txt", "added_tokens.json", "model*.safetensors"]
    try:
        folder = Path(hub.snapshot_download(name, allow_patterns=wanted))
        if not any(folder.glob("*.safetensors")):
            hub.snapshot_download(name, allow_patterns=["pytorch_model*.bin"])
        return folder
    except Exception as error:  # the hub's errors come from whichever HTTP library it uses
        raise Error(
            f"there is no such file, and Hugging Face gave no model of that name ({first_line(error)})"
        ) from error


def from_folder(folder: Path) -> Transformer:
    settings = _json(folder / "config.json")
    _family(settings)
    state: dict[str, Tensor] = {}
    for path in sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin")):
        with naming(path.name):
            try:
                state |= load_file(path) if path.suffix == ".safetensors" else read_torch_file(path)
            except (SafetensorError, OSError, TypeError) as error:
                raise Error(f"the file is cut off or damaged ({first_line(error)})") from error
    if not state:
        raise Error("the folder holds neither model.safetensors nor pytorch_model.bin")
    names, special = _token_names(folder)
    model = from_state(state, settings, names, special)
    if names:
        set_tokenizer(model, lambda text: _encode(folder, text))
    return model


def from_state(state: Any, settings: Mapping[str, Any], names: Mapping[int, str], special: set[int]) -> Transformer:
    conversion = Conversion(state)
    try:
        config = _family(settings)(conversion, settings)
    except KeyError as error:
        raise Error(f"config.json has no {error}") from error
    except (RuntimeError, TypeError, IndexError, ZeroDivisionError, AttributeError) as error:
        raise Error(f"the tensors do not have the sizes that the config gives ({first_line(error)})") from error
    classifier = conversion.unembed(settings.get("tie_word_embeddings", settings["model_type"] == "gpt2"))
    weights = conversion.finished()
    tokens = range(len(weights["embed.W_E"]))
    if names and max(names) in tokens:
        config["vocab"] = [names.get(token, f"<unused {token}>") for token in tokens]
    if classifier:
        labels = {str(key): name for key, name in (settings.get("id2label") or {}).items()}
        config["outputs"] = [labels.get(str(n), f"LABEL_{n}") for n in range(weights["unembed.W_U"].shape[1])]
    marked = [settings.get(f"{kind}_token_id") for kind in ("bos", "eos", "pad")]
    config["special"] = sorted(token for token in {*special, *(m for m in marked if type(m) is int)} if token in tokens)
    config["prompt"] = marked[:1] if type(marked[0]) is int and marked[0] in tokens else None
    config["act_fn"] = {"swish": "silu"}.get(config["act_fn"], config["act_fn"])
    return Transformer.from_weights(config, weights)


def _family(settings: Mapping[str, Any]) -> Any:
    if not isinstance(kind := settings.get("model_type"), str) or kind not in FAMILIES:
        raise Error(
            f"the architecture {kind!r} is not implemented; model_type may be {', '.join(FAMILIES)}, "
            "and Transformer.from_weights takes weights that you rename yourself"
        )
    for key, value in settings.items():
        if value and NOT_IMPLEMENTED.fullmatch(key):
            raise Error(f"the config option {key} is not implemented")
    if strange := [key for key, value in settings.items() if value and not UNDERSTOOD.fullmatch(key)]:
        notify(f"{kind} has no config option {', '.join(strange)}; if your own code reads it, the logits will differ")
    return FAMILIES[kind]


def _json(path: Path) -> dict[str, Any]:
    with naming(path.name):
        if not isinstance(content := parse(read_text(path)), dict):
            raise Error("the file must hold a JSON object")
        return content


def _token_names(folder: Path) -> tuple[dict[int, str], set[int]]:
    """The tokenizer's names by id, and its special tokens."""
    try:
        if (folder / "tokenizer.json").is_file():
            tokenizer = _json(folder / "tokenizer.json")
            listed, added = tokenizer["model"]["vocab"], tokenizer.get("added_tokens") or []
            ids = listed if isinstance(listed, dict) else {name: token for token, (name, _) in enumerate(listed)}
            names = {token: name for name, token in ids.items()} | {token["id"]: token["content"] for token in added}
            return names, {token["id"] for token in added if token.get("special")}
        files = [folder / name for name in ("vocab.json", "added_tokens.json") if (folder / name).is_file()]
        return {int(token): name for path in files for name, token in _json(path).items()}, set()
    except (KeyError, TypeError, ValueError) as error:
        raise Error("the tokenizer's files hold no vocabulary that can be read") from error


def _encode(folder: Path, text: str) -> list[int]:
    if (folder / "tokenizer.json").is_file():
        return (
            optional("tokenizers", "transformers").Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
        )
    return (
        optional("transformers", "transformers")
        .AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        .encode(text)
    )
