"""Which automaton does this transformer compute?

Only the names in `__all__`, and their methods, are public. They are imported on first use, so that working
with automata alone never loads torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cachestate.analysis.swap import swap_cache
    from cachestate.api import Verification, check, compile, explain, extract, load_model, train, verify
    from cachestate.automata.machine import Automaton, Weighted
    from cachestate.base.errors import Error, LimitError, Notice
    from cachestate.result import Result
    from cachestate.sources import load_automaton, load_process
    from cachestate.transformer.black_box import BlackBox
    from cachestate.transformer.model import Transformer
    from cachestate.verdict import Verdict

__all__ = [
    "Automaton",
    "BlackBox",
    "Error",
    "LimitError",
    "Notice",
    "Result",
    "Transformer",
    "Verdict",
    "Verification",
    "Weighted",
    "check",
    "compile",
    "explain",
    "extract",
    "load_automaton",
    "load_model",
    "load_process",
    "swap_cache",
    "train",
    "verify",
]

_HOMES = {
    "Automaton": "automata.machine",
    "BlackBox": "transformer.black_box",
    "Error": "base.errors",
    "LimitError": "base.errors",
    "Notice": "base.errors",
    "Result": "result",
    "Transformer": "transformer.model",
    "Verdict": "verdict",
    "Weighted": "automata.machine",
    "load_automaton": "sources",
    "load_process": "sources",
    "swap_cache": "analysis.swap",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return list(__all__)
