"""What the search remembers: for each length and group of states, the word with the least slack."""

import torch
from torch import Tensor

STATE_GROUPS = 32  # the states of a larger automaton share their places, or each word would be mutated too seldom
MAX_KEPT = 5_000_000  # symbols in all kept words; very long words leave room for fewer groups


class Archive:
    """A word's *cell* is its length times the number of groups, plus its group."""

    def __init__(self, longest: int, states: int | None, device: torch.device) -> None:
        self.groups = min(states or STATE_GROUPS, STATE_GROUPS, max(MAX_KEPT // longest**2, 1))
        cells = (longest + 1) * self.groups
        self.signed_margin = torch.full((cells,), torch.inf, dtype=torch.float32, device=device)
        self.words = torch.zeros(cells, longest, dtype=torch.int64, device=device)  # each with what followed it
        self.states = torch.zeros(cells, longest + 1, dtype=torch.int64, device=device)  # along those

    def least(self, shortest: int, longest: int) -> float:
        own = self.signed_margin[shortest * self.groups : (longest + 1) * self.groups]
        return float(own.min()) if len(own) else torch.inf

    def ranked(self, shortest: int, longest: int, generator: torch.Generator) -> Tensor:
        """The cells of the words within those lengths, closest call first. Ties fall at random."""
        first = shortest * self.groups
        cells = first + self.signed_margin[first : (longest + 1) * self.groups].isfinite().nonzero()[:, 0]
        cells = cells[torch.randperm(len(cells), generator=generator, device=cells.device)]
        return cells[self.signed_margin[cells].argsort(stable=True)]

    def keep(self, words: Tensor, states: Tensor, signed_margin: Tensor) -> None:
        """`signed_margin` [word, length] is for the last so many lengths. A tie goes to the newer word, so that they drift."""
        count, width = words.shape
        lengths = torch.arange(width + 1 - signed_margin.shape[1], width + 1, device=words.device)
        cells = (lengths * self.groups + states[:, -len(lengths) :] % self.groups).flatten()
        self.signed_margin.scatter_reduce_(0, cells, signed_margin.flatten(), "amin")
        rows = torch.arange(count, device=words.device)[:, None].where(
            signed_margin == self.signed_margin.take(cells).view_as(signed_margin), -1
        )
        best = torch.full_like(self.signed_margin, -1, dtype=torch.int64).scatter_reduce_(
            0, cells, rows.flatten(), "amax"
        )
        renewed = (best >= 0).nonzero()[:, 0]
        self.words[renewed, :width] = words[best[renewed]]
        self.states[renewed, : width + 1] = states[best[renewed]]
