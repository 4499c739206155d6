"""Checkpoints of `transformers`, loaded by that library with no remote code, and then converted as any live module is.

The library is imported only here and in `tokenizer.py`, on first use, since that takes seconds.
"""

from __future__ import annotations

import json
import re
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cachestate.models.black_box import BlackBox
from cachestate.models.checkpoints import huggingface
from cachestate.models.checkpoints.keys import check_keys, is_harmless, refuse
from cachestate.models.checkpoints.layers import Conversion, bare_name
from cachestate.models.checkpoints.layouts import check_sizes, from_module
from cachestate.models.checkpoints.live import from_own_copy
from cachestate.models.checkpoints.settings import Settings, read_json
from cachestate.models.checkpoints.tokenizer import Tokenizer, former_tokenizers
from cachestate.models.function_checks import coarsest
from cachestate.models.model import config_of, origin_of, set_config
from cachestate.models.shapes import MAX_WEIGHTS
from cachestate.models.transformer import Transformer
from cachestate.util.errors import Error, LimitError, first_line

ADAPTER = "adapter_config.json"
HEADS = {  # in the order in which they are tried, each with the name of the library's list of its models
    "ForCausalLM": "CAUSAL_LM",
    "ForSequenceClassification": "SEQUENCE_CLASSIFICATION",
    "ForTokenClassification": "TOKEN_CLASSIFICATION",
    "ForMaskedLM": "MASKED_LM",
}
HEAD_OF_TASK = {  # by the `task_type` of an adapter
    "CAUSAL_LM": "ForCausalLM",
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
}
MAX_BLOCKS = 1000  # even a model without storage takes time and memory for each block
NEEDS_CODE = "auto_map", "quantization_config"  # options that need other code than the library's own
UNDECLARED = {"is_causal", "head_dim"}  # the library reads these even where the config class does not list them
# Options that earlier versions of the library wrote into every config, at values that change nothing.
RETIRED = {
    "n_ctx", "task_specific_params", "output_past", "is_llama_config", "rope_interleaved", "position_embedding_type",
    "temperature", "top_k", "top_p", "typical_p", "length_penalty", "repetition_penalty", "num_beams",
    "num_beam_groups", "num_return_sequences", "max_window_layers", "sliding_window",
}  # fmt: skip
OF_PRETRAINING = re.compile(r"(^|\.)(pooler|cls)\.")  # heads that BERT's classifiers inherit, and do not use


@dataclass(frozen=True)
class Source:
    """A model as its files describe it."""

    settings: Settings  # its config, with the user's own keys
    explicit: Collection[str]  # those keys
    folder: Path | None  # which may hold a tokenizer
    stored: Callable[[], Mapping[str, Tensor]]  # reads the tensors as they are in the file


def knows(family: object) -> bool:
    from transformers import CONFIG_MAPPING

    return isinstance(family, str) and family in CONFIG_MAPPING


def from_folder(source: Source) -> Transformer | BlackBox:
    """What `from_pretrained` gives, with the folder's adapter if it has one."""
    assert source.folder is not None
    with quietly():
        if not (source.folder / ADAPTER).is_file():
            return _named(_module(source, source.folder), source)
        return _named(_adapted(source, source.folder), source)


def _adapted(source: Source, folder: Path) -> nn.Module:
    """The adapter's task chooses the head. The library reports no tensor that the base model lacks for that head, and
    draws it at random; so two loads must agree.
    """
    if not find_spec("peft"):
        raise Error("the folder holds an adapter, and transformers would load the model without it: pip install peft")
    head = HEAD_OF_TASK.get(str(read_json(folder / ADAPTER).get("task_type")))
    if head is None or _architecture(source.settings).endswith(head):
        return _module(source, folder)
    source = replace(source, settings={**source.settings, "architectures": [head]})
    module, again = _module(source, folder), _module(source, folder).state_dict()
    for name, tensor in module.state_dict().items():
        if ".original_module." not in name and not torch.equal(tensor, again[name]):  # the adapter replaces those
            raise Error(f"neither the adapter nor its base model holds the tensor {name}; save the merged model")
    return module


def from_tensors(c: Conversion, source: Source, check: Callable[[nn.Module], None]) -> Transformer | BlackBox:
    """The library's module with the tensors of one file. `check` may refuse that module before it is converted.

    The module that was saved is not at hand, so no gap to its logits is reported.
    """
    with quietly():
        check(module := _module(source, c.left))
        model = _named(module, source)
    return set_config(model, config_of(model), replace(origin_of(model), conversion_error=None))


def check_config(settings: Settings) -> None:
    """Refuse a model before its weights are fetched, if its config alone shows that it will be refused."""
    with quietly():
        _skeletons(_config(settings), settings)


@contextmanager
def quietly() -> Iterator[None]:
    """Without the library's log, warnings and progress bars. What matters in them is reported by our own checks."""
    from transformers.utils import logging

    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.filterwarnings("ignore", module="transformers|peft|huggingface_hub")
            yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:  # a config or a file that is broken can make the library raise nearly anything
        raise Error(f"transformers cannot load {what} ({first_line(error)})") from error


def _config(settings: Settings) -> Any:
    """Read from a file, since that is where the library adapts the configs of its earlier versions."""
    from transformers import AutoConfig

    if settings.get("is_encoder_decoder"):
        raise Error("a model with an encoder and a decoder takes two inputs; give a Python file that defines `model`")
    refuse(str(settings["model_type"]), [key for key in NEEDS_CODE if settings.get(key)])
    if not knows(settings["model_type"]):
        raise Error(f"transformers has no architecture {settings['model_type']!r}; give a Python file with `model`")
    if any(re.search(r"layers?$", key) and type(size) is int and size > MAX_BLOCKS for key, size in settings.items()):
        raise LimitError(f"the config gives more than {MAX_BLOCKS:,} blocks, which is the limit")
    # An `_implementation` may name a kernel that the library would fetch and run.
    plain = {key: value for key, value in settings.items() if "_implementation" not in key and _is_json(value)}
    with tempfile.TemporaryDirectory() as folder, _refusing("the config"):
        (Path(folder) / "config.json").write_text(json.dumps(plain))
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _is_json(value: object) -> bool:
    with suppress(TypeError, ValueError, RecursionError):
        return bool(json.dumps(value))
    return False


def _architecture(settings: Settings) -> str:
    listed = settings.get("architectures")
    return str(listed[0]) if isinstance(listed, list) and listed else ""


def _skeletons(config: Any, settings: Settings) -> dict[Any, Any]:
    """For each Auto class that may load it, the module without storage. If the config names a head, only that."""
    import transformers

    found = {}
    for head in [head for head in HEADS if _architecture(settings).endswith(head)] or HEADS:
        auto = getattr(transformers, f"AutoModel{head}")
        if type(config) in getattr(transformers, f"MODEL_FOR_{HEADS[head]}_MAPPING"):
            with torch.device("meta"), _refusing("a model of these sizes"):
                found[auto] = auto.from_config(config, trust_remote_code=False)
    if not found:
        raise Error(f"a {config.model_type} is neither a language model nor a classifier of tokens")
    if (weights := min(module.num_parameters() for module in found.values())) > MAX_WEIGHTS:
        raise LimitError(f"the model has {weights:,} weights, and the limit is {MAX_WEIGHTS:,}")
    return found


def _module(source: Source, weights: Path | Mapping[str, Tensor]) -> nn.Module:
    """With the first head that uses every tensor and lacks none. The library would fill a gap with random numbers."""
    config, faults = _config(source.settings), []
    _check_unread(config, source)
    for auto, skeleton in _skeletons(config, source.settings).items():
        options = {"config": config, "output_loading_info": True, "ignore_mismatched_sizes": True}
        with _refusing("the weights"):
            if isinstance(weights, Path):
                module, found = auto.from_pretrained(weights, trust_remote_code=False, weights_only=True, **options)
            else:
                theirs = {bare_name(name): name for name in skeleton.state_dict()}
                state = {theirs.get(name, name): tensor for name, tensor in weights.items()}
                dtype = coarsest(tensor.dtype for tensor in state.values())
                module, found = type(skeleton).from_pretrained(None, state_dict=state, dtype=dtype, **options)
        if not (own := _faults(found, config.model_type)):
            module.config.architectures = [type(module).__name__]
            return module.eval()
        faults.append(own)
    if (name := _architecture(source.settings)).endswith("Model") and not name.endswith("HeadModel"):
        raise Error(f"a {name} has no head, and so gives no logits; give a Python file whose `model` adds one")
    raise Error(min(faults, key=len)[0])


def _faults(found: Mapping[str, Any], family: str) -> list[str]:
    if any("lora_" in name for name in {*found["unexpected_keys"], *found["missing_keys"]}):
        return ["transformers cannot load this kind of adapter; save the model that peft's merge_and_unload() gives"]
    return [
        *(
            f"the tensor {name} has shape {list(stored)}, but the config's sizes give {list(built)}; correct the config"
            for name, stored, built in sorted(found["mismatched_keys"])
        ),
        *(
            f"the tensor {name} is not part of a {family} of the sizes that the config gives; correct the config, or "
            "give a Python file that defines `model`"
            for name in sorted(found["unexpected_keys"])
            if not OF_PRETRAINING.search(name)
        ),
        *(f"the tensor {name}, which this {family} needs, is missing" for name in sorted(found["missing_keys"])),
    ]


def _undeclared(config: Any, settings: Settings) -> dict[str, Any]:
    """The settings that the library keeps without reading them."""
    with _refusing("the config"):
        kept = config.to_dict().keys() - type(config)().to_dict().keys() - UNDECLARED
    return {key: value for key, value in settings.items() if key in kept}


def _check_unread(config: Any, source: Source) -> None:
    """A key that the library ignores is ignored by its users' models too, but a subclass of their own may read it."""
    import transformers

    unread, name = _undeclared(config, source.settings), _architecture(source.settings)
    explicit = () if "transformers_version" in source.explicit else source.explicit  # a whole config.json is not typed
    if name and (name in HEADS or hasattr(transformers, name)):
        refuse(config.model_type, [key for key in explicit if unread.get(key) is not None and not is_harmless(key)])
    else:
        check_keys(config.model_type, unread, RETIRED - set(explicit), explicit)


def _named(module: Any, source: Source) -> Transformer | BlackBox:
    """Converted if that gives its logits. The config's own ids and the tokenizer give the tokens their roles."""
    settings, tokens = source.settings, module.get_input_embeddings().weight.shape[0]
    model, unread = from_own_copy(module), _undeclared(module.config, settings)
    config = replace(config_of(model), **huggingface.stated_roles(settings, tokens))
    tokenizer = None if source.folder is None else Tokenizer.in_folder(source.folder, tokens)
    config = config if tokenizer is None else tokenizer.applied(config, tokens, settings)
    tagger = module if type(module).__name__.endswith("ForTokenClassification") else None
    origin = replace(origin_of(model), encode=tokenizer.encode if tokenizer else None, tagger=tagger)
    if isinstance(model, BlackBox):
        return set_config(model, config, origin)
    check_sizes(model, {**unread, "model_type": origin.kind}, ignored=unread)
    weights = model.weights
    if module.config.tie_word_embeddings and config.outputs is None and not weights["unembed.b_U"].any():
        del weights["unembed.b_U"]  # a tied head is not stored, and so is no part of the model's hash
    return Transformer(config, weights, replace(origin, former=partial(_former, source, dict(vars(module.config)))))


def _former(source: Source, normalised: Settings) -> Iterator[Transformer]:
    """The models that releases f32ce2e and 74d855e made of the same files. Their certificates hold those hashes."""
    settings = huggingface.without_lists(source.settings)
    with suppress(Error), quietly():
        stored = from_module(source.stored(), {**normalised, "model_type": settings["model_type"]})
        tokens = len(stored.weights["embed.W_E"])
        configs = huggingface.former_configs(config_of(stored), settings, tokens)
        for tokenizer in [] if source.folder is None else former_tokenizers(source.folder, tokens):
            configs += [tokenizer.applied(configs[0], tokens, settings), tokenizer.named(configs[1], tokens)]
        yield from (Transformer(config, stored.weights) for config in dict.fromkeys(configs))
