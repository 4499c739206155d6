"""Plots, as SVG, PNG or PDF."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cachestate.automata.errors import Error
from cachestate.automata.files import PathLike, write_whole

if TYPE_CHECKING:
    from cachestate.extractor.result import Result

KINDS = (".svg", ".png", ".pdf")
BLUE, ORANGE = "#0b62a4", "#c4570a"


def check_kind(path: PathLike) -> str:
    if (kind := Path(path).suffix.lower()) not in KINDS:
        raise Error(f"{path}: a plot is written as {', '.join(KINDS)}")
    return kind[1:]


def new_figure(rows: int = 1) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 1 + 2.2 * rows), layout="constrained")
    axes = figure.subplots(rows, sharex=True, squeeze=False)[:, 0]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.xaxis.get_major_locator().set_params(integer=True)
    return figure, axes


def save_figure(figure: Any, path: PathLike) -> None:
    figure.savefig(drawn := io.BytesIO(), format=check_kind(path), dpi=130)
    write_whole(path, drawn.getvalue())


def plot_agreement(result: "Result", path: PathLike) -> None:
    figure, (axes,) = new_figure()
    counted = [(length, 1.0) for length in range(result.exact_length + 1)]
    counted += [(row.length, row.share) for row in result.agreement if row.samples is None]
    sampled = [(row.length, row.share) for row in result.agreement if row.samples is not None]
    for points, style, colour, name in (counted, "o-", BLUE, "every word counted"), (sampled, "x:", ORANGE, "sampled"):
        if points:
            axes.plot(*zip(*points), style, color=colour, markersize=4, label=name)
    axes.axvline(result.exact_length, color="grey", linewidth=1, label=f"exact to length {result.exact_length}")
    axes.set(
        xlabel="word length",
        ylabel="share of words that agree",
        title=f"The model and its {result.states}-state automaton",
    )
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.legend(frameon=False)
    save_figure(figure, path)
