"""Who scales the cotangents of the backward pass at hand, and a warning for when nobody does.

Scaling a cotangent by a power of two, so that it fits fp16.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mpjax._src.compat import jax_internals
from mpjax._src.ir.define import to
from mpjax._src.ir.primitives import computed_as
from mpjax._src.util.context import TraceContext
from mpjax._src.util.dtypes import FLOAT32, widen

EXPONENT_BIAS, MANTISSA_BITS = 127, 23  # of fp32


def power_of_two(exponent: Array) -> Array:
    """Exact, as `exp2` is not. Beyond the range of fp32 it is zero or infinite."""
    biased = lax.clamp(jnp.int32(0), exponent + EXPONENT_BIAS, jnp.int32(2 * EXPONENT_BIAS + 1))
    return lax.bitcast_convert_type(biased << MANTISSA_BITS, FLOAT32)


def exponent_of(size: Array) -> Array:
    """Of an fp32 magnitude. `jnp.frexp` gives the same, but loses the mesh of its sharding."""
    biased = lax.bitcast_convert_type(size, jnp.int32) >> MANTISSA_BITS
    return jnp.where((size > 0) & jnp.isfinite(size), biased - EXPONENT_BIAS + 1, 0)


class Scaler(enum.Enum):
    """Who sees to the backward pass that is being traced."""

    NONE = enum.auto()  # plain `jax.grad`, or no backward pass: each matmul scales for itself
    MATMULS = enum.auto()  # they still do, but the model's own fp16 values have been seen to
    LOSS = enum.auto()  # `mpjax.grad` has scaled the loss, so no matmul need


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


_LARGEST_EXPONENT = 15  # fp16 ends just below 2**16


def magnitudes(value: Array) -> Array:
    """Zero where it is not finite, so that one bad element leaves the others their scale."""
    return jnp.where(jnp.isfinite(value), abs(value), 0)


def largest(value: Array, first: Sequence[int] = (-1,)) -> Array:
    """The largest magnitude, in fp32. It leaves out what is not finite along the `first` axes.

    XLA reduces along those in the kernel that makes the value, as it would not for the whole array.
    """
    sizes = abs(jax_internals.with_sums_done(value)).max(first if value.ndim > 1 else (), initial=0)
    return to(magnitudes(sizes).max(initial=0), FLOAT32)


class Bounds(NamedTuple):
    """How large the gradients of one matmul can be. They share them, and so one scaled cotangent.

    Attributes:
      axes: of the cotangent, to reduce first. `None` if there are no bounds.
      terms: for each operand whose gradient is rounded to fp16, its side and the number of terms in
        an element of that gradient.
      are_sums: whether a term is the cotangent's whole sum along the axes, and not one element.
    """

    axes: tuple[int, ...] | None = None
    terms: tuple[tuple[int, int], ...] = ()
    are_sums: bool = False

    def largest(self, cotangent: Array, factors: Sequence[Array]) -> Array:
        """Of the cotangent and of those gradients, in which it meets the `factors`."""
        sums = abs(cotangent).sum(self.axes) if self.are_sums else None
        term = largest(cotangent, self.axes or ()) if sums is None else largest(sums)
        return term * self._gain(factors)

    def lift(self, factors: Sequence[Array]) -> Array:
        """The exponent by which the first factor can grow within the room that the others take."""
        share = self.terms[0][1] * largest(factors[0]) / self._gain(factors)
        return jnp.maximum(-exponent_of(share), 0)

    def _gain(self, factors: Sequence[Array]) -> Array:
        gains = (count * largest(x) for (_, count), x in zip(self.terms, factors, strict=True))
        return functools.reduce(jnp.maximum, gains, jnp.float32(1))


def exponent_for(size: Array) -> Array:
    """The largest with which that size still fits. fp32 has both its power and the inverse."""
    size = jnp.minimum(size, jnp.finfo(FLOAT32).max)
    return jnp.minimum(_LARGEST_EXPONENT - exponent_of(size), 126)


def in_each_lane(
    fn: Callable[..., Sequence[Array]], args: Sequence[Array], place: int, dim: int
) -> list[Array]:
    """`fn(*args)` in a batching rule, where the lanes of `vmap` would share a scale.

    It is linear in the cotangent at `place`, whose lanes lie along `dim`. The results' come first.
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
