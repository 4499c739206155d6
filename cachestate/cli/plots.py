"""The plots of `--plot`, as SVG, PNG or PDF: agreement by word length, and the results of a sweep over checkpoints.

The *exact length* is the length up to which a model agrees with an automaton on every word. A *specification* is an
automaton that the user expects the model to compute, and the *budget* is the limit on a run's computation.
"""

import io
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cachestate.cli.sweep_table import Row, accuracy_of
from cachestate.util.errors import Error
from cachestate.util.files import PathLike, write_atomically

if TYPE_CHECKING:
    from cachestate.pipeline.run import Run
    from cachestate.verdict import Verdict
    from cachestate.verification.evidence import Agreement

KINDS = (".svg", ".png", ".pdf")
# The legend for each value of `--words`, which says how words are sampled. Any other value is a file of words.
SAMPLING_LEGENDS = {"uniform": "sampled", "balanced": "sampled, balanced by label", "model": "sampled from the model"}
CYCLE_COLOURS = 10  # matplotlib's default colours; more curves than this take theirs from a colour map, in order
MAX_LEGEND_NAME = 60  # characters; a longer name loses its beginning
BLUE, ORANGE, GREEN, RED = "#0b62a4", "#c4570a", "#1b7f4b", "#b3261e"


def check_kind(path: PathLike) -> str:
    """Return the image format that the path's suffix names. Raise if it is not supported."""
    if (kind := Path(path).suffix.lower()) not in KINDS:
        raise Error(f"{path}: a plot is written as {', '.join(KINDS)}")
    return kind[1:]


def new_figure(rows: int = 1) -> tuple[Any, Any]:
    """Return a matplotlib figure and its axes [row], which share an integer x axis."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 1 + 2.2 * rows), layout="constrained")
    axes = figure.subplots(rows, sharex=True, squeeze=False)[:, 0]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.xaxis.get_major_locator().set_params(integer=True)
    return figure, axes


def save_figure(figure: Any, path: PathLike) -> None:
    """Write a figure without a date or random ids, so that the same plot gives the same bytes."""
    from matplotlib import rc_context

    kind, image = check_kind(path), io.BytesIO()
    with rc_context({"svg.hashsalt": "cachestate"}):
        figure.savefig(image, format=kind, dpi=130, metadata={"CreationDate" if kind == "pdf" else "Date": None})
    write_atomically(path, image.getvalue())


def plot_agreement(run: "Run", verdict: "Verdict | None", path: PathLike) -> None:
    """Plot, for each word length, the share of words on which the model agrees with an automaton.

    The automaton is the specification if `verdict`, the comparison with it, is given, and otherwise the extracted one.
    If next-symbol probabilities were compared instead of labels, agreement means that their total variation distance is
    within the user's tolerance, and each word is weighted by the model's probability of it. If long words were
    searched, the axis of lengths is logarithmic, and a second panel has the least margin that was found: the gap in
    logits from the right label to a wrong one.
    """
    checked, states = run.main.result, run.learned.machine.states if run.learned.machine else 0
    margins = checked.least_margins
    figure, panels = new_figure(2 if margins else 1)
    _draw_agreement(panels[0], run, (verdict or run.extracted.result).agreement)
    if margins:
        panels[1].axhline(0, color="grey", linewidth=0.5)
        panels[1].plot(*zip(*((row["length"], row["margin"]) for row in margins)), ".-", color=BLUE, linewidth=1)
        panels[1].set_ylabel("least margin found")
    if not checked.all_lengths:
        exact = checked.exact_length
        panels[0].axvline(exact, color="grey", linewidth=1, label=f"exact to length {exact:,}")
    if (wrong := checked.refutation) is not None:
        panels[0].axvline(wrong.length, color=RED, linestyle=":", label=f"wrong at length {wrong.length:,}")
    if margins or checked.exact_length > checked.max_length:
        panels[-1].set_xscale("symlog", linthresh=1, linscale=0.3)
        panels[-1].set_xlim(left=0)
    name = f"its {states}-state automaton" if verdict is None else "its specification"
    panels[0].set_title(f"The model and {name}")
    panels[-1].set_xlabel("word length")
    figure.legend(frameon=False, loc="outside lower center", ncols=2 if margins else 3)
    save_figure(figure, path)


def _draw_agreement(axes: Any, run: "Run", agreement: Sequence["Agreement"]) -> None:
    """Draw the agreement at each length, which is proved, sampled, or counted over every word (`samples` is None)."""
    from cachestate.verification.accuracy import Accuracy  # it imports torch, which `--help` must not wait for

    checked, by_probability = run.main.result, run.main.spec is None
    # Up to length `covered`, every word was compared. From there to the exact length, agreement rests on a proof.
    is_proved = checked.proof is not None and not by_probability
    covered = min(run.covered_length, checked.exact_length) if is_proved else checked.exact_length
    longer = [row for row in agreement if row.length > checked.exact_length]
    counted = [(length, 1.0) for length in range(covered + 1)]
    counted += [(row.length, row.share) for row in longer if row.samples is None]
    if counted:
        axes.plot(*zip(*counted), "o", color=BLUE, markersize=3.5, label="every word counted")
    if checked.all_lengths:
        end = max([checked.max_length, *(row["length"] for row in checked.least_margins)])
        axes.plot([covered, end], [1, 1], "->", markevery=[1], color=GREEN, label="proved for every length")
    elif checked.exact_length > covered:
        axes.plot([covered, checked.exact_length], [1, 1], color=GREEN, label="proved")
    if rows := [row for row in longer if row.samples is not None]:
        lengths, legend = [row.length for row in rows], "model" if by_probability else run.options.words
        legend = SAMPLING_LEGENDS.get(legend, "words of the file")
        axes.plot(lengths, [row.share for row in rows], "x", color=ORANGE, markersize=3.5, label=legend)
        ends = [row.low for row in rows], [row.high for row in rows]
        axes.vlines(lengths, *ends, color=ORANGE, alpha=0.35, label="95% interval")
    # Rows that measure accuracy against a specification also have that of the best constant answer.
    if constant := [(row.length, row.constant) for row in agreement if isinstance(row, Accuracy)]:
        axes.plot(*zip(*constant), "--", color="grey", linewidth=1, label="best constant answer")
    within = f"probability of a total variation within {run.options.tolerance:g}"
    axes.set_ylabel(within if by_probability else "share of words that agree")
    axes.ticklabel_format(axis="y", useOffset=False)


def plot_sweep(rows: Sequence[Mapping[str, str]], path: PathLike) -> None:
    """Plot the number of states and the exact length of each checkpoint, from the rows of a sweep's CSV table.

    A sweep extracts an automaton from each of several checkpoints, and the column "fits" says whether a small one fits.
    The x axis is the last number in each checkpoint's name if those all differ, and otherwise the order of the rows.
    """
    rows = [row for row in rows if not row["error"]]
    steps = [int(numbers[-1]) for row in rows if (numbers := re.findall(r"\d+", row["model"]))]
    numbered = len(set(steps)) == len(rows)
    points = sorted(zip(steps if numbered else range(len(rows)), rows), key=lambda point: point[0])
    figure, panels = new_figure(2)
    for axes, column, name in zip(panels, ("states", "exact_length"), ("states", "exact to length")):
        axes.plot([x for x, _ in points], [int(row[column]) for _, row in points], color=BLUE, linewidth=1)
        for fits, style, label in ("true", "o", "a small automaton fits"), ("false", "x", "none fits"):
            if chosen := [(x, int(row[column])) for x, row in points if row["fits"] == fits]:
                axes.plot(*zip(*chosen), style, color=BLUE if fits == "true" else ORANGE, markersize=4, label=label)
        axes.set_ylabel(name)
        axes.yaxis.get_major_locator().set_params(integer=True)
    # At these points the exact length is only as far as the budget went, and no longer word is known to differ.
    if unsettled := [
        (x, int(row["exact_length"])) for x, row in points if row.get("stopped") and not row["counterexample"]
    ]:
        panels[1].plot(
            *zip(*unsettled), "^", color="grey", fillstyle="none", markersize=9, label="at least; the budget ended"
        )
        panels[1].legend(handles=panels[1].lines[-1:], frameon=False)
    if points:
        panels[0].legend(frameon=False)
    panels[1].set_xlabel("number in the checkpoint's name" if numbered else "checkpoint")
    save_figure(figure, path)


def plot_accuracy_curves(rows: Sequence[Row], path: PathLike) -> None:
    """Plot one named curve of accuracy by length for each model, from the rows of a sweep against a specification.

    A cross marks the length of the shortest known wrong word. A model without one gets no mark, however early the
    budget ended its verification, and a length that was not measured is left out of its curve.
    """
    from matplotlib import colormaps

    rows = [row for row in rows if not row["error"]]
    folder = os.path.commonprefix([os.path.dirname(os.path.normpath(row["model"])) + os.sep for row in rows])
    figure, (axes,) = new_figure()
    handles, names = [], []
    for number, row in enumerate(rows):
        curve = accuracy_of(row)
        colour = f"C{number}" if len(rows) <= CYCLE_COLOURS else colormaps["viridis"](0.9 * number / len(rows))
        handles += axes.plot([*curve], [*curve.values()], ".-", color=colour, linewidth=1.2, markersize=4)
        if row["wrong_length"]:
            # The crosses stand in rows above the curves, so that those of one length do not hide one another.
            axes.plot(
                int(row["wrong_length"]),
                1.02 + 0.1 * number / len(rows),
                "x",
                color=colour,
                transform=axes.get_xaxis_transform(),
                clip_on=False,
            )
        name = os.path.normpath(row["model"]).removeprefix(folder[: folder.rfind(os.sep) + 1])
        names.append(name if len(name) <= MAX_LEGEND_NAME else f"...{name[-MAX_LEGEND_NAME:]}")
    axes.update_datalim([(int(row["wrong_length"]), 1) for row in rows if row["wrong_length"]])
    if any(row["wrong_length"] for row in rows):
        handles += axes.plot([], [], "x", color="grey")
        names.append("shortest known wrong word")
    axes.set(xlabel="word length", ylabel="accuracy")
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.autoscale_view()
    columns = 1 if max(map(len, names), default=0) > MAX_LEGEND_NAME / 2 else 2
    figure.set_figheight(figure.get_figheight() + 0.2 * len(names) / columns)
    legend = figure.legend(handles, [" "] * len(names), frameon=False, loc="outside lower center", ncols=columns)
    for text, name in zip(legend.get_texts(), names):  # set apart, or a name with "_" or "$" would be read as markup
        text.set(text=name, parse_math=False)
    save_figure(figure, path)
