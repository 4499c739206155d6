"""Utilities that the other packages share. Nothing here depends on automata or transformers."""
