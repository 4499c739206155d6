"""Find a formula for what each attention head reads from the cache, and a rule over those for each automaton state.

`analysis` is the entry point, and `terms` defines the formula language. Formulas are derived exactly where the model's
caches fall into exact classes (`exact`). Otherwise they are fitted (`trained`). Either way they are tested by resample
ablation (`intervention`). docs/explain.md describes the method.
"""
