"""Which of an output layer's tokens an array has, and in which of its dimensions."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class Reshape(NamedTuple):
    old: tuple[int, ...]
    new: tuple[int, ...]

    def of(self, x: Array) -> Array:
        return x.reshape(*self.new, *x.shape[len(self.old) :])

    def undone(self) -> "Reshape":
        return Reshape(self.new, self.old)


class Transpose(NamedTuple):
    order: tuple[int, ...]

    def of(self, x: Array) -> Array:
        return x.transpose(*self.order, *range(len(self.order), x.ndim))

    def undone(self) -> "Transpose":
        return Transpose(tuple(np.argsort(self.order).tolist()))


class Slice(NamedTuple):
    old: tuple[int, ...]
    ranges: tuple[range, ...]

    def of(self, x: Array) -> Array:
        return x[tuple(slice(each.start, each.stop, each.step) for each in self.ranges)]

    def undone(self) -> "Pad":
        return Pad(self)


class Pad(NamedTuple):
    sliced: Slice

    def of(self, x: Array) -> Array:
        widths = [(r.start, n - 1 - r[-1], r.step - 1) for n, r in zip(*self.sliced, strict=True)]
        return lax.pad(x, jnp.zeros((), x.dtype), widths + [(0, 0, 0)] * (x.ndim - len(widths)))

    def undone(self) -> Slice:
        return self.sliced


# Each acts on the first dimensions of an array.
Move: TypeAlias = Reshape | Transpose | Slice | Pad


class Tokens(NamedTuple):
    """`moves` make an array that begins with `shape` into one with a row for each token."""

    dimensions: tuple[int | None, ...]  # for each of `shape`; `None` if the array is without it
    shape: tuple[int, ...]
    moves: tuple[Move, ...]

    @property
    def present(self) -> list[int]:
        return [n for n in self.dimensions if n is not None]

    @property
    def drops_some(self) -> bool:
        return any(isinstance(move, Pad) for move in self.moves)

    def width(self, shape: Sequence[int]) -> int:
        """How many elements an array has for each token."""
        return math.prod(self.of_one(shape))

    def of_one(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of one token's part of an array, in its rank."""
        return tuple(1 if n in self.dimensions else size for n, size in enumerate(shape))

    def in_rows(self, x: Array) -> Array:
        """As (tokens, all else). A token that a slice has dropped gets zeros."""
        x = jnp.moveaxis(x, self.present, range(len(self.present)))
        x = lax.expand_dims(x, [n for n, each in enumerate(self.dimensions) if each is None])
        x = jnp.broadcast_to(x, (*self.shape, *x.shape[len(self.shape) :]))
        for move in self.moves:
            x = move.of(x)
        return x

    def from_rows(self, x: Array) -> Array:
        for move in reversed(self.moves):
            x = move.undone().of(x)
        return jnp.moveaxis(x, range(len(self.present)), self.present)

    def is_like(self, other: "Tokens") -> bool:
        """Whether each token is in the same place in both."""
        is_partial = None in self.dimensions or None in other.dimensions
        if self == other or is_partial or sorted(self.present) != sorted(other.present):
            return self == other
        return np.array_equal(self._places(), other._places())

    def _places(self) -> np.ndarray:
        """For each token, one more than its index among this array's; or zero."""
        order = np.argsort(np.argsort(self.present))
        places: Any = np.arange(math.prod(self.shape)) + 1
        places = places.reshape([self.shape[n] for n in np.argsort(self.present)]).transpose(order)
        for move in self.moves:
            if isinstance(move, Pad):
                padded = np.zeros(move.sliced.old, int)
                padded[np.ix_(*move.sliced.ranges)] = places
                places = padded
            else:
                places = move.of(places)
        return places

    def before(self, move: Move, shape: Sequence[int], dimensions: Sequence[int]) -> "Tokens":
        """Those of an array that the move makes into this one. Sizes of 1 are left out."""
        long = [n for n, size in enumerate(shape) if size != 1]
        sizes = tuple(shape[n] for n in long)
        moves = *([Reshape(sizes, tuple(shape))] if len(long) < len(shape) else []), move
        return Tokens(tuple(dimensions[n] for n in long), sizes, (*moves, *self.moves))

    def reshaped(self, old: Sequence[int], new: Sequence[int]) -> "Tokens | None":
        """`None` if a dimension would then hold both tokens and something else."""
        runs: list[tuple[bool, int]] = []
        for n, size in ((n, size) for n, size in enumerate(old) if size != 1):
            is_token = n in self.dimensions
            before = runs.pop()[1] if runs and runs[-1][0] == is_token else 1
            runs.append((is_token, before * size))
        dimensions = []
        for n, size in ((n, size) for n, size in enumerate(new) if size != 1):
            is_token, left = runs.pop(0)
            if left % size:
                return None
            dimensions += [n] if is_token else []
            runs[:0] = [(is_token, left // size)] if left != size else []
        order = Transpose(tuple(np.argsort(self.present).tolist()))
        ordered, shape = (
            tuple(self.shape[n] for n in order.order),
            tuple(new[n] for n in dimensions),
        )
        return Tokens(
            tuple(dimensions), shape, (Reshape(shape, ordered), order.undone(), *self.moves)
        )


def of_layer(shape: Sequence[int], dimensions: Sequence[int]) -> Tokens:
    """For an array that has all the tokens, in these dimensions."""
    sizes = tuple(shape[n] for n in dimensions)
    count = math.prod(sizes)
    return Tokens((0,), (count,), ()).before(Reshape(sizes, (count,)), sizes, dimensions)
