"""Sentences that say how a model computes its automaton, for the text and the HTML page of `cachestate explain`.

A *label* is the model's output after a prefix, and the *state* is the automaton's. `report` is the JSON report of
`explain`, with these keys:

- "swap" has a row for each activation that is patched from a source prefix into another. "swapped" is "block" for the
  key-value cache of the one block in "blocks", or "residual" for one residual vector. Both prefixes get the same
  continuation. Of its labels that differ between the two, "value" is the share that switch to the source's. "low" and
  "high" bound its 95% interval, and "words" counts the pairs.
- "summaries" has a row for each head, with a "formula", such as a count of symbols, for what it reads from the prefix.
- "replaced" is the resample ablation of all heads at once. "kept" is the share of labels that are unchanged when each
  head's output comes from a prefix with the same value of its formula, and "by_length" is that share at each position.
  "kept_without" is the control, which ignores the formulas.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from cachestate.automata.moore import format_word, symbol_numbers
from cachestate.interpret.head_formulas.evaluation import TermEvaluator
from cachestate.interpret.head_formulas.summary import Summary
from cachestate.interpret.head_formulas.terms import Term
from cachestate.interpret.page import percent
from cachestate.util.arrays import ints

MIN_BLOCK_SHARE = 0.5  # the state is said to be in one block's cache if patching that switches this share of labels
MAX_ENTRIES = 8  # the most cache entries that a sentence lists one by one


def stand_in_sentence(replaced: dict[str, Any]) -> str:
    """Say that no head needs a formula. `replaced` is the report's entry of that name."""
    return (
        "The position and the last symbol can stand in for every head: when each head's output is replaced with "
        f"its output on another prefix of the same length and last symbol, {percent(replaced['kept_without'])} of "
        f"the labels are unchanged {sample_phrase(replaced)}."
    )


def state_location_sentence(report: dict[str, Any]) -> str | None:
    """Say which block's cache holds the most of the state, and how much. Return None if that was not measured."""
    blocks, vectors = ([row for row in report["swap"] if row["swapped"] == kind] for kind in ("block", "residual"))
    if not blocks:
        return None
    best, vector = max(blocks, key=lambda row: row["value"]), max(vectors, key=lambda row: row["value"])
    block = f"block {best['blocks'][0]}'s cache"
    if best["low"] is None:  # one pair of words gives no interval
        return None
    if best["low"] > MIN_BLOCK_SHARE:
        opening = f"The state is kept {'mostly ' * (best['value'] < 1)}in {block}: when that is replaced"
    else:
        opening = (
            f"No one block's cache is shown to hold most of the state: when {block}, which holds most, is replaced"
        )
    comparison = (
        "fewer" if vector["high"] < best["low"] else "more" if vector["low"] > best["high"] else "about as many"
    )
    return (
        f"{opening} with that of a prefix in another state, {percent(best['value'])} of the later labels on which the "
        f"two prefixes differ switch to the other prefix's (over {best['words']:,} pairs of words). Replacing only the "
        f"residual vector at the prefix's last position switches {comparison}: "
        f"{percent(vector['value'])}, at the depth where that switches most."
    )


def replacement_sentence(rows: Sequence[dict[str, Any]]) -> str | None:
    """Say how often a label stays when a prefix's cache is replaced by that of its state's shortest word.

    `rows` has the results for each length of prefix, shortest first.
    """
    if not (samples := sum(row["samples"] for row in rows)):
        return None
    stay, own, shortest = (
        round(sum(row[key] * row["samples"] for row in rows)) / samples
        for key in ("share", "right_with_own", "right_with_shortest")
    )
    text = (
        f"When a prefix's cache is replaced with that of the shortest word that leads to the same state, "
        f"{percent(stay)} of the labels stay, on {samples:,} sampled continuations of prefixes of up to "
        f"{rows[-1]['length']} symbols."
    )
    right = f" With its own cache the model gives the automaton's label on {percent(own)} of them"
    return text + f"{right}, and with the shortest word's on {percent(shortest)}." * (min(own, shortest) < 1)


def sample_phrase(replaced: dict[str, Any]) -> str:
    """Describe the sample of words on which `report["replaced"]` was measured."""
    return f"along {replaced['words']:,} sampled words of {replaced['length']} symbols"


def ablation_sentence(report: dict[str, Any]) -> str | None:
    """Say how many labels are unchanged when all heads are resampled at once. Return None if no head has a formula."""
    if not (replaced := report["replaced"]) or not any(row["formula"] for row in report["summaries"]):
        return None
    at_the_end = replaced["by_length"][-1]
    return (
        "When all heads' outputs are replaced at once, each from a prefix with the same value of what that head reads, "
        f"{percent(replaced['kept'])} of the labels are unchanged "
        + sample_phrase(replaced)
        + (f" ({percent(at_the_end)} at their last symbol)" if at_the_end is not None else "")
        + f"; in the control, with any prefix of that length and last symbol, {percent(replaced['kept_without'])} are."
    )


def belief_sentence(beliefs: dict[str, Any] | None) -> str | None:
    """Say how well a linear probe predicts the *belief*, a weighted automaton's state weights after a prefix.

    `beliefs` is None if no probe was fitted, and then so is the result.
    """
    if beliefs is None:
        return None
    # The last probe reads all layers together. "explained" is its R², and "twin" the R² in an untrained model.
    whole = beliefs["layers"][-1]
    return (
        f"A linear map of the residual stream accounts for {percent(whole['explained'])} of the variance of the belief "
        f"over {beliefs['states']} states, on {beliefs['prefixes']:,} prefixes; in an untrained model of the same "
        f"architecture, for {percent(whole['twin'])}."
    )


def patching_sentences(
    patching: dict[str, Any], summaries: Sequence[Summary], alphabet: Sequence[str], names: Mapping[Term, str]
) -> str:
    """Say which cache entries make the model mislabel a word, and what the heads that own them read.

    An *entry* is one head's key and value at one position. In `patching`, "word" is the mislabelled word, "nearest" a
    correctly labelled one that differs from it at the positions "changed", and "mended_by" a minimal set of entries
    from "nearest" that correct the label when patched in.

    `summaries` has each head's formula. It must be empty if heads share keys and values, because an entry then belongs
    to no single head. `names` has short names for some of the formulas' subexpressions (`Term`).
    """
    entries, source = patching["mended_by"], format_word(patching["nearest"])
    by_head = [(head, [entry["position"] for entry in group]) for head, group in groupby(entries, _head_of)]
    listed = joined([f"head {block}.{head} at {_positions(positions)}" for (block, head), positions in by_head])
    if len(entries) > MAX_ENTRIES:
        listed = f"{len(entries)} cache entries, in " + joined([f"head {block}.{head}" for (block, head), _ in by_head])
    sentences = [
        f'On {format_word(patching["word"])} the model gives "{patching["model_label"]}" where the automaton gives '
        f'"{patching["label"]}".',
        f'On {source}, which differs at {_positions(patching["changed"])}, both give "{patching["label"]}".',
        f"Patching in only the keys and values of {listed} from {source} corrects the label.",
    ]
    evaluator = TermEvaluator(ints([symbol_numbers(alphabet, patching[key]) for key in ("word", "nearest")]))
    # A formula is made of `terms`, such as counts, and was tested on words of `summary.length` symbols. For each listed
    # head whose formula is only approximate, name the first term whose value differs at the ends of the two words.
    # `evaluator(term)` gives its values [position, word].
    for summary in summaries:
        if summary.head in dict(by_head) and len(patching["word"]) <= summary.length and not summary.is_exact:
            for term in [term for term in summary.terms if np.ptp(evaluator(term)[-1])][:1]:
                value, source_value = evaluator(term)[-1].tolist()
                values = (
                    f"{term.quoted_value(value)} on the first word and {term.quoted_value(source_value)} on the second"
                )
                sentences.append(f"Head {summary.name} reads {term.with_names(names).text()}: that is {values}.")
    return " ".join(sentences)


def _head_of(entry: dict[str, int]) -> tuple[int, int]:
    return entry["block"], entry["head"]


def _positions(positions: Sequence[int]) -> str:
    return f"position{'s' * (len(positions) > 1)} {joined(list(map(str, positions)))}"


def joined(parts: Sequence[str]) -> str:
    """Join the parts as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
