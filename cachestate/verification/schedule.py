"""The `Schedule`: which stages a run has, in which order, and how much of the budget each may take.

Every share is a fraction of what the earlier stages have left, so work that a stage does not use passes to later ones.
*Work* is the budget's unit, about one multiplication. Labels are learned either by the *cascade*, the exact extraction
that merges equal key-value caches, or from a prefix tree of all short words.
"""

from dataclasses import dataclass, replace
from typing import Literal

Method = Literal["observations", "sampling", "exhaustive", "bounds", "search"]


@dataclass(frozen=True)
class Stage:
    """One step of verification.

    Attributes:
        method: What the step does. "observations" compares the labels that the learner has already collected.
        share: Its share of the remaining budget.
        proof_share: Its share instead, if a proof was asked for and the bounds have kept up with the exhaustive test.
    """

    method: Method
    share: float
    proof_share: float | None = None


LABEL_STAGES = (
    Stage("observations", 0.5),  # costs nothing, unless the cascade's margin is too thin and words must be run
    Stage("sampling", 0.3),  # usually has all its words far sooner
    Stage("exhaustive", 0.05),  # finds a flaw among short words, after which later stages have nothing to do
    Stage("bounds", 0.2),  # enough for most proofs, and to see whether bounds beat the exhaustive test
    Stage("search", 0.4, proof_share=0.15),  # a proof that goes well meets the closest calls by itself
    Stage("bounds", 0.5, proof_share=0.85),  # a proof that nobody asked for leaves the exhaustive test as much
    Stage("exhaustive", 0.9),  # the rest is for confirming its counterexample
)
DISTRIBUTION_STAGES = Stage("exhaustive", 0.6), Stage("sampling", 0.6), Stage("search", 1.0)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The plan of a run. The defaults are what the command line uses; tests and benchmarks pass others."""

    # The default budget, as the seconds that its work takes on two cores: short enough to wait for at a terminal.
    seconds: float = 30.0
    certify_seconds: float = 90.0  # in place of `seconds` when a certificate is asked for
    expect_seconds: float = 30.0  # more for each specification, since a proof is then attempted

    # Learning an automaton from labels.
    cascade_share: float = 0.8  # it covers the range or nothing does; the rest is for the case that it fails
    tree_share: float = 0.5  # the last symbol costs as much as all before it, so more would buy little
    tree_share_before_bounds: float = 0.1  # when a certificate is asked for, since bounds reach further
    short_words: int = 300_000  # are labelled first, which is enough to show a hundred states
    short_share: float = 0.3  # of the prefix tree's share, for those words
    deepens_tree: bool = True  # whether more words are labelled if the short ones leave the automaton open
    growth_share: float = 0.4  # for the active learner that looks for deeper states
    growth_seconds: float = 12.0  # its limit; a learner that needs longer is listing the model's noise

    # Learning a machine from probabilities.
    corpus_share: float = 0.1  # for generating the model's own words
    hankel_share: float = 0.22  # for filling the Hankel matrix
    fitting_share: float = 0.55  # for state merging or spectral learning

    # Verification.
    label_stages: tuple[Stage, ...] = LABEL_STAGES
    distribution_stages: tuple[Stage, ...] = DISTRIBUTION_STAGES
    expected_weight: float = 4  # the user's automaton gets this many times the budget of a different learned one
    distance_share: float = 0.4  # for a learned machine's distance; past that, samples are nearly as good as counts
    emissions_share: float = 0.25  # is set aside for the same distance when the automaton is learned from labels
    samples: int = 2000  # words, which give a rate near 99% to about half a point
    proof_rounds: int | None = None  # the most rounds of branch and bound; None allows all that the prover has
    max_suffixes: int = 2048  # in a batch of the exhaustive test; its prefixes then take under 1% of the work
    float32_from: float = 1e10  # work; below it, float64 has run every word before a float32 kernel is compiled

    # Explanation.
    extraction_share: float = 0.5  # of a time limit on `explain`; the rest is for the analyses and the page
    probe_words: int = 900  # on which probes are trained and tested
    max_probed_states: int = 64  # with more, those words have too few positions in each state
    formula_test_words: int = 1000  # on which a head's formula is tested
    formula_pool_words: int = 16_000  # from which the activations that are patched in come

    def total_seconds(self, certify: bool, specifications: int = 0) -> float:
        """Return the default budget of a run with that many specifications."""
        return (self.certify_seconds if certify else self.seconds) + specifications * self.expect_seconds

    def without(self, *methods: Method) -> "Schedule":
        """Return the schedule without the stages that use those methods."""
        return replace(
            self,
            label_stages=tuple(stage for stage in self.label_stages if stage.method not in methods),
            distribution_stages=tuple(stage for stage in self.distribution_stages if stage.method not in methods),
        )


DEFAULT_SCHEDULE = Schedule()
