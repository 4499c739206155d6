"""Conversions between weighted automata and probabilistic deterministic automata (PDFAs).

A *belief* is a weighted automaton's normalised state vector after a prefix; for a hidden Markov model, it is the
posterior over hidden states. The *belief machine*, also called the mixed-state presentation, is the PDFA with one state
for each reachable belief. A state's *emissions* are its next-symbol probabilities. `BeliefFilter` steps a batch of
beliefs, and gives their emissions.
"""

from collections.abc import Sequence

import numpy as np

from cachestate.automata.moore import DEAD, MAX_MOVES, Moore
from cachestate.automata.processes.process import Pdfa
from cachestate.automata.processes.weighted import BeliefFilter, WeightedAutomaton, check_size
from cachestate.util.arrays import FloatArray
from cachestate.util.errors import LimitError

MAX_BELIEFS = 10_000  # most hidden Markov models have infinitely many
DECIMALS = 9  # two beliefs, or two emissions, are treated as equal if they round alike to this many decimals


def belief_machine(machine: WeightedAutomaton, max_beliefs: int = MAX_BELIEFS) -> Moore:
    """Return the minimal belief machine, by breadth-first search along the words of positive probability.

    Raises:
        LimitError: If there are more than `max_beliefs` beliefs, or if beliefs * symbols * `machine.states` exceeds
            `MAX_MOVES`, the limit on the size of a transition table.
    """
    belief_filter, symbols = BeliefFilter(machine), len(machine.alphabet)
    max_beliefs = min(max_beliefs, MAX_MOVES // (symbols * machine.states))
    beliefs = list(belief_filter.start_states(1))  # a batch of one: the belief after the empty word
    numbers = {_key(beliefs[0]): 0}  # each belief's index in `beliefs`
    delta, emissions = [], []
    for belief in beliefs:
        emissions.append(belief_filter.probabilities(belief[None])[0])
        delta.append(row := np.zeros(symbols, int))
        possible = np.flatnonzero(emissions[-1])
        for symbol, reached in zip(possible, belief_filter.step(np.tile(belief, (len(possible), 1)), possible)):
            row[symbol] = numbers.setdefault(_key(reached), len(beliefs))
            if row[symbol] == len(beliefs):
                beliefs.append(reached)
        if len(beliefs) > max_beliefs:
            raise LimitError(
                f"this process has more than {max_beliefs:,} belief states, so no automaton is made of it; "
                "`convert --weighted` writes the process itself"
            )
    return pdfa_to_moore(Pdfa(machine.alphabet, np.array(delta), 0, np.array(emissions)))


def pdfa_to_moore(pdfa: Pdfa, has_empty_word: bool = True) -> Moore:
    """Convert a PDFA to the minimal Moore machine whose labels stand for the states' emissions.

    The labels `d0`, `d1`, ... name the distinct emissions, and a symbol of probability 0 leads to a sink labelled
    `DEAD`. If `has_empty_word` is False, the empty word gets no label; no transition may then enter the start state.
    """
    sink = len(pdfa.delta)
    delta = [*np.where(pdfa.emissions > 0, pdfa.delta, sink).tolist(), [sink] * len(pdfa.alphabet)]
    # For minimisation, each state is labelled with the number of the first state that has the same emissions.
    first_with: dict[bytes, int] = {}
    classes: list[str | None] = [
        str(first_with.setdefault(_key(row), state)) for state, row in enumerate(pdfa.emissions)
    ]
    classes[pdfa.start] = classes[pdfa.start] if has_empty_word else None
    minimal = Moore(pdfa.alphabet, delta, [*classes, DEAD], pdfa.start).minimal()
    distinct = [key for key in dict.fromkeys(minimal.labels) if key is not None and key != DEAD]
    names: dict[str | None, str] = {key: f"d{number}" for number, key in enumerate(distinct)}
    emissions: dict[str, Sequence[float]] = {names[key]: pdfa.emissions[int(key)].tolist() for key in distinct}
    labels = [names.get(key, key) for key in minimal.labels]
    return Moore(pdfa.alphabet, minimal.delta, labels, emissions=emissions)


def pdfa_to_weighted(pdfa: Pdfa) -> WeightedAutomaton:
    """Convert a PDFA to a weighted automaton with the same states."""
    states, symbols = pdfa.delta.shape
    check_size(symbols, states)  # raises if the matrices would be too large
    matrices = np.zeros((symbols, states, states))
    matrices[np.arange(symbols), np.arange(states)[:, None], pdfa.delta] = pdfa.emissions
    return WeightedAutomaton(pdfa.alphabet, 1.0 * (np.arange(states) == pdfa.start), matrices, np.ones(states))


def _key(vector: FloatArray) -> bytes:
    """Return a hashable key that is the same for vectors that round to the same values."""
    return (vector.round(DECIMALS) + 0.0).tobytes()  # adding 0 drops the sign of a zero
