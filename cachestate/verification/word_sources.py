"""Draws the words on which a model's agreement with a specification is measured, as the option `words` asks.

A *specification* is a state machine in which each state has a *label*: the answer that the model should give there.
For an explicit automaton, words are uniform over the paths that avoid its rejecting sink, or balanced so that each
label has the same weight. A specification that has no table of states can only be stepped, so its words come from
random play: each symbol is uniform over those that are allowed next. The model can also generate the words, or the user
can list them in a file.
"""

from pathlib import Path

import numpy as np

from cachestate.automata.machine import Automaton
from cachestate.automata.paths import label_groups
from cachestate.automata.spec import Spec
from cachestate.automata.tabulation import AutomatonSpec
from cachestate.automata.words import choose, random_walks
from cachestate.backends.backend import Backend
from cachestate.backends.generation import generate, require_language_model
from cachestate.tasks.options import SAMPLING_MODES
from cachestate.tasks.task import Task
from cachestate.util.arrays import FloatArray, IntArray
from cachestate.util.budget import Budget
from cachestate.util.errors import Error
from cachestate.verification.word_lists import read_words_file

MIN_LABEL_SHARE = 1e-300  # a label with a smaller share gets no weight, since the inverse could overflow

WordSource = str | list[IntArray]  # "uniform", "balanced" or "model", or a file's words grouped by length


def word_source(task: Task, given: str) -> WordSource:
    """Check the user's choice of how words are drawn, and read its file if it names one."""
    if given == "model":  # the words are then sampled from the model's own next-symbol probabilities
        require_language_model(task, '`words="model"`')
    if given not in SAMPLING_MODES and not Path(given).exists():
        raise Error(f"`words=` must be {', '.join(SAMPLING_MODES)} or a file, and there is no file {given}")
    return given if given in SAMPLING_MODES else read_words_file(given, task)


def is_drawn_by_symbol(mode: WordSource, spec: Spec) -> bool:
    """Return whether words grow a symbol at a time (`draw_by_symbol`), and are not drawn as paths of an automaton."""
    return mode == "model" or not isinstance(spec, AutomatonSpec)


def draw_by_symbol(
    mode: WordSource, model: Backend, spec: Spec, count: int, length: int, rng: np.random.Generator, budget: Budget
) -> IntArray:
    """Return words [word, position] that the model generates, or else words of random play."""
    if mode == "model":
        words, *_ = generate(model, count, length, lambda _, weights: choose(weights, rng), budget)
        return words
    if mode == "balanced":
        raise Error('`words="balanced"` needs a specification whose states can be listed')
    return random_play(spec, count, length, rng)


def random_play(spec: Spec, count: int, length: int, rng: np.random.Generator) -> IntArray:
    """Return words [word, position] in which each symbol is uniform over those that the specification allows."""
    return random_walks(
        spec.start_states(count), spec.step, lambda states, _: spec.allowed(states).astype(float), length, rng
    )


def balancing_weights(automaton: Automaton, shares: FloatArray) -> FloatArray:
    """Return weights [length, state] for the words that end in each state, such that all labels weigh the same.

    `shares` [length, state] is each state's share of the words. A state's weight is 1 over its label's share.
    """
    _, label_of = label_groups(automaton.labels)  # [state] the index of its label
    totals = np.array([np.bincount(label_of, row)[label_of] for row in shares])
    return np.divide(1, totals, out=np.zeros_like(totals), where=totals > MIN_LABEL_SHARE)
