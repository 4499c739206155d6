"""Proofs from a model's weights when each symbol of the automaton is written as a list of tokens.

Verification runs in *stages*, such as sampling or testing all words. The stage "bounds" proves from the weights that
each *margin*, the gap in logits between the expected label and the next best, is positive. It needs one token for each
symbol. So the automaton is rewritten as one that reads single tokens, its *image* (see `automata/substitution.py`), and
the model is verified against the image. The proof and any counterexample are then translated back to symbols.
"""

from dataclasses import dataclass, field, replace

from cachestate.automata.machine import Automaton
from cachestate.automata.substitution import Substitution
from cachestate.backends.callable import LogitMismatch
from cachestate.backends.mixed_precision import MixedPrecisionBackend, PrecisionError
from cachestate.tasks.readout import Argmax
from cachestate.tasks.scope import UpTo
from cachestate.tasks.task import Task
from cachestate.tasks.token_task import substitution_of
from cachestate.util.budget import Budget
from cachestate.util.errors import Error, warn
from cachestate.verification.counterexamples import confirm
from cachestate.verification.evidence import CheckResult, Evidence, Proved
from cachestate.verification.hypothesis import Hypothesis
from cachestate.verification.label_verifier import LabelVerifier
from cachestate.verification.schedule import Stage
from cachestate.verification.verifier import Settings

# The fraction of the remaining budget for verifying the image. It is large, since words run far faster when each symbol
# is a single token than when it is a list of them.
TOKEN_SHARE = 0.85


@dataclass(frozen=True)
class ProvedOnTokens(Proved):
    """A proof whose lengths count symbols. It is derived from `token_proof`, whose lengths count tokens."""

    substitution: Substitution = field(kw_only=True)  # the tokens of each symbol and of each label
    max_length: int = field(kw_only=True)  # in symbols; the image was made for words of up to this length
    token_task: Task = field(kw_only=True)  # how the model is read when each token is a symbol
    image: Hypothesis = field(kw_only=True)
    token_proof: Proved = field(kw_only=True)


class TokenListVerifier(LabelVerifier):
    """A `LabelVerifier` whose first "bounds" stage verifies the model against the image. Later ones do nothing."""

    def adjusted(self, stage: Stage) -> Stage:
        return replace(stage, share=TOKEN_SHARE) if stage.method == "bounds" else stage

    def prove(self, budget: Budget) -> list[Evidence]:
        """Verify the model against the image, and return any proof and counterexample in terms of symbols.

        This needs an explicit automaton (a `Hypothesis`), and a model whose label is its top output (`Argmax`).
        """
        spec, task = self.spec, self.backend.task
        if "bounds" in self.methods_run or not isinstance(spec, Hypothesis) or type(task.readout) is not Argmax:
            return []
        # The length to prove, in symbols. It stays below that of any known wrong word.
        goal = max(min([self.longest, *(length - 1 for length in self.result().differing)]), 0)
        substitution = substitution_of(task)
        try:
            image = substitution.image(spec.automaton, goal)
        except Error as error:
            warn(f"there is no proof from the weights, since {error}")
            return []
        token_task, hypothesis, result = self._verify_image(image, substitution.token_counts(goal)[-1], budget)
        suspect = substitution.preimage(spec.automaton, result.refutation.word) if result.refutation else None
        evidence: list[Evidence] = [*confirm(self.backend, spec, suspect)]  # runs the word again, as symbols
        if (proof := result.proof) is None:
            return evidence
        least = proof.least_margin or 0.0  # for proved lengths that have no entry in `proof.margins`
        # A length in symbols is proved if every number of tokens that its words can have is. It gets the least margin.
        counts = {length: substitution.token_counts(length) for length in range(goal + 1)}
        margins = {
            length: min(proof.margins.get(count, least) for count in counts[length])
            for length in counts
            if counts[length][-1] <= proof.length
        }
        reason = result.reason_at(proof.length + 1)  # why the proof on tokens goes no further
        proved = ProvedOnTokens(
            proof.method,
            margins,
            reasons={len(margins): reason} if reason and len(margins) <= goal else {},
            substitution=substitution,
            max_length=goal,
            token_task=token_task,
            image=hypothesis,
            token_proof=proof,
        )
        return [proved, *evidence]

    def _verify_image(self, image: Automaton, tokens: int, budget: Budget) -> tuple[Task, Hypothesis, CheckResult]:
        """Verify the model on strings of up to `tokens` tokens, and start again if rounding was underestimated."""
        backend = self.backend.exact.token_backend
        assert isinstance(backend, MixedPrecisionBackend)
        task = replace(backend.task, scope=UpTo(tokens))
        backend, hypothesis = backend.with_task(task), Hypothesis.of(task, image)
        settings = Settings(
            seed=self.settings.seed,
            executor=self.settings.executor,
            wants_proof=True,
            wants_certificate=self.settings.wants_certificate,
        )
        while True:
            try:
                verifier = LabelVerifier(backend, hypothesis, task.scope, self.schedule.without("sampling"), settings)
                return task, hypothesis, verifier.run_all(budget)
            except PrecisionError:  # the error of the fast float32 pass came close to what was allowed for it
                backend = backend.without_float32()
            except LogitMismatch as mismatch:  # cachestate's logits differ from the model's own by `mismatch.gap`
                if not mismatch.is_rounding:
                    raise
                backend = backend.with_error(mismatch.gap)
