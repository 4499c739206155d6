"""What a SOURCE names: an automaton, a process, or a RASP program with its alphabet."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cachestate.automata.formats import read_automaton
from cachestate.automata.interop import from_aalpy_chain, from_object
from cachestate.automata.machine import Automaton, Weighted, as_automaton, as_weighted
from cachestate.automata.moore import Moore
from cachestate.automata.processes.beliefs import belief_machine, operators_of
from cachestate.automata.processes.process import Pdfa
from cachestate.automata.processes.weighted import WeightedAutomaton
from cachestate.automata.regex import regex_automaton
from cachestate.automata.zoo import zoo_entry
from cachestate.util.errors import Error
from cachestate.util.files import naming
from cachestate.util.scripts import run_script

DEFAULT_LENGTH = 32


@dataclass(frozen=True, eq=False)
class RaspSource:
    expression: Any
    alphabet: tuple[Any, ...]


def load_source(source: Any, alphabet: Iterable[Any] | None = None) -> Automaton | Weighted | RaspSource:
    if isinstance(source, Automaton | Weighted | RaspSource):
        return source
    if type(source).__module__.startswith("tracr."):
        if alphabet is None:
            raise Error("a RASP program needs its alphabet: give alphabet=...")
        return RaspSource(source, _symbols(alphabet))
    if not isinstance(source, str | os.PathLike):
        return _for_users(from_aalpy_chain(source) or from_object(source))
    text = os.fspath(source)
    if text.startswith("zoo:"):
        return zoo_entry(text.removeprefix("zoo:"))
    if text.startswith("regex:"):
        with naming(text):
            return regex_automaton(text.removeprefix("regex:"), alphabet)
    if Path(text).suffix.lower() == ".py":
        with naming(text):
            return _run_python(text)
    return _for_users(read_automaton(text))


def _for_users(machine: Moore | WeightedAutomaton) -> Automaton | Weighted:
    return as_automaton(machine) if isinstance(machine, Moore) else as_weighted(machine)


def load_labelled(source: Any, alphabet: Iterable[Any] | None = None) -> Automaton | RaspSource:
    """A process gives its belief machine."""
    loaded = load_source(source, alphabet)
    return as_automaton(belief_machine(loaded)) if isinstance(loaded, Weighted) else loaded


def load_training_source(source: Any) -> Automaton | Weighted:
    """A process stays one."""
    loaded = load_source(source)
    return loaded if isinstance(loaded, Weighted) else load_automaton(loaded)


def load_process(source: Any) -> Weighted:
    """The weighted automaton that a SOURCE with probabilities names."""
    loaded = load_source(source)
    if isinstance(loaded, RaspSource) or (isinstance(loaded, Automaton) and not loaded.emissions):
        raise Error("this source has no probabilities; give a process, or an automaton with emissions")
    return loaded if isinstance(loaded, Weighted) else as_weighted(operators_of(Pdfa.of(loaded)))


def load_automaton(
    source: Any, *, alphabet: Iterable[Any] | None = None, max_length: int = DEFAULT_LENGTH
) -> Automaton:
    """The automaton that a SOURCE names. For a RASP program, the smallest that agrees with it up to `max_length`.

    For a process it is the belief machine, if that is finite.
    """
    loaded = load_labelled(source, alphabet)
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
