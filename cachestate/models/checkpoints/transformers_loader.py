"""Loading checkpoints with the `transformers` library, without remote code.

The library builds the module, whose weights are then converted into cachestate's own `Transformer`. Failing that, it is
wrapped as a black box (a model that can only be called). Where the library would ignore a tensor or fill one with
random numbers, loading fails instead. The library is imported only here and in the `tokenizer` module, on first use,
since that takes seconds.

The *settings* are the entries of `config.json` as a dictionary, merged with the user's. Prose and messages also call
them "the config", and `config` is the library's object for them. `config_of` returns cachestate's own record of a
model's architecture, and `origin_of` that of where it came from. A *head* is an output head, never an attention head.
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
from cachestate.models.checkpoints.conversion import Conversion, bare_name
from cachestate.models.checkpoints.keys import check_keys, is_harmless, refuse_keys
from cachestate.models.checkpoints.layouts import check_sizes, from_module
from cachestate.models.checkpoints.live import from_private_module, is_worth_converting, unconverted
from cachestate.models.checkpoints.settings import Settings, read_json
from cachestate.models.checkpoints.tokenizer import Tokenizer, former_tokenizers, with_tokenizer
from cachestate.models.function_checks import coarsest
from cachestate.models.library_model import LibraryModel, count_weights, require_memory
from cachestate.models.model import config_of, origin_of, set_config
from cachestate.models.shapes import MAX_WEIGHTS
from cachestate.models.transformer import Transformer
from cachestate.util.errors import Error, LimitError, first_line

ADAPTER = "adapter_config.json"  # the file that marks a PEFT adapter
TASK_HEADS = {  # output heads in the order of trial, each with the name of the library's mapping of its models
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
CAUSAL = HEAD_OF_TASK["CAUSAL_LM"]
MAX_BLOCKS = 1000  # even a model on the meta device takes time and memory for each transformer block
UNDECLARED_KEYS = {"is_causal", "head_dim"}  # the library reads these even where the config class does not list them
# Settings that earlier versions of the library wrote into every config, at values that change nothing.
OBSOLETE_KEYS = {
    "n_ctx", "task_specific_params", "output_past", "is_llama_config", "rope_interleaved", "position_embedding_type",
    "temperature", "top_k", "top_p", "typical_p", "length_penalty", "repetition_penalty", "num_beams",
    "num_beam_groups", "num_return_sequences", "max_window_layers", "sliding_window",
}  # fmt: skip
PRETRAINING_HEADS = re.compile(r"(^|\.)(pooler|cls)\.")  # heads that BERT's classifiers inherit, and do not use


@dataclass(frozen=True)
class Source:
    """A model as its files describe it.

    Attributes:
        settings: Its settings, including the user's.
        explicit: The keys that the user gave.
        folder: Its folder, which may hold a tokenizer.
        stored: A function that reads the tensors as they are in the files.
    """

    settings: Settings
    explicit: Collection[str]
    folder: Path | None
    stored: Callable[[], Mapping[str, Tensor]]


def is_known_family(family: object) -> bool:
    """Return whether `transformers` has an architecture with this `model_type`."""
    from transformers import CONFIG_MAPPING

    return isinstance(family, str) and family in CONFIG_MAPPING


def from_folder(source: Source) -> Transformer | BlackBox:
    """Load a folder with `from_pretrained`, including its PEFT adapter if it has one."""
    assert source.folder is not None
    with quietly():
        return _with_token_roles(_with_adapter(source, source.folder), source)


def left_to_library(source: Source, fetch: Callable[[], Path], max_converted: int) -> BlackBox | None:
    """Return a black box, with its weights unread, for a causal language model too large to convert; or else None.

    `fetch` returns the folder, after downloading the weights if need be. Raise if the config alone shows that the model
    will be refused. `max_converted` is the most weights that a converted model should have.
    """
    import transformers

    assert source.folder is not None
    with quietly():
        _check_unread(config := _config(source.settings), source)
        skeletons = _skeletons(config, source.settings)
        skeleton: Any = skeletons.get(transformers.AutoModelForCausalLM)
        if type(skeleton).__name__ == _architecture(source.settings) and _adapter_head(source.folder) in (None, CAUSAL):
            weights = count_weights(skeleton)
            library = LibraryModel(config, weights, partial(_load_language_model, source, fetch, weights))
            if not is_worth_converting(library, max_converted):
                return with_tokenizer(
                    unconverted(library), _tokenizer(source, skeleton), library.text_config.vocab_size, source.settings
                )
    _check_size(skeletons)
    return None


def _load_language_model(
    source: Source, fetch: Callable[[], Path], weights: int, dtype: torch.dtype | None, device: torch.device | None
) -> nn.Module:
    """Load the module in that type and on that device, unless so many weights would not fit in memory."""
    with quietly():
        stored = _config(source.settings).dtype or torch.float32
    require_memory(weights, dtype or stored, device or torch.device("cpu"))
    folder = fetch()  # which shows the progress of a download
    with quietly():
        return _with_adapter(source, folder, dtype).to(device)


def _adapter_head(folder: Path) -> str | None:
    """Return the output head that the folder's adapter asks for, or None if it has no adapter or names no head."""
    return HEAD_OF_TASK.get(str(read_json(folder / ADAPTER).get("task_type"))) if (folder / ADAPTER).is_file() else None


def _with_adapter(source: Source, folder: Path, dtype: torch.dtype | None = None) -> nn.Module:
    """Load a folder's module, with its adapter if it has one. The adapter's `task_type` chooses the output head.

    If the base model lacks a tensor for that head, the library draws it at random without reporting it. So such a model
    is loaded twice, and the two must be equal.
    """
    if (folder / ADAPTER).is_file() and not find_spec("peft"):
        raise Error("the folder holds an adapter, and transformers would load the model without it: pip install peft")
    head = _adapter_head(folder)
    if head is None or _architecture(source.settings).endswith((head, "LMHeadModel") if head == CAUSAL else head):
        return _module(source, folder, dtype)
    source = replace(source, settings={**source.settings, "architectures": [head]})
    module, again = _module(source, folder), _module(source, folder).state_dict()
    for name, tensor in module.state_dict().items():
        if ".original_module." not in name and not torch.equal(tensor, again[name]):  # the adapter replaces those
            raise Error(f"neither the adapter nor its base model holds the tensor {name}; save the merged model")
    return module


def from_tensors(c: Conversion, source: Source, check: Callable[[nn.Module], None]) -> Transformer | BlackBox:
    """Load the tensors of one file into the module that the library builds from the config.

    The tensors are `c.remaining`, by name. `check` may refuse the built module before it is converted. The module that
    was saved is not available, so `conversion_error`, the largest difference from its logits, is left unknown.
    """
    with quietly():
        _check_size(_skeletons(_config(source.settings), source.settings))
        check(module := _module(source, c.remaining))
        model = _with_token_roles(module, source)
    return set_config(model, config_of(model), replace(origin_of(model), conversion_error=None))


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the library's log, warnings and progress bars, and restore torch's random state afterwards.

    Whatever matters in that output is reported by this module's own checks.
    """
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
def _library_errors(what: str) -> Iterator[None]:
    """Turn any exception from the library into an `Error` that says that it cannot load `what`."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:  # a config or a file that is broken can make the library raise nearly anything
        raise Error(f"transformers cannot load {what} ({first_line(error)})") from error


def _config(settings: Settings) -> Any:
    """Return the library's config object, by way of a file, since only then does the library upgrade old configs."""
    from transformers import AutoConfig

    if settings.get("is_encoder_decoder"):
        raise Error("a model with an encoder and a decoder takes two inputs; give a Python file that defines `model`")
    if settings.get("auto_map") and not _is_built_in(settings):
        raise Error(
            "the model needs remote code (auto_map in its config), which is never run; "
            "if you trust that code, load the model yourself in a Python file that defines `model`"
        )
    refuse_keys(str(settings["model_type"]), ["quantization_config"] if settings.get("quantization_config") else [])
    if not is_known_family(settings["model_type"]):
        raise Error(f"transformers has no architecture {settings['model_type']!r}; give a Python file with `model`")
    if any(re.search(r"layers?$", key) and type(size) is int and size > MAX_BLOCKS for key, size in settings.items()):
        raise LimitError(f"the config gives more than {MAX_BLOCKS:,} blocks, which is the limit")
    # A key such as `attn_implementation` may name a kernel that the library would fetch and run.
    plain = {key: value for key, value in settings.items() if "_implementation" not in key and _is_json(value)}
    with tempfile.TemporaryDirectory() as folder, _library_errors("the config"):
        (Path(folder) / "config.json").write_text(json.dumps(plain))
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _is_built_in(settings: Settings) -> bool:
    """Return whether the library now includes every model class that `auto_map` names, as it does for Phi-3."""
    import transformers

    named = settings["auto_map"] if isinstance(settings["auto_map"], dict) else {"": ""}
    return all(hasattr(transformers, str(path).rpartition(".")[2]) for path in named.values())


def _is_json(value: object) -> bool:
    with suppress(TypeError, ValueError, RecursionError):
        return bool(json.dumps(value))
    return False


def _architecture(settings: Settings) -> str:
    """Return the name of the model's class as the config gives it, or ""."""
    listed = settings.get("architectures")
    return str(listed[0]) if isinstance(listed, list) and listed else ""


def _skeletons(config: Any, settings: Settings) -> dict[Any, Any]:
    """Return a module on the meta device for each Auto class that may load this config.

    If the config names an output head, only that one is tried.
    """
    import transformers

    skeletons = {}
    for head in [head for head in TASK_HEADS if _architecture(settings).endswith(head)] or TASK_HEADS:
        auto = getattr(transformers, f"AutoModel{head}")
        if type(config) in getattr(transformers, f"MODEL_FOR_{TASK_HEADS[head]}_MAPPING"):
            with torch.device("meta"), _library_errors("a model of these sizes"):
                skeletons[auto] = auto.from_config(config, trust_remote_code=False)
    if not skeletons:
        raise Error(f"a {config.model_type} is neither a language model nor a classifier of tokens")
    return skeletons


def _check_size(skeletons: Mapping[Any, nn.Module]) -> None:
    """Raise if the model is too large to be converted."""
    if (weights := min(map(count_weights, skeletons.values()))) > MAX_WEIGHTS:
        raise LimitError(
            f"the model has {weights:,} weights, and the limit is {MAX_WEIGHTS:,} for all but causal language models "
            "whose config names their class"
        )


def _module(source: Source, weights: Path | Mapping[str, Tensor], dtype: torch.dtype | None = None) -> nn.Module:
    """Load the weights with the first output head that uses every tensor and lacks none.

    The library itself would fill a missing tensor with random numbers.
    """
    config, problems = _config(source.settings), []
    _check_unread(config, source)
    for auto, skeleton in _skeletons(config, source.settings).items():
        options = {"config": config, "output_loading_info": True, "ignore_mismatched_sizes": True}
        with _library_errors("the weights"):
            if isinstance(weights, Path):
                module, info = auto.from_pretrained(
                    weights, trust_remote_code=False, weights_only=True, dtype=dtype or "auto", **options
                )
            else:
                # `bare_name` drops the prefixes of wrapper modules, and `coarsest` picks the least precise float type.
                full_names = {bare_name(name): name for name in skeleton.state_dict()}
                state = {full_names.get(name, name): tensor for name, tensor in weights.items()}
                dtype = coarsest(tensor.dtype for tensor in state.values())
                module, info = type(skeleton).from_pretrained(None, state_dict=state, dtype=dtype, **options)
        if not (errors := _loading_problems(info, config.model_type)):
            module.config.architectures = [type(module).__name__]
            return module.eval()
        problems.append(errors)
    if (name := _architecture(source.settings)).endswith("Model") and not name.endswith("HeadModel"):
        raise Error(f"a {name} has no head, and so gives no logits; give a Python file whose `model` adds one")
    raise Error(min(problems, key=len)[0])


def _loading_problems(info: Mapping[str, Any], family: str) -> list[str]:
    """Return a message for each mis-shaped, unused or missing tensor in the library's loading report."""
    if any("lora_" in name for name in {*info["unexpected_keys"], *info["missing_keys"]}):
        return ["transformers cannot load this kind of adapter; save the model that peft's merge_and_unload() gives"]
    return [
        *(
            f"the tensor {name} has shape {list(stored)}, but the config's sizes give {list(built)}; correct the config"
            for name, stored, built in sorted(info["mismatched_keys"])
        ),
        *(
            f"the tensor {name} is not part of a {family} of the sizes that the config gives; correct the config, or "
            "give a Python file that defines `model`"
            for name in sorted(info["unexpected_keys"])
            if not PRETRAINING_HEADS.search(name)
        ),
        *(f"the tensor {name}, which this {family} needs, is missing" for name in sorted(info["missing_keys"])),
    ]


def _undeclared(config: Any, settings: Settings) -> dict[str, Any]:
    """Return the settings that the library's config class does not declare, and so stores without reading them."""
    with _library_errors("the config"):
        kept = config.to_dict().keys() - type(config)().to_dict().keys() - UNDECLARED_KEYS
    return {key: value for key, value in settings.items() if key in kept}


def _check_unread(config: Any, source: Source) -> None:
    """Raise or warn about settings that the library ignores.

    If the model's class is one of the library's, such settings never had an effect. So only those that the user gave
    are refused, unless they concern training or repeat what the tensors' shapes show (`is_harmless`). Any other class
    may be a user's subclass that reads them, so then `check_keys` refuses or warns about all but the obsolete ones.
    """
    import transformers

    unread, name = _undeclared(config, source.settings), _architecture(source.settings)
    # If the user passed a whole saved config.json, its keys were not chosen one by one.
    explicit = () if "transformers_version" in source.explicit else source.explicit
    if name and (name in TASK_HEADS or hasattr(transformers, name)):
        refuse_keys(
            config.model_type, [key for key in explicit if unread.get(key) is not None and not is_harmless(key)]
        )
    else:
        check_keys(config.model_type, unread, OBSOLETE_KEYS - set(explicit), explicit)


def _tokenizer(source: Source, module: Any) -> Tokenizer | None:
    tokens = module.get_input_embeddings().weight.shape[0]
    return None if source.folder is None else Tokenizer.in_folder(source.folder, tokens)


def _with_token_roles(module: Any, source: Source) -> Transformer | BlackBox:
    """Convert the module or wrap it, and record its token names and the tokens that go before and after an input."""
    settings, tokens = source.settings, module.get_input_embeddings().weight.shape[0]
    # "Private" means that nothing else uses the module, so it need not be copied.
    model, unread = from_private_module(module), _undeclared(module.config, settings)
    own_config = replace(config_of(model), **huggingface.stated_roles(settings, tokens))  # the start and special tokens
    tokenizer = _tokenizer(source, module)
    own_config = own_config if tokenizer is None else tokenizer.apply_to(own_config, tokens, settings)
    tagger = module if type(module).__name__.endswith("ForTokenClassification") else None
    origin = replace(
        origin_of(model), tokenizer=tokenizer if tokenizer and tokenizer.encode else None, token_classifier=tagger
    )
    if isinstance(model, BlackBox):
        return set_config(model, own_config, origin)
    check_sizes(model, {**unread, "model_type": origin.kind}, ignored=unread)
    weights = model.weights
    # `outputs` is None if the logits are over the vocabulary, and `b_U` is the unembedding's bias.
    if module.config.tie_word_embeddings and own_config.outputs is None and not weights["unembed.b_U"].any():
        del weights["unembed.b_U"]  # a tied head stores no bias, so the hash that identifies the model has none
    former_models = partial(_former_models, source, dict(vars(module.config)))
    return Transformer(own_config, weights, replace(origin, released_versions=former_models))


def _former_models(source: Source, normalised: Settings) -> Iterator[Transformer]:
    """Yield the models that earlier releases of cachestate (commits f32ce2e, 74d855e) made of these files.

    A certificate (a saved proof) identifies its model by a hash, so these are needed to accept one that such a release
    wrote. `normalised` holds the settings with the library's defaults filled in.
    """
    settings = huggingface.without_lists(source.settings)  # those releases ignored lists of token ids
    with suppress(Error), quietly():
        stored = from_module(source.stored(), {**normalised, "model_type": settings["model_type"]})
        tokens = len(stored.weights["embed.W_E"])
        configs = huggingface.former_configs(config_of(stored), settings, tokens)
        with_pad, without_pad = configs  # one has the settings' pad token, and the other has none
        for tokenizer in [] if source.folder is None else former_tokenizers(source.folder, tokens):
            configs += [tokenizer.apply_to(with_pad, tokens, settings), tokenizer.with_names(without_pad, tokens)]
        yield from (Transformer(own_config, stored.weights) for own_config in dict.fromkeys(configs))
