"""Random bits for stochastic rounding.

They are a hash of a counter in the optimizer's state and of an element's place. So all replicas
round alike, a resumed run repeats itself, and no PRNG key has to be stored or passed.
"""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mpjax._src.optim.elementwise import elementwise
from mpjax._src.util.dtypes import FLOAT32, PyTree

GOLDEN = np.uint32(0x9E3779B9)  # 2**32 over the golden ratio


def hashed(x: Array) -> Array:
    """Mixes the bits of a uint32."""
    for _ in range(2):
        x = (x ^ (x >> 16)) * jnp.uint32(0x45D9F3B)
    return x ^ (x >> 16)


def indices(shape: tuple[int, ...]) -> Array:
    """Each element's place in the flattened array, modulo 2**32."""
    index = jnp.zeros(shape, jnp.uint32)
    for axis in range(len(shape)):
        stride = np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        index += lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
    return index


def seeds(step: Array, tree: PyTree, stream: int) -> Iterator[Array]:
    """Yields a seed for each leaf of a tree. Each user of one step has its own `stream`."""
    places = jnp.arange(len(jax.tree.leaves(tree)), dtype=jnp.uint32)
    both = hashed(hashed(jnp.asarray(step, jnp.uint32) * GOLDEN + stream) + places)
    # Without the barrier each array's kernel would hold its own place, and be compiled separately.
    return iter(lax.optimization_barrier(jnp.unstack(both)))


def rounded_at_random(new: Array, old: Array, seed: Array) -> Array:
    """Rounds fp32 values to one of their two bf16 neighbours without bias, but keeps them fp32.

    The `old` values also seed the noise. Under `shard_map` they tell the shards apart, whose
    elements have the same places.
    """
    return elementwise(_round, new, old.astype(FLOAT32), indices(new.shape), seed)


def _round(new: Array, old: Array, index: Array, seed: Array) -> Array:
    noise = hashed((index ^ seed) + (old.view(jnp.uint32) >> 16) * GOLDEN) >> 16
    bits = (new.view(jnp.uint32) + noise) >> 16 << 16
    return jnp.where(jnp.isfinite(new), bits.view(FLOAT32), new)
