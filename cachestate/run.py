"""A run by labels: survey the model, fit an automaton, and hold the model against that and against each expected one.

Surveying and fitting never see an expected automaton.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cachestate.automata.machine import Automaton
from cachestate.automata.moore import Word
from cachestate.base.budget import WORK_PER_SECOND, Budget
from cachestate.base.crew import Alone, Crew
from cachestate.base.interrupts import ASKED
from cachestate.base.pools import evaluating
from cachestate.extractor.fitting import Fitted, fit_automaton
from cachestate.extractor.rates import confirm
from cachestate.extractor.sampling import words_for
from cachestate.extractor.survey import Survey
from cachestate.extractor.surveying import surveys
from cachestate.holding import Holder, Subject
from cachestate.proof.cases import can_bound
from cachestate.question.evidence import Covered, Evidence, Proved, Refuted, Standing, Streamed, weigh
from cachestate.question.fast.scout import Scout
from cachestate.question.options import Options
from cachestate.question.question import Question
from cachestate.question.runner import Runner

# Without --seconds, the work that takes about this long on two cores: short enough to wait for at a terminal.
SECONDS = 30.0
CERTIFY_SECONDS = 90.0
EXPECT_SECONDS = 30.0  # more, for each expected automaton, since a proof is then attempted
GROWTH_SECONDS = 12.0  # at most: a learner that needs longer is listing the model's noise

# Each is a share of what the stages before it have left.
TREE_SHARE = 0.5  # the last symbol costs as much as all before it, so more would buy next to nothing
TREE_SHARE_BEFORE_BOUNDS = 0.1  # with --certify, where bounds reach further than words can
GROWTH_SHARE = 0.4
SUBJECT_WEIGHT = 4  # the user's automata get this many times what our own does, when it is another


@dataclass(frozen=True)
class Held:
    subject: Subject
    standing: Standing
    question: Question  # the run's own, or one that leaves out the outputs that the subject never names


@dataclass(frozen=True)
class Run:
    scout: Scout
    options: Options
    survey: Survey
    fitted: Fitted
    extracted: Held
    expected: list[Held]
    seconds_left: float | None
    was_interrupted: bool

    @property
    def runner(self) -> Runner:
        return self.scout.exact

    @property
    def engine(self) -> str:
        return self.survey.engine

    @property
    def growth(self) -> list[int]:
        return self.survey.covers.growth

    @property
    def standing(self) -> Standing:
        return self.extracted.standing

    @property
    def fits(self) -> bool:
        return self.fitted.explains or self.standing.is_exact

    @property
    def covered_length(self) -> int:
        """Every word up to here was run, and compared with the extracted automaton or an expected one."""
        return max([self.survey.length, *(streamed.length for streamed in self._streams)])

    @property
    def min_margin(self) -> float:
        return min([self.survey.min_margin, *(streamed.min_margin for streamed in self._streams)])

    @property
    def stopped(self) -> str | None:
        """Why the covered length is short of the range."""
        if self.covered_length == self.runner.question.length:
            return None
        if self.was_interrupted:
            return "interrupt"
        standing = [self.extracted, *self.expected][-1].standing
        if (
            self.survey.engine == "tree"
            and self.fitted.fit == "core"
            and standing.exact_length + 1 in standing.differing
        ):
            return "difference"
        return "seconds" if self._streams else self.survey.stopped

    def is_by_cascade(self, standing: Standing) -> bool:
        return self.engine == "cascade" and standing.exact_length <= self.survey.length

    @property
    def _streams(self) -> list[Streamed]:
        return [held.standing.streamed for held in (self.extracted, *self.expected) if held.standing.streamed]


def budget_for(options: Options, expected: int = 0) -> Budget:
    """The clock starts here."""
    seconds = _usual_seconds(options) + expected * EXPECT_SECONDS
    return Budget.of(seconds, options.seconds, options.memory, options.progress)


def _usual_seconds(options: Options) -> float:
    return CERTIFY_SECONDS if options.certify else SECONDS


@evaluating()
def run(scout: Scout, options: Options, expected: Sequence[Automaton], budget: Budget, crew: Crew | None = None) -> Run:
    runner = scout.exact
    words = words_for(runner, options.words)
    usual = _usual_seconds(options)
    # Under a cap too, the tree gets the part that it would get without one.
    own_share = usual / (usual + len(expected) * EXPECT_SECONDS)
    tree_share = TREE_SHARE_BEFORE_BOUNDS if options.certify and can_bound(runner) else TREE_SHARE
    for survey in surveys(scout, options, budget, own_share * tree_share):
        growing = budget.part(GROWTH_SHARE).within(work=GROWTH_SECONDS * WORK_PER_SECOND)
        fitted = fit_automaton(scout, survey, options, growing)
        if fitted.is_settled:
            break

    # The last expected automaton is the run's subject. It comes first, so that any proof that it shares is its own.
    question = runner.question
    subjects = [Subject.expected(question, automaton, fitted) for automaton in reversed(expected)]
    is_exact_fit = fitted.fit == "exact" and survey.proposal is None
    subjects.append(Subject.of(question, fitted.automaton, fitted.detailed, is_exact_fit))
    *others, extracted = _hold_all(Holder(scout, survey, options, words, crew or Alone()), subjects, budget)
    return Run(scout, options, survey, fitted, extracted, others[::-1], budget.seconds_left, ASKED.is_set())


def _hold_all(holder: Holder, subjects: Sequence[Subject], budget: Budget) -> list[Held]:
    """The last subject is the extracted automaton. Those that are alike over the range share their evidence."""
    question, own = holder.runner.question, subjects[-1]
    groups: dict[int, list[int]] = {}  # by the first of each
    for number, subject in enumerate(subjects):
        first = next((first for first in groups if _are_alike(question, subjects[first], subject)), number)
        groups.setdefault(first, []).append(number)

    evidence: dict[int, list[Evidence]] = {}
    held: dict[int, Held] = {}
    weights = [1 if subjects[first] is own else SUBJECT_WEIGHT for first in groups]
    for place, (first, members) in enumerate(groups.items()):
        subject = subjects[first]
        if subjects[members[-1]] is own and own.is_exact_fit and question.accept is None:
            subject = replace(subject, is_exact_fit=True)
        partings = [
            question.parting(subject.automaton, subjects[other].automaton) for other in groups if other != first
        ]
        leads = [word for word in partings if word is not None] + _refuting_words(question, evidence)
        wants_proof = holder.options.certify or subjects[first] is not own
        part = budget.part(weights[place] / sum(weights[place:]))
        evidence[first] = holder.evidence(subject, leads, wants_proof, part)
        if subjects[first] is not own and (again := _on_named_outputs(holder, subject, evidence[first], part)):
            held |= {number: again for number in members if subjects[number] is not own}

    for first, members in groups.items():
        found = evidence[first] + _from_the_others(holder, subjects, evidence, first)
        held = {number: Held(subjects[number], holder.standing(found), question) for number in members} | held
    return [held[number] for number in range(len(subjects))]


def _on_named_outputs(holder: Holder, subject: Subject, found: Sequence[Evidence], budget: Budget) -> Held | None:
    """Where the model differs from a specification, hold it again on only the outputs that the specification names.

    Agreement on all outputs implies agreement on some, so that much is kept. Trying all outputs first lets a model that
    agrees share one proof between the specification and the extracted automaton.
    """
    question, standing = holder.runner.question.restricted_to(subject.automaton), holder.standing(found)
    if question is holder.runner.question or not standing.differing:
        return None
    holder = holder.asking(question)
    known: list[Evidence] = [Covered(standing.exact_length, frozenset(), ())]
    known += [one for one in found if isinstance(one, Proved)]
    leads = [one.word for one in found if isinstance(one, Refuted)]
    again = holder.evidence(replace(subject, is_exact_fit=False), leads, True, budget, known)
    return Held(subject, holder.standing(again), question)


def _are_alike(question: Question, one: Subject, other: Subject) -> bool:
    """One that leaves a word without a label is not like one that claims a label for it."""
    if one.automaton.is_partial or other.automaton.is_partial:
        return one.automaton == other.automaton
    starts_alike = not question.has_empty or one.automaton.label(()) == other.automaton.label(())
    return starts_alike and question.parting(one.automaton, other.automaton) is None


def _refuting_words(question: Question, evidence: dict[int, list[Evidence]]) -> list[Word]:
    refutations = [weigh(found, question.length).refutation for found in evidence.values()]
    return [refuted.word for refuted in refutations if refuted is not None]


def _from_the_others(
    holder: Holder, subjects: Sequence[Subject], evidence: dict[int, list[Evidence]], first: int
) -> list[Evidence]:
    """What was found about other automata also holds for this one, as far as the two agree."""
    question, automaton = holder.runner.question, subjects[first].automaton
    others = {other: found for other, found in evidence.items() if other != first}
    passed_on: list[Evidence] = []
    for word in _refuting_words(question, others):
        passed_on += confirm(holder.scout, automaton, word)
    for other, found in others.items():
        if subjects[other].automaton.is_partial:  # its words without a label were never compared
            continue
        agreed = question.agreed_length(automaton, subjects[other].automaton)
        exact = min(weigh(found, question.length).exact_length, agreed)
        passed_on.append(Covered(exact, frozenset(), ()))
    return passed_on
