"""Worlds: state machines, such as games, that are given by their rules and may have far too many states to list."""
