"""Computes logits where one symbol may take several tokens, or where `transformers` runs the language model itself."""
