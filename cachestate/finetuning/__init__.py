"""Fine-tunes a model towards an automaton, so that its agreement can be proved by bounds."""
