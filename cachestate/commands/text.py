"""Results as they are printed."""

from typing import TYPE_CHECKING, Any

from cachestate.automata.machine import Automaton, spell

if TYPE_CHECKING:
    from cachestate.extractor.result import Result, Verdict

MAX_ROWS, AGREEMENT_ROWS = 200, 8


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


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


def summary(result: "Result") -> str:
    covered, size = result._survey.behaviour.length, counted(result.states, "state")
    exact = f"exact to length {result.exact_length}" if result.exact_length >= 0 else "wrong on the empty word"
    if result.exact_length < result.max_length:
        exact += f" of {result.max_length}"
    lines = [f"{size}, {exact} ({result.engine}, {result.fit} fit)"]
    if not result.fits:
        lines = [f"no small automaton fits: the best candidate has {size} and is {exact}"]
        lines.append("--fit exact gives the automaton that equals it; a short range may also hide one")
    elif not result.unique:
        lines.append("not unique: the range is too short to rule out other automata of this size")
    if result.stopped and result.exact_length <= covered:
        why = "interrupted" if result.stopped == "interrupt" else f"out of {result.stopped}"
        lines.append(f"{why}: every word was covered up to length {covered}; longer words were only sampled")
    if result.certified_length is not None:
        lines.append(certification(result.certified_length, result._more["certification"]))
    if (word := result.counterexample) is not None:
        known = "shortest wrong word" if len(word) == result.exact_length + 1 else "shortest wrong word found"
        labels = f"model: {result._task.label(word)}; automaton: {result.automaton.label(word)}"
        lines.append(f"{known}: {spell(word)} ({counted(len(word), 'symbol')}; {labels})")
    if result.agreement:
        lines.append(f"\n{agreement(result)}")
    return "\n".join(lines)


def certification(length: int, found: dict[str, Any]) -> str:
    if length < 0:
        return "not certified at any length"
    line = f"certified to length {length} (by {found['method']}; smallest margin at least {found['min_margin']:.3g})"
    if "float32" in found:
        line += f"; {'also' if found['float32']['holds'] else 'not'} proved for float32"
    for status in ("proved", "refuted", "open"):
        if count := sum(row["status"] == status for row in found["lengths"][length + 1 :]):
            line += f"; {counted(count, 'more length')} {status}"
    return line


def agreement(result: "Result") -> str:
    """A few lengths, evenly spread; the report has them all."""
    step = -(-len(result.agreement) // AGREEMENT_ROWS)
    rows = [["length", "agreement", "from"]]
    for row in dict.fromkeys([*result.agreement[::step], result.agreement[-1]]):
        share = "over 99.999%" if 0.99999 < row.share < 1 else f"{row.share:.3%}"
        rows.append([str(row.length), share, counted(row.samples, "sampled word") if row.samples else "every word"])
    return columns(rows)


def verdict(found: "Verdict", name: str) -> str:
    if (word := found.counterexample) is not None:
        labels = f"model: {found.model_label}; expected: {found.expected_label}"
        return f"differs from {name} on {spell(word)} ({counted(len(word), 'symbol')}; {labels})"
    if found.status == "unsettled":
        return f"not settled against {name}: no difference is known, but {found.reason}"
    shape = "isomorphic" if found.isomorphic else "not isomorphic, as the range is too short to fix every move"
    return f"agrees with {name} on every word up to length {found.checked_length}: {shape}"
