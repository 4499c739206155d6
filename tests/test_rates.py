"""Rates and their intervals against counting, and the search for a wrong word against brute force."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from makers import untrained
from oracles import plain_labels, random_automaton, words_up_to

import cachestate as cs
from cachestate.automata.words import choose
from cachestate.backends.construction import callable_backend, reference_backend
from cachestate.backends.generation import generate
from cachestate.tasks.options import Options
from cachestate.util.budget import Budget
from cachestate.util.thread_pools import evaluating
from cachestate.verification import sampling
from cachestate.verification.hypothesis import Hypothesis
from cachestate.verification.schedule import Schedule
from cachestate.verification.search.evolution import CounterexampleSearch

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")
VOCAB = ["0", "1", "<bos>"]
LENGTH = 10


def as_function(automaton, outputs, flaws, seed):
    """Its labels as logits; but on a share of the words that depends on the state, output 2 is the other way round."""
    delta, rng = torch.tensor(automaton.delta), np.random.default_rng(seed)
    table = torch.tensor(
        [[1.0 if name in label.split(",") else -1.0 for name in outputs] for label in automaton.labels]
    )
    luck, shares = torch.from_numpy(rng.random(2 ** (LENGTH + 1))), torch.tensor(flaws)

    def function(ids):
        state, number, logits = torch.zeros(len(ids), dtype=torch.long), torch.ones(len(ids), dtype=torch.long), []
        for position, symbols in enumerate(ids.T):
            if position:
                state, number = delta[state, symbols], 2 * number + symbols
            logits.append(
                table[state] * torch.where((luck[number] < shares[state])[:, None] & (torch.arange(3) == 2), -1, 1)
            )
        return torch.stack(logits, 1)

    return function


@evaluating()
def sampled_rows(backend, automaton, way, count, seed):
    """The rates at each length from 5."""
    spec, lengths = Hypothesis.of(backend.task, automaton), range(5, backend.task.max_length + 1)
    return sampling.sample(backend, spec, lengths, way, count, Budget(), np.random.default_rng(seed))[0].rows


@pytest.mark.parametrize("way", ["uniform", "balanced"])
def test_intervals_cover_the_counted_truth(way):
    # No 11, so that prefixes of long words are not drawn evenly; and the two live states fail at other rates.
    automaton = cs.Automaton("01", [[0, 1], [0, 2], [2, 2]], ["0,1", "0", "dead"])
    covered = []
    for seed in range(15):
        function = as_function(automaton, VOCAB, [0.1, 0.6, 0], seed)
        backend = callable_backend(cs.load_model(function, vocab=VOCAB), Options(labels="support", max_length=LENGTH))
        for row in sampled_rows(backend, automaton, way, 512, seed):
            words = [word for word in words_up_to("01", row.length, row.length) if automaton.label(word) != "dead"]
            agrees = (function(torch.tensor([[2, *map(int, word)] for word in words]))[:, -1, 2] < 0).numpy()
            apart = {label: agrees[[automaton.label(word) == label for word in words]].mean() for label in ("0,1", "0")}
            truth = agrees.mean() if way == "uniform" else np.mean(list(apart.values()))
            covered += [row.low <= truth <= row.high]
            covered += [rate.low <= apart[label] <= rate.high for label, rate in row.by_label.items()]
            assert row.high - row.low < 0.15 and row.samples == sum(rate.samples for rate in row.by_label.values())
    assert len(covered) == 15 * 6 * 3 and 0.91 < np.mean(covered) < 0.99


def test_words_that_sampling_cannot_reach_widen_the_interval():
    # Half of all live words hold a c, but next to none of the longest have it early.
    automaton = cs.Automaton("abc", [[0, 0, 1], [1, 2, 2], [2, 2, 2]], ["a,b,c", "a", "dead"])

    def function(ids):
        after = (ids == 2).cumsum(1) > 0
        return torch.stack([after * 0 + 1, 1 - 2 * after, 1 - 2 * after, after * 0 - 1], -1).float()

    backend = callable_backend(
        cs.load_model(function, vocab=[*"abc", "<bos>"]), Options(labels="support", max_length=40)
    )
    rows = sampled_rows(backend, automaton, "uniform", Schedule().samples, 0)
    assert rows[0].share == 1 and 0.45 < rows[0].low < 0.55 and rows[-1].low > 0.99


@pytest.mark.parametrize("seed", range(4))
def test_counted_rates_by_label(seed):
    model, rng = untrained(seed, 6, outputs="uv", scale=2.0), random.Random(seed)
    hypothesis = random_automaton(rng, 4)
    hypothesis = cs.Automaton("01", hypothesis.delta, [rng.choice("uv") for _ in range(4)])
    truth = plain_labels(model, 6)
    rows = [row for row in cs.extract(model, expect=hypothesis).report["expect"]["agreement"] if row["length"]]
    for row in rows:
        assert row["low"] == row["share"] == row["high"] and row["samples"] is None
        words = words_up_to("01", row["length"], row["length"])
        agreeing = {label: [truth[w] == label for w in words if hypothesis.label(w) == label] for label in "uv"}
        shares = {label: np.mean(flags) for label, flags in agreeing.items() if flags}
        assert {label: rate["share"] for label, rate in row["by_label"].items()} == pytest.approx(shares)
    assert rows


SCRIPT = """
import torch
vocab, positions = ["0", "1", "<bos>"], 21
def model(ids):  # it leans to 1, but for once after twelve of them
    return torch.where(((ids == 1).cumsum(1) == 12)[..., None], torch.tensor([3.0, 0, -9]), torch.tensor([0, 3.0, -9]))
"""
SMALL = ["--fit", "exact", "--expect", "ones.json", "--report", "r.json"]


@pytest.fixture
def leaning(run):
    schedule = Schedule(tree_share=5e-4).without("exhaustive")  # so that most lengths are sampled
    Path("m.py").write_text(SCRIPT)
    cs.Automaton("01", [[0, 0]], ["1"]).save("ones.json")

    def rows(*arguments):
        code, out, err = run("extract", "m.py", *SMALL, *arguments, schedule=schedule)
        assert code == 1 and "95% interval" in out, err
        return {row["length"]: row for row in json.loads(Path("r.json").read_text())["expect"]["agreement"]}

    return rows


def test_the_models_own_words(leaning):
    row = leaning("--words", "model", "--plot", "p.svg")[12]
    assert abs(row["share"] - (1 - torch.sigmoid(torch.tensor(3.0)) ** 12)) < 0.04 and leaning()[12]["share"] > 0.99
    assert "95% interval" in Path("p.svg").read_text()


def test_a_model_with_a_cache_draws_its_own_words_too():
    backend = reference_backend(model := untrained(1, 3, outputs=["<bos>", "0", "1"]), Options())
    rng = np.random.default_rng(0)
    with evaluating():
        words, _ = generate(backend, 4000, 3, lambda _, probabilities: choose(probabilities, rng), Budget())
    for word in words_up_to("01", 3, 3):
        chance = model.logits(word)[:3, 1:].softmax(1)[range(3), list(map(int, word))].prod()
        assert abs((words == list(map(int, word))).all(1).mean() - chance) < 0.03


def test_words_from_a_file(leaning, refused):
    Path("w.txt").write_bytes(
        b"\xef\xbb\xbf" + b"1" * 12 + b"\r\n\r\n" + b"0 1 " * 6 + b"\r\n" + b"1," * 13 + b"\r\n01"
    )
    rows = leaning("--words", "w.txt")
    assert {length: (row["share"], row["samples"]) for length, row in rows.items()} == {12: (0.5, 2), 13: (1, 1)}
    faults = {"01\n012": "line 2: '2'", "1" * 21: "range ends at 20", "\n": "no word", "0101\t1": "and a label"}
    for text, cause in faults.items():
        Path("w.txt").write_text(text)
        assert cause in refused("extract", "m.py", "--words", "w.txt")
    assert "balanced" in refused("extract", "m.py", "--words", "even")
    assert "language model" in refused("extract", "m.py", "--words", "model", "--suffix", "0")


@pytest.mark.parametrize("is_pooled", [False, True])
@pytest.mark.parametrize("labels", ["argmax", "support", "distribution"])
def test_the_search_finds_a_flaw_of_one_length_in_a_black_box(labels, is_pooled):
    needle = torch.tensor([2, *map(int, "0110100010111001101")])

    def function(ids):
        """Output 0 leads by the number of misses, but for one word of 19 symbols."""
        padded = F.pad(needle, (0, 20))[: ids.shape[1]]
        lead = 8 * ((ids != padded).cumsum(1) - 0.5 + 5 * (torch.arange(ids.shape[1]) != 19))
        logits = torch.stack([lead * 0 + 50, 50 - lead.clamp(max=60) * 0.1, -lead], -1) if labels == "support" else None
        logits = torch.stack([lead / 16, 0 * lead, 0 * lead - 99], -1) if logits is None else logits
        return logits[:, -1] if is_pooled else logits

    options = Options(labels=labels, max_length=22 if is_pooled else 30, tolerance=0.45)
    backend = callable_backend(cs.load_model(function, vocab=VOCAB), options)
    usual = cs.Automaton("01", [[0, 0]], [{"argmax": "0", "support": "0,1", "distribution": "d0"}[labels]])
    with evaluating():
        search = CounterexampleSearch(backend, Hypothesis.of(backend.task, usual), Budget(), np.random.default_rng(0))
        (found,) = search.run(17, options.max_length, None)
    assert found.word == tuple("0110100010111001101")


@pytest.mark.parametrize(
    ("alphabet", "text"),
    [
        ("01", "0 1 1\t1\n1 1\t0"),
        ("01", "0 1 1,0"),
        ("01", "1\t0 1 1"),
        ("01", "1 0110"),
        ("abcd", "abca\tTRUE\nbbcd\tFALSE"),
        ("abcd", "abca accept"),
        (["go", "stop"], "go stop,go"),
        (["go", "stop"], "go\tTRUE"),
        ("0123", "2 2\n1 3 0 1 1\n0 2 1 1"),
    ],
)
def test_a_list_of_labelled_words_is_refused_as_that(tmp_path, alphabet, text):
    (tmp_path / "words.txt").write_text(text)
    with pytest.raises(cs.Error, match="label.*give the words alone"):
        cs.extract(lambda ids: ids * 1.0 - 9, vocab=[*alphabet, "<bos>"], max_length=6, words=tmp_path / "words.txt")
