"""Which models can be proved to agree with an automaton on words of every length, and by which method.

All of them are causal, answer at the last token, and have no learned position embeddings. A model of one block is
proved by branch and bound over a word's counts of symbols, which with ALiBi are discounted by distance from its end.
For a model with a sliding window in every block, a proof up to some finite length is enough.

A *backend* holds the model and the `task`, which says how words become tokens and logits become labels. `can_bound`
says whether the prover supports both. `Conditions` holds an automaton's transitions, and its labels as inequalities on
the logits.
"""

from collections.abc import Callable
from dataclasses import replace

from cachestate.automata.moore import Moore, reachable
from cachestate.backends.backend import Backend
from cachestate.backends.reference import ReferenceBackend
from cachestate.proof.any_length.alibi import AlibiSpace
from cachestate.proof.any_length.counts import CountSpace
from cachestate.proof.any_length.space import Space
from cachestate.proof.cases import can_bound
from cachestate.tasks.conditions import Conditions, conditions_of
from cachestate.tasks.scope import UpTo
from cachestate.tasks.task import Task

# For each method, the class that divides the words into the subproblems of branch and bound. Its constructor raises
# `LimitError` if the model or the automaton is too large.
SPACES: dict[str, Callable[[ReferenceBackend, Conditions], Space]] = {
    "counts": CountSpace,
    "discounted counts": AlibiSpace,
}
ENDLESS = 2**62  # stands for an infinite word length where an integer is needed


def one_block_method(backend: Backend) -> str | None:
    """Return the key in `SPACES` of the branch and bound that suits the model, or None if none does."""
    if not can_bound(backend) or not backend.is_causal or len(backend.network.blocks) > 1:
        return None
    positions, has_window = backend.network.config.positional_embedding_type, backend.network.blocks[0].window
    return None if has_window else {"none": "counts", "alibi": "discounted counts"}.get(positions)


def has_proof_for_all_lengths(backend: Backend) -> bool:
    """Return whether some method applies to this model at every length. Its context limit is not considered."""
    return one_block_method(backend) is not None or _receptive_field(backend) is not None


def endless_conditions(task: Task, automaton: Moore) -> Conditions:
    """Return the automaton's conditions for words of every length, whatever the task's maximum length is.

    Their `length` is how far any model could agree with the automaton. It is less than `ENDLESS` if, for example, a
    word has a label that no logits can give.
    """
    return conditions_of(replace(task, scope=UpTo(ENDLESS)), automaton)


def sufficient_length(backend: Backend, automaton: Moore) -> int | None:
    """Return a length such that a model with sliding windows is right at every length if it is right up to that one.

    With relative positions, the answer depends only on the last 1 + sum(window - 1) tokens. In a longer word, the part
    before those can be replaced by a shortest word that leads to the same state. That changes neither the model's
    answer nor the automaton's.

    Return None for any other kind of model, or if no model could agree with the automaton at every length.
    """
    if (field := _receptive_field(backend)) is None or endless_conditions(backend.task, automaton).length < ENDLESS:
        return None
    return field + max(reachable(automaton).values())


def _receptive_field(backend: Backend) -> int | None:
    """Return how many last tokens decide the answer. None unless positions are relative and all blocks have windows."""
    if not can_bound(backend) or not backend.is_causal:
        return None
    windows = [block.window for block in backend.network.blocks]
    if None in windows or backend.network.config.positional_embedding_type not in ("none", "rotary", "alibi"):
        return None
    return 1 + sum((window or 0) - 1 for window in windows)
