"""Results as they are printed: the answer first, then what qualifies it, and last the statement."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from cachestate.automata.machine import Automaton, Weighted
from cachestate.automata.moore import spell
from cachestate.question.evidence import BUDGET, LOOSE_BOUND, NEAR_A_TIE, Agreement
from cachestate.question.options import BY_FUTURES
from cachestate.statement import about_machine, counted, percentage

if TYPE_CHECKING:
    from cachestate.extractor.futures.distance import Distance
    from cachestate.result import Result
    from cachestate.verdict import Verdict

MAX_ROWS = 200  # of a table of moves that was asked for...
MAX_SHOWN_STATES = 24  # ...and of one that only comes with a result, which should fit on a screen
AGREEMENT_ROWS = 6
MAPPED_STATES = 12
SHOWN_GROWTH = 14  # lengths, up to the last
VALUES_PAST_RANK, VALUES_WITHOUT_RANK = 3, 12
MAX_SHOWN_WEIGHTS = 400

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
        moves = list(map(str, row))
        if chances := (automaton.emissions or {}).get(label or ""):
            moves = [f"{target} ({chance:.3g})" if chance else "-" for target, chance in zip(row, chances)]
        rows.append([str(state), "(none)" if label is None else label, *moves])
    rest = automaton.states - MAX_ROWS
    return columns(rows) + (f"\n... and {counted(rest, 'more state')}; --out writes them all" if rest > 0 else "")


def matrices(machine: Weighted) -> str:
    if machine.matrices.size > MAX_SHOWN_WEIGHTS:
        return f"--out writes the matrices; {machine.matrices.size:,} weights are too many to print"
    rows = [["symbol", "from", *(f"to {state}" for state in range(machine.states))]]
    named = [("(initial)", "", machine.initial), ("(final)", "", machine.final)]
    named += [
        (symbol, str(state), row)
        for symbol, own in zip(machine.alphabet, machine.matrices)
        for state, row in enumerate(own)
    ]
    return columns(rows + [[name, state, *(f"{weight:z.3f}" for weight in row)] for name, state, row in named])


def summary(result: "Result", verdicts: Sequence[tuple[str, "Verdict"]] = (), with_moves: bool = False) -> str:
    """All but the statement. `verdicts` have the name of each expected machine; the last is the run's subject."""
    from cachestate.result import is_by_number, machine_of

    report, machine = result.report, machine_of(result)
    subject = result.expect or result
    lines = [line for name, found in verdicts for line in (_verdict(found, name), *_distance(found.distance))]
    lines.append(f"extracted: {_extracted(result, machine)}" if verdicts else _extracted(result, machine))
    lines += _spectrum(result.singular_values, result.rank) + _distance(result.distance)
    if result.expect is not None and result.expect.mapping is not None:
        lines.append(_mapping(result.expect.mapping))
    if result.diagnosis is None:
        lines += [f"not unique: {FREE[what]}" for what in report["free"] if what in FREE]
    elif not verdicts:
        lines += [*_growth(result.growth), result.diagnosis.advice]
    if report["proposed_length"]:
        lines.append(
            f"the cascade proposed this automaton for length {report['proposed_length']}, and could not prove it"
        )
    if result.stopped and report["covered_length"] >= 0 and subject.exact_length < result.max_length:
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
        if isinstance(machine, Weighted):
            blocks.append(matrices(machine))
        else:
            blocks.append(transitions(result.automaton) if result.states <= MAX_SHOWN_STATES else too_many)
    if subject.agreement and (verdicts or result.fits):
        words = "model" if is_by_number(result) else report["settings"].get("words", "uniform")
        blocks.append(_agreement(subject.agreement, verdicts[-1][0] if verdicts else None, words))
    return "\n\n".join(blocks)


def with_statement(text: str, result: "Result") -> str:
    return f"{text}\n\n{result.statement}"


def _growth(growth: Sequence[int]) -> list[str]:
    first = max(len(growth) - SHOWN_GROWTH, 0)
    sizes = ", ".join(map(str, growth[first:]))
    return [f"states needed at lengths {first} to {len(growth) - 1}: {sizes}"] if growth else []


def _spectrum(values: Sequence[float], rank: int | None) -> list[str]:
    shown = [f"{value:.2g}" for value in values[: rank + VALUES_PAST_RANK if rank else VALUES_WITHOUT_RANK]]
    kept, dropped = ", ".join(shown[:rank]), f" | {', '.join(shown[rank:])}" if rank else ""
    return [f"singular values: {kept}{dropped}{', ...' * (len(shown) < len(values))}"] if values else []


def _distance(distance: "Distance | None") -> list[str]:
    if distance is None:
        return []
    how = f"every possible word to length {distance.counted_length}"
    how += f", and {distance.samples:,} sampled words to {distance.length}" if distance.samples else ""
    worst = f"{distance.max_tv:.3g} after {spell(distance.worst_word)}"
    worst += f", a prefix of probability {distance.worst_probability:.2g}"
    return [
        f"  mean total variation {distance.mean_tv:.2g} ({how})",
        f"  the largest{'' if distance.samples is None else ' found'} is {worst}",
        f"  KL, in nats a symbol: {distance.kl:.2g} on the model's words, and {distance.loss_gap:.2g} on the machine's",
    ]


def _extracted(result: "Result", machine: Automaton | Weighted | None) -> str:
    if machine is None:
        return "no machine was found"
    if result.fit in BY_FUTURES:
        rank = f"rank {result.rank}: " if result.rank else ""
        return f"{rank if result.fits else 'no small machine fits: the best candidate is '}{about_machine(machine)}"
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
        model, expected = found.model_label, found.expected_label
        if found.distance is None:
            model, expected = (spell([label]) if label else '""' for label in (model, expected))
        labels = f"model: {model}; expected: {expected}"
        return f"differs from {name} on {spell(word)} ({counted(len(word), 'symbol')}; {labels})"
    if found.status == "unsettled":
        return f"not settled against {name}: no difference is known, but {found.reason}"
    if found.distance is not None:
        shape = ": isomorphic" * found.isomorphic
        return f"agrees with {name} on every word that it allows up to length {found.checked_length}{shape}"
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
