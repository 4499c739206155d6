"""Loading a *live* `nn.Module` or function (one in memory, not in a file), by converting it or as a black box.

To convert a module is to copy its weights into cachestate's own `Transformer`. Candidate conversions come first from
the names of the module's tensors, and then from a trace of its forward pass. The first one that reproduces the module's
logits is used. If none does, the module becomes a black box: a model that can only be called, so that nothing can be
proved from its weights.

The *settings* are the module's hyperparameters under its own library's names. They include `model_type` if that library
is `transformers`. A `Config` is cachestate's own record of the architecture and of the special tokens, such as padding.
A `Caller` calls a module on numpy token ids.

A model's *origin* records how it was loaded: the architecture's `kind`, the `conversion_error` in logits, the `live`
module, the pad tokens that it `masked`, and `limited_by`, which says who set the context length ("model", "user" or
cachestate's "default").
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import nn

from cachestate.models.black_box import BlackBox, black_box_in_place_of, first_embedding, snapshot
from cachestate.models.caller import Caller, UserCodeError
from cachestate.models.checkpoints import encoder, lens
from cachestate.models.checkpoints.conversion import TensorError
from cachestate.models.checkpoints.huggingface import FAMILIES, classes, stated_roles
from cachestate.models.checkpoints.layouts import UnknownLayout, from_module
from cachestate.models.checkpoints.modules import parts_of, settings_of, state_of
from cachestate.models.checkpoints.settings import MissingSetting, Settings
from cachestate.models.checkpoints.trace_conversion import TraceTarget, proposals
from cachestate.models.config import CHOICES, UNLIMITED_POSITIONS, Config
from cachestate.models.copies import deep_copy
from cachestate.models.function_checks import MAX_TRIAL_TOKENS, CheckedFunction, TokenLayout
from cachestate.models.library_model import SMALL_WEIGHTS, LibraryModel, is_causal_lm
from cachestate.models.model import origin_of
from cachestate.models.tokens import is_padded
from cachestate.models.transformer import Transformer, check_conversion, with_origin
from cachestate.util.errors import Error, LimitError, Notice, first_line, warn

TRACED_KIND = "nn.Module"  # the architecture that is reported for a conversion from a trace
UNUSUAL_LAYERS = "its layers are not those of a plain transformer"
PAD_ATTRIBUTES = "padding_idx", "pad_idx", "pad_id", "pad_token_id"


def from_callable(
    function: Callable[..., Any],
    given: Settings,
    vocab: Sequence[str] | None,
    positions: int | None,
    max_converted: int,
) -> Transformer | BlackBox:
    """Return a `Transformer` for a module that can be converted, and a black box for anything else.

    Args:
        function: A module or a plain function, from token ids to logits. A plain function is never converted.
        given: The user's settings, which override those found in the module.
        vocab: The token names, if known. They give the vocabulary size and the pad tokens, and are not stored here.
        positions: The most tokens in an input, if known. It limits the inputs that are traced and tested.
        max_converted: A language model of `transformers` with more weights is left to that library, and not copied.
    """
    if is_causal_lm(function) and not is_worth_converting(library := LibraryModel.of(function), max_converted):
        return unconverted(library)
    copied = snapshot(function)  # a copy in evaluation mode, if it is a module that can be copied
    if not isinstance(function, nn.Module):
        return BlackBox(Caller(copied), Config())
    _warn_of_vocab_mismatch(function, vocab)
    return _from_module(copied if isinstance(copied, nn.Module) else function, copied, given, vocab, positions)


def is_worth_converting(library: LibraryModel, max_converted: int) -> bool:
    """Return whether to try. A model type with no converter can only be traced, which is too slow for large models."""
    is_known = library.config.model_type in FAMILIES
    return library.weights <= (max_converted if is_known else min(max_converted, SMALL_WEIGHTS))


def unconverted(library: LibraryModel) -> BlackBox:
    """Return the black box for a language model that `transformers` runs. Its weights are not touched."""
    roles = stated_roles(library.text_config.to_dict(), library.text_config.vocab_size)  # the special tokens
    # A table of positions ("standard") is a hard limit, whereas the user may run rotary positions past the stated one.
    kind = "rotary" if getattr(library.text_config, "rope_parameters", None) else "standard"
    return BlackBox(Caller(library), Config(**roles, n_ctx=library.positions, positional_embedding_type=kind))


def from_private_module(module: nn.Module) -> Transformer | BlackBox:
    """Load a module without copying it. It must be in evaluation mode, and unshared, since it may be changed."""
    return _from_module(module, module, {}, None, None)


def _from_module(
    module: nn.Module, copied: Callable[..., Any], given: Settings, vocab: Sequence[str] | None, positions: int | None
) -> Transformer | BlackBox:
    """Convert the module, or wrap it as a black box.

    `copied` is what gets called. It is `module` itself if `module` is a private copy, which may be changed.
    """
    settings = settings_of(module) | dict(given)
    config = getattr(module, "config", None)
    if module is copied and "model_type" in settings and config is not None and settings.get("pad_token_id") is None:
        config.pad_token_id = -1  # without one, a classifier of `transformers` takes only one input at a time
    native = Caller(copied)
    # Rounding in half precision would hide a wrong conversion, or reject a right one. TransformerLens's
    # HookedTransformer, which is recognised by `d_vocab`, keeps its dtype in its config too, and so cannot be cast.
    if module is copied and _is_half(module) and "d_vocab" not in settings:
        as_float32 = deep_copy(module).float()
        # A `transformers` module is converted by its tensors' names. Any other may be traced, which needs float32.
        source = module if "model_type" in settings else as_float32
        return _Converter(source, Caller(as_float32), settings, vocab, positions).best(native)
    return _Converter(module, native, settings, vocab, positions).best(native)


def _warn_of_vocab_mismatch(module: nn.Module, vocab: Sequence[str] | None) -> None:
    """Warn if no embedding has a row for each name, allowing for a size that is rounded up (`is_padded`).

    A missing name, such as <pad>, would shift all later ids.
    """
    rows = [part.num_embeddings for part in module.modules() if isinstance(part, nn.Embedding)]
    if vocab and rows and not any(count == len(vocab) or is_padded(count, len(vocab)) for count in rows):
        warn(
            f"the vocab names {len(vocab)} tokens, from id 0 on, but the module's embedding has {rows[0]} rows"
            + "; if words begin with a start token, name it <bos>" * (rows[0] > len(vocab) and "<bos>" not in vocab)
        )


def _is_half(module: nn.Module) -> bool:
    return any(weight.dtype in (torch.float16, torch.bfloat16) for weight in module.parameters())


def _merged(module: nn.Module) -> nn.Module:
    """Return a copy with each PEFT adapter merged into the layer that it wraps, or the module itself if it has none."""

    def adapted(root: nn.Module) -> list[tuple[str, Any]]:
        parts = root.named_modules()
        return [(name, part) for name, part in parts if hasattr(part, "merge") and hasattr(part, "get_base_layer")]

    if not adapted(module):
        return module
    try:
        module = deep_copy(module)
        for name, part in adapted(module):
            part.merge()
            module.set_submodule(name, part.get_base_layer())
    except Exception as error:  # not every kind of adapter can be merged
        raise Error(f"its adapter cannot be merged ({first_line(error)})") from error
    return module


class _Converter:
    """Tries the candidate conversions of one module, and records why they fail."""

    def __init__(
        self, module: nn.Module, caller: Caller, settings: Settings, vocab: Sequence[str] | None, positions: int | None
    ) -> None:
        self.module, self.caller, self.settings = module, caller, settings
        self.vocab, self.positions = vocab, positions
        self.obstacle: str | None = None  # why a module that looks like a transformer is not converted
        self.is_about_tensors = False  # whether that reason is only the names or shapes of the tensors
        self.nearest: Transformer | None = None  # the failed conversion with the smallest error

    def best(self, native: Caller) -> Transformer | BlackBox:
        """Return the first conversion that reproduces the logits, or else a black box.

        `native` calls the module in its own dtype, whereas `self.caller` may call a float32 copy.
        """
        # Casting a `transformers` module to half precision also rounds its rotary table, and only the looser
        # tolerance of half precision allows for this. So such a module is also checked in its own dtype.
        callers = dict.fromkeys([self.caller, native] if "model_type" in self.settings else [self.caller])
        for model in self.conversions():
            # Compare on all tokens, and failing that on all but the pad tokens, which the module may mask.
            for caller, masked in product(callers, dict.fromkeys([(), self.pad_tokens()])):
                try:
                    check = check_conversion(model, caller, masked, self.positions)
                except Error:  # the module itself fails on such inputs; the black box reports that if it matters
                    self.obstacle = self.obstacle or "it does not take every row of tokens"
                    continue
                if check.holds:  # `check.gap`, the largest difference in logits, is within the tolerance
                    # If the module takes longer inputs, the limit on length is cachestate's and not the model's own.
                    model = with_origin(model, limited_by="default") if self.crops_input(model) else model
                    return with_origin(model, conversion_error=check.gap, masked=masked, live=native)
                if self.nearest is None or check.gap < (origin_of(self.nearest).conversion_error or 0):
                    self.nearest = with_origin(model, conversion_error=check.gap)
        return self.black_box(native)

    def crops_input(self, model: Transformer) -> bool:
        """Return whether the module accepts more tokens than its position table has rows, as by dropping the oldest."""
        is_probed = "pos_embed.W_pos" in model.weights and origin_of(model).limited_by == "model"
        if not is_probed or model.positions > MAX_TRIAL_TOKENS or self.caller.device.type != "cpu":
            return False
        try:
            self.caller(np.zeros((1, model.positions + 1), np.int64))
        except UserCodeError:
            return False
        return True

    def black_box(self, native: Caller) -> BlackBox:
        """Wrap the module as a black box, with a warning if it looks like a transformer."""
        if self.nearest is None:
            box = BlackBox(native, Config(**self.library_roles(), n_ctx=self.stated_positions()))
        else:
            gap = origin_of(self.nearest).conversion_error or 0.0
            box = black_box_in_place_of(self.nearest, native, gap)
            missed = f"converted, its logits are off by up to {gap:.3g}"
            # A conversion was made, so unusual layers or tensor names are not what stopped it.
            is_superseded = self.obstacle in (None, UNUSUAL_LAYERS) or self.is_about_tensors
            self.obstacle = missed if is_superseded else f"{self.obstacle}; {missed}"
        if self.obstacle:
            warn(f"this module is called as a black box, so it gets no proofs or head formulas: {self.obstacle}")
        return box

    def conversions(self) -> Iterator[Transformer]:
        """Yield the conversion by tensor names, if there is one, and then those from a trace."""
        try:
            # cachestate's own warnings about the settings are not needed, since the logits are checked.
            with warnings.catch_warnings(action="ignore", category=Notice):
                model = from_module(state_of(_merged(self.module)), self.settings)
            # A model of TransformerLens may carry a tokenizer, which names its tokens.
            is_lens = origin_of(model).kind == lens.KIND and getattr(self.module, "tokenizer", None) is not None
            yield lens.with_tokenizer(model, self.module) if is_lens else model
        except (UnknownLayout, MissingSetting):
            pass
        except Error as error:
            self.obstacle = str(error).partition(";")[0]
            self.is_about_tensors = isinstance(error, TensorError)
            # `transformers` itself loaded all these tensors, so what does not fit must be the output head.
            if "model_type" in self.settings and self.is_about_tensors:
                self.obstacle, self.is_about_tensors = "its head is of a kind that is not converted", False
            if isinstance(error, LimitError):
                return
        try:
            yield from self.traced()
        except Error:
            return  # the module itself failed, which the black box will report

    def traced(self) -> Iterator[Transformer]:
        """Yield the conversions that a trace of the forward pass suggests."""
        if (tokens := self.tokens()) is None or _is_half(self.module):
            return
        # Trial inputs have no fixed prompt, and use every token but the pad tokens.
        layout = TokenLayout((), tuple(sorted(set(range(tokens)) - set(self.pad_tokens()))) or (0,))
        # `function` calls the module on such inputs, and validates the logits that it returns.
        function = CheckedFunction.of(self.caller, layout, self.positions or UNLIMITED_POSITIONS)
        # The most tokens that the module accepts, as found by trial or stated in its config.
        model_limit = function.limit(layout, (self.positions or MAX_TRIAL_TOKENS) + 1) or self.stated_positions()
        limit = model_limit or self.positions
        limited_by = "model" if model_limit else "user" if self.positions else "default"
        target = TraceTarget(self.module, self.caller, tokens, layout.symbols, limit or MAX_TRIAL_TOKENS, self.settings)
        steps = target.steps()  # the traced operations, each with a letter for its kind
        if any(step.letter == "A" for step in steps):  # "A" is attention, so it looks like a transformer
            self.obstacle = self.obstacle or UNUSUAL_LAYERS
        is_torch = any(isinstance(part, nn.TransformerEncoderLayer) for part in self.module.modules())
        for config, weights in proposals(target, steps):  # each architecture that could have made those steps
            config |= self.library_roles() | {"n_ctx": None if "pos_embed.W_pos" in weights else limit}
            # A pooled module gives one answer for a whole input: from its last or first position, or their mean.
            for read_at in CHOICES["read_at"] if function.is_pooled else ["last"]:
                try:
                    model = Transformer.from_weights(config | {"read_at": read_at}, weights)
                except Error:  # the tensors' shapes do not fit this architecture
                    break
                yield with_origin(model, kind=encoder.KIND if is_torch else TRACED_KIND, limited_by=limited_by)

    def tokens(self) -> int | None:
        """Return the size of the vocabulary, from the embedding or from `vocab`; None if neither gives it."""
        table = first_embedding(self.module)
        rows = None if table is None else table.num_embeddings
        return rows if not self.vocab or (rows and is_padded(rows, len(self.vocab))) else len(self.vocab)

    def stated_positions(self) -> int | None:
        """Return the context length in a `transformers` config, unless the user gave one.

        A length above `MAX_TRIAL_TOKENS`, the longest input on which a module is tested, gives None. The module then
        counts as having no limit of its own.
        """
        config = getattr(self.module, "config", None) if "model_type" in self.settings else None
        stated = getattr(config, "max_position_embeddings", None)
        return stated if type(stated) is int and 0 < stated <= MAX_TRIAL_TOKENS and self.positions is None else None

    def library_roles(self) -> dict[str, Any]:
        """Return the `Config` entries for the special tokens and class names that a `transformers` config gives."""
        if "model_type" not in self.settings:
            return {}
        is_classifier = type(self.module).__name__.endswith("Classification")
        named = classes(self.settings, len(self.settings.get("id2label") or ())) if is_classifier else {}
        return stated_roles(self.settings, self.tokens() or 0) | named

    def pad_tokens(self) -> tuple[int, ...]:
        """Return the padding tokens. Many modules mask them. A conversion need not, as inputs are never padded."""
        stated = [fields.get(key) for _, fields in parts_of(self.module) for key in PAD_ATTRIBUTES]
        named = [token for token, name in enumerate(self.vocab or ()) if "pad" in name.lower()]
        return tuple(sorted({token for token in (*stated, *named) if type(token) is int}))
