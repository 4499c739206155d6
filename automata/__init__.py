"""Moore machines, weighted automata, their algorithms and their file formats. This package does not import torch."""
