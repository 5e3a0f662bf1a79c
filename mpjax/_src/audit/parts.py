"""Finds the arrays, rows and stacked layers that are wrong, which the overall error may hide.

Each array is cut into parts in a few ways, and each part is allowed some error. A large relative
error is not a fault if the true value is only fp32's noise, as the gradient of an attention key's
bias is. Nor is it a fault if it comes from a "flip": a comparison or `top_k` near a tie that
rounding decides the other way. Both cases are checked by running the program again.

The parts of a gradient are the whole array, and its slices along the first two axes where those are
short enough to stack layers or experts. The parts of a result are the whole array, each example
along its first axis, and each row along its last.

The constants are set from healthy pretrained models. Each was audited once on a CPU, with a
function that returns a cross-entropy loss and the logits. The language models had 64 tokens,
Flan-T5 three sentence pairs, and the image models one or two photographs. The errors were:

    model                  dtype  worst row  all gradients    worst gradient part  its limit
    SmolLM2-135M, scanned  bf16   3.7%       2.4%             13%                  29%
    Flan-T5-small          bf16   1.1%       1.5%             5.9%                 18%
    ViT-B/16               bf16   0.5%       2.0%             13%                  22%
    ResNet-18              bf16   0.4%       24%, from flips  33%                  50%
    DistilGPT-2            fp16   0.1%       0.40%            1.0%                 10%

The limit for a row was at least 10%. ViT's twelve key biases magnify rounding at least 870,000
times. The limits for fp8 were not measured on pretrained models.

The check has these blind spots:

- A fault in one column of a result, or in one unit or embedding row of a gradient, shows only as
  far as it moves a whole part.
- A part whose sums cancel so badly that it passes for noise shows only in the overall error. So do
  tiny values beside a fill value of 1 or less.
- An error that comes through flips passes, even if an inaccurate step causes them, and no near tie.
  The run that checks this may flip other rows than the one that is named.
- A whole array gets no allowance for chance, so a scalar that happens to be near zero can be named
  in a healthy program.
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

# A part is wrong if its relative error exceeds `_TIMES_USUAL` times the usual error. That threshold
# is clipped to `_LIMITS`, or under fp8 to `_FP8_LIMITS`.
_TIMES_USUAL, _LIMITS, _FP8_LIMITS = 12, (0.1, 0.5), (0.4, 0.8)
# A part that amplifies rounding by this factor counts as noise. A gradient that would be zero but
# for a normalisation's epsilon amplifies rounding by 1e4 or more.
_MAX_GAIN = {"gradient": 1e4, "output": 5e4}
# The mantissa bits that `Jitter` keeps: few enough to show against fp32's 23, and enough to flip
# few decisions.
_JITTER_BITS = 20, 19, 18
# The largest relative error that flips may explain. An untrained ResNet's gradients are off by a
# fifth, even with hand-written casts.
_MAX_FROM_FLIPS = 0.5
_CHANCE = 0.01  # the accepted probability that some part is so near zero as to look wrong
# The largest allowed ratio of a part's error to the error that its sensitivity to rounding
# predicts.
_TIMES_PREDICTED = 30
# Short slices may be stacked biases, or single units. With more than `_MAX_UNITS` slices they are
# not checked: they are taken for units, such as a ViT's positions, one of which may have a gradient
# that is all noise in a healthy model. Otherwise their limit is `_ROOM_FOR_UNITS` times as large.
_MAX_UNITS, _ROOM_FOR_UNITS = 32, 4
_SAMPLED_PARTS, _SAMPLED_ELEMENTS = 64, 1024


class Part(NamedTuple):
    """An array or a slice of it, with more error than it is allowed."""

    comparison: Comparison
    array: int  # its index among the results
    at: tuple[int | slice, ...]  # the index of the slice, which is empty for the whole array
    mask: np.ndarray  # the elements of the array that it is measured on
    error: float  # the L2 error, relative to the part's own norm
    # Set only if the part's own norm is noise: its error relative to a typical part's norm.
    over_typical: float | None
    is_zero: bool  # whether the policy has flushed it to zero
    is_from_flips: bool  # whether its error is ordinary once all decisions are held as in fp32

    @property
    def severity(self) -> float:
        return self.error if self.over_typical is None else self.over_typical


class _Thresholds(NamedTuple):
    limit: float  # the relative error beyond which a part is wrong
    usual: float  # the relative error of a healthy part


def find_wrong_parts(found: Comparison) -> list[Part]:
    """Returns the parts with too much error, worst first.

    Each array gives at most two: its worst part that flipped decisions explain, and its worst part
    that they do not.
    """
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
            # If the whole array is reported and most slices are off, naming one slice would imply
            # that the others are fine.
            wholes = [(part.array, part.is_from_flips) for part in parts if not part.at]
            if among.any() and not (is_widespread and (each.pair.index, is_from_flips) in wholes):
                number = np.where(among, each.errors / allowed, 0).argmax()
                parts.append(each.part(int(number), is_from_flips))
    worst: dict[tuple[int, bool], Part] = {}
    for part in sorted(parts, key=lambda part: -part.severity):
        worst.setdefault((part.array, part.is_from_flips), part)
    return list(worst.values())


def flips_explain(found: Comparison) -> bool:
    """Whether flipped decisions explain the overall error.

    They do if simulated rounding reproduces the error, and the error becomes ordinary when every
    decision is made as in fp32.
    """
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
        """Returns a boolean array that is false at fill values, such as an attention mask's.

        A fill value is one that is large and equal in both runs.
        """
        sizes = np.abs(self.exact)
        # A clipped value is also equal in both runs, but unlike a fill value it has others near it.
        return sizes <= max(2 * float(sizes.max(initial=0, where=self.ours != self.exact)), 1)

    def without_fill(self) -> np.ndarray:
        return np.where(self.mask(), self.exact, 0)

    def difference(self, results: Sequence[Array]) -> np.ndarray:
        """Returns this array in the results of another run, minus its fp32 value."""
        array = on_host(results[self.index])
        with np.errstate(all="ignore"):
            return np.where(array == self.exact, 0, array - self.exact)


@dataclasses.dataclass
class _Partition:
    """An array cut into one part for each index along `axes`, with statistics for each part."""

    pair: _Pair
    axes: Axes
    sizes: np.ndarray  # L2 norms in fp32
    errors: np.ndarray  # L2 norms of the differences from fp32
    # Whether the parts may be single units, whose gradients depend on few numbers and so may be
    # near zero or noisy.
    are_units: bool
    # How far rounding moves each part, divided by the relative size of that rounding.
    sensitivities: np.ndarray | float = 0.0

    def distances(self, results: Sequence[Array]) -> np.ndarray:
        """How far each part is from fp32 in the results of another run."""
        return _norms(self.pair.difference(results), self.axes)

    def allowed(self, thresholds: _Thresholds) -> np.ndarray:
        """Returns the largest L2 error that each part may have without counting as wrong."""
        is_noise, differs = self._is_noise(), self.errors > 0
        if is_noise[differs & (self.sizes > 0)].sum() > (self.sizes > 0).sum() / 2:
            return np.full_like(self.sizes, np.inf)
        limit = thresholds.limit * (_ROOM_FOR_UNITS if self.are_units else 1)
        own = limit * self.sizes
        if (self.errors > own).any():
            # With more parts, or fewer numbers in each, some part is likelier to be near zero by
            # chance.
            chance = thresholds.usual * (own.size / _CHANCE) ** (1 / self._degrees_of_freedom)
            predicted = self.pair.comparison.reference.spacing * self.sensitivities
            own = np.maximum(own, np.minimum(chance * self.sizes, _TIMES_PREDICTED * predicted))
        among_peers = limit * np.maximum(self.sizes, self._typical_size())
        return np.minimum(np.where(is_noise, np.inf, own), among_peers)

    def explained_by_flips(self, allowed: np.ndarray) -> np.ndarray:
        """For each part, whether its error comes only from decisions that rounding flips."""
        found, none = self.pair.comparison, np.zeros(self.errors.shape, bool)
        # An error this large in a whole array cannot come from near ties alone.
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
        # Parts that are multiples of one vector, as in the gradient of a single example, have one
        # degree of freedom each.
        units = sample[lengths > 0] / lengths[lengths > 0, None]
        return np.minimum(numbers, len(units) ** 2 / (np.abs(units @ units.conj().T) ** 2).sum())


def _partitions(pair: _Pair) -> Iterator[_Partition]:
    """Yields the whole array as one part, and then each way to cut it."""
    shape = pair.exact.shape
    are_units: dict[Axes, bool] = {(): False}
    if pair.comparison.measure == "output":
        # Cut outputs by example and by row. The rows of a vector are its elements.
        leading = tuple(range(max(len(shape) - 1, 1)))[: len(shape)]
        are_units[leading[:1]] = are_units[leading] = False
    else:
        # Cut gradients along short leading axes, which may stack layers or experts.
        for axes in [(0,), (1,), (0, 1)]:
            if len(shape) > max(len(axes), axes[-1]) and all(shape[axis] > 1 for axis in axes):
                count = math.prod(shape[axis] for axis in axes)
                size = pair.exact.size // count
                if count**2 <= size or count <= min(size / 2, _MAX_UNITS):
                    are_units[axes] = count**2 > size
    # Compute the norms of the finest cut once, and derive all other cuts from them.
    finest = tuple(sorted({axis for axes in are_units for axis in axes}))
    arrays = pair.without_fill(), pair.difference(pair.comparison.results)
    both = [_norms(x, finest).reshape([shape[axis] for axis in finest]) for x in arrays]
    for axes, units in are_units.items():
        sizes, errors = (_norms(x, tuple(map(finest.index, axes))) for x in both)
        yield _Partition(pair, axes, sizes, errors, units)


def _thresholds(found: Comparison, partitions: Sequence[_Partition]) -> _Thresholds:
    # Take the smaller estimate: one wrong array may inflate the overall error, and many noisy
    # arrays may inflate the median.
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
    # Jitter several times, because one run may leave a single number unchanged by chance.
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
