"""Tensors in fp8, each with a scale that is taken from the tensor itself.

A scale is a power of two. So scaling rounds nothing, and a tensor's elements round alike however
it is batched or sharded, except for those that underflow.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from mpjax._dtypes import E4M3, E5M2, FLOAT32, DType
from mpjax._engine.primitives.define import batch_in_front, define, refusal, to

_BIAS, _MANTISSA_BITS = 127, 23  # of fp32
# e4m3 goes on to 448. But `jax.checkpoint` rounds what it saves to IEEE's range for those bits.
_LARGEST = {E4M3: 240.0, E5M2: 57344.0}


class Scaled(NamedTuple):
    """Stands for `values * 2**exponent`."""

    values: Array
    exponent: Array  # of the same rank. Only an axis that `vmap` added is longer than 1


def power_of_two(exponent: Array) -> Array:
    """Exact, as `exp2` is not. Beyond the range of fp32 it is zero or infinite."""
    biased = lax.clamp(jnp.int32(0), exponent + _BIAS, jnp.int32(2 * _BIAS + 1))
    return lax.bitcast_convert_type(biased << _MANTISSA_BITS, FLOAT32)


@functools.partial(jax.jit, static_argnames=("dtype", "kept"))
def quantize(x: Array, dtype: DType, kept: tuple[int, ...] = ()) -> Scaled:
    """With one scale for each index along the `kept` axes. It has no derivative."""
    x = to(lax.stop_gradient(x), FLOAT32)
    axes = [axis for axis in range(x.ndim) if axis not in kept]
    largest = jnp.where(jnp.isfinite(x), jnp.abs(x), 0).max(axes, keepdims=True, initial=0)
    # The least exponent at which it fits: the quotient's own, rounded up.
    bits = lax.bitcast_convert_type(largest / _LARGEST[dtype], jnp.int32)
    exponent = jnp.maximum((bits + (2**_MANTISSA_BITS - 1)) >> _MANTISSA_BITS, 1) - _BIAS
    x *= power_of_two(-exponent)
    # The difference makes a NaN of an inf, which a device might saturate. XLA would store a mask.
    return Scaled(to(x + (x - x), dtype), exponent)


def dequantize(values: Array, exponent: Array, dtype: DType = FLOAT32) -> Array:
    return to(to(values, FLOAT32) * power_of_two(exponent), dtype)


def rounded(x: Array, dtype: DType) -> Array:
    return dequantize(*quantize(x, dtype))


# For a kernel that is stored in fp8. A matmul in fp8 takes the operands in place of the result.
dequantize_p = define(
    "dequantize",
    lambda _, values, exponent, dtype: dequantize(values, exponent, dtype),
    lambda values, _, dtype: values.update(dtype=dtype),
)
batch_in_front(dequantize_p)
ad.primitive_jvps[dequantize_p] = ad.primitive_transposes[dequantize_p] = refusal(
    "A kernel that for_inference has stored in fp8 has no derivative. Differentiate with respect "
    "to the inputs alone, or differentiate the original model."
)
