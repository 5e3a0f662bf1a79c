"""Finding the parts that are wrong, which a pooled error hides if they are small.

A large relative error is no fault if the true value is only fp32's noise, as the gradient of a
key's bias is, or if rounding has tipped a near tie. Each excuse is checked by running the program.
"""

import functools
import math
import statistics
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mpjax import _dtypes
from mpjax._audit import comparison, parts
from mpjax._audit.comparison import Comparison, Reference
from mpjax._audit.parts import Cut, Pair, Part, Standard
from mpjax._audit.program import Run
from mpjax._audit.reference import LANES, Jitter, Simulation, SimulationWithoutFlips
from mpjax._dtypes import FLOAT32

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
    spacing = max(_dtypes.spacing(source.dtype) for source in reference.sources)
    # One wrong array may make the pooled error large, and many noisy ones the median.
    wholes = [cut.errors[0] / cut.sizes[0] for cut in cuts if not cut.axes and cut.sizes[0]]
    usual = min(error, statistics.median_low(wholes or [error]))
    least, most = _FP8_LIMITS if spacing > _dtypes.spacing(_dtypes.BFLOAT16) else _LIMITS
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
        if (comparison.distance(free, exact) or 0) < error / 2:
            return False
        held = self._simulation(SimulationWithoutFlips)
        return held is not None and (comparison.distance(held, exact) or 0) < min(limit, error / 2)

    def _cuts(self) -> list[Cut]:
        cuts_of = parts.of_gradient if self._is_gradient else parts.of_result
        arrays = enumerate(zip(self._found.results, self._reference.results, strict=True))
        pairs = (Pair(n, *both) for n, both in arrays if comparison.is_inexact(both[1]))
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
