"""The certificate as typed values, and as the JSON that is stored.

A stored certificate may come from anyone. `parse` lets through only values of the exact type and range that each field
should have, so that nothing after it can be fooled by, say, a list in place of an index.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from cachestate.automata.formats import json_file
from cachestate.automata.moore import Moore
from cachestate.base.arrays import FloatArray
from cachestate.base.errors import Error
from cachestate.proof.cases import Split
from cachestate.question.options import CHOICES
from cachestate.question.question import Question
from cachestate.question.readout import Argmax, Support

FORMAT, VERSION = "cachestate-certificate", 1
METHODS = "cascade", "bounds", "enumeration"
KEYS = (
    "model_hash", "automaton", "symbols", "prompt", "suffix", "outputs", "labels", "threshold", "empty_word",
    "length", "margins", "method", "cases",
)  # fmt: skip
LARGEST_INDEX = 2**31 - 1  # no table here is longer

Kind = TypeVar("Kind")


class Rejected(Exception):
    """The certificate does not prove its claim. The message says why."""


@dataclass(frozen=True)
class Hint:
    """How one case of a one-block model is split. Any hint is sound; a poor one only fails to prove the margin."""

    length: int
    state: int
    symbol: int
    axes: FloatArray  # [head, direction, d_value]
    splits: tuple[Split | None, ...]  # the tree of regions in preorder, with None for a leaf


@dataclass(frozen=True)
class Certificate:
    """Claims that on every word of the question, the model gives the automaton's label, with these margins."""

    model_hash: str
    unnamed_hash: str | None  # of the same model before `with_vocab`, if it went through that
    question: Question
    automaton: Moore
    margins: tuple[float, ...]  # [length]
    method: str
    hints: tuple[Hint, ...]


def to_dict(certificate: Certificate) -> dict[str, Any]:
    question, readout = certificate.question, certificate.question.readout
    cases = [
        {
            "length": hint.length,
            "state": hint.state,
            "symbol": hint.symbol,
            "axes": hint.axes.tolist(),
            "splits": [split and [split.kind, split.place] for split in hint.splits],
        }
        for hint in certificate.hints
    ]
    return {
        "format": FORMAT,
        "version": VERSION,
        "model_hash": certificate.model_hash,
        **({} if certificate.unnamed_hash is None else {"unnamed_hash": certificate.unnamed_hash}),
        "automaton": json_file.to_dict(certificate.automaton),
        "symbols": question.symbols,
        "prompt": question.prompt,
        "suffix": question.suffix,
        **({} if question.reads_last else {"read_at": question.read_at, "pad_token": question.pad_token}),
        "outputs": dict(zip(question.outputs, question.output_ids)),
        "labels": "support" if isinstance(readout, Support) else "argmax",
        "threshold": readout.threshold if isinstance(readout, Support) else None,
        "empty_word": question.has_empty,
        "length": question.length,
        "margins": certificate.margins,
        "method": certificate.method,
        "cases": cases,
    }


def parse(data: Any) -> Certificate:
    """Raises `Error` for what is no certificate at all, and `Rejected` for one with a field that cannot be right."""
    header = (data.get("format"), data.get("version")) if isinstance(data, dict) else (None, None)
    if tuple(map(type, header)) != (str, int) or header != (FORMAT, VERSION):
        raise Error(f"not a certificate of format version {VERSION}")
    if missing := [key for key in KEYS if key not in data]:
        raise Error(f'the certificate is damaged: it has no "{missing[0]}"')
    automaton = _automaton(data["automaton"])
    question = _question(data, automaton)
    margins = tuple(_number(margin, "a margin") for margin in _list(data["margins"], "margins"))
    if len(margins) != question.length + 1 or min(margins) <= 0:
        raise Rejected("it does not give a positive margin for every length")
    return Certificate(
        model_hash=_exactly(str, data["model_hash"], "model_hash"),
        unnamed_hash=_exactly(str, data["unnamed_hash"], "unnamed_hash") if "unnamed_hash" in data else None,
        question=question,
        automaton=automaton,
        margins=margins,
        method=_one_of(METHODS, data["method"], "method"),
        hints=tuple(map(_hint, _list(data["cases"], "cases"))),
    )


def _automaton(data: Any) -> Moore:
    """Stricter than the reader of automaton files, which forgives "3" for 3 and fills in missing moves."""
    fields = _object(data, json_file.REQUIRED, "automaton")
    alphabet = [_exactly(str, symbol, "a symbol") for symbol in _list(fields["alphabet"], "alphabet")]
    delta = [_indices(row, "a row of delta") for row in _list(fields["delta"], "delta")]
    labels = [None if label is None else _exactly(str, label, "a label") for label in _list(fields["labels"], "labels")]
    try:
        return Moore(alphabet, delta, labels, _index(fields["start"], "start"))
    except Error as error:
        raise Rejected(f"its automaton is not one: {error}") from error


def _question(data: Mapping[str, Any], automaton: Moore) -> Question:
    symbols = _indices(data["symbols"], "symbols")
    if len(symbols) != len(automaton.alphabet) or len(set(symbols)) < len(symbols):
        raise Rejected("its tokens are not one id for each symbol")
    given = _exactly(dict, data["outputs"], "outputs")
    name_of = {_index(output, "an output's id"): _exactly(str, name, "an output") for name, output in given.items()}
    if not given or len(name_of) < len(given):
        raise Rejected("its outputs are not one id for each name")
    output_ids = tuple(sorted(name_of))  # a set of outputs is spelt in this order, however the JSON was saved
    outputs = tuple(name_of[output] for output in output_ids)

    threshold = None if data["threshold"] is None else _number(data["threshold"], "threshold")
    support = _one_of(("argmax", "support"), data["labels"], "labels") == "support"
    if threshold is not None and not (support and 0 <= threshold <= 1):
        raise Rejected("a threshold is a probability, and only for labels by support")
    if support and not set(automaton.alphabet) <= set(outputs):
        raise Rejected("with labels by support, every symbol must be an output")
    return Question(
        alphabet=tuple(automaton.alphabet),
        symbols=symbols,
        prompt=_indices(data["prompt"], "prompt"),
        suffix=_indices(data["suffix"], "suffix"),
        outputs=outputs,
        output_ids=output_ids,
        length=_index(data["length"], "length"),
        has_empty=_exactly(bool, data["empty_word"], "empty_word"),
        readout=Support(outputs, threshold) if support else Argmax(outputs),
        read_at=_one_of(CHOICES["read_at"], data.get("read_at", "last"), "read_at"),
        pad_token=None if data.get("pad_token") is None else _index(data["pad_token"], "pad_token"),
    )


def _hint(data: Any) -> Hint:
    fields = _object(data, ("length", "state", "symbol", "axes", "splits"), "a case")
    axes = [
        [[_number(entry, "an entry of an axis") for entry in _list(axis, "an axis")] for axis in _list(head, "axes")]
        for head in _list(fields["axes"], "axes")
    ]
    shapes = {(len(head), len(axis)) for head in axes for axis in head}
    if len(shapes) != 1 or not all(axes):
        raise Rejected("a case's axes are not the same number of directions for each head, all of one size")
    length, state, symbol = (_index(fields[key], f"a case's {key}") for key in ("length", "state", "symbol"))
    return Hint(length, state, symbol, np.array(axes), tuple(map(_split, _list(fields["splits"], "splits"))))


def _split(data: Any) -> Split | None:
    if data is None:
        return None
    if len(_list(data, "a split")) != 2:
        raise Rejected("a split is not a kind and a place")
    kind = _one_of(("position", "axis"), data[0], "a split's kind")
    return Split("position" if kind == "position" else "axis", _index(data[1], "a split's place"))


def _exactly(kind: type[Kind], value: Any, what: str) -> Kind:
    """No subclass will do: True is an int."""
    if type(value) is not kind:
        raise Rejected(f"{what} is of type {type(value).__name__}, not {kind.__name__}")
    return value


def _list(value: Any, what: str) -> list[Any]:
    return _exactly(list, list(value) if type(value) is tuple else value, what)


def _object(value: Any, keys: tuple[str, ...], what: str) -> dict[str, Any]:
    fields = _exactly(dict, value, what)
    if missing := [key for key in keys if key not in fields]:
        raise Rejected(f'{what} has no "{missing[0]}"')
    return fields


def _one_of(choices: tuple[str, ...], value: Any, what: str) -> str:
    if _exactly(str, value, what) not in choices:
        raise Rejected(f"{what} is none of {', '.join(choices)}")
    return str(value)


def _index(value: Any, what: str) -> int:
    if not 0 <= _exactly(int, value, what) <= LARGEST_INDEX:
        raise Rejected(f"{what} is negative, or too large")
    return int(value)


def _indices(value: Any, what: str) -> tuple[int, ...]:
    return tuple(_index(entry, f"an entry of {what}") for entry in _list(value, what))


def _number(value: Any, what: str) -> float:
    """JSON tools write 1.0 as 1."""
    if type(value) is int and abs(value) <= 2**63:
        return float(value)
    if not (isinstance(value, float) and math.isfinite(value)):
        raise Rejected(f"{what} is not a finite number")
    return float(value)
