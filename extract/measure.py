"""How far an automaton agrees with the model: counted where the engine reached, and sampled past that."""

from dataclasses import dataclass

import numpy as np

from cachestate.automata.compare import reordered
from cachestate.automata.levelled.rows import BoolArray, IntArray
from cachestate.automata.machine import Automaton, Word
from cachestate.automata.paths import Paths, live_states, states_along
from cachestate.extractor.budget import Budget
from cachestate.extractor.survey import Survey
from cachestate.extractor.task import Task

SAMPLES = 2000


@dataclass(frozen=True)
class Agreement:
    length: int
    share: float  # of the automaton's live words of that length
    samples: int | None  # None if every word was counted


@dataclass(frozen=True)
class Measured:
    exact_length: int
    counterexample: Word | None  # confirmed by a plain forward pass
    agreement: list[Agreement]  # past `exact_length`


def measure(task: Task, survey: Survey, automaton: Automaton, budget: Budget, rng: np.random.Generator) -> Measured:
    automaton = reordered(automaton, task.alphabet)
    sink = task.shown_sink
    counted = survey.behaviour.renamed(task.shown).compare(automaton, sink)
    exact, word = counted.exact_length, counted.counterexample
    agreement = [Agreement(n, share, None) for n, share in enumerate(counted.shares) if n > exact and share is not None]
    if survey.behaviour.length < task.length:
        words, wrong = _sample(task, automaton, budget, rng)
        live = live_states(automaton, sink)[states_along(automaton, words)]
        for length in range(survey.behaviour.length + 1, task.length + 1):
            if samples := int(live[:, length].sum()):
                agreement.append(Agreement(length, 1 - int((wrong & live)[:, length].sum()) / samples, samples))
        word = word if word is not None else first_wrong(task, words, wrong)
    return Measured(exact, confirmed(task, automaton, word), agreement)


def _sample(task: Task, automaton: Automaton, budget: Budget, rng: np.random.Generator) -> tuple[IntArray, BoolArray]:
    words = Paths(automaton, task.length, task.shown_sink).draw(SAMPLES, rng)
    wrong: list[BoolArray] = []
    step = task.handful
    with budget.bar("sampling", SAMPLES, "word") as bar:
        while len(wrong) * step < SAMPLES and (not wrong or budget.left > 0):
            wrong.append(wrong_prefixes(task, automaton, words[len(wrong) * step :][:step]))
            bar.update(step)
    return words[: len(wrong) * step], np.concatenate(wrong)


def wrong_prefixes(task: Task, automaton: Automaton, words: IntArray) -> BoolArray:
    """[word, length + 1] where a plain forward pass and the automaton give different labels."""
    labels, states = task.labels_along(words), states_along(automaton, words)
    numbers: dict[str | None, int] = {None: -1}
    ours = np.array([numbers.setdefault(label, len(numbers)) for label in automaton.labels])[states]
    met = np.unique(labels)
    theirs = np.array([-1 if label < 0 else numbers.get(task.shown(task.names[label]), -2) for label in met], int)
    return (theirs[np.searchsorted(met, labels)] != ours) & (labels >= 0) & (ours >= 0)


def first_wrong(task: Task, words: IntArray, wrong: BoolArray) -> Word | None:
    """The shortest of the prefixes marked wrong."""
    if not wrong.any():
        return None
    length = int(wrong.any(0).argmax())
    return tuple(task.alphabet[symbol] for symbol in words[wrong[:, length].argmax(), :length])


def confirmed(task: Task, automaton: Automaton, word: Word | None) -> Word | None:
    if word is None or len(word) > task.length or None in (labels := (task.label(word), automaton.label(word))):
        return None
    return word if labels[0] != labels[1] else None


def shortest(*words: Word | None) -> Word | None:
    return min((word for word in words if word is not None), key=len, default=None)
