"""Proofs for words of any length, for models without learned position embeddings, which would limit the length."""
