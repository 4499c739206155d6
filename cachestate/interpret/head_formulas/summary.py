"""The record of a formula for what one attention head reads, and of how well that formula holds.

The formula gives what the head's output depends on, beyond the position and the last symbol. It is made of *terms*,
such as counts or earlier symbols, and is either derived exactly from the weights or fitted to sampled words. A fitted
one is tested by resample ablation: the head's output is replaced by its output on another prefix that has the same
length, last symbol and values of the terms. If the formula is right, the model's answers (its *labels*) do not change.
"""

from dataclasses import dataclass, field
from typing import Any

import sympy

from cachestate.interpret.head_formulas.candidates import Terms
from cachestate.interpret.head_formulas.intervention import Head

# The kinds of `Summary` without an exact formula. FITTED: a formula passed the tests. NOT_NEEDED: the head's output
# can be replaced by one that depends only on the position and the last symbol. UNNAMED: neither holds.
FITTED, NOT_NEEDED, UNNAMED = "fitted", "not needed", "unnamed"


@dataclass(frozen=True)
class Summary:
    """A formula for what one head reads, or the reason why it has none, with the results of its tests."""

    head: Head  # the index of its block, and its index in that block
    kind: str  # one of the three kinds above, or for a derived formula its form, such as "count"
    formula: sympy.Basic | None
    text: str  # the formula in English, or the reason why there is none
    length: int  # of the words on which the formula was derived or tested
    terms: Terms = ()  # the terms that compute the formula's value
    is_exact: bool = False  # whether it holds on every word of up to that length
    # Further keys of the JSON report. "explained" is the share of the variance of the head's output that the formula
    # explains, "kept" the share of labels that the ablation leaves unchanged, and "kept_without" the same share if the
    # other prefix need not match in any term. "bound" limits how far the output can vary among prefixes that the
    # formula does not tell apart.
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
