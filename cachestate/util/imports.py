"""Importing a package that is not a required dependency."""

from importlib import import_module
from types import ModuleType

from cachestate.util.errors import Error


def import_optional(module: str, package: str) -> ModuleType:
    """Import `module`, or raise an `Error` that says to install `package`."""
    try:
        return import_module(module)
    except ImportError as error:
        raise Error(f"this needs {package}: pip install '{package}'") from error
