"""The relay strategy, for any automaton: in block t, position t computes its state from that of position t - 1.

Words of N symbols take N blocks, whose width grows with the automaton's size. A position's state is `UNKNOWN` before
its block, and again afterwards, once its label has been stored. Otherwise the middle blocks would hold information
about windows of the word, and the number of distinguishable key-value caches would multiply.
"""

from collections.abc import Mapping

from tracr.rasp import rasp

from cachestate.automata.machine import Automaton
from cachestate.compiler.strategies.idioms import output_of, previous

UNKNOWN = -1


def relay(automaton: Automaton, outputs: Mapping[str, int], length: int) -> rasp.SOp:
    """Return a RASP program for the automaton, on words of up to `length` symbols."""
    machine = automaton.minimal()
    output = output_of(machine, outputs)

    def advance(state: int, symbol: int) -> int:
        return UNKNOWN if state == UNKNOWN else machine.delta[state][symbol]

    def keep(label: int, state: int) -> int | None:
        """Store the label of a state that has just become known. Return None for a case that cannot occur."""
        return label if state == UNKNOWN else output(state) if label == UNKNOWN else None

    state = rasp.SequenceMap(lambda symbol, index: UNKNOWN if index else advance(0, symbol), rasp.tokens, rasp.indices)
    label = rasp.Map(lambda first: keep(UNKNOWN, first), state, simplify=False)
    for _ in range(1, length):
        state = rasp.SequenceMap(advance, previous(state, UNKNOWN), rasp.tokens)
        label = rasp.SequenceMap(keep, label, state)
    return rasp.Map(lambda known: None if known == UNKNOWN else known, label, simplify=False)
