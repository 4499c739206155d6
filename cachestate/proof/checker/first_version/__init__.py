"""Bounds as certificates of the first version have them, for a model of one block. None is written any more.

Every live word has a length and a last move, and the certificate must have a hint for each such case. A hint
gives axes, and a tree that splits the case into regions. Any axes and any tree cover all of its words, so it is
enough to bound the margin at each leaf.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

from cachestate.proof.checker.claim import Claim
from cachestate.proof.checker.first_version.cases import Case, Region, batch_size, has_cases, least_margins
from cachestate.proof.checker.first_version.reads import Entries, Unbounded
from cachestate.proof.fields import Rejected
from cachestate.proof.hints import FirstHint


def check_one_block(claim: Claim, given: Sequence[FirstHint]) -> None:
    if not has_cases(claim.backend):
        raise Rejected("its method is for one causal block, with no suffix and no threshold")
    entries = Entries.of(claim.backend.network, claim.backend.task, claim.length)
    hints = {(hint.length, hint.state, hint.symbol): hint for hint in given}
    for length, moves in enumerate(claim.conditions.moves.last_moves(claim.length), 1):
        for state, symbol in moves:
            if (length, state, symbol) not in hints:
                raise Rejected(
                    f"it has no case for words of length {length} that leave state {state} on symbol {symbol}"
                )
        pieces = (piece for move in moves for piece in _pieces(claim, entries, hints[length, *move]))
        try:
            while batch := list(islice(pieces, batch_size(claim.backend.network))):
                claim.budget.check_time()
                claim.require(length, float(least_margins(batch, claim.certificate.margins[length]).min()))
        except Unbounded as error:
            raise Rejected(f"at length {length} the attention scores or values cannot be bounded") from error


def _pieces(claim: Claim, entries: Entries, hint: FirstHint) -> Iterator[tuple[Case, Region]]:
    heads, _, _, size = entries.values.shape
    if (hint.axes.shape[0], hint.axes.shape[2]) != (heads, size):
        raise Rejected("a case's axes do not fit the heads")
    place = hint.length, hint.state, hint.symbol
    case = Case.of(claim.backend.network, entries, claim.conditions, place, hint.axes)
    return ((case, region) for region in _leaves(case, hint))


def _leaves(case: Case, hint: FirstHint) -> Iterator[Region]:
    """Those that hold words. Where the splits run out, the regions that wait are leaves."""
    positions, symbols = case.reads.weights.shape[1:]
    places = {"position": positions, "axis": case.axes.shape[0] * case.axes.shape[1]}
    splits = iter(hint.splits)
    stack = [case.whole()]
    while stack:
        region, split = stack.pop(), next(splits, None)
        if split is not None and split.place >= places[split.kind]:
            raise Rejected(f"a case is split at {split.kind} {split.place}, and has no such {split.kind}")
        if split is None:
            yield from [] if region is None else [region]
        elif region is None:
            stack += [None] * (symbols if split.kind == "position" else 2)
        else:
            stack += reversed(case.parts(region, split))
