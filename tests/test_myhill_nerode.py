"""The Myhill-Nerode scores, against models with known scores and a plain computation of the definitions."""

import logging
from collections import Counter
from functools import cache

import numpy as np
import pytest
from worlds import forgetful, grid, half_line, language_model, moves_after, plain_scores

import cachestate as cs
from cachestate.automata.worlds.rules import rules_of
from cachestate.models.transformer import network_of
from cachestate.verification.intervals import mean_interval
from cachestate.verification.myhill_nerode.pairs import pair_source
from cachestate.verification.schedule import Schedule

ONLY_SCORES = Schedule().without("sampling", "exhaustive", "bounds", "search")
WORLDS = [grid(), half_line(), *(cs.load_world(f"zoo:{name}") for name in ("tictactoe", "connect4", "othello"))]


def scores(model, world, **options):
    return cs.evaluate(model, world, myhill_nerode=True, lengths=[1], schedule=ONLY_SCORES, **options).myhill_nerode


def accepts(model, vocab, prefix, suffix):
    tokens = prefix + suffix
    probabilities = model.logits(tokens).softmax(-1)[-len(suffix) - 1 : -1]
    return all(row[vocab.index(symbol)] > 0.01 for row, symbol in zip(probabilities, suffix))


@pytest.mark.parametrize("world", WORLDS)
def test_the_world_itself_and_a_model_that_accepts_everything(world):
    positions = 12 if len(world.alphabet) == 7 else 8  # a game of Connect-4 has no illegal move before its seventh
    itself = scores(language_model(world.alphabet, moves_after(world), positions), world, pairs=10)
    assert [(score.value, score.pairs, score.witness) for score in itself.values()] == [(1, 10, None)] * 3
    anything = scores(language_model(world.alphabet, lambda word: world.alphabet, positions), world, pairs=10)
    assert [score.value for score in anything.values()] == [1, 1, 0]
    witness = anything["distinction_recall"].witness
    assert world.state_of(witness.first + witness.suffix) is not None
    assert world.state_of(witness.second + witness.suffix) is None and witness.legal == (True, False)


@pytest.mark.parametrize("world", [grid(), half_line()])
def test_a_dependence_on_the_path_lowers_compression_and_the_witness_shows_it(world):
    moves, (a, b, *_) = moves_after(world), world.alphabet

    def allowed(word):  # never the second symbol after the first, in a word that ends so
        return [a] if word[-2:] == (a, b) and a in moves(word) else moves(word)

    model = language_model(world.alphabet, allowed)
    score, vocab = scores(model, world)["compression"], [*world.alphabet, "<eos>", "<bos>"]
    first, second, suffix = score.witness.first, score.witness.second, score.witness.suffix
    assert score.high < 0.95 and first != second and len(first) == len(second)
    assert world.state_of(first) == world.state_of(second) and score.witness.states == (str(world.state_of(first)),) * 2
    assert accepts(model, vocab, first, suffix) and not accepts(model, vocab, second, suffix)


def test_the_scores_match_the_definitions_and_their_intervals_cover_them():
    world = grid()
    model, truth = language_model("NSEW", forgetful(world), 6), plain_scores(world, forgetful(world), 5)
    assert all(0.1 < value < 0.95 for value in truth.values())
    for name, score in scores(model, world, pairs=3000).items():
        assert abs(score.value - truth[name]) < score.high - score.low < 0.04
    runs = [scores(model, world, pairs=40, seed=seed) for seed in range(40)]
    assert (
        0.88 < np.mean([run[name].low <= value <= run[name].high for run in runs for name, value in truth.items()]) < 1
    )


@pytest.mark.parametrize("shape", [(0.2, 0.2), (3, 0.3), (5, 5)])
def test_the_interval_of_a_mean_covers_about_95_per_cent(shape):
    samples, mean = np.random.default_rng(0).beta(*shape, (1000, 100)), shape[0] / sum(shape)
    assert 0.93 < np.mean([low <= mean <= high for low, high in map(mean_interval, samples)]) < 0.99


@cache
def trained():
    return cs.train(grid(), max_length=7, width=16, steps=35)


def test_a_cache_gives_the_scores_of_whole_passes_and_plain_passes_confirm_each_witness():
    model, vocab = trained(), trained().config["outputs"]
    as_function = cs.load_model(lambda ids: network_of(model)(ids), vocab=["<bos>", *vocab], outputs=vocab, positions=8)
    with_cache, without = scores(model, grid()), scores(as_function, grid())
    assert any(score.witness for score in with_cache.values())
    for name, score in with_cache.items():
        assert score.value == pytest.approx(without[name].value, abs=0.03)
        assert (score.witness is None) == (score.value == 1)
        if score.witness is None:
            continue
        first, second = (
            accepts(model, vocab, word, score.witness.suffix) for word in (score.witness.first, score.witness.second)
        )
        assert (first and not second) == (name != "distinction_recall")


def test_little_memory_changes_no_recall():
    roomy, tight = (scores(trained(), grid(), memory=memory, pairs=30) for memory in (4, 1e-4))
    assert roomy["distinction_recall"].value == tight["distinction_recall"].value
    assert tight["compression"].low < roomy["compression"].high and roomy["compression"].low < tight["compression"].high


@pytest.mark.parametrize("limit", [4, None])
def test_a_world_with_no_two_prefixes_of_one_state_gets_no_compression(limit):
    tree = cs.World("ab", "", lambda word, move: word + move if len(word) != limit else None)
    with pytest.warns(cs.Notice, match="has no value"):
        score = scores(language_model("ab", moves_after(tree)), tree)["compression"]
    assert (score.value, score.pairs) == (None, 0) and "lead to one state" in score.reason


def test_states_are_drawn_evenly_and_distant_merges_are_found():
    rng, rules = np.random.default_rng(0), rules_of(grid())
    counts = Counter(rules.name_after(pair[0]) for pair in pair_source(rules, 6).draw(1800, True, rng))
    assert len(counts) == 9 and min(counts.values()) > 150

    # Words meet only at their eighth symbol.
    def step(state, move):
        length, kept = state
        return length + 1, (
            kept + move if length < 7 else str(kept.count("a") * kept.count("ab") % 2) if length == 7 else kept
        )

    rules = rules_of(cs.World("ab", (0, ""), step))
    pairs = pair_source(rules, 10).draw(20, True, rng)
    assert len(pairs) == 20 and all(rules.name_after(a) == rules.name_after(b) and (a != b).any() for a, b in pairs)


def test_workers_give_the_same_evaluation(recwarn):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.CRITICAL}
    options = {"myhill_nerode": True, "pairs": 20, "samples": 100, "schedule": ONLY_SCORES}
    world, model = half_line(), cs.train(half_line(), max_length=9, width=8, steps=20)
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **local) as cluster:
        shared = cs.evaluate(model, world, scheduler=cluster.scheduler_address, **options)
    alone = cs.evaluate(model, world, **options)
    assert (shared.accuracy, shared.myhill_nerode) == (alone.accuracy, alone.myhill_nerode)
    assert not [warning for warning in recwarn if "in this process" in str(warning.message)]
