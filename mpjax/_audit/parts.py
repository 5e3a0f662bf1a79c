"""Cutting arrays into rows and stacked layers, and saying how much error each part is allowed."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from jax.typing import ArrayLike

from mpjax._dtypes import FLOAT32

Axes: TypeAlias = tuple[int, ...]

_CHANCE = 0.01  # that one of an array's parts is so near zero as to look wrong
_UNFORESEEN = 30  # times the error that a part's sensitivity to rounding foretells
# Short slices may be stacked biases, or single units. If there are more, they are taken for units,
# such as a ViT's positions, one of which may have a gradient that is all noise in a healthy model.
_MOST_UNITS, _ROOM_FOR_UNITS = 32, 4
_SAMPLED_PARTS, _SAMPLED_ELEMENTS = 64, 1024


class Standard(NamedTuple):
    """What parts are held to."""

    limit: float  # the relative error beyond which one is wrong
    usual: float  # that of a healthy one
    spacing: float  # of the coarsest dtype
    most_gain: float  # a part that magnifies rounding by more is zero but for fp32's own noise


class Part(NamedTuple):
    place: int  # of its array among the results
    at: tuple[int | slice, ...]  # empty for the whole array
    counts: np.ndarray  # which elements of that array it is measured on
    error: float  # relative to its own size
    is_flushed: bool  # it has become zero
    over_typical: float | None  # if its own size is only noise: its error over a typical part

    @property
    def size_of_error(self) -> float:
        return self.error if self.over_typical is None else self.over_typical


class Pair:
    """One array, as the policy computes it and as fp32 does."""

    def __init__(self, place: int, ours: ArrayLike, exact: ArrayLike) -> None:
        self.place, self.ours, self.exact = place, on_host(ours), on_host(exact)

    def counts(self) -> np.ndarray:
        """A mask's fill is large and the same in both, and would hide what stands beside it."""
        sizes = np.abs(self.exact)
        # A value at a bound, as after a clip, is the same in both too, but others come near it.
        return sizes <= max(2 * float(sizes.max(initial=0, where=self.ours != self.exact)), 1)

    def counted(self) -> np.ndarray:
        return np.where(self.counts(), self.exact, 0)

    def difference(self, other: ArrayLike) -> np.ndarray:
        array = on_host(other)
        with np.errstate(all="ignore"):
            return np.where(array == self.exact, 0, array - self.exact)


class Cut:
    """An array, cut into a part for each index along `axes`."""

    def __init__(
        self, pair: Pair, axes: Axes, sizes: np.ndarray, errors: np.ndarray, *, are_units: bool
    ) -> None:
        self.pair, self.axes, self.sizes, self.errors = pair, axes, sizes, errors
        # One unit's gradient rests on few numbers, so it is noisy, and may be near zero.
        self._are_units = are_units
        self._sensitivities = np.zeros_like(sizes)

    def distances(self, other: ArrayLike) -> np.ndarray:
        """Of each part of another run's array from fp32's."""
        return _norms(self.pair.difference(other), self.axes)

    def note_movement(self, moved: ArrayLike, spacing: float) -> None:
        """Takes the array from a run that rounds to so fine a spacing."""
        self._sensitivities = np.fmax(self._sensitivities, self.distances(moved) / spacing)

    def allowed(self, standard: Standard) -> np.ndarray:
        """The largest error of each part that is not a fault."""
        is_noise, differs = self._is_noise(standard), self.errors > 0
        if is_noise[differs & (self.sizes > 0)].sum() > (self.sizes > 0).sum() / 2:
            return np.full_like(self.sizes, np.inf)
        limit = standard.limit * (_ROOM_FOR_UNITS if self._are_units else 1)
        own = limit * self.sizes
        if (self.errors > own).any():
            # The more parts there are, and the fewer numbers in each, the nearer one comes to zero.
            by_chance = standard.usual * (own.size / _CHANCE) ** (1 / self._freedom) * self.sizes
            foreseen = _UNFORESEEN * standard.spacing * self._sensitivities
            own = np.maximum(own, np.minimum(by_chance, foreseen))
        among_peers = limit * np.maximum(self.sizes, self._typical(standard))
        return np.minimum(np.where(is_noise, np.inf, own), among_peers)

    def part(self, number: int, standard: Standard) -> Part:
        pair, error, size = self.pair, float(self.errors[number]), float(self.sizes[number])
        at = np.unravel_index(number, [pair.exact.shape[axis] for axis in self.axes])
        chosen = dict(zip(self.axes, map(int, at), strict=True))
        index = tuple(chosen.get(axis, slice(None)) for axis in range(max(chosen, default=-1) + 1))
        counts = np.zeros(pair.exact.shape, bool)
        counts[index] = pair.counts()[index]
        over_typical = error / self._typical(standard) if self._is_noise(standard)[number] else None
        relative = error / size if size else math.inf
        return Part(pair.place, index, counts, relative, not pair.ours[index].any(), over_typical)

    def _is_noise(self, standard: Standard) -> np.ndarray:
        return self.sizes * standard.most_gain <= self._sensitivities

    def _typical(self, standard: Standard) -> float:
        sizes = self.sizes[~self._is_noise(standard)]
        return float(np.median(sizes)) if sizes.size else math.inf

    @functools.cached_property
    def _freedom(self) -> np.ndarray | float:
        """How many independent numbers make up each part."""
        if self._are_units:
            return 1
        rows = np.moveaxis(self.pair.counted(), self.axes, range(len(self.axes)))
        rows = rows.reshape(self.sizes.size, -1)
        numbers = np.maximum(np.count_nonzero(rows, axis=1), 1)
        step = math.ceil(rows.shape[1] / _SAMPLED_ELEMENTS)
        sample = rows[np.flatnonzero(self.sizes)[:_SAMPLED_PARTS], ::step]
        if np.count_nonzero(lengths := _norms(sample, (0,))) < 2:
            return numbers
        # Parts that are multiples of one vector, as in the gradient of one example, have one each.
        units = sample[lengths > 0] / lengths[lengths > 0, None]
        return np.minimum(numbers, len(units) ** 2 / (np.abs(units @ units.conj().T) ** 2).sum())


def of_result(pair: Pair) -> Iterator[Cut]:
    """The whole, each example, and each row. The rows of a vector are its numbers."""
    shape = pair.exact.shape
    leading = tuple(range(max(len(shape) - 1, 1)))[: len(shape)]
    return _cuts(pair, dict.fromkeys([(), leading[:1], leading], False))


def of_gradient(pair: Pair) -> Iterator[Cut]:
    """The whole, and along the short axes at the front, which may stack layers or experts."""
    shape = pair.exact.shape
    are_units: dict[Axes, bool] = {(): False}
    for axes in [(0,), (1,), (0, 1)]:
        if len(shape) > max(len(axes), axes[-1]) and all(shape[axis] > 1 for axis in axes):
            count = math.prod(shape[axis] for axis in axes)
            size = pair.exact.size // count
            if count**2 <= size or count <= min(size / 2, _MOST_UNITS):
                are_units[axes] = count**2 > size
    return _cuts(pair, are_units)


def _cuts(pair: Pair, are_units: Mapping[Axes, bool]) -> Iterator[Cut]:
    """One pass over a large array serves them all."""
    finest = tuple(sorted({axis for axes in are_units for axis in axes}))
    shape = [pair.exact.shape[axis] for axis in finest]
    both = [_norms(x, finest).reshape(shape) for x in (pair.counted(), pair.difference(pair.ours))]
    for axes, units in are_units.items():
        sizes, errors = (_norms(x, tuple(map(finest.index, axes))) for x in both)
        yield Cut(pair, axes, sizes, errors, are_units=units)


def on_host(value: ArrayLike) -> np.ndarray:
    array = np.asarray(value)
    return array.astype(FLOAT32) if array.itemsize < FLOAT32.itemsize else array


def _norms(array: np.ndarray, axes: Axes) -> np.ndarray:
    sizes, every = np.abs(array), list(range(array.ndim))
    return np.sqrt(np.einsum(sizes, every, sizes, every, list(axes), dtype=np.float64)).ravel()
