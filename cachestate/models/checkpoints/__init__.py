"""Loading other libraries' checkpoints and live modules, and converting them into a `Transformer`."""
