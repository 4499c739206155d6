"""All that one command finds out: a run of either kind, the verdicts, and what explains a run that fits nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cachestate.automata.machine import Automaton, Weighted
from cachestate.base.budget import Budget
from cachestate.base.crew import Crew
from cachestate.base.errors import notify
from cachestate.base.interrupts import deferred_interrupt
from cachestate.base.pools import evaluating
from cachestate.cluster import crew_for
from cachestate.diagnosis import Diagnosis, diagnose
from cachestate.extractor.futures.distance import Distance
from cachestate.futures_run import FuturesRun, measure_against, measure_own, run_futures
from cachestate.question.called import Called, Mismatch
from cachestate.question.fast.scout import Astray, Scout
from cachestate.question.options import BY_FUTURES, Options
from cachestate.question.own_pass import OwnPass
from cachestate.question.predicting import doubt_top_symbol, need_language_model
from cachestate.run import Run, budget_for, run
from cachestate.verdict import Expected, Verdict, verdict_by_label, verdict_by_number

EXTRACTION_SHARE = 0.5  # of the --seconds of `explain`; the rest is for its analyses and the page
RESTART_SHARE = 0.25  # of the whole is the least work with which a run starts again
DISTANCE_SHARE = 0.25  # of a run by labels, for the distance of an automaton with emissions


@dataclass(frozen=True)
class Inquiry:
    run: Run | FuturesRun
    machine: Automaton | Weighted | None
    distance: Distance | None
    diagnosis: Diagnosis | None  # None if the machine fits
    verdicts: list[Verdict]  # [expected]
    capped: bool  # whether the clock cut a stage short or set a price, so that another run may get further or less far


def inquire(scout: Scout, options: Options, expected: Sequence[Expected], whole: Budget | None = None) -> Inquiry:
    """With `whole`, it takes only a part of that budget. A run that has to start again does so with what is left.

    Raises:
        Mismatch: if the model is converted, and the conversion fails on the words of the run.
    """
    runner = scout.exact
    if options.fit in BY_FUTURES:
        need_language_model(runner.question, f"--fit {options.fit}")
    elif all(one.by_number for one in expected):
        with evaluating():
            doubt_top_symbol(runner)

    with crew_for(options.scheduler) as crew, deferred_interrupt():
        budget = budget_for(options, len(expected)) if whole is None else whole.part(EXTRACTION_SHARE)
        least_work = RESTART_SHARE * budget.work
        while True:
            try:
                budget.work = max(budget.work, least_work)
                return _inquiry(scout, options, expected, budget, crew)
            except Astray:
                notify("on some words float32 is too far from float64 in this model, so float64 takes its place")
                scout = Scout.plain(runner, scout.own)
            except Mismatch as mismatch:
                if mismatch.is_rounding:
                    scout = Scout(runner, own=replace(scout.own, gap=mismatch.gap))
                elif isinstance(runner, Called):
                    scout = _without_shared_passes(runner)
                else:
                    raise


def black_box_scout(runner: Called) -> Scout:
    """Prefixes share a pass only if each length, tried by itself, gives the same logits."""
    try:
        return Scout(runner, own=OwnPass.of(runner, runner))
    except Mismatch:
        return _without_shared_passes(runner)


def _without_shared_passes(runner: Called) -> Scout:
    notify("on some words the model's logits depend on later tokens, so each word takes a pass of its own")
    return black_box_scout(replace(runner, is_causal=False))


@evaluating()
def _inquiry(scout: Scout, options: Options, expected: Sequence[Expected], budget: Budget, crew: Crew) -> Inquiry:
    """The run, and each expected machine, have equal claims on the budget."""
    automata = [one.machine for one in expected if not one.by_number and isinstance(one.machine, Automaton)]
    own = budget.part((1 + len(automata)) / (1 + len(expected)))
    finished: Run | FuturesRun
    if options.fit in BY_FUTURES:
        finished = run_futures(scout, options, own)
        machine, distance = finished.machine, finished.distance
    else:
        finished, machine, distance = _by_labels(scout, options, automata, own, crew)
    diagnosis = None if finished.fits else diagnose(finished, own)

    verdicts, held = [], iter(finished.expected if isinstance(finished, Run) else [])
    for place, one in enumerate(expected):
        if one.by_number:
            part = budget.part(1 / sum(later.by_number for later in expected[place:]))
            measured = measure_against(scout, one.machine, options, part)
            verdicts.append(verdict_by_number(scout, one, measured, machine, options))
        else:
            assert isinstance(finished, Run)
            verdicts.append(verdict_by_label(finished, one, next(held)))
    claimed = max([finished.standing.exact_length, *(verdict.exact_length for verdict in verdicts)])
    scout.own.check_up_to(scout.exact, claimed)
    is_timed = scout.exact.cost.is_timed or scout.own.runner.cost.is_timed
    return Inquiry(finished, machine, distance, diagnosis, verdicts, budget.capped or is_timed)


def _by_labels(
    scout: Scout, options: Options, expected: Sequence[Automaton], budget: Budget, crew: Crew
) -> tuple[Run, Automaton, Distance | None]:
    if not (emissions := scout.exact.question.emissions):
        finished = run(scout, options, expected, budget, crew)
        return finished, finished.fitted.automaton, None
    work = DISTANCE_SHARE * budget.work
    finished = run(scout, options, expected, budget.part(1 - DISTANCE_SHARE), crew)
    automaton = finished.fitted.automaton
    automaton = replace(
        automaton, emissions={label: row for label, row in emissions.items() if label in automaton.labels}
    )
    return finished, automaton, measure_own(scout, automaton, options, budget.within(work=work)).distance
