"""What an automaton claims of a model's logits, as conditions that must be positive."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cachestate.automata.errors import Error
from cachestate.automata.machine import DEAD, Automaton
from cachestate.automata.paths import live_states


@dataclass(frozen=True)
class Claims:
    """For top labels, the output marked +1 beats those marked -1. Otherwise each is above or below the threshold."""

    delta: NDArray[np.int32]  # [state, symbol]
    start: int
    live: NDArray[np.bool_]  # [state] False for the sink of forbidden words, of which nothing is claimed
    signs: NDArray[np.float64]  # [state, output] 0 where nothing is claimed
    top: bool
    threshold: float | None  # a probability; None compares logits with 0

    @staticmethod
    def of(automaton: Automaton, outputs: Sequence[str], labels: str, threshold: float | None) -> "Claims":
        top, delta = labels == "argmax", np.array(automaton.delta, np.int32)
        live, signs = live_states(automaton, None if top else DEAD), np.zeros((automaton.states, len(outputs)))
        if len(set(outputs)) < len(outputs):
            raise Error("two outputs have the same name")
        for state, label in enumerate(automaton.labels):
            if label is None or not live[state]:
                continue
            named = (
                [label] if top else [re.sub(r"\\(.)", r"\1", n) for n in re.findall(r"(?:\\.|[^,\\])+", label, re.S)]
            )
            if not set(named) <= set(outputs):
                raise Error(f'the label "{label}" of state {state} is not made of outputs')
            if not top and [symbol in named for symbol in automaton.alphabet] != live[delta[state]].tolist():
                raise Error(f"the moves from state {state} into the sink are not those that its label forbids")
            signs[state] = [1 if output in named else -1 for output in outputs]
        return Claims(delta, automaton.start, live, signs, top, threshold)

    def conditions(self, state: int) -> NDArray[np.float64]:
        """[condition, output] linear in the logits. There are none such for a threshold."""
        assert self.threshold is None
        signs, unit = self.signs[state], np.eye(self.signs.shape[1])
        return (signs > 0) - unit[signs < 0] if self.top else (unit * signs)[signs != 0]

    def margins(self, logits: Tensor, states: NDArray) -> Tensor:
        """The least condition, for logits [..., output] and states [...]; infinite where there is none."""
        signs = torch.from_numpy(self.signs[states]).to(logits)
        if self.top:
            return torch.where(signs < 0, (logits * (signs > 0)).sum(-1, keepdim=True) - logits, torch.inf).amin(-1)
        scores = logits if self.threshold is None else logits.softmax(-1) - self.threshold
        return torch.where(signs != 0, signs * scores, torch.inf).amin(-1)
