"""The `Schedule`: which stages a run has, in which order, and how much of the budget each may take.

A run learns an automaton from a model, and then verifies the model against it and against any specification from the
user. Every share is a fraction of what the earlier stages have left, so work that a stage does not use passes to later
ones. *Work* is the budget's unit, about one multiplication. The labels of all words are found either by the *cascade*,
the exact extraction that merges equal key-value caches, or by running a prefix *tree* of all short words. A label's
*margin* is the gap in logits to another label. A *certificate* is a proof that is written out, to be checked later.
"""

from dataclasses import dataclass, replace
from typing import Literal

Method = Literal["observations", "sampling", "exhaustive", "bounds", "search"]


@dataclass(frozen=True)
class Stage:
    """One step of verification.

    Attributes:
        method: What the step does. "observations" compares the labels that the learner has already collected,
            "sampling" runs random words, and "exhaustive" all words up to a length. "bounds" proves margins from the
            weights by branch and bound, and "search" looks for a counterexample.
        share: Its share of the remaining budget.
        proof_share: Its share instead, if a proof was asked for and the bounds have reached as great a length as the
            exhaustive test.
    """

    method: Method
    share: float
    proof_share: float | None = None


# The stages for a specification that gives labels, and then for one that gives next-symbol probabilities.
LABEL_STAGES = (
    Stage("observations", 0.5),  # costs nothing, unless the cascade's margin is too thin and words must be run
    Stage("sampling", 0.3),  # usually draws all its words with far less
    Stage("exhaustive", 0.05),  # finds a flaw among short words, after which later stages have nothing to do
    Stage("bounds", 0.2),  # enough for most proofs, and to see whether bounds beat the exhaustive test
    Stage("search", 0.4, proof_share=0.15),  # a proof that goes well finds the smallest margins by itself
    Stage("bounds", 0.5, proof_share=0.85),  # an unrequested proof leaves half for the exhaustive test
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
    cascade_share: float = 0.8  # large, since nothing else reaches such lengths; the rest is in case it fails
    tree_share: float = 0.5  # each further length costs as much as all before it, so more would buy little
    tree_share_before_bounds: float = 0.1  # when a certificate is asked for, since bounds reach further
    short_words: int = 300_000  # so many are labelled first, which is enough to show a hundred states
    short_share: float = 0.3  # of the prefix tree's share, for those words
    deepens_tree: bool = True  # whether more words are labelled if the short ones do not determine the automaton
    growth_share: float = 0.4  # for an L*-style learner, which looks for states that only longer words reach
    growth_seconds: float = 12.0  # its limit; a learner that needs longer is making states of the model's errors

    # Learning a machine from probabilities.
    corpus_share: float = 0.1  # for generating the model's own words
    hankel_share: float = 0.22  # for filling the Hankel matrix
    fitting_share: float = 0.55  # for state merging or spectral learning

    # Verification.
    label_stages: tuple[Stage, ...] = LABEL_STAGES
    distribution_stages: tuple[Stage, ...] = DISTRIBUTION_STAGES
    expected_weight: float = 4  # the user's automaton gets this many times the budget of a different learned one
    # For measuring how far a learned machine's next-symbol probabilities are from the model's. More would replace
    # samples by exact counts, which are little better.
    distance_share: float = 0.4
    emissions_share: float = 0.25  # set aside for the same, if the machine's labels are clusters of such probabilities
    samples: int = 2000  # sampled words, which give a rate of agreement near 99% to about half a point
    proof_rounds: int | None = None  # the most rounds of branch and bound; None allows all that the prover has
    # The exhaustive test appends at most so many suffixes to each prefix. The prefixes then take under 1% of the work.
    max_suffixes: int = 2048
    float32_from: float = 1e10  # work; below it, float64 has run every word before a float32 kernel is compiled

    # `explain`, which finds how the model computes the automaton: by probes, and by formulas for its attention heads.
    extraction_share: float = 0.5  # of its time limit is for learning and verifying; the rest for analyses and HTML
    probe_words: int = 900  # on which probes are trained and tested
    max_probed_states: int = 64  # with more, those words have too few positions in each state
    formula_test_words: int = 1000  # on which a head's formula is tested
    formula_pool_words: int = 16_000  # the source words for activation patching in that test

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
