"""The HTML page of `cachestate explain` for a machine that was fitted to the model's next-symbol probabilities.

The machine is a probabilistic automaton or a weighted automaton. A weighted automaton's *belief* is its vector of state
weights after a prefix.
"""

from collections.abc import Sequence

from cachestate.automata.machine import Automaton, Weighted
from cachestate.interpret.belief_views import belief_views
from cachestate.interpret.beliefs import BeliefGeometry
from cachestate.interpret.page import diagram_of, render
from cachestate.interpret.sentences import belief_sentence

MAX_PLOTTED_VALUES = 24  # the most singular values that are plotted


def process_page(
    name: str,
    headline: str,
    machine: Automaton | Weighted | None,
    singular_values: Sequence[float],
    geometry: BeliefGeometry | None,
    left_out: Sequence[str],
) -> str:
    """Return the page as HTML.

    Args:
        name: The model's name.
        headline: The sentence that states the result.
        machine: The fitted machine, if there is one.
        singular_values: The singular values of the model's Hankel matrix of prefix and suffix probabilities,
            largest first.
        geometry: The beliefs on sampled prefixes, and their predictions by linear probes on the model's activations;
            or None if those were not computed.
        left_out: A note for each analysis that was skipped.
    """
    # The state diagram, or None and a note if the machine is too large to draw.
    diagram, diagram_notes = diagram_of(machine) if machine else (None, [])
    data = {  # for the page's plots
        "values": singular_values[:MAX_PLOTTED_VALUES],
        "rank": geometry.machine.states if geometry else None,  # this many values are kept; the rest are noise
        "beliefs": belief_views(geometry) if geometry else None,  # as coloured points in the plane
    }
    return render(
        "futures.html",  # the template for this page
        data,
        name=name,
        headline=headline,
        beliefs_held=belief_sentence(geometry.report if geometry else None),  # how well probes predict the beliefs
        is_weighted=isinstance(machine, Weighted),
        diagram=diagram,
        geometry=geometry,
        left_out=[*left_out, *diagram_notes],
    )
