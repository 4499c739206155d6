"""What is said of one head."""

from dataclasses import dataclass, field
from typing import Any

import sympy

from cachestate.interpret.head_formulas.candidates import Terms
from cachestate.interpret.head_formulas.intervention import Head

FITTED, NOT_NEEDED, UNNAMED = "fitted", "not needed", "unnamed"


@dataclass(frozen=True)
class Summary:
    head: Head
    kind: str
    formula: sympy.Basic | None
    text: str
    length: int  # of the words that it was checked or tested on
    terms: Terms = ()  # which give its values
    is_exact: bool = False
    figures: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return name_of(self.head)

    def to_dict(self) -> dict[str, Any]:
        said = {"kind": self.kind, "formula": None if self.formula is None else str(self.formula), "text": self.text}
        place = {"block": self.head[0], "head": self.head[1], "length": self.length, "exact": self.is_exact}
        return place | said | dict.fromkeys(("explained", "kept", "kept_without", "bound")) | self.figures


def name_of(head: Head) -> str:
    return f"{head[0]}.{head[1]}"
