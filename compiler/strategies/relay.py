"""Any automaton: in block t, position t takes its neighbour's state. N blocks, each as wide as the automaton.

A position's state is unknown before its turn and is dropped after it, once its label is kept. Otherwise the
middle blocks would hold windows of the word, and the cache classes would multiply.
"""

from collections.abc import Mapping

from tracr.rasp import rasp

from cachestate.automata.machine import Automaton
from cachestate.compiler.strategies.idioms import output_of, previous

UNKNOWN = -1


def relay(automaton: Automaton, outputs: Mapping[str, int], length: int) -> rasp.SOp:
    machine = automaton.minimal()
    output = output_of(machine, outputs)

    def advance(state: int, symbol: int) -> int:
        return UNKNOWN if state == UNKNOWN else machine.delta[state][symbol]

    def keep(label: int, state: int) -> int | None:
        return label if state == UNKNOWN else output(state) if label == UNKNOWN else None

    state = rasp.SequenceMap(lambda symbol, index: UNKNOWN if index else advance(0, symbol), rasp.tokens, rasp.indices)
    label = rasp.Map(lambda first: keep(UNKNOWN, first), state, simplify=False)
    for _ in range(1, length):
        state = rasp.SequenceMap(advance, previous(state, UNKNOWN), rasp.tokens)
        label = rasp.SequenceMap(keep, label, state)
    return rasp.Map(lambda known: None if known == UNKNOWN else known, label, simplify=False)
