"""Proofs from the weights, and the search for words that break an automaton."""
