"""Enumeration and search on a GPU, beside two cores of the same machine."""

import numpy as np
import torch
from bench_tree import untrained, words_a_second
from checkpoints import available, checkpoint
from harness import backend_for, header, row, timed

import cachestate as cs
from cachestate.automata.tabulation import AutomatonSpec
from cachestate.backends.mixed_precision import MixedPrecisionBackend
from cachestate.util import clock
from cachestate.util.budget import Budget
from cachestate.util.thread_pools import evaluating
from cachestate.verification.search.evolution import CounterexampleSearch

DEVICES = "cpu", "cuda"
WIDTHS = {48: (19, 24), 256: (16, 22), 1024: (11, 19)}  # to the lengths that take each device some seconds
SEARCH_SECONDS = 5


def enumeration() -> None:
    cases = {f"untrained, width {width}": ((*untrained(width, ends[1]), {}), ends) for width, ends in WIDTHS.items()}
    cases |= {name: (checkpoint(name).load(), (24, 30)) for name in available("huang/tomita4")}
    header("Model", "Two cores", "GPU", "Ratio", "GPU, TFLOP/s")
    for name, ((model, automaton, options), lengths) in cases.items():
        rates = []
        for device, length in zip(DEVICES, lengths):
            mixed = MixedPrecisionBackend(backend_for(model, **options, device=device))
            words_a_second(mixed, automaton, 10)
            rates.append(words_a_second(mixed, automaton, length))
        row(name, rates[0] / 1e6, rates[1] / 1e6, rates[1] / rates[0], 2 * mixed.exact.cost.weights * rates[1] / 1e12)


def whole_runs() -> None:
    header("Checkpoint", "Device", "Exact to", "Wrong word", "Seconds", f"Search alone, in {SEARCH_SECONDS} s")
    for name in available("huang/tomita4"):
        model, truth, options = checkpoint(name).load()
        for device in DEVICES:
            result, seconds = timed(lambda: cs.extract(model, **options, device=device))  # noqa: B023
            mixed = MixedPrecisionBackend(backend_for(model, **options, device=device))
            with evaluating():
                search = CounterexampleSearch(
                    mixed,
                    AutomatonSpec(truth, mixed.task.user_sink),
                    Budget(deadline=clock.now() + SEARCH_SECONDS),
                    np.random.default_rng(0),
                )
                found = [len(refuted.word) for refuted in search.run(1, options["max_length"], None)]
            row(name, device, result.exact_length, len(result.counterexample or ()) or "-", seconds, *found or ["-"])


def main() -> None:
    if not torch.cuda.is_available():
        return print("There is no GPU.")
    torch.set_num_threads(2)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; in millions of words a second\n")
    enumeration()
    if available("huang/tomita4"):
        print()
        whole_runs()
