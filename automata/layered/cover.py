"""Minimal cover automata: the fewest states that agree with a behaviour on every word up to a length.

After Koerner's algorithm. For each node we find how long a continuation must be to tell it from all earlier
nodes. It is a state at length L if its level plus that is at most L, so one pass, in O(length * nodes),
gives the cover and its size at every length.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cachestate.automata.layered.behaviour import Behaviour
from cachestate.automata.layered.rows import cleared, intern, number_rows, slots_for
from cachestate.automata.machine import Automaton
from cachestate.util.arrays import IntArray, ints
from cachestate.util.jit import in_place

NEVER = 1 << 29


@dataclass(frozen=True)
class Cover:
    automaton: Automaton
    moves_fixed: bool  # the range leaves no choice of moves, in an automaton of this size
    start_fixed: bool = True  # nor of the start's label; that can be free only if the empty word has none

    @property
    def unique(self) -> bool:
        return self.moves_fixed and self.start_fixed


class Covers:
    """The covers of one behaviour. Its nodes here carry their own label, as a Moore machine's states do."""

    def __init__(self, behaviour: Behaviour) -> None:
        self.behaviour, levels = behaviour, behaviour.levels
        number, moves = number_rows(np.column_stack([levels.target.ravel(), levels.letter.ravel()]))
        node = np.concatenate([[0], levels.target.ravel()[moves]])
        self.label = ints(np.append(-1 if behaviour.empty is None else behaviour.empty, levels.letter.ravel()[moves]))
        self.level = np.searchsorted(levels.first, node, "right") - 1
        self.child = ints(1 + number.reshape(levels.target.shape)[node[self.level < levels.length]])
        ends = ints(np.searchsorted(self.level, np.arange(levels.length + 1), "right"))
        self.apart, self.like = _gaps(ends, self.child, self.label)
        self.needed_from = self.level + self.apart
        self._made: dict[int, Cover] = {}

    @cached_property
    def growth(self) -> list[int]:
        """The number of states needed at each length."""
        lengths = range(self.behaviour.length + 1)
        counts = np.bincount(self.needed_from[self.apart < NEVER], minlength=len(lengths)).cumsum().tolist()
        if self.behaviour.empty is None:
            return [count - bool(self._start_labels(length)) for length, count in zip(lengths, counts)]
        return counts

    def at(self, length: int) -> Cover:
        if length not in self._made:
            self._made[length] = self._cover(length)
        return self._made[length]

    def _cover(self, length: int) -> Cover:
        if self.behaviour.empty is None:
            options = self._start_labels(length)
            closed = replace(self.behaviour.truncated(length), empty=min(options, default=0))
            cover = Covers(closed).at(length)
            return replace(cover, start_fixed=len(options or self.behaviour.names) == 1)
        states = (self.needed_from <= length).nonzero()[0]
        moving = states[self.level[states] < length]
        room = (length - 1 - self.level[moving])[:, None]
        target = self._first_like(self.child[moving], room)
        delta = np.repeat(np.arange(len(states))[:, None], self.child.shape[1], 1)  # no word in range leaves the rest
        delta[: len(moving)] = np.searchsorted(states, target)
        rival = np.zeros(len(self.label), int)  # a later state looks like this one on anything shorter
        np.maximum.at(rival, self.like[states], self.apart[states])
        fixed = len(states) == 1 or (len(moving) == len(states) and not (rival[target] > room).any())
        labels = [self.behaviour.names[label] for label in self.label[states]]
        return Cover(Automaton(self.behaviour.alphabet, delta.tolist(), labels).canonical(), fixed)

    def _first_like(self, nodes: IntArray, room: np.ndarray) -> IntArray:
        """The first node that no continuation of up to `room` symbols tells from each of `nodes`."""
        while (moving := self.apart[nodes] > room).any():
            nodes = np.where(moving, self.like[nodes], nodes)
        return nodes

    def _start_labels(self, length: int) -> set[int]:
        """The labels that would let an unlabelled start stand in for another state."""
        states = (self.needed_from <= length).nonzero()[0][1:]
        moving = states[self.level[states] < length]
        room = (length - 1 - self.level[moving])[:, None]
        start = np.repeat(self.child[:1], len(moving), 0)
        alike = (self._first_like(self.child[moving], room) == self._first_like(start, room)).all(1)
        return {*self.label[moving[alike]].tolist(), *self.label[states[len(moving) :]].tolist()}


def _gaps(ends: IntArray, child: IntArray, label: IntArray) -> tuple[IntArray, IntArray]:
    """For each node: the least room that tells it from all earlier ones, and the first like it with less room."""
    apart, like = np.full(len(label), NEVER, np.int32), np.zeros(len(label), np.int32)
    first, rows = np.zeros(len(label), np.int32), np.zeros((len(label), child.shape[1] + 1), np.int32)
    _fill_gaps(ends, child, label, slots_for(len(label)), first, rows, apart, like)
    return apart, like


@in_place
def _fill_gaps(
    ends: IntArray, child: IntArray, label: IntArray,
    slots: IntArray, first: IntArray, rows: IntArray, apart: IntArray, like: IntArray,
) -> None:  # fmt: skip
    """With each room, `first` is for each node the first that no continuation within that room tells from it."""
    for room in range(len(ends)):
        end = np.int64(ends[len(ends) - 1 - room])
        mask = cleared(slots, end)
        has_changed = not room
        for node in range(end):
            rows[node, 0] = label[node]
            for symbol in range(child.shape[1] if room else 0):
                rows[node, symbol + 1] = first[child[node, symbol]]  # children come later, so are not yet renewed
            found = intern(slots, mask, rows, node)
            has_changed |= found != first[node]
            first[node] = found
            if found != node:
                like[node] = found
            elif apart[node] == NEVER:
                apart[node] = room
        if not has_changed:  # then more room tells no more nodes apart
            return
