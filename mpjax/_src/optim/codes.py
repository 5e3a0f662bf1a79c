"""The groups of neighbouring elements that share a scale. It is a stored format.

An array of scales has the shape of its codes, but for one axis. That axis is cut into as many equal
blocks as divide both lengths, and each block into groups. So any sharding that fits both arrays
keeps every group on one device, and a device's own parts of the two say where its groups are.

fp32 arrays as 8-bit floats, whose exponent and precision each group chooses. A stored format.

A group's magnitudes lie in 2**depth segments of equally many levels. The first segment goes from
zero to the `base`, a power of two, and each further one doubles that. So a group of like values is
nearly linear and fine, and one of unlike values is logarithmic. All the arithmetic is exact, and a
value that is on a level stays there.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mpjax._src.util.dtypes import FLOAT32, DType

Shape: TypeAlias = tuple[int, ...]

_SIZE = 32
# Numbers of shards that the scales might allow, best first, each with its shortest block.
_BLOCKS = {192: 24, 96: 24, 48: 16, 24: 16, 64: 24, 32: 24, 16: 24, 8: 4, 4: 4, 2: 4}


def shape_of_scales(shape: Shape) -> Shape:
    """The last axis has the neighbours in memory, so it is taken if it is long enough."""
    axis = max(range(len(shape)), key=lambda n: (min(shape[n], 8 * _SIZE), n))
    length = shape[axis]
    blocks = next((n for n, least in _BLOCKS.items() if length % n == 0 and length >= n * least), 1)
    return (*shape[:axis], blocks * math.ceil(length / blocks / _SIZE), *shape[axis + 1 :])


class Groups(NamedTuple):
    shape: Shape
    axis: int
    number: int  # along that axis

    @classmethod
    def of(cls, shape: Shape, scales: Shape) -> "Groups":
        axes = [
            n for n, sizes in enumerate(zip(shape, scales, strict=False)) if len(set(sizes)) > 1
        ]
        if len(shape) != len(scales) or len(axes) != 1 or scales[axes[0]] > shape[axes[0]]:
            raise ValueError(
                f"In the state of with_compact_state, codes of shape {shape} have scales of shape "
                f"{scales}. Under shard_map, give both the PartitionSpec of their parameter."
            )
        return cls(shape, axes[0], scales[axes[0]])

    @property
    def _blocks(self) -> tuple[int, int, int, int]:
        """How many there are, the length of one, the groups in one, and the size of those."""
        blocks = math.gcd(self.shape[self.axis], self.number)
        length, groups = self.shape[self.axis] // blocks, self.number // blocks
        return blocks, length, groups, math.ceil(length / groups)

    def apart(self, x: Array) -> Array:
        """With each group, filled up with zeros, along a new axis."""
        blocks, length, groups, size = self._blocks
        sharding = jax.typeof(x).sharding
        if self.number % math.prod(map(sharding.mesh.shape.get, _mesh_axes(x, self.axis))):
            x = jax.reshard(x, sharding.update(spec=_spec(x, self.axis, 1, [None])))
        x = self._reshaped(x, 1, blocks, length)
        widths = [(0, (groups * size - length) * (n == self.axis + 1), 0) for n in range(x.ndim)]
        x = lax.pad(x, jnp.zeros((), x.dtype), widths) if groups * size > length else x
        return self._reshaped(x, 2, self.number, size)

    def spread(self, x: Array) -> Array:
        """Each group's value, for each of its elements."""
        blocks, length, groups, size = self._blocks
        x = jnp.expand_dims(x, self.axis + 1)
        x = jnp.broadcast_to(x, (*x.shape[: self.axis + 1], size, *x.shape[self.axis + 2 :]))
        x = lax.slice_in_dim(
            self._reshaped(x, 2, blocks, groups * size), 0, length, 1, self.axis + 1
        )
        return self._reshaped(x, 2, blocks * length)

    def _reshaped(self, x: Array, old: int, *sizes: int) -> Array:
        """With `old` axes replaced by these, of which the first keeps the sharding."""
        shape = *x.shape[: self.axis], *sizes, *x.shape[self.axis + old :]
        sharding = jax.typeof(x).sharding
        if not any(sharding.spec):
            return x.reshape(shape)
        spec = _spec(x, self.axis, old, [sharding.spec[self.axis], *[None] * (len(sizes) - 1)])
        return lax.reshape(x, shape, out_sharding=sharding.update(spec=spec))


def _mesh_axes(x: Array, axis: int) -> list[str]:
    return jax.tree.leaves(jax.typeof(x).sharding.spec[axis])


def _spec(x: Array, axis: int, old: int, new: list[object]) -> jax.P:
    spec = tuple(jax.typeof(x).sharding.spec)
    return jax.P(*spec[:axis], *new, *spec[axis + old :])


_MANTISSA = 23
_COARSEST_STEP = 2**21  # between two levels, in the bits of an fp32
_LARGEST = 2.0**125
_GOLDEN = 0x9E3779B9  # 2**32 over the golden ratio


class CodeType(NamedTuple):
    dtype: DType
    bits: int  # of the magnitude
    most_depth: int
    least_level: int  # a group is as deep as it must be for its smallest value to reach 2**this


SIGNED = CodeType(jnp.dtype(jnp.int8), 7, 4, 0)
POSITIVE = CodeType(jnp.dtype(jnp.uint8), 8, 6, 3)  # only zero is ever stored as zero


def scales_of(arrays: Sequence[Array], forms: Sequence[CodeType], groups: Groups) -> list[Array]:
    """For arrays of one shape.

    XLA computes an array inside a reduction only if that has one operand and is the only reader.
    So the extreme exponents of two arrays are found together, as the bytes of one integer.
    """
    fields = [each for x in arrays for each in _exponents(x)]
    found = []
    for start in range(0, len(fields), 4):
        own = fields[start : start + 4]
        word = functools.reduce(operator.or_, (x << 8 * n for n, x in enumerate(own)))
        combine = functools.partial(_largest_bytes, len(own))
        word = lax.reduce(groups.apart(word), np.uint32(0), combine, [groups.axis + 1])
        found += [(word >> 8 * n & 0xFF).astype(jnp.int32) for n in range(len(own))]
    return list(map(_scales, forms, found[::2], (-x & 0xFF for x in found[1::2])))


def _exponents(x: Array) -> tuple[Array, Array]:
    """With room to round up; and negated, so that the smallest but for zero is the largest."""
    bits = _magnitude(x).view(jnp.uint32)
    return (bits + _COARSEST_STEP - 1) >> _MANTISSA, -(bits >> _MANTISSA) & 0xFF


def _largest_bytes(count: int, x: Array, y: Array) -> Array:
    masks = (np.uint32(0xFF << 8 * n) for n in range(count))
    return functools.reduce(operator.or_, (lax.max(x & mask, y & mask) for mask in masks))


def _magnitude(x: Array) -> Array:
    """What is not finite, or nearly so, is stored as zero and spoils no neighbour."""
    return jnp.where(abs(x) < _LARGEST, abs(x), 0)


def encode(x: Array, form: CodeType, scales: Array, step: Array) -> Array:
    """Rounds up or down at random, so that a change of less than a level counts on average."""
    magnitude, groups = _magnitude(x), Groups.of(x.shape, scales.shape)
    base, shift = map(groups.spread, _unpacked(form, scales))
    place = (magnitude + jnp.maximum(magnitude, base.view(FLOAT32))).view(jnp.int32)
    noise = (_noise(form, x.shape, step) >> (32 - shift).view(jnp.uint32)).view(jnp.int32)
    level = jnp.minimum((place - base + noise) >> shift, 2**form.bits - 1)
    if form is POSITIVE:
        return jnp.maximum(level, (magnitude > 0).astype(level.dtype)).astype(form.dtype)
    return jnp.where(x < 0, -level, level).astype(form.dtype)


def decode(codes: Array, scales: Array) -> Array:
    form = SIGNED if codes.dtype == SIGNED.dtype else POSITIVE
    groups = Groups.of(codes.shape, scales.shape)
    base, shift = map(groups.spread, _unpacked(form, jnp.asarray(scales)))
    level = codes.astype(jnp.int32)
    place = (base + ((abs(level) if form is SIGNED else level) << shift)).view(FLOAT32)
    magnitude = jnp.minimum(place - base.view(FLOAT32), place * 0.5)
    return jnp.where(level < 0, -magnitude, magnitude) if form is SIGNED else magnitude


def _scales(form: CodeType, largest: Array, smallest: Array) -> Array:
    """From the exponents of a group. The high byte is the depth, the low the base's exponent."""
    spread = largest - smallest
    depth = 1 + sum(
        (spread > 2**n - 2 + form.bits - n - form.least_level).astype(jnp.int32)
        for n in range(1, form.most_depth)
    )
    exponent = jnp.maximum(largest + 2 - (1 << depth), 1)
    return depth << 8 | exponent


def _unpacked(form: CodeType, scales: Array) -> tuple[Array, Array]:
    """The bits of the base, and how many bits of an fp32 mantissa lie between two levels."""
    scales = scales.astype(jnp.int32)
    return (scales & 0xFF) << _MANTISSA, _MANTISSA - form.bits + (scales >> 8)


def _noise(form: CodeType, shape: tuple[int, ...], step: Array) -> Array:
    """Uniform 32 bits. They depend on the place and the step alone, so replicas round alike."""
    index = jnp.zeros((), jnp.uint32)
    for axis, length in enumerate(shape):
        stride = np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        along = jnp.arange(length, dtype=jnp.uint32) * stride
        index = index + lax.expand_dims(along, [n for n in range(len(shape)) if n != axis])
    turn = jnp.asarray(step).astype(jnp.uint32) * jnp.uint32(_GOLDEN)
    # A variance decays by a small part of a level in a step. Evenly spread noise drops it by a
    # level at even intervals, where independent noise would make it wander.
    return _hashed(index) + turn if form is POSITIVE else _hashed(index ^ _hashed(~turn))


def _hashed(x: Array) -> Array:
    for _ in range(2):
        x = (x ^ (x >> 16)) * jnp.uint32(0x45D9F3B)
    return x ^ (x >> 16)
