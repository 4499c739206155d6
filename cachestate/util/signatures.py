"""Show the fields of a dataclass in `help()` as the keyword arguments of a function that takes them as `**kwargs`."""

import inspect
import re
import textwrap
from collections.abc import Callable
from dataclasses import fields
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def with_keywords_of(options: Any) -> Callable[[Function], Function]:
    """Return a decorator that adds the fields of `options` to a function's signature and to its documented arguments.

    `options` is a dataclass. The descriptions are taken from the `Attributes:` sections of its docstring and its
    bases', and are put before the function's `Returns:` section. A field that the function already names is skipped.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        explicit = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
        added = [
            inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
            for field in fields(options)
            if field.name not in signature.parameters
        ]
        function.__signature__ = signature.replace(parameters=[*explicit, *added])  # type: ignore[attr-defined]
        sections = ((inspect.getdoc(base) or "").partition("Attributes:\n")[2] for base in reversed(options.__mro__))
        # An entry begins on an unindented line, as "name: description".
        entries = [entry for lines in sections if lines for entry in re.split(r"\n(?=\w)", textwrap.dedent(lines))]
        described = [entry for entry in entries if entry.partition(":")[0] not in signature.parameters]
        text = textwrap.indent("\n".join(described), "    ")
        function.__doc__ = (inspect.getdoc(function) or "").replace("\n\nReturns:", f"\n{text}\n\nReturns:", 1)
        return function

    return decorate
