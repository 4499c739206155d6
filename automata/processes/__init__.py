"""Stochastic processes over symbols: probabilistic deterministic automata (PDFAs) and weighted automata."""
