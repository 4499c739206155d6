"""Check a certificate against a model. Nothing here imports the code that finds automata or proofs.

A *certificate* is a saved proof. It claims that on every *live* word (one that has not entered the automaton's
rejecting sink) of up to `length` symbols, the model's logits give the label of the automaton's state. It also states,
for each length, a lower bound on the *margin*: the gap in logits to any other label.

The certificate's *task* says which tokens stand for a word, which *outputs* (entries of the logit vector) are read, and
which rule, the *readout*, turns them into a label. A `Claim` joins the certificate to the model, which its `backend`
runs. Each of the `METHODS` computes its own bounds on the margins, and raises `Rejected` if they fall short. From the
certificate it takes only hints, such as where to split sets of words, that cannot make those bounds unsound.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cachestate.automata.machine import as_automaton
from cachestate.automata.paths import transition_tour
from cachestate.models.transformer import Transformer
from cachestate.proof.certificate import Certificate, parse
from cachestate.proof.checker.any_length import check_reach, check_splits
from cachestate.proof.checker.cascade import check_cascade
from cachestate.proof.checker.claim import Claim, claim_of
from cachestate.proof.checker.enumeration import check_enumeration, require_margins
from cachestate.proof.checker.regions import check_regions
from cachestate.proof.checker.token_lists import restated_claim
from cachestate.proof.fields import Rejected
from cachestate.tasks.readout import Support
from cachestate.util.budget import Budget, OutOfTime
from cachestate.util.thread_pools import evaluating

METHODS: dict[str, Callable[[Claim], None]] = {
    "cascade": check_cascade,  # merge prefixes with equal key-value caches, head by head
    "bounds": check_regions,  # replay a branch and bound over sets of words
    "enumeration": check_enumeration,  # run every live word
    "counts": check_splits,  # replay a branch and bound over symbol counts, for one block with no positional encoding
    "discounted counts": check_splits,  # the same for one block with ALiBi, which discounts tokens by distance
}
SPOT_WORDS = 16  # the most words that `_check_some_words` runs, before any of the methods
LISTED_OUTPUTS = 20  # the most outputs that the message names; a language model has too many to print


@dataclass(frozen=True)
class Check:
    """The outcome of checking a certificate.

    Attributes:
        ok: Whether the certificate's claim was proved.
        message: What is proved, or why the certificate is rejected.
    """

    ok: bool
    message: str


@evaluating()  # no gradients, and no floating-point warnings
def check_certificate(model: Transformer, data: Any, budget: Budget | None = None) -> Check:
    """Check a certificate's JSON data against a model, within the budget's time and memory.

    Raises:
        Error: If the data is not a certificate, or lacks a field. A certificate that has an invalid field, or does not
            prove its claim, gives a failed `Check` instead.
    """
    try:
        certificate = parse(data)
        claim = claim_of(model, certificate, budget or Budget())
        # The optional JSON entry "task" is not `certificate.task`: it restates the claim for an automaton whose symbols
        # are lists of tokens.
        restated = f"{restated_claim(certificate, data['task'])}\nin single tokens, " if "task" in data else ""
        check_reach(model, claim)  # checks any claim about words longer than `length`, up to `certificate.reach`
        _check_some_words(claim)
        if claim.length:
            METHODS[certificate.method](claim)
    except Rejected as reason:
        return Check(False, str(reason))
    except OutOfTime:
        return Check(False, "the check ran out of time")
    return Check(True, restated + _what_is_proved(certificate))


def _check_some_words(claim: Claim) -> None:
    """Require the claimed margins in plain forward passes on a few words and their prefixes.

    This covers the empty word, which no method does, and guards against a model whose labels are decided by rounding.
    """
    moves = claim.conditions.moves  # the automaton's transitions and live states, as arrays
    # These words of the greatest claimed length are chosen to take many different transitions.
    words = transition_tour(as_automaton(claim.certificate.automaton), claim.length, SPOT_WORDS, seed=0)
    for word in words if len(words) else np.zeros((1, 0), np.int32):
        logits, states = claim.backend.prefix_logits(word[None])[0], moves.states_along(word[None])[0]
        # `has_empty_word` says whether the model gives the empty word a label.
        for length in range(0 if claim.backend.task.has_empty_word else 1, len(states)):
            if moves.live[states[length]]:
                require_margins(claim, length, logits[length, None], states[length, None])


def _what_is_proved(certificate: Certificate) -> str:
    """Describe the proved claim. It includes the whole task, since a certificate chooses its own."""
    task, automaton = certificate.task, certificate.automaton
    has_empty_word = task.has_empty_word and automaton.labels[automaton.start] is not None
    words = f"every {'live ' if task.sink else ''}{'' if has_empty_word else 'non-empty '}word"
    words += " that the automaton labels," if automaton.is_partial else ""
    lengths = (
        "every length, in exact arithmetic"
        if certificate.reach == np.inf
        else f"up to {certificate.reach:.0f} symbols, in float64"
    )
    symbols = dict(zip(task.alphabet, task.tokens.symbols))
    outputs = dict(zip(task.outputs[:LISTED_OUTPUTS], task.output_ids))
    kind, unscored = "a legal move as the argmax" if task.readout.kind == "legal" else "argmax", ""
    if isinstance(readout := task.readout, Support):
        # The label is the set of outputs with a positive logit, or with a probability above `threshold`, less the
        # `unscored` ones. If the readout `prunes`, a symbol outside that set leads to the sink.
        kind = "support" if readout.prunes else "the set of positive logits"
        kind += "" if readout.threshold is None else f" above {readout.threshold}"
        unscored = f"; not scored: {sorted(readout.unscored)[:LISTED_OUTPUTS]}" if readout.unscored else ""
    # The prompt and the suffix are the fixed tokens before and after a word. `read_at` is where logits are read.
    not_padding = "" if task.tokens.pad_token is None else f" that is not {task.tokens.pad_token}"
    where = "" if task.tokens.reads_last else f"; read at the {task.tokens.read_at} token{not_padding}"
    return (
        f"the model and the {automaton.states}-state automaton agree on {words} of {lengths}\n"
        f"margin: at least {min(certificate.margins):.3g} (a certificate claims a little less than was first proved)\n"
        f"token ids: symbols {symbols}, before each word {list(task.tokens.prompt)}, "
        f"after it {list(task.tokens.suffix)}{where}\n"
        f"labels: {kind} over {len(task.outputs)} outputs, "
        f"{'among them ' if len(outputs) < len(task.outputs) else ''}{outputs}{unscored}"
    )
