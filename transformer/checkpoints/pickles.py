"""Reading what `torch.save` wrote, without running code from it."""

import pickle
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cachestate.base.errors import Error

# TransformerLens keeps a numpy float in its config.
HARMLESS: list[Any] = [
    np.float64(0).__reduce__()[0],
    np.dtype,
    np.dtypes.Float64DType,
    np.dtypes.Float32DType,
    torch.torch_version.TorchVersion,
]


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise Error(f"the pickle holds code or objects ({module}.{name}); only plain data is loaded")


def read_plain_pickle(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return _PlainUnpickler(file).load()
    except Error:
        raise
    except Exception as error:  # a broken pickle can raise nearly anything
        raise Error("the file is cut off, damaged or unreadable") from error


def read_torch_file(path: Path) -> Any:
    try:
        with path.open("rb") as file, torch.sparse.check_sparse_tensor_invariants(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if not path.stat().st_size:
                raise Error("the file is empty")
            with torch.serialization.safe_globals(HARMLESS):
                return torch.load(file, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
        raise Error(f"cannot be read ({error.strerror})") from error
    except (Error, MemoryError):
        raise
    except Exception as error:  # a broken file can make torch's unpickler raise nearly anything
        if found := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise Error(
                f"the pickle holds code or objects ({found[1]}); only tensors and plain data are loaded"
            ) from error
        raise Error("the file is cut off, damaged, or not a checkpoint of tensors and plain data") from error
