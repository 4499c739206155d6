"""The three Myhill-Nerode scores of a language model (Vafa et al., 2024), as means over random pairs of prefixes.

The model is compared with a *world*: a state machine, such as a game, whose *rules* say which symbols are legal next.
A model *accepts* a suffix if it gives each of its symbols a probability above a threshold. By the Myhill-Nerode
theorem, it must accept the same suffixes after two prefixes that lead to one state, which *compression* tests. If they
lead to two states, the suffixes that it accepts after the first only must be those that are legal after the first only,
which *distinction precision* and *distinction recall* test.

`pairs.py` draws the pairs, each an array [2, position]. `suffixes.py` scores them by growing a tree of suffixes, in
which a *node* is a pair followed by one suffix.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass

import numpy as np

from cachestate.automata.moore import Word
from cachestate.automata.spec import Spec
from cachestate.backends.backend import Backend
from cachestate.backends.cost import BYTES_PER_FLOAT
from cachestate.backends.generation import symbol_columns
from cachestate.util.arrays import IntArray, ints
from cachestate.util.budget import Budget, OutOfTime, generator, why_out_of_time
from cachestate.util.executors import SerialExecutor
from cachestate.util.thread_pools import evaluating, torch_on_one_thread
from cachestate.verification.intervals import mean_interval
from cachestate.verification.myhill_nerode.pairs import MAX_ATTEMPTED, Pair, PairSource, pair_source
from cachestate.verification.myhill_nerode.suffixes import (
    RECALL_LENGTH,
    Outcome,
    PairScorer,
    Suffix,
    output_probabilities,
)
from cachestate.verification.verifier import Settings

NAMES = "compression", "distinction_precision", "distinction_recall"
MAX_PREFIX = 100  # symbols, as published
CACHE_BYTES = 2e8  # for the key-value caches of one batch of nodes, in float64; larger batches are no faster
MAX_NODES = 4096  # in a batch, however small the model
MIN_THREADED_WEIGHTS = 30_000  # a smaller model's steps are so short that threads mostly wait for one another
PAIRS_PER_BATCH = 64  # the most that a worker scores at once
# Pairs are drawn and scored in rounds. This limits the attempts to draw one round's pairs, and also the number of
# rounds in which over half of the pairs are dropped (see `Score.dropped`).
ATTEMPTS = 20
FIRST_ROUND = 10  # pairs under a time limit; each later round doubles their number, and an unfinished one is dropped
WITNESS_CANDIDATES = 20  # the most that are tried; one fails only if a probability is very near the threshold


@dataclass(frozen=True)
class Witness:
    """Two prefixes and a suffix on which the model loses points. Its own forward pass has confirmed them.

    Attributes:
        first: The first prefix.
        second: The second prefix.
        suffix: For compression and distinction precision, the model accepts it after the first prefix and not after the
            second, though the world does not tell them apart that way. For distinction recall, it is legal after the
            first prefix only, and the model does not accept it after the first only.
        states: The names of the world's states after the two prefixes.
        legal: Whether the suffix is legal after each prefix.
        probabilities: The least probability of a symbol of the suffix, after each prefix.
    """

    first: Word
    second: Word
    suffix: Word
    states: tuple[str, str]
    legal: tuple[bool, bool]
    probabilities: tuple[float, float]


@dataclass(frozen=True)
class Score:
    """One Myhill-Nerode score.

    Attributes:
        value: The mean over the pairs, from 0 to 1. It is None if no pair was scored.
        low: The lower end of a 95% interval.
        high: The upper end.
        pairs: The number of pairs.
        witness: A case in which the model loses points, or None.
        dropped: For distinction recall, the number of further pairs that were drawn but not scored, because no short
            suffix was found that is legal after the first prefix only.
        reason: Why there are fewer pairs than were asked for, or None.
    """

    value: float | None
    low: float | None
    high: float | None
    pairs: int
    witness: Witness | None = None
    dropped: int = 0
    reason: str | None = None


@dataclass(frozen=True)
class _Job:
    """The job that a worker runs on each batch of pairs. It can be pickled and sent to another process."""

    scorer: PairScorer
    name: str  # of the score, and of the scorer's method
    budget: Budget  # whose clock ends a batch that is run in this process

    def __call__(self, part: tuple[IntArray, int]) -> list[Outcome]:
        pairs, seed = part
        # `cost.weights` is the number of weights, and `evaluating` turns off gradients and floating-point warnings.
        is_small = 0 < self.scorer.backend.cost.weights < MIN_THREADED_WEIGHTS
        with evaluating(), torch_on_one_thread() if is_small else nullcontext():
            return getattr(self.scorer, self.name)(pairs, np.random.default_rng(seed), self.budget)


def _draw(source: PairSource, count: int, same_state: bool, rng: np.random.Generator) -> list[Pair]:
    """Draw so many pairs, or fewer if attempts keep failing."""
    pairs: list[Pair] = []
    for _ in range(ATTEMPTS * math.ceil(count / MAX_ATTEMPTED)):  # one attempt gives at most `MAX_ATTEMPTED` pairs
        pairs += (found := source.draw(count, same_state, rng))
        if len(pairs) >= count or not found:
            break
    return pairs[:count]


class MyhillNerodeTest:
    """Scores one model against one world.

    Args:
        decoder: Runs the model a symbol at a time, perhaps in a faster, less precise way than its own forward pass. Its
            `task` has the alphabet, the outputs and the maximum length.
        definitive: The model's own forward pass, which confirms the witnesses.
        rules: The world's rules.
        settings: The seed, the workers, and the threshold.
    """

    def __init__(self, decoder: Backend, definitive: Backend, rules: Spec, settings: Settings) -> None:
        self.decoder, self.definitive, self.rules, self.settings = decoder, definitive, rules, settings
        self.longest = min(decoder.task.max_length - 1, MAX_PREFIX)  # which leaves room for a suffix

    def scores(self, pairs: int, budget: Budget) -> dict[str, Score]:
        """Return each score, on so many pairs. Only the budget's time limits them, not its operation count."""
        return {name: self.score(name, pairs, budget.part(1 / (len(NAMES) - done))) for done, name in enumerate(NAMES)}

    def score(self, name: str, wanted: int, budget: Budget) -> Score:
        """Draw and score pairs until there are enough."""
        if self.longest < 1:
            return Score(None, None, None, 0, reason="the range of lengths has no room for a prefix and a suffix")
        rng, source = generator(self.settings.seed, name), pair_source(self.rules, self.longest)
        scored: list[tuple[Pair, Outcome]] = []
        dropped, attempts, reason = 0, 0, None
        try:
            with budget.bar(name.replace("_", " "), wanted, "pair") as bar:
                while len(scored) < wanted and attempts < ATTEMPTS:
                    count = wanted - len(scored)
                    count = count if budget.seconds_left is None else min(count, max(len(scored), FIRST_ROUND))
                    if not (pairs := _draw(source, count, name == "compression", rng)):
                        break
                    outcomes = []
                    for item in self.outcomes(name, pairs, rng, budget):
                        outcomes.append(item)
                        bar.update(not math.isnan(item[1].score))
                    kept = [item for item in outcomes if not math.isnan(item[1].score)]
                    scored, dropped = scored + kept, dropped + len(outcomes) - len(kept)
                    is_exhausted, is_mostly_dropped = len(pairs) < count, 2 * len(kept) < count
                    attempts = ATTEMPTS if is_exhausted else attempts + is_mostly_dropped
        except OutOfTime:
            reason = why_out_of_time()
        if len(scored) < wanted and reason is None:
            reason = self.why_few(name, bool(scored), bool(dropped))
        if not scored:
            return Score(None, None, None, 0, dropped=dropped, reason=reason)
        values = np.array([outcome.score for _, outcome in scored])
        witness = self.witness(name, [(pair, outcome.suffix) for pair, outcome in scored if outcome.suffix])
        return Score(float(values.mean()), *mean_interval(values), len(values), witness, dropped, reason)

    def why_few(self, name: str, has_some: bool, has_dropped: bool) -> str:
        """Say why not enough pairs were found."""
        what = "lead to one state" if name == "compression" else "lead to different states"
        what = f"a suffix of up to {RECALL_LENGTH} symbols tells apart" if has_dropped else what
        return f"{'few' if has_some else 'no'} pairs of legal prefixes of one length were found that {what}"

    def outcomes(
        self, name: str, pairs: Sequence[Pair], rng: np.random.Generator, budget: Budget
    ) -> Iterator[tuple[Pair, Outcome]]:
        """Score the pairs, in batches of one length."""
        batches = []
        for length in sorted({pair.shape[1] for pair in pairs}):
            group = np.stack([pair for pair in pairs if pair.shape[1] == length])
            batches += np.array_split(group, math.ceil(len(group) / PAIRS_PER_BATCH))
        scorer = PairScorer(self.decoder, self.rules, self.settings.threshold, self.max_nodes(budget.memory))
        parts = [(batch, int(rng.integers(2**62))) for batch in batches]
        executor = self.settings.executor
        job = _Job(scorer, name, budget if isinstance(executor, SerialExecutor) else Budget())
        with closing(executor.answers(job, parts, budget)) as answers:
            for batch, outcomes in zip(batches, answers):
                yield from zip(batch, outcomes)

    def max_nodes(self, memory: float) -> int:
        """Return how many nodes fit in a batch. Each has a key-value cache for each of its two prefixes."""
        task = self.decoder.task
        tokens = task.encoding.token_count(min(task.max_length, 2 * MAX_PREFIX))
        step_floats = self.decoder.cost.row_floats(1, tokens)  # for decoding one token, with that many in all
        node_bytes = 2 * BYTES_PER_FLOAT * (step_floats + len(task.outputs))
        return int(np.clip(min(CACHE_BYTES, memory / RECALL_LENGTH) / node_bytes, 1, MAX_NODES))

    def witness(self, name: str, candidates: list[tuple[Pair, Suffix]]) -> Witness | None:
        """Return the shortest candidate that the model's own forward pass confirms."""
        task, threshold = self.definitive.task, self.settings.threshold
        candidates.sort(key=lambda candidate: candidate[0].shape[1] + len(candidate[1]))
        for pair, suffix in candidates[:WITNESS_CANDIDATES]:
            words, columns = ints(np.hstack([pair, [suffix] * 2])), np.array(symbol_columns(task))[list(suffix)]
            along = [
                output_probabilities(self.definitive.word_logits(words[:, : pair.shape[1] + position]))[:, column]
                for position, column in enumerate(columns)
            ]
            first, second = np.min(along, 0).tolist()
            if (first > threshold >= second) != (name == "distinction_recall"):
                # `name_after` gives the name of the state after a word, or None if the word is illegal.
                one, other = (str(self.rules.name_after(word)) for word in pair.tolist())
                legal = (
                    self.rules.name_after(words[0].tolist()) is not None,
                    self.rules.name_after(words[1].tolist()) is not None,
                )
                return Witness(
                    task.decode(pair[0]),
                    task.decode(pair[1]),
                    task.decode(suffix),
                    (one, other),
                    legal,
                    (first, second),
                )
        return None
