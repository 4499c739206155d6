"""The core: the automaton that a behaviour follows but for its flaws.

It is the candidate with the shortest description, automaton plus exceptions. The evidence is all short words,
and words drawn evenly over each candidate's moves. So a difference that recurs earns its states, however rare
it is among uniform words, and a lone wrong word stays an exception.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from cachestate.automata.levelled.behaviour import Behaviour
from cachestate.automata.levelled.cover import Cover, Covers
from cachestate.automata.levelled.rows import BoolArray, IntArray, ints, number_rows
from cachestate.automata.machine import Automaton
from cachestate.automata.paths import Paths, label_numbers, states_along

SHORT_WORDS = 2048
DRAWN_WORDS = 512  # for each candidate
LONE = 3  # this many exceptions never count against a fit
UNEXPLAINED = 0.1  # a fit leaves at most this share of the labels' information to exceptions...
CONFIRMING_WORDS = 256  # ...or is exact on this many words, and two symbols past the length that settled it


class Labelled(Protocol):
    @property
    def names(self) -> Sequence[str]: ...

    def labels_along(self, words: IntArray) -> IntArray: ...


@dataclass(frozen=True)
class Evidence:
    words: IntArray  # [word, position]
    labels: IntArray  # [word, position + 1] of every prefix
    counted: BoolArray  # [word, position + 1] each prefix once, up to the first that is dead
    names: Sequence[str]

    def exceptions(self, automaton: Automaton) -> int:
        predicted = label_numbers(automaton, self.names)[states_along(automaton, self.words)]
        return int(((predicted != self.labels) & self.counted).sum())

    @property
    def size(self) -> int:
        return int(self.counted.sum())

    @property
    def information(self) -> float:
        """Bits to list the labels with no automaton at all."""
        counts = np.bincount(self.labels[self.counted])
        return float(-sum(count * math.log2(count / self.size) for count in counts if count))

    def exception_bits(self, exceptions: int) -> float:
        wrong = min(exceptions, self.size // 2)
        places = (math.lgamma(self.size + 1) - math.lgamma(wrong + 1) - math.lgamma(self.size - wrong + 1)) / math.log(
            2
        )
        return places + exceptions * math.log2(max(len(self.names) - 1, 1)) + (exceptions - wrong)

    def description_bits(self, automaton: Automaton) -> float:
        """Each state costs its moves and its label, and a few bits besides: that is what a lone word must outweigh."""
        state = len(automaton.alphabet) * math.log2(automaton.states) + math.log2(len(self.names)) + 8
        return automaton.states * state + self.exception_bits(self.exceptions(automaton))


@dataclass(frozen=True)
class Core:
    cover: Cover
    fits: bool  # False if even the best candidate explains little
    candidates: list[tuple[Automaton, float]]  # with their agreement on the evidence


def find_core(covers: Covers, max_states: int, sink: str | None, rng: np.random.Generator) -> Core:
    behaviour = covers.behaviour
    candidates = _candidates(covers, max_states)
    short = _short_words(behaviour, sink)
    drawn = [Paths(c.automaton, behaviour.length, sink).through_moves(DRAWN_WORDS, rng) for c in candidates]
    evidence = gather(np.concatenate(drawn), behaviour, sink, short)
    best = min(candidates, key=lambda c: (evidence.description_bits(c.automaton), c.automaton.states))
    if not evidence.size:
        return Core(best, True, [(best.automaton, 1.0)])
    agreement = [(c.automaton, 1 - evidence.exceptions(c.automaton) / evidence.size) for c in candidates]
    return Core(best, bool(_fits(best, covers, evidence)), agreement)


def gather(
    words: IntArray,
    source: Labelled,
    sink: str | None,
    short: IntArray | None = None,
) -> Evidence:
    lengths = np.full(len(words), words.shape[1])
    if short is not None:
        lengths = np.append(lengths, np.full(len(short), short.shape[1]))
        words = np.concatenate([words, np.pad(short, [(0, 0), (0, words.shape[1] - short.shape[1])])])
    labels, names = source.labels_along(words), source.names
    counted, prefix = np.zeros(labels.shape, bool), np.zeros(len(words), np.int32)
    counted[:1, 0] = True
    for position, symbols in enumerate(words.T, 1):
        prefix, first = number_rows(np.column_stack([prefix, symbols]))
        counted[first, position] = lengths[first] >= position
    dead = names.index(sink) if sink in names else -1
    counted[:, 1:] &= (labels[:, :-1] != dead) | (dead < 0)
    return Evidence(words, labels, counted & (labels >= 0), names)


def explains(automaton: Automaton, evidence: Evidence) -> bool:
    exceptions = evidence.exceptions(automaton)
    lone = exceptions <= min(LONE, evidence.size // 10)
    return lone or evidence.exception_bits(exceptions) <= UNEXPLAINED * evidence.information


def _fits(best: Cover, covers: Covers, evidence: Evidence) -> bool:
    if evidence.size < CONFIRMING_WORDS and not evidence.exceptions(best.automaton):
        return True
    if not best.unique:  # such as a table by position: it has only listed what it saw
        return False
    exact = covers.behaviour.compare(best.automaton).exact_length
    confirmed = exact >= 2 and covers.at(exact - 2) == best
    return explains(best.automaton, evidence) or (
        confirmed and evidence.counted[:, : exact + 1].sum() >= CONFIRMING_WORDS
    )


def _candidates(covers: Covers, max_states: int) -> list[Cover]:
    """The covers at the last length of each size, thinned where they only keep growing, and each one healed."""
    growth = covers.growth
    lengths: list[int] = []
    for length, (states, after) in enumerate(zip(growth, [*growth[1:], math.inf])):
        if states < after and states <= 4 * max_states:
            telling = len(lengths) < 12 or states == growth[length - 1] or states >= 1.5 * growth[lengths[-1]]
            if telling or after > max_states >= states:
                lengths.append(length)
    found: dict[Automaton, Cover] = {}
    plain = [covers.at(length) for length in lengths]
    for cover in plain + [replace(cover, automaton=healed(cover.automaton)) for cover in plain]:
        if cover.automaton.states <= max_states and (cover.automaton not in found or cover.unique):
            found[cover.automaton] = cover
    return sorted(found.values(), key=lambda cover: cover.automaton.states)


def healed(automaton: Automaton) -> Automaton:
    """Drop the states that finitely many words reach, where another differs from them on finitely many words.

    This is hyper-minimisation. It finds the core when a flaw comes before the cover has all its states.
    """
    delta = ints(automaton.delta)
    kind, kinds = ints(range(automaton.states)), automaton.states + 1
    while kind.max() + 1 < kinds:
        kinds, kind = kind.max() + 1, number_rows(kind[delta]).number
    recurrent = ints(range(automaton.states))
    while len(entered := np.unique(delta[recurrent])) < len(recurrent):
        recurrent = entered
    stand_in: dict[object, int] = {}
    for state in reversed(recurrent.tolist()):
        stand_in[kind[state]] = stand_in[kind[state], automaton.labels[state]] = state
    image = [
        stand_in.get((kind[state], label), stand_in.get(kind[state], state))
        for state, label in enumerate(automaton.labels)
    ]
    moves = [[image[target] for target in row] for row in automaton.delta]
    return Automaton(automaton.alphabet, moves, automaton.labels, image[automaton.start]).minimal()


def _short_words(behaviour: Behaviour, sink: str | None) -> IntArray:
    """All live words of the greatest length at which they are few."""
    symbols, levels = len(behaviour.alphabet), behaviour.levels
    dead = behaviour.names.index(sink) if sink in behaviour.names else -1
    words, node = np.zeros((1, 0), np.int32), np.zeros(1, np.int32)
    for _ in range(behaviour.length):
        live = (levels.letter[node].ravel() != dead).nonzero()[0]
        if not len(live) or (len(live) > SHORT_WORDS and words.shape[1]):
            break
        words, node = ints(np.column_stack([words[live // symbols], live % symbols])), levels.target[node].ravel()[live]
    return words
