"""Writes an automaton whose transitions commute as a program in RASP, the language that Tracr compiles to transformers.

A symbol's *kind* is its effect on the states: the tuple of each state's successor. The program counts the symbols of
each kind with one attention head, and looks the state up from the counts. Its depth does not depend on the word
length. An `SOp` is a RASP expression, with one value at each position.
"""

from collections.abc import Mapping
from itertools import combinations

from tracr.rasp import rasp

from cachestate.automata.machine import Automaton
from cachestate.automata.monoid import Transformation, compose, generators
from cachestate.compiler.strategies.idioms import occurrences, output_of
from cachestate.util.errors import Error


def count(automaton: Automaton, outputs: Mapping[str, int], length: int) -> rasp.SOp:
    """Return a RASP program that gives each prefix of up to `length` symbols the automaton's label (Moore output).

    Its tokens are symbol indices, and it gives a label as `outputs[label]`, the index of that label's logit. Raises
    `Error` if the order of two symbols matters.
    """
    machine = automaton.minimal()  # its start state is 0
    moves, identity = generators(machine), tuple(range(machine.states))  # `moves` has each symbol's kind
    kinds = [kind for kind in dict.fromkeys(moves) if kind != identity]
    for one, other in combinations(kinds, 2):
        if compose(one, other) != compose(other, one):
            first, second = (machine.alphabet[moves.index(kind)] for kind in (one, other))
            raise Error(f'the order of "{first}" and "{second}" matters')
    state = None
    for kind in kinds:
        state = _after_counting(state, kind, {a for a, move in enumerate(moves) if move == kind}, length)
    if state is None:  # no symbol changes the state
        state = rasp.Map(lambda _: 0, rasp.tokens)
    return rasp.Map(output_of(machine, outputs), state)


def _after_counting(state: rasp.SOp | None, kind: Transformation, symbols: set[int], length: int) -> rasp.SOp:
    """Return `state` after applying `kind` once for each occurrence of `symbols`. None stands for the start state."""
    powers = [tuple(range(len(kind)))]
    for _ in range(length):
        powers.append(compose(powers[-1], kind))
    counted = occurrences(rasp.tokens, symbols.__contains__)
    if state is None:
        return rasp.Map(lambda times: powers[times][0], counted)
    # Counts that give the same power of `kind` are first mapped to the least of them, to keep the lookup table small.
    return rasp.SequenceMap(
        lambda before, times: powers[times][before], state, rasp.Map(lambda n: powers.index(powers[n]), counted)
    )
