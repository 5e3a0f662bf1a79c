"""Quantising tensors to fp8, with scales that are taken from the tensor itself.

A scale is a power of two. So scaling rounds nothing, and a tensor's elements round alike however it
is batched or sharded, except for those that underflow.
"""

import functools
import re
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from mpjax._src.fp16.scaling import EXPONENT_BIAS, MANTISSA_BITS, power_of_two
from mpjax._src.ir import equations
from mpjax._src.ir.define import batch_in_front, define, refusal, to
from mpjax._src.ir.dots import free_axes, result_axes
from mpjax._src.util.devices import Device
from mpjax._src.util.dtypes import FLOAT32, DType

ZERO_EXPONENT = -EXPONENT_BIAS  # the exponent of a row of zeros, and of no other

Axes: TypeAlias = tuple[int, ...]

TILE = 16  # cuBLASLt takes multiples of it, and XLA would copy anything else to pad it
# The least harmonic mean of a weight's two sizes. The gain grows with their product, and the
# traffic of quantising with their sum.
LEAST_WIDTH = 1600


class Scaled(NamedTuple):
    """A quantised tensor, which stands for `values * 2**exponent`."""

    values: Array
    exponent: Array  # of the same rank. It has the size 1 wherever elements share a scale


class Encoding(NamedTuple):
    """An fp8 dtype, and how much of its range is used."""

    dtype: DType
    largest: float  # of its values that are used

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def quantize(self, x: Array, axes: Axes) -> Scaled:
        """Quantises with one scale for each index along these axes. It has no derivative."""
        x = to(lax.stop_gradient(x), FLOAT32)
        others = [axis for axis in range(x.ndim) if axis not in axes]
        largest = jnp.where(jnp.isfinite(x), jnp.abs(x), 0).max(others, keepdims=True, initial=0)
        # The least exponent at which it fits: the quotient's own, rounded up.
        bits = lax.bitcast_convert_type(largest / self.largest, jnp.int32)
        exponent = jnp.maximum((bits + (2**MANTISSA_BITS - 1)) >> MANTISSA_BITS, 1) - EXPONENT_BIAS
        exponent = jnp.where(largest > 0, exponent, ZERO_EXPONENT)
        return Scaled(self.values(x, exponent), exponent)

    def values(self, x: Array, exponent: Array) -> Array:
        """`x / 2**exponent`, in fp8."""
        x = to(lax.stop_gradient(x), FLOAT32) * power_of_two(-exponent)
        # The difference makes a NaN of an inf, which a device might saturate. A mask costs more.
        return to(x + (x - x), self.dtype)


class Quantizer(NamedTuple):
    """How one tensor is quantised: its encoding, and the axes along which its scales differ."""

    encoding: Encoding
    axes: Axes

    def __call__(self, x: Array) -> Scaled:
        return self.encoding.quantize(x, self.axes)

    def rounded(self, x: Array) -> Array:
        """`x` with fp8's rounding error, in fp32."""
        return dequantize(*self(x))


def rescaled(product: Array, exponent: Array) -> Array:
    """`product * 2**exponent`, in two steps, as the whole factor may not fit fp32."""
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

# e4m3 goes on to 448. But `jax.checkpoint` rounds what it saves to IEEE's range for those bits.
OPERANDS = Encoding(jnp.dtype(jnp.float8_e4m3fn), 240.0)
COTANGENTS = Encoding(jnp.dtype(jnp.float8_e5m2), 57344.0)


def has_units(device: Device) -> bool:
    """Whether a device multiplies our two fp8 dtypes natively. Most AMD GPUs have only variants."""
    if device.platform == "tpu":
        return not re.match("TPU v[2-6]", device.kind)
    return device.platform == "cuda" and device.compute_capability >= 8.9


def operand_quantizer(eqn: JaxprEqn, side: int, *, is_weight: bool) -> Quantizer:
    """The quantizer for a matmul's operand.

    An input has a scale for each token, and a weight one for each matrix of a stack. Of the axes
    that a weight gives to the result, the longest is taken for the features.
    """
    dimensions, shape = eqn.params["dimension_numbers"], equations.shape(eqn.invars[side])
    free = free_axes(dimensions, side, len(shape))
    if is_weight and free:
        free.remove(max(reversed(free), key=shape.__getitem__))
    axes = *dimensions[1][side], *free
    return Quantizer(OPERANDS, tuple(sorted(axes)))


def cotangent_quantizer(eqn: JaxprEqn, weight: int) -> Quantizer:
    """The quantizer for a matmul's cotangent. It has a scale wherever an operand has one."""
    places = result_axes(eqn.params["dimension_numbers"], *map(equations.rank, eqn.invars))
    owns = (operand_quantizer(eqn, side, is_weight=side == weight).axes for side in (0, 1))
    axes = {places[side][n] for side, own in enumerate(owns) for n in own}
    return Quantizer(COTANGENTS, tuple(sorted(axes)))
