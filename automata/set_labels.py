"""Writes a set of names, such as the legal moves in a state, as that state's label (its Moore output), and back."""

import re
from collections.abc import Sequence

from cachestate.automata.moore import DEAD


def format_set(members: Sequence[str]) -> str:
    """Format a set as a label, by joining the names with commas.

    Commas and backslashes in a name are escaped with a backslash. A backslash is also put before a label that would
    otherwise equal `DEAD`, the label of a rejecting sink.
    """
    label = ",".join(members)
    if "\\" in label or label.count(",") >= len(members):
        label = ",".join(name.replace("\\", "\\\\").replace(",", "\\,") for name in members)
    return f"\\{label}" if label == DEAD else label


def parse_set(label: str) -> set[str]:
    """Parse a label that `format_set` formatted. The sink's label has no members."""
    if "\\" not in label:
        return set() if label == DEAD else set(label.split(",")) - {""}
    pieces = re.findall(r"(?:\\.|[^,\\])+", label, re.DOTALL)
    return {re.sub(r"\\(.)", r"\1", piece, flags=re.DOTALL) for piece in pieces}
