"""The page of `cachestate explain`."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from cachestate.analysis.findings import Findings, Studied
from cachestate.analysis.intervals import interval_text
from cachestate.analysis.page import WEB, packed_network, page, paragraph, table
from cachestate.analysis.sample import Sample, residuals
from cachestate.automata.formats.picture import MAX_ARROWS, svg
from cachestate.automata.paths import live_states
from cachestate.base.arrays import ints
from cachestate.base.errors import LimitError
from cachestate.question.labelling import batched_logits

MAX_LIVE_WEIGHTS, MAX_LIVE_LENGTH = 3_000_000, 256
MAX_DRAWN_STATES = 40
DOTS, MAX_GROUPS = 500, 12


def explain_page(studied: Studied, findings: Findings, geometry: object) -> str:
    runner, automaton, standing = studied.runner, studied.automaton, studied.standing
    question, network, report, sample = runner.question, runner.network, findings.report, findings.sample
    left_out = list(report["left_out"])
    length = min(question.length, MAX_LIVE_LENGTH)
    data: dict[str, Any] = {
        "alphabet": automaton.alphabet,
        "delta": automaton.delta,
        "labels": automaton.labels,
        "length": length,
        "live": live_states(automaton, question.shown_sink).tolist(),
        "outputs": question.outputs,
        "agreement": [asdict(row) for row in standing.agreement],
        "exact": standing.exact_length,
        "example": standing.refutation and standing.refutation.word,
        "model": None,
    }
    if sample is None or runner.cost.weights > MAX_LIVE_WEIGHTS:
        left_out.append(f"The live model is left out: it must have a cache, and at most {MAX_LIVE_WEIGHTS:,} weights.")
    else:
        used = [*question.symbols, *question.prompt, *question.suffix]
        positions = length + len(question.prompt) + len(question.suffix)
        short = replace(network, positions=None if network.positions is None else network.positions[:positions])
        data |= {
            "model": packed_network(short, network.tokens[used]),
            "prompt": [(network.config.vocab or ())[token] for token in question.prompt],
            "suffix": len(question.suffix),
            "typical": _typical(studied, sample),
            "clouds": [] if findings.is_late else _clouds(studied, sample),
        }
        left_out += ["The scatter plots are left out, since --seconds ran out."] if findings.is_late else []
    try:
        if automaton.states > MAX_DRAWN_STATES:
            raise LimitError
        diagram = "<svg" + svg(automaton).decode().split("<svg", 1)[1]
    except LimitError:
        diagram = ""
        left_out.append(f"The diagram is left out past {MAX_DRAWN_STATES} states or {MAX_ARROWS} arrows.")
    stepper = (WEB / "explain.html").read_text(encoding="utf-8").replace("<!-- diagram -->", diagram)
    notes = "".join(f'<div class="note">{paragraph(note)}</div>' for note in left_out)
    headline = paragraph(f"{studied.model}. {studied.statement}")
    agreement = '<h2>Agreement by length</h2><div id="agreement" class="narrow"></div>'
    body = headline + notes + stepper + _summaries(report) + _swaps(report) + _probes(report) + agreement
    return page("Where this model keeps its state", body, data, (WEB / "explain.js").read_text(encoding="utf-8"))


def _typical(studied: Studied, sample: Sample) -> list[list[float] | None]:
    """[state] the model's mean distribution over the sampled prefixes in that state."""
    words = sample.words[:200]
    chances = torch.cat(list(batched_logits(studied.runner, words))).softmax(-1).cpu().numpy()
    states = np.column_stack([np.full(len(words), 0 if studied.runner.question.has_empty else -1), sample.states[:200]])
    return [
        chances[states == s].mean(0).round(5).tolist() if (states == s).any() else None
        for s in range(studied.automaton.states)
    ]


def _clouds(studied: Studied, sample: Sample) -> list[dict[str, Any]]:
    """PCA of the last layer within each label that hides several states, and then over all states."""
    runner, delta, rng = studied.runner, ints(studied.automaton.delta), np.random.default_rng(0)
    groups = [(sample.label_of == label).nonzero()[0] for label in np.unique(sample.label_of)]
    clouds, longest = [], min(sample.words.shape[1], runner.question.length - 1, 8)
    for group in [group for group in groups if len(group) > 1][:MAX_GROUPS] + [np.arange(studied.automaton.states)]:
        places = rng.permutation(np.argwhere((np.isin(sample.states, group) & sample.live)[:, :longest]))[:DOTS]
        if len(places) > 2:
            symbol = int(np.argmax([len(set(sample.label_of[column])) for column in delta[group].T]))
            words, (row, end) = sample.words[places[:, 0], : longest + 1], places.T
            words = np.pad(words, [(0, 0), (0, longest + 1 - words.shape[1])])
            words[np.arange(len(row)), end + 1] = symbol
            later = residuals(runner, runner.network, words)[-1][np.arange(len(row)), end + 1]
            views = {"now": _projected(sample.layers[-1][row, end]), "later": _projected(later)}
            clouds.append(
                {"states": group.tolist(), "symbol": symbol, "colour": sample.states[row, end].tolist(), **views}
            )
    return clouds


def _projected(vectors: np.ndarray) -> dict[str, Any]:
    centred = torch.from_numpy(vectors - (mean := vectors.mean(0))).double()
    axes = torch.nn.functional.pad(torch.linalg.svd(centred, full_matrices=False)[2], (0, 0, 0, 1))[:2]
    return {"mean": mean.tolist(), "axes": axes.tolist(), "points": (centred @ axes.T).round(decimals=4).tolist()}


def _summaries(report: dict[str, Any]) -> str:
    if not report["summaries"]:
        return ""
    rows = [
        (f"{s['block']}.{s['head']}", s["formula"], s["text"], f"{s['classes_checked']:,}") for s in report["summaries"]
    ]
    sets = report["level_sets"]
    decided = (
        f"the state is decided by {sets['decided_by']}"
        if sets["decided_by"]
        else "some of the state is read only later"
    )
    pairs = [
        (f"s{p['states'][0]} and s{p['states'][1]}", ", ".join(p["told_apart_by"]) or "no one head")
        for p in sets["pairs"]
    ]
    return (
        "<h2>What each head reads of the cache</h2>"
        + table("Summaries", ["Block.head", "Formula", "In words", "Classes checked"], rows)
        + paragraph(f"On every word of up to {sets['length']} symbols, {decided}.")
        + (table("Pairs of states", ["States", "Told apart by"], pairs) if pairs else "")
    )


def _shaded(found: dict[str, Any]) -> tuple[str, float | None]:
    return interval_text(found), found["value"]


def _swaps(report: dict[str, Any]) -> str:
    if not (rows := report["swap"]):
        return "<h2>Cache swap</h2>" + paragraph(
            "No two sampled prefixes led to different labels later, so nothing can move."
        )
    cells: dict[str, dict[str, Any]] = {}
    for row in rows:
        span = row.get("positions") or [0]
        column = {
            "block": "All keys and values",
            "residual": "Current residual vector",
            "head": f"Head {row.get('heads', [0])[0]}",
        }
        name = column.get(row["swapped"], f"Positions {span[0]}-{span[-1]}" if len(span) > 1 else f"Position {span[0]}")
        cells.setdefault(f"Block {row['blocks'][0]}" if len(row["blocks"]) == 1 else "All blocks", {})[name] = _shaded(
            row
        )
    names = sorted(dict.fromkeys(name for row in cells.values() for name in row), key=lambda name: name[0])
    return (
        "<h2>Cache swap</h2>"
        + paragraph(
            "Part of one prefix's cache is replaced by that of a prefix in another state, and both go on alike. "
            "Where their labels would differ, this is the share that follows the donor, with its 95% interval."
        )
        + table(
            "Cache swap",
            ["", *names],
            [(block, *(row.get(name, "") for name in names)) for block, row in cells.items()],
        )
    )


def _probes(report: dict[str, Any]) -> str:
    if not (rows := report["probes"]):
        return ""
    names = [(row["source"], row["input"], row["probe"]) for row in rows]
    text = "<h2>Probes</h2>" + paragraph(
        "Accuracy on held-out words. The hidden part is which of the states with the same label the prefix is in."
    )
    cells: list[tuple] = [(*name, _shaded(row["state"]), _shaded(row["hidden"])) for name, row in zip(names, rows)]
    text += table("Probes", ["Vectors of", "Input", "Probe", "State", "Hidden part"], cells)
    if rows[0]["hidden"]["count"]:
        kept = [(name, row) for name, row in zip(names, rows) if row["probe"] != "linear"]
        header = [f"{gap['from']}" + f"-{gap['to']}" * (gap["to"] > gap["from"]) for gap in rows[0]["by_gap"]]
        cells = [(f"{name[0]}, {name[1]}", *map(_shaded, row["by_gap"])) for name, row in kept]
        text += "<h3>The hidden part, by the symbols since it was fixed</h3>" + table(
            "Accuracy by gap", ["Input", *header], cells
        )
    if found := report["separation"]:
        text += "<h3>Separation through continuations</h3>"
        text += paragraph(
            "0 if the hidden part does not move the last layer, 1 if it moves it as far as another label does."
        )
        text += table(
            "Separation", [name.replace("_", " ").capitalize() for name in found], [list(map(_shaded, found.values()))]
        )
    return text
