"""Processes as sources: their files, the zoo's, and their belief machines."""

import json
from pathlib import Path

import numpy as np
import pytest
from aalpy.automata import MarkovChain, McState
from aalpy.utils import load_automaton_from_file, save_automaton_to_file
from oracles import SHARED, needs_shared, words_up_to
from processes import next_probabilities, random_markov, random_probabilistic

import cachestate as cs

COIN = {"format": "cachestate-weighted", "version": 1, "alphabet": ["h", "t"], "initial": [1], "final": [1]}
PAUTOMAC = """I: (state)
\t(3) 1.0
F: (state)
\t(5) 0.25
S: (state,symbol)
\t(3,0) 0.4
\t(3,1) 0.6
\t(5,1) 1.0
T: (state,symbol,state)
\t(3,0,3) 0.5
\t(3,0,5) 0.5
\t(3,1,5) 1.0
\t(5,1,3) 1.0
"""


def test_the_zoo_follows_its_rules():
    rrxor, mess3, even, golden = (cs.load_process(f"zoo:{name}") for name in ("rrxor", "mess3", "even", "golden_mean"))

    def in_phase(word, phase):
        return all(word[start : start + 3].count("1") % 2 == 0 for start in range(phase, len(word) - 2, 3))

    for word in map("".join, words_up_to("01", 8)):
        assert (rrxor.probability(word) > 0) == any(in_phase(word, phase) for phase in range(3))
        assert (even.probability(word) > 0) == all(len(run) % 2 == 0 for run in word.split("0")[1:-1])
        assert (golden.probability(word) > 0) == ("11" not in word)
    same, other = 0.9 * 0.85 + 0.1 * 0.075, 0.05 * 0.85 + 0.95 * 0.075
    assert next_probabilities(mess3, "0")[0] == pytest.approx(0.85 * same + 0.15 * other)


@pytest.mark.parametrize(("name", "live"), [("rrxor", 36), ("even", 4), ("golden_mean", 3)])
def test_belief_machines(run, name, live):
    assert run("convert", f"zoo:{name}", "--out", "m.json")[0] == 0
    machine, process = cs.load_automaton("m.json"), cs.load_process(f"zoo:{name}")
    assert machine.states == live + 1
    for word in words_up_to("01", 9):
        if process.probability(word):
            assert machine.emissions[machine.label(word)] == pytest.approx(next_probabilities(process, word))
        else:
            assert machine.label(word) == "dead"


def test_a_belief_machine_compiles_unless_it_has_no_end(run, refused):
    assert run("verify", "zoo:golden_mean", "--max-length", 8)[0] == 0
    assert "--weighted" in refused("convert", "zoo:mess3")
    assert "0.765" in run("convert", "zoo:mess3", "--weighted")[1]


@pytest.mark.parametrize("seed", range(4))
def test_files_keep_every_probability(tmp_path, seed):
    process, automaton = random_markov(seed, 3, 2), random_probabilistic(seed, 5, 3)
    process.save(tmp_path / "w.json")
    assert (cs.load_process(tmp_path / "w.json").matrices == process.matrices).all()
    for name in "a.json", "a.dot":
        automaton.save(tmp_path / name)
        assert cs.load_automaton(tmp_path / name).emissions == automaton.emissions
    assert cs.load_automaton(load_automaton_from_file(tmp_path / "a.dot", "moore")).isomorphic(automaton)
    with pytest.warns(cs.Notice, match="emissions are left out"):
        automaton.save(tmp_path / "a.jff")


def test_the_weighted_file_of_version_1():
    stored = cs.load_process(Path(__file__).parent / "data" / "weighted-v1.json")
    assert np.allclose(stored.matrices, cs.load_process("zoo:even").matrices) and stored.probability("11") == 0.5


def test_a_markov_chain_of_aalpy(tmp_path):
    dry, wet = McState("s0", "dry"), McState("s1", "wet")
    dry.transitions, wet.transitions = [(dry, 0.8), (wet, 0.2)], [(dry, 0.4), (wet, 0.6)]
    save_automaton_to_file(chain := MarkovChain(dry, [dry, wet]), tmp_path / "chain")
    for source in chain, tmp_path / "chain.dot":
        assert cs.load_process(source).probability(["wet", "wet", "dry"]) == pytest.approx(0.2 * 0.6 * 0.4)


@pytest.mark.parametrize("text", [PAUTOMAC, "\ufeff" + PAUTOMAC.replace("\n", " \r\n\r\n").replace(",", ", ")])
def test_a_model_of_pautomac(tmp_path, text):
    (tmp_path / "model.txt").write_text(text, encoding="utf-8", newline="")
    process = cs.load_process(tmp_path / "model.txt")
    assert process.probability(["0", "1", "<eos>"]) == pytest.approx(0.4 * 0.5 * 0.6 * 0.25)


@needs_shared
def test_the_shared_cases():
    assert cs.load_process(SHARED / "cases/aalpy_markov_chain.dot").probability(["rain", "sun"]) == 0.125
    assert cs.load_process(SHARED / "cases/pautomac_model.txt").probability(["0", "<eos>"]) == 0.25


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("m.json", json.dumps(COIN | {"matrices": [[[0.5]], [[0.6]]]}), "sum to 1.1"),
        ("m.json", json.dumps(COIN | {"matrices": [[[1.2]], [[-0.2]]]}), "negative probability"),
        ("m.json", json.dumps(COIN | {"matrices": [[[1.0]]]}), "shape"),
        ("m.json", json.dumps(COIN | {"matrices": [[["x"]], [[1]]]}), "numbers"),
        ("m.json", json.dumps(COIN | {"matrices": [[[0.5]], [[0.5]]], "initial": [2]}), "start"),
        ("m.json", json.dumps(COIN), '"matrices" is missing'),
        ("m.txt", PAUTOMAC.replace("0.4", "0.9"), "symbols of state 3 sum to 1.5"),
        ("m.txt", PAUTOMAC.replace("0.25", "-0.25"), "negative"),
        ("m.txt", PAUTOMAC.replace("(5,1,3)", "(5,1)"), "line 13"),
        ("m.dot", "digraph { __start0 -> a; a -> a [label=0.5]; a -> b [label=0.25] }", "state a sum to 0.75"),
    ],
)
def test_bad_processes(refused, name, text, cause):
    Path(name).write_text(text)
    assert cause in refused("convert", name) and cause in refused("train", name, "--out", "m.pt")
