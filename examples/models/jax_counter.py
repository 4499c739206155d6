"""A jax function that keeps parity as a turning vector. Each turn is a little too large, so in the end it fails.

./run cachestate extract examples/models/jax_counter.py --expect zoo:parity
"""

import jax
import jax.numpy as jnp

vocab, outputs, positions = ["0", "1", "<bos>"], ["reject", "accept"], 65
TURNS = jnp.array([0.0, 1.02 * jnp.pi, 0.0])  # [token]


@jax.jit
def model(ids: jax.Array) -> jax.Array:
    """[batch, position] to one logit for each position, whose sign is the label."""
    return jnp.cos(jnp.cumsum(TURNS[ids], axis=1))
