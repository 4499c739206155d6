"""Running a Python file that the user has named. Nothing else is ever run."""

import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cachestate.base.errors import Error, first_line
from cachestate.base.files import PathLike


def run_script(path: PathLike, needed: Sequence[str]) -> dict[str, Any]:
    """The names that it defines. It may import the files beside it, and its `__main__` part does not run."""
    if not Path(path).is_file():
        raise Error("there is no such file")
    folder, known = Path(path).resolve().parent, set(sys.modules)
    sys.path.insert(0, str(folder))
    arguments, sys.argv = sys.argv, [str(path)]  # a script that parses its own flags must not see ours
    try:
        names = runpy.run_path(str(path))
    except (Exception, SystemExit) as error:  # the user's own code
        raise Error(f"running it raises {type(error).__name__}: {first_line(error)}") from error
    finally:
        sys.argv = arguments
        sys.path.remove(str(folder))
        _forget(set(sys.modules) - known, folder)
    for name in needed:
        if name not in names:
            raise Error(f"the file must define `{name}`, outside any `__main__` part")
    return names


def _forget(modules: set[str], folder: Path) -> None:
    """The next script may have files of the same names beside it."""
    for name in modules:
        place = Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "")
        top = folder / name.partition(".")[0]
        if place == top.with_suffix(".py") or top in place.parents:
            del sys.modules[name]
