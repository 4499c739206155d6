"""Choosing the cascade's tolerance and length.

The first sweep merges generously. In a model with exact level sets its merges are mere rounding, and it is the
last. Otherwise the tolerance is tightened as far as the classes stay few. A wide sweep is believed only if
its merges end at a clear gap, stay far below the output margin, and pass a check against plain forward passes.
"""

from dataclasses import replace

import numpy as np

from cachestate.automata.levelled.behaviour import Behaviour
from cachestate.automata.paths import tour
from cachestate.extractor.budget import Budget
from cachestate.extractor.cascade.liveness import UNIT
from cachestate.extractor.cascade.sweep import Exhausted, NoGaps, Sweep, Swept
from cachestate.extractor.survey import Survey, behaviour_of
from cachestate.extractor.task import Task
from cachestate.transformer.network import Network

WIDE, TIGHT = 1.0, 1e-6
COARSE = (4.0, 15.0, 45.0)  # for deep or cold models whose weights were rounded to float32
LADDER = (TIGHT, 1e-4, 1e-2)
GAP = 3  # the tolerance must be this many times the widest merge


def obstacle(task: Task) -> str | None:
    """What keeps the cascade from this model, if anything."""
    config = task.network.config
    found = {
        "normalisation": config.normalization_type is not None,
        f"{config.act_fn} neurons": config.act_fn != "relu",
        "gated or parallel MLPs": config.gated_mlp or config.parallel_attn_mlp,
        "rotary positions": config.positional_embedding_type != "standard",
        "a suffix": bool(task.suffix),
    }
    return next((name for name, present in found.items() if present), None)


def run_cascade(task: Task, budget: Budget, seed: int) -> Survey:
    """The longest range that the budget allows. Against a clock, short ranges come first, to have an answer."""
    timed = budget.left < np.inf
    length, goal = min(task.length, 1) if timed else task.length, task.length
    best: Survey | None = None
    stopped = None
    while best is None or best.behaviour.length < goal:
        try:
            unhurried = budget if best else Budget(np.inf, max(budget.memory, 1e8 * (length <= 1)), budget.progress)
            best = survey_at(task, length, unhurried, seed)
            length = min(max(2 * length, 4), goal)
        except Exhausted as out:
            stopped, goal = out.budget, min(out.shorter, length - 1)
            length = goal = max(goal, 0)
    return replace(best, stopped=stopped) if stopped else best


def survey_at(task: Task, length: int, budget: Budget, seed: int, sweep: type[Sweep] = Sweep) -> Survey:
    wide, clean = sweep(task, length, WIDE, budget).run(), True
    if wide.widest > TIGHT:
        clean = _clean(task.network, wide, WIDE)
        for tolerance in COARSE:
            if not clean:
                wide = sweep(task, length, tolerance, budget).run()
                clean = _clean(task.network, wide, tolerance)
    modest = replace(budget, memory=min(budget.memory, 5e7 + 2000 * wide.size)) if clean else budget
    for tolerance in [tolerance for tolerance in LADDER if tolerance < wide.widest or not clean]:
        try:
            swept = sweep(task, length, tolerance, modest).run()
        except NoGaps:
            continue
        except Exhausted as out:
            if out.budget == "seconds" or (not clean and tolerance == LADDER[-1]):
                raise
            continue
        believable = tolerance == TIGHT or _clean(task.network, swept, tolerance)
        if believable and (survey := _conforming(task, swept, seed)):
            return survey
    if clean and (survey := _conforming(task, wide, seed)):
        return survey
    raise NoGaps


def _clean(network: Network, swept: Swept, tolerance: float) -> bool:
    shift = swept.widest / UNIT * float(network.output.weight.norm(dim=0).max())
    return swept.widest * GAP <= tolerance and shift * GAP <= swept.min_margin


def _conforming(task: Task, swept: Swept, seed: int) -> Survey | None:
    """The survey, if words through every move of its automaton get the same labels from a plain forward pass."""
    behaviour = Behaviour(task.alphabet, tuple(task.labeller.names), swept.levels, swept.empty)
    if (allows := task.labeller.allows()) is not None:
        behaviour = behaviour.pruned(allows)
    behaviour = behaviour_of(task.alphabet, behaviour.names, behaviour.levels, behaviour.empty)
    survey = Survey(
        behaviour, "cascade", None, swept.min_margin, swept.widest / UNIT, swept.cache_classes, (), swept.bounds
    )
    words = tour(survey.covers.at(behaviour.length).automaton, behaviour.length, 64, seed)
    if swept.widest > TIGHT:
        drawn = np.random.default_rng(seed).integers(len(task.alphabet), size=(128, behaviour.length), dtype=np.int32)
        words = np.concatenate([words, drawn])
    labels = task.labels_along(words)
    found, claimed = (
        np.array([*task.names, None])[labels],
        np.array([*behaviour.names, None])[behaviour.labels_along(words)],
    )
    return survey if (found == claimed).all() else None
