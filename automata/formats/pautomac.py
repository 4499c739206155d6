"""Reading the probabilistic automata of the PAutomaC competition as hidden Markov models.

A file has four sections of probabilities: I(state) to start in a state, F(state) to stop there, S(state, symbol) to
emit a symbol if it does not stop, and T(state, symbol, target) to move after that symbol. A word that stops is
continued with the symbol `END`, written `<eos>`, for ever. A `Move` is a transition of the hidden Markov model: its
source, the symbol that it emits, its target, and its probability.
"""

import re
from collections import defaultdict

from cachestate.automata.processes.hidden_markov import Move, check_distribution, from_moves
from cachestate.automata.processes.process import END
from cachestate.automata.processes.weighted import WeightedAutomaton
from cachestate.util.errors import Error

SECTIONS = {"I": 1, "F": 1, "S": 2, "T": 3}  # the number of indices in each section's entries
ENTRY = re.compile(r"\(\s*([0-9]{1,9}(?:\s*,\s*[0-9]{1,9})*)\s*\)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)")
STOPPED = "stopped"  # the added state that repeats `<eos>`

Section = dict[tuple[int, ...], float]


def read(text: str) -> WeightedAutomaton:
    """Parse a PAutomaC model."""
    starts, stops, symbols, targets = _sections(text)  # I, F, S and T
    symbols_by_state, targets_by_move = _grouped(symbols), _grouped(targets)
    states = dict.fromkeys(state for section in (starts, stops, symbols) for state, *_ in section)
    moves = []
    for state in states | dict.fromkeys(target for _, _, target in targets):
        stop = stops.get((state,), 0.0)
        if not 0 <= stop <= 1:
            raise Error(f"state {state} stops with the probability {stop:g}, which is negative or above 1")
        moves += [Move(state, END, STOPPED, stop)] if stop else []
        if stop == 1:
            continue
        check_distribution(symbols_by_state[state,].values(), f"the symbols of state {state}")
        for symbol, probability in symbols_by_state[state,].items():
            if probability:
                successors = targets_by_move[state, symbol]
                check_distribution(successors.values(), f"the moves of state {state} on {symbol}")
                scale = (1 - stop) * probability / sum(successors.values())
                moves += [Move(state, str(symbol), target, scale * weight) for target, weight in successors.items()]
    alphabet = [str(symbol) for symbol in sorted({symbol for _, symbol in symbols})]
    if any(stops.values()):
        alphabet.append(END)
        moves.append(Move(STOPPED, END, STOPPED, 1.0))
    return from_moves(alphabet, {state: probability for (state,), probability in starts.items()}, moves)


def _sections(text: str) -> list[Section]:
    """Parse the sections I, F, S and T, each as a map from an entry's indices to its probability."""
    sections: dict[str, Section] = {name: {} for name in SECTIONS}
    name = None
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if heading := re.match(r"([IFST])\s*:", line):
            name = heading[1]
        elif line and name is None:
            raise Error('a .txt file is read as a PAutomaC model, which begins with "I: (state)"; AT&T text is .att')
        elif line and name is not None:
            entry = ENTRY.fullmatch(line)
            if entry is None or len(key := tuple(map(int, entry[1].split(",")))) != SECTIONS[name]:
                raise Error(
                    f"line {number} is not an entry of section {name}, such as ({','.join('0' * SECTIONS[name])}) 0.5"
                )
            if key in sections[name]:
                raise Error(f"line {number} repeats an entry of section {name}")
            sections[name][key] = float(entry[2])
    return list(sections.values())


def _grouped(section: Section) -> dict[tuple[int, ...], dict[int, float]]:
    """Group a section's entries by all their indices but the last."""
    groups: dict[tuple[int, ...], dict[int, float]] = defaultdict(dict)
    for key, probability in section.items():
        groups[key[:-1]][key[-1]] = probability
    return groups
