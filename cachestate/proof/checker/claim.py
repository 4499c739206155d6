"""Check that a certificate belongs to a model, and state what it claims about that model.

A *certificate* is a saved proof. It claims that the model gives each word the same *label*, such as "accept", as an
automaton. For each length it claims a lower bound on the *margin*: how far the logits are from giving another label.

The certificate's *task* says which tokens stand for a word (a fixed prompt, one token for each symbol, and a fixed
suffix), which logits make the label (the names `outputs`, at the indices `output_ids`), and whether the empty word is
included (`has_empty_word`). Its *range* is the word lengths up to `max_length`.
"""

from dataclasses import dataclass

from cachestate.backends.reference import ReferenceBackend
from cachestate.models.model import config_of
from cachestate.models.transformer import Transformer, as_loaded, former_hashes, hash_of, network_of
from cachestate.proof.certificate import Certificate
from cachestate.proof.fields import Rejected
from cachestate.tasks.conditions import Conditions, conditions_of
from cachestate.tasks.encoding import labels_empty_word
from cachestate.util.budget import Budget


@dataclass(frozen=True)
class Claim:
    """A certificate together with the model that it is about, and the conditions that the logits must meet."""

    certificate: Certificate
    backend: ReferenceBackend  # runs the model on the task's words, in float64
    conditions: Conditions  # each automaton state's label, as inequalities on the logits
    budget: Budget  # the time and memory that checking the claim may take
    positions: int  # the model's context length

    @property
    def length(self) -> int:
        """The greatest word length that the claim covers."""
        return self.certificate.task.max_length

    def require(self, length: int, bound: float) -> None:
        """Raise `Rejected` unless `bound`, a margin bound for some words of that length, reaches the claimed margin.

        A bound of NaN is rejected.
        """
        if not bound >= (claimed := self.certificate.margins[length]):
            raise Rejected(f"at length {length} the margin is bounded by {bound:.4g}, not by {claimed:.4g}")


def claim_of(model: Transformer, certificate: Certificate, budget: Budget) -> Claim:
    """Return the claim, or raise `Rejected` if the certificate does not fit the model's weights, tokens or range."""
    task = certificate.task
    _check_weights(model, certificate)
    _check_tokens(model, certificate)
    _check_range(model, certificate)
    conditions = conditions_of(task, certificate.automaton)
    # A label may list the symbols that can come next. Exactly the other symbols must then lead to a rejecting sink.
    if conditions.length < task.max_length:  # up to `conditions.length`, some logits could give every word its label
        raise Rejected(
            f"at length {conditions.length + 1} its automaton gives a label that no logits can: one not made of "
            "outputs, or one that does not follow from what the label before it forbids"
        )
    return Claim(
        certificate, ReferenceBackend.of(task, network_of(model), budget.memory), conditions, budget, model.positions
    )


def _check_weights(model: Transformer, certificate: Certificate) -> None:
    """Require the certificate's hash to be the model's, as computed by this release or an earlier one.

    Token names are part of the hash, but naming the tokens changes no weight. So the hashes from before the user named
    them count too. For the model that is the hash of `as_loaded(model)`, and for the certificate its `unnamed_hash`.
    """
    own, without_names = hash_of(model), hash_of(as_loaded(model))
    if certificate.model_hash in (own, without_names) or certificate.unnamed_hash == own:
        return
    stored = {certificate.model_hash, certificate.unnamed_hash} - {without_names}
    if stored.isdisjoint(former_hashes(model)):  # the hashes that earlier releases gave this checkpoint
        raise Rejected("it was made for other weights")


def _check_tokens(model: Transformer, certificate: Certificate) -> None:
    """Require the model to have the task's tokens and outputs under the same names, and its outputs to be logits."""
    task, config, weights = certificate.task, config_of(model), model.weights
    tokens, outputs = len(weights["embed.W_E"]), weights["unembed.W_U"].shape[1]
    token_ids = task.tokens.symbols + task.tokens.prompt + task.tokens.suffix
    # A model with one logit counts as having two outputs: that logit, and a constant 0.
    if max(token_ids) >= tokens or max(task.output_ids) >= max(outputs, 2):
        raise Rejected("it has a token or an output that the model has not")
    # The model's name for each output. A language model's outputs are named by its vocabulary.
    named: tuple = config.outputs or (config.vocab if outputs == tokens else None) or ()
    # A model with one logit stores the name of the negative class (the constant 0) first, so its names are reversed.
    named = named[::-1] + (None,) * (2 - len(named)) if outputs == 1 else named
    misnamed = any(name in named and named[output] != name for name, output in zip(task.outputs, task.output_ids))
    if misnamed or (config.vocab is not None and tuple(config.vocab[t] for t in task.tokens.symbols) != task.alphabet):
        raise Rejected("it gives tokens other names than the model does; if it was made with `vocab=`, give that too")
    if config.numerical_output:
        raise Rejected("the model's output is a number, not a logit")


def _check_range(model: Transformer, certificate: Certificate) -> None:
    """Require the longest words to fit the model, and the claim to include the empty word if the model labels it."""
    task, automaton = certificate.task, certificate.automaton
    if task.encoding.token_count(task.max_length) > model.positions:
        raise Rejected("its range is past the model's positions")
    if task.has_empty_word and not labels_empty_word(model, task.tokens.prompt, task.tokens.suffix):
        raise Rejected("it gives the empty word a label, and the model gives it none")
    # `empty_word` says that the model's output on its prompt alone is meaningful, as the empty word's label.
    if not task.has_empty_word and config_of(model).empty_word and (task.tokens.prompt or task.tokens.suffix):
        raise Rejected("it leaves out the empty word")
    if not task.max_length and (not task.has_empty_word or automaton.labels[automaton.start] is None):
        raise Rejected("it is about no word at all")
