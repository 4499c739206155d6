"""A post-norm `nn.TransformerEncoder`, trained on words of up to 16 symbols to accept those without 000.

cachestate reads the names `model`, `vocab`, `outputs` and `positions` from the file:

    ./run cachestate extract examples/models/encoder.py --expect zoo:tomita4
    ./run python examples/models/encoder.py    # trains it again, and overwrites encoder.pt
"""

from pathlib import Path

import torch
from torch import nn

WEIGHTS = Path(__file__).with_suffix(".pt")
vocab, outputs, positions = ["0", "1", "<bos>"], ["reject", "accept"], 33


class Classifier(nn.Module):
    """A two-block encoder with a causal mask, and a linear classifier at every position."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(len(vocab), width), nn.Embedding(positions, width)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, 2, 32, 0.0, batch_first=True), 2)
        self.head = nn.Linear(width, len(outputs))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """Return the logits [batch, position, output] of token ids [batch, position]."""
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1]))
        later = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).triu(1)
        return self.head(self.encoder(x, mask=later))


def train(net: Classifier, steps: int = 2500) -> None:
    """Train the network in place to label every prefix of random words."""
    optimiser = torch.optim.AdamW(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, steps)
    for _ in range(steps):
        words = (torch.rand(128, 16) < 0.6).long()
        ids = nn.functional.pad(words, (1, 0), value=vocab.index("<bos>"))
        ends_in_000 = nn.functional.pad(ids, (2, 0), value=1).unfold(1, 3, 1).eq(0).all(2)
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(ids).transpose(1, 2), (ends_in_000.cumsum(1) == 0).long()).backward()
        optimiser.step()
        schedule.step()


if __name__ == "__main__":
    torch.manual_seed(0)
    train(model := Classifier())
    torch.save(model.state_dict(), WEIGHTS)
else:
    model = Classifier()
    model.load_state_dict(torch.load(WEIGHTS))
