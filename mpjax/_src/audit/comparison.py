"""Cutting arrays into rows and stacked layers, and saying how much error each part is allowed.

Comparing what a policy really computes with fp32: values, turns of loops, and choices.

Finding the parts that are wrong, which a pooled error hides if they are small.

A large relative error is no fault if the true value is only fp32's noise, as the gradient of a
key's bias is, or if rounding has tipped a near tie. Each excuse is checked by running the program.
"""

import collections
import functools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mpjax._src.audit.interpreter import Interpreter, Log
from mpjax._src.audit.program import Run
from mpjax._src.audit.reference import LANES, Float32, Jitter, Simulation, SimulationWithoutFlips
from mpjax._src.util import dtypes as dtypes_lib
from mpjax._src.util.dtypes import BFLOAT16, FLOAT32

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


_MASK = 1e9  # a value as large, and the same in both runs, is a mask's fill: it would hide the rest
_BACKOFF = 16


class Loop(NamedTuple):
    """A `while_loop` that takes another number of turns than in fp32."""

    name: str  # the module's path, or the source line
    line: str
    turns: int
    turns_in_float32: int
    was_stopped: bool  # it had not ended by then

    @property
    def is_far_longer(self) -> bool:
        return self.turns > 2 * self.turns_in_float32 + 4


class Choices(NamedTuple):
    """The indices that a `top_k`, `argmax` or `argmin` picks, or the function's integer results."""

    name: str
    operation: str
    total: int
    changed_share: float

    @property
    def is_of_results(self) -> bool:
        return self.operation == "integer"


class Reference:
    """One run in fp32."""

    def __init__(self, run: Run) -> None:
        self.run, self.log = run, Log()
        interpreter = Float32(self.log)
        self.results = interpreter(run)
        self.sources, self.decides = interpreter.sources, interpreter.decides
        self.is_finite = distance(self.results, self.results) != math.inf
        self.part: Part | None = None

    def simulated(self, kind: type[Simulation], run: Run, switches: Array) -> list[Array]:
        """The results of its run, perhaps on other arguments, if some of its sources round."""
        return kind(self.sources, switches, self.log.turns)(run)

    def counted(self, results: Sequence[Array]) -> list[Array]:
        """What errors are measured on."""
        if self.part is None:
            return list(filter(is_inexact, results))
        return [jnp.where(self.part.counts, results[self.part.place], 0)]


class Comparison(NamedTuple):
    run: Run  # with the loss scale that it had
    error: float | None  # `None` if no result is floating
    is_finite: bool  # with no exception for masks
    loops: list[Loop]
    choices: list[Choices]
    results: list[Array]


def compare(run: Run, reference: Reference) -> Comparison:
    results = Interpreter(log := Log(), reference.log.turns)(run)
    error = distance(results, reference.results)
    loops = list(_loops(log, reference.log))
    choices = [*_choices(log, reference.log), *_integers(results, reference.results)]
    return Comparison(run, error, is_finite(results), loops, choices, results)


def compare_scaled(run: Run, reference: Reference, scale: float) -> Comparison:
    """For gradients. As in training, the scale falls while they overflow, down to 1."""
    while True:
        found = compare(run._replace(args=[FLOAT32.type(scale)]), reference)
        if found.is_finite or scale == 1 or not reference.is_finite:
            return found
        scale = max(scale / _BACKOFF, 1)


def distance(actual: Sequence[ArrayLike], expected: Sequence[ArrayLike]) -> float | None:
    """The relative L2 error over all floating arrays; infinite if it is not a number."""
    pairs = [pair for pair in zip(actual, expected, strict=True) if is_inexact(pair[1])]
    if not pairs:
        return None
    error, size = np.sum([_squares(*map(_on_host, pair)) for pair in pairs], axis=0)
    if not math.isfinite(error + size):
        return math.inf
    return math.sqrt(error / size) if size else math.inf if error else 0.0


def norm(arrays: Sequence[ArrayLike]) -> float:
    return math.sqrt(sum(_squares(x, x)[1] for x in map(_on_host, filter(is_inexact, arrays))))


def is_finite(arrays: Sequence[ArrayLike]) -> bool:
    return all(np.isfinite(_on_host(x)).all() for x in filter(is_inexact, arrays))


def is_inexact(value: ArrayLike) -> bool:
    return jnp.issubdtype(jnp.result_type(value), jnp.inexact)


def _on_host(value: ArrayLike) -> np.ndarray:
    return on_host(value).ravel()


def _squares(actual: np.ndarray, expected: np.ndarray) -> list[float]:
    if not np.abs(expected).max(initial=0) < _MASK:
        is_mask = (np.abs(expected) >= _MASK) & (actual == expected)
        actual, expected = actual[~is_mask], expected[~is_mask]
    with np.errstate(all="ignore"):
        sizes = np.abs(actual - expected), np.abs(expected)
    return [float(np.einsum("i,i", x, x, dtype=np.float64)) for x in sizes]


def _loops(log: Log, reference: Log) -> Iterator[Loop]:
    for line, turns in log.turns.items():
        if (usual := reference.turns.get(line)) and usual.total != turns.total:
            yield Loop(usual.name, line, turns.total, usual.total, turns.was_stopped)


def _choices(log: Log, reference: Log) -> Iterator[Choices]:
    totals, changes = collections.Counter[tuple[str, str]](), collections.Counter[tuple[str, str]]()
    for key, runs in reference.choices.items():
        for expected, actual in zip(runs, log.choices.get(key, ()), strict=False):
            # Their order within a row does not count. An index that both chose stands twice.
            both = np.sort(np.concatenate([expected, actual], -1))
            place = reference.names[key[0]], key[0][1]
            totals[place] += expected.size
            changes[place] += expected.size - int((both[..., 1:] == both[..., :-1]).sum())
    for (name, operation), total in (+totals).items():
        yield Choices(name, operation, total, changes[name, operation] / total)


def _integers(actual: Sequence[ArrayLike], expected: Sequence[ArrayLike]) -> Iterator[Choices]:
    pairs = zip(actual, expected, strict=True)
    differ = [np.asarray(a) != np.asarray(b) for a, b in pairs if not is_inexact(b)]
    if total := sum(each.size for each in differ):
        yield Choices("the results", "integer", total, int(sum(map(np.sum, differ))) / total)


# A part is wrong if its error is so many times the usual one, held within these limits.
_STANDS_OUT, _LIMITS, _FP8_LIMITS = 12, (0.1, 0.5), (0.4, 0.8)
_JITTER_BITS = 20, 19, 18  # few enough to show above fp32's 23, and too many to flip much
_MOST_FROM_FLIPS = 0.5  # an untrained ResNet's gradients are off by a fifth, also by hand
# A gradient that only a norm's epsilon keeps from zero magnifies rounding by 1e4 or more.
_MOST_GAIN_OF_GRADIENTS, _MOST_GAIN_OF_RESULTS = 1e4, 5e4


def _standard(
    reference: Reference, error: float, cuts: Sequence[Cut], is_gradient: bool
) -> Standard:
    """docs/audit.md has the healthy models' errors, from which the limits are set."""
    spacing = max(dtypes_lib.spacing(source.dtype) for source in reference.sources)
    # One wrong array may make the pooled error large, and many noisy ones the median.
    wholes = [cut.errors[0] / cut.sizes[0] for cut in cuts if not cut.axes and cut.sizes[0]]
    usual = min(error, statistics.median_low(wholes or [error]))
    least, most = _FP8_LIMITS if spacing > dtypes_lib.spacing(BFLOAT16) else _LIMITS
    limit = min(max(_STANDS_OUT * usual, least), most)
    most_gain = _MOST_GAIN_OF_GRADIENTS if is_gradient else _MOST_GAIN_OF_RESULTS
    usual = max(usual, spacing if is_gradient else spacing / 2)
    return Standard(limit, min(usual, limit), spacing, most_gain)


class Judgement:
    """Of the results, or of the gradients.

    Attributes:
      wrong: the worst part of each array that has a wrong one, worst first.
      tipped: the same for those that are wrong only because rounding flips a decision.
    """

    def __init__(self, found: Comparison, reference: Reference, *, is_gradient: bool) -> None:
        self._found, self._reference, self._is_gradient = found, reference, is_gradient
        run = reference.run._replace(args=found.run.args)
        self._simulation = functools.cache(functools.partial(_all_rounded, reference, run))
        self.wrong: list[Part] = []
        self.tipped: list[Part] = []
        if reference.sources and found.error and found.error < math.inf:
            cuts = self._cuts()
            self._standard = _standard(reference, found.error, cuts, is_gradient)
            self._sort_out(self._suspects(cuts))

    def is_from_flips(self, limit: float) -> bool:
        """Whether rounding gives the pooled error, but is within `limit` if no decision flips."""
        error, exact = self._found.error or 0, self._reference.results
        if error >= _MOST_FROM_FLIPS or (free := self._simulation(Simulation)) is None:
            return False
        if (distance(free, exact) or 0) < error / 2:
            return False
        held = self._simulation(SimulationWithoutFlips)
        return held is not None and (distance(held, exact) or 0) < min(limit, error / 2)

    def _cuts(self) -> list[Cut]:
        cuts_of = of_gradient if self._is_gradient else of_result
        arrays = enumerate(zip(self._found.results, self._reference.results, strict=True))
        pairs = (Pair(n, *both) for n, both in arrays if is_inexact(both[1]))
        return [cut for pair in pairs if pair.exact.size for cut in cuts_of(pair)]

    def _suspects(self, cuts: list[Cut]) -> list[Cut]:
        cuts = [cut for cut in cuts if (cut.errors > self._standard.limit * cut.sizes).any()]
        # One run may leave a lone number where it was, by chance.
        for bits in _JITTER_BITS:
            if cuts:
                moved = Jitter(bits, self._reference.log.turns)(self._reference.run)
                for cut in cuts:
                    cut.note_movement(moved[cut.pair.place], 2.0**-bits)
                cuts = [cut for cut in cuts if (cut.errors > cut.allowed(self._standard)).any()]
        return cuts

    def _sort_out(self, cuts: Sequence[Cut]) -> None:
        wrong: list[Part] = []
        tipped: list[Part] = []
        for cut in cuts:
            allowed = cut.allowed(self._standard)
            is_beyond, is_tipped = cut.errors > allowed, self._is_tipped(cut, allowed)
            is_widespread = (cut.errors > self._standard.limit * cut.sizes).mean() > 0.5
            for found, among in ((wrong, is_beyond & ~is_tipped), (tipped, is_beyond & is_tipped)):
                # If most slices of a wrong array are off, to name one would clear the others.
                is_named = any(part.place == cut.pair.place and not part.at for part in found)
                if among.any() and not (is_named and is_widespread):
                    worst = np.where(among, cut.errors / allowed, 0).argmax()
                    found.append(cut.part(int(worst), self._standard))
        self.wrong, self.tipped = _worst_of_each_array(wrong), _worst_of_each_array(tipped)

    def _is_tipped(self, cut: Cut, allowed: np.ndarray) -> np.ndarray:
        place, none = cut.pair.place, np.zeros(cut.errors.shape, bool)
        # So many flips are no near ties.
        is_wrecked = not cut.axes and cut.errors[0] > _MOST_FROM_FLIPS * cut.sizes[0]
        if (is_wrecked and cut.pair.exact.size > 1) or not self._reference.decides:
            return none
        if (free := self._simulation(Simulation)) is None:
            return none
        # The simulation need not flip the same ties, but it must do about as much harm.
        harm = (cut.distances(free[place]) / allowed).max()
        if harm < 0.5 or (held := self._simulation(SimulationWithoutFlips)) is None:
            return none
        is_ordinary = cut.distances(held[place]) / allowed < min(harm / 2, 1)
        return is_ordinary & (cut.errors / allowed < 2 * harm)


def _all_rounded(reference: Reference, run: Run, kind: type[Simulation]) -> list[Array] | None:
    """With every source rounding. `None` if a step cannot be mapped, such as a callback."""
    on = jnp.ones((len(reference.sources), 2), FLOAT32)
    simulate = functools.partial(reference.simulated, kind, run)
    try:
        if kind is Simulation:
            return simulate(on)
        return [lanes[1] for lanes in jax.vmap(simulate, axis_name=LANES)(jnp.stack([0 * on, on]))]
    except (NotImplementedError, TypeError, ValueError, AssertionError):
        return None


def _worst_of_each_array(found: Sequence[Part]) -> list[Part]:
    worst: dict[int, Part] = {}
    for part in sorted(found, key=lambda part: -part.size_of_error):
        worst.setdefault(part.place, part)
    return list(worst.values())
