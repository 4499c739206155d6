"""Learning an automaton from a model's weights or outputs. Nothing here knows how the model was made."""
