"""A forward pass for every live word, depth first, with a key-value cache where the model has one."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from cachestate.automata.counting import count_by_end_state
from cachestate.automata.viterbi import Moves
from cachestate.backends.backend import State
from cachestate.proof.checker.claim import Claim
from cachestate.proof.fields import Rejected
from cachestate.util.arrays import IntArray, ints

MAX_WORDS = 1e10  # a day's work on the smallest model


@dataclass(frozen=True)
class _Waiting:
    """The words `prefixes[row]` + `symbol`."""

    prefixes: IntArray  # [prefix, position]
    states: IntArray  # [prefix]
    batch: State  # the backend's state for the prefixes
    row: np.ndarray  # [word]
    symbol: np.ndarray  # [word]


def require_margins(claim: Claim, length: int, logits: Tensor, states: IntArray) -> None:
    """For the logits [word, output] of words of that length, which end in `states` [word]."""
    if not logits.isfinite().all():
        raise Rejected(f"at length {length} the model's logits are NaN or infinite")
    claim.require(length, float(claim.conditions.margins(logits, states).min()))


def check_enumeration(claim: Claim) -> None:
    backend, moves = claim.backend, claim.conditions.moves
    if checkable_length(moves, claim.length) < claim.length:
        raise Rejected(f"it asks for more than {MAX_WORDS:.0e} words to be tried, which is the limit")

    def children(prefixes: IntArray, states: IntArray, batch: State) -> _Waiting:
        return _Waiting(prefixes, states, batch, *moves.live[moves.delta[states]].nonzero())

    stack = [children(ints([[]]), ints([moves.start]), backend.start())]
    while stack:
        claim.budget.check_time()
        waiting = stack.pop()
        length = waiting.prefixes.shape[1] + 1
        size = backend.word_batch(length)  # as without a cache, since a batch waits at each length
        if len(waiting.row) > size:
            stack.append(replace(waiting, row=waiting.row[size:], symbol=waiting.symbol[size:]))
        row, symbol = waiting.row[:size], waiting.symbol[:size]
        if not len(row):
            continue
        words = ints(np.column_stack([waiting.prefixes[row], symbol]))
        states = moves.delta[waiting.states[row], symbol]
        batch = backend.extend(backend.select(waiting.batch, row), words[:, -1:])
        require_margins(claim, length, backend.logits(batch), states)
        if length < claim.length:
            stack.append(children(words, states, batch))


def checkable_length(moves: Moves, length: int) -> int:
    """The greatest, up to `length`, with few enough live words."""
    return len(count_by_end_state(moves, length, MAX_WORDS)) - 1
