import random
import warnings

import numpy as np
import pytest
import torch
from makers import back, count_of, parity_program, random_program
from oracles import CausalRasp, arrays, plain_labels, plain_logits, random_automaton, words_up_to
from tracr.rasp import rasp

import cachestate as cs
from cachestate.compiler import craft

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")
EVERYTHING = rasp.Select(rasp.tokens, rasp.tokens, rasp.Comparison.TRUE)
SHARE = rasp.numerical(rasp.Aggregate(EVERYTHING, rasp.numerical(rasp.tokens == "1"), default=0))


def check_against_rasp(program, alphabet, length, name=str):
    """The weights, and the automaton from the weights, against Tracr's own evaluator."""
    model = cs.compile(program, alphabet=alphabet, max_length=length)
    labels, result = plain_labels(model, length), cs.extract(model)
    for word in words_up_to(alphabet, length, length):
        for size, value in enumerate(CausalRasp().evaluate(program, list(word)), 1):
            prefix = tuple(map(str, word[:size]))
            assert labels[prefix] == result.automaton.label(prefix) == name(value), prefix
    return result


def dfa(value):
    return "accept" if value else "reject"


def test_random_programs():
    sizes = [check_against_rasp(random_program(seed), [0, 1, 2], 4).states for seed in range(25)]
    assert sum(size >= 3 for size in sizes) >= 20


@pytest.mark.parametrize("seed", range(20))
def test_random_automata(seed):
    rng = random.Random(seed)
    machine = random_automaton(rng, rng.randint(3, 6), rng.randint(2, 3), rng.randint(2, 3))
    length = 9 if len(machine.alphabet) == 2 else 6
    model = cs.compile(machine, max_length=length)
    found = cs.extract(model).automaton
    assert found.label("") == machine.label("")
    for word, label in plain_labels(model, length).items():
        assert found.label(word) == label == machine.label(word)


@pytest.mark.parametrize("length", [16, 64, 128])
def test_parity_is_right_where_stock_tracr_fails(length):
    found = cs.verify(parity_program(), alphabet="01", max_length=length, expect="zoo:parity")
    assert found.ok and found.expect.isomorphic


def test_compiled_weights_hold_in_float32():
    ring, model = cs.load_automaton("zoo:ring"), cs.compile("zoo:ring", max_length=48)
    words = np.random.default_rng(0).choice(3, (100, 48), p=[0.6, 0.2, 0.2])
    single = {name: values.astype(np.float32) for name, values in arrays(model).items()}
    logits = plain_logits(single, np.pad(words + 1, [(0, 0), (1, 0)]))
    assert logits.dtype == np.float32
    assert [model.config["outputs"][top] for top in logits[:, -1].argmax(1)] == [ring.label(word) for word in words]


def test_none_gets_a_value_of_its_own():
    result = check_against_rasp(rasp.Map(str.upper, back(back(rasp.tokens, 1), 1)), "ab", 5)
    assert [result.automaton.label(word) for word in ("a", "ab", "abb")] == ["None", "None", "A"]


def test_majority_needs_fractions_that_tracr_does_not_infer():
    result = check_against_rasp(SHARE > 0.5, "01", 9, dfa)
    assert not result.unique and result.growth[-1] > result.growth[-3]


def test_numerical_outputs():
    assert check_against_rasp(SHARE, "01", 6, lambda x: str(float(x))).automaton.label("101") == str(2 / 3)


def test_linear_maps_of_numbers_with_signs():
    signed = rasp.numerical(rasp.Map(lambda token: {"0": -1, "1": 2}[token], rasp.tokens))
    mean = rasp.numerical(rasp.Aggregate(EVERYTHING, signed, default=0))
    check_against_rasp(rasp.numerical(rasp.LinearSequenceMap(mean, SHARE, 1, -0.5)) < 0.1, "01", 7, dfa)


@pytest.mark.parametrize("join", [lambda a, b: a & b, lambda a, b: a | b, lambda a, b: ~(a & b)])
def test_joined_selectors(join):
    same = rasp.Select(rasp.tokens, rasp.tokens, rasp.Comparison.EQ)
    near = rasp.Select(rasp.indices, rasp.indices, lambda key, query: query - 2 <= key <= query)
    check_against_rasp(rasp.SelectorWidth(join(same, near)), "ab", 6)


def test_an_aggregate_with_more_values_than_keys():
    values = rasp.SequenceMap(lambda token, index: index + 7 * token, rasp.tokens, rasp.indices)
    found = cs.verify(back(values, 1, 22), alphabet=[0, 1], max_length=16)
    assert found.ok and len(set(found.result.automaton.labels)) == 23


@pytest.mark.parametrize("alphabet", [["BOS", "x"], ["<bos>", "<pad>"], [0, 1, 2]])
def test_any_token_names(alphabet):
    check_against_rasp(count_of(rasp.tokens == alphabet[0]), alphabet, 4)


@pytest.mark.parametrize("program", [rasp.Full(7), rasp.Map(lambda _: 7, rasp.indices)])
def test_a_program_that_ignores_its_input(program):
    assert check_against_rasp(program, "ab", 4).states == 1


def test_looking_ahead_is_said():
    with pytest.warns(cs.Notice, match="can select later positions"):
        check_against_rasp(rasp.length, "ab", 4)
    with warnings.catch_warnings():
        warnings.simplefilter("error", cs.Notice)
        cs.compile(back(rasp.tokens, 1), alphabet="ab", max_length=4)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (rasp.Aggregate(EVERYTHING, rasp.tokens).named("mix"), r"on the word 01, mix_\d+ selects .* different values"),
        (rasp.Map(lambda ones: 1 // (2 - ones), count_of(rasp.tokens == "1")), "on the word 11, .* ZeroDivisionError"),
        (rasp.ConstantSOp([1, 2]).named("fixed"), r"fixed_\d+ is a ConstantSOp"),
        (rasp.SelectorWidth(rasp.Select(back(rasp.tokens, 1), rasp.tokens, rasp.Comparison.EQ)), "key is None"),
        (back(rasp.numerical(rasp.tokens == "1"), 1), "needs default=0"),
        (
            rasp.Aggregate(EVERYTHING, rasp.numerical(rasp.Map(lambda t: 1e-7 * int(t), rasp.tokens)), 0),
            "finely spaced",
        ),
        (EVERYTHING, "must be a RASP sequence expression"),
    ],
)
def test_refusals_name_the_expression(program, message):
    with pytest.raises(cs.Error, match=message):
        cs.compile(program, alphabet="01", max_length=5)


def test_wrong_weights_are_never_returned(monkeypatch):
    monkeypatch.setattr(craft, "WIDTH_COLDNESS", 2.0)
    with pytest.raises(cs.Error, match="the compiled weights are wrong, so they are discarded"):
        cs.compile("zoo:parity", max_length=12)


def test_size_is_estimated_exactly_and_refused_before_tracr_runs(monkeypatch):
    from cachestate.compiler.plan import plan_automaton

    plan = plan_automaton(cs.load_automaton("zoo:ring"), 20, "scan")
    assert plan.layout.size == sum(tensor.numel() for tensor in plan.build().weights.values())
    monkeypatch.delattr(craft, "categorical_mlp")
    with pytest.raises(cs.LimitError, match=r"needs about .* GB at length 400"):
        cs.compile(rasp.SequenceMap(max, count_of(rasp.tokens == "1"), rasp.indices), alphabet="01", max_length=400)


@pytest.mark.parametrize("length", [0, 1, 2])
def test_tiny_ranges(length):
    one_symbol = cs.Automaton("a", [[1], [0]], ["even", "odd"])
    result = cs.extract(cs.compile(one_symbol, max_length=length))
    assert (result.states, result.exact_length, result.unique) == [(1, 0, True), (2, 1, False), (2, 2, True)][length]
    assert cs.verify(rasp.tokens, alphabet="ab", max_length=length).result.exact_length == length


def test_stepping_with_a_cache_equals_the_forward_pass():
    model = cs.compile("zoo:tomita4", max_length=8)
    cache = model.cache("10")
    for size, symbol in enumerate("0010", 3):
        logits, cache = model.step(cache, symbol)
        assert torch.allclose(logits, model.logits("100010")[size], atol=1e-9)
    assert np.allclose(model.logits("100010"), plain_logits(arrays(model), [[0, 2, 1, 1, 1, 2, 1]])[0])
