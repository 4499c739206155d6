"""The package's exception and warning classes, and helpers for their messages."""

import inspect
import re
import traceback
import warnings
from itertools import takewhile


class Error(Exception):
    """The input is invalid, or exceeds a stated limit. The message is one line that names the cause."""


class LimitError(Error):
    """The input exceeds a stated limit."""


class Notice(UserWarning):
    """A warning that a call succeeded, but that its result may not mean what the caller expects."""


def warn(message: str) -> None:
    """Issue a `Notice`, attributed to the nearest calling line outside cachestate."""
    modules = (
        frame.f_globals.get("__name__", "").partition(".")[0]
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    internal_frames = sum(1 for _ in takewhile(lambda module: module in ("cachestate", "contextlib"), modules))
    warnings.warn(message, Notice, stacklevel=internal_frames + 1)


def as_flags(message: str) -> str:
    """Rewrite the keyword arguments in a message as command-line flags.

    Messages write an argument in backticks with an equals sign, such as `max_length=` or `objective="next"`. Each
    becomes the flag of that name, followed by the value. The value True is dropped, since such a flag is a switch, and
    a list is quoted for the shell.
    """

    def flag(match: re.Match[str]) -> str:
        name, value = match[1].replace("_", "-"), match[2]
        value = "" if value == "True" else f"'{value}'" if value.startswith("[") else value.strip('"')
        return f"--{name} {value}".rstrip()

    return re.sub(r"`([a-z_]+)=([^`]*)`", flag, message)


def first_line(error: BaseException) -> str:
    """Return the first line of another library's error, shortened so that a message can quote it."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    is_heading = lines[0].endswith(":")  # then the cause is on the next line, as in torch's `load_state_dict`
    return " ".join(line.strip() for line in lines[: 1 + is_heading])[:200]
