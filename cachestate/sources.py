"""What a SOURCE names: an automaton, or a RASP program with its alphabet."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cachestate.automata.formats import read_automaton
from cachestate.automata.interop import from_object
from cachestate.automata.machine import Automaton, as_automaton
from cachestate.automata.regex import regex_automaton
from cachestate.automata.zoo import zoo_automaton
from cachestate.base.errors import Error
from cachestate.base.files import naming
from cachestate.base.scripts import run_script

DEFAULT_LENGTH = 32


@dataclass(frozen=True, eq=False)
class RaspSource:
    expression: Any
    alphabet: tuple[Any, ...]


def load_source(source: Any, alphabet: Iterable[Any] | None = None) -> Automaton | RaspSource:
    if isinstance(source, Automaton | RaspSource):
        return source
    if type(source).__module__.startswith("tracr."):
        if alphabet is None:
            raise Error("a RASP program needs its alphabet: give alphabet=...")
        return RaspSource(source, _symbols(alphabet))
    if not isinstance(source, str | os.PathLike):
        return as_automaton(from_object(source))
    text = os.fspath(source)
    if text.startswith("zoo:"):
        return zoo_automaton(text.removeprefix("zoo:"))
    if text.startswith("regex:"):
        with naming(text):
            return regex_automaton(text.removeprefix("regex:"), alphabet)
    if Path(text).suffix.lower() == ".py":
        with naming(text):
            return _run_python(text)
    return as_automaton(read_automaton(text))


def load_automaton(
    source: Any, *, alphabet: Iterable[Any] | None = None, max_length: int = DEFAULT_LENGTH
) -> Automaton:
    """The automaton that a SOURCE names. For a RASP program, the smallest that agrees with it up to `max_length`."""
    loaded = load_source(source, alphabet)
    if isinstance(loaded, Automaton):
        return loaded
    from cachestate.compiler.plan import program_automaton

    return program_automaton(loaded.expression, loaded.alphabet, max_length)


def _symbols(alphabet: Any) -> tuple[Any, ...]:
    if not isinstance(alphabet, Iterable):
        raise Error(f"the alphabet must be a list of symbols, not {type(alphabet).__name__}")
    return tuple(
        sorted(alphabet, key=lambda s: (str(type(s)), s)) if isinstance(alphabet, set | frozenset) else alphabet
    )


def _run_python(path: str) -> RaspSource:
    names = run_script(path, ("program", "alphabet"))
    return RaspSource(names["program"], _symbols(names["alphabet"]))
