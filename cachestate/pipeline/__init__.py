"""The pipeline behind every command: load a model, learn its automaton, verify it, and state the result."""
