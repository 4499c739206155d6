"""Files are read with one clear error, and written whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cachestate.base.errors import Error, LimitError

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


@contextmanager
def _draft(path: PathLike) -> Iterator[Path]:
    if Path(path).is_dir():
        raise Error(f"{path}: cannot be written (it is a folder)")
    draft = Path(path).resolve().with_name(f".cachestate-{secrets.token_hex(6)}")
    try:
        draft.touch()
        try:
            yield draft
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"{path}: cannot be written ({error.strerror})") from error


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A draft to write to, which takes the place of `path` if the block ends well."""
    with _draft(path) as draft:
        yield draft
        draft.replace(Path(path).resolve())


def write_whole(path: PathLike, content: str | bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def check_writable(path: PathLike) -> None:
    """Fail before a long job, not after it."""
    with _draft(path):
        pass
