"""How a model is read: how words become tokens, how logits become answers, and which word lengths are examined."""
