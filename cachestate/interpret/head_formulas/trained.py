"""Fit a formula for each attention head's output, where none can be derived from the weights, as in a trained model.

A formula is a few *terms*: functions of the prefix, such as a count or an earlier symbol. They are chosen to predict
what the head writes to the residual stream, and `explained` is the share of its variance that they explain, beyond
position and last symbol. They are accepted only if they pass a resample ablation, which replaces the head's output with
its output on another prefix that has the same position, last symbol and values of the terms. `kept` is the share of the
model's *labels* (its answer after each prefix) that are then unchanged, and `kept_without` is that share with no terms.
A formula *restores* the difference of the two.

A head's formula, with these results, is its *summary*. The summary's kind is FITTED if a formula passed, NOT_NEEDED if
the ablation with no terms changes almost no label, and otherwise UNNAMED.

An `Intervention` runs the ablations. It holds the sampled words, the model's `labels` [position, word], the automaton
that was extracted from the model, and the term for the current `symbol`. A head is a pair of a block and an index, and
a `HeadTable` has a first-block head's scores and values for every position and symbol.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import sympy

from cachestate.automata.paths import live_states
from cachestate.backends.reference import ReferenceBackend
from cachestate.interpret.head_formulas.attention import Attention
from cachestate.interpret.head_formulas.candidates import Terms, composed_terms, plain_terms, reduce_modulo
from cachestate.interpret.head_formulas.first_block import HeadTable, bound
from cachestate.interpret.head_formulas.intervention import Head, Intervention
from cachestate.interpret.head_formulas.search import MAX_TERMS, Search
from cachestate.interpret.head_formulas.summary import FITTED, NOT_NEEDED, UNNAMED, Summary
from cachestate.interpret.head_formulas.terms import Count, Sum, Term
from cachestate.util.arrays import ints

# The share of labels that may be *lost* (changed) by ablating all unneeded heads together, or by omitting a formula's
# last terms.
MAX_LOSS = 0.002
COARSE_LOSS = 0.02  # the share of the restored labels that may be lost by using one term with few values instead
FIRST_LOSS = 0.1  # if the best term alone loses a larger share of the restored labels, no such term is tried
# The share of the restored labels that may be lost by using a count modulo k instead of the count. It exceeds
# COARSE_LOSS because later heads are slightly sensitive to the whole count, even if the model uses only the remainder.
LEAKED_LOSS = 0.1
# How far ablating a head must move the logits for a count to be reported, since any head with uniform attention writes
# a count. A smaller move changes only labels that were nearly tied. The counting heads of the trained model
# examples/ring.pt move the logits by 1 or more.
MIN_LOGIT_EFFECT = 0.5
NOT_NEEDED_TEXT = "the position and the last symbol can stand in for it"
TERMS_BUILT_ON = 2  # a later head's candidate terms may contain this many leading terms of each earlier formula


@dataclass(frozen=True)
class Criteria:
    """The thresholds that a formula must meet to be reported."""

    min_loss: float  # the share of labels that must change when the head is ablated with no formula
    min_restored: float  # the share of those labels that the formula must restore
    min_explained: float  # the share of the variance of the head's writes that the formula must explain
    max_terms: int  # the most terms that it may have
    copies: int  # for the caller's permutation test, how many controls (the model with shuffled weights) are compared


# For a model that follows a small automaton whose state depends on earlier symbols. Few copies suffice, since an
# untrained model seldom follows such an automaton.
DEFAULT_CRITERIA = Criteria(0, 0.7, 0.7, MAX_TERMS, 99)
# For any other model. Only one term is allowed, since `MAX_TERMS` terms determine half of a short word, and therefore
# much of what any head writes, even an untrained one.
STRICT_CRITERIA = Criteria(0.02, 0.95, 0.95, 1, 999)


def fitted_summaries(intervention: Intervention, exact: ReferenceBackend, criteria: Criteria) -> Iterator[Summary]:
    """Yield a summary for each head in order, with a formula if one meets the criteria.

    `exact` is the model in float64. It is used to give a head of the first block the metric "bound": a limit, valid on
    all words, on how much the head's output varies among prefixes that the formula does not tell apart.
    """
    kept_without = {head: intervention.kept({head: ()}) for head in intervention.heads}
    unneeded, search, earlier = _unneeded_heads(intervention, kept_without), Search(intervention), dict[Head, Terms]()
    for head in intervention.heads:
        summary = Summary(
            head,
            kind=NOT_NEEDED,
            formula=None,
            text=NOT_NEEDED_TEXT,
            length=len(intervention.labels),
            metrics={"kept_without": kept_without[head]},
        )
        if head in unneeded:
            yield replace(summary, metrics=summary.metrics | {"kept": kept_without[head], "explained": 0.0})
            continue
        block, index = head
        table = None if block else HeadTable.of(exact, index, len(intervention.labels))
        built_on = [term for other, terms in earlier.items() if other[0] < block for term in terms[:TERMS_BUILT_ON]]
        summary = _fit_and_test(search, summary, _candidates(intervention, head, table, built_on), criteria)
        if summary.terms and table is not None and not exact.task.tokens.suffix:  # no tokens follow the word
            live = live_states(intervention.automaton, exact.task.user_sink)  # all but the rejecting sink
            radii = bound(
                table, intervention.symbol, summary.terms, ints(intervention.automaton.delta), live, intervention.budget
            )
            summary = replace(summary, metrics=summary.metrics | {"bound": radii})
        earlier[head] = summary.terms
        yield summary


def _unneeded_heads(intervention: Intervention, kept_without: dict[Head, float]) -> list[Head]:
    """Return heads that can all be ablated at once with almost no loss. Of two redundant heads, one stays needed."""
    unneeded: list[Head] = []
    for head in sorted(kept_without, key=kept_without.__getitem__, reverse=True):
        if (
            kept_without[head] >= 1 - MAX_LOSS
            and intervention.kept(dict.fromkeys([*unneeded, head], ())) >= 1 - MAX_LOSS
        ):
            unneeded.append(head)
    return unneeded


def _candidates(intervention: Intervention, head: Head, table: HeadTable | None, earlier: Sequence[Term]) -> list[Term]:
    """Return the terms to try for a head. After the first block, they include terms built on the `earlier` ones."""
    block, index = head
    if table:
        attention = table.attention()
    else:  # `on_words` uses only the first few words. Those are held out for testing, so the order is reversed.
        attention = Attention.on_words(intervention.backend, block, index, intervention.words[::-1].copy())
    plain = plain_terms(intervention.symbol, attention)  # the terms that are built directly on the symbols
    return plain + composed_terms(intervention.symbol, earlier, plain, intervention.evaluator) if block else plain


def _fit_and_test(search: Search, summary: Summary, candidates: Sequence[Term], criteria: Criteria) -> Summary:
    """Search for a formula, drop the last terms if they restore no labels, and complete `summary` with the result."""
    intervention, head, kept_without = search.intervention, summary.head, summary.metrics["kept_without"]
    if 1 - kept_without < criteria.min_loss:
        metrics = summary.metrics | {"explained": 0.0, "kept": kept_without}
        return replace(summary, kind=UNNAMED, text="too few labels depend on it to test a formula", metrics=metrics)
    terms = search.best(head, candidates, criteria.max_terms)
    kept = [kept_without, *(intervention.kept({head: terms[:size]}) for size in range(1, len(terms) + 1))]
    # Keep the fewest leading terms that lose at most `MAX_LOSS`, and at most a tenth of the restored labels.
    enough = max(kept) - min(MAX_LOSS, (max(kept) - kept_without) / 10)
    size = next(size for size, share in enumerate(kept) if share >= enough)
    explained = intervention.explained(head, terms)
    terms, share = terms[:size], kept[size]
    unnamed = replace(summary, kind=UNNAMED, metrics=summary.metrics | {"explained": explained, "kept": share})
    if (
        not terms
        or explained < criteria.min_explained
        or share - kept_without < criteria.min_restored * (1 - kept_without)
    ):
        return replace(unnamed, text="no formula fits")

    if isinstance(terms[0], Count | Sum) and intervention.logit_effect(head) < MIN_LOGIT_EFFECT:
        text = f"it follows {terms[0].text()}, as any head that attends evenly does, but matters only in near ties"
        return replace(unnamed, text=text)

    if coarse := _coarser(search, head, terms, candidates, share, kept_without):
        terms, kept = coarse, [kept_without, intervention.kept({head: coarse})]
    steps = [
        {
            "formula": str(term.formula()),
            "text": term.text(),
            "explained": intervention.explained(head, terms[:n]),
            "kept": kept[n],
        }
        for n, term in enumerate(terms, 1)
    ]
    formula = terms[0].formula() if len(terms) == 1 else sympy.Tuple(*(term.formula() for term in terms))
    metrics = summary.metrics | {"explained": steps[-1]["explained"], "kept": steps[-1]["kept"], "terms": steps}
    text = "; ".join(term.text() for term in terms)
    return replace(summary, kind=FITTED, formula=formula, text=text, terms=terms, metrics=metrics)


def _coarser(
    search: Search, head: Head, terms: Terms, candidates: Sequence[Term], kept: float, kept_without: float
) -> Terms:
    """Return a formula of one term with few values that keeps about as many labels as `terms`, or () if there is none.

    That term's value is a symbol, or a number modulo some period. If such a term exists, the model does not use the
    rest of what the head writes.
    """
    intervention = search.intervention

    def loss(other: Terms) -> float:
        """Return the labels that are lost by using `other`, as a share of those that `terms` restore."""
        return (kept - intervention.kept({head: other})) / (kept - kept_without)

    def direct_loss(other: Terms) -> float:
        """Return `loss` with the heads of later blocks frozen at their original outputs."""
        return (kept - intervention.kept_directly(head, other)) / (kept - kept_without)

    def is_period(coarse: Terms, next_modulus: Terms, loss_of: Callable[[Terms], float]) -> bool:
        """Return whether `coarse`, a number modulo k, loses little, and the same number modulo k + 1 clearly more.

        The second condition is needed because any large modulus does as well as the number itself.
        """
        lost = max(loss_of(coarse), 0)  # a negative loss is sampling noise
        return lost <= COARSE_LOSS and loss_of(next_modulus) > 2 * lost + COARSE_LOSS

    if (len(terms) == 1 and not terms[0].is_number) or loss(terms[:1]) > FIRST_LOSS:
        return ()
    # The best of the terms whose values are symbols. A term's `names` are those of its values.
    symbol = search.best(head, [term for term in candidates if term.names == intervention.symbol.names], 1)
    if symbol and loss(symbol) <= COARSE_LOSS:
        return symbol
    for coarse, next_modulus in (
        reduce_modulo(terms, range(2, len(intervention.labels) // 2 + 1)) if len(terms) == 1 else ()
    ):
        if loss(coarse) <= LEAKED_LOSS and any(
            is_period(coarse, next_modulus, loss_of) for loss_of in (loss, direct_loss)
        ):
            return coarse
    return ()
