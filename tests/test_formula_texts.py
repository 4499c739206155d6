"""A formula's words, read literally, give its value. The reader below knows only those words."""

import re
from types import SimpleNamespace

from oracles import words_up_to

from cachestate.interpret.head_formulas.candidates import composed_terms, plain_terms
from cachestate.interpret.head_formulas.evaluation import TermEvaluator
from cachestate.interpret.head_formulas.terms import Modulo, Since, Sum, Symbol
from cachestate.util.arrays import ints

WORDS = words_up_to("abc", 4, 4)[::2]


def splits(text, separator):
    """At each separator outside brackets, the last first."""
    places = [found.start() for found in re.finditer(re.escape(separator), text)]
    places = [place for place in places if text[:place].count("(") == text[:place].count(")")]
    return [(text[:place], text[place + len(separator) :]) for place in reversed(places)]


def bare(text):
    depths = [text[:end].count("(") - text[:end].count(")") for end in range(1, len(text))]
    return text[1:-1] if text.startswith("(") and min(depths) > 0 else text


def marked(text, word):
    """The positions, from 1, that a phrase such as "a or b" or "positions where X is 1" picks out."""
    symbols, _, condition = bare(text).partition(" where ")
    places = [
        place
        for place, own in enumerate(word, 1)
        if symbols.startswith("position") or f'"{own}"' in symbols.split(" or ")
    ]
    for what, values in splits(condition, " is ")[:1]:
        places = [
            place for place in places if str(value_of(what, word[:place])) in values.replace('"', "").split(" or ")
        ]
    return places


def value_of(text, word):
    text = bare(text).replace(", all modulo", ", modulo")
    for what, modulus in splits(text, " modulo ")[:1]:
        if modulus.isdigit() and (what.endswith(",") or " where " not in what):
            return value_of(what.removesuffix(","), word) % int(modulus)
    for separator, sign in (" minus ", -1), (" plus ", 1):
        for one, other in splits(text, separator)[:1]:
            return value_of(one, word) + sign * value_of(other, word)
    if found := re.fullmatch(r"(the symbol|\(.*\)) from (\d+) positions? back", text):
        return value_of(found[1], word[: max(len(word) - int(found[2]), 0)])
    if found := re.fullmatch(r"the symbol(?: at position (\d+))?", text):
        place = int(found[1] or len(word))
        return word[place - 1] if 0 < place <= len(word) else "none"
    if found := re.fullmatch(r"whichever of (.*) came last", text):
        return ["none", *(word[place - 1] for place in marked(found[1], word))][-1]
    since = text.removesuffix(" before this position (or the start, if there is none)")
    if since != text:
        what, reset = (splits(since, " since the last ") or splits(since, " back to the last "))[-1]
        start = max(marked(reset, word[:-1]), default=0)
        counted = (
            range(1, len(word) + 1) if what == "the distance" else marked(what.removeprefix("the count of "), word)
        )
        return sum(place > start for place in counted)
    for what, mark in splits(text, " at the last ")[:1]:
        mark, otherwise = re.fullmatch(r"(.*?)(?: \((\d+), if there is none\))?", mark).groups()
        places = marked(mark, word)
        return value_of(what, word[: places[-1]]) if places else "none" if otherwise is None else int(otherwise)
    return len(marked(re.fullmatch("the count of (.*)", text)[1], word))


def candidates():
    symbol, along = Symbol(tuple("abc")), TermEvaluator(ints([["abc".index(own) for own in word] for word in WORDS]))
    plain = plain_terms(symbol, SimpleNamespace(by_weight=[0, 1, 2], attended=[0], offsets=[], positions=[]))
    since = [term for term in plain if isinstance(term, Since)]
    earlier = [plain[0], plain[9], *(term for term in plain if term.names and term.size > 3), since[-1]]
    summed = [Modulo(Sum(since[0], since[-1], -1), 3), Sum(Sum(plain[9], since[1], 1), plain[10], -1)]
    return [*plain, *summed, *composed_terms(symbol, earlier, plain, along)[::3]], along


def test_each_candidates_words_give_its_value():
    terms, along = candidates()
    assert len(terms) > 200
    for term in terms:
        for row, word in enumerate(WORDS):
            values = [term.format_value(value) for value in along(term)[-4:, row].tolist()]
            assert values == [str(value_of(term.text(), word[:end])) for end in range(1, 5)], (term.text(), word)
