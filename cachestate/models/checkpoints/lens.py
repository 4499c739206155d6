"""The converter for TransformerLens's `HookedTransformer`.

cachestate's weights have the same names and shapes, so this mostly translates TransformerLens's options, which are
called `settings` here, into cachestate's own `Config`, and refuses those that are not implemented. `c` is a
`Conversion`, which holds the checkpoint's tensors in `remaining` and receives the converted ones in `weights`.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.models.checkpoints.conversion import Conversion, TensorError
from cachestate.models.checkpoints.settings import Settings, require_settings
from cachestate.models.checkpoints.tokenizer import Tokenizer
from cachestate.models.config import ACTIVATION_NAMES
from cachestate.models.export import SHARED_KEYS
from cachestate.models.model import config_of
from cachestate.models.transformer import Transformer, with_origin
from cachestate.util.errors import Error, warn

KIND = "TransformerLens"
# The options that are read. `SHARED_KEYS` are those that have the same name in `Config`.
READ_KEYS = {
    *SHARED_KEYS, "use_attn_scale", "attn_scale", "scale_attn_by_inverse_layer_idx", "final_rms", "use_local_attn",
    "window_size", "attn_types", "post_embedding_ln", "original_architecture", "default_prepend_bos",
}  # fmt: skip
# Options that have no effect at these values.
NEUTRAL = {"rotary_scaling_factor": 1.0, "attn_scores_soft_cap": -1.0, "output_logits_soft_cap": -1.0}
# Options that can be ignored: the tensors imply them, they change no logit, or they matter only with another option.
HARMLESS = re.compile(
    r"d_(model|head|mlp|vocab|vocab_out)|n_(layers|heads|params|devices)|attn_only|dtype|device|seed|init\w*"
    r"|use_(attn_result|split_qkv_input|hook_mlp_in|attn_in|hook_tokens)|ungroup_grouped_query_attention"
    r"|uses_rms_norm|layer_norm_folding|tie_word_embeddings|from_checkpoint|checkpoint\w*|tokenizer\w*"
    r"|trust_remote_code|NTK_\w+|yarn_\w+|train_seq_length|relative_attention_\w+|norm_topk_prob|\w+_token_id|_\w*"
)
# Values of `original_architecture` for which TransformerLens changes how a block computes. They are refused.
OTHER_BLOCKS = "Olmo2ForCausalLM", "Olmo3ForCausalLM", "OlmoeForCausalLM"


def from_lens(c: Conversion, settings: Settings) -> dict[str, Any]:
    """Move the tensors into `c.weights`, and return the entries of a `Config`.

    Options that the tensors do not determine and that have no safe default, such as the activation, must be in
    `settings`. Any other that is not given is inferred from the tensors, or has the library's default.
    """
    # With grouped-query attention, TransformerLens puts an underscore before some names, as in `attn._W_K`.
    weights = {name.replace("._", "."): tensor for name, tensor in c.remaining.items()}
    queries, tokens = weights.get("blocks.0.attn.W_Q"), weights["embed.W_E"]
    if queries is not None and (queries.dim() != 3 or queries.shape[1:2] != tokens.shape[1:]):
        raise TensorError(
            f"the tensors have {KIND}'s names but not its layout (W_E is {list(tokens.shape)} and W_Q is "
            f"{list(queries.shape)}, for [tokens, d_model] and [heads, d_model, d_head]); give a Python file that "
            "defines `model`"
        )
    has_mlp = any(".mlp." in name for name in weights)
    norm = "LN" if "ln_final.b" in weights else "RMS" if "ln_final.w" in weights else None
    # `require_settings` raises if one of these options is missing. The values are only examples for its message.
    required = ({"act_fn": "relu"} if has_mlp else {}) | ({} if norm else {"normalization_type": None})
    required |= {} if "pos_embed.W_pos" in weights else {"positional_embedding_type": "rotary"}
    require_settings(settings, KIND, **required, **({} if settings else {"attention_dir": "causal"}))
    if settings.get("original_architecture") in OTHER_BLOCKS:
        raise Error(f"the {KIND} option original_architecture = {settings['original_architecture']} is not implemented")

    config: dict[str, Any] = {"gated_mlp": any(name.endswith("W_gate") for name in weights)}
    config |= {key: settings[key] for key in SHARED_KEYS if settings.get(key) is not None}
    config["normalization_type"] = settings.get("normalization_type", norm)
    if not has_mlp and config.get("act_fn") not in ACTIVATION_NAMES:
        config.pop("act_fn", None)
    if settings.get("final_rms") and not str(config["normalization_type"]).startswith("RMS"):
        raise Error(f"the {KIND} option final_rms is implemented only with RMS normalisation throughout")
    if settings.get("use_local_attn"):
        local = [number for number, kind in enumerate(settings["attn_types"]) if kind == "local"]
        config |= {"window_size": settings["window_size"], "local_blocks": local}
    if config.get("positional_embedding_type") == "alibi":
        if config.get("attention_dir", "causal") != "causal":
            raise Error(f"the {KIND} option alibi is implemented only with causal attention")
        weights.pop("pos_embed.W_pos", None)  # the library creates this table but does not use it
    if settings.get("post_embedding_ln"):  # applied before positions are added, so it folds into the embedding
        table, scale, shift = (weights.pop(f"embed.{name}").double() for name in ("W_E", "ln.w", "ln.b"))
        weights["embed.W_E"] = F.layer_norm(table, scale.shape, scale, shift, settings.get("eps", 1e-5))
    if settings.get("tokenizer_name") and settings.get("default_prepend_bos", True):
        warn("default_prepend_bos is set, but the file does not say which token that is; give it with `prompt=`")
    if config.get("attention_dir") == "bidirectional":  # the library then stores a causal mask but does not apply it
        # `buffers` holds the checkpoint's masks and rotary tables, which are later checked against the config.
        c.buffers = {name: tensor for name, tensor in c.buffers.items() if not name.endswith(".mask")}
    c.weights, c.remaining = weights | _scaled_queries(weights, settings), {}
    return config


def harmless_keys(settings: Settings) -> set[str]:
    """Return the keys of a TransformerLens config that can be ignored."""
    is_neutral = [key for key, value in NEUTRAL.items() if settings.get(key) == value]
    return {*is_neutral, *filter(HARMLESS.fullmatch, settings)}


def _scaled_queries(weights: Mapping[str, Tensor], settings: Settings) -> dict[str, Tensor]:
    """Return query weights with any other attention scale folded in, since cachestate divides by sqrt(d_head)."""
    scaled = {}
    for name in [name for name in weights if name.endswith(("attn.W_Q", "attn.b_Q"))]:
        root = math.sqrt(weights[name].shape[-1])
        scale = (settings.get("attn_scale") or -1) if settings.get("use_attn_scale", True) else 1
        scale = root if scale < 0 else float(scale)  # a negative scale stands for the default
        # The name begins "blocks.N.", where N is the layer's index.
        scale *= int(name.split(".")[1]) + 1 if settings.get("scale_attn_by_inverse_layer_idx") else 1
        if scale != root:
            scaled[name] = weights[name].to(torch.float64) * root / scale
    return scaled


def with_tokenizer(model: Transformer, hooked: Any) -> Transformer:
    """Return the model with the token names of the HookedTransformer `hooked`, and the start token that it adds."""
    tokenizer, rows = hooked.tokenizer, hooked.cfg.d_vocab
    names = tokenizer.convert_ids_to_tokens(range(min(len(tokenizer), rows)))
    named = model.with_vocab(names + [f"<unused {token}>" for token in range(len(names), rows)])
    prompt = tuple(hooked.to_tokens("")[0].tolist())  # the tokens that go before every word
    prompted = Transformer(replace(config_of(named), prompt=prompt), named.weights)
    # `with_origin` records where the model came from. `released_versions` gives it as earlier releases of cachestate
    # loaded it, without the prompt, because the verification results that they saved identify the model by its hash.
    return with_origin(
        prompted,
        kind=KIND,
        tokenizer=Tokenizer(
            {}, before=prompt, encode=lambda text: hooked.to_tokens(text)[0].tolist(), library=tokenizer
        ),
        released_versions=partial(list, [named]),
    )
