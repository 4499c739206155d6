"""The settings of each round of a proof search, from the cheapest to the most thorough.

The search proves that a transformer gives every word the same label as an automaton. The words are the paths of a
layered DAG, the *trellis*. A round bounds each block's keys and values in a *table*, whose *entries* are bounding
boxes, a few for each edge. To fill it, the words that take an edge are split into *pieces*, until the *relaxation
error*, that of linearising the earlier blocks, is small on each. The round then takes up the *cases*, sets of words
with one length and label, and splits each into *regions* until bounds on the logits show that every region gets the
right label.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Level:
    """The settings of one round. The *window* is the number of recent symbols that a trellis edge records."""

    effort: int  # the most regions per case
    tolerance: float  # the relaxation error allowed in a piece, as a share of the residual stream's norm
    split_depth: int  # the most splits that lead to a piece, which bounds the work if the tolerance is out of reach
    cell_depth: int  # an edge gets up to 2 ** this entries
    edges: int  # a window longer than 1 is used only if the trellis then has at most this many edges per position
    lengths_ahead: int = 12  # how many word lengths are searched at once, so that easy ones share batches
    # Whether to bound each neuron's input over the attention outputs that words can give, and not a box around them.
    constrained: bool = False
    # Once this many lengths have a failed case, the round leaves all greater lengths to the next. With 2, a single hard
    # length does not send all longer ones to a far costlier round.
    failed_lengths: int = 2


# A failed case restarts at the next level. That has far more effort, so the repeated work is a small share. The
# first round stops at its first failed length. The second then has to build finer tables anyway, and they serve the
# longer words too.
LEVELS = (
    Level(32, 0.15, 9, 1, 16, failed_lengths=1),
    Level(4096, 0.05, 16, 2, 128),
    Level(65_536, 0.02, 20, 3, 256),
    Level(524_288, 0.01, 23, 4, 256),
)
# For a model whose first block's output varies much, and in many directions. A region then costs several times as much,
# but up to twenty times fewer are needed. The tolerances above would take millions of pieces, so these start far
# higher. The table for one more position can cost as much as all before it, so few lengths are searched at once.
CONSTRAINED_LEVELS = (
    Level(256, 0.9, 12, 2, 16, 4, constrained=True),
    Level(8192, 0.45, 24, 4, 16, 1, constrained=True),
    Level(65_536, 0.15, 28, 5, 16, 1, constrained=True),
    Level(524_288, 0.04, 32, 6, 16, 1, constrained=True),
)
ROUNDS = len(LEVELS)  # `CONSTRAINED_LEVELS` has as many
# `CONSTRAINED_LEVELS` are used if the median relaxation error of an unsplit edge exceeds this. It was at most 0.25 on
# six narrow or repaired models, and at least 0.9 on four that `LEVELS` do not prove.
CONSTRAINED_ABOVE = 0.5
