"""Files are read with one clear error, and written whole or not at all."""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from cachestate.util.errors import Error, LimitError

PathLike = str | os.PathLike[str]

MAX_TEXT_BYTES = 64 << 20  # parsers take tens of times a file's size


def read_text(path: PathLike) -> str:
    try:
        if Path(path).stat().st_size > MAX_TEXT_BYTES:
            raise LimitError(f"the file is larger than the limit of {MAX_TEXT_BYTES >> 20} MB")
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Error(f"cannot be read ({error.strerror})") from error
    except UnicodeDecodeError as error:
        raise Error("the file is not UTF-8 text; save it as UTF-8") from error


@contextmanager
def naming(source: PathLike) -> Iterator[None]:
    """Put the name of the file in front of any error about it."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{source}: {error}") from error


def is_stream(path: PathLike) -> bool:
    """A pipe, a device, or a name for an open file. It is written to, and never replaced."""
    is_special = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
    return is_special or re.fullmatch(r"/dev/(stdout|stderr|fd/\d+)", os.fspath(path)) is not None


@contextmanager
def _writing(path: PathLike) -> Iterator[None]:
    try:
        if Path(path).is_dir():
            raise Error(f"{path}: cannot be written (it is a folder)")
        if Path(path).exists() and not os.access(path, os.W_OK):
            raise Error(f"{path}: cannot be written (it is read-only)")
        yield
    except OSError as error:
        raise Error(f"{path}: cannot be written ({error.strerror})") from error


@contextmanager
def _draft(target: str) -> Iterator[Path]:
    """An empty file beside the target, with its mode."""
    draft = Path(target).with_name(f".cachestate-{secrets.token_hex(6)}")
    try:
        draft.touch()
        if os.path.exists(target):
            shutil.copymode(target, draft)
        yield draft
    finally:
        with suppress(OSError):
            draft.unlink()


def write_atomically(path: PathLike, content: str | bytes | memoryview) -> None:
    content = content.encode() if isinstance(content, str) else content
    with _writing(path):
        if is_stream(path):
            with open(path, "ab") as file:
                file.write(content)
            return
        with _draft(target := os.path.realpath(path)) as draft:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # where a full disk may first show
            draft.replace(target)


def check_writable(path: PathLike) -> None:
    """Fail before a long job, not after it."""
    with _writing(path), nullcontext() if is_stream(path) else _draft(os.path.realpath(path)):
        pass
