"""The cascade: exact extraction that merges equal key-value caches, head by head.

It finds a transformer's label for every word up to a length without running the words one by one. Each attention head
is treated as a finite transducer that reads the output of the one before. `engine` is the entry point, and `passes` has
the main loop.
"""
