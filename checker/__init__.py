"""Checks a certificate against a model, sharing no search code with the extractor.

The claim: on every live word of up to `length` symbols, the model's logits meet the conditions that the label
of the automaton's state sets (`transformer/claims.py`), with at least the margin given for that length.
Each method works out its own lower bounds, and takes from the certificate only hints that cannot make them wrong.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cachestate.automata.errors import Error, first_line
from cachestate.automata.formats.json_file import from_dict
from cachestate.checker.cascade import cascade_margins
from cachestate.checker.enumeration import enumerated_margins
from cachestate.checker.one_block import bounded_margins
from cachestate.checker.statement import Rejected, Statement
from cachestate.transformer.claims import Claims
from cachestate.transformer.model import Transformer

FORMAT, VERSION = "cachestate-certificate", 1
METHODS: dict[str, Callable[[Statement], list[float]]] = {
    "cascade": cascade_margins,
    "bounds": bounded_margins,
    "enumeration": enumerated_margins,
}


@dataclass(frozen=True)
class Check:
    ok: bool
    message: str  # what is proved, or why the certificate is rejected


@torch.no_grad()
def check_certificate(model: Transformer, certificate: Any) -> Check:
    if not isinstance(certificate, dict) or (certificate.get("format"), certificate.get("version")) != (
        FORMAT,
        VERSION,
    ):
        raise Error(f"not a certificate of format version {VERSION}")
    try:
        statement = _statement(model, certificate)
        claimed = certificate["margins"]
        if len(claimed) != statement.length + 1 or not claimed or not all(margin > 0 for margin in claimed):
            raise Rejected("it does not give a positive margin for every length")
        found = [_empty_margin(statement, certificate["empty_word"]), *METHODS[certificate["method"]](statement)]
        for length, (proved, margin) in enumerate(zip(found, claimed, strict=True)):
            if not proved >= margin:
                raise Rejected(f"at length {length} the margin is bounded by {proved:.4g}, not by {margin:.4g}")
    except Rejected as reason:
        return Check(False, str(reason))
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise Error(f"the certificate is damaged ({type(error).__name__}: {first_line(error)})") from error
    return Check(True, _said(statement, certificate))


def _said(statement: Statement, certificate: dict[str, Any]) -> str:
    """What is proved, with the whole question: a certificate chooses its own."""
    words = f"every {'live ' * (not statement.claims.top)}{'non-empty ' * (not certificate['empty_word'])}word"
    symbols, outputs = dict(zip(certificate["automaton"]["alphabet"], statement.symbols)), certificate["outputs"]
    threshold = "" if certificate["threshold"] is None else f" above {certificate['threshold']}"
    return (
        f"the model and the {len(statement.claims.delta)}-state automaton agree on {words} of up to "
        f"{statement.length} symbols, with margin {min(certificate['margins']):.3g}\n"
        f"token ids: symbols {symbols}, prompt {statement.prompt}, suffix {statement.suffix}\n"
        f"labels: {certificate['labels']}{threshold} over {len(outputs)} outputs, "
        f"{'among them ' * (len(outputs) > 20)}{dict(list(outputs.items())[:20])}"
    )


def _statement(model: Transformer, certificate: dict[str, Any]) -> Statement:
    automaton, outputs = from_dict(certificate["automaton"]), certificate["outputs"]
    symbols, prompt, suffix = (list(certificate[key]) for key in ("symbols", "prompt", "suffix"))
    if certificate["model_hash"] != model._hash:
        raise Rejected("it was made for other weights")
    ids, length, config = [*symbols, *prompt, *suffix, *outputs.values()], certificate["length"], model._config
    if not all(type(n) is int for n in (*ids, length)) or min(ids) < 0 or len(symbols) != len(automaton.alphabet):
        raise Rejected("its tokens are not one id for each symbol")
    named = config.outputs or config.vocab or ()
    renamed = config.vocab is not None and tuple(config.vocab[token] for token in symbols) != automaton.alphabet
    if renamed or len(set(symbols)) < len(symbols) or any(n in named and named[i] != n for n, i in outputs.items()):
        raise Rejected("it gives tokens other names than the model does")
    if len(prompt) + length + len(suffix) > model.positions or certificate["labels"] not in ("argmax", "support"):
        raise Rejected("its range or its kind of labels is not one that the model has")
    try:
        claims = Claims.of(automaton, list(outputs), certificate["labels"], certificate["threshold"])
    except Error as error:
        raise Rejected(str(error)) from error
    if (
        None in automaton.labels
        or not claims.live[claims.start]
        or (config.empty_word and (prompt or suffix) and not certificate["empty_word"])
    ):
        raise Rejected("it leaves out the empty word")
    return Statement(
        model._network.reading(outputs.values()), claims, symbols, prompt, suffix, length, certificate["cases"]
    )


def _empty_margin(statement: Statement, has_label: bool) -> float:
    if not has_label:
        return np.inf
    logits = statement.network(torch.tensor([statement.prompt + statement.suffix]))[:, -1]
    return float(statement.claims.margins(logits, np.array([statement.claims.start])))
