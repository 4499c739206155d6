"""What has to be proved, and for which models.

A *case* is the live words of one length whose rows end with one token, from any of some stages of the trellis, and of
which the automaton demands the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np

from cachestate.proof.regions import Regions
from cachestate.proof.tables import Tables
from cachestate.proof.trellis import Trellis
from cachestate.question.conditions import Conditions, has_conditions
from cachestate.question.question import Question
from cachestate.question.readout import Argmax
from cachestate.question.runner import Reference, Runner

MAX_OUTPUTS = 1000  # each region has a matrix of inequalities, of this squared


@dataclass(frozen=True)
class Case:
    length: int
    letter: int  # of the last token
    stages: tuple[int, ...]  # from which it is taken


def can_bound(runner: Runner) -> TypeGuard[Reference]:
    """A model that looks both ways may have one block, and answer at its last token or at the prompt's first."""
    if not isinstance(runner, Reference) or not has_conditions(runner.question):
        return False
    question, network = runner.question, runner.network
    looks_both_ways = network.config.attention_dir != "causal"
    if question.read_at == "first":
        is_read = looks_both_ways and bool(question.prompt)
    else:
        is_read = question.read_at == "last" and question.pad_token not in (question.suffix[-1:] or question.symbols)
    depth_fits = len(network.blocks) == 1 if looks_both_ways else len(network.blocks) >= 1
    has_heads = all(block.heads and block.d_head and len(block.out.weight) for block in network.blocks)
    return is_read and depth_fits and has_heads and len(question.outputs) <= MAX_OUTPUTS


def cases_of(question: Question, conditions: Conditions, trellis: Trellis, length: int) -> list[Case]:
    """The fewest that hold all live words of that length, but for those of which nothing is demanded."""
    position, states = question.tokens_in(length) - 1, len(conditions.signs)
    edges = trellis.edges[trellis.edges.before(position) : trellis.edges.before(position + 1)]
    ended, state = np.divmod(trellis.stage[edges.target], states)
    groups: dict[tuple[int, bytes], list[int]] = {}
    for edge in np.flatnonzero(ended == len(question.suffix)).tolist():
        signs = conditions.signs[state[edge]]
        if (signs < 0).any() if isinstance(question.readout, Argmax) else signs.any():  # a top output needs a rival
            key = int(edges.letter[edge]), signs.tobytes()
            groups.setdefault(key, []).append(int(trellis.stage[edges.source[edge]]))
    return [Case(length, letter, tuple(stages)) for (letter, _), stages in groups.items()]


def final_states(question: Question, conditions: Conditions, cases: Sequence[Case]) -> np.ndarray:
    """[case] one that its words end in."""
    before = np.array([case.stages[0] for case in cases], np.int64) % len(conditions.signs)
    return before if question.suffix else conditions.moves.delta[before, [case.letter for case in cases]]


def whole_regions(tables: Tables, cases: Sequence[Case], root: np.ndarray, node: np.ndarray) -> Regions:
    """One for each case of those numbers."""
    question, trellis, own = tables.runner.question, tables.plain, [cases[number] for number in root]
    stages = np.zeros((len(own), trellis.stages), bool)
    for row, case in zip(stages, own):
        row[list(case.stages)] = True
    position = np.array([question.tokens_in(case.length) - 1 for case in own])
    letter = np.array([case.letter for case in own])
    token = np.array([*question.symbols, *question.suffix[-1:]])[letter]
    allowed = np.ones((len(own), trellis.positions, trellis.letters), bool)
    return Regions.whole(root, node, position, token, letter, stages, allowed, len(tables.heads), tables.like)
