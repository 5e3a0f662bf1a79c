"""Finds the arrays, rows and stacked layers that are wrong, which the overall error may hide.

Each array is cut into parts in a few ways, and each part is allowed some error. A large relative
error is no fault if the true value is only fp32's noise, as the gradient of a key's bias is, or if
rounding has flipped a near tie. Both are checked by running the program again. docs/audit.md gives
the errors of healthy models, from which the constants here are set.
"""

import dataclasses
import functools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jax import Array

from mpjax._src.audit.comparison import Comparison, distance, on_host
from mpjax._src.audit.reference import Jitter, Simulation, SimulationWithoutFlips
from mpjax._src.util.dtypes import BFLOAT16, is_inexact, spacing

Axes: TypeAlias = tuple[int, ...]

# A part is wrong if its error is so many times the usual one, held within these limits.
_TIMES_USUAL, _LIMITS, _FP8_LIMITS = 12, (0.1, 0.5), (0.4, 0.8)
# A gradient that only a norm's epsilon keeps from zero magnifies rounding by 1e4 or more.
_MAX_GAIN = {"gradient": 1e4, "output": 5e4}
_JITTER_BITS = 20, 19, 18  # few enough to show above fp32's 23, and too many to flip much
_MAX_FROM_FLIPS = 0.5  # an untrained ResNet's gradients are off by a fifth, also by hand
_CHANCE = 0.01  # that one of an array's parts is so near zero as to look wrong
_TIMES_PREDICTED = 30  # the most error, over that which a part's sensitivity to rounding predicts
# Short slices may be stacked biases, or single units. If there are more, they are taken for units,
# such as a ViT's positions, one of which may have a gradient that is all noise in a healthy model.
_MAX_UNITS, _ROOM_FOR_UNITS = 32, 4
_SAMPLED_PARTS, _SAMPLED_ELEMENTS = 64, 1024


class Part(NamedTuple):
    """An array or a slice of it, with more error than it is allowed."""

    comparison: Comparison
    array: int  # its index among the results
    at: tuple[int | slice, ...]  # empty for the whole array
    mask: np.ndarray  # the elements of the array that it is measured on
    error: float  # relative to its own size
    over_typical: float | None  # if its own size is only noise: its error over a typical part
    is_zero: bool  # whether the policy has flushed it to zero
    is_from_flips: bool  # whether its error is ordinary once all decisions are held as in fp32

    @property
    def severity(self) -> float:
        return self.error if self.over_typical is None else self.over_typical


class _Thresholds(NamedTuple):
    limit: float  # the relative error beyond which a part is wrong
    usual: float  # that of a healthy part


def find_wrong_parts(found: Comparison) -> list[Part]:
    """The worst wrong part of each array, and the worst that flips explain. Worst first."""
    if not (found.reference.sources and found.error and found.error < math.inf):
        return []
    arrays = (n for n, x in enumerate(found.reference.results) if is_inexact(x) and x.size)
    partitions = [each for n in arrays for each in _partitions(_Pair(found, n))]
    thresholds = _thresholds(found, partitions)
    parts: list[Part] = []
    for each in _suspects(found, partitions, thresholds):
        allowed = each.allowed(thresholds)
        flips = each.explained_by_flips(allowed)
        is_widespread = (each.errors > thresholds.limit * each.sizes).mean() > 0.5
        for is_from_flips in (False, True):
            among = (each.errors > allowed) & (flips == is_from_flips)
            # If most slices of a wrong array are off, to name one would clear the others.
            wholes = [(part.array, part.is_from_flips) for part in parts if not part.at]
            if among.any() and not (is_widespread and (each.pair.index, is_from_flips) in wholes):
                number = np.where(among, each.errors / allowed, 0).argmax()
                parts.append(each.part(int(number), is_from_flips))
    worst: dict[tuple[int, bool], Part] = {}
    for part in sorted(parts, key=lambda part: -part.severity):
        worst.setdefault((part.array, part.is_from_flips), part)
    return list(worst.values())


def flips_explain(found: Comparison) -> bool:
    """Whether rounding reproduces the overall error, which is ordinary if no decision flips."""
    error, exact, limits = found.error or 0, found.reference.results, found.reference.limits
    free = found.all_rounded(Simulation) if error < _MAX_FROM_FLIPS else None
    if free is None or (distance(free, exact) or 0) < error / 2:
        return False
    held = found.all_rounded(SimulationWithoutFlips)
    return held is not None and (distance(held, exact) or 0) < min(limits.rough, error / 2)


class _Pair:
    """One array among the results, as the policy computes it and as fp32 does."""

    def __init__(self, comparison: Comparison, index: int) -> None:
        self.comparison, self.index = comparison, index
        self.ours = on_host(comparison.results[index])
        self.exact = on_host(comparison.reference.results[index])

    def mask(self) -> np.ndarray:
        """False for an attention mask's fill and the like: large, and the same in both runs."""
        sizes = np.abs(self.exact)
        # A value at a bound, as after a clip, is the same in both too, but others come near it.
        return sizes <= max(2 * float(sizes.max(initial=0, where=self.ours != self.exact)), 1)

    def without_fill(self) -> np.ndarray:
        return np.where(self.mask(), self.exact, 0)

    def difference(self, results: Sequence[Array]) -> np.ndarray:
        """This array in the results of some run, minus its fp32 value."""
        array = on_host(results[self.index])
        with np.errstate(all="ignore"):
            return np.where(array == self.exact, 0, array - self.exact)


@dataclasses.dataclass
class _Partition:
    """An array cut into a part for each index along `axes`, with a figure for each part."""

    pair: _Pair
    axes: Axes
    sizes: np.ndarray  # L2 norms in fp32
    errors: np.ndarray  # L2 norms of the differences from fp32
    are_units: bool  # one unit's gradient rests on few numbers, so it may be near zero or noisy
    sensitivities: np.ndarray | float = 0.0  # how far rounding moves it, over the spacing

    def distances(self, results: Sequence[Array]) -> np.ndarray:
        """How far each part is from fp32 in the results of another run."""
        return _norms(self.pair.difference(results), self.axes)

    def allowed(self, thresholds: _Thresholds) -> np.ndarray:
        """The largest error of each part that is not a fault."""
        is_noise, differs = self._is_noise(), self.errors > 0
        if is_noise[differs & (self.sizes > 0)].sum() > (self.sizes > 0).sum() / 2:
            return np.full_like(self.sizes, np.inf)
        limit = thresholds.limit * (_ROOM_FOR_UNITS if self.are_units else 1)
        own = limit * self.sizes
        if (self.errors > own).any():
            # The more parts there are, and the fewer numbers in each, the nearer one comes to zero.
            chance = thresholds.usual * (own.size / _CHANCE) ** (1 / self._degrees_of_freedom)
            predicted = self.pair.comparison.reference.spacing * self.sensitivities
            own = np.maximum(own, np.minimum(chance * self.sizes, _TIMES_PREDICTED * predicted))
        among_peers = limit * np.maximum(self.sizes, self._typical_size())
        return np.minimum(np.where(is_noise, np.inf, own), among_peers)

    def explained_by_flips(self, allowed: np.ndarray) -> np.ndarray:
        """For each part, whether its error comes only from decisions that rounding flips."""
        found, none = self.pair.comparison, np.zeros(self.errors.shape, bool)
        # So many flips are no near ties.
        is_far_off = not self.axes and self.errors[0] > _MAX_FROM_FLIPS * self.sizes[0]
        if (is_far_off and self.pair.exact.size > 1) or not found.reference.has_decisions:
            return none
        # The simulation need not flip the same ties, but it must do about as much harm.
        free = found.all_rounded(Simulation)
        harm = (self.distances(free) / allowed).max() if free else 0
        if harm < 0.5 or (held := found.all_rounded(SimulationWithoutFlips)) is None:
            return none
        is_ordinary = self.distances(held) / allowed < min(harm / 2, 1)
        return is_ordinary & (self.errors / allowed < 2 * harm)

    def part(self, number: int, is_from_flips: bool) -> Part:
        pair, error, size = self.pair, float(self.errors[number]), float(self.sizes[number])
        indices = np.unravel_index(number, [pair.exact.shape[axis] for axis in self.axes])
        chosen = dict(zip(self.axes, map(int, indices), strict=True))
        at = tuple(chosen.get(axis, slice(None)) for axis in range(max(chosen, default=-1) + 1))
        mask = np.zeros(pair.exact.shape, bool)
        mask[at] = pair.mask()[at]
        over_typical = error / self._typical_size() if self._is_noise()[number] else None
        relative, is_zero = error / size if size else math.inf, not pair.ours[at].any()
        return Part(
            pair.comparison, pair.index, at, mask, relative, over_typical, is_zero, is_from_flips
        )

    def _is_noise(self) -> np.ndarray:
        """For each part, whether it magnifies rounding so much that it must be zero in theory."""
        return self.sizes * _MAX_GAIN[self.pair.comparison.measure] <= self.sensitivities

    def _typical_size(self) -> float:
        sizes = self.sizes[~self._is_noise()]
        return float(np.median(sizes)) if sizes.size else math.inf

    @functools.cached_property
    def _degrees_of_freedom(self) -> np.ndarray | float:
        """How many independent numbers make up each part."""
        if self.are_units:
            return 1
        rows = np.moveaxis(self.pair.without_fill(), self.axes, range(len(self.axes)))
        rows = rows.reshape(self.sizes.size, -1)
        numbers = np.maximum(np.count_nonzero(rows, axis=1), 1)
        step = math.ceil(rows.shape[1] / _SAMPLED_ELEMENTS)
        sample = rows[np.flatnonzero(self.sizes)[:_SAMPLED_PARTS], ::step]
        if np.count_nonzero(lengths := _norms(sample, (0,))) < 2:
            return numbers
        # Parts that are multiples of one vector, as in the gradient of one example, have one each.
        units = sample[lengths > 0] / lengths[lengths > 0, None]
        return np.minimum(numbers, len(units) ** 2 / (np.abs(units @ units.conj().T) ** 2).sum())


def _partitions(pair: _Pair) -> Iterator[_Partition]:
    """The whole array, and each way to cut it."""
    shape = pair.exact.shape
    are_units: dict[Axes, bool] = {(): False}
    if pair.comparison.measure == "output":
        # Each example, and each row. The rows of a vector are its numbers.
        leading = tuple(range(max(len(shape) - 1, 1)))[: len(shape)]
        are_units[leading[:1]] = are_units[leading] = False
    else:
        # Along the short axes at the front, which may stack layers or experts.
        for axes in [(0,), (1,), (0, 1)]:
            if len(shape) > max(len(axes), axes[-1]) and all(shape[axis] > 1 for axis in axes):
                count = math.prod(shape[axis] for axis in axes)
                size = pair.exact.size // count
                if count**2 <= size or count <= min(size / 2, _MAX_UNITS):
                    are_units[axes] = count**2 > size
    # One pass over a large array serves them all.
    finest = tuple(sorted({axis for axes in are_units for axis in axes}))
    arrays = pair.without_fill(), pair.difference(pair.comparison.results)
    both = [_norms(x, finest).reshape([shape[axis] for axis in finest]) for x in arrays]
    for axes, units in are_units.items():
        sizes, errors = (_norms(x, tuple(map(finest.index, axes))) for x in both)
        yield _Partition(pair, axes, sizes, errors, units)


def _thresholds(found: Comparison, partitions: Sequence[_Partition]) -> _Thresholds:
    # One wrong array may make the overall error large, and many noisy ones the median.
    wholes = [x.errors[0] / x.sizes[0] for x in partitions if not x.axes and x.sizes[0]]
    usual = min(found.error or 0, statistics.median_low(wholes or [math.inf]))
    step = found.reference.spacing
    least, most = _FP8_LIMITS if step > spacing(BFLOAT16) else _LIMITS
    limit = min(max(_TIMES_USUAL * usual, least), most)
    usual = max(usual, step if found.measure == "gradient" else step / 2)
    return _Thresholds(limit, min(usual, limit))


def _suspects(
    found: Comparison, partitions: list[_Partition], thresholds: _Thresholds
) -> list[_Partition]:
    """The partitions with too large an error, even given their measured sensitivity to rounding."""
    suspects = [x for x in partitions if (x.errors > thresholds.limit * x.sizes).any()]
    # One run may leave a lone number where it was, by chance.
    for bits in _JITTER_BITS:
        if suspects:
            moved = Jitter(float32_log=found.reference.log, bits=bits)(found.reference.run)
            for each in suspects:
                each.sensitivities = np.fmax(each.sensitivities, each.distances(moved) * 2.0**bits)
            suspects = [x for x in suspects if (x.errors > x.allowed(thresholds)).any()]
    return suspects


def _norms(array: np.ndarray, axes: Axes) -> np.ndarray:
    """The L2 norm for each index along `axes`, as a vector."""
    sizes, every = np.abs(array), list(range(array.ndim))
    return np.sqrt(np.einsum(sizes, every, sizes, every, list(axes), dtype=np.float64)).ravel()
