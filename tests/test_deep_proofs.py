"""Proofs of trained models as a user asks for them, and why a length stays open."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from makers import backend_for, untrained
from oracles import SHARED, arrays, needs_shared

import cachestate as cs
from cachestate.proof.prover import LEVELS, Level, Prover
from cachestate.tasks.conditions import conditions_of
from cachestate.util import clock
from cachestate.util.budget import WORK_PER_SECOND, Budget
from cachestate.util.thread_pools import evaluating
from cachestate.verification.schedule import Schedule

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")
EXAMPLE = Path(__file__).parent.parent / "examples/two_blocks.pt"
LITTLE_WORK = Schedule(certify_seconds=0.25, expect_seconds=0.1)


def deep(name):
    folder = SHARED / "models/deep" / name
    truth = cs.load_automaton(folder / "truth.json")
    return folder, truth, {"vocab": [*truth.alphabet, "<bos>", "<sep>", "<eos>", "<pad>"], "labels": "support"}


def reasons(found):
    return {row["length"]: row["reason"] for row in found["certification"]["lengths"][1:] if row["status"] == "open"}


def test_the_guide_proves_its_two_block_model(run):
    code, out, _ = run("extract", EXAMPLE, "--expect", "zoo:even_pairs", "--certificate", "proof.json")
    assert code == 0 and "the whole range" in out and "by bounding the logits" in out
    assert out.splitlines()[-1] in (EXAMPLE.parent.parent / "docs" / "guide.md").read_text()
    assert json.loads(Path("proof.json").read_text())["version"] == 3
    assert run("check", EXAMPLE, "proof.json")[0] == 0


def test_a_length_that_the_work_did_not_reach_is_open_for_the_budget():
    report = cs.extract(EXAMPLE, expect="zoo:even_pairs", certify=True, schedule=LITTLE_WORK).report
    assert set(reasons(report["expect"]).values()) == {"budget"}


def test_an_unfinished_proof_gets_the_time_that_the_work_left(monkeypatch):
    monkeypatch.setattr(clock, "now", lambda: 0.0)  # an infinitely fast machine
    stages = tuple(stage for stage in Schedule().label_stages if not stage.uses_spare_time)
    by_work = cs.evaluate(EXAMPLE, "zoo:even_pairs", seconds=0.4, schedule=Schedule(label_stages=stages)).report
    by_time = cs.evaluate(EXAMPLE, "zoo:even_pairs", seconds=0.4).report
    assert by_work["expect"]["exact_length"] < by_time["expect"]["exact_length"] == 48 and not by_time["capped"]


def test_a_case_that_fails_in_the_last_round_is_a_loose_bound(monkeypatch, run):
    monkeypatch.setattr("cachestate.proof.prover.LEVELS", (Level(1, 1.0, 4, 0, 1),) * 4)
    w = arrays(model := untrained(0, 40, blocks=1, outputs="uv", scale=3))
    w["unembed.b_U"][0] += 1000
    cs.Transformer.from_weights(model.config | {"normalization_type": "LNPre"}, w).save("m.pt")
    _, out, _ = run("extract", "m.pt", "--certify", "--report", "r.json", schedule=Schedule(certify_seconds=4))
    assert "loose bound" in reasons(json.loads(Path("r.json").read_text())).values()
    assert "the bounds are too loose" in out


@evaluating()
def test_tables_grow_by_many_positions_at_once_and_not_past_the_first_failure(monkeypatch):
    first = replace(LEVELS[0], effort=16, tolerance=1.0, edges=1, lengths_ahead=4)
    monkeypatch.setattr(Prover, "choose_levels", lambda *_: (first,))
    w = arrays(model := untrained(0, 24, outputs="uv", normalization_type="LNPre"))
    w["unembed.b_U"][0] += 30
    backend = backend_for(cs.Transformer.from_weights(model.config, w))
    prover = Prover(backend, conditions_of(backend.task, cs.Automaton("01", [[0, 0]], ["u"])), 24)
    search, sizes = None, set()
    while prover.step(Budget(), 1):
        search = prover.search or search
        sizes.add(search.tables.filled_positions)
    failed = search.lengths[search.has_failed].min()
    assert 4 < failed <= 20 and set(range(1, failed)) <= set(prover.margins())
    assert sorted(sizes) == list(range(4, failed + 4, 4))


def test_near_ties_are_told_from_lengths_past_a_wrong_word():
    w = arrays(model := untrained(0, 4, outputs="uv", empty_word=False))
    w["unembed.W_U"][:, 1], w["unembed.b_U"][1] = w["unembed.W_U"][:, 0], w["unembed.b_U"][0] - 1e-9
    tied, always_u = cs.Transformer.from_weights(model.config, w), cs.Automaton("01", [[0, 0]], ["u"])
    assert (
        reasons(cs.extract(tied, expect=always_u, certify=True, schedule=LITTLE_WORK).report["expect"])[3] == "near tie"
    )

    w["unembed.b_U"][1] -= 1
    but_for_0 = cs.Automaton("01", [[1, 2], [2, 2], [2, 2]], ["u", "v", "u"])
    found = cs.extract(
        cs.Transformer.from_weights(model.config, w), expect=but_for_0, certify=True, schedule=LITTLE_WORK
    ).report["expect"]
    assert found["counterexample"] and set(reasons(found).values()) == {"past a difference"}


@needs_shared
def test_a_two_block_checkpoint_is_proved_for_64_symbols():
    folder, truth, options = deep("evenpairs")
    result = cs.extract(folder, expect=truth, certify=True, max_length=64, seconds=60, **options)
    assert result.expect.certified_length == 64 and cs.check(folder, result.certificate).ok


@needs_shared
def test_a_model_of_the_default_shape_is_proved_with_ranges_over_the_words():
    model = SHARED / "models/wide/even_pairs.pt"
    result = cs.evaluate(model, "zoo:even_pairs", certify=True, max_length=28)
    assert all(one["constrained"] for one in result.certificate["rounds"])
    assert result.certificate["length"] == 28 and cs.check(model, result.certificate).ok


@needs_shared
def test_flipflop_is_not_proved_at_the_length_of_its_flaw():
    folder, truth, options = deep("flipflop")
    backend = backend_for(cs.load_model(folder, vocab=options["vocab"]), max_length=19, labels="support")
    with evaluating():
        prover = Prover(backend, conditions_of(backend.task, truth.minimal()), 19)
        prover.list_cases()
        prover.open = {length: cases if length == 19 else [] for length, cases in prover.open.items()}
        found = prover.advance(19, Budget(4 * WORK_PER_SECOND))
    assert prover.rounds and 19 not in found.margins


@needs_shared
def test_a_classifier_with_six_heads_and_64_symbols_is_proved_past_what_words_reach():
    folder = SHARED / "models/taysir"
    options = {"prompt": ["<cls>", "<start>"], "suffix": ["<end>"], "outputs": ["reject", "accept"], "max_length": 9}
    model = cs.load_model(folder / "model.pth", vocab=json.loads((folder / "vocab.json").read_text()))
    result = cs.extract(model, expect=folder / "truth.json", certify=True, **options)
    assert result.expect.certified_length == 9 and cs.check(model, result.certificate).ok
