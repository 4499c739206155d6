"""Compiling automata and RASP programs to transformer weights, with Tracr. All use of `tracr` is in this package.

`strategies` writes an automaton as a RASP program, and `program` flattens that into variables. Their possible values
are found by symbolic evaluation or by `inference`. Then `parts` chooses heads and neurons, `craft` builds them, and
`assembly` arranges them in blocks. `plan` is the entry point.
"""
