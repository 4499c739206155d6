"""Proofs for words of any length, for models whose positions have no end."""
