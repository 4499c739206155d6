"""Confirming suspected counterexamples, and finding them among labels that are already known.

A counterexample (`Refuted`) is a word that a model labels differently from a specification, such as an automaton. The
*backend* computes the model's logits, and its *task* says how they become labels. A label may be the set of tokens
that can come next. If the task names one of them, such as <eos>, as `accept`, the user sees only whether the set holds
it: "accept" or "reject". A `Behaviour` holds the model's labels for all words up to some length.
"""

from cachestate.automata.layered.behaviour import Behaviour, Comparison
from cachestate.automata.machine import Automaton
from cachestate.automata.moore import Word, symbol_numbers
from cachestate.automata.spec import Spec
from cachestate.automata.tabulation import AutomatonSpec
from cachestate.backends.backend import Backend
from cachestate.tasks.task import Task
from cachestate.util.arrays import ints
from cachestate.verification.evidence import Agreement, Covered, Evidence, Rate, Refuted
from cachestate.verification.judging import label_against


def confirm(backend: Backend, spec: Spec, word: Word | None) -> list[Refuted]:
    """Return a list with the shortest prefix of the word that the model gets wrong, or an empty list.

    The word is run at full precision (`backend.precise`), and near ties are settled by the model's own code. If only
    its weights are at hand, a prefix whose label depends on rounding is skipped (`is_undecidable`).
    """
    if word is None:
        return []
    word = word[: backend.task.max_length]
    symbols = ints([symbol_numbers(spec.alphabet, word)])
    trace = spec.trace(symbols).compact()  # the specification's label for each prefix; unused labels are dropped
    labelled = label_against(backend.precise, symbols, trace)
    for length in labelled.differing_from(trace.labels, trace.label_indices)[0].nonzero()[0].tolist():
        backend.audit(word[:length])  # raises if an approximation, such as float32, was too coarse on it
        if not backend.is_undecidable(symbols[:, :length]):
            label, expected = labelled.names[labelled.labels[0, length]], trace.labels[trace.label_indices[0, length]]
            return [Refuted(word[:length], label, str(expected))]
    return []


def first_difference(task: Task, behaviour: Behaviour, automaton: Automaton) -> list[Word]:
    """Return a list with a shortest word that `behaviour` and the automaton label differently, or an empty list."""
    word = _compared(task, behaviour, automaton).counterexample
    return [] if word is None else [word]


def compare_observed(backend: Backend, behaviour: Behaviour, spec: AutomatonSpec) -> list[Evidence]:
    """Compare the model's labels in `behaviour` with the automaton of `spec`.

    Return a `Covered`, which has the share of words that agree at each length, and the lengths at which any word
    differs. It is followed by a shortest counterexample, if there is one and `confirm` upholds it.
    """
    compared = _compared(backend.task, behaviour, spec.automaton, by_label=True)
    backend.audit(compared.counterexample)  # as in `confirm`
    rows = []
    for length, share in enumerate(compared.shares):
        # Every word was counted, so a rate has no number of samples, and its interval is one point.
        rates = compared.by_label.get(length, {})
        by_label = {label: Rate(rate, samples=None, low=rate, high=rate) for label, rate in rates.items()}
        if share is not None:  # some word of this length has an expected label
            rows.append(Agreement(length, share, samples=None, low=share, high=share, by_label=by_label))
    return [
        Covered(behaviour.length, compared.differing, tuple(rows)),
        *confirm(backend, spec, compared.counterexample),
    ]


def _compared(task: Task, behaviour: Behaviour, automaton: Automaton, by_label: bool = False) -> Comparison:
    """Compare the labels as the user sees them. `by_label` adds a share of agreeing words for each expected label.

    The shares leave out the words that enter the automaton's rejecting sink, whose label is `task.user_sink`.
    """
    shown = behaviour if task.accept is None else behaviour.renamed(task.user_label)
    return shown.compare(automaton, task.user_sink, by_label)
