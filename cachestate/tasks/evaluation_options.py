"""The options of `evaluate`, which measures a model's accuracy against a specification, such as an automaton.

They add what is to be measured to `Options`, the options for extracting an automaton from a model.
"""

import os
import re
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from cachestate.tasks.options import Options
from cachestate.util.errors import Error, LimitError

ACCEPTANCE_THRESHOLD = 0.01  # the least probability of a possible next symbol in Vafa et al. (2024)
MAX_LENGTH = 1_000_000  # so that a mistyped range is refused before it is expanded into a list of lengths
# At any of these limits, a run takes hours or a gigabyte.
MAX_COUNTS = {"samples": 10**9, "pairs": 10**6, "max_failures": 10**6}


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions(Options):
    """The options of `evaluate`, beside those of `Options`.

    Attributes:
        lengths: The word lengths at which accuracy is measured, as numbers or as text such as "8,16,100-150". By
            default, lengths spread up to the maximum word length.
        samples: The number of words to draw for each length. If a length has no more words than that, all are run. By
            default up to 2,000 are drawn, or all are run if that takes little time. Only the time limit `seconds` cuts
            short what `lengths` and `samples` ask for.
        failures: True to collect many wrong words, or a file to which they are also written, as JSON Lines.
        max_failures: The most wrong words to collect.
        myhill_nerode: Whether to compute the Myhill-Nerode scores of a world model (Vafa et al., 2024): compression,
            distinction precision and distinction recall. `threshold`, the probability below which a next symbol counts
            as impossible, is then 0.01 by default.
        pairs: The number of pairs of prefixes for each of those scores.
    """

    lengths: Any = None
    samples: int | None = None
    failures: Any = False
    max_failures: int = 1000
    myhill_nerode: bool = False
    pairs: int = 100

    @property
    def needed_length(self) -> int:
        """The least value that the maximum word length may have."""
        return max(self.lengths or [0])

    @property
    def scores_world_model(self) -> bool:
        return self.myhill_nerode

    def __post_init__(self) -> None:
        if self.myhill_nerode and self.threshold is None:
            object.__setattr__(self, "threshold", ACCEPTANCE_THRESHOLD)
        # `accept` names the output that ends a word. If it is given, the default rule for judging the model is "legal":
        # the top output must be one that the specification allows next.
        if self.accept is not None and self.labels is None:
            object.__setattr__(self, "labels", "legal")
        super().__post_init__()
        for name, limit in MAX_COUNTS.items():
            value = getattr(self, name)
            if (name, value) != ("samples", None) and not (type(value) is int and 1 <= value <= limit):
                raise Error(f"`{name}=` must be a whole number from 1 to {limit:,}, not {value!r}")
        if not isinstance(self.failures, bool | str | os.PathLike | None):
            raise Error("`failures=` must be True or a file's name; `max_failures=` sets their number")
        if self.lengths is not None:
            object.__setattr__(self, "lengths", parse_lengths(self.lengths))
        if self.length_limit is not None and self.needed_length > self.length_limit:
            raise Error(f"`lengths=` goes up to {self.needed_length:,}, which is past `max_length={self.max_length}`")


def parse_lengths(given: Any) -> tuple[int, ...]:
    """Return the distinct lengths in increasing order, from a number, some numbers, or text such as "8,16,100-150"."""
    items = given.strip(" ,").split(",") if isinstance(given, str) else given if hasattr(given, "__iter__") else [given]
    lengths: set[int] = set()
    for item in items:
        match = re.fullmatch(r"\s*([0-9]{1,18})\s*(?:[-\u2013]\s*([0-9]{1,18})\s*)?", str(item))
        if not isinstance(item, str | Integral) or match is None or int(match[2] or match[1]) < int(match[1]):
            raise Error(f"`lengths=` takes whole numbers and rising ranges, as in 8,16,100-150, and not {item!r}")
        if (last := int(match[2] or match[1])) > MAX_LENGTH:
            raise LimitError(f"`lengths=` goes up to {last:,}, and the limit is {MAX_LENGTH:,}")
        lengths.update(range(int(match[1]), last + 1))
    if not lengths:
        raise Error("`lengths=` is empty")
    return tuple(sorted(lengths))


@dataclass(frozen=True, kw_only=True)
class RepairOptions(EvaluationOptions):
    """The options of `repair`, which fine-tunes a model until it is proved to agree with a specification.

    `max_length` does not default to "all", since `repair` could never finish if no proof method covered all lengths.
    """

    @property
    def defaults_to_all_lengths(self) -> bool:
        return False
