"""Prepares a *specification*: a machine that the user expects the model to compute.

It is loaded, put on the model's alphabet, and given labels in the same form as the model's. This module also decides
whether its labels or its next-symbol probabilities (its *emissions*) are compared. It may be an `Automaton`, a
`Weighted` automaton, a program in the RASP language, or a `World`: a machine given by a step function, such as a game.
A *move* is a transition. An automaton's undefined moves lead to the state `automaton.missing`.

A `Task` says how the model is read: its alphabet, the names of its outputs (logits), and its *readout*, the rule that
turns logits into a word's label. With the readout `Argmax`, a label is the name of the top output. With `Support`, it
is a set of outputs, normally the symbols that are allowed next. A word that goes on with a forbidden symbol is labelled
`DEAD` from then on. If `task.accept` names an output, the user sees only `ACCEPT`, for a set that holds that output, or
`REJECT`. `task.user_sink` is the label that the user sees after a forbidden symbol. So it is `DEAD` just when the
model's labels can forbid symbols and there is no `task.accept`.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from cachestate.automata.compare import reordered, symbol_order, without_empty_word
from cachestate.automata.machine import Automaton, Weighted
from cachestate.automata.moore import ACCEPT, DEAD, REJECT, reachable
from cachestate.automata.paths import coreachable_states
from cachestate.automata.processes.process import Pdfa
from cachestate.automata.set_labels import format_set, parse_set
from cachestate.automata.spec import Spec
from cachestate.automata.tabulation import unroll
from cachestate.automata.worlds.rules import rules_of, too_large
from cachestate.automata.worlds.world import World
from cachestate.backends.generation import is_language_model, require_language_model
from cachestate.pipeline.move_labels import asks_for_legal_moves, automaton_rules, labelled_world, legal_moves
from cachestate.pipeline.sources import RaspSource, load_automaton, load_source
from cachestate.tasks.encoding import SymbolEncoding
from cachestate.tasks.options import PROBABILISTIC_FITS, Options
from cachestate.tasks.readout import Argmax, Support
from cachestate.tasks.task import Task
from cachestate.tasks.text_encoding import TextEncoding
from cachestate.util.budget import generator
from cachestate.util.errors import Error, warn
from cachestate.verification.word_sources import random_play

NAMED_LABELS, NAMED_SYMBOLS = 4, 10  # the most that a message lists
# The search for a large world's labels tries this many random words, and then this many transitions: a second or two.
TRIAL_WORDS, TRIAL_MOVES = 16, 1_000_000
FOR_LANGUAGE_MODEL = ', or give `labels="support"` with `threshold=0.05` to ask which words a language model allows'


@dataclass(frozen=True)
class Expected:
    """A machine that the model is expected to compute."""

    name: str  # what messages and the printed result call it
    # It is not minimised, and has its symbols in the model's order. A world with too many states to list is a `Spec`,
    # a machine that can only be stepped.
    machine: Automaton | Weighted | Spec
    compares_probabilities: bool = False  # whether its probabilities are compared, and not its labels
    # The task with which to test the model directly against it. None for an automaton that can instead be compared with
    # the one that is learned from the model.
    task: Task | None = None
    # A machine that gives each state's name and legal moves (the symbols that may come next). It is set for a world,
    # and if the options ask whether the model predicts legal moves or ask for Myhill-Nerode scores.
    rules: Spec | None = None

    @property
    def process(self) -> Automaton | Weighted:
        """The machine, which must have probabilities."""
        assert not isinstance(self.machine, Spec)
        return self.machine

    @property
    def automaton(self) -> Automaton:
        """The machine, which must be an automaton."""
        assert isinstance(self.machine, Automaton)
        return self.machine


def expected_of(source: Any, task: Task, options: Options, named_after: Any = None) -> list[Expected]:
    """Return a list that holds the expected machine, or an empty list if `source` is None.

    This runs before an automaton is learned from the model, so that a mistake in the specification costs no time.

    Args:
        source: The specification, as a file, a name or an object that `load_source` takes; or None.
        task: Gives the alphabet and the form of the labels.
        options: The user's options.
        named_after: If the model was compiled from the specification, the specification as the user gave it. Messages
            then use it as the machine's name if it is a string or a path, and otherwise say "its source".

    Raises:
        Error: If the specification cannot be read, or does not suit the task or the options.
    """
    if source is None:
        return []
    default = "the expected world" if isinstance(source, World) else "the expected automaton"
    name = _name(source, default) if named_after is None else _name(named_after, "its source")
    loaded = load_source(source, task.alphabet)
    _check_alphabet(name, loaded.alphabet, task)
    if isinstance(loaded, World):
        return [_of_world(name, loaded, task, options)]
    if isinstance(loaded, Weighted) and not asks_for_legal_moves(task, options, has_labels=True, names_outputs=False):
        matrices = loaded.matrices[symbol_order(loaded.alphabet, task.alphabet)]
        return [_by_probabilities(name, replace(loaded, alphabet=task.alphabet, matrices=matrices), task, options)]

    automaton = reordered(load_automaton(loaded, max_length=task.max_length), task.alphabet)
    if isinstance(loaded, RaspSource) and task.has_empty_word:  # the model labels the empty word, and RASP does not
        automaton = without_empty_word(automaton)
    if asks_for_legal_moves(task, options, True, set(automaton.labels) <= {*task.outputs, DEAD, None}):
        rules = automaton_rules(automaton)
        return [_of_moves(name, *legal_moves(rules, task, options, has_labels=True, is_world=False), rules)]
    expected = _of_automaton(name, automaton, task, options)
    return [replace(expected, rules=automaton_rules(automaton)) if options.scores_world_model else expected]


def _of_world(name: str, world: World, task: Task, options: Options) -> Expected:
    """Prepare a world. Its states are explored just far enough to see whether they can be listed as an automaton."""
    if options.fit in PROBABILISTIC_FITS:
        raise _no_probabilities(name, options)
    rules = rules_of(world, task.alphabet)
    machine, own_task = labelled_world(name, world, rules, task, options)
    if isinstance(machine, Automaton) and own_task is task:
        return replace(_of_automaton(name, machine, task, options), rules=rules)
    if options.certify and not isinstance(machine, Automaton):
        raise too_large("a certificate")
    return _of_moves(name, machine, own_task, rules)


def _of_moves(name: str, machine: Automaton | Spec, task: Task, rules: Spec) -> Expected:
    """Return a specification against which the model is tested directly, with that task."""
    if isinstance(machine, Automaton):
        return Expected(name, _without_undefined_words(name, machine, task), task=task, rules=rules)
    if not (labels := _some_labels(machine, task)):
        raise Error(f"{name} gives no label to any word that was tried, so there is nothing to compare")
    if type(task.readout) is Argmax and not set(labels) & set(task.outputs):
        _refuse_unknown_labels(labels, task)
    return Expected(name, machine, task=task, rules=rules)


def _some_labels(spec: Spec, task: Task) -> list[str]:
    """Return the labels along a few random legal words or, if those have none, of the states near the start."""
    trace = spec.trace(random_play(spec, TRIAL_WORDS, task.max_length, generator(0, "labels")))
    labels = [trace.labels[index] for index in np.unique(trace.label_indices[:, int(not task.has_empty_word) :])]
    if set(labels) <= {None}:  # `unroll` lists those states, with the start first and an unlabelled sink
        labels = [*unroll(spec, task.max_length, None, math.inf, TRIAL_MOVES)[0].labels[1:]]
    return [label for label in dict.fromkeys(labels) if label is not None]


def _refuse_unknown_labels(labels: Sequence[str], task: Task, alternative: str = "") -> None:
    """Raise an `Error` which says that no expected label is the name of an output, so that no word could agree."""
    if isinstance(task.encoding, TextEncoding):  # the user's TOML file spells the [symbols] and [outputs] as text
        raise Error(
            f"the expected labels are {_listed(labels)}, and the task's outputs are {_listed(task.outputs)}; "
            "use the labels as the keys under [outputs]"
        )
    raise Error(
        f"the expected labels are {_listed(labels)}, and no output of the model has such a name "
        f"({_listed(task.outputs)}); name the outputs, in their order, with `outputs=`{alternative}"
    )


def _no_probabilities(name: str, options: Options) -> Error:
    return Error(f'with `fit="{options.fit}"` probabilities are compared, and {name} has none; leave out `fit=`')


def _of_automaton(name: str, automaton: Automaton, task: Task, options: Options) -> Expected:
    """Prepare an automaton that has the model's alphabet."""
    labels = [label for label in dict.fromkeys(automaton.labels) if label is not None]
    names_no_output = isinstance(task.readout, Argmax) and not set(labels) & set(task.outputs)
    # Emissions are compared if the user asked to fit probabilities, if the model's labels stand for next-symbol
    # distributions (`task.emissions`), or if the specification's labels name none of a language model's outputs.
    if automaton.emissions and (
        options.fit in PROBABILISTIC_FITS or task.emissions or (names_no_output and is_language_model(task))
    ):
        process = Pdfa.of(automaton)  # as a probabilistic automaton; raises unless every label has emissions
        is_labelled = np.array([label not in (None, DEAD) for label in automaton.labels])
        if (process.emissions[is_labelled] * (process.delta[is_labelled] == automaton.missing)).any():
            raise Error(f"{name} gives a positive probability to a move that is missing; add the move")
        return _by_probabilities(name, automaton, task, options)
    if options.fit in PROBABILISTIC_FITS:
        raise _no_probabilities(name, options)
    is_language = {*labels} - {DEAD} <= {ACCEPT, REJECT} and labels != [DEAD]
    if is_language and task.user_sink == DEAD and isinstance(task.readout, Support):
        # The specification accepts or rejects words, but the model gives sets of next symbols. So `support_of` labels
        # each state with the symbols that can still lead to acceptance.
        if automaton.is_partial:
            raise Error(
                f"{name} has states without a label, so its prefixes are unknown; label them, or give `accept=`"
            )
        automaton = replace(automaton, labels=[REJECT if label == DEAD else label for label in automaton.labels])
        # An output whose token is neither a symbol nor in the fixed prompt before each word may be an end token.
        prompt = task.encoding.prompt if isinstance(task.encoding, SymbolEncoding) else ()
        if any(name not in task.alphabet and token not in prompt for name, token in zip(task.outputs, task.output_ids)):
            warn(f"the model is asked to allow just the prefixes of {name}; if a token ends its words, give `accept=`")
        return Expected(f"the prefixes of {name}", task.support_of(automaton))
    if names_no_output and (scored := [label for label in labels if label != DEAD]):
        _refuse_unknown_labels(scored, task, FOR_LANGUAGE_MODEL if automaton.is_dfa and is_language_model(task) else "")
    if isinstance(task.readout, Support) and task.accept is None:
        labels_of_sets = [label and _in_order(label, task.outputs) for label in automaton.labels]
        automaton = replace(automaton, labels=labels_of_sets, emissions=None)
    return Expected(name, _without_undefined_words(name, automaton, task))


def _in_order(label: str, outputs: Sequence[str]) -> str:
    """Rewrite a label that lists outputs as the model's labels do: in the outputs' order, with no space after a comma.

    Any other label is returned unchanged.
    """
    members = {name if name in outputs else name.strip() for name in parse_set(label)}
    is_set = label != DEAD and members <= set(outputs)
    return format_set([name for name in outputs if name in members]) if is_set else label


def _without_undefined_words(name: str, automaton: Automaton, task: Task) -> Automaton:
    """Remove the label of the sink that missing moves lead to, so that words which reach it are not compared.

    A sink that the specification itself labels `DEAD` loses its label too, unless the model has an output of that name.
    If the model's labels can forbid symbols, it must forbid the moves into both sinks, so they get `task.user_sink`.
    """
    sinks = {automaton.missing}
    if task.user_sink is not None or DEAD not in task.outputs:
        is_dead = ~coreachable_states(automaton, DEAD) & [label == DEAD for label in automaton.labels]
        sinks |= set(np.flatnonzero(is_dead).tolist())
    labels = [task.user_sink if state in sinks else label for state, label in enumerate(automaton.labels)]
    automaton = replace(automaton, labels=labels, emissions=None)
    # The length of the shortest word to each labelled state.
    lengths = [length for state, length in reachable(automaton).items() if automaton.labels[state] is not None]
    # A label on the start state counts only if the model labels the empty word, or some move returns to the start.
    if not any(length or task.has_empty_word or automaton.start in chain(*automaton.delta) for length in lengths):
        raise Error(f"{name} gives no word a label, so there is nothing to compare")
    return automaton


def _check_alphabet(name: str, spec_symbols: Sequence[object], task: Task) -> None:
    """Raise an `Error` unless the specification and the model have the same symbols."""
    model_symbols, spec_symbols = task.alphabet, [*map(str, spec_symbols)]
    if isinstance(task.encoding, TextEncoding) and set(spec_symbols) != set(model_symbols):
        raise Error(
            f"{name} has the symbols {_listed(spec_symbols)}, and the task has {_listed(model_symbols)}; "
            "use the same names as the keys under [symbols]"
        )
    if missing := [symbol for symbol in spec_symbols if symbol not in model_symbols]:
        raise Error(
            f"the two alphabets differ: {name} has {_listed(missing)}, and the model has {_listed(model_symbols)}"
        )
    if extra := [symbol for symbol in model_symbols if symbol not in spec_symbols]:
        raise Error(
            f"the two alphabets differ: the model has {_listed(extra)}, which {name} lacks; "
            "choose the symbols with `alphabet=`, and give a start token with `prompt=`"
        )


def _listed(symbols: Sequence[object]) -> str:
    return ", ".join(map(repr, symbols[:NAMED_SYMBOLS])) + ", ..." * (len(symbols) > NAMED_SYMBOLS)


def _by_probabilities(name: str, machine: Automaton | Weighted, task: Task, options: Options) -> Expected:
    """Return a machine to compare by its probabilities. Raise if the model is a classifier, or a proof is asked for."""
    require_language_model(task, f"comparing with the probabilities of {name}")
    if options.certify:
        raise Error(f"{name} is compared by its probabilities, and `certify=True` is for labels")
    return Expected(name, machine, compares_probabilities=True)


def _name(source: Any, otherwise: str) -> str:
    """Return the printable name of a source that is a string or a path, and else `otherwise`."""
    text = os.fspath(source) if isinstance(source, str | os.PathLike) else otherwise
    return text if text.isprintable() else repr(text)
