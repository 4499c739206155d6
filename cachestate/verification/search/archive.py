"""The archive of the evolutionary search: for each length and group of states, the word closest to being wrong.

The search looks for a word that a model labels differently from a *specification*, the machine that gives the expected
labels. That machine's states are numbered, and a state's *group* is its number modulo the number of groups. Closeness
to being wrong is the *signed margin*: the expected label's logit minus the best other one. Keeping one best word in
each cell of a grid keeps the population diverse, as in MAP-Elites.
"""

import torch
from torch import Tensor

STATE_GROUPS = 32  # the most groups; with more, each stored word would be mutated too rarely
MAX_KEPT = 5_000_000  # about the most symbols in all stored words together, so long words mean fewer groups


class Archive:
    """Stores one word in each *cell*. A word's cell is its length times the number of groups, plus its state's group.

    Args:
        longest: The greatest length of a word.
        states: The number of states of the specification, or None if it is not an explicit finite automaton.
        device: Where the words are stored.
    """

    def __init__(self, longest: int, states: int | None, device: torch.device) -> None:
        self.groups = min(states or STATE_GROUPS, STATE_GROUPS, max(MAX_KEPT // longest**2, 1))
        cells = (longest + 1) * self.groups
        # [cell] the margin of the stored word, or infinity if the cell is empty
        self.signed_margin = torch.full((cells,), torch.inf, dtype=torch.float32, device=device)
        # [cell, position] a cell's word, followed by the rest of the longer word of which it was a prefix
        self.words = torch.zeros(cells, longest, dtype=torch.int64, device=device)
        # [cell, position] the state after each prefix of a row of `words`
        self.states = torch.zeros(cells, longest + 1, dtype=torch.int64, device=device)

    def least(self, shortest: int, longest: int) -> float:
        """Return the smallest signed margin among the words of `shortest` to `longest` symbols."""
        margins = self.signed_margin[shortest * self.groups : (longest + 1) * self.groups]
        return float(margins.min()) if len(margins) else torch.inf

    def ranked(self, shortest: int, longest: int, generator: torch.Generator) -> Tensor:
        """Return the occupied cells for those lengths, smallest margin first. Ties are broken at random."""
        first = shortest * self.groups
        cells = first + self.signed_margin[first : (longest + 1) * self.groups].isfinite().nonzero()[:, 0]
        cells = cells[torch.randperm(len(cells), generator=generator, device=cells.device)]
        return cells[self.signed_margin[cells].argsort(stable=True)]

    def keep(self, words: Tensor, states: Tensor, signed_margin: Tensor) -> None:
        """Store each prefix of the words whose margin is the smallest so far in its cell.

        Ties go to the newer word, so that the search keeps moving where mutations leave the margin unchanged.

        Args:
            words: [word, position].
            states: [word, length + 1] the specification's state after each prefix.
            signed_margin: [word, k] for the k longest prefixes of each word.
        """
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
        updated = (best >= 0).nonzero()[:, 0]
        self.words[updated, :width] = words[best[updated]]
        self.states[updated, : width + 1] = states[best[updated]]
