"""Moore machines and their algebra. Imports nothing else of ours, and no torch."""
