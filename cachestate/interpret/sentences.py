"""What the analyses come to, in sentences. The page opens with them, and the command prints them."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from cachestate.automata.moore import spell, symbol_numbers
from cachestate.interpret.head_formulas.evaluation import Along
from cachestate.interpret.head_formulas.summary import NOT_NEEDED, Summary
from cachestate.interpret.page import percent
from cachestate.util.arrays import ints

MOST = 0.5  # of the labels must follow one block's cache, for the state to be said to be there
MAX_ENTRIES = 8  # that a sentence lists


def where_kept(report: dict[str, Any]) -> str | None:
    rows, replaced = report["summaries"], report["replaced"]
    if replaced and all(row["kind"] == NOT_NEEDED for row in rows):
        return (
            "The position and the last symbol can stand in for every head: when each head is given what it wrote after "
            f"another prefix with the same length and last symbol, {percent(replaced['kept_without'])} of the labels "
            f"survive {along_words(replaced)}."
        )
    blocks, vectors = ([row for row in report["swap"] if row["swapped"] == kind] for kind in ("block", "residual"))
    if not blocks:
        return None
    best, vector = max(blocks, key=lambda row: row["value"]), max(row["value"] for row in vectors)
    block, moved = f"block {best['blocks'][0]}", percent(best["value"])
    if best["value"] < MOST and len(blocks) > 1:
        place = f"The state is spread over the caches of several blocks: taking {block}'s from another prefix"
    else:
        place = (
            f"The state is kept {'mostly ' * (best['value'] < 1)}in {block}'s cache: taking that from another prefix"
        )
    return (
        f"{place} moves {moved} of the later labels, and taking only the last position's vector {percent(vector)} "
        f"(over {best['words']:,} pairs of words)."
    )


def along_words(replaced: dict[str, Any]) -> str:
    """The sample behind every share of labels that survive, and behind the accuracy of the states' rules."""
    return f"along {replaced['words']:,} sampled words of {replaced['length']} symbols"


def all_replaced(report: dict[str, Any]) -> str | None:
    if not (replaced := report["replaced"]) or not any(row["formula"] for row in report["summaries"]):
        return None
    at_the_end = replaced["by_length"][-1]
    return (
        f"With every head replaced by its formula, {percent(replaced['kept'])} of the labels survive "
        + along_words(replaced)
        + (f" ({percent(at_the_end)} at their last symbol)" if at_the_end is not None else "")
        + f"; with no formulas, {percent(replaced['kept_without'])}."
    )


def beliefs_held(beliefs: dict[str, Any] | None) -> str | None:
    if beliefs is None:
        return None
    whole = beliefs["layers"][-1]
    return (
        f"A linear map of the residual stream accounts for {percent(whole['explained'])} of the variance of the belief "
        f"over {beliefs['states']} states, on {beliefs['prefixes']:,} prefixes; in an untrained twin, for "
        f"{percent(whole['twin'])}."
    )


def why_wrong(found: dict[str, Any], summaries: Sequence[Summary], alphabet: Sequence[str]) -> str:
    """`summaries` are of heads that have keys and values of their own."""
    entries, right = found["mended_by"], spell(found["nearest"])
    by_head = [(head, [entry["position"] for entry in own]) for head, own in groupby(entries, _head_of)]
    listed = _and([f"head {block}.{head} at {_positions(places)}" for (block, head), places in by_head])
    if len(entries) > MAX_ENTRIES:
        listed = f"{len(entries)} entries, in " + _and([f"head {block}.{head}" for (block, head), _ in by_head])
    sentences = [
        f'On {spell(found["word"])} the model gives "{found["model_label"]}" where the automaton gives '
        f'"{found["label"]}".',
        f'On {right}, which differs at {_positions(found["changed"])}, both give "{found["label"]}".',
        f"Taking from {right} only the cache of {listed} mends the label.",
    ]
    along = Along(ints([symbol_numbers(alphabet, found[key]) for key in ("word", "nearest")]))
    for summary in summaries:
        if summary.head in dict(by_head) and len(found["word"]) <= summary.length and not summary.is_exact:
            for term in [term for term in summary.terms if np.ptp(along(term)[-1])][:1]:
                own, other = along(term)[-1].tolist()
                values = f"{term.shown(own)} here and {term.shown(other)} there"
                sentences.append(f"Head {summary.name} reads {term.text()}: that is {values}.")
    return " ".join(sentences)


def _head_of(entry: dict[str, int]) -> tuple[int, int]:
    return entry["block"], entry["head"]


def _positions(places: Sequence[int]) -> str:
    return f"position{'s' * (len(places) > 1)} {_and(list(map(str, places)))}"


def _and(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
