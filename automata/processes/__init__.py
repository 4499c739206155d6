"""Machines that give the probabilities of the next symbol: automata with emissions, and weighted automata."""
