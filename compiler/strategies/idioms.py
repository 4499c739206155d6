"""RASP expressions shared by the constructions that compile an automaton into a transformer.

RASP is a language whose programs Tracr compiles to transformer weights. An `SOp` has one value at each position.
`Select` is an attention pattern, here always causal. `SelectorWidth` counts the selected positions, and `Aggregate`
averages their values.
"""

from collections.abc import Callable, Mapping
from typing import Any

from tracr.rasp import rasp

from cachestate.automata.machine import Automaton


def occurrences(sop: rasp.SOp, test: Callable[[Any], bool]) -> rasp.SOp:
    """Return the number of positions, up to and including the current one, whose value passes `test`."""
    return rasp.SelectorWidth(rasp.Select(sop, sop, lambda key, _: test(key)))


def _one_back(key: int, query: int) -> bool:
    return key == query - 1


def previous(sop: rasp.SOp, default: int) -> rasp.SOp:
    """Return the value of `sop` at the previous position, or `default` at the first."""
    return rasp.Aggregate(rasp.Select(rasp.indices, rasp.indices, _one_back), sop, default)


def output_of(automaton: Automaton, outputs: Mapping[str, int]) -> Callable[[int], int | None]:
    """Return a function from a state to `outputs[label]`, the index of the logit for the state's output label.

    It gives None for a state without a label. That can only be a start state that no transition enters.
    """
    return [None if label is None else outputs[label] for label in automaton.labels].__getitem__
