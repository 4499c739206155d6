"""The config of a `transformers` model: which options count, what its tokens are for, and where it answers."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cachestate.base.errors import Error, notify
from cachestate.transformer.checkpoints import families
from cachestate.transformer.checkpoints.layers import Conversion
from cachestate.transformer.checkpoints.settings import HEADS, Settings, first_of
from cachestate.transformer.checkpoints.tokenizer_files import Tokenizer
from cachestate.transformer.config import Config
from cachestate.transformer.model import Transformer, with_origin
from cachestate.transformer.tokens import with_roles


@dataclass(frozen=True)
class Family:
    convert: Callable[[Conversion, Settings], dict[str, Any]]
    heads: int  # its config's default
    sizes: tuple[str, ...] = ("intermediate_size",)  # the keys that it reads, besides COMMON_SIZES
    spellings: dict[str, str] = field(default_factory=dict)  # common names that override its own


COMMON_SIZES = "hidden_size", "num_hidden_layers", "vocab_size", "max_position_embeddings"
GPT2_SPELLINGS = {"num_attention_heads": "n_head", "num_hidden_layers": "n_layer", "hidden_size": "n_embd"}
DISTILBERT_SPELLINGS = {"num_attention_heads": "n_heads", "num_hidden_layers": "n_layers", "hidden_size": "dim"}
LLAMA = Family(families.llama, 32, ("intermediate_size", "num_key_value_heads", "head_dim"))
FAMILIES = {
    "gpt2": Family(families.gpt2, 12, ("n_embd", "n_layer", "n_inner", "n_positions"), GPT2_SPELLINGS),
    "gpt_neox": Family(families.gpt_neox, 64),
    **dict.fromkeys(["llama", "mistral", "qwen2"], LLAMA),
    "bert": Family(families.bert, 12),
    "distilbert": Family(families.distilbert, 12, ("dim", "n_layers", "n_heads"), DISTILBERT_SPELLINGS),
}
CLASSIFIERS = "score", "classifier"
NOT_IMPLEMENTED = re.compile(
    r"add_cross_attention|auto_map|quantization_config|pruned_heads|rope_interleaved|clip_qkv|.*softcap.*|.*alibi.*"
    r"|.*_multiplier|logit_scale|use_qk_norm|is_encoder_decoder"
)
# Options that are read, that are seen in the tensors, or that change nothing in a forward pass.
UNDERSTOOD = re.compile(
    r"_.*|n_.*|num_.*|summary_.*|(use_)?(return_dict.*|cache|bfloat16)|output_.*|.*drop.*|.*_token_id|.*_size|.*_bias|.*dtype"
    r"|rope_.*|rotary_.*|scale_attn_.*|.*norm_eps.*|hidden_act|activation(_function)?|architectures|model_type|.*dim"
    r"|id2label|label2id|initializer_range|transformers_.*|task_specific_params|tie_.*|pretraining_tp|problem_type"
    r"|reorder_and_upcast_attn|use_parallel_residual|partial_rotary_factor|(use_)?sliding_window|max_.*|layer_types"
    r"|is_llama_config|is_decoder|is_causal|gradient_checkpointing|loss_type|chunk_size_feed_forward|finetuning_task"
    r"|position_embedding_type|sinusoidal_pos_embds|temperature|top_k|top_p|typical_p|.*_penalty|tokenizer_class"
)


def family_of(settings: Settings) -> Family:
    if not isinstance(kind := settings.get("model_type"), str) or kind not in FAMILIES:
        raise Error(
            f"the architecture {kind!r} is not implemented: model_type may be {', '.join(FAMILIES)}; "
            "for any other, give a Python file that loads it as `model`"
        )
    return FAMILIES[kind]


def ignores(settings: Settings, key: str) -> bool:
    """Whether this size is under another architecture's name. The library keeps such a key, and never reads it."""
    family = FAMILIES.get(str(settings.get("model_type")))
    return family is not None and key not in (*COMMON_SIZES, *family.sizes)


def from_state(c: Conversion, settings: Settings, folder: Path | None, kind: str) -> Transformer:
    """`kind` is the model_type that the tensors suggest. Only a config that names one has the library's defaults."""
    is_whole = "model_type" in settings
    settings = {"model_type": kind, **settings}
    family = family_of(settings)
    _check_options(settings)
    settings |= {own: settings[common] for common, own in family.spellings.items() if common in settings}
    if is_whole and first_of(settings, HEADS) is None:
        settings["num_attention_heads"] = family.heads

    config = family.convert(c, settings)
    config["act_fn"] = {"swish": "silu"}.get(config["act_fn"], config["act_fn"])
    if not settings.get("is_causal", True):
        config["attention_dir"] = "bidirectional"
    head = c.unembed(("lm_head", "embed_out", *CLASSIFIERS), settings.get("tie_word_embeddings", kind == "gpt2"))
    weights = c.finished()
    tokens, outputs = len(weights["embed.W_E"]), weights["unembed.W_U"].shape[1]
    tokenizer = None if folder is None else Tokenizer.in_folder(folder)
    stated = replace(Config.from_dict(config), **stated_roles(settings, tokens, tokenizer))
    if head in CLASSIFIERS:
        labels = {str(key): name for key, name in (settings.get("id2label") or {}).items()}
        stated = replace(stated, outputs=tuple(str(labels.get(str(n), f"LABEL_{n}")) for n in range(outputs)))

    used = stated if tokenizer is None else _following(tokenizer, stated, settings, head in CLASSIFIERS)
    pools_last = head == "score" and "ForTokenClassification" not in str(settings.get("architectures"))
    if pools_last and settings.get("pad_token_id") in range(tokens):
        used = replace(used, pad_token=settings["pad_token_id"])
    former = {key: value for key, value in vars(stated).items() if value != getattr(used, key)}
    model = Transformer.from_weights(used.to_dict(), weights)
    return with_origin(model, kind=settings["model_type"], encode=tokenizer and tokenizer.encode, former=former)


def stated_roles(settings: Settings, tokens: int, tokenizer: Tokenizer | None = None) -> dict[str, Any]:
    """Our config's `vocab`, `special` and `prompt`, by the ids in theirs."""
    start, *others = (settings.get(f"{role}_token_id") for role in ("bos", "eos", "pad"))
    marked = {token for token in (start, *others) if type(token) is int} | (tokenizer.special if tokenizer else set())
    roles: dict[str, Any] = {"special": tuple(sorted(token for token in marked if token in range(tokens)))}
    if type(start) is int and start in range(tokens):
        roles["prompt"] = (start,)
    if tokenizer and tokenizer.names and max(tokenizer.names) < tokens:
        roles["vocab"] = tuple(str(tokenizer.names.get(token, f"<unused {token}>")) for token in range(tokens))
    return roles


def _following(tokenizer: Tokenizer, config: Config, settings: Settings, is_classifier: bool) -> Config:
    """Words get the tokens that the tokenizer puts round a text; but a language model is read before the closing ones.

    A language model also keeps a start token that has no other use, since its trainer will have put that in by hand.
    """
    if config.vocab is None:  # the tokenizer is another model's
        return config
    named = with_roles(config, config.vocab)
    before, after = map(tuple, tokenizer.around)
    is_also_end = named.prompt == (settings.get("eos_token_id"),) == config.prompt
    keeps_start = not before and not is_classifier and not is_also_end
    return replace(
        named,
        prompt=named.prompt if keeps_start else before,
        suffix=after if after and is_classifier else None,
        special=tuple(sorted({*(named.special or ()), *tokenizer.special, *before, *after})),
    )


def _check_options(settings: Settings) -> None:
    for key, value in settings.items():
        if value and NOT_IMPLEMENTED.fullmatch(key):
            raise Error(f"the config option {key} is not implemented")
    if strange := [key for key, value in settings.items() if value and not UNDERSTOOD.fullmatch(key)]:
        kind = settings["model_type"]
        notify(f"{kind} has no config option {', '.join(strange)}; if your own code reads it, the logits will differ")
