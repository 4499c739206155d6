"""Exact summaries, swaps, probes, and the cause of a wrong word."""

import random
from html import unescape
from itertools import product

import numpy as np
import pytest
from makers import back, disguised
from oracles import random_automaton
from schedules import NO_PROBES, InterruptedAtOnce
from test_trained import RING
from tracr.rasp import rasp

import cachestate as cs
from cachestate.automata.paths import states_along
from cachestate.interpret import activation_patching, probes, sample
from cachestate.util.arrays import ints

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")


@pytest.mark.parametrize(
    ("source", "formulas"),
    [
        ("zoo:parity", ["Mod(count(1), 2)"]),
        ("zoo:counter:5", ["Mod(count(1), 5)"]),
        ("zoo:tomita5", ["Mod(count(0), 2)", "Mod(count(1), 2)"]),
        ("zoo:flip_flop", ["count(0, 1)", "last(0, 1)"]),
        (back(rasp.tokens, 2, "a"), ["value(t - 2)"]),
    ],
    ids=["parity", "modulo 5", "tomita5", "flip-flop", "offset"],
)
def test_rotated_models_give_up_their_summaries(source, formulas):
    report = cs.explain(disguised(cs.compile(source, alphabet="ab", max_length=16), 0), schedule=NO_PROBES).report
    assert [summary["formula"] for summary in report["summaries"]] == formulas
    if isinstance(source, str):
        assert report["level_sets"]["decided_by"] == "the summaries"
        assert all(pair["told_apart_by"] for pair in report["level_sets"]["pairs"])


def test_a_swapped_cache_carries_the_state():
    model = cs.compile("zoo:parity", max_length=16)
    own, donor = model.cache("0000"), model.cache("0100")
    labels = [
        int(model.step(cs.swap_cache(own, donor, positions=span), "0")[0].argmax()) for span in ([2], [1, 3, 4], None)
    ]
    assert labels == [1, 0, 1]
    swaps = {row["swapped"]: row["value"] for row in cs.explain(model, schedule=NO_PROBES).report["swap"]}
    assert swaps["block"] == 1 and 0.3 < swaps["residual"] < 0.7  # the last symbol differs in half the pairs
    with pytest.raises(cs.Error, match="one length"):
        cs.swap_cache(own, model.cache("0"))


def test_the_gap_of_the_ring_counts_from_the_last_2():
    ring, words = cs.load_automaton("zoo:ring"), np.array([[0, 1, 2, 0, 0, 1, 2, 1]])
    drawn = sample.Sample(words, states_along(ring, words)[:, 1:], None, np.array(list(map(int, ring.labels))), [])
    assert probes.gaps(ring, drawn).tolist() == [[1, 2, 0, 1, 2, 3, 0, 1]]


@pytest.mark.parametrize("source", ["zoo:ring", "zoo:s3"])
def test_a_compiled_model_is_spelt_out_and_its_formulas_keep_every_label(source):
    report = cs.explain(cs.compile(source, max_length=12), schedule=NO_PROBES).report
    assert all(row["exact"] and row["kept"] == 1 and "marked" not in row["text"] for row in report["summaries"])
    assert report["level_sets"]["accuracy"] > 0.99 and len(report["level_sets"]["states"]) == 6


@pytest.mark.parametrize("seed", range(6))
def test_near_words_are_those_of_brute_force(seed):
    machine = random_automaton(random.Random(seed), 5, symbols=3)
    delta, word = ints(machine.delta), ints(np.random.default_rng(seed).integers(3, size=6))
    ends, others = np.arange(len(delta)) == seed % len(delta), ints(list(product(range(3), repeat=6)))
    states = np.zeros(len(others), int)
    for symbols in others.T:
        states = delta[states, symbols]
    others = others[ends[states] & (others[:, -1] == word[-1])]
    changes = (others != word).sum(1)
    expected = [others[changes == count].tolist() for count in sorted(set(changes) - {0})]
    assert [sorted(first(10_000).tolist()) for first in activation_patching._neighbours(delta, word, ends)] == expected


def test_the_entries_that_are_named_correct_the_wrong_word():
    model, ring = cs.load_model(RING), cs.load_automaton("zoo:ring")
    found = cs.explain(model, expect=ring, max_length=8, schedule=NO_PROBES).report["wrong_word"]
    wrong, near = "".join(found["word"]), "".join(found["nearest"])

    def label(cache):
        return str(int(model.step(cache, wrong[-1])[0][:3].argmax()))

    cache, donor = model.cache(wrong[:-1]), model.cache(near[:-1])
    assert wrong == "00000022" and label(cache) != ring.label(wrong) == ring.label(near) == label(donor)
    for entry in found["mended_by"]:
        place = {"blocks": [entry["block"]], "heads": [entry["head"]], "positions": [entry["position"]]}
        cache = cs.swap_cache(cache, donor, **place)
    assert label(cache) == ring.label(wrong) and len(found["mended_by"]) <= 2


def test_an_explanation_shows_itself_in_a_notebook(tmp_path):
    explanation = cs.explain(cs.compile("zoo:parity", max_length=6), schedule=NO_PROBES)
    explanation.save(tmp_path / "page.html")
    frame = explanation._repr_html_()
    assert frame.count("<") == 2 and unescape(frame.split('"')[1]) == (tmp_path / "page.html").read_text()


def test_ctrl_c_ends_the_analyses_too():
    report = cs.explain(RING, schedule=InterruptedAtOnce()).report
    assert report["stopped"] == "interrupt" and not report["summaries"]
    assert any("summaries are left out, since the run was interrupted" in note for note in report["left_out"])
