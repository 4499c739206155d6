"""Exact summaries, swaps, probes, and the cause of a wrong word."""

import random
from dataclasses import replace
from html import unescape
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from makers import back, disguised, untrained
from oracles import random_automaton
from schedules import NO_PROBES, InterruptedAtOnce
from test_trained import RING
from tracr.rasp import rasp

import cachestate as cs
from cachestate.automata.paths import states_along
from cachestate.interpret import activation_patching, probes, sample
from cachestate.interpret.head_formulas import level_sets
from cachestate.interpret.head_formulas.terms import Count, Is, Position, Symbol
from cachestate.models.transformer import network_of
from cachestate.util.arrays import ints
from cachestate.util.budget import Budget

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
    with pytest.raises(cs.Error, match="one model"):
        cs.swap_cache(own, cs.load_model(RING).cache("0000"))
    with pytest.raises(cs.Error, match="2 positions"):
        cs.swap_cache(own, model.cache("0"), positions=[3])


@pytest.mark.parametrize("positions", ["standard", "rotary", "alibi"])
@pytest.mark.parametrize(("own", "donor"), [("01101", "10"), ("10", "01101")])
def test_caches_of_different_lengths(positions, own, donor):
    """The oracle is attention written out by hand, over whichever entries each head should be left with."""
    plain = untrained(1, 8, scale=2.0)
    weights = {name: one for name, one in plain.weights.items() if positions == "standard" or "pos" not in name}
    model = cs.Transformer.from_weights(plain.config | {"positional_embedding_type": positions, "n_ctx": 9}, weights)
    ours, theirs, network = model.cache(own), model.cache(donor), network_of(model)
    assert torch.allclose(model.step(cs.swap_cache(ours, theirs), "1")[0], model.logits(donor + "1")[-1])

    place = torch.tensor([max(ours.length, theirs.length)])
    x = network.embed(torch.tensor([[model.config["vocab"].index("1")]]), place)
    for number, block in enumerate(network.blocks):
        (q, k, v), reads = block.project(x, place), []
        for head in range(block.heads):
            kept = theirs if (number, head) == (1, 0) else ours
            keys, values = (
                torch.cat([old[number][0, head], new[0, head]]) for old, new in ((kept.keys, k), (kept.values, v))
            )
            distances = place - torch.cat([torch.arange(kept.length), place])
            scores = keys @ q[0, head, 0] / block.d_head**0.5 - (positions == "alibi") * block.slopes[head] * distances
            reads.append(scores.softmax(0) @ values)
        x = block.finish(x, torch.cat(reads)[None, None])
    logits, longer = model.step(cs.swap_cache(ours, theirs, blocks=[1], heads=[0]), "1")
    assert torch.allclose(logits, network.unembed(x)[0, 0]) and longer.length == place + 1
    assert torch.allclose(model.step(cs.swap_cache(longer, ours), "0")[0], model.logits(own + "0")[-1])

    last = cs.swap_cache(ours, theirs, positions=[-1])
    assert last.length == ours.length and torch.equal(last.keys[0][:, :, -1], theirs.keys[0][:, :, -1])
    assert torch.equal(last.values[1][:, :, :-1], ours.values[1][:, :, :-1])


def test_the_gap_of_the_ring_counts_from_the_last_2():
    ring, words = cs.load_automaton("zoo:ring"), np.array([[0, 1, 2, 0, 0, 1, 2, 1]])
    drawn = sample.Sample(words, states_along(ring, words)[:, 1:], None, np.array(list(map(int, ring.labels))), [])
    assert probes.gaps(ring, drawn).tolist() == [[1, 2, 0, 1, 2, 3, 0, 1]]


@pytest.mark.parametrize("source", ["zoo:ring", "zoo:s3"])
def test_a_compiled_model_is_spelt_out_and_its_formulas_keep_every_label(source):
    report = cs.explain(cs.compile(source, max_length=12), schedule=NO_PROBES).report
    assert all(row["exact"] and row["kept"] == 1 and "marked" not in row["text"] for row in report["summaries"])
    assert report["level_sets"]["accuracy"] > 0.99 and len(report["level_sets"]["states"]) == 6
    assert report["level_sets"]["exact_length"] == 12 and "on every word of up to 12 symbols" in report["mechanism"]
    assert len(report["replacement"]) > 4
    assert all(
        row[key] == 1 for row in report["replacement"] for key in ("share", "right_with_own", "right_with_shortest")
    )


def parity_that_forgets(ids):
    """Parity of the last six tokens, so right on words of up to six symbols."""
    ones = (ids == 1).cumsum(1)
    return 1.0 - 2 * ((ones - torch.nn.functional.pad(ones, (6, 0))[:, :-6]) % 2)


def test_replacement_finds_where_a_black_box_forgets_its_prefix():
    model = cs.load_model(parity_that_forgets, vocab=["0", "1", "<bos>"])
    schedule = replace(NO_PROBES, replaced_prefixes=500)
    report = cs.explain(model, expect="zoo:parity", max_length=14, schedule=schedule).report
    rows = {row["length"]: row for row in report["replacement"]}
    assert rows[2]["share"] == 1 and rows[10]["low"] < 0.5 < rows[10]["high"] + 0.05 and rows[10]["samples"] > 400
    assert all(row["right_with_shortest"] == 1 and row["right_with_own"] == row["share"] for row in rows.values())
    assert len(report["wrong_words"]) == 10 and report["mechanism"] is None and not report["summaries"]
    for row in report["wrong_words"]:
        assert row["got"] == ["accept", "reject"][row["word"][-6:].count("1") % 2] != row["expected"]


def test_the_terms_of_the_state_are_not_claimed_past_the_length_at_which_they_fail():
    machine = cs.load_automaton("regex:0{0,4}1.*", alphabet="01").minimal()
    drawn = SimpleNamespace(
        automaton=machine, backend=SimpleNamespace(task=SimpleNamespace(user_sink=None)), budget=Budget()
    )
    ones = Count(Is(Symbol(("0", "1")), (1,)))
    assert level_sets._deciding_length(drawn, (ones, Position()), 20) == 5  # 000001 and 100000 differ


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


def no_11(ids):
    """Next-symbol logits, with 1 ruled out after 1."""
    return torch.stack([torch.zeros(ids.shape), -30.0 * (ids == 1), torch.full(ids.shape, -30.0)], 2)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (no_11, {"labels": "support", "threshold": 0.1}),
        (no_11, {"labels": "distribution"}),
        (no_11, {"fit": "hidden"}),
        (no_11, {"labels": "support", "threshold": 0.1, "expect": "regex:0|10", "prompt": []}),
        (lambda ids: 1.0 - 2 * ((ids == 1).sum(1) % 2), {"expect": "zoo:tomita1"}),
        (parity_that_forgets, {"max_length": 0}),
        (parity_that_forgets, {"max_length": 1}),
        (parity_that_forgets, {"alphabet": ["1"]}),
    ],
)
def test_any_black_box_gets_a_page(tmp_path, model, options):
    explanation = cs.explain(model, vocab=["0", "1", "<bos>"], schedule=NO_PROBES, **{"max_length": 6} | options)
    explanation.save(tmp_path / "page.html")
    assert "<h1>" in (tmp_path / "page.html").read_text() and not explanation.report["summaries"]
    assert any("that cachestate can convert" in note for note in explanation.report["left_out"])
