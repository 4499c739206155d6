"""Run a Python file that the user has named, such as one that defines a model."""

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
    """Run the file, and return its global variables, which must include the names in `needed`.

    The file may import modules from its own folder. Its `if __name__ == "__main__"` part does not run.
    """
    if not Path(path).is_file():
        raise Error("there is no such file")
    with _RUNNING, _importing_from(Path(path).resolve().parent):
        arguments, sys.argv = sys.argv, [str(path)]  # a script that parses its own flags must not see cachestate's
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
    """Let modules be imported afresh from the folder, and unload them afterwards.

    Two scripts in different folders may each have, say, a `utils.py`. Neither must get the other's from `sys.modules`.
    """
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
            if _is_from_folder(name, _file_of(sys.modules[name]), folder):
                del sys.modules[name]
        sys.modules.update(hidden)


def _file_of(module: object) -> Path:
    return Path(getattr(module, "__dict__", {}).get("__file__") or "")


def _is_from_folder(name: str, file: Path, folder: Path) -> bool:
    """Return whether the module with that name and file was imported from the folder."""
    top = folder / name.partition(".")[0]
    return file == top.with_suffix(".py") or top in file.parents


def _is_shadowed(name: str, module: object, folder: Path) -> bool:
    """Return whether a loaded module is the user's own, is from another folder, and has a namesake in this one."""
    top, file = name.partition(".")[0], _file_of(module)
    # Installed packages lie in `site-packages` or `dist-packages`.
    is_installed = top in sys.stdlib_module_names or top in ("__main__", "cachestate") or "-packages" in str(file)
    if is_installed or not file.name or _is_from_folder(name, file.resolve(), folder):
        return False
    return (folder / f"{top}.py").is_file() or (folder / top / "__init__.py").is_file()
