"""Every operation on a set holds what the operation gives on the set's own points."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from makers import backend_for, varied, with_a_planted_flaw

from cachestate.models.block import HEAD_ACTIVATIONS as ACTIVATIONS
from cachestate.models.block import Affine, Norm
from cachestate.models.error_bounds import Relu, mean_drift, score_drift
from cachestate.proof.domains.layers import Frame, Heads, block_output, orthonormal
from cachestate.proof.domains.ratios import last_steps
from cachestate.proof.domains.zonotope import Zonotope, curvature
from cachestate.util.arrays import ints

SETS, POINTS, WIDTH = 12, 200, 6


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


class Drawn:
    """Sets from narrow to wide, and points in them, corners among those."""

    def __init__(self, seed, scale=1.0, noise=3, width=WIDTH, kind="plain"):
        torch.manual_seed(seed)
        sizes = torch.logspace(-4, -0.5, SETS, dtype=torch.float64)[:, None, None] / noise
        self.set = Zonotope.of(scale * normal(SETS, width), scale * sizes * normal(SETS, noise, width))
        self.noise = (3 * normal(POINTS, SETS, noise)).clamp(-1, 1)
        self.points = self.set.centre + torch.einsum("psn,snd->psd", self.noise, self.set.generators)
        self.turn = torch.zeros(POINTS, SETS, width, dtype=torch.float64)  # the noise of its ball
        if kind == "with a ball":
            self.set = replace(self.set, balls=(scale * sizes * noise * normal(SETS, width, width) / width,))
            self.turn = torch.nn.functional.normalize(normal(POINTS, SETS, width), dim=2)
            self.points += torch.einsum("psn,snd->psd", self.turn, self.set.balls[0])

    def holds(self, result, points):
        """Not only within the bounds: each point must be where its own noise puts it. Gives the sets' radii."""
        own = self.noise.shape[2]
        placed = result.centre + torch.einsum("psn,snd->psd", self.noise, result.generators[:, :own])
        rest = result.generators[:, own:].abs().sum(1) + result.band + result.slack
        rest += sum(ball.norm(dim=1) for ball in result.balls[1:])
        placed += sum(torch.einsum("psn,snd->psd", self.turn, ball) for ball in result.balls[:1])
        low, high = result.bounds()
        bounded = low.isfinite().all(1)
        assert bounded.sum() >= SETS // 2
        assert ((points - placed).abs() <= rest)[:, bounded].all()
        assert ((low <= points) & (points <= high)).all()
        # And the narrowest set must stay narrow, or infinite bounds would pass too.
        assert ((high - low)[0] <= 0.01 * points.abs().max()).all()


SCALES = [1e-12, 1.0, 30.0, 1e12]
KINDS = ["plain", "with a ball"]


@pytest.mark.parametrize("scale", SCALES)
def test_affine_maps_sums_and_products(scale):
    for seed, kind in itertools.product(range(4), KINDS):
        drawn = Drawn(seed, scale, kind=kind)
        affine = Affine(normal(WIDTH, WIDTH), scale * normal(WIDTH))
        x, points = drawn.set, drawn.points
        bent, bent_points = x.activated("relu"), points.relu()  # which has a band
        drawn.holds(x.mapped(affine), affine(points))
        drawn.holds(bent.mapped(affine), affine(bent_points))
        drawn.holds(x + bent.mapped(affine), points + affine(bent_points))
        drawn.holds(bent * x.mapped(affine), bent_points * affine(points))
        drawn.holds(x.mapped(affine) * bent, bent_points * affine(points))


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name, scale):
    scale = min(scale, 1e6) if name == "tanh" else scale  # or the rounding of its input would pass all that it gives
    for seed, kind in itertools.product(range(4), KINDS):
        drawn = Drawn(seed, scale, kind=kind)
        drawn.holds(drawn.set.activated(name), ACTIVATIONS[name](drawn.points))
        twice = drawn.set.activated("relu").activated(name)
        drawn.holds(twice, ACTIVATIONS[name](drawn.points.relu()))


@pytest.mark.parametrize("noise", [1, 3, 300])
@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("kind", ["LN", "LNPre", "RMS", "RMSPre"])
def test_norms(kind, scale, noise):
    for seed, sets in itertools.product(range(3), KINDS):
        drawn = Drawn(seed, scale, noise, kind=sets)
        norm = Norm(
            kind, normal(WIDTH) if kind in ("LN", "RMS") else None, normal(WIDTH) if kind == "LN" else None, 1e-5
        )
        drawn.holds(drawn.set.normalised(norm), norm(drawn.points))
        drawn.holds((drawn.set * drawn.set).normalised(norm), norm(drawn.points**2))  # which has a band
        top, length = drawn.set.fraction(norm)
        centred = drawn.points - drawn.points.mean(2, keepdim=True) * kind.startswith("LN")
        drawn.holds(top, centred)
        drawn.holds(length, (centred.square().mean(2, keepdim=True) + 1e-5).sqrt())


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e200])
@pytest.mark.parametrize("noise", [3, 300])
def test_what_is_not_finite_is_unbounded_and_spoils_no_other_set(bad, noise):
    x, norm = Drawn(0, noise=noise).set, Norm("LNPre", None, None, 1e-5)
    x.generators[0, 0, 0] = bad
    forgetting = Affine(torch.zeros(WIDTH, 2, dtype=torch.float64), normal(2))
    for result in x, x + x, x * x, x.activated("gelu"), x.normalised(norm), x.reduced(0), x.mapped(forgetting):
        low, high = result.bounds()
        assert (low[0, 0], high[0, 0]) == (-torch.inf, torch.inf) and low[1].isfinite().all()


@pytest.mark.parametrize("name", ["gelu", "gelu_new", "silu", "tanh"])
def test_the_curvature_bound_holds(name):
    x = torch.linspace(-30, 30, 60_001, dtype=torch.float64, requires_grad=True)
    slope = torch.autograd.grad(ACTIVATIONS[name](x).sum(), x, create_graph=True)[0]
    assert (torch.autograd.grad(slope.sum(), x)[0].abs() <= curvature(x.abs())).all()


@pytest.mark.parametrize("scale", SCALES)
def test_an_ellipsoid_holds_the_noises_that_it_replaces(scale):
    for seed, kind in itertools.product(range(4), KINDS[:2]):
        drawn = Drawn(seed, scale, 20, kind=kind)
        reduced = drawn.set.reduced(2)
        rest = drawn.points - reduced.centre - torch.einsum("psn,snd->psd", drawn.noise[..., :2], reduced.generators)
        turn = torch.linalg.solve(reduced.balls[0].mT, rest[..., None])[..., 0].norm(dim=2)
        assert 0.2 < turn.max() <= 1


@pytest.mark.parametrize("scale", SCALES)
def test_a_product_with_one_number(scale):
    for seed, kind in itertools.product(range(4), KINDS[:2]):
        drawn, affine = Drawn(seed, scale, kind=kind), Affine(normal(WIDTH, 1), normal(1))
        drawn.holds(drawn.set.times(drawn.set.mapped(affine)), drawn.points * affine(drawn.points))


def test_ratios_hold_the_logits_of_a_last_block():
    for seed in range(60):
        model, options, _, _ = with_a_planted_flaw(seed, 1, length=2)
        network = backend_for(model, **options).network
        if (block := network.blocks[0]).gate is None:
            drawn, own = Drawn(seed, width=len(block.out.weight)), normal(SETS, len(block.out.bias))
            low, high = last_steps(network, Zonotope.point(own), drawn.set.mapped(block.out))._range()
            logits = network.unembed(block.finish(own.expand(POINTS, -1, -1), drawn.points))
            assert not ((logits < low) | (logits > high)).any()
            assert ((high - low)[0] < 0.02).all() and low.isfinite().all(1).sum() >= SETS // 2


def test_a_whole_block():
    for seed in range(30):
        block = backend_for(varied(seed)[0]).network.blocks[0]
        drawn, own = Drawn(seed, width=len(block.out.weight)), normal(SETS, WIDTH)
        x = Zonotope.of(own, normal(SETS, 0, WIDTH))
        drawn.holds(block_output(block, x, drawn.set.mapped(block.out)), block.finish(own, drawn.points))


def test_a_relu_mlp_drifts_no_further_than_its_bound():
    rng = np.random.default_rng(0)
    for steepness in [1, 1, 100, 1e4] * 10:
        up = np.repeat(rng.standard_normal((4, 5)) * steepness, 2, axis=1)  # pairs of neurons make ramps
        down = np.repeat(rng.standard_normal((5, 3)), 2, axis=0) * np.tile([[1], [-1]], (5, 1))
        mlp, x = Relu(up, rng.standard_normal(10), down), rng.standard_normal((20, 4))
        radius = 10.0 ** rng.uniform(-6, -1, 4)
        moved = np.abs(
            mlp((x + radius * rng.choice([-1, 1], (100, 20, 4))).reshape(-1, 4)).reshape(100, 20, 3) - mlp(x)
        )
        bound = mlp.drift(x, radius)
        assert mlp.evaluate_stably(x) == pytest.approx(mlp(x), abs=1e-12 * steepness)
        assert (moved <= bound + 1e-13 * steepness).all() and (bound <= mlp.crude_drift(radius) * (1 + 1e-9)).all()
        inputs, outputs = ints([0, 3]), ints([2, 1])
        near = x + radius * rng.choice([-1, 1], (100, 20, 4))
        added = mlp(near.reshape(-1, 4)).reshape(100, 20, 3) - mlp(x)
        in_place = np.abs((near - x)[..., inputs] + added[..., outputs])
        assert (in_place <= mlp.drift_in_place(x, radius, inputs, outputs) + 1e-13 * steepness).all()
    eraser, first = Relu(np.ones((1, 1)), np.zeros(1), -np.ones((1, 1))), ints([0])
    assert [eraser.drift_in_place(np.array([[x]]), np.array([0.1]), first, first) for x in (1.0, 0.0)] == [0, 0.1]
    ramp = Relu(np.array([[1e4, 1e4]]), np.array([0.0, -1]), np.array([[1.0], [-1]]))
    assert ramp.drift(np.array([[0.5], [-0.5]]), np.array([0.1])) == 0


def test_a_softmax_drifts_no_further_than_its_bound():
    rng, tightest = np.random.default_rng(0), 0
    for _ in range(2000):
        query, keys, values = rng.standard_normal(3), rng.standard_normal((2, 3)), rng.standard_normal((2, 2))
        errors = 10.0 ** rng.uniform(-3, 0, (2, 3))
        scores = keys @ query
        moved = (keys + errors[1] * rng.choice([-1, 1], (2, 3))) @ (query + errors[0] * rng.choice([-1, 1], 3))
        skew = score_drift(np.abs(query[None]), errors[0], np.abs(keys), errors[1])
        assert np.abs(moved - scores).max() <= skew * (1 + 1e-9)
        weights, other = (np.exp(s) / np.exp(s).sum() for s in (scores, moved))
        ratio = np.abs((other - weights) @ values) / mean_drift(skew, weights @ np.abs(values - weights @ values))
        tightest = max(tightest, ratio.max())
    assert 0.8 < tightest <= 1


@pytest.mark.parametrize("seed", range(24))
def test_queries_keys_and_values_in_a_frame_hold_the_models_own_and_little_else(seed):
    """The weights are huge along each frame's first axis, so the model's rounding shows along the others."""
    rng, block = np.random.default_rng(seed), backend_for(varied(seed)[0]).network.blocks[0]
    axes = torch.from_numpy(orthonormal(rng.normal(size=(2, 1, block.d_head))))  # for the keys, and for the values
    frame = Frame(
        torch.from_numpy(rng.normal(size=(block.heads, block.d_head))), *axes[:, None].repeat(1, block.heads, 1, 1)
    )
    huge = {
        name: Affine(own.weight + 1e6 * axis[:, 0].repeat(len(own.bias) // block.d_head), own.bias)
        for name, own, axis in zip(["query", "key", "value"], [block.query, block.key, block.value], axes[[0, 0, 1]])
    }
    block, x, positions = replace(block, **huge), torch.from_numpy(rng.normal(size=(5, 6))), torch.arange(5)
    query, key, value = (
        part[0].repeat_interleave(block.heads // part.shape[1], 0) for part in block.project(x[None], positions)
    )
    wanted = query / block.d_head**0.5 @ frame.keys, (key - frame.origin[:, None]) @ frame.keys, value @ frame.values
    for bound, true in zip(Heads(block, frame).project(Zonotope.point(x), positions), wanted):
        middle, radius = bound.box_around()
        assert ((true.flatten(0, 1) - middle).abs() <= radius).all() and radius.max() < 1e-3
