"""Rows whose weights do not depend on their scores, because a mask covers them whole.

Where the mask replaced the scores, the query becomes zero. But where it was added, autodiff still
passes a gradient through the scores that the sum has lost, and so must we: a loss may read a padded
position. The primitives are told of those rows.
"""

import jax.numpy as jnp
from jax import Array

from mpjax._engine.primitives.attention import rules
from mpjax._engine.primitives.attention.unfused import Attention


def attend(
    attention: Attention, sees: Array, loses: Array | None, query: Array, *others: Array
) -> Array:
    """`sees` and `loses` say for each query whether its scores count, or are lost in a sum."""
    if loses is None:
        return rules.bind(attention, jnp.where(sees, query, 0), *others)
    key, value, mask = others
    lost = jnp.broadcast_to(loses, (*query.shape[:-1], 1))
    return rules.bind(attention, jnp.where(sees | loses, query, 0), key, value, mask, lost)
