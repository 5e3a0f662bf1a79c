"""Random bits for stochastic rounding.

They are a hash of a counter in the optimizer's state and of an element's place. So all replicas
round alike, a resumed run repeats itself, and no PRNG key has to be stored or passed.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mpjax._src.optim.elementwise import elementwise
from mpjax._src.util.dtypes import FLOAT32

Shape: TypeAlias = tuple[int, ...]

GOLDEN = np.uint32(0x9E3779B9)  # 2**32 over the golden ratio
_MULTIPLIER = np.uint32(0x45D9F3B)


def hashed(x: Array) -> Array:
    """Mixes the bits of a uint32."""
    for _ in range(2):
        x = (x ^ (x >> 16)) * _MULTIPLIER
    return x ^ (x >> 16)


def places(shape: Shape) -> list[Array]:
    """Each element's index along each axis.

    Pass these to `elementwise`, and call `at` inside. An array of flat indices would be
    shared by all arrays of one shape, whose kernels XLA would then merge and compile anew.
    """
    return [lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in range(len(shape))]


def at(place: Sequence[Array], shape: Shape, seed: Array | int = 0) -> Array:
    """Random bits for the element at a place. The high bits are the best."""
    strides = (math.prod(shape[axis + 1 :]) * int(GOLDEN) % 2**32 for axis in range(len(shape)))
    x = sum(map(operator.mul, place, map(np.uint32, strides)), jnp.uint32(seed))
    return (x ^ x >> 16) * _MULTIPLIER


def seeds(step: Array, stream: int) -> Iterator[Array]:
    """Yields a new seed for each array. Each wrapper that rounds has its own `stream`."""
    seed = hashed(jnp.asarray(step, jnp.uint32) * GOLDEN + stream)
    while True:
        # The barrier keeps the seed out of the array's kernel, which all like arrays then share.
        yield (seed := lax.optimization_barrier(elementwise(hashed, jnp.uint32, ~seed)))


def rounded_at_random(new: Array, old: Array, seed: Array) -> Array:
    """Rounds fp32 values to one of their two bf16 neighbours without bias, but keeps them fp32.

    The `old` values also seed the noise. Under `shard_map` they tell the shards apart, whose
    elements have the same places. Shards or `vmap` elements that also have the same value at a
    place share their noise.
    """
    return elementwise(
        _round, FLOAT32, new, old.astype(FLOAT32), seed, *places(new.shape), shape=new.shape
    )


def _round(new: Array, old: Array, seed: Array, *place: Array, shape: Shape) -> Array:
    noise = hashed(at(place, shape, seed) + old.view(jnp.uint32)) >> 16
    bits = (new.view(jnp.uint32) + noise) >> 16 << 16
    return jnp.where(jnp.isfinite(new), bits.view(FLOAT32), new)
