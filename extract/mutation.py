"""New words from old ones, a whole batch at once, on the runner's device.

A word is a row of symbols, which counts only up to its own length. Most changes only say from which place of the old
row each place of the new one is taken.
"""

import math

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.viterbi import Moves
from cachestate.base.arrays import ints

RUN_END = 0.3  # the chance that a run ends at each symbol, so that most are short and a few are long
CHANGES = 1.5  # symbols that a point mutation changes beyond the first, on average
LOOP_ODDS = 30  # a piece that leaves the automaton where it was is cut or repeated so many times as often as another
ALSO_CHANGED = 0.5  # of the children of another length than their parent's; one of the same length always is
MOST_LEANING = 3  # how far a fresh word may favour some symbols over others, since flaws sit at extremes
STAND_INS = 8  # that are drawn beforehand for each symbol that would lead into the sink
POINTS, RUN, CARRY, COPY, SPLICE, UNCHANGED = range(6)


class Breeder:
    def __init__(self, moves: Moves, device: torch.device, rng: np.random.Generator) -> None:
        self.device, self.symbols = device, moves.delta.shape[1]
        self.generator = torch.Generator(device).manual_seed(int(rng.integers(2**62)))
        # A *letter* is a symbol together with the choice of its stand-in.
        taken = np.hstack([_stand_ins(moves, rng) for _ in range(1 if moves.live.all() else STAND_INS)])
        self.moves = Moves(ints(np.take_along_axis(moves.delta, taken, 1)), moves.start, moves.live)
        self.taken, self.delta = (
            torch.from_numpy(table).to(device, torch.int64) for table in (taken, self.moves.delta)
        )

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device, dtype=torch.float32)

    def below(self, bounds: Tensor | int, *shape: int) -> Tensor:
        return (self.uniform(*shape) * bounds).long()

    def run_lengths(self, end_chance: float, *shape: int) -> Tensor:
        return 1 + ((1 - self.uniform(*shape)).log() / math.log(1 - end_chance)).long()

    def drawn(self, odds: Tensor, count: int) -> Tensor:
        """[row, count] columns, in proportion to their odds [row, column]."""
        running = odds.cumsum(1)
        marks = self.uniform(len(odds), count) * running[:, -1:]
        return torch.searchsorted(running, marks.to(running.dtype), right=True).clamp_(max=odds.shape[1] - 1)

    def fresh(self, count: int, width: int) -> Tensor:
        normal = torch.randn(count, self.symbols, generator=self.generator, device=self.device, dtype=torch.float32)
        return self.drawn((self.below(MOST_LEANING + 1, count, 1) * normal).softmax(1), width)

    def children(self, parents: Tensor, states: Tensor, lengths: Tensor, wanted: Tensor, width: int) -> Tensor:
        """[child, width] Each comes from the first `lengths` [child, 1] symbols of its row of `parents`, whose end is
        moved to `wanted`; what followed them still follows. `states` are those along the parents.
        """
        words = self._resized(parents, states, lengths, wanted, width)
        kind = self.below(UNCHANGED, len(words), 1)
        is_spared = (wanted != lengths) & (self.uniform(len(words), 1) > ALSO_CHANGED)
        return self._changed(words, wanted, kind.masked_fill_(is_spared, UNCHANGED))

    def _resized(self, parents: Tensor, states: Tensor, lengths: Tensor, wanted: Tensor, width: int) -> Tensor:
        """One piece is cut out, or repeated as often as it takes."""
        surplus, last = lengths - wanted, parents.shape[1] - 1
        size = surplus.abs().minimum(lengths).clamp_(min=1)
        ends = torch.arange(last + 1, device=self.device) + size
        is_loop = states[:, :-1] == states.gather(1, ends.clamp(max=last + 1))
        first = self.drawn((ends <= lengths) * (1.0 + (LOOP_ODDS - 1) * is_loop), 1)
        past = torch.arange(width, device=self.device) - first
        offset = torch.where(past < 0, past, torch.where(past < -surplus, _modulo(past, size), past + surplus))
        return parents.gather(1, (first + offset).clamp_(0, last))

    def _changed(self, words: Tensor, lengths: Tensor, kind: Tensor) -> Tensor:
        """By one change of each `kind` [word, 1], none of which alters the length."""
        count, width = words.shape
        place = torch.arange(width, device=self.device)
        first, elsewhere = self.below(lengths, count, 1), self.below(lengths, count, 1)
        end = (first + self.run_lengths(RUN_END, count, 1)).minimum(lengths)

        # To carry a few symbols elsewhere, which keeps the count of each, is to turn the stretch between the places.
        # To copy a piece is to turn the whole word, and take only that piece.
        carries, low, high = kind == CARRY, first.minimum(elsewhere), first.maximum(elsewhere) + 1
        carried = self.run_lengths(2 * RUN_END, count, 1) * (elsewhere - first).sign()
        origin, size = low * carries, torch.where(carries, high - low, lengths)
        turned = origin + _modulo(place - origin + torch.where(carries, carried, elsewhere - first), size)
        is_inside = (place >= torch.where(carries, low, first)) & (place < torch.where(carries, high, end))
        words = words.gather(1, torch.where(is_inside & (carries | (kind == COPY)), turned, place))

        partners = words[self.below(count, count)]
        words = torch.where(place < first * (kind == SPLICE), partners, words)
        words = torch.where(is_inside & (kind == RUN), self._other_symbols(words, lengths, 1), words)

        most = math.ceil(4 * (1 + CHANGES))
        places = self.below(lengths, count, most)
        changes = self.run_lengths(1 / (1 + CHANGES), count, 1) * (kind == POINTS)
        is_changed = torch.arange(most, device=self.device) < changes
        padded = torch.cat([words, words[:, :1]], 1)  # the changes that are not made go to one more column
        new = self._other_symbols(words, lengths, most)
        return padded.scatter_reduce_(1, places.where(is_changed, width), new, "amax", include_self=False)[:, :-1]

    def _other_symbols(self, words: Tensor, lengths: Tensor, count: int) -> Tensor:
        """[word, count] Any, or as often one of the word's own: of many symbols, few are of use."""
        shape = len(words), count
        own = words.gather(1, self.below(lengths, *shape))
        return torch.where(self.uniform(*shape) < 0.5, self.below(self.symbols, *shape), own)

    def kept_live(self, words: Tensor) -> tuple[Tensor, Tensor]:
        """A symbol that would lead into the sink gives way to one that does not. Also gives the states along them."""
        choices = self.taken.shape[1] // self.symbols
        if choices == 1:
            return words, self.states_along(words)
        letters = words + self.symbols * self.below(choices, *words.shape)
        states = self.states_along(letters)
        return self.taken.take(states[:, :-1] * self.taken.shape[1] + letters), states

    def states_along(self, letters: Tensor) -> Tensor:
        """[word, length + 1]"""
        if self.device.type == "cpu":
            return torch.from_numpy(self.moves.states_along(letters.numpy())).long()
        states = [letters.new_full((len(letters),), self.moves.start)]
        for column in letters.T:
            states.append(self.delta[states[-1], column])
        return torch.stack(states, 1)


def _stand_ins(moves: Moves, rng: np.random.Generator) -> np.ndarray:
    """[state, symbol] the symbol itself if it keeps a word live, or else a random one that does, if there is one."""
    is_live = moves.live[moves.delta]
    live_first = np.argsort(~is_live, axis=1, kind="stable")
    chosen = (rng.random(is_live.shape) * is_live.sum(1, keepdims=True)).astype(int)
    return np.where(is_live, np.arange(is_live.shape[1]), np.take_along_axis(live_first, chosen, 1))


def _modulo(numbers: Tensor, sizes: Tensor) -> Tensor:
    """Dividing whole numbers is slow. The half keeps the rounded quotient away from a whole one."""
    return numbers - sizes * ((numbers + 0.5) / sizes).floor_().long()
