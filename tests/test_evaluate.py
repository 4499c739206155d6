"""`evaluate`: its verdict, accuracy, failures and sweeps, against plain forward passes."""

import csv
import itertools
import json
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from makers import untrained
from oracles import SHARED, needs_shared, words_up_to
from worlds import grid, half_line, language_model, legal_words, moves_after

import cachestate as cs
from cachestate.automata.tabulation import AutomatonSpec
from cachestate.backends.construction import callable_backend
from cachestate.backends.labels import in_pieces
from cachestate.tasks.options import Options
from cachestate.tasks.readout import Legal
from cachestate.util import clock
from cachestate.util.budget import Budget
from cachestate.verification.failures import confirmed_failures
from cachestate.verification.schedule import Schedule

GRID_FILE = """import cachestate as cs
def step(cell, move):
    row, column = cell[0] + {"N": -1, "S": 1}.get(move, 0), cell[1] + {"W": -1, "E": 1}.get(move, 0)
    return (row, column) if 0 <= row < 5 and 0 <= column < 5 else None
world = cs.World("NSEW", (2, 2), step)
"""
BRIEF = Schedule(seconds=1, expect_seconds=1, failure_seconds=2)


def top(model, word):
    return model.config["outputs"][model.logits(word)[-1].argmax()]


@pytest.mark.parametrize("schedule", [Schedule(), Schedule(float32_from=0, counting_seconds=0, samples=3)])
@pytest.mark.parametrize("world", [grid(), half_line(), cs.load_world("zoo:tictactoe")])
def test_legal_moves_of_a_half_trained_model_are_those_of_plain_passes(world, schedule):
    model = cs.train(world, max_length=9, width=16, steps=25)
    evaluation = cs.evaluate(
        model, world, labels="legal", max_length=4, failures=True, max_failures=5000, schedule=schedule
    )
    wrong = [
        word
        for length in range(5)
        for word in legal_words(world, length)
        if top(model, word) not in moves_after(world)(word)
    ]
    assert evaluation.exact_length == (len(wrong[0]) - 1 if wrong else 4)
    assert evaluation.counterexample is None if not wrong else evaluation.counterexample in wrong
    assert {failure.word for failure in evaluation.failures} <= set(wrong)
    for row in (row for row in evaluation.accuracy if row.samples is None):
        count = sum(len(word) == row.length for word in wrong)
        assert row.share == pytest.approx(1 - count / len(legal_words(world, row.length)))
    if schedule == Schedule():
        assert len(evaluation.failures) == len(wrong) and all(row.samples is None for row in evaluation.accuracy)


def test_the_end_of_a_game_is_scored_only_with_accept():
    game = cs.load_world("zoo:tictactoe")
    plays_on = language_model(game.alphabet, lambda word: [move for move in "012345678" if move not in word], 7)
    assert cs.evaluate(plays_on, game, max_length=5).counterexample is None
    evaluation = cs.evaluate(plays_on, game, accept="<eos>", lengths=[5], max_length=5)
    assert (evaluation.exact_length, evaluation.expect.expected_label) == (4, "<eos>")
    assert (evaluation.accuracy[0].words, evaluation.accuracy[0].wrong) == (15120, 1440)  # the games won in five moves


def test_an_automaton_has_legal_moves_too():
    brackets = cs.load_automaton("regex:(ab)*")
    model = language_model("ab", lambda word: ["b"] if len(word) % 2 else ["a"] if len(word) < 4 else [], 5)
    assert cs.evaluate(model, brackets, labels="legal", accept="<eos>").ok
    assert cs.evaluate(model, brackets, labels="legal").counterexample == tuple("abab")


@pytest.mark.parametrize("seed", range(20))
def test_the_provers_inequalities_imply_a_legal_top_output(seed):
    rng, readout = np.random.default_rng(seed), Legal(tuple("abcde"))
    signs, logits = (
        readout.signs(",".join(rng.choice([*"abcde"], rng.integers(1, 5), False))),
        rng.normal(size=(200, 5)),
    )
    margins = readout.margins(torch.from_numpy(logits), torch.from_numpy(signs)).numpy()
    assert ((logits @ readout.inequalities(signs).T).min(1) <= margins + 1e-12).all()
    assert ((margins > 0) == (signs[logits.argmax(1)] > 0)).all()


def test_bounds_prove_legal_moves_past_the_words_that_can_be_run():
    no_repeat = cs.World("abc", "", lambda last, move: None if move == last else move)
    model = cs.train(no_repeat, max_length=48, blocks=1, width=16, heads=2, steps=150)
    evaluation = cs.evaluate(model, no_repeat, certify=True)
    assert evaluation.ok and evaluation.certificate["method"] == "bounds" and cs.check(model, evaluation.certificate).ok


def test_accuracy_is_measured_as_asked_whatever_the_budget():
    model, truth = untrained(3, 12, outputs=["accept", "reject"]), cs.load_automaton("zoo:tomita4")
    nothing = Schedule(seconds=1e-4, expect_seconds=1e-4)
    short, *long = cs.evaluate(model, truth, lengths="3, 10-11", samples=700, schedule=nothing).accuracy
    assert [(row.length, row.samples, row.words) for row in (short, *long)] == [
        (3, None, 8),
        (10, 700, 700),
        (11, 700, 700),
    ]
    for row in short, *long:
        words = list(words_up_to("01", row.length, row.length))
        share = np.mean([top(model, word) == truth.label(word) for word in words])
        label, count = Counter(map(truth.label, words)).most_common(1)[0]
        assert row.low - 0.02 <= share <= row.high + 0.02 and abs(row.constant - count / len(words)) < 0.06
    assert (short.constant, short.constant_label, short.by_label["reject"].samples) == (7 / 8, "accept", None)


def test_lengths_reach_past_the_default_limit_and_games_that_end_are_drawn_again():
    def parity_up_to_100(ids):
        return (1.0 - 2 * ((ids == 1).cumsum(1) % 2)) * (1 - 2 * (torch.arange(ids.shape[1]) > 100))

    model = cs.load_model(parity_up_to_100, vocab=["0", "1", "<bos>"])
    evaluation = cs.evaluate(model, "zoo:parity", lengths=[100, 101], samples=50, schedule=BRIEF)
    assert [row.share for row in evaluation.accuracy] == [1, 0] and len(evaluation.counterexample) == 101
    model = cs.train("zoo:connect4", max_length=30, width=8, steps=0)
    assert [row.samples for row in cs.evaluate(model, "zoo:connect4", lengths=[8, 28], samples=90).accuracy] == [90, 90]


def test_a_length_without_a_scored_word_is_named():
    with pytest.warns(cs.Notice, match="no accuracy at length 10"):
        cs.evaluate(cs.train("zoo:tictactoe", max_length=10, width=8, steps=0), "zoo:tictactoe", lengths=[2, 10])


@pytest.mark.parametrize("words", ["balanced", "file"])
def test_other_ways_to_draw_words(words, tmp_path):
    (tmp_path / "file").write_text("0110\n0001\n1111\n10\n")
    always = cs.load_model(lambda ids: torch.ones(ids.shape), vocab=["0", "1", "<bos>"])
    source, lengths = (tmp_path / "file", None) if words == "file" else (words, [20])
    row = cs.evaluate(always, "zoo:tomita4", words=source, lengths=lengths, max_length=20).accuracy[-1]
    assert row.share == pytest.approx(2 / 3) if words == "file" else row.low - 0.02 < 0.5 < row.high + 0.02


def test_search_finds_many_varied_failures_where_sampling_finds_none(tmp_path):
    def tires_of_ones(ids):  # its margin shrinks with the count of ones in the last 16 symbols
        ones = torch.nn.functional.pad((ids == 1).cumsum(1), (16, 0))
        return 15.5 - (ones[:, 16:] - ones[:, :-16])

    model = cs.load_model(tires_of_ones, vocab=["0", "1", "<bos>"])
    path, schedule = tmp_path / "wrong.jsonl", Schedule(seconds=2, expect_seconds=2, samples=10)
    cs.evaluate(model, "regex:[01]*", max_length=40, failures=path, max_failures=300, schedule=schedule)
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    words = {"".join(line["word"]) for line in lines}
    assert len(words) == len(lines) == 300 and all(word.endswith("1" * 16) for word in words)
    assert {(line["expected"], line["got"], line["margin"]) for line in lines} == {("accept", "reject", -0.5)}
    assert len({*map(len, words)}) > 15 and sum("1" * 16 in word[:-1] for word in words) < 30


def test_the_command_writes_its_files_and_has_extracts_exit_codes(run):
    cs.compile("zoo:parity", max_length=8).save("m.pt")
    files = "--report", "r.json", "--plot", "p.svg", "--failures", "f.jsonl", "--certificate", "c.json"
    code, out, _ = run("evaluate", "m.pt", "--expect", "zoo:parity", *files)
    report = json.loads(Path("r.json").read_text())
    assert code == 0 and out.strip().endswith(report["statement"]) and "merging equal key-value caches" in out
    assert {"settings", "model", "expect"} <= set(report) and Path("f.jsonl").read_text() == ""
    assert "best constant" in Path("p.svg").read_text() and run("check", "m.pt", "c.json")[0] == 0
    code, out, _ = run("evaluate", "m.pt", "--expect", "regex:0*", "--lengths", "2", "--failures", "f.jsonl")
    assert code == 1 and "all 4 words; 1 wrong" in out and len(Path("f.jsonl").read_text().splitlines()) == 247


def test_a_process_is_compared_by_its_probabilities():
    model = cs.train("zoo:golden_mean", max_length=4, width=8, steps=0)
    assert cs.evaluate(model, "zoo:golden_mean").expect.distance.max_tv > 0.3
    with pytest.raises(cs.Error, match="compared by its probabilities"):
        cs.evaluate(model, "zoo:golden_mean", failures=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lengths", "9-3"], "rising ranges"),
        (["--lengths", "a"], "whole numbers"),
        (["--lengths", "1-99999999999"], "the limit is"),
        (["--lengths", "30"], "positions hold 8"),
        (["--lengths", "7", "--max-length", "5"], "past --max-length 5"),
        (["--samples", "0"], "--samples must be"),
        (["--myhill-nerode"], "an output for every symbol"),
        (["--failures", "m.pt"], "also an input"),
    ],
)
def test_bad_options_get_one_line(refused, flags, message):
    untrained(0).save("m.pt")
    assert message in refused("evaluate", "m.pt", "--expect", "zoo:parity", *flags)


def test_a_sweep_against_a_specification(run, refused):
    names = ["_right$1$.pt", "wrong.pt"]
    for name, source in zip(names, ["zoo:parity", "regex:(0|10*1)*|111"]):
        cs.compile(source, max_length=6).save(name)
    command = "sweep", *names, "--out", "t.csv", "--workers", 0, "--lengths", "3,6", "--plot", "p.svg"
    assert run(*command, "--expect", "zoo:parity")[0] == 0
    rows = list(csv.DictReader(Path("t.csv").read_text().splitlines()))
    assert [(row["status"], row["exact_length"], row["wrong_length"]) for row in rows] == [
        ("agrees", "6", ""),
        ("differs", "2", "3"),
    ]
    assert rows[1]["accuracy"].lstrip("'") == "3:0.875 6:1" and all(name in Path("p.svg").read_text() for name in names)
    for name in names:
        Path(name).write_text("the rows are kept, so the models are not read again")
    assert run(*command, "--expect", "zoo:parity")[0] == 0
    assert "other options" in refused(*command, "--expect", "zoo:parity", "--labels", "argmax")
    assert "other options" in refused(*command, "--expect", "zoo:tomita4") and "needs --expect" in refused(*command)


def test_a_sweeps_plot_marks_no_failure_where_the_budget_ended(tmp_path):
    from cachestate.cli.plots import plot_accuracy_curves

    row = {"model": "m.pt", "error": "", "exact_length": "7", "wrong_length": "", "accuracy": "4:1 32:1"}
    for wrong_length in "", "9":
        plot_accuracy_curves([row | {"wrong_length": wrong_length}], tmp_path / "p.svg")
        assert ("wrong word" in (tmp_path / "p.svg").read_text()) == bool(wrong_length)


@needs_shared
def test_the_tictactoe_model():
    folder, vocab = SHARED / "models" / "tictactoe", [*"012345678", "<eos>", "<bos>"]
    evaluation = cs.evaluate(folder, "zoo:tictactoe", vocab=vocab, labels="legal", accept="<eos>")
    at_five = next(row for row in evaluation.accuracy if row.length == 5)
    assert (evaluation.exact_length, evaluation.counterexample) == (3, tuple("2736"))
    assert (at_five.wrong, at_five.words) == (2362, 15120)


@needs_shared
def test_the_grid_model_is_printed_with_its_cells(run):
    Path("grid.py").write_text(GRID_FILE)
    flags = "--vocab", "N,S,E,W,<bos>", "--labels", "support", "--threshold", 0.05, "--max-length", 9
    code, out, _ = run("extract", SHARED / "models" / "grid", "--expect", "grid.py", *flags)
    assert code == 0 and sum(f"({row}, {column})" in out for row, column in itertools.product(range(5), repeat=2)) > 10


def test_confirming_failures_stops_with_the_clock(monkeypatch):
    time = [0.0]

    def always_accepts(ids):
        time[0] += len(ids) / 100
        return torch.ones(ids.shape)

    model = cs.load_model(always_accepts, vocab=["0", "1", "<bos>"])
    monkeypatch.setattr(clock, "now", lambda: time[0])
    words = (tuple(map(int, f"1{0:0{length}}")) for length in range(1, 60))
    backend = callable_backend(model, Options())
    spec = AutomatonSpec(cs.load_automaton("zoo:parity"), None)
    found = confirmed_failures(backend, spec, words, 1000, 0.0, Budget(deadline=time[0] + 0.1))
    assert 1 <= len(found) < 20


def test_a_large_alphabet_takes_little_memory_to_count_and_to_sample():
    symbols = [str(number) for number in range(300)]
    parity = cs.Automaton(symbols, [[1] * 300, [0] * 300], ["accept", "reject"])
    names = {"vocab": symbols, "outputs": ["reject", "accept"], "max_length": 3}
    tracemalloc.start()
    try:
        report = cs.evaluate(
            lambda ids: torch.zeros(*ids.shape, 2) + torch.tensor([0, 2]),
            parity,
            lengths=[2, 3],
            samples=10**5,
            **names,
        ).report
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [(row["share"], row["samples"]) for row in report["expect"]["agreement"]] == [(1, None), (0, 10**5)]
    assert peak < 1e8  # listing the 27 million words of three symbols would take over 400 MB


@pytest.mark.parametrize("labels", ["legal", "support"])
def test_reading_logits_in_small_pieces_changes_no_result(monkeypatch, labels):
    model = cs.train(world := half_line(), max_length=9, width=16, steps=0)
    options = {"labels": labels, "lengths": range(10), "samples": 30, "failures": True, "schedule": BRIEF}
    whole = cs.evaluate(model, world, **options)
    monkeypatch.setattr("cachestate.backends.labels.PIECE_LOGITS", 50)
    assert [len(piece) for piece in in_pieces([torch.zeros(5, 6, 4), torch.zeros(2, 60)])] == [2, 2, 1, 1, 1]
    pieces = cs.evaluate(model, world, **options)
    assert whole.failures and pieces.accuracy == whole.accuracy and pieces.counterexample == whole.counterexample
