"""Verifies a one-block model, with ALiBi or with no position encoding, against an automaton on words of any length.

Such a model's answer depends only on the last token and on the counts of the symbols, which ALiBi discounts by their
distance. A word's *margin* is the gap in logits between the automaton's label and the best other one, and is negative
if the model is wrong. Branch and bound over the counts (see `proof/any_length/`) finds the shortest word whose margin
is not safely above 0, and so proves all shorter lengths. Margins often fall through 0 only slowly as words grow, so a
second search finds the shortest word whose margin is safely below 0. The lengths in between stay undecided.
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

# A word counts as wrong only if margin <= -LONG_SUM_ERROR * logit_size, where logit_size is a typical largest absolute
# logit. Summing the attention over a million tokens in another order changes the margin by less than that.
LONG_SUM_ERROR = 1e-11


@dataclass(frozen=True)
class ProvedBySplits(Proved):
    """A proof by branch and bound over counts. `search` holds its tree of splits, from which a checker repeats it."""

    search: ShortestWordSearch = field(kw_only=True)


class OneBlockStage:
    """One step of verification. It holds two searches, `proof` and `refutation`, which `advance` starts or continues.

    Each looks for the shortest word whose margin is at most its `target`. It keeps the shortest so far as `word`, with
    `word_margin`, which is infinite if there is none. All margins exceed the target up to its `length`.

    Args:
        backend: Computes the model's logits.
        hypothesis: The automaton under test.
        method: The name under which the proof is reported: "counts", or "discounted counts" for ALiBi.
        space: Divides the words into regions, and bounds the margins on each.
        empty_margin: The margin of the empty word, which is known to be right.
    """

    def __init__(
        self, backend: Backend, hypothesis: Hypothesis, method: str, space: Space, empty_margin: float
    ) -> None:
        self.backend, self.hypothesis, self.method, self.space = backend, hypothesis, method, space
        self.empty_margin = empty_margin - backend.rounding
        # The searches compute in float64, and a margin may be smaller by `backend.rounding` in the model's own
        # arithmetic. What is left must exceed `NEAR_TIE`, the least margin that is trusted.
        self.proof = ShortestWordSearch(space, NEAR_TIE + backend.rounding)
        self.refutation = ShortestWordSearch(space, -LONG_SUM_ERROR * space.model.logit_size - backend.rounding)

    def advance(self, longest: float, budget: Budget) -> list[Evidence]:
        """Continue on the words of up to that length, which may be infinite, and return all evidence so far."""
        proof, refutation = self.proof.run(longest, budget), self.refutation
        if refutation.target < proof.word_margin < np.inf:  # the first word that cannot be proved has a margin near 0
            refutation.run(longest, budget)
        evidence: list[Evidence] = []
        if isinstance(self.space, CountSpace):  # with ALiBi, too few words are tried to show a trend in the margins
            evidence.append(LeastMargins(proof.least_margins | refutation.least_margins))
        is_wrong = proof.word_margin <= refutation.target
        if (blocks := proof.word if is_wrong else refutation.word) is not None:
            evidence += self._confirmed(blocks, budget)
        if not self.empty_margin > NEAR_TIE:
            return evidence
        # `max_length` limits only the lengths whose margins are listed. `reach` is the greatest length that is proved.
        listed = range(1, int(min(proof.length, self.backend.task.max_length)) + 1)
        margins = {0: self.empty_margin} | dict.fromkeys(listed, proof.margin - self.backend.rounding)
        reasons = {}
        if proof.length < longest and proof.is_finished:
            # The search ended either at a word with a small margin, of length `stop`, or at a region it cannot split.
            reasons[int(proof.length) + 1] = NEAR_TIE_REASON if proof.length + 1 == proof.stop else LOOSE_BOUND
        return [*evidence, ProvedBySplits(self.method, margins, reasons=reasons, reach=proof.length, search=proof)]

    def _confirmed(self, blocks: Blocks, budget: Budget) -> list[Refuted]:
        """Return a list with the word as a counterexample if the model gets it wrong, and otherwise an empty list.

        `blocks` is the word as pairs (block of symbols, repetitions). It is run by `backend.definitive`, the model as
        the user runs it, if that fits in memory. Otherwise its logits are computed from its counts of symbols, which is
        possible only without ALiBi.
        """
        backend, task = self.backend, self.backend.task
        runs = tidied(tuple((task.decode(block), times) for block, times in blocks))
        if (length := length_of(runs)) <= longest_in_memory(backend.definitive, budget.memory):
            return confirm_whole(for_long_words(backend, length), self.hypothesis, word_of(runs))
        if not isinstance(self.space, CountSpace):
            return []
        expected = self.hypothesis.automaton.labels[_state_after(self.hypothesis, blocks)]
        if (label := mislabelled(task, self.space.logits_of(blocks), expected)) is None:
            return []
        if backend.definitive is not backend.exact:  # `exact` runs the weights in float64, as the searches do
            warn(f"the wrong word of {length:,} symbols is too long for the module's own pass, so its weights were run")
        return [Refuted(word_of(runs) if length <= MAX_WRITTEN else (), label, str(expected), runs)]


def _state_after(hypothesis: Hypothesis, blocks: Blocks) -> int:
    """Return the automaton's state after a word, by repeated squaring of each block's transition function."""
    delta, state = hypothesis.moves.delta, hypothesis.moves.start
    for block, times in blocks:
        step = np.arange(len(delta))  # [state] the state to which the block leads
        for symbol in block:
            step = delta[step, symbol]
        while times:
            state, step, times = step[state] if times % 2 else state, step[step], times // 2
    return int(state)
