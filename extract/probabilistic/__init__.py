"""Fitting probabilistic and weighted automata to a language model, by PDFA learning and by spectral learning."""
