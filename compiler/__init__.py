"""Compiling automata and RASP programs to transformer weights, with Tracr. All use of `tracr` is in this package.

`strategies` writes an automaton as a RASP program, and `program` flattens that into a list of variables, the results of
its operations. Their possible values are found exactly by `semantics`, or over-approximated by `inference`. Then
`parts` chooses heads and neurons, `craft` builds them, and `assembly` arranges them in blocks. `plan` is the entry
point. `tracr_model` imports a model that Tracr's own compiler built.

RASP (Weiss et al. 2021) is a language for transformer computations, and Tracr (Lindner et al. 2023) is its compiler.
"""
