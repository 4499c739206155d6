"""What the stages find about one automaton, and the one place where findings become a standing.

Stages never see or change each other's findings. `combine` alone says how far the automaton holds: a refutation
always wins, and samples raise no length.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

from cachestate.automata.moore import Word, spell
from cachestate.proof.reasons import BUDGET, LOOSE_BOUND, NEAR_TIE_REASON, PAST_A_DIFFERENCE
from cachestate.tasks.scope import Scope
from cachestate.util.errors import Error


@dataclass(frozen=True)
class Rate:
    share: float
    samples: int | None  # None if every word was counted
    low: float  # a 95% interval, which is only the share itself if every word was counted
    high: float


@dataclass(frozen=True)
class Agreement:
    """The rate for one length, and the same apart for each of the automaton's labels."""

    length: int
    share: float  # of the automaton's live words, unless --words says otherwise
    samples: int | None
    low: float = 0.0
    high: float = 1.0
    by_label: dict[str, Rate] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Covered:
    """Every word of up to `length` symbols was compared."""

    length: int
    differing: frozenset[int]  # the lengths at which some word got another label
    rows: tuple[Agreement, ...]


@dataclass(frozen=True)
class Enumerated(Covered):
    """The same, by words that were run for this automaton alone."""

    min_margin: float  # short of the first length that differs


@dataclass(frozen=True)
class Proved:
    """At each of these lengths every word gets the automaton's label, with at least that margin."""

    method: str
    margins: Mapping[int, float]
    float32_margin: float | None = None  # the same with float32 rounding, where that was bounded too
    reasons: Mapping[int, str] = field(default_factory=dict)  # for lengths that it failed on, and not for want of time

    @property
    def length(self) -> int:
        """The lengths up to this one are all proved."""
        return _unbroken(self.margins)


@dataclass(frozen=True)
class Refuted:
    """A plain forward pass gives this word another label than the automaton does, and none of its prefixes."""

    word: Word
    model_label: str
    automaton_label: str


@dataclass(frozen=True)
class Sampled:
    rows: tuple[Agreement, ...]


@dataclass(frozen=True)
class Tied:
    """The label of some word of this length depends on rounding that the way of calling the model changes."""

    length: int


@dataclass(frozen=True, kw_only=True)
class Distance:
    """The fields are those of the report's `distance`."""

    mean_tv: float
    max_tv: float  # the largest that was met, which is the largest of all if `samples` is None
    worst_word: Word
    worst_probability: float  # that the model begins with it
    kl: float  # of the model from the subject
    loss_gap: float  # the KL of the subject from the model, on the subject's words
    beyond_tolerance: float  # the share of the weight whose gap is past the tolerance
    impossible: float  # the mean probability that the model gives to symbols that the subject rules out
    dropped: float = 0.0  # the model's probability of the words of `length` symbols that are not possible
    samples: int | None
    intervals: dict[str, tuple[float, float]]  # 95%, for each mean; the mean itself twice if all was counted
    counted_length: int
    length: int  # of the longest words in the means


Evidence = Covered | Proved | Refuted | Sampled | Tied | Distance


class Contradiction(Error):
    """A proof and a forward pass disagree. That is never the user's doing."""


@dataclass(frozen=True)
class CheckResult:
    """How far one automaton holds."""

    scope: Scope
    evidence: tuple[Evidence, ...]
    exact_length: int  # every word up to here agrees; -1 if not even the empty word is known to
    compared_length: int  # every word up to here was compared, whether or not it agrees
    refutation: Refuted | None  # the shortest
    differing: frozenset[int]  # the lengths at which some word is known to differ
    agreement: list[Agreement]  # past `exact_length`
    proof: Proved | None  # the one that reaches furthest; of two such, the later
    streamed: Enumerated | None = None  # the one that reaches furthest
    reasons: Mapping[int, str] = field(default_factory=dict)  # of all proofs
    tie: int | None = None  # the shortest length at which a word has two labels within rounding
    distance: Distance | None = None  # None unless probabilities were compared on at least one prefix

    @property
    def max_length(self) -> int:
        return self.scope.max_length

    @property
    def is_exact(self) -> bool:
        return self.scope.is_covered_by(self.exact_length)

    @property
    def has_shortest_counterexample(self) -> bool:
        """Whether there is a counterexample, and every shorter word is known to agree."""
        return self.refutation is not None and len(self.refutation.word) == self.exact_length + 1

    @property
    def is_tied(self) -> bool:
        return self.refutation is None and self.tie is not None

    @property
    def status(self) -> str:
        return "differs" if self.refutation is not None else "agrees" if self.is_exact else "unsettled"

    def status_at(self, length: int) -> str:
        if length in self.differing:
            return "refuted"
        return "proved" if self.proof is not None and length in self.proof.margins else "open"

    def reason_at(self, length: int) -> str | None:
        """Why that length is open, if it is. The empty word takes no work, and may have no label to prove."""
        if self.status_at(length) != "open" or (not length and length not in self.reasons):
            return None
        if min(self.differing, default=length) < length:
            return PAST_A_DIFFERENCE
        is_cut_off = any(shorter < length and why == LOOSE_BOUND for shorter, why in self.reasons.items())
        return self.reasons.get(length, LOOSE_BOUND if is_cut_off else BUDGET)


def combine(evidence: Sequence[Evidence], scope: Scope) -> CheckResult:
    coverings = [found for found in evidence if isinstance(found, Covered)]
    streams = [found for found in evidence if isinstance(found, Enumerated)]
    proofs = [found for found in evidence if isinstance(found, Proved)]
    refutations = [found for found in evidence if isinstance(found, Refuted)]
    samples = [found for found in evidence if isinstance(found, Sampled)]
    for proof in proofs:
        _hold_against(proof, refutations)

    rows = {row.length: row for sampled in samples for row in sampled.rows}
    rows |= {row.length: row for covered in coverings for row in covered.rows}
    differing = {len(refuted.word) for refuted in refutations}
    differing |= {length for covered in coverings for length in covered.differing}
    differing |= {row.length for row in rows.values() if row.share < 1}
    compared = {length for covered in coverings for length in range(covered.length + 1)}
    compared |= {length for proof in proofs for length in proof.margins}
    ties = {found.length for found in evidence if isinstance(found, Tied)}
    exact_length = _unbroken(compared - differing - ties)
    return CheckResult(
        scope=scope,
        evidence=tuple(evidence),
        distance=next((found for found in evidence if isinstance(found, Distance)), None),
        exact_length=exact_length,
        compared_length=_unbroken(compared),
        refutation=min(refutations, key=lambda refuted: len(refuted.word), default=None),
        differing=frozenset(differing),
        agreement=[rows[length] for length in sorted(rows) if length > exact_length],
        proof=max(reversed(proofs), key=lambda proof: (proof.length, len(proof.margins)), default=None),
        streamed=max(streams, key=lambda streamed: streamed.length, default=None),
        reasons=_reasons(proofs) | dict.fromkeys(ties, NEAR_TIE_REASON),
        # A word that differed in a batch, and not when it was confirmed alone, is a tie as well.
        tie=min(ties if refutations else ties | differing, default=None),
    )


def _reasons(proofs: Sequence[Proved]) -> dict[int, str]:
    """A later try of the same method may have proved a length after all. A near tie outranks any other reason."""
    proved = {(proof.method, length) for proof in proofs for length in proof.margins}
    given = [item for proof in proofs for item in proof.reasons.items() if (proof.method, item[0]) not in proved]
    return dict(sorted(given, key=lambda item: item[1] == NEAR_TIE_REASON))


def _hold_against(proof: Proved, refutations: Iterable[Refuted]) -> None:
    for refuted in refutations:
        if len(refuted.word) in proof.margins:
            raise Contradiction(
                f"a fault in cachestate: its proof by {proof.method} covers {spell(refuted.word)}, to which the model "
                f"gives {refuted.model_label} and not {refuted.automaton_label}; please report this, with the model"
            )


def _unbroken(lengths: Iterable[int]) -> int:
    """The greatest n such that 0 to n are all among the lengths."""
    present = set(lengths)
    return next(length for length in count() if length not in present) - 1
