"""A standing in one or two sentences that could go into a paper.

"Wrong" is kept for a model that departs from the user's automaton. From our own candidate it only "differs".
"""

from cachestate.automata.moore import spell
from cachestate.question.evidence import Agreement, Refuted, Standing


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def percentage(share: float) -> str:
    """Never 100% unless it is."""
    return "over 99.999%" if 0.99999 < share < 1 else f"{100 * share:.5g}%"


def about_extracted(standing: Standing, states: int, fits: bool) -> str:
    size = counted(states, "state")
    if fits:
        first = f"The model agrees with an automaton of {size} {_extent(standing)}."
    else:
        first = f"No small automaton fits the model: the best candidate, of {size}, agrees with it {_extent(standing)}."
    if (refuted := standing.refutation) is None:
        return first + _past_exact(standing)
    which = "They first differ on" if _is_shortest(standing) else "The shortest word found on which they differ is"
    return f"{first} {which} {_word(refuted, 'the automaton')}."


def about_expected(standing: Standing, name: str, states: int, needed_length: int) -> str:
    """`needed_length` symbols reach every state of the expected automaton."""
    subject = f"{name} ({counted(states, 'state')})"
    if (refuted := standing.refutation) is not None:
        first = f"The model does not compute {subject}: it is wrong on {_word(refuted, name)}."
        if standing.exact_length < 0:
            return first
        lower = "" if _is_shortest(standing) else ", and a shorter wrong word may lie between"
        return f"{first} It is right on every word of up to {counted(standing.exact_length, 'symbol')}{lower}."
    first = f"The model agrees with {subject} {_extent(standing)}."
    if standing.is_exact and needed_length > standing.max_length:
        return f"{first} That does not settle it, since some of those states take {needed_length} symbols to reach."
    return first + _past_exact(standing)


def _extent(standing: Standing) -> str:
    if standing.exact_length < 0:
        return "on no whole length, since the empty word differs"
    words = f"on every word of up to {counted(standing.exact_length, 'symbol')}"
    return f"{words}, the whole range" if standing.is_exact else f"{words}, of {standing.max_length:,} in range"


def _is_shortest(standing: Standing) -> bool:
    return standing.refutation is not None and len(standing.refutation.word) == standing.exact_length + 1


def _word(refuted: Refuted, other: str) -> str:
    size = f" ({counted(len(refuted.word), 'symbol')})" if refuted.word else ""
    model, automaton = _label(refuted.model_label), _label(refuted.automaton_label)
    return f"{spell(refuted.word)}{size}, where the model gives {model} and {other} gives {automaton}"


def _label(label: str) -> str:
    return f'"{label}"' if label.isprintable() else repr(label)


def _past_exact(standing: Standing) -> str:
    """The second sentence, where no word is known to differ."""
    if standing.is_exact:
        return ""
    if standing.is_tied:
        return f" On a word of {counted(min(standing.differing), 'symbol')}, two labels are within rounding of a tie."
    sampled: list[Agreement] = [row for row in standing.agreement if row.samples]
    if not sampled:
        return " Longer words were not sampled, and no difference is known."
    words = f"{counted(sampled[-1].samples or 0, 'word')} of {sampled[-1].length:,} symbols"
    return f" Longer words were only sampled: none differed among {words}, nor among the shorter ones."
