"""The built-in worlds: tic-tac-toe, Connect-4 and Othello, on bitboards.

A *world* is a deterministic machine that is given by a step function, which returns None for an illegal move. Its
symbols are the moves.

A *bitboard* is an integer with one bit for each square. The rules use only operators that mean the same for a Python
integer and for a numpy array of `uint64`, so one implementation steps a single position or a whole batch. That is why
they choose between values by multiplying with a condition.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from cachestate.automata.spec import Spec
from cachestate.automata.worlds.world import World
from cachestate.util.arrays import BoolArray

Bits = Any  # a bitboard or a small number, as a Python integer or as an array of them

# The cost of one move of a batch of games: a fixed part, and a part for each game. The unit is one multiplication.
WORK_PER_STEP, WORK_PER_GAME = 5e6, 1e5


class Position(NamedTuple):
    """The state of a game, or of a batch of games."""

    mover: Bits  # the pieces of the player who is to move
    waiting: Bits  # the other player's pieces
    turn: Bits  # 0 if the mover is the player who began, and else 1
    legal: Bits  # the bits of the legal moves; they follow from the pieces, and are kept to save time


class Game(ABC):
    """The rules of a game for two players, "x" and "o", of whom "x" begins."""

    STATES: str  # the number of positions, which the command `cachestate zoo` prints with the subclass's docstring
    bits: dict[str, int]  # each symbol's bit in `Position.legal`
    rows: Sequence[Sequence[int]]  # the index of each square's bit, row by row from the top
    start: Position

    @abstractmethod
    def play(self, position: Position, move: Bits) -> Position:
        """Return the position after a legal move, which is given as its bit."""

    def name(self, position: Position) -> str:
        """Return the board, with "/" between its rows and "." for an empty square, and then whose turn it is."""
        mover, waiting, turn, legal = map(int, position)
        marks = ".xo" if turn == 0 else ".ox"
        rows = ("".join(marks[(mover >> bit & 1) + 2 * (waiting >> bit & 1)] for bit in row) for row in self.rows)
        return f"{'/'.join(rows)} ({f'{marks[1]} to move' if legal else 'game over'})"


class TicTacToe(Game):
    """tic-tac-toe, on the squares 0 to 8, row by row"""

    STATES = "5478"
    BOARD = 0o777
    LINES = 0o007, 0o070, 0o700, 0o111, 0o222, 0o444, 0o421, 0o124  # an octal digit is a row

    def __init__(self) -> None:
        self.bits = {str(square): 1 << square for square in range(9)}
        self.rows = [range(first, first + 3) for first in (0, 3, 6)]
        self.start = Position(0, 0, 0, self.BOARD)

    def play(self, position: Position, move: Bits) -> Position:
        played = position.mover | move
        goes_on = sum(played & line == line for line in self.LINES) == 0
        empty = self.BOARD ^ (played | position.waiting)
        return Position(position.waiting, played, position.turn ^ 1, empty * goes_on)


class ConnectFour(Game):
    """Connect-4, on the columns 0 to 6, of six rows"""

    STATES = "4.5e12"
    HEIGHT = 7  # bits for a column, from the bottom; the seventh stays empty, so that no line wraps around
    BOTTOM = sum(1 << 7 * column for column in range(7))
    DIRECTIONS = 1, 6, 7, 8  # the shift to the next square: up, down to the right, right, and up to the right

    def __init__(self) -> None:
        self.bits = {str(column): 1 << self.HEIGHT * column for column in range(7)}
        self.rows = [range(row, 7 * self.HEIGHT, self.HEIGHT) for row in reversed(range(6))]
        self.start = Position(0, 0, 0, self.BOTTOM)

    def play(self, position: Position, move: Bits) -> Position:
        taken = position.mover | position.waiting
        played = position.mover | (taken + move) & ~taken  # the carry stops at the column's lowest empty square
        fours = 0
        for shift in self.DIRECTIONS:
            pairs = played & played >> shift
            fours = fours | pairs & pairs >> 2 * shift
        has_room = ~((played | taken) >> 5) & self.BOTTOM  # the columns whose sixth square is empty
        return Position(position.waiting, played, position.turn ^ 1, has_room * (fours == 0))


class Othello(Game):
    """Othello, on the 60 free squares a1 to h8, with passes left out"""

    STATES = "over 1e20"
    BOARD = 2**64 - 1
    INNER = 0x7E7E7E7E7E7E7E7E  # the columns b to g; only they can be flipped sideways, so no line wraps around
    DIRECTIONS = (1, INNER), (7, INNER), (8, BOARD), (9, INNER)  # each shift, and the squares that it can flip
    LONGEST_RUN = 6  # discs between two others

    def __init__(self) -> None:
        squares = {
            f"{column}{row + 1}": 1 << 8 * row + index for row in range(8) for index, column in enumerate("abcdefgh")
        }
        black, white = squares.pop("e4") | squares.pop("d5"), squares.pop("d4") | squares.pop("e5")
        self.bits, self.rows = squares, [range(first, first + 8) for first in range(0, 64, 8)]
        self.start = Position(black, white, 0, self.legal(black, white))

    def runs(self, origins: Bits, opponent: Bits) -> list[tuple[Bits, Bits]]:
        """For each direction, return the opponent's discs in a row from `origins`, and the squares after those."""
        found = []
        for shift, squares in self.DIRECTIONS:
            flippable = opponent & squares
            up, down = origins << shift & flippable, origins >> shift & flippable
            for _ in range(self.LONGEST_RUN - 1):
                up, down = up | up << shift & flippable, down | down >> shift & flippable
            found += [(up, up << shift), (down, down >> shift)]
        return found

    def legal(self, player: Bits, opponent: Bits) -> Bits:
        """Return the empty squares from which the player would enclose some of the opponent's discs."""
        ends = 0
        for _, beyond in self.runs(player, opponent):
            ends = ends | beyond
        return ends & (self.BOARD ^ (player | opponent))

    def play(self, position: Position, move: Bits) -> Position:
        flipped = 0
        for run, beyond in self.runs(move, position.waiting):
            flipped = flipped | run * (beyond & position.mover != 0)
        played, other = position.mover | move | flipped, position.waiting ^ flipped
        replies = self.legal(other, played)
        if np.all(replies):
            return Position(other, played, position.turn ^ 1, replies)
        # A player who has no move passes, and the same player moves again.
        passes, answers = replies == 0, replies != 0
        return Position(
            other * answers | played * passes,
            played * answers | other * passes,
            position.turn ^ answers,
            replies | self.legal(played, other) * passes,
        )


GAMES: dict[str, type[Game]] = {"tictactoe": TicTacToe, "connect4": ConnectFour, "othello": Othello}


@dataclass(frozen=True, slots=True)
class Board:
    """A game's position as the state of a `World`. It prints as the board."""

    position: Position
    game: Game = field(compare=False)

    def __repr__(self) -> str:
        return self.game.name(self.position)


@dataclass(frozen=True, eq=False, repr=False)
class GameWorld(World):
    """A game as a world. It keeps the rules, so that batches of games can be stepped at once."""

    game: Game = field(kw_only=True)

    @staticmethod
    def of(game: Game) -> "GameWorld":
        """Return the game's world."""

        def step(board: Board, symbol: object) -> Board | None:
            move = game.bits[str(symbol)]
            return Board(game.play(board.position, move), game) if board.position.legal & move else None

        return GameWorld(tuple(game.bits), Board(game.start, game), step, game=game)


class GameRules(Spec):
    """A game's rules on batches of states, against which a model is tested.

    A state is a row that holds the fields of a `Position`, and a symbol is an index into `alphabet`. States have no
    `label` (expected answer), since a model is only asked for legal moves.
    """

    def __init__(self, game: Game, alphabet: Sequence[str]) -> None:
        self.game, self.alphabet = game, tuple(alphabet)
        self.bits = np.array([game.bits[symbol] for symbol in alphabet], np.uint64)

    def start_states(self, count: int) -> np.ndarray:
        return np.tile(np.array(self.game.start, np.uint64), (count, 1))

    def step(self, states: np.ndarray, symbols: np.ndarray) -> np.ndarray:
        position, moves = Position(*states.T), self.bits[symbols]
        return np.where(
            (position.legal & moves != 0)[:, None], np.column_stack(self.game.play(position, moves)), states
        )

    def allowed(self, states: np.ndarray) -> BoolArray:
        return Position(*states.T).legal[:, None] & self.bits != 0

    def label(self, states: np.ndarray) -> Sequence[str | None]:
        return [None] * len(states)

    def names(self, states: np.ndarray) -> Sequence[str]:
        return [self.game.name(Position(*state)) for state in states.tolist()]

    def work(self, count: int, length: int) -> float:
        """Estimate the cost of playing `count` games for `length` moves."""
        return length * (WORK_PER_STEP + WORK_PER_GAME * count)
