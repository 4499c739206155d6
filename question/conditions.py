"""What an automaton demands of a model's logits, word by word.

If the logits meet the conditions of the state reached on every live word of up to `length` symbols, then model and
automaton give the same label to *every* word of up to `length` symbols, live or not.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cachestate.automata.moore import Moore
from cachestate.automata.viterbi import Moves
from cachestate.base.arrays import BoolArray, FloatArray, ints
from cachestate.question.question import Question
from cachestate.question.readout import Signed


@dataclass(frozen=True)
class Conditions:
    readout: Signed
    moves: Moves
    signs: FloatArray  # [state, output], as `Signed` has them; all 0 where nothing is demanded
    length: int  # at most the question's. One symbol more, and the automaton gives labels that no logits could.

    def margins(self, logits: Tensor, states: NDArray) -> Tensor:
        """[...] by how much logits [..., output] meet the conditions of states [...]; negative if they do not."""
        return self.readout.margins(logits, torch.from_numpy(self.signs[states]).to(logits))

    def inequalities(self, state: int) -> FloatArray:
        """[inequality, output] for a readout that is linear."""
        return self.readout.inequalities(self.signs[state])


def has_conditions(question: Question) -> bool:
    return isinstance(question.readout, Signed) and len(set(question.outputs)) == len(question.outputs)


def conditions_of(question: Question, automaton: Moore) -> Conditions:
    """For a question that `has_conditions`, and an automaton with the readout's own labels and the same alphabet."""
    readout = question.readout
    assert isinstance(readout, Signed)
    live = np.array([question.sink is None or label != question.sink for label in automaton.labels])
    moves = Moves(ints(automaton.delta), automaton.start, live)

    by_label = {label: readout.signs(label) for label in set(automaton.labels) if label is not None}
    signs = np.zeros((automaton.states, len(question.outputs)))
    possible = np.ones(automaton.states, bool)
    for state, label in enumerate(automaton.labels):
        if label is not None and (row := by_label[label]) is not None:
            signs[state] = row
        elif label is not None:
            possible[state] = not live[state]
    allows = question.allows([label or "" for label in automaton.labels])

    first_allows = allows[automaton.start]
    if not question.has_empty:
        first_allows = np.ones(len(question.alphabet), bool)
    elif automaton.labels[automaton.start] is None and question.sink is not None:
        # The automaton leaves the empty word open, but the model's label there still decides which symbols may come.
        first_allows = live[moves.delta[automaton.start]]
        columns = [question.outputs.index(symbol) for symbol in question.alphabet]
        signs[automaton.start, columns] = np.where(first_allows, 1, -1)

    if not live[automaton.start] or (question.has_empty and not possible[automaton.start]):
        return Conditions(readout, moves, signs, -1)
    return Conditions(readout, moves, signs, _possible_length(moves, possible, allows, first_allows, question.length))


def _possible_length(moves: Moves, possible: BoolArray, allows: BoolArray, first: BoolArray, length: int) -> int:
    """The length up to which every word ends in a `possible` state that is live just if its last symbol was allowed.

    `allows` [state, symbol] is what each label allows, and `first` [symbol] what is allowed at the start.
    A cover automaton may have any moves where no word in range goes, so those must not count against it.
    """
    seen = np.zeros(len(moves.delta), bool)
    targets, allowed = moves.delta[moves.start], first
    for reached in range(length):
        if (moves.live[targets] != allowed).any() or not possible[targets].all():
            return reached
        new = np.unique(targets[~seen[targets]])
        if not len(new):
            break
        seen[new] = True
        targets, allowed = moves.delta[new], allows[new]
    return length
