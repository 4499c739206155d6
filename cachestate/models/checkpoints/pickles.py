"""Reading what `torch.save` or `pickle` wrote, without running code from the file.

Tensors and plain data go through torch's own restricted loader. A file with other objects in it, such as a whole
module, goes through an *inert* unpickler, which imports nothing: each object becomes a `Record` of its class name and
its attributes.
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

# Prefixes of the names of calls that only build a value. A pickle may hold them, but each gives a `Record` and is not
# executed.
HARMLESS_CALLS = (
    "builtins.getattr", "builtins.bytearray", "builtins.range", "builtins.slice", "builtins.complex", "collections.",
    "datetime.", "functools.partial", "pathlib.PosixPath", "pathlib.WindowsPath", "pathlib._local.PosixPath",
    "pathlib._local.WindowsPath", "numpy.dtype", "numpy.core.multiarray.", "numpy._core.multiarray.",
    "numpy.core.numeric._frombuffer", "numpy._core.numeric._frombuffer", "numpy.random.", "torch.device",
    "torch.Generator", "torch._C.Generator", "types.SimpleNamespace", "logging.getLogger", "re._compile",
    "kernels.",  # transformers wraps some of its functions with this package
)  # fmt: skip
OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}  # their names in pickle protocol 2


class Record:
    """An inert stand-in for a pickled object.

    Attributes:
        kind: The qualified name of the object's class.
        arguments: The arguments with which it would have been constructed.
        fields: Its attributes, and its items if it is a mapping.
    """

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
        """Discard the items of a pickled subclass of list, which are never needed."""

    def __call__(self, *arguments: Any) -> NoReturn:
        raise _runs_code(f"what {self.kind} returns")


class _RecordType(type):
    """The metaclass of the stand-in for a class or a function that a pickle names.

    A pickle uses such a name in two ways. Its NEWOBJ opcode restores an ordinary object through `cls.__new__`, which
    here gives a `Record`. Its REDUCE opcode calls `cls(...)`, which stands for running code, and is refused by
    `__call__`. The calls in `HARMLESS_CALLS` give a `Record` instead. So does a call of a class (any capitalised name)
    from outside the standard library, if it has no arguments, or just one string or integer, as for an enum member.
    """

    kind: str

    def __call__(cls, *arguments: Any) -> Any:
        module, _, name = cls.kind.rpartition(".")
        is_custom_class = name[:1].isupper() and module.partition(".")[0] not in sys.stdlib_module_names
        is_enum = is_custom_class and len(arguments) == 1 and isinstance(arguments[0], str | int)
        if not (is_enum or (is_custom_class and not arguments) or cls.kind.startswith(HARMLESS_CALLS)):
            raise _runs_code(cls.kind)
        return Record.__new__(cls, *arguments)  # type: ignore[arg-type]


class _SafeFunction:
    """One of `SAFE_FUNCTIONS`, wrapped so that a pickle can call it but cannot alter it."""

    __slots__ = ("_make",)

    def __init__(self, make: Callable[..., Any]) -> None:
        self._make = make

    def __call__(self, *arguments: Any) -> Any:
        return self._make(*arguments)

    def __setstate__(self, state: Any) -> NoReturn:
        raise pickle.UnpicklingError


class _PlainDict(dict):
    """A stand-in for `OrderedDict` that ignores the attributes that a pickle sets on it."""

    def __setstate__(self, state: Any) -> None:
        pass


def _tensor(storage: Any, offset: int, size: tuple, stride: tuple, *rest: Any) -> Tensor:
    """Rebuild a pickled tensor as a view of its storage."""
    return torch.empty(0, dtype=storage.dtype).set_(storage.untyped(), offset, size, stride)


def _scalar(dtype: Record, data: bytes) -> Any:
    """Return a pickled numpy scalar as a Python number, or None if it is not a number."""
    code = dtype.arguments[0]
    return np.frombuffer(data, code)[0].item() if code[0] in "fiub" else None


def _reconstructed(kind: Any, base: Any, state: Any) -> Record:
    """Stand in for `copyreg._reconstructor`, by which pickle protocols 0 and 1 restore an object."""
    record = Record.__new__(kind)
    record.__setstate__(state)
    return record


# The only functions that a pickle can really call, by the name under which it asks for them.
SAFE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": _PlainDict,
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
        return (
            _SafeFunction(SAFE_FUNCTIONS[kind])
            if kind in SAFE_FUNCTIONS
            else _RecordType("Named", (Record,), {"kind": kind})
        )


def _load_inertly(file: Any, **options: Any) -> Any:
    return _InertUnpickler(file, **options).load()


# A `pickle_module` for `torch.load`.
INERT: Any = SimpleNamespace(__name__="inert", Unpickler=_InertUnpickler, load=_load_inertly)


def _runs_code(name: str) -> Error:
    """Return the error for a pickle that would call this function."""
    return Error(
        f"the pickle holds code (it would call {name}), and nothing was run: only tensors and plain data are loaded; "
        "if you trust it, load it yourself and save its state_dict()"
    )


@contextmanager
def _reading(path: Path) -> Iterator[io.BufferedReader]:
    """Open a file, and turn any failure while it is read into an `Error`."""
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
    """Return the content of a file that `pickle.dump` wrote, with objects as `Record`s."""
    with _reading(path) as file:
        return _load_inertly(file)


def read_torch_file(path: Path) -> Any:
    """Return the content of a file that `torch.save` or `pickle.dump` wrote, with objects as `Record`s."""
    with _reading(path) as file:
        if file.read(4) == b"PK\x03\x04":  # a zip archive, as torch.save writes
            if any(name.endswith("/constants.pkl") for name in zipfile.ZipFile(file).namelist()):
                raise Error("the file is TorchScript, which is code; load it in a Python file that defines `model`")
        elif (first := read_plain_pickle(path)) != torch.serialization.MAGIC_NUMBER:
            return first  # from pickle.dump, not from an old torch.save
        load = partial(torch.load, path, map_location="cpu")
        try:
            return load(weights_only=True)
        except pickle.UnpicklingError as error:
            if "tar format" in str(error):  # torch's oldest format is not given to the inert unpickler
                raise
        return load(weights_only=False, pickle_module=INERT)
