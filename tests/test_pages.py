"""The pages of `explain`, in Chromium."""

import re

import numpy as np
import pytest
import torch
import transformers as hf
from browser import (
    DESKTOP,
    PHONE,
    check_every_plot,
    check_scrolling_is_shown,
    check_the_dark_theme,
    dots,
    is_on_screen,
    least_contrast,
    needs_chromium,
    opened,
    unfold,
)
from makers import untrained
from own_modules import VOCAB, scrambled
from schedules import NO_PROBES
from test_checkpoints import CONFIGS
from test_explain import parity_that_forgets
from test_summaries import TERMS, along_one
from test_trained import RING

import cachestate as cs
from cachestate.automata.paths import coreachable_states
from cachestate.interpret import explain_page
from cachestate.interpret.head_formulas.evaluation import pack_terms
from cachestate.interpret.sentences import state_location_sentence
from cachestate.verification.schedule import Schedule

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")


def shown_probabilities(page):
    return [float(cell.get_attribute("data-p")) for cell in page.locator("#distribution td:nth-child(2)").all()]


@pytest.fixture(scope="module")
def ring(tmp_path_factory):
    schedule = Schedule(probe_words=150, replaced_prefixes=100)
    explanation, path = cs.explain(RING, schedule=schedule), tmp_path_factory.mktemp("ring") / "page.html"
    explanation.save(path)
    return explanation.report, path


@pytest.fixture(scope="module")
def compiled_ring(tmp_path_factory):
    explanation = cs.explain(cs.compile("zoo:ring", max_length=12), schedule=NO_PROBES)
    explanation.save(path := tmp_path_factory.mktemp("compiled") / "page.html")
    return explanation.report, path


@needs_chromium
def test_the_page_of_the_trained_ring(ring):
    (report, path), model = ring, cs.load_model(RING)
    accuracy = {(row["source"], row["input"], row["probe"]): row["state"] for row in report["probes"]}
    assert accuracy["model", "all layers", "MLP"]["low"] > accuracy["untrained twin", "all layers", "MLP"]["high"]
    assert report["separation"]["after_any"]["low"] > report["separation"]["at_the_end"]["high"]
    with opened(path, width=PHONE) as page:
        page.keyboard.press("Tab")
        page.keyboard.press("Control+A")
        page.keyboard.type("021002")
        assert shown_probabilities(page) == pytest.approx(model.logits("021002")[-1].softmax(0).tolist(), abs=1e-4)
        page.focus("#back")
        page.keyboard.press("Enter")
        assert shown_probabilities(page) == pytest.approx(model.logits("02100")[-1].softmax(0).tolist(), abs=1e-4)
        state = cs.load_automaton("zoo:ring").state_of("02100")
        assert page.locator(".node.current").get_attribute("id") == f"state-{state}"
        unfold(page)
        assert page.locator(".edge.current").count() >= 2 and dots(page, "#later") > 50
        check_the_answer_and_the_difference(page, report)
        check_the_controls(page)
        check_every_plot(page)
        check_the_dark_theme(page)


@needs_chromium
def test_the_first_screen_says_what_how_and_where_it_fails_and_the_rest_fits(ring):
    report, path = ring
    assert 2 <= len(re.findall(r"\.(?: [A-Z]|$)", report["mechanism"])) <= 3
    for width in DESKTOP, PHONE:
        with opened(path, width) as page:
            assert all(is_on_screen(page, part) for part in ("#computes", "#fails", "#mechanism"))
            assert "an automaton of 6 states" in page.inner_text("#computes")
            assert "00000022" in page.inner_text("#fails")
            assert re.search(r"At 23 symbols, agreement falls to 8\d", page.inner_text("#fails"))
            assert " ".join(page.inner_text("#mechanism").split()) == f"How. {report['mechanism']}"
            assert 'the count of "0" since the last "2"' in report["mechanism"] and "modulo 3" in report["mechanism"]
            assert (
                page.locator("li:visible").count() <= 3 < 20 < page.locator("li").count()
            )  # the other terms are folded
            frame = page.locator("#diagram").bounding_box()
            for box in (node.bounding_box() for node in page.locator("#diagram .node").all()):
                assert frame["x"] - 1 <= box["x"] and box["x"] + box["width"] <= frame["x"] + frame["width"] + 1
            unfold(page)
            assert check_scrolling_is_shown(page) or width == DESKTOP
            check_the_headline_against_its_numbers(page, report)

            page.fill("#prefix", "0120")
            assert page.inner_text("#read") == "4 of 4 read" and page.is_visible("#distribution")
            assert "the symbol from 2 positions back" in page.inner_text("#values")
            page.fill("#prefix", "0120x")
            assert page.inner_text("#status").endswith("does not start with a symbol. The symbols are 0, 1, 2.")
            assert not page.locator(
                ".current, :is(#distribution, #attention, #values, #deciding, #now):visible"
            ).count()


@needs_chromium
@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_the_page_of_the_compiled_ring(compiled_ring, width):
    report, path = compiled_ring
    idle = [f"{row['block']}.{row['head']}" for row in report["idle_heads"]]
    assert len(idle) == 7 and all(row["text"].count(" is ") == 2 for row in report["level_sets"]["states"])
    with opened(path, width) as page:
        page.fill("#prefix", "0120012")
        for panel in "#diagram", "#distribution", "#attention":
            page.locator(panel).evaluate("panel => panel.scrollIntoView({block: 'end'})")
            assert all(is_on_screen(page, part) for part in ("#back", "#next", "#status", panel))
        assert len(page.locator("#attention tr").all()) == 1 + 13 - 7
        assert f"Idle heads are not shown ({', '.join(idle)})" in page.inner_text("#looks")
        assert "Checked on every word" in page.inner_text("main") and "Variance" not in page.inner_text("main")
        assert page.inner_text("#location").startswith("No one block's cache is shown to hold most of the state")
        a, b = page.locator("#deciding b").all_inner_texts()
        rule = report["level_sets"]["states"][cs.load_automaton("zoo:ring").state_of("0120012")]["text"]
        assert rule == f"A is {a} and B is {b}"
        unfold(page)
        check_the_headline_against_its_numbers(page, report)
        check_scrolling_is_shown(page)


def check_the_headline_against_its_numbers(page, report):
    block, vector = (
        max((row for row in report["swap"] if row["swapped"] == kind), key=lambda row: row["value"])
        for kind in ("block", "residual")
    )
    headline = page.inner_text("#location")
    shown = [float(number) for number in re.findall(r"([\d.]+)%", headline)]
    assert shown == pytest.approx([100 * block["value"], 100 * vector["value"]], abs=0.1)
    assert headline.startswith("The state is kept") == (block["low"] > 0.5)
    assert ("about as many" in headline) == (block["low"] <= vector["high"] and vector["low"] <= block["high"])
    assert page.get_by_role("region", name="Cache swap").is_visible()


def test_a_headline_follows_from_its_numbers():
    def sentence(block, vector):
        rows = [("block", block), ("residual", vector)]
        interval = {"blocks": [0], "words": 100}
        swap = [interval | {"swapped": kind, "value": v, "low": v - 0.05, "high": v + 0.05} for kind, v in rows]
        return state_location_sentence({"swap": swap})

    assert sentence(0.32, 0.323).startswith("No one block") and "about as many" in sentence(0.32, 0.323)
    assert sentence(0.52, 0.9).startswith("No one block") and "switches more" in sentence(0.52, 0.9)
    assert "kept mostly in block 0" in sentence(0.8, 0.2) and "switches fewer" in sentence(0.8, 0.2)


@needs_chromium
@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_a_flaw_at_one_position_is_called_that(tmp_path, width):
    right = cs.compile("regex:(0|1)*1", max_length=10)
    weights = {name: tensor.to_dense().clone() for name, tensor in right.weights.items()}
    weights["pos_embed.W_pos"][10] += 100 * weights["unembed.W_U"][:, 0]  # the first output wins there
    cs.explain(cs.Transformer.from_weights(right.config, weights), expect="regex:(0|1)*1", schedule=NO_PROBES).save(
        tmp_path / "page.html"
    )
    with opened(tmp_path / "page.html", width) as page:
        assert "The flaw is at position 10" in page.inner_text("#fails") and is_on_screen(page, "#fails")
        check_every_plot(page)


@pytest.fixture(scope="module")
def legal_swaps(tmp_path_factory):
    """A report and a page for each of two languages. In the first, no symbol is legal at both depths 0 and 2."""

    def explained(pattern):
        explanation = cs.explain(allowing(pattern), labels="support", schedule=NO_PROBES)
        explanation.save(path := tmp_path_factory.mktemp("swaps") / "page.html")
        return explanation.report, path

    def allowing(pattern):
        """A model that gives the set of symbols that may follow."""
        dfa = cs.load_automaton(f"regex:{pattern}")
        live = coreachable_states(dfa, "reject")
        sets = ["".join(symbol for symbol, target in zip("ab", row) if live[target]) or "-" for row in dfa.delta]
        model = cs.compile(cs.Automaton("ab", dfa.delta, sets), max_length=8)
        members = torch.tensor([[symbol in name for symbol in "ab"] for name in model.config["outputs"]]).double()
        weights = {name: tensor.to_dense().double() for name, tensor in model.weights.items()}
        weights["unembed.W_U"] = weights["unembed.W_U"] @ members
        weights["unembed.b_U"] = torch.full([2], -0.5).double()
        return cs.Transformer.from_weights(model.config | {"outputs": ["a", "b"]}, weights)

    return explained("(a(ab)*b)*"), explained("(a|b|)((a|ba|bba))*")


def test_swaps_go_on_with_symbols_that_are_legal_after_both_prefixes(legal_swaps):
    assert [bool(report["swap"]) for report, _ in legal_swaps] == [False, True]


@needs_chromium
@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_a_page_has_a_table_of_swaps_only_if_some_are_legal(legal_swaps, width):
    (_, without_swaps), (report, with_swaps) = legal_swaps
    with opened(without_swaps, width) as page:
        unfold(page)
        assert "No swap of caches was measured" in page.inner_text("main")
        assert not page.get_by_role("region", name="Cache swap").count()
    with opened(with_swaps, width) as page:
        unfold(page)
        assert "symbols, which are legal after either" in page.inner_text("main")
        check_the_headline_against_its_numbers(page, report)
        check_scrolling_is_shown(page)


@needs_chromium
@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_the_page_of_a_black_box(tmp_path, width):
    model = cs.load_model(parity_that_forgets, vocab=["0", "1", "<bos>"])
    explanation = cs.explain(model, expect="zoo:parity", max_length=12, schedule=NO_PROBES)
    explanation.save(tmp_path / "page.html")
    with opened(tmp_path / "page.html", width) as page:
        assert "1000000 (7 symbols)" in page.inner_text("#fails") and "only run on words" in page.inner_text(
            "#mechanism"
        )
        assert page.evaluate("DATA.model") is None and "live model" in page.inner_text(".note")
        assert dots(page, "#agreement") == 13 and dots(page, "#replacement") > 4
        page.get_by_role("button", name="1000000", exact=True).click()
        assert 'They differ: the model gives "accept"' in page.inner_text("#status") and is_on_screen(page, "#status")
        check_every_plot(page)
        check_scrolling_is_shown(page)


def check_the_answer_and_the_difference(page, report):
    assert "ring.pt" in page.inner_text("h1") and "The label of a word is the output" in page.inner_text("main")
    assert page.inner_text("#statement") == report["statement"]
    assert "00000022" in page.inner_text("#why") and "corrects the label" in page.inner_text("#why")
    page.click("#show-wrong")
    assert 'the model gives "0", the automaton gives "2"' in page.inner_text("#status")
    assert (
        page.locator("#values tr", has_text="the symbol from 2 positions back").first.locator("b").inner_text() == "0"
    )
    assert "The model's mean in this state" in page.inner_text("#distribution")
    page.click("#show-nearest")
    assert 'both give "2"' in page.inner_text("#status")


def check_the_controls(page):
    page.fill("#prefix", "0120")
    page.fill("#prefix", "0120x")
    page.click("#back")
    assert page.input_value("#prefix") == "0120" and page.inner_text("#status").startswith("After 012:")
    page.get_by_label("Add 1").click()
    assert page.input_value("#prefix") == "01210" and page.inner_text("#status").startswith("After 0121:")
    page.reload()
    assert page.input_value("#prefix") == "01210" and page.inner_text("#status").startswith("After 0121:")


@needs_chromium
@pytest.mark.parametrize("family", ["gpt2", "neox", "llama with biases", "qwen2"])
def test_every_family_runs_in_the_browser_and_names_stay_text(tmp_path, family):
    names = ["<script>", "</script><img src=x>", *VOCAB[2:]]
    model = cs.load_model(scrambled(hf.AutoModelForCausalLM.from_config(CONFIGS[family])), vocab=names)
    cs.explain(model, alphabet=names[:2], outputs=names, max_length=4, fit="exact", schedule=NO_PROBES).save(
        tmp_path / "page.html"
    )
    with opened(tmp_path / "page.html") as page:
        page.fill("#prefix", " ".join(word := [names[0], names[1], names[0]]))
        assert torch.allclose(
            torch.tensor(shown_probabilities(page)).double(), model.logits(word)[-1].softmax(0), atol=1e-4
        )
        assert page.locator("#symbols button").all_inner_texts() == names[:2]
        assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)


@needs_chromium
def test_the_later_architectures_run_in_the_browser(tmp_path):
    plain = untrained(0, 4, scale=2.0, normalization_type="LNPre")
    weights = plain.weights | {"head.W_in": plain.weights["blocks.0.mlp.W_in"][:, :8]}
    del weights["pos_embed.W_pos"]
    config = {"post_norm": True, "embedding_norm": True, "final_norm": False, "head_act_fn": "tanh", "n_ctx": 5}
    config |= {"positional_embedding_type": "alibi", "window_size": 3, "local_blocks": [1]}
    model = cs.Transformer.from_weights(plain.config | config, weights)
    cs.explain(model, fit="exact", schedule=NO_PROBES).save(tmp_path / "page.html")
    with opened(tmp_path / "page.html") as page:
        page.fill("#prefix", "0110")
        shown = torch.tensor(shown_probabilities(page)).double()
        assert torch.allclose(shown, model.logits("0110")[-1].softmax(0), atol=1e-4)


@needs_chromium
def test_past_the_limits_the_page_says_what_it_leaves_out(tmp_path, monkeypatch):
    monkeypatch.setattr(explain_page, "MAX_LIVE_WEIGHTS", 10)
    cs.explain(cs.compile("zoo:counter:41", max_length=48), schedule=NO_PROBES).save(tmp_path / "page.html")
    with opened(tmp_path / "page.html") as page:
        assert "live model is left out" in page.inner_text("main") and "diagram is left out" in page.inner_text("main")
        page.fill("#prefix", "11")
        assert "state s2" in page.inner_text("#status")


@needs_chromium
def test_a_model_that_is_read_by_its_support(tmp_path):
    model = cs.train("zoo:golden_mean", blocks=1, width=16, max_length=8, steps=300)
    cs.explain(model, labels="support", threshold=0.1, schedule=NO_PROBES).save(tmp_path / "page.html")
    with opened(tmp_path / "page.html") as page:
        page.fill("#prefix", "01")
        probabilities = model.logits("01")[-1].softmax(0)
        assert shown_probabilities(page) == pytest.approx(probabilities.tolist(), abs=1e-4)
        members = page.locator("#distribution td:nth-child(3)").all_inner_texts()
        assert members == ["yes" if chance > 0.1 else "no" for chance in probabilities] and "no" in members
        forbidden = "01"[members.index("no")]
        page.fill("#prefix", f"01{forbidden}0")
        assert f"{forbidden} may not come after 01. Nothing is claimed" in page.inner_text("#status")
        assert not page.is_visible("#distribution")

    cs.explain(untrained(3, 6, outputs="01"), labels="support", fit="exact", schedule=NO_PROBES).save(
        tmp_path / "logits.html"
    )
    with opened(tmp_path / "logits.html") as page:
        page.fill("#prefix", "")
        shown = [float(cell.get_attribute("data-logit")) for cell in page.locator("[data-logit]").all()]
        assert shown == pytest.approx(untrained(3, 6, outputs="01").logits("")[-1].tolist(), abs=1e-4)


@needs_chromium
def test_a_compiled_model_shows_its_summaries_and_its_attention_on_long_words(tmp_path):
    cs.explain(cs.compile("zoo:counter:3", max_length=64), schedule=NO_PROBES).save(tmp_path / "page.html")
    with opened(tmp_path / "page.html", width=360) as page:
        page.fill("#prefix", "01" * 32)
        unfold(page)
        assert page.locator("#values b").all_inner_texts() == [str(32 % 3)]
        shades = page.eval_on_selector_all(
            "#attention td", "cells => cells.map(c => +c.style.getPropertyValue('--share'))"
        )
        assert np.round(shades[1:65]).tolist() == [0, 1] * 32
        assert page.get_by_role("region", name="States").locator("tr").count() == 1 + 3
        assert page.locator("#state-0 text").first.bounding_box()["height"] >= 11

        words = np.random.default_rng(0).integers(3, size=(20, 12)).tolist()
        rows, place = pack_terms(TERMS)
        script = "([terms, words]) => { DATA.terms = terms; return words.map(termValues) }"
        for word, values in zip(words, page.evaluate(script, [rows, words])):
            assert [values[place[term]] for term in TERMS] == [
                term.format_value(along_one(term, word)) for term in TERMS
            ]


@pytest.fixture(scope="module")
def beliefs(tmp_path_factory):
    explanation = cs.explain(cs.train("zoo:even", blocks=1, width=16, max_length=8, steps=400), fit="hidden")
    explanation.save(path := tmp_path_factory.mktemp("beliefs") / "page.html")
    return explanation.report, path


@needs_chromium
@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_the_page_of_beliefs(beliefs, width):
    report, path = beliefs
    whole = report["beliefs"]["layers"][-1]
    assert whole["explained"] > max(whole["twin"], 0.95)
    with opened(path, width) as page:
        assert page.locator("#beliefs figure").count() == 3 and dots(page, "#beliefs") > 100
        assert f"{whole['twin']:.4f}" in page.get_by_role("region", name="Beliefs by layer").inner_text()
        check_every_plot(page)
        page.evaluate("""() => {
            const colours = ["#0f0f0f", "#0f0fe1", "#0fe10f", "#e1e1e1"], inside = [[0, 0], [1, 0], [0, 1], [1, 1]];
            const twin = [[0, 0], [9, 0], [0, 9], [1, 1]];
            showBeliefs({ corners: null, colours, machine: inside, model: inside, twin });
        }""")
        assert "2 of the dots lie outside the frame." in page.locator("#beliefs figure").last.inner_text()
        for theme in "light", "dark":
            page.emulate_media(color_scheme=theme)
            assert least_contrast(page, "#beliefs path.dots") >= 3
