"""How often an automaton agrees with the model: counted where an engine reached, and sampled past that."""

from bisect import bisect_right

import numpy as np

from cachestate.automata.levelled.behaviour import Behaviour, Comparison
from cachestate.automata.machine import Automaton
from cachestate.automata.moore import Word
from cachestate.automata.paths import Paths, live_states, states_along
from cachestate.base.budget import Budget
from cachestate.question.evidence import Agreement, Covered, Evidence, Refuted, Sampled
from cachestate.question.labelling import label_prefixes, prefix_work, repaying_words, shown_labels, word_work
from cachestate.question.question import Question
from cachestate.question.runner import Runner

SAMPLES = 2000  # a rate near 99% is then known to about half a point
WORD_WORK = 2e9  # a tenth of a second: the most that one sampled or searched word may take
ROUND_WORK = 4e9  # for the words of one round, between two looks at the budget...
ROUND_WORDS = 4, 128  # ...within these numbers of words


def affordable_length(runner: Runner, covered: int) -> int:
    """The length to which single words are tried. One word through all of a language model's positions takes minutes.

    It is at least twice the length that was `covered`, or samples would add little.
    """
    if 2 * covered + 2 >= runner.question.length:
        return runner.question.length
    lengths = range(runner.question.length + 1)
    too_long = bisect_right(lengths, WORD_WORK, key=lambda n: word_work(runner, n))
    return max(too_long - 1, 2 * covered + 2)


def round_size(runner: Runner, length: int) -> int:
    words = max(ROUND_WORK / (word_work(runner, length) + 1), repaying_words(runner, length))
    return int(np.clip(words, *ROUND_WORDS))


def confirm(runner: Runner, automaton: Automaton, word: Word | None) -> list[Refuted]:
    """The shortest prefix of the word on which a plain forward pass and the automaton differ, if there is one."""
    if word is None:
        return []
    word = word[: runner.question.length]
    state = automaton.start
    for length, label in enumerate(shown_labels(runner, word)):
        claimed = automaton.labels[state]
        if label is not None and claimed is not None and label != claimed:
            return [Refuted(word[:length], label, claimed)]
        if length < len(word):
            state = automaton.delta[state][automaton.alphabet.index(word[length])]
    return []


def _compared(question: Question, behaviour: Behaviour, automaton: Automaton) -> Comparison:
    shown = behaviour if question.accept is None else behaviour.renamed(question.shown)
    return shown.compare(automaton, question.shown_sink)


def first_difference(question: Question, behaviour: Behaviour, automaton: Automaton) -> list[Word]:
    word = _compared(question, behaviour, automaton).counterexample
    return [] if word is None else [word]


def count(runner: Runner, behaviour: Behaviour, automaton: Automaton) -> list[Evidence]:
    """The automaton against the label of every word in the behaviour."""
    question = runner.question
    compared = _compared(question, behaviour, automaton)
    rows = [Agreement(length, share, None) for length, share in enumerate(compared.shares) if share is not None]
    covered = Covered(behaviour.length, compared.differing, tuple(rows))
    return [covered, *confirm(runner, automaton, compared.counterexample)]


def sample(
    runner: Runner, automaton: Automaton, covered: int, budget: Budget, rng: np.random.Generator
) -> list[Evidence]:
    """Rates past the length `covered`, on words drawn evenly from the automaton's live ones."""
    question = runner.question
    length = affordable_length(runner, covered)
    if length <= covered:
        return []
    paths = Paths(automaton, length, question.shown_sink)
    is_live = live_states(automaton, question.shown_sink)
    tried, failed = np.zeros((2, length + 1), int)  # [length] live prefixes, and those of them that differ
    lead: Word | None = None
    step = round_size(runner, length)
    with budget.bar("sampling", SAMPLES, "word") as bar:
        for done in range(0, SAMPLES, step):
            if budget.is_spent():
                break
            words = paths.draw(min(step, SAMPLES - done), rng)
            budget.spend(prefix_work(runner, len(words), length) + paths.work(len(words)))
            differing = label_prefixes(runner, words).renamed(question.shown).differing(automaton)
            live = is_live[states_along(automaton, words)]
            tried += live.sum(0)
            failed += (differing & live).sum(0)
            for size, row in np.argwhere(differing.T)[:1]:  # the shortest
                if lead is None or size < len(lead):
                    lead = question.spelt(words[row, :size])
            bar.update(len(words))
    sampled = [size for size in range(covered + 1, length + 1) if tried[size]]
    rows = [Agreement(size, float(1 - failed[size] / tried[size]), int(tried[size])) for size in sampled]
    return [Sampled(tuple(rows)), *confirm(runner, automaton, lead)]
