"""A run has one subject, and its verdict follows from the evidence alone."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from makers import count_of, untrained
from oracles import SHARED, arrays, needs_shared, one_word_flipped, plain_labels, random_automaton, words_up_to
from own_modules import VOCAB, scrambled
from test_checkpoints import CONFIGS
from test_trained import RING, huang
from tracr.rasp import rasp

import cachestate as cs
from cachestate.automata import compare
from cachestate.tasks.scope import UpTo
from cachestate.verification.evidence import Agreement, Contradiction, Covered, Proved, Refuted, Sampled, combine

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")
ALWAYS_U = cs.Automaton("01", [[0, 0]], ["u"])


def covered(length, *differing):
    return Covered(length, frozenset(differing), ())


def refuted(length):
    return Refuted(("0",) * length, "u", "v")


def test_a_refutation_always_wins():
    evidence = [covered(9), refuted(7), refuted(5), Sampled((Agreement(9, 1.0, 2000),))]
    for seed in range(10):
        checked = combine(random.Random(seed).sample(evidence, 4), UpTo(9))
        assert (checked.status, checked.exact_length, checked.refutation) == ("differs", 4, refuted(5))


def test_a_proof_that_contradicts_a_refutation_raises():
    proof = Proved("bounds", dict.fromkeys(range(6), 1.0))
    assert combine([proof, refuted(6)], UpTo(9)).exact_length == 5
    with pytest.raises(Contradiction, match="a fault in cachestate"):
        combine([proof, refuted(5)], UpTo(9))


def test_only_counts_and_proofs_without_a_gap_raise_a_length():
    samples = Sampled(tuple(Agreement(length, 1.0, 10**6) for length in range(4, 10)))
    assert combine([covered(3), samples], UpTo(9)).status == "unsettled"
    assert (
        combine([covered(3), samples, Proved("bounds", dict.fromkeys([4, 5, 7, 8, 9], 1.0))], UpTo(9)).exact_length == 5
    )
    assert combine([covered(3), Proved("bounds", dict.fromkeys(range(4, 10), 1.0))], UpTo(9)).status == "agrees"
    assert (
        combine([covered(9, 6)], UpTo(9)).status == "unsettled"
    )  # it differed in a batch, and no forward pass bore that out


def sign_of_sum(bound):
    return cs.Automaton.from_function(
        alphabet="01",
        start=0,
        step=lambda total, symbol: max(min(total + 2 * int(symbol) - 1, bound), -bound),
        label=lambda total: "v" if total > 0 else "u",
    )


def majority(length):
    """One block with a norm, so the tree takes it. The label is v where there are more ones than zeros."""
    model = untrained(0, length, blocks=1, heads=1, width=4, outputs="uv")
    weights = {name: 0 * values for name, values in arrays(model).items()}
    weights["embed.W_E"][:] = [[0, 0, 1, 1], [-1, 0, 1, 0], [1, 0, 1, 0]]
    weights["blocks.0.attn.W_V"][0, [0, 3], 0] = 1, -0.5
    weights["blocks.0.attn.W_O"][0, 0, 1] = weights["unembed.W_U"][1, 1] = 1
    return cs.Transformer.from_weights(model.config | {"normalization_type": "RMSPre"}, weights)


def test_the_model_is_not_blamed_for_our_own_candidate(run):
    """The tree sees too little to find the counter, and the model is right all the same."""
    majority(16).save("m.pt")
    sign_of_sum(16).save("truth.json")
    files = ["--report", "r.json", "--certificate", "c.json", "--plot", "p.svg"]
    code, out, _ = run("extract", "m.pt", "--expect", "truth.json", "--memory", 1e-4, *files)
    report, certificate = (json.loads(Path(name).read_text()) for name in ("r.json", "c.json"))
    assert report["counterexample"] and report["exact_length"] == report["certified_length"] < 16
    expect = report["expect"]
    assert (code, expect["exact_length"], expect["certified_length"], expect["agreement"]) == (0, 16, 16, [])
    assert {row["status"] for row in expect["certification"]["lengths"]} == {"proved"} and expect["mapping"] is None
    assert out.startswith("the model agrees with truth.json") and out.endswith(f"\n{report['statement']}\n")
    before, after = out.split("  wrong:       on no word\n")
    assert "wrong" not in before + after and not any(word in out for word in ("refuted", "%", "on 0"))
    assert len(certificate["automaton"]["delta"]) == 33 and run("check", "m.pt", "c.json")[0] == 0
    assert "exact to length 16" in Path("p.svg").read_text()


def test_with_expect_a_proof_is_always_attempted():
    result = cs.extract(majority(16), expect=sign_of_sum(16), memory=1e-4)
    assert result.expect.ok and result.expect.certification["method"] == "bounds" and result.certified_length is None
    wrong = cs.extract(majority(16), expect=sign_of_sum(6), memory=1e-4).expect
    assert (wrong.status, wrong.exact_length, len(wrong.counterexample)) == ("differs", 12, 13)
    assert "is wrong on" in wrong.statement and "right on every word of up to 12 symbols." in wrong.statement


def test_the_table_and_the_wrong_word_are_about_the_expected_automaton():
    model = untrained(1, 8, outputs="uv")
    wrong = [word for word, label in plain_labels(model, 8).items() if label != "u"]
    verdict = cs.extract(
        cs.Transformer.from_weights(model.config | {"empty_word": False}, model.weights), expect=ALWAYS_U
    ).expect
    assert verdict.counterexample == min(wrong, key=lambda word: (len(word), word))
    shares = {length: 1 - sum(len(word) == length for word in wrong) / 2**length for length in range(1, 9)}
    assert len(verdict.agreement) > 4 and all(
        row.share == pytest.approx(shares[row.length]) for row in verdict.agreement
    )


def test_against_our_own_candidate_the_two_only_differ(run):
    code, out, _ = run("extract", RING, "--max-length", 8, "--certify")
    assert code == 0 and "wrong" not in out and "refuted" not in out
    assert out.startswith("extracted an automaton of 6 states\n  agrees:      on every word of up to 7 symbols")
    assert "differs:     on 00000022 (8 symbols)" in out and "short of the limit of 8" in out
    assert "the automaton first differ on 00000022" in out.splitlines()[-1] and len(out.splitlines()) < 20


def test_a_rejected_candidates_tables_are_not_printed(run):
    untrained(2, 12).save("m.pt")
    code, out, _ = run("extract", "m.pt", "--engine", "tree")
    assert code == 3 and "on 0" not in out.replace("differ on 0", "") and "%" not in out
    assert sum(not line.startswith(("  agrees:", "  differs:", "  still open:")) for line in out.splitlines()) <= 5


def test_verify_reports_the_worse_of_its_two_verdicts():
    parity = cs.load_automaton("zoo:parity")
    found = cs.verify(one_word_flipped(parity, "101"), model=cs.compile(parity, max_length=6), expect=parity)
    assert (found.status, found.expect.status, found.result.report["status"]) == ("differs", "agrees", "differs")
    assert "is wrong on 101" in str(found.result)


def test_the_mapping_has_the_users_own_names(tmp_path):
    model = cs.compile("zoo:parity", max_length=6)
    (tmp_path / "a.dot").write_text(
        "digraph { odd -> odd [label=0]; odd -> even [label=1]; even -> even [label=0]; even -> odd [label=1];"
        "even [shape=doublecircle]; s [shape=point]; s -> even }"
    )
    assert cs.extract(model, expect=tmp_path / "a.dot").report["expect"]["mapping"] == {"0": "even", "1": "odd"}
    unnamed = cs.Automaton("10", [[1, 0], [0, 1]], ["reject", "accept"], start=1)
    assert cs.extract(model, expect=unnamed).expect.mapping == {0: 1, 1: 0}
    no_empty_word = cs.Transformer.from_weights(model.config | {"empty_word": False}, model.weights)
    assert cs.extract(no_empty_word, expect=unnamed).expect.mapping == {0: 1, 1: 0}


@pytest.mark.parametrize("states", [5, 150])
def test_the_matcher_finds_any_renumbering_and_decides_alone(states, monkeypatch):
    rng = random.Random(states)
    machine = random_automaton(rng, states, 3).minimal()
    new = rng.sample(range(machine.states), machine.states)
    old = np.argsort(new).tolist()
    delta = [[new[target] for target in machine.delta[state]] for state in old]
    shuffled = cs.Automaton("abc", delta, [machine.labels[state] for state in old], new[0])
    assert compare.isomorphism(machine, shuffled) == dict(enumerate(new))
    # Even if our own algebra were to call the states of two unlike machines equivalent, networkx would not.
    monkeypatch.setattr(compare, "equivalent_states", lambda delta, labels: [*range(machine.states)] * 2)
    assert compare.isomorphism(machine, cs.Automaton("bac", machine.delta, machine.labels)) is None


def test_an_automaton_that_is_exact_over_the_range_is_no_misfit():
    table = cs.extract(untrained(1, 12), engine="tree")
    assert (table.fit, table.exact_length, table.unique, table.fits) == ("core", 12, False, True)


def test_a_fit_does_not_turn_on_the_budget():
    """The labels of the ring, with flaws that grow commoner with length, as a trained model's do."""
    model = cs.load_model(RING)
    weights = arrays(model)
    weights["pos_embed.W_pos"][7:] += 0.5 * np.random.default_rng(0).standard_normal((17, 48))
    model = cs.Transformer.from_weights(model.config, weights)
    results = [cs.extract(model, max_length=length) for length in (6, 8, 10)]
    assert results[-1].agreement[-1].share < 0.95
    assert all(result.fits and result.automaton == cs.load_automaton("zoo:ring") for result in results)


def test_a_free_start_label_is_given_as_the_reason(run):
    cs.compile(rasp.Map(lambda n: n == 1, count_of(rasp.tokens != "c")), alphabet="ab", max_length=20).save("m.pt")
    code, out, _ = run("extract", "m.pt", "--report", "r.json")
    assert code == 0 and "not unique: the model gives the empty word no label" in out and "too short" not in out
    assert json.loads(Path("r.json").read_text())["free"] == ["start"]


def test_a_loaded_model_is_a_snapshot():
    live = scrambled(hf.AutoModelForCausalLM.from_config(CONFIGS["gpt2"]))
    weights = untrained(0).weights
    models = cs.load_model(live, vocab=VOCAB), cs.Transformer.from_weights(untrained(0).config, weights)
    before = [{name: tensor.clone() for name, tensor in model.weights.items()} for model in models]
    for tensor in [*live.parameters(), *weights.values()]:
        tensor.data.add_(1)
    assert all(torch.equal(model.weights[name], old[name]) for model, old in zip(models, before) for name in old)


def test_a_move_that_no_word_in_range_takes_does_not_bar_a_certificate():
    """A cover's last states loop on themselves, whatever their labels forbid."""
    unmatched = 0
    for seed in range(10):
        model = untrained(seed, 3, blocks=1, outputs=["0", "1", "x"])
        result = cs.extract(model, labels="support", fit="exact", certify=True)
        machine = result.automaton
        moves = [
            (label, symbol, target)
            for label, row in zip(machine.labels, machine.delta)
            for symbol, target in zip("01", row)
        ]
        unmatched += any((symbol in label) == (machine.labels[target] == "dead") for label, symbol, target in moves)
        assert result.certified_length == 3 and cs.check(model, result.certificate).ok
    assert unmatched


def test_an_output_named_like_the_sink_is_not_the_sink():
    model = untrained(0, 2, blocks=1, outputs=["0", "1", "dead"])
    weights = arrays(model) | {"unembed.b_U": np.array([-99.0, -99, 99])}
    result = cs.extract(model := cs.Transformer.from_weights(model.config, weights), labels="support", certify=True)
    assert [result.automaton.label(word) for word in words_up_to("01", 1)] == ["\\dead", "dead", "dead"]
    assert cs.check(model, result.certificate).ok


def from_lens_files(folder, weights, config, **names):
    settings = json.loads((SHARED / "models" / folder / config).read_text())
    kept = {key: settings[key] for key in ("act_fn", "normalization_type")}
    return cs.Transformer.from_weights(kept | names, torch.load(SHARED / "models" / folder / weights, "cpu"))


@needs_shared
def test_cumsum_is_not_blamed():
    folder = SHARED / "models/arena/cumsum"
    names = {"vocab": json.loads((folder / "vocab.json").read_text()), "outputs": ["neg", "zero", "pos"]}
    model = from_lens_files("arena/cumsum", "cumsum_model.pt", "config.json", **names)
    result = cs.extract(model, expect=folder / "truth.json", max_length=5, memory=0.0005)
    assert (
        result.report["covered_length"] < 5 == result.expect.certified_length and result.expect.counterexample is None
    )


@needs_shared
def test_rrxor_is_no_misfit():
    model = from_lens_files("shai/rrxor", "509376000.pt", "train_config.json", vocab=["0", "1"])
    result = cs.extract(model, labels="support", threshold=0.05, expect=SHARED / "models/shai/rrxor/support.json")
    assert result.fits and result.exact_length == result.expect.exact_length == 10


@needs_shared
def test_with_accept_the_proof_is_of_the_users_dfa():
    path = SHARED / "models/huang/tomita2"
    result = cs.extract(path, **huang("tomita2"), accept="<eos>", max_length=20, expect="zoo:tomita2", certify=True)
    assert result.expect.ok and result.expect.certified_length == 20 and cs.check(path, result.certificate).ok


def test_every_certificate_checks_however_the_run_was_put_together():
    """With --accept, with no label for the empty word, and with two expected automata that part past the range."""
    for seed in range(24):
        model = untrained(seed, 3, blocks=1, outputs=["0", "1", "x"], empty_word=bool(seed % 2))
        options = {"labels": "support", "accept": "x" if seed % 3 else None, "fit": "exact", "certify": True}
        options["engine"] = "tree" if seed % 4 < 2 else "auto"
        alone = cs.extract(model, **options)
        other = alone.automaton if options["accept"] is None else one_word_flipped(alone.automaton, "0000")
        together = cs.verify(other, model=model, expect=alone.automaton, **options).result
        for result in alone, together:
            assert result.certified_length == 3 and cs.check(model, result.certificate).ok, seed


def test_bounds_say_nothing_of_first_symbols_that_the_survey_never_tried():
    model = untrained(0, 3, blocks=1, outputs=["0", "1"], normalization_type="LNPre")
    model = cs.Transformer.from_weights(model.config, arrays(model) | {"unembed.b_U": np.array([99.0, 99])})
    no_leading_one = cs.Automaton("01", [[1, 2], [1, 1], [2, 2]], [None, "0,1", "dead"])
    result = cs.extract(model, labels="support", expect=no_leading_one, seconds=0)
    assert result.report["covered_length"] == 0 and result.expect.exact_length < 1
