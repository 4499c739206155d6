"""A causal language model that the `transformers` library runs itself, in its own float type and on its own device.

Its weights are never converted into cachestate's own `Transformer`. A module that the user has already loaded is copied
only to give it another type or device. A model in a folder or on the Hugging Face Hub is loaded when it is first used,
so that mistakes in the other options are reported before that slow step.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from cachestate.models.caller import as_user_code, logits_in
from cachestate.models.copies import deep_copy
from cachestate.models.function_checks import coarsest
from cachestate.util.errors import LimitError

TRUSTED_PACKAGES = "torch.", "transformers.", "peft."  # their layers compute the same with a cache as without
# Up to this many weights, cachestate's own forward pass is faster than the library's, and formal verification of the
# model is feasible.
SMALL_WEIGHTS = 20_000_000


@dataclass(frozen=True, eq=False)
class LibraryModel:
    """A function from token ids [row, position] to logits, computed by a module of `transformers`.

    Attributes:
        config: The library's config of the model.
        weights: The number of weights.
        load: Returns the module in a given float type and on a given device. None stands for the model's own.
        wanted: The type and the device that are passed to `load`.
        key: A unique id, by which a worker process recognises a model that it has already loaded.
    """

    config: Any
    weights: int
    load: Callable[[torch.dtype | None, torch.device | None], nn.Module]
    wanted: tuple[torch.dtype | None, torch.device | None] = (None, None)
    key: uuid.UUID = field(default_factory=uuid.uuid4)

    @staticmethod
    def of(module: Any) -> LibraryModel:
        """Wrap a module that is already loaded, without copying it."""
        return LibraryModel(module.config, count_weights(module), partial(_cast, module))

    def to(self, dtype: str | None, device: str) -> LibraryModel:
        """Return the model in that type and on that device. None, and the default device "cpu", change nothing."""
        wanted = getattr(torch, dtype) if dtype else None, None if device == "cpu" else torch.device(device)
        return self if wanted == self.wanted else replace(self, wanted=wanted, key=uuid.uuid4())

    @cached_property
    def module(self) -> Any:
        """The module, which is loaded on first use."""
        return self.load(*self.wanted)

    @cached_property
    def dtype(self) -> torch.dtype:
        """The least precise float type among the weights."""
        return coarsest(weight.dtype for weight in self.module.parameters())

    @cached_property
    def device(self) -> torch.device:
        """The device of the inputs."""
        return self.module.get_input_embeddings().weight.device

    @property
    def text_config(self) -> Any:
        """The config of the language model itself. In a multimodal model, it is a part of the whole config."""
        return self.config.get_text_config()

    @property
    def positions(self) -> int | None:
        """The most tokens that the model takes, or None if it states no limit."""
        stated = (getattr(self.text_config, key, None) for key in ("max_position_embeddings", "max_seq_len"))
        return next((size for size in stated if type(size) is int and size > 0), None)

    def __call__(self, ids: Tensor) -> Tensor:
        with self.running(ids):
            logits = logits_in(self.module(ids.to(self.device), use_cache=False))
        return logits[:, -ids.shape[1] :]  # an adapter may put a learned prompt in front

    @contextmanager
    def running(self, ids: Tensor) -> Iterator[None]:
        """Return a context for a call on those ids, in evaluation mode and without gradients.

        An exception of the model becomes a `UserCodeError`, whose message gives the shape of the ids.
        """
        training = [part for part in self.module.modules() if part.training]
        try:
            for part in training:
                part.training = False
            with as_user_code(ids.shape), torch.no_grad():
                yield
        finally:
            for part in training:
                part.training = True

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the way to load the module, and not the loaded module, so that a worker process loads it itself."""
        return _received, ({item.name: getattr(self, item.name) for item in fields(self)},)


_LATEST: list[LibraryModel] = []  # the model that this process has unpickled last, if any


def _received(values: dict[str, Any]) -> LibraryModel:
    """Rebuild a pickled model. A worker keeps the latest one, and so loads its weights once for all of a run's jobs."""
    if not _LATEST or _LATEST[0].key != values["key"]:
        _LATEST[:] = [LibraryModel(**values)]
    return _LATEST[0]


def is_causal_lm(module: object) -> bool:
    """Return whether this is a decoder-only language model of `transformers`, perhaps with a PEFT adapter."""
    config = getattr(module, "config", None)
    if not isinstance(module, nn.Module) or not type(config).__module__.startswith("transformers."):
        return False
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING as classes

    return type(config) in classes and isinstance(base_model_of(module), classes[type(config)])


def base_model_of(module: Any) -> Any:
    """Return the model inside a PEFT wrapper, whose layers carry the adapter, or else the module itself."""
    return module.get_base_model() if type(module).__module__.startswith("peft.") else module


def is_unmodified(module: Any) -> bool:
    """Return whether the module runs only code from `TRUSTED_PACKAGES`, and has no forward hooks.

    The user's own hook or subclass may need to see the whole input at once, and so may go wrong with a key-value cache.
    """
    return all(
        type(part).__module__.startswith(TRUSTED_PACKAGES)
        and not (vars(part)["_forward_hooks"] or vars(part)["_forward_pre_hooks"])
        # `accelerate` replaces `forward` and sets `_hf_hook`, but only to move tensors between devices.
        and ("forward" not in vars(part) or "_hf_hook" in vars(part))
        for part in module.modules()
    )


def count_weights(module: nn.Module) -> int:
    """Return the number of a module's weights."""
    return sum(weight.numel() for weight in module.parameters())


def require_memory(weights: int, dtype: torch.dtype, device: torch.device) -> None:
    """Raise a `LimitError` unless so many weights fit into the memory that is free on the device."""
    if (needed := weights * dtype.itemsize) > (free := _free_bytes(device)):
        narrower = '`dtype="bfloat16"`, ' if weights * torch.bfloat16.itemsize < free else ""
        raise LimitError(
            f"the model's {weights:,} weights take {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of memory are free "
            f"on the {device.type}; choose {narrower}another `device=`, or a smaller model"
        )


def _cast(module: nn.Module, dtype: torch.dtype | None, device: torch.device | None) -> nn.Module:
    """Return the module itself if it has that type and device already, and otherwise a copy that has."""
    own = coarsest(weight.dtype for weight in module.parameters()), next(module.parameters()).device
    # Making a tensor resolves a device such as "cuda" to "cuda:0", so that it can be compared.
    dtype, device = dtype or own[0], own[1] if device is None else torch.empty(0, device=device).device
    if (dtype, device) == own:
        return module
    require_memory(count_weights(module), dtype, device)
    return deep_copy(module).to(device, dtype)


def _free_bytes(device: torch.device) -> float:
    """Return the bytes that are free on a device. On a CPU, that is also at most what this process's limits leave."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    process, left = psutil.Process(), []
    with suppress(AttributeError):  # only Linux and FreeBSD report them
        used = {psutil.RLIMIT_DATA: process.memory_info().data, psutil.RLIMIT_AS: process.memory_info().vms}
        left = [limit - size for kind, size in used.items() if (limit := process.rlimit(kind)[0]) > 0]
    return min([psutil.virtual_memory().available, *left])
