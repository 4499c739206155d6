"""Proofs that a model agrees with an automaton on words of any length. It must have no learned position embeddings."""
