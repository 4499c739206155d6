"""What the package raises and warns about."""

import warnings


class Error(Exception):
    """Bad input, or input past a stated limit. The message is one line that names the cause."""


class LimitError(Error):
    """The input is past a stated limit."""


class Notice(UserWarning):
    """The work was done, but it may not mean what the caller expects."""


def notify(message: str) -> None:
    warnings.warn(message, Notice, stacklevel=2)


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__
