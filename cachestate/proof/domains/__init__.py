"""Abstract domains for a transformer: sets of vectors, with operations whose result contains every true result.

Both the search for a proof and the check of a saved proof use these bounds. Each operation states the inequality that
it rests on, and is tested for containing true results. A set that cannot be bounded gets infinite bounds, and never
becomes empty.
"""
