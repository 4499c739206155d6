"""Results as they are printed: the answer first, then what qualifies it, and last the statement."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from cachestate.automata.machine import Automaton
from cachestate.automata.moore import spell
from cachestate.question.evidence import BUDGET, LOOSE_BOUND, NEAR_A_TIE, Agreement
from cachestate.statement import counted, percentage

if TYPE_CHECKING:
    from cachestate.result import Result, Verdict

MAX_ROWS = 200  # of a table of moves that was asked for...
MAX_SHOWN_STATES = 24  # ...and of one that only comes with a result, which should fit on a screen
AGREEMENT_ROWS = 6
MAPPED_STATES = 12

DRAWN = {"uniform": "", "balanced": ", balanced by label", "model": ", the model's own"}
FREE = {
    "moves": "the range is too short to rule out other automata of this size",
    "start": "the model gives the empty word no label, and more than one would do for the start",
}
STOPPED = {
    "seconds": "out of budget, which --seconds raises",
    "memory": "out of memory",
    "difference": "no further, since the first length that differs is known",
    "interrupt": "interrupted",
    "tolerance": "the cascade's merges could not be bounded further",
}
WHY_OPEN = {
    BUDGET: "\nthe budget ended at length {}; more --seconds may prove more",
    LOOSE_BOUND: "\nthe bounds are too loose at length {}; more --seconds may gain little",
    NEAR_A_TIE: "\na word of length {} is a near tie, which no more time can prove",
}


def columns(rows: list[list[str]]) -> str:
    cells = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in cells)


def transitions(automaton: Automaton) -> str:
    rows = [["state", "label", *(f"on {symbol}" for symbol in automaton.alphabet)]]
    for state, (label, row) in enumerate(zip(automaton.labels[:MAX_ROWS], automaton.delta)):
        rows.append([str(state), "(none)" if label is None else label, *map(str, row)])
    rest = automaton.states - MAX_ROWS
    return columns(rows) + (f"\n... and {counted(rest, 'more state')}; --out writes them all" if rest > 0 else "")


def summary(result: "Result", verdicts: Sequence[tuple[str, "Verdict"]] = (), with_moves: bool = False) -> str:
    """All but the statement. `verdicts` have the name of each expected automaton; the last is the run's subject."""
    report = result.report
    subject = result.expect or result
    lines = [_verdict(found, name) for name, found in verdicts]
    lines.append(f"extracted: {_extracted(result)}" if verdicts else _extracted(result))
    if result.expect is not None and result.expect.mapping is not None:
        lines.append(_mapping(result.expect.mapping))
    if result.fits:
        lines += [f"not unique: {FREE[what]}" for what in report["free"]]
    elif not verdicts:
        lines.append("--fit exact gives the automaton that equals it; a short range may also hide one")
    if report["proposed_length"]:
        lines.append(
            f"the cascade proposed this automaton for length {report['proposed_length']}, and could not prove it"
        )
    if result.stopped and subject.exact_length < result.max_length:
        lines.append(f"every word was covered to length {report['covered_length']} ({STOPPED[result.stopped]})")
    certification = result.expect.certification if result.expect else report.get("certification")
    if certification is not None and subject.certified_length is not None:
        lines.append(_certification(subject.certified_length, certification, bool(verdicts)))
    if report["model"]["kind"] != "cachestate":
        lines.append(_reading(report["model"], report["settings"]))

    blocks = ["\n".join(lines)]
    is_answer = result.fits and (result.expect is None or result.expect.isomorphic or result.counterexample is None)
    if with_moves and is_answer:
        too_many = f"--out writes the automaton; {counted(result.states, 'state')} are too many to print"
        blocks.append(transitions(result.automaton) if result.states <= MAX_SHOWN_STATES else too_many)
    if subject.agreement and (verdicts or result.fits):
        blocks.append(
            _agreement(
                subject.agreement, verdicts[-1][0] if verdicts else None, report["settings"].get("words", "uniform")
            )
        )
    return "\n\n".join(blocks)


def with_statement(text: str, result: "Result") -> str:
    return f"{text}\n\n{result.statement}"


def _extracted(result: "Result") -> str:
    size = counted(result.states, "state")
    exact = f"exact to length {result.exact_length}" if result.exact_length >= 0 else "not exact on the empty word"
    if 0 <= result.exact_length < result.max_length:
        exact += f" of {result.max_length}"
    if not result.fits:
        return f"no small automaton fits: the best candidate has {size} and is {exact}"
    return f"{size}, {exact} ({result.engine}, {result.fit} fit)"


def _reading(model: dict[str, Any], settings: dict[str, Any]) -> str:
    """How someone else's model was taken, since a wrong prompt would spoil all the rest."""
    if model["kind"] == "black box":
        parts = [f"called as a black box ({'' if model['causal'] else 'not '}causal on trial; proofs need weights)"]
    elif model["conversion_error"] is None:
        parts = [f"read as {model['kind']}"]
    else:
        parts = [f"read as {model['kind']} (logits within {model['conversion_error']:.1e} of the live model's)"]
    parts.append(f"prompt {spell(settings['prompt'])}" if settings["prompt"] else "no prompt")
    parts += [f"suffix {spell(settings['suffix'])}"] if settings["suffix"] else []
    if "read_at" in settings or model["kind"] != "black box":
        parts.append(f"read at {settings.get('read_at', 'last')}")
    return "; ".join(parts)


def _verdict(found: "Verdict", name: str) -> str:
    if (word := found.counterexample) is not None:
        model, expected = (spell([label]) if label else '""' for label in (found.model_label, found.expected_label))
        labels = f"model: {model}; expected: {expected}"
        return f"differs from {name} on {spell(word)} ({counted(len(word), 'symbol')}; {labels})"
    if found.status == "unsettled":
        return f"not settled against {name}: no difference is known, but {found.reason}"
    shape = "isomorphic" if found.isomorphic else "not isomorphic to the extracted automaton"
    return f"agrees with {name} on every word up to length {found.checked_length}: {shape}"


def _mapping(mapping: dict[int, str | int]) -> str:
    pairs = [f"{state} = {spell([str(name)])}" for state, name in list(mapping.items())[:MAPPED_STATES]]
    more = ", ... (all are in --report)" if len(mapping) > MAPPED_STATES else ""
    return f"extracted = expected states: {', '.join(pairs)}{more}"


def _certification(length: int, found: dict[str, Any], is_expected: bool) -> str:
    if length < 0:
        return "not certified at any length"
    line = f"certified to length {length} (by {found['method']}; smallest margin at least {found['min_margin']:.3g})"
    if "float32" in found:
        line += f"; {'also' if found['float32']['holds'] else 'not'} proved for float32"
    said = {"proved": "proved", "refuted": "refuted" if is_expected else "differing", "open": "open"}
    for status, word in said.items():
        if count := sum(row["status"] == status for row in found["lengths"][length + 1 :]):
            line += f"; {counted(count, 'more length')} {word}"
    first = found["lengths"][length + 1 : length + 2]
    line += "".join(WHY_OPEN.get(row.get("reason"), "").format(length + 1) for row in first)
    return line


def _agreement(agreement: Sequence[Agreement], name: str | None, words: str) -> str:
    """A few lengths, evenly spread; the report has them all."""
    step = -(-len(agreement) // AGREEMENT_ROWS)
    rows = [["length", "agreement" if name is None else f"agreement with {name}", "95% interval", "from"]]
    how = DRAWN.get(words, f" of {words}")
    for row in dict.fromkeys([*agreement[::step], agreement[-1]]):
        interval = f"{math.floor(1000 * row.low) / 10:g} to {math.ceil(1000 * row.high) / 10:g}%"  # rounded outwards
        sampled = [interval, counted(row.samples, "sampled word") + how] if row.samples else ["", "every word"]
        rows.append([str(row.length), percentage(row.share), *sampled])
    return columns(rows)
