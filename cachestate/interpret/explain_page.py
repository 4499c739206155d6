"""The page of `cachestate explain`."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from cachestate.automata.machine import Automaton
from cachestate.automata.paths import live_states
from cachestate.interpret.belief_views import belief_views
from cachestate.interpret.beliefs import Geometry
from cachestate.interpret.findings import Findings, Studied
from cachestate.interpret.head_formulas.evaluation import packed
from cachestate.interpret.head_formulas.summary import Summary
from cachestate.interpret.head_formulas.terms import Tabled
from cachestate.interpret.page import diagram_of, packed_network, render
from cachestate.interpret.sample import Sample, residuals
from cachestate.interpret.sentences import all_replaced, where_kept
from cachestate.tasks.readout import Distribution, Support
from cachestate.tasks.task import Task
from cachestate.util.arrays import ints

MAX_LIVE_WEIGHTS, MAX_LIVE_LENGTH = 3_000_000, 256
MAX_TABLED = 500_000  # moves, which make some megabytes of text
TYPICAL_WORDS, TYPICAL_LOGITS = 200, 1_000_000  # at most, for the mean in each state
DOTS, MAX_GROUPS = 500, 12


def explain_page(name: str, statement: str, studied: Studied, findings: Findings, geometry: Geometry | None) -> str:
    """`name` is the model's."""
    task, report, hypothesis = studied.backend.task, findings.report, studied.hypothesis
    emissions = {label: row for label, row in task.emissions.items() if label in studied.automaton.labels} or None
    diagram, left_out = diagram_of(replace(studied.automaton, emissions=emissions))
    data: dict[str, Any] = {
        "alphabet": task.alphabet,
        "length": min(task.max_length, MAX_LIVE_LENGTH),
        "automaton": _packed_automaton(studied.automaton, task),
        "expected": _packed_automaton(hypothesis.automaton, hypothesis.task) if hypothesis.is_expected else None,
        "agreement": [asdict(row) for row in hypothesis.checked.agreement],
        "exact": hypothesis.checked.exact_length,
        "differing": hypothesis.checked.refutation and hypothesis.checked.refutation.word,
        "nearest": report["wrong_word"] and report["wrong_word"]["nearest"],
        "replaced": report["replaced"],
        "beliefs": belief_views(geometry) if geometry else None,
    }
    data |= _packed_summaries(findings.summaries, left_out) | _live_model(studied, findings, left_out)
    return render(
        "explain.html",
        data,
        name=name,
        answers=[statement, where_kept(report)],
        all_replaced=all_replaced(report),
        readout=_packed_readout(task),
        report=report,
        swaps=_swap_cells(report["swap"]),
        labels=studied.automaton.labels,
        is_dfa=studied.automaton.is_dfa,
        has_emissions=bool(emissions),
        diagram=diagram,
        geometry=geometry,
        left_out=[*report["left_out"], *left_out],
    )


def _packed_automaton(automaton: Automaton, task: Task) -> dict[str, Any]:
    live = live_states(automaton, task.shown_sink).tolist()
    table = {"start": automaton.start, "delta": automaton.delta, "labels": automaton.labels, "live": live}
    unscored = task.readout.unscored if isinstance(task.readout, Support) else ()
    return table | {"unscored": [Support.spelt([output]) for output in sorted(unscored)]}


def _packed_readout(task: Task) -> dict[str, Any]:
    readout = task.readout
    found: dict[str, Any] = {"kind": type(readout).__name__, "outputs": task.outputs, "accept": task.accept}
    if isinstance(readout, Support):
        found["threshold"] = readout.threshold
    if isinstance(readout, Distribution):
        found |= {"centres": readout.centres.tolist(), "tolerance": readout.tolerance}
    return found


def _packed_summaries(summaries: Sequence[Summary], left_out: list[str]) -> dict[str, Any]:
    """An exact summary is a table, and may be too large."""
    rows = [(summary, term) for summary in summaries for term in summary.terms]
    if sum(term.node.levels.target.size for _, term in rows if isinstance(term, Tabled)) > MAX_TABLED:
        left_out.append("The summaries' values are left out of the stepper, since their tables are too large.")
        rows = []
    terms, place = packed(term for _, term in rows)
    shown: dict[int, dict[str, Any]] = {}
    for summary, term in rows:
        text = summary.text if isinstance(term, Tabled) else term.text()
        shown.setdefault(place[term], {"term": place[term], "text": text, "heads": []})["heads"].append(summary.name)
    return {"terms": terms, "summaries": list(shown.values())}


def _live_model(studied: Studied, findings: Findings, left_out: list[str]) -> dict[str, Any]:
    backend, sample = studied.backend, findings.sample
    task, network = backend.task, backend.network
    if sample is None or backend.cost.weights > MAX_LIVE_WEIGHTS:
        left_out.append(f"The live model is left out: it must have a cache, and at most {MAX_LIVE_WEIGHTS:,} weights.")
        return {"model": None}
    positions = task.encoding.token_count(min(task.max_length, MAX_LIVE_LENGTH))
    short = replace(network, positions=None if network.positions is None else network.positions[:positions])
    left_out += [f"The scatter plots are left out, since {findings.late}."] if findings.late else []
    return {
        "model": packed_network(
            short, network.tokens[[*task.tokens.symbols, *task.tokens.prompt, *task.tokens.suffix]]
        ),
        "prompt": [(network.config.vocab or ())[token] for token in task.tokens.prompt],
        "suffix": len(task.tokens.suffix),
        "hasEmpty": task.has_empty,
        "readout": _packed_readout(task),
        "typical": _typical(studied, sample),
        "clouds": [] if findings.late else _clouds(studied, sample),
    }


def _typical(studied: Studied, sample: Sample) -> list[list[float] | None]:
    """[state] the model's mean distribution over the sampled prefixes in that state."""
    count = min(TYPICAL_WORDS, TYPICAL_LOGITS // (sample.words.shape[1] * len(studied.backend.task.outputs)) + 1)
    words, first = sample.words[:count], 0 if studied.backend.task.has_empty else -1
    probabilities = studied.backend.prefix_logits(words).softmax(-1).cpu().numpy()
    states = np.column_stack([np.full(len(words), first), sample.states[:count]])
    return [
        probabilities[states == s].mean(0).round(5).tolist() if (states == s).any() else None
        for s in range(studied.automaton.states)
    ]


def _clouds(studied: Studied, sample: Sample) -> list[dict[str, Any]]:
    """PCA of the last layer within each label that hides several states, and then over all states."""
    backend, delta, rng = studied.backend, ints(studied.automaton.delta), np.random.default_rng(0)
    groups = [(sample.label_of == label).nonzero()[0] for label in np.unique(sample.label_of)]
    clouds, longest = [], min(sample.words.shape[1], backend.task.max_length - 1, 8)
    for group in [group for group in groups if len(group) > 1][:MAX_GROUPS] + [np.arange(studied.automaton.states)]:
        places = rng.permutation(np.argwhere((np.isin(sample.states, group) & sample.live)[:, :longest]))[:DOTS]
        if len(places) > 2:
            symbol = int(np.argmax([len(set(sample.label_of[column])) for column in delta[group].T]))
            words, (row, end) = sample.words[places[:, 0], : longest + 1], places.T
            words = np.pad(words, [(0, 0), (0, longest + 1 - words.shape[1])])
            words[np.arange(len(row)), end + 1] = symbol
            later = residuals(backend, backend.network, words)[-1][np.arange(len(row)), end + 1]
            views = {"now": _projected(sample.layers[-1][row, end]), "later": _projected(later)}
            clouds.append(
                {"states": group.tolist(), "symbol": symbol, "colour": sample.states[row, end].tolist(), **views}
            )
    return clouds


def _projected(vectors: np.ndarray) -> dict[str, Any]:
    centred = torch.from_numpy(vectors - (mean := vectors.mean(0))).double()
    axes = torch.nn.functional.pad(torch.linalg.svd(centred, full_matrices=False)[2], (0, 0, 0, 1))[:2]
    return {"mean": mean.tolist(), "axes": axes.tolist(), "points": (centred @ axes.T).round(decimals=4).tolist()}


def _swap_cells(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The table of swaps: its columns, and the cells of each row by column."""
    cells: dict[str, dict[str, Any]] = {}
    for row in rows:
        blocks = f"Block {row['blocks'][0]}" if len(row["blocks"]) == 1 else "All blocks"
        cells.setdefault(blocks, {})[_swapped_part(row)] = row
    columns = dict.fromkeys(column for row in cells.values() for column in row)
    return {"columns": sorted(columns, key=lambda column: column[0]), "rows": cells}


def _swapped_part(row: dict[str, Any]) -> str:
    if row["swapped"] == "span":
        first, last = row["positions"][0], row["positions"][-1]
        return f"Tokens {first} to {last}" if last > first else f"Token {first}"
    if row["swapped"] == "head":
        return f"Head {row['heads'][0]}"
    return "All keys and values" if row["swapped"] == "block" else "Vector at the last position"
