"""The verification stage that settles a one-block model without a table of positions, however long its words are.

Branch and bound over counts of symbols (see `proof/any_length/`) finds the first length at which some word's *margin*,
the gap in logits to another label, is too small to prove. All shorter lengths are then proved. Margins often creep
through 0, so a second search finds the first word that is really wrong. The lengths in between are near ties.

The *backend* computes the model's logits, and its `exact` form holds the weights. The *hypothesis* is the automaton
under test, and its `detailed` form has the labels as they are read from the logits.
"""

from dataclasses import dataclass, field

import numpy as np

from cachestate.automata.runs import MAX_WRITTEN, length_of, tidied, word_of
from cachestate.backends.backend import Backend
from cachestate.proof.any_length.counts import CountSpace
from cachestate.proof.any_length.space import Blocks, Space
from cachestate.proof.prover.any_length import ShortestWordSearch
from cachestate.proof.reasons import LOOSE_BOUND, NEAR_TIE_REASON
from cachestate.tasks.readout import NEAR_TIE
from cachestate.util.budget import Budget
from cachestate.util.errors import warn
from cachestate.verification.evidence import Evidence, LeastMargins, Proved, Refuted
from cachestate.verification.hypothesis import Hypothesis
from cachestate.verification.long_words import confirm_whole, for_long_words, longest_in_memory, mislabelled

# A word counts as wrong if its margin is below 0 by this share of the logits' size. Summing the attention over a
# million tokens in another order changes less than that.
LONG_SUM_ERROR = 1e-11


@dataclass(frozen=True)
class ProvedBySplits(Proved):
    """A proof by branch and bound over counts, with the search from which its splits can be listed."""

    search: ShortestWordSearch = field(kw_only=True)


class OneBlockStage:
    """Keeps the two searches between stages, so that a later stage can continue them.

    Args:
        backend: The model.
        hypothesis: The automaton.
        method: The name of the method, which `space` implements.
        empty_margin: The margin of the empty word, which is known to be right.
    """

    def __init__(
        self, backend: Backend, hypothesis: Hypothesis, method: str, space: Space, empty_margin: float
    ) -> None:
        self.backend, self.hypothesis, self.method, self.space = backend, hypothesis, method, space
        self.empty_margin = empty_margin - backend.rounding
        # The margins must leave room for a near tie, and for the rounding of the model's own arithmetic.
        self.proof = ShortestWordSearch(space, NEAR_TIE + backend.rounding)
        self.refutation = ShortestWordSearch(space, -LONG_SUM_ERROR * space.model.logit_size - backend.rounding)

    def advance(self, longest: float, budget: Budget) -> list[Evidence]:
        """Continue on the words of up to that length, which may be infinite, and return all evidence so far."""
        proof, refutation = self.proof.run(longest, budget), self.refutation
        if refutation.target < proof.word_margin < np.inf:  # the first word that cannot be proved is a near tie
            refutation.run(longest, budget)
        evidence: list[Evidence] = []
        if isinstance(self.space, CountSpace):  # the other space tries too few words to show a trend
            evidence.append(LeastMargins(proof.least_margins | refutation.least_margins))
        is_wrong = proof.word_margin <= refutation.target
        if (blocks := proof.word if is_wrong else refutation.word) is not None:
            evidence += self._confirmed(blocks, budget)
        if not self.empty_margin > NEAR_TIE:
            return evidence
        listed = range(1, int(min(proof.length, self.backend.task.max_length)) + 1)
        margins = {0: self.empty_margin} | dict.fromkeys(listed, proof.margin - self.backend.rounding)
        reasons = {}
        if proof.length < longest and proof.is_finished:
            reasons[int(proof.length) + 1] = NEAR_TIE_REASON if proof.length + 1 == proof.stop else LOOSE_BOUND
        return [*evidence, ProvedBySplits(self.method, margins, reasons=reasons, reach=proof.length, search=proof)]

    def _confirmed(self, blocks: Blocks, budget: Budget) -> list[Refuted]:
        """Return the word as a counterexample if it is wrong. One that is too long for a pass is run by its counts."""
        backend, task = self.backend, self.backend.task
        runs = tidied(tuple((task.decode(block), times) for block, times in blocks))
        if (length := length_of(runs)) <= longest_in_memory(backend.definitive, budget.memory):
            return confirm_whole(for_long_words(backend, length), self.hypothesis, word_of(runs))
        if not isinstance(self.space, CountSpace):
            return []
        expected = self.hypothesis.automaton.labels[_state_after(self.hypothesis, blocks)]
        if (label := mislabelled(task, self.space.logits_of(blocks), expected)) is None:
            return []
        if backend.definitive is not backend.exact:
            warn(f"the wrong word of {length:,} symbols is too long for the module's own pass, so its weights were run")
        return [Refuted(word_of(runs) if length <= MAX_WRITTEN else (), label, str(expected), runs)]


def _state_after(hypothesis: Hypothesis, blocks: Blocks) -> int:
    """Return the automaton's state after a word, by repeated squaring of each block's map of states."""
    delta, state = hypothesis.moves.delta, hypothesis.moves.start
    for block, times in blocks:
        step = np.arange(len(delta))
        for symbol in block:
            step = delta[step, symbol]
        while times:
            state, step, times = step[state] if times % 2 else state, step[step], times // 2
    return int(state)
