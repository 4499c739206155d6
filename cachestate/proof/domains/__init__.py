"""Abstract domains for a transformer: sets of vectors, with operations whose result contains every true result.

The prover searches with these bounds, and the checker relies on them. Each operation states the inequality that it
rests on, and has a containment test. A set that cannot be bounded gets infinite bounds, and never becomes empty.
"""
