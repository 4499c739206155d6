"""Beliefs as the page draws them: in a plane, and coloured by where the machine's own belief lies."""

from typing import Any

import numpy as np

from cachestate.interpret.beliefs import Geometry
from cachestate.util.arrays import FloatArray

MAX_DOTS = 12_000  # in each of three plots
SHADES = 7  # of red, of green and of blue. The dots of one colour are one element of the page.
DARKEST, BRIGHTEST = 40, 225  # of 255, so that every dot shows on white and on black
TRIANGLE = np.array([[0, 0], [1, 0], [0.5, 0.75**0.5]])


def belief_views(geometry: Geometry) -> dict[str, Any]:
    """A hidden Markov model of three states has its beliefs in a triangle. Others show their principal components."""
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
    levels = DARKEST + (tints * (SHADES - 1)).round() * (BRIGHTEST - DARKEST) // (SHADES - 1)

    def placed(vectors: FloatArray) -> list[list[float]]:
        return ((vectors[::step] - origin) @ axes[:, :2]).round(4).tolist()

    return {
        "corners": TRIANGLE.tolist() if is_triangle else None,
        "colours": ["#{:02x}{:02x}{:02x}".format(*row) for row in levels.astype(int).tolist()],
        "machine": placed(geometry.beliefs),
        "model": placed(geometry.read),
        "twin": placed(geometry.read_from_twin),
    }
