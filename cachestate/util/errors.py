"""What the package raises and warns about."""

import inspect
import re
import traceback
import warnings
from itertools import takewhile


class Error(Exception):
    """Bad input, or input past a stated limit. The message is one line that names the cause."""


class LimitError(Error):
    """The input is past a stated limit."""


class Notice(UserWarning):
    """The work was done, but it may not mean what the caller expects."""


def warn(message: str) -> None:
    """The warning names the caller's own line, and none of ours."""
    modules = (
        frame.f_globals.get("__name__", "").partition(".")[0]
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    ours = sum(1 for _ in takewhile(lambda module: module in ("cachestate", "contextlib"), modules))
    warnings.warn(message, Notice, stacklevel=ours + 1)


def as_flags(message: str) -> str:
    """Rewrite the keyword arguments in a message as command-line flags.

    Messages write an argument in backticks with an equals sign, such as `max_length=` or `labels="support"`.
    """

    def flag(match: re.Match[str]) -> str:
        name, value = match[1].replace("_", "-"), match[2]
        value = "" if value == "True" else f"'{value}'" if value.startswith("[") else value.strip('"')
        return f"--{name} {value}".rstrip()

    return re.sub(r"`([a-z_]+)=([^`]*)`", flag, message)


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    is_heading = lines[0].endswith(":")  # as torch's `load_state_dict` gives, with the cause below it
    return " ".join(line.strip() for line in lines[: 1 + is_heading])[:200]
