"""Confirming suspected counterexamples, and finding them among labels that are already known."""

from cachestate.automata.layered.behaviour import Behaviour, Comparison
from cachestate.automata.machine import Automaton
from cachestate.automata.moore import Word, symbol_numbers
from cachestate.automata.spec import Spec
from cachestate.automata.tabulation import AutomatonSpec
from cachestate.backends.backend import Backend
from cachestate.backends.labels import shown_labels
from cachestate.tasks.task import Task
from cachestate.util.arrays import ints
from cachestate.verification.evidence import Agreement, Covered, Evidence, Rate, Refuted


def confirm(backend: Backend, spec: Spec, word: Word | None) -> list[Refuted]:
    """Return the shortest prefix of the word that the model's own forward pass gets wrong, or an empty list."""
    if word is None:
        return []
    word = word[: backend.task.max_length]
    symbols = ints([symbol_numbers(spec.alphabet, word)])
    trace = spec.trace(symbols)
    for length, (label, index) in enumerate(zip(shown_labels(backend, word), trace.label_indices[0])):
        if label is not None and (expected := trace.labels[index]) is not None and label != expected:
            backend.audit(word[:length])
            if not backend.is_undecidable(symbols[:, :length]):
                return [Refuted(word[:length], label, expected)]
    return []


def first_difference(task: Task, behaviour: Behaviour, automaton: Automaton) -> list[Word]:
    """Return the first word to which the observed `behaviour` and an automaton give different labels, or no word."""
    word = _compared(task, behaviour, automaton).counterexample
    return [] if word is None else [word]


def compare_observed(backend: Backend, behaviour: Behaviour, spec: AutomatonSpec) -> list[Evidence]:
    """Count, for each length, the words whose observed label is the automaton's, and confirm the first other word."""
    compared = _compared(backend.task, behaviour, spec.automaton, by_label=True)
    backend.audit(compared.counterexample)
    rows = []
    for length, share in enumerate(compared.shares):
        by_label = {label: Rate(rate, None, rate, rate) for label, rate in compared.by_label.get(length, {}).items()}
        rows += [] if share is None else [Agreement(length, share, None, share, share, by_label)]
    return [
        Covered(behaviour.length, compared.differing, tuple(rows)),
        *confirm(backend, spec, compared.counterexample),
    ]


def _compared(task: Task, behaviour: Behaviour, automaton: Automaton, by_label: bool = False) -> Comparison:
    shown = behaviour if task.accept is None else behaviour.renamed(task.user_label)
    return shown.compare(automaton, task.user_sink, by_label)
