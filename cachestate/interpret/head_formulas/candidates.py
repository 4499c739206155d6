"""The terms that are tried for a head, and the simpler terms that may stand in for some."""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, product

import numpy as np

from cachestate.interpret.head_formulas.attention import Attention
from cachestate.interpret.head_formulas.evaluation import Along
from cachestate.interpret.head_formulas.terms import (
    At,
    Both,
    Count,
    Is,
    Last,
    Modulo,
    Position,
    Since,
    Sum,
    Symbol,
    Term,
    back,
)

OFFSETS = range(1, 7)  # that are always tried. A head's attention may point to others.
PLACES = range(1, 4)  # the same, for fixed positions
MAX_SINGLES = 12  # symbols that are counted one by one
MAX_SUBSETS = 5  # with no more symbols, every set of them is a mark
MAX_VALUES = 4  # of a term, the commonest, that make marks
MAX_COMPOSED = 1200  # terms
MODULI = range(2, 9)
Terms = tuple[Term, ...]


def plain_terms(symbol: Symbol, looks: Attention) -> list[Term]:
    """Over the symbols alone."""
    count = len(symbol.alphabet)
    singles = [Is(symbol, (own,)) for own in sorted(looks.by_weight[:MAX_SINGLES])]
    sizes = range(2, count) if count <= MAX_SUBSETS else ()
    subsets = [subset for size in sizes for subset in combinations(range(count), size)]
    sets = [Is(symbol, subset) for subset in [*subsets, tuple(sorted(looks.attended))] if 1 < len(subset) < count]
    terms: list[Term] = [back(symbol, steps) for steps in [*OFFSETS, *looks.offsets]]
    terms += [At(symbol, Position(), place) for place in [*PLACES, *looks.places]]
    terms += [Count(mark) for mark in _most_attended_first([*singles, *sets], looks.attended)]
    terms += [Sum(Count(one), Count(other), -1) for one, other in combinations(singles, 2) if count > 2]
    terms += [Last(symbol, mark) for mark in sets]
    terms += [Since(None, reset) for reset in [*singles, *sets]]
    terms += [Since(mark, reset) for mark, reset in product(singles, repeat=2) if mark != reset and count > 2]
    return list(dict.fromkeys(terms))


def _most_attended_first(marks: list[Is], attended: Sequence[int]) -> list[Is]:
    """At a known position, the counts of a set and of its complement say the same. The first of equals is named."""
    return sorted(marks, key=lambda mark: set(mark.values) != set(attended))


def composed_terms(symbol: Symbol, earlier: Sequence[Term], plain: Sequence[Term], along: Along) -> list[Term]:
    """Over what earlier heads read, and over the counts since a reset that an MLP can make of that."""
    singles = [term.mark for term in plain if isinstance(term, Count) and isinstance(term.mark, Is)]
    singles = [mark for mark in singles if len(mark.values) == 1]
    recent = [term for term in plain if isinstance(term, Since) and term.reset in singles]
    terms: list[Term] = [Modulo(term, 2) for term in plain if term.is_number]
    for read in dict.fromkeys([*earlier, *recent]):
        inner = [read, Modulo(read, 2)] if read.is_number and not isinstance(read, Modulo) else [read]
        terms += [back(own, 1) for own in inner]
        terms += [Last(own, mark) for own in inner for mark in singles]
        for condition in (Is(own, (value,)) for own in inner for value in _commonest(along(own))):
            marks: list[Term] = [condition, *(Both(single, condition) for single in singles)]
            terms += [Count(mark) for mark in marks] + [Since(None, mark) for mark in marks]
    return sorted(dict.fromkeys(terms), key=lambda term: term.size)[:MAX_COMPOSED]


def _commonest(values: np.ndarray) -> list[int]:
    counts = np.bincount(values[values >= 0])
    return sorted(int(value) for value in np.argsort(-counts, kind="stable")[:MAX_VALUES] if counts[value])


def dropped(terms: Terms) -> Iterator[Terms]:
    for place in reversed(range(len(terms))):
        yield terms[:place] + terms[place + 1 :]


def merged(terms: Terms, may: Callable[[Term], bool]) -> Iterator[Terms]:
    """With the sum or the difference of two that may merge in their place."""
    for (first, one), (second, other) in combinations(enumerate(terms), 2):
        for sign in (1, -1) * (may(one) and may(other)):
            if (joined := _sum(one, other, sign)) is not None:
                yield (*terms[:first], joined, *terms[first + 1 : second], *terms[second + 1 :])


def _sum(one: Term, other: Term, sign: int) -> Term | None:
    if isinstance(one, Modulo) and isinstance(other, Modulo) and one.modulus == other.modulus:
        return Modulo(Sum(one.of, other.of, sign), one.modulus)
    return None if isinstance(one, Modulo) or isinstance(other, Modulo) else Sum(one, other, sign)


def coarsened(terms: Terms, moduli: Sequence[int] = MODULI) -> Iterator[tuple[Terms, Terms]]:
    """With one number taken modulo something, the least modulus first; and with the next modulus.

    A number that is seldom large does as well modulo anything large. A true period shows in that the next one fails.
    """
    for modulus, (place, term) in product(moduli, enumerate(terms)):
        if term.is_number and not isinstance(term, Modulo):
            before, after = terms[:place], terms[place + 1 :]
            yield (*before, Modulo(term, modulus), *after), (*before, Modulo(term, modulus + 1), *after)
