"""RASP that several strategies use."""

from collections.abc import Callable, Mapping
from typing import Any

from tracr.rasp import rasp

from cachestate.automata.machine import Automaton


def occurrences(sop: rasp.SOp, test: Callable[[Any], bool]) -> rasp.SOp:
    """How many positions so far pass `test`."""
    return rasp.SelectorWidth(rasp.Select(sop, sop, lambda key, _: test(key)))


def _one_back(key: int, query: int) -> bool:
    return key == query - 1


def previous(sop: rasp.SOp, default: int) -> rasp.SOp:
    return rasp.Aggregate(rasp.Select(rasp.indices, rasp.indices, _one_back), sop, default)


def output_of(automaton: Automaton, outputs: Mapping[str, int]) -> Callable[[int], int | None]:
    """A state's output; None for an unlabelled start, which no word comes back to."""
    return [None if label is None else outputs[label] for label in automaton.labels].__getitem__
