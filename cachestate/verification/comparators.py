"""Compares a batch of logits with the labels that a specification expects, on the device that holds the logits.

A word's *margin* is the gap in logits between its label and the next best. Its *signed margin* is positive if the model
gives it the expected label, and negative if not. It is infinite if nothing is expected, because the word's state has no
label or is the *sink*: the rejecting state after a symbol that a label forbids.

The *task* says how the model is read. Its *outputs* are the named logits, and its *readout* is its rule from logits to
labels. Each kind of readout has a comparator. A readout first turns the logits into *scores*, such as the logits
themselves, or probabilities minus a threshold. A `Ranked` readout gives the label of the highest score. `Support` gives
the set of outputs with a positive score, and normally that label *forbids* the other symbols to come next. If the task
names an `accept` output, the user sees only "accept" or "reject" in place of such a set. `Legal` requires the top
output to be in the expected set.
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
from cachestate.tasks.readout import Legal, Ranked, Support
from cachestate.tasks.task import Task

Labels = Sequence[str | None]  # [state] the label that the specification expects in each of its states

WORK_PER_LOGIT = 25  # in units of about one multiplication: a few passes over memory
WORK_PER_NAME = 2000  # for each word whose label has to be built as a string
FEW_OUTPUTS = 4  # on a CPU, torch is slow to reduce an axis this short


class Comparator(ABC):
    """Computes signed margins against a fixed list of expected labels, one for each state of the specification.

    A `states` argument holds indices into that list, and broadcasts against all axes of the logits but the last.
    """

    def __init__(self, task: Task, labels: Labels, device: torch.device) -> None:
        self.task, self.labels, self.device = task, labels, device
        # [state] whether nothing is expected there
        self.is_free = torch.tensor([label in (None, task.sink) for label in labels], device=device)

    @property
    def word_work(self) -> float:
        """The estimated work of comparing one word, in units of about one multiplication."""
        return WORK_PER_LOGIT * len(self.task.outputs)

    def signed_margin(self, logits: Tensor, states: Tensor) -> Tensor:
        """Return the signed margins [...] for logits [..., output]."""
        return self._signed_margin(logits, states).masked_fill_(self.is_free[states], torch.inf)

    def signed_margin_along(self, logits: Tensor, words: Tensor, states: Tensor) -> Tensor:
        """Return the signed margins [word, length + 1] for the logits of all prefixes of the words.

        The values after a prefix with a wrong label have no meaning.
        """
        signed_margin = self.signed_margin(logits, states)
        if self.task.sink is None:
            return signed_margin
        # The specification may stay out of the sink on a symbol that its own label forbids. A model that gives the same
        # label puts the word in the sink, so it is wrong wherever a label is expected after that.
        is_dead = (self._symbol_scores(logits, words, states) < 0).cummax(1).values
        return signed_margin.masked_fill_(is_dead & ~self.is_free[states], -torch.inf)

    def verdicts(self, logits: Tensor, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return whether each word is wrong, and the size of its margin, for logits [word, output].

        Unlike the sign of a margin, this settles ties between logits, as the readout does.
        """
        reading = self.task.readout.read(logits)
        # Like `reading.label`, the model's label for each word, `expected` holds indices into `reading.names`.
        expected, is_free = label_numbers(self.labels, reading.names)[states], self.is_free.cpu().numpy()[states]
        return (expected != reading.label) & ~is_free, np.where(is_free, np.inf, reading.margin)

    @cached_property
    def _columns(self) -> Tensor:
        """The index [symbol] of each symbol among the outputs."""
        return torch.tensor(symbol_columns(self.task), device=self.device)

    def _symbol_scores(self, logits: Tensor, words: Tensor, states: Tensor) -> Tensor:
        """Return [word, length + 1] the score that the model gave each prefix's last symbol; negative if forbidden."""
        readout = self.task.readout
        assert isinstance(readout, Support)
        scores = readout.scores(logits[:, :-1]).gather(2, self._columns[words][..., None])[..., 0]
        if not self.task.has_empty_word:  # the empty word has no label, so it forbids nothing
            scores[:, 0] = torch.inf
        return torch.nn.functional.pad(scores, (1, 0), value=torch.inf)

    @abstractmethod
    def _signed_margin(self, logits: Tensor, states: Tensor) -> Tensor: ...


class _ArgmaxComparator(Comparator):
    """For labels that are an argmax: the best score of the expected label, minus the best score of any other."""

    def __init__(self, task: Task, labels: Labels, device: torch.device, readout: Ranked) -> None:
        super().__init__(task, labels, device)
        self.readout = readout
        # Both hold indices into `known_labels`, the labels that the readout can give. Several scores may share one.
        self.label_of_state = torch.from_numpy(label_numbers(labels, readout.known_labels)).to(device)
        self.label_of_score = torch.from_numpy(readout.label_of).to(device)

    def _signed_margin(self, logits: Tensor, states: Tensor) -> Tensor:
        scores, is_expected = self.readout.scores(logits), self.label_of_state[states][..., None] == self.label_of_score
        expected = scores + torch.where(is_expected, 0.0, -torch.inf)
        others = scores + torch.where(is_expected, -torch.inf, 0.0)
        return _greatest(expected) - _greatest(others)

    def _symbol_scores(self, logits: Tensor, words: Tensor, states: Tensor) -> Tensor:
        """Return 1 where the expected label allows the symbol, and else -1.

        Until the first wrong label, the expected label is also the model's.
        """
        labels = self.labels
        allows = self.task.allows([label or "" for label in labels]) | np.array([[label is None] for label in labels])
        scores = torch.from_numpy(2.0 * allows - 1).to(logits)[states[:, :-1], words]
        return torch.nn.functional.pad(scores, (1, 0), value=torch.inf)


class _LegalComparator(Comparator):
    """For labels that list the legal outputs: the best logit among those, minus the best among the others."""

    def __init__(self, task: Task, labels: Labels, device: torch.device, readout: Legal) -> None:
        super().__init__(task, labels, device)
        self.readout = readout
        distinct, label_of = label_groups(labels)  # `label_of` [state] holds indices into `distinct`
        self.label_of_state = torch.from_numpy(label_of).to(device)
        self.signs = 2 * torch.from_numpy(readout.memberships(distinct)).to(device, torch.int8) - 1  # [label, output]

    def _signed_margin(self, logits: Tensor, states: Tensor) -> Tensor:
        return self.readout.margins(logits, self.signs[self.label_of_state[states]])

    def verdicts(self, logits: Tensor, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, top = (torch.from_numpy(array).to(self.device) for array in (states, self.readout.top_outputs(logits)))
        is_wrong = (self.signs[self.label_of_state[rows], top] < 0) & ~self.is_free[rows]
        return is_wrong.cpu().numpy(), self.signed_margin(logits.to(self.device), rows).abs().cpu().numpy()


class _SetComparator(Comparator):
    """For labels that are sets of outputs: the smallest score, after negating those of outputs outside the set."""

    def __init__(self, task: Task, labels: Labels, device: torch.device, readout: Support) -> None:
        super().__init__(task, labels, device)
        self.readout = readout
        distinct, label_of = label_groups(labels)  # `label_of` [state] holds indices into `distinct`
        self.label_of_state = torch.from_numpy(label_of).to(device)
        # For each distinct label: +1 for its members and -1 for other outputs, or None if no logits give that label.
        signs = [readout.signs(label) for label in distinct]
        self.is_impossible = torch.tensor([row is None for row in signs], device=device)
        rows = [np.ones(len(task.outputs)) if row is None else row for row in signs]
        self.signs = torch.tensor(np.array(rows), dtype=torch.float32, device=device)

    def _signed_margin(self, logits: Tensor, states: Tensor) -> Tensor:
        expected = self.label_of_state[states]
        # `scored` drops any outputs that are left out of all labels.
        least = self.readout.scored(self.readout.scores(logits) * self.signs[expected]).amin(-1)
        return least.masked_fill_(self.is_impossible[expected], -torch.inf)


class _NameComparator(Comparator):
    """For all other labels: the model's labels are computed on the CPU, and compared with the expected strings."""

    @property
    def word_work(self) -> float:
        return super().word_work + WORK_PER_NAME

    def _signed_margin(self, logits: Tensor, states: Tensor) -> Tensor:
        reading = self.task.readout.read(logits.flatten(0, -2).double())
        # Like `reading.label`, the model's label for each word, `expected` holds indices into `reading.names`.
        expected = label_numbers(self.labels, reading.names)[states.expand(logits.shape[:-1]).flatten().cpu().numpy()]
        signed_margin = np.where(expected == reading.label, reading.margin, -reading.margin)
        return torch.from_numpy(signed_margin).to(logits).view(logits.shape[:-1])


class _AcceptanceComparator(Comparator):
    """For a task with an `accept` output: a word is accepted if the model allows each symbol and then that output."""

    def __init__(self, task: Task, labels: Labels, device: torch.device, readout: Support) -> None:
        super().__init__(task, labels, device)
        self.readout = readout
        self.signs = torch.tensor([1.0 if label == ACCEPT else -1.0 for label in labels], device=device)

    def _signed_margin(self, logits: Tensor, states: Tensor) -> Tensor:
        return self._accepting(logits) * self.signs[states]

    def _accepting(self, logits: Tensor) -> Tensor:
        return self.readout.scores(logits)[..., self.task.outputs.index(str(self.task.accept))]

    def signed_margin_along(self, logits: Tensor, words: Tensor, states: Tensor) -> Tensor:
        allowed = self._symbol_scores(logits, words, states).cummin(1).values
        signed_margin = torch.minimum(self._accepting(logits), allowed) * self.signs[states]
        return signed_margin.masked_fill_(self.is_free[states], torch.inf)


def _greatest(scores: Tensor) -> Tensor:
    """Return the maximum over the last axis."""
    is_short = scores.shape[-1] <= FEW_OUTPUTS and scores.is_cpu
    return reduce(torch.maximum, scores.unbind(-1)) if is_short else scores.amax(-1)


def comparator_for(task: Task, labels: Labels, device: torch.device) -> Comparator:
    """Return the comparator for the task's readout. The labels are in the form that the readout produces."""
    readout = task.readout
    if isinstance(readout, Legal):
        return _LegalComparator(task, labels, device, readout)
    if isinstance(readout, Ranked):
        return _ArgmaxComparator(task, labels, device, readout)
    if isinstance(readout, Support) and has_conditions(task):  # true if the outputs have distinct names
        return _SetComparator(task, labels, device, readout)
    return _NameComparator(task, labels, device)


def user_comparator_for(task: Task, labels: Labels, device: torch.device) -> Comparator:
    """Return a comparator for labels in the form that the user sees.

    If the task has an `accept` output, use `signed_margin_along`: `signed_margin` reads only that output, and misses
    a symbol that an earlier prefix forbade.
    """
    if task.accept is not None and isinstance(task.readout, Support):
        return _AcceptanceComparator(task, labels, device, task.readout)
    return comparator_for(task, labels, device)
