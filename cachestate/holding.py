"""The model held against one automaton: each stage is asked in turn, and only adds evidence."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cachestate.automata.compare import opened
from cachestate.automata.levelled.cover import Covers
from cachestate.automata.machine import Automaton
from cachestate.automata.moore import Word
from cachestate.base.budget import Budget, generator
from cachestate.base.crew import Alone, Crew
from cachestate.extractor import rates
from cachestate.extractor.fitting import Fitted
from cachestate.extractor.sampling import Words, sample
from cachestate.extractor.searching import search
from cachestate.extractor.streaming import Streaming
from cachestate.extractor.survey import Survey
from cachestate.extractor.tree.engine import Tree
from cachestate.proof.cases import can_bound
from cachestate.proof.checker.enumeration import checkable_length
from cachestate.proving import ProvedByBounds, Proving
from cachestate.question.evidence import (
    LOOSE_BOUND,
    NEAR_A_TIE,
    Covered,
    Evidence,
    Proved,
    Refuted,
    Standing,
    Tied,
    weigh,
)
from cachestate.question.fast.scout import Scout
from cachestate.question.options import Options
from cachestate.question.question import Question
from cachestate.question.readout import NEAR_TIE, Support
from cachestate.question.runner import Reference, Runner

# Each is a share of what the stages before it have left.
SAMPLING_SHARE = 0.3  # it mostly ends far sooner, when it has its words
FIRST_PROOF_SHARE = 0.2  # enough for most proofs that can be had, and to see whether bounds beat trying words
WANTED_PROOF_SHARE = 0.85  # a proof that the user asked for settles what no search can
OFFERED_PROOF_SHARE = 0.5  # one that nobody asked for must leave the stream as much
RETRIAL_SHARE = 0.5  # for the tree, where the cascade's margin is too thin to prove anything
FIRST_STREAM_SHARE = 0.05  # a flaw among short words is found here, and then no later stage has anything to do
SEARCH_SHARE = 0.4  # it mostly ends sooner, when it has stopped gaining
SHORT_SEARCH_SHARE = 0.15  # before a wanted proof that goes well, and meets the closest calls by itself
STREAM_SHARE = 0.9  # the rest is for confirming its word, and writing the answer


@dataclass(frozen=True)
class Subject:
    automaton: Automaton
    # The same with the readout's own labels, which is what proofs are about. They differ only with --accept.
    detailed: Automaton
    is_exact_fit: bool = False  # it was made to equal the survey, so there is nothing to count

    @staticmethod
    def of(question: Question, automaton: Automaton, detailed: Automaton, is_exact_fit: bool = False) -> "Subject":
        if not question.has_empty and detailed.labels[detailed.start] == question.sink:
            detailed = opened(detailed)  # a label that is never read must not make every word dead
        return Subject(automaton, detailed, is_exact_fit)

    @staticmethod
    def expected(question: Question, automaton: Automaton, fitted: Fitted) -> "Subject":
        """The user's automaton, on the question's alphabet."""
        automaton = automaton.minimal()
        if question.accept is None:
            return Subject.of(question, automaton, automaton)
        if question.parting(question.shown_automaton(fitted.detailed), automaton) is None:
            return Subject.of(question, automaton, fitted.detailed)
        return Subject.of(question, automaton, question.support_of(automaton))  # a guess


@dataclass(frozen=True)
class Holder:
    scout: Scout
    survey: Survey
    options: Options
    words: Words = "uniform"
    crew: Crew = field(default_factory=Alone)

    @property
    def runner(self) -> Runner:
        return self.scout.exact

    def asking(self, question: Question) -> "Holder":
        """A copy for a question that leaves some outputs unscored. The survey's margins remain lower bounds."""
        assert isinstance(readout := question.readout, Support)
        survey, proposal = self.survey, self.survey.proposal
        covers = Covers(survey.behaviour.renamed(readout.restricted))
        survey = replace(survey, covers=covers, proposal=proposal and proposal.renamed(readout.restricted))
        return replace(self, scout=self.scout.asking(question), survey=survey)

    def evidence(
        self, subject: Subject, leads: Sequence[Word], wants_proof: bool, budget: Budget, known: Sequence[Evidence] = ()
    ) -> list[Evidence]:
        """`leads` are words that are worth a forward pass, and what is `known` need not be found again."""
        runner, survey, automaton = self.runner, self.survey, subject.automaton
        question, wants_proof = runner.question, wants_proof and isinstance(runner, Reference)
        found: list[Evidence] = [Covered(survey.length, frozenset(), ())]
        if not subject.is_exact_fit:
            found = rates.count(self.scout, survey.behaviour, automaton)
        found += known
        if wants_proof:
            found += self.surveyed_proofs(subject, budget.part(RETRIAL_SHARE))
        if survey.proposal is not None:
            leads = [*leads, *rates.first_difference(question, survey.proposal, automaton)]
        for lead in leads:
            found += rates.confirm(self.scout, automaton, lead)
        rng = generator(self.options.seed, "sampling")
        found += sample(self.scout, automaton, survey.length, self.words, budget.part(SAMPLING_SHARE), rng)

        # A stream's evidence goes in front: of all the wrong words of its length, it has the first.
        stream = Streaming(self.scout, survey, automaton, subject.detailed, self.provable_length(subject), self.crew)
        found[:0] = self.streamed(subject, stream, found, 0, wants_proof, budget.part(FIRST_STREAM_SHARE))
        proving = self.proving(subject, found)
        found += self.bounded(subject, proving, found, budget.part(FIRST_PROOF_SHARE))
        is_promising = proving is not None and proving.is_promising
        share = SHORT_SEARCH_SHARE if is_promising and wants_proof else SEARCH_SHARE
        found += self.searched(subject, found, budget.part(share))
        if is_promising:
            share = WANTED_PROOF_SHARE if wants_proof else OFFERED_PROOF_SHARE
            found += self.bounded(subject, proving, found, budget.part(share))
        found[:0] = self.streamed(subject, stream, found, 1, wants_proof, budget.part(STREAM_SHARE))
        self.standing(found)
        return found

    def standing(self, found: Sequence[Evidence]) -> Standing:
        """Weigh the evidence. Raises if the quick runner is far from the own pass on one of its counterexamples."""
        for refuted in found:
            if isinstance(refuted, Refuted):
                self.scout.audit(refuted.word)
        return weigh([*found, *map(Tied, self.scout.ties)], self.runner.question.length)

    def streamed(
        self,
        subject: Subject,
        stream: Streaming,
        found: Sequence[Evidence],
        short_by: int,
        proves: bool,
        budget: Budget,
    ) -> list[Evidence]:
        """Every word, up to `short_by` symbols short of the first length that is known to differ."""
        question, standing = self.runner.question, self.standing(found)
        goal = min(standing.differing) - short_by if standing.differing else question.length
        evidence = stream.advance(goal, standing.exact_length, budget)
        if not (evidence and proves):
            return evidence
        margins = stream.margins[: checkable_length(stream.moves, len(stream.margins) - 1) + 1]
        return [*evidence, self.proof(subject, "enumeration", dict(enumerate(margins)))]

    def surveyed_proofs(self, subject: Subject, budget: Budget) -> list[Proved]:
        """Where a survey's labels are the subject's, its margins make that a proof."""
        surveys = [self.survey]
        if self.options.certify and self.survey.engine == "cascade" and self.survey.margins[0] <= NEAR_TIE:
            surveys.append(Tree(self.scout).grow(budget))  # which has a margin for each length, not one for all
        return [self.surveyed_proof(subject, survey) for survey in surveys]

    def surveyed_proof(self, subject: Subject, survey: Survey) -> Proved:
        agreed = survey.length
        if not (subject.is_exact_fit and survey is self.survey):
            agreed = survey.behaviour.compare(subject.detailed).exact_length
        margins = dict(enumerate(survey.margins[: min(agreed, self.provable_length(subject)) + 1]))
        if survey.merges is None:
            return self.proof(subject, "enumeration", margins)
        return replace(self.proof(subject, "cascade", margins), float32_margin=survey.merges.float32_margin)

    def provable_length(self, subject: Subject) -> int:
        """As far as a proof about the detailed automaton is one about the subject."""
        question = self.runner.question
        if question.accept is None:
            return question.length
        return question.agreed_length(question.shown_automaton(subject.detailed), subject.automaton)

    def proof(self, subject: Subject, method: str, margins: dict[int, float]) -> Proved:
        """Of the lengths that count as proved. A near tie does not, and nor does a proof about no word.

        The margins are net of the model's own rounding, so that they hold both in float64 and in its own arithmetic.
        """
        question = self.runner.question
        margins = {length: margin - self.scout.rounding for length, margin in margins.items()}
        # The cascade has one bound for all lengths, so a small one shows no tie at any of them.
        why = LOOSE_BOUND if method == "cascade" else NEAR_A_TIE
        reasons = {length: why for length, margin in margins.items() if not margin > NEAR_TIE}
        margins = {length: margin for length, margin in margins.items() if margin > NEAR_TIE}
        if question.sink is not None:  # a word's label then rests on those of all its prefixes
            unbroken = Proved("", margins).length
            margins = {length: margin for length, margin in margins.items() if length <= unbroken}
        if 1 not in margins and (not question.has_empty or subject.detailed.label(()) is None):
            margins.pop(0, None)
        return Proved(method, margins, reasons=reasons)

    def proving(self, subject: Subject, found: Sequence[Evidence]) -> Proving | None:
        """A proof from the weights, where there can be one and it is of use."""
        question, survey, standing = self.runner.question, self.survey, self.standing(found)
        goal = min(standing.differing, default=question.length + 1) - 1
        # A certificate by bounds is checked far sooner than one by enumeration, so it is worth a little effort anyway.
        is_wanted = self.options.certify and survey.engine == "tree" and goal >= survey.length
        if not can_bound(self.runner) or goal < 1 or not (is_wanted or goal > standing.exact_length):
            return None
        # Bounds start at one symbol. That the empty word gets its label, and allows what it should, is for the survey.
        if survey.length < 1 or survey.behaviour.truncated(1).compare(subject.detailed).counterexample is not None:
            return None
        length = min(goal, self.provable_length(subject))
        return Proving(self.runner, subject.detailed, length, NEAR_TIE + self.scout.rounding)

    def bounded(
        self, subject: Subject, proving: Proving | None, found: Sequence[Evidence], budget: Budget
    ) -> list[Evidence]:
        """For the lengths short of the first that is known to differ."""
        if proving is None or (bounded := proving.advance(self.standing(found), budget)) is None:
            return []
        plain = self.proof(subject, "bounds", {0: self.survey.margins[0]} | bounded.margins)
        proof = ProvedByBounds(
            "bounds", plain.margins, reasons={**bounded.reasons, **plain.reasons}, hints=bounded.hints
        )
        return [proof, *rates.confirm(self.scout, subject.automaton, bounded.suspect)]

    def searched(self, subject: Subject, found: Sequence[Evidence], budget: Budget) -> list[Evidence]:
        """A word that differs, shorter than any that is known."""
        question, standing = self.runner.question, self.standing(found)
        shortest = standing.exact_length + 1
        longest = question.length if standing.refutation is None else len(standing.refutation.word) - 1
        longest = min(longest, rates.affordable_length(self.runner, self.survey.length))
        if shortest > longest:
            return []
        rng = generator(self.options.seed, "searching")
        lengths = shortest, longest
        return [*search(self.scout, subject.automaton, lengths, standing.refutation, self.crew, budget, rng)]
