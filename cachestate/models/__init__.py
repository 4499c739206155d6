"""The model: its weights, one forward pass, the key-value cache, and checkpoints."""
