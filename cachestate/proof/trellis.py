"""The trellis: a layered DAG whose paths are the token sequences on which a proof must bound the model.

The proof shows that a transformer agrees with an automaton, whose transitions are `moves`. A word is *live* if it has
not entered that automaton's rejecting sink. The *task* writes a word as a token sequence: a fixed prompt, one token for
each symbol, and a fixed suffix.

Each edge puts one token at one position, and is labelled with a *letter*: the index of a symbol, or one extra value
that stands for any token of the prompt or the suffix. Each vertex records the last `window - 1` letters and a *stage*,
which combines the automaton's state with the number of suffix tokens read so far.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cachestate.automata.viterbi import Moves
from cachestate.tasks.task import Task
from cachestate.util.arrays import BoolArray, FloatArray
from cachestate.util.jit import in_place

MAX_EDGES = 1_000_000  # each subproblem of a proof holds a flag per edge, and its bounds take many passes over them
MAX_CODE = 2**62  # a vertex's stage and recent letters are packed into one int64


class TooLarge(Exception):
    """The trellis would exceed `MAX_EDGES` or `MAX_CODE`."""


@dataclass(frozen=True)
class Edges:
    """A list of edges, sorted by position. Each field is an array [edge]."""

    position: np.ndarray
    source: np.ndarray  # vertex
    target: np.ndarray
    token: np.ndarray
    letter: np.ndarray

    def __len__(self) -> int:
        return len(self.position)

    def __getitem__(self, chosen: np.ndarray | slice) -> Edges:
        return Edges(*(column[chosen] for column in vars(self).values()))

    def __add__(self, later: Edges) -> Edges:
        return Edges(*map(np.concatenate, zip(vars(self).values(), vars(later).values())))

    def before(self, position: int) -> int:
        """Return the number of edges at earlier positions."""
        return int(np.searchsorted(self.position, position))


@dataclass(frozen=True)
class Trellis:
    """The edges and vertices of the DAG. Vertices are numbered layer by layer, and vertex 0 is the start."""

    edges: Edges
    stage: np.ndarray  # [vertex] state + number of states * suffix tokens read
    recent: np.ndarray  # [vertex] its last letters, as digits in base `letters`, with the latest lowest
    first: np.ndarray  # [layer + 1] each layer's first vertex, then the total. Position p leads from layer p to p + 1.
    component: np.ndarray  # [stage] the number of its state's strongly connected component in the automaton
    letters: int  # the number of letters
    stages: int  # the number of stages
    window: int  # how many recent letters an edge determines, including its own

    @staticmethod
    def of(task: Task, moves: Moves, length: int, window: int = 1) -> Trellis:
        """Build the trellis of the live words of 1 to `length` symbols, or raise `TooLarge`."""
        states, letters = len(moves.delta), len(task.tokens.symbols) + 1
        contexts, stages = letters ** (window - 1), states * (len(task.tokens.suffix) + 1)
        if contexts * letters * stages > MAX_CODE:
            raise TooLarge
        # A vertex's code is stage * contexts + recent, where `contexts` counts the possible values of `recent`.
        codes, first, layers = [np.array([moves.start * contexts])], [0], []
        for position in range(task.encoding.token_count(length)):
            stage, recent = np.divmod(codes[-1], contexts)
            source, letter, token, next_stage = _steps(task, moves, stage, position - len(task.tokens.prompt), length)
            reached, target = np.unique(
                next_stage * contexts + (recent[source] * letters + letter) % contexts, return_inverse=True
            )
            first.append(first[-1] + len(stage))
            layers.append((np.full(len(source), position), first[-2] + source, first[-1] + target, token, letter))
            codes.append(reached)
            if first[-1] * letters > MAX_EDGES:
                raise TooLarge
        edges = Edges(*(np.concatenate(column).astype(np.int64) for column in zip(*layers)))
        stage, recent = np.divmod(np.concatenate(codes), contexts)
        component = np.resize(moves.components(), stages)
        return Trellis(edges, stage, recent, np.array([*first, len(stage)]), component, letters, stages, window)

    @property
    def positions(self) -> int:
        """The number of tokens on the longest sequence."""
        return len(self.first) - 2

    def with_edges(self, edges: Edges) -> Trellis:
        """Return a trellis with the same vertices and other edges."""
        return replace(self, edges=edges)

    def arrivals(self, stage: int) -> BoolArray:
        """Return which edges [edge] enter the strongly connected component of that stage.

        A path that has left a component cannot return, so no path has two of these edges.
        """
        is_inside = self.component[self.stage] == self.component[stage]
        return is_inside[self.edges.target] & ~is_inside[self.edges.source]

    def transitions(self) -> np.ndarray:
        """Return the number [edge] of the automaton's transition that each edge takes, as stage * letters + letter."""
        return self.stage[self.edges.source] * self.letters + self.edges.letter

    def matching(self, other: Trellis, edges: Edges) -> np.ndarray:
        """Return the edges [edge] that take the same steps as these `edges` of another trellis of the same words.

        This trellis must have a window of 1, so that a position and a transition determine an edge.
        """
        steps = self.stages * self.letters
        ours = self.edges.position * steps + self.transitions()
        theirs = edges.position * steps + other.with_edges(edges).transitions()
        order = np.argsort(ours)
        return order[np.searchsorted(ours, theirs, sorter=order)]

    def allowed_before(self, edges: Edges) -> BoolArray:
        """Return which letters [edge, position, letter] may precede each edge, given those that its source records."""
        allowed = np.ones((len(edges), self.positions, self.letters), bool)
        for back in range(1, self.window):
            rows = np.flatnonzero(edges.position >= back)
            letter = self.recent[edges.source[rows]] // self.letters ** (back - 1) % self.letters
            allowed[rows, edges.position[rows] - back] = np.arange(self.letters) == letter[:, None]
        return allowed

    def usable(
        self, position: np.ndarray, stages: BoolArray, allowed: BoolArray, may_use: BoolArray | None = None
    ) -> tuple[BoolArray, FloatArray]:
        """Find the paths from the start that meet some constraints. Each row of the batch has its own constraints.

        Args:
            position: [row] The paths cover the positions before this one.
            stages: [row, stage] The stages in which they may end.
            allowed: [row, position, letter] The letters that they may use.
            may_use: [row, edge] The edges that they may use. By default they may use all.

        Returns:
            A mask [row, edge] of the edges that lie on such a path, and the number [row] of such paths.
        """
        edges, counts = self.edges, np.empty(len(position))
        usable = np.ones((len(position), edges.before(position.max())), bool)
        if may_use is not None:
            usable &= may_use[:, : usable.shape[1]]
        links = edges.position, edges.source, edges.target, edges.letter
        _usable(*links, self.stage, self.first, position, stages, allowed, np.empty(len(self.stage)), usable, counts)
        return usable, counts

    def letters_on(self, usable: BoolArray) -> BoolArray:
        """Return which letters [row, position, letter] occur on each row's `usable` edges [row, edge]."""
        (rows, edges), present = usable.nonzero(), np.zeros((len(usable), self.positions, self.letters), bool)
        present[rows, self.edges.position[edges], self.edges.letter[edges]] = True
        return present


def longest_in_limits(task: Task, moves: Moves, length: int, max_edges: int) -> int:
    """Return `length`, lowered until an overestimate of the edges, with a window of 1, is at most `max_edges`."""
    vertices = (max_edges // (len(task.tokens.symbols) + 1) - task.encoding.token_count(1)) // (
        len(task.tokens.suffix) + 1
    )
    reached, size = np.array([moves.start]), 0
    while size < length and (vertices := vertices - len(reached)) > 0:
        reached, size = np.unique(moves.delta[reached]), size + 1
    return size if size == length else max(size - 1, 0)


def _steps(task: Task, moves: Moves, stage: np.ndarray, offset: int, length: int) -> list[np.ndarray]:
    """List the edges that leave one layer, whose vertices have the stages `stage`, for words of up to `length` symbols.

    The layer is `offset` tokens past the prompt, or inside it if that is negative. The four arrays [edge] hold the
    source as an index into `stage`, the letter, the token and the next stage.
    """
    states, fixed_letter = len(moves.delta), len(task.tokens.symbols)
    if offset < 0:
        return [np.array([column]) for column in (0, fixed_letter, task.tokens.prompt[offset], moves.start)]
    suffix_read, state = np.divmod(stage, states)
    source, symbol = (moves.live[moves.delta[state]] & (suffix_read[:, None] == 0) & (offset < length)).nonzero()
    in_word = source, symbol, np.take(task.tokens.symbols, symbol), moves.delta[state[source], symbol]
    source = np.flatnonzero((suffix_read < len(task.tokens.suffix)) & (offset > 0))
    token = np.array(task.tokens.suffix, np.int64)[suffix_read[source]]
    in_suffix = source, np.full(len(source), fixed_letter), token, stage[source] + states
    return [np.concatenate(column) for column in zip(in_word, in_suffix)]


@in_place  # compiled with numba
def _usable(
    edge_position: np.ndarray,
    source: np.ndarray,
    target: np.ndarray,
    letter: np.ndarray,
    stage_of: np.ndarray,
    first: np.ndarray,
    position: np.ndarray,
    stages: BoolArray,
    allowed: BoolArray,
    paths_to_end: FloatArray,
    usable: BoolArray,
    counts: FloatArray,
) -> None:
    """Count each row's paths in a backward pass, then keep the edges reachable from the start in a forward pass."""
    for row in range(len(position)):
        for vertex in range(first[position[row] + 1]):
            paths_to_end[vertex] = vertex >= first[position[row]] and stages[row, stage_of[vertex]]
        for edge in range(usable.shape[1] - 1, -1, -1):
            usable[row, edge] = (
                usable[row, edge]
                and edge_position[edge] < position[row]
                and allowed[row, edge_position[edge], letter[edge]]
                and paths_to_end[target[edge]] > 0
            )
            if usable[row, edge]:
                paths_to_end[source[edge]] += paths_to_end[target[edge]]
        counts[row] = paths_to_end[0]
        paths_to_end[0] = -1  # -1 marks a reachable vertex
        for edge in range(usable.shape[1]):
            usable[row, edge] = usable[row, edge] and paths_to_end[source[edge]] < 0
            if usable[row, edge]:
                paths_to_end[target[edge]] = -1
