"""What a certificate claims of one model, once the two are known to belong together."""

from dataclasses import dataclass

from cachestate.base.budget import Budget
from cachestate.proof.certificate import Certificate
from cachestate.proof.fields import Rejected
from cachestate.question.conditions import Conditions, conditions_of
from cachestate.question.reading import labels_empty_word
from cachestate.question.runner import Reference
from cachestate.transformer.base_model import config_of
from cachestate.transformer.model import Transformer, former_hashes, hash_of, network_of, unnamed


@dataclass(frozen=True)
class Claim:
    certificate: Certificate
    runner: Reference
    conditions: Conditions
    budget: Budget  # only its clock and its memory count
    positions: int  # that the model has

    @property
    def length(self) -> int:
        return self.certificate.question.length

    def require(self, length: int, bound: float) -> None:
        """`bound` is a lower bound on the margin of some words of that length. NaN is none."""
        if not bound >= (claimed := self.certificate.margins[length]):
            raise Rejected(f"at length {length} the margin is bounded by {bound:.4g}, not by {claimed:.4g}")


def claim_of(model: Transformer, certificate: Certificate, budget: Budget) -> Claim:
    question = certificate.question
    _check_weights(model, certificate)
    _check_tokens(model, certificate)
    _check_range(model, certificate)
    conditions = conditions_of(question, certificate.automaton)
    if conditions.length < question.length:
        raise Rejected(
            f"at length {conditions.length + 1} its automaton gives a label that no logits can: one not made of "
            "outputs, or one that does not follow from what the label before it forbids"
        )
    return Claim(
        certificate, Reference.of(question, network_of(model), budget.memory), conditions, budget, model.positions
    )


def _check_weights(model: Transformer, certificate: Certificate) -> None:
    """Token names are part of the hash, but naming the tokens changes no weight."""
    own, without_names = hash_of(model), hash_of(unnamed(model))
    if certificate.model_hash in (own, without_names) or certificate.unnamed_hash == own:
        return
    stored = {certificate.model_hash, certificate.unnamed_hash} - {without_names}
    if stored.isdisjoint(former_hashes(model)):
        raise Rejected("it was made for other weights")


def _check_tokens(model: Transformer, certificate: Certificate) -> None:
    question, config, weights = certificate.question, config_of(model), model.weights
    tokens, outputs = len(weights["embed.W_E"]), weights["unembed.W_U"].shape[1]
    if max(question.symbols + question.prompt + question.suffix) >= tokens or max(question.output_ids) >= max(
        outputs, 2
    ):
        raise Rejected("it has a token or an output that the model has not")
    named: tuple = config.outputs or (config.vocab if outputs == tokens else None) or ()
    named = named[::-1] + (None,) * (2 - len(named)) if outputs == 1 else named  # output 1 is the 0 beside a sign
    moved = any(name in named and named[output] != name for name, output in zip(question.outputs, question.output_ids))
    if moved or (config.vocab is not None and tuple(config.vocab[t] for t in question.symbols) != question.alphabet):
        raise Rejected("it gives tokens other names than the model does; if it was made with --vocab, give that too")
    if config.numerical_output:
        raise Rejected("the model's output is a number, not a logit")


def _check_range(model: Transformer, certificate: Certificate) -> None:
    question, automaton = certificate.question, certificate.automaton
    if len(question.prompt) + question.length + len(question.suffix) > model.positions:
        raise Rejected("its range is past the model's positions")
    if question.has_empty and not labels_empty_word(model, question.prompt, question.suffix):
        raise Rejected("it gives the empty word a label, and the model gives it none")
    if not question.has_empty and config_of(model).empty_word and (question.prompt or question.suffix):
        raise Rejected("it leaves out the empty word")
    if not question.length and (not question.has_empty or automaton.labels[automaton.start] is None):
        raise Rejected("it is about no word at all")
