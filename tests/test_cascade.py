import random

import numpy as np
import pytest
import torch
from makers import amplifier, backend_for, disguised, needle_program, untrained
from oracles import arrays, needs_shared, one_word_flipped, plain_labels, plain_logits, sketch, words_up_to

import cachestate as cs
from cachestate.extractor.cascade.merging import LooksAhead
from cachestate.extractor.cascade.passes import PreparedModel, run_pass
from cachestate.extractor.cascade.radii import FLOAT32, Radii
from cachestate.models.network import Network
from cachestate.util.budget import Budget
from cachestate.util.thread_pools import evaluating
from cachestate.verification.schedule import Schedule

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")
NEEDLE = "".join(random.Random(7).choices("01", k=40))
BITS = cs.Automaton("01", [[0, 1], [1, 0]], ["0", "1"])


def foreign(program, alphabet, length, sharp=True):
    """Compiled by Tracr's own compiler, not by ours."""
    weights, outputs, _ = sketch("programs").build(program, alphabet, length, sharp)
    return cs.Transformer.from_weights(
        {"vocab": ["<bos>", *alphabet], "outputs": outputs, "empty_word": False}, weights
    )


@needs_shared
@pytest.mark.parametrize("name", ["parity", "ring", "scan", "relay"])
def test_models_from_tracrs_own_compiler(name):
    programs, tomita = sketch("programs"), cs.load_automaton("zoo:tomita4")
    truth = {"parity": BITS, "ring": cs.load_automaton("zoo:ring")}.get(name, tomita)
    model = foreign(*getattr(programs, name)(*([tomita.delta, tomita.labels, 9] if truth is tomita else [])), 9)
    result = cs.extract(model)
    assert (result.engine, result.exact_length, result.unique) == ("cascade", 9, True)
    assert result.automaton == truth == cs.extract(disguised(model, 0)).automaton


@needs_shared
@pytest.mark.parametrize(("name", "length", "size"), [("parity", 16, 10), ("ring", 12, 8)])
def test_stock_tracr_is_caught_on_its_shortest_wrong_word(run, name, length, size):
    model, truth = foreign(*getattr(sketch("programs"), name)(), length, sharp=False), BITS
    truth = truth if name == "parity" else cs.load_automaton("zoo:ring")
    model.save("stock.pt")
    truth.save("truth.json")
    wrong = min(
        (w for w, label in plain_labels(model, size).items() if label != truth.label(w)), key=lambda w: (len(w), w)
    )
    code, out, _ = run("extract", "stock.pt", "--expect", "truth.json")
    assert code == 1 and len(wrong) == size and f"on {''.join(wrong)} ({size} symbols" in out


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("ring", np.float64),
        ("tomita3", np.float64),
        ("tomita5", np.float64),
        ("tomita5", np.float32),
        ("flip_flop", np.float32),
    ],
)
def test_rotating_shuffling_and_busy_parts_change_nothing(run, tmp_path, name, dtype):
    model = cs.compile(f"zoo:{name}", max_length=20)
    model.save("plain.pt")
    disguised(model, 1, dtype).save("hidden.pt")
    outs = [run("extract", f"{file}.pt", "--out", f"{file}.dot")[1] for file in ("plain", "hidden")]
    assert outs[0] == outs[1]
    assert "on every word of up to 20 symbols (proved from the weights, by merging equal key-value caches" in outs[1]
    assert (tmp_path / "plain.dot").read_bytes() == (tmp_path / "hidden.dot").read_bytes()


@pytest.mark.parametrize("name", ["ring", "tomita3"])
def test_merges_that_cannot_be_bounded_only_propose(name):
    """Rounding a deep rotated model to float32 leaves real noise of up to 0.4, which no bound gets under the margin."""
    truth = cs.load_automaton(f"zoo:{name}")
    model = disguised(cs.compile(truth, max_length=20), 1, np.float32)
    result = cs.extract(model, expect=truth, memory=0.02, schedule=Schedule(seconds=2, expect_seconds=2))
    report = result.report
    assert result.automaton == truth and (report["proposed_length"], result.expect.status) == (20, "unsettled")
    assert result.exact_length == report["covered_length"] < 20


@pytest.mark.parametrize("certify", [False, True])
@pytest.mark.parametrize(("step", "blocks"), [(1e-12, 3), (1e-9, 1), (1e-30, 5), (1e-200, 2)])
def test_no_amplified_difference_is_lost(step, blocks, certify):
    model = amplifier(12, step, blocks, ones=0.88)  # first on eight ones, of nine positions
    result = cs.extract(model, expect=cs.Automaton("01", [[0, 0]], ["u"]), certify=certify)
    assert (result.expect.exact_length, result.expect.counterexample) == (7, ("1",) * 8)
    assert result.exact_length == 12 or result.counterexample is not None
    for word in words_up_to("01", result.exact_length):
        assert result.automaton.label(word) == "uv"[word.count("1") / (len(word) + 1) > 0.88]


@pytest.mark.parametrize("name", ["embed.W_E", "blocks.0.attn.W_V", "blocks.0.mlp.W_in", "blocks.0.mlp.W_out"])
@pytest.mark.parametrize("factor", [1e-155, 1e100, 1e155, 1e200])
def test_weights_of_any_size_give_the_right_automaton_or_an_error(name, factor):
    w = arrays(model := untrained(2, 5, blocks=1))
    w[name] *= factor
    model = cs.Transformer.from_weights(model.config, w)
    with np.errstate(all="ignore"):
        logits = plain_logits(w, [(0, *word) for word in words_up_to([1, 2], 5, 5)])
    if not np.isfinite(logits).all():
        with pytest.raises(cs.Error, match="NaN or infinite"):
            cs.extract(model, fit="exact")
        return
    result = cs.extract(model, fit="exact")
    assert result.exact_length == 5
    assert all(result.automaton.label(word) == label for word, label in plain_labels(model, 5).items())


def noisy_models():
    """Compiled ones with a little noise or much, in a few weights or in all; and small random ones of each shape."""
    bases = [cs.compile(f"zoo:{name}", max_length=5) for name in ("parity", "flip_flop", "tomita4")]
    for seed in range(90):
        rng, base = np.random.default_rng(seed), bases[seed % 3]
        size, share = (10.0 ** rng.uniform(-6, -1), 0.05) if seed % 2 else (10.0 ** rng.uniform(-10, -7), 1)
        noisy = {
            n: w + size * rng.standard_normal(w.shape) * (rng.random(w.shape) < share) for n, w in arrays(base).items()
        }
        yield cs.Transformer.from_weights(base.config, noisy), 10.0 ** rng.uniform(-1, 2.5)
    for seed in range(60):
        config = [{}, {"prompt": [0, 1]}, {"prompt": []}, {"attention_dir": "bidirectional"}][seed % 4]
        yield (
            untrained(seed, 6, blocks=1 + seed % 3 // 2, scale=[0.02, 0.1, 0.5][seed % 3], **config),
            10.0 ** (seed % 5 - 2),
        )


@pytest.mark.parametrize("unit", [0.0, FLOAT32], ids=["float64", "float32"])
def test_the_radius_covers_merges_that_are_far_too_wide(unit):
    """Whatever was merged, every word's margin and label are as the bound says. In float32 too, for that bound."""
    proved = failed = 0
    for model, tolerance in noisy_models():
        backend = backend_for(model, max_length=5)
        prepared, radii = PreparedModel.of(backend), Radii(backend.network.tokens.shape[1], 5, unit)
        try:
            with evaluating():
                for outcome in run_pass(prepared, 5, tolerance, Budget()):
                    radii.update(outcome)
        except LooksAhead:
            continue
        error, kept = radii.logit_error(outcome), outcome.output(outcome.merge.kept.values)
        bound = radii.margin_bound(outcome, backend.task.readout)
        proved, failed = proved + (bound > 0), failed + (bound <= 0)
        network = Network.from_weights(backend.network.config, model.weights, torch.float32 if unit else torch.float64)
        for length in range(1, 6) if np.isfinite(error) else ():
            words = np.array(words_up_to(range(len(backend.task.tokens.symbols)), length, length))
            logits = network(backend.prompted(words))[:, -1].double().numpy()
            assert np.abs(logits[:, None] - kept).max(2).min(1).max() <= error + 1e-9
            node = np.zeros(len(words), int)
            for symbols in words.T:
                label, node = outcome.dag.letter[node, symbols], outcome.dag.target[node, symbols]
            assert bound <= 0 or (label == logits.argmax(1)).all()
    assert proved >= 25 and failed >= 10


def test_the_one_wrong_word_in_2_to_the_64(run):
    cs.compile(needle_program(NEEDLE), alphabet="01", max_length=64).save("needle.pt")
    code, out, _ = run("extract", "needle.pt", "--expect", "zoo:parity")
    assert code == 1 and out.startswith("the model differs from zoo:parity\n") and f"  wrong:       on {NEEDLE} " in out
    result = cs.extract("needle.pt", fit="core")
    assert (result.states, result.exact_length, result.counterexample) == (2, 39, tuple(NEEDLE))
    assert [(row.length, row.share, row.samples) for row in result.agreement if row.share < 1] == [
        (40, 1 - 2**-40, None)
    ]


@pytest.mark.parametrize("budget", [{}, {"seconds": 1000}])
def test_where_only_a_shorter_range_has_few_classes_the_answer_is_for_that(monkeypatch, budget):
    """The first pass merges everything, and the second has too many summaries for 64 symbols, but not for 32."""
    model = cs.compile(needle_program(NEEDLE[:25]), alphabet="01", max_length=64)
    monkeypatch.setattr("cachestate.extractor.cascade.engine.TOLERANCES", (1e12, 1.0))
    monkeypatch.setattr("cachestate.extractor.cascade.attention.SUMMARIES", 50)
    monkeypatch.setattr("cachestate.extractor.cascade.attention.SUMMARIES_PER_SQUARE", 0)
    result = cs.extract(model, fit="core", **budget)
    assert (result.engine, result.stopped, result.report["covered_length"]) == ("cascade", "tolerance", 32)
    assert (result.states, result.exact_length, result.counterexample) == (2, 24, tuple(NEEDLE[:25]))


def test_a_tiny_difference_that_is_amplified_later_is_not_merged():
    """The symbols differ by 1e-6 in the stream, and two MLPs blow that up."""
    model = untrained(0, length=5, blocks=3, heads=1, width=4, outputs="no")
    w = {name: 0 * values for name, values in arrays(model).items()}
    w["embed.W_E"][2, 0], w["unembed.b_U"][0], w["unembed.W_U"][3, 1] = 1e-6, 0.3, 1
    w["blocks.0.attn.W_V"][0, 0, 0] = w["blocks.0.attn.W_O"][0, 0, 1] = 1
    for block in 1, 2:
        w[f"blocks.{block}.mlp.W_in"][block, 0], w[f"blocks.{block}.mlp.W_out"][0, block + 1] = 1e3, 1
    w["unembed.b_U"][0] = 0.45
    model = cs.Transformer.from_weights(model.config, w)
    result, labels = cs.extract(model), plain_labels(model, 5)
    assert len(set(labels.values())) == 2 and result.engine == "cascade"
    assert all(result.automaton.label(word) == label for word, label in labels.items())


def test_a_head_whose_value_is_only_a_bias_still_counts():
    w = arrays(model := untrained(3, length=4, blocks=1))
    w["blocks.0.attn.W_V"] *= 0
    w["blocks.0.attn.b_V"] *= 40
    model = cs.Transformer.from_weights(model.config, w)
    result = cs.extract(model, engine="cascade")
    assert result.engine == "cascade" and result.cache_classes == [[1] * 5]
    assert all(result.automaton.label(word) == label for word, label in plain_labels(model, 4).items())


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("length", [6, 11])
def test_caches_that_do_not_cluster_get_a_right_answer(seed, length):
    model = untrained(seed, length, blocks=1 + seed % 2, scale=[1, 0.02][seed // 4])
    result = cs.extract(model, engine="cascade", fit="exact")
    assert result.exact_length == length
    assert all(result.automaton.label(word) == label for word, label in plain_labels(model, length).items())


def test_without_a_prompt_the_empty_word_has_no_label():
    model = untrained(1, 4, blocks=1, prompt=[])
    cascade, tree = (cs.extract(model, engine=engine, fit="exact") for engine in ("cascade", "tree"))
    assert (cascade.engine, cascade.exact_length) == ("cascade", 5) and cascade.automaton == tree.automaton


def test_a_changed_weight_that_changes_a_label_fails_verify(run):
    model, truth, rng = cs.compile("zoo:tomita4", max_length=7), cs.load_automaton("zoo:tomita4"), random.Random(0)
    codes = []
    for _ in range(30):
        w = arrays(model)
        name = rng.choice([name for name in w if w[name].any()])
        w[name][tuple(rng.choice(np.argwhere(w[name]).tolist()))] *= rng.choice([-1, 0, 0.4, 1.01, 3])
        changed = cs.Transformer.from_weights(model.config, w)
        changed.save("changed.pt")
        labels = plain_labels(changed, 7) | {(): model.config["outputs"][changed.logits("")[0].argmax()]}
        codes.append(run("verify", "zoo:tomita4", "--model", "changed.pt")[0])
        assert codes[-1] == any(label != truth.label(word) for word, label in labels.items())
    assert 5 <= sum(codes) <= 25


def counter(modulus):
    return cs.Automaton.from_function(
        alphabet="01", start=0, step=lambda n, a: (n + int(a)) % modulus, label=lambda n: n == 0
    )


TEN_ONES = cs.Automaton.from_function(
    alphabet="01", start=0, step=lambda n, a: n if n == 10 else (n + 1) * int(a), label=lambda n: n == 10
)


@pytest.mark.parametrize("machine", [TEN_ONES, counter(12)], ids=["ten ones", "modulo 12"])
def test_a_difference_that_recurs_earns_its_states(machine):
    result = cs.extract(cs.compile(machine, max_length=32), fit="core")
    assert result.automaton == machine.minimal() and result.fits and result.counterexample is None


@pytest.mark.parametrize(("name", "word"), [("parity", "101"), ("parity", "1"), ("tomita5", "01"), ("tomita4", "110")])
def test_a_lone_word_stays_an_exception(name, word):
    truth = cs.load_automaton(f"zoo:{name}")
    result = cs.extract(cs.compile(one_word_flipped(truth, word), max_length=20), fit="core")
    assert (result.automaton, result.counterexample, result.exact_length) == (truth, tuple(word), len(word) - 1)


def test_a_range_too_short_for_the_expected_states_is_unsettled(run):
    counter(40).save("forty.json")
    run("compile", "forty.json", "--out", "forty.pt")
    code, out, _ = run("extract", "forty.pt", "--expect", "forty.json")
    assert code == 3 and "still open:  some states take 39 symbols to reach, and words had at most 32" in out


@pytest.mark.parametrize("budget", [{"memory": 0.002, "seconds": 6}, {"seconds": 0}])
def test_out_of_budget_the_answer_holds_for_the_length_reached(budget):
    ring = cs.load_automaton("zoo:ring")
    result = cs.extract(cs.compile(ring, max_length=64, strategy="scan"), engine="cascade", expect=ring, **budget)
    assert result.stopped == next(iter(budget)) and 0 < result.exact_length < 64
    assert result.expect.status == "unsettled" and all(row.samples for row in result.agreement)
    assert all(
        result.automaton.label(word) == ring.label(word) for word in words_up_to("012", min(result.exact_length, 6))
    )


def test_the_result_names_words_for_states():
    result = cs.extract(cs.compile("zoo:ring", max_length=10))
    assert [result.state_of(word) for word in result.access_words] == list(range(6))
    assert result.distinguish(result.state_of("0"), result.state_of("2")) == ("2",)
    assert result.growth[-1] == 6 and all(len(row) == 11 for row in result.cache_classes)
