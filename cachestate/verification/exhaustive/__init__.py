"""The exhaustive test: compares a model with an automaton on all words up to a length, in constant memory."""
