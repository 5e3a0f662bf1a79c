"""Both kernels take one dimension for the examples, and one for the heads."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array


def flattened(x: Array, batch_rank: int) -> Array:
    """A query, key or value as (examples, length, heads, features)."""
    return x.reshape(math.prod(x.shape[:batch_rank]), x.shape[batch_rank], -1, x.shape[-1])


def flattened_mask(mask: Array, query_shape: Sequence[int], *, per_head: bool = False) -> Array:
    """As (examples or 1, heads or 1, queries or 1, keys or 1)."""
    *batch, _, heads, group, _ = query_shape
    batch = batch if math.prod(mask.shape[:-4]) > 1 else [1] * len(batch)
    heads, group = (heads, group) if per_head or math.prod(mask.shape[-4:-2]) > 1 else (1, 1)
    mask = jnp.broadcast_to(mask, (*batch, heads, group, *mask.shape[-2:]))
    return mask.reshape(math.prod(batch), heads * group, *mask.shape[-2:])
