"""Calling someone's function from token ids to logits, in whichever array library it is written."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cachestate.util.errors import Error, first_line

Feed = Callable[[np.ndarray], Any]

JAX_ROWS = 16  # jax compiles again for each shape, so its batches are filled up to a power of two, and at least this
STAND_IN_CALLS = 512  # each wastes some tenths of a millisecond, and compiling takes some tenths of a second


class Raised(Error):
    """The user's own code has raised."""


class Caller:
    """Takes ids [word, position], and gives the function's logits in its own shape and type."""

    def __init__(
        self, function: Callable[..., Any], device: str | torch.device | None = None, *, gradients: bool = False
    ) -> None:
        self.function, self.gradients = function, gradients
        weight = next(function.parameters(), None) if isinstance(function, nn.Module) else None
        self.device = torch.device(device or ("cpu" if weight is None else weight.device))
        self.recompiles = False  # whether each new shape of input is dear
        self._feed: Feed | None = None
        self._shapes: set[tuple[int, int]] = set()  # that it has compiled
        self._stand_ins = Counter[int]()  # calls for each length, in which a smaller shape stood in

    def __call__(self, ids: np.ndarray) -> Tensor:
        if self._feed is None:
            self._feed = self._working_feed(ids)
            self._shapes.add((len(ids), ids.shape[1]))
        if not self.recompiles:
            return _as_tensor(self._call(self._feed, ids.copy()))
        rows = self._rows_for(*ids.shape)
        parts = [self._filled(self._feed, ids[first : first + rows], rows) for first in range(0, len(ids), rows)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    @property
    def weight_types(self) -> set[torch.dtype]:
        """The float types of its parameters, if it is a module or a module's method."""
        module = getattr(self.function, "__self__", self.function)
        weights = module.parameters() if isinstance(module, nn.Module) else ()
        return {weight.dtype for weight in weights if weight.is_floating_point()}

    def _rows_for(self, rows: int, tokens: int) -> int:
        """A smaller shape that is compiled already stands in, until that has cost about as much as compiling."""
        wanted = max(1 << (rows - 1).bit_length(), JAX_ROWS)
        known = max((own for own, length in self._shapes if length == tokens and own <= wanted), default=wanted)
        if known < rows:
            self._stand_ins[tokens] += math.ceil(rows / known)
        return wanted if known < rows and self._stand_ins[tokens] > STAND_IN_CALLS else known

    def _filled(self, feed: Feed, ids: np.ndarray, rows: int) -> Tensor:
        self._shapes.add((rows, ids.shape[1]))
        logits = _as_tensor(self._call(feed, np.resize(ids, (rows, ids.shape[1]))))
        return logits[: len(ids)] if logits.shape[:1] == (rows,) else logits

    def _to_torch(self, ids: np.ndarray) -> Tensor:
        return torch.from_numpy(ids).to(self.device)

    def _working_feed(self, ids: np.ndarray) -> Feed:
        """One that answers in torch gets tensors. Any other gets numpy's arrays if it takes them, and else jax's."""
        feeds: list[Feed] = [self._to_torch]
        if not isinstance(self.function, nn.Module):
            feeds.append(np.asarray)
            feeds += [sys.modules["jax.numpy"].asarray] if "jax.numpy" in sys.modules else []
        working, errors = [], []
        for feed in feeds:
            try:
                answer = self._call(feed, ids.copy())
            except Raised as error:
                errors.append(error)
                continue
            if isinstance(answer, Tensor):
                return feed
            self.recompiles = type(answer).__module__.startswith("jax")
            working.append(feed)
            if feed is not feeds[0]:
                break
        if working:
            return working[-1]
        # An error that only objects to the kind of array hides the function's real fault.
        raise next((error for error in errors if "Tensor" not in str(error)), errors[0])

    def _call(self, feed: Feed, ids: np.ndarray) -> Any:
        try:
            with torch.set_grad_enabled(self.gradients):
                return _logits_in(self.function(feed(ids.astype(np.int64, copy=False))))
        except MemoryError:
            raise
        except (Exception, SystemExit) as error:  # the user's own code
            advice = "it must take any ids [batch, position] within its vocab and positions"
            advice += "; wrap it in a function that gives its other arguments" if "required" in str(error) else ""
            raise Raised(
                f"on token ids of shape {list(ids.shape)} the model raises {type(error).__name__}: "
                f"{first_line(error)}; {advice}"
            ) from error


def _logits_in(answer: Any) -> Any:
    """Also of the pairs (logits, loss) and (logits, state) that many modules return."""
    if hasattr(answer, "logits"):
        return answer.logits
    if isinstance(answer, Mapping):
        return answer.get("logits", answer)
    return answer[0] if isinstance(answer, tuple) and answer else answer


def _as_tensor(logits: Any) -> Tensor:
    if isinstance(logits, Tensor):
        return logits.detach().cpu()
    try:
        if type(logits).__module__.startswith("jax"):
            return torch.from_dlpack(logits).cpu()
        return torch.from_numpy(np.array(logits))
    except (TypeError, ValueError) as error:
        raise Error(
            f"the model returns a {type(logits).__name__}; it must return logits as an array, or an object with .logits"
        ) from error
