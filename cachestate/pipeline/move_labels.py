"""Turns the legal moves of a world or an automaton into the labels (answers) that a model is expected to give.

A *world* is a state machine that the user gives, such as a game, and a *move* is an input symbol. A `Spec`
(specification) is a state machine that may be too large to list. The *rules* are a `Spec` that allows just the legal
moves, and a `TableRules` if their states can be listed. A `Task` says how the model is run on a word, and its
*readout* is the rule from logits to labels:

- With `Legal`, a label is the set of legal moves, and the model's top output must be in it.
- With `Support`, the model *allows* the outputs that score above a threshold, and these must be just the legal moves.
  If the task names an output as `accept`, the model accepts a word by allowing that output, and only acceptance is
  compared. The words to accept are given by the world's own labels, or else are those that end a game.
- With any other readout, the world's own labels are compared.
"""

from dataclasses import replace

import numpy as np

from cachestate.automata.breadth_first import ILLEGAL
from cachestate.automata.machine import Automaton
from cachestate.automata.moore import ACCEPT, DEAD, REJECT
from cachestate.automata.paths import coreachable_states
from cachestate.automata.spec import Spec
from cachestate.automata.worlds.rules import CompleteWords, MoveSets, TableRules
from cachestate.automata.worlds.world import World
from cachestate.models.tokens import token_ids
from cachestate.tasks.options import Options
from cachestate.tasks.readout import Argmax, Legal, Support
from cachestate.tasks.task import Task
from cachestate.util.arrays import ints
from cachestate.util.errors import Error, warn


def automaton_rules(automaton: Automaton) -> TableRules:
    """Return an automaton's rules.

    A move is illegal if it was left undefined (and so leads to the state `missing`), if it has probability 0 in
    `emissions` (each label's next-symbol probabilities), or if every word that begins with it is rejected, unlabelled,
    or labelled `DEAD`, the label of a rejecting sink.
    """
    is_language = set(automaton.labels) <= {ACCEPT, REJECT, DEAD, None}
    marked = [
        DEAD if state == automaton.missing or (is_language and label == REJECT) else label
        for state, label in enumerate(automaton.labels)
    ]
    delta = ints(automaton.delta)
    is_legal = coreachable_states(replace(automaton, labels=marked, emissions=None), DEAD)[delta]
    for row, label in zip(is_legal, automaton.labels):
        row &= np.array((automaton.emissions or {}).get(label or "", 1)) > 0
    names = automaton.names or [*map(str, range(automaton.states))]
    return TableRules(automaton.alphabet, np.where(is_legal, delta, ILLEGAL), automaton.start, automaton.labels, names)


def asks_for_legal_moves(task: Task, options: Options, has_labels: bool, names_outputs: bool) -> bool:
    """Return whether the model's top output is to be a legal move.

    If the readout is the top output (`Argmax`), that is the default for a specification without labels. It is also the
    default if the Myhill-Nerode scores of a world model (Vafa et al., 2024) are asked for, unless the specification's
    labels are outputs of the model (`names_outputs`).
    """
    if options.labels is None and isinstance(task.readout, Argmax):
        return not has_labels or (options.scores_world_model and not names_outputs)
    return options.labels == "legal"


def legal_moves(
    rules: Spec, task: Task, options: Options, has_labels: bool, is_world: bool
) -> tuple[Automaton | Spec, Task]:
    """Return the specification of legal moves, and the task with the readout `Legal`.

    The output that `options.accept` names, such as an end-of-game token, counts as legal in states with no legal move,
    and in an automaton's accepting states. If the rules have labels, a state without one is not scored.
    """
    if not set(task.alphabet) <= set(task.outputs):
        missing = next(symbol for symbol in task.alphabet if symbol not in task.outputs)
        raise Error(
            f'to be asked for a legal move, the model needs an output for every symbol, and "{missing}" has none'
        )
    end = None if options.accept is None else task.outputs[token_ids(task.outputs, [options.accept], "`accept=`")[0]]
    # `MoveSets` labels each state with the set of its legal moves. Here a state whose set is empty is not scored.
    spec = MoveSets(
        rules, task.outputs, end, ends_if_accepting=not is_world, scores_empty=False, skips_unlabelled=has_labels
    )
    return _tabulated(spec, rules, None), replace(task, readout=Legal(task.outputs))


def labelled_world(name: str, world: World, rules: Spec, task: Task, options: Options) -> tuple[Automaton | Spec, Task]:
    """Return a world as a specification, which is an automaton if the world is small, and the task to compare it in."""
    has_labels = world.label is not None
    # A large world's labels cannot be listed, so that of its start state stands for them.
    labels = set(rules.labels if isinstance(rules, TableRules) else rules.label(rules.start_states(1)))
    is_legal = asks_for_legal_moves(task, options, has_labels, labels <= {*task.outputs, None})
    # `user_sink` is the label of a word with a symbol that the model does not allow, or None if there is no such label.
    is_support = isinstance(task.readout, Support) and task.user_sink == DEAD
    if has_labels and None in labels and (is_legal or is_support):
        warn(f"states to which {name} gives the label None are not scored; to score all, leave out the world's label")
    if is_legal:
        return legal_moves(rules, task, options, has_labels, is_world=True)
    if is_support:
        spec: Spec = MoveSets(rules, task.outputs, skips_unlabelled=has_labels)
    elif task.accept is not None:
        spec = rules if has_labels else CompleteWords(rules)
    elif has_labels:
        spec = rules
    else:
        raise Error(f'{name} has no labels; ask for its moves with `labels="legal"` or `labels="support"`')
    machine = _tabulated(spec, rules, task.user_sink or DEAD)
    # If the labels cannot be listed, `restricted_to([])` has the readout ignore the outputs that are not symbols.
    return machine, task if isinstance(machine, Automaton) else task.restricted_to([])


def _tabulated(spec: Spec, rules: Spec, sink: str | None) -> Automaton | Spec:
    """Return the specification as an automaton if the rules are a table. Illegal moves lead to the label `sink`."""
    return rules.automaton(spec, sink) if isinstance(rules, TableRules) else spec
