"""Formulas for heads whose caches have no exact classes: chosen by what they write, and believed by intervention."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import sympy

from cachestate.automata.paths import live_states
from cachestate.backends.reference import ReferenceBackend
from cachestate.interpret.head_formulas.attention import Attention
from cachestate.interpret.head_formulas.candidates import Terms, coarsened, composed_terms, plain_terms
from cachestate.interpret.head_formulas.first_block import Table, bound
from cachestate.interpret.head_formulas.intervention import Head, Intervention
from cachestate.interpret.head_formulas.search import MAX_TERMS, Search
from cachestate.interpret.head_formulas.summary import FITTED, NOT_NEEDED, UNNAMED, Summary
from cachestate.interpret.head_formulas.terms import Count, Sum, Term
from cachestate.util.arrays import ints

LOST = 0.002  # of the labels may be lost to all the heads that are not needed, and to each term that is left out
COARSE_LOSS = 0.02  # of the labels that a formula brings back may be lost to a coarser one
FIRST_LOSS = 0.1  # if its best term alone loses more than this, no other single term is tried
LEAKED_LOSS = 0.1  # may be lost to a period through later heads, which noise lets feel the whole number
LEAST_SWAY = 0.5  # of the logits, for a count: any even head writes one. The trained ring's have 1 or more.
STOOD_IN_FOR = "the position and the last symbol can stand in for it"
BUILT_ON = 2  # of an earlier head's terms, the first


@dataclass(frozen=True)
class Bar:
    """What a formula must pass."""

    at_stake: float  # of the labels must be lost without it...
    restored: float  # ...and this share of those must come back with it...
    explained: float  # ...and it must account for this share of what the head writes...
    terms: int  # ...with at most so many terms
    copies: int  # And the model must lead so many copies of itself with shuffled weights.


USUAL = Bar(0, 0.7, 0.7, MAX_TERMS, 99)  # few copies will do, since an untrained model seldom has a state
# For a model with no state to explain. Six terms tell half of a short word, and so much of what any head writes,
# even an untrained one.
STRICT = Bar(0.02, 0.95, 0.95, 1, 999)


def fitted_summaries(trial: Intervention, exact: ReferenceBackend, bar: Bar) -> Iterator[Summary]:
    """`exact` is the model in float64."""
    without = {head: trial.kept({head: ()}) for head in trial.heads}
    idle, search, earlier = _idle_heads(trial, without), Search(trial), dict[Head, Terms]()
    for head in trial.heads:
        said = Summary(head, NOT_NEEDED, None, STOOD_IN_FOR, len(trial.labels), figures={"kept_without": without[head]})
        if head in idle:
            yield replace(said, figures=said.figures | {"kept": without[head], "explained": 0.0})
            continue
        table = None if head[0] else Table.of(exact, head[1], len(trial.labels))
        built_on = [term for other, terms in earlier.items() if other[0] < head[0] for term in terms[:BUILT_ON]]
        said = _tested(search, said, _candidates(trial, head, table, built_on), bar)
        if said.terms and table is not None and not exact.task.tokens.suffix:
            live = live_states(trial.automaton, exact.task.shown_sink)
            found = bound(table, trial.symbol, said.terms, ints(trial.automaton.delta), live, trial.budget)
            said = replace(said, figures=said.figures | {"bound": found})
        earlier[head] = said.terms
        yield said


def _idle_heads(trial: Intervention, without: dict[Head, float]) -> list[Head]:
    """Some that can all be done without at once. Of two that stand in for each other, one is needed."""
    idle: list[Head] = []
    for head in sorted(without, key=without.__getitem__, reverse=True):
        if without[head] >= 1 - LOST and trial.kept(dict.fromkeys([*idle, head], ())) >= 1 - LOST:
            idle.append(head)
    return idle


def _candidates(trial: Intervention, head: Head, table: Table | None, earlier: Sequence[Term]) -> list[Term]:
    plain = plain_terms(
        trial.symbol, table.attention() if table else Attention.along(trial.backend, *head, trial.words[::-1].copy())
    )
    return plain + composed_terms(trial.symbol, earlier, plain, trial.along) if head[0] else plain


def _tested(search: Search, said: Summary, candidates: Sequence[Term], bar: Bar) -> Summary:
    """With the fewest terms that keep as many labels, if they pass."""
    trial, head, without = search.trial, said.head, said.figures["kept_without"]
    if 1 - without < bar.at_stake:
        figures = said.figures | {"explained": 0.0, "kept": without}
        return replace(said, kind=UNNAMED, text="too few labels depend on it to test a formula", figures=figures)
    terms = search.best(head, candidates, bar.terms)
    kept = [without, *(trial.kept({head: terms[:size]}) for size in range(1, len(terms) + 1))]
    enough = max(kept) - min(LOST, (max(kept) - without) / 10)
    size = next(size for size, share in enumerate(kept) if share >= enough)
    explained = trial.explained(head, terms)
    terms, share = terms[:size], kept[size]
    unnamed = replace(said, kind=UNNAMED, figures=said.figures | {"explained": explained, "kept": share})
    if not terms or explained < bar.explained or share - without < bar.restored * (1 - without):
        return replace(unnamed, text="no formula fits")

    if isinstance(terms[0], Count | Sum) and trial.sway(head) < LEAST_SWAY:
        text = f"it follows {terms[0].text()}, as any head that attends evenly does, but only tips close calls"
        return replace(unnamed, text=text)

    if coarse := _coarser(search, head, terms, candidates, share, without):
        terms, kept = coarse, [without, trial.kept({head: coarse})]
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
    figures = said.figures | {"explained": steps[-1]["explained"], "kept": steps[-1]["kept"], "terms": steps}
    text = "; ".join(term.text() for term in terms)
    return replace(said, kind=FITTED, formula=formula, text=text, terms=terms, figures=figures)


def _coarser(
    search: Search, head: Head, terms: Terms, candidates: Sequence[Term], kept: float, without: float
) -> Terms:
    """One term of few values that does as well, if there is one. Then the rest of what the head writes is not used."""
    trial = search.trial

    def loss(other: Terms) -> float:
        """As a share of the labels that the terms bring back."""
        return (kept - trial.kept({head: other})) / (kept - without)

    def direct_loss(other: Terms) -> float:
        return (kept - trial.kept_directly(head, other)) / (kept - without)

    def is_period(coarse: Terms, next_one: Terms, comparator: Callable[[Terms], float]) -> bool:
        """It loses little, and the next modulus clearly more: a large one would do as well as the whole number."""
        lost = max(comparator(coarse), 0)  # a gain is the luck of the donors
        return lost <= COARSE_LOSS and comparator(next_one) > 2 * lost + COARSE_LOSS

    if (len(terms) == 1 and not terms[0].is_number) or loss(terms[:1]) > FIRST_LOSS:
        return ()
    symbol = search.best(head, [term for term in candidates if term.names == trial.symbol.names], 1)
    if symbol and loss(symbol) <= COARSE_LOSS:
        return symbol
    for coarse, next_one in coarsened(terms, range(2, len(trial.labels) // 2 + 1)) if len(terms) == 1 else ():
        if loss(coarse) <= LEAKED_LOSS and any(
            is_period(coarse, next_one, comparator) for comparator in (loss, direct_loss)
        ):
            return coarse
    return ()
