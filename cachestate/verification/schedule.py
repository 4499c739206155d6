"""The `Schedule`: which stages a run has, in which order, and how much of the budget each may take.

A run learns an automaton from a model, and then verifies the model against it and against any *specification*: a
machine that the user expects. The budget is counted in *work*, whose unit is about one multiplication. Every share is a
fraction of what the earlier stages have left, so work that a stage does not use passes to later ones.

A word's *label* is the model's answer to it, and its *margin* is the gap in logits to another label. The labels of all
words up to a length are found either by the *cascade*, which runs them all at once by merging nearly equal activations,
or by running a prefix *tree* of those words. A *proof* bounds all their margins from below. A proof is *wanted* for
each specification, and for a *certificate*: a proof that is written out, to be checked later.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

Method = Literal["observations", "sampling", "exhaustive", "bounds", "search", "one block", "pumping", "long bounds"]


@dataclass(frozen=True)
class Stage:
    """One stage of verification.

    Attributes:
        method: What the stage does. "observations" compares the labels that the learner has already collected,
            "sampling" runs random words, and "exhaustive" all words up to a length. "bounds" proves margins from the
            weights by branch and bound, and "search" looks for a counterexample. Three more are for words of over 64
            symbols: "one block" proves or refutes a model of one transformer block at all lengths at once, "pumping"
            tests words that repeat a loop of the automaton, and "long bounds" continues "bounds" to longer words if
            the length has no limit.
        share: Its share of the remaining budget.
        proof_share: Its share instead, if a proof is wanted, and an earlier "bounds" stage left it unfinished but
            reached as great a length as the exhaustive test.
        max_seconds: The most work that it gets, as seconds on two cores, however large the budget is.
        proof_seconds: That limit instead, whenever `proof_share` applies.
        uses_spare_time: Whether it runs only under a time limit, and then gets its share of the remaining time,
            with no limit on work.
    """

    method: Method
    share: float
    proof_share: float | None = None
    max_seconds: float = math.inf
    proof_seconds: float = math.inf
    uses_spare_time: bool = False


# The stages for verifying against a machine that gives labels, and then for one that gives next-symbol probabilities.
LABEL_STAGES = (
    Stage("observations", 0.5),  # free, unless the cascade's merges may have changed labels and words must be run
    Stage("one block", 0.1),  # usually enough, and it then leaves the later stages nothing to do
    Stage("sampling", 0.3),  # usually draws all its words with far less
    Stage("exhaustive", 0.05, max_seconds=3),  # a short counterexample would leave later stages nothing to do
    Stage("bounds", 0.2),  # enough for most proofs, and to see whether bounds beat the exhaustive test
    # A proof finds the smallest margins by itself, so the searches then get less, and no more from a larger budget.
    Stage("search", 0.4, proof_share=0.15, proof_seconds=30),
    Stage("pumping", 0.3, proof_share=0.15, proof_seconds=30),
    Stage("one block", 0.8),  # nothing else can settle the longer words
    Stage("bounds", 0.5, proof_share=0.85),  # half is kept for the exhaustive test, unless a proof is under way
    Stage("exhaustive", 0.9),  # the rest is for running a counterexample again, to confirm it
    Stage("long bounds", 0.9),  # it runs only if the earlier stages finished, and left their budget
    # A fast machine has time left when the work is spent. It goes to a proof that is under way, and otherwise to the
    # exhaustive test, since both resume where they stopped.
    Stage("bounds", 0.95, uses_spare_time=True),
    Stage("exhaustive", 0.95, uses_spare_time=True),
)
# For `repair`, which fine-tunes a model in rounds, and verifies it after each. Any counterexample will do there, so
# little is spent on finding the shortest.
REPAIR_STAGES = (
    Stage("observations", 0.5),
    Stage("exhaustive", 0.02),
    Stage("search", 0.1),
    Stage("pumping", 0.1),
    Stage("one block", 0.9),
    Stage("bounds", 0.95),
    Stage("long bounds", 0.95),
)
TRAINED_SHARE = 0.85  # of `repair_seconds`, after training; training a model of the default size takes about the rest
DISTRIBUTION_STAGES = Stage("exhaustive", 0.6), Stage("sampling", 0.6), Stage("search", 1.0)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The plan of a run. The defaults are what the command line uses; tests and benchmarks pass others."""

    # The default budget, as the seconds that its work takes on two cores: short enough to wait for at a terminal.
    seconds: float = 30.0
    certify_seconds: float = 90.0  # in place of `seconds` when a certificate is asked for
    expect_seconds: float = 30.0  # added for each specification, to pay for its proof

    # Learning an automaton from labels.
    cascade_share: float = 0.8  # large, since nothing else reaches as far; the rest is in case it fails
    tree_share: float = 0.5  # each further length costs as much as all before it, so more would buy little
    tree_share_before_bounds: float = 0.1  # when a certificate is asked for, since the "bounds" stage reaches further
    short_words: int = 300_000  # the tree first labels this many, which is enough to find a hundred states
    short_share: float = 0.3  # of the prefix tree's share, for those words
    deepens_tree: bool = True  # whether more words are labelled if the short ones do not determine the automaton
    growth_share: float = 0.4  # for an L*-style learner, which looks for states that only longer words reach
    growth_seconds: float = 12.0  # that learner's limit; past it, its new states only memorise the model's errors

    # Learning a machine from probabilities.
    corpus_share: float = 0.1  # for sampling words from the model
    hankel_share: float = 0.22  # for filling the Hankel matrix
    fitting_share: float = 0.55  # for state merging or spectral learning

    # Verification.
    label_stages: tuple[Stage, ...] = LABEL_STAGES
    distribution_stages: tuple[Stage, ...] = DISTRIBUTION_STAGES
    # If a specification and the learned automaton differ, the specification gets this many times as much of the budget.
    expected_weight: float = 4
    # For measuring how far a learned machine's next-symbol probabilities are from the model's. A larger share would
    # replace samples by sums over all words, which are little better.
    distance_share: float = 0.4
    # Set aside in advance for that measurement, if each label stands for a cluster of next-symbol distributions
    # (*emissions*).
    emissions_share: float = 0.25
    samples: int = 2000  # sampled words; they measure a rate of agreement near 99% to about +-0.5%
    proof_rounds: int | None = None  # the most rounds of branch and bound; None leaves that to the prover
    # The exhaustive test splits words in two, and runs each prefix once for at most this many suffixes. The prefixes
    # then take under 1% of the work.
    max_suffixes: int = 2048
    # float32 is used only if running every word takes this much work. With less, compiling its kernels does not pay.
    float32_from: float = 1e10

    # `evaluate`, which verifies one specification with the budget `seconds` + `expect_seconds`, and learns nothing.
    accuracy_share: float = 0.25  # of the work, unless the user chose the lengths or the number of samples
    counting_seconds: float = 3.0  # for running every word of the short lengths, in place of sampling them
    # Of a time limit, for measuring accuracy on the user's lengths or samples, and again for the Myhill-Nerode scores:
    # whether the model accepts the same suffixes after two prefixes just when the specification does.
    requested_share: float = 0.6
    failure_seconds: float = 30.0  # added for collecting words that the model labels wrongly

    # `repair`.
    repair_seconds: float = 300.0
    repair_steps: int = 1000  # in a round
    repair_stages: tuple[Stage, ...] = REPAIR_STAGES
    first_proof_seconds: float = 3.0  # for verifying the model before any fine-tuning
    round_proof_seconds: float = 25.0  # for verifying after a round; if that is too little, another round pays better
    last_proof_share: float = 0.08  # kept for verifying the best model, if no round's is proved

    # `explain`, which finds how the model computes the automaton: by probes, and by a *formula* for each attention
    # head, which says what features of the prefix the head reads.
    extraction_share: float = 0.5  # of its time limit is for learning and verifying; the rest for analyses and report
    # This many prefixes of each length get the key-value cache of another word that reaches the same state. They
    # measure, to within 0.045, the share of prefixes whose label then stays the same.
    replaced_prefixes: int = 500
    probe_words: int = 900  # on which probes are trained and tested
    max_probed_states: int = 64  # with more states, the probes would have too few examples of each
    formula_test_words: int = 1000  # on which a head's formula is tested
    formula_pool_words: int = 16_000  # whose activations are patched into the test words in that test

    def total_seconds(self, certify: bool, specifications: int = 0) -> float:
        """Return the default budget of a run with that many specifications."""
        return (self.certify_seconds if certify else self.seconds) + specifications * self.expect_seconds

    def after_training(self) -> "Schedule":
        """Return the schedule for a repair that follows training, which has taken part of the time."""
        return replace(self, repair_seconds=self.repair_seconds * TRAINED_SHARE)

    def without(self, *methods: Method) -> "Schedule":
        """Return the schedule without the stages that use those methods."""
        return replace(
            self,
            label_stages=tuple(stage for stage in self.label_stages if stage.method not in methods),
            distribution_stages=tuple(stage for stage in self.distribution_stages if stage.method not in methods),
        )


DEFAULT_SCHEDULE = Schedule()
