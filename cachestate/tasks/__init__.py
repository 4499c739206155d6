"""The task: how words become tokens, how logits become labels, and which lengths a claim is about."""
