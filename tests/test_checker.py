"""The checker against brute force: what we write passes, and nothing false does."""

import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from forgery import forged, lengthened
from makers import untrained, varied
from oracles import arrays, brute_force, is_true

import cachestate as cs
from cachestate.models.transformer import hash_of
from cachestate.proof.migration import upgraded
from cachestate.verification.schedule import Schedule

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")
DATA = Path(__file__).parent / "data"
SCALES = {"as drawn": (0, 0), "tiny": (-12, -3), "large": (2, 12), "huge": (12, 200)}
LITTLE_EFFORT = Schedule(proof_rounds=1)  # where bounds do not close at once, enumeration gives the certificate


def passes(model, certificate):
    """No input may raise anything but `cs.Error`."""
    try:
        return cs.check(model, certificate).ok
    except cs.Error:
        return False


def certified(seed, scale=(0, 0), length=4):
    """None where the logits overflow, or nothing can be proved."""
    model, options = varied(seed, length, scale)
    try:
        result = cs.extract(model, certify=True, schedule=LITTLE_EFFORT, **options)
    except cs.Error as error:
        assert "NaN or infinite" in str(error)
        return None
    certificate = result.certificate
    assert certificate["length"] == result.certified_length, seed
    return (model, certificate) if result.certified_length >= 0 else None


@pytest.mark.parametrize("scale", SCALES)
def test_what_we_write_is_true_and_passes(scale):
    seen = Counter()
    for seed in range(70):
        if found := certified(seed, SCALES[scale]):
            model, certificate = found
            assert is_true(model, certificate) and cs.check(model, certificate).ok, seed
            config = model.config
            grouped = config["n_key_value_heads"] < len(model.weights["blocks.0.attn.W_Q"])
            traits = ["rotary"] * ("n_ctx" in config) + ["grouped"] * grouped + [certificate["labels"]]
            seen.update([certificate["method"], *(f"{trait} by {certificate['method']}" for trait in traits)])
    assert all(seen[method] for method in ("cascade", "bounds", "enumeration")), seen
    assert all(seen[f"{trait} by bounds"] for trait in ("rotary", "grouped", "support")), seen


@pytest.mark.parametrize("scale", SCALES)
def test_no_change_makes_a_false_claim_pass(scale):
    rng, outcomes = random.Random(0), Counter()
    for seed in range(100, 124):
        if found := certified(seed, SCALES[scale], length=3):
            model, honest = found
            for certificate in (forged(honest, rng) for _ in range(40)):
                outcomes[ok := passes(model, certificate)] += 1
                assert not ok or is_true(model, certificate), (seed, certificate)
    assert outcomes[True] > 20 and outcomes[False] > 200


@pytest.mark.parametrize("scale", SCALES)
def test_bounds_alone_reject_a_false_claim_that_is_well_formed(scale, monkeypatch):
    """Claims just past the truth, by each method, without the forward passes that would often give them away."""
    monkeypatch.setattr("cachestate.proof.checker.SPOT_WORDS", 0)
    by_a_bound = Counter()
    for seed in range(200, 250):
        if not (found := certified(seed, SCALES[scale], length=3)):
            continue
        model, honest = found
        margins = [margin for word, (_, margin) in brute_force(model, honest).items() if len(word) == honest["length"]]
        greedy = honest | {"margins": [*honest["margins"][:-1], min(1.001 * min(margins), 1e300)]}
        for claim in greedy, lengthened(honest):
            if is_true(model, claim):
                continue
            for method in {"cascade", "enumeration", honest["method"]}:
                check = cs.check(model, claim | {"method": method})
                assert not check.ok, (seed, method)
                by_a_bound[method] += "is bounded by" in check.message
    assert all(by_a_bound[method] >= 3 for method in ("cascade", "bounds", "enumeration")), by_a_bound


def always(label, model, length, method, **fields):
    machine = {"alphabet": ["0", "1"], "start": 0, "delta": [[0, 0]], "labels": [label]}
    heads, _, size = model.weights["blocks.0.attn.W_V"].shape
    axes = [np.eye(size).tolist()] * heads
    cases = [
        {"length": n, "state": 0, "symbol": a, "axes": axes, "splits": []} for n in range(1, length + 1) for a in (0, 1)
    ]
    task = {"symbols": [1, 2], "prompt": [0], "suffix": [], "outputs": {"u": 0, "v": 1}, "empty_word": False}
    claim = {
        "labels": "argmax",
        "threshold": None,
        "length": length,
        "margins": [1e-3] * (length + 1),
        "method": method,
    }
    header = {"format": "cachestate-certificate", "version": 1, "model_hash": hash_of(model)}
    return header | task | claim | {"automaton": machine, "cases": cases} | fields


def one_block(change):
    model = untrained(0, 4, blocks=1, outputs="uv", empty_word=False)
    change(weights := arrays(model))
    return cs.Transformer.from_weights(model.config, weights)


@pytest.mark.parametrize("method", ["cascade", "bounds", "enumeration"])
def test_an_overflow_is_never_taken_for_no_words(method, monkeypatch):
    def overflow(weights):
        weights["embed.W_E"][1:] *= 1e200
        weights["blocks.0.attn.W_V"] *= 1e200
        weights["blocks.0.attn.W_Q"] *= 0

    monkeypatch.setattr("cachestate.proof.checker.SPOT_WORDS", 0)
    model = one_block(overflow)
    assert model.logits("01")[-1].isnan().all()
    assert not any(cs.check(model, always(label, model, 4, method)).ok for label in "uv")


def test_bounds_do_not_outlive_the_models_own_rounding(monkeypatch):
    """A huge bias is added and taken away. On paper the label is u; in float64 what decides that is gone."""

    def cancelling(weights):
        for name in "blocks.0.attn.W_O", "blocks.0.mlp.W_out", "pos_embed.W_pos", "unembed.W_U":
            weights[name] *= 0
        weights["embed.W_E"][:, 0], weights["unembed.W_U"][0, 0], weights["unembed.b_U"][:] = 1, 1, (0, 0.5)
        weights["blocks.0.attn.b_O"][0], weights["blocks.0.mlp.b_out"][0] = 1e20, -1e20

    monkeypatch.setattr("cachestate.proof.checker.SPOT_WORDS", 0)
    model = one_block(cancelling)
    assert model.logits("01")[-1].tolist() == [0, 0.5]
    assert not any(cs.check(model, always("u", model, 4, method)).ok for method in ("cascade", "bounds"))
    assert cs.extract(model, schedule=LITTLE_EFFORT).automaton.labels == ("v",)


@pytest.mark.parametrize("place", [[[0], [1]], [0], 0.0, True, "0", None, -1, 99])
@pytest.mark.parametrize(
    ("kind", "rest"), [("letters", [[0]]), ("axis", [0]), ("arrival", [1, [0]]), ("entries", [[0]])]
)
def test_a_split_must_name_a_place_that_is_there(kind, rest, place):
    model = one_block(lambda weights: weights["unembed.b_U"].__setitem__(0, 100))
    certificate = upgraded(model, always("u", model, 3, "bounds"))
    certificate["rounds"][0]["cases"][-1]["tree"] = [1, 0, 0]
    assert cs.check(model, certificate | {"splits": [[kind, 0, *rest]]}).ok
    assert not cs.check(model, certificate | {"splits": [[kind, place, *rest]]}).ok


@pytest.mark.parametrize("method", ["cascade", "bounds", "enumeration"])
def test_a_certificate_about_no_word_is_rejected(method):
    model = untrained(0, 4, blocks=1, outputs="01", empty_word=False)
    nothing_may_come = {"alphabet": ["0", "1"], "start": 0, "delta": [[1, 1], [1, 1]], "labels": ["", "dead"]}
    task = {"automaton": nothing_may_come, "labels": "support", "outputs": {"0": 0, "1": 1}}
    for fields in task, task | {"prompt": []}, task | {"empty_word": True}:
        assert not cs.check(model, always("", model, 4, method, **fields)).ok
    assert "no word" in cs.check(model, always("0", model, 0, method, outputs={"0": 0, "1": 1})).message


def test_a_certificate_cannot_change_the_task_unseen():
    model = cs.compile("zoo:parity", max_length=4)
    honest = cs.extract(model, certify=True, schedule=LITTLE_EFFORT).certificate
    assert "symbols {'0': 1, '1': 2}, before each word [0]" in cs.check(model, honest).message
    for change in (
        {"symbols": [2, 1]},
        {"symbols": [1, 1]},
        {"outputs": {"accept": 1, "reject": 0}},
        {"empty_word": False},
    ):
        assert not cs.check(model, honest | change).ok


def test_a_certificate_saved_again_by_other_tools_still_passes(tmp_path):
    model = untrained(2, 4, blocks=1, outputs=["x", "1", "0"])
    certificate = cs.extract(model, labels="support", fit="exact", certify=True, schedule=LITTLE_EFFORT).certificate
    certificate["margins"] = [1e-5] * len(certificate["margins"])
    (tmp_path / "c.json").write_text(json.dumps(certificate, sort_keys=True, indent=4), "utf-8-sig", newline="\r\n")
    assert certificate["length"] == 4 and cs.check(model, tmp_path / "c.json").ok


def test_too_many_words_are_refused_before_any_is_tried():
    model = untrained(0, 200, blocks=1, outputs="uv", empty_word=False)
    weights = arrays(model) | {"unembed.b_U": np.array([1e3, 0])}
    model = cs.Transformer.from_weights(model.config, weights)
    assert "the limit" in cs.check(model, always("u", model, 200, "enumeration")).message


@pytest.mark.parametrize("text", ['{"format": "cachestate-certificate", "version": 1}', "[]", "null", "[" * 100_000])
def test_what_is_no_certificate_is_bad_input(refused, text):
    Path("c.json").write_text(text)
    assert "c.json" in refused("check", DATA / "model-v1.pt", "c.json")
