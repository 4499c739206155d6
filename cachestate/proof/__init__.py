"""Proofs that a transformer agrees with an automaton on all words up to a length, and certificates that record them.

The method is abstract interpretation (`domains`) inside branch and bound. The `prover` searches for splits that make
the bounds tight enough, and the `checker` recomputes the bounds from a certificate without trusting the prover.
"""
