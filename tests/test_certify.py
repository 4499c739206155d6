import json
from pathlib import Path

import numpy as np
import pytest
import torch
from forgery import lengthened
from makers import backend_for, disguised, of_a_later_kind, random_program, untrained
from oracles import SHARED, arrays, brute_force, is_true, needs_shared, plain_labels, words_up_to
from test_trained import RING, huang

import cachestate as cs
from cachestate.automata.zoo import FAMILIES
from cachestate.cli.summary import METHODS
from cachestate.models.transformer import hash_of, network_of
from cachestate.util.budget import Budget
from cachestate.verification.hypothesis import Hypothesis
from cachestate.verification.schedule import Schedule
from cachestate.verification.search.evolution import CounterexampleSearch

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")


@pytest.mark.parametrize("name", FAMILIES)
def test_the_zoo_is_certified_and_checked(name):
    result = cs.extract(model := cs.compile(f"zoo:{name}", max_length=14), certify=True)
    assert result.certified_length == 14 and result.report["certification"]["method"] == "cascade"
    assert cs.check(model, result.certificate).ok


def test_float32_is_reported_apart():
    found = cs.extract(cs.compile("zoo:parity", max_length=16), certify=True).report["certification"]
    assert found["float32"]["holds"] and 0 < found["float32"]["min_margin"] < found["min_margin"] <= 1


def test_programs_and_rotated_models_are_certified():
    models = [cs.compile(random_program(seed), alphabet=[0, 1, 2], max_length=7) for seed in range(4)]
    for model in [*models, disguised(cs.compile("zoo:parity", max_length=7), 0)]:
        result = cs.extract(model, certify=True)
        assert result.certified_length == 7 and cs.check(model, result.certificate).ok


@pytest.fixture(scope="module")
def trained():
    """Rounding steers training, so the task is one that bounds prove whatever the seed."""
    return cs.train("zoo:tomita1", steps=150, width=16, heads=2, blocks=1, max_length=12)


def certificates(trained):
    return {
        "cascade": (cs.compile("zoo:ring", max_length=8), {}),
        "bounds": (trained, {}),
        "enumeration": (cs.load_model(RING), {"max_length": 5}),
    }


@pytest.mark.parametrize("method", ["cascade", "bounds", "enumeration"])
def test_the_checker_rejects_any_change(trained, run, method):
    model, options = certificates(trained)[method]
    model.save("m.pt")
    limit = ["--max-length", options.get("max_length", 8)]
    out = run("extract", "m.pt", "--certificate", "c.json", *limit)[1]
    assert f"every word of up to {limit[1]} symbols ({METHODS[method]}; the smallest margin is at least" in out
    code, out, _ = run("check", "m.pt", "c.json")
    honest = json.loads(Path("c.json").read_text())
    assert code == 0 and out.startswith("accepted") and honest["method"] == method

    def rejected(change, weights=model):
        change(certificate := json.loads(Path("c.json").read_text()))
        return not cs.check(weights, certificate | {"model_hash": hash_of(weights)}).ok

    assert not rejected(lambda c: None)
    assert rejected(lambda c: c["automaton"]["delta"][1].__setitem__(0, 1 - min(c["automaton"]["delta"][1][0], 1)))
    assert rejected(lambda c: c["automaton"]["labels"].__setitem__(1, c["automaton"]["labels"][0]))
    least = min(margin for word, (_, margin) in brute_force(model, honest | {"length": 3}).items() if len(word) == 3)
    assert rejected(lambda c: c["margins"].__setitem__(3, least * 1.001))
    assert method != "bounds" or rejected(lambda c: c["rounds"][0]["cases"].pop())
    name = next(name for name, w in arrays(model).items() if name.endswith("W_V") and w.any())
    changed = cs.Transformer.from_weights(model.config, arrays(model) | {name: 0 * arrays(model)[name]})
    assert rejected(lambda c: None, changed)
    changed.save("other.pt")
    assert run("check", "other.pt", "c.json")[:2] == (1, "rejected: it was made for other weights\n")


@pytest.mark.parametrize("method", ["cascade", "bounds", "enumeration"])
def test_one_length_more_is_rejected_by_a_bound(method, monkeypatch):
    """The model is right to 6 symbols, and wrong on one word of 7. The longer certificate is well formed."""
    model = untrained(4, 7, blocks=2 if method == "enumeration" else 1, outputs="uv", empty_word=False)
    w = arrays(model)
    w["pos_embed.W_pos"][7] += 10 * (w["unembed.W_U"][:, 1] - w["unembed.W_U"][:, 0])
    model = cs.Transformer.from_weights(model.config, w)
    logits = network_of(model)(torch.tensor([[0, *word] for word in words_up_to([1, 2], 7, 7)]))
    w["unembed.b_U"][0] -= (logits[:, 7, 0] - logits[:, 7, 1]).sort().values[:2].mean().item()
    model = cs.Transformer.from_weights(model.config, w)
    engine = "cascade" if method == "cascade" else "tree"
    honest = cs.extract(model, certify=True, max_length=6, engine=engine, fit="exact").certificate
    assert (honest["method"], honest["length"], honest["automaton"]["labels"]) == (method, 6, ["u"])
    monkeypatch.setattr("cachestate.proof.checker.SPOT_WORDS", 0)
    assert cs.check(model, honest).ok and not is_true(model, lengthened(honest))
    assert cs.check(model, lengthened(honest)).message.startswith("at length 7 the margin is bounded by -")


def test_names_given_to_the_tokens_change_no_weight(run):
    named = untrained(0, 4, outputs="uvw")
    cs.Transformer.from_weights({}, named.weights).save("bare.pt")
    vocab = ["<bos>", "a", "b"]
    by_flag = cs.extract("bare.pt", vocab=vocab, certify=True, fit="exact").certificate
    by_loading = cs.extract(cs.load_model("bare.pt", vocab=vocab), certify=True, fit="exact").certificate
    for model in "bare.pt", cs.load_model("bare.pt", vocab=vocab):
        assert cs.check(model, by_flag).ok and cs.check(model, by_loading).ok
    assert not cs.check(cs.load_model("bare.pt", vocab=["<bos>", "b", "a"]), by_flag).ok
    named.save("named.pt")
    run("extract", "named.pt", "--vocab", "<bos>,a,b", "--fit", "exact", "--certificate", "c.json")
    assert "--vocab" in run("check", "named.pt", "c.json")[1]
    assert run("check", "named.pt", "c.json", "--vocab", "<bos>,a,b")[0] == 0


def test_where_the_checker_cannot_follow_the_certificate_says_less():
    model = disguised(cs.compile("zoo:parity", max_length=16), 0)
    result = cs.extract(model, certify=True, memory=0.002)
    with pytest.warns(cs.Notice, match="by enumeration"):
        certificate = result.certificate
    assert 5 < certificate["length"] < result.certified_length == 16 and cs.check(model, certificate).ok


def test_a_near_tie_is_not_certified(run):
    w = arrays(model := untrained(0, 4, outputs="uv"))
    w["unembed.W_U"][:, 1], w["unembed.b_U"][1] = w["unembed.W_U"][:, 0], w["unembed.b_U"][0] + 1e-9
    cs.Transformer.from_weights(model.config, w).save("m.pt")
    _, out, err = run("extract", "m.pt", "--certificate", "c.json")
    assert "; not certified, since a word of length 0 is a near tie" in out
    assert "nothing was proved" in err and not Path("c.json").exists()


def test_witness_search_finds_a_lone_wrong_word():
    w = arrays(model := untrained(4, 12, outputs="uv"))
    logits = network_of(model)(torch.tensor([[0, *word] for word in words_up_to([1, 2], 12, 12)]))
    w["unembed.b_U"][0] -= (logits[..., 0] - logits[..., 1]).unique()[:2].mean().item()
    model = cs.Transformer.from_weights(model.config, w)
    wrong = [word for word, label in plain_labels(model, 12).items() if label == "v"]
    backend, always_u = backend_for(model), cs.Automaton("01", [[0, 0]], ["u"])
    spec = Hypothesis.of(backend.task, always_u)
    search = CounterexampleSearch(backend, spec, Budget(), np.random.default_rng(0))
    assert [refuted.word for refuted in search.run(1, 12, None)] == wrong


@needs_shared
@pytest.mark.parametrize(("name", "length"), [("tomita1", 150), ("tomita2", 150), ("D2", 149)])
def test_published_one_block_checkpoints_are_settled(name, length):
    path = SHARED / "models/huang" / name
    result = cs.extract(path, **huang(name), max_length=150, certify=True, memory=0.002)
    assert (
        result.certified_length == result.exact_length == length
        and len(result.counterexample or "." * 151) == length + 1
    )
    assert cs.check(path, result.certificate).ok


@needs_shared
@pytest.mark.parametrize(("name", "length", "wrong"), [("huang/tomita4", 150, 49), ("deep/flipflop", 64, 19)])
def test_wrong_words_of_two_block_checkpoints(name, length, wrong):
    schedule = Schedule(seconds=1, expect_seconds=5)  # a tenth of the usual work
    path = SHARED / "models" / name
    vocab = [*cs.load_automaton(path / "truth.json").alphabet, "<bos>", "<sep>", "<eos>", "<pad>"]
    result = cs.extract(
        path, vocab=vocab, labels="support", max_length=length, expect=path / "truth.json", schedule=schedule
    )
    assert result.expect.status == "differs" and len(result.expect.counterexample) <= wrong


def test_a_huge_key_bias_is_not_proved_for_float32():
    w = arrays(model := cs.compile("zoo:parity", max_length=4))
    w["blocks.0.attn.b_K"] += 1e5
    found = cs.extract(cs.Transformer.from_weights(model.config, w), certify=True)
    assert found.certified_length == 4 and not found.report["certification"]["float32"]["holds"]


@pytest.mark.parametrize("seed", range(40))
def test_claims_about_the_later_architectures_are_true(seed):
    model = of_a_later_kind(seed)
    result = cs.extract(model, fit="exact", certify=True)
    certificate = result.certificate
    assert result.exact_length == 5 and is_true(model, certificate | {"length": 5, "margins": [0] * 6})
    assert certificate["length"] < 0 or (is_true(model, certificate) and cs.check(model, certificate).ok)
    for method in "bounds", "cascade":  # a method that does not fit the model must reject, and not misread it
        raised = certificate | {"method": method, "margins": [1.2 * margin for margin in certificate["margins"]]}
        assert not cs.check(model, raised).ok or is_true(model, raised)
