"""Certificates as typed values, and their conversion to and from JSON.

A certificate claims that a model agrees with an automaton on all words up to a length. A stored one may come from
anyone, so every field is validated. Each function of `fields` returns a JSON value if it has the named type, and raises
`Rejected` otherwise: `items` is a list, `record` an object with given keys, and `index` a non-negative integer.

A certificate's *task* holds that length, and the tokens that stand for a word: a fixed prompt, one token per symbol,
and a fixed suffix. `read_at` says at which token the logits are read, skipping any `pad_token`, and the *outputs* are
the entries of the logit vector that are used. The task's *readout* turns them into a label, in one of four ways:

- "argmax": the label is the top output.
- "legal": the automaton's label is a set of outputs, and the top output must be in it.
- "set": the label is the set of outputs with a positive logit.
- "support": it is that same set or, given a `threshold`, the set of outputs with a higher probability. The set says
  which symbols may come next, and any other symbol leads to the automaton's rejecting sink.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cachestate.automata.formats import json_file
from cachestate.automata.moore import Moore
from cachestate.proof import fields, stored_hints
from cachestate.proof.fields import Rejected
from cachestate.proof.hints import Hints
from cachestate.tasks.encoding import SymbolEncoding
from cachestate.tasks.options import CHOICES
from cachestate.tasks.readout import Argmax, Legal, Readout, Support
from cachestate.tasks.scope import UpTo
from cachestate.tasks.task import Task
from cachestate.util.errors import Error

FORMAT, VERSION = "cachestate-certificate", 3
# How the claim is checked, in order: by merging equal key-value caches, by branch and bound over sets of words, by
# running every word, or by branch and bound over counts of symbols, which are plain or weighted by ALiBi's decay.
METHODS = "cascade", "bounds", "enumeration", "counts", "discounted counts"
KEYS = (
    "model_hash", "automaton", "symbols", "prompt", "suffix", "outputs", "labels", "threshold", "empty_word",
    "length", "margins", "method",
)  # fmt: skip
# The keys for the saved choices of branch and bound, by format version. `parse` requires older ones, but ignores them.
HINT_KEYS = {1: ("cases",), 2: stored_hints.KEYS, VERSION: stored_hints.KEYS}


@dataclass(frozen=True)
class Certificate:
    """The claim that the model gives the automaton's label on every word of the task, with at least these margins."""

    model_hash: str  # identifies the model that the claim is about
    unnamed_hash: str | None  # if the user gave names to the model's tokens, its hash without those names
    task: Task
    automaton: Moore
    margins: tuple[float, ...]  # [word length] lower bounds on the gap in logits to any other label
    method: str  # one of `METHODS`
    hints: Hints  # for the method "bounds", the choices with which to repeat its branch and bound; otherwise empty
    # The claim also holds up to this length, which may be infinite, with the least of those margins.
    reach: float = -1
    splits: tuple[int, ...] = ()  # for the last two `METHODS`, how each node of the search tree was split


def to_dict(certificate: Certificate) -> dict[str, Any]:
    """Return the certificate as JSON data."""
    task, readout = certificate.task, certificate.task.readout
    return {
        "format": FORMAT,
        "version": VERSION,
        "model_hash": certificate.model_hash,
        **({} if certificate.unnamed_hash is None else {"unnamed_hash": certificate.unnamed_hash}),
        "automaton": json_file.to_dict(certificate.automaton),
        "symbols": task.tokens.symbols,
        "prompt": task.tokens.prompt,
        "suffix": task.tokens.suffix,
        "read_at": task.tokens.read_at,
        "pad_token": task.tokens.pad_token,
        "outputs": dict(zip(task.outputs, task.output_ids)),
        "labels": readout.kind,
        # `unscored` outputs are left out of every label.
        **({"unscored": sorted(readout.unscored)} if isinstance(readout, Support) and readout.unscored else {}),
        "threshold": readout.threshold if isinstance(readout, Support) else None,
        "empty_word": task.has_empty_word,  # whether the model gives the empty word a label
        "length": task.max_length,
        "margins": certificate.margins,
        "method": certificate.method,
        **stored_hints.to_dict(certificate.hints),
        **({"all_lengths": True} if certificate.reach == math.inf else {}),
        **({"reach": int(certificate.reach)} if task.max_length < certificate.reach < math.inf else {}),
        **({"region_splits": [axis + 1 for axis in certificate.splits]} if certificate.splits else {}),  # 0 is a leaf
    }


def parse(data: Any) -> Certificate:
    """Read a certificate from JSON data, in any format version.

    Raises:
        Error: If the data is not a certificate, or lacks a field.
        Rejected: If a field has an invalid value.
    """
    kind, version = (data.get("format"), data.get("version")) if isinstance(data, dict) else (None, None)
    if (type(kind), type(version)) != (str, int) or kind != FORMAT or version not in HINT_KEYS:
        raise Error(f"not a certificate of format version 1 to {VERSION}")
    if missing := [key for key in KEYS + HINT_KEYS[version] if key not in data]:
        raise Error(f'the certificate is damaged: it has no "{missing[0]}"')
    automaton = parse_automaton(data["automaton"])
    task = _task(data, automaton)
    margins = tuple(fields.number(margin, "a margin") for margin in fields.items(data["margins"], "margins"))
    if len(margins) != task.max_length + 1 or min(margins) <= 0:
        raise Rejected("it does not give a positive margin for every length")
    is_endless = fields.exactly(bool, data.get("all_lengths", False), "all_lengths")
    return Certificate(
        model_hash=fields.exactly(str, data["model_hash"], "model_hash"),
        unnamed_hash=fields.exactly(str, data["unnamed_hash"], "unnamed_hash") if "unnamed_hash" in data else None,
        task=task,
        automaton=automaton,
        margins=margins,
        method=fields.one_of(METHODS, data["method"], "method"),
        hints=stored_hints.parse(data) if version == VERSION else Hints(),
        reach=math.inf if is_endless else max(fields.number(data.get("reach", 0), "reach"), task.max_length),
        splits=tuple(axis - 1 for axis in fields.indices(data.get("region_splits", []), "region_splits")),
    )


def parse_automaton(data: Any) -> Moore:
    """Parse the automaton strictly. The reader of automaton files would accept "3" for 3, and add missing moves."""
    record = fields.record(data, json_file.REQUIRED, "automaton")
    alphabet = [fields.exactly(str, symbol, "a symbol") for symbol in fields.items(record["alphabet"], "alphabet")]
    # `delta` [state, symbol] is the transition table.
    delta = [fields.indices(row, "a row of delta") for row in fields.items(record["delta"], "delta")]
    labels = [
        None if label is None else fields.exactly(str, label, "a label")
        for label in fields.items(record["labels"], "labels")
    ]
    try:
        return Moore(alphabet, delta, labels, fields.index(record["start"], "start"))
    except Error as error:
        raise Rejected(f"its automaton is not one: {error}") from error


def _task(data: Mapping[str, Any], automaton: Moore) -> Task:
    """Parse the token ids, the readout and the range of lengths."""
    symbols = fields.indices(data["symbols"], "symbols")
    if len(symbols) != len(automaton.alphabet) or len(set(symbols)) < len(symbols):
        raise Rejected("its tokens are not one id for each symbol")
    given = fields.exactly(dict, data["outputs"], "outputs")
    name_of = {
        fields.index(output, "an output's id"): fields.exactly(str, name, "an output") for name, output in given.items()
    }
    if not given or len(name_of) < len(given):
        raise Rejected("its outputs are not one id for each name")
    output_ids = tuple(sorted(name_of))  # labels list their outputs in this order, whatever the JSON's key order
    outputs = tuple(name_of[output] for output in output_ids)

    threshold = None if data["threshold"] is None else fields.number(data["threshold"], "threshold")
    labels = fields.one_of(("argmax", "legal", "support", "set"), data["labels"], "labels")
    is_support = labels == "support"
    listed = fields.items(data.get("unscored", []), "unscored")
    unscored = frozenset(fields.exactly(str, name, "an unscored output") for name in listed)
    if unscored and not (is_support and unscored <= set(outputs) - set(automaton.alphabet)):
        raise Rejected("only outputs that are no symbols can go unscored, and only with labels by support")
    if threshold is not None and not (is_support and 0 <= threshold <= 1):
        raise Rejected("a threshold is a probability, and only for labels by support")
    if is_support and not set(automaton.alphabet) <= set(outputs):
        raise Rejected("with labels by support, every symbol must be an output")
    readout: Readout = Legal(outputs) if labels == "legal" else Argmax(outputs)
    return Task(
        alphabet=tuple(automaton.alphabet),
        encoding=SymbolEncoding(
            prompt=fields.indices(data["prompt"], "prompt"),
            symbols=symbols,
            suffix=fields.indices(data["suffix"], "suffix"),
            read_at=fields.one_of(CHOICES["read_at"], data.get("read_at", "last"), "read_at"),
            pad_token=None if data.get("pad_token") is None else fields.index(data["pad_token"], "pad_token"),
        ),
        outputs=outputs,
        output_ids=output_ids,
        scope=UpTo(fields.index(data["length"], "length")),
        has_empty_word=fields.exactly(bool, data["empty_word"], "empty_word"),
        readout=Support(outputs, threshold, is_support, unscored) if labels in ("support", "set") else readout,
    )
