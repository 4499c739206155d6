"""The built-in automata. `zoo:NAME` names one; a family takes whole numbers, as in `zoo:dyck:3`."""

import inspect
import itertools
import random
from collections.abc import Callable
from dataclasses import replace

from cachestate.automata.errors import Error
from cachestate.automata.machine import Automaton

Family = Callable[..., Automaton]
FAMILIES: dict[str, Family] = {}
build = Automaton.from_function


def entry(family: Family) -> Family:
    FAMILIES[family.__name__.strip("_")] = family
    return family


def _dfa(accepting: str, *rows: str) -> Automaton:
    """A DFA over 0 and 1; each row gives a state's two targets."""
    delta = [[int(target) for target in row] for row in rows]
    return Automaton("01", delta, ["accept" if str(state) in accepting else "reject" for state in range(len(rows))])


@entry
def parity() -> Automaton:
    """an even number of ones"""
    return _dfa("0", "01", "10")


@entry
def ring() -> Automaton:
    """three groups on a ring, and a hidden bit that steers the symbol 2"""

    def step(state: tuple[int, int], symbol: str) -> tuple[int, int]:
        group, bit = state
        move, bit = {"0": (1, 1 - bit), "1": (-1, bit), "2": (-1 if bit else 1, 0)}[symbol]
        return (group + move) % 3, bit

    emissions = {"0": (0.55, 0.25, 0.2), "1": (0.2, 0.55, 0.25), "2": (0.25, 0.2, 0.55)}
    return replace(build(alphabet="012", start=(0, 0), step=step, label=lambda state: state[0]), emissions=emissions)


@entry
def tomita1() -> Automaton:
    """1*"""
    return _dfa("0", "10", "11")


@entry
def tomita2() -> Automaton:
    """(10)*"""
    return _dfa("0", "12", "11", "01")


@entry
def tomita3() -> Automaton:
    """no odd run of ones followed, anywhere later, by an odd run of zeros"""
    return _dfa("013", "01", "20", "34", "23", "44")


@entry
def tomita4() -> Automaton:
    """no 000"""
    return _dfa("012", "10", "20", "30", "33")


@entry
def tomita5() -> Automaton:
    """an even number of zeros and of ones"""
    return _dfa("0", "12", "03", "30", "21")


@entry
def tomita6() -> Automaton:
    """as many zeros as ones, modulo 3"""
    return _dfa("0", "12", "20", "01")


@entry
def tomita7() -> Automaton:
    """0*1*0*1*"""
    return _dfa("0123", "01", "21", "23", "43", "44")


def usage(name: str) -> str:
    """A family's name with its parameters, as in `dyck[:depth=2]`."""
    parameters = inspect.signature(FAMILIES[name]).parameters.values()
    return name + "".join(f"[:{parameter.name}={parameter.default}]" for parameter in parameters)


def zoo_automaton(text: str) -> Automaton:
    name, *arguments = text.strip().lower().replace("-", "_").split(":")
    if name not in FAMILIES:
        raise Error(f'the zoo has no "{name}"; it holds {", ".join(FAMILIES)}')
    wanted = len(inspect.signature(FAMILIES[name]).parameters)
    if len(arguments) > wanted or not all(argument.isdecimal() and len(argument) < 10 for argument in arguments):
        raise Error(f"zoo:{text}: write it as zoo:{usage(name)}, with whole numbers")
    return FAMILIES[name](*map(int, arguments)).minimal()
