"""Runs a model on a batch of words, and labels their prefixes so that they can be compared with a specification's.

Usually the model's *label* for a word, such as its top output, does not depend on the specification. It does if the
*readout*, the rule from logits to labels, is `Legal`. The specification's label is then a set of legal moves, and a
word whose top output is in that set is given the set as its label. So for every readout, a word is right just if the
two labels are equal.

A *backend* computes the logits, perhaps approximately. A word's *signed margin* is the gap in logits between the best
legal output and the best illegal one. If it is within `backend.threshold` of 0, the word is *rechecked*: run again by
the model's own forward pass. A tie between two legal moves, which is common, needs no recheck.
"""

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.layered.behaviour import Behaviour, dag_from_layers
from cachestate.automata.layered.cover import Covers
from cachestate.automata.paths import NO_LABEL, LabelledWords
from cachestate.automata.spec import Spec, Trace
from cachestate.automata.words import all_words
from cachestate.backends.backend import Backend
from cachestate.backends.labels import LabelTable, in_pieces, label_prefixes, label_words
from cachestate.extractor.observations import Observations
from cachestate.extractor.prefix_tree import observe_single_symbols
from cachestate.tasks.readout import Legal
from cachestate.util.arrays import BoolArray, FloatArray, IntArray, ints
from cachestate.util.budget import Budget


def label_against(
    backend: Backend, words: IntArray, trace: Trace, budget: Budget | None = None, with_prefixes: bool = True
) -> LabelledWords:
    """Return the model's label for each prefix of the words [word, position].

    `trace` has the specification's label for each prefix, as `label_indices` [word, length + 1] into its `labels`.
    `task.user_label` reduces a label to "accept" or "reject" if the user asked for that. Without `with_prefixes`, a
    word's proper prefixes may get `NO_LABEL`.
    """
    if isinstance(backend.task.readout, Legal):
        # With `shares_prefixes`, running the prefixes too costs nothing extra.
        return _label_moves(backend, words, trace, budget, with_prefixes or backend.shares_prefixes)[0]
    return (label_prefixes if with_prefixes else label_words)(backend, words, budget).renamed(backend.task.user_label)


def wrong_prefixes(
    backend: Backend, words: IntArray, trace: Trace, budget: Budget | None = None, with_prefixes: bool = True
) -> BoolArray:
    """Return which prefixes [word, length + 1] the model gets wrong. The arguments are those of `label_against`."""
    return label_against(backend, words, trace, budget, with_prefixes).differing_from(trace.labels, trace.label_indices)


def first_observations(backend: Backend, spec: Spec, max_length: int) -> Observations:
    """Return the labels and the smallest margins of the words of at most one symbol, from which verification starts."""
    task, length = backend.task, min(max_length, 1)
    if not isinstance(task.readout, Legal):
        return observe_single_symbols(backend, max_length)
    words = all_words(len(task.alphabet), length)
    labelled, margins = _label_moves(backend.precise, words, spec.trace(words), None, True)  # at full precision
    # A `Behaviour` stores the labels on the edges of a DAG, which here has one layer or none. The index 0 stands in for
    # `NO_LABEL`. `Covers` adds the smallest automata that give those labels.
    layers = [labelled.labels[None, :, 1].clip(0)] if length else []
    dag = dag_from_layers(range(length + 2), [np.ones_like(row) for row in layers], layers, len(task.alphabet))
    empty = max(int(labelled.labels[0, 0]), 0) if task.has_empty_word else None
    least = tuple(np.abs(margins).min(0).tolist())
    covers = Covers(Behaviour(task.alphabet, labelled.names, dag, empty))
    return Observations(covers, stopped=None, min_margin=min(least), margins=least)


def _label_moves(
    backend: Backend, words: IntArray, trace: Trace, budget: Budget | None, with_prefixes: bool
) -> tuple[LabelledWords, FloatArray]:
    """Return the labels and the signed margins [word, length + 1] under `Legal`.

    A prefix that the specification does not label, or that is not run, has no label and an infinite margin.
    """
    task, readout, trace = backend.task, backend.task.readout, trace.compact()  # drops the unused labels
    assert isinstance(readout, Legal)
    table, is_legal = LabelTable(readout.known_labels), readout.memberships(trace.labels)  # [label, output]
    # [specification's label] the index in `table` of the label that a word gets if its top output is legal
    if_legal = ints([NO_LABEL if label is None else table.number(label) for label in trace.labels])
    labels = np.full(trace.label_indices.shape, NO_LABEL, np.int32)
    margins = np.full(labels.shape, np.inf)

    def signed_margins(logits: Tensor, expected: np.ndarray) -> FloatArray:
        return readout.margins(logits, torch.from_numpy(2.0 * is_legal[expected] - 1)).numpy()

    first, done = 0 if with_prefixes else words.shape[1], 0  # `first` is the length of the shortest prefix that is run
    for batch in in_pieces(
        backend.prefix_batches(words, budget) if with_prefixes else [backend.word_logits(words, budget)[:, None]]
    ):
        rows, columns = (if_legal[trace.label_indices[done : done + len(batch), first:]] != NO_LABEL).nonzero()
        if not task.has_empty_word:
            rows, columns = rows[first + columns > 0], columns[first + columns > 0]
        logits = batch.cpu()[torch.from_numpy(rows), torch.from_numpy(columns)].double()  # [labelled prefix, output]
        rows, lengths, done = done + rows, first + columns, done + len(batch)
        expected = trace.label_indices[rows, lengths]
        if backend.threshold:
            is_close = (
                ~(np.abs(signed_margins(logits, expected)) > backend.threshold) | ~logits.isfinite().all(1).numpy()
            )
            for length in np.unique(lengths[is_close]).tolist():
                close = np.flatnonzero(is_close & (lengths == length))
                logits[close] = backend.recheck(
                    words[rows[close], :length], logits[close].to(batch.device), budget
                ).cpu()
        top = readout.top_outputs(logits)
        labels[rows, lengths] = np.where(is_legal[expected, top], if_legal[expected], readout.label_of[top])
        margins[rows, lengths] = signed_margins(logits, expected)
    return LabelledWords(words, labels, table.names), margins
