"""The conditions that a model's logits must meet in order to agree with an automaton.

The *task* says how the model is read: which *outputs* (entries of the logit vector) count, and by which rule, the
*readout*, they become a label. A `Signed` readout can turn each state's label back into inequalities on the logits. The
*margin* is the amount by which the tightest inequality holds. A *move* is a transition of the automaton.

If labels say which symbols may come next, any other symbol leads to a rejecting *sink*. A word is *live* if it has not
entered the sink. Suppose that on every live word of up to `length` symbols, the logits meet the conditions of the state
that the word reaches. Then model and automaton agree on all words of up to that length that the automaton labels, live
or not.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cachestate.automata.moore import Moore
from cachestate.automata.paths import live_states
from cachestate.automata.viterbi import Moves
from cachestate.tasks.readout import NEAR_TIE, Signed
from cachestate.tasks.task import Task
from cachestate.util.arrays import BoolArray, FloatArray, ints


@dataclass(frozen=True)
class Conditions:
    """The inequalities on the logits for each state of an automaton, with the automaton's transitions."""

    readout: Signed
    moves: Moves  # the transitions `delta`, the `start` state, and which states are `live`
    signs: FloatArray  # [state, output] +1 where the output must be high, -1 where low, and 0 where it is free
    # The word length, at most the task's maximum, up to which some model could agree with the automaton: each label is
    # one that logits can give, and exactly the symbols that it forbids lead to the sink. It may be -1.
    length: int
    # A proof of agreement must show a margin above this, which is one number or an array [length]. The default is the
    # change in a margin that float32 rounding could plausibly cause.
    least_margin: float | FloatArray = NEAR_TIE

    def targets(self, lengths: NDArray | int) -> FloatArray:
        """Return the margin that a proof must exceed at each of those lengths."""
        least = np.asarray(self.least_margin)
        return least[lengths] if least.ndim else np.full(np.shape(lengths), least)

    def margins(self, logits: Tensor, states: NDArray) -> Tensor:
        """Return by how much logits [..., output] meet the conditions of states [...]; negative where they do not."""
        return self.readout.margins(logits, torch.from_numpy(self.signs[states]).to(logits))

    def inequalities(self, state: int) -> FloatArray:
        """Return rows [inequality, output] whose product with the logits must be positive.

        The readout must compare logits, and not probabilities with a threshold, which is not linear.
        """
        return self.readout.inequalities(self.signs[state])


def has_conditions(task: Task) -> bool:
    """Return whether the task's labels can be stated as inequalities on the logits of distinct outputs."""
    return isinstance(task.readout, Signed) and len(set(task.outputs)) == len(task.outputs)


def conditions_of(task: Task, automaton: Moore) -> Conditions:
    """Derive the conditions of an automaton that has the task's alphabet, and labels as the readout gives them.

    The task must satisfy `has_conditions`.
    """
    readout = task.readout
    assert isinstance(readout, Signed)
    # `task.sink` is the sink's label, or None if labels forbid no symbols.
    is_sink = np.array([label is not None and label == task.sink for label in automaton.labels])
    is_undefined = ~live_states(automaton, None)  # [state] whether neither it nor any later state has a label
    moves = Moves(ints(automaton.delta), automaton.start, ~is_sink & ~is_undefined)

    # `readout.signs` gives None for a label that no logits produce.
    by_label = {label: readout.signs(label) for label in set(automaton.labels) if label is not None}
    signs = np.zeros((automaton.states, len(task.outputs)))
    possible = np.ones(automaton.states, bool)  # [state] whether a model could give its label
    for state, label in enumerate(automaton.labels):
        if label is not None and (row := by_label[label]) is not None:
            signs[state] = row
        elif label is not None:
            possible[state] = is_sink[state]  # the sink's label needs no logits

    allows = task.allows([label or "" for label in automaton.labels])  # [state, symbol] whether it may come next
    if task.sink is not None:
        # Nothing is expected of a state without a label, but the model's label there still decides what may come next.
        columns = [task.outputs.index(symbol) for symbol in task.alphabet]
        for state in (state for state, label in enumerate(automaton.labels) if label is None):
            allows[state] = ~is_sink[moves.delta[state]]
            signs[state, columns] = np.where(allows[state], 1, -1) * ~is_undefined[moves.delta[state]]

    # [state, symbol] whether the move enters the sink exactly if the state's label forbids the symbol
    obeys_label = (allows != is_sink[moves.delta]) | is_undefined[moves.delta]
    # If the model gives the empty word no label (not `has_empty_word`), nothing can forbid the first symbol.
    first = obeys_label[automaton.start] if task.has_empty_word else ~is_sink[moves.delta[automaton.start]]
    if not moves.live[automaton.start] or (task.has_empty_word and not possible[automaton.start]):
        return Conditions(readout, moves, signs, -1)
    return Conditions(readout, moves, signs, _possible_length(moves, possible, obeys_label, first, task.max_length))


def _possible_length(moves: Moves, possible: BoolArray, obeys_label: BoolArray, first: BoolArray, length: int) -> int:
    """Return the length up to which every word ends in a `possible` state, by a move marked in `obeys_label`.

    `first` [symbol] replaces `obeys_label` [state, symbol] for the first move. Only moves that words of up to `length`
    symbols take are examined, since an automaton that was fitted to those words may be arbitrary elsewhere.
    """
    seen = np.zeros(len(moves.delta), bool)
    targets, is_consistent = moves.delta[moves.start], first
    for reached in range(length):
        if not is_consistent.all() or not possible[targets].all():
            return reached
        new = np.unique(targets[~seen[targets]])
        if not len(new):
            break
        seen[new] = True
        targets, is_consistent = moves.delta[new], obeys_label[new]
    return length
