"""Only what a specification defines is scored: no undefined word, null label, or output that it never names."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from makers import untrained
from oracles import plain_labels, words_up_to

import cachestate as cs
from cachestate.verification.schedule import Schedule

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")
DEPTH = {"alphabet": ["(", ")"], "start": 0, "delta": [[1, None], [2, 0], [None, 1]], "labels": ["0", "1", "2"]}


def written(folder, fields):
    (folder / "spec.json").write_text(json.dumps(fields))
    return folder / "spec.json"


def depth_model(wrong_from=99):
    """It gives the depth of brackets, but 0 after the given number of symbols; and on other words whatever comes."""

    def model(ids):
        depth = ((ids == 0).long() - (ids == 1).long()).cumsum(1).clamp(0, 2)
        return torch.nn.functional.one_hot(depth * (torch.arange(ids.shape[1]) < wrong_from), 3).float()

    return cs.load_model(model, vocab=["(", ")", "<bos>"], outputs="012")


@pytest.mark.parametrize("suffix", [None, ".json", ".dot"])
def test_a_word_that_takes_a_missing_move_is_not_scored(tmp_path, suffix):
    spec = written(tmp_path, DEPTH)
    if suffix:  # written out with its sink
        cs.load_automaton(spec).save(spec := tmp_path / f"complete{suffix}")
    result = cs.extract(depth_model(), expect=spec, max_length=12)
    assert result.expect.ok and "(3 states) on every specified word of up to 12 symbols" in result.statement


@pytest.mark.parametrize("words", ["uniform", "balanced"])
def test_rates_and_wrong_words_are_among_the_defined_words(tmp_path, words):
    verdict = cs.extract(depth_model(20), expect=written(tmp_path, DEPTH), max_length=30, words=words, seconds=3).expect
    assert (
        len(verdict.counterexample) == 20
        and cs.load_automaton(tmp_path / "spec.json").label(verdict.counterexample) == "2"
    )
    for row in (row for row in verdict.agreement if row.length >= 20):  # half of the even words end at depth 0
        assert row.low <= (0 if row.length % 2 else 0.5) <= row.high or abs(row.share - 0.5) < 0.06
        assert set(row.by_label) <= set("012")


def test_undefined_words_in_a_file_of_words_are_not_counted(tmp_path):
    (tmp_path / "words.txt").write_text("\n".join(["()" * 20, ")(" * 20, "(" * 40]))
    found = cs.extract(
        depth_model(), expect=written(tmp_path, DEPTH), words=tmp_path / "words.txt", seconds=1, max_length=60
    )
    assert [(row.share, row.samples) for row in found.expect.agreement if row.length == 40] == [(1, 1)]


def test_a_missing_move_is_undefined_even_beside_a_label_named_dead(tmp_path):
    spec = written(tmp_path, DEPTH | {"labels": ["0", "1", "dead"]})
    assert cs.extract(depth_model(), outputs=["0", "1", "dead"], expect=spec, max_length=6).expect.ok


def test_in_a_dfa_a_missing_move_rejects(tmp_path):
    spec = written(tmp_path, DEPTH | {"labels": ["accept", "reject", "reject"]})
    model = cs.load_model(lambda ids: depth_model()._forward(ids)[..., 0] - 0.5, vocab=["(", ")", "<bos>"])
    assert cs.extract(model, expect=spec, max_length=6).expect.counterexample == (")",)


def partial_machine(seed, labels):
    rng = random.Random(seed)
    delta = [[rng.choice([0, 1, 2, 3, None]) for _ in "01"] for _ in range(4)]
    delta[0][0] = 1
    return {
        "alphabet": ["0", "1"],
        "start": 0,
        "delta": delta,
        "labels": [None, labels[0], *rng.choices([*labels, None, None], k=2)],
    }


def specified(fields, word):
    state = 0
    for symbol in word:
        if (state := fields["delta"][state][int(symbol)]) is None:
            return None
    return fields["labels"][state]


@pytest.mark.parametrize("seed", range(12))
def test_counts_exhaustive_tests_proofs_and_certificates_against_brute_force(tmp_path, seed):
    schedule = Schedule(short_words=8, deepens_tree=False) if seed % 2 else Schedule()
    model, fields = untrained(seed, blocks=1, outputs="uv", scale=0.5), partial_machine(seed, "u")
    bias = model.weights["unembed.b_U"] + torch.tensor([2.0 + seed % 3 * 3, 0])
    model = cs.Transformer.from_weights(model.config, model.weights | {"unembed.b_U": bias})
    truth = plain_labels(model, 8)
    scored = [word for word in words_up_to("01", 8) if specified(fields, word)]
    wrong = [word for word in scored if truth[word] != specified(fields, word)]
    result = cs.extract(model, expect=written(tmp_path, fields), certify=True, schedule=schedule)
    verdict = result.expect
    assert verdict.exact_length == (len(wrong[0]) - 1 if wrong else 8)
    assert verdict.counterexample in wrong if wrong else verdict.counterexample is None
    for row in (row for row in verdict.agreement if row.samples is None):
        own = [word for word in scored if len(word) == row.length]
        assert row.share == pytest.approx(np.mean([word not in wrong for word in own]))
    if verdict.exact_length > 0:
        assert verdict.certified_length == verdict.exact_length and cs.check(model, result.certificate).ok


def test_bounds_prove_a_model_that_is_right_only_where_it_is_scored():
    model = untrained(0, length=40, blocks=1, outputs="uv", scale=0.1)
    tokens, unembed = model.weights["embed.W_E"].clone(), torch.zeros(8, 2).double()
    tokens[:, 0], unembed[0, 0] = torch.tensor([30.0, 30.0, -30.0]), 1  # v just after a 1
    model = cs.Transformer.from_weights(
        model.config | {"act_fn": "gelu"}, model.weights | {"embed.W_E": tokens, "unembed.W_U": unembed}
    )
    result = cs.extract(model, expect=cs.Automaton("01", [[0, 1], [0, 1]], ["u", None]), certify=True)
    assert (result.expect.certified_length, result.certificate["method"]) == (40, "bounds")
    assert "that the automaton labels" in cs.check(model, result.certificate).message
    forged = result.certificate
    forged["automaton"]["labels"] = ["u", "u"]
    assert not cs.check(model, forged).ok


def language_model(forbids_after=99):
    """It allows a and b in turn, and the end of the word after b."""

    def model(ids):
        after_a, is_alive = (ids == 0).float(), torch.arange(ids.shape[1]) < forbids_after
        allowed = torch.stack([(1 - after_a) * is_alive, after_a * is_alive, (ids == 1).float(), 0 * after_a], -1)
        return 20 * allowed - 10

    return cs.load_model(model, vocab=["a", "b", "<eos>", "<bos>"])


SETS = {"alphabet": ["a", "b"], "start": 0, "delta": [[1, None], [None, 0]], "labels": ["a", "b"]}


@pytest.mark.parametrize("threshold", [None, 0.3])
@pytest.mark.parametrize("is_dfa", [True, False])
def test_an_output_that_the_specification_never_names_is_not_scored(tmp_path, threshold, is_dfa):
    options = {"labels": "support", "threshold": threshold, "max_length": 12}
    spec = "regex:(ab)*a?" if is_dfa else written(tmp_path, SETS)
    result = cs.extract(language_model(), expect=spec, **options)
    assert result.expect.ok and result.expect.isomorphic and "never names (<eos>, <bos>)" in result.statement
    assert (
        result.automaton == cs.extract(language_model(), **options).automaton and "a,<eos>" in result.automaton.labels
    )
    flawed = cs.extract(language_model(7), expect=spec, **options).expect
    assert (flawed.counterexample, flawed.model_label, flawed.exact_length) == (tuple("abababa"), "", 6)


def test_an_output_that_it_names_once_is_scored_everywhere(tmp_path):
    spec = written(tmp_path, SETS | {"labels": ["a,<eos>", "b"]})
    assert cs.extract(language_model(), labels="support", expect=spec, max_length=5).expect.counterexample == ()


def test_a_certificate_names_the_outputs_that_it_does_not_score():
    model = untrained(0, blocks=1, outputs=["0", "1", "x"], scale=0.3, act_fn="gelu")
    model = cs.Transformer.from_weights(model.config, model.weights | {"unembed.b_U": torch.tensor([50.0, 50.0, 0.0])})
    result = cs.extract(model, labels="support", expect="regex:[01]*", certify=True)
    certificate = result.certificate
    assert (
        result.expect.ok
        and certificate["unscored"] == ["x"]
        and "not scored: ['x']" in cs.check(model, certificate).message
    )
    assert not any(cs.check(model, certificate | {"unscored": names}).ok for names in ([], ["x", "0"]))


def test_under_support_a_state_without_a_label_must_still_allow_what_follows(tmp_path):
    spec = written(tmp_path, SETS | {"labels": ["a", None]})
    assert cs.extract(language_model(), labels="support", expect=spec, max_length=12).expect.ok
    flawed = cs.extract(language_model(7), labels="support", expect=spec, max_length=12).expect
    assert (flawed.counterexample, flawed.model_label) == (tuple("abababab"), "dead")


def test_a_specification_that_labels_nothing_is_refused():
    with pytest.raises(cs.Error, match="gives no word a label"):
        cs.extract(depth_model(), expect=cs.Automaton("()", [[0, 0]], [None]), max_length=3)


def test_null_labels_are_kept_compared_compiled_and_trained_on(run):
    machine = cs.Automaton("ab", [[1, 0], [2, 1], [0, 2]], ["x", None, "y"])
    for name in "m.json", "m.dot":
        machine.save(name)
        assert cs.load_automaton(name) == machine
    assert cs.load_automaton(machine.to_networkx()) == machine
    for refused in lambda: machine.save("m.jff"), lambda: machine.save("m.att"), machine.to_aalpy:
        with pytest.raises(cs.Error, match="state without a label"):
            refused()
    assert machine.counterexample(cs.Automaton("ab", machine.delta, "xzy")) is None
    assert machine.counterexample(cs.Automaton("ab", [[0, 0]], "x")) == ("a", "a")
    assert run("verify", "m.json", "--max-length", 6)[0] == 0 and not Path("m.jff").exists()
    assert cs.train(machine, steps=2, width=4, heads=1, blocks=1, max_length=4).config["outputs"] == ["x", "y"]


def coin(chance_of_one):
    def model(ids):
        chance = chance_of_one(np.asarray(ids))
        return np.log(np.stack([1 - chance, chance], -1))

    return cs.load_model(model, vocab=["0", "1", "<bos>"], outputs="01")


@pytest.mark.parametrize(("chance", "states"), [(0.008, 2), (0.0003, 1)])
def test_what_is_dropped_as_impossible_is_little_and_is_stated(chance, states):
    model = coin(lambda ids: np.where((ids == 1).cumsum(1) > 0, 0.9, chance))
    result = cs.extract(model, fit="probabilistic", seconds=4)
    assert sum(label != "dead" for label in result.automaton.labels) == states
    assert result.distance.dropped == pytest.approx(0 if states == 2 else 1 - (1 - chance) ** 64, abs=1e-6)
    assert ("left out: 1.9% of the model's words of 64 symbols" in result.statement) == (states == 1)


def test_an_interval_allows_for_an_event_that_no_sample_showed():
    def chance_of_one(ids):
        runs = np.zeros(ids.shape, int)
        for position in range(1, ids.shape[1]):
            runs[:, position] = (runs[:, position - 1] + 1) * (ids[:, position] == 1)
        return np.where(runs >= 15, 0.99, 0.5)

    fair = cs.Automaton("01", [[0, 0]], ["fair"], emissions={"fair": [0.5, 0.5]})
    distance = cs.extract(coin(chance_of_one), fit="probabilistic", expect=fair, seconds=3).expect.distance
    run_lengths, mean = np.eye(16)[0], 0
    for _ in range(distance.length + 1):
        mean += run_lengths[15] * 0.49 / (distance.length + 1)
        moved = run_lengths * np.r_[[0.5] * 15, 0.99]
        run_lengths = np.r_[1 - moved.sum(), moved[:14], moved[14:].sum()]
    assert distance.samples and distance.intervals["mean_tv"][0] <= mean <= distance.intervals["mean_tv"][1]


@pytest.mark.parametrize(("start", "target"), [(2, 0), (0, 2)])
def test_a_state_that_is_one_too_high_is_not_taken_for_a_missing_move(tmp_path, start, target):
    fields = {"alphabet": ["0", "1"], "start": start, "delta": [[1, None], [target, 1]], "labels": ["x", "y"]}
    (tmp_path / "a.json").write_text(json.dumps(fields))
    with pytest.raises(cs.Error, match="state 2 is named, but the 2 states are numbered from 0"):
        cs.load_automaton(tmp_path / "a.json")


@pytest.mark.parametrize(
    "fields",
    [
        {"alphabet": ["b", "a"], "delta": [[1, 0], [None, 0]], "labels": ["b,a", "a"]},
        {"alphabet": ["a", "b"], "delta": [[0, 1], [0, None]], "labels": ["a, b", "a"]},
        {"alphabet": ["a", "b"], "delta": [[1, 2], [1, 2], [1, None]], "labels": [None, "accept", "accept"]},
    ],
)
def test_the_same_sets_of_symbols_however_they_are_written(tmp_path, fields):
    def never_bb(ids):
        return torch.tensor([[3.0, 3.0], [3.0, -3.0]])[(ids == 1).long()]

    given = {"vocab": ["a", "b", "<bos>"], "outputs": "ab", "labels": "support", "max_length": 6}
    assert cs.extract(never_bb, expect=written(tmp_path, fields | {"start": 0}), **given).expect.ok
    partial = {"alphabet": ["a", "b"], "start": 0, "delta": [[0, 1], [0, 1]], "labels": ["accept", None]}
    with pytest.raises(cs.Error, match="its prefixes are unknown"):
        cs.extract(never_bb, expect=written(tmp_path, partial), **given)


def test_the_interval_of_the_loss_allows_for_a_rare_prefix_that_rules_a_symbol_out():
    def chance_of_one(ids):
        ones_in_window = (ids == 1).cumsum(1)
        ones_in_window[:, 14:] -= (ids == 1).cumsum(1)[:, :-14]
        return np.where(ones_in_window == 14, 1e-300, 0.5)

    fair = cs.Automaton("01", [[0, 0]], ["fair"], emissions={"fair": [0.5, 0.5]})
    distance = cs.extract(coin(chance_of_one), fit="probabilistic", expect=fair, seconds=2).expect.distance
    loss_there = 0.5 * np.log(0.5) + 0.5 * np.log(0.5 / 1e-300)
    mean = (distance.length - 13) / (distance.length + 1) * 2.0**-14 * loss_there
    assert distance.samples and distance.intervals["loss_gap"][0] <= mean <= distance.intervals["loss_gap"][1]
