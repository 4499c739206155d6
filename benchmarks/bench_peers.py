"""The zoo at N = 64: the cascade, with and without --certify, beside AALpy's learners."""

import statistics

from harness import header, isolated, row, timed, warm_up
from peers import LEARNERS, float32_task, learn

import cachestate as cs
from cachestate.automata.zoo import FAMILIES
from cachestate.compiler.plan import plan_automaton

LENGTH, PATIENCE = 64, 8  # a learner is stopped after this many seconds, which then count as its time


def measure(name: str) -> tuple:
    warm_up()
    truth = cs.load_automaton(f"zoo:{name}")
    model = (plan := plan_automaton(truth, LENGTH, "auto")).build()
    task = float32_task(model)
    result, ours = timed(lambda: cs.extract(model), 3)
    proved, certifying = timed(lambda: cs.extract(model, certify=True), 2)
    assert result.automaton == truth and result.exact_length == LENGTH
    best, theirs, answer = "", float("inf"), "stopped"
    for learner in LEARNERS:
        found, seconds = timed(lambda learner=learner: learn(task, learner, min(theirs, PATIENCE)))  # noqa: B023
        if found is not None and seconds < theirs:
            best, theirs, answer = learner, seconds, "right" if found.isomorphic(truth) else "wrong"
        elif not best and seconds >= PATIENCE:
            break  # the others would also spend it on the one test that they all must pass
    theirs = min(theirs, PATIENCE)
    return (
        plan.strategy,
        ours,
        f"{best} {answer}".strip(),
        theirs,
        theirs / ours,
        proved.certified_length,
        certifying / ours,
    )


def main() -> None:
    header(
        "Entry",
        "Strategy",
        "Cascade s",
        "AALpy's best",
        "AALpy s",
        "Ratio",
        "Certified to",
        "Cost of --certify",
        "Peak MB",
    )
    ratios = []
    for name in FAMILIES:
        cells, peak = isolated(measure, name)
        row(name, *cells, peak)
        ratios.append(cells[4])
    print(f"\nGeometric mean of the ratio: at least {statistics.geometric_mean(ratios):.0f}")
