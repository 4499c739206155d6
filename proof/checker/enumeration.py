"""A forward pass for every live word, depth first, with a key-value cache where the model has one."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.ranking import words_by_end
from cachestate.automata.viterbi import Moves
from cachestate.base.arrays import IntArray, ints
from cachestate.proof.checker.claim import Claim
from cachestate.proof.fields import Rejected
from cachestate.question.runner import Branches
from cachestate.transformer.block import Cache

MAX_WORDS = 1e10  # a day's work on the smallest model


@dataclass(frozen=True)
class _Waiting:
    """The words `prefixes[row]` + `symbol`."""

    prefixes: IntArray  # [prefix, position]
    states: IntArray  # [prefix]
    cache: Cache | None  # of the prefixes
    row: np.ndarray  # [word]
    symbol: np.ndarray  # [word]


def require_margins(claim: Claim, length: int, logits: Tensor, states: IntArray) -> None:
    """For the logits [word, output] of words of that length, which end in `states` [word]."""
    if not logits.isfinite().all():
        raise Rejected(f"at length {length} the model's logits are NaN or infinite")
    claim.require(length, float(claim.conditions.margins(logits, states).min()))


def check_enumeration(claim: Claim) -> None:
    runner, moves, question = claim.runner, claim.conditions.moves, claim.runner.question
    if checkable_length(moves, claim.length) < claim.length:
        raise Rejected(f"it asks for more than {MAX_WORDS:.0e} words to be tried, which is the limit")
    cached = runner.has_cache and not question.suffix
    one_token = Branches.chain(1, 0, runner.device)

    def children(prefixes: IntArray, states: IntArray, cache: Cache | None) -> _Waiting:
        return _Waiting(prefixes, states, cache, *moves.live[moves.delta[states]].nonzero())

    stack = [children(ints([[]]), ints([moves.start]), runner.start() if cached else None)]
    while stack:
        claim.budget.keep_time()
        waiting = stack.pop()
        length = waiting.prefixes.shape[1] + 1
        tokens = question.tokens_in(length)
        size = runner.cost.batch_rows(tokens, tokens)  # as without a cache, since a batch waits at each length
        if len(waiting.row) > size:
            stack.append(replace(waiting, row=waiting.row[size:], symbol=waiting.symbol[size:]))
        row, symbol = waiting.row[:size], waiting.symbol[:size]
        if not len(row):
            continue
        words = ints(np.column_stack([waiting.prefixes[row], symbol]))
        states = moves.delta[waiting.states[row], symbol]
        if cached:
            past = waiting.cache and waiting.cache.of_rows(torch.from_numpy(row))
            logits, cache = runner.extend(past, words[:, -1:], one_token)
            require_margins(claim, length, logits[:, 0], states)
        else:
            cache = None
            require_margins(claim, length, runner.last_logits(words), states)
        if length < claim.length:
            stack.append(children(words, states, cache))


def checkable_length(moves: Moves, length: int) -> int:
    """The greatest, up to `length`, with few enough live words."""
    return len(words_by_end(moves, length, MAX_WORDS)) - 1
