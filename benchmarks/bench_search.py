"""The search for a wrong word, beside other ways to find one, each for the same few seconds."""

import time

import numpy as np
from aalpy.oracles import RandomWMethodEqOracle, StatePrefixEqOracle
from checkpoints import available, checkpoint
from harness import backend_for, header, isolated, row, warm_up
from peers import ModelSUL, OutOfTime

from cachestate.automata.compare import reordered
from cachestate.automata.paths import PathSampler
from cachestate.automata.tabulation import AutomatonSpec
from cachestate.backends.labels import label_words, needs_prefixes
from cachestate.backends.mixed_precision import MixedPrecisionBackend
from cachestate.backends.reference import ReferenceBackend
from cachestate.util import clock
from cachestate.util.budget import Budget
from cachestate.util.thread_pools import evaluating
from cachestate.verification.counterexamples import confirm
from cachestate.verification.search.evolution import CounterexampleSearch

SECONDS = 5
MODELS = "examples/ring.pt", "trained tomita4", "huang/D2", "huang/tomita4", "taysir"
TAYSIR_LENGTH = 64  # past its first wrong word
SAMPLED_AT_ONCE = 200


class Stepped(ModelSUL):
    """One pass for each step, whatever the model; and yes or no, as AALpy's DFAs answer."""

    def __init__(self, backend: ReferenceBackend, seconds: float, is_dfa: bool) -> None:
        super().__init__(backend, seconds)
        self.is_dfa = is_dfa

    def step(self, letter: str | None) -> str | bool:
        self.word += [] if letter is None else [letter]
        if time.monotonic() > self.deadline or len(self.word) > self.task.max_length:
            raise OutOfTime
        found = label_words(self.backend, np.array([list(map(self.task.alphabet.index, self.word))], np.int32))
        label = found.names[found.labels[0, -1]]
        return label == "accept" if self.is_dfa else label


def searches(name: str) -> list:
    warm_up()
    model, truth, options = checkpoint(name).load()
    options |= {"max_length": TAYSIR_LENGTH} if name == "taysir" else {}
    exact, rng = backend_for(model, **options), np.random.default_rng(0)
    backend, task = exact.in_float32(), exact.task
    truth = reordered(truth, task.alphabet).minimal()
    spec = AutomatonSpec(truth, task.user_sink)

    def search() -> int | None:
        found = CounterexampleSearch(
            MixedPrecisionBackend(exact), spec, Budget(deadline=clock.now() + SECONDS), rng
        ).run(1, task.max_length, None)
        return len(found[0].word) if found else None

    def sampling() -> int | None:
        deadline, longest, shortest = time.monotonic() + SECONDS, task.max_length, None
        while time.monotonic() < deadline and longest:
            length = longest if needs_prefixes(backend) else int(rng.integers(1, longest + 1))
            words = PathSampler(truth, length, task.sink).draw(SAMPLED_AT_ONCE, rng)
            for shortest in label_words(backend, words).differing(truth).any(0).nonzero()[0][:1].tolist():
                longest = shortest - 1
        return shortest

    def oracle(kind: type, **settings: int) -> int | None:
        model, hypothesis, found = Stepped(backend, SECONDS, is_dfa="accept" in truth.labels), truth.to_aalpy(), []
        hypothesis.compute_prefixes()
        while time.monotonic() < model.deadline:
            try:
                found.append(kind(list(task.alphabet), model, **settings).find_cex(hypothesis))
            except OutOfTime:
                continue
        return min(
            (len(wrong.word) for word in found if word for wrong in confirm(exact, spec, tuple(word))),
            default=None,
        )

    with evaluating():
        lengths = [search(), sampling()]
        lengths += [oracle(RandomWMethodEqOracle, walk_len=task.max_length - 8)]
        lengths += [oracle(StatePrefixEqOracle, walk_len=task.max_length - 4)]
    return [length or "none" for length in lengths]


def main() -> None:
    header("Checkpoint", "Ours", "Sampling live words", "AALpy random W", "AALpy state prefix")
    for name in available(*MODELS):
        row(name, *isolated(searches, name)[0])
