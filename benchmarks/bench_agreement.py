"""float32 against float64 where margins are all but zero; and the intervals against the counted truth."""

import sys

import numpy as np
import torch
from checkpoints import available, checkpoint
from harness import ROOT, backend_for, header, row

import cachestate as cs
from cachestate.automata.paths import PathSampler
from cachestate.automata.tabulation import AutomatonSpec
from cachestate.backends.mixed_precision import SAFETY, MixedPrecisionBackend, calibrate
from cachestate.backends.simd.backend import SimdBackend
from cachestate.pipeline.expectations import Expected
from cachestate.pipeline.run import run_once
from cachestate.tasks.options import Options
from cachestate.util.budget import Budget
from cachestate.util.thread_pools import evaluating
from cachestate.verification.sampling import sample
from cachestate.verification.schedule import Schedule

sys.path.append(str(ROOT / "tests"))
from makers import nearly_tied  # noqa: E402

MODELS = 400
SAMPLINGS = 100
COMPARED_WORDS = 200_000  # prefixes, of each checkpoint


def verdict(backend: MixedPrecisionBackend, options: dict, automaton: cs.Automaton) -> tuple:
    """Return the exact length and the counterexample of a whole run that keeps few words, as for a large model."""
    schedule, expected = Schedule(short_words=16, deepens_tree=False), [Expected("the truth", automaton)]
    result = run_once(
        backend, Options(**options, engine="tree"), expected, schedule, Budget.of(60, None, 1)
    ).main.result
    return result.exact_length, result.refutation and result.refutation.word


def near_ties() -> None:
    flawed = in_float32 = alike = unchecked_alike = 0
    for seed in range(MODELS):
        model, options, automaton = nearly_tied(seed)
        backend = backend_for(model, **options)
        with evaluating():
            calibration = calibrate(backend, SimdBackend.of(backend))
            rough = MixedPrecisionBackend(backend.in_float32()).without_float32()
        wanted = verdict(MixedPrecisionBackend(backend).without_float32(), options, automaton)
        flawed += wanted[1] is not None
        in_float32 += calibration.backend is not backend
        alike += verdict(MixedPrecisionBackend(backend, float32=calibration), options, automaton) == wanted
        unchecked_alike += verdict(rough, options, automaton) == wanted
    header("Models", "With a wrong word", "Run in float32", "Same answer", "Same answer by float32 alone")
    row(MODELS, flawed, in_float32, alike, unchecked_alike)


def gaps() -> None:
    header("Checkpoint", "Gap in calibration", "Largest gap", "Ratio")
    for name in available("examples/ring.pt", "huang/tomita4"):
        model, truth, options = checkpoint(name).load()
        backend = backend_for(model, **options)
        with evaluating():
            calibration, length, largest = calibrate(backend, SimdBackend.of(backend)), backend.task.max_length, 0.0
            words = PathSampler(truth, length, backend.task.sink).draw(
                COMPARED_WORDS // length, np.random.default_rng(0)
            )
            for batch in torch.from_numpy(words).long().split(100):
                largest = max(
                    largest,
                    float((backend.prefix_logits(batch) - calibration.backend.prefix_logits(batch)).abs().max()),
                )
        row(name, calibration.allowance / SAFETY, largest, largest * SAFETY / calibration.allowance)


def coverage() -> None:
    """The ring's model errs on more and more words from 8 symbols on, and up to 12 all words can be counted."""
    model, truth = cs.load_model(ROOT / "examples/ring.pt"), cs.load_automaton("zoo:ring")
    report = cs.extract(model, expect=truth, max_length=12, fit="exact", seconds=600).report
    counted = {own["length"]: own for own in report["expect"]["agreement"] if own["samples"] is None}
    mixed = MixedPrecisionBackend(backend_for(model, max_length=12))
    header("Words", "Intervals", "That cover the truth", "Intervals by label", "That cover the truth")
    for way in "uniform", "balanced":
        whole, by_label = [], []
        for seed in range(SAMPLINGS):
            with evaluating():
                rows = sample(
                    mixed,
                    AutomatonSpec(truth),
                    range(min(counted), 13),
                    way,
                    Schedule.samples,
                    Budget(),
                    np.random.default_rng(seed),
                )[0].rows
            for own in rows:
                shares = {label: rate["share"] for label, rate in counted[own.length]["by_label"].items()}
                share = counted[own.length]["share"] if way == "uniform" else np.mean(list(shares.values()))
                whole.append(own.low <= share <= own.high)
                by_label += [rate.low <= shares[label] <= rate.high for label, rate in own.by_label.items()]
        row(way, len(whole), float(np.mean(whole)), len(by_label), float(np.mean(by_label)))


def main() -> None:
    for table in near_ties, gaps, coverage:
        table()
        print()
