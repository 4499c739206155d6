"""Sets of vectors that a block's operations can be applied to, so that the result holds every true result.

The prover searches with these bounds, and the checker relies on them. Each operation states the inequality that it
rests on, and has a containment test. A set that cannot be bounded has infinite bounds; none is ever made empty.
"""
