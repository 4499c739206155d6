"""Puts the result of comparing a model with a machine into a few sentences that could go into a paper.

A model is compared with a machine that the user expects (the *specification*), or with one that was learned from it.
It is called "wrong" only where it departs from a specification. From a learned machine it "differs". Model and machine
are compared by their *labels* (the answer that each gives on a word), or else by their next-symbol distributions, in
which case a `Distance` says how far apart those are.

The *scope* is all words up to the length `scope.limit`, which may be infinite. Each length up to the finite
`max_length` is checked separately. A `CheckResult` says that every word agrees up to its `exact_length`; it `is_exact`
if that covers the scope, its `refutation` is the shortest known counterexample, and its `agreement` has the rate of
agreement at each greater length that was tried.
"""

from collections.abc import Callable
from dataclasses import dataclass

from cachestate.automata.machine import Automaton, Weighted
from cachestate.automata.moore import DEAD, Word, format_word
from cachestate.automata.runs import format_runs
from cachestate.verification.evidence import CheckResult, Distance, Refuted

NEGLIGIBLE = 1e-9  # a total probability below this is the rounding of logits that stand for zero


@dataclass(frozen=True, kw_only=True)
class Claim:
    """The result of comparing the model with one machine, with what is needed to put it into words."""

    result: CheckResult
    # The last sentences: which logits were ignored, if any; which architecture the weights were taken to have, if they
    # came without code; and the floating-point precision.
    closing: str
    as_typed: Callable[[str], str]  # turns a token name into the text that the user would type
    has_empty_word: bool  # whether the empty word is compared
    tolerance: float | None = None  # the total variation allowed between distributions; None for labels
    is_partial: bool = False  # whether the machine leaves some words unspecified
    needed_length: int = 0  # the least length by which words have reached every state of the specification
    is_by_cascade: bool = False  # whether all agreement was proved by merging words' equal key-value caches
    is_legal: bool = False  # whether the model's top output only has to be a symbol that the machine allows next
    input_text: str | None = None  # the model's whole input for the counterexample, if symbols stand for text or tokens
    state: str | None = None  # the name of the counterexample's last state, if the machine is a game or the like

    @property
    def agreeing_words(self) -> str | None:
        """The words that are known to agree, as a noun phrase; None if there are none."""
        if self.result.all_lengths:
            return f"every {'specified ' * self.is_partial}word, of every length"
        if (length := self.result.exact_length) < 1:
            return "the empty word" if length == 0 and self.has_empty_word else None
        words = f"every {'specified ' * self.is_partial}word of up to {counted(length, 'symbol')}"
        return words + " to which the automaton gives a positive probability" * (self.tolerance is not None)

    @property
    def extent(self) -> str | None:
        """The agreeing words and how they relate to the scope, as a phrase that starts with "on"."""
        if self.result.all_lengths:
            return f"on {self.agreeing_words}"
        return (
            self.agreeing_words and f"on {self.agreeing_words}, {self.result.scope.describe(self.result.exact_length)}"
        )

    def spell(self, word: Word) -> str:
        """Return a word as the user would type its symbols."""
        return format_word([self.as_typed(symbol) for symbol in word])

    def with_length(self, refuted: Refuted) -> str:
        """Return a counterexample followed by its length. A long one is abbreviated, as in "1 (0)^26475"."""
        length = f" ({counted(refuted.length, 'symbol')})" if refuted.length else ""
        noun = "the word " if refuted.length == 1 else ""  # else "wrong on 1" would read as a count
        return noun + format_runs(refuted.runs, self.as_typed) + length

    def difference(self, refuted: Refuted, other: str) -> str:
        """Describe a counterexample. `other` names the machine that the model is compared with."""
        labels = refuted.model_label, refuted.automaton_label
        model, machine = (
            f"({label})" if self.tolerance is not None else _quoted(self.as_typed(label)) for label in labels
        )
        where = "where" if self.tolerance is None else "after which"
        word, verb = self.with_length(refuted), "allows only" if self.is_legal else "gives"
        if self.state is not None:
            word += f", in the state {self.state if self.state.isprintable() else repr(self.state)}"
        return f"{word}, {where} the model gives {model} and {other} {verb} {machine}"


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 state" or "1,024 states"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def percentage(share: float) -> str:
    """Format a share as a percentage, without ever rounding it up to 100%."""
    return "over 99.999%" if 0.99999 < share < 1 else f"{100 * share:.5g}%"


def about_machine(machine: Automaton | Weighted) -> str:
    """Name the kind and the size of a machine with probabilities."""
    if isinstance(machine, Weighted):
        kind = "hidden Markov model" if machine.is_markov else "weighted automaton"
        return f"a {kind} of {counted(machine.states, 'state')}"
    live = sum(label != DEAD for label in machine.labels)  # all but the sink, to which impossible symbols lead
    return f"a probabilistic automaton of {counted(live, 'live state' if live < machine.states else 'state')}"


def about_expected(claim: Claim, name: str, states: int | None) -> str:
    """State how the model compares with the user's specification, which has that name and, if given, so many states."""
    result, by_labels = claim.result, claim.tolerance is None
    named = (
        name + ("" if states is None else f" ({counted(states, 'state')})")
        if by_labels
        else f"{name} does, within {claim.tolerance:g} in total variation"
    )
    if (refuted := result.refutation) is not None:
        text = f"The model does not {'compute' if by_labels else 'predict as'} {named}: "
        text = f"The model's top output is not always legal in {name}: " if claim.is_legal else text
        text += f"it is wrong on {claim.difference(refuted, name)}."
        if claim.agreeing_words:
            gap = "" if result.has_shortest_counterexample else ", and a shorter wrong word may lie between"
            text += f" It is right on {claim.agreeing_words}{gap}."
    elif claim.extent is None:
        text = f"No difference from {name} is known, but no length was settled.{_about_longer_words(result)}"
    else:
        text = (
            f"The model agrees with {named} {claim.extent}."
            if by_labels
            else f"The model predicts as {named}, {claim.extent}."
        )
        text = f"The model's top output is legal in {name} {claim.extent}." if claim.is_legal else text
        if result.is_exact and claim.needed_length > result.scope.limit:
            needed = counted(claim.needed_length, "symbol")
            whose = "its" if states is None else "those"
            text += f" That does not settle it, since some of {whose} states take {needed} to reach."
        elif result.is_exact and result.distance is not None:  # `tv` is total variation
            text += f" The mean is {result.distance.mean_tv:.2g}, and the largest {result.distance.max_tv:.3g}."
        text += _about_longer_words(result)
    return f"{text}{_dropped(result.distance)} {claim.closing}"


def about_learned(claim: Claim, machine: Automaton | Weighted, fits: bool) -> str:
    """State how the model compares with the machine that was learned from it.

    `fits` is False if no small machine explains the model, so that this one is only the best candidate.
    """
    result = claim.result
    if claim.tolerance is None:
        refuted = result.refutation
        rest = (
            f" {_about_first_difference(claim, refuted, 'the automaton')}" if refuted else _about_longer_words(result)
        )
        return f"{about_fit(claim, machine.states, fits)}{rest} {claim.closing}"
    if (distance := result.distance) is None:
        return f"No word was compared with the best candidate, {about_machine(machine)}, so nothing is claimed."
    text = f"The model predicts as {about_machine(machine)} does, with {_mean(distance)}."
    if not fits:
        text = f"No small machine fits the model: the best candidate, {about_machine(machine)}, has {_mean(distance)}."
    elif result.refutation is not None:
        share = f"{_rough_percentage(distance.beyond_tolerance)} of the model's probability"
        shortest = f"the shortest{'' if result.has_shortest_counterexample else ' found'}"
        text += (
            f" Prefixes after which they are more than {claim.tolerance:g} apart hold {share}, averaged over lengths;"
        )
        text += f" {shortest} is {claim.with_length(result.refutation)}."
    elif claim.extent:
        text += f" They are within {claim.tolerance:g} of each other {claim.extent}."
    return f"{text}{_dropped(distance)} {claim.closing}"


def about_no_machine(is_cut_short: bool) -> str:
    """State why nothing was learned: the run was cut short, or the model's Hankel matrix has no clear rank."""
    if is_cut_short:
        return "The run ended before a machine was fitted, so nothing is claimed."
    return "The model's table of probabilities shows no gap in its singular values, so no rank is claimed."


def about_fit(claim: Claim, states: int, fits: bool) -> str:
    """State in one sentence on which words the model agrees with the learned automaton, which has so many states."""
    size, extent = counted(states, "state"), claim.extent
    if not fits:
        candidate = f", of {size}, agrees with it {extent}" if extent else f" has {size}"
        return f"No small automaton fits the model: the best candidate{candidate}."
    if extent:
        return f"The model agrees with an automaton of {size} {extent}."
    return f"An automaton of {size} was extracted, but at no length is every word known to agree with it."


def about_failures(claim: Claim, other: str) -> str:
    """State where the model's labels depart from those of the automaton named `other`, and how often."""
    result = claim.result
    if result.refutation is None:
        known = f"The model agrees with {other} {claim.extent}." if claim.extent else "No length was settled."
        answer = "Nowhere" + " in that range" * (not result.all_lengths) if result.is_exact else "No failure is known"
        return f"{answer}. {known}{_about_longer_words(result)}"
    text = _about_first_difference(claim, result.refutation, other)
    if not (rows := [row for row in result.agreement if row.length >= result.refutation.length]):
        return text
    # The longest words, unless none of those differ. The least of many sampled shares would be too low by chance.
    row = rows[-1] if rows[-1].share < 1 else min(reversed(rows), key=lambda row: row.share)
    words = "every word was run" if row.samples is None else f"of {counted(row.samples, 'sampled word')}"
    if row.share == 1:
        return text + f" None {words} of {counted(row.length, 'symbol')} differs." * (row.samples is not None)
    verb = "falls to" if row.high < rows[0].low else "is"
    share = percentage(row.share if row.share > 0.999 else round(row.share, 3))
    return f"{text} At {counted(row.length, 'symbol')}, agreement {verb} {share} ({words})."


def _about_first_difference(claim: Claim, refuted: Refuted, other: str) -> str:
    is_first = claim.result.has_shortest_counterexample
    which = "first differ on" if is_first else "differ on"
    shortest = "" if is_first else " That is the shortest such word that was found."
    return f"The model and {other} {which} {claim.difference(refuted, other)}.{shortest}"


def _mean(distance: Distance) -> str:
    """Describe the mean total variation distance, as a noun phrase."""
    mean = f"a mean total variation of {distance.mean_tv:.2g} on words of up to {counted(distance.length, 'symbol')}"
    # Every word of up to `counted_length` symbols was run. `samples` is the number of longer ones that were sampled.
    if not distance.samples:
        return f"{mean} (every word was run)"
    low, high = distance.intervals["mean_tv"]
    return f"{mean} (sampled past {distance.counted_length}; 95% interval {low:.3g} to {high:.3g})"


def _dropped(distance: Distance | None) -> str:
    """Return the sentence about words that the machine rules out, unless the model's probability of them is tiny."""
    if distance is None or distance.dropped < NEGLIGIBLE:
        return ""
    words = f"the model's words of {counted(distance.length, 'symbol')}"
    share = _rough_percentage(distance.dropped)
    return f" Words that the automaton rules out were left out: {share} of {words}, by probability."


def _rough_percentage(share: float) -> str:
    """Format a share with two significant digits, and without an exponent near 100%."""
    return "over 99%" if share > 0.99 else f"{100 * share:.2g}%"


def _quoted(label: str) -> str:
    return f'"{label}"' if label.isprintable() else repr(label)


def _about_longer_words(result: CheckResult) -> str:
    """Return the sentence about words longer than `exact_length`, for a result without a counterexample."""
    if result.is_exact:
        return ""
    if result.is_tied:  # the label of some word of length `tie` depends on rounding
        word = f"a word of {counted(result.tie, 'symbol')}" if result.tie else "the empty word"
        return f" On {word}, two labels are within rounding of a tie."
    searched = max((row["length"] for row in result.least_margins), default=0)  # from a search for counterexamples
    search = f" A search up to {searched:,} symbols found no difference."
    search *= searched > max(result.exact_length, result.max_length)
    if result.exact_length >= result.max_length:  # no longer word was sampled
        return search
    if not (sampled := [row for row in result.agreement if row.samples]):
        return " Longer words were not sampled, and no difference is known."
    words = f"{counted(sampled[-1].samples or 0, 'word')} of {sampled[-1].length:,} symbols"
    return f" Longer words were only sampled: none differed among {words}, nor among the shorter ones.{search}"
