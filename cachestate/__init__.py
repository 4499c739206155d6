"""Extract the minimal automaton that a transformer computes, and verify it.

Only the names in `__all__`, and their members without a leading underscore, are public. They are imported on first use,
so that working with automata alone never loads torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cachestate.api import (
        Verification,
        check,
        compile,
        evaluate,
        explain,
        extract,
        load_model,
        repair,
        train,
        verify,
    )
    from cachestate.automata.machine import Automaton, Weighted
    from cachestate.automata.worlds.world import World
    from cachestate.evaluation import Evaluation
    from cachestate.interpret.cache_swap import swap_cache
    from cachestate.models.black_box import BlackBox
    from cachestate.models.transformer import Transformer
    from cachestate.pipeline.sources import load_automaton, load_process, load_world
    from cachestate.repaired import Repair
    from cachestate.result import Result
    from cachestate.util.errors import Error, LimitError, Notice
    from cachestate.verdict import Verdict

__all__ = [
    "Automaton",
    "BlackBox",
    "Error",
    "Evaluation",
    "LimitError",
    "Notice",
    "Repair",
    "Result",
    "Transformer",
    "Verdict",
    "Verification",
    "Weighted",
    "World",
    "check",
    "compile",
    "evaluate",
    "explain",
    "extract",
    "load_automaton",
    "load_model",
    "load_process",
    "load_world",
    "repair",
    "swap_cache",
    "train",
    "verify",
]

# The module that defines each public name. A name that is not listed comes from `api`.
_MODULES = {
    "Automaton": "automata.machine",
    "BlackBox": "models.black_box",
    "Error": "util.errors",
    "Evaluation": "evaluation",
    "LimitError": "util.errors",
    "Notice": "util.errors",
    "Repair": "repaired",
    "Result": "result",
    "Transformer": "models.transformer",
    "Verdict": "verdict",
    "Weighted": "automata.machine",
    "World": "automata.worlds.world",
    "load_automaton": "pipeline.sources",
    "load_process": "pipeline.sources",
    "load_world": "pipeline.sources",
    "swap_cache": "interpret.cache_swap",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return list(__all__)
