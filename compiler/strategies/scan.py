"""Strategies for writing an automaton in RASP as a parallel prefix scan over its transition monoid.

RASP is a language whose programs Tracr compiles to transformers. Each strategy returns a program that works on words of
up to `length` symbols. At each position it gives `outputs[label]`, the index of the logit for the label of the state
that the automaton has reached. Words of N symbols take about log2 N transformer blocks, each with the monoid's
multiplication table in its MLP.
"""

from collections.abc import Callable, Mapping

from tracr.rasp import rasp

from cachestate.automata.machine import Automaton
from cachestate.automata.monoid import compose, generators, transition_monoid
from cachestate.compiler.strategies.idioms import output_of
from cachestate.util.errors import LimitError

MAX_MONOID = 200  # the most elements; each pair of them takes a neuron in every block


def scan(automaton: Automaton, outputs: Mapping[str, int], length: int) -> rasp.SOp:
    """Return Sklansky's scan, in which each segment's right half is multiplied by the product of its left half."""
    return _scan(automaton, outputs, length, lambda index, step: index // step * step - 1 if index & step else None)


def window(automaton: Automaton, outputs: Mapping[str, int], length: int) -> rasp.SOp:
    """Return Hillis and Steele's scan, in which each position doubles the window that it covers.

    The middle blocks have exponentially many distinguishable key-value caches, so it is hard to extract the automaton
    again from the compiled transformer.
    """
    return _scan(automaton, outputs, length, lambda index, step: index - step)


def _scan(
    automaton: Automaton, outputs: Mapping[str, int], length: int, source: Callable[[int, int], int | None]
) -> rasp.SOp:
    """Build a scan in which, for step = 1, 2, 4, ..., each index multiplies by the product at `source(index, step)`.

    Where `source` gives None or a negative index, the factor is the identity, which is element 0.
    """
    machine = automaton.minimal()  # its start state is 0
    elements = transition_monoid(machine, MAX_MONOID)
    if elements is None:
        raise LimitError(f"the monoid has more than {MAX_MONOID} elements")
    number, output = {element: index for index, element in enumerate(elements)}, output_of(machine, outputs)
    table = [[number[compose(left, right)] for right in elements] for left in elements]

    def times(left: int, right: int) -> int:
        return table[left][right]

    element_of_symbol = [number[element] for element in generators(machine)]
    product = rasp.Map(element_of_symbol.__getitem__, rasp.tokens)
    for step in (2**power for power in range((length - 1).bit_length())):
        back = rasp.Select(rasp.indices, rasp.indices, lambda key, query, step=step: key == source(query, step))
        product = rasp.SequenceMap(times, rasp.Aggregate(back, product, default=0), product)
    # An element maps states to states, so its entry 0 is the state that the prefix reaches from the start.
    return rasp.Map(lambda element: output(elements[element][0]), product)
