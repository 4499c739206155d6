"""The options of an extraction, named as the command line's flags."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from cachestate.base.errors import Error

BY_FUTURES = "probabilistic", "hidden"  # the fits that take probabilities, and no labels
CHOICES = {
    "labels": ("argmax", "support", "distribution"),
    "fit": ("exact", "core", *BY_FUTURES),
    "engine": ("auto", "cascade", "tree"),
    "read_at": ("last", "first", "mean"),
    "dtype": ("float64", "float32", "bfloat16", "float16"),
}
WAYS_TO_DRAW = "uniform", "balanced", "model"
RANGES = {  # the lowest and highest value, and whether it must be whole
    "max_length": (0, math.inf, True),
    "max_states": (1, math.inf, True),
    "seed": (0, 2**63 - 1, True),
    "threshold": (0, 1, False),
    "tolerance": (0, 1, False),
    "seconds": (0, math.inf, False),
    "memory": (1e-6, 1e6, False),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    max_length: int | None = None
    config: Any = None
    vocab: Sequence[str] | None = None
    alphabet: Sequence[str] | None = None
    prompt: Sequence[str] | None = None
    prompt_text: str | None = None
    suffix: Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    read_at: str | None = None
    dtype: str | None = None
    labels: str | None = None  # argmax, unless the model is a multi-label classifier
    threshold: float | None = None
    accept: str | None = None
    tolerance: float = 0.1
    fit: str | None = None
    max_states: int = 1000
    engine: str = "auto"
    certify: bool = False
    seconds: float | None = None
    memory: float = 4.0
    words: str = "uniform"
    seed: int = 0
    device: str = "cpu"
    scheduler: str | None = None
    progress: bool = False

    @staticmethod
    def of(**given: Any) -> "Options":
        names = [field.name for field in fields(Options)]
        if strange := sorted(set(given) - set(names)):
            raise Error(f"there is no option {strange[0]}; the options are {', '.join(names)}")
        return Options(**given)

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices and (value, getattr(Options, name)) != (None, None):
                raise Error(f"--{name} must be one of {', '.join(choices)}, not {value!r}")
        for name, (low, high, whole) in RANGES.items():
            value = getattr(self, name)
            if (value, getattr(Options, name)) != (None, None) and not (
                isinstance(value, int if whole else int | float) and low <= value <= high
            ):
                span = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
                raise Error(f"--{name.replace('_', '-')} must be a {'whole ' * whole}number {span}, not {value!r}")
        if self.accept is not None and self.labels != "support":
            raise Error("--accept needs --labels support")
        if self.fit in BY_FUTURES:
            self._check_for_futures()
        elif self.threshold is not None and self.labels in (None, "argmax"):
            raise Error("--threshold needs --labels support or distribution, or --fit probabilistic or hidden")
        if self.prompt is not None and self.prompt_text is not None:
            raise Error("give --prompt or --prompt-text, not both")
        if not isinstance(self.words, str | os.PathLike):
            raise Error(f"--words must be {', '.join(WAYS_TO_DRAW)} or a file's name")
        object.__setattr__(self, "words", os.fspath(self.words))
        for name in ("vocab", "alphabet", "prompt", "suffix", "outputs"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, tuple(map(str, getattr(self, name))))

    def _check_for_futures(self) -> None:
        useless = {
            "--labels support": self.labels == "support",
            "--certify or --certificate": self.certify,
            "--engine": self.engine != "auto",
            "--scheduler": self.scheduler is not None,
            f"--words {self.words}": self.words not in ("uniform", "model"),
        }
        for flag in (flag for flag, is_given in useless.items() if is_given):
            raise Error(f"--fit {self.fit} works on the model's own words and their probabilities, and takes no {flag}")
