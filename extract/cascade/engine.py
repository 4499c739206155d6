"""The entry point of the cascade, an extraction method. This module chooses its tolerance and word length.

The *cascade* finds a transformer's label for every word up to a length by merging equal key-value caches, head by head.
One *pass* does that for one length, and merges vectors that lie within one tolerance. A pass is *proved* if the error
of its merges, propagated to the logits, is below the smallest margin (the gap in logits between a word's label and the
next best). As a safeguard, its labels are also compared with forward passes on a few words.

The first pass has a generous tolerance. If the model's activations take exact discrete values, it merges only rounding
errors, and is also the last. Otherwise the tolerance is tightened for as long as the classes of merged vectors stay
few, and then shorter lengths are tried.

The *backend* holds the model, and its *task* says how a word becomes tokens: a fixed *prompt*, one token for each
symbol, and perhaps a fixed *suffix*. The task's *readout* turns logits into a label and its margin. A `Behaviour` is
the label of every word up to a length, stored as a layered DAG whose edges output the labels as *letters*. Its `Covers`
are the smallest automata that give those labels up to each length. `Observations` hold both, with bounds on the
margins, and say in `stopped` why the length is below the task's maximum.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch

from cachestate.automata.layered.behaviour import Behaviour
from cachestate.automata.layered.cover import Covers
from cachestate.automata.paths import transition_tour
from cachestate.backends.labels import label_prefixes
from cachestate.backends.reference import ReferenceBackend
from cachestate.extractor.cascade.circuit import MIN_GAIN
from cachestate.extractor.cascade.forward_pass import live_stream
from cachestate.extractor.cascade.merging import BudgetExhausted, NoClusters
from cachestate.extractor.cascade.passes import PreparedModel, run_pass
from cachestate.extractor.cascade.radii import FLOAT32, Radii
from cachestate.extractor.cascade.records import HeadProduct, Outcome
from cachestate.extractor.observations import MergeStatistics, Observations
from cachestate.util.arrays import ints
from cachestate.util.budget import Budget, generator
from cachestate.util.compilation import precompiling

# Coordinates are multiplied by at least MIN_GAIN = 100 before they are compared. So in a residual coordinate these
# tolerances run from 1e-2, which absorbs the noise of float32 weights, down to 1e-8. A tighter one would separate
# vectors that differ only by float64 rounding in step functions built from steep ReLUs, and give too many classes.
TOLERANCES = (1.0, 1e-2, 1e-4, 1e-6)

# The memory for a tighter pass is SPARE_BYTES, plus BYTES_PER_CLASS for each class of the first pass. A pass that needs
# more is separating noise and would not end.
SPARE_BYTES, BYTES_PER_CLASS = 5e7, 2000

FEW_WORDS = 1e5  # this many words can be run in a second, so a cascade that covers no more is useless
TOUR_WORDS = 64  # the most words in a transition tour on which a pass is compared with the model
MIN_BYTES = 1e8  # length 1 may use this much whatever the memory limit, so that there is a result


class _TooCoarse(NoClusters):
    """Every pass that finished disagrees with the model. A tighter one may finish at a shorter length."""


@dataclass(frozen=True)
class CascadeResult:
    """The labels that the cascade has proved, and any that it found but could not prove."""

    observations: Observations | None  # None if no pass was proved
    proposal: Behaviour | None  # the labels of the longest pass, if it was not proved


@dataclass(frozen=True)
class _PassResult:
    """The result of one pass, with its labels as `Observations`."""

    observations: Observations
    is_proved: bool  # whether the merges are proved to change no label
    # As `run_pass` gave it: the `dag`, whose letters index the labels' `names`, the label of the `empty` word, the
    # number of classes (`size`), and the largest distance between merged vectors (`widest`).
    outcome: Outcome


def unsupported_feature(backend: ReferenceBackend) -> str | None:
    """Return the name of a feature of this model or task that the cascade does not support, or None."""
    config = backend.network.config
    features = {
        "normalisation": config.normalization_type is not None,
        f"{config.act_fn} neurons": config.act_fn != "relu",
        "gated or parallel MLPs": config.gated_mlp or config.parallel_attn_mlp,
        f"{config.positional_embedding_type} positions": backend.network.positions is None,
        "a window": config.window_size is not None,
        "a hidden layer in its output head": config.head_act_fn is not None,
        "an answer before its last token": not backend.task.tokens.reads_last,
        "a suffix": bool(backend.task.tokens.suffix),
    }
    return next((name for name, present in features.items() if present), None)


def has_few_words(symbols: int, length: int) -> bool:
    """Return whether there are so few words of this length that running them all is quick."""
    return length * np.log(symbols) < np.log(FEW_WORDS)


def run_cascade(backend: ReferenceBackend, budget: Budget, seed: int, float32: bool) -> CascadeResult:
    """Extract the model's labels for the longest words that the budget and the error bounds allow.

    Args:
        backend: The model, for which `unsupported_feature` must return None.
        budget: The limits on memory and time.
        seed: Chooses the words on which passes are compared with the model.
        float32: Whether also to bound the margin under float32 rounding.

    Raises:
        NoClusters: The model's caches do not fall into a few separate clusters.
        LooksAhead: A head attends to later positions.
    """
    with precompiling("cachestate.automata.layered.precompile"):  # a second process helps numba to compile
        cascade = _Cascade(backend, PreparedModel.of(backend), seed, float32)
        longest = cascade.longest(budget)
    if longest.is_proved:
        return CascadeResult(longest.observations, None)
    # Errors accumulate along a word, so the same merges may be provable for shorter words.
    proposal = longest.observations.behaviour
    length = proposal.length // 2
    while not has_few_words(len(backend.task.alphabet), length):
        try:
            shorter = cascade.at_length(length, budget)
            if shorter.is_proved:
                return CascadeResult(replace(shorter.observations, stopped="tolerance"), proposal)
        except _TooCoarse:
            pass
        except (BudgetExhausted, NoClusters):
            break
        length //= 2
    return CascadeResult(None, proposal)


@dataclass(frozen=True)
class _Cascade:
    """The search over lengths and tolerances for one model."""

    backend: ReferenceBackend
    # `prepared.basis` is the model with its residual stream rotated to make the weights sparse, or left as stored
    # (`is_original`); weights that are small by its `noise_level` count as 0. `prepared.circuit` is the heads and
    # neurons that can affect the output.
    prepared: PreparedModel
    seed: int
    float32: bool  # as in `run_cascade`

    def longest(self, budget: Budget) -> _PassResult:
        """Return the pass for the greatest length that finishes, proved or not.

        Under a time limit, short lengths come first, so that there is a result when it is reached.
        """
        goal = self.backend.task.max_length
        length = goal if budget.seconds_left is None else min(goal, 1)
        best: _PassResult | None = None
        stopped = None
        while best is None or best.observations.length < goal:
            first_budget = Budget(memory=max(budget.memory, MIN_BYTES))
            try:
                best = self.at_length(length, first_budget if best is None and length <= 1 else budget)
                length = min(max(2 * length, 4), goal)
            except BudgetExhausted as exhausted:
                stopped = exhausted.budget  # the name of the limit, such as "seconds" or "memory"
                length = goal = max(min(exhausted.shorter, length - 1), 0)  # `shorter` is a length that may fit
            except _TooCoarse:
                stopped = "tolerance"
                length = goal = length // 2
                if has_few_words(len(self.backend.task.alphabet), length):
                    raise
        return replace(best, observations=replace(best.observations, stopped=stopped))

    def at_length(self, length: int, budget: Budget) -> _PassResult:
        """Return the first proved pass, or else the tightest. Passes that disagree with the model are ignored."""
        best: _PassResult | None = None
        widest = np.inf
        for tolerance in TOLERANCES:
            if tolerance >= widest:  # the previous pass merged nothing that this one would keep apart
                continue
            try:
                result = self.at_tolerance(length, tolerance, budget)
            except BudgetExhausted as exhausted:
                if best is None or exhausted.budget == "seconds":
                    raise
                break
            except NoClusters:
                if tolerance == TOLERANCES[0]:
                    raise
                break
            if self.agrees_with_model(result):
                if result.is_proved:
                    return result
                if best is None:
                    budget = budget.within(memory=SPARE_BYTES + BYTES_PER_CLASS * result.outcome.size)
                best = result
            widest = result.outcome.widest
        if best is None:
            raise _TooCoarse
        return best

    def at_tolerance(self, length: int, tolerance: float, budget: Budget) -> _PassResult:
        """Run one pass, and bound the effect of its merges on the margin."""
        task, basis = self.backend.task, self.prepared.basis
        # The relative error of one operation. float32 is bounded only in the original basis, where the model computes.
        roundoffs = (0.0, FLOAT32) if self.float32 and basis.is_original and length else (0.0,)
        # Each of these bounds the error of the residual coordinates: one in exact arithmetic, and one in float32.
        radii = [Radii(basis.network.tokens.shape[1], length, roundoff) for roundoff in roundoffs]
        cache_classes = {}
        # A pass yields a record of each step: what entered a block, what a head or an MLP did, and what was merged.
        for record in run_pass(self.prepared, length, tolerance, budget):
            for radius in radii:
                radius.update(record)
            if isinstance(record, HeadProduct):  # counts the classes of caches after a head; a block's last count stays
                cache_classes[record.run.head.block] = record.sizes
        outcome = record  # the last record of a pass is its result
        assert isinstance(outcome, Outcome)
        margin, *float32_margin = (radius.margin_bound(outcome, task.readout) for radius in radii)

        behaviour = Behaviour(task.alphabet, outcome.names, outcome.dag, outcome.empty)
        if task.sink is not None:  # a label then says which symbols may come next, and others lead to a sink
            behaviour = behaviour.pruned(task.allows(outcome.names))
        merges = MergeStatistics(
            tolerance=tolerance,
            widest=outcome.widest / MIN_GAIN,
            cache_classes=cache_classes,
            float32_margin=min(float32_margin, default=-np.inf) if self.float32 else None,
            is_plain=basis.is_original and not basis.noise_level and self.backend.has_cache,
        )
        # `trimmed` drops the labels that no word has.
        observations = Observations(
            Covers(behaviour.trimmed()), None, outcome.min_margin, (margin,) * (length + 1), merges
        )
        return _PassResult(observations, margin > 0 or radii[0].logit_error(outcome) == 0, outcome)

    def agrees_with_model(self, result: _PassResult) -> bool:
        """Return whether forward passes on a few words give the same labels as the pass.

        One word is enough if the pass is proved and the model is *plain*: causal, with weights that are sparse as they
        are stored, without a rotation or treating small ones as 0. That word goes through only the heads and neurons
        that reach the output.
        """
        observations = result.observations
        if result.is_proved and observations.merges is not None and observations.merges.is_plain:
            return self.one_word_agrees(result.outcome)
        automaton = observations.covers.at(observations.length).automaton
        words = (
            transition_tour(automaton, observations.length, TOUR_WORDS, self.seed)
            if observations.length
            else ints([[]])
        )
        return not label_prefixes(self.backend, words).differing(automaton).any()

    def one_word_agrees(self, outcome: Outcome) -> bool:
        """Compare the pass with a run of the model on the prefixes of one random word.

        This guards against float64 rounding, which the error bounds leave out. If such rounding decides labels, it does
        so all along a word, so one word is enough.
        """
        task, circuit, dag = self.backend.task, self.prepared.circuit, outcome.dag
        word = generator(self.seed, "cascade").integers(len(task.tokens.symbols), size=dag.length).tolist()
        tokens = [*task.tokens.prompt, *(task.tokens.symbols[symbol] for symbol in word)]
        # The final residual vectors, from only the heads and neurons that can affect the output.
        last = live_stream(self.backend.network, circuit, tokens)[-1][len(task.tokens.prompt) :]
        # `circuit.output` is the unembedding, and `reads` are the coordinates that it uses.
        reading = task.readout.read(torch.from_numpy(circuit.output(last.take(circuit.output.reads, axis=1))))
        node = 0
        for symbol, label in zip(word, reading.label.tolist()):
            if outcome.names[dag.letter.item(node, symbol)] != reading.names[label]:
                return False
            node = dag.target.item(node, symbol)
        return True
