"""Models: transformers with known weights, black boxes that can only be called, checkpoint loading and training."""
