"""Verifies a model's *labels* (its answers on words) against a *specification*, a machine that gives the expected ones.

Verification goes in *stages*. They compare labels that are already known, sample words, run every word, prove lower
bounds on the margins (the gaps in logits between the expected label and the next best), and search for counterexamples.
Each stage adds evidence, and none changes another's. The known labels are the *observations*. They cover all words up
to some length, and come from one of two *engines*: "tree" runs a prefix tree of words, and "cascade" derives the labels
from the weights, by merging equal or nearly equal key-value caches. Their `behaviour` maps each word to its label.

The evidence so far is combined into a `CheckResult`. Every word agrees up to its `exact_length`, `differing` holds the
lengths at which some word is known to differ, and `refutation` is the shortest known counterexample.

The *backend* computes the logits. If the weights are available, `backend.exact` is a `ReferenceBackend`, in float64.
Its *task* says how the logits are read as labels. The *scope* is the range of lengths to check, and the *schedule*
lists the stages. A specification has a *table* if it is an explicit automaton, and is then wrapped as a `Hypothesis`. A
*certificate* is a proof that is written out, to be checked later. A margin of at most `NEAR_TIE` counts as a tie.
*Work* is in units of about one multiplication.
"""

from dataclasses import replace

from cachestate.automata.machine import as_automaton
from cachestate.automata.spec import Spec
from cachestate.automata.tabulation import unroll
from cachestate.backends.backend import Backend
from cachestate.backends.reference import ReferenceBackend
from cachestate.extractor.observations import Observations
from cachestate.extractor.prefix_tree import PrefixTree
from cachestate.proof.cases import can_bound
from cachestate.proof.checker.enumeration import checkable_length
from cachestate.tasks.readout import NEAR_TIE
from cachestate.tasks.scope import Scope
from cachestate.util.budget import Budget, generator
from cachestate.verification.bounds_stage import BoundsStage, starts_right
from cachestate.verification.counterexamples import compare_observed, confirm, first_difference
from cachestate.verification.evidence import CheckResult, Covered, Evidence
from cachestate.verification.exhaustive.stage import ExhaustiveStage
from cachestate.verification.hypothesis import Hypothesis
from cachestate.verification.judging import first_observations
from cachestate.verification.long_stages import LongStages
from cachestate.verification.margin_proofs import proof_from_margins, proof_from_observations
from cachestate.verification.one_block_stage import ProvedBySplits
from cachestate.verification.sampling import sample
from cachestate.verification.schedule import Schedule, Stage
from cachestate.verification.search.parallel import search
from cachestate.verification.verifier import Settings, Verifier, audited

# A specification without a table is *unrolled* into one by breadth-first search. Each transition takes about a
# microsecond, for stepping the specification and looking the new state up.
WORK_PER_UNROLLED_MOVE = 2e4
# The most of a stage's work that unrolling may take. It is small, since the stage passes over the table several times.
UNROLLING_SHARE = 0.1


class LabelVerifier(Verifier):
    """Compares the label that the model gives each word with the specification's."""

    def __init__(self, backend: Backend, spec: Spec, scope: Scope, schedule: Schedule, settings: Settings) -> None:
        if spec.table is not None and not isinstance(spec, Hypothesis):
            spec = Hypothesis.of(backend.task, as_automaton(spec.table))
        self.backend, self.spec, self.scope, self.schedule, self.settings = backend, spec, scope, schedule, settings
        self.stages = schedule.label_stages  # those for comparing labels, as opposed to distributions
        # The exhaustive test and the prover continue from the labels of the empty word and of single symbols.
        self.observations = settings.observations or first_observations(backend, spec, scope.max_length)
        # Whether to report lower bounds on the margins, and not only agreement. That needs the model's weights.
        self.wants_proof = settings.wants_proof and isinstance(backend.exact, ReferenceBackend)
        # The stages for long words, which need an explicit automaton.
        self.long = LongStages(backend, spec, scope, self.observations) if isinstance(spec, Hypothesis) else None
        # With sliding-window attention, a proof up to some length may cover all longer words too.
        sufficient = self.long and self.long.sufficient_length
        # The greatest length that the exhaustive test and the prover aim for.
        self.longest = min(sufficient or scope.max_length, scope.max_length)
        self.wants_proof |= sufficient is not None
        self.evidence: list[Evidence] = []
        self.exhaustive: ExhaustiveStage | None = None
        self.bounds: BoundsStage | None = None
        self.methods_run: set[str] = set()

    def adjusted(self, stage: Stage) -> Stage:
        # A stage has other limits while a requested proof by bounds is promising: it is unfinished, and has reached as
        # great a length as the exhaustive test.
        is_proving = self.wants_proof and self.bounds is not None and self.bounds.is_promising
        if not is_proving or stage.proof_share is None:
            return stage
        return replace(stage, share=stage.proof_share, max_seconds=stage.proof_seconds)

    def run(self, stage: Stage, budget: Budget) -> None:
        """Run one stage, and add its evidence.

        Three methods are for long words. "one block" proves or refutes a model of one transformer block at all lengths,
        "pumping" tests words that repeat a loop of the automaton, and "long bounds" continues the proof by bounds.
        """
        match stage.method:
            case "observations":
                self.evidence += self.compare_observations(budget)
            case "sampling":
                self.evidence += self.sample(budget)
            case "exhaustive" if stage.uses_spare_time:
                self.test_in_spare_time(budget)
            case "exhaustive":
                # It goes in front, so that its counterexample is preferred to others of the same length.
                self.evidence[:0] = self.test_exhaustively(budget)
            case "bounds":
                self.evidence += self.prove(budget)
            case "search":
                self.evidence += self.search(budget)
            case "one block" if self.long:
                self.evidence += self.long.settle_one_block(self.result(), budget)
            case "pumping" if self.long:
                self.evidence += self.long.pump(self.result(), self.settings.seed, budget)
            case "long bounds" if self.long:
                self.evidence += self.long.bound(self.result(), self.schedule.proof_rounds, budget)
        self.methods_run.add(stage.method)
        if self.long and self.long.sufficient_length:
            self.evidence += self.long.extend_by_windows(self.result())

    def result(self) -> CheckResult:
        return audited(self.backend, self.evidence, self.scope)  # also checks the counterexamples for rounding error

    def compare_observations(self, budget: Budget) -> list[Evidence]:
        """Compare the labels that are already known, and run the words that were suggested as counterexamples."""
        backend, observations, suspects = self.backend, self.observations, list(self.settings.suspects)
        hypothesis, length = self.tabulated(min(observations.length, self.scope.max_length), Budget())
        evidence: list[Evidence] = [Covered(length, frozenset(), ())]  # every word up to `length` agrees
        if not hypothesis.is_exact_fit:  # an automaton that was built to give the observed labels needs no comparison
            behaviour = observations.behaviour
            behaviour = behaviour if length == observations.length else behaviour.truncated(length)
            evidence = compare_observed(backend, behaviour, hypothesis)
        evidence += self.settings.known  # from an earlier verification
        if self.wants_proof and length == observations.length:
            evidence.append(proof_from_observations(backend, hypothesis, observations, hypothesis.is_exact_fit))
            if self.settings.wants_certificate and _is_too_coarse(observations):
                # Run the words in a prefix tree instead, which gives their true margins.
                evidence.append(
                    proof_from_observations(
                        backend, hypothesis, PrefixTree(backend, self.scope.max_length).grow(budget)
                    )
                )
        if observations.proposal is not None:  # labels of longer words, which the cascade's merges may have changed
            suspects += first_difference(backend.task, observations.proposal, hypothesis.automaton)
        # `confirm` runs a word, and returns its shortest wrong prefix, if any.
        return evidence + [
            refuted for word in suspects for refuted in confirm(backend, self.spec, word[: self.scope.max_length])
        ]

    def sample(self, budget: Budget) -> list[Evidence]:
        """Estimate the rate of agreement at the lengths past the observations, and past any proof."""
        lengths = range(max(self.observations.length, self.result().exact_length) + 1, self.scope.max_length + 1)
        rng = generator(self.settings.seed, "sampling")
        return sample(self.backend, self.spec, lengths, self.settings.words, self.schedule.samples, budget, rng)

    def test_exhaustively(self, budget: Budget) -> list[Evidence]:
        """Run every word up to the first length that is known to differ.

        Before the search stage, that length is included, so that its wrong words are counted. After it, only shorter
        words are run, since the search may have found a counterexample at a length that cannot be afforded.
        """
        checked = self.result()
        goal = min([self.longest, *(length - ("search" in self.methods_run) for length in checked.differing)])
        if goal <= max(checked.exact_length, self.observations.length):
            return []
        hypothesis, table_length = self.tabulated(self.scope.max_length if self.spec.table else goal, budget)
        if self.exhaustive is None or self.exhaustive.hypothesis is not hypothesis:
            self.exhaustive = ExhaustiveStage(
                self.backend,
                self.observations,
                hypothesis,
                self.settings.executor,
                self.schedule.max_suffixes,  # the most continuations that share one prefix's forward pass
                table_length,
            )
        stage = self.exhaustive
        evidence = stage.advance(min(goal, table_length), checked.exact_length, budget)
        if not (evidence and self.wants_proof):
            return evidence
        # Checking a certificate by enumeration runs the words again, up to a limit, so the proof stops at that limit.
        margins = stage.margins[: checkable_length(stage.moves, len(stage.margins) - 1) + 1]
        return [*evidence, proof_from_margins(self.backend, hypothesis, "enumeration", dict(enumerate(margins)))]

    def test_in_spare_time(self, budget: Budget) -> None:
        """Continue the exhaustive test, with the work that it can do in the remaining time at its measured speed."""
        if self.exhaustive is None or self.exhaustive.hypothesis is not self.spec:  # an unrolled table would be rebuilt
            return
        before = self.result()
        self.evidence[:0] = self.test_exhaustively(budget.within(work=self.exhaustive.work_in_time(budget)))
        after = self.result()
        if (after.exact_length, after.differing) != (before.exact_length, before.differing):
            budget.note_cap()  # the result now depends on the clock

    def tabulated(self, length: int, budget: Budget) -> tuple[Hypothesis, int]:
        """Return the specification as a table, and the length (at most `length`) up to which that table is right.

        A specification without a table is unrolled only as far as the budget could pay for running its words.
        """
        if isinstance(self.spec, Hypothesis):
            return self.spec, length
        task, word_work = self.backend.task, self.backend.cost.row_work(1, length + 1)
        max_moves = max(UNROLLING_SHARE * budget.work / WORK_PER_UNROLLED_MOVE, 0)
        # Symbols that the specification does not allow lead to a rejecting sink, whose label is `user_sink`.
        automaton, length = unroll(self.spec, length, task.user_sink, budget.work / word_work, max_moves)
        budget.spend(WORK_PER_UNROLLED_MOVE * automaton.states * len(automaton.alphabet))
        return Hypothesis.of(task, automaton), length

    def prove(self, budget: Budget) -> list[Evidence]:
        """Bound the margins from the weights. A later stage continues only a proof that is promising."""
        if not isinstance(hypothesis := self.spec, Hypothesis):
            return []
        if "bounds" not in self.methods_run:
            self.bounds = self.start_proof(hypothesis)
        elif self.bounds is not None and not self.bounds.is_promising:
            return []
        return [] if self.bounds is None else self.bounds.advance(self.result(), budget)

    def start_proof(self, hypothesis: Hypothesis) -> BoundsStage | None:
        """Return the prover, or None if the model allows no bounds or they would add nothing."""
        exact, observations, checked = self.backend.exact, self.observations, self.result()
        goal = min([self.longest, *(length - 1 for length in checked.differing)])
        # A certificate by bounds is checked far faster than one by enumeration, so it is worth some effort anyway.
        is_wanted = self.settings.wants_certificate and observations.engine == "tree" and goal >= observations.length
        if isinstance(checked.proof, ProvedBySplits) and checked.proof.length >= goal:  # by the "one block" stage
            return None
        if not can_bound(exact) or goal < 1 or not (is_wanted or goal > checked.exact_length):
            return None
        if not starts_right(observations, hypothesis):  # the prover assumes that words of at most one symbol are right
            return None
        rounds, executor = self.schedule.proof_rounds, self.settings.executor
        return BoundsStage(self.backend, hypothesis, goal, observations.margins[0], rounds, executor)

    def search(self, budget: Budget) -> list[Evidence]:
        """Search for a counterexample that is shorter than any known one."""
        checked = self.result()
        known = checked.refutation
        if known is not None and known.length > self.scope.max_length:  # too long for the search to start from
            known = None
        longest = self.scope.max_length if known is None else known.length - 1
        # The least and the greatest length to search. Past `affordable_length`, a single word takes too much work.
        lengths = checked.exact_length + 1, min(longest, self.backend.exact.affordable_length(self.observations.length))
        if lengths[0] > lengths[1]:
            return []
        rng = generator(self.settings.seed, "searching")
        return [*search(self.backend, self.spec, lengths, known, self.settings.executor, budget, rng)]


def _is_too_coarse(observations: Observations) -> bool:
    """Return whether the labels come from the cascade, and its one margin bound for all lengths is too small to use."""
    return observations.engine == "cascade" and observations.margins[0] <= NEAR_TIE
