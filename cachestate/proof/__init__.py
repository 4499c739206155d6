"""Proofs that a transformer agrees with an automaton on all words up to a length, and certificates that record them.

The main method, a *proof by bounds*, is abstract interpretation (`domains`) inside branch and bound. The `prover`
searches for splits that make the bounds tight enough, and the `checker` recomputes the bounds from a certificate
without trusting the prover. It also checks certificates that rest on running every word, or on merging equal key-value
caches.
"""
