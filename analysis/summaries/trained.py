"""Formulas for heads whose caches have no exact classes: chosen by what they write, and believed by intervention."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import sympy

from cachestate.analysis.summaries.candidates import Terms, coarsened, composed_terms, plain_terms
from cachestate.analysis.summaries.first_block import Table, bound
from cachestate.analysis.summaries.search import Search
from cachestate.analysis.summaries.summary import FITTED, NOT_NEEDED, UNNAMED, Summary
from cachestate.analysis.summaries.terms import Term
from cachestate.analysis.summaries.trial import Head, Trial
from cachestate.automata.paths import live_states
from cachestate.base.arrays import ints
from cachestate.question.runner import Reference

LOST = 0.002  # of the labels may be lost to all the heads that are not needed, and to each term that is left out
RESTORED = 0.7  # of the labels that are lost without a formula must come back with it...
EXPLAINED = 0.7  # ...and it must account for this share of what the head writes
BUILT_ON = 2  # of an earlier head's terms, the first


def fitted_summaries(trial: Trial, exact: Reference) -> Iterator[Summary]:
    """`exact` is the model in float64."""
    without = {head: trial.kept({head: ()}) for head in trial.heads}
    idle, search, earlier = _idle_heads(trial, without), Search(trial), dict[Head, Terms]()
    for head in trial.heads:
        said = Summary(head, NOT_NEEDED, None, "not needed", len(trial.labels), figures={"kept_without": without[head]})
        if head in idle:
            yield replace(said, figures=said.figures | {"kept": without[head], "explained": 0.0})
            continue
        table = None if head[0] else Table.of(exact, head[1], len(trial.labels))
        built_on = [term for other, terms in earlier.items() if other[0] < head[0] for term in terms[:BUILT_ON]]
        said = _tested(trial, said, search.best(head, _candidates(trial, head, table, built_on)))
        if said.terms and table is not None and not exact.question.suffix:
            live = live_states(trial.automaton, exact.question.shown_sink)
            found = bound(table, trial.symbol, said.terms, ints(trial.automaton.delta), live, trial.budget)
            said = replace(said, figures=said.figures | {"bound": found})
        earlier[head] = said.terms
        yield said


def _idle_heads(trial: Trial, without: dict[Head, float]) -> list[Head]:
    """Some that can all be done without at once. Of two that stand in for each other, one is needed."""
    idle: list[Head] = []
    for head in sorted(without, key=without.__getitem__, reverse=True):
        if without[head] >= 1 - LOST and trial.kept(dict.fromkeys([*idle, head], ())) >= 1 - LOST:
            idle.append(head)
    return idle


def _candidates(trial: Trial, head: Head, table: Table | None, earlier: Sequence[Term]) -> list[Term]:
    symbols = list(range(len(trial.symbol.alphabet)))
    offsets, (attended, by_weight) = (table.offsets(), table.symbols()) if table else ([], (symbols, symbols))
    plain = plain_terms(trial.symbol, offsets, attended, by_weight)
    return plain + composed_terms(trial.symbol, earlier, plain, trial.along) if head[0] else plain


def _tested(trial: Trial, said: Summary, terms: Terms) -> Summary:
    """With the fewest terms that keep as many labels, if they pass."""
    head, without = said.head, said.figures["kept_without"]
    kept = [without, *(trial.kept({head: terms[:size]}) for size in range(1, len(terms) + 1))]
    size = next(size for size, share in enumerate(kept) if share >= max(kept) - min(LOST, (max(kept) - without) / 10))
    explained = trial.explained(head, terms)
    terms, share = terms[:size], kept[size]
    if not terms or explained < EXPLAINED or share - without < RESTORED * (1 - without):
        figures = said.figures | {"explained": explained, "kept": share}
        return replace(said, kind=UNNAMED, text="no formula fits", figures=figures)

    if len(terms) == 1:  # a count that is only used modulo something is named as that
        for coarse in coarsened(terms, range(2, len(trial.labels) // 2 + 1)):
            if (kept_so := trial.kept({head: coarse})) >= share - LOST * (share - without):
                terms, kept[size] = coarse, kept_so
                break
    steps = [
        {
            "formula": str(term.formula()),
            "text": term.text(),
            "explained": trial.explained(head, terms[:n]),
            "kept": kept[n],
        }
        for n, term in enumerate(terms, 1)
    ]
    formula = terms[0].formula() if len(terms) == 1 else sympy.Tuple(*(term.formula() for term in terms))
    figures = said.figures | {"explained": steps[-1]["explained"], "kept": kept[size], "terms": steps}
    text = "; ".join(term.text() for term in terms)
    return replace(said, kind=FITTED, formula=formula, text=text, terms=terms, figures=figures)
