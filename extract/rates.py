"""How often an automaton agrees with the model where an engine reached, and which single words are affordable."""

import numpy as np

from cachestate.automata.levelled.behaviour import Behaviour, Comparison
from cachestate.automata.machine import Automaton
from cachestate.automata.moore import Word, symbol_numbers
from cachestate.base.arrays import ints
from cachestate.question.evidence import Agreement, Covered, Evidence, Rate, Refuted
from cachestate.question.fast.scout import Scout
from cachestate.question.labelling import longest_affordable, repaying_words, word_work
from cachestate.question.question import Question
from cachestate.question.runner import Runner

ROUND_WORK = 4e9  # for the words of one round, between two looks at the budget...
ROUND_WORDS = 4, 128  # ...within these numbers of words


def affordable_length(runner: Runner, covered: int) -> int:
    """The length to which single words are tried: at least twice what was `covered`, or samples would add little."""
    if 2 * covered + 2 >= runner.question.length:
        return runner.question.length
    return max(longest_affordable(runner), 2 * covered + 2)


def round_size(runner: Runner, length: int) -> int:
    words = max(ROUND_WORK / (word_work(runner, length) + 1), repaying_words(runner, length))
    return runner.cost.filled(int(np.clip(words, ROUND_WORDS[0], max(ROUND_WORDS[1], runner.cost.full_rows))))


def confirm(scout: Scout, automaton: Automaton, word: Word | None) -> list[Refuted]:
    """The shortest prefix of the word on which the model's own pass and the automaton differ, if there is one."""
    if word is None:
        return []
    word = word[: scout.exact.question.length]
    state = automaton.start
    for length, label in enumerate(scout.shown_labels(word)):
        claimed = automaton.labels[state]
        if label is not None and claimed is not None and label != claimed:
            scout.audit(word[:length])
            if not scout.own.is_unknowable(ints([symbol_numbers(automaton.alphabet, word[:length])])):
                return [Refuted(word[:length], label, claimed)]
        if length < len(word):
            state = automaton.delta[state][automaton.alphabet.index(word[length])]
    return []


def _compared(question: Question, behaviour: Behaviour, automaton: Automaton, by_label: bool = False) -> Comparison:
    shown = behaviour if question.accept is None else behaviour.renamed(question.shown)
    return shown.compare(automaton, question.shown_sink, by_label)


def first_difference(question: Question, behaviour: Behaviour, automaton: Automaton) -> list[Word]:
    word = _compared(question, behaviour, automaton).counterexample
    return [] if word is None else [word]


def count(scout: Scout, behaviour: Behaviour, automaton: Automaton) -> list[Evidence]:
    """The automaton against the label of every word in the behaviour."""
    compared = _compared(scout.exact.question, behaviour, automaton, by_label=True)
    scout.audit(compared.counterexample)
    rows = []
    for length, share in enumerate(compared.shares):
        by_label = {label: Rate(own, None, own, own) for label, own in compared.by_label.get(length, {}).items()}
        rows += [] if share is None else [Agreement(length, share, None, share, share, by_label)]
    covered = Covered(behaviour.length, compared.differing, tuple(rows))
    return [covered, *confirm(scout, automaton, compared.counterexample)]
