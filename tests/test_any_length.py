"""Proofs for every length, the length at which a model breaks, and pumping."""

import itertools
import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from forgery import forged
from long_words import KINDS, label_of, last_logits, outcome, random_model, some_one, with_gap
from oracles import SHARED, needs_shared, words_up_to

import cachestate as cs
from cachestate.automata.parikh import parikh_image
from cachestate.automata.runs import format_runs, runs_of, word_of
from cachestate.automata.viterbi import Moves
from cachestate.models.transformer import network_of
from cachestate.proof.any_length.discounted_sums import DiscountedSums, Tails
from cachestate.verification.schedule import Schedule

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")
EXAMPLE = Path(__file__).parent.parent / "examples" / "alibi.pt"
SOME_ONE, ALWAYS_U = "regex:0*1(0|1)*", cs.Automaton("ab", [[0, 0]], ["u"])


def random_moves(seed):
    rng = np.random.default_rng(seed)
    states, symbols = rng.integers(1, 6), rng.integers(2, 4)
    live = np.append(True, rng.random(states - 1) < 0.8)
    return Moves(rng.integers(states, size=(states, symbols)).astype(np.int32), 0, live)


def live_words(moves, length):
    """Each live word of up to that length, with its end state."""
    words = [((), moves.start)]
    for word, state in words:
        words += [((*word, symbol), target) for symbol, target in moves.out_of(state) if len(word) < length]
    return words


@pytest.mark.parametrize("seed", range(30))
def test_the_parikh_image_has_just_the_counts_of_live_words(seed):
    moves = random_moves(seed)
    symbols, found = range(moves.delta.shape[1]), set()
    for words in parikh_image(moves):
        for times in itertools.product(*(range(7 // len(cycle.symbols) + 1) for cycle in words.cycles)):
            word = [symbol for block, repeats in words.runs(times) for symbol in block * repeats]
            if len(word) <= 7:
                states = moves.states_along(np.array([word], np.int32).reshape(1, -1))[0]
                assert moves.live[states].all() and states[-1] == words.state
                found.add((tuple(map(word.count, symbols)), words.state))
    assert found == {(tuple(map(word.count, symbols)), state) for word, state in live_words(moves, 7)}


@pytest.mark.parametrize("seed", range(12))
def test_the_best_discounted_sum_is_that_of_brute_force(seed):
    moves, rng, slopes = random_moves(seed), np.random.default_rng(seed), np.array([0.5, 0.1, 0.01])
    (states, symbols), unit = moves.delta.shape, 1 - np.exp(-slopes)
    before, direction = rng.random((1, states)) < 0.7, rng.normal(size=(1, 3, symbols + 1))

    def value(word):
        columns = [*word[::-1], symbols]
        return sum(
            direction[0, :, column] * unit @ np.exp(-slopes * distance) for distance, column in enumerate(columns)
        )

    sums, tails = (
        DiscountedSums(moves, slopes),
        Tails(np.array([0]), 0 * direction, before, np.array([3.0]), np.array([6.0])),
    )
    values = [value(word) for word, state in live_words(moves, 6) if len(word) >= 3 and before[0, state]]
    assert sums.highest(tails, np.array([0]), direction)[0][0] == pytest.approx(max(values, default=-np.inf))
    assert not values or value(sums.best_tail(tails, 0, direction[0])) == pytest.approx(max(values))


@pytest.mark.parametrize("seed", range(20))
def test_runs_spell_their_word(seed):
    rng = random.Random(seed)
    word = tuple(itertools.chain(*(rng.choices("ab", k=rng.randint(1, 3)) * rng.choice([1, 2, 50]) for _ in range(5))))
    assert word_of(runs_of(word)) == word and len(format_runs(runs_of(word))) < 100


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_nothing_false_is_proved_or_accepted(seed, kind):
    found = outcome(seed, kind)
    assert found.proved < found.planted


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_input_in_pieces_has_the_logits_of_a_plain_pass(kind, monkeypatch):
    monkeypatch.setattr("cachestate.models.block.MAX_MASK", 1000)
    model, word = random_model(1, kind), random.Random(0).choices("ab", k=150)
    ids = [*model.config.get("prompt", [0]), *map(model.config["vocab"].index, word), *model.config.get("suffix", [])]
    network, tokens = network_of(model), torch.tensor([ids])
    for logits in network(tokens)[0, -1], network.pooled_logits(tokens, "last", None)[0]:
        assert logits.numpy() == pytest.approx(last_logits(model, word))


@pytest.mark.parametrize("length", [90, 5000])
def test_a_model_is_settled_at_its_first_wrong_length(run, length):
    some_one(length).save("m.pt")
    flags = "--expect", SOME_ONE, "--report", "r.json", "--certificate", "c.json", "--plot", "p.svg"
    code, out, _ = run("extract", "m.pt", *flags)
    report = json.loads(Path("r.json").read_text())
    verdict = report["expect"]
    assert (code, report["max_length"], verdict["all_lengths"], verdict["exact_length"]) == (1, None, False, length - 1)
    assert Counter(verdict["counterexample"]) == {"1": 1, "0": length - 1} and len(out) < 1500
    assert word_of(verdict["counterexample_runs"]) == tuple(verdict["counterexample"])
    assert "least margin" in Path("p.svg").read_text()
    assert f"up to {length - 1} symbols" in run("check", "m.pt", "c.json")[1]


def test_a_flaw_past_a_billion_symbols_is_given_by_its_runs():
    verdict = cs.evaluate(some_one(length := 3 * 10**9), SOME_ONE).expect
    counts = Counter()
    for block, times in verdict.counterexample_runs:
        counts.update({symbol: block.count(symbol) * times for symbol in block})
    # The margin is about 5 (1 - n / length), so it is within a near tie of 1e-4 at 2e-5 of the lengths.
    assert verdict.counterexample is None and counts["1"] == 1 and length <= counts.total() < length + 10
    assert length * (1 - 2.1e-5) < verdict.exact_length < length


def test_a_number_limits_the_lengths(run):
    some_one(5000).save("m.pt")
    assert run("evaluate", "m.pt", "--expect", SOME_ONE, "--max-length", 4999, "--lengths", 5)[0] == 0
    assert run("evaluate", "m.pt", "--expect", SOME_ONE, "--max-length", "all")[0] == 1


@pytest.mark.parametrize("kind", ["counts", "alibi", "window"])
def test_a_proof_for_every_length_has_a_certificate_that_survives_no_forgery(run, kind):
    (model := with_gap(random_model(3, kind), 1, 12)).save("m.pt")
    ALWAYS_U.save("a.json")
    code, out, _ = run("evaluate", "m.pt", "--expect", "a.json", "--certificate", "c.json")
    assert code == 0 and "of every length" in out and "every length" in run("check", "m.pt", "c.json")[1]
    # A changed certificate may still be true, but it must not crash the checker or prove another label.
    certificate, rng = json.loads(Path("c.json").read_text()), random.Random(0)
    for changed in (forged(certificate, rng) for _ in range(60)):
        try:
            is_accepted = cs.check(model, changed).ok
        except cs.Error:
            continue
        assert not is_accepted or (changed["automaton"]["labels"], max(changed["margins"]) < 50) == (["u"], True)


def test_the_example_with_alibi_is_right_at_every_length(run):
    code, out, _ = run("evaluate", EXAMPLE, "--expect", "regex:(0|1)*01", "--certificate", "c.json")
    assert code == 0 and "of every length" in out and run("check", EXAMPLE, "c.json")[0] == 0
    model = cs.load_model(EXAMPLE)
    for word in [
        *map("".join, words_up_to("01", 5)),
        *(a * 3000 + b * 9 + c for a in "01" for b in "01" for c in "01"),
    ]:
        assert label_of(model, word) == ("accept" if word.endswith("01") else "reject")


def test_without_a_proof_for_every_length_the_exit_code_is_3(run):
    with_gap(random_model(0, "two blocks"), 1, 50).save("m.pt")
    ALWAYS_U.save("a.json")
    schedule = Schedule(certify_seconds=8, expect_seconds=0)
    code, out, _ = run("evaluate", "m.pt", "--expect", "a.json", "--certificate", "c.json", schedule=schedule)
    assert code == 3 and "or more symbols" in out and json.loads(Path("c.json").read_text())["length"] > 64
    assert run("check", "m.pt", "c.json")[0] == 0
    assert run("evaluate", "m.pt", "--expect", "a.json", "--max-length", 20, schedule=schedule)[0] == 0


def test_pumping_finds_a_black_boxs_rare_flaw():
    def model(ids):
        """Accepts a word with a 1, unless under one symbol in 700 is one."""
        share = ids.cumsum(1) / torch.arange(1, ids.shape[1] + 1)
        return torch.stack([700 * share - 1, 0 * share], 2)

    box = cs.load_model(model, vocab=["0", "1"], outputs=["accept", "reject"])
    verdict = cs.evaluate(box, SOME_ONE, max_length="all", schedule=Schedule(seconds=4, expect_seconds=0)).expect
    assert Counter(verdict.counterexample) == {"1": 1, "0": 700}
    assert verdict.least_margins[0]["margin"] > 10 * abs(verdict.least_margins[-1]["margin"])


def test_the_table_shows_no_full_accuracy_beside_a_known_flaw(run):
    some_one(40).save("m.pt")
    out = run("evaluate", "m.pt", "--expect", SOME_ONE, "--lengths", 40)[1]
    assert next(line for line in out.splitlines() if line.startswith("40 ")).split()[1] != "100%"


def test_a_page_leaves_out_a_word_too_long_to_step_through(run):
    some_one(500_000).save("m.pt")
    assert run("explain", "m.pt", "--expect", SOME_ONE, "--seconds", 3, "--out", "p.html")[0] != 2
    assert Path("p.html").stat().st_size < 10**6


def test_equal_counts_are_one_cache_class():
    model = with_gap(random_model(5, "counts", "abc"), 1, 0)
    classes = cs.extract(model, max_length=5, engine="tree").report["cache_classes"]
    bags = [{"".join(sorted(word)) for word in words_up_to("abc", length, length)} for length in range(6)]
    assert classes == [[*map(len, bags)]]
    assert last_logits(model, "abcab") == pytest.approx(last_logits(model, "cbaab"))


@needs_shared
@pytest.mark.parametrize(
    ("name", "length"),
    [("three_ones", 104), ("dyck3", 145), ("a_and_b", 75), ("no11_alibi", None), ("no000_window", None)],
)
def test_trained_models(name, length):
    folder = SHARED / "models" / "unbounded" / name
    truth = cs.load_automaton(folder / "truth.json")
    verdict = cs.evaluate(folder / "model.pt", truth, labels="support" if "dead" in truth.labels else "argmax").expect
    assert (
        verdict.all_lengths
        if length is None
        else (verdict.exact_length + 1, len(verdict.counterexample)) == (length,) * 2
    )
