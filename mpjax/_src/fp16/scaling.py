"""Scaling a cotangent by a power of two so that it fits fp16, and saying who has done so."""

import enum
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from mpjax._src.compat import jax_internals
from mpjax._src.ir.define import to
from mpjax._src.ir.primitives import computed_as
from mpjax._src.util.context import TraceContext
from mpjax._src.util.dtypes import FLOAT32, widen

EXPONENT_BIAS, MANTISSA_BITS = 127, 23  # of fp32

_LARGEST_EXPONENT = 15  # fp16 ends just below 2**16


def power_of_two(exponent: Array) -> Array:
    """`2**exponent` in fp32. It is exact, as `exp2` is not, and zero or inf beyond the range."""
    biased = lax.clamp(jnp.int32(0), exponent + EXPONENT_BIAS, jnp.int32(2 * EXPONENT_BIAS + 1))
    return lax.bitcast_convert_type(biased << MANTISSA_BITS, FLOAT32)


def exponent_of(size: Array) -> Array:
    """The exponent of an fp32 magnitude, as from `jnp.frexp`, which would lose its mesh."""
    biased = lax.bitcast_convert_type(size, jnp.int32) >> MANTISSA_BITS
    return jnp.where((size > 0) & jnp.isfinite(size), biased - EXPONENT_BIAS + 1, 0)


class Scaler(enum.Enum):
    """Who scales the cotangents of the backward pass that is being traced."""

    NONE = enum.auto()  # plain `jax.grad`, or no backward pass: each matmul scales for itself
    MATMULS = enum.auto()  # as `NONE`, but no warning of unscaled values is due
    LOSS = enum.auto()  # `mpjax.grad` has scaled the loss, so matmuls add no scale


scaler = TraceContext(Scaler.NONE)


class LossScale(enum.Enum):
    """Whether a loss scale has made the operand of a derivative fit fp16. Only `APPLIED` is true.

    A loss scale says nothing of the size of any derivative but the first of that loss.
    """

    ABSENT = enum.auto()
    POSSIBLE = enum.auto()  # for a tangent: it depends on who transposes it
    APPLIED = enum.auto()

    def __bool__(self) -> bool:
        return self is LossScale.APPLIED

    @classmethod
    def for_tangent(cls) -> "LossScale":
        return cls.POSSIBLE if scaler.value is Scaler.NONE else cls.ABSENT

    def for_cotangent(self) -> "LossScale":
        is_applied = self is LossScale.POSSIBLE and scaler.value is Scaler.LOSS
        return LossScale.APPLIED if is_applied else LossScale.ABSENT


def magnitudes(value: Array) -> Array:
    """Absolute values, with zero for a NaN or inf, which then leaves the others their scale."""
    return jnp.where(jnp.isfinite(value), abs(value), 0)


def largest(value: Array, first: Sequence[int] = (-1,)) -> Array:
    """The largest magnitude, in fp32. It leaves out what is not finite along the `first` axes.

    XLA reduces along those in the kernel that makes the value, as it would not for the whole array.
    """
    sizes = abs(jax_internals.with_sums_done(value)).max(first if value.ndim > 1 else (), initial=0)
    return to(magnitudes(sizes).max(initial=0), FLOAT32)


def exponent_for(size: Array) -> Array:
    """The largest exponent by which a value of this size can be scaled and still fit fp16.

    fp32 can hold both that power of two and its inverse.
    """
    size = jnp.minimum(size, jnp.finfo(FLOAT32).max)
    return jnp.minimum(_LARGEST_EXPONENT - exponent_of(size), 126)


def in_each_lane(
    fn: Callable[..., Sequence[Array]], args: Sequence[Array], place: int, dim: int
) -> list[Array]:
    """Calls `fn(*args)` in a batching rule, with a scale of its own for each lane of the `vmap`.

    `fn` must be linear in the cotangent `args[place]`, whose lanes lie along `dim`. The lanes of
    the results come first.
    """

    def evened_out(*args: Array) -> list[Array]:
        exponents = jax.vmap(lambda x: exponent_for(largest(x)), dim)(args[place])
        cotangent = jax.vmap(times, (dim, 0), dim)(args[place], exponents)
        results = fn(*args[:place], cotangent, *args[place + 1 :])
        return [jax.vmap(times)(x, -exponents) for x in results]

    return computed_as(evened_out, fn(*args), *args)


def times(value: Array, exponent: Array) -> Array:
    """`value * 2**exponent`, in its own dtype."""
    wide = widen(value)
    factor = jax_internals.reduced_for(to(power_of_two(exponent), wide.dtype), wide)
    return to(wide * factor, value.dtype)
