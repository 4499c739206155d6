"""The pages of `explain`, in Chromium."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from browser import check_every_plot, check_the_dark_theme, dots, needs_chromium, opened
from makers import untrained
from own_modules import VOCAB, scrambled
from schedules import NO_PROBES
from test_checkpoints import CONFIGS
from test_summaries import TERMS, along_one
from test_trained import RING

import cachestate as cs
from cachestate.interpret import explain_page
from cachestate.interpret.head_formulas.evaluation import pack_terms
from cachestate.verification.schedule import Schedule

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")


def shown_probabilities(page):
    return [float(cell.get_attribute("data-p")) for cell in page.locator("#distribution td:nth-child(2)").all()]


@needs_chromium
def test_the_page_of_the_trained_ring(run, tmp_path):
    schedule = Schedule(probe_words=150, formula_pool_words=2000, formula_test_words=200)
    assert (
        run("explain", RING, "--max-length", 9, "--out", "page.html", "--report", "report.json", schedule=schedule)[0]
        == 0
    )
    report, model = json.loads((tmp_path / "report.json").read_text()), cs.load_model(RING)
    accuracy = {(row["source"], row["input"], row["probe"]): row["state"] for row in report["probes"]}
    assert accuracy["model", "all layers", "MLP"]["low"] > accuracy["untrained twin", "all layers", "MLP"]["high"]
    assert report["separation"]["after_any"]["low"] > report["separation"]["at_the_end"]["high"]
    with opened(tmp_path / "page.html", width=360) as page:
        page.keyboard.press("Tab")
        page.keyboard.press("Control+A")
        page.keyboard.type("021002")
        assert shown_probabilities(page) == pytest.approx(model.logits("021002")[-1].softmax(0).tolist(), abs=1e-4)
        page.focus("#back")
        page.keyboard.press("Enter")
        assert shown_probabilities(page) == pytest.approx(model.logits("02100")[-1].softmax(0).tolist(), abs=1e-4)
        state = cs.load_automaton("zoo:ring").state_of("02100")
        assert page.locator(".node.current").get_attribute("id") == f"state-{state}"
        assert page.locator(".edge.current").count() >= 2 and dots(page, "#later") > 50
        page.fill("#prefix", "0x")
        assert "does not start with a symbol" in page.inner_text("#status")
        check_the_answer_and_the_difference(page, report)
        check_the_controls(page)
        check_every_plot(page)
        check_the_dark_theme(page)


def check_the_answer_and_the_difference(page, report):
    assert "ring.pt" in page.inner_text("h1") and "The label of a word is the output" in page.inner_text("main")
    statement, where = page.locator(".answer").all_inner_texts()
    assert statement == report["statement"] and where.startswith("The state is")
    assert "00000022" in page.inner_text("#why") and "corrects the label" in page.inner_text("#why")
    page.click("#show-wrong")
    assert 'the model gives "0", the automaton gives "2"' in page.inner_text("#status")
    assert page.locator("#values tr", has_text="the symbol 2 positions back").first.locator("b").inner_text() == "0"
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


@needs_chromium
def test_the_page_of_beliefs(tmp_path):
    model = cs.train("zoo:even", blocks=1, width=16, max_length=8, steps=400)
    explanation = cs.explain(model, fit="hidden")
    explanation.save(tmp_path / "page.html")
    whole = explanation.report["beliefs"]["layers"][-1]
    assert whole["explained"] > max(whole["twin"], 0.95)
    with opened(tmp_path / "page.html", width=360) as page:
        assert page.locator("#beliefs figure").count() == 3 and dots(page, "#beliefs") > 100
        assert f"{whole['twin']:.4f}" in page.get_by_role("region", name="Beliefs by layer").inner_text()
        check_every_plot(page)
