"""A standing in a few sentences that could go into a paper. The last one names the arithmetic in which it holds.

"Wrong" is kept for a model that departs from the user's automaton. From our own candidate it only "differs".
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cachestate.automata.machine import Automaton, Weighted
from cachestate.automata.moore import DEAD, spell
from cachestate.question.evidence import Agreement, Refuted, Standing

if TYPE_CHECKING:
    from cachestate.extractor.futures.distance import Distance, Measured


NEGLIGIBLE = 1e-9  # a total probability below this is the rounding of logits that stand for zero
# After "every word of up to N symbols", by who set the limit: where all of the range agrees, and where less does.
LIMITS = {
    "model": ("the whole range", "of {:,} in range"),
    "user": ("the limit that was asked for", "short of the limit of {:,} that was asked for"),
    "default": (
        "cachestate's default limit; the model takes longer words, which were not tried",
        "short of cachestate's default limit of {:,}",
    ),
}


@dataclass(frozen=True)
class Qualifiers:
    """What a statement needs to know besides the standing."""

    limited_by: str
    arithmetic: str  # the closing sentences: any unscored outputs, any assumed layout, and the arithmetic
    word: str = "word"  # the kind of word that was scored
    condition: str = ""  # that those words meet, as a relative clause


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def percentage(share: float) -> str:
    """Never 100% unless it is."""
    return "over 99.999%" if 0.99999 < share < 1 else f"{100 * share:.5g}%"


def about_extracted(standing: Standing, states: int, fits: bool, qualifiers: Qualifiers) -> str:
    size, extent = counted(states, "state"), _extent(standing, qualifiers)
    if fits:
        first = f"The model agrees with an automaton of {size} {extent}."
    else:
        first = f"No small automaton fits the model: the best candidate, of {size}, agrees with it {extent}."
    if (refuted := standing.refutation) is None:
        return f"{first}{_past_exact(standing)} {qualifiers.arithmetic}"
    which = "They first differ on" if _is_shortest(standing) else "The shortest word found on which they differ is"
    return f"{first} {which} {_word(refuted, 'the automaton')}. {qualifiers.arithmetic}"


def about_expected(standing: Standing, name: str, states: int, needed_length: int, qualifiers: Qualifiers) -> str:
    """`needed_length` symbols reach every state of the expected automaton."""
    return f"{_about_expected(standing, name, states, needed_length, qualifiers)} {qualifiers.arithmetic}"


def _about_expected(standing: Standing, name: str, states: int, needed_length: int, qualifiers: Qualifiers) -> str:
    subject = f"{name} ({counted(states, 'state')})"
    if (refuted := standing.refutation) is not None:
        first = f"The model does not compute {subject}: it is wrong on {_word(refuted, name)}."
        if standing.exact_length < 0:
            return first
        lower = "" if _is_shortest(standing) else ", and a shorter wrong word may lie between"
        words = f"every {qualifiers.word} of up to {counted(standing.exact_length, 'symbol')}"
        return f"{first} It is right on {words}{lower}."
    first = f"The model agrees with {subject} {_extent(standing, qualifiers)}."
    if standing.is_exact and needed_length > standing.max_length:
        return f"{first} That does not settle it, since some of those states take {needed_length} symbols to reach."
    return first + _past_exact(standing)


def about_machine(machine: Automaton | Weighted) -> str:
    """One with probabilities."""
    if isinstance(machine, Weighted):
        kind = "hidden Markov model" if machine.is_markov else "weighted automaton"
        return f"a {kind} of {counted(machine.states, 'state')}"
    live = sum(label != DEAD for label in machine.labels)
    return f"a probabilistic automaton of {counted(live, 'live state' if live < machine.states else 'state')}"


def about_fitted(
    machine: Automaton | Weighted | None,
    measured: "Measured | None",
    tolerance: float,
    fits: bool,
    is_cut_short: bool,
    qualifiers: Qualifiers,
) -> str:
    if is_cut_short:
        return "The run ended before a machine was fitted, so nothing is claimed."
    if machine is None or measured is None:
        return "The model's table of probabilities shows no gap in its singular values, so no rank is claimed."
    if measured.distance is None:
        return f"No word was compared with the best candidate, {about_machine(machine)}, so nothing is claimed."
    mean, standing = _mean(measured.distance), measured.standing
    last = f"{_dropped(measured.distance)} {qualifiers.arithmetic}"
    if not fits:
        return f"No small machine fits the model: the best candidate, {about_machine(machine)}, has {mean}.{last}"
    first = f"The model predicts as {about_machine(machine)} does, with {mean}."
    if (refuted := standing.refutation) is None:
        return f"{first} They are within {tolerance:g} of each other {_extent(standing, qualifiers)}.{last}"
    share = f"{100 * measured.distance.beyond_tolerance:.2g}% of the model's probability"
    shortest = f"the shortest{'' if _is_shortest(standing) else ' found'} is {_sized(refuted)}"
    return f"{first} Prefixes after which they are more than {tolerance:g} apart hold {share}; {shortest}.{last}"


def about_expected_chances(
    measured: "Measured", name: str, tolerance: float, needed_length: int, qualifiers: Qualifiers
) -> str:
    first = _about_expected_chances(measured, name, tolerance, needed_length, _extent(measured.standing, qualifiers))
    return f"{first}{_dropped(measured.distance)} {qualifiers.arithmetic}"


def _about_expected_chances(measured: "Measured", name: str, tolerance: float, needed_length: int, extent: str) -> str:
    standing, within = measured.standing, f"within {tolerance:g} in total variation"
    if (refuted := standing.refutation) is not None:
        chances = f"the model gives ({refuted.model_label}) and {name} gives ({refuted.automaton_label})"
        first = f"The model does not predict as {name} does, {within}: after {_sized(refuted)}, {chances}."
        return first + f" It does {extent}." * (standing.exact_length > 0)
    first = f"The model predicts as {name} does, {within}, {extent}."
    if standing.is_exact and needed_length > standing.max_length:
        return f"{first} That does not settle it, since some of its states take {needed_length} symbols to reach."
    if standing.is_exact and measured.distance is not None:
        return f"{first} The mean is {measured.distance.mean_tv:.2g}, and the largest {measured.distance.max_tv:.3g}."
    return first + _past_exact(standing)


def _mean(distance: "Distance") -> str:
    mean = f"a mean total variation of {distance.mean_tv:.2g} on words of up to {counted(distance.length, 'symbol')}"
    if not distance.samples:
        return f"{mean} (all counted)"
    low, high = distance.intervals["mean_tv"]
    return f"{mean} (sampled past {distance.counted_length}; 95% interval {low:.3g} to {high:.3g})"


def _dropped(distance: "Distance | None") -> str:
    if distance is None or distance.dropped < NEGLIGIBLE:
        return ""
    words = f"the model's words of {counted(distance.length, 'symbol')}"
    return f" Words that the machine rules out were left out: {100 * distance.dropped:.2g}% of {words}, by probability."


def _sized(refuted: Refuted) -> str:
    return spell(refuted.word) + (f" ({counted(len(refuted.word), 'symbol')})" if refuted.word else "")


def _extent(standing: Standing, qualifiers: Qualifiers) -> str:
    if standing.exact_length < 0:
        return f"on no whole length, since the empty word {'is a tie' if standing.is_tied else 'differs'}"
    limit = LIMITS[qualifiers.limited_by][not standing.is_exact].format(standing.max_length)
    words = f"every {qualifiers.word} of up to {counted(standing.exact_length, 'symbol')}{qualifiers.condition}"
    return f"on {words}, {limit}"


def _is_shortest(standing: Standing) -> bool:
    return standing.refutation is not None and len(standing.refutation.word) == standing.exact_length + 1


def _word(refuted: Refuted, other: str) -> str:
    model, automaton = _label(refuted.model_label), _label(refuted.automaton_label)
    return f"{_sized(refuted)}, where the model gives {model} and {other} gives {automaton}"


def _label(label: str) -> str:
    return f'"{label}"' if label.isprintable() else repr(label)


def _past_exact(standing: Standing) -> str:
    """The second sentence, where no word is known to differ."""
    if standing.is_exact or (standing.is_tied and standing.exact_length < 0):
        return ""
    if standing.is_tied:
        return f" On a word of {counted(standing.tie or 0, 'symbol')}, two labels are within rounding of a tie."
    sampled: list[Agreement] = [row for row in standing.agreement if row.samples]
    if not sampled:
        return " Longer words were not sampled, and no difference is known."
    words = f"{counted(sampled[-1].samples or 0, 'word')} of {sampled[-1].length:,} symbols"
    return f" Longer words were only sampled: none differed among {words}, nor among the shorter ones."
