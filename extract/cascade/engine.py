"""Choosing the cascade's tolerance and length.

A pass is believed only if its merges, carried through to the logits, cannot close the margin. The first pass merges
generously, and in a model with exact level sets that is mere rounding, so it is also the last. Otherwise the
tolerance is tightened for as long as the classes stay few.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch

from cachestate.automata.layered.behaviour import Behaviour
from cachestate.automata.layered.cover import Covers
from cachestate.automata.paths import tour
from cachestate.backends.labels import label_prefixes
from cachestate.backends.reference import ReferenceBackend
from cachestate.extractor.cascade.circuit import UNIT
from cachestate.extractor.cascade.merging import Exhausted, NoGaps
from cachestate.extractor.cascade.passes import Prepared, run_pass
from cachestate.extractor.cascade.radii import FLOAT32, Radii
from cachestate.extractor.cascade.records import Multiplied, Outcome
from cachestate.extractor.cascade.stream import live_stream
from cachestate.extractor.observations import Merges, Observations
from cachestate.util.arrays import ints
from cachestate.util.budget import Budget, generator
from cachestate.util.compilation import helped_by

# From a hundredth of a step between 0 and 1, which takes in the noise of float32 weights, down to 1e-8 of one.
# Below that lies the float64 rounding of a steep ramp, which must be merged for classes to be few at all.
TOLERANCES = (1.0, 1e-2, 1e-4, 1e-6)

# A tighter pass that takes much more memory than the first is splitting noise, and would not end.
SPARE_BYTES, BYTES_PER_CLASS = 5e7, 2000

FEW_WORDS = 1e5  # the tree tries as many in a second, so a cascade that reaches no further is of no use
TOUR_WORDS = 64  # at most, to take every move of the automaton through a plain forward pass
FIRST_STEPS_BYTES = 1e8  # words of one symbol are followed whatever --memory says, so that there is an answer


class _TooCoarse(NoGaps):
    """Passes ended, but forward passes bear none out. Over a shorter range a tighter one may still end."""


@dataclass(frozen=True)
class Cascaded:
    observations: Observations | None  # None if no pass could be believed
    proposal: Behaviour | None  # the longest that could not


@dataclass(frozen=True)
class _Passed:
    observations: Observations
    holds: bool  # whether the merges are proved harmless
    outcome: Outcome


def obstacle(backend: ReferenceBackend) -> str | None:
    """What keeps the cascade from this model, if anything."""
    config = backend.network.config
    found = {
        "normalisation": config.normalization_type is not None,
        f"{config.act_fn} neurons": config.act_fn != "relu",
        "gated or parallel MLPs": config.gated_mlp or config.parallel_attn_mlp,
        f"{config.positional_embedding_type} positions": backend.network.positions is None,
        "a window": config.window_size is not None,
        "a hidden layer in its head": config.head_act_fn is not None,
        "an answer before its last token": not backend.task.tokens.reads_last,
        "a suffix": bool(backend.task.tokens.suffix),
    }
    return next((name for name, present in found.items() if present), None)


def has_few_words(symbols: int, length: int) -> bool:
    return length * np.log(symbols) < np.log(FEW_WORDS)


def run_cascade(backend: ReferenceBackend, budget: Budget, seed: int, float32: bool) -> Cascaded:
    """Raises `NoGaps` or `LooksAhead` if the model is not one for the cascade."""
    with helped_by("cachestate.automata.layered.precompile"):
        cascade = _Cascade(backend, Prepared.of(backend), seed, float32)
        longest = cascade.longest(budget)
    if longest.holds:
        return Cascaded(longest.observations, None)
    # Errors pile up along a word, so over a shorter range the same merges may be harmless.
    proposal = longest.observations.behaviour
    length = proposal.length // 2
    while not has_few_words(len(backend.task.alphabet), length):
        try:
            shorter = cascade.at_length(length, budget)
            if shorter.holds:
                return Cascaded(replace(shorter.observations, stopped="tolerance"), proposal)
        except _TooCoarse:
            pass
        except (Exhausted, NoGaps):
            break
        length //= 2
    return Cascaded(None, proposal)


@dataclass(frozen=True)
class _Cascade:
    backend: ReferenceBackend
    prepared: Prepared
    seed: int
    float32: bool

    def longest(self, budget: Budget) -> _Passed:
        """Against a clock, short ranges come first, so that there is an answer when it runs out."""
        goal = self.backend.task.max_length
        length = goal if budget.seconds_left is None else min(goal, 1)
        best: _Passed | None = None
        stopped = None
        while best is None or best.observations.length < goal:
            first_steps = Budget(memory=max(budget.memory, FIRST_STEPS_BYTES))
            try:
                best = self.at_length(length, first_steps if best is None and length <= 1 else budget)
                length = min(max(2 * length, 4), goal)
            except Exhausted as out:
                stopped = out.budget
                length = goal = max(min(out.shorter, length - 1), 0)
            except _TooCoarse:
                stopped = "tolerance"
                length = goal = length // 2
                if has_few_words(len(self.backend.task.alphabet), length):
                    raise
        return replace(best, observations=replace(best.observations, stopped=stopped))

    def at_length(self, length: int, budget: Budget) -> _Passed:
        """The first pass that holds; failing that, the tightest that forward passes bear out."""
        kept: _Passed | None = None
        widest = np.inf
        for tolerance in TOLERANCES:
            if tolerance >= widest:  # the pass before merged nothing that this one would keep apart
                continue
            try:
                passed = self.at_tolerance(length, tolerance, budget)
            except Exhausted as out:
                if kept is None or out.budget == "seconds":
                    raise
                break
            except NoGaps:
                if tolerance == TOLERANCES[0]:
                    raise
                break
            if self.is_borne_out(passed):
                if passed.holds:
                    return passed
                if kept is None:
                    budget = budget.within(memory=SPARE_BYTES + BYTES_PER_CLASS * passed.outcome.size)
                kept = passed
            widest = passed.outcome.widest
        if kept is None:
            raise _TooCoarse
        return kept

    def at_tolerance(self, length: int, tolerance: float, budget: Budget) -> _Passed:
        task, frame = self.backend.task, self.prepared.frame
        units = (0.0, FLOAT32) if self.float32 and frame.is_own and length else (0.0,)
        radii = [Radii(frame.network.tokens.shape[1], length, unit) for unit in units]
        cache_classes = {}
        for record in run_pass(self.prepared, length, tolerance, budget):
            for radius in radii:
                radius.take(record)
            if isinstance(record, Multiplied):
                cache_classes[record.run.head.block] = record.sizes
        outcome = record  # a pass ends with it
        assert isinstance(outcome, Outcome)
        margin, *float32_margin = (radius.least_margin(outcome, task.readout) for radius in radii)

        behaviour = Behaviour(task.alphabet, outcome.names, outcome.levels, outcome.empty)
        if task.sink is not None:
            behaviour = behaviour.pruned(task.allows(outcome.names))
        merges = Merges(
            tolerance=tolerance,
            widest=outcome.widest / UNIT,
            cache_classes=cache_classes,
            float32_margin=min(float32_margin, default=-np.inf) if self.float32 else None,
            is_plain=frame.is_own and not frame.faint and self.backend.has_cache,
        )
        observations = Observations(
            Covers(behaviour.trimmed()), None, outcome.min_margin, (margin,) * (length + 1), merges
        )
        return _Passed(observations, margin > 0 or radii[0].logit_error(outcome) == 0, outcome)

    def is_borne_out(self, passed: _Passed) -> bool:
        """Whether plain forward passes give the labels that the pass does."""
        observations = passed.observations
        if passed.holds and observations.merges is not None and observations.merges.is_plain:
            return self.one_word_agrees(passed.outcome)
        automaton = observations.covers.at(observations.length).automaton
        words = tour(automaton, observations.length, TOUR_WORDS, self.seed) if observations.length else ints([[]])
        return not label_prefixes(self.backend, words).differing(automaton).any()

    def one_word_agrees(self, outcome: Outcome) -> bool:
        """The radii leave out float64 rounding. Where that decides labels, it does so all along a word."""
        task, circuit, levels = self.backend.task, self.prepared.circuit, outcome.levels
        word = generator(self.seed, "cascade").integers(len(task.tokens.symbols), size=levels.length).tolist()
        tokens = [*task.tokens.prompt, *(task.tokens.symbols[symbol] for symbol in word)]
        last = live_stream(self.backend.network, circuit, tokens)[-1][len(task.tokens.prompt) :]
        reading = task.readout.read(torch.from_numpy(circuit.output(last.take(circuit.output.reads, axis=1))))
        node = 0
        for symbol, label in zip(word, reading.label.tolist()):
            if outcome.names[levels.letter.item(node, symbol)] != reading.names[label]:
                return False
            node = levels.target.item(node, symbol)
        return True
