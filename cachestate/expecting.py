"""From `--expect` to a machine on the model's alphabet, and whether its labels or its probabilities are compared."""

import os
from dataclasses import replace
from typing import Any

from cachestate.automata.compare import opened, reordered, symbol_order
from cachestate.automata.machine import Automaton, Weighted
from cachestate.automata.processes.process import Chain
from cachestate.base.errors import Error, notify
from cachestate.question.options import BY_FUTURES, Options
from cachestate.question.predicting import is_language_model, need_language_model
from cachestate.question.question import Question
from cachestate.question.readout import Argmax
from cachestate.sources import RaspSource, load_automaton, load_source
from cachestate.verdict import Expected

NAMED_LABELS = 4  # in a warning


def expected_of(source: Any, question: Question, options: Options, origin: Any = None) -> list[Expected]:
    """None or one. It is read before the extraction starts, so that a mistake in it costs no time.

    `origin` is what `verify` was given, and made the source from.
    """
    if source is None:
        return []
    name = _name(source, "the expected automaton") if origin is None else _name(origin, "its source")
    loaded = load_source(source, question.alphabet)
    if isinstance(loaded, Weighted):
        matrices = loaded.matrices[symbol_order(loaded.alphabet, question.alphabet)]
        return [_by_number(name, replace(loaded, alphabet=question.alphabet, matrices=matrices), question, options)]

    automaton = reordered(load_automaton(loaded, max_length=question.length), question.alphabet)
    if isinstance(loaded, RaspSource) and question.has_empty:  # RASP says nothing of the empty word
        automaton = opened(automaton)
    labels = [label for label in dict.fromkeys(automaton.labels) if label is not None]
    is_unnamed = isinstance(question.readout, Argmax) and not set(labels) & set(question.outputs)
    if automaton.emissions and (
        options.fit in BY_FUTURES or question.emissions or (is_unnamed and is_language_model(question))
    ):
        Chain.of(automaton)  # which needs emissions for every label
        return [_by_number(name, automaton, question, options)]
    if options.fit in BY_FUTURES:
        raise Error(f"with --fit {options.fit} probabilities are compared, and {name} has none; leave out --fit")
    if is_unnamed:
        notify(
            f"no output of the model has the name of an expected label ({', '.join(labels[:NAMED_LABELS])}), "
            "so every word differs; name the outputs, in their order, with --outputs"
        )
    return [Expected(name, automaton)]


def _by_number(name: str, machine: Automaton | Weighted, question: Question, options: Options) -> Expected:
    need_language_model(question, f"comparing with the probabilities of {name}")
    if options.certify:
        raise Error(f"{name} is compared by its probabilities, and --certify and --certificate are for labels")
    return Expected(name, machine, by_number=True)


def _name(source: Any, otherwise: str) -> str:
    text = os.fspath(source) if isinstance(source, str | os.PathLike) else otherwise
    return text if text.isprintable() else repr(text)
