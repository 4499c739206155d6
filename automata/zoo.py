"""The built-in automata, and the parser of their names.

`zoo:NAME` names an automaton, a *process* (a hidden Markov model from `PROCESSES`), or a *world* (one of the `GAMES`,
given by a step function). A *family* is a function that builds an automaton from whole-number parameters, as in
`zoo:dyck:3`. `cachestate zoo` prints each family's docstring in a table, so each is one phrase: for a DFA, the words
that it accepts, and otherwise, a word's label (the output of the state that it reaches). `tomita1` to `tomita7` are the
Tomita languages, a benchmark for automata learning.
"""

import inspect
import random
import string
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cachestate.automata.machine import Automaton, Weighted, as_weighted
from cachestate.automata.moore import ACCEPT, DEAD, MAX_STATES, REJECT
from cachestate.automata.processes.zoo import PROCESSES
from cachestate.automata.regex import regex_automaton
from cachestate.automata.worlds.games import GAMES, GameWorld
from cachestate.automata.worlds.world import World
from cachestate.util.errors import Error
from cachestate.util.files import errors_prefixed_with

Family = Callable[..., Automaton]
FAMILIES: dict[str, Family] = {}
# `build` explores the states that `step` reaches from `start`. A `label` of True accepts, and False rejects.
build = Automaton.from_function


def register(family: Family) -> Family:
    """Add a family to the zoo under its function's name, without leading or trailing underscores."""
    FAMILIES[family.__name__.strip("_")] = family
    return family


def _dfa(accepting: str, *rows: str) -> Automaton:
    """Build a DFA over 0 and 1. Each digit is a state, and state 0 is the start.

    `accepting` lists the accepting states, and row i gives the targets of state i on 0 and on 1.
    """
    delta = [[int(target) for target in row] for row in rows]
    return Automaton("01", delta, ["accept" if str(state) in accepting else "reject" for state in range(len(rows))])


@register
def parity() -> Automaton:
    """an even number of ones"""
    return _dfa("0", "01", "10")


@register
def ring() -> Automaton:
    """the place on a cycle of 3: 0 steps on and flips a bit, 1 steps back, 2 steps on (back if set) and clears it"""

    def step(state: tuple[int, int], symbol: str) -> tuple[int, int]:
        place, bit = state
        # 0 steps forward and flips the bit, 1 steps back, and 2 steps forward unless the bit is set, and clears it.
        move, bit = {"0": (1, 1 - bit), "1": (-1, bit), "2": (-1 if bit else 1, 0)}[symbol]
        return (place + move) % 3, bit

    # For each label, the probabilities of the next symbol, so that the automaton can also generate words.
    emissions = {"0": (0.55, 0.25, 0.2), "1": (0.2, 0.55, 0.25), "2": (0.25, 0.2, 0.55)}
    return replace(build(alphabet="012", start=(0, 0), step=step, label=lambda state: state[0]), emissions=emissions)


@register
def tomita1() -> Automaton:
    """1*"""
    return _dfa("0", "10", "11")


@register
def tomita2() -> Automaton:
    """(10)*"""
    return _dfa("0", "12", "11", "01")


@register
def tomita3() -> Automaton:
    """no odd run of ones followed, anywhere later, by an odd run of zeros"""
    return _dfa("013", "01", "20", "34", "23", "44")


@register
def tomita4() -> Automaton:
    """no 000"""
    return _dfa("012", "10", "20", "30", "33")


@register
def tomita5() -> Automaton:
    """an even number of zeros and of ones"""
    return _dfa("0", "12", "03", "30", "21")


@register
def tomita6() -> Automaton:
    """as many zeros as ones, modulo 3"""
    return _dfa("0", "12", "20", "01")


@register
def tomita7() -> Automaton:
    """0*1*0*1*"""
    return _dfa("0123", "01", "21", "23", "43", "44")


@register
def counter(modulus: int = 3) -> Automaton:
    """the number of ones is a multiple of the modulus"""
    _require(modulus >= 1, "the modulus must be at least 1")
    return build(alphabet=(0, 1), start=0, step=lambda n, bit: (n + bit) % modulus, label=lambda n: n == 0)


@register
def cyclic(order: int = 5) -> Automaton:
    """the sum of the symbols in a cyclic group (Liu et al. 2023)"""
    _require(1 <= order <= 1000, "the order must be from 1 to 1000")
    return build(alphabet=range(order), start=0, step=lambda total, n: (total + n) % order, label=str)


@register
def dihedral(corners: int = 4) -> Automaton:
    """the corner of a polygon reached by steps (r) and changes of direction (f) (Liu et al. 2023)"""
    _require(corners >= 1, "there must be at least 1 corner")

    def step(state: tuple[int, int], symbol: str) -> tuple[int, int]:
        corner, direction = state
        return ((corner + direction) % corners, direction) if symbol == "r" else (corner, -direction)

    return build(alphabet="fr", start=(0, 1), step=step, label=lambda state: state[0])


@register
def quaternion() -> Automaton:
    """the product of i and j in the quaternion group (Liu et al. 2023)"""
    # `times[unit][q]` is the product q * unit. A state is a signed unit, such as "-k".
    times = {"i": {"1": "i", "i": "-1", "j": "-k", "k": "j"}, "j": {"1": "j", "i": "k", "j": "-1", "k": "-i"}}
    return build(
        alphabet="ij", start="1", step=lambda q, unit: (q[:-1] + times[unit][q[-1]]).replace("--", ""), label=str
    )


def _permutation_group(name: str, generators: str, *permutations: str) -> None:
    """Register the group that two `permutations` generate, one for each of the symbols a and b.

    Each is written as the images of 0, 1, 2 and so on. `generators` describes them in words, for the docstring.
    """

    def group() -> Automaton:
        def step(product: str, symbol: str) -> str:
            return "".join(product[int(point)] for point in permutations["ab".index(symbol)])

        return build(alphabet="ab", start="".join(sorted(permutations[0])), step=step, label=lambda product: product[0])

    group.__doc__ = f"{name.upper()} on {generators}, labelled with the image of one point (Liu et al. 2023)"
    FAMILIES[name] = group


_permutation_group("s3", "a swap and a 3-cycle", "102", "120")
_permutation_group("s4", "a swap and a 4-cycle", "1023", "1230")
_permutation_group("s5", "a swap and a 5-cycle", "10234", "12340")
_permutation_group("a4", "a double swap and a 3-cycle", "1032", "1203")
_permutation_group("a5", "a 3-cycle and a 5-cycle", "12034", "12340")


@register
def gridworld(cells: int = 4) -> Automaton:
    """the cell reached by steps left and right in a corridor (Liu et al. 2023)"""
    _require(cells >= 1, "there must be at least 1 cell")
    return build(
        alphabet="LR", start=0, step=lambda n, way: min(max(n + (way == "R") - (way == "L"), 0), cells - 1), label=str
    )


@register
def flip_flop() -> Automaton:
    """the last bit written; the symbol - writes nothing (Liu et al. 2023)"""
    return build(alphabet="01-", start="0", step=lambda bit, symbol: bit if symbol == "-" else symbol, label=str)


@register
def even_pairs() -> Automaton:
    """an even number of ab and ba, so the first symbol is the last (Deletang et al. 2023)"""
    return build(alphabet="ab", start="", step=lambda ends, new: (ends + new)[0] + new, label=lambda e: e[:1] == e[1:])


@register
def cycle_navigation(places: int = 5) -> Automaton:
    """the place on a cycle after steps left, right and none (Deletang et al. 2023)"""
    _require(places >= 1, "there must be at least 1 place")
    return build(alphabet="LSR", start=0, step=lambda n, way: (n + "LSR".index(way) - 1) % places, label=str)


@register
def modular_arithmetic(modulus: int = 5) -> Automaton:
    """digits joined by +, - and *, modulo 5; the label is the value, or ? after an operator (Deletang et al. 2023)"""
    _require(2 <= modulus <= 10, "the modulus must be from 2 to 10")

    # A state is (sum of the finished terms, current term, whether a digit came last), or None after a syntax error.
    def step(state: tuple[int, int, bool] | None, symbol: str) -> tuple[int, int, bool] | None:
        if state is None or state[2] == symbol.isdigit():
            return None
        total, term, _ = state
        if symbol.isdigit():
            return total, term * int(symbol) % modulus, True
        return (total, term, False) if symbol == "*" else ((total + term) % modulus, int(f"{symbol}1") % modulus, False)

    # The label is the expression's value, "?" if a digit must still follow, or `DEAD` after a syntax error.
    def label(state: tuple[int, int, bool] | None) -> object:
        return DEAD if state is None else (state[0] + state[1]) % modulus if state[2] else "?"

    start: Any = (0, 1, False)
    return build(alphabet=[*map(str, range(modulus)), *"+-*"], start=start, step=step, label=label)


@register
def dyck(depth: int = 2) -> Automaton:
    """balanced brackets, nested no deeper than the depth"""

    def step(level: int, bracket: str) -> int:
        after = level + (1 if bracket == "(" else -1)
        return after if level >= 0 and after <= depth else -1

    return build(alphabet="()", start=0, step=step, label=lambda level: level == 0)


@register
def aa() -> Automaton:
    """(aa)*"""
    return regex_automaton("(aa)*")


@register
def abab() -> Automaton:
    """(abab)*"""
    return regex_automaton("(abab)*")


@register
def _random(states: int = 8, symbols: int = 2, seed: int = 0) -> Automaton:
    """a seeded random DFA with exactly that many states"""
    _require(
        1 <= states <= MAX_STATES and 1 <= symbols <= 26, f"it takes 1 to {MAX_STATES:,} states and 1 to 26 symbols"
    )
    rng = random.Random(f"{states}:{symbols}:{seed}")
    while True:
        delta = [[rng.randrange(states) for _ in range(symbols)] for _ in range(states)]
        free = [(0, symbol) for symbol in range(symbols)]  # transitions out of the tree's states that it does not use
        for state in range(1, states):  # a random spanning tree makes every state reachable
            index = rng.randrange(len(free))
            (source, symbol), free[index] = free[index], (state, 0)
            delta[source][symbol] = state
            free += [(state, other) for other in range(1, symbols)]
        labels = [rng.choice([ACCEPT, REJECT]) for _ in range(states)]
        if (machine := Automaton(string.ascii_lowercase[:symbols], delta, labels).minimal()).states == states:
            return machine


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise Error(message)


def usage(name: str) -> str:
    """Return a family's name with its parameters and their defaults, as in `dyck[:depth=2]`."""
    parameters = inspect.signature(FAMILIES[name]).parameters.values()
    return name + "".join(f"[:{parameter.name}={parameter.default}]" for parameter in parameters)


def zoo_name(text: str) -> str:
    """Return the registered name in `NAME[:NUMBER...]`, ignoring case, hyphens and underscores."""
    typed, names = text.strip().split(":")[0], [*FAMILIES, *PROCESSES, *GAMES]
    name = {key.replace("_", ""): key for key in names}.get(typed.lower().replace("-", "").replace("_", ""))
    if name is None:
        raise Error(f'the zoo has no "{typed}"; it holds {", ".join(names)}')
    return name


def zoo_entry(text: str) -> Automaton | Weighted | World:
    """Build the automaton, process or world that `NAME[:NUMBER...]` names."""
    if (name := zoo_name(text)) in FAMILIES:
        return zoo_automaton(text)
    if ":" in text:
        raise Error(f"zoo:{text}: write it as zoo:{name}, which takes no numbers")
    return GameWorld.of(GAMES[name]()) if name in GAMES else as_weighted(PROCESSES[name]())


def zoo_automaton(text: str) -> Automaton:
    """Build the minimal automaton that `NAME[:NUMBER...]` names. The name must be a family's."""
    name, arguments = zoo_name(text), text.strip().split(":")[1:]
    parameter_count = len(inspect.signature(FAMILIES[name]).parameters)
    if len(arguments) > parameter_count or not all(
        argument.isdecimal() and len(argument) < 10 for argument in arguments
    ):
        raise Error(f"zoo:{text}: write it as zoo:{usage(name)}, with whole numbers")
    with errors_prefixed_with(f"zoo:{text}"):
        return FAMILIES[name](*map(int, arguments)).minimal()
