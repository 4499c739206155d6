"""Proofs over all words: sets of vectors, provers, certificates, and the checker."""
