"""A forward pass for every live word, depth first, with a key-value cache where the model has one."""

from typing import Any

import numpy as np
import torch

from cachestate.checker.statement import Statement

BATCH_FLOATS = 4_000_000


def enumerated_margins(statement: Statement) -> list[float]:
    network, claims, symbols = statement.network, statement.claims, torch.tensor(statement.symbols)
    cached = network.config.attention_dir == "causal" and not statement.suffix
    least, prompt = [np.inf] * statement.length, torch.tensor([statement.prompt], dtype=torch.long)
    state = np.array([claims.start])
    stack: list[tuple[Any, ...]] = [
        (
            prompt,
            network.run(prompt)[1] if cached and statement.prompt else None,
            state,
            *claims.live[claims.delta[state]].nonzero(),
        )
    ]
    while stack and statement.length:
        tokens, past, state, row, symbol = stack.pop()  # the words `tokens[row]`, each followed by its `symbol`
        size = max(BATCH_FLOATS // (network.floats_per_token * (tokens.shape[1] + 1)), 1)
        if len(row) > size:
            stack.append((tokens, past, state, row[size:], symbol[size:]))
        if not len(row := row[:size]):
            continue
        tokens, state = (
            torch.cat([tokens[row], symbols[symbol[:size], None]], 1),
            claims.delta[state[row], symbol[:size]],
        )
        if cached:
            x, past = network.run(tokens[:, -1:], past and past.map(lambda held, row=row: held[row]))
        else:
            x = network.run(torch.cat([tokens, torch.tensor([statement.suffix] * len(row), dtype=torch.long)], 1))[0]
        length = tokens.shape[1] - len(statement.prompt)
        least[length - 1] = float(
            np.minimum(least[length - 1], claims.margins(network.unembed(x[:, -1]), state).min().item())
        )
        if length < statement.length:
            stack.append((tokens, past, state, *claims.live[claims.delta[state]].nonzero()))
    return least
