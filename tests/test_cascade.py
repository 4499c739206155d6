import random

import numpy as np
import pytest
from makers import disguised, needle_program, untrained
from oracles import arrays, needs_shared, one_word_flipped, plain_labels, sketch, words_up_to

import cachestate as cs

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


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", ["ring", "tomita3", "tomita5"])
def test_rotating_shuffling_and_busy_parts_change_nothing(run, tmp_path, name, dtype):
    model = cs.compile(f"zoo:{name}", max_length=20)
    model.save("plain.pt")
    disguised(model, 1, dtype).save("hidden.pt")
    outs = [run("extract", f"{file}.pt", "--out", f"{file}.dot")[1] for file in ("plain", "hidden")]
    assert outs[0] == outs[1] and "exact to length 20 (cascade" in outs[1]
    assert (tmp_path / "plain.dot").read_bytes() == (tmp_path / "hidden.dot").read_bytes()


def test_the_one_wrong_word_in_2_to_the_64(run):
    cs.compile(needle_program(NEEDLE), alphabet="01", max_length=64).save("needle.pt")
    code, out, _ = run("extract", "needle.pt", "--expect", "zoo:parity")
    assert code == 1 and f"differs from zoo:parity on {NEEDLE} " in out
    result = cs.extract("needle.pt", fit="core")
    assert (result.states, result.exact_length, result.counterexample) == (2, 39, tuple(NEEDLE))
    assert [(row.length, row.share, row.samples) for row in result.agreement if row.share < 1] == [
        (40, 1 - 2**-40, None)
    ]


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
    assert code == 3 and "range is too short" in out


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
