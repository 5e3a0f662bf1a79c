"""The groups of neighbouring elements that share a scale. It is a stored format.

An array of scales has the shape of its codes, but for one axis. That axis is cut into as many equal
blocks as divide both lengths, and each block into groups. So any sharding that fits both arrays
keeps every group on one device, and a device's own parts of the two say where its groups are.
"""

import math
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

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
