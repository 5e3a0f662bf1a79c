"""Divides an error among the sources of rounding, including each one's downstream effects.

One backward pass from random cotangents estimates the error of every source, to first order. That
estimate misses a choice that flips, or an effect that saturates. So where the error is large,
groups of sources are then rounded alone and measured, and the worst group is bisected repeatedly.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr

from mpjax._src.audit.comparison import Comparison, Limits, distance, norm
from mpjax._src.audit.parts import Part
from mpjax._src.audit.program import checkpointed
from mpjax._src.audit.reference import CANNOT_TRANSFORM, Linearization, Simulation
from mpjax._src.audit.sites import Source
from mpjax._src.compat import jax_internals
from mpjax._src.util.dtypes import FLOAT32, is_inexact

NOT_FINITE = 1e30  # the error of a source that causes a NaN
# Independent errors add in squares. If their plain sum is over 4 standard deviations (16 in
# squares), they are taken to share one sign, and the plain sum is used.
_COHERENT = 16


class Blame(NamedTuple):
    """What each source contributes to an error."""

    # The relative error if only that source rounds. The squares add up, roughly.
    errors: dict[Source, float]
    culprits: list[Source]  # the sources whose own error is beyond the limits, worst first

    def shares(self) -> dict[Source, float]:
        """Each source's share of the squared error."""
        shares = _normalised(np.square(list(self.errors.values())))
        return dict(zip(self.errors, map(float, shares), strict=True))


def find_blame(found: Comparison, part: Part | None = None) -> Blame:
    """Explains the overall error of a comparison, or the error of one part."""
    sources, error, limits = list(found.reference.sources), found.error, found.reference.limits
    if part:
        error, limits = part.error, Limits(*[min(part.error, 1) / 4] * 2)
    if not sources or not error or found.reference.has_nan:
        return Blame({}, [])
    trials = _Trials(found, part)
    if (linear := trials.first_order_errors()) is None:
        errors = trials.bisect(np.zeros(len(sources)), error, 0)
        is_culprit = errors > limits.rough
    elif np.isinf(linear).any() and error == math.inf:  # an overflow, which the report names
        errors, is_culprit = linear, np.zeros(len(sources), bool)
    elif error == math.inf:  # rounding has taken a value out of a function's domain
        errors = trials.bisect(linear, error, NOT_FINITE)
        is_culprit = errors >= NOT_FINITE
    else:
        limit = np.where(linear > limits.smooth, limits.smooth, limits.rough)
        errors = trials.bisect(linear, error, limit.min())
        is_culprit = errors > limit
    culprits = [n for n in np.argsort(-errors) if is_culprit[n]]
    # Confirm the culprits with a run: errors within a group are only estimates, and an error that a
    # rewriting pass introduces belongs to no source.
    expected = min(math.hypot(*errors[culprits]), NOT_FINITE)
    if culprits and trials.error(np.array(culprits)) < expected / 2:
        culprits = []
    return Blame(dict(zip(sources, errors.tolist(), strict=True)), [sources[n] for n in culprits])


class _Trials:
    """Simulated runs in which only some sources round. A source is given by its index."""

    def __init__(self, found: Comparison, part: Part | None) -> None:
        self._found, self._part = found, part
        self._expected = self._measured(found.reference.results)
        self._all_off = np.zeros((len(found.reference.sources), 2), FLOAT32)
        self._simulation = functools.cache(lambda: self._trace(Simulation))

    def error(self, sources: np.ndarray) -> float:
        """The relative error if these sources round, and no others."""
        switches = self._all_off.copy()
        switches[sources] = 1
        return distance(jax_internals.evaluate(self._simulation(), switches), self._expected) or 0.0

    def first_order_errors(self) -> np.ndarray | None:
        """Estimates each source's error, unless JAX cannot differentiate the program."""
        size, off, random = norm(self._expected) or 1.0, self._all_off, np.random.default_rng(0)
        signs = [random.integers(2, size=x.shape, dtype=np.int8) * 2 - 1 for x in self._expected]

        def projections(switches: Array, *signs: Array) -> list[Array]:
            return list(map(_projection, signs, jax_internals.evaluate(jaxpr, switches)))

        def total(*args: Array) -> Array | float:
            return sum(jax_internals.evaluate(projected, *args)) / size

        try:
            jaxpr = self._trace(Linearization)
            projected = checkpointed(jax.make_jaxpr(projections)(off, *signs))
            gradient = jax.make_jaxpr(jax.grad(total))(off, *signs)
        except CANNOT_TRANSFORM:
            return None
        (found,) = jax_internals.evaluate(gradient, off, *signs)
        sums, squares = np.nan_to_num(np.asarray(found, np.float64), nan=np.inf, posinf=np.inf).T
        with np.errstate(over="ignore"):
            return np.sqrt(np.where(sums**2 > _COHERENT * squares, sums**2, squares))

    def bisect(self, linear: np.ndarray, error: float, limit: float) -> np.ndarray:
        """Measures each source's error in O(log n) runs, splitting groups that are above `limit`.

        Within a group that is not split further, the first-order estimates divide the error.
        """
        groups = [(error, np.argsort(-linear, kind="stable"))]
        for _ in range(math.ceil(math.log2(len(linear))) + 3):
            sizes = [whole if len(members) > 1 else -1 for whole, members in groups]
            if max(sizes) <= limit:
                break
            whole, members = groups.pop(sizes.index(max(sizes)))
            for half in np.split(members, [_split_point(linear[members], whole)]):
                found = self.error(half)
                groups.append((found if found < math.inf else error, half))
        errors = np.zeros(len(linear))
        for whole, members in groups:
            errors[members] = min(whole, NOT_FINITE) * np.sqrt(_normalised(linear[members] ** 2))
        return errors

    def _trace(self, kind: type[Simulation]) -> ClosedJaxpr:
        """A jaxpr from the switches to the measured results."""
        trace = jax.make_jaxpr(lambda on: self._measured(self._found.simulate(on, kind)))
        return trace(self._all_off)

    def _measured(self, results: list[Array]) -> list[Array]:
        """The results whose error counts."""
        if self._part is None:
            return list(filter(is_inexact, results))
        return [jnp.where(self._part.mask, results[self._part.array], 0)]


@jax.jit
def _projection(signs: Array, result: Array) -> Array:
    return jnp.sum(signs * jnp.real(result).astype(FLOAT32))


def _split_point(linear: np.ndarray, measured: float) -> int:
    """Returns the index at which to split a group of sources that is sorted by estimated error.

    The split halves the estimated squared error if the estimates explain the measured error, and
    otherwise halves the number of sources.
    """
    if np.linalg.norm(linear) <= measured / 4:
        return len(linear) // 2
    return min(int(np.searchsorted(np.cumsum(_normalised(linear**2)), 0.5)) + 1, len(linear) - 1)


def _normalised(weights: np.ndarray) -> np.ndarray:
    """Scales weights to sum to one. If some are infinite or all are zero, those share equally."""
    if np.isinf(weights).any() or not weights.any():
        weights = weights == weights.max(initial=0)
    return weights / weights.sum()
