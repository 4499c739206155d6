"""A live module: converted if the conversion gives its logits, and else called as a black box."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import nn

from cachestate.models.black_box import BlackBox, first_embedding, snapshot
from cachestate.models.caller import Caller, Raised
from cachestate.models.checkpoints import encoder, lens
from cachestate.models.checkpoints.huggingface import classes, stated_roles
from cachestate.models.checkpoints.layers import TensorError
from cachestate.models.checkpoints.layouts import UnknownLayout, from_module
from cachestate.models.checkpoints.modules import parts_of, settings_of, state_of
from cachestate.models.checkpoints.settings import Missing, Settings
from cachestate.models.checkpoints.traced import Watched, proposals
from cachestate.models.config import CHOICES, OPEN_POSITIONS, Config
from cachestate.models.copies import deep_copy
from cachestate.models.function_checks import LONGEST, CheckedFunction, TokenLayout
from cachestate.models.model import origin_of
from cachestate.models.tokens import is_padded
from cachestate.models.transformer import Transformer, check_conversion, with_origin
from cachestate.util.errors import Error, LimitError, Notice, first_line, warn

TRACED = "nn.Module"
UNUSUAL = "its layers are not those of a plain transformer"
PAD_ATTRIBUTES = "padding_idx", "pad_idx", "pad_id", "pad_token_id"


def from_callable(
    function: Callable[..., Any], given: Settings, vocab: Sequence[str] | None, positions: int | None
) -> Transformer | BlackBox:
    """A plain function is always a black box. `vocab` and `positions` only tell what the module may be tried on."""
    copied = snapshot(function)
    if not isinstance(function, nn.Module):
        return BlackBox(Caller(copied), Config())
    _doubt_vocab(function, vocab)
    return _from_module(copied if isinstance(copied, nn.Module) else function, copied, given, vocab, positions)


def from_own_copy(module: nn.Module) -> Transformer | BlackBox:
    """For a module in evaluation mode that nobody else holds."""
    return _from_module(module, module, {}, None, None)


def _from_module(
    module: nn.Module, copied: Callable[..., Any], given: Settings, vocab: Sequence[str] | None, positions: int | None
) -> Transformer | BlackBox:
    """`copied` calls the module, and is that module itself if it is ours to change."""
    settings = settings_of(module) | dict(given)
    config = getattr(module, "config", None)
    if module is copied and "model_type" in settings and config is not None and settings.get("pad_token_id") is None:
        config.pad_token_id = -1  # without one, a classifier of `transformers` takes only one word at a time
    own = Caller(copied)
    # Rounding in half precision would hide a wrong conversion, or reject a right one. A HookedTransformer keeps its
    # type in its config too, and so cannot be cast.
    if module is copied and _is_half(module) and "d_vocab" not in settings:
        wide = deep_copy(module).float()
        source = module if "model_type" in settings else wide  # only tracing needs the weights themselves in float32
        return _Attempt(source, Caller(wide), settings, vocab, positions).best(own)
    return _Attempt(module, own, settings, vocab, positions).best(own)


def _doubt_vocab(module: nn.Module, vocab: Sequence[str] | None) -> None:
    """A name that is left out, such as the padding's, would shift all the ids after it."""
    rows = [part.num_embeddings for part in module.modules() if isinstance(part, nn.Embedding)]
    if vocab and rows and not any(own == len(vocab) or is_padded(own, len(vocab)) for own in rows):
        warn(
            f"the vocab names {len(vocab)} tokens, from id 0 on, but the module's embedding has {rows[0]} rows"
            + "; if words begin with a start token, name it <bos>" * (rows[0] > len(vocab) and "<bos>" not in vocab)
        )


def _is_half(module: nn.Module) -> bool:
    return any(weight.dtype in (torch.float16, torch.bfloat16) for weight in module.parameters())


def _merged(module: nn.Module) -> nn.Module:
    """A copy in which each of PEFT's adapters is added into the layer that it wraps, if the module has any."""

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


class _Attempt:
    def __init__(
        self, module: nn.Module, caller: Caller, settings: Settings, vocab: Sequence[str] | None, positions: int | None
    ) -> None:
        self.module, self.caller, self.settings = module, caller, settings
        self.vocab, self.positions = vocab, positions
        self.hindrance: str | None = None  # why a module that looks like a transformer is not converted
        self.is_about_tensors = False  # whether that reason is only the names or shapes of the tensors
        self.nearest: Transformer | None = None  # the conversion that missed by least

    def best(self, own: Caller) -> Transformer | BlackBox:
        """`own` calls the module in its own type."""
        # Casting a library's module also rounds its rotary table, which only the tolerance of its own type allows for.
        callers = dict.fromkeys([self.caller, own] if "model_type" in self.settings else [self.caller])
        for model in self.conversions():
            for caller, masked in product(callers, dict.fromkeys([(), self.pad_tokens()])):
                try:
                    found = check_conversion(model, caller, masked, self.positions)
                except Error:  # the module itself fails on such rows; the black box will say how, if it matters
                    self.hindrance = self.hindrance or "it does not take every row of tokens"
                    continue
                if found.holds:
                    model = with_origin(model, limited_by="default") if self.crops(model) else model
                    return with_origin(model, conversion_error=found.gap, masked=masked, live=own)
                if self.nearest is None or found.gap < (origin_of(self.nearest).conversion_error or 0):
                    self.nearest = with_origin(model, conversion_error=found.gap)
        return self.black_box(own)

    def crops(self, model: Transformer) -> bool:
        """Whether the module takes more tokens than its table of positions has rows, as by dropping the oldest."""
        is_probed = "pos_embed.W_pos" in model.weights and origin_of(model).limited_by == "model"
        if not is_probed or model.positions > LONGEST or self.caller.device.type != "cpu":
            return False
        try:
            self.caller(np.zeros((1, model.positions + 1), np.int64))
        except Raised:
            return False
        return True

    def black_box(self, own: Caller) -> BlackBox:
        if self.nearest is None:
            box = BlackBox(own, Config(**self.library_roles(), n_ctx=self.stated_positions()))
        else:
            gap = origin_of(self.nearest).conversion_error or 0.0
            box = BlackBox.in_place_of(self.nearest, own, gap)
            missed = f"converted, its logits are off by up to {gap:.3g}"
            # A conversion has been made, so the names of the tensors were no hindrance.
            is_moot = self.hindrance in (None, UNUSUAL) or self.is_about_tensors
            self.hindrance = missed if is_moot else f"{self.hindrance}; {missed}"
        if self.hindrance:
            warn(f"this module is called as a black box, so it gets no proofs and no summaries: {self.hindrance}")
        return box

    def conversions(self) -> Iterator[Transformer]:
        try:
            with warnings.catch_warnings(action="ignore", category=Notice):  # doubts, which the check settles
                model = from_module(state_of(_merged(self.module)), self.settings)
            is_lens = origin_of(model).kind == lens.KIND and getattr(self.module, "tokenizer", None) is not None
            yield lens.with_tokenizer(model, self.module) if is_lens else model
        except (UnknownLayout, Missing):
            pass
        except Error as error:
            self.hindrance = str(error).partition(";")[0]
            self.is_about_tensors = isinstance(error, TensorError)
            if "model_type" in self.settings and self.is_about_tensors:  # the library has found all its tensors
                self.hindrance, self.is_about_tensors = "its head is of a kind that is not converted", False
            if isinstance(error, LimitError):
                return
        try:
            yield from self.traced()
        except Error:
            return  # as above: it is the black box's to say

    def traced(self) -> Iterator[Transformer]:
        if (tokens := self.tokens()) is None or _is_half(self.module):
            return
        frame = TokenLayout((), tuple(sorted(set(range(tokens)) - set(self.pad_tokens()))) or (0,))
        tried = CheckedFunction.of(self.caller, frame, self.positions or OPEN_POSITIONS)
        own_limit = tried.limit(frame, (self.positions or LONGEST) + 1) or self.stated_positions()
        limit = own_limit or self.positions
        limited_by = "model" if own_limit else "user" if self.positions else "default"
        watched = Watched(self.module, self.caller, tokens, frame.symbols, limit or LONGEST, self.settings)
        steps = watched.steps()
        if any(step.letter == "A" for step in steps):
            self.hindrance = self.hindrance or UNUSUAL
        is_torch = any(isinstance(part, nn.TransformerEncoderLayer) for part in self.module.modules())
        for config, weights in proposals(watched, steps):
            config |= self.library_roles() | {"n_ctx": None if "pos_embed.W_pos" in weights else limit}
            for read_at in CHOICES["read_at"] if tried.is_pooled else ["last"]:
                try:
                    model = Transformer.from_weights(config | {"read_at": read_at}, weights)
                except Error:  # the sizes do not fit this reading
                    break
                yield with_origin(model, kind=encoder.KIND if is_torch else TRACED, limited_by=limited_by)

    def tokens(self) -> int | None:
        table = first_embedding(self.module)
        rows = None if table is None else table.num_embeddings
        return rows if not self.vocab or (rows and is_padded(rows, len(self.vocab))) else len(self.vocab)

    def stated_positions(self) -> int | None:
        """By the config of a `transformers` model. A longer context than trials reach is left to the default limit."""
        config = getattr(self.module, "config", None) if "model_type" in self.settings else None
        stated = getattr(config, "max_position_embeddings", None)
        return stated if type(stated) is int and 0 < stated <= LONGEST and self.positions is None else None

    def library_roles(self) -> dict[str, Any]:
        """What the config of a `transformers` model says of its tokens."""
        if "model_type" not in self.settings:
            return {}
        is_classifier = type(self.module).__name__.endswith("Classification")
        named = classes(self.settings, len(self.settings.get("id2label") or ())) if is_classifier else {}
        return stated_roles(self.settings, self.tokens() or 0) | named

    def pad_tokens(self) -> tuple[int, ...]:
        """Many modules mask these. Words never hold them, so a conversion need not follow that."""
        stated = [fields.get(key) for _, fields in parts_of(self.module) for key in PAD_ATTRIBUTES]
        named = [token for token, name in enumerate(self.vocab or ()) if "pad" in name.lower()]
        return tuple(sorted({token for token in (*stated, *named) if type(token) is int}))
