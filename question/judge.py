"""Logits held against the labels of an automaton's states, on the device where the logits are.

A word's *slack* is its margin if the model gives it its state's label, and is negative if the model does not. A state
that claims nothing, because it has no label or is the sink, has infinite slack.
"""

from abc import ABC, abstractmethod
from functools import cached_property, reduce

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.machine import Automaton
from cachestate.automata.moore import ACCEPT
from cachestate.automata.paths import label_groups, label_numbers
from cachestate.question.conditions import has_conditions
from cachestate.question.predicting import symbol_columns
from cachestate.question.question import Question
from cachestate.question.readout import Ranked, Support

WORK_PER_LOGIT = 25  # a few passes over memory
WORK_PER_NAMED = 2000  # for each word whose label is spelt out
FEW_OUTPUTS = 4  # torch reduces so short an axis slowly on a processor


class Judge(ABC):
    """Labels are the readout's own. States broadcast against all axes of the logits but the last."""

    def __init__(self, question: Question, automaton: Automaton, device: torch.device) -> None:
        self.question, self.automaton, self.device = question, automaton, device
        self.is_free = torch.tensor([label in (None, question.sink) for label in automaton.labels], device=device)

    @property
    def word_work(self) -> float:
        return WORK_PER_LOGIT * len(self.question.outputs)

    def slack(self, logits: Tensor, states: Tensor) -> Tensor:
        return self._slack(logits, states).masked_fill_(self.is_free[states], torch.inf)

    def slack_along(self, logits: Tensor, words: Tensor, states: Tensor) -> Tensor:
        """[word, length + 1] for the logits of all prefixes. It means nothing after a prefix that differs."""
        slack = self.slack(logits, states)
        if self.question.sink is None:
            return slack
        # An automaton may go on living after a symbol that its own label rules out; the model's word is dead there.
        is_dead = (self._allowing(logits, words, states) < 0).cummax(1).values
        return slack.masked_fill_(is_dead & ~self.is_free[states], -torch.inf)

    @cached_property
    def _columns(self) -> Tensor:
        return torch.tensor(symbol_columns(self.question), device=self.device)

    def _allowing(self, logits: Tensor, words: Tensor, states: Tensor) -> Tensor:
        """[word, length + 1] the score that each prefix's last symbol had before it came; negative if forbidden."""
        readout = self.question.readout
        assert isinstance(readout, Support)
        allowing = readout.scores(logits[:, :-1]).gather(2, self._columns[words][..., None])[..., 0]
        if not self.question.has_empty:
            allowing[:, 0] = torch.inf
        return torch.nn.functional.pad(allowing, (1, 0), value=torch.inf)

    @abstractmethod
    def _slack(self, logits: Tensor, states: Tensor) -> Tensor: ...


class _ByLead(Judge):
    """The best score of the state's label, less the best of any other."""

    def __init__(self, question: Question, automaton: Automaton, device: torch.device, readout: Ranked) -> None:
        super().__init__(question, automaton, device)
        self.readout = readout
        self.claimed = torch.from_numpy(label_numbers(automaton, readout.known_labels)).to(device)
        self.scored = torch.from_numpy(readout.label_of).to(device)

    def _slack(self, logits: Tensor, states: Tensor) -> Tensor:
        scores, is_own = self.readout.scores(logits), self.claimed[states][..., None] == self.scored
        own = scores + torch.where(is_own, 0.0, -torch.inf)
        others = scores + torch.where(is_own, -torch.inf, 0.0)
        return _greatest(own) - _greatest(others)

    def _allowing(self, logits: Tensor, words: Tensor, states: Tensor) -> Tensor:
        labels = self.automaton.labels
        allows = self.question.allows([label or "" for label in labels]) | np.array([[own is None] for own in labels])
        allowing = torch.from_numpy(2.0 * allows - 1).to(logits)[states[:, :-1], words]
        return torch.nn.functional.pad(allowing, (1, 0), value=torch.inf)


class _BySigns(Judge):
    def __init__(self, question: Question, automaton: Automaton, device: torch.device, readout: Support) -> None:
        super().__init__(question, automaton, device)
        self.readout = readout
        labels, label_of = label_groups(automaton)
        self.claimed = torch.from_numpy(label_of).to(device)
        signs = [readout.signs(label) for label in labels]
        self.is_impossible = torch.tensor([row is None for row in signs], device=device)
        rows = [np.ones(len(question.outputs)) if row is None else row for row in signs]
        self.signs = torch.tensor(np.array(rows), dtype=torch.float32, device=device)

    def _slack(self, logits: Tensor, states: Tensor) -> Tensor:
        claimed = self.claimed[states]
        least = self.readout.scored(self.readout.scores(logits) * self.signs[claimed]).amin(-1)
        return least.masked_fill_(self.is_impossible[claimed], -torch.inf)


class _ByName(Judge):
    """For labels that are no inequalities. They are spelt out, on the processor."""

    @property
    def word_work(self) -> float:
        return super().word_work + WORK_PER_NAMED

    def _slack(self, logits: Tensor, states: Tensor) -> Tensor:
        reading = self.question.readout.read(logits.flatten(0, -2).double())
        claimed = label_numbers(self.automaton, reading.names)[states.expand(logits.shape[:-1]).flatten().cpu().numpy()]
        slack = np.where(claimed == reading.label, reading.margin, -reading.margin)
        return torch.from_numpy(slack).to(logits).view(logits.shape[:-1])


class _ByAcceptance(Judge):
    """For the DFA of `--accept`. The model accepts if it allows that output, and has allowed every symbol so far."""

    def __init__(self, question: Question, automaton: Automaton, device: torch.device, readout: Support) -> None:
        super().__init__(question, automaton, device)
        self.readout = readout
        self.signs = torch.tensor([1.0 if label == ACCEPT else -1.0 for label in automaton.labels], device=device)

    def _slack(self, logits: Tensor, states: Tensor) -> Tensor:
        return self._accepting(logits) * self.signs[states]

    def _accepting(self, logits: Tensor) -> Tensor:
        return self.readout.scores(logits)[..., self.question.outputs.index(str(self.question.accept))]

    def slack_along(self, logits: Tensor, words: Tensor, states: Tensor) -> Tensor:
        allowed = self._allowing(logits, words, states).cummin(1).values
        slack = torch.minimum(self._accepting(logits), allowed) * self.signs[states]
        return slack.masked_fill_(self.is_free[states], torch.inf)


def _greatest(scores: Tensor) -> Tensor:
    is_short = scores.shape[-1] <= FEW_OUTPUTS and scores.is_cpu
    return reduce(torch.maximum, scores.unbind(-1)) if is_short else scores.amax(-1)


def judge_for(question: Question, automaton: Automaton, device: torch.device) -> Judge:
    readout = question.readout
    if isinstance(readout, Ranked):
        return _ByLead(question, automaton, device, readout)
    if isinstance(readout, Support) and has_conditions(question):
        return _BySigns(question, automaton, device, readout)
    return _ByName(question, automaton, device)


def shown_judge_for(question: Question, automaton: Automaton, device: torch.device) -> Judge:
    """For an automaton with the labels that the user sees. With `--accept`, only its `slack_along` is complete."""
    if question.accept is not None and isinstance(question.readout, Support):
        return _ByAcceptance(question, automaton, device, question.readout)
    return judge_for(question, automaton, device)
