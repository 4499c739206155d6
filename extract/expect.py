"""A model against the automaton that it should compute. This runs after the extraction, which never sees it."""

import numpy as np

from cachestate.automata.compare import opened, reordered
from cachestate.automata.machine import Automaton
from cachestate.extractor.budget import Budget
from cachestate.extractor.certify.witness import find_witness
from cachestate.extractor.cores import evaluating
from cachestate.extractor.measure import confirmed, measure, shortest
from cachestate.extractor.result import Result, Verdict

SECONDS = 15.0  # for the words past the range that the engine covered


@evaluating()
def judge(result: Result, expected: Automaton) -> Verdict:
    task, options, covered = result._task, result._options, result._survey.behaviour.length
    expected = reordered(expected, task.alphabet).minimal()
    budget = Budget.of(SECONDS if options.seconds is None else options.seconds / 2, options.memory, options.progress)
    near, rng = task.affordable(covered), np.random.default_rng([options.seed, 1])
    measured = measure(near, result._survey, expected, budget.share(0.15), rng)
    parting = result.automaton.counterexample(expected)
    tied = measured.exact_length < covered
    if not tied:  # a certified automaton stands in for the model
        covered = max(covered, result.exact_length if parting is None else min(result.exact_length, len(parting) - 1))
    word = shortest(measured.counterexample, *(confirmed(task, expected, w) for w in (result.counterexample, parting)))
    word = find_witness(near, expected, word, measured.exact_length if tied else covered, budget, rng)
    isomorphic = expected.isomorphic(result.automaton if task.has_empty else opened(result.automaton))
    if word is not None:
        return Verdict("differs", isomorphic, covered, word, task.label(word), expected.label(word))
    needed = _depth(expected)
    if tied:
        reason = f"a word of {measured.exact_length + 1} symbols is a near tie between two labels"
    elif covered < task.length:
        reason = f"every word was compared only up to length {covered} of {task.length}"
    elif needed > task.length:
        reason = (
            f"the range is too short: some expected states take {needed} symbols to reach, and it ends at {task.length}"
        )
    else:
        return Verdict("agrees", isomorphic, covered, None)
    return Verdict("unsettled", isomorphic, measured.exact_length if tied else covered, None, reason=reason)


def _depth(automaton: Automaton) -> int:
    """The length of the longest access word of a machine that is numbered breadth first."""
    depth = [0] + [-1] * (automaton.states - 1)
    for state, row in enumerate(automaton.delta):
        for target in row:
            if depth[target] < 0:
                depth[target] = depth[state] + 1
    return depth[-1]
