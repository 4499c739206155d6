"""Enumerate the candidate terms for a head's formula, and the simplifications of a formula.

A *term* is an integer feature of a prefix, such as a count or an earlier symbol. An attention head's *formula* is a
tuple of terms whose values predict the head's output, and a greedy search picks it from the candidates. A *mark* is a
term that is 0 or 1, and so selects positions. A term `is_number` unless its values are categories, such as symbols, and
its `size` is the number of nodes in its expression. The kinds of term used here are:

- `Symbol` is the current symbol, and `Position` the current position.
- `Sum(one, other, sign)` is one + sign * other, and `Modulo(of, modulus)` is a remainder.
- `Is(term, values)` marks where a term has one of the values, and `Both` is the conjunction of two marks.
- `Count(mark)` counts marked positions. `Since(mark, reset)` counts them since the last `reset`, or all positions if
  `mark` is None.
- `back(term, n)` is a term's value n positions back, `Last(term, mark)` its value at the last marked position, and
  `At(symbol, Position(), n)` the symbol at position n.
- `Tabled` is the index of a head's output among its distinct output vectors, as given by a transducer that reads the
  prefix. Each index is printed as a name, and if the names are numerals, `Number` is the integer that they spell.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, product

import numpy as np

from cachestate.interpret.head_formulas.attention import Attention
from cachestate.interpret.head_formulas.evaluation import TermEvaluator
from cachestate.interpret.head_formulas.terms import (
    At,
    Both,
    Count,
    Is,
    Last,
    Modulo,
    Number,
    Position,
    Since,
    Sum,
    Symbol,
    Tabled,
    Term,
    back,
)

OFFSETS = range(1, 7)  # distances back that are always tried; a head's attention may suggest more
POSITIONS = range(1, 4)  # fixed positions that are always tried; a head's attention may suggest more
MAX_SINGLES = 12  # the most symbols that get a mark of their own
MAX_SUBSETS = 5  # for an alphabet of up to this size, every subset is tried as a mark
MAX_VALUES = 4  # how many of a term's most common values are turned into marks
MAX_COMPOSED = 1200  # the most candidates that are built on other terms; the smallest are kept
MODULI = range(2, 9)  # tried by default in `reduce_modulo`
Terms = tuple[Term, ...]


def plain_terms(symbol: Symbol, attention: Attention) -> list[Term]:
    """Return the candidates that are built directly on the symbols. The head's `attention` suggests some of them.

    `attention` has the offsets and positions that the head attends to most, all symbols in order of attention
    (`by_weight`), and the symbols that get more than half of what uniform attention would give them (`attended`).
    """
    count = len(symbol.alphabet)
    singles = [Is(symbol, (value,)) for value in sorted(attention.by_weight[:MAX_SINGLES])]
    sizes = range(2, count) if count <= MAX_SUBSETS else ()
    subsets = [subset for size in sizes for subset in combinations(range(count), size)]
    sets = [Is(symbol, subset) for subset in [*subsets, tuple(sorted(attention.attended))] if 1 < len(subset) < count]
    terms: list[Term] = [back(symbol, steps) for steps in [*OFFSETS, *attention.offsets]]
    terms += [At(symbol, Position(), position) for position in [*POSITIONS, *attention.positions]]
    terms += [Count(mark) for mark in _most_attended_first([*singles, *sets], attention.attended)]
    terms += [Sum(Count(one), Count(other), -1) for one, other in combinations(singles, 2) if count > 2]
    terms += [Last(symbol, mark) for mark in sets]
    terms += [Since(None, reset) for reset in [*singles, *sets]]
    terms += [Since(mark, reset) for mark, reset in product(singles, repeat=2) if mark != reset and count > 2]
    return list(dict.fromkeys(terms))


def _most_attended_first(marks: list[Is], attended: Sequence[int]) -> list[Is]:
    """Move the mark for exactly the `attended` symbols to the front, so that it wins ties in the search.

    At a known position, the count of a set of symbols and the count of its complement carry the same information.
    """
    return sorted(marks, key=lambda mark: set(mark.values) != set(attended))


def composed_terms(
    symbol: Symbol, earlier: Sequence[Term], plain: Sequence[Term], evaluator: TermEvaluator
) -> list[Term]:
    """Return the further candidates for a head after the first block.

    They are built on `earlier`, the terms in the formulas of earlier heads, and on `plain`, the result of
    `plain_terms`. The numbers in `plain` are taken modulo 2. Its `Since` terms that reset at a single symbol are used
    like the earlier terms, because an MLP can compute them from what earlier heads read. `evaluator` gives a term's
    values on sampled words.
    """
    singles = [term.mark for term in plain if isinstance(term, Count) and isinstance(term.mark, Is)]
    singles = [mark for mark in singles if len(mark.values) == 1]
    recent = [term for term in plain if isinstance(term, Since) and term.reset in singles]
    terms: list[Term] = [Modulo(term, 2) for term in plain if term.is_number]
    for base in dict.fromkeys([*earlier, *recent]):
        inner = [base, Modulo(base, 2)] if base.is_number and not isinstance(base, Modulo) else [base]
        terms += [back(part, 1) for part in inner]
        terms += [Last(part, mark) for part in inner for mark in singles]
        for condition in (Is(part, (value,)) for part in inner for value in _commonest(evaluator(part))):
            marks: list[Term] = [condition, *(Both(single, condition) for single in singles)]
            terms += [Count(mark) for mark in marks] + [Since(None, mark) for mark in marks]
    return sorted(dict.fromkeys(terms), key=lambda term: term.size)[:MAX_COMPOSED]


def _commonest(values: np.ndarray) -> list[int]:
    """Return the most common values, in increasing order. Negative ones, which include "undefined", are skipped."""
    counts = np.bincount(values[values >= 0])
    return sorted(int(value) for value in np.argsort(-counts, kind="stable")[:MAX_VALUES] if counts[value])


def drop_one(terms: Terms) -> Iterator[Terms]:
    """Yield the formula without each of its terms in turn, starting from the last."""
    for index in reversed(range(len(terms))):
        yield terms[:index] + terms[index + 1 :]


def merge_two(terms: Terms, can_merge: Callable[[Term], bool]) -> Iterator[Terms]:
    """Yield the formula with each pair of terms that `can_merge` replaced by their sum, and by their difference."""
    for (first, one), (second, other) in combinations(enumerate(terms), 2):
        for sign in (1, -1) * (can_merge(one) and can_merge(other)):
            if (joined := _sum(one, other, sign)) is not None:
                yield (*terms[:first], joined, *terms[first + 1 : second], *terms[second + 1 :])


def merge_remainders(terms: Terms) -> Iterator[Terms]:
    """Yield the formula with two of its terms added or subtracted modulo k, where one is `Tabled`.

    Both must take only the values 0 to k - 1, as counters do in a transformer compiled from an automaton.
    """
    for (first, one), (second, other) in combinations(enumerate(terms), 2):
        (left, modulus), (right, other_modulus) = _as_remainder(one), _as_remainder(other)
        if modulus == other_modulus and modulus in MODULI and Tabled in (type(one), type(other)):
            for joined in (Modulo(Sum(left, right, sign), modulus) for sign in (1, -1)):
                yield (*terms[:first], joined, *terms[first + 1 : second], *terms[second + 1 :])


def _as_remainder(term: Term) -> tuple[Term, int]:
    """Return a number and a modulus whose remainder is the term. The modulus is 0 if the term is no remainder."""
    if isinstance(term, Modulo):
        return term.of, term.modulus
    if not isinstance(term, Tabled):
        return term, 0
    dag = term.node.levels  # the transducer, which is acyclic; `letter` [node, symbol] holds its outputs
    values = dag.letter[: dag.first[-2]]  # those of all transitions; the last layer of nodes has none
    texts = [term.format_value(value) for value in range(values.max() + 1)]
    if not texts or not all(text.isdecimal() for text in texts):
        return term, 0
    return Number(term, (*map(int, texts), 0), bool(values.min() >= 0)), max(map(int, texts)) + 1


def _sum(one: Term, other: Term, sign: int) -> Term | None:
    """Return one + sign * other. If either is a `Modulo`, both must be, with one modulus; otherwise return None."""
    if isinstance(one, Modulo) and isinstance(other, Modulo) and one.modulus == other.modulus:
        return Modulo(Sum(one.of, other.of, sign), one.modulus)
    return None if isinstance(one, Modulo) or isinstance(other, Modulo) else Sum(one, other, sign)


def reduce_modulo(terms: Terms, moduli: Sequence[int] = MODULI) -> Iterator[tuple[Terms, Terms]]:
    """Yield pairs of formulas in which one numeric term is taken modulo k and modulo k + 1, for each k in `moduli`.

    The second is a control. A number that is seldom large predicts the head equally well modulo anything large, so k is
    a true period only if k + 1 predicts it worse.
    """
    for modulus, (index, term) in product(moduli, enumerate(terms)):
        if term.is_number and not isinstance(term, Modulo):
            before, after = terms[:index], terms[index + 1 :]
            yield (*before, Modulo(term, modulus), *after), (*before, Modulo(term, modulus + 1), *after)
