"""Fine-tunes a model to agree with an automaton, so that the agreement can be proved by bounding the logits."""
