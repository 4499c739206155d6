"""What the stages of one verification share, whether they compare labels or distributions.

A verification compares a model with a specification, on the word lengths in a *scope*. A label's *margin* is the gap in
logits to another label.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from cachestate.automata.moore import Word
from cachestate.backends.backend import Backend
from cachestate.extractor.observations import Observations
from cachestate.tasks.scope import Scope
from cachestate.util.budget import Budget
from cachestate.util.executors import Executor, SerialExecutor
from cachestate.verification.evidence import CheckResult, Evidence, Refuted, Tied, combine
from cachestate.verification.sampling import WordSource
from cachestate.verification.schedule import Stage


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The optional inputs of a verification."""

    seed: int = 0
    executor: Executor = field(default_factory=SerialExecutor)  # runs batches, perhaps on several workers

    # For a specification that gives each word a label.
    words: WordSource = "uniform"  # how sampled words are drawn
    wants_proof: bool = False  # whether lower bounds on the margins are wanted, and not only agreement
    wants_certificate: bool = False  # whether such a proof will also be written out and checked
    observations: Observations | None = None  # labels that a learner has already collected
    suspects: Sequence[Word] = ()  # words that may be counterexamples, and are run first
    known: Sequence[Evidence] = ()  # evidence that need not be found again

    # For one that gives the next symbol's distribution.
    tolerance: float = 0.1  # in total variation; two distributions that are further apart differ
    threshold: float = 0.0  # a symbol to which the specification gives a lower probability is not allowed


class Verifier(ABC):
    """Collects evidence about one model and one specification, a stage at a time."""

    stages: Sequence[Stage]

    def share(self, stage: Stage) -> float:
        """Return the part of the remaining budget that a stage gets."""
        return stage.share

    @abstractmethod
    def run(self, stage: Stage, budget: Budget) -> None:
        """Run one stage, and keep its evidence."""

    @abstractmethod
    def result(self) -> CheckResult:
        """Combine the evidence so far."""


def audited(backend: Backend, evidence: Sequence[Evidence], scope: Scope) -> CheckResult:
    """Combine the evidence, and raise if the backend's logits were too imprecise on a counterexample (`Refuted`).

    The backend, which computes the model's logits, adds its *ties*: the lengths at which it saw rounding change a
    label.
    """
    for item in evidence:
        if isinstance(item, Refuted):
            backend.audit(item.word)
    return combine([*evidence, *map(Tied, backend.ties)], scope)
