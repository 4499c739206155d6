"""The parts of a JSON report that `extract` and `evaluate` share: what was run, on which model, in which arithmetic.

A `Run` records how a model was verified against automata, learned or given. Its *backend* computes the model's logits,
and the backend's *task* says how the model is read: the alphabet, the tokens around a word, the word lengths to verify
(the *scope*), and the rule from logits to labels (the *readout*).
A `Transformer` is a model whose weights were *converted* to cachestate's own layout; any other can only be called.
"""

import json
import math
import os
from abc import ABC, abstractmethod
from dataclasses import asdict
from typing import Any

from cachestate.models.model import Model, config_of, origin_of
from cachestate.models.transformer import Transformer, hash_of
from cachestate.pipeline.claims import type_name
from cachestate.pipeline.run import Run
from cachestate.tasks.encoding import SymbolEncoding
from cachestate.util.files import PathLike, write_atomically

LISTED_OUTPUTS = 1000  # the most names of logits to list; a language model's whole vocabulary would swamp the report
# Options that are left out of the report, because they show in other keys or change no result.
UNREPORTED = "progress", "prompt_text", "config", "tokenizer", "scheduler"


def settings_of(model: Model, run: Run) -> dict[str, Any]:
    """Return the report's `settings`: the options, with their defaults resolved, and the model's hash."""
    # `run.main` is the check against the last automaton that the user gave, or else against the learned one.
    options, task = run.options, run.main.task
    vocab, encoding = options.vocab or config_of(model).vocab or (), task.encoding
    # `options.task` is the user's table, if any, of the text or tokens for each symbol and around a word. The report
    # then gives what surrounds a word under "task", and leaves "prompt" and "suffix" empty.
    layout = encoding if isinstance(encoding, SymbolEncoding) else SymbolEncoding((), (), (), config_of(model).read_at)
    settings = {key: value for key, value in vars(options).items() if key not in UNREPORTED}
    return settings | {
        "labels": options.labels or task.readout.kind,
        "model_hash": hash_of(model) if isinstance(model, Transformer) else None,
        "task": options.task and asdict(options.task),
        "read_at": layout.read_at,  # the position at which the logits are read
        "alphabet": task.alphabet,
        "prompt": [vocab[token] for token in layout.prompt],
        "suffix": [vocab[token] for token in layout.suffix],
        "outputs": task.outputs if len(task.outputs) <= LISTED_OUTPUTS else options.outputs,
    }


def limit_of_run(run: Run) -> int | None:
    """Return the report's `max_length`: the greatest length that the run was about, or None if it was about all."""
    scope = run.backend.task.scope
    return None if scope.limit == math.inf else scope.max_length


def description_of(model: Model, run: Run) -> dict[str, Any]:
    """Return the report's `model`: how it was loaded, and how far a conversion is from the original."""
    origin = origin_of(model)
    gap = origin.conversion_error  # in logits, between the converted weights and the user's original module
    if gap is not None and run.backend.kind == "native":  # cachestate's forward pass ran the converted weights
        gap = max(gap, run.backend.own.gap)  # the largest such difference that the run itself measured
    return {"kind": origin.kind, "backend": run.backend.kind, "causal": run.backend.is_causal, "conversion_error": gap}


def precision_of(model: Model, run: Run) -> dict[str, str | None]:
    """Return the dtype in which the weights are stored, and the one in which the verified model computes."""
    evaluated = type_name(run.backend.own.dtype)  # `own` is the model's own forward pass
    if not isinstance(model, Transformer):
        return {"stored": None, "evaluated": evaluated}
    live = origin_of(model).live  # the user's original module, if the weights came from one
    stored = (live and live.weight_types) or {weight.dtype for weight in model.weights.values()}
    return {"stored": ", ".join(sorted(map(type_name, stored))), "evaluated": evaluated}


def as_json_data(report: dict[str, Any]) -> dict[str, Any]:
    """Return the report as it would be read back from a file, with lists for tuples and text for paths."""
    return json.loads(json.dumps(report, default=os.fspath))


class Reported(ABC):
    """A result that has a report."""

    @property
    @abstractmethod
    def report(self) -> dict[str, Any]:
        """The report as JSON data."""

    def save_report(self, path: PathLike) -> None:
        """Write `report` as JSON.

        Args:
            path: The file to write. It is replaced atomically.

        Raises:
            Error: If the file cannot be written.
        """
        write_atomically(path, json.dumps(self.report, indent=1, ensure_ascii=False) + "\n")
