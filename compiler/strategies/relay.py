"""The relay strategy for writing any automaton in RASP: the state is passed on by one position in each block.

RASP is the language that Tracr compiles into transformer weights. In transformer block t, position t computes its state
from that of position t - 1. So words of N symbols take N blocks, whose width grows with the automaton's size.

In all blocks but block t, the state at position t is `UNKNOWN`. Only its *label* (the state's output) is kept for the
later blocks. If every position computed a state in every block, the middle blocks would hold states that depend on the
last few symbols. That would multiply the number of distinguishable key-value caches, and make the automaton hard to
extract from the weights.
"""

from collections.abc import Mapping

from tracr.rasp import rasp

from cachestate.automata.machine import Automaton
from cachestate.compiler.strategies.idioms import output_of, previous

UNKNOWN = -1


def relay(automaton: Automaton, outputs: Mapping[str, int], length: int) -> rasp.SOp:
    """Return a RASP program that gives `outputs[label]` for the label of each prefix of up to `length` symbols.

    `outputs` maps each label of the automaton to the index of its logit. The program stores a label as that index.
    """
    machine = automaton.minimal()  # its start state is 0
    output = output_of(machine, outputs)  # from a state to its label's index

    def advance(state: int, symbol: int) -> int:
        return UNKNOWN if state == UNKNOWN else machine.delta[state][symbol]

    def keep(label: int, state: int) -> int | None:
        """Store the label of a state that has just become known. Return None for a case that cannot occur."""
        return label if state == UNKNOWN else output(state) if label == UNKNOWN else None

    state = rasp.SequenceMap(lambda symbol, index: UNKNOWN if index else advance(0, symbol), rasp.tokens, rasp.indices)
    label = rasp.Map(lambda first: keep(UNKNOWN, first), state, simplify=False)
    for _ in range(1, length):  # `previous` reads one position back, and gives `UNKNOWN` at the first
        state = rasp.SequenceMap(advance, previous(state, UNKNOWN), rasp.tokens)
        label = rasp.SequenceMap(keep, label, state)
    return rasp.Map(lambda known: None if known == UNKNOWN else known, label, simplify=False)
