"""Importing a model that was built by Tracr, DeepMind's compiler from RASP programs to transformer weights.

The weights are copied unchanged into cachestate's `Transformer`, even where they do not compute the program.
"""

from typing import Any

import haiku as hk
import jax
import numpy as np
import torch

from cachestate.automata.moore import label_of
from cachestate.models.black_box import BlackBox, black_box_in_place_of
from cachestate.models.caller import Caller
from cachestate.models.conversion_check import ReferenceLogits
from cachestate.models.function_checks import TokenLayout
from cachestate.models.model import config_of
from cachestate.models.transformer import Transformer, with_origin
from cachestate.util.errors import Error, warn

CHECKED_WORDS, CHECKED_LENGTH = 4, 16  # one small batch, since jax compiles for each shape and the models are wide


def from_tracr(model: Any) -> Transformer | BlackBox:
    """Convert the result of Tracr's `compile_rasp_to_model` to a `Transformer`.

    The conversion is compared with Tracr's forward pass on a few random words. If their logits differ by more than
    rounding explains, this warns and returns a black box, a model that is only called through that forward pass.
    """
    converted = _converted(model)
    unembedding = converted.weights["unembed.W_U"].numpy()
    function = jax.jit(lambda ids: model.forward(model.params, ids).transformer_output.output @ unembedding)
    config = config_of(converted)
    # Random inputs: the start token (the `prompt`), followed by tokens of the `alphabet`.
    token_layout = TokenLayout(config.prompt or (), config.alphabet or ())
    ids = token_layout.draw(CHECKED_WORDS, min(converted.positions - 1, CHECKED_LENGTH), np.random.default_rng(0))
    # Tracr's logits on those inputs. False says that Tracr gives logits at every position, not once for each word.
    answers = ReferenceLogits(False, [torch.from_numpy(ids)], [torch.from_numpy(np.array(function(ids)))])
    check = answers.compare(config, converted.weights)  # its `gap` is the largest difference in a logit
    converted = with_origin(converted, kind="Tracr", conversion_error=check.gap)  # records where it came from
    if check.holds:  # rounding explains the gap
        return converted
    warn(f"this model is called as a black box, since its weights give logits up to {check.gap:.3g} from its own")
    return black_box_in_place_of(converted, Caller(function), check.gap)


def _converted(model: Any) -> Transformer:
    """Copy Tracr's Haiku parameters and vocabulary into a `Transformer`, with TransformerLens weight names."""
    if getattr(model, "input_encoder", None) is None or model.model_config.layer_norm:
        raise Error("give the model that tracr.compiler.compiling.compile_rasp_to_model returns")
    params = {name: {part: np.asarray(array) for part, array in layer.items()} for name, layer in model.params.items()}
    encoder, heads = model.input_encoder, model.model_config.num_heads
    weights = {"embed.W_E": params["token_embed"]["embeddings"], "pos_embed.W_pos": params["pos_embed"]["embeddings"]}
    width = weights["embed.W_E"].shape[1]
    for number in range(model.model_config.num_layers):
        layer, block = f"transformer/layer_{number}", f"blocks.{number}"
        for part, name in zip("QKV", ("query", "key", "value")):
            linear = params[f"{layer}/attn/{name}"]
            weights[f"{block}.attn.W_{part}"] = linear["w"].reshape(width, heads, -1).swapaxes(0, 1)
            weights[f"{block}.attn.b_{part}"] = linear["b"].reshape(heads, -1)
        for ours, theirs in ("attn.{}_O", "attn/linear"), ("mlp.{}_in", "mlp/linear_1"), ("mlp.{}_out", "mlp/linear_2"):
            weights |= {f"{block}.{ours.format(kind)}": params[f"{layer}/{theirs}"][kind.lower()] for kind in "Wb"}
        weights[f"{block}.attn.W_O"] = weights[f"{block}.attn.W_O"].reshape(heads, -1, width)

    # The unembedding is not among the parameters, so it is recovered by applying it to the identity matrix.
    unembed = hk.transform(lambda x: model.get_compiled_model().unembed(x, use_unembed_argmax=False))
    weights["unembed.W_U"] = np.asarray(unembed.apply(model.params, None, np.eye(width)), np.float32).reshape(width, -1)
    # An `encoding_map` gives the index of each input token, or of each output value.
    ids, values = encoder.encoding_map, getattr(model.output_encoder, "encoding_map", None)
    outputs = ["value"] if values is None else sorted(values, key=values.get)
    config = {
        "vocab": sorted(ids, key=ids.get),
        "alphabet": sorted(ids[token] for token in ids if token not in (encoder.bos_token, encoder.pad_token)),
        "prompt": [ids[encoder.bos_token]],
        # `label_of` names True and False "accept" and "reject".
        "outputs": list(map(label_of if all(isinstance(value, bool) for value in outputs) else str, outputs)),
        "numerical_output": values is None,  # the output is one number, and not a logit for each value
        "empty_word": False,  # it has no label, since the output at the start token has no meaning
        "attention_dir": "causal" if model.model_config.causal else "bidirectional",
    }
    return Transformer.from_weights(config, weights)
