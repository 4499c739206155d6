"""Loads a *source*: the user's description of an automaton, a stochastic process, a world, or a RASP program.

A source is "zoo:NAME" (a built-in example), "regex:PATTERN", a file, one of cachestate's machines, or an object of
another library. A *process* gives the next symbol's probabilities. It is a weighted automaton (`Weighted`), or an
`Automaton` with *emissions*, those probabilities for each label. A *label* is a state's output, such as "accept". A
*world* is a state machine given by Python functions, such as a board game with its legal moves. RASP is a language for
writing transformers as programs, and Tracr is its compiler.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cachestate.automata.formats import read_automaton
from cachestate.automata.interop import from_aalpy_chain, from_object
from cachestate.automata.machine import Automaton, Weighted, as_automaton, as_weighted
from cachestate.automata.moore import Moore
from cachestate.automata.processes.beliefs import belief_machine, pdfa_to_weighted
from cachestate.automata.processes.process import Pdfa
from cachestate.automata.processes.weighted import WeightedAutomaton
from cachestate.automata.regex import regex_automaton
from cachestate.automata.worlds.rules import world_automaton
from cachestate.automata.worlds.world import World
from cachestate.automata.zoo import zoo_entry
from cachestate.util.errors import Error
from cachestate.util.files import errors_prefixed_with
from cachestate.util.scripts import run_script

# The default maximum word length, when a source is compiled to a transformer or a RASP program becomes an automaton.
DEFAULT_LENGTH = 32


@dataclass(frozen=True, eq=False)
class RaspSource:
    """A RASP program, as a Tracr expression, and the symbols of its input."""

    expression: Any
    alphabet: tuple[Any, ...]


def load_source(source: Any, alphabet: Iterable[Any] | None = None) -> Automaton | Weighted | World | RaspSource:
    """Load a source as the machine or the program that it describes. `alphabet` is for a regex or a RASP program."""
    if isinstance(source, Automaton | Weighted | World | RaspSource):
        return source
    if type(source).__module__.startswith("tracr."):
        if alphabet is None:
            raise Error("a RASP program needs its alphabet: give alphabet=...")
        return RaspSource(source, _symbols(alphabet))
    if not isinstance(source, str | os.PathLike):
        # AALpy is an automata-learning library. `from_aalpy_chain` returns None for anything but its Markov chains.
        return _for_users(from_aalpy_chain(source) or from_object(source))
    text = os.fspath(source)
    if text.startswith("zoo:"):
        return zoo_entry(text.removeprefix("zoo:"))
    if text.startswith("regex:"):
        with errors_prefixed_with(text):
            return regex_automaton(text.removeprefix("regex:"), alphabet)
    if Path(text).suffix.lower() == ".py":
        with errors_prefixed_with(text):
            return _run_python(text)
    return _for_users(read_automaton(text))


def _for_users(machine: Moore | WeightedAutomaton) -> Automaton | Weighted:
    """Convert a machine to its public class: a `Moore` to `Automaton`, and a `WeightedAutomaton` to `Weighted`."""
    return as_automaton(machine) if isinstance(machine, Moore) else as_weighted(machine)


def load_labelled(source: Any, alphabet: Iterable[Any] | None = None) -> Automaton | RaspSource:
    """Load a source that gives each word a label. A world or a weighted automaton becomes an automaton.

    For the latter it is the *belief machine*, whose states are the reachable distributions over the hidden states.
    """
    loaded = load_source(source, alphabet)
    if isinstance(loaded, World):
        return world_automaton(loaded)
    return as_automaton(belief_machine(loaded)) if isinstance(loaded, Weighted) else loaded


def load_training_source(source: Any) -> Automaton | Weighted | World:
    """Load a source to train a model on. A RASP program becomes an `Automaton`."""
    loaded = load_source(source)
    return load_automaton(loaded) if isinstance(loaded, RaspSource) else loaded


def load_world(source: Any) -> World:
    """Load a world: a state machine given by Python functions, such as a board game with its legal moves.

    Args:
        source: "zoo:tictactoe", "zoo:connect4", "zoo:othello", or a Python file that defines `world`.

    Returns:
        The world. The states of the built-in games print as their boards.

    Raises:
        Error: If the source cannot be read, or is not a world.

    Example:
        >>> import cachestate as cs
        >>> game = cs.load_world("zoo:tictactoe")
        >>> game.state_of("408"), game.state_of("44")
        (o../.x./..x (o to move), None)
    """
    if not isinstance(loaded := load_source(source), World):
        raise Error("this source is not a world; give a game of the zoo, or a Python file that defines `world`")
    return loaded


def load_process(source: Any) -> Weighted:
    """Load a stochastic process as a weighted automaton.

    Args:
        source: "zoo:NAME", a process's file (weighted JSON, DOT, or the PAutomaC competition's format), a `Weighted`,
            an `Automaton` with emissions, or an AALpy `MarkovChain`.

    Returns:
        The process, with one transition matrix for each symbol.

    Raises:
        Error: If the source cannot be read, or has no probabilities.

    Example:
        >>> import cachestate as cs
        >>> process = cs.load_process("zoo:golden_mean")
        >>> process.states, process.probability("11")
        (2, 0.0)
    """
    loaded = load_source(source)
    if isinstance(loaded, RaspSource | World) or (isinstance(loaded, Automaton) and not loaded.emissions):
        raise Error("this source has no probabilities; give a process, or an automaton with emissions")
    # A `Pdfa` is a probabilistic deterministic finite automaton.
    return loaded if isinstance(loaded, Weighted) else as_weighted(pdfa_to_weighted(Pdfa.of(loaded)))


def load_automaton(
    source: Any, *, alphabet: Iterable[Any] | None = None, max_length: int = DEFAULT_LENGTH
) -> Automaton:
    """Load an automaton.

    Args:
        source: "zoo:NAME", "regex:PATTERN", a file (.json, .dot, .gv, .jff, .att, or .py), a RASP program, an
            `Automaton`, a `World`, an AALpy, automata-lib or networkx object, or anything that `load_process` takes.
        alphabet: The symbols, for a regular expression or a RASP program. For a regular expression the default is the
            characters that it names.
        max_length: For a RASP program, the length up to which the automaton must agree with it.

    Returns:
        For a RASP program, the smallest automaton that agrees with the program up to `max_length`. For a weighted
        automaton, its belief machine, whose states are the reachable distributions over hidden states. For a world
        without labels, each state is labelled with its legal moves. Otherwise the automaton that the source describes.

    Raises:
        Error: If the source cannot be read, or is not a finite automaton.
        LimitError: If the automaton has too many states, as when a process has infinitely many beliefs.

    Example:
        >>> import cachestate as cs
        >>> parity = cs.load_automaton("regex:(0|10*1)*").minimal()
        >>> parity.states, parity.label("0110"), parity.label("010")
        (2, 'accept', 'reject')
    """
    loaded = load_labelled(source, alphabet)
    if isinstance(loaded, Automaton):
        return loaded
    from cachestate.compiler.plan import program_automaton

    return program_automaton(loaded.expression, loaded.alphabet, max_length)


def _symbols(alphabet: Any) -> tuple[Any, ...]:
    """Return an alphabet as a tuple. A set is sorted, so that the order is reproducible."""
    if not isinstance(alphabet, Iterable):
        raise Error(f"the alphabet must be a list of symbols, not {type(alphabet).__name__}")
    return tuple(
        sorted(alphabet, key=lambda s: (str(type(s)), s)) if isinstance(alphabet, set | frozenset) else alphabet
    )


def _run_python(path: str) -> World | RaspSource:
    """Run a Python file that defines a `world`, or else a RASP `program` and its `alphabet`."""
    names = run_script(path, ())
    if isinstance(names.get("world"), World):
        return names["world"]
    if "program" in names and "alphabet" in names:
        return RaspSource(names["program"], _symbols(names["alphabet"]))
    if "world" in names:
        raise Error(f"`world` must be a cachestate.World, not {type(names['world']).__name__}")
    needed = "`alphabet`" if "program" in names else "`program` and `alphabet`, or else `world`"
    raise Error(f"the file must define {needed}, outside any `__main__` part")
