"""Measures the distance between a language model and a process, a machine that gives next-symbol probabilities.

The process *allows* a symbol unless its probability is 0 or below a threshold, and a prefix is *possible* if each of
its symbols is allowed. A prefix's *gap* is the total variation distance between the two next-symbol distributions after
it. Model and process *differ* on a prefix whose gap exceeds the tolerance. Every possible prefix is *counted* (visited
exhaustively), breadth first, as far as the budget goes. Longer ones are sampled, and a beam search seeks large gaps.

The result is a few means (`MEANS`) over all possible prefixes of up to `scope.max_length` symbols. Each prefix is
weighted by its probability under the model, except in the mean of KL(process, model), where the process's is used.

A *side* is the model or the process. A batch of `Prefixes` holds each side's next-symbol probabilities, as `model` and
`process` [prefix, symbol], and each side's probability of the prefix itself, as `weights` [prefix, side].

The *backend* computes the model's logits, perhaps in float32. Its `exact` form uses float64, unless the model is a
black box, and its `definitive` form is the model's own forward pass, in the model's dtype. Its `task` holds the
alphabet, and turns symbol indices into names. *Work* is the budget's unit, about one multiplication.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np

from cachestate.automata.moore import format_word
from cachestate.automata.processes.process import Process, normalised
from cachestate.automata.words import choose
from cachestate.backends.backend import Backend
from cachestate.backends.generation import Decoding, paths_at_once, probabilities_after, probability_of
from cachestate.backends.suffix_trie import SuffixTrie
from cachestate.extractor.probabilistic.corpus import affordable_corpus_size
from cachestate.tasks.scope import Scope
from cachestate.util.arrays import FloatArray, ints
from cachestate.util.budget import Budget, OutOfTime, generator
from cachestate.verification.evidence import (
    Agreement,
    CheckResult,
    Covered,
    Distance,
    Evidence,
    Refuted,
    Sampled,
    combine,
)
from cachestate.verification.intervals import Z, wilson
from cachestate.verification.paired_prefixes import MODEL, PROCESS, ModelAndProcess, Prefixes
from cachestate.verification.schedule import Schedule, Stage
from cachestate.verification.verifier import Settings, Verifier

# Prefixes are extended by a whole trie of suffixes at once. When counting, it has at most this many leaves, which is
# enough to make running the prefix itself a small part of the cost.
MAX_TRIE_LEAVES = 128
BEAM, BEAM_LEAVES = 256, 16  # the beam's width, and the most leaves in the trie that extends it
# The share of memory for the prefixes of one length. It is small because they are copied, and the previous length's
# are still held.
KEPT_SHARE = 1 / 16
SHOWN_PROBABILITIES = 6  # in a message; with more symbols, those whose two probabilities are furthest apart
# The means that are reported: of the gap, of KL(model, process), of whether the two differ, of the model's probability
# of the symbols to which the process gives 0, and of KL(process, model).
MEANS = "mean_tv", "kl", "beyond_tolerance", "impossible", "loss_gap"
WEIGHED_BY = [MODEL, MODEL, MODEL, MODEL, PROCESS]  # for each mean, the side whose probabilities weight it
TERMS = 2 + len(MEANS) + 1  # the numbers that each prefix adds to the sums; see `DistributionVerifier`
WEIGHT_TERMS, MEAN_TERMS, DROPPED_TERM = slice(0, 2), slice(2, -1), -1  # where the three kinds lie among them
LARGEST_LOSS = -np.log(np.finfo(float).tiny)  # KL(process, model) <= -log(the floor on the model's probabilities)
UNSEEN = np.log(40)  # n samples miss an event of probability UNSEEN / n one time in 40: (1 - p)^n <= exp(-p n)


class DistributionVerifier(Verifier):
    """Compares the model's next-symbol distribution after each prefix with a process's.

    The means are accumulated as sums of each prefix's *terms*: its probability under the model and under the process,
    then each of `MEANS` times the probability that weighs it, and last the model's probability of continuing it with
    a symbol that is not allowed.

    `schedule` lists the stages to run (counting, sampling or search) and gives the number of samples. `settings` gives
    the threshold, the tolerance and the seed.
    """

    def __init__(
        self, backend: Backend, process: Process, scope: Scope, schedule: Schedule, settings: Settings
    ) -> None:
        self.backend, self.task, self.scope, self.stages = backend, backend.task, scope, schedule.distribution_stages
        self.pair = ModelAndProcess(backend, process, settings.threshold, settings.tolerance)
        self.rng, self.samples = generator(settings.seed, "measuring"), schedule.samples
        self.beam: Prefixes | None = None  # the prefixes of the last counted length that have the largest gaps
        self.counted = 0  # every possible prefix up to this length has been counted
        self.sums: dict[int, FloatArray] = {}  # [term] for each counted length
        self.drawn: list[FloatArray] = []  # batches of samples, each [sample, length past the counted ones, term]
        self.differing: set[int] = set()  # the lengths at which some prefix differs
        self.worst: Prefixes | None = None  # the prefix with the largest gap
        self.first: Prefixes | None = None  # the shortest prefix that differs
        self.largest_kl = 0.0  # an upper bound on KL(model, process) in the process's states that were met so far

    def run(self, stage: Stage, budget: Budget) -> None:
        if stage.method == "exhaustive":
            with self.backend.working():  # keeps torch's idle threads from competing with the backend's
                self.beam = self.count(budget)
        elif self.counted < self.scope.max_length:
            with suppress(OutOfTime):
                if stage.method == "sampling":
                    self.sample(budget, self.rng)
                elif stage.method == "search":
                    with self.backend.working():
                        self.search(self.beam or self.pair.empty(budget), budget)  # `empty`: the empty word

    def result(self) -> CheckResult:
        """Return the verdict that the evidence so far supports, with the distances."""
        distance = self.distance()
        return combine([*self.evidence(), *([] if distance is None else [distance])], self.scope)

    def terms(self, prefixes: Prefixes) -> FloatArray:
        """Return the terms [prefix, term] that each prefix adds to the sums."""
        ruled_out = (prefixes.model * (prefixes.process == 0)).sum(1)
        is_beyond = prefixes.gaps > self.pair.tolerance
        # `divergences` is KL(model, process) over the symbols of positive probability. `losses` is KL(process, model).
        values = np.column_stack([prefixes.gaps, prefixes.divergences, is_beyond, ruled_out, prefixes.losses])
        dropped = prefixes.weights[:, MODEL] * (prefixes.model * self.pair.impossible(prefixes)).sum(1)
        return np.column_stack([prefixes.weights, values * prefixes.weights[:, WEIGHED_BY], dropped])

    def record(self, prefixes: Prefixes) -> None:
        """Record the largest gap, and the shortest prefix that differs. Ties in length go to the larger gap."""
        if not len(prefixes):
            return
        worst = prefixes[prefixes.gaps.argmax(0, keepdims=True)]
        # KL(model, process) <= -log(the process's least positive probability).
        ceiling = -np.log(prefixes.process.min(where=prefixes.process > 0, initial=1))
        self.largest_kl = max(self.largest_kl, ceiling)
        if self.worst is None or worst.gaps[0] > self.worst.gaps[0]:
            self.worst = worst
        if worst.gaps[0] > self.pair.tolerance:
            self.differing.add(worst.length)
            self.first = min(filter(None, [self.first, worst]), key=lambda prefix: (prefix.length, -prefix.gaps[0]))

    def count(self, budget: Budget) -> Prefixes:
        """Sum the terms of all possible prefixes, breadth first, as far as work and memory allow.

        Returns:
            The prefixes of the last counted length that have the largest gaps.
        """
        frontier = beam = self.pair.empty(budget)
        if self.task.has_empty_word:  # else the model does not predict a word's first symbol
            self.sums[0] = self.terms(frontier).sum(0)
            self.record(frontier)
        with suppress(OutOfTime), budget.bar("counting", self.scope.max_length, "length") as bar:
            while suffixes := self.affordable_suffixes(frontier, MAX_TRIE_LEAVES, budget):
                sums: dict[int, FloatArray] = defaultdict(lambda: np.zeros(TERMS))
                reached, kept, room = frontier.length + suffixes.depth, [], KEPT_SHARE * budget.memory
                for prefixes in self.pair.extensions(frontier, suffixes, budget):
                    sums[prefixes.length] += self.terms(prefixes).sum(0)
                    self.record(prefixes)
                    if prefixes.length == reached:
                        room -= sum(array.nbytes for array in prefixes.arrays)
                        kept.append(prefixes if room > 0 else _largest_gaps(prefixes))
                self.sums, self.counted = self.sums | sums, reached if kept else self.scope.max_length
                bar.update(suffixes.depth)
                if not kept:  # no longer prefix is possible
                    break
                beam = _largest_gaps(frontier := Prefixes.joined(kept))
                if room <= 0:
                    break
        return beam

    def affordable_suffixes(self, frontier: Prefixes, leaves: int, budget: Budget) -> SuffixTrie | None:
        """Return the deepest trie of all suffixes that has at most `leaves` leaves and is within the budget, or None.

        The budget must cover extending every prefix of `frontier` by it. A trie of depth 1 may have more leaves, and
        after the empty word it is returned whatever it costs.
        """
        symbols, best = len(self.task.alphabet), None
        for depth in range(1, self.scope.max_length - frontier.length + 1):
            if depth > 1 and max(symbols, 2) ** depth > leaves:
                break
            suffixes = SuffixTrie.complete(symbols, depth)
            cost = self.pair.cost(frontier, suffixes)
            # `is_excessive` says that even the smallest batch would take too much memory or time.
            if (cost.work(len(frontier)) > budget.work or (cost.is_excessive and best)) and frontier.length + depth > 1:
                break
            best = suffixes
        return best

    def sample(self, budget: Budget, rng: np.random.Generator) -> None:
        """Sample the lengths past the counted ones. Each sample is a pair of words, one drawn from each side.

        Raises:
            OutOfTime: If the clock runs out.
        """
        backend = self.backend.exact
        count, length = affordable_corpus_size(backend, self.scope.max_length, budget.work / 2, most=self.samples)
        step = paths_at_once(backend, length)  # the words in one batch
        for done in range(0, count, step) if length > self.counted else []:
            terms = np.zeros((min(step, count - done), length - self.counted, TERMS))
            for side in MODEL, PROCESS:
                for prefixes in islice(self.paths(side, len(terms), length, budget, rng), self.counted, None):
                    self.record(prefixes[prefixes.weights[:, side] > 0])
                    terms[:, prefixes.length - self.counted - 1] += self.terms(prefixes)
            self.drawn.append(terms)

    def paths(self, side: int, count: int, length: int, budget: Budget, rng: np.random.Generator) -> Iterator[Prefixes]:
        """Draw `count` words from one side, and yield their prefixes of each length from 1.

        Only allowed symbols are drawn, never the end-of-word symbol, and the prefixes' `weights` are importance weights
        that correct for this. The other side's weight is 0. A word that no symbol can follow continues with weight 0.
        """
        pair, rows = self.pair, np.zeros(count, np.int64)
        prefixes = pair.empty(budget)[rows]

        def allowed_probabilities() -> FloatArray:
            return prefixes.probabilities[:, side] * pair.possible(prefixes)

        # Generate from the empty word. Each step yields the chosen symbols, and the model's probabilities after them.
        steps = Decoding.of(self.backend.exact, ints([[]]), budget).steps(
            rows, lambda *_: choose(normalised(allowed_probabilities()), rng), budget
        )
        for chosen, probabilities in islice(steps, length):
            weights = prefixes.weights * np.outer(allowed_probabilities().sum(1), np.arange(2) == side)
            prefixes = replace(pair.continued(prefixes, np.arange(count), chosen, probabilities), weights=weights)
            yield prefixes

    def search(self, beam: Prefixes, budget: Budget) -> None:
        """Run a beam search for larger gaps than sampling finds. Raise `OutOfTime` if the clock runs out."""
        while suffixes := self.affordable_suffixes(beam, BEAM_LEAVES, budget):
            levels = list(self.pair.extensions(beam, suffixes, budget))
            for prefixes in levels:
                self.record(prefixes)
            if not (longest := [level for level in levels if level.length == beam.length + suffixes.depth]):
                return
            beam = _largest_gaps(Prefixes.joined(longest))

    def distance(self) -> Distance | None:
        """Return the means and their 95% intervals, or None if no prefix was compared.

        The sampled part of a mean is a ratio estimator. The delta method gives its standard error, and with the normal
        quantile `Z`, an interval (low, high). Words that none of the n samples showed may hold a share u = `UNSEEN` / n
        of the sampled weight, with any values from 0 to the largest possible, c. So the interval is widened to run from
        (1 - u) low to high + u (c - high).
        """
        by_word = np.concatenate(self.drawn).sum(1) if self.drawn else np.zeros((1, TERMS))
        total = sum(self.sums.values(), by_word.mean(0))
        if self.worst is None or not total[WEIGHT_TERMS].all():
            return None
        means = total[MEAN_TERMS] / total[WEIGHED_BY]
        residuals = by_word[:, MEAN_TERMS] - means * by_word[:, WEIGHED_BY]
        errors = residuals.std(0) / len(by_word) ** 0.5 / total[WEIGHED_BY]
        lows, highs = np.maximum(means - Z * errors, 0), means + Z * errors
        unseen = min(UNSEEN / len(by_word), 1) * (by_word.mean(0) / total)[WEIGHED_BY]
        largest = np.array([{"kl": self.largest_kl, "loss_gap": LARGEST_LOSS}.get(name, 1.0) for name in MEANS])
        lows, highs = (lows * (1 - unseen)).tolist(), (highs + unseen * np.maximum(largest - highs, 0)).tolist()
        longest = np.concatenate(self.drawn)[:, -1].mean(0) if self.drawn else self.sums.get(self.counted, 0 * total)
        worst = self.by_own_pass(self.worst)
        return Distance(
            **dict(zip(MEANS, means.tolist())),
            max_tv=float(worst.gaps[0]),
            worst_word=self.task.decode(worst.words[0]),
            worst_probability=probability_of(self.backend.exact, worst.words[0]),
            # The model's probability of the words that are not possible. Symbols after the longest ones do not count.
            dropped=float(np.clip(total[DROPPED_TERM] - longest[DROPPED_TERM], 0, 1)),
            samples=None if self.counted == self.scope.max_length else len(by_word) * bool(self.drawn),
            intervals=dict(zip(MEANS, zip(lows, highs))),
            counted_length=self.counted,
            length=self.counted + (self.drawn[0].shape[1] if self.drawn else 0),
        )

    def by_own_pass(self, prefixes: Prefixes) -> Prefixes:
        """Return the prefixes with their probabilities recomputed by the model's own forward pass."""
        return replace(prefixes, model=probabilities_after(self.backend.definitive, prefixes.words, Budget()))

    def evidence(self) -> list[Evidence]:
        """Return the rates of agreement at the counted lengths (`Covered`) and at the sampled ones (`Sampled`).

        The shortest prefix that differs is added as `Refuted`, if it also differs in the model's own forward pass.
        """
        beyond = MEAN_TERMS.start + MEANS.index("beyond_tolerance")
        shares = {length: float(1 - sums[beyond] / sums[MODEL]) for length, sums in self.sums.items() if sums[MODEL]}
        # An `Agreement` is a length, a rate, the number of samples (None if counted), and the ends of an interval.
        counted = tuple(Agreement(length, share, None, share, share) for length, share in shares.items())
        evidence: list[Evidence] = [Covered(self.counted, frozenset(self.differing), counted)]
        sampled = []
        by_length = np.concatenate(self.drawn).swapaxes(0, 1) if self.drawn else np.zeros(0)
        for length, terms in enumerate(by_length, self.counted + 1):
            if (weights := terms[:, MODEL]).any():
                share = 1 - terms[:, beyond].sum() / weights.sum()
                low, high = wilson(share, 1 / np.square(weights / weights.sum()).sum())  # Kish's effective sample size
                sampled.append(Agreement(length, float(share), len(weights), float(low), min(float(high), 1)))
        evidence.append(Sampled(tuple(sampled)))
        if self.first is not None and (first := self.by_own_pass(self.first)).gaps[0] > self.pair.tolerance:
            of_model, of_machine = self.format_probabilities(first)
            evidence.append(Refuted(self.task.decode(first.words[0]), of_model, of_machine))
        return evidence

    def format_probabilities(self, prefix: Prefixes) -> list[str]:
        """Format the model's and the process's next-symbol probabilities after one prefix."""
        shown = np.sort(np.argsort(-np.abs(prefix.model - prefix.process)[0], kind="stable")[:SHOWN_PROBABILITIES])
        # `as_typed` turns a tokenizer's marks for whitespace, such as "Ġ", back into whitespace.
        names = [format_word([self.task.as_typed(self.task.alphabet[symbol])]) for symbol in shown]
        return [", ".join(map("{}: {:.4f}".format, names, side[0, shown])) for side in (prefix.model, prefix.process)]


def _largest_gaps(prefixes: Prefixes) -> Prefixes:
    """Return the `BEAM` prefixes with the largest gaps."""
    return prefixes[np.argsort(-prefixes.gaps, kind="stable")[:BEAM]]
