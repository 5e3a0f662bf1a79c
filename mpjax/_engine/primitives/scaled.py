"""Tensors in fewer bits than half, with scales that are taken from the tensor itself.

A scale is a power of two. So scaling rounds nothing, and a tensor's elements round alike however
it is batched or sharded, except for those that underflow.
"""

import functools
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from mpjax._dtypes import FLOAT32, DType
from mpjax._engine.primitives.define import batch_in_front, define, refusal, to

_BIAS, _MANTISSA_BITS = 127, 23  # of fp32
OF_ZEROS = -_BIAS  # the exponent of a row of zeros, and of no other

Axes: TypeAlias = tuple[int, ...]


class Scaled(NamedTuple):
    """Stands for `values * 2**exponent`."""

    values: Array
    exponent: Array  # of the same rank. It has the size 1 wherever elements share a scale


def power_of_two(exponent: Array) -> Array:
    """Exact, as `exp2` is not. Beyond the range of fp32 it is zero or infinite."""
    biased = lax.clamp(jnp.int32(0), exponent + _BIAS, jnp.int32(2 * _BIAS + 1))
    return lax.bitcast_convert_type(biased << _MANTISSA_BITS, FLOAT32)


def exponent_of(size: Array) -> Array:
    """Of an fp32 magnitude. `jnp.frexp` gives the same, but loses the mesh of its sharding."""
    biased = lax.bitcast_convert_type(size, jnp.int32) >> _MANTISSA_BITS
    return jnp.where((size > 0) & jnp.isfinite(size), biased - _BIAS + 1, 0)


class Encoding(NamedTuple):
    dtype: DType
    largest: float  # of its values that are used

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def quantize(self, x: Array, axes: Axes) -> Scaled:
        """With one scale for each index along these axes. It has no derivative."""
        x = to(lax.stop_gradient(x), FLOAT32)
        others = [axis for axis in range(x.ndim) if axis not in axes]
        largest = jnp.where(jnp.isfinite(x), jnp.abs(x), 0).max(others, keepdims=True, initial=0)
        # The least exponent at which it fits: the quotient's own, rounded up.
        bits = lax.bitcast_convert_type(largest / self.largest, jnp.int32)
        exponent = jnp.maximum((bits + (2**_MANTISSA_BITS - 1)) >> _MANTISSA_BITS, 1) - _BIAS
        exponent = jnp.where(largest > 0, exponent, OF_ZEROS)
        return Scaled(self.values(x, exponent), exponent)

    def values(self, x: Array, exponent: Array) -> Array:
        x = to(lax.stop_gradient(x), FLOAT32) * power_of_two(-exponent)
        # The difference makes a NaN of an inf, which a device might saturate. A mask costs more.
        return to(x + (x - x), self.dtype)


class Quantizer(NamedTuple):
    """How one tensor is quantised."""

    encoding: Encoding
    axes: Axes

    def __call__(self, x: Array) -> Scaled:
        return self.encoding.quantize(x, self.axes)

    def rounded(self, x: Array) -> Array:
        return dequantize(*self(x))


def rescaled(product: Array, exponent: Array) -> Array:
    """In two steps, since the whole factor leaves the range of fp32 long before the result does."""
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        product *= to(power_of_two(part), product.dtype)
    return product


def dequantize(values: Array, exponent: Array, dtype: DType = FLOAT32) -> Array:
    return to(to(values, FLOAT32) * power_of_two(exponent), dtype)


# For a kernel that is stored quantised. Its matmul takes the operands in place of the result.
dequantize_p = define(
    "dequantize",
    lambda _, values, exponent, dtype: dequantize(values, exponent, dtype),
    lambda values, _, dtype: values.update(dtype=dtype),
)
batch_in_front(dequantize_p)
ad.primitive_jvps[dequantize_p] = ad.primitive_transposes[dequantize_p] = refusal(
    "A kernel that for_inference has quantised has no derivative. Differentiate with respect "
    "to the inputs alone, or differentiate the original model."
)
