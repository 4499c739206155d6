"""The pipeline behind every command: load a model, learn its machine, verify it, and word the result."""
