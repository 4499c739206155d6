"""What the learner predicts, which matrix it applies, and where it keeps the evidence."""

from typing import Any

import numpy as np
import torch
from episodes import STEPS, Episodes, bayes_estimates, bayes_predictions, draw
from learner import embed, predict

from cachestate.interpret.cache_swap import swap_cache, swap_residual
from cachestate.interpret.intervals import bootstrap
from cachestate.models.block import Cache, run_blocks
from cachestate.models.network import Network

BATCH = 256
CONTEXT = 16  # steps before a swap


@torch.no_grad()
def predictions(network: Network, inputs: np.ndarray) -> np.ndarray:
    batches = torch.tensor(inputs, dtype=network.dtype).split(BATCH)
    return torch.cat([predict(network, batch)[0] for batch in batches]).double().numpy()


def jacobians(network: Network, inputs: np.ndarray) -> np.ndarray:
    """[episode, step, 2, 3] the derivative of each prediction by its newest input, the earlier ones held fixed."""
    found = []
    for batch in torch.tensor(inputs, dtype=network.dtype).split(BATCH):
        cache, steps = None, []
        for newest in batch.split(1, 1):
            predicted, cache = predict(network, newest := newest.clone().requires_grad_(), cache)
            rows = [torch.autograd.grad(predicted[..., row].sum(), newest, retain_graph=not row)[0] for row in (0, 1)]
            steps.append(torch.cat(rows, 1))
            cache = cache.map(torch.Tensor.detach)
        found.append(torch.stack(steps, 1))
    return torch.cat(found).double().numpy()


@torch.no_grad()
def swaps(network: Network, own: Episodes, donor: Episodes) -> list[dict[str, Any]]:
    """The share of behaviour moved: how far the next prediction goes along the line from its own to the donor's."""
    ours, theirs = (torch.tensor(e.inputs, dtype=network.dtype) for e in (own, donor))
    residuals = [embed(network, theirs[:, :CONTEXT])]
    donor_cache = run_blocks(network.blocks, residuals[0], residuals=residuals)[1]
    own_cache = predict(network, ours[:, :CONTEXT])[1]

    def answer(cache: Cache) -> np.ndarray:
        return predict(network, ours[:, CONTEXT : CONTEXT + 1], cache)[0][:, 0].double().numpy()

    start = answer(own_cache)
    way = answer(donor_cache) - start

    def moved(what: str, cache: Cache) -> dict[str, Any]:
        sums = np.column_stack([((answer(cache) - start) * way).sum(1), np.square(way).sum(1)])
        return {"swapped": what, **bootstrap(lambda means: means[0] / means[1], sums)}

    numbers = range(len(network.blocks))
    return [
        *(moved(f"keys and values of block {b}", swap_cache(own_cache, donor_cache, blocks=[b])) for b in numbers),
        moved("keys and values of the last two blocks", swap_cache(own_cache, donor_cache, blocks=numbers[-2:])),
        *(
            moved(
                f"residual entering block {b}, last step",
                swap_residual(network.blocks, own_cache, residuals[b][:, -1:], b),
            )
            for b in numbers
        ),
    ]


def analyse(network: Network, count: int, seed: int = 1) -> dict[str, Any]:
    """Excess risk is the mean squared distance from the noise-free next state. The seed is not the training's."""
    rng = np.random.default_rng([seed, 0, 0])
    episodes, few = draw(count, rng), max(count // 4, 2)
    errors = np.square(
        np.stack([predictions(network, episodes.inputs), bayes_predictions(episodes)], 1) - episodes.clean[:, None]
    ).sum(3)
    applied, estimated = jacobians(network, episodes.inputs), bayes_estimates(episodes)
    gaps = applied - episodes.theta[:, None], estimated - episodes.theta[:, None], applied - estimated
    distances = np.linalg.norm(np.stack(gaps, 1), axis=(3, 4))

    def curve(values: np.ndarray) -> dict[str, list[float]]:
        low, high = np.quantile(values, [0.25, 0.75], axis=0)
        return {"mean": values.mean(0).tolist(), "low": low.tolist(), "high": high.tolist()}

    return {
        "episodes": count,
        "ratio_by_step": [bootstrap(lambda means: means[0] / means[1], errors[:, :, step]) for step in range(STEPS)],
        "mean_ratio": bootstrap(lambda means: (means[0] / means[1]).mean(0), errors),
        "ratio_of_totals": bootstrap(lambda means: means[0].sum(0) / means[1].sum(0), errors),
        "errors": {"model": curve(errors[:, 0]), "bayes": curve(errors[:, 1])},
        "distances": {name: curve(distances[:, n]) for n, name in enumerate(("model", "bayes", "model_to_bayes"))},
        "swaps": swaps(network, draw(few, rng), draw(few, rng)),
    }
