"""An LSTM that this file trains on parity, in a few seconds. It is not a transformer, so it is a black box.

cachestate reads the names `model`, `vocab` and `outputs` from the file, and only calls the model:

    ./run cachestate extract examples/models/lstm.py --expect zoo:parity
"""

import torch
from torch import nn


class Recogniser(nn.Module):
    """An LSTM with a linear classifier at every position."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.embedding = nn.Embedding(3, width)
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.head = nn.Linear(width, 2)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """Return the logits [batch, position, output] of token ids [batch, position]."""
        return self.head(self.lstm(self.embedding(ids))[0])


torch.manual_seed(0)
model = Recogniser()
vocab, outputs = ["0", "1", "<bos>"], ["accept", "reject"]

optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
for _ in range(200):
    ids = nn.functional.pad(torch.randint(2, (64, 10)), (1, 0), value=vocab.index("<bos>"))
    is_odd = (ids == 1).cumsum(1) % 2
    optimiser.zero_grad()
    nn.functional.cross_entropy(model(ids).transpose(1, 2), is_odd).backward()
    optimiser.step()
