"""The result for one attention head.

A head's *summary* is what it reads from the key-value cache, beyond the position and the last symbol. It is described
by a formula made of *terms*, such as counts or earlier symbols. A formula is either derived exactly from the weights,
or fitted to sampled words. It is tested by resample ablation, which replaces the head's output with that on another
prefix with the same position, last symbol and values of the terms.
"""

from dataclasses import dataclass, field
from typing import Any

import sympy

from cachestate.interpret.head_formulas.candidates import Terms
from cachestate.interpret.head_formulas.intervention import Head

# The kinds of summary that are not derived exactly. FITTED: a formula passed the tests. NOT_NEEDED: the position and
# the last symbol can replace the head. UNNAMED: neither holds.
FITTED, NOT_NEEDED, UNNAMED = "fitted", "not needed", "unnamed"


@dataclass(frozen=True)
class Summary:
    """A formula for what one head reads, or the reason why it has none, with the results of its tests."""

    head: Head
    kind: str  # one of the three kinds above, or for a derived formula its form, such as "count"
    formula: sympy.Basic | None
    text: str  # the formula in English, or the reason why there is none
    length: int  # of the words on which it was checked or tested
    terms: Terms = ()  # the terms that compute the formula's value
    is_exact: bool = False  # whether it holds on every word of up to that length
    # Further keys of the JSON report. "explained" is the share of the variance of the head's output that the formula
    # explains, "kept" the share of labels that the ablation leaves unchanged, and "kept_without" that share with no
    # terms. "bound" limits how far the output can vary among prefixes that the formula does not tell apart.
    metrics: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The head's name, as "block.head"."""
        return head_name(self.head)

    def to_dict(self) -> dict[str, Any]:
        """Return the head's row of the report's "summaries"."""
        description = {
            "kind": self.kind,
            "formula": None if self.formula is None else str(self.formula),
            "text": self.text,
        }
        identity = {"block": self.head[0], "head": self.head[1], "length": self.length, "exact": self.is_exact}
        return identity | description | dict.fromkeys(("explained", "kept", "kept_without", "bound")) | self.metrics


def head_name(head: Head) -> str:
    """Format a head as "block.head"."""
    return f"{head[0]}.{head[1]}"
