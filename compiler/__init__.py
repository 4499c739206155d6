"""Automata to RASP, RASP's causal meaning, and RASP through Tracr to weights. All use of tracr is here."""
