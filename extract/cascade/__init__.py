"""The cascade: exact extraction of an automaton from a transformer, by merging equal key-value caches head by head.

It finds the model's answer for every word up to a length without running the words one by one. Each attention head is
treated as a finite transducer that reads the output of the one before. `engine` is the entry point, and `passes` has
the main loop.
"""
