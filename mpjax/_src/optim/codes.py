"""The 8-bit format of optimizer moments. Checkpoints hold it, so no bit of it may change.

Neighbouring elements form a group, which shares a 16-bit scale. The array of scales has the same
shape as the array of codes, except along one axis. That axis is cut into equal blocks, as many as
the greatest common divisor of the two lengths, and each block is cut into groups. So any sharding
that fits both arrays keeps every group on one device, and each device can work out its groups from
the shapes of its own shards.

A code is an 8-bit float whose range and precision are set by its group's scale, which holds a
`base` and a `depth`. The magnitudes that a code can take, its "levels", lie in 2**depth segments
with equally many levels each. The first segment goes from zero to `base`, a power of two, and each
further segment ends at twice the previous end. So a group of similar values gets fine, nearly
linear levels, and a group of widely spread values gets logarithmic ones. All the arithmetic is
exact, and a value that is on a level stays there.

A parameter's moments are coded together, its variances first. A signed moment is stored times about
1/sqrt of the first variance, if there is one. That ratio is the size of the parameter's update, so
rounding either moment cannot make an update much larger.

While a parameter gets no gradient, its 8-bit variance decays up to 7% faster than in fp32.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mpjax._src.optim import noise
from mpjax._src.optim.elementwise import elementwise
from mpjax._src.optim.noise import Shape
from mpjax._src.util.dtypes import FLOAT32, DType

Arrays: TypeAlias = Sequence[Array]  # of one parameter, with one for each moment

_GROUP_SIZE = 32
# Candidate numbers of blocks, best first, each with the shortest block that it allows. The scales
# can be sharded in any number of ways that divides the number of blocks.
_BLOCKS = {192: 24, 96: 24, 48: 16, 24: 16, 64: 24, 32: 24, 16: 24, 8: 4, 4: 4, 2: 4}
_MANTISSA, _BYTE = 23, np.uint32(0xFF)
_COARSEST_STEP = 2**21  # the largest gap between two levels, in the bits of an fp32
_SMALLEST, _LARGEST = 1 << _MANTISSA, 252 << _MANTISSA  # the bits of 2**-126 and 2**125


def shape_of_scales(shape: Shape) -> Shape:
    """Returns the shape of the scales for a new array.

    Groups lie along the last axis that has at least 256 elements, or else along the longest axis.
    The scales can be sharded along it over any number of devices that divides both lengths: 48 for
    a length of 768, and 128 for 4,096. With more devices they must stay unsharded along that axis.
    """
    axis = max(range(len(shape)), key=lambda n: (min(shape[n], 8 * _GROUP_SIZE), n))
    length = shape[axis]
    blocks = next((n for n, least in _BLOCKS.items() if length % n == 0 and length >= n * least), 1)
    return (*shape[:axis], blocks * math.ceil(length / blocks / _GROUP_SIZE), *shape[axis + 1 :])


class Groups(NamedTuple):
    """How an array is cut into groups along one axis."""

    shape: Shape
    axis: int
    number: int  # the number of groups along that axis

    @property
    def _blocks(self) -> tuple[int, int, int, int]:
        """The number of blocks, the length of one, the groups in one, and the size of a group."""
        blocks = math.gcd(self.shape[self.axis], self.number)
        length, groups = self.shape[self.axis] // blocks, self.number // blocks
        return blocks, length, groups, math.ceil(length / groups)

    def grouped(self, x: Array) -> Array:
        """Puts the elements of each group along a new axis, padded with zeros."""
        blocks, length, groups, size = self._blocks
        sharding = jax.typeof(x).sharding
        shards = math.prod(map(sharding.mesh.shape.get, jax.tree.leaves(sharding.spec[self.axis])))
        if self.number % shards:
            x = jax.reshard(x, sharding.update(spec=_spec(x, self.axis, 1, [None])))
        x = self._reshaped(x, 1, blocks, length)
        widths = [(0, (groups * size - length) * (n == self.axis + 1), 0) for n in range(x.ndim)]
        x = lax.pad(x, jnp.zeros((), x.dtype), widths) if groups * size > length else x
        return self._reshaped(x, 2, self.number, size)

    def spread(self, x: Array) -> Array:
        """Repeats each group's value for all its elements."""
        blocks, length, groups, size = self._blocks
        x = jnp.expand_dims(x, self.axis + 1)
        x = jnp.broadcast_to(x, (*x.shape[: self.axis + 1], size, *x.shape[self.axis + 2 :]))
        x = self._reshaped(x, 2, blocks, groups * size)
        return self._reshaped(lax.slice_in_dim(x, 0, length, 1, self.axis + 1), 2, blocks * length)

    def _reshaped(self, x: Array, old: int, *sizes: int) -> Array:
        """Reshapes `old` axes, starting at the grouped axis, to `sizes`.

        The first new axis keeps the grouped axis's sharding.
        """
        shape = *x.shape[: self.axis], *sizes, *x.shape[self.axis + old :]
        sharding = jax.typeof(x).sharding
        if not any(sharding.spec):
            return x.reshape(shape)
        spec = _spec(x, self.axis, old, [sharding.spec[self.axis], *[None] * (len(sizes) - 1)])
        return lax.reshape(x, shape, out_sharding=sharding.update(spec=spec))


def find_groups(shape: Shape, scales: Shape) -> Groups:
    """Reads the layout of the groups off the shapes of an array and of its scales."""
    axes = [n for n, (a, b) in enumerate(zip(shape, scales, strict=False)) if a != b]
    if len(shape) != len(scales) or len(axes) != 1 or scales[axes[0]] > shape[axes[0]]:
        raise ValueError(
            f"In the state of with_compact_state, codes of shape {shape} have scales of shape "
            f"{scales}. Under shard_map, give both the PartitionSpec of their parameter."
        )
    return Groups(shape, axes[0], scales[axes[0]])


def _spec(x: Array, axis: int, old: int, new: list[object]) -> jax.P:
    """The partition spec of `x`, with `old` entries from `axis` on replaced by `new`."""
    spec = tuple(jax.typeof(x).sharding.spec)
    return jax.P(*spec[:axis], *new, *spec[axis + old :])


class CodeType(NamedTuple):
    """One of the two kinds of code: for signed moments, and for variances."""

    dtype: DType
    bits: int  # the bits of the magnitude
    most_depth: int
    # A group gets enough depth for its smallest value to reach level 2**least_level.
    least_level: int


Forms: TypeAlias = tuple[CodeType, ...]
SIGNED = CodeType(jnp.dtype(jnp.int8), 7, 4, 0)
POSITIVE = CodeType(jnp.dtype(jnp.uint8), 8, 6, 3)  # only zero is ever stored as zero


@functools.partial(jax.jit, static_argnums=(1, 2))
def choose_scales(moments: Arrays, forms: Forms, groups: Groups) -> list[Array]:
    """Finds the scale of each group, for each of a parameter's fp32 moments.

    XLA fuses the computation of an array into a reduction only if that has one operand. So the
    largest and smallest elements are found in one reduction, as two parts of one integer.
    """
    found = []
    for x, form in zip(moments, forms, strict=True):
        word = groups.grouped(elementwise(_extremes, jnp.uint32, x, *moments[: form != forms[0]]))
        word = lax.reduce(word, np.uint32(0), _both_maxima, [groups.axis + 1])
        found.append(elementwise(_scale, jnp.uint32, word, form=form))
    return found


def _extremes(x: Array, variance: Array | None = None) -> Array:
    """The exponent with room to round up in the lowest byte, and the negated bits above it."""
    bits = _magnitude(x if variance is None else x * _inverse_root(abs(variance)))
    # The maximum of the negated bits gives the smallest element that is not zero.
    return (bits + (_COARSEST_STEP - 1)) >> _MANTISSA | -bits & ~_BYTE


def _both_maxima(x: Array, y: Array) -> Array:
    """The maximum of two integers, taken separately for their lowest byte and for the rest."""
    return lax.max(x, y) & ~_BYTE | lax.max(x & _BYTE, y & _BYTE)


def _scale(word: Array, *, form: CodeType) -> Array:
    """Packs a group's depth (high byte) and base exponent (low), from its extremes."""
    largest, smallest = word & _BYTE, -(word & ~_BYTE) >> _MANTISSA
    # The depth is one more than the number of limits that the exponents' range exceeds. Each limit
    # is a bit here, which the shift keeps only in that case.
    limits = (2**n - 2 + form.bits - n - form.least_level for n in range(1, form.most_depth))
    bits = np.uint32(sum(1 << 30 - limit for limit in (-1, *limits)))
    depth = lax.population_count(bits >> 31 - jnp.minimum(largest - smallest, 31))
    return depth << 8 | jnp.maximum(largest + 1, 1 << depth) + 1 - (1 << depth)


def _magnitude(x: Array) -> Array:
    """The bits of `abs(x)`, but zero for NaN, huge values and denormals, which fit no scale."""
    bits = abs(x).view(jnp.uint32)  # floats would compare differently where denormals are flushed
    return jnp.where(bits - _SMALLEST < _LARGEST - _SMALLEST, bits, 0)


@functools.partial(jax.jit, static_argnums=1)
def encode(moments: Arrays, forms: Forms, scales: Arrays, step: Array) -> list[Array]:
    """Encodes with stochastic rounding, so that changes below one level count on average."""
    offset, shape = jnp.asarray(step).astype(jnp.uint32) * noise.GOLDEN, moments[0].shape
    operands = *moments, *map(spread, scales, moments), offset, noise.hashed(~offset) | 1
    word = elementwise(
        _encode, jnp.uint32, *operands, *noise.places(shape), forms=forms, shape=shape
    )
    return [(word >> 8 * n).astype(form.dtype) for n, form in enumerate(forms)]


def _encode(*operands: Array, forms: Forms, shape: Shape) -> Array:
    """One element's codes, as the bytes of an integer."""
    count, word, factor = len(forms), jnp.uint32(0), None
    offset, odd, *place = operands[2 * count :]
    # In one step a variance decays by a small fraction of a level. Noise that is evenly spread over
    # the steps drops it by one level at regular intervals, whereas independent noise would make it
    # wander. A signed moment's noise is made independent by a random odd factor.
    even = noise.at(place, shape) + offset
    for n, (form, x, scale) in enumerate(zip(forms, operands, operands[count:], strict=False)):
        base, shift = _unpacked(form, scale)
        size = _magnitude(x * factor if form is SIGNED and factor is not None else x)
        bits = (size.view(FLOAT32) + lax.max(size, base).view(FLOAT32)).view(jnp.uint32) - base
        fraction = (even if form is POSITIVE else even * odd) >> 32 - shift
        level = jnp.minimum((bits + fraction) >> shift, 2**form.bits - 1)
        if form is SIGNED:
            level = lax.select(x < 0, -level & _BYTE, level)
        else:
            level = lax.max(level, jnp.minimum(size, 1))
        if form is POSITIVE and factor is None:
            # A variance below the first level is stored as that level. Its own root would inflate
            # the signed moments.
            first = (base + (1 << shift)).view(FLOAT32) - base.view(FLOAT32)
            factor = _inverse_root(lax.select(level == 1, lax.max(abs(x), first), abs(x)))
        word |= level << 8 * n
    return word


@functools.partial(jax.jit, static_argnums=1)
def decode(codes: Arrays, forms: Forms, scales: Arrays) -> list[Array]:
    """Turns the codes of a parameter's moments back into fp32."""
    found: list[Array] = []
    for x, form, scale in zip(codes, forms, scales, strict=True):
        operands = x.astype(form.dtype), spread(scale, x), *found[: form != forms[0]]
        found.append(elementwise(_decode, FLOAT32, *operands, form=form))
    return found


def _decode(code: Array, scale: Array, variance: Array | None = None, *, form: CodeType) -> Array:
    base, shift = _unpacked(form, scale)
    place = (base + (abs(code).astype(jnp.uint32) << shift)).view(FLOAT32)
    x = lax.min(place - base.view(FLOAT32), place * 0.5)
    x = x * lax.sign(code).astype(FLOAT32) if form is SIGNED else x
    return x if variance is None else x / _inverse_root(variance)


def _inverse_root(variance: Array) -> Array:
    """Approximates 1/sqrt within 9%, finite at zero and bit-identical on every device."""
    return (0x5F400000 - (variance.view(jnp.uint32) >> 1)).view(FLOAT32)


def spread(scales: Array, like: Array) -> Array:
    """The scale of each element of an array."""
    return find_groups(like.shape, scales.shape).spread(jnp.asarray(scales))


def _unpacked(form: CodeType, scale: Array) -> tuple[Array, Array]:
    """The bits of the base, and how many bits of an fp32 mantissa lie between two levels."""
    scale = scale.astype(jnp.uint32)
    return (scale & _BYTE) << _MANTISSA, _MANTISSA - form.bits + (scale >> 8)
