"""The top of the extractor: survey the model, fit an automaton, and measure how far it holds."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from cachestate.automata.core import Core, explains, find_core, gather
from cachestate.automata.errors import notify
from cachestate.automata.interrupts import ASKED
from cachestate.automata.levelled.cover import Cover, Covers
from cachestate.automata.paths import Paths
from cachestate.extractor.budget import Budget
from cachestate.extractor.cascade.engine import NoGaps, obstacle, run_cascade, survey_at
from cachestate.extractor.cascade.sweep import Exhausted, LooksAhead
from cachestate.extractor.certify.certification import certified
from cachestate.extractor.certify.radii import BoundedSweep
from cachestate.extractor.certify.witness import find_witness
from cachestate.extractor.cores import evaluating
from cachestate.extractor.measure import Measured, measure
from cachestate.extractor.options import Options
from cachestate.extractor.reading import read_task
from cachestate.extractor.result import Result
from cachestate.extractor.survey import Survey
from cachestate.extractor.task import Task
from cachestate.extractor.tree.engine import run_tree
from cachestate.extractor.tree.growth import grow_core
from cachestate.transformer.model import Transformer

TREE_SECONDS, CERTIFY_SECONDS = 30.0, 90.0
TRYING_SECONDS = 30.0  # sampling ends here, however long the budget
BOUNDED_BYTES = 1e9
ENUMERATION_SHARE = 0.6  # of the time; the rest is for the words past the tree
TREE_WORDS = 1e5  # a cascade that stops where words are still this few has found nothing to merge


@evaluating()
def extract(model: Transformer, options: Options) -> Result:
    task, rng = read_task(model, options), np.random.default_rng(options.seed)
    survey, budget = _survey(task, options)
    if survey.stopped and ASKED.is_set():
        survey = replace(survey, stopped="interrupt")
    fit, length = options.fit or ("exact" if survey.engine == "cascade" else "core"), survey.behaviour.length
    near = task.affordable(length)
    if fit == "core":
        core = find_core(survey.covers, options.max_states, task.sink, rng)
        if length < near.length:
            core = _grown(near, survey, core, options.max_states, budget.capped(TRYING_SECONDS).share(0.4), rng)
        fine, automaton = core.cover.automaton, task.shown_automaton(core.cover.automaton)
    else:
        covers = Covers(survey.behaviour.renamed(task.shown)) if task.accept else survey.covers
        core = Core(covers.at(length), True, [])
        fine, automaton = survey.covers.at(length).automaton, core.cover.automaton
    if fit == "exact" and length == task.length:
        measured = Measured(length, None, [])
    else:
        measured = measure(near, survey, automaton, budget.capped(TRYING_SECONDS).share(0.3), rng)
    searching = budget.share(0.1 if options.certify and len(task.network.blocks) == 1 else 0.9)
    word = find_witness(near, automaton, measured.counterexample, measured.exact_length, searching, rng)
    candidates = [
        {"states": machine.states, "exact_length": survey.behaviour.compare(machine).exact_length, "agreement": share}
        for machine, share in core.candidates
    ]
    result = Result(
        automaton=automaton,
        fit=fit,
        fits=core.fits,
        unique=core.cover.unique and (task.has_empty or length > 0 or len(task.outputs) == 1),
        exact_length=measured.exact_length,
        counterexample=word,
        agreement=measured.agreement,
        candidates=candidates,
        _model=model,
        _options=options,
        _task=task,
        _survey=survey,
    )
    return certified(result, fine, budget) if options.certify else result


def _grown(task: Task, survey: Survey, core: Core, most: int, budget: Budget, rng: np.random.Generator) -> Core:
    """If the tree's core fails on longer words, one grown from them replaces it, provided it is exact on the tree."""
    old, compare, covered = core.cover.automaton, survey.behaviour.compare, survey.behaviour.length
    if not core.fits and compare(old).exact_length < covered:
        return core
    evidence = gather(Paths(old, task.length, task.sink).draw(task.handful, rng), task, task.sink)
    if core.fits and explains(old, evidence):
        return core
    new = grow_core(task, most, budget, rng)
    if new is None or None in new.labels or compare(new).exact_length < covered:
        return core
    agreement = 1 - evidence.exceptions(new) / max(evidence.size, 1)
    return Core(Cover(new, False), True, [*core.candidates, (new, agreement)])


def _survey(task: Task, options: Options) -> tuple[Survey, Budget]:
    """The survey, and the budget that is left for trying words past it."""
    budget = Budget.of(options.seconds, options.memory, options.progress)
    survey, reason = None, obstacle(task)
    if options.engine != "tree" and reason is None:
        try:
            survey = (options.certify and _bounded(task, budget, options.seed)) or run_cascade(
                task, budget.share(0.9), options.seed
            )
        except NoGaps:
            reason = "caches that do not fall into clean classes"
        except LooksAhead:
            reason = "a head that looks ahead"
    if options.seconds is None:
        budget = Budget.of(CERTIFY_SECONDS if options.certify else TREE_SECONDS, options.memory, options.progress)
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
    by_bounds = options.certify and len(task.network.blocks) == 1
    return run_tree(task, budget.share(ENUMERATION_SHARE / 6 if by_bounds else ENUMERATION_SHARE)), budget


def _bounded(task: Task, budget: Budget, seed: int) -> Survey | None:
    """Bounds are kept by coordinate, so in a rotated model far fewer caches merge. Then the plain cascade answers."""
    modest = replace(budget.share(0.4), memory=min(budget.memory, BOUNDED_BYTES))
    with suppress(NoGaps, Exhausted):
        return survey_at(task, task.length, modest, seed, BoundedSweep) if task.causal else None
    return None
