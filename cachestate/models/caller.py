"""Call a user's function from token ids to logits, whether it is written in torch, numpy or jax."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cachestate.util.errors import Error, first_line

InputConversion = Callable[[np.ndarray], Any]  # from numpy ids to the kind of array that the function accepts

MIN_JAX_ROWS = 16  # jax recompiles for each shape, so batches are padded to a power of two, and to at least this
# A large batch is split into calls of a shape that jax has compiled. After this many such calls, a larger shape is
# compiled instead: a call wastes tenths of a millisecond, and compiling takes tenths of a second.
MAX_SPLIT_CALLS = 512


class UserCodeError(Error):
    """The user's own code raised an exception."""


class Caller:
    """Wraps a user's function so that it takes numpy token ids [row, position] and returns a CPU tensor.

    The logits' shape and dtype are unchanged. The first call finds out which kind of array the function accepts.

    Attributes:
        function: The user's module or function.
        gradients: Whether it is called with torch's gradients enabled.
        device: The device of its torch inputs; by default that of a module's first parameter.
        recompiles: Whether each new input shape is expensive, as in jax. It is set by the first call.
    """

    def __init__(
        self, function: Callable[..., Any], device: str | torch.device | None = None, *, gradients: bool = False
    ) -> None:
        self.function, self.gradients = function, gradients
        weight = next(function.parameters(), None) if isinstance(function, nn.Module) else None
        self.device = torch.device(device or ("cpu" if weight is None else weight.device))
        self.recompiles = False
        self._convert: InputConversion | None = None
        self._compiled_shapes: set[tuple[int, int]] = set()  # (rows, tokens)
        self._split_calls = Counter[int]()  # by length, the calls made on batches split to fit a compiled shape

    def __call__(self, ids: np.ndarray) -> Tensor:
        if self._convert is None:
            self._convert = self._find_conversion(ids)
            self._compiled_shapes.add((len(ids), ids.shape[1]))
        if not self.recompiles:
            return _as_tensor(self._call(self._convert, ids.copy()))
        rows = self._rows_for(*ids.shape)
        parts = [
            self._call_padded(self._convert, ids[first : first + rows], rows) for first in range(0, len(ids), rows)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    @property
    def weight_types(self) -> set[torch.dtype]:
        """The float types of the function's parameters, if it is a module or a module's method."""
        module = getattr(self.function, "__self__", self.function)
        weights = module.parameters() if isinstance(module, nn.Module) else ()
        return {weight.dtype for weight in weights if weight.is_floating_point()}

    def _rows_for(self, rows: int, tokens: int) -> int:
        """Return the batch size in which to run `rows` sequences, each `tokens` long.

        A smaller shape that is already compiled is reused, until the extra calls have cost about as much as compiling.
        """
        wanted = max(1 << (rows - 1).bit_length(), MIN_JAX_ROWS)
        known = max(
            (size for size, length in self._compiled_shapes if length == tokens and size <= wanted), default=wanted
        )
        if known < rows:
            self._split_calls[tokens] += math.ceil(rows / known)
        return wanted if known < rows and self._split_calls[tokens] > MAX_SPLIT_CALLS else known

    def _call_padded(self, convert: InputConversion, ids: np.ndarray, rows: int) -> Tensor:
        """Run the ids padded to `rows` rows by repetition, and drop the logits of the padding."""
        self._compiled_shapes.add((rows, ids.shape[1]))
        logits = _as_tensor(self._call(convert, np.resize(ids, (rows, ids.shape[1]))))
        return logits[: len(ids)] if logits.shape[:1] == (rows,) else logits

    def _to_torch(self, ids: np.ndarray) -> Tensor:
        return torch.from_numpy(ids).to(self.device)

    def _find_conversion(self, ids: np.ndarray) -> InputConversion:
        """Return the input conversion that the function accepts, by trying each.

        The first of torch tensors, numpy arrays and jax arrays that works is used. But if the function takes a tensor
        and does not return one, numpy or jax arrays are preferred where they work too. A module always gets tensors.
        """
        conversions: list[InputConversion] = [self._to_torch]
        if not isinstance(self.function, nn.Module):
            conversions.append(np.asarray)
            conversions += [sys.modules["jax.numpy"].asarray] if "jax.numpy" in sys.modules else []
        working, errors = [], []
        for convert in conversions:
            try:
                output = self._call(convert, ids.copy())
            except UserCodeError as error:
                errors.append(error)
                continue
            if isinstance(output, Tensor):
                return convert
            self.recompiles = type(output).__module__.startswith("jax")
            working.append(convert)
            if convert is not conversions[0]:
                break
        if working:
            return working[-1]
        # An error about the kind of array would hide the function's real fault, so any other is preferred.
        raise next((error for error in errors if "Tensor" not in str(error)), errors[0])

    def _call(self, convert: InputConversion, ids: np.ndarray) -> Any:
        """Return the function's logits, and turn any exception in it into `UserCodeError`."""
        with as_user_code(ids.shape), torch.set_grad_enabled(self.gradients):
            return logits_in(self.function(convert(ids.astype(np.int64, copy=False))))


@contextmanager
def as_user_code(shape: Sequence[int]) -> Iterator[None]:
    """Turn any exception of a model that is called on token ids of that shape into `UserCodeError`."""
    try:
        yield
    except (MemoryError, UserCodeError):
        raise
    except (Exception, SystemExit) as error:
        advice = "it must take any ids [batch, position] within its vocab and positions"
        advice += "; wrap it in a function that gives its other arguments" if "required" in str(error) else ""
        raise UserCodeError(
            f"on token ids of shape {list(shape)} the model raises {type(error).__name__}: "
            f"{first_line(error)}; {advice}"
        ) from error


def logits_in(output: Any) -> Any:
    """Extract the logits from an output object, a dictionary, or a tuple such as (logits, loss)."""
    if hasattr(output, "logits"):
        return output.logits
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return output[0] if isinstance(output, tuple) and output else output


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
