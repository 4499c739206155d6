"""Backends compute a model's logits on words: in float64, in SIMD float32, or by calling the user's function."""
