"""Checks the part of a certificate that restates its claim for symbols that are lists of tokens.

A certificate proves that a model agrees with an automaton over single tokens. Its optional entry "task" names an
automaton over symbols, and a substitution of tokens for those. The proved automaton must be the other's image under
that substitution (see `automata/substitution.py`), and the proof must reach the tokens of the longest word.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cachestate.automata.formats import json_file
from cachestate.automata.machine import Automaton, as_automaton
from cachestate.automata.moore import Moore
from cachestate.automata.substitution import Substitution
from cachestate.proof import fields
from cachestate.proof.certificate import Certificate, parse_automaton
from cachestate.proof.fields import Rejected
from cachestate.util.errors import Error

KEYS = "automaton", "symbols", "outputs", "feedback", "length", "image_length"


def to_dict(automaton: Moore, substitution: Substitution, length: int, image_length: int) -> dict[str, Any]:
    """Return the entry for a claim about words of up to `length` symbols. The image was made for `image_length`."""
    spellings = {symbol: list(tokens) for symbol, tokens in substitution.spellings.items()}
    values = json_file.to_dict(automaton), spellings, dict(substitution.answers), substitution.feedback
    return dict(zip(KEYS, (*values, length, image_length)))


def restated_claim(certificate: Certificate, data: Any) -> str:
    """Return what the certificate's claim implies about symbols, or raise `Rejected` if the entry does not follow."""
    entry = fields.record(data, KEYS, "task")
    automaton, substitution = parse_automaton(entry["automaton"]), _substitution(entry)
    length, image_length = (fields.index(entry[key], key) for key in ("length", "image_length"))
    task = certificate.task
    if set(substitution.spellings) != set(automaton.alphabet) or set(substitution.tokens) != set(task.alphabet):
        raise Rejected("its task does not spell each symbol in the tokens of its proof")
    if sorted(substitution.answers.values()) != sorted(task.outputs) or task.readout.kind != "argmax":
        raise Rejected("its task does not have one answer for each output of its proof")
    if substitution.feedback and task.tokens.suffix:
        raise Rejected("its task has feedback, and its proof has a suffix that is not fed back")
    if length > image_length or substitution.token_counts(length)[-1] > task.max_length:
        raise Rejected("its task has longer words than its proof")
    try:
        image = substitution.image(automaton, image_length)
    except Error as error:
        raise Rejected(f"its task has no automaton over tokens: {error}") from error
    if task.distinguishing_word(_total(certificate.automaton), _total(image)) is not None:
        raise Rejected("its proof is about another automaton than its task")
    return (
        f"the model and the task's {automaton.states}-state automaton agree on every word of up to {length} symbols"
        f"{' with feedback' * substitution.feedback}, "
        f"for the symbols {entry['symbols']} and the answers {entry['outputs']}"
    )


def _substitution(entry: Mapping[str, Any]) -> Substitution:
    spellings = {
        symbol: tuple(fields.exactly(str, token, "a token") for token in fields.items(tokens, "a symbol's tokens"))
        for symbol, tokens in fields.exactly(dict, entry["symbols"], "symbols").items()
    }
    if not spellings or not all(spellings.values()):
        raise Rejected("its task has a symbol without tokens")
    outputs = fields.exactly(dict, entry["outputs"], "outputs")
    answers = {label: fields.exactly(str, token, "an answer") for label, token in outputs.items()}
    return Substitution(spellings, answers, fields.exactly(bool, entry["feedback"], "feedback"))


def _total(automaton: Moore) -> Automaton:
    """Give the unlabelled states a label of their own, since a comparison would otherwise skip them."""
    return replace(as_automaton(automaton), labels=["" if label is None else f"={label}" for label in automaton.labels])
