"""Scatter plots of belief states for the HTML page that explains a model.

A *belief* is the vector of state weights that a weighted automaton holds after a prefix. There are three plots: the
true beliefs ("machine"), a linear probe's predictions of them from the transformer's activations ("model"), and the
same from an untrained transformer ("twin"). Each dot is a prefix. Its colour encodes its true belief, and so is the
same in all three.
"""

from typing import Any

import numpy as np

from cachestate.interpret.beliefs import BeliefGeometry
from cachestate.util.arrays import FloatArray

MAX_DOTS = 12_000  # in each of the three plots
SHADES = 7  # levels of each of red, green and blue; few, since the page needs one element for each distinct colour
DARKEST, BRIGHTEST = 15, 225  # out of 255; the page mixes in the colour of its text, to suit a light or a dark theme
TRIANGLE = np.array([[0, 0], [1, 0], [0.5, 0.75**0.5]])  # the corners of the probability simplex over three states


def belief_views(geometry: BeliefGeometry) -> dict[str, Any]:
    """Return the points and colours of the three plots, as `web/beliefs.js` reads them.

    The beliefs of a hidden Markov model with three states are drawn in the probability simplex. Any others are
    projected onto their first two principal components, and coloured by the first three.
    """
    machine, step = geometry.machine, -(-len(geometry.beliefs) // MAX_DOTS)
    beliefs = geometry.beliefs[::step]
    is_triangle = machine.is_markov and machine.states == 3
    if is_triangle:
        origin, axes, tints = np.zeros(3), TRIANGLE, beliefs
    else:
        origin = beliefs.mean(0)
        axes = np.pad(np.linalg.svd(beliefs - origin, full_matrices=False)[2].T, [(0, 0), (0, 1)])[:, :3]
        tints = (beliefs - origin) @ axes
        tints = (tints - tints.min(0)) / np.maximum(np.ptp(tints, axis=0), 1e-6)
    rgb = DARKEST + (tints * (SHADES - 1)).round() * (BRIGHTEST - DARKEST) // (SHADES - 1)

    def project(vectors: FloatArray) -> list[list[float]]:
        return ((vectors[::step] - origin) @ axes[:, :2]).round(4).tolist()

    return {
        "corners": TRIANGLE.tolist() if is_triangle else None,
        "colours": ["#{:02x}{:02x}{:02x}".format(*row) for row in rgb.astype(int).tolist()],
        "machine": project(geometry.beliefs),
        "model": project(geometry.predicted),
        "twin": project(geometry.predicted_by_twin),
    }
