"""Reading and writing automaton files. A file's extension selects its format."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from cachestate.automata.moore import Moore
from cachestate.automata.processes.weighted import WeightedAutomaton
from cachestate.util.errors import Error, warn
from cachestate.util.files import PathLike, errors_prefixed_with, read_text, write_atomically

# Each table maps an extension to a "module.function" in this package. Modules are imported on use, since some need a
# large library. ".jff" is JFLAP's format, ".att" is AT&T text, and ".txt" is that of the PAutomaC competition.
READERS = {
    ".json": "json_file.read",
    ".dot": "dot_reader.read",
    ".gv": "dot_reader.read",
    ".jff": "jflap.read",
    ".att": "att.read",
    ".txt": "pautomac.read",
}
PICTURES = {".svg": "picture.svg", ".png": "picture.png", ".pdf": "picture.pdf", ".tex": "tikz.write"}
WRITERS = {
    ".dot": "dot_writer.write",
    ".gv": "dot_writer.write",
    ".json": "json_file.write",
    ".jff": "jflap.write",
    ".att": "att.write",
} | PICTURES
WEIGHTED_WRITERS = {
    ".json": "json_file.write_weighted",
    ".dot": "picture.weighted_dot",
    ".gv": "picture.weighted_dot",
} | PICTURES
LAYOUTS = "auto", "circle", "line"  # how a picture arranges the states
WITHOUT_EMISSIONS = ".jff", ".att"  # formats that cannot store a machine's `emissions`, its next-symbol probabilities


def _handler(table: dict[str, str], path: PathLike, verb: str) -> Callable:
    """Import and return the function that `table` gives for the path's extension. `verb` is for the error message."""
    extension = Path(path).suffix.lower()
    if extension not in table:
        # The command line also takes a built-in automaton ("zoo:") or a regular expression in place of a file.
        others = ", zoo:NAME or regex:PATTERN (a model goes to `extract`)" if table is READERS else ""
        kind = "a weighted" if table is WEIGHTED_WRITERS else "an"
        raise Error(f"{path}: cannot {verb} {kind} automaton by this extension; use {', '.join(table)}{others}")
    module, function = table[extension].split(".")
    return getattr(import_module(f"{__name__}.{module}"), function)


def writer_for(path: PathLike, is_weighted: bool = False) -> Callable[..., str | bytes]:
    """Return the function that renders a machine in the format of `path`. Raise if the extension has none."""
    return _handler(WEIGHTED_WRITERS if is_weighted else WRITERS, path, "write")


def read_automaton(path: PathLike) -> Moore | WeightedAutomaton:
    """Read a Moore machine or a weighted automaton from a file. Error messages begin with the path."""
    reader = _handler(READERS, path, "read")
    with errors_prefixed_with(path):
        text = read_text(path)
        if not text.strip():
            raise Error("the file is empty")
        return reader(text)


def render(automaton: Moore | WeightedAutomaton, path: PathLike, layout: str = "auto") -> str | bytes:
    """Return the content that `write_automaton` would write. `layout`, one of `LAYOUTS`, affects only pictures."""
    writer, extension = writer_for(path, isinstance(automaton, WeightedAutomaton)), Path(path).suffix.lower()
    if layout not in LAYOUTS:
        raise Error(f"the layout must be one of {', '.join(LAYOUTS)}, not {layout!r}")
    if isinstance(automaton, Moore) and automaton.emissions and extension in WITHOUT_EMISSIONS:
        warn(f"{path}: the emissions are left out; .json and .dot keep them")
    # `canonical` drops unreachable states and numbers the rest breadth first, so the start is state 0.
    machine = automaton.canonical() if isinstance(automaton, Moore) else automaton
    with errors_prefixed_with(path):
        return writer(machine, layout) if extension in PICTURES else writer(machine)


def write_automaton(automaton: Moore | WeightedAutomaton, path: PathLike, layout: str = "auto") -> None:
    """Write a machine to a file atomically, in the format that the extension names."""
    write_atomically(path, render(automaton, path, layout))
