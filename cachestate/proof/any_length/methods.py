"""Which models have a proof for words of every length, and by which method.

All of them are causal, are read at the last token, and have no table of positions. `Conditions` holds an automaton's
transitions (`moves`), and its labels as inequalities on the logits.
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

# By the name of its method, the regions for a model. Making one raises `LimitError` if the automaton is too large.
SPACES: dict[str, Callable[[ReferenceBackend, Conditions], Space]] = {
    "counts": CountSpace,
    "discounted counts": AlibiSpace,
}
ENDLESS = 2**62  # stands for a length without end


def one_block_method(backend: Backend) -> str | None:
    """Return the key in `SPACES` of the branch and bound that suits the model, or None if none does."""
    if not can_bound(backend) or not backend.is_causal or len(backend.network.blocks) > 1:
        return None
    positions, has_window = backend.network.config.positional_embedding_type, backend.network.blocks[0].window
    return None if has_window else {"none": "counts", "alibi": "discounted counts"}.get(positions)


def has_proof_for_all_lengths(backend: Backend) -> bool:
    """Return whether some method could prove this model for every length, if its positions have no end."""
    return one_block_method(backend) is not None or _receptive_field(backend) is not None


def endless_conditions(task: Task, automaton: Moore) -> Conditions:
    """Return the conditions for all lengths. Their `length` is `ENDLESS` if each can be met by some logits."""
    return conditions_of(replace(task, scope=UpTo(ENDLESS)), automaton)


def sufficient_length(backend: Backend, automaton: Moore) -> int | None:
    """Return a length up to which a model with sliding windows must be right, in order to be right at every length.

    With relative positions, the answer depends only on the last 1 + sum(window - 1) tokens. A longer word can keep
    those, and trade the rest for a shortest word to the same state. Return None for any other kind of model.
    """
    if (field := _receptive_field(backend)) is None or endless_conditions(backend.task, automaton).length < ENDLESS:
        return None
    return field + max(reachable(automaton).values())


def _receptive_field(backend: Backend) -> int | None:
    """Return how many last tokens decide the answer, if positions are relative and every block has a window."""
    if not can_bound(backend) or not backend.is_causal:
        return None
    windows = [block.window for block in backend.network.blocks]
    if None in windows or backend.network.config.positional_embedding_type not in ("none", "rotary", "alibi"):
        return None
    return 1 + sum((window or 0) - 1 for window in windows)
