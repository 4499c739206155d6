import itertools
import json
import random
import re

import numpy as np
import pytest
from automata.fa.dfa import DFA
from oracles import one_word_flipped, random_automaton, words_up_to

import cachestate as cs
from cachestate.automata.core import hyper_minimise
from cachestate.automata.layered.behaviour import Behaviour, dag_from_layers
from cachestate.automata.layered.cover import Covers
from cachestate.automata.layered.rows import cluster_rows


def as_automata_lib(machine):
    moves = {state: dict(zip(machine.alphabet, row)) for state, row in enumerate(machine.delta)}
    accepting = {state for state, label in enumerate(machine.labels) if label == "accept"}
    symbols = set(machine.alphabet)
    return DFA(states=set(moves), input_symbols=symbols, transitions=moves, initial_state=0, final_states=accepting)


def behaviour_of(machine, length, empty=True):
    """The full tree of words, labelled one by one."""
    names, symbols = tuple(sorted(set(machine.labels))), len(machine.alphabet)
    first = np.cumsum([0] + [symbols**level for level in range(length + 1)]).tolist()
    targets = [np.arange(first[n + 1], first[n + 2]).reshape(-1, symbols) for n in range(length)]
    letters = [
        np.reshape([names.index(machine.label(w)) for w in words_up_to(machine.alphabet, n, n)], (-1, symbols))
        for n in range(1, length + 1)
    ]
    start = names.index(machine.label("")) if empty else None
    return Behaviour(machine.alphabet, names, dag_from_layers(first, targets, letters, symbols), start)


@pytest.mark.parametrize("seed", range(30))
def test_minimal_agrees_with_automata_lib(seed):
    rng = random.Random(seed)
    machine = random_automaton(rng, rng.randint(1, 30), rng.randint(1, 3))
    theirs = as_automata_lib(machine).minify().to_complete()
    assert as_automata_lib(machine.minimal()) == theirs
    assert machine.minimal().states == len(theirs.states)


def test_counterexample_is_a_shortest_one():
    rng, lengths = random.Random(0), set()
    for _ in range(300):
        one = random_automaton(rng, 6)
        delta = [list(row) for row in one.delta]
        delta[rng.randrange(6)][rng.randrange(2)] = rng.randrange(6)
        other = cs.Automaton(one.alphabet, delta, one.labels)
        first = next((word for word in words_up_to("ab", 10) if one.label(word) != other.label(word)), None)
        found = one.counterexample(other)
        assert (found is None) == (first is None) == one.isomorphic(other)
        if first is not None:
            assert len(found) == len(first) and one.label(found) != other.label(found)
            lengths.add(len(first))
    assert max(lengths) >= 5


def test_isomorphism_ignores_the_order_of_states_and_symbols_but_not_their_names():
    one = cs.Automaton("ab", [[0, 1], [1, 0]], ["x", "y"])
    assert one.isomorphic(cs.Automaton("ba", [[1, 0], [0, 1]], ["y", "x"], 1))
    assert not one.isomorphic(cs.Automaton("ba", [[0, 1], [1, 0]], ["x", "y"]))
    assert not one.isomorphic(cs.Automaton("ac", [[0, 1], [1, 0]], ["x", "y"]))


def test_an_open_empty_word_is_kept_and_not_compared():
    mealy = cs.Automaton("a", [[1], [2], [1]], [None, "odd", "even"])
    assert mealy.minimal().states == 3
    assert mealy.isomorphic(cs.Automaton("a", [[1], [0]], ["even", "odd"]))


@pytest.mark.parametrize("empty", [True, False])
def test_covers_are_smallest_and_know_when_they_are_unique(empty):
    """Against every automaton of up to three states."""
    small = {
        cs.Automaton("ab", [moves[2 * s : 2 * s + 2] for s in range(n)], labels).minimal()
        for n in (1, 2, 3)
        for moves in itertools.product(range(n), repeat=2 * n)
        for labels in itertools.product(["accept", "reject"], repeat=n)
    }
    words = words_up_to("ab", 4, 0 if empty else 1)
    rows = {machine: [machine.label(word) for word in words] for machine in small}
    rng, verdicts = random.Random(1), set()
    for machine in rng.sample(sorted((m for m in small if m.states > 1), key=repr), 60):
        covers = Covers(behaviour_of(machine, 4, empty))
        for length in range(5):
            count = sum(len(word) <= length for word in words)
            fitting = [other for other in small if rows[other][:count] == rows[machine][:count]]
            best = [other for other in fitting if other.states == min(m.states for m in fitting)]
            cover = covers.at(length)
            assert cover.automaton in best and covers.growth[length] == cover.automaton.states
            assert cover.unique == (len(best) == 1)
            verdicts.add(cover.unique)
    assert verdicts == {True, False}


def test_comparison_counts_every_word():
    rng = random.Random(2)
    for _ in range(20):
        one, other = random_automaton(rng, 5), random_automaton(rng, 4)
        found = behaviour_of(one, 6).compare(other)
        wrong = [word for word in words_up_to("ab", 6) if one.label(word) != other.label(word)]
        assert found.counterexample == next(iter(wrong), None)
        assert found.shares == pytest.approx([1 - sum(len(w) == n for w in wrong) / 2**n for n in range(7)])


def test_healing_removes_a_lone_word():
    machine = cs.load_automaton("zoo:tomita5")
    assert hyper_minimise(one_word_flipped(machine, "011").minimal()) == machine


def test_close_rows_are_never_parted_and_far_rows_never_joined():
    rng = np.random.default_rng(0)
    centres = np.unique(rng.integers(-50, 50, (2000, 5)), axis=0) * 4.0  # on the borders of cells
    truth = rng.integers(len(centres), size=20_000)
    (number, first), widest = cluster_rows(centres[truth] + rng.uniform(-0.45, 0.45, (20_000, 5)), 1.0)
    assert (truth[first][number] == truth).all() and len(first) == len(set(truth)) and 0.5 < widest <= 0.9


TOMITA = {
    1: lambda w: "0" not in w,
    2: lambda w: w == "10" * (len(w) // 2),
    3: lambda w: not re.search(r"(^|0)1(11)*(0(00)*|0.*10(00)*)(1|$)", w),
    4: lambda w: "000" not in w,
    5: lambda w: w.count("0") % 2 == w.count("1") % 2 == 0,
    6: lambda w: (w.count("0") - w.count("1")) % 3 == 0,
    7: lambda w: bool(re.fullmatch("0*1*0*1*", w)),
}


@pytest.mark.parametrize("number", TOMITA)
def test_tomita_languages(number):
    machine = cs.load_automaton(f"zoo:tomita{number}")
    for word in map("".join, words_up_to("01", 9)):
        assert (machine.label(word) == "accept") == TOMITA[number](word), word


def test_the_ring_hides_a_bit():
    ring = cs.load_automaton("zoo:ring")
    assert ring.states == 6 and [ring.label(word) for word in ("", "0", "2", "02", "22", "1")] == list("011022")


def test_from_function_stops_at_its_limit():
    with pytest.raises(cs.LimitError, match="more than 100,000 states"):
        cs.Automaton.from_function(alphabet="a", start=0, step=lambda n, _: n + 1, label=bool)


def test_equal_machines_give_equal_bytes(tmp_path):
    cs.Automaton("ab", [[0, 1], [1, 0]], ["x", "y"]).save(tmp_path / "one.json")
    cs.Automaton("ab", [[0, 1], [1, 0]], ["y", "x"], 1).save(tmp_path / "other.json")
    assert (tmp_path / "one.json").read_bytes() == (tmp_path / "other.json").read_bytes()


def test_a_missing_move_in_json_leads_to_a_sink(tmp_path):
    (tmp_path / "a.json").write_text('{"alphabet": [0, 1], "start": "0", "delta": [[null, 0.0]], "labels": [true]}')
    assert cs.load_automaton(tmp_path / "a.json") == cs.load_automaton("zoo:tomita1")


GOOD = {"alphabet": ["a"], "start": 0, "delta": [[0]], "labels": ["x"]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"delta": [[1]]}, 'state 0 moves on "a" to 1'),
        ({"delta": [[0, 0]]}, "2 moves for 1 symbols"),
        ({"delta": 3}, '"delta" must hold'),
        ({"start": "q"}, "start state"),
        ({"labels": []}, "0 labels for 1 states"),
        ({"alphabet": ["a", "a"]}, "twice"),
        ({"version": 9}, "version 9"),
        ({"emissions": {"x": [0.5]}}, "sum to 1"),
    ],
)
def test_bad_json_names_the_cause(tmp_path, change, message):
    (tmp_path / "a.json").write_text(json.dumps(GOOD | change))
    with pytest.raises(cs.Error, match=message):
        cs.load_automaton(tmp_path / "a.json")
