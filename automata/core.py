"""The core: the automaton that a behaviour follows but for its flaws.

It is the candidate with the shortest description, automaton plus exceptions. The examples are all short words,
and words drawn evenly over each candidate's moves. So a difference that recurs earns its states, however rare
it is among uniform words, and a lone word stays an exception.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from cachestate.automata.layered.behaviour import Behaviour
from cachestate.automata.layered.cover import Cover, Covers
from cachestate.automata.layered.rows import number_rows
from cachestate.automata.machine import Automaton
from cachestate.automata.paths import NO_LABEL, Labelled, Paths
from cachestate.util.arrays import BoolArray, IntArray, ints
from cachestate.util.budget import Budget, generator

SHORT_WORDS = 2048  # all words are examples up to the length at which they pass this number
DRAWN_WORDS = 512  # for each candidate
HEALED_FROM = 4  # times --max-states: a larger cover than that will not heal into a candidate
FIRST_CANDIDATES = 12  # past these, a cover must be stable, or larger than the last by...
CANDIDATE_GROWTH = 1.5  # ...this factor
FREE_MOVES = 10_000  # a cover with no more moves is a candidate whatever the budget...
WORK_PER_MOVE = 3e5  # ...and a larger one takes this much to make and to heal, in plain Python
STATE_BITS = 8  # beside its moves and its label: what a lone word must outweigh to earn a state
LONE = 3  # this many exceptions never count against a fit
UNEXPLAINED = 0.1  # a fit leaves at most this share of the labels' information to exceptions...
CONFIRMING_WORDS = 256  # ...on at least this many examples...
CONFIRMING_SYMBOLS = 2  # ...that reach this far past the length at which its states were all there
JUDGED_SYMBOLS = 4  # the fit is judged no further than this past that length, or past the short words


@dataclass(frozen=True)
class Examples:
    labelled: Labelled
    counted: BoolArray  # [word, position + 1] each prefix once, up to the first that is dead

    @staticmethod
    def of(labelled: Labelled, sink: str | None, lengths: IntArray | None = None) -> "Examples":
        """With `lengths` [word], what follows that many symbols is padding."""
        words, labels = labelled.words, labelled.labels
        counted = np.zeros(labels.shape, bool)
        counted[:1, 0] = True
        prefix = np.zeros(len(words), np.int32)  # [word] a number for each distinct prefix
        for position, symbols in enumerate(words.T, 1):
            prefix, first = number_rows(np.column_stack([prefix, symbols]))
            counted[first, position] = True if lengths is None else lengths[first] >= position
        if sink in labelled.names:
            counted[:, 1:] &= labels[:, :-1] != labelled.names.index(sink)
        return Examples(labelled, counted & (labels != NO_LABEL))

    def up_to(self, length: int) -> "Examples":
        return replace(self, counted=self.counted & (np.arange(self.counted.shape[1]) <= length))

    @property
    def size(self) -> int:
        return int(self.counted.sum())

    def exceptions(self, automaton: Automaton) -> int:
        return int((self.labelled.differing(automaton) & self.counted).sum())

    def agreement(self, automaton: Automaton) -> float:
        return 1 - self.exceptions(automaton) / max(self.size, 1)

    @property
    def information(self) -> float:
        """Bits to list the labels with no automaton at all."""
        counts = np.bincount(self.labelled.labels[self.counted])
        return float(-sum(count * math.log2(count / self.size) for count in counts if count))

    def exception_bits(self, exceptions: int) -> float:
        """Bits to say which examples are exceptions, and what their labels are."""
        chosen = min(exceptions, self.size // 2)  # past half, choosing more would get cheaper: charge a bit for each
        ways = math.lgamma(self.size + 1) - math.lgamma(chosen + 1) - math.lgamma(self.size - chosen + 1)
        other_labels = max(len(self.labelled.names) - 1, 1)
        return ways / math.log(2) + (exceptions - chosen) + exceptions * math.log2(other_labels)

    def description_bits(self, automaton: Automaton) -> float:
        moves = len(automaton.alphabet) * math.log2(automaton.states)
        state = moves + math.log2(len(self.labelled.names)) + STATE_BITS
        return automaton.states * state + self.exception_bits(self.exceptions(automaton))

    def explained_by(self, automaton: Automaton) -> bool:
        exceptions = self.exceptions(automaton)
        lone = exceptions <= min(LONE, self.size // 10)
        return lone or self.exception_bits(exceptions) <= UNEXPLAINED * self.information


@dataclass(frozen=True)
class Core:
    cover: Cover
    fits: bool  # False if even the best candidate explains little
    candidates: list[tuple[Automaton, float]]  # with their agreement on the examples


def find_core(covers: Covers, max_states: int, sink: str | None, seed: int, budget: Budget) -> Core:
    behaviour = covers.behaviour
    candidates = _candidates(covers, max_states, budget)
    short = _short_words(behaviour, sink)
    rng = generator(seed, "choosing the core")
    drawn = [Paths(cover.automaton, behaviour.length, sink).through_moves(DRAWN_WORDS, rng) for cover in candidates]
    examples = _examples(behaviour, np.concatenate(drawn), short, sink)
    best = min(candidates, key=lambda cover: (examples.description_bits(cover.automaton), cover.automaton.states))
    agreement = [(cover.automaton, examples.agreement(cover.automaton)) for cover in candidates]
    return Core(best, _fits(best, covers, short, sink, generator(seed, "judging the core")), agreement)


def _examples(behaviour: Behaviour, drawn: IntArray, short: IntArray, sink: str | None) -> Examples:
    lengths = ints([drawn.shape[1]] * len(drawn) + [short.shape[1]] * len(short))
    padded = np.pad(short, [(0, 0), (0, drawn.shape[1] - short.shape[1])])
    return Examples.of(behaviour.label_prefixes(np.concatenate([drawn, padded])), sink, lengths)


def _fits(best: Cover, covers: Covers, short: IntArray, sink: str | None, rng: np.random.Generator) -> bool:
    """Whether there is a length up to which the automaton explains more words than it took to find it.

    A trained model errs more as words grow. So the lengths that are looked at depend on the automaton and the
    alphabet alone, or else a larger budget would turn a fit into a misfit.
    """
    automaton, covered = best.automaton, covers.behaviour.length
    complete = next((length for length, states in enumerate(covers.growth) if states >= automaton.states), covered)
    horizon = min(max(complete, short.shape[1]) + JUDGED_SYMBOLS, covered)
    drawn = Paths(automaton, horizon, sink).through_moves(DRAWN_WORDS, rng)
    examples = _examples(covers.behaviour, drawn, short, sink)
    if examples.size < CONFIRMING_WORDS and not examples.exceptions(automaton):
        return True
    if not best.moves_fixed:  # such as a table by position: it has only listed what it saw
        return False
    shorter = [examples.up_to(length) for length in range(complete + CONFIRMING_SYMBOLS, horizon)]
    enough = [part for part in shorter if part.size >= CONFIRMING_WORDS]
    return any(part.explained_by(automaton) for part in (*enough, examples))


def _candidates(covers: Covers, max_states: int, budget: Budget) -> list[Cover]:
    """The covers at the last length of each size, thinned where they only keep growing, and each one healed."""
    growth = covers.growth
    lengths: list[int] = []
    for length, (states, after) in enumerate(zip(growth, [*growth[1:], math.inf])):
        if states == after or states > HEALED_FROM * max_states:
            continue
        stable = states == growth[length - 1]
        telling = len(lengths) < FIRST_CANDIDATES or stable or states >= CANDIDATE_GROWTH * growth[lengths[-1]]
        if telling or after > max_states >= states:
            moves = states * len(covers.behaviour.alphabet)
            if lengths and moves > FREE_MOVES and (moves * WORK_PER_MOVE > budget.work or budget.is_out_of_time()):
                break
            budget.spend(moves * WORK_PER_MOVE)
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
