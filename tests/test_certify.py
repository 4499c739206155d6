import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from makers import disguised, random_program, untrained
from oracles import SHARED, arrays, needs_shared, plain_labels, words_up_to
from test_trained import huang

import cachestate as cs
from cachestate.automata.zoo import FAMILIES
from cachestate.base.budget import Budget
from cachestate.base.pools import evaluating
from cachestate.extractor.certify import one_block
from cachestate.extractor.certify.radii import BoundedSweep
from cachestate.extractor.certify.witness import claims_of, find_witness
from cachestate.extractor.reading import read_task
from cachestate.question.options import Options
from cachestate.transformer import bounds
from cachestate.transformer.block import ACTIVATIONS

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


def test_the_radius_covers_merges_that_are_far_too_wide():
    """With noisy weights and a coarse tolerance, a positive bound must still mean that no label is wrong."""
    proved = 0
    for seed in range(60):
        rng, base = (
            np.random.default_rng(seed),
            cs.compile(f"zoo:{['parity', 'flip_flop', 'tomita4'][seed % 3]}", max_length=5),
        )
        size = 10.0 ** rng.uniform(-6, -1)
        noisy = {
            n: w + size * rng.standard_normal(w.shape) * (rng.random(w.shape) < 0.05) for n, w in arrays(base).items()
        }
        model = cs.Transformer.from_weights(base.config, noisy)
        with evaluating():
            swept = BoundedSweep(read_task(model, Options()), 5, 10.0 ** rng.uniform(-1, 2.5), Budget.of(None, 1)).run()
        if swept.bounds.float64 > 0:
            proved += 1
            for word in words_up_to(range(len(base.config["alphabet"])), 5, 5):
                top, node = model.logits([base.config["vocab"][symbol + 1] for symbol in word])[1:].topk(2), 0
                assert (top.values[:, 0] - top.values[:, 1]).min() >= swept.bounds.float64 - 1e-9
                for symbol, label in zip(word, top.indices[:, 0]):
                    assert swept.levels.letter[node, symbol] == label
                    node = swept.levels.target[node, symbol]
    assert 5 <= proved <= 55


@pytest.mark.parametrize("name", ["gelu", "gelu_new", "silu"])
def test_the_curvature_bound_holds(name):
    x = torch.linspace(-30, 30, 60_001, dtype=torch.float64, requires_grad=True)
    slope = torch.autograd.grad(ACTIVATIONS[name](x).sum(), x, create_graph=True)[0]
    assert (torch.autograd.grad(slope.sum(), x)[0].abs().numpy() <= bounds.curvature(x.detach().abs().numpy())).all()


LENGTH = 7


def near_a_flaw(seed):
    """A random one-block model, its bias set so that one label wins on all words but perhaps the worst few."""
    rng = random.Random(seed)
    model = untrained(seed, LENGTH, blocks=1, heads=rng.choice([1, 2]), outputs="uv", scale=rng.choice([0.5, 1, 2]))
    config, w = model.config | {"act_fn": rng.choice(["relu", "gelu_new", "silu"]), "empty_word": False}, arrays(model)
    config |= {
        "normalization_type": rng.choice([None, "LN", "LNPre", "RMSPre"]),
        "parallel_attn_mlp": rng.random() < 0.2,
    }
    if config["normalization_type"] == "LN":
        for norm in "blocks.0.ln1", "blocks.0.ln2", "ln_final":
            w |= {
                f"{norm}.{part}": np.array([rng.gauss(mean, 0.3) for _ in range(8)]) for part, mean in zip("wb", (1, 0))
            }
    if rng.random() < 0.3:
        config["gated_mlp"], w["blocks.0.mlp.W_gate"] = True, w["blocks.0.mlp.W_in"][::-1]
    model = cs.Transformer.from_weights(config, w)
    logits = model._network(torch.tensor([[0, *word] for word in words_up_to([1, 2], LENGTH, LENGTH)]))[:, 1:]
    gaps = (logits[..., 0] - logits[..., 1]).amin(0).numpy()
    shift = rng.choice([-0.05, -1e-3, -1e-7, 1e-7, 1e-3, 0.05]) - gaps.min()
    w["unembed.b_U"][0] += shift
    return cs.Transformer.from_weights(config, w), gaps + shift


@pytest.mark.parametrize("seeds", [range(start, start + 50) for start in range(0, 200, 50)])
def test_nothing_is_certified_that_brute_force_refutes(seeds):
    """And all is settled that is not a near tie."""
    always_u, refuted = cs.Automaton("01", [[0, 0]], ["u"]), 0
    for seed in seeds:
        model, margins = near_a_flaw(seed)
        task = read_task(model, Options())
        with evaluating():
            found = one_block.prove(task, claims_of(task, always_u), LENGTH, Budget.of(None, 1))
        assert all(0 < bound <= margins[length - 1] + 1e-9 for length, bound in found.margins.items()), seed
        first = next((length for length, margin in enumerate(margins, 1) if margin < 2e-4), LENGTH + 1)
        assert set(range(1, first)) <= set(found.margins), seed
        if found.wrong:
            refuted += 1
            assert task.label([str(symbol) for symbol in found.wrong]) == "v"
    assert 5 <= refuted <= 40


@pytest.fixture(scope="module")
def trained():
    return cs.train("zoo:flip_flop", steps=400, width=16, heads=2, blocks=1, max_length=12)


def certificates(trained):
    return {
        "cascade": (cs.compile("zoo:ring", max_length=8), {}),
        "bounds": (trained, {}),
        "enumeration": (cs.load_model(Path(__file__).parent.parent / "examples/ring.pt"), {"max_length": 5}),
    }


@pytest.mark.parametrize("method", ["cascade", "bounds", "enumeration"])
def test_the_checker_rejects_any_change(trained, run, method):
    model, options = certificates(trained)[method]
    model.save("m.pt")
    limit = ["--max-length", options.get("max_length", 8)]
    assert "certified to length" in run("extract", "m.pt", "--certificate", "c.json", *limit)[1]
    code, out, _ = run("check", "m.pt", "c.json")
    assert code == 0 and out.startswith("accepted") and json.loads(Path("c.json").read_text())["method"] == method

    def rejected(change, weights=model):
        change(certificate := json.loads(Path("c.json").read_text()))
        return not cs.check(weights, certificate | {"model_hash": weights._hash}).ok

    assert not rejected(lambda c: None)
    assert rejected(lambda c: c["automaton"]["delta"][1].__setitem__(0, 1 - min(c["automaton"]["delta"][1][0], 1)))
    assert rejected(lambda c: c["automaton"]["labels"].__setitem__(1, c["automaton"]["labels"][0]))
    assert rejected(lambda c: c["margins"].__setitem__(3, c["margins"][3] * 1.5))
    assert rejected(lambda c: c.update(length=c["length"] + 1))
    assert method != "bounds" or rejected(lambda c: c["cases"].pop())
    name = next(name for name, w in arrays(model).items() if name.endswith("W_V") and w.any())
    changed = cs.Transformer.from_weights(model.config, arrays(model) | {name: 0 * arrays(model)[name]})
    assert rejected(lambda c: None, changed)
    changed.save("other.pt")
    assert run("check", "other.pt", "c.json")[:2] == (1, "rejected: it was made for other weights\n")


def test_a_damaged_certificate_is_bad_input(refused):
    Path("c.json").write_text('{"format": "cachestate-certificate", "version": 1}')
    assert "damaged" in refused("check", Path(__file__).parent / "data/model-v1.pt", "c.json")


def test_a_certificate_of_format_version_1_still_checks():
    data = Path(__file__).parent / "data"
    assert cs.check(data / "model-v1.pt", data / "certificate-v1.json").ok


def test_a_near_tie_is_not_certified():
    w = arrays(model := untrained(0, 4, outputs="uv"))
    w["unembed.W_U"][:, 1], w["unembed.b_U"][1] = w["unembed.W_U"][:, 0], w["unembed.b_U"][0] + 1e-9
    assert cs.extract(cs.Transformer.from_weights(model.config, w), certify=True).certified_length == -1


def test_witness_search_finds_a_lone_wrong_word():
    w = arrays(model := untrained(4, 12, outputs="uv"))
    logits = model._network(torch.tensor([[0, *word] for word in words_up_to([1, 2], 12, 12)]))
    w["unembed.b_U"][0] -= (logits[..., 0] - logits[..., 1]).unique()[:2].mean().item()
    model = cs.Transformer.from_weights(model.config, w)
    wrong = [word for word, label in plain_labels(model, 12).items() if label == "v"]
    task, always_u = read_task(model, Options()), cs.Automaton("01", [[0, 0]], ["u"])
    assert [find_witness(task, always_u, None, 0, Budget.of(None, 1), np.random.default_rng(0))] == wrong


@needs_shared
@pytest.mark.parametrize(("name", "length"), [("tomita1", 150), ("tomita2", 150), ("D2", 149)])
def test_published_one_block_checkpoints_are_settled(name, length):
    path = SHARED / "models/huang" / name
    result = cs.extract(path, **huang(name), max_length=150, certify=True, memory=0.01, seconds=600)
    assert (
        result.certified_length == result.exact_length == length
        and len(result.counterexample or "." * 151) == length + 1
    )
    assert cs.check(path, result.certificate).ok


@needs_shared
def test_a_wrong_word_of_the_two_block_checkpoint():
    path = SHARED / "models/huang/tomita4"
    result = cs.extract(path, **huang("tomita4"), max_length=150, expect=path / "truth.json", memory=0.005, seconds=600)
    assert result.expect.status == "differs" and len(result.expect.counterexample) <= 64


def test_a_certificate_cannot_change_the_question_unseen():
    model = cs.compile("zoo:parity", max_length=4)
    honest = cs.extract(model, certify=True).certificate
    assert "symbols {'0': 1, '1': 2}, prompt [0]" in cs.check(model, honest).message
    always = {"alphabet": ["0", "1 "], "start": 0, "delta": [[0, 0]], "labels": ["accept"]}
    assert not cs.check(model, honest | {"automaton": always, "symbols": [1, 1]}).ok
    nothing = {"alphabet": ["0", "1"], "start": 0, "delta": [[1, 1], [1, 1]], "labels": [None, "dead"]}
    assert not cs.check(model, honest | {"automaton": nothing, "labels": "support", "method": "enumeration"}).ok


def test_a_huge_key_bias_is_not_proved_for_float32():
    w = arrays(model := cs.compile("zoo:parity", max_length=4))
    w["blocks.0.attn.b_K"] += 1e5
    found = cs.extract(cs.Transformer.from_weights(model.config, w), certify=True)
    assert found.certified_length == 4 and not found.report["certification"]["float32"]["holds"]
