"""`evaluate` on an Othello model of a million weights, beside its own forward passes and a plain script."""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from harness import ROOT, header, isolated, row, timed

import cachestate as cs
from cachestate.backends.reference import ReferenceBackend
from cachestate.backends.simd.backend import SimdBackend
from cachestate.models.transformer import network_of
from cachestate.verification.schedule import Schedule

MODEL = Path(tempfile.gettempdir()) / "cachestate-othello.pt"  # kept between runs, since training takes minutes
SHAPE = {"max_length": 60, "width": 144, "blocks": 4, "heads": 4, "steps": 400, "batch": 32}
GAMES = PAIRS = 1000
PLAIN_PAIRS = 8  # the plain script's time is scaled up from so many
THRESHOLD = 0.01
SEEDS = 500  # for the coverage of the intervals, which they measure to about 2%


def train() -> None:
    cs.train("zoo:othello", **SHAPE).save(MODEL)


def time_forward_passes() -> list[float]:
    """Time every call that runs the model's blocks. Selecting rows of a cache is not counted as one."""
    spent, depth = [0.0], [0]

    def with_clock(method: Callable) -> Callable:
        def call(*arguments):
            started, depth[0] = time.perf_counter(), depth[0] + 1
            try:
                return method(*arguments)
            finally:
                depth[0] -= 1
                spent[0] += (time.perf_counter() - started) * (depth[0] == 0)

        return call

    for backend in ReferenceBackend, SimdBackend:
        for name in "start", "extend", "run_words", "run_prefixes", "run_trie":
            setattr(backend, name, with_clock(getattr(backend, name)))
    return spent


def evaluation() -> tuple[float, float, list[float], float]:
    model, options = cs.load_model(MODEL), {"labels": "legal", "accept": "<eos>", "myhill_nerode": True}
    cs.evaluate(model, "zoo:othello", samples=1, pairs=1, **options)  # loads the compiled loops
    spent = time_forward_passes()
    result, seconds = timed(lambda: cs.evaluate(model, "zoo:othello", samples=GAMES, pairs=PAIRS, **options))
    assert all(score.pairs == PAIRS for score in result.myhill_nerode.values())
    legal = float(np.mean([length.share for length in result.accuracy]))
    return seconds, spent[0], [score.value for score in result.myhill_nerode.values()], legal


@torch.no_grad()
def plain_script() -> float:
    """Score one pair at a time in float32, with all suffixes of a pair in one batch, and no key-value cache.

    The time for finding the pairs is left out.
    """
    network, world = network_of(cs.load_model(MODEL)).to(torch.float32), cs.load_world("zoo:othello")
    rng, moves = np.random.default_rng(0), world.alphabet

    def probabilities(words: torch.Tensor) -> torch.Tensor:
        return network(torch.nn.functional.pad(words + 1, (1, 0))).softmax(-1)

    def accepted(words: torch.Tensor) -> torch.Tensor:
        return probabilities(words[:, :-1]).gather(2, words[..., None])[..., 0] > THRESHOLD

    def drawn_and_checked(first: list[int], second: list[int], count: int) -> torch.Tensor:
        words = torch.tensor([first] * count)
        while words.shape[1] < len(moves):
            odds = probabilities(words)[:, -1]
            words = torch.cat([words, torch.multinomial(odds * (odds > THRESHOLD), 1)], 1)
        words[:, : len(second)] = torch.tensor(second)
        return accepted(words)

    def boundary(one: object, other: object, suffix: list[int]) -> list[list[int]]:
        found = []
        for index, move in enumerate(moves):
            if (after := world.step(one, move)) is not None:
                if (other_after := world.step(other, move)) is None:
                    found.append([*suffix, index])
                elif len(suffix) < 4:
                    found += boundary(after, other_after, [*suffix, index])
        return found

    def game(length: int) -> tuple[list[int], object]:
        word, state = [], world.start
        while len(word) < length and (legal := world.legal_moves(state)):
            word.append(moves.index(move := str(rng.choice(legal))))
            state = world.step(state, move)
        return (word, state) if len(word) == length else game(length)

    pairs = [(game(length), game(length)) for length in np.linspace(4, 55, PLAIN_PAIRS).astype(int)]
    started = time.perf_counter()
    for (first, one), (second, other) in pairs:
        drawn_and_checked(first, second, 30)  # compression; its time does not depend on the states
        drawn_and_checked(first, second, 5)  # distinction precision
        suffixes = boundary(one, other, [])  # distinction recall
        for size in {*map(len, suffixes)}:
            for prefix in first, second:
                for batch in torch.tensor([prefix + suffix for suffix in suffixes if len(suffix) == size]).split(256):
                    accepted(batch)
    return (time.perf_counter() - started) * PAIRS / PLAIN_PAIRS


def coverage() -> list[tuple[str, float, float, float]]:
    """Each score's value by the definitions, its mean over the seeds, and the share of intervals that cover it."""
    sys.path.insert(0, str(ROOT / "tests"))
    from worlds import forgetful, grid, language_model, plain_scores

    world, schedule = grid(), Schedule().without("sampling", "exhaustive", "bounds", "search")
    model, options = language_model("NSEW", forgetful(world), 6), {"myhill_nerode": True, "lengths": [1]}
    runs = [cs.evaluate(model, world, seed=seed, schedule=schedule, **options).myhill_nerode for seed in range(SEEDS)]
    return [
        (
            name,
            true,
            np.mean([run[name].value for run in runs]),
            np.mean([run[name].low <= true <= run[name].high for run in runs]),
        )
        for name, true in plain_scores(world, forgetful(world), 5).items()
    ]


def main() -> None:
    if not MODEL.exists():
        isolated(train)
    (seconds, forward, scores, legal), peak = isolated(evaluation)
    plain, _ = isolated(plain_script)
    header("Seconds", "In forward passes", "Ratio", "Peak MB", "Plain script", "Gain", "Legal", "The three scores")
    row(seconds, forward, seconds / forward, peak, plain, plain / seconds, legal, ", ".join(f"{s:.3f}" for s in scores))
    print()
    header("Score", "By the definitions", "Mean", "Covered")
    for cells in isolated(coverage)[0]:
        row(*cells)
