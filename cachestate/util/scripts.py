"""Running a Python file that the user has named. Nothing else is ever run."""

import runpy
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cachestate.util.errors import Error, first_line
from cachestate.util.files import PathLike

_RUNNING = threading.RLock()  # the import path and the imported modules belong to the whole process


def run_script(path: PathLike, needed: Sequence[str]) -> dict[str, Any]:
    """The names that it defines. It may import the files beside it, and its `__main__` part does not run."""
    if not Path(path).is_file():
        raise Error("there is no such file")
    with _RUNNING, _importing_from(Path(path).resolve().parent):
        arguments, sys.argv = sys.argv, [str(path)]  # a script that parses its own flags must not see ours
        try:
            names = runpy.run_path(str(path))
        except (Exception, SystemExit) as error:  # the user's own code
            raise Error(f"running it raises {type(error).__name__}: {first_line(error)}") from error
        finally:
            sys.argv = arguments
    for name in needed:
        if name not in names:
            raise Error(f"the file must define `{name}`, outside any `__main__` part")
    return names


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """The files in the folder are imported afresh, and then forgotten: another script may have some of those names."""
    hidden = {name: module for name, module in list(sys.modules.items()) if _is_shadowed(name, module, folder)}
    for name in hidden:
        del sys.modules[name]
    known = set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        for name in set(sys.modules) - known:
            if _is_beside(name, _place(sys.modules[name]), folder):
                del sys.modules[name]
        sys.modules.update(hidden)


def _place(module: object) -> Path:
    return Path(getattr(module, "__dict__", {}).get("__file__") or "")


def _is_beside(name: str, place: Path, folder: Path) -> bool:
    top = folder / name.partition(".")[0]
    return place == top.with_suffix(".py") or top in place.parents


def _is_shadowed(name: str, module: object, folder: Path) -> bool:
    """Whether this is one of the user's own modules from elsewhere, and the folder has another of its name."""
    top, place = name.partition(".")[0], _place(module)
    is_installed = top in sys.stdlib_module_names or top in ("__main__", "cachestate") or "-packages" in str(place)
    if is_installed or not place.name or _is_beside(name, place.resolve(), folder):
        return False
    return (folder / f"{top}.py").is_file() or (folder / top / "__init__.py").is_file()
