"""A jax function that tracks parity as an angle. Each 1 adds slightly more than pi, so it fails on long words.

cachestate reads the names `model`, `vocab`, `outputs` and `positions` from the file:

    ./run cachestate extract examples/models/jax_counter.py --expect zoo:parity
"""

import jax
import jax.numpy as jnp

vocab, outputs, positions = ["0", "1", "<bos>"], ["reject", "accept"], 65
TURNS = jnp.array([0.0, 1.02 * jnp.pi, 0.0])  # [token] the angle that each token adds


@jax.jit
def model(ids: jax.Array) -> jax.Array:
    """Map token ids [batch, position] to one logit for each position, whose sign is the label."""
    return jnp.cos(jnp.cumsum(TURNS[ids], axis=1))
