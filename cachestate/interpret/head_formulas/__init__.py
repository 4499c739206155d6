"""Find a formula for each attention head's output, and describe each automaton state by the formulas' values.

`analysis` is the entry point, and `terms` defines the formula language. Formulas are derived exactly (`exact`) if the
automaton could be extracted by merging prefixes with equal key-value caches. Otherwise they are fitted (`trained`).
Either way they are tested by resample ablation (`intervention`). docs/explain.md describes the method.
"""
