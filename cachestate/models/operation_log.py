"""Record the torch operations in one call of a model.

The log shows in which float types the model computes, and whether a function such as a sigmoid follows the model's last
linear map.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

LINEAR = {"linear", "matmul", "__matmul__", "addmm", "einsum"}  # the torch functions that count as linear maps


class OperationLog(TorchFunctionMode):
    """Records the calls of torch's functions within a `with` block.

    Attributes:
        last: The names of the functions that were called after the last linear map.
        linear_types: The dtypes of the linear maps' results, which reflect any autocast.
    """

    def __init__(self) -> None:
        super().__init__()
        self.last: set[str] = set()
        self.linear_types: set[torch.dtype] = set()

    def __torch_function__(self, function: Callable, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name, result = getattr(function, "__name__", ""), function(*arguments, **(keywords or {}))
        self.last = set() if name in LINEAR else self.last | {name}
        if name in LINEAR and isinstance(result, Tensor):
            self.linear_types.add(result.dtype)
        return result
