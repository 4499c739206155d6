"""From a weighted automaton to its belief machine, the deterministic one with a state for each belief; and back."""

from collections.abc import Sequence

import numpy as np

from cachestate.automata.moore import DEAD, MAX_MOVES, Moore
from cachestate.automata.processes.process import Pdfa
from cachestate.automata.processes.weighted import BeliefFilter, WeightedAutomaton, check_size
from cachestate.util.arrays import FloatArray
from cachestate.util.errors import LimitError

MAX_BELIEFS = 10_000  # most hidden Markov models have no end of them
DECIMALS = 9  # beliefs that agree so far are one, and so are emissions


def belief_machine(machine: WeightedAutomaton, most: int = MAX_BELIEFS) -> Moore:
    believer, symbols = BeliefFilter(machine), len(machine.alphabet)
    most = min(most, MAX_MOVES // (symbols * machine.states))
    beliefs = list(believer.start_states(1))
    numbers = {_key(beliefs[0]): 0}
    delta, emissions = [], []
    for belief in beliefs:
        emissions.append(believer.probabilities(belief[None])[0])
        delta.append(row := np.zeros(symbols, int))
        possible = np.flatnonzero(emissions[-1])
        for symbol, reached in zip(possible, believer.step(np.tile(belief, (len(possible), 1)), possible)):
            row[symbol] = numbers.setdefault(_key(reached), len(beliefs))
            if row[symbol] == len(beliefs):
                beliefs.append(reached)
        if len(beliefs) > most:
            raise LimitError(
                f"this process has more than {most:,} belief states, so no automaton is made of it; "
                "`convert --weighted` writes the process itself"
            )
    return automaton_of(Pdfa(machine.alphabet, np.array(delta), 0, np.array(emissions)))


def automaton_of(chain: Pdfa, has_empty: bool = True) -> Moore:
    """The minimal one. Its labels `d0`, `d1`, ... name the emissions, and an impossible symbol leads to `dead`.

    Unless it `has_empty`, the start, which no move may enter, has no label.
    """
    sink = len(chain.delta)
    delta = [*np.where(chain.emissions > 0, chain.delta, sink).tolist(), [sink] * len(chain.alphabet)]
    firsts: dict[bytes, int] = {}
    kinds: list[str | None] = [str(firsts.setdefault(_key(row), state)) for state, row in enumerate(chain.emissions)]
    kinds[chain.start] = kinds[chain.start] if has_empty else None
    minimal = Moore(chain.alphabet, delta, [*kinds, DEAD], chain.start).minimal()
    met = [kind for kind in dict.fromkeys(minimal.labels) if kind is not None and kind != DEAD]
    names: dict[str | None, str] = {kind: f"d{number}" for number, kind in enumerate(met)}
    emissions: dict[str, Sequence[float]] = {names[kind]: chain.emissions[int(kind)].tolist() for kind in met}
    labels = [names.get(kind, kind) for kind in minimal.labels]
    return Moore(chain.alphabet, minimal.delta, labels, emissions=emissions)


def operators_of(chain: Pdfa) -> WeightedAutomaton:
    states, symbols = chain.delta.shape
    check_size(symbols, states)
    matrices = np.zeros((symbols, states, states))
    matrices[np.arange(symbols), np.arange(states)[:, None], chain.delta] = chain.emissions
    return WeightedAutomaton(chain.alphabet, 1.0 * (np.arange(states) == chain.start), matrices, np.ones(states))


def _key(vector: FloatArray) -> bytes:
    return (vector.round(DECIMALS) + 0.0).tobytes()  # adding 0 drops the sign of a zero
