"""TransformerLens, whose names and shapes our model already has."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from cachestate.base.errors import Error
from cachestate.transformer.export import SHARED_KEYS
from cachestate.transformer.model import Transformer

NOT_IMPLEMENTED = (
    "use_local_attn", "use_qk_norm", "post_embedding_ln", "num_experts", "use_normalization_before_and_after",
    "use_NTK_by_parts_rope", "use_yarn_rope", "rotary_base_local", "load_in_4bit", "use_attention_sinks",
)  # fmt: skip


def from_lens(state: Mapping[str, Tensor], settings: Mapping[str, Any], vocab: list[str] | None = None) -> Transformer:
    """From a HookedTransformer's state and its config."""
    for key in NOT_IMPLEMENTED:
        if settings.get(key):
            raise Error(f"the TransformerLens option {key} is not implemented")
    for key in ("attn_scores_soft_cap", "output_logits_soft_cap"):
        if (settings.get(key) or 0) > 0:
            raise Error(f"the TransformerLens option {key} is not implemented")
    config = {key: settings[key] for key in SHARED_KEYS if settings.get(key, None) is not None}
    if settings.get("final_rms") and not str(config.get("normalization_type")).startswith("RMS"):
        raise Error("the TransformerLens option final_rms is implemented only with RMS normalisation throughout")
    weights = {name.replace("._", "."): t for name, t in state.items()}
    for name in [name for name in weights if name.endswith(("attn.W_Q", "attn.b_Q"))]:
        root = math.sqrt(weights[name].shape[-1])
        scale = (settings.get("attn_scale") or -1) if settings.get("use_attn_scale", True) else 1
        scale = root if scale < 0 else float(scale)
        scale *= int(name.split(".")[1]) + 1 if settings.get("scale_attn_by_inverse_layer_idx") else 1
        weights[name] = weights[name] if scale == root else weights[name].double() * root / scale
    return Transformer.from_weights(config | {"vocab": vocab}, weights)
