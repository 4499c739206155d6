"""Automaton files, told apart by their extension."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from cachestate.automata.moore import Moore
from cachestate.base.errors import Error
from cachestate.base.files import PathLike, naming, read_text, write_whole

# Extension to module and function, imported on use: some formats bring a large library.
READERS = {
    ".json": "json_file.read",
    ".dot": "dot_reader.read",
    ".gv": "dot_reader.read",
    ".jff": "jflap.read",
    ".att": "att.read",
}
WRITERS = {
    ".dot": "dot_writer.write",
    ".gv": "dot_writer.write",
    ".json": "json_file.write",
    ".jff": "jflap.write",
    ".att": "att.write",
    ".svg": "picture.svg",
    ".png": "picture.png",
}


def _handler(table: dict[str, str], path: PathLike, verb: str) -> Callable:
    extension = Path(path).suffix.lower()
    if extension not in table:
        others = ", zoo:NAME or regex:PATTERN (a model goes to `extract`)" if table is READERS else ""
        raise Error(f"{path}: cannot {verb} an automaton by this extension; use {', '.join(table)}{others}")
    module, function = table[extension].split(".")
    return getattr(import_module(f"{__name__}.{module}"), function)


def writer_for(path: PathLike) -> Callable[[Moore], str | bytes]:
    return _handler(WRITERS, path, "write")


def read_automaton(path: PathLike) -> Moore:
    reader = _handler(READERS, path, "read")
    with naming(path):
        text = read_text(path)
        if not text.strip():
            raise Error("the file is empty")
        return reader(text)


def render(automaton: Moore, path: PathLike) -> str | bytes:
    """What `write_automaton` would put in the file."""
    writer = writer_for(path)
    with naming(path):
        return writer(automaton.canonical())


def write_automaton(automaton: Moore, path: PathLike) -> None:
    write_whole(path, render(automaton, path))
