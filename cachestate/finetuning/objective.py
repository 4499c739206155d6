"""The fine-tuning loss, which trains a model to agree with an automaton, and makes that agreement easy to prove.

The first term penalises low margins. The label of each automaton state demands some inequalities on the logits, the
`Conditions`. A word's *margin* is the amount by which the tightest of them holds, and is negative if the word is wrong.

The second term tightens the bounds in a later proof, which encloses the attention heads' outputs on a set of words in
intervals. These are narrow if the outputs are about the same at all positions with the same automaton state and the
same last few symbols. So the loss penalises the *spread*: the distance of each head's output from its mean over such a
group of positions. Gaussian noise is also added to the heads' outputs, so that the logits become insensitive to the
spread that remains.

For a language model, a third term keeps the output probabilities near the original ones, wherever those were right.

The *task* says how a word becomes tokens, and its *readout* is the rule that turns logits into a label.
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

MARGIN = 4.0  # the loss is softplus(MARGIN - margin), after scaling each state's target margin to this
SAFE_MARGIN = 50.0  # margins are capped here, since they are infinite in a state whose label demands nothing
# The margin term and the spread term are each a mean over all positions, plus this multiple of a mean over each word's
# worst position.
WORST_SHARE, WORST_SPREAD_SHARE = 0.1, 0.3
NOISE = 0.05  # the standard deviation of the noise, relative to that of the residual stream's coordinates
MAX_CONTEXTS = 10  # positions are grouped by their last k symbols, for the greatest k with symbols^k <= this, or k = 1
KL_WEIGHT = 5.0  # the weight of the Kullback-Leibler divergence from a language model's earlier probabilities
# A language model's target margin in a state is at most this fraction of its original one, since a larger target would
# change its probabilities.
WANTED_SHARE = 0.5


@dataclass(frozen=True)
class Scores:
    """The results of one forward pass over a batch of words.

    The *scored* prefixes are those whose logits are computed: all prefixes, the longest few, or only the whole word.
    """

    logits: Tensor  # [word, scored prefix, output]
    states: Tensor  # [word, scored prefix] the automaton's state after the prefix
    spread: Tensor  # [word, position] relative to the residual stream's norm, and summed over heads and blocks


class Objective:
    """Computes a network's margins, spread and loss on batches of words.

    Args:
        task: How words become tokens, and logits become labels.
        conditions: The automaton's transitions (`moves`), and the inequalities of each state.
        original: The network before fine-tuning.
        sample: [word, position] Words that avoid the automaton's rejecting sink. The original network's mean outputs in
            each state are measured on them.
        words_at_once: The most words in a forward pass without gradients.
    """

    def __init__(
        self, task: Task, conditions: Conditions, original: Network, sample: IntArray, words_at_once: int
    ) -> None:
        self.words_at_once = words_at_once
        self.task, self.moves, self.readout, self.original = task, conditions.moves, conditions.readout, original
        layout, self.symbols = task.tokens, len(task.alphabet)
        # Whether one pass gives the labels of all of a word's prefixes.
        self.scores_prefixes = original.config.attention_dir == "causal" and layout.reads_last and not layout.suffix
        # The number of last symbols by which positions are grouped.
        self.context = max(int(np.emath.logn(max(self.symbols, 2), MAX_CONTEXTS)), 1)
        # [state, output] +1 where the output must be high, -1 where it must be low, and 0 where it is unconstrained
        self.signs = torch.from_numpy(conditions.signs).float()
        # `scored_signs` keeps only the automaton's own constraints, while `signs` may get more below.
        self.scored_signs, scores = self.signs, self.scores_in_batches(original, sample)
        # A `Support` label is the set of outputs with a positive logit (if `is_linear`), or with a probability above a
        # threshold. In the first case, outputs that labels ignore (not `is_scored`) keep the sign of their mean logit.
        if isinstance(self.readout, Support):
            usual = self._means(self.readout.scores(scores.logits), scores.states, scores.states >= 0)
            is_free = torch.from_numpy(~self.readout.is_scored) & self.signs.any(1, keepdim=True)
            self.signs = self.signs.where(~is_free | (not self.readout.is_linear), usual.sign().nan_to_num(0))
        # Whether each output is read by its own sign, and not through a softmax over all.
        self.reads_signs = isinstance(self.readout, Support) and self.readout.is_linear
        self.keeps_probabilities = not self.reads_signs and is_language_model(task)
        # A probability can be below a threshold by at most that threshold, so the target is only a fraction of it.
        most = MARGIN if self.readout.is_linear else WANTED_SHARE * getattr(self.readout, "threshold", 0)
        self.wanted = torch.full([len(self.signs)], most)  # [state] the target margin
        if self.keeps_probabilities:
            is_right = self.readout.margins(scores.logits, self.signs[scores.states]) > 0
            # [state, output] The original network's mean distribution where it is right, or NaN if it never is.
            self.usual = self._means(scores.logits.softmax(2), scores.states, is_right)
            usual_margin = self.readout.margins(self.usual.clamp(min=1e-30).log(), self.signs)
            self.wanted = self.wanted.fmin(WANTED_SHARE * usual_margin.where(usual_margin > 0, torch.nan))

    def scores(
        self, network: Network, words: IntArray, last: int | None = None, noise: torch.Generator | None = None
    ) -> Scores:
        """Run a forward pass on words [word, position].

        If `last` is given and one pass labels all prefixes, the last block is run only at that many final positions.
        If `noise` is given, it generates the noise that is added to the heads' outputs.
        """
        layout, states = self.task.tokens, self.moves.states_along(words)
        prompt, suffix = (np.tile(np.array(part, int), (len(words), 1)) for part in (layout.prompt, layout.suffix))
        tokens = torch.from_numpy(np.hstack([prompt, np.take(layout.symbols, words), suffix]))
        positions, groups = torch.arange(tokens.shape[1]), self._groups(words, states)
        x, spread = network.embed(tokens, positions), torch.zeros(tokens.shape)
        for number, block in enumerate(network.blocks, 1):
            kept = slice(-last if last and self.scores_prefixes and number == len(network.blocks) else None, None)
            query, key, value = block.project(x, positions)
            mask = block.mask(positions[kept, None] >= positions, positions[kept], positions)
            z, x, spread = block.attend(query[:, :, kept], key, value, mask), x[:, kept], spread[:, kept]
            attn_out = block.out(z)  # [word, position, d_model], from z [word, position, heads * d_head]
            residual_std = (x + attn_out).std(2, keepdim=True, correction=0) + 1e-6
            if z.numel():
                deviation = _centred(z, groups[:, kept]).unflatten(2, (block.heads, -1))
                w_o = block.out.weight.unflatten(0, (block.heads, -1))  # [head, d_head, d_model]
                # [word, position, head] ||deviation W_O||^2 / d_model
                squares = (torch.einsum("wphd,hde->wphe", deviation, w_o @ w_o.mT) * deviation).sum(3) / x.shape[2]
                spread = spread + ((squares.clamp(min=0) + 1e-14).sqrt() / residual_std).sum(2)
            if noise is not None:
                attn_out = attn_out + NOISE * residual_std * torch.randn(attn_out.shape, generator=noise)
            x = block.after_heads(x, attn_out)
        if not self.scores_prefixes:
            logits = network.read_out(x, tokens, layout.read_at, layout.pad_token)[:, None]
        else:
            logits = network.unembed(x[:, -(words.shape[1] + self.task.has_empty_word) :])
        return Scores(logits, torch.from_numpy(states[:, -logits.shape[1] :]).long(), spread)

    def scores_in_batches(self, network: Network, words: IntArray) -> Scores:
        """Return the `scores` of any number of words. The spread is measured within each batch."""
        step = self.words_at_once
        parts = [vars(self.scores(network, words[first : first + step])) for first in range(0, len(words), step)]
        return Scores(**{name: torch.cat([part[name] for part in parts]) for name in parts[0]})

    def margins(self, scores: Scores) -> Tensor:
        """Return the margins [word, scored prefix], rescaled so that each state's target margin is `MARGIN`."""
        margins = self.readout.margins(scores.logits, self.signs[scores.states])
        return (margins.clamp(max=SAFE_MARGIN) * (MARGIN / self.wanted)[scores.states]).clamp(max=SAFE_MARGIN)

    def difficulty(self, scores: Scores) -> Tensor:
        """Return a score [word] for choosing hard words. It is high if some prefix has a low margin or a big spread."""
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
        # The target is the original network's distribution. Where that missed the target margin, it is the state's mean
        # distribution instead. A state without one adds nothing to the divergence.
        with torch.no_grad():
            before = self.scores(self.original, words, last)
            target = before.logits.softmax(2).where(
                self.margins(before)[..., None] >= MARGIN, self.usual[before.states]
            )
        return (
            loss
            + KL_WEIGHT * F.kl_div(scores.logits.log_softmax(2), target.nan_to_num(0), reduction="none").sum(2).mean()
        )

    def _groups(self, words: IntArray, states: IntArray) -> Tensor:
        """Return a group number [word, token] that positions share if their state and last `context` symbols are equal.

        Each position of the prompt, the fixed tokens before the word, is a group of its own.
        """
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
        """Average `values` [word, prefix, output] by state where `is_used`. Return [state, output], NaN if unseen."""
        sums = torch.zeros(self.signs.shape).index_add(0, states[is_used], values[is_used])
        return sums / states[is_used].bincount(minlength=len(sums))[:, None]


def _centred(values: Tensor, groups: Tensor) -> Tensor:
    """Subtract from each of `values` [word, position, size] the mean of its group, numbered in `groups`."""
    flat, index = values.flatten(0, 1), groups.flatten()
    counts = index.bincount().clamp(min=1)[:, None]
    means = flat.new_zeros(len(counts), flat.shape[1]).index_add(0, index, flat) / counts
    # The gradient of `means[groups]` would be summed by several threads in any order, and so vary from run to run.
    return values - F.embedding(groups, means)
