"""What the vector at the current position holds of the state.

The *hidden* part of a state is what its label does not show: which of the states with that label it is. Its
*gap* is how far back one must look to know it. Probes are trained and tested on different words.
"""

import warnings
from itertools import islice, product
from typing import Any

import numpy as np
import torch
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from cachestate.automata.machine import Automaton
from cachestate.automata.paths import live_states
from cachestate.backends.reference import ReferenceBackend
from cachestate.interpret.intervals import bootstrap, share
from cachestate.interpret.sample import Sample, residuals
from cachestate.models.model import config_of
from cachestate.models.network import Network
from cachestate.models.transformer import Transformer
from cachestate.util.arrays import IntArray, ints
from cachestate.util.budget import Budget
from cachestate.util.executors import ThreadExecutor

WINDOW = 6
GAPS = [(gap, gap) for gap in range(1, 11)] + [(11, 13), (14, 23)]
MAX_LAYERS, MAX_FEATURES = 5, 256  # layers that are probed one by one; wider inputs are projected at random
MAX_ONE_HOT = 64  # with more symbols, the baselines' trees split on a symbol's number
MAX_CONTINUATIONS = 20


def untrained_twin(model: Transformer, seed: int, device: torch.device | str = "cpu") -> Network:
    """The same architecture, drawn afresh as a trainer would start it."""
    generator, weights, width = torch.Generator().manual_seed(seed), {}, model.weights["embed.W_E"].shape[1]
    for name, tensor in model.weights.items():
        if ".W_" in name:
            scale = 0.3 / width**0.5 if name.endswith(("W_O", "W_out")) else width**-0.5 if "blocks" in name else 0.5
            weights[name] = scale * torch.randn(tensor.shape, generator=generator)
        else:
            weights[name] = torch.full(tensor.shape, float(name.endswith(".w")))
    return Network.from_weights(config_of(model), weights, torch.float32, str(device))


def gaps(automaton: Automaton, sample: Sample) -> IntArray:
    """[word, position] how many symbols follow the one that fixed the hidden part; 0 if there is no gap."""
    delta, (count, length) = ints(automaton.delta), sample.words.shape
    found = np.tile(np.arange(1, length + 1), (count, 1))  # else the start fixes it
    for start in range(length):
        possible = np.tile(ints(range(automaton.states)), (count, 1))
        for end in range(start, length):
            possible, true = delta[possible, sample.words[:, end, None]], sample.states[:, end, None]
            found[~((possible != true) & (sample.label_of[possible] == sample.label_of[true])).any(1), end] = (
                end - start
            )
    return ints(found)


def probe_table(
    backend: ReferenceBackend, automaton: Automaton, sample: Sample, twin: Network, budget: Budget
) -> list[dict[str, Any]]:
    """Raises `OutOfTime` if the clock runs out."""
    count, length = sample.words.shape
    gap = gaps(automaton, sample)
    kinds = len(backend.task.alphabet) + 1  # with one for a place before the word
    symbols = np.eye(kinds, dtype=np.float32) if kinds <= MAX_ONE_HOT else np.arange(kinds, dtype=np.float32)[:, None]
    cut = 2 * count // 3
    if len(np.unique(sample.states[:cut][sample.live[:cut]])) < 2:
        return []
    recent = [symbols[np.pad(sample.words + 1, [(0, 0), (back, 0)])[:, :length]] for back in range(WINDOW)]
    place, label = (
        np.broadcast_to(np.eye(length), (count, length, length)),
        np.eye(automaton.states + 1)[sample.label_of[sample.states]],
    )
    untrained, last = residuals(backend, twin, sample.words), len(sample.layers) - 1
    layers = np.unique(np.linspace(0, last, min(last + 1, MAX_LAYERS)).round().astype(int)).tolist()
    inputs = [("model", f"after block {n - 1}" if n else "embedding", [sample.layers[n]]) for n in layers]
    inputs += [("model", "all layers", sample.layers), ("untrained twin", f"after block {last - 1}", untrained[-1:])]
    inputs.append(("untrained twin", "all layers", untrained))
    jobs = [(*job, probe) for job in inputs for probe in ("linear", "MLP")]
    jobs.append(("baseline", "position and last symbol", [place, recent[0]], "trees"))
    jobs.append(("baseline", f"label and last {WINDOW} symbols", [label, *recent], "trees"))

    truth, live, gap, rows = sample.states[cut:], sample.live[cut:], gap[cut:], []
    alike = sample.label_of == sample.label_of[truth][..., None]
    hiding = live & (alike.sum(2) > 1)

    def row_of(job: tuple[str, str, list[np.ndarray], str]) -> dict[str, Any]:
        source, name, parts, probe = job
        scores = _scores(probe, np.concatenate(parts, 2), sample, cut, automaton.states)
        right = np.where(alike, scores, -1).argmax(2) == truth
        by_gap = [{"from": a, "to": b, **share(right, hiding & (gap >= a) & (gap <= b))} for a, b in GAPS]
        found = {"state": share(scores.argmax(2) == truth, live), "hidden": share(right, hiding), "by_gap": by_gap}
        return {"source": source, "input": name, "probe": probe, **found}

    executor = ThreadExecutor()
    with (
        budget.bar("probes", len(jobs), "probe") as bar,
        warnings.catch_warnings(action="ignore"),  # a probe's rounds are limited on purpose
        threadpool_limits(1, "blas"),  # each probe has one core
    ):
        for row in executor.answers(row_of, jobs, budget):
            rows.append(row)
            bar.update()
    return rows


def _scores(probe: str, features: np.ndarray, sample: Sample, cut: int, states: int) -> np.ndarray:
    """[test word, position, state] from a probe trained on the words before `cut`."""
    if (width := features.shape[2]) > MAX_FEATURES and probe != "trees":
        features = features @ np.random.default_rng(0).standard_normal((width, MAX_FEATURES), np.float32)
    fitted = {
        "linear": make_pipeline(StandardScaler(), LogisticRegression(max_iter=100)),
        "MLP": make_pipeline(
            StandardScaler(),
            MLPClassifier((64,), batch_size=512, learning_rate_init=0.01, max_iter=20, random_state=0),
        ),
        "trees": ExtraTreesClassifier(20, min_samples_leaf=2, max_features=None, random_state=0),
    }[probe]
    fitted.fit(features[:cut][sample.live[:cut]], sample.states[:cut][sample.live[:cut]])
    scores = np.zeros((*sample.states[cut:].shape, states))
    scores[..., fitted.classes_] = fitted.predict_proba(features[cut:].reshape(-1, features.shape[2])).reshape(
        *scores.shape[:2], -1
    )
    return scores


def separation(
    backend: ReferenceBackend, automaton: Automaton, sample: Sample, budget: Budget
) -> dict[str, Any] | None:
    """How far the hidden part moves the last layer: 0 if not at all, 1 if as far as a different label does.

    Pairs of prefixes of one length are compared by mean squared distance: at their end, after continuations
    on which no label depends on the hidden part yet, and after all continuations of up to two symbols.
    """
    length, symbols = min(sample.words.shape[1], backend.task.max_length - 2, 12), range(len(backend.task.alphabet))
    if length < 1:
        return None
    prefixes, state = sample.words[:300, :length], sample.states[:300, length - 1]
    label, delta, live = (
        sample.label_of[state],
        ints(automaton.delta),
        live_states(automaton, backend.task.shown_sink),
    )
    alike = (sample.label_of[:, None] == sample.label_of) & live & live[:, None]
    ends: dict[str, list[np.ndarray]] = {
        "at_the_end": [sample.layers[-1][:300, length - 1]],
        "before_it_matters": [],
        "after_any": [],
    }
    for continuation in (own for size in (1, 2) for own in islice(product(symbols, repeat=size), MAX_CONTINUATIONS)):
        budget.check_time()
        words = np.hstack([prefixes, np.tile(ints(continuation), (len(prefixes), 1))])
        ends["after_any"].append(residuals(backend, backend.network, words)[-1][:, -1])
        reached, quiet = np.arange(automaton.states), True
        for symbol in continuation:
            reached = delta[reached, symbol]
            quiet &= not (alike & (sample.label_of[reached, None] != sample.label_of[reached])).any()
        ends["before_it_matters"] += ends["after_any"][-1:] * quiet
    same, differs = (state[:, None] == state) & ~np.eye(len(state), dtype=bool), label[:, None] != label
    kinds = np.stack([same, (state[:, None] != state) & ~differs, differs])
    if not kinds.any((1, 2)).all():
        return None

    def score(means: np.ndarray) -> float:
        base, hidden, labelled = means[0] / means[1]
        return (hidden - base) / (labelled - base)

    found = {}
    for name, vectors in ends.items():
        if vectors:
            squares = torch.cdist(joined := torch.from_numpy(np.hstack(vectors)).double(), joined).square().numpy()
            found[name] = bootstrap(score, np.stack([(kinds * squares).sum(2).T, kinds.sum(2).T], 1))
    return found
