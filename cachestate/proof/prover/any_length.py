"""Find the shortest word whose margin is at most a target, or prove that there is none, by branch and bound.

A word's *margin* is how far the model's logits are from giving another label than the automaton's. A `Space` covers the
words of every length by sets called *regions*. It bounds a region's margins, tries one word as a counterexample, and
proposes an *axis* along which to split the region. The regions with the shortest words are taken first, so an
unfinished search has still proved every length below those of the regions that are left.

The splits are recorded, and a separate checker recomputes every bound from them. So it need not trust this search.
"""

from typing import Self

import numpy as np

from cachestate.proof.any_length.space import NO_SPLIT, Blocks, Findings, Space
from cachestate.util.arrays import FloatArray
from cachestate.util.budget import Budget

MAX_WAITING = 500_000  # the most open regions; they take a few hundred megabytes, and a larger search would not finish


class ShortestWordSearch:
    """One search, which can be continued with more budget.

    Attributes:
        space: The regions, with the model and the automaton.
        target: A word with a margin of at most this is sought.
        stop: No word of this length or longer is looked at. It falls to the length of each word that is found.
        word: The shortest word found with a margin of at most `target`, if any, as repeated blocks of symbols.
        word_margin: Its margin, or infinity.
    """

    def __init__(self, space: Space, target: float) -> None:
        self.space, self.target, self.stop = space, target, np.inf
        self.word: Blocks | None = None
        self.word_margin = np.inf
        self._waiting = space.roots()
        # [waiting region] its node's number in the tree of splits, and a lower bound on the length of its words
        self._nodes, self._lengths = np.arange(len(self._waiting)), space.shortest(self._waiting)
        self._node_count = len(self._nodes)
        self._splits: dict[int, tuple[int, range]] = {}  # the axis and the children of each node that is split
        self._leaves = [np.zeros((2, 0))]  # [2, proved leaf] its shortest length and its margin bound
        self._stuck = np.inf  # the shortest length of an unproved region that cannot be split
        # For each bit length of a word's length, the least margin of a word that was tried, and that word's length.
        self._least: dict[int, tuple[float, int]] = {}

    @property
    def length(self) -> float:
        """The length up to which every margin is proved to exceed the target. It may be infinite."""
        return float(self._lengths.min(initial=min(self.stop, self._stuck))) - 1

    @property
    def is_finished(self) -> bool:
        """Whether more budget would not raise `length`."""
        return self.length + 1 == min(self.stop, self._stuck)

    @property
    def margin(self) -> float:
        """A lower bound on the margins of the words up to `length`."""
        lengths, bounds = np.hstack(self._leaves)
        return float(bounds[lengths <= self.length].min(initial=np.inf))

    @property
    def least_margins(self) -> dict[int, float]:
        """A map from length to margin, for the lowest-margin word that was tried in each range [2^k, 2^(k + 1))."""
        return {length: margin for margin, length in self._least.values()}

    def run(self, longest: float, budget: Budget) -> Self:
        """Search the words of up to `longest` symbols, and return this search.

        It ends when it is finished, when the budget is spent, or when more than `MAX_WAITING` regions are open. A later
        call may lower `longest`, but cannot raise it.
        """
        space, self.stop = self.space, min(self.stop, longest + 1)
        with budget.bar("bounding long words", 0, "region") as bar:
            while not (self.is_finished or budget.is_spent() or len(self._nodes) > MAX_WAITING):
                wanted = np.flatnonzero(self._lengths < min(self.stop, self._stuck))
                # Among regions with equally short words the newest go first (depth first), which keeps few waiting.
                order = wanted[np.lexsort((-self._nodes[wanted], self._lengths[wanted]))]
                # `space.noise` is the number of generators in a region's zonotope, which sets the size of a batch.
                taken, left = np.split(order, [space.model.batch_size(space.noise)])
                findings = space.examine(self._waiting[taken], self.target, self.stop)
                self._replace(taken, left, self._record(findings, self._lengths[taken]))
                budget.spend(findings.work)  # the batch's cost, in units of about one multiplication
                bar.update(len(taken))
        return self

    def _replace(self, taken: np.ndarray, left: np.ndarray, axes: np.ndarray) -> None:
        """Keep the waiting regions at the indices `left`, and replace those at `taken` by their children.

        `axes` [taken] says how to split each. A region with `NO_SPLIT` has no children, and is dropped.
        """
        parents, axes, first = taken[axes != NO_SPLIT], axes[axes != NO_SPLIT], self._node_count
        children, counts = self.space.children(self._waiting[parents], axes)
        for node, axis, count in zip(self._nodes[parents].tolist(), axes.tolist(), counts.tolist()):
            self._splits[node] = axis, range(self._node_count, self._node_count + count)
            self._node_count += count
        self._waiting = children.joined([self._waiting[left], children])
        self._nodes = np.concatenate([self._nodes[left], np.arange(first, self._node_count)])
        self._lengths = np.concatenate([self._lengths[left], self.space.shortest(children)])

    def splits(self) -> list[int]:
        """Return each node's axis, or `NO_SPLIT` for a leaf, in breadth-first order."""
        nodes, axes = [*range(len(self.space.roots()))], []
        for node in nodes:
            axis, children = self._splits.get(node, (NO_SPLIT, range(0)))
            axes.append(axis)
            nodes += children
        return axes

    def _record(self, findings: Findings, shortest: FloatArray) -> np.ndarray:
        """Record a batch's tried words and proved regions, and return the axis that splits each region, or `NO_SPLIT`.

        `findings` has for each region a `lower` bound on its margins, and the margin and length of the word that was
        tried. `shortest` [region] is a lower bound on the length of its words.
        """
        margins, lengths, is_tried = findings.margins, findings.lengths, np.isfinite(findings.margins)
        for margin, length in zip(margins[is_tried].tolist(), map(int, lengths[is_tried])):
            self._least[length.bit_length()] = min((margin, length), self._least.get(length.bit_length(), (np.inf, 0)))
        if len(found := np.flatnonzero((margins <= self.target) & (lengths < self.stop))):
            row = int(found[np.lexsort((margins[found], lengths[found]))[0]])
            self.stop, self.word, self.word_margin = lengths[row], findings.word(row), margins[row]
        is_proved = findings.lower > max(self.target, 0)  # a bound is valid only if it is positive
        self._leaves.append(np.array([shortest[is_proved], findings.lower[is_proved]]))
        is_open = ~is_proved & (shortest < self.stop)
        self._stuck = shortest[is_open & (findings.axes == NO_SPLIT)].min(initial=self._stuck)
        return np.where(is_open, findings.axes, NO_SPLIT)
