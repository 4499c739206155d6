"""Minimal cover automata: the fewest states that agree with a `Behaviour` on every word up to a length.

The behaviour holds a model's label (its output) for every such word, as a DAG with one layer of nodes for each
position. Layer t starts at node `dag.first[t]`. The transitions, or *moves*, go to `dag.target` [node, symbol], and
each writes the label `dag.letter` [node, symbol]. The empty word's label is `behaviour.empty`, or None if it has none.
Labels are indices into `behaviour.names`.

The method follows Koerner's algorithm. Nodes are numbered layer by layer, and a node's *gap* is the least k such that
continuations of at most k symbols distinguish it from all earlier nodes. The node is a state of the cover at length L
if its layer plus its gap is at most L. So one pass, in O(length * nodes), gives the cover and its size at every length.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cachestate.automata.layered.behaviour import Behaviour
from cachestate.automata.layered.rows import cleared, intern, number_rows, slots_for
from cachestate.automata.machine import Automaton
from cachestate.util.arrays import IntArray, ints
from cachestate.util.jit import in_place  # compiles with numba

INFINITE_GAP = 1 << 29  # the gap of a node that agrees with some earlier node on all its stored continuations


@dataclass(frozen=True)
class Cover:
    """A minimal cover automaton, and whether the words up to its length determine it."""

    automaton: Automaton
    moves_fixed: bool  # whether every cover of this size has the same transitions
    start_fixed: bool = True  # whether they all label the start state alike, as they do if the empty word has a label

    @property
    def unique(self) -> bool:
        """Whether this is the only cover automaton of its size."""
        return self.moves_fixed and self.start_fixed


class Covers:
    """The minimal cover automata of one behaviour, at every length.

    The DAG has its labels on transitions. Here its nodes are split so that each has one label, as in a Moore machine.

    Attributes:
        behaviour: The label of every word up to a length.
        label: Each node's label index [node], or -1 for an empty word that has none.
        layer: Each node's layer [node].
        child: The transitions [node, symbol] of the nodes before the last layer.
        gap: Each node's gap [node].
        similar: For each node v, the first node that agrees with v on all continuations shorter than v's gap.
        needed_from: The length [node] from which the node is a state of the cover.
    """

    def __init__(self, behaviour: Behaviour) -> None:
        self.behaviour, dag = behaviour, behaviour.dag
        # Each distinct pair of a target and a label becomes a node. `moves` holds the first transition with each pair.
        # `number` says which pair each transition has.
        number, moves = number_rows(np.column_stack([dag.target.ravel(), dag.letter.ravel()]))
        node = np.concatenate([[0], dag.target.ravel()[moves]])  # the DAG's node that each new node is a copy of
        self.label = ints(np.append(-1 if behaviour.empty is None else behaviour.empty, dag.letter.ravel()[moves]))
        self.layer = np.searchsorted(dag.first, node, "right") - 1
        self.child = ints(1 + number.reshape(dag.target.shape)[node[self.layer < dag.length]])
        ends = ints(np.searchsorted(self.layer, np.arange(dag.length + 1), "right"))
        self.gap, self.similar = _gaps(ends, self.child, self.label)
        self.needed_from = self.layer + self.gap
        self._cache: dict[int, Cover] = {}

    @cached_property
    def growth(self) -> list[int]:
        """The number of states of the minimal cover at each length, from 0 on."""
        lengths = range(self.behaviour.length + 1)
        counts = np.bincount(self.needed_from[self.gap < INFINITE_GAP], minlength=len(lengths)).cumsum().tolist()
        if self.behaviour.empty is None:
            return [count - bool(self._start_labels(length)) for length, count in zip(lengths, counts)]
        return counts

    def at(self, length: int) -> Cover:
        """Return the minimal cover automaton of the words of at most `length` symbols."""
        if length not in self._cache:
            self._cache[length] = self._cover(length)
        return self._cache[length]

    def _cover(self, length: int) -> Cover:
        """Build a cover. If the empty word has no label, choose one for it, so as to save a state if possible."""
        if self.behaviour.empty is None:
            options = self._start_labels(length)
            completed = replace(self.behaviour.truncated(length), empty=min(options, default=0))
            cover = Covers(completed).at(length)
            return replace(cover, start_fixed=len(options or self.behaviour.names) == 1)
        states = (self.needed_from <= length).nonzero()[0]
        expanded = states[self.layer[states] < length]  # the states whose transitions some word takes
        depth = (length - 1 - self.layer[expanded])[:, None]  # the number of symbols left after such a transition
        target = self._first_similar(self.child[expanded], depth)
        delta = np.repeat(np.arange(len(states))[:, None], self.child.shape[1], 1)  # last-layer states loop
        delta[: len(expanded)] = np.searchsorted(states, target)
        # Some later state agrees with a node on all continuations shorter than `rival_gap` [node]. So a transition to
        # the node with fewer symbols left could go to that state instead, and the cover is then not unique.
        rival_gap = np.zeros(len(self.label), int)
        np.maximum.at(rival_gap, self.similar[states], self.gap[states])
        fixed = len(states) == 1 or (len(expanded) == len(states) and not (rival_gap[target] > depth).any())
        labels = [self.behaviour.names[label] for label in self.label[states]]
        return Cover(Automaton(self.behaviour.alphabet, delta.tolist(), labels).canonical(), fixed)

    def _first_similar(self, nodes: IntArray, depth: np.ndarray) -> IntArray:
        """Return for each of `nodes` the first node that agrees with it on continuations of up to `depth` symbols."""
        while (has_earlier := self.gap[nodes] > depth).any():
            nodes = np.where(has_earlier, self.similar[nodes], nodes)
        return nodes

    def _start_labels(self, length: int) -> set[int]:
        """Return the labels that, if given to the unlabelled start state, would let it merge with another state."""
        states = (self.needed_from <= length).nonzero()[0][1:]
        expanded = states[self.layer[states] < length]
        depth = (length - 1 - self.layer[expanded])[:, None]
        start = np.repeat(self.child[:1], len(expanded), 0)
        alike = (self._first_similar(self.child[expanded], depth) == self._first_similar(start, depth)).all(1)
        return {*self.label[expanded[alike]].tolist(), *self.label[states[len(expanded) :]].tolist()}


def _gaps(ends: IntArray, child: IntArray, label: IntArray) -> tuple[IntArray, IntArray]:
    """Return `Covers.gap` and `Covers.similar`. `ends` [layer] is the index after each layer's last node."""
    gap, similar = np.full(len(label), INFINITE_GAP, np.int32), np.zeros(len(label), np.int32)
    first, rows = np.zeros(len(label), np.int32), np.zeros((len(label), child.shape[1] + 1), np.int32)
    _fill_gaps(ends, child, label, slots_for(len(label)), first, rows, gap, similar)
    return gap, similar


@in_place
def _fill_gaps(
    ends: IntArray, child: IntArray, label: IntArray,
    slots: IntArray, first: IntArray, rows: IntArray, gap: IntArray, similar: IntArray,
) -> None:  # fmt: skip
    """Fill `gap` and `similar` by Moore's partition refinement, one round for each continuation length.

    After the round `depth`, `first[v]` is the first node that agrees with node v on all continuations of up to `depth`
    symbols. A round visits only the layers that have `depth` symbols left. `slots` and `rows` are scratch space for a
    hash table and its keys: `cleared` empties the table, and `intern` returns the first node with an equal key.
    """
    for depth in range(len(ends)):
        end = np.int64(ends[len(ends) - 1 - depth])
        mask = cleared(slots, end)  # the table's size minus 1
        has_changed = not depth
        for node in range(end):
            rows[node, 0] = label[node]
            for symbol in range(child.shape[1] if depth else 0):
                # A child comes after its parent, so its `first` is still that of the previous round.
                rows[node, symbol + 1] = first[child[node, symbol]]
            match = intern(slots, mask, rows, node)
            has_changed |= match != first[node]
            first[node] = match
            if match != node:
                similar[node] = match
            elif gap[node] == INFINITE_GAP:
                gap[node] = depth
        if not has_changed:  # longer continuations would distinguish no more nodes
            return
