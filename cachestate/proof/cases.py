"""What has to be proved, and for which models.

A *case* is the live words of one length whose rows end with one token, from any of some stages of the trellis, and of
which the automaton demands the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np

from cachestate.backends.backend import Backend
from cachestate.backends.reference import ReferenceBackend
from cachestate.proof.regions import Regions
from cachestate.proof.tables import Tables
from cachestate.proof.trellis import Trellis
from cachestate.tasks.conditions import Conditions, has_conditions
from cachestate.tasks.readout import Argmax
from cachestate.tasks.task import Task

MAX_OUTPUTS = 1000  # each region has a matrix of inequalities, of this squared


@dataclass(frozen=True)
class Case:
    length: int
    letter: int  # of the last token
    stages: tuple[int, ...]  # from which it is taken


def can_bound(backend: Backend) -> TypeGuard[ReferenceBackend]:
    """A model that looks both ways may have one block, and answer at its last token or at the prompt's first."""
    if not isinstance(backend, ReferenceBackend) or not has_conditions(backend.task):
        return False
    task, network = backend.task, backend.network
    looks_both_ways = network.config.attention_dir != "causal"
    if task.tokens.read_at == "first":
        is_read = looks_both_ways and bool(task.tokens.prompt)
    else:
        is_read = task.tokens.read_at == "last" and task.tokens.pad_token not in (
            task.tokens.suffix[-1:] or task.tokens.symbols
        )
    depth_fits = len(network.blocks) == 1 if looks_both_ways else len(network.blocks) >= 1
    has_heads = all(block.heads and block.d_head and len(block.out.weight) for block in network.blocks)
    return is_read and depth_fits and has_heads and len(task.outputs) <= MAX_OUTPUTS


def cases_of(task: Task, conditions: Conditions, trellis: Trellis, length: int) -> list[Case]:
    """The fewest that hold all live words of that length, but for those of which nothing is demanded."""
    position, states = task.encoding.token_count(length) - 1, len(conditions.signs)
    edges = trellis.edges[trellis.edges.before(position) : trellis.edges.before(position + 1)]
    ended, state = np.divmod(trellis.stage[edges.target], states)
    groups: dict[tuple[int, bytes], list[int]] = {}
    for edge in np.flatnonzero(ended == len(task.tokens.suffix)).tolist():
        signs = conditions.signs[state[edge]]
        if (signs < 0).any() if isinstance(task.readout, Argmax) else signs.any():  # a top output needs a rival
            key = int(edges.letter[edge]), signs.tobytes()
            groups.setdefault(key, []).append(int(trellis.stage[edges.source[edge]]))
    return [Case(length, letter, tuple(stages)) for (letter, _), stages in groups.items()]


def final_states(task: Task, conditions: Conditions, cases: Sequence[Case]) -> np.ndarray:
    """[case] one that its words end in."""
    before = np.array([case.stages[0] for case in cases], np.int64) % len(conditions.signs)
    return before if task.tokens.suffix else conditions.moves.delta[before, [case.letter for case in cases]]


def whole_regions(tables: Tables, cases: Sequence[Case], root: np.ndarray, node: np.ndarray) -> Regions:
    """One for each case of those numbers."""
    task, trellis, own = tables.backend.task, tables.plain, [cases[number] for number in root]
    stages = np.zeros((len(own), trellis.stages), bool)
    for row, case in zip(stages, own):
        row[list(case.stages)] = True
    position = np.array([task.encoding.token_count(case.length) - 1 for case in own])
    letter = np.array([case.letter for case in own])
    token = np.array([*task.tokens.symbols, *task.tokens.suffix[-1:]])[letter]
    allowed = np.ones((len(own), trellis.positions, trellis.letters), bool)
    return Regions.whole(root, node, position, token, letter, stages, allowed, len(tables.heads), tables.like)
