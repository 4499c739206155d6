"""Draws docs/parity.svg, the worked example of docs/method.md, from the records of a pass of the cascade."""

import itertools
from fractions import Fraction

import numpy as np
from harness import ROOT, backend_for
from matplotlib.figure import Figure

import cachestate as cs
from cachestate.cli.plots import save_figure
from cachestate.extractor.cascade.passes import PreparedModel, run_pass
from cachestate.extractor.cascade.records import MEAN_OFFSET, HeadRun
from cachestate.util.budget import Budget

LENGTH = 4
FILL = {"accept": "#bcd9f0", "reject": "#f6cfb2"}
LINE = ":", "-"  # by symbol


def draw(axes, title, nodes, moves, size=620, text=8):
    """`nodes` maps a name to its place, text and label; `moves` holds a source, a symbol and a target."""
    for source, symbol, target in moves:
        axes.plot(*zip(nodes[source][0], nodes[target][0]), LINE[symbol], color="#444", linewidth=1, zorder=1)
    for place, name, label in nodes.values():
        axes.scatter(*place, size, FILL[label], edgecolors="#444", linewidths=0.8, zorder=2)
        axes.annotate(name, place, ha="center", va="center", fontsize=text)
    axes.set_title(title, fontsize=10)
    axes.margins(0.13)
    axes.set_yticks([])
    axes.set_xticks(range(LENGTH + 1))
    axes.set_xlabel("symbols read", fontsize=9)
    axes.spines[:].set_visible(False)


def main() -> None:
    model = cs.compile("zoo:parity", max_length=LENGTH)
    records = list(run_pass(PreparedModel.of(backend_for(model)), LENGTH, 1.0, Budget()))
    (threads,) = (record.query_states for record in records if isinstance(record, HeadRun))
    levels, automaton = records[-1].dag, cs.extract(model).automaton
    words = [word for length in range(LENGTH + 1) for word in itertools.product((0, 1), repeat=length)]

    def summary(word):
        thread, row = 0, threads.start[0]
        for symbol in word:
            row, thread = threads.reads[threads.read[thread, symbol], 1], threads.target[thread, symbol]
        return Fraction(threads.summaries[row, MEAN_OFFSET]).limit_denominator(LENGTH + 1)

    def cache_class(word):
        node = 0
        for symbol in word:
            node = levels.target[node, symbol]
        return node, automaton.label(word)

    def merged(name, height, text):
        nodes = {(len(w), name(w)): ((len(w), height(w)), text(w), automaton.label(w)) for w in words}
        return nodes, {((len(w) - 1, name(w[:-1])), w[-1], (len(w), name(w))) for w in words if w}

    figure = Figure(figsize=(11, 3.6), layout="constrained")
    panels = figure.subplots(1, 4, width_ratios=[1, 1.15, 1.15, 0.8])
    tree_height = lambda w: sum((0.5 - symbol) / 2**place for place, symbol in enumerate(w))  # noqa: E731
    views = [
        ("1. Caches: one for each word", merged(tuple, tree_height, lambda w: ""), 60),
        (
            "2. Summaries: what the head reads",
            merged(summary, lambda w: len(w) / 2 - sum(w), lambda w: str(summary(w))),
            520,
        ),
        ("3. Cache classes: what the MLP keeps", merged(cache_class, lambda w: -(sum(w) % 2), lambda w: ""), 520),
    ]
    for axes, (title, (nodes, moves), size) in zip(panels, views):
        draw(axes, title, nodes, sorted(moves), size)
    panels[2].set_ylim(-2.5, 1.5)

    states = {state: ((0, -state), label, label) for state, label in enumerate(automaton.labels)}
    moves = [(state, symbol, target) for state, row in enumerate(automaton.delta) for symbol, target in enumerate(row)]
    draw(panels[3], "4. States", states, [move for move in moves if move[0] < move[2]], size=1500)
    turn = np.linspace(0, 2 * np.pi, 60)
    for state, symbol, _ in (move for move in moves if move[0] == move[2]):
        panels[3].plot(
            0.42 + 0.3 * np.cos(turn), 0.17 * np.sin(turn) - state, LINE[symbol], color="#444", linewidth=1, zorder=1
        )
    panels[3].set(xlim=(-1, 1), ylim=(-2.2, 1.2), xticks=[], xlabel="")
    for symbol, style in enumerate(LINE):
        panels[3].plot([], [], style, color="#444", linewidth=1, label=f"on {symbol}")
    panels[3].legend(frameon=False, loc="lower center", ncols=2, fontsize=9)
    save_figure(figure, ROOT / "docs/parity.svg")


if __name__ == "__main__":
    main()
