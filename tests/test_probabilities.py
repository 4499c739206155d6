"""The fits by futures, distances, and the numeric --expect."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from makers import untrained
from oracles import SHARED, needs_shared, words_up_to
from processes import brute_distance, exact_model, next_probabilities, random_markov, random_probabilistic
from schedules import InterruptedAtOnce
from test_trained import RING

import cachestate as cs
from cachestate.verification.schedule import DISTRIBUTION_STAGES, Schedule, Stage

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")
RRXOR = SHARED / "models/shai/rrxor/509376000.pt", "--vocab", "0,1"
MESS3 = SHARED / "models/shai/mess3/629209600.pt", "--vocab", "0,1,2"


def report_of(run, *arguments, **settings):
    code, out, _ = run("extract", *arguments, "--report", "report.json", **settings)
    return code, out, json.loads(Path("report.json").read_text())


def unsure(seed, length):
    """An untrained language model whose probabilities are far from 0 and 1."""
    model = untrained(seed, length, outputs="01", scale=0.7)
    return cs.Transformer.from_weights(model.config, model.weights | {"unembed.W_U": model.weights["unembed.W_U"] / 8})


@pytest.mark.parametrize("seed", range(12))
def test_merging_recovers_a_random_automaton(seed):
    truth = random_probabilistic(seed, 3 + seed % 5, 2 + seed % 2)
    result = cs.extract(exact_model(truth, 16 - 6 * (seed % 2)), fit="probabilistic", tolerance=0.02, expect=truth)
    found = result.automaton
    assert result.fits and found.delta == truth.delta and result.expect.isomorphic and result.expect.ok
    for ours, theirs in zip(found.labels, truth.labels):
        assert ours == theirs == "dead" or found.emissions[ours] == pytest.approx(truth.emissions[theirs], abs=1e-9)
    assert result.distance.max_tv < 1e-9 and result.distance.samples is None


@pytest.mark.parametrize("seed", range(8))
def test_the_hidden_fit_recovers_a_random_markov_model(seed):
    truth = random_markov(seed, 2 + seed % 4, 2 + seed % 3)
    result = cs.extract(exact_model(truth, 8), fit="hidden", tolerance=1e-3)
    assert result.fits and result.rank == result.states == truth.states and result.distance.mean_tv < 1e-5
    for word in np.random.default_rng(seed).choice(truth.alphabet, (20, 12)):  # longer than any that it saw
        assert next_probabilities(result.weighted, word) == pytest.approx(next_probabilities(truth, word), abs=1e-3)


@pytest.mark.parametrize("name", ["even", "golden_mean", "mess3", "rrxor"])
@pytest.mark.parametrize("has_start", [True, False])
def test_a_markov_model_is_given_where_one_fits(name, has_start):
    truth = cs.load_process(f"zoo:{name}")
    result = cs.extract(exact_model(truth, 8, has_start), fit="hidden")
    assert result.rank == truth.states and result.weighted.is_markov and result.distance.mean_tv < 1e-3
    with pytest.raises(cs.Error, match="`weighted`"):
        _ = result.automaton


def test_tens_of_symbols_and_a_long_context():
    truth = random_markov(0, 4, 24)
    result = cs.extract(exact_model(truth, 100), fit="hidden")
    assert result.rank == 4 and result.distance.mean_tv < 1e-3 and result.distance.samples
    assert result.distance.counted_length < result.distance.length and "sampled" in result.statement


def test_rrxor_has_its_36_belief_states():
    result = cs.extract(exact_model("zoo:rrxor", 14), fit="probabilistic", tolerance=0.01, expect="zoo:rrxor")
    assert result.states == 37 and result.expect.isomorphic


@pytest.mark.parametrize("seed", range(6))
def test_distances_equal_brute_force(seed):
    # So little memory makes the counting take several strides, of several batches each.
    options = {"memory": 0.001, "schedule": Schedule(float32_from=1e10 * (seed % 3))}
    model = unsure(seed, 8)
    process = random_markov(seed, 3, 2) if seed % 2 else cs.load_process(random_probabilistic(seed, 4, 2))
    process = cs.Weighted("01", process.initial, process.matrices, process.final)
    tolerance = 0.9 * brute_distance(model, process, 8, 1)["max_tv"]
    truth, verdict = (
        brute_distance(model, process, 8, tolerance),
        cs.extract(model, expect=process, tolerance=tolerance, **options).report["expect"],
    )
    assert len(verdict["counterexample"]) == truth.pop("shortest") == verdict["exact_length"] + 1
    assert verdict["distance"]["worst_word"] == truth.pop("worst_word") and verdict["distance"]["samples"] is None
    assert {key: verdict["distance"][key] for key in truth} == pytest.approx(truth, abs=1e-6)


def test_intervals_hold_the_true_distance_and_the_search_finds_the_worst_word():
    model, process = unsure(1, 10), cs.load_process("zoo:even")
    truth, held = brute_distance(model, process, 10, 0.4), []
    schedule = Schedule(distribution_stages=(Stage("exhaustive", 1e-9), *DISTRIBUTION_STAGES[1:]), samples=300)
    for seed in range(20):
        verdict = cs.extract(model, expect=process, tolerance=0.4, seed=seed, fit="exact", schedule=schedule).expect
        assert (verdict.distance.samples, verdict.distance.counted_length) == (300, 1)
        assert verdict.distance.max_tv == pytest.approx(truth["max_tv"])
        held += [low <= truth[key] <= high for key, (low, high) in verdict.distance.intervals.items()]
        assert np.ptp(verdict.distance.intervals["mean_tv"]) < 0.3 * truth["mean_tv"]
    assert np.mean(held) >= 0.85


def test_samples_never_settle_a_verdict():
    schedule = Schedule(seconds=1, expect_seconds=1)
    verdict = cs.extract(exact_model("zoo:mess3", 30), expect="zoo:mess3", fit="hidden", schedule=schedule).expect
    assert verdict.status == "unsettled" and "only sampled" in verdict.statement


def test_words_that_end():
    stopping = cs.Weighted(["a", "<eos>"], [1, 0], [[[0.5, 0], [0, 0]], [[0, 0.5], [0, 1]]], [1, 1])
    model = exact_model(stopping, 40)
    verdict = cs.extract(model, expect=stopping, alphabet=stopping.alphabet, fit="probabilistic").expect
    assert verdict.ok and verdict.distance.max_tv < 1e-9


def test_the_ring_with_its_probabilities(run):
    # The default number of samples gives the loss gap only to within the tolerance below.
    stages = Stage("exhaustive", 0.05), Stage("sampling", 1.0)
    schedule = Schedule(emissions_share=0.8, samples=8000, distribution_stages=stages)
    flags = "--labels", "distribution", "--out", "ring.svg", "--out", "ring.json"
    code, out, report = report_of(run, RING, *flags, schedule=schedule)
    assert code == 0 and report["states"] == 6 and report["distance"]["loss_gap"] == pytest.approx(0.0045, abs=0.0005)
    drawn = sorted(map(float, re.findall(r"[012]: (0\.\d\d)", Path("ring.svg").read_text())))
    assert drawn == pytest.approx([0.2] * 6 + [0.25] * 6 + [0.55] * 6, abs=0.0101)
    assert cs.load_automaton("ring.json").emissions.keys() == {"d0", "d1", "d2"} and "KL" in out


@pytest.mark.parametrize("schedule", [Schedule(), Schedule(short_words=200)], ids=["tree", "exhaustive test"])
def test_a_threshold_prunes_impossible_words(schedule):
    emissions = {"free": [0.5, 0.5], "after 1": [1, 0]}
    truth = cs.Automaton("01", [[0, 1], [0, 2], [2, 2]], [*emissions, "dead"], emissions=emissions)
    result = cs.extract(exact_model(truth, 14), labels="distribution", threshold=0.01, expect=truth, schedule=schedule)
    assert result.automaton.label("0110") == "dead" and result.exact_length == 14 and result.states == 3
    assert result.expect.ok and result.expect.isomorphic and result.distance.max_tv < 1e-9


def test_an_automaton_with_emissions_is_still_compared_by_its_labels_where_those_are_outputs():
    assert cs.extract(RING, max_length=5, expect="zoo:ring").expect.distance is None
    verdict = cs.extract(RING, max_length=7, expect="zoo:ring", labels="distribution", tolerance=0.2).expect
    assert verdict.ok and verdict.isomorphic and verdict.distance.mean_tv < 0.02


def scrambled(outputs, length):
    """What a model file defines. Each word has logits of its own, with no pattern."""
    table = 3 * torch.randn(10007, len(outputs), generator=torch.Generator().manual_seed(0))

    def logits(ids):
        return table[((ids + 1) * 3 ** torch.arange(ids.shape[1])).cumsum(1) % len(table)]

    return {"model": logits, "vocab": ["0", "1", "<bos>"], "outputs": list(outputs), "positions": length + 1}


def scrambled_model(outputs, length):
    return cs.load_model(**scrambled(outputs, length))


def test_no_rank_is_invented():
    result = cs.extract(scrambled_model("01", 10), fit="hidden")
    assert (result.rank, result.states, result.fits, result.diagnosis.case) == (None, 0, False, "no structure")
    assert "no gap" in result.statement and len(result.singular_values) > 8
    with pytest.raises(cs.Error, match="no machine was found"):
        _ = result.weighted


@pytest.mark.parametrize(
    ("model", "options", "case", "advice"),
    [
        (lambda: exact_model("zoo:mess3", 9), {"labels": "distribution", "tolerance": 0.02}, "low rank", "rank 3"),
        (lambda: exact_model("zoo:mess3", 9), {"fit": "probabilistic", "max_states": 5}, "low rank", '`fit="hidden"`'),
        (lambda: scrambled_model("01", 10), {"max_states": 20}, "no structure", "no low rank"),
        (lambda: scrambled_model("ny", 10), {"max_states": 20}, "no structure", '`fit="exact"`'),
        (lambda: scrambled_model("ny", 10), {"max_states": 3, "max_length": 5}, "short range", "`max_length=`"),
        (lambda: scrambled_model("01", 3), {"fit": "hidden"}, "short range", "more positions"),
    ],
)
def test_what_to_run_when_nothing_fits(model, options, case, advice):
    result = cs.extract(model(), **options | {"max_states": options.get("max_states", 30)})
    assert not result.fits and result.diagnosis.case == case and advice in result.diagnosis.advice


def test_the_command_shows_the_growth_and_writes_no_machine_that_it_lacks(run):
    Path("m.py").write_text("from test_probabilities import scrambled\n\nglobals().update(scrambled('01', 10))\n")
    code, out, _ = run("extract", "m.py", "--max-states", 4)
    assert code == 3 and re.search(r"states needed at lengths 0 to 10: 1, \d", out)
    code, out, err = run("extract", "m.py", "--fit", "hidden", "--out", "m.json", "--plot", "p.svg")
    assert (
        code == 3
        and "singular values of the Hankel matrix: 1, " in out
        and "m.json" in err
        and not Path("m.json").exists()
    )


@pytest.mark.parametrize("fit", ["probabilistic", "hidden"])
def test_ctrl_c_and_no_time_claim_nothing(fit):
    assert cs.extract(RING, fit=fit, seconds=0).diagnosis.case == "out of budget"
    result = cs.extract(RING, fit=fit, schedule=InterruptedAtOnce())
    assert (result.fits, result.stopped, result.exact_length) == (False, "interrupt", -1)


def test_bad_input(refused):
    untrained(0).save("classifier.pt")
    for flags in ["--fit", "hidden"], ["--fit", "probabilistic"], ["--expect", "zoo:even"]:
        assert "classifier" in refused("extract", "classifier.pt", *flags)
    assert "classifier" in refused("extract", "classifier.pt", "--labels", "distribution", "--threshold", 0.1)
    assert "has none" in refused("extract", RING, "--fit", "hidden", "--expect", "regex:0*")
    assert "alphabets differ" in refused("extract", RING, "--expect", "zoo:even")
    assert "for labels" in refused("extract", RING, "--expect", "zoo:mess3", "--certify")
    assert "--certify" in refused("extract", RING, "--fit", "hidden", "--certify")
    assert "weighted" in refused("extract", RING, "--fit", "hidden", "--out", "m.jff")


def test_a_model_trained_on_a_process_gives_it_back(run):
    small = "--blocks", 1, "--width", 16, "--max-length", 8, "--steps", 400
    assert run("train", "zoo:golden_mean", "--out", "m.pt", *small)[0] == 0
    code, _, report = report_of(run, "m.pt", "--fit", "hidden", "--out", "m.json", "--expect", "zoo:golden_mean")
    assert (code, report["rank"]) == (0, 2) and run(
        "verify", "m.json", "--model", "m.pt", "--threshold", 0.05, "--fit", "probabilistic"
    )[0] == 0
    truth, found = cs.load_process("zoo:golden_mean"), cs.load_process("m.json")
    assert all(abs(found.probability(word) - truth.probability(word)) < 0.02 for word in words_up_to("01", 5))


@needs_shared
def test_the_published_rrxor(run):
    code, _, report = report_of(run, *RRXOR, "--fit", "hidden", "--expect", "zoo:rrxor")
    assert (code, report["rank"]) == (0, 5) and report["distance"]["mean_tv"] <= 0.012
    code, out, report = report_of(run, *RRXOR, "--fit", "probabilistic")
    assert code == 0 and report["states"] <= 37 and report["distance"]["mean_tv"] <= 0.015
    code, out, report = report_of(run, *RRXOR, "--expect", "zoo:rrxor", "--tolerance", 0.05)
    found = report["expect"]["distance"]
    assert code == 1 and "".join(report["expect"]["counterexample"]) in out and report["diagnosis"]["rank"] == 5
    assert "".join(found["worst_word"]) == "1100001100" and found["max_tv"] == pytest.approx(0.0675, abs=1e-4)


@needs_shared
def test_the_published_mess3(run):
    code, _, report = report_of(run, *MESS3, "--fit", "hidden")
    assert (code, report["rank"]) == (0, 3) and report["distance"]["mean_tv"] <= 0.005
