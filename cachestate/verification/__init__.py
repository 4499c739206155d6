"""Verification of a model against a specification, by exhaustive test, sampling, search and proof."""
