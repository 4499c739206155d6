"""The public `World`: a machine that is given by a step function, and expanded only as far as it is visited.

`SteppedRules` presents a world as a `Spec`, the protocol of machines that are stepped in batches. During verification
and training, all calls of the user's functions go through it, so it reports the errors in those functions.
"""

import reprlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cachestate.automata.compare import symbol_order
from cachestate.automata.moore import check_alphabet, label_of
from cachestate.automata.spec import Spec
from cachestate.util.arrays import BoolArray
from cachestate.util.errors import Error, first_line

MAX_CACHED_MOVES = 200_000  # successor states that are kept; some tens of megabytes if each is a board game's position
# To check that `step` is deterministic, this many states are stepped twice on every symbol, and later ones on only one.
FULLY_CHECKED = 64
WORK_PER_CALL = 4e4  # two microseconds for a call of the user's function, in units of about one multiplication
MAX_NAME = 200  # characters of a state in an error message


@dataclass(frozen=True, eq=False)
class World:
    """A deterministic machine that is expanded only as far as it is visited, such as a game or a street map.

    It says what a model should compute. The model is not tested on a word that has an illegal move, except with the
    option `labels="support"`, which requires it to predict exactly the legal moves. A world of up to about 20,000
    states (docs/reference.md has the exact limit) is turned into an automaton, so that agreement with it can be proved
    from the model's weights.

    Attributes:
        alphabet: The symbols. `step` receives them as they are given, and they are matched to a model's token names as
            strings.
        start: The start state. States may be any hashable values but None, and `str(state)` names them in all output.
        step: Maps a state and a symbol to the next state, or to None if the move is illegal. Equal arguments must give
            equal results.
        label: Optionally maps a state to the answer that a model should give there. True and False become `accept`
            and `reject`, None means that any answer is right there, and any other value becomes its string. Without
            it, a model is asked for a legal move.

    Raises:
        Error: If the alphabet is empty or repeats a symbol, the start is not a state, or a function is not callable.

    Example:
        >>> import cachestate as cs
        >>> def walk(cell, move):
        ...     cell += {"L": -1, "R": 1}[move]
        ...     return cell if 0 <= cell < 3 else None
        >>> corridor = cs.World("LR", 0, walk)
        >>> corridor.state_of("RRL"), corridor.state_of("L"), corridor.legal_moves(2)
        (1, None, ['L'])
    """

    alphabet: Sequence[Any]
    start: Hashable
    step: Callable[[Any, Any], Hashable | None]
    label: Callable[[Any], object] | None = None

    def __post_init__(self) -> None:
        try:
            symbols = sorted(self.alphabet, key=str) if isinstance(self.alphabet, set | frozenset) else self.alphabet
            object.__setattr__(self, "alphabet", tuple(symbols))
        except TypeError:
            raise Error(f"a world's alphabet must be a list of symbols, not {type(self.alphabet).__name__}") from None
        check_alphabet([*map(str, self.alphabet)])
        if self.start is None or not _is_hashable(self.start):
            raise Error(f"a world's start must be a hashable state other than None, not {_shown(self.start)}")
        if not callable(self.step) or not (self.label is None or callable(self.label)):
            raise Error("a world's step must be a function of a state and a symbol, and its label one of a state")

    def state_of(self, word: Sequence[object]) -> Hashable | None:
        """Run a word from the start state.

        Args:
            word: A sequence of symbols, which are compared as strings. A string is read one character at a time.

        Returns:
            The state in which the word ends, or None if one of its moves is illegal.

        Raises:
            Error: If a symbol is not in the alphabet.
        """
        state, given = self.start, {str(symbol): symbol for symbol in self.alphabet}
        for symbol in map(str, word):
            if symbol not in given:
                raise Error(f"the symbol {symbol!r} is not in the world's alphabet")
            state = None if state is None else self.step(state, given[symbol])
        return state

    def legal_moves(self, state: Hashable) -> list[Any]:
        """Return the symbols that are legal in a state, in the order of the alphabet."""
        return [symbol for symbol in self.alphabet if self.step(state, symbol) is not None]


class SteppedRules(Spec):
    """A world as a specification whose states are the user's own objects, in an array of dtype `object`.

    Args:
        world: The world.
        alphabet: Its symbols as strings, in the order that the specification is to use.
    """

    def __init__(self, world: World, alphabet: Sequence[str]) -> None:
        self.world, self.alphabet = world, tuple(alphabet)
        self.symbols = [world.alphabet[index] for index in symbol_order([*map(str, world.alphabet)], alphabet)]
        self.expanded = 0  # the number of states whose moves have been computed
        self._moves: dict[Hashable, dict[int, Hashable]] = {}  # a cache: for a state, the target of each legal symbol
        self._cached = 0  # the number of states in `_moves`, as keys and as targets

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_moves": {}, "_cached": 0}

    def start_states(self, count: int) -> np.ndarray:
        return _objects([self.world.start] * count)

    def step(self, states: np.ndarray, symbols: np.ndarray) -> np.ndarray:
        return _objects([self.moves(state).get(symbol, state) for state, symbol in zip(states, symbols.tolist())])

    def allowed(self, states: np.ndarray) -> BoolArray:
        allowed = np.zeros((len(states), len(self.alphabet)), bool)
        for row, state in zip(allowed, states):
            row[list(self.moves(state))] = True
        return allowed

    def label(self, states: np.ndarray) -> Sequence[str | None]:
        return [self._label(state) for state in states]

    def keys(self, states: np.ndarray) -> Sequence[Hashable]:
        return states.tolist()

    def work(self, count: int, length: int) -> float:
        return WORK_PER_CALL * count * length * len(self.alphabet)

    def moves(self, state: Hashable) -> dict[int, Hashable]:
        """Return the target of each legal move, by the index of its symbol. Some calls are repeated as a check."""
        if (moves := self._moves.get(state)) is not None:
            return moves
        targets = [self._target(state, symbol) for symbol in self.symbols]
        repeated = range(len(targets)) if self.expanded < FULLY_CHECKED else [self.expanded % len(targets)]
        for index in repeated:
            if (again := self._target(state, self.symbols[index])) != targets[index]:
                raise Error(
                    f"the world's step is not deterministic: {_place(state, self.symbols[index])} it gave "
                    f"{_shown(targets[index])} and then {_shown(again)}, which is not equal to that"
                )
        if self._cached > MAX_CACHED_MOVES:
            self._moves, self._cached = {}, 0
        moves = self._moves[state] = {index: target for index, target in enumerate(targets) if target is not None}
        self.expanded, self._cached = self.expanded + 1, self._cached + 1 + len(moves)
        return moves

    def _target(self, state: Hashable, symbol: Any) -> Hashable | None:
        try:
            target = self.world.step(state, symbol)
        except Exception as error:  # the user's own code
            raise Error(f"the world's step raises {_cause(error)} {_place(state, symbol)}") from error
        if target is not None and not _is_hashable(target):
            raise Error(
                f"the world's step returns an unhashable {type(target).__name__} {_place(state, symbol)}; "
                "make states of tuples, strings or numbers"
            )
        return target

    def _label(self, state: Hashable) -> str | None:
        try:
            value = None if self.world.label is None else self.world.label(state)
        except Exception as error:  # the user's own code
            raise Error(f"the world's label raises {_cause(error)} in the state {_shown(state)}") from error
        return None if value is None else label_of(bool(value) if isinstance(value, np.bool_) else value)


def _objects(values: Sequence[Hashable]) -> np.ndarray:
    """Return a one-dimensional array of the values. `np.array` would unpack tuples."""
    return np.fromiter(values, object, len(values))


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _shown(state: object) -> str:
    return reprlib.repr(state) if len(name := str(state)) > MAX_NAME else name


def _place(state: Hashable, symbol: object) -> str:
    return f'in the state {_shown(state)} on the symbol "{symbol}"'


def _cause(error: Exception) -> str:
    return f"{type(error).__name__} ({first_line(error)})"
