"""Logits held against the labels of an automaton's states, on the device where the logits are.

A word's *slack* is its margin if the model gives it its state's label, and is negative if the model does not. A state
that claims nothing, because it has no label or is the sink, has infinite slack.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property, reduce

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.moore import ACCEPT
from cachestate.automata.paths import label_groups, label_numbers
from cachestate.backends.generation import symbol_columns
from cachestate.tasks.conditions import has_conditions
from cachestate.tasks.readout import Ranked, Support
from cachestate.tasks.task import Task

Labels = Sequence[str | None]  # the expected labels, into which `states` are indices

WORK_PER_LOGIT = 25  # a few passes over memory
WORK_PER_NAMED = 2000  # for each word whose label is spelt out
FEW_OUTPUTS = 4  # torch reduces so short an axis slowly on a processor


class Comparator(ABC):
    """Labels are the readout's own. States broadcast against all axes of the logits but the last."""

    def __init__(self, task: Task, labels: Labels, device: torch.device) -> None:
        self.task, self.labels, self.device = task, labels, device
        self.is_free = torch.tensor([label in (None, task.sink) for label in labels], device=device)

    @property
    def word_work(self) -> float:
        return WORK_PER_LOGIT * len(self.task.outputs)

    def signed_margin(self, logits: Tensor, states: Tensor) -> Tensor:
        return self._signed_margin(logits, states).masked_fill_(self.is_free[states], torch.inf)

    def signed_margin_along(self, logits: Tensor, words: Tensor, states: Tensor) -> Tensor:
        """[word, length + 1] for the logits of all prefixes. It means nothing after a prefix that differs."""
        signed_margin = self.signed_margin(logits, states)
        if self.task.sink is None:
            return signed_margin
        # An automaton may go on living after a symbol that its own label rules out; the model's word is dead there.
        is_dead = (self._allowing(logits, words, states) < 0).cummax(1).values
        return signed_margin.masked_fill_(is_dead & ~self.is_free[states], -torch.inf)

    @cached_property
    def _columns(self) -> Tensor:
        return torch.tensor(symbol_columns(self.task), device=self.device)

    def _allowing(self, logits: Tensor, words: Tensor, states: Tensor) -> Tensor:
        """[word, length + 1] the score that each prefix's last symbol had before it came; negative if forbidden."""
        readout = self.task.readout
        assert isinstance(readout, Support)
        allowing = readout.scores(logits[:, :-1]).gather(2, self._columns[words][..., None])[..., 0]
        if not self.task.has_empty:
            allowing[:, 0] = torch.inf
        return torch.nn.functional.pad(allowing, (1, 0), value=torch.inf)

    @abstractmethod
    def _signed_margin(self, logits: Tensor, states: Tensor) -> Tensor: ...


class _ByLead(Comparator):
    """The best score of the state's label, less the best of any other."""

    def __init__(self, task: Task, labels: Labels, device: torch.device, readout: Ranked) -> None:
        super().__init__(task, labels, device)
        self.readout = readout
        self.claimed = torch.from_numpy(label_numbers(labels, readout.known_labels)).to(device)
        self.scored = torch.from_numpy(readout.label_of).to(device)

    def _signed_margin(self, logits: Tensor, states: Tensor) -> Tensor:
        scores, is_own = self.readout.scores(logits), self.claimed[states][..., None] == self.scored
        own = scores + torch.where(is_own, 0.0, -torch.inf)
        others = scores + torch.where(is_own, -torch.inf, 0.0)
        return _greatest(own) - _greatest(others)

    def _allowing(self, logits: Tensor, words: Tensor, states: Tensor) -> Tensor:
        labels = self.labels
        allows = self.task.allows([label or "" for label in labels]) | np.array([[own is None] for own in labels])
        allowing = torch.from_numpy(2.0 * allows - 1).to(logits)[states[:, :-1], words]
        return torch.nn.functional.pad(allowing, (1, 0), value=torch.inf)


class _BySigns(Comparator):
    def __init__(self, task: Task, labels: Labels, device: torch.device, readout: Support) -> None:
        super().__init__(task, labels, device)
        self.readout = readout
        distinct, label_of = label_groups(labels)
        self.claimed = torch.from_numpy(label_of).to(device)
        signs = [readout.signs(label) for label in distinct]
        self.is_impossible = torch.tensor([row is None for row in signs], device=device)
        rows = [np.ones(len(task.outputs)) if row is None else row for row in signs]
        self.signs = torch.tensor(np.array(rows), dtype=torch.float32, device=device)

    def _signed_margin(self, logits: Tensor, states: Tensor) -> Tensor:
        claimed = self.claimed[states]
        least = self.readout.scored(self.readout.scores(logits) * self.signs[claimed]).amin(-1)
        return least.masked_fill_(self.is_impossible[claimed], -torch.inf)


class _ByName(Comparator):
    """For labels that are no inequalities. They are spelt out, on the processor."""

    @property
    def word_work(self) -> float:
        return super().word_work + WORK_PER_NAMED

    def _signed_margin(self, logits: Tensor, states: Tensor) -> Tensor:
        reading = self.task.readout.read(logits.flatten(0, -2).double())
        claimed = label_numbers(self.labels, reading.names)[states.expand(logits.shape[:-1]).flatten().cpu().numpy()]
        signed_margin = np.where(claimed == reading.label, reading.margin, -reading.margin)
        return torch.from_numpy(signed_margin).to(logits).view(logits.shape[:-1])


class _ByAcceptance(Comparator):
    """For the DFA of `--accept`. The model accepts if it allows that output, and has allowed every symbol so far."""

    def __init__(self, task: Task, labels: Labels, device: torch.device, readout: Support) -> None:
        super().__init__(task, labels, device)
        self.readout = readout
        self.signs = torch.tensor([1.0 if label == ACCEPT else -1.0 for label in labels], device=device)

    def _signed_margin(self, logits: Tensor, states: Tensor) -> Tensor:
        return self._accepting(logits) * self.signs[states]

    def _accepting(self, logits: Tensor) -> Tensor:
        return self.readout.scores(logits)[..., self.task.outputs.index(str(self.task.accept))]

    def signed_margin_along(self, logits: Tensor, words: Tensor, states: Tensor) -> Tensor:
        allowed = self._allowing(logits, words, states).cummin(1).values
        signed_margin = torch.minimum(self._accepting(logits), allowed) * self.signs[states]
        return signed_margin.masked_fill_(self.is_free[states], torch.inf)


def _greatest(scores: Tensor) -> Tensor:
    is_short = scores.shape[-1] <= FEW_OUTPUTS and scores.is_cpu
    return reduce(torch.maximum, scores.unbind(-1)) if is_short else scores.amax(-1)


def comparator_for(task: Task, labels: Labels, device: torch.device) -> Comparator:
    readout = task.readout
    if isinstance(readout, Ranked):
        return _ByLead(task, labels, device, readout)
    if isinstance(readout, Support) and has_conditions(task):
        return _BySigns(task, labels, device, readout)
    return _ByName(task, labels, device)


def shown_comparator_for(task: Task, labels: Labels, device: torch.device) -> Comparator:
    """For an automaton with the labels that the user sees. With `--accept`, only its `signed_margin_along` is complete."""
    if task.accept is not None and isinstance(task.readout, Support):
        return _ByAcceptance(task, labels, device, task.readout)
    return comparator_for(task, labels, device)
