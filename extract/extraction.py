"""The top of the extractor: survey the model, fit an automaton, and measure how far it holds."""

from dataclasses import replace

import numpy as np

from cachestate.automata.core import Core, explains, find_core, gather
from cachestate.automata.errors import notify
from cachestate.automata.levelled.cover import Cover, Covers
from cachestate.automata.machine import Automaton
from cachestate.automata.paths import Paths
from cachestate.extractor.budget import Budget
from cachestate.extractor.cascade.engine import NoGaps, obstacle, run_cascade
from cachestate.extractor.cascade.sweep import LooksAhead
from cachestate.extractor.cores import evaluating
from cachestate.extractor.measure import Measured, measure
from cachestate.extractor.options import Options
from cachestate.extractor.result import Result
from cachestate.extractor.survey import Survey
from cachestate.extractor.task import Task, read_task
from cachestate.extractor.tree.engine import run_tree
from cachestate.extractor.tree.growth import grow_core
from cachestate.transformer.model import Transformer

TREE_SECONDS = 30.0
ENUMERATION_SHARE = 0.6  # of the time; the rest is for the words past the tree
TREE_WORDS = 1e5  # a cascade that stops where words are still this few has found nothing to merge


@evaluating()
def extract(model: Transformer, options: Options) -> Result:
    task, rng = read_task(model, options), np.random.default_rng(options.seed)
    survey, budget = _survey(task, options)
    fit = options.fit or ("exact" if survey.engine == "cascade" else "core")
    length = survey.behaviour.length
    if fit == "core":
        core = find_core(survey.covers, options.max_states, task.sink, rng)
        if length < task.length:
            core = _grown(task, survey, core, options.max_states, budget.share(0.4), rng)
        automaton = shown(task, core.cover.automaton)
    else:
        covers = Covers(survey.behaviour.renamed(task.shown)) if task.accept else survey.covers
        core = Core(covers.at(length), True, [])
        automaton = core.cover.automaton
    if fit == "exact" and length == task.length:
        measured = Measured(length, None, [])
    else:
        measured = measure(task, survey, automaton, budget.share(0.4), rng)
    candidates = [
        {"states": machine.states, "exact_length": survey.behaviour.compare(machine).exact_length, "agreement": share}
        for machine, share in core.candidates
    ]
    return Result(
        automaton, fit, core.fits, core.cover.unique, measured.exact_length, measured.counterexample,
        measured.agreement, candidates, model, options, task, survey,
    )  # fmt: skip


def _grown(task: Task, survey: Survey, core: Core, most: int, budget: Budget, rng: np.random.Generator) -> Core:
    """A core from longer words replaces the tree's if that one fails on most of them, and it is exact as far."""
    old, compare = core.cover.automaton, survey.behaviour.compare
    exact, count = compare(old).exact_length, min(task.batch_rows(task.length + 1, task.length + 1), 128)
    if exact < survey.behaviour.length and not core.fits:
        return core
    evidence = gather(Paths(old, task.length, task.sink).draw(count, rng), task, task.sink)
    if core.fits and explains(old, evidence):
        return core
    new = grow_core(task, most, budget, rng)
    if new is None or None in new.labels or compare(new).exact_length < max(exact, survey.behaviour.length):
        return core
    agreement = 1 - evidence.exceptions(new) / max(evidence.size, 1)
    return Core(Cover(new, False), True, [*core.candidates, (new, agreement)])


def shown(task: Task, automaton: Automaton) -> Automaton:
    if task.accept is None:
        return automaton
    return replace(automaton, labels=[task.shown(label or "") for label in automaton.labels]).minimal()


def _survey(task: Task, options: Options) -> tuple[Survey, Budget]:
    """The survey, and the budget that is left for trying words past it."""
    budget = Budget.of(options.seconds, options.memory, options.progress)
    survey, reason = None, obstacle(task)
    if options.engine != "tree" and reason is None:
        try:
            survey = run_cascade(task, budget.share(0.9), options.seed)
        except NoGaps:
            reason = "caches that do not fall into clean classes"
        except LooksAhead:
            reason = "a head that looks ahead"
    if options.seconds is None:
        budget = Budget.of(TREE_SECONDS, options.memory, options.progress)
    if survey is not None:
        few = survey.behaviour.length * np.log(len(task.alphabet)) < np.log(TREE_WORDS)
        if not (options.engine == "auto" and survey.stopped == "memory" and few):
            return survey, budget
    elif options.engine == "cascade":
        notify(f"the cascade cannot follow a model with {reason}, so the tree engine tries words instead")
    if not task.causal:
        notify(
            "this model's heads may look ahead, so it has no key-value cache: every word takes a forward pass of its "
            "own, and its label is the output at its last position"
        )
    return run_tree(task, budget.share(ENUMERATION_SHARE)), budget
