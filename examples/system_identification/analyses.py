"""Analyse a transformer that predicts the next state of a linear system x[t+1] = A x[t] + B u[t] + noise.

Its error is compared with that of the Bayes predictor. Its Jacobian shows which matrix [A B] it applies. Activation
patching shows where it keeps the evidence about that matrix.
"""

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
CONTEXT = 16  # the steps of an episode that are in the cache when it is patched


@torch.no_grad()
def predictions(network: Network, inputs: np.ndarray) -> np.ndarray:
    """Return the predicted next states [episode, step, 2] of inputs [episode, step, 3]."""
    batches = torch.tensor(inputs, dtype=network.dtype).split(BATCH)
    return torch.cat([predict(network, batch)[0] for batch in batches]).double().numpy()


def jacobians(network: Network, inputs: np.ndarray) -> np.ndarray:
    """Return the Jacobian [episode, step, 2, 3] of each prediction in its newest input, with earlier ones fixed."""
    results = []
    for batch in torch.tensor(inputs, dtype=network.dtype).split(BATCH):
        cache, steps = None, []
        for newest in batch.split(1, 1):
            predicted, cache = predict(network, newest := newest.clone().requires_grad_(), cache)
            rows = [torch.autograd.grad(predicted[..., row].sum(), newest, retain_graph=not row)[0] for row in (0, 1)]
            steps.append(torch.cat(rows, 1))
            cache = cache.map(torch.Tensor.detach)
        results.append(torch.stack(steps, 1))
    return torch.cat(results).double().numpy()


@torch.no_grad()
def swaps(network: Network, base: Episodes, source: Episodes) -> list[dict[str, Any]]:
    """Patch activations of the `source` episodes into the `base` episodes, and measure the effect of each patch.

    The effect is the change in the next prediction, projected onto the change that patching the whole cache makes. It
    is 0 if the patch does nothing and 1 if it does as much as the whole cache, and has a bootstrap interval.
    """
    base_inputs, source_inputs = (torch.tensor(e.inputs, dtype=network.dtype) for e in (base, source))
    residuals = [embed(network, source_inputs[:, :CONTEXT])]
    source_cache = run_blocks(network.blocks, residuals[0], residuals=residuals)[1]
    base_cache = predict(network, base_inputs[:, :CONTEXT])[1]

    def next_prediction(cache: Cache) -> np.ndarray:
        return predict(network, base_inputs[:, CONTEXT : CONTEXT + 1], cache)[0][:, 0].double().numpy()

    unpatched = next_prediction(base_cache)
    full_change = next_prediction(source_cache) - unpatched

    def effect(what: str, cache: Cache) -> dict[str, Any]:
        sums = np.column_stack(
            [((next_prediction(cache) - unpatched) * full_change).sum(1), np.square(full_change).sum(1)]
        )
        return {"swapped": what, **bootstrap(lambda means: means[0] / means[1], sums)}

    numbers = range(len(network.blocks))
    return [
        *(effect(f"keys and values of block {b}", swap_cache(base_cache, source_cache, blocks=[b])) for b in numbers),
        effect("keys and values of the last two blocks", swap_cache(base_cache, source_cache, blocks=numbers[-2:])),
        *(
            effect(
                f"residual entering block {b}, last step",
                swap_residual(network.blocks, base_cache, residuals[b][:, -1:], b),
            )
            for b in numbers
        ),
    ]


def analyse(network: Network, count: int, seed: int = 1) -> dict[str, Any]:
    """Run all analyses on `count` fresh episodes, and return their results for the report.

    Errors are excess risks: mean squared distances from the noise-free next state. Ratios are the model's over the
    Bayes predictor's. The seed differs from that of training.
    """
    rng = np.random.default_rng([seed, 0, 0])
    episodes, patched_count = draw(count, rng), max(count // 4, 2)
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
        "pairs": patched_count,
        "ratio_by_step": [bootstrap(lambda means: means[0] / means[1], errors[:, :, step]) for step in range(STEPS)],
        "mean_ratio": bootstrap(lambda means: (means[0] / means[1]).mean(0), errors),
        "ratio_of_totals": bootstrap(lambda means: means[0].sum(0) / means[1].sum(0), errors),
        "errors": {"model": curve(errors[:, 0]), "bayes": curve(errors[:, 1])},
        "distances": {name: curve(distances[:, n]) for n, name in enumerate(("model", "bayes", "model_to_bayes"))},
        "swaps": swaps(network, draw(patched_count, rng), draw(patched_count, rng)),
    }
