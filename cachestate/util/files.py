"""Read text files with clear errors, and write files atomically."""

import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from cachestate.util.errors import Error, LimitError

PathLike = str | os.PathLike[str]

MAX_TEXT_BYTES = 64 << 20  # parsers need tens of times a file's size in memory


def read_text(path: PathLike) -> str:
    """Return the content of a UTF-8 file, or raise an `Error` if it is unreadable or too large."""
    try:
        if Path(path).stat().st_size > MAX_TEXT_BYTES:
            raise LimitError(f"the file is larger than the limit of {MAX_TEXT_BYTES >> 20} MB")
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Error(f"cannot be read ({error.strerror})") from error
    except UnicodeDecodeError as error:
        raise Error("the file is not UTF-8 text; save it as UTF-8") from error


@contextmanager
def errors_prefixed_with(source: PathLike) -> Iterator[None]:
    """Prefix `source`, such as a file's name, to the message of any `Error` that is raised within this context."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{source}: {error}") from error


def is_stream(path: PathLike) -> bool:
    """Return whether the path is a pipe, a device or an open descriptor, which must not be replaced."""
    is_special = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
    return is_special or re.fullmatch(r"/dev/(stdout|stderr|fd/\d+)", os.fspath(path)) is not None


@contextmanager
def _writing(path: PathLike) -> Iterator[None]:
    """Refuse a folder or a read-only file, and turn any `OSError` into an `Error` that names the path."""
    try:
        if Path(path).is_dir():
            raise Error(f"{path}: cannot be written (it is a folder)")
        if Path(path).exists() and not os.access(path, os.W_OK):
            raise Error(f"{path}: cannot be written (it is read-only)")
        yield
    except OSError as error:
        raise Error(f"{path}: cannot be written ({error.strerror})") from error


@contextmanager
def _temporary_file(target: str) -> Iterator[Path]:
    """Provide an empty temporary file beside the target, with the target's permissions, and remove it afterwards."""
    temporary = Path(target).with_name(f".cachestate-{secrets.token_hex(6)}")
    try:
        temporary.touch()
        if os.path.exists(target):
            shutil.copymode(target, temporary)
        yield temporary
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_atomically(path: PathLike, content: str | bytes | memoryview) -> None:
    """Write a file completely or not at all, by renaming a temporary file. A pipe or device is appended to."""
    content = content.encode() if isinstance(content, str) else content
    with _writing(path):
        if is_stream(path):
            with open(path, "ab") as file:
                file.write(content)
            return
        with _temporary_file(target := os.path.realpath(path)) as temporary:
            with temporary.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # a full disk may not be reported before this
            temporary.replace(target)


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write each of the files atomically into the folder, which is made if it does not exist."""
    try:
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise Error(f"{folder}: cannot be made a folder ({error.strerror})") from error
    for name, content in files.items():
        write_atomically(folder / name, content)


def check_writable(path: PathLike) -> None:
    """Raise an `Error` if the path cannot be written, so that a long job can fail before it starts."""
    with _writing(path), nullcontext() if is_stream(path) else _temporary_file(os.path.realpath(path)):
        pass
