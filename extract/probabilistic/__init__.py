"""A language model as a process: machines that are fitted to its futures, and their distance from it."""
