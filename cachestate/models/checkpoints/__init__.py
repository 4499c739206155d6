"""Loading other libraries' checkpoints and `nn.Module`s, and converting them into cachestate's own `Transformer`."""
