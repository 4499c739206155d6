"""All rows of tokens that a question asks about, as the paths through a layered graph.

An *edge* puts one token at one position: the prompt's, a live word's, or the suffix's. It joins two *junctions*. A
junction knows the automaton's state, how much of the suffix has come, and the last `window - 1` letters. A *letter*
is a symbol, or one more value that stands for any token of the prompt or the suffix.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cachestate.automata.viterbi import Moves
from cachestate.tasks.task import Task
from cachestate.util.arrays import BoolArray, FloatArray
from cachestate.util.jit import in_place

MAX_EDGES = 1_000_000  # a region holds a flag for each, and the bounds pass over them many times
MAX_CODE = 2**62  # a junction is numbered by its stage and its letters together


class TooLarge(Exception):
    """The trellis would pass its limits."""


@dataclass(frozen=True)
class Edges:
    """[edge] each, in the order of their positions."""

    position: np.ndarray
    source: np.ndarray  # junction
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
        """How many lie at earlier positions."""
        return int(np.searchsorted(self.position, position))


@dataclass(frozen=True)
class Trellis:
    edges: Edges
    stage: np.ndarray  # [junction] the state, plus the number of states for each token of the suffix that has come
    recent: np.ndarray  # [junction] its last letters, as the digits of a number; the latest is the lowest
    first: np.ndarray  # [position + 1] the first junction from which that position's edges start
    letters: int
    stages: int
    window: int

    @staticmethod
    def of(task: Task, moves: Moves, length: int, window: int = 1) -> Trellis:
        """For the live words of 1 to `length` symbols."""
        states, letters = len(moves.delta), len(task.tokens.symbols) + 1
        contexts, stages = letters ** (window - 1), states * (len(task.tokens.suffix) + 1)
        if contexts * letters * stages > MAX_CODE:
            raise TooLarge
        codes, first, levels = [np.array([moves.start * contexts])], [0], []
        for position in range(task.encoding.token_count(length)):
            stage, recent = np.divmod(codes[-1], contexts)
            source, letter, token, after = _steps(task, moves, stage, position - len(task.tokens.prompt), length)
            reached, target = np.unique(
                after * contexts + (recent[source] * letters + letter) % contexts, return_inverse=True
            )
            first.append(first[-1] + len(stage))
            levels.append((np.full(len(source), position), first[-2] + source, first[-1] + target, token, letter))
            codes.append(reached)
            if first[-1] * letters > MAX_EDGES:
                raise TooLarge
        edges = Edges(*(np.concatenate(column).astype(np.int64) for column in zip(*levels)))
        stage, recent = np.divmod(np.concatenate(codes), contexts)
        return Trellis(edges, stage, recent, np.array([*first, len(stage)]), letters, stages, window)

    @property
    def positions(self) -> int:
        return len(self.first) - 2

    def with_edges(self, edges: Edges) -> Trellis:
        return replace(self, edges=edges)

    def allowed_before(self, edges: Edges) -> BoolArray:
        """[edge, position, letter] what may stand at the positions before each edge, by the letters that it knows."""
        allowed = np.ones((len(edges), self.positions, self.letters), bool)
        for back in range(1, self.window):
            rows = np.flatnonzero(edges.position >= back)
            letter = self.recent[edges.source[rows]] // self.letters ** (back - 1) % self.letters
            allowed[rows, edges.position[rows] - back] = np.arange(self.letters) == letter[:, None]
        return allowed

    def usable(self, position: np.ndarray, stages: BoolArray, allowed: BoolArray) -> tuple[BoolArray, FloatArray]:
        """For the paths that keep to `allowed` [row, position, letter], and end before `position` [row].

        They must end in one of `stages` [row, stage].
        Gives [row, edge] whether the edge lies on one of them, and [row] how many they are.
        """
        edges, counts = self.edges, np.empty(len(position))
        usable = np.zeros((len(position), edges.before(position.max())), bool)
        links = edges.position, edges.source, edges.target, edges.letter
        _usable(*links, self.stage, self.first, position, stages, allowed, np.empty(len(self.stage)), usable, counts)
        return usable, counts


def longest_in_limits(task: Task, moves: Moves, length: int, edges: int) -> int:
    """Up to `length`, for a window of 1 and at most so many edges."""
    junctions = (edges // (len(task.tokens.symbols) + 1) - task.encoding.token_count(1)) // (
        len(task.tokens.suffix) + 1
    )
    reached, size = np.array([moves.start]), 0
    while size < length and (junctions := junctions - len(reached)) > 0:
        reached, size = np.unique(moves.delta[reached]), size + 1
    return size if size == length else max(size - 1, 0)


def _steps(task: Task, moves: Moves, stage: np.ndarray, done: int, length: int) -> list[np.ndarray]:
    """[edge] the place in `stage`, letter, token and next stage of every step after `done` tokens past the prompt."""
    states, fixed = len(moves.delta), len(task.tokens.symbols)
    if done < 0:
        return [np.array([column]) for column in (0, fixed, task.tokens.prompt[done], moves.start)]
    ended, state = np.divmod(stage, states)
    source, symbol = (moves.live[moves.delta[state]] & (ended[:, None] == 0) & (done < length)).nonzero()
    in_word = source, symbol, np.take(task.tokens.symbols, symbol), moves.delta[state[source], symbol]
    source = np.flatnonzero((ended < len(task.tokens.suffix)) & (done > 0))
    token = np.array(task.tokens.suffix, np.int64)[ended[source]]
    in_suffix = source, np.full(len(source), fixed), token, stage[source] + states
    return [np.concatenate(column) for column in zip(in_word, in_suffix)]


@in_place
def _usable(
    place: np.ndarray,
    source: np.ndarray,
    target: np.ndarray,
    letter: np.ndarray,
    stage_of: np.ndarray,
    first: np.ndarray,
    position: np.ndarray,
    stages: BoolArray,
    allowed: BoolArray,
    onward: FloatArray,
    usable: BoolArray,
    counts: FloatArray,
) -> None:
    """Counts the paths backwards from the end, and then keeps the edges that the start leads to."""
    for row in range(len(position)):
        for junction in range(first[position[row] + 1]):
            onward[junction] = junction >= first[position[row]] and stages[row, stage_of[junction]]
        for edge in range(usable.shape[1] - 1, -1, -1):
            if place[edge] < position[row] and allowed[row, place[edge], letter[edge]] and onward[target[edge]] > 0:
                onward[source[edge]] += onward[target[edge]]
                usable[row, edge] = True
        counts[row] = onward[0]
        onward[0] = -1  # marks a junction that is reached
        for edge in range(usable.shape[1]):
            usable[row, edge] = usable[row, edge] and onward[source[edge]] < 0
            if usable[row, edge]:
                onward[target[edge]] = -1
