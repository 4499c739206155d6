import json

import numpy as np
import pytest
import torch
import transformers as hf
from browser import needs_chromium, opened
from makers import back, disguised, untrained
from own_modules import VOCAB, scrambled
from test_checkpoints import CONFIGS
from test_trained import RING
from tracr.rasp import rasp

import cachestate as cs
from cachestate.analysis import explain_page, findings, probes, sample
from cachestate.automata.paths import states_along

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")


@pytest.fixture
def no_probes(monkeypatch):
    monkeypatch.setattr(findings, "MAX_PROBED_STATES", 0)
    monkeypatch.setattr(sample, "WORDS", 60)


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
def test_rotated_models_give_up_their_summaries(no_probes, source, formulas):
    report = cs.explain(disguised(cs.compile(source, alphabet="ab", max_length=16), 0)).report
    assert [summary["formula"] for summary in report["summaries"]] == formulas
    if isinstance(source, str):
        assert report["level_sets"]["decided_by"] == "the summaries"
        assert all(pair["told_apart_by"] for pair in report["level_sets"]["pairs"])


def test_a_swapped_cache_carries_the_state(no_probes):
    model = cs.compile("zoo:parity", max_length=16)
    own, donor = model.cache("0000"), model.cache("0100")
    labels = [
        int(model.step(cs.swap_cache(own, donor, positions=span), "0")[0].argmax()) for span in ([2], [1, 3, 4], None)
    ]
    assert labels == [1, 0, 1]
    swaps = {row["swapped"]: row["value"] for row in cs.explain(model).report["swap"]}
    assert swaps["block"] == 1 and 0.3 < swaps["residual"] < 0.7  # the last symbol differs in half the pairs
    with pytest.raises(cs.Error, match="one length"):
        cs.swap_cache(own, model.cache("0"))


def test_the_gap_of_the_ring_counts_from_the_last_2():
    ring, words = cs.load_automaton("zoo:ring"), np.array([[0, 1, 2, 0, 0, 1, 2, 1]])
    drawn = sample.Sample(words, states_along(ring, words)[:, 1:], None, np.array(list(map(int, ring.labels))), [])
    assert probes.gaps(ring, drawn).tolist() == [[1, 2, 0, 1, 2, 3, 0, 1]]


def shown_probabilities(page):
    return [float(cell.get_attribute("data-p")) for cell in page.locator("#distribution td:nth-child(2)").all()]


@needs_chromium
def test_the_page_of_the_trained_ring(run, tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "WORDS", 150)
    assert run("explain", RING, "--max-length", 9, "--out", "page.html", "--report", "report.json")[0] == 0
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
        assert page.locator(".edge.current").count() >= 2 and page.locator("#later circle").count() > 50
        page.fill("#prefix", "0x")
        assert "does not start with a symbol" in page.inner_text("#status")


@needs_chromium
@pytest.mark.parametrize("family", ["gpt2", "neox", "llama with biases", "qwen2"])
def test_every_family_runs_in_the_browser_and_names_stay_text(no_probes, tmp_path, family):
    names = ["<script>", "</script><img src=x>", *VOCAB[2:]]
    model = cs.load_model(scrambled(hf.AutoModelForCausalLM.from_config(CONFIGS[family])), vocab=names)
    cs.explain(model, alphabet=names[:2], outputs=names, max_length=4, fit="exact").save(tmp_path / "page.html")
    with opened(tmp_path / "page.html") as page:
        page.fill("#prefix", " ".join(word := [names[0], names[1], names[0]]))
        assert torch.allclose(
            torch.tensor(shown_probabilities(page)).double(), model.logits(word)[-1].softmax(0), atol=1e-4
        )
        assert page.locator("#symbols button").all_inner_texts() == names[:2]
        assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)


@needs_chromium
def test_the_later_architectures_run_in_the_browser(no_probes, tmp_path):
    plain = untrained(0, 4, scale=2.0, normalization_type="LNPre")
    weights = plain.weights | {"head.W_in": plain.weights["blocks.0.mlp.W_in"][:, :8]}
    del weights["pos_embed.W_pos"]
    config = {"post_norm": True, "embedding_norm": True, "final_norm": False, "head_act_fn": "tanh", "n_ctx": 5}
    config |= {"positional_embedding_type": "alibi", "window_size": 3, "local_blocks": [1]}
    model = cs.Transformer.from_weights(plain.config | config, weights)
    cs.explain(model, fit="exact").save(tmp_path / "page.html")
    with opened(tmp_path / "page.html") as page:
        page.fill("#prefix", "0110")
        shown = torch.tensor(shown_probabilities(page)).double()
        assert torch.allclose(shown, model.logits("0110")[-1].softmax(0), atol=1e-4)


@needs_chromium
def test_past_the_limits_the_page_says_what_it_leaves_out(no_probes, tmp_path, monkeypatch):
    monkeypatch.setattr(explain_page, "MAX_LIVE_WEIGHTS", 10)
    cs.explain(cs.compile("zoo:counter:41", max_length=48)).save(tmp_path / "page.html")
    with opened(tmp_path / "page.html") as page:
        assert "live model is left out" in page.inner_text("main") and "diagram is left out" in page.inner_text("main")
        page.fill("#prefix", "11")
        assert "state s2" in page.inner_text("#status")
