"""Probing classifiers: how much of the extracted automaton's state the residual stream holds at the current position.

Linear and MLP probes are trained on two thirds of the sampled words and tested on the rest. They are compared with the
same probes on an *untrained twin* (the same architecture with random weights), and with *baselines*: tree ensembles
that see only recent symbols, the position or the label. The *backend* runs the model, and its *task* has the alphabet
and the maximum word length. Only *live* prefixes count, those outside the rejecting sink (labelled `task.user_sink`).

Each state has a *label*, the automaton's output there. The model has to output the label too, so that is easy to probe
for. What is of interest is the *hidden part* of the state: which of the states with that label it is. A prefix's *gap*
is how far before its last symbol one must look to determine the hidden part.

A `Sample` has `words`, their `states`, and whether those are `live`, all [word, position]. Its `label_of` [state] is
the index of each state's label, and its `layers` are the residual stream after the embedding and after each block.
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
from cachestate.interpret.intervals import bootstrap, share  # estimates with 95% intervals
from cachestate.interpret.sample import Sample, residuals
from cachestate.models.model import config_of
from cachestate.models.network import Network
from cachestate.models.transformer import Transformer
from cachestate.util.arrays import IntArray, ints
from cachestate.util.budget import Budget
from cachestate.util.executors import ThreadExecutor

WINDOW = 6  # recent symbols that a baseline sees
# Inclusive ranges of the gap, each of which gets its own accuracy.
GAPS = [(gap, gap) for gap in range(1, 11)] + [(11, 13), (14, 23)]
# The most layers that get their own probes, and the width to which a probe's input is randomly projected if wider.
MAX_LAYERS, MAX_FEATURES = 5, 256
MAX_ONE_HOT = 64  # with more symbols than this, the baselines get a symbol's index instead of a one-hot vector
MAX_CONTINUATIONS = 20  # the most words of each length that `separation` appends to the prefixes
MAX_PREFIXES, MAX_PREFIX_LENGTH = 300, 12  # limits on the prefixes that `separation` compares in pairs


def untrained_twin(model: Transformer, seed: int, device: torch.device | str = "cpu") -> Network:
    """Return a network of the model's architecture, with the random weights that training would start from."""
    generator, weights, width = torch.Generator().manual_seed(seed), {}, model.weights["embed.W_E"].shape[1]
    for name, tensor in model.weights.items():
        if ".W_" in name:
            scale = 0.3 / width**0.5 if name.endswith(("W_O", "W_out")) else width**-0.5 if "blocks" in name else 0.5
            weights[name] = scale * torch.randn(tensor.shape, generator=generator)
        else:  # a norm's gain, `.w`, is 1, and a bias is 0
            weights[name] = torch.full(tensor.shape, float(name.endswith(".w")))
    return Network.from_weights(config_of(model), weights, torch.float32, str(device))


def gaps(automaton: Automaton, sample: Sample) -> IntArray:
    """Return the gap [word, position]: how many symbols follow the one that determined the hidden part.

    It is one less than the length of the shortest suffix that, together with the label, determines the state from any
    starting state. If no suffix does, it is the length of the prefix.
    """
    delta, (count, length) = ints(automaton.delta), sample.words.shape
    gap = np.tile(np.arange(1, length + 1), (count, 1))  # the prefix's length, if no suffix determines the state
    for start in range(length):
        possible = np.tile(ints(range(automaton.states)), (count, 1))  # [word, state before `start`] where it leads
        for end in range(start, length):
            possible, true = delta[possible, sample.words[:, end, None]], sample.states[:, end, None]
            is_ambiguous = ((possible != true) & (sample.label_of[possible] == sample.label_of[true])).any(1)
            gap[~is_ambiguous, end] = end - start
    return ints(gap)


def probe_table(
    backend: ReferenceBackend, automaton: Automaton, sample: Sample, twin: Network, budget: Budget
) -> list[dict[str, Any]]:
    """Train and test every probe and baseline, and return a row of the JSON report for each.

    A row has the accuracy on the "state", the accuracy on the "hidden" part given the true label, and the latter
    for each range in `GAPS` ("by_gap"). There are no rows if the training words reach fewer than two states.

    Raises:
        OutOfTime: If the budget's time runs out.
    """
    count, length = sample.words.shape
    gap = gaps(automaton, sample)
    symbol_count = len(backend.task.alphabet) + 1  # one more, to pad the positions before the word
    symbols = (
        np.eye(symbol_count, dtype=np.float32)
        if symbol_count <= MAX_ONE_HOT
        else np.arange(symbol_count, dtype=np.float32)[:, None]
    )
    train_count = 2 * count // 3
    if len(np.unique(sample.states[:train_count][sample.live[:train_count]])) < 2:
        return []
    recent = [symbols[np.pad(sample.words + 1, [(0, 0), (back, 0)])[:, :length]] for back in range(WINDOW)]
    position, label = (
        np.broadcast_to(np.eye(length), (count, length, length)),
        np.eye(automaton.states + 1)[sample.label_of[sample.states]],
    )
    untrained, last = residuals(backend, twin, sample.words), len(sample.layers) - 1
    layers = np.unique(np.linspace(0, last, min(last + 1, MAX_LAYERS)).round().astype(int)).tolist()
    inputs = [("model", f"after block {n - 1}" if n else "embedding", [sample.layers[n]]) for n in layers]
    inputs += [("model", "all layers", sample.layers), ("untrained twin", f"after block {last - 1}", untrained[-1:])]
    inputs.append(("untrained twin", "all layers", untrained))
    # A job is (source of the features, their name, the arrays to concatenate, kind of probe).
    jobs = [(*job, probe) for job in inputs for probe in ("linear", "MLP")]
    jobs.append(("baseline", "position and last symbol", [position, recent[0]], "trees"))
    jobs.append(("baseline", f"label and last {WINDOW} symbols", [label, *recent], "trees"))

    truth, live, gap, rows = sample.states[train_count:], sample.live[train_count:], gap[train_count:], []
    same_label = sample.label_of == sample.label_of[truth][..., None]
    is_ambiguous = live & (same_label.sum(2) > 1)  # whether another state has the same label

    def row_of(job: tuple[str, str, list[np.ndarray], str]) -> dict[str, Any]:
        source, name, parts, probe = job
        scores = _scores(probe, np.concatenate(parts, 2), sample, train_count, automaton.states)
        is_correct = np.where(same_label, scores, -1).argmax(2) == truth
        by_gap = [{"from": a, "to": b, **share(is_correct, is_ambiguous & (gap >= a) & (gap <= b))} for a, b in GAPS]
        accuracies = {
            "state": share(scores.argmax(2) == truth, live),
            "hidden": share(is_correct, is_ambiguous),
            "by_gap": by_gap,
        }
        return {"source": source, "input": name, "probe": probe, **accuracies}

    executor = ThreadExecutor()
    with (
        budget.bar("probes", len(jobs), "probe") as bar,
        warnings.catch_warnings(action="ignore"),  # the probes' iterations are limited on purpose
        threadpool_limits(1, "blas"),  # each probe runs on one core
    ):
        for row in executor.answers(row_of, jobs, budget):  # a parallel map
            rows.append(row)
            bar.update()
    return rows


def _scores(probe: str, features: np.ndarray, sample: Sample, train_count: int, states: int) -> np.ndarray:
    """Train a probe on the first `train_count` words, and return its probabilities [test word, position, state]."""
    if (width := features.shape[2]) > MAX_FEATURES and probe != "trees":
        features = features @ np.random.default_rng(0).standard_normal((width, MAX_FEATURES), np.float32)
    classifier = {
        "linear": make_pipeline(StandardScaler(), LogisticRegression(max_iter=100)),
        "MLP": make_pipeline(
            StandardScaler(),
            MLPClassifier((64,), batch_size=512, learning_rate_init=0.01, max_iter=20, random_state=0),
        ),
        "trees": ExtraTreesClassifier(20, min_samples_leaf=2, max_features=None, random_state=0),
    }[probe]
    classifier.fit(
        features[:train_count][sample.live[:train_count]], sample.states[:train_count][sample.live[:train_count]]
    )
    scores = np.zeros((*sample.states[train_count:].shape, states))
    scores[..., classifier.classes_] = classifier.predict_proba(
        features[train_count:].reshape(-1, features.shape[2])
    ).reshape(*scores.shape[:2], -1)
    return scores


def separation(
    backend: ReferenceBackend, automaton: Automaton, sample: Sample, budget: Budget
) -> dict[str, Any] | None:
    """Measure how far the hidden part moves the last block's output, relative to how far the label does.

    Take the mean squared distance over pairs of prefixes of one length that have the same state (`base`), different
    states with the same label (`hidden`), and different labels (`labelled`). The score is (hidden - base) / (labelled -
    base): 0 if the hidden part has no effect, and 1 if it has as much as the label.

    Returns:
        Up to three scores, each with its interval. "at_the_end" uses the output at the end of the prefixes.
        "after_any" uses the outputs after continuations of one or two symbols. "before_it_matters" uses only those
        continuations along which no label depends on the hidden part, and is absent if there are none. The result is
        None if the maximum word length is below 3, or if the sample lacks one of the three kinds of pair.
    """
    length = min(sample.words.shape[1], backend.task.max_length - 2, MAX_PREFIX_LENGTH)
    symbols = range(len(backend.task.alphabet))
    if length < 1:
        return None
    prefixes, state = sample.words[:MAX_PREFIXES, :length], sample.states[:MAX_PREFIXES, length - 1]
    label, delta, live = (
        sample.label_of[state],
        ints(automaton.delta),
        live_states(automaton, backend.task.user_sink),
    )
    same_label = (sample.label_of[:, None] == sample.label_of) & live & live[:, None]
    outputs: dict[str, list[np.ndarray]] = {  # for each score, the last block's outputs [prefix, d_model] that it uses
        "at_the_end": [sample.layers[-1][:MAX_PREFIXES, length - 1]],
        "before_it_matters": [],
        "after_any": [],
    }
    for continuation in (word for size in (1, 2) for word in islice(product(symbols, repeat=size), MAX_CONTINUATIONS)):
        budget.check_time()
        words = np.hstack([prefixes, np.tile(ints(continuation), (len(prefixes), 1))])
        outputs["after_any"].append(residuals(backend, backend.network, words)[-1][:, -1])
        reached, labels_agree = np.arange(automaton.states), True
        for symbol in continuation:
            reached = delta[reached, symbol]
            labels_agree &= not (same_label & (sample.label_of[reached, None] != sample.label_of[reached])).any()
        if labels_agree:
            outputs["before_it_matters"].append(outputs["after_any"][-1])
    same, differs = (state[:, None] == state) & ~np.eye(len(state), dtype=bool), label[:, None] != label
    pair_kinds = np.stack([same, (state[:, None] != state) & ~differs, differs])
    if not pair_kinds.any((1, 2)).all():
        return None

    def score(means: np.ndarray) -> float:
        base, hidden, labelled = means[0] / means[1]  # summed squared distances over numbers of pairs
        return (hidden - base) / (labelled - base)

    scores = {}
    for name, vectors in outputs.items():
        if vectors:
            squares = torch.cdist(joined := torch.from_numpy(np.hstack(vectors)).double(), joined).square().numpy()
            scores[name] = bootstrap(score, np.stack([(pair_kinds * squares).sum(2).T, pair_kinds.sum(2).T], 1))
    return scores
