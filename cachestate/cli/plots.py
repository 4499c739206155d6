"""The plots of `--plot`, as SVG, PNG or PDF: agreement by word length, and the results of a sweep over checkpoints.

The *exact length* is the length up to which a model agrees with an automaton on every word.
"""

import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cachestate.util.errors import Error
from cachestate.util.files import PathLike, write_atomically

if TYPE_CHECKING:
    from cachestate.result import Result

KINDS = (".svg", ".png", ".pdf")
# The legend for each value of `--words`, which says how words are sampled. Any other value is a file of words.
SAMPLING_LEGENDS = {"uniform": "sampled", "balanced": "sampled, balanced by label", "model": "sampled from the model"}
BLUE, ORANGE, GREEN = "#0b62a4", "#c4570a", "#1b7f4b"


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


def plot_agreement(result: "Result", path: PathLike) -> None:
    """Plot, for each word length, the share of words on which the model agrees with an automaton.

    The automaton is the one that the user expected (`result.expect`) if there is one, and otherwise the extracted one.
    If next-symbol probabilities were compared instead of labels, agreement means that their total variation distance is
    within the user's tolerance, and each word is weighted by the model's probability of it.
    """
    from cachestate.result import run_of

    outcome, settings, by_probability = (
        result.expect or result,
        result.report["settings"],  # the options of the run
        run_of(result).main.hypothesis is None,  # true if probabilities were compared, and not labels
    )
    name = "the expected automaton" if result.expect else f"its {result.states}-state automaton"
    figure, (axes,) = new_figure()
    # Up to length `covered`, every word was compared. From there to the exact length, agreement rests on a proof.
    # A row of `agreement` has a length, the share that agrees, and the number of samples (None if all were counted).
    covered = outcome.exact_length if by_probability else min(result.report["covered_length"], outcome.exact_length)
    counted = [(length, 1.0) for length in range(covered + 1)]
    counted += [(row.length, row.share) for row in outcome.agreement if row.samples is None]
    proved = [(length, 1.0) for length in range(covered + 1, outcome.exact_length + 1)]
    rows = [row for row in outcome.agreement if row.samples is not None]
    sampled = [(row.length, row.share) for row in rows]
    series = (
        (counted, "o", BLUE, "every word counted"),
        (proved, "s", GREEN, "proved"),
        (
            sampled,
            "x",
            ORANGE,
            SAMPLING_LEGENDS.get("model" if by_probability else settings["words"], "words of the file"),
        ),
    )
    for points, marker, colour, key in series:
        if points:
            axes.plot(*zip(*points), marker, color=colour, markersize=3.5, label=key)
    if rows:
        ends = [row.low for row in rows], [row.high for row in rows]
        axes.vlines([row.length for row in rows], *ends, color=ORANGE, alpha=0.35, label="95% interval")
    axes.axvline(outcome.exact_length, color="grey", linewidth=1, label=f"exact to length {outcome.exact_length}")
    agreeing = (
        f"probability of a total variation within {settings['tolerance']:g}"
        if by_probability
        else "share of words that agree"
    )
    axes.set(xlabel="word length", ylabel=agreeing, title=f"The model and {name}")
    axes.ticklabel_format(axis="y", useOffset=False)
    figure.legend(frameon=False, loc="outside lower center", ncols=3)
    save_figure(figure, path)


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
    if points:
        panels[0].legend(frameon=False)
    panels[1].set_xlabel("number in the checkpoint's name" if numbered else "checkpoint")
    save_figure(figure, path)
