"""An fp32 weight as a half parameter and a remainder, with nothing lost. It is a stored format."""

import jax.numpy as jnp
from jax import Array, lax

from mpjax._dtypes import BFLOAT16, FLOAT16, FLOAT32, DType

# By the dtype of the parameter. fp16 lacks fp32's range as well as its digits.
DTYPES = {BFLOAT16: jnp.dtype(jnp.int16), FLOAT16: FLOAT32}
_SMALLEST_FLOAT16 = jnp.finfo(FLOAT16).smallest_subnormal.item()


def half_of(remainder: Array) -> DType:
    return next(half for half, dtype in DTYPES.items() if dtype == remainder.dtype)


def split(weight: Array, half: DType) -> tuple[Array, Array]:
    """The parameter, still in fp32, and the remainder.

    No cast does the rounding, since XLA may leave out one that is widened again.
    """
    if half == FLOAT16:
        subnormal = jnp.round(weight / _SMALLEST_FLOAT16) * _SMALLEST_FLOAT16
        is_normal = abs(weight) >= jnp.finfo(FLOAT16).tiny.item()
        rounded = jnp.where(is_normal, lax.reduce_precision(weight, 5, 10), subnormal)
        return rounded, jnp.where(jnp.isfinite(rounded), weight - rounded, 0)
    # A tie goes away from zero. If both ties went to an even number, it would have 65,537 weights.
    bits, is_finite = weight.view(jnp.int32), jnp.isfinite(weight)
    nearest = (bits + 0x8000) & ~0xFFFF
    remainder = jnp.where(is_finite, bits - nearest, 0).astype(jnp.int16)
    return jnp.where(is_finite, nearest.view(FLOAT32), weight), remainder


def join(parameter: Array, remainder: Array) -> Array:
    """A bf16 parameter that is zero or not finite was set so, and its old remainder is void."""
    wide = jnp.asarray(parameter).astype(FLOAT32)
    if remainder.dtype == FLOAT32:
        return wide + remainder  # where a zero may be a weight that has underflowed
    weight = (wide.view(jnp.int32) + remainder.astype(jnp.int32)).view(FLOAT32)
    return jnp.where((wide != 0) & jnp.isfinite(wide), weight, wide)
