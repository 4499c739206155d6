"""Layered DAGs: acyclic transducers with one layer for each position, which store a function of all short words."""
