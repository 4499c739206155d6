"""Check a certificate of the method `enumeration` by running every live word through the model.

A *certificate* is a saved proof that a model gives words the labels that an automaton does, and a `Claim` pairs it with
the model. Its `conditions` state each label as inequalities on the logits, and hold the automaton's transitions
(`moves`).

A word is *live* if it has not entered the automaton's rejecting sink. Each must get the automaton's label, with at
least the *margin* (the gap in logits to another label) that the certificate claims for its length. The search is depth
first. The *backend* runs the model, with a key-value cache where it can.
"""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from cachestate.automata.counting import count_by_end_state
from cachestate.automata.viterbi import Moves
from cachestate.backends.backend import State
from cachestate.proof.checker.claim import Claim
from cachestate.proof.fields import Rejected
from cachestate.util.arrays import IntArray, ints

MAX_WORDS = 1e10  # running this many takes about a day even on a tiny model


@dataclass(frozen=True)
class _Pending:
    """Words that are still to be run: each is `prefixes[row]` followed by `symbol`."""

    prefixes: IntArray  # [prefix, position]
    states: IntArray  # [prefix] the automaton's state
    batch: State  # what the backend keeps in order to extend the prefixes, such as their caches
    row: np.ndarray  # [word] an index into `prefixes`
    symbol: np.ndarray  # [word]


def require_margins(claim: Claim, length: int, logits: Tensor, states: IntArray) -> None:
    """Raise `Rejected` unless words of that length have the claimed margin.

    The words have `logits` [word, output], and end in the automaton's `states` [word].
    """
    if not logits.isfinite().all():
        raise Rejected(f"at length {length} the model's logits are NaN or infinite")
    claim.require(length, float(claim.conditions.margins(logits, states).min()))


def check_enumeration(claim: Claim) -> None:
    """Raise `Rejected` unless every non-empty live word has the claimed margin."""
    backend, moves = claim.backend, claim.conditions.moves
    if checkable_length(moves, claim.length) < claim.length:
        raise Rejected(f"it asks for more than {MAX_WORDS:.0e} words to be tried, which is the limit")

    def children(prefixes: IntArray, states: IntArray, batch: State) -> _Pending:
        """Return the live extensions of the prefixes by one symbol."""
        return _Pending(prefixes, states, batch, *moves.live[moves.delta[states]].nonzero())

    stack = [children(ints([[]]), ints([moves.start]), backend.start())]
    while stack:
        claim.budget.check_time()
        pending = stack.pop()
        length = pending.prefixes.shape[1] + 1
        # The number of words to run at once. It is the cautious size that is meant for running whole words without a
        # cache, because the stack keeps the caches of one batch for every length.
        size = backend.word_batch(length)
        if len(pending.row) > size:
            stack.append(replace(pending, row=pending.row[size:], symbol=pending.symbol[size:]))
        row, symbol = pending.row[:size], pending.symbol[:size]
        if not len(row):
            continue
        words = ints(np.column_stack([pending.prefixes[row], symbol]))
        states = moves.delta[pending.states[row], symbol]
        batch = backend.extend(backend.select(pending.batch, row), words[:, -1:])
        require_margins(claim, length, backend.logits(batch), states)
        if length < claim.length:
            stack.append(children(words, states, batch))


def checkable_length(moves: Moves, length: int) -> int:
    """Return the greatest n <= `length` for which at most `MAX_WORDS` live words have from 1 to n symbols."""
    return len(count_by_end_state(moves, length, MAX_WORDS)) - 1
