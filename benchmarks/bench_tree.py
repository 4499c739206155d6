"""Enumeration: on one core and two, and beside the machine's matrix products."""

import torch
from checkpoints import available, checkpoint
from harness import backend_for, header, isolated, row, timed, warm_up

import cachestate as cs
from cachestate.automata.counting import count_by_end_state
from cachestate.automata.paths import live_moves
from cachestate.backends.mixed_precision import MixedPrecisionBackend
from cachestate.util.budget import Budget
from cachestate.util.executors import SerialExecutor
from cachestate.util.thread_pools import evaluating
from cachestate.verification.exhaustive.planner import ExhaustiveTest

LENGTHS = {"huang/tomita4": 25}  # some ten million live words
WIDTHS = {48: 19, 256: 17}  # to the length, on two symbols
PRODUCTS = 50  # take about as long as a walk, so that a burst of the machine counts for as little in both
TURNS = 3  # that the rivals take in turn; each is given its best


def untrained(width: int, length: int, blocks: int = 2, heads: int = 4) -> tuple[cs.Transformer, cs.Automaton]:
    """A model on two symbols with one label for all words, so that none ends a walk; and its automaton."""
    model = cs.train("zoo:parity", width=width, blocks=blocks, heads=heads, max_length=length, steps=0)
    weights = model.weights | {"unembed.b_U": torch.tensor([0.0, 100.0])}
    return cs.Transformer.from_weights(model.config, weights), cs.Automaton("01", [[0, 0]], model.config["outputs"][1:])


def words_a_second(mixed: MixedPrecisionBackend, automaton: cs.Automaton, length: int) -> float:
    """Planning, the shorter walks that lead up to the last, and rechecks are all in the time; a word counts once."""
    moves = live_moves(automaton, mixed.exact.task.sink)
    stream = ExhaustiveTest(mixed, automaton, moves, [float("inf")], SerialExecutor())
    with evaluating():
        seconds = timed(lambda: stream.advance(length, 0, Budget(1e15)))[1]
    assert stream.length == length
    return float(count_by_end_state(moves, length).sum()) / seconds


def by_cores(name: str) -> list[float]:
    model, truth, options = checkpoint(name).load()
    mixed, length = MixedPrecisionBackend(backend_for(model, **options)), LENGTHS[name]
    words_a_second(mixed, truth, 12)  # compiles

    def ours(cores: int) -> float:
        torch.set_num_threads(cores)
        return words_a_second(mixed, truth, length)

    one, two = map(max, zip(*[(ours(1), ours(2)) for _ in range(TURNS)]))
    return [one / 1e6, two / 1e6, two / one]


def beside_products(width: int) -> list[float]:
    model, constant = untrained(width, WIDTHS[width])
    mixed = MixedPrecisionBackend(backend_for(model))
    words_a_second(mixed, constant, 8)
    square = torch.randn(2048, 2048)

    def products() -> float:
        seconds = sum(timed(lambda: square @ square)[1] for _ in range(PRODUCTS))
        return PRODUCTS * 2 * len(square) ** 3 / seconds

    ours, peak = map(max, zip(*[(words_a_second(mixed, constant, WIDTHS[width]), products()) for _ in range(TURNS)]))
    useful = 2 * mixed.exact.cost.weights * ours
    return [ours / 1e6, useful / 1e9, peak / 1e9, useful / peak]


def main() -> None:
    isolated(warm_up)
    header("Checkpoint", "One core", "Two cores", "Ratio", "Peak MB")
    for name in available(*LENGTHS):
        cells, peak = isolated(by_cores, name)
        row(name, *cells, peak)
    print()
    header("Width", "Length", "Million words a second", "GFLOP/s", "torch's GFLOP/s", "Share", "Peak MB")
    for width, length in WIDTHS.items():
        cells, peak = isolated(beside_products, width)
        row(width, length, *cells, peak)
