"""Where a model keeps its state: summaries as formulas, cache swaps, probes, and the page."""
