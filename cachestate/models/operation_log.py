"""The torch operations of one call of a model, which show its arithmetic and how its outputs were made."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

LINEAR = {"linear", "matmul", "__matmul__", "addmm", "einsum"}


class Operations(TorchFunctionMode):
    """Records the calls of torch's functions within a `with` block."""

    def __init__(self) -> None:
        super().__init__()
        self.last: set[str] = set()  # the names of those after the last linear map
        self.linear_types: set[torch.dtype] = set()  # of the linear maps' results, so after any autocast

    def __torch_function__(self, function: Callable, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name, result = getattr(function, "__name__", ""), function(*arguments, **(keywords or {}))
        self.last = set() if name in LINEAR else self.last | {name}
        if name in LINEAR and isinstance(result, Tensor):
            self.linear_types.add(result.dtype)
        return result
