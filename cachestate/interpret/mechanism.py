"""Say in two or three sentences how a model computes its automaton's state, from the tested formulas for its heads.

A *term* is a feature of a prefix, such as a count or an earlier symbol. A head's *summary* is a formula of a few terms
for what the head reads, with the most informative first. It is either *fitted* to sampled words, or *exact*: derived
from the weights as one `Tabled` term, whose *value* numbers the distinct vectors that the head can read.

The sentences say which terms determine the state, which heads read what, and how many of the model's answers (*labels*)
stay the same when each head's output is taken from another prefix on which its formula has the same value.
"""

from collections.abc import Sequence
from itertools import groupby

from cachestate.interpret.head_formulas.analysis import HeadAnalysis
from cachestate.interpret.head_formulas.evaluation import topological_order
from cachestate.interpret.head_formulas.summary import NOT_NEEDED, UNNAMED, Summary
from cachestate.interpret.head_formulas.terms import Earlier, Sum, Symbol, Tabled, Term, back
from cachestate.interpret.page import percent
from cachestate.interpret.sentences import joined, stand_in_sentence

# These limits keep the sentences within a screen. What they leave out is in the full report on each head.
MAX_STATE_TERMS = 5  # more terms than this describe the sampled words, and not the state
MAX_HEADS, MAX_BLOCK_TERMS = 8, 3  # of fitted formulas: the heads that matter most, and their terms in one block
MAX_EXACT_HEADS = 4
NO_STATE_TERMS = "No short formula for the automaton's state was found."


def mechanism(heads: HeadAnalysis, has_sink: bool) -> list[str]:
    """Return the sentences. There are none if the heads were not tested, or if they matter and have no formula.

    `has_sink` says that the automaton forbids some words, about which nothing is claimed.
    """
    if heads.replaced is None:  # the results of replacing the outputs of all heads at once
        return []
    # A head without a formula is NOT_NEEDED if the position and the last symbol can stand in for it, and else UNNAMED.
    named, state = [summary for summary in heads.summaries if summary.terms], _state_sentence(heads, has_sink)
    if all(summary.kind == NOT_NEEDED for summary in heads.summaries):
        return [state, stand_in_sentence(heads.replaced)] if state else []
    if not named:
        return []
    reads = _exact_reads(named, heads) if isinstance(named[0].terms[0], Tabled) else _fitted_reads(named, heads)
    if unnamed := [summary.name for summary in heads.summaries if summary.kind == UNNAMED]:
        reads.append(f"no formula was accepted for head{'s' * (len(unnamed) > 1)} {joined(unnamed)}")
    kept, control = percent(heads.replaced["kept"]), percent(heads.replaced["kept_without"])
    test = (
        f"If each head's output is taken from another prefix with the same value of its formula, {kept} of the labels "
        f"stay, against {control} for any value ({heads.replaced['words']:,} sampled words)."
    )
    return [state or NO_STATE_TERMS, reads[0][0].upper() + "; ".join(reads)[1:] + ".", test]


def _state_sentence(heads: HeadAnalysis, has_sink: bool) -> str | None:
    """Say which terms determine the state, and on which words. Return None if no short list of terms was found."""
    chosen = heads.state_terms  # `heads.level_sets` says how well these terms predict the state
    if not 0 < len(chosen.terms) <= MAX_STATE_TERMS or heads.level_sets is None or heads.replaced is None:
        return None
    if (length := heads.level_sets["exact_length"]) >= heads.replaced["length"]:
        words = f"on every {'allowed ' * has_sink}word of up to {length} symbols"
    else:
        share = percent(heads.level_sets["accuracy"])
        words = f"on {share} of the prefixes of {heads.replaced['words']:,} sampled words"
    terms = ["the last symbol" if isinstance(term, Symbol) else chosen.text(term) for term in chosen.terms]
    definitions = "; ".join(f"{name} is {text}" for name, text in chosen.definitions.items())
    return f"The automaton's own state follows from {joined(terms)} ({words}){': ' * bool(definitions)}{definitions}."


def _exact_reads(summaries: Sequence[Summary], heads: HeadAnalysis) -> list[str]:
    """Return a clause for each head whose value the state follows from, or else for the last heads."""
    deciding = {term.head for term in topological_order(heads.state_terms.terms) if isinstance(term, Tabled)}
    chosen = [summary for summary in summaries if summary.head in deciding] or summaries
    return [
        f"head {summary.name}'s value is {summary.text.replace('; or', ', or')}"
        for summary in chosen[-MAX_EXACT_HEADS:]
    ]


def _fitted_reads(summaries: Sequence[Summary], heads: HeadAnalysis) -> list[str]:
    """Return a clause for each block, with the leading terms of the heads on which the most labels depend."""
    # "kept_without" is the share of labels that stay when the head's output is resampled regardless of its formula.
    chosen = sorted(summaries, key=lambda summary: summary.metrics["kept_without"])[:MAX_HEADS]
    clauses = []
    for block, group in groupby(sorted(chosen, key=lambda summary: summary.head[0]), lambda summary: summary.head[0]):
        terms = list(dict.fromkeys(summary.terms[0] for summary in group))
        window, summands = _window(terms), [part for term in terms if isinstance(term, Sum) for part in term.parts]
        texts = [f"the previous {len(window)} symbols"] * bool(window)
        texts += [heads.state_terms.text(term) for term in terms if term not in window + summands]
        clauses.append(f"the heads of block {block} mainly read {', and '.join(texts[:MAX_BLOCK_TERMS])}")
    return clauses


def _window(terms: Sequence[Term]) -> list[Term]:
    """Return the terms for the symbols 1, 2, ..., n positions back, for the greatest n of at least 2, or else none."""
    window: list[Term] = [term for term in terms if isinstance(term, Earlier) and isinstance(term.of, Symbol)]
    while window and back(window[-1], 1) in terms:
        window.append(back(window[-1], 1))
    return window if len(window) > 1 else []
