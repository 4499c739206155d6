"""Formulas for heads that have no exact classes: the terms, the test, the bound, and that all of it can fail."""

from collections import defaultdict
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from counters import attending_evenly, learns, loaded, started
from makers import backend_for, disguised, noisy, untrained
from oracles import SHARED, arrays, needs_shared
from schedules import NO_PROBES
from test_trained import RING

import cachestate as cs
from cachestate.interpret.head_formulas import first_block, trained
from cachestate.interpret.head_formulas.attention import Attention
from cachestate.interpret.head_formulas.candidates import plain_terms
from cachestate.interpret.head_formulas.evaluation import TermEvaluator
from cachestate.interpret.head_formulas.intervention import Intervention
from cachestate.interpret.head_formulas.permutation_test import WORDS, passes_permutation_test
from cachestate.interpret.head_formulas.terms import (
    At,
    Both,
    Count,
    Is,
    Last,
    Modulo,
    Position,
    Since,
    Sum,
    Symbol,
    back,
)
from cachestate.util.arrays import ints
from cachestate.util.budget import Budget
from cachestate.util.thread_pools import evaluating
from cachestate.verification.schedule import Schedule

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")
TWO_BLOCKS = RING.with_name("two_blocks.pt")
SYMBOL, BIT = Symbol(("a", "b", "c")), Symbol(("0", "1"))
A, B, C = (Is(SYMBOL, (n,)) for n in range(3))
ODD = Is(Modulo(Since(A, C), 2), (1,))


def since_c(word):
    return word[:-1].split("c")[-1] + word[-1]


def number_of(symbol):
    return "abc".index(symbol) if symbol else -1


# Each with its formula, and its meaning on a word that is spelt out.
TERMS = {
    back(SYMBOL, 2): ("symbol(t - 2)", lambda word: number_of(word[-3:-2])),
    At(SYMBOL, Position(), 2): ("symbol(2)", lambda word: number_of(word[1:2])),
    Sum(Count(A), Count(B), -1): ("count(a) - count(b)", lambda word: word.count("a") - word.count("b")),
    Modulo(Sum(Count(A), Count(B), -1), 3): (
        "Mod(count(a) - count(b), 3)",
        lambda word: (word.count("a") - word.count("b")) % 3,
    ),
    Last(SYMBOL, Is(SYMBOL, (0, 2))): ("last(a, c)", lambda word: number_of(word.replace("b", "")[-1:])),
    Since(A, C): ("count_since(a, c)", lambda word: since_c(word).count("a")),
    Since(None, C): ("distance(c)", lambda word: len(since_c(word))),
    Count(Both(C, ODD)): (
        "count(c & Eq(Mod(count_since(a, c), 2), 1))",
        lambda word: sum(part.count("a") % 2 for part in word.split("c")[:-1]),
    ),
}


def along_one(term, word):
    return int(TermEvaluator(ints([word]))(term)[-1, 0])


@pytest.mark.parametrize("term", TERMS, ids=[formula for formula, _ in TERMS.values()])
def test_a_term_means_what_it_says(term):
    formula, meaning = TERMS[term]
    words = ["".join(word) for word in product("abc", repeat=6)]
    values = TermEvaluator(ints([list(map(number_of, word)) for word in words]))(term)
    assert str(term.formula()) == formula
    assert values.tolist() == [[meaning(word[:length]) for word in words] for length in range(1, 7)]


def trial_of(model, automaton, length, count=1500):
    words = ints(np.random.default_rng(0).integers(2, size=(count, length)))
    return Intervention.of(backend_for(model), cs.load_automaton(automaton), words, 300, Budget(), 0)


@evaluating()
def test_a_donor_agrees_on_the_formula_and_is_another_prefix():
    trial = trial_of(untrained(0, 12), "zoo:parity", 12)
    position, word = np.divmod(trial.source_indices((0, 0), [Count(Is(BIT, (1,)))]), len(trial.words))
    agreeing = 0
    for end, tested in product(range(12), range(trial.test_count)):
        own, donor = trial.words[tested, : end + 1], trial.words[word[end, tested], : position[end, tested] + 1]
        is_alone = len(set(own[:-1])) <= 1  # then the count and the last symbol spell the prefix out
        assert (len(own), own[-1]) == (len(donor), donor[-1])
        assert is_alone or (word[end, tested] >= trial.test_count and own.tolist() != donor.tolist())
        agreeing += own.sum() == donor.sum()
    assert agreeing > 0.99 * 12 * trial.test_count  # the rest have rare counts, and lack a donor


def first_writes(model, word):
    """[position, d_model] of head 0.0, by a plain pass."""
    weights = arrays(model)
    x = weights["embed.W_E"][[0, *(1 + symbol for symbol in word)]] + weights["pos_embed.W_pos"][: len(word) + 1]
    q, k, v = (x @ weights[f"blocks.0.attn.W_{part}"][0] + weights[f"blocks.0.attn.b_{part}"][0] for part in "QKV")
    shares = np.tril(np.exp(q @ k.T / q.shape[1] ** 0.5))
    return (shares / shares.sum(1, keepdims=True) @ v @ weights["blocks.0.attn.W_O"][0])[1:]


@pytest.mark.parametrize("seed", range(6))
@evaluating()
def test_the_bound_from_the_weights_holds_on_every_word(seed):
    model, terms = untrained(seed, 7, blocks=1), [(back(BIT, 1),), (Count(Is(BIT, (1,))), back(BIT, 2))][seed % 2]
    table = first_block.HeadTable.of(backend_for(model), 0, 7)
    found = first_block.bound(table, BIT, terms, ints([[0, 0]]), np.ones(1, bool), Budget())
    classes = defaultdict(list)
    for word in product(range(2), repeat=7):
        for end, written in enumerate(first_writes(model, word), 1):
            classes[end, *(along_one(term, word[:end]) for term in (BIT, *terms))].append(written)
    widest = max(float(torch.cdist(*[torch.tensor(np.array(own))] * 2).max()) for own in classes.values())
    assert widest / 2 <= found["radius"] <= min(found["radius_without"], widest) and found["terms"] == len(terms)


def named(report):
    return [row["formula"] for row in report["summaries"] if row["formula"]]


@pytest.mark.parametrize(
    ("source", "noise", "formulas"),
    [
        ("zoo:parity", 1e-7, ["Mod(count(1), 2)"]),
        ("zoo:parity", 1e-4, ["Mod(count(1), 2)"]),
        ("zoo:counter:3", 1e-4, ["Mod(count(1), 3)"]),
        ("zoo:tomita5", 1e-7, ["Mod(count(0), 2)", "Mod(count(1), 2)"]),
    ],
)
def test_planted_formulas_are_found_under_noise(source, noise, formulas):
    report = cs.explain(noisy(disguised(cs.compile(source, max_length=12), 0), noise, 1), schedule=NO_PROBES).report
    assert named(report) == formulas and report["replaced"]["kept"] > 0.99 > 0.8 > report["replaced"]["kept_without"]
    assert {row["kind"] for row in report["summaries"]} == {"fitted", "not needed"}


def test_a_period_is_named_though_noise_lets_a_later_head_feel_the_count():
    model = noisy(disguised(cs.compile("zoo:tomita5", max_length=12), 0), 2e-5, 2)
    report = cs.explain(model, schedule=NO_PROBES).report
    assert named(report) == ["Mod(count(0), 2)", "Mod(count(1), 2)"] and report["replaced"]["kept"] > 0.99
    first = next(row for row in report["summaries"] if row["formula"])
    assert 1 - first["kept"] > trained.COARSE_LOSS * (1 - first["kept_without"])


@pytest.mark.parametrize("scale", [0.02, 0.1, 0.3])
def test_an_untrained_model_has_no_formula(scale):
    torch.manual_seed(2)
    sizes = {"vocab_size": 3, "n_positions": 13, "n_embd": 16, "n_layer": 2, "n_head": 2}
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, initializer_range=scale, bos_token_id=2, eos_token_id=2))
    report = cs.explain(loaded(model), alphabet="01", schedule=NO_PROBES).report
    assert len(report["summaries"]) == 4 and named(report) == []


@pytest.mark.parametrize(
    ("kind", "seed", "spread", "why"),
    [("llama", 102, 0.02, "matters only in near ties"), ("gpt2", 310, 0.2, "no formula fits")],
    ids=["even attention writes counts", "an automaton can list a short range"],
)
def test_what_untrained_models_have_by_nature_is_not_named(kind, seed, spread, why):
    report = cs.explain(loaded(started(kind, seed, spread)), alphabet="01", schedule=NO_PROBES).report
    assert report["fits"] and named(report) == [] and why in report["summaries"][0]["text"]


def test_a_count_that_large_random_weights_use_is_left_to_chance(tmp_path):
    explanation = cs.explain(loaded(started("llama", 722, 0.3)), alphabet="01", schedule=NO_PROBES)
    report = explanation.report
    first = report["summaries"][0]
    assert named(report) == [] and first["kind"] == "unnamed" and "with shuffled weights" in first["text"]
    assert first["kept"] > 0.99 > 0.95 > first["kept_without"] and first["bound"] is None
    assert report["replaced"]["kept"] == report["replaced"]["kept_without"]
    explanation.save(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "may be chance" in page and "The states, in those terms" not in page  # there are no terms


def test_chance_is_also_asked_where_an_automaton_fits():
    model = attending_evenly(loaded(started("llama", 815, 0.15, length=12, blocks=1)), 10)
    report = cs.explain(model, alphabet="01", schedule=NO_PROBES).report
    assert report["fits"] and named(report) == []
    assert any("with shuffled weights" in row["text"] for row in report["summaries"])


@evaluating()
def test_an_untrained_model_leads_its_copies_as_often_as_chance_has_it():
    trials = [trial_of(untrained(seed, 8, blocks=1), "zoo:parity", 8, count=WORDS) for seed in range(100)]
    leading = sum(passes_permutation_test(trial, 9, Budget()) for trial in trials)
    assert 4 <= leading <= 28  # one in ten on each of two measures: 10 to 20, give or take two deviations
    assert passes_permutation_test(trial_of(cs.load_model(TWO_BLOCKS), "zoo:even_pairs", 12), 99, Budget())


def test_a_memory_for_a_few_short_prefixes_is_no_state_to_explain():
    report = cs.explain(untrained(502, 14, blocks=1, width=16, outputs="uv", scale=0.6), schedule=NO_PROBES).report
    assert report["fits"] and report["replaced"]["kept_without"] < 0.98 and named(report) == []
    assert report["summaries"][1]["text"] == "no formula fits"  # by the higher bar, before chance is asked


def test_a_model_that_is_trained_to_count_has_its_count_named():
    """Majority has no small automaton, so the higher bar holds."""
    module = started("llama", 0, 0.02, length=12, width=16, blocks=1, heads=1)
    assert learns(module, "majority", 200)
    report = cs.explain(loaded(module), alphabet="01", schedule=NO_PROBES).report
    assert named(report) in (["count(0)"], ["count(1)"])


@pytest.mark.parametrize(("kept_by_next", "is_period"), [(0.99, False), (0.9, True)])
def test_lucky_donors_make_no_period_of_a_count(kept_by_next, is_period):
    count = Count(Is(BIT, (1,)))
    shares = {count: 0.99, Modulo(count, 6): 1.0, Modulo(count, 7): kept_by_next}

    def kept(head, terms):
        return shares.get(terms[0], 0.6)

    trial = SimpleNamespace(kept=lambda formulas: kept(*formulas.popitem()), kept_directly=kept, labels=range(12))
    search = SimpleNamespace(intervention=trial, best=lambda *_: ())
    assert trained._coarser(search, (0, 0), (count,), [], 0.99, 0.6) == (Modulo(count, 6),) * is_period


@evaluating()
def test_shuffled_words_give_no_formula():
    trial = trial_of(cs.load_model(TWO_BLOCKS), "zoo:even_pairs", 12)

    def formulas(words):
        other = Intervention.of(trial.backend, trial.automaton, words, trial.test_count, Budget(), 0)
        other = replace(other, reads=trial.reads, labels=trial.labels, table=trial.table, words=trial.words)
        return [
            own.formula and str(own.formula)
            for own in trained.fitted_summaries(other, other.backend, trained.DEFAULT_CRITERIA)
        ]

    assert formulas(trial.words) == [None, "symbol(1)"]
    assert formulas(np.random.default_rng(1).permutation(trial.words)) == [None, None]


def test_the_trained_ring():
    report = cs.explain(RING, schedule=Schedule(max_probed_states=0, probe_words=60)).report
    rows = {(row["block"], row["head"]): row for row in report["summaries"]}
    assert (rows[0, 2]["formula"], rows[0, 0]["terms"][0]["formula"]) == ("symbol(t - 1)", "symbol(t - 2)")
    assert all("count_since(0, 2)" in rows[1, head]["formula"] and not rows[1, head]["exact"] for head in range(4))
    assert rows[0, 2]["bound"]["radius"] < rows[0, 2]["bound"]["radius_without"]
    assert report["replaced"]["length"] == 16 and report["replaced"]["kept"] >= 0.9
    assert report["level_sets"]["accuracy"] > 0.99


@needs_shared
@pytest.mark.parametrize(
    ("name", "formulas"),
    [("huang/D2", set()), ("huang/tomita4", {"symbol(t - 1)"}), ("deep/flipflop", {"last(0, 1, x, y)"})],
)
def test_published_models(name, formulas):
    folder = SHARED / "models" / name
    vocab = [*cs.load_automaton(folder / "truth.json").alphabet, "<bos>", "<sep>", "<eos>", "<pad>"]
    report = cs.explain(folder, vocab=vocab, labels="support", max_length=12, schedule=NO_PROBES).report
    assert set(named(report)) == formulas and report["replaced"]["kept"] >= 0.99
    assert "unnamed" not in [row["kind"] for row in report["summaries"]]


def test_many_symbols_give_few_candidates():
    symbol, all_symbols = Symbol(tuple(map(str, range(60)))), list(range(60))
    assert len(plain_terms(symbol, Attention([], [], all_symbols[:9], all_symbols))) < 300


def test_a_head_that_the_position_can_stand_in_for_is_not_called_idle(tmp_path):
    """Its one head copies the last symbol, and without that head the model gives one label to all words."""
    from cachestate.interpret.sentences import sample_phrase

    eye = np.eye(4)
    weights = {"embed.W_E": eye[[0, 1, 0]], "pos_embed.W_pos": np.zeros((9, 4)), "unembed.W_U": eye[:, 2:]}
    weights |= {f"blocks.0.attn.W_{name}": 8 * eye[None, :, :2] for name in "QKV"}
    weights |= {"blocks.0.attn.W_O": eye[None, 2:]}
    model = cs.Transformer.from_weights({"vocab": ["0", "1", "<bos>"], "outputs": ["u", "v"]}, weights)
    explanation = cs.explain(model, engine="tree", schedule=NO_PROBES)
    explanation.save(tmp_path / "page.html")
    page, replaced = (tmp_path / "page.html").read_text(), explanation.report["replaced"]
    assert "can stand in for every head" in page and "No head is needed" not in page
    assert f"{replaced['words']:,} sampled words" in sample_phrase(replaced) in page


@pytest.mark.parametrize("is_hit", [False, True])
def test_a_share_of_all_or_none_has_an_interval_of_some_width(is_hit):
    from cachestate.interpret.intervals import share

    found = share(np.full((16, 5), is_hit), np.ones((16, 5), bool))
    assert found["words"] == 16 and found["high"] - found["low"] == pytest.approx(1.96**2 / (16 + 1.96**2), abs=1e-3)
