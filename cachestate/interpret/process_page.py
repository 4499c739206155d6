"""The page of `cachestate explain` for a machine that was fitted to the model's probabilities."""

from collections.abc import Sequence

from cachestate.automata.machine import Automaton, Weighted
from cachestate.interpret.belief_views import belief_views
from cachestate.interpret.beliefs import Geometry
from cachestate.interpret.page import diagram_of, render
from cachestate.interpret.sentences import beliefs_held

SHOWN_VALUES = 24


def process_page(
    name: str,
    headline: str,
    machine: Automaton | Weighted | None,
    values: Sequence[float],
    geometry: Geometry | None,
    left_out: Sequence[str],
) -> str:
    """`values` are the singular values."""
    diagram, missing = diagram_of(machine) if machine else (None, [])
    data = {
        "values": values[:SHOWN_VALUES],
        "rank": geometry.machine.states if geometry else None,
        "beliefs": belief_views(geometry) if geometry else None,
    }
    return render(
        "futures.html",
        data,
        name=name,
        headline=headline,
        beliefs_held=beliefs_held(geometry.report if geometry else None),
        is_weighted=isinstance(machine, Weighted),
        diagram=diagram,
        geometry=geometry,
        left_out=[*left_out, *missing],
    )
