"""The interpretability analyses behind `cachestate explain`, and the HTML page that shows them.

They ask where and how a model keeps the state of its extracted automaton. `findings` runs activation patching
(`cache_swap`, `activation_patching`), the search for a formula for what each attention head computes from the input
(`head_formulas`) and the probes (`probes`). `beliefs` probes for the belief state of a weighted automaton.
"""
