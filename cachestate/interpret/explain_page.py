"""The `cachestate explain` page for an extracted automaton.

The page shows the results of `findings.analyse`, and has a *stepper*, which runs the automaton on a word that the
reader types. If the transformer is small, it is embedded in the page as the *live model*, and runs beside the
automaton. The `_packed_*` functions build the JSON that the scripts in `web/` read. A head's *summary* is a formula for
what the head reads from the key-value cache, made of *terms* such as counts.

The *backend* runs the model. Its *task* has the alphabet, the fixed tokens before and after every word (the *prompt*
and the *suffix*), and the *readout*: the rule that turns logits into a label. A `Support` readout gives the set of
outputs above a threshold, and a `Distribution` readout gives the nearest of a few distributions, its `centres`.

`left_out` collects notes for the reader on what the page omits.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from cachestate.automata.machine import Automaton
from cachestate.automata.moore import format_word
from cachestate.automata.paths import live_states
from cachestate.automata.set_labels import format_set
from cachestate.backends.generation import is_language_model
from cachestate.backends.reference import ReferenceBackend
from cachestate.interpret.belief_views import belief_views
from cachestate.interpret.beliefs import BeliefGeometry
from cachestate.interpret.findings import AnalysisInputs, Findings
from cachestate.interpret.head_formulas.analysis import HeadAnalysis
from cachestate.interpret.head_formulas.evaluation import pack_terms
from cachestate.interpret.head_formulas.summary import head_name
from cachestate.interpret.head_formulas.terms import Tabled
from cachestate.interpret.page import diagram_of, packed_network, render
from cachestate.interpret.sample import Sample, residuals
from cachestate.interpret.sentences import ablation_sentence, joined, replacement_sentence, state_location_sentence
from cachestate.tasks.readout import Argmax, Distribution, Support
from cachestate.tasks.task import Task
from cachestate.util.arrays import ints

MAX_LIVE_WEIGHTS, MAX_LIVE_LENGTH = 3_000_000, 256  # limits on the model and the words that run in the browser
MAX_TRANSITIONS = 500_000  # in the summaries' transition tables, which then take a few megabytes of JSON
MEAN_WORDS, MEAN_LOGITS = 200, 1_000_000  # limits on the sample for each state's mean distribution
MAX_NAMED_SYMBOLS = 8  # in the first sentence
MAX_DOTS, MAX_GROUPS = 500, 12  # dots in a scatter plot, and labels that get their own plots


@dataclass(frozen=True)
class Overview:
    """The texts that the page takes from the extraction."""

    name: str  # of the model
    computes: str  # which automaton the model agrees with, and on which words
    fails: str  # where it does not
    statement: str  # the whole verdict, with the arithmetic (such as float64 or exact) in which it holds
    input_text: str | None  # the model's whole input for the counterexample, if symbols stand for pieces of text


def explain_page(
    overview: Overview, inputs: AnalysisInputs, findings: Findings, geometry: BeliefGeometry | None
) -> str:
    """Return the page as HTML.

    Args:
        overview: The sentences that state the extraction's result.
        inputs: The model, its automaton, and the `hypothesis` that the model was verified against: the user's expected
            automaton if there is one, and else the extracted one.
        findings: The results of the analyses.
        geometry: A weighted automaton's state vectors (*beliefs*) and linear probes for them, if they were computed.
    """
    # `report` holds the results as JSON, and `hypothesis.checked` the outcome of the verification.
    task, report, hypothesis = inputs.backend.task, findings.report, inputs.hypothesis
    # Each label's next-symbol probabilities, if labels stand for distributions.
    emissions = {label: row for label, row in task.emissions.items() if label in inputs.automaton.labels} or None
    diagram, left_out = diagram_of(replace(inputs.automaton, emissions=emissions))
    refuted, length = hypothesis.checked.refutation, min(task.max_length, MAX_LIVE_LENGTH)
    wrong_words = report["wrong_words"]
    can_step = refuted is not None and refuted.length <= length
    if refuted is not None and can_step:
        first = {"word": refuted.word, "expected": refuted.automaton_label, "got": refuted.model_label}
        wrong_words = [first, *(row for row in wrong_words if row["word"] != refuted.word)]
    quoted = [f'"{task.as_typed(symbol)}"' for symbol in task.alphabet]
    data: dict[str, Any] = {
        "alphabet": task.alphabet,
        "length": length,
        "automaton": _packed_automaton(inputs.automaton, task),
        "expected": _packed_automaton(hypothesis.automaton, hypothesis.task) if hypothesis.is_expected else None,
        "agreement": [asdict(row) for row in hypothesis.checked.agreement],  # the rate of agreement at each length
        "exact": min(hypothesis.checked.exact_length, task.max_length),  # every word up to this length agrees
        "wrongWords": wrong_words,
        "differing": wrong_words[0]["word"] if can_step else None,  # the counterexample
        "nearest": report["wrong_word"] and report["wrong_word"]["nearest"],  # a word near it that the model gets right
        "replaced": report["replaced"],  # the results of ablating all heads at once
        # By length, how often the label stays when a prefix is replaced with the shortest word to the same state.
        "replacement": report["replacement"],
        "idle": [head_name(head) for head in findings.heads.idle],  # heads whose output never reaches the logits
        "beliefs": belief_views(geometry) if geometry else None,
    }
    data |= _packed_terms(findings.heads, left_out) | _live_model(inputs, findings, left_out)
    return render(
        "explain.html",
        data,
        overview=overview,
        mechanism=findings.mechanism,  # sentences that say how the model computes its state
        has_state_terms=bool(findings.heads.state_terms.terms),  # the terms that decide the automaton's state
        predicts=is_language_model(task) and isinstance(task.readout, Argmax),
        symbols=f"the symbols {joined(quoted)}" if 1 < len(quoted) <= MAX_NAMED_SYMBOLS else None,
        has_weights=isinstance(inputs.backend, ReferenceBackend),
        state_location=state_location_sentence(report),
        all_replaced=ablation_sentence(report),
        replacement=replacement_sentence(report["replacement"]),
        as_typed=task.as_typed,
        spell=lambda word: format_word([task.as_typed(symbol) for symbol in word]),
        readout=_packed_readout(task),
        report=report,
        head_terms=_term_texts(findings.heads),
        swaps=_swap_cells(report["swap"]),
        labels=inputs.automaton.labels,
        is_dfa=inputs.automaton.is_dfa,
        has_emissions=bool(emissions),
        diagram=diagram,
        geometry=geometry,
        left_out=[*report["left_out"], *left_out],
    )


def _packed_automaton(automaton: Automaton, task: Task) -> dict[str, Any]:
    live = live_states(automaton, task.user_sink).tolist()  # whether each state is outside the rejecting sink
    table = {"start": automaton.start, "delta": automaton.delta, "labels": automaton.labels, "live": live}
    unscored = task.readout.unscored if isinstance(task.readout, Support) else ()  # outputs that labels leave out
    return table | {"unscored": [format_set([output]) for output in sorted(unscored)]}


def _packed_readout(task: Task) -> dict[str, Any]:
    readout = task.readout
    # `outputs` names the logits. If labels are sets, a word is accepted when its label contains `task.accept`.
    fields: dict[str, Any] = {"kind": type(readout).__name__, "outputs": task.outputs, "accept": task.accept}
    if isinstance(readout, Support):
        fields["threshold"] = readout.threshold
    if isinstance(readout, Distribution):
        fields |= {"centres": readout.centres.tolist(), "tolerance": readout.tolerance}  # a cluster's radius
    return fields


def _term_texts(heads: HeadAnalysis) -> list[list[str]]:
    """Return the text of each head's terms [head][term], with long terms abbreviated to capital letters."""
    return [[heads.state_terms.text(term) for term in summary.terms] for summary in heads.summaries]


def _packed_terms(heads: HeadAnalysis, left_out: list[str]) -> dict[str, Any]:
    """Return the terms that decide the state, and the summaries' terms with the heads that read each.

    A summary that was derived from the weights, and not fitted, has one `Tabled` term: the transition table of an
    automaton whose state tells what the head reads. If those tables are too large, all terms are omitted and a note is
    added to `left_out`.
    """
    texts = _term_texts(heads)
    rows = [(one, term, text) for one, own in zip(heads.summaries, texts) for term, text in zip(one.terms, own)]
    # `node.levels.target` is the table of a `Tabled` term.
    if sum(term.node.levels.target.size for _, term, _ in rows if isinstance(term, Tabled)) > MAX_TRANSITIONS:
        left_out.append("The summaries' values are left out of the stepper, since their tables are too large.")
        return {"terms": [], "summaries": [], "stateTerms": []}
    terms, index = pack_terms([*(term for _, term, _ in rows), *heads.state_terms.terms])
    by_term: dict[int, dict[str, Any]] = {}
    for summary, term, text in rows:
        entry = {"term": index[term], "text": summary.text if isinstance(term, Tabled) else text, "heads": []}
        by_term.setdefault(index[term], entry)["heads"].append(summary.name)
    deciding = [{"term": index[term], "text": heads.state_terms.text(term)} for term in heads.state_terms.terms]
    return {"terms": terms, "summaries": list(by_term.values()), "stateTerms": deciding if rows else []}


def _live_model(inputs: AnalysisInputs, findings: Findings, left_out: list[str]) -> dict[str, Any]:
    """Return the weights and plots for running the model in the browser. Anything omitted is noted in `left_out`."""
    backend, sample = inputs.backend, findings.sample  # `sample` has random words, with the model's activations
    if not isinstance(backend, ReferenceBackend):  # the weights cannot be read, which the findings already note
        return {"model": None}
    task, network = backend.task, backend.network
    if sample is None or backend.cost.weights > MAX_LIVE_WEIGHTS:  # a model with no key-value cache has no sample
        left_out.append(f"The live model is left out: it must have a cache, and at most {MAX_LIVE_WEIGHTS:,} weights.")
        return {"model": None}
    positions = task.encoding.token_count(min(task.max_length, MAX_LIVE_LENGTH))
    # The page gets only the rows of the position and token embeddings that it can use.
    short = replace(network, positions=None if network.positions is None else network.positions[:positions])
    # `stop_reason` says why an analysis was cut short, if one was.
    left_out += [f"The scatter plots are left out, since {findings.stop_reason}."] if findings.stop_reason else []
    return {
        "model": packed_network(
            short, network.tokens[[*task.tokens.symbols, *task.tokens.prompt, *task.tokens.suffix]]
        ),
        "prompt": [(network.config.vocab or ())[token] for token in task.tokens.prompt],
        "suffix": len(task.tokens.suffix),
        "hasEmpty": task.has_empty_word,  # whether the empty word has a label
        "readout": _packed_readout(task),
        "typical": _mean_distributions(inputs, sample),
        "clouds": [] if findings.stop_reason else _scatter_plots(backend, inputs.automaton, sample),
    }


def _mean_distributions(inputs: AnalysisInputs, sample: Sample) -> list[list[float] | None]:
    """Return, for each state, the model's mean output distribution over the sampled prefixes in it, if any.

    `sample` has random `words` [word, position], and the automaton's `states` after each of their symbols.
    """
    count = min(MEAN_WORDS, MEAN_LOGITS // (sample.words.shape[1] * len(inputs.backend.task.outputs)) + 1)
    # The empty prefix is in state 0, or is left out (-1) if the model has no output for it.
    words, first = sample.words[:count], 0 if inputs.backend.task.has_empty_word else -1
    probabilities = inputs.backend.prefix_logits(words).softmax(-1).cpu().numpy()
    states = np.column_stack([np.full(len(words), first), sample.states[:count]])
    return [
        probabilities[states == s].mean(0).round(5).tolist() if (states == s).any() else None
        for s in range(inputs.automaton.states)
    ]


def _scatter_plots(backend: ReferenceBackend, automaton: Automaton, sample: Sample) -> list[dict[str, Any]]:
    """Return PCA plots of the last block's output: one for each label that several states share, and one for all.

    Each plot has two views. "now" is at the end of a prefix. "later" is after one more symbol, which is chosen to lead
    the plot's states to as many different labels as possible.

    In `sample`, `label_of` [state] numbers the labels, `live` [word, position] marks the prefixes outside the rejecting
    sink, and `layers` holds the residual stream at each depth.
    """
    delta, rng = ints(automaton.delta), np.random.default_rng(0)
    groups = [(sample.label_of == label).nonzero()[0] for label in np.unique(sample.label_of)]
    plots, longest = [], min(sample.words.shape[1], backend.task.max_length - 1, 8)
    for group in [group for group in groups if len(group) > 1][:MAX_GROUPS] + [np.arange(automaton.states)]:
        points = rng.permutation(np.argwhere((np.isin(sample.states, group) & sample.live)[:, :longest]))[:MAX_DOTS]
        if len(points) > 2:
            symbol = int(np.argmax([len(set(sample.label_of[column])) for column in delta[group].T]))
            words, (row, end) = sample.words[points[:, 0], : longest + 1], points.T
            words = np.pad(words, [(0, 0), (0, longest + 1 - words.shape[1])])
            words[np.arange(len(row)), end + 1] = symbol
            later = residuals(backend, backend.network, words)[-1][np.arange(len(row)), end + 1]
            views = {"now": _pca(sample.layers[-1][row, end]), "later": _pca(later)}
            plots.append(
                {"states": group.tolist(), "symbol": symbol, "colour": sample.states[row, end].tolist(), **views}
            )
    return plots


def _pca(vectors: np.ndarray) -> dict[str, Any]:
    """Return the mean of the vectors, their first two principal axes, and their coordinates on those axes."""
    centred = torch.from_numpy(vectors - (mean := vectors.mean(0))).double()
    axes = torch.nn.functional.pad(torch.linalg.svd(centred, full_matrices=False)[2], (0, 0, 0, 1))[:2]
    return {"mean": mean.tolist(), "axes": axes.tolist(), "points": (centred @ axes.T).round(decimals=4).tolist()}


def _swap_cells(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Arrange the results of swapping parts of the key-value cache between prefixes as a table.

    It has a row for each block and one for all blocks together, and a column for each part that was swapped.
    """
    cells: dict[str, dict[str, Any]] = {}
    for row in rows:
        blocks = f"Block {row['blocks'][0]}" if len(row["blocks"]) == 1 else "All blocks"
        cells.setdefault(blocks, {})[_swapped_part(row)] = row
    columns = dict.fromkeys(column for row in cells.values() for column in row)
    return {"columns": sorted(columns, key=lambda column: column[0]), "rows": cells}


def _swapped_part(row: dict[str, Any]) -> str:
    """Return the column heading for the part of the cache that a result swapped."""
    if row["swapped"] == "span":  # a range of positions
        first, last = row["positions"][0], row["positions"][-1]
        return f"Tokens {first} to {last}" if last > first else f"Token {first}"
    if row["swapped"] == "head":
        return f"Head {row['heads'][0]}"
    # The last case is "residual": the residual vector was swapped instead of the cache.
    return "All keys and values" if row["swapped"] == "block" else "Vector at the last position"
