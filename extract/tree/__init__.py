"""The tree: any model, by trying every word up to the length that the budget allows."""
