"""The kinds of evidence that verification produces, and `combine`, which turns them into one `CheckResult`.

Verification compares the labels that a model gives to words with a specification's, over a *scope*: a range of lengths.
Each of its stages adds evidence, and none changes another's. Only `combine` decides how far the model agrees: a
counterexample always wins, and samples never raise the *exact length*, up to which every word is known to agree. A
*margin* is the gap in logits between a word's label and the next best. A *tie* is a word whose label changes with
rounding. The specification is a machine, which may give next-symbol probabilities instead of labels.

`BUDGET`, `LOOSE_BOUND`, `NEAR_TIE_REASON` and `PAST_A_DIFFERENCE` say why a length is not proved: the budget ended, the
bounds were too weak, a margin is within rounding, or a shorter word is wrong.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

from cachestate.automata.moore import Word
from cachestate.automata.runs import Runs, format_runs, length_of, runs_of
from cachestate.proof.reasons import BUDGET, LOOSE_BOUND, NEAR_TIE_REASON, PAST_A_DIFFERENCE
from cachestate.tasks.scope import Scope
from cachestate.util.errors import Error


@dataclass(frozen=True)
class Rate:
    """The share of some words on which the model agrees with the specification."""

    share: float
    samples: int | None  # None if every word was counted
    low: float  # the ends of a 95% interval; both equal `share` if every word was counted
    high: float


@dataclass(frozen=True)
class Agreement:
    """The rate of agreement at one length, with the fields of `Rate`, overall and for each expected label."""

    length: int
    # The share among the words that avoid the specification's rejecting sink, unless the user chose how to draw words.
    share: float
    samples: int | None
    low: float = 0.0
    high: float = 1.0
    by_label: dict[str, Rate] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Covered:
    """Every word of up to `length` symbols was compared with the specification."""

    length: int
    differing: frozenset[int]  # the lengths at which some word got another label
    rows: tuple[Agreement, ...]  # the rate of agreement at each length; it may be left out where all words agree


@dataclass(frozen=True)
class Enumerated(Covered):
    """A `Covered` from the exhaustive test, which ran the words and did not reuse labels from automaton learning."""

    min_margin: float  # the smallest margin at the lengths before the first that differs


@dataclass(frozen=True)
class Proved:
    """At each length in `margins`, every word gets the expected label with at least that margin."""

    # "cascade" (merging equal key-value caches), "bounds" (branch and bound), "enumeration" (running every word), or
    # "counts" (branch and bound over counts of symbols, for a model of one block). With ALiBi the last is called
    # "discounted counts", since a symbol counts for less the further back it is.
    method: str
    margins: Mapping[int, float]
    float32_margin: float | None = None  # a margin that also allows for float32 rounding, if that was bounded
    reasons: Mapping[int, str] = field(default_factory=dict)  # why a length is not proved, unless the budget ended
    # All lengths up to this one, which may be infinite, are proved too. At those that are not in `margins`, every word
    # has a margin of at least `least_margin`.
    reach: float = -1

    @property
    def listed_length(self) -> int:
        """The length up to which all lengths are listed in `margins`."""
        return _last_consecutive(self.margins)

    @property
    def length(self) -> int:
        """The length up to which all lengths are proved. For a proof of every length, it is `listed_length`."""
        return max(self.listed_length, int(self.reach) if self.reach < math.inf else -1)

    @property
    def least_margin(self) -> float | None:
        """A lower bound on the margins of all words up to `length`, or None if no length is proved."""
        return min((self.margins[length] for length in range(self.listed_length + 1)), default=None)

    def covers(self, length: int) -> bool:
        """Return whether that length is proved."""
        return length in self.margins or length <= self.reach


@dataclass(frozen=True)
class Refuted:
    """A counterexample: a word to which the model gives the wrong label when it is run alone, and not in a batch.

    Usually it has been cut to its shortest wrong prefix. The prefixes of a long word may not have been checked.
    """

    word: Word
    model_label: str
    automaton_label: str
    # For a word that is too long for a forward pass, its run-length encoding. `word` is empty if it is also too long to
    # write out.
    long_runs: Runs | None = None

    @property
    def length(self) -> int:
        """The number of symbols."""
        return len(self.word) if self.long_runs is None else length_of(self.long_runs)

    @property
    def runs(self) -> Runs:
        """The word as blocks of symbols, each with its number of repetitions."""
        return runs_of(self.word) if self.long_runs is None else self.long_runs

    @property
    def written(self) -> Word | None:
        """The word, or None if it is too long to write out."""
        return self.word if len(self.word) == self.length else None


@dataclass(frozen=True)
class LeastMargins:
    """The least margins among words tried in a counterexample search, by length. A wrong word's is negative."""

    margins: Mapping[int, float]


@dataclass(frozen=True)
class Sampled:
    """Rates of agreement that were estimated from random words."""

    rows: tuple[Agreement, ...]


@dataclass(frozen=True)
class Tied:
    """Some word of this length has a label that changes with rounding, for example with the batch size."""

    length: int


@dataclass(frozen=True, kw_only=True)
class Distance:
    """How far a model's next-symbol distributions are from a machine's. The JSON report has the same fields.

    A prefix is *possible* if the machine allows each of its symbols. Means are over the possible prefixes of up to
    `length` symbols, each weighted by its probability under the model.

    Attributes:
        mean_tv: The mean total variation distance between the two distributions.
        max_tv: The largest distance that was found, which is the largest of all if `samples` is None.
        worst_word: The prefix at which `max_tv` was found.
        worst_probability: The probability that the model's output begins with that prefix.
        kl: The mean of KL(model, machine) in nats, over the symbols that the machine allows.
        loss_gap: The mean of KL(machine, model), with prefixes weighted by the machine's probabilities.
        beyond_tolerance: The weighted share of the prefixes whose distance exceeds the user's `tolerance` option.
        impossible: The mean probability that the model gives to symbols that the machine rules out.
        dropped: The model's total probability of the words of `length` symbols that are not possible.
        samples: The number of sampled words, or None if every prefix was counted.
        intervals: A 95% interval for each mean. If every prefix was counted, both ends are the mean itself.
        counted_length: The length up to which every possible prefix was counted.
        length: The length of the longest prefixes in the means.
    """

    mean_tv: float
    max_tv: float
    worst_word: Word
    worst_probability: float
    kl: float
    loss_gap: float
    beyond_tolerance: float
    impossible: float
    dropped: float = 0.0
    samples: int | None
    intervals: dict[str, tuple[float, float]]
    counted_length: int
    length: int


Evidence = Covered | Proved | Refuted | LeastMargins | Sampled | Tied | Distance


class Contradiction(Error):
    """A proof covers a word on which a forward pass is wrong. That is a fault in cachestate, never in the input."""


@dataclass(frozen=True)
class CheckResult:
    """How far a model is known to agree with one specification."""

    scope: Scope
    evidence: tuple[Evidence, ...]
    exact_length: int  # every word up to here agrees; -1 if not even the empty word is known to
    compared_length: int  # every word up to here was compared, whether or not it agrees
    refutation: Refuted | None  # the shortest counterexample
    differing: frozenset[int]  # the lengths at which some word is known to differ
    agreement: list[Agreement]  # the rates at lengths past `exact_length`
    # The proof that goes furthest. Among equals, it is the one that lists the most lengths, and then the latest.
    proof: Proved | None
    enumerated: Enumerated | None = None  # the exhaustive test that reached the greatest length
    reasons: Mapping[int, str] = field(default_factory=dict)  # why a length is not proved, from all proofs
    tie: int | None = None  # the shortest length that has a tie
    distance: Distance | None = None  # None unless probabilities were compared on at least one prefix

    @property
    def max_length(self) -> int:
        """The length at which sampling and the exhaustive test end. Proofs and counterexamples may go further."""
        return self.scope.max_length

    @property
    def is_exact(self) -> bool:
        """Whether every word in the scope is known to agree."""
        return self.all_lengths or self.scope.is_covered_by(self.exact_length)

    @property
    def all_lengths(self) -> bool:
        """Whether agreement is proved for every length."""
        return self.proof is not None and self.proof.reach == math.inf and not self.differing and self.tie is None

    @property
    def certified_length(self) -> int:
        """The length up to which `proof` holds, or -1. If it holds for every length, this is `max_length`."""
        return -1 if self.proof is None else max(self.proof.length, self.max_length if self.all_lengths else -1)

    @property
    def least_margins(self) -> list[dict[str, float]]:
        """For each range of lengths 2^k <= n < 2^(k + 1), the least `margin` found in it, and its word's `length`."""
        found = [pair for item in self.evidence if isinstance(item, LeastMargins) for pair in item.margins.items()]
        ordered = sorted((pair for pair in found if math.isfinite(pair[1])), key=lambda pair: -pair[1])
        least = {length.bit_length(): (length, margin) for length, margin in ordered}  # the last of each is kept
        return [{"length": length, "margin": margin} for length, margin in sorted(least.values())]

    @property
    def has_shortest_counterexample(self) -> bool:
        """Whether there is a counterexample, and every shorter word is known to agree."""
        return self.refutation is not None and self.refutation.length == self.exact_length + 1

    @property
    def is_tied(self) -> bool:
        """Whether there is no counterexample, but some word's label depends on rounding."""
        return self.refutation is None and self.tie is not None

    @property
    def status(self) -> str:
        """The outcome: "differs" if there is a counterexample, "agrees" if `is_exact`, and otherwise "unsettled"."""
        return "differs" if self.refutation is not None else "agrees" if self.is_exact else "unsettled"

    def status_at(self, length: int) -> str:
        """Return "refuted" if a word of that length differs, "proved" if `proof` covers it, and otherwise "open"."""
        if length in self.differing:
            return "refuted"
        return "proved" if self.proof is not None and self.proof.covers(length) else "open"

    def reason_at(self, length: int) -> str | None:
        """Return why that length is open, or None if it is not.

        Length 0 has a reason only if a proof gave one: the empty word takes no work, and may have no label to prove.
        """
        if self.status_at(length) != "open" or (not length and length not in self.reasons):
            return None
        if min(self.differing, default=length) < length:
            return PAST_A_DIFFERENCE
        # Bounds that are too weak at a shorter length are taken to be too weak here.
        is_cut_off = any(shorter < length and why == LOOSE_BOUND for shorter, why in self.reasons.items())
        return self.reasons.get(length, LOOSE_BOUND if is_cut_off else BUDGET)


def combine(evidence: Sequence[Evidence], scope: Scope) -> CheckResult:
    """Combine all the evidence about one specification.

    Raises:
        Contradiction: If a proof covers the length of a counterexample.
    """
    coverings = [item for item in evidence if isinstance(item, Covered)]
    enumerations = [item for item in evidence if isinstance(item, Enumerated)]
    proofs = [item for item in evidence if isinstance(item, Proved)]
    refutations = [item for item in evidence if isinstance(item, Refuted)]
    samples = [item for item in evidence if isinstance(item, Sampled)]
    for proof in proofs:
        _check_consistent(proof, refutations)

    # A rate that was counted over all words replaces one that was sampled at the same length.
    rows = {row.length: row for sampled in samples for row in sampled.rows}
    rows |= {row.length: row for covered in coverings for row in covered.rows}
    differing = {refuted.length for refuted in refutations}
    differing |= {length for covered in coverings for length in covered.differing}
    differing |= {row.length for row in rows.values() if row.share < 1}
    compared = {length for covered in coverings for length in range(covered.length + 1)}
    compared |= {length for proof in proofs for length in proof.margins}
    ties = {item.length for item in evidence if isinstance(item, Tied)}
    reach = max((proof.reach for proof in proofs), default=-1)
    compared_length = max(_last_consecutive(compared), scope.max_length if reach == math.inf else int(reach))
    exact_length = min([compared_length, *(length - 1 for length in differing | ties)])
    return CheckResult(
        scope=scope,
        evidence=tuple(evidence),
        distance=next((item for item in evidence if isinstance(item, Distance)), None),
        exact_length=exact_length,
        compared_length=compared_length,
        refutation=min(refutations, key=lambda refuted: refuted.length, default=None),
        differing=frozenset(differing),
        agreement=[rows[length] for length in sorted(rows) if length > exact_length],
        proof=max(
            reversed(proofs), key=lambda proof: (max(proof.reach, proof.length), len(proof.margins)), default=None
        ),
        enumerated=max(enumerations, key=lambda enumeration: enumeration.length, default=None),
        reasons=_reasons(proofs) | dict.fromkeys(ties, NEAR_TIE_REASON),
        # A length that differs without any counterexample has a tie too: its word differed in a batch, but not alone.
        tie=min(ties if refutations else ties | differing, default=None),
    )


def _reasons(proofs: Sequence[Proved]) -> dict[int, str]:
    """Collect the reasons for unproved lengths. `NEAR_TIE_REASON` replaces any other for its length.

    A reason is dropped if another attempt with the same method proved that length.
    """
    proved = {(proof.method, length) for proof in proofs for length in proof.margins}
    given = [item for proof in proofs for item in proof.reasons.items() if (proof.method, item[0]) not in proved]
    return dict(sorted(given, key=lambda item: item[1] == NEAR_TIE_REASON))


def _check_consistent(proof: Proved, refutations: Iterable[Refuted]) -> None:
    for refuted in refutations:
        if proof.covers(refuted.length):
            raise Contradiction(
                f"a fault in cachestate: its proof by {proof.method} covers {format_runs(refuted.runs)}, "
                f"to which the model gives {refuted.model_label} and not {refuted.automaton_label}; "
                "please report this, with the model"
            )


def _last_consecutive(lengths: Iterable[int]) -> int:
    """Return the greatest n such that 0 to n are all among the lengths, or -1."""
    present = set(lengths)
    return next(length for length in count() if length not in present) - 1
