"""Reading what `torch.save` or `pickle` wrote, without running code from it.

Tensors and plain data go through torch's own restricted loader. A file with objects in it, such as a whole module,
goes through an unpickler that imports nothing: each class that it names becomes a `Record` of its fields.
"""

import io
import pickle
import sys
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from cachestate.util.errors import Error

# Calls that only make a value that we have no use for. They are not made either.
HARMLESS_CALLS = (
    "builtins.getattr", "builtins.bytearray", "builtins.range", "builtins.slice", "builtins.complex", "collections.",
    "datetime.", "functools.partial", "pathlib.PosixPath", "pathlib.WindowsPath", "pathlib._local.PosixPath",
    "pathlib._local.WindowsPath", "numpy.dtype", "numpy.core.multiarray.", "numpy._core.multiarray.",
    "numpy.core.numeric._frombuffer", "numpy._core.numeric._frombuffer", "numpy.random.", "torch.device",
    "torch.Generator", "torch._C.Generator", "types.SimpleNamespace", "logging.getLogger", "re._compile",
    "kernels.",  # with which transformers wraps some of its functions
)  # fmt: skip
OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}  # as protocol 2 spells them


class Record:
    """An object of a pickle: the name of its class, and its data."""

    kind = ""
    arguments: tuple = ()

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments = arguments
        record.fields = {}
        return record

    fields: dict[Any, Any]

    def __setstate__(self, state: Any) -> None:
        for part in state if isinstance(state, tuple) else [state]:
            self.fields |= part if isinstance(part, dict) else {}

    def __setitem__(self, key: Any, value: Any) -> None:
        self.fields[key] = value

    def extend(self, items: Any) -> None:
        """A subclass of list, whose items are of no use."""

    def __call__(self, *arguments: Any) -> NoReturn:
        raise _runs_code(f"what {self.kind} returns")


class _Named(type):
    """A class or function that a pickle names. An instance of it is data; a call to it is code, but for a few."""

    kind: str

    def __call__(cls, *arguments: Any) -> Any:
        module, _, name = cls.kind.rpartition(".")
        is_own_class = name[:1].isupper() and module.partition(".")[0] not in sys.stdlib_module_names
        is_enum = is_own_class and len(arguments) == 1 and isinstance(arguments[0], str | int)
        if not (is_enum or (is_own_class and not arguments) or cls.kind.startswith(HARMLESS_CALLS)):
            raise _runs_code(cls.kind)
        return Record.__new__(cls, *arguments)  # type: ignore[arg-type]


class _Maker:
    """One of our own functions, in a form that a pickle can call and cannot alter."""

    __slots__ = ("_make",)

    def __init__(self, make: Callable[..., Any]) -> None:
        self._make = make

    def __call__(self, *arguments: Any) -> Any:
        return self._make(*arguments)

    def __setstate__(self, state: Any) -> NoReturn:
        raise pickle.UnpicklingError


class _Table(dict):
    """An OrderedDict, without the attributes that a pickle would set on it."""

    def __setstate__(self, state: Any) -> None:
        pass


def _tensor(storage: Any, offset: int, size: tuple, stride: tuple, *rest: Any) -> Tensor:
    return torch.empty(0, dtype=storage.dtype).set_(storage.untyped(), offset, size, stride)


def _scalar(dtype: Record, data: bytes) -> Any:
    code = dtype.arguments[0]
    return np.frombuffer(data, code)[0].item() if code[0] in "fiub" else None


def _reconstructed(kind: Any, base: Any, state: Any) -> Record:
    record = Record.__new__(kind)
    record.__setstate__(state)
    return record


MAKERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": _Table,
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),
    "copyreg._reconstructor": _reconstructed,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy._core.multiarray.scalar": _scalar,
    "torch.Size": tuple,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda data, *rest: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *rest: data,
    "torch._tensor._rebuild_from_type_v2": lambda make, kind, arguments, state: make(*arguments),
    "torch.storage._load_from_bytes": lambda data: torch.load(io.BytesIO(data), "cpu", weights_only=True),
}


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        kind = f"{OLD_MODULES.get(module, module)}.{name}"
        return _Maker(MAKERS[kind]) if kind in MAKERS else _Named("Named", (Record,), {"kind": kind})


def _load_inertly(file: Any, **options: Any) -> Any:
    return _InertUnpickler(file, **options).load()


INERT: Any = SimpleNamespace(__name__="inert", Unpickler=_InertUnpickler, load=_load_inertly)


def _runs_code(name: str) -> Error:
    return Error(
        f"the pickle holds code (it would call {name}), and nothing was run: only tensors and plain data are loaded; "
        "if you trust it, load it yourself and save its state_dict()"
    )


@contextmanager
def _reading(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file, torch.sparse.check_sparse_tensor_invariants(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if not path.stat().st_size:
                raise Error("the file is empty")
            yield file
    except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
        raise Error(f"cannot be read ({error.strerror})") from error
    except (Error, MemoryError):
        raise
    except Exception as error:  # a broken file can make an unpickler raise nearly anything
        raise Error("the file is cut off, damaged, or not a checkpoint of tensors and plain data") from error


def read_plain_pickle(path: Path) -> Any:
    with _reading(path) as file:
        return _load_inertly(file)


def read_torch_file(path: Path) -> Any:
    with _reading(path) as file:
        if file.read(4) == b"PK\x03\x04":
            if any(name.endswith("/constants.pkl") for name in zipfile.ZipFile(file).namelist()):
                raise Error("the file is TorchScript, which is code; load it in a Python file that defines `model`")
        elif (first := read_plain_pickle(path)) != torch.serialization.MAGIC_NUMBER:
            return first  # from pickle.dump, not from an old torch.save
        load = partial(torch.load, path, map_location="cpu")
        try:
            return load(weights_only=True)
        except pickle.UnpicklingError as error:
            if "tar format" in str(error):
                raise
        return load(weights_only=False, pickle_module=INERT)
