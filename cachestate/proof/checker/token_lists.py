"""Check the part of a certificate that restates its claim for symbols that are lists of tokens.

A certificate proves that a model agrees with an automaton over single tokens. Its optional entry "task" gives an
automaton over symbols, and a *substitution*: the tokens that spell each symbol, and the token (the *answer*) that
stands for each label. With *feedback*, the answer after each symbol is written into the input before the next symbol.

The proved automaton must be the *image* of the one over symbols, which gives each word's tokens that word's answer (see
`automata/substitution.py`). The proof must also cover as many tokens as the longest word has. The functions of `fields`
return a JSON value if it has the expected type, and raise `Rejected` otherwise.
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

# The keys of the entry "task". "symbols" holds the spellings, and "outputs" the answers.
KEYS = "automaton", "symbols", "outputs", "feedback", "length", "image_length"


def to_dict(automaton: Moore, substitution: Substitution, length: int, image_length: int) -> dict[str, Any]:
    """Return the entry "task" for a claim about words of up to `length` symbols.

    The image depends on a maximum number of symbols. `image_length` is the one for which the proved image was built.
    """
    spellings = {symbol: list(tokens) for symbol, tokens in substitution.spellings.items()}
    values = json_file.to_dict(automaton), spellings, dict(substitution.answers), substitution.feedback
    return dict(zip(KEYS, (*values, length, image_length)))


def restated_claim(certificate: Certificate, data: Any) -> str:
    """Return a sentence that says what the certificate's claim implies about symbols. `data` is its entry "task".

    Raises:
        Rejected: If the entry is malformed, or does not follow from the claim about tokens.
    """
    entry = fields.record(data, KEYS, "task")
    automaton, substitution = parse_automaton(entry["automaton"]), _substitution(entry)
    length, image_length = (fields.index(entry[key], key) for key in ("length", "image_length"))
    # `task` is the setting of the proof. Its alphabet is single tokens, its `max_length` counts tokens, and its
    # `readout` is the rule that turns the logits of the tokens `outputs` into a label.
    task = certificate.task
    if set(substitution.spellings) != set(automaton.alphabet) or set(substitution.tokens) != set(task.alphabet):
        raise Rejected("its task does not spell each symbol in the tokens of its proof")
    if sorted(substitution.answers.values()) != sorted(task.outputs) or task.readout.kind != "argmax":
        raise Rejected("its task does not have one answer for each output of its proof")
    if substitution.feedback and task.tokens.suffix:  # the suffix is fixed tokens that follow the whole word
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
    """Parse the entry's substitution, or raise `Rejected`."""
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
    """Give the unlabelled states a label of their own, since a comparison would otherwise skip them.

    That label is "". Every other label gets the prefix "=", so that none can equal it.
    """
    return replace(as_automaton(automaton), labels=["" if label is None else f"={label}" for label in automaton.labels])
