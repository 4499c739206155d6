"""From weights to an automaton. Nothing here sees how a model was made."""
