"""The repair operator of the evolutionary search: it replaces each symbol that the specification does not allow.

The search for counterexamples mutates words at random. The *specification* is the machine that says which label the
model should give each word. It does not allow a symbol that leads to its rejecting sink, and every other state is
*live*. An `AutomatonSpec` has explicit tables, its `Moves`: the transitions `delta` [state, symbol] and the mask `live`
[state]. Any other specification can only be run, one symbol at a time.
"""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.spec import Spec
from cachestate.automata.tabulation import AutomatonSpec
from cachestate.automata.viterbi import Moves
from cachestate.automata.words import random_walks
from cachestate.tasks.task import Task
from cachestate.util.arrays import FloatArray, ints
from cachestate.verification.comparators import Comparator, user_comparator_for
from cachestate.verification.search.mutation import Mutator

REPLACEMENTS = 8  # how many random replacements are drawn beforehand for each transition into the sink


class Repaired(NamedTuple):
    """Allowed words, and what the specification expects after each of their prefixes."""

    words: Tensor  # [word, position]
    states: Tensor  # [word, length + 1] the state after each prefix, as a number
    label_indices: Tensor  # [word, length + 1] into the comparator's labels
    comparator: Comparator  # compares a model's logits with those labels


class Repair(Protocol):
    """Replaces each symbol that the specification does not allow by a random allowed one."""

    def __call__(self, words: Tensor) -> Repaired:
        """Repair a batch of words [word, position]."""


def repair_for(task: Task, spec: Spec, mutator: Mutator, rng: np.random.Generator) -> Repair:
    """Return the faster repair by table lookups for an `AutomatonSpec`, and else one that runs the specification.

    `task` says how logits become labels, for the comparator. `mutator` gives the device, and random numbers on it.
    """
    if isinstance(spec, AutomatonSpec):
        return _TableRepair(task, spec, mutator, rng)

    def repair(words: Tensor) -> Repaired:
        given = words.cpu().numpy()

        def weights(states: np.ndarray, position: int) -> FloatArray:
            """Weigh the next symbols [word, symbol]: only the given one if it is allowed, and else all allowed ones."""
            allowed, is_given = spec.allowed(states), given[:, position, None] == np.arange(len(spec.alphabet))
            return 1.0 * np.where((allowed & is_given).any(1, keepdims=True), is_given, allowed)

        repaired = random_walks(spec.start_states(len(given)), spec.step, weights, given.shape[1], rng)
        trace = spec.trace(repaired)  # the state and the label after every prefix
        arrays = (torch.from_numpy(array).to(words) for array in (repaired, trace.states, trace.label_indices))
        return Repaired(next(arrays), next(arrays), next(arrays), user_comparator_for(task, trace.labels, words.device))

    return repair


class _TableRepair:
    """Repairs words by table lookups, on the device that holds the words.

    The table `symbols` [state, column] has `copies` columns for each symbol. They hold that symbol in a state that
    allows it, and elsewhere each holds a random replacement. `delta` has the next state for each of those entries. So
    repairing a word is choosing one of the symbol's columns at each position.
    """

    def __init__(self, task: Task, spec: AutomatonSpec, mutator: Mutator, rng: np.random.Generator) -> None:
        moves, self.mutator = spec.moves, mutator
        self.copies = 1 if moves.live.all() else REPLACEMENTS
        symbols = np.hstack([_replacements(moves, rng) for _ in range(self.copies)])  # [state, column]
        self.moves = Moves(ints(np.take_along_axis(moves.delta, symbols, 1)), moves.start, moves.live)
        self.symbols, self.delta = (
            torch.from_numpy(table).to(mutator.device, torch.int64) for table in (symbols, self.moves.delta)
        )
        self.comparator = user_comparator_for(task, spec.automaton.labels, mutator.device)

    def __call__(self, words: Tensor) -> Repaired:
        if self.copies == 1:
            states = self._states_along(words)
        else:
            # `mutator.symbols` is the size of the alphabet, and `below` draws uniform integers under a bound.
            columns = words + self.mutator.symbols * self.mutator.below(self.copies, *words.shape)
            states = self._states_along(columns)
            words = self.symbols.take(states[:, :-1] * self.symbols.shape[1] + columns)
        return Repaired(words, states, states, self.comparator)  # the comparator has one label for each state

    def _states_along(self, columns: Tensor) -> Tensor:
        """Return the state [word, length + 1] after each prefix, given the chosen columns [word, position]."""
        if columns.is_cpu:
            return torch.from_numpy(self.moves.states_along(columns.numpy())).long()
        states = [columns.new_full((len(columns),), self.moves.start)]
        for column in columns.T:
            states.append(self.delta[states[-1], column])
        return torch.stack(states, 1)


def _replacements(moves: Moves, rng: np.random.Generator) -> np.ndarray:
    """Return [state, symbol] the symbol itself if it is allowed, and else a random allowed one, if there is any."""
    is_allowed = moves.live[moves.delta]
    allowed_first = np.argsort(~is_allowed, axis=1, kind="stable")
    chosen = (rng.random(is_allowed.shape) * is_allowed.sum(1, keepdims=True)).astype(int)
    return np.where(is_allowed, np.arange(is_allowed.shape[1]), np.take_along_axis(allowed_first, chosen, 1))
