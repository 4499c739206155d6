"""What the stages of one verification share, whether they compare labels or distributions.

A verification compares a model with a *specification*, an automaton that gives each word a label or a next-symbol
distribution, on the word lengths in a *scope*. It runs *stages*, such as sampling, an exhaustive test or a proof. Each
yields `Evidence`, such as a counterexample or a range of lengths that agree. A word's *margin* is the gap in logits
between its specified label and the best other one.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from cachestate.automata.moore import Word
from cachestate.backends.backend import Backend
from cachestate.extractor.observations import Observations
from cachestate.tasks.scope import Scope
from cachestate.util.budget import WORK_PER_SECOND, Budget
from cachestate.util.executors import Executor, SerialExecutor
from cachestate.verification.evidence import CheckResult, Evidence, Refuted, Tied, combine
from cachestate.verification.schedule import Stage
from cachestate.verification.word_sources import WordSource


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The optional inputs of a verification."""

    seed: int = 0
    executor: Executor = field(default_factory=SerialExecutor)  # runs batches, perhaps on several workers

    # For a specification that gives each word a label.
    words: WordSource = "uniform"  # how sampled words are drawn
    wants_proof: bool = False  # whether lower bounds on the margins are wanted, and not only agreement
    wants_certificate: bool = False  # whether those bounds will also be saved as a proof, and checked
    observations: Observations | None = None  # the model's labels for short words, if they are already known
    suspects: Sequence[Word] = ()  # words that may be counterexamples, and are run first
    known: Sequence[Evidence] = ()  # evidence that need not be found again

    # For a specification that gives the next symbol's distribution.
    tolerance: float = 0.1  # in total variation; two distributions that are further apart differ
    threshold: float = 0.0  # a symbol whose probability is below this counts as impossible


class Verifier(ABC):
    """Collects evidence about one model and one specification, a stage at a time."""

    stages: Sequence[Stage]

    def run_all(self, budget: Budget) -> CheckResult:
        """Run each stage in turn, with its share of what the earlier ones have left."""
        for stage in map(self.adjusted, self.stages):  # each is adjusted only when its turn has come
            if not stage.uses_spare_time:
                self.run(stage, budget.part(stage.share).within(work=stage.max_seconds * WORK_PER_SECOND))
            elif budget.seconds_left is not None:
                self.run(stage, budget.time_share(stage.share))
        return self.result()

    def adjusted(self, stage: Stage) -> Stage:
        """Return the stage with the budget that it should get, given the evidence so far."""
        return stage

    @abstractmethod
    def run(self, stage: Stage, budget: Budget) -> None:
        """Run one stage, and keep its evidence."""

    @abstractmethod
    def result(self) -> CheckResult:
        """Combine the evidence so far."""


def audited(backend: Backend, evidence: Sequence[Evidence], scope: Scope) -> CheckResult:
    """Recheck each counterexample (`Refuted`), and then combine the evidence.

    The backend computes the model's logits, perhaps in a faster, less precise way. Its `audit` raises if they are far
    from the model's own on a word. Its `ties`, the lengths at which it saw rounding change a label, join the evidence.
    """
    for item in evidence:
        if isinstance(item, Refuted) and item.length <= backend.task.max_length:  # a longer one was never approximated
            backend.audit(item.word)
    return combine([*evidence, *map(Tied, backend.ties)], scope)
