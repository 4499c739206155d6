"""Finding the core: the small automaton that a model follows apart from its errors.

The input is a `Behaviour`, the model's label for every word up to some length. The candidates are its minimal cover
automata (*covers*: the fewest states that agree on all words up to a length) at several lengths. Each is also tried
hyper-minimised, that is, with states merged that differ on only finitely many words. The core is chosen by minimum
description length: the bits of the automaton plus those of its *exceptions*, the examples that it labels differently
from the model.

The examples are all short words, and words drawn evenly over each candidate's transitions. So a difference that recurs
is worth extra states, however rare it is among uniform words, and an isolated word stays an exception. Only live words
are used: those that have not entered the rejecting sink, whose label is the `sink` argument. A *move* is a transition,
and a *fit* is a core whose exceptions are few enough for it to be reported as what the model computes. A core's
*complete length* is the first length whose cover has as many states as the core.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from cachestate.automata.layered.behaviour import Behaviour
from cachestate.automata.layered.cover import Cover, Covers
from cachestate.automata.layered.rows import number_rows
from cachestate.automata.machine import Automaton
from cachestate.automata.paths import NO_LABEL, LabelledWords, PathSampler
from cachestate.util.arrays import BoolArray, IntArray, ints
from cachestate.util.budget import Budget, generator

SHORT_WORDS = 2048  # all words are examples up to the last length that has no more than this many
DRAWN_WORDS = 512  # examples that are drawn for each candidate
MAX_COVER_FACTOR = 4  # a cover with over this many times `max_states` is skipped; it would not shrink enough
FIRST_CANDIDATES = 12  # a later candidate must keep its size for two lengths in a row, or have grown enough
CANDIDATE_GROWTH = 1.5  # the factor over the previous candidate's states that counts as enough growth
FREE_MOVES = 10_000  # a cover with at most this many transitions is a candidate whatever the budget
WORK_PER_MOVE = 3e5  # the cost per transition, in multiplications, to build and hyper-minimise a cover in Python
STATE_BITS = 8  # charged per state on top of its transitions and label, so that one word is not worth a state
TOLERATED_EXCEPTIONS = 3  # a fit may always have this many, unless they are over a tenth of the examples
MAX_UNEXPLAINED = 0.1  # in a fit, the exceptions cost at most this fraction of the bits of the labels
CONFIRMING_WORDS = 256  # a fit may be judged on only the examples up to some length, if there are this many
CONFIRMING_SYMBOLS = 2  # that length must be at least this many symbols past the complete length
# If the best candidate is no fit, another is tried only if the covers have its number of states at this many lengths.
STABLE_LENGTHS = 5  # the covers of counters and bounded stacks gain a state at least every second length
HORIZON_SYMBOLS = 4  # a fit is tested up to this many symbols past the complete length or the short words


@dataclass(frozen=True)
class Examples:
    """Labelled prefixes on which candidates are scored."""

    labelled: LabelledWords  # `words`, and the `labels` [word, position + 1] of their prefixes as indices into `names`
    counted: BoolArray  # [word, position + 1] marks each distinct prefix once, unless a shorter one is in the sink

    @staticmethod
    def of(labelled: LabelledWords, sink: str | None, lengths: IntArray | None = None) -> "Examples":
        """Collect the distinct labelled prefixes. With `lengths` [word], symbols past that length are padding."""
        words, labels = labelled.words, labelled.labels
        counted = np.zeros(labels.shape, bool)
        counted[:1, 0] = True
        prefix = np.zeros(len(words), np.int32)  # [word] a number for each distinct prefix
        for position, symbols in enumerate(words.T, 1):
            # `number_rows` gives equal rows the same number, and also returns the first row with each number.
            prefix, first = number_rows(np.column_stack([prefix, symbols]))
            counted[first, position] = True if lengths is None else lengths[first] >= position
        if sink in labelled.names:
            counted[:, 1:] &= labels[:, :-1] != labelled.names.index(sink)
        return Examples(labelled, counted & (labels != NO_LABEL))

    def up_to(self, length: int) -> "Examples":
        """Return the examples of at most `length` symbols."""
        return replace(self, counted=self.counted & (np.arange(self.counted.shape[1]) <= length))

    @property
    def size(self) -> int:
        """The number of examples."""
        return int(self.counted.sum())

    def exceptions(self, automaton: Automaton) -> int:
        """Count the examples to which the automaton gives a different label."""
        return int((self.labelled.differing(automaton) & self.counted).sum())

    def agreement(self, automaton: Automaton) -> float:
        """Return the fraction of the examples that are not exceptions."""
        return 1 - self.exceptions(automaton) / max(self.size, 1)

    @property
    def information(self) -> float:
        """The bits needed to list the labels without an automaton: their number times their empirical entropy."""
        counts = np.bincount(self.labelled.labels[self.counted])
        return float(-sum(count * math.log2(count / self.size) for count in counts if count))

    def exception_bits(self, exceptions: int) -> float:
        """Return the bits needed to say which examples are exceptions, and what their labels are."""
        chosen = min(exceptions, self.size // 2)  # the binomial falls past half, so each further one costs a bit
        log_binomial = math.lgamma(self.size + 1) - math.lgamma(chosen + 1) - math.lgamma(self.size - chosen + 1)
        other_labels = max(len(self.labelled.names) - 1, 1)
        return log_binomial / math.log(2) + (exceptions - chosen) + exceptions * math.log2(other_labels)

    def description_bits(self, automaton: Automaton) -> float:
        """Return the description length in bits of the automaton and its exceptions."""
        move_bits = len(automaton.alphabet) * math.log2(automaton.states)
        state_bits = move_bits + math.log2(len(self.labelled.names)) + STATE_BITS
        return automaton.states * state_bits + self.exception_bits(self.exceptions(automaton))

    def explained_by(self, automaton: Automaton) -> bool:
        """Return whether the exceptions are very few, or cost only a small fraction of the labels' information."""
        exceptions = self.exceptions(automaton)
        are_few = exceptions <= min(TOLERATED_EXCEPTIONS, self.size // 10)
        return are_few or self.exception_bits(exceptions) <= MAX_UNEXPLAINED * self.information


@dataclass(frozen=True)
class Core:
    """The candidate with the shortest description, and whether it is a good fit."""

    cover: Cover
    fits: bool  # False if even the best candidate has too many exceptions, or only memorises the words
    candidates: list[tuple[Automaton, float]]  # each with its rate of agreement on the examples
    # Whether the candidate with the shortest description was no fit, so that a smaller one which is a fit was taken.
    is_fallback: bool = False


def find_core(covers: Covers, max_states: int, sink: str | None, seed: int, budget: Budget) -> Core:
    """Choose the core of a behaviour by minimum description length.

    Args:
        covers: The minimal cover automata of the behaviour.
        max_states: The most states that a candidate may have.
        sink: The label of the rejecting sink, if there is one.
        seed: Seeds the sampling of examples.
        budget: The compute that is left. Building candidates spends it, and large ones are dropped when it is short.
    """
    behaviour = covers.behaviour
    candidates = _candidates(covers, max_states, budget)
    short = _short_words(behaviour, sink)
    rng = generator(seed, "choosing the core")
    drawn = [  # `through_moves` spreads its words evenly over the transitions
        PathSampler(cover.automaton, behaviour.length, sink).through_moves(DRAWN_WORDS, rng) for cover in candidates
    ]
    examples = _examples(behaviour, np.concatenate(drawn), short, sink)
    best = min(candidates, key=lambda cover: (examples.description_bits(cover.automaton), cover.automaton.states))
    agreement = [(cover.automaton, examples.agreement(cover.automaton)) for cover in candidates]
    judging = generator(seed, "judging the core")
    if _fits(best, covers, short, sink, judging):
        return Core(best, True, agreement)
    # A model that breaks down past its training length errs so often there that memorising the errors saves bits.
    for cover in reversed(candidates):
        is_stable = covers.growth.count(cover.automaton.states) >= STABLE_LENGTHS
        is_trivial = len(set(cover.automaton.labels) - {None}) < 2  # the model may just not have shown its states yet
        if is_stable and not is_trivial and _fits(cover, covers, short, sink, judging):
            return Core(cover, True, agreement, is_fallback=True)
    return Core(best, False, agreement)


def _examples(behaviour: Behaviour, drawn: IntArray, short: IntArray, sink: str | None) -> Examples:
    """Label the sampled and the short words, and collect their prefixes."""
    lengths = ints([drawn.shape[1]] * len(drawn) + [short.shape[1]] * len(short))
    padded = np.pad(short, [(0, 0), (0, drawn.shape[1] - short.shape[1])])
    return Examples.of(behaviour.label_prefixes(np.concatenate([drawn, padded])), sink, lengths)


def _fits(best: Cover, covers: Covers, short: IntArray, sink: str | None, rng: np.random.Generator) -> bool:
    """Return whether the best candidate is a fit: `explained_by` holds on a fresh sample, up to some tested length.

    A trained model errs more as words grow. So the lengths that are tested depend on the automaton and the alphabet
    alone, or else a larger budget could make a fit fail the test.
    """
    automaton, covered = best.automaton, covers.behaviour.length
    complete_length = next(  # `growth` holds the number of states of each length's cover
        (length for length, states in enumerate(covers.growth) if states >= automaton.states), covered
    )
    horizon = min(max(complete_length, short.shape[1]) + HORIZON_SYMBOLS, covered)
    drawn = PathSampler(automaton, horizon, sink).through_moves(DRAWN_WORDS, rng)
    examples = _examples(covers.behaviour, drawn, short, sink)
    if examples.size < CONFIRMING_WORDS and not examples.exceptions(automaton):
        return True  # there are too few words for a further test, and the automaton labels them all correctly
    # If the words do not determine the transitions, the cover has only memorised them, as a lookup table would.
    if not best.moves_fixed:  # that is, another cover of this size has other transitions
        return False
    shorter = [examples.up_to(length) for length in range(complete_length + CONFIRMING_SYMBOLS, horizon)]
    enough = [part for part in shorter if part.size >= CONFIRMING_WORDS]
    return any(part.explained_by(automaton) for part in (*enough, examples))


def _candidates(covers: Covers, max_states: int, budget: Budget) -> list[Cover]:
    """Return the candidates in order of size: one cover for each number of states, and its hyper-minimised form.

    A size is a number of states, and its cover is that of the last length with that size. Where the size grows at every
    length, some sizes are skipped. Of covers with equal automata, one that is `unique` (the only cover of its size) is
    preferred.
    """
    growth = covers.growth
    lengths: list[int] = []
    for length, (states, next_states) in enumerate(zip(growth, [*growth[1:], math.inf])):
        if states == next_states or states > MAX_COVER_FACTOR * max_states:
            continue
        stable = states == growth[length - 1]
        is_informative = len(lengths) < FIRST_CANDIDATES or stable or states >= CANDIDATE_GROWTH * growth[lengths[-1]]
        if is_informative or next_states > max_states >= states:
            moves = states * len(covers.behaviour.alphabet)
            if lengths and moves > FREE_MOVES and (moves * WORK_PER_MOVE > budget.work or budget.is_out_of_time()):
                break
            budget.spend(moves * WORK_PER_MOVE)
            lengths.append(length)
    distinct: dict[Automaton, Cover] = {}
    originals = [covers.at(length) for length in lengths]
    for cover in originals + [replace(cover, automaton=hyper_minimise(cover.automaton)) for cover in originals]:
        if cover.automaton.states <= max_states and (cover.automaton not in distinct or cover.unique):
            distinct[cover.automaton] = cover
    return sorted(distinct.values(), key=lambda cover: cover.automaton.states)


def hyper_minimise(automaton: Automaton) -> Automaton:
    """Make an automaton smaller by merging almost-equivalent states, at the price of changing some words' labels.

    Two states are *almost equivalent* if every long enough word takes them to the same state. Each state is replaced by
    an almost-equivalent one that infinitely many words reach, if there is one, and preferably one with the same label.
    This recovers the core when the model errs on a short word, so that every cover with all of the core's states also
    has extra states for that error.

    Unlike in textbook hyper-minimisation, two states that infinitely many words reach are merged too if they are almost
    equivalent and have the same label. So infinitely many words may change their labels.
    """
    delta = ints(automaton.delta)
    # States whose successors are in the same classes are merged until nothing changes, which gives almost-equivalence.
    class_of, class_count = ints(range(automaton.states)), automaton.states + 1
    while class_of.max() + 1 < class_count:
        class_count, class_of = class_of.max() + 1, number_rows(class_of[delta]).number
    kernel = ints(range(automaton.states))  # shrinks to the states that infinitely many words reach
    while len(entered := np.unique(delta[kernel])) < len(kernel):
        kernel = entered
    replacement: dict[object, int] = {}  # the first kernel state for each class, and for each pair of class and label
    for state in reversed(kernel.tolist()):
        replacement[class_of[state]] = replacement[class_of[state], automaton.labels[state]] = state
    image = [
        replacement.get((class_of[state], label), replacement.get(class_of[state], state))
        for state, label in enumerate(automaton.labels)
    ]
    moves = [[image[target] for target in row] for row in automaton.delta]
    return Automaton(automaton.alphabet, moves, automaton.labels, image[automaton.start]).minimal()


def _short_words(behaviour: Behaviour, sink: str | None) -> IntArray:
    """Return all live words [word, position] of the greatest length at which there are at most `SHORT_WORDS`.

    Words of one symbol are returned however many they are.
    """
    symbols, dag = len(behaviour.alphabet), behaviour.dag  # the paths of this DAG from node 0 are the words
    dead = behaviour.names.index(sink) if sink in behaviour.names else -1
    words, node = np.zeros((1, 0), np.int32), np.zeros(1, np.int32)
    for _ in range(behaviour.length):
        # `dag.letter` and `dag.target` [node, symbol] give the label index and the node after one more symbol.
        live = (dag.letter[node].ravel() != dead).nonzero()[0]
        if not len(live) or (len(live) > SHORT_WORDS and words.shape[1]):
            break
        words, node = ints(np.column_stack([words[live // symbols], live % symbols])), dag.target[node].ravel()[live]
    return words
