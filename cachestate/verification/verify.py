"""The entry point of verification: run a schedule's stages on a backend and a specification."""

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
from cachestate.verification.verifier import Settings, Verifier


@evaluating()
def verify(
    backend: Backend, spec: Spec, scope: Scope, schedule: Schedule, budget: Budget, settings: Settings | None = None
) -> CheckResult:
    """Find out how far a model agrees with a specification.

    Args:
        backend: Computes the model's logits.
        spec: Gives each word's label or, if it is a `Process`, the distribution of the next symbol.
        scope: The lengths to check, which must lie within the scope of the backend's task.
        schedule: The stages and their shares of the budget.
        budget: The work and the time that may be spent.
        settings: The seed, the executor, and anything that is already known.

    Returns:
        The length up to which every word agrees, the shortest counterexample found, and the evidence for both.
    """
    settings = settings or Settings()
    if isinstance(spec, Process):
        verifier: Verifier = DistributionVerifier(backend, spec, scope, schedule, settings)
    else:
        verifier = LabelVerifier(backend, spec, scope, schedule, settings)
    for stage in verifier.stages:
        verifier.run(stage, budget.part(verifier.share(stage)))
    return verifier.result()
