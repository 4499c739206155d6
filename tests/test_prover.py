"""Proofs by bounds, against forward passes over all short words."""

import itertools
import json
import random
import tracemalloc
from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from forgery import forged
from long_words import random_model
from makers import backend_for, untrained, with_a_planted_flaw
from oracles import is_true, words_up_to

import cachestate as cs
from cachestate.automata.viterbi import Moves
from cachestate.models.block import Affine
from cachestate.pipeline.certification import certificate_data
from cachestate.proof.cells import cells_of, merged
from cachestate.proof.cubes import MAX_CUBES, Cubes
from cachestate.proof.domains.dinkelbach import Reads
from cachestate.proof.domains.scores import Boxes
from cachestate.proof.domains.viterbi import Paths
from cachestate.proof.domains.zonotope import Zonotope
from cachestate.proof.prover import LEVELS, Prover
from cachestate.proof.prover.refinement import Refiner, sample_block_stats
from cachestate.proof.regions import ArrivalSplit, EntrySplit, Forest, LetterSplit
from cachestate.proof.requirements import Requirements
from cachestate.proof.tables import Resolution, Tables
from cachestate.proof.tightening import is_missed_by_some_head, is_out_of_reach, shortfalls
from cachestate.proof.trellis import Trellis
from cachestate.tasks.conditions import conditions_of
from cachestate.util.arrays import ints
from cachestate.util.budget import Budget, OutOfTime
from cachestate.util.lanes import LANES
from cachestate.util.thread_pools import evaluating
from cachestate.verification.bounds_stage import ProvedByBounds
from cachestate.verification.hypothesis import Hypothesis

pytestmark = pytest.mark.filterwarnings("ignore::cachestate.Notice")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def random_moves(seed):
    rng = np.random.default_rng(seed)
    delta = rng.integers(3, size=(4, 2))
    delta[rng.integers(1, 3), rng.integers(2)] = 3
    return Moves(ints(delta), 0, np.array([True, True, True, False]))


def live_rows(task, moves, length):
    """The tokens of each live word of that length."""
    words = ints(words_up_to([0, 1], length, length))
    words = words[moves.live[moves.states_along(words)].all(1)]
    return [(*task.tokens.prompt, *np.take(task.tokens.symbols, word).tolist(), *task.tokens.suffix) for word in words]


def paths_of(trellis, positions):
    """All that have so many edges."""
    edges, paths = trellis.edges, [((), 0)]
    for _ in range(positions):
        paths = [((*path, e), edges.target[e]) for path, end in paths for e in np.flatnonzero(edges.source == end)]
    return [path for path, _ in paths]


@pytest.mark.parametrize("seed", range(12))
def test_a_trellis_has_one_path_for_each_live_word(seed):
    model, options, _, _ = with_a_planted_flaw(seed, 1)
    task, moves = backend_for(model, **options).task, random_moves(seed)
    trellis = Trellis.of(task, moves, 5, window=1 + seed % 3)
    for length in range(1, 6):
        paths = paths_of(trellis, task.encoding.token_count(length))
        whole = [
            path for path in paths if trellis.stage[trellis.edges.target[path[-1]]] // 4 == len(task.tokens.suffix)
        ]
        rows = [tuple(trellis.edges.token[list(path)].tolist()) for path in whole]
        assert sorted(rows) == sorted(live_rows(task, moves, length))


@pytest.mark.parametrize("seed", range(6))
def test_the_best_path_by_loop_by_tensors_and_by_listing(seed):
    model, options, _, _ = with_a_planted_flaw(seed, 1)
    rng, trellis = (
        np.random.default_rng(seed),
        Trellis.of(backend_for(model, **options).task, random_moves(seed), 5, 2),
    )
    copies = rng.choice([1, 1, 1, 3], len(trellis.edges))  # a later block's table has parallel edges
    trellis = trellis.with_edges(trellis.edges[np.arange(len(copies)).repeat(copies)])
    edges, position = trellis.edges, np.array([0, 2, 5, 4, 5])
    stages, allowed = rng.random((5, trellis.stages)) < 0.8, rng.random((5, trellis.positions, 3)) < 0.9
    usable, counts = trellis.usable(position, stages, allowed)
    entries, rows = usable.shape[1], np.flatnonzero(counts)
    weight, boxes, own, along = (
        torch.from_numpy(rng.normal(size=shape))
        for shape in [(2, 5, entries + 1), (2, entries, 2), (2, 5, 2), (len(rows), LANES, 2, 1)]
    )
    jobs = Paths(trellis, np.arange(len(edges)), usable, position, rows)
    reads = Reads(jobs, usable, weight.exp(), weight.exp(), boxes, own, along)
    given = own[..., :1], torch.full((2, len(rows), LANES), 1e-12).double(), torch.ones(len(rows), dtype=bool)
    found = reads.by_loop(*given, True), reads.by_tensors(*given, True)
    assert torch.equal(reads.by_loop(*given, False).largest_sum, found[0].largest_sum)
    for row in range(5):
        paths = [list(path) for path in paths_of(trellis, position[row])]
        paths = [path for path in paths if allowed[row, edges.position[path], edges.letter[path]].all()]
        paths = [path for path in paths if stages[row, trellis.stage[edges.target[path[-1]] if path else 0]]]
        assert counts[row] == len(paths) and set(np.flatnonzero(usable[row])) == set(itertools.chain(*paths))
        for job in np.flatnonzero(rows == row):
            directions = torch.cat([along[job], along[job].abs()], 2).permute(1, 2, 0)
            values = torch.cat([boxes, own[:, row, None]], 1) @ directions
            whole = [[*path, entries] for path in paths]
            best = torch.stack([weight[:, row, None, path].softmax(2) @ values[:, path] for path in whole]).amax(0)[
                :, 0
            ]
            for levels, largest_sum, terms in found:
                assert (best <= levels[:, job]).all() and torch.allclose(levels[:, job], best, atol=0.01)
                highest = torch.stack([terms[job, path].sum(0) for path in paths]).amax(0)
                assert torch.allclose(jobs.highest(terms)[job], highest)
                assert torch.allclose(largest_sum[job], highest + terms[job, -1])
                assert torch.allclose(jobs.by_tensors(terms, terms)[0][job], highest)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("constrained", [False, True])
@pytest.mark.parametrize("seed", range(24))
def test_tables_and_boxes_hold_what_every_word_computes(seed, constrained, device):
    model, options, _, _ = with_a_planted_flaw(seed, 2 + seed % 2)
    backend, moves, length = backend_for(model, **options, device=device), random_moves(seed), 5
    network, positions = backend.network, backend.task.encoding.token_count(length)
    with evaluating():
        usual = sample_block_stats(backend, moves, length)
        resolution = Resolution(length, 1 + seed % 3, seed % 4, constrained=constrained)
        tables = Tables(backend, moves, resolution, [own.frame for own in usual])
        tables.extend(positions, Budget(), Refiner(tables, usual, 0.3, 12))
        paths, streams = np.array(paths_of(tables.trellis, positions)), []
        edges, places = tables.trellis.edges, torch.arange(positions, device=device)
        network.run(tokens := torch.from_numpy(edges.token[paths]).to(device), residuals=streams)
        regions = tables.regions_of(tables.trellis, paths[:, -1], len(network.blocks))
        tables.bounds.propagate(regions)
    written = written_by_heads(network, tokens)
    for number, (block, heads, table, x) in enumerate(zip(network.blocks, tables.heads, tables.tables, streams)):
        _, key, value = block.project(x, places)
        along = (regions.axes[:, number] @ written[:, number, :, None])[..., 0]
        assert not ((along < regions.low[:, number]) | (along > regions.high[:, number])).any()
        assert number or (regions.high - regions.low)[:, 0].isfinite().all()
        if number:
            key, value = (key - heads.frame.origin[:, None]) @ heads.frame.keys, value @ heads.frame.values
            for word, place in itertools.product(range(len(paths)), range(positions)):
                edge, own = paths[word, place], table.trellis.edges
                is_copy = (own.source == edges.source[edge]) & (own.letter == edges.letter[edge])
                base, on_path = tables.base_trellis, np.zeros((1, len(tables.base_trellis.edges)), bool)
                on_path[0, base.matching(tables.trellis, edges[paths[word]])] = True
                is_unmet = table.requirements.letters @ base.letters_on(on_path).ravel() == 0
                are_met = table.requirements.of_entry @ is_unmet == 0
                boxes = table.boxes[np.flatnonzero(is_copy & are_met & table.cubes.reached(base, on_path)[0])]
                in_keys = (key[word, :, place, None] - boxes.key).abs() <= boxes.key_radius
                in_values = (value[word, :, place, None] - boxes.value).abs() <= boxes.value_radius
                assert (in_keys & in_values).all(2).all(0).any()


@pytest.mark.parametrize("counted", [0, 3])
@pytest.mark.parametrize("seed", range(6))
def test_no_splits_of_the_tables_hide_a_word(seed, counted):
    """A certificate may split an edge's words anywhere, also at later positions, and where counts make the cells."""
    backend, rng = backend_for(random_model(seed, "two blocks")), np.random.default_rng(seed)
    moves, length = Moves(np.zeros((1, 2), np.int32), 0, np.ones(1, bool)), 5
    with evaluating():
        frames = [own.frame for own in sample_block_stats(backend, moves, length)]
        tables = Tables(backend, moves, Resolution(length, 1, 2, counted=counted), frames)
        for root in tables.roots[0].tolist():
            splits = [
                LetterSplit(int(rng.integers(tables.trellis.positions)), tuple(np.flatnonzero(rng.random(3) < 0.5)))
                for _ in "abc"
            ]
            tables.forest.add_tree(root, [*splits[:2], None, None, splits[2]])
        tables.extend(tables.trellis.positions, Budget())
        paths, edges = np.array(paths_of(tables.trellis, tables.trellis.positions)), tables.trellis.edges
        regions = tables.regions_of(tables.trellis, paths[:, -1], 2)
        regions.allowed[:] = np.eye(3, dtype=bool)[edges.letter[paths]]  # each region is one word
        assert not tables.bounds.propagate(regions).is_empty.any()
    written = written_by_heads(backend.network, torch.from_numpy(edges.token[paths]))
    along = (regions.axes @ written[..., None])[..., 0]
    assert ((regions.low <= along) & (along <= regions.high)).all()


def random_edge_split(rng, tables, region):
    position, edges = int(rng.integers(region.position[0])), tables.tables[-1].trellis.edges
    if rng.random() < 0.5:
        return EntrySplit(position, tuple(np.flatnonzero(rng.random(np.sum(edges.position == position)) < 0.5)))
    transitions = np.flatnonzero(rng.random(tables.trellis.stages * tables.trellis.letters) < 0.7)
    return ArrivalSplit(int(rng.integers(4)), position, tuple(transitions))


@pytest.mark.parametrize("device", DEVICES)
@evaluating()
def test_no_splits_by_arrival_or_by_entry_hide_a_word(device):
    """Each word is on the paths of some leaf, and inside its boxes. The leaves hold far fewer words than the root."""
    moves, shares = Moves(ints([[1, 2], [3, 2], [1, 3], [3, 3]]), 0, np.ones(4, bool)), []
    for seed in range(12):
        model, options, _, _ = with_a_planted_flaw(seed, 2 + seed % 2)
        backend, rng = backend_for(model, **options, device=device), np.random.default_rng(seed)
        stats, positions = sample_block_stats(backend, moves, 6), backend.task.encoding.token_count(6)
        resolution = Resolution(6, 1 + seed % 2, 3, constrained=seed % 3 == 0)
        tables = Tables(backend, moves, resolution, [own.frame for own in stats])
        tables.extend(positions, Budget(), Refiner(tables, stats, 0.02, 4))
        trellis, paths = tables.base_trellis, np.array(paths_of(tables.base_trellis, positions))
        paths = paths[paths[:, -1] == np.bincount(paths[:, -1]).argmax()]
        forest, blocks = Forest(), len(backend.network.blocks)
        batch = tables.bounds.propagate(tables.regions_of(trellis, paths[:1, -1], blocks, forest.add_roots(1)))
        for _ in range(4):
            for row, node in enumerate(batch.regions.node):
                forest.split(node, random_edge_split(rng, tables, batch.regions[row : row + 1]))
            batch = tables.bounds.propagate(batch.regions.children(forest))
            batch = batch[np.flatnonzero(~batch.is_empty)]
        written = written_by_heads(backend.network, torch.from_numpy(trellis.edges.token[paths]).to(device))
        along = torch.einsum("rbad,wbd->wrba", batch.regions.axes, written)
        is_outside = ((along < batch.regions.low) | (along > batch.regions.high)).flatten(2).any(2).cpu().numpy()
        is_on_paths = batch.attention(0).usable[:, paths[:, :-1]].all(2).T  # [word, leaf]
        assert (is_on_paths & ~is_outside).any(1).all(), seed
        shares.append(is_on_paths.mean())
    assert np.mean(shares) < 0.6, shares


@evaluating()
def test_an_entry_without_a_bound_spoils_only_the_regions_that_use_it():
    backend, moves = backend_for(untrained(0, 6, scale=0.3)), Moves(np.zeros((1, 2), np.int32), 0, np.ones(1, bool))
    tables = Tables(backend, moves, Resolution(6, 1, 0), [own.frame for own in sample_block_stats(backend, moves, 6)])
    tables.extend(3, Budget())
    edges = np.flatnonzero(tables.trellis.edges.position == 3)
    tables.append(1, [tables.entries(edges, Boxes(*[tables.tables[1].boxes.key[:, :2] * torch.nan] * 4))])
    last_edges = np.array([edges[0], edges[-1] + 1])  # the first word ends at that position, and the second passes it
    regions = tables.bounds.propagate(tables.regions_of(tables.trellis, last_edges, 2)).regions
    assert regions.high[0].isfinite().all() and regions.high[1, 1].isnan().all()


@pytest.mark.parametrize("split", [["entries", 0, [0]], ["arrival", 0, 0, [0]]])
def test_the_checker_takes_splits_of_edges_anywhere_but_by_entry_within_a_table(split):
    model = untrained(0, 3, outputs="uv", scale=0.1)
    weights = model.weights | {"unembed.b_U": torch.tensor([100.0, 0])}
    model = cs.Transformer.from_weights(model.config | {"prompt": [], "empty_word": False}, weights)
    for length in 1, 3:  # the tables are empty for words of one token
        backend, always_u = backend_for(model, max_length=length), cs.Automaton("01", [[0, 0]], ["u"])
        with evaluating():
            found = Prover(backend, conditions_of(backend.task, always_u), length).advance(length, Budget())
        proof = ProvedByBounds("bounds", {0: 1.0} | dict.fromkeys(found.margins, 1.0), hints=found.hints)
        certificate = certificate_data(model, backend.task, Hypothesis.of(backend.task, always_u), proof)
        certificate["splits"].append(split)
        round_, tree = certificate["rounds"][0], [len(certificate["splits"]), 0, 0]
        round_["cases"][-1]["tree"] = tree
        assert cs.check(model, certificate).ok
    round_["pieces"][0][-1] = tree
    assert cs.check(model, certificate).ok == (split[0] == "arrival")


def test_the_requirements_of_entries_rule_out_just_the_letters_that_all_at_one_position_forbid():
    rng = np.random.default_rng(0)
    allowed, position, usable = rng.random((12, 4, 3)) < 0.6, np.arange(12) // 3, rng.random((20, 12)) < 0.5
    allowed[..., 0] |= ~allowed.any(2)
    found = Requirements.of(allowed).ruled_out(usable, position, 3)
    for row, is_usable in zip(found, usable):
        groups = [allowed[is_usable & (position == at)] for at in set(position[is_usable])]
        assert (row == np.any([~group.any(0) for group in groups], 0)).all()
    assert found.any() and not found.all()


@pytest.mark.parametrize("most", [1, 4, 3 * MAX_CUBES])
@pytest.mark.parametrize("seed", range(8))
def test_an_entry_is_reached_just_if_a_path_lies_in_one_of_its_cubes(seed, most):
    """Past `MAX_CUBES`, more entries may be reached, but the same ones in whatever order the cubes are given."""
    model, options, _, _ = with_a_planted_flaw(seed, 1)
    rng, trellis = np.random.default_rng(seed), Trellis.of(backend_for(model, **options).task, random_moves(seed), 7)
    edges, positions = trellis.edges, trellis.positions
    edge = np.sort(rng.integers(len(edges), size=150))
    entry = np.arange(len(edge)).repeat(rng.integers(1, most + 1, len(edge)))
    is_free = (rng.random((len(entry), positions)) < 0.5) | (np.arange(positions) < seed % 4)
    allowed = is_free[..., None] | (rng.random((len(entry), positions, 3)) < 0.5)
    ends, may_use = rng.integers(positions + 1, size=8), rng.random((8, len(edges))) < 0.9
    usable, _ = trellis.usable(ends, np.ones((8, trellis.stages), bool), np.ones((8, positions, 3), bool), may_use)

    def reached(order):
        halves = [(first, order[entry[order] // 75 == first // 75]) for first in (0, 75)]
        parts = [Cubes.of(trellis, edge[a : a + 75], entry[own] - a, np.packbits(allowed[own], 1)) for a, own in halves]
        return Cubes.joined(parts).reached(trellis, usable)

    expected, at = np.zeros((len(ends), len(edge)), bool), edges.position[edge[entry]]
    for row, end in enumerate(ends):
        for path in (list(path) for path in paths_of(trellis, end) if may_use[row, list(path)].all()):
            has_letters = allowed[:, np.arange(end), edges.letter[path]] | (np.arange(end) >= at[:, None])
            expected[row, entry[has_letters.all(1) & np.isin(edge[entry], path)]] = True
    found = reached(np.arange(len(entry)))
    assert (found >= expected).all() and (most > MAX_CUBES or (found == expected).all())
    assert (found == reached(rng.permutation(len(entry)))).all() and expected.any() and not found.all()


def last_reads(network, tokens):
    """[block][word, head * d_head] at the last position."""
    streams, places = [], torch.arange(tokens.shape[1], device=tokens.device)
    network.run(tokens, residuals=streams)
    sees = torch.ones(len(places), len(places), dtype=torch.bool, device=tokens.device).tril()
    blocks = zip(network.blocks, streams)
    return [own.attend(*own.project(x, places), own.mask(sees, places, places))[:, -1] for own, x in blocks]


def written_by_heads(network, tokens):
    """[word, block, d_model] at the last position, without the bias."""
    return torch.stack([read @ own.out.weight for own, read in zip(network.blocks, last_reads(network, tokens))], 1)


@pytest.mark.parametrize("device", DEVICES)
def test_constrained_ranges_hold_every_word_in_the_box_and_are_narrower_than_its_own(device):
    asks, shares = 16, []
    for seed in range(10):
        model, options, _, _ = with_a_planted_flaw(seed, 2)
        backend, moves = backend_for(model, **options, device=device), random_moves(seed)
        rng, positions = np.random.default_rng(seed), backend.task.encoding.token_count(7)
        with evaluating():
            frames = [own.frame for own in sample_block_stats(backend, moves, 7)]
            tables = Tables(backend, moves, Resolution(7, 1, 0, constrained=True), frames)
            paths = np.array(paths_of(tables.trellis, positions))
            paths = paths[paths[:, -1] == paths[0, -1]]
            batch = tables.bounds.propagate(tables.regions_of(tables.trellis, paths[:1, -1], 1))[np.zeros(asks, int)]
            regions, is_upper = batch.regions, torch.from_numpy(rng.random(asks // 2) < 0.5).to(device)
            # Half of the boxes are bisected along their longest axis.
            low, high = regions.low[: asks // 2, 0, 0], regions.high[: asks // 2, 0, 0]
            low[:], high[:] = low.where(~is_upper, (low + high) / 2), high.where(is_upper, (low + high) / 2)
            regions.cuts[: asks // 2, 0, 0] = True
            written = tables.bounds.written(0, regions, batch.stream(0), batch.activations.attention[0], batch.row)
            weight = torch.from_numpy(rng.normal(size=(asks, regions.low.shape[2], 7))).to(device)
            mapped = written.mapped(Affine(weight, weight.new_zeros(7)))
            middle, half = mapped.box_around()
        tokens = torch.from_numpy(tables.trellis.edges.token[paths]).to(device)
        outputs = written_by_heads(backend.network, tokens)[:, 0]
        along = regions.axes[:, 0] @ outputs.T  # [ask, axis, word]
        is_inside = ((regions.low[:, 0, :, None] <= along) & (along <= regions.high[:, 0, :, None])).all(1)
        values = (outputs + backend.network.blocks[0].out.bias) @ weight  # [ask, word, function]
        assert is_inside[-1].all() and ((values - middle[:, None]).abs() <= half[:, None])[is_inside].all()
        shares.append(float((half / mapped.outer_radius)[-1].mean()))
    assert min(shares) < 0.8, shares  # these small models have boxes of few dimensions, and so gain little


def test_cells_hold_their_pieces_and_keep_distant_ones_apart():
    rng = np.random.default_rng(0)
    edge, cluster = rng.integers(3, size=200), torch.from_numpy(rng.integers(4, size=200))
    key, key_radius, value, value_radius = torch.from_numpy(rng.random((4, 2, 200, 3)))
    pieces = Boxes(key + 100 * cluster[:, None], key_radius, value - 100 * cluster[:, None], value_radius)
    cell = cells_of(edge, pieces, 2)
    assert len({*cell}) == len({*zip(cell, edge, cluster.tolist())}) == 12 and (cell // 4 == edge).all()
    hulls = merged(pieces, cell)[cell]
    assert ((pieces.key - hulls.key).abs() + key_radius <= hulls.key_radius + 1e-9).all()
    assert ((pieces.value - hulls.value).abs() + value_radius <= hulls.value_radius + 1e-9).all()


def test_corners_are_cut_only_where_no_word_writes():
    asks, tighter_together, dropped = 64, 0, 0
    for seed in range(10):
        model, options, _, _ = with_a_planted_flaw(seed, blocks := 2 + seed % 2)
        backend, moves, rng = backend_for(model, **options), random_moves(seed), np.random.default_rng(seed)
        positions = backend.task.encoding.token_count(6)
        with evaluating():
            usual = sample_block_stats(backend, moves, 6)
            tables = Tables(backend, moves, Resolution(6, 1, seed % 3), [own.frame for own in usual])
            tables.extend(positions, Budget(), Refiner(tables, usual, 0.3, 12))
            paths = np.array(paths_of(tables.trellis, positions))
            paths = paths[paths[:, -1] == paths[0, -1]]
            passage = tables.bounds.propagate(tables.regions_of(tables.trellis, paths[:1, -1], blocks))
        passage = passage[np.zeros(asks, int)]
        regions, tokens = passage.regions, torch.from_numpy(tables.trellis.edges.token[paths])
        points = (regions.axes[0] @ written_by_heads(backend.network, tokens)[..., None])[..., 0]  # [word, block, axis]
        directions = torch.from_numpy(rng.normal(size=regions.low.shape))
        corners = directions * regions.high.where(directions > 0, regions.low)
        below = (corners - directions * points[:, None]).sum(3)  # [word, ask, block]
        found = shortfalls(passage, range(blocks), directions)
        assert not (found[:, :-1] > below).any() and not (found[:, -1] > below.sum(2)).any()
        tighter_together += (found[:, -1] > found[:, :-1].sum(1) + 1e-6).sum()

        is_upper = torch.from_numpy(rng.random(regions.low.shape) < 0.5)  # the outer sixth of the two longest axes
        step = (regions.high - regions.low) * 5 / 6 * (torch.arange(regions.low.shape[2]) < 2)
        regions.low.add_(step * is_upper), regions.high.sub_(step * ~is_upper)
        has_word = ((regions.low <= points[:, None]) & (points[:, None] <= regions.high)).all(3).any(0).numpy()
        assert not (is_out_of_reach(passage) & has_word.all(1)).any()
        dropped += is_out_of_reach(passage).sum()
    assert tighter_together > 50 and dropped > 50


@pytest.mark.parametrize("device", DEVICES)
def test_boxes_by_head_hold_every_word_and_are_dropped_only_where_no_word_is_in_all(device):
    asks, dropped = 64, 0
    for seed in range(40):
        model, options, _, _ = with_a_planted_flaw(seed, 1)
        backend, rng = backend_for(model, **options, device=device), np.random.default_rng(seed)
        block, positions = backend.network.blocks[0], backend.task.encoding.token_count(6)
        if block.heads == 1 or backend.task.tokens.read_at == "first":
            continue
        with evaluating():
            tables = Tables(backend, random_moves(seed), Resolution(6, 1, 0, by_head=True), [])
            paths = np.array(paths_of(tables.trellis, positions))
            paths = paths[paths[:, -1] == paths[0, -1]]
            passage = tables.bounds.propagate(tables.regions_of(tables.trellis, paths[:1, -1], 1))[np.zeros(asks, int)]
        regions, heads = passage.regions, tables.heads[0]
        reads = last_reads(backend.network, torch.from_numpy(tables.trellis.edges.token[paths]).to(device))[0]
        apart = (reads.unflatten(1, (block.heads, 1, -1)) @ heads.frame.values @ heads.out).sum((1, 2))
        placed = heads.to_residual(Zonotope.point(apart), tables.tables[0].boxes)
        assert ((placed.centre - block.out(reads)).abs() <= placed.slack).all()
        points = (apart @ regions.axes[0, 0].T)[:, None]  # [word, 1, axis]
        assert ((regions.low[:, 0] <= points) & (points <= regions.high[:, 0])).all()

        # Each head's box is a small one round what it reads of some word: of the same word, in every fourth region.
        word = rng.integers(len(paths), size=(asks, block.heads))
        word[::4] = word[::4, :1]
        middle = points[:, 0].unflatten(1, (block.heads, -1))[word, np.arange(block.heads)].flatten(1)
        half = (regions.high - regions.low)[:, 0] * 10.0 ** -rng.integers(1, 9)
        regions.low[:, 0], regions.high[:, 0] = middle - half, middle + half
        has_word = ((regions.low[:, 0] <= points) & (points <= regions.high[:, 0])).all(2).any(0).cpu().numpy()
        is_missed = is_missed_by_some_head(passage, 100)
        assert has_word[::4].all() and not (is_missed & has_word).any()
        dropped += is_missed.sum()
        with patch("cachestate.proof.tightening.multipliers", return_value=torch.randn_like(middle)):  # any are sound
            assert not (is_missed_by_some_head(passage, 100) & has_word).any()
    assert dropped > 300


def test_a_wide_model_and_a_large_automaton_are_bounded_within_the_memory(monkeypatch):
    # Each further length that is started doubles the time.
    monkeypatch.setattr("cachestate.proof.prover.LEVELS", (replace(LEVELS[0], lengths_ahead=8),))
    backend = backend_for(untrained(0, 60, width=128, outputs=["accept", "reject"]), memory=0.05)
    conditions = conditions_of(backend.task, cs.load_automaton("zoo:random:900"))
    tracemalloc.start()  # which sees numpy's arrays, and so the tables along the trellis
    with evaluating():
        prover = Prover(backend, conditions, 60)
        prover.step(Budget(), 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 10 < prover.goal < 60 and peak < 0.05e9


@evaluating()
def test_the_choice_of_a_window_looks_at_the_clock():
    backend = backend_for(untrained(0, 12, blocks=2, outputs="uv"))
    prover = Prover(backend, conditions_of(backend.task, cs.Automaton("01", [[0, 0]], ["u"])), 12)
    with pytest.raises(OutOfTime):
        prover.step(Budget(deadline=-np.inf), 1)
    assert prover.search is None and prover.step(Budget(), 1)


def proved(seed, blocks, device="cpu"):
    """The model, each length's true margin, what the prover found, and a certificate for the first lengths."""
    model, options, automaton, margins = with_a_planted_flaw(seed, blocks)
    if blocks > 1 and seed % 2:  # the same labels, with a last state that a word enters by either of two transitions
        automaton = cs.Automaton("01", [[1, 2], [3, 2], [1, 3], [3, 3]], 4 * automaton.labels)
    backend = backend_for(model, **options, device=device)
    with evaluating():
        found = Prover(backend, conditions_of(backend.task, automaton), len(margins)).advance(
            len(margins), Budget(1e11)
        )
    proof = ProvedByBounds("bounds", {0: 1.0} | found.margins, hints=found.hints)
    return (
        model,
        backend,
        margins,
        found,
        certificate_data(model, backend.task, Hypothesis.of(backend.task, automaton), proof),
    )


def outcome(seed, blocks, device="cpu"):
    """Fails on any false claim. Says how the proof ended."""
    model, backend, margins, found, certificate = proved(seed, blocks, device)
    assert all(0 < bound <= margins[length - 1] + 1e-9 for length, bound in found.margins.items()), seed
    if length := certificate["length"]:
        assert cs.check(model, certificate).ok, seed
        greedy = certificate | {"margins": [*certificate["margins"][:-1], 1.001 * margins[length - 1]]}
        assert not cs.check(model, greedy).ok, seed
    if found.suspect:
        reading = backend.task.readout.read(backend.word_logits(ints([list(map(int, found.suspect))])))
        assert reading.names[reading.label[0]] != certificate["automaton"]["labels"][0], seed
    if length == len(margins):
        return "proved"
    return "open" if margins[length] > 2e-4 else "refuted" if found.suspect else "near tie"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("blocks", "seeds"), [(1, 60), (2, 30), (3, 15)])
def test_nothing_is_proved_that_brute_force_refutes(blocks, seeds, device, monkeypatch):
    """And all is settled that is not a near tie. `benchmarks soundness` does the same for hundreds."""
    monkeypatch.setattr("cachestate.proof.checker._check_some_words", lambda claim: None)  # bounds alone must do it
    outcomes = Counter(outcome(seed, blocks, device) for seed in range(seeds))
    assert outcomes["proved"] >= 3 and outcomes["refuted"] >= 2 and not outcomes["open"], outcomes


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("blocks", "seeds"), [(1, 60), (2, 30), (3, 15)])
def test_nor_is_it_where_regions_must_be_split(blocks, seeds, device, monkeypatch):
    """Regions of such short words are otherwise run. Without that, some models take more work than they get."""
    monkeypatch.setattr("cachestate.proof.checker._check_some_words", lambda claim: None)
    monkeypatch.setattr("cachestate.proof.margins.FEW_TOKENS", 0)
    outcomes = Counter(outcome(seed, blocks, device) for seed in range(seeds))
    assert outcomes["proved"] >= 3 and outcomes["refuted"] >= 2 and outcomes["open"] <= seeds // 4, outcomes


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("blocks", "seeds"), [(2, 20), (3, 8)])
def test_nor_is_it_with_ranges_that_are_bounded_over_the_words(blocks, seeds, device, monkeypatch):
    monkeypatch.setattr("cachestate.proof.checker._check_some_words", lambda claim: None)
    monkeypatch.setattr("cachestate.proof.margins.FEW_TOKENS", 0)
    monkeypatch.setattr("cachestate.proof.prover.CONSTRAINED_ABOVE", -1)
    assert any(one["constrained"] for seed in range(3) for one in proved(seed, blocks, device)[-1].get("rounds", []))
    outcomes = Counter(outcome(seed, blocks, device) for seed in range(seeds))
    assert outcomes["proved"] >= 2 and outcomes["refuted"] >= 1 and outcomes["open"] <= seeds // 4, outcomes


def test_the_prover_splits_by_arrival_and_by_entry_and_the_checker_follows(monkeypatch):
    monkeypatch.setattr("cachestate.proof.checker._check_some_words", lambda claim: None)
    monkeypatch.setattr("cachestate.proof.margins.FEW_TOKENS", 0)
    monkeypatch.setattr("cachestate.proof.prover.CONSTRAINED_ABOVE", -1)
    kinds = set()
    for seed in range(1, 16, 2):
        model, *_, certificate = proved(seed, 2)
        kinds |= {kind for kind, *_ in certificate.get("splits", [])}
        assert not certificate["length"] or cs.check(model, json.loads(json.dumps(certificate))).ok
    assert kinds >= {"arrival", "entries"}


def test_ranges_over_the_words_need_no_mlp(monkeypatch):
    monkeypatch.setattr("cachestate.proof.prover.CONSTRAINED_ABOVE", -1)
    model = untrained(0, 20, outputs="uv")
    weights = {name: tensor.clone() for name, tensor in model.weights.items() if ".mlp." not in name}
    weights["unembed.b_U"][0] += 100
    model, always_u = cs.Transformer.from_weights(model.config, weights), cs.Automaton("01", [[0, 0]], ["u"])
    certificate = cs.evaluate(model, always_u, certify=True).certificate
    assert certificate["length"] == 20 and certificate["rounds"][0]["constrained"] and cs.check(model, certificate).ok


def test_nor_is_it_with_a_box_for_each_head(monkeypatch):
    """Such boxes come with the second round, so the first is given no effort."""
    monkeypatch.setattr("cachestate.proof.checker._check_some_words", lambda claim: None)
    monkeypatch.setattr("cachestate.proof.margins.FEW_TOKENS", 0)
    monkeypatch.setattr("cachestate.proof.prover.LEVELS", (replace(LEVELS[0], effort=0), *LEVELS[1:]))
    seeds = [seed for seed in range(60) if any(one["by_head"] for one in proved(seed, 1)[-1].get("rounds", []))]
    outcomes = Counter(outcome(seed, 1) for seed in seeds)
    assert outcomes["proved"] >= 3 and outcomes["refuted"] >= 2 and not outcomes["open"], outcomes


def test_no_change_makes_a_false_claim_about_two_blocks_pass():
    rng, outcomes = random.Random(0), Counter()
    for seed in range(6):
        model, _, _, _, honest = proved(seed, 2)
        for certificate in (forged(honest, rng) for _ in range(25)):
            try:
                is_ok = cs.check(model, json.loads(json.dumps(certificate))).ok
            except cs.Error:
                is_ok = False
            outcomes[is_ok] += 1
            assert not is_ok or is_true(model, certificate), (seed, certificate)
    assert outcomes[True] > 5 and outcomes[False] > 50
