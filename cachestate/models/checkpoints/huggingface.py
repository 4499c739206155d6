"""Converting the state dict of a `transformers` model into a `Transformer`, cachestate's own model class.

The model's *family* is its `model_type`, and selects a converter in `families`. This module adds what all families
share: the output head, the special tokens, the class names, and the position at which a classifier answers.

`settings` are the entries of the library's `config.json`. A `Config` is cachestate's own record of a model, and
`options` are its entries: `prompt` is the tokens before every input, `special` the tokens that are not input symbols,
and `outputs` the names of the logits. `c` is a `Conversion`: it holds the checkpoint's tensors in `remaining`, and its
methods move them to `weights`, under cachestate's names.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from cachestate.models.checkpoints import families
from cachestate.models.checkpoints.conversion import Conversion
from cachestate.models.checkpoints.settings import Settings
from cachestate.models.config import Config
from cachestate.models.transformer import Transformer, with_origin
from cachestate.util.errors import Error

FAMILIES: dict[str, Callable[[Conversion, Settings], dict[str, Any]]] = {
    "gpt2": families.gpt2,
    "gpt_neox": families.gpt_neox,
    **dict.fromkeys(["llama", "mistral", "ministral", "qwen2"], families.llama),
    "bert": families.bert,
    "distilbert": families.distilbert,
}
# The family that a tensor's name suggests, for a checkpoint without a `model_type`.
FAMILY_BY_TENSOR = {
    "wte.weight": "gpt2",
    "embed_in.weight": "gpt_neox",
    "embed_tokens.weight": "llama",  # many other families have this tensor too
    "embeddings.token_type_embeddings.weight": "bert",
    "layer.0.sa_layer_norm.weight": "distilbert",
}
CLASSIFIERS = "score", "classifier"  # the names of a classifier's output layer


def family_of(c: Conversion, settings: Settings) -> str | None:
    """Return the `model_type` that the settings give, or else the one that the tensors' names suggest."""
    if isinstance(stated := settings.get("model_type"), str):
        return stated
    return next((family for name, family in FAMILY_BY_TENSOR.items() if name in c.remaining), None)


def move_tensors(c: Conversion, settings: Settings, family: str) -> tuple[dict[str, Any], str | None]:
    """Move all tensors. Return the entries of a `Config`, and the output layer's name, or None if it is tied."""
    options, is_tied = FAMILIES[family](c, settings), settings.get("tie_word_embeddings", family == "gpt2")
    return options, c.unembed(("lm_head", "embed_out", *CLASSIFIERS), is_tied)


def converted(c: Conversion, settings: Settings, family: str) -> Transformer:
    """Convert a model of that family. The caller must check the result against the original model's logits."""
    if family not in FAMILIES:
        raise Error(f"the architecture {family!r} is not converted")
    settings = {**settings, "model_type": family}
    options, head = move_tensors(c, settings, family)
    options["act_fn"] = {"swish": "silu"}.get(options["act_fn"], options["act_fn"])
    if settings.get("is_causal") is not None:
        options["attention_dir"] = "causal" if settings["is_causal"] else "bidirectional"
    weights = c.finished()  # raises if a tensor of the checkpoint was not used
    tokens, outputs = len(weights["embed.W_E"]), weights["unembed.W_U"].shape[1]
    options |= stated_roles(settings, tokens) | (classes(settings, outputs) if head in CLASSIFIERS else {})
    # A sequence classifier whose output layer is `score` answers at the last token that is not padding.
    pools_last = head == "score" and "ForTokenClassification" not in str(settings.get("architectures"))
    if pools_last and settings.get("pad_token_id") in range(tokens):
        options["pad_token"] = settings["pad_token_id"]
    model = Transformer.from_weights(options, weights)
    configs = former_configs(Config.from_dict(options), settings, tokens)
    # Record the family, and a function that builds the models that earlier releases made of this checkpoint.
    return with_origin(model, kind=family, released_versions=partial(_with_each, configs, model.weights))


def _with_each(configs: list[Config], weights: dict[str, Tensor]) -> list[Transformer]:
    return [Transformer(config, weights) for config in configs]


def token_ids_of(settings: Settings, role: str) -> list[int]:
    """Return the ids of the tokens with a role: "bos", "eos" or "pad". The settings may give none, one, or a list."""
    given = settings.get(f"{role}_token_id")
    return [token for token in (given if isinstance(given, list | tuple) else [given]) if type(token) is int]


def stated_roles(settings: Settings, tokens: int) -> dict[str, Any]:
    """Return the `Config` entries `special` and `prompt`, leaving out ids past a vocabulary of size `tokens`."""
    marked = {token for role in ("bos", "eos", "pad") for token in token_ids_of(settings, role)}
    start = [token for token in token_ids_of(settings, "bos")[:1] if token in range(tokens)]
    return {"special": tuple(sorted(marked & set(range(tokens)))), "prompt": tuple(start) or None}


def classes(settings: Settings, outputs: int) -> dict[str, Any]:
    """Return the `Config` entries `outputs` and `multi_label` for a classifier with so many outputs."""
    labels = {str(key): name for key, name in (settings.get("id2label") or {}).items()}
    return {
        "outputs": tuple(str(labels.get(str(number), f"LABEL_{number}")) for number in range(outputs)),
        "multi_label": outputs > 1 and settings.get("problem_type") == "multi_label_classification",
    }


def without_lists(settings: Settings) -> Settings:
    """Return the settings without lists of token ids, which earlier releases of cachestate ignored."""
    return {key: value for key, value in settings.items() if not (key.endswith("_token_id") and type(value) is list)}


def former_configs(config: Config, settings: Settings, tokens: int) -> list[Config]:
    """Return each `Config` that earlier releases of cachestate made for this model if it had no tokenizer.

    A certificate (a saved proof) identifies its model by a hash that depends on the `Config`, so these are needed to
    accept the certificates of those releases (commits f32ce2e and 74d855e).
    """
    config = replace(config, multi_label=False, **stated_roles(without_lists(settings), tokens))
    return [config, replace(config, pad_token=None)]
