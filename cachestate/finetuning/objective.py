"""The loss that fine-tuning minimises: low margins, and whatever makes a proof's bounds loose.

A word's *margin* is how far the logits are from violating the `Conditions`, the inequalities that the label of the
automaton's state demands. A proof puts a box around what the heads write on a set of words. The boxes are small if the
heads write about the same on all words with the same state and the same last few symbols. Their distance from that
group's mean is the *spread*, which is penalised. Noise on what they write flattens the model around those points, so
that the boxes that remain do little harm.

The *task* says how a word becomes tokens, and which outputs make its label. A language model is also held to the
probabilities that it gave before, wherever it was right.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cachestate.backends.generation import is_language_model
from cachestate.models.network import Network
from cachestate.tasks.conditions import Conditions
from cachestate.tasks.readout import Support
from cachestate.tasks.task import Task
from cachestate.util.arrays import IntArray

MARGIN = 4.0  # the loss is softplus(MARGIN - margin), after each state's wanted margin has been scaled to this
SAFE_MARGIN = 50.0  # margins are capped here, since a word that is not scored has an infinite one
WORST_SHARE, WORST_SPREAD_SHARE = 0.1, 0.3  # the weights of each word's worst position, beside the mean over all
NOISE = 0.05  # of the residual stream's length
MAX_CONTEXTS = 10  # a group's last symbols are as many as give at most this many different words, and at least one
KL_WEIGHT = 5.0  # the weight of the Kullback-Leibler divergence from a language model's earlier probabilities
WANTED_SHARE = 0.5  # of a language model's usual margin in a state; to ask for more would change its probabilities


@dataclass(frozen=True)
class Scores:
    """What a pass gives at the last positions of some words."""

    logits: Tensor  # [word, scored length, output]
    states: Tensor  # [word, scored length]
    spread: Tensor  # [word, position] relative to the residual stream's length, and summed over heads and blocks


class Objective:
    """Scores words under a network. `original` is the network before fine-tuning, and `sample` has some live words."""

    def __init__(self, task: Task, conditions: Conditions, original: Network, sample: IntArray) -> None:
        self.task, self.moves, self.readout, self.original = task, conditions.moves, conditions.readout, original
        layout, self.symbols = task.tokens, len(task.alphabet)
        # Whether one pass gives the labels of all of a word's prefixes.
        self.scores_prefixes = original.config.attention_dir == "causal" and layout.reads_last and not layout.suffix
        self.context = max(int(np.emath.logn(max(self.symbols, 2), MAX_CONTEXTS)), 1)
        self.signs = torch.from_numpy(conditions.signs).float()  # [state, output] +1 for high, -1 for low, 0 for free
        self.scored_signs, scores = self.signs, self.scores(original, sample)  # `signs` may get further entries
        if isinstance(self.readout, Support):  # outputs that the specification never names keep their usual side of 0
            usual = self._means(self.readout.scores(scores.logits), scores.states, scores.states >= 0)
            is_free = torch.from_numpy(~self.readout.is_scored) & self.signs.any(1, keepdim=True)
            self.signs = self.signs.where(~is_free | (not self.readout.is_linear), usual.sign().nan_to_num(0))
        # Whether each output is read by its own sign, and not through a softmax over all.
        self.reads_signs = isinstance(self.readout, Support) and self.readout.is_linear
        self.keeps_probabilities = not self.reads_signs and is_language_model(task)
        # A probability can be below a threshold by at most that threshold, so only a share of it is asked for.
        most = MARGIN if self.readout.is_linear else WANTED_SHARE * getattr(self.readout, "threshold", 0)
        self.wanted = torch.full([len(self.signs)], most)  # [state] the margin to aim for
        if self.keeps_probabilities:
            is_right = self.readout.margins(scores.logits, self.signs[scores.states]) > 0
            # [state, output] The mean distribution where the model is right, or NaN if it never is.
            self.usual = self._means(scores.logits.softmax(2), scores.states, is_right)
            usual_margin = self.readout.margins(self.usual.clamp(min=1e-30).log(), self.signs)
            self.wanted = self.wanted.fmin(WANTED_SHARE * usual_margin.where(usual_margin > 0, torch.nan))

    def scores(
        self, network: Network, words: IntArray, last: int | None = None, noise: torch.Generator | None = None
    ) -> Scores:
        """Run words of one length. With `last`, the last block is run only at so many final positions."""
        layout, states = self.task.tokens, self.moves.states_along(words)
        prompt, suffix = (np.tile(np.array(part, int), (len(words), 1)) for part in (layout.prompt, layout.suffix))
        tokens = torch.from_numpy(np.hstack([prompt, np.take(layout.symbols, words), suffix]))
        positions, groups = torch.arange(tokens.shape[1]), self._groups(words, states)
        x, spread = network.embed(tokens, positions), torch.zeros(tokens.shape)
        for number, block in enumerate(network.blocks, 1):
            kept = slice(-last if last and self.scores_prefixes and number == len(network.blocks) else None, None)
            query, key, value = block.project(x, positions)
            mask = block.mask(positions[kept, None] >= positions, positions[kept], positions)
            read, x, spread = block.attend(query[:, :, kept], key, value, mask), x[:, kept], spread[:, kept]
            written = block.out(read)
            size = (x + written).std(2, keepdim=True, correction=0) + 1e-6  # in one coordinate
            if read.numel():
                apart = _centred(read, groups[:, kept]).unflatten(2, (block.heads, -1))
                out = block.out.weight.unflatten(0, (block.heads, -1))
                squares = (torch.einsum("wphd,hde->wphe", apart, out @ out.mT) * apart).sum(3) / x.shape[2]
                spread = spread + ((squares.clamp(min=0) + 1e-14).sqrt() / size).sum(2)
            if noise is not None:
                written = written + NOISE * size * torch.randn(written.shape, generator=noise)
            x = block.after_heads(x, written)
        if not self.scores_prefixes:
            logits = network.read_out(x, tokens, layout.read_at, layout.pad_token)[:, None]
        else:
            logits = network.unembed(x[:, -(words.shape[1] + self.task.has_empty_word) :])
        return Scores(logits, torch.from_numpy(states[:, -logits.shape[1] :]).long(), spread)

    def margins(self, scores: Scores) -> Tensor:
        """Return the margins [word, scored length], scaled so that the wanted one is `MARGIN`."""
        margins = self.readout.margins(scores.logits, self.signs[scores.states])
        return (margins.clamp(max=SAFE_MARGIN) * (MARGIN / self.wanted)[scores.states]).clamp(max=SAFE_MARGIN)

    def difficulty(self, scores: Scores) -> Tensor:
        """Return a number [word] that is high for the words from which there is most to learn."""
        return F.softplus(MARGIN - self.margins(scores).amin(1)) + WORST_SPREAD_SHARE * scores.spread.amax(1)

    def loss(
        self, network: Network, words: IntArray, last: int | None, penalty: float, noise: torch.Generator
    ) -> Tensor:
        """Return the loss on words of one length, with `penalty` as the weight of the spread."""
        scores = self.scores(network, words, last, noise)
        shortfall, spread = F.softplus(MARGIN - self.margins(scores)), scores.spread
        loss = shortfall.mean() + WORST_SHARE * shortfall.amax(1).mean()
        loss = loss + penalty * (spread.mean() + WORST_SPREAD_SHARE * spread.amax(1).mean())
        if not self.keeps_probabilities:
            return loss
        with torch.no_grad():  # where the model was wrong or unsure, its target is what it usually gives in that state
            before = self.scores(self.original, words, last)
            target = before.logits.softmax(2).where(
                self.margins(before)[..., None] >= MARGIN, self.usual[before.states]
            )
        return (
            loss
            + KL_WEIGHT * F.kl_div(scores.logits.log_softmax(2), target.nan_to_num(0), reduction="none").sum(2).mean()
        )

    def _groups(self, words: IntArray, states: IntArray) -> Tensor:
        """Number the positions [word, token] by their state and their last few tokens."""
        layout = self.task.tokens
        around = (0, 0), (len(layout.prompt), len(layout.suffix))
        letters, codes = np.pad(words, around, constant_values=self.symbols), np.pad(states[:, 1:], around, "edge")
        if self.original.config.attention_dir != "causal":  # every position then sees the whole word
            codes = np.broadcast_to(states[:, -1:], codes.shape)
        codes = codes.astype(np.int64)
        for back in range(self.context):
            earlier = np.pad(letters, [(0, 0), (back, 0)], constant_values=self.symbols + 1)[:, : letters.shape[1]]
            codes = codes * (self.symbols + 2) + earlier
        codes[:, : len(layout.prompt)] = -1 - np.arange(len(layout.prompt))
        return torch.from_numpy(np.unique(codes, return_inverse=True)[1].reshape(codes.shape))

    def _means(self, values: Tensor, states: Tensor, is_used: Tensor) -> Tensor:
        """Return the mean [state, output] of the used `values` [word, length, output] in each state, or NaN."""
        sums = torch.zeros(self.signs.shape).index_add(0, states[is_used], values[is_used])
        return sums / states[is_used].bincount(minlength=len(sums))[:, None]


def _centred(values: Tensor, groups: Tensor) -> Tensor:
    """Subtract from each of `values` [word, position, size] the mean of its group, numbered in `groups`."""
    flat, index = values.flatten(0, 1), groups.flatten()
    counts = index.bincount().clamp(min=1)[:, None]
    return values - (flat.new_zeros(len(counts), flat.shape[1]).index_add(0, index, flat) / counts)[groups]
