"""The entry point of verification: compare a model with a specification, one stage after another.

A stage tests sampled words, tests all words up to a length, proves bounds on the logits from the weights, or searches
for a counterexample. Each adds *evidence*, such as a proof, a counterexample or a rate of agreement.
"""

from cachestate.automata.processes.process import Process
from cachestate.automata.spec import Spec
from cachestate.backends.backend import Backend
from cachestate.tasks.scope import Scope
from cachestate.util.budget import Budget
from cachestate.util.thread_pools import evaluating
from cachestate.verification.distribution_verifier import DistributionVerifier
from cachestate.verification.evidence import CheckResult
from cachestate.verification.label_verifier import LabelVerifier
from cachestate.verification.schedule import Schedule
from cachestate.verification.token_proofs import TokenListVerifier
from cachestate.verification.verifier import Settings, Verifier


@evaluating()  # without gradients
def verify(
    backend: Backend, spec: Spec, scope: Scope, schedule: Schedule, budget: Budget, settings: Settings | None = None
) -> CheckResult:
    """Find out how far a model agrees with a specification.

    Args:
        backend: Computes the model's logits.
        spec: The specification. It gives the label that the model should give each word or, if it is a `Process`, the
            distribution of the next symbol.
        scope: The word lengths to check. They must not exceed the backend's limit, `backend.task.max_length`.
        schedule: The stages and their shares of the budget.
        budget: The computation and the time that may be spent.
        settings: The random seed, the executor that runs the batches, and any evidence that is already known.

    Returns:
        The length up to which every word agrees, the shortest counterexample found, and the evidence for both.
    """
    settings = settings or Settings()
    if isinstance(spec, Process):
        verifier: Verifier = DistributionVerifier(backend, spec, scope, schedule, settings)
    else:
        # `token_backend` is set if each symbol is a list of tokens and the model can also be run on single tokens.
        kind = LabelVerifier if backend.exact.token_backend is None else TokenListVerifier
        verifier = kind(backend, spec, scope, schedule, settings)
    return verifier.run_all(budget)
