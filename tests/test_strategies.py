import itertools
import random

import numpy as np
import pytest
import torch
from makers import back, parity_program
from oracles import plain_labels, words_up_to
from tracr.compiler import compiling, lib
from tracr.rasp import rasp

import cachestate as cs
from cachestate.automata.processes.zoo import PROCESSES
from cachestate.automata.worlds.games import GAMES
from cachestate.automata.zoo import FAMILIES
from cachestate.compiler.plan import plan_automaton

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")


@pytest.mark.parametrize("name", FAMILIES)
def test_the_zoo_comes_back_whole(name):
    found = cs.verify(f"zoo:{name}", max_length=24 if name in ("s5", "a5") else 14)
    assert found.ok and found.source.isomorphic and found.result.unique


def test_the_zoo_holds_what_it_says(run):
    sizes = {"s3": 6, "s4": 24, "s5": 120, "a4": 12, "a5": 60, "quaternion": 8, "dihedral:5": 10, "dyck:3": 5}
    sizes |= {"flip-flop": 2, "even_pairs": 5, "gridworld:9": 9, "abab": 5, "random:30:3:1": 30, "cyclic:7": 7}
    assert {name: cs.load_automaton(f"zoo:{name}").states for name in sizes} == sizes
    sums, rng = cs.load_automaton("zoo:modular_arithmetic"), random.Random(0)
    for text in ("".join(rng.choice(["01234", "+-*"][n % 2]) for n in range(9)) for _ in range(50)):
        assert sums.label(text) == str(eval(text) % 5)
    assert run("zoo")[1].count("zoo:") == len(FAMILIES) + len(PROCESSES) + len(GAMES)


@pytest.mark.parametrize("strategy", ["layered", "scan", "relay", "window"])
@pytest.mark.parametrize("name", ["ring", "tomita7", "flip_flop", "s3"])
def test_each_strategy_against_a_plain_forward_pass(name, strategy):
    machine = cs.load_automaton(f"zoo:{name}")
    model = cs.compile(machine, max_length=6, strategy=strategy)
    assert all(label == machine.label(word) for word, label in plain_labels(model, 6).items())


def random_chain(seed):
    """Counters with resets, each driven by the symbol and those before it; states and symbols permuted."""
    rng = random.Random(seed)
    sizes, symbols = [rng.randint(2, 4) for _ in range(rng.randint(2, 3))], rng.sample("abc", 3)
    states = list(itertools.product(*map(range, sizes)))
    acts = {
        (s[:n], a): (rng.random() < 0.3, rng.randrange(sizes[n]))
        for s in states
        for n in range(len(sizes))
        for a in symbols
    }
    rng.shuffle(states)

    def step(state, symbol):
        moves = [acts[state[:n], symbol] for n in range(len(sizes))]
        return tuple((amount + (0 if reset else old)) % size for (reset, amount), old, size in zip(moves, state, sizes))

    delta = [[states.index(step(state, symbol)) for symbol in symbols] for state in states]
    return cs.Automaton(symbols, delta, [str(state if seed % 2 else state[-1]) for state in states])


@pytest.mark.parametrize("seed", range(40))
def test_layered_finds_hidden_chains_at_a_constant_depth(seed):
    machine = random_chain(seed)
    assert len({len(plan_automaton(machine, n, "layered").layout.stages) for n in (8, 64)}) == 1
    assert seed > 12 or cs.verify(machine, max_length=12, strategy="layered").ok


@pytest.mark.parametrize(
    ("name", "strategy", "why"), [("a5", "layered", "not a cascade product"), ("ring", "count", "order of")]
)
def test_a_strategy_refuses_what_is_outside_its_class(refused, name, strategy, why):
    line = refused("compile", f"zoo:{name}", "--strategy", strategy, "--out", "m.pt")
    assert f"the {strategy} strategy" in line and why in line


def test_compile_says_what_it_chose_and_why(run):
    out = run("compile", "zoo:a5", "--out", "m.pt", "--max-length", 16)[1]
    assert (
        "strategy: relay" in out and "60 elements, with groups of order 60 (not solvable)" in out and "weights" in out
    )
    assert "aperiodic" in run("compile", "zoo:tomita4", "--out", "m.pt")[1]


def test_a_mealy_machine_compiles():
    mealy = cs.Automaton("ab", [[1, 2], [2, 1], [1, 1]], [None, "x", "y"])
    assert all(cs.verify(mealy, max_length=8, strategy=s).source.isomorphic for s in ("layered", "scan", "relay"))


def test_a_regex_takes_the_alphabet_of_the_model():
    assert cs.extract(cs.compile("zoo:tomita1", max_length=6), expect="regex:1*").expect.ok


STOCK = {
    "causal": (parity_program(), "01", True, "cascade"),
    "looks back": (rasp.SequenceMap(lambda a, b: a + b, back(rasp.tokens, 0), rasp.indices), [1, 2], False, "cascade"),
    "frac_prevs": (lib.make_frac_prevs(rasp.numerical(rasp.tokens == "x")), "wx", False, "cascade"),
    "reverse": (lib.make_reverse(rasp.tokens), [1, 2], False, "tree"),
}


@pytest.mark.parametrize("name", STOCK)
def test_live_tracr_models_agree_with_their_own_jax_forward_pass(name):
    program, alphabet, causal, engine = STOCK[name]
    live = compiling.compile_rasp_to_model(program, set(alphabet), 4, causal=causal, compiler_bos="BOS")
    model = cs.load_model(live)
    result = cs.extract(model, fit="exact")
    assert (result.engine, result.exact_length) == (engine, 4)
    assert result.report["model"]["kind"] == "Tracr" and result.report["model"]["conversion_error"] < 1e-4
    for word in words_up_to(alphabet, 4, 3):
        theirs = live.apply(["BOS", *word])
        assert np.allclose(
            model._network.run(model._tokens(word, 0, model._prompt))[0], theirs.transformer_output, atol=1e-4
        )
        label, value = result.automaton.label(word), theirs.decoded[-1]
        assert float(label) == pytest.approx(value, abs=1e-5) if not causal else label == ["reject", "accept"][value]


def test_a_model_that_looks_ahead_says_what_is_possible():
    live = compiling.compile_rasp_to_model(lib.make_length(), {1, 2}, 3)
    with pytest.warns(cs.Notice, match="no key-value cache"):
        assert cs.extract(live, fit="exact").automaton.label([1, 2]) == "2"


def test_export_to_transformer_lens():
    model = cs.compile("zoo:ring", max_length=12)
    logits = model.to_hooked_transformer()(torch.tensor([[0, 1, 3, 2, 1, 1, 3]]))[0]
    assert torch.allclose(logits.double(), model.logits("021002"), atol=1e-4)
