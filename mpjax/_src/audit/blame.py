"""How much error each source of rounding causes, through everything downstream of it.

One backward pass from random cotangents estimates that for all sources, to first order. It cannot
see a choice that flips, or an effect that saturates. So where the error is large, groups of sources
are then rounded alone and measured, and the worst group is halved again and again.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr

from mpjax._src.audit import comparison, interpreter
from mpjax._src.audit.comparison import Reference
from mpjax._src.audit.program import Run
from mpjax._src.audit.reference import Linearization, Simulation
from mpjax._src.audit.sites import Source
from mpjax._src.compat import jax_internals
from mpjax._src.util import dtypes as dtypes_lib
from mpjax._src.util.dtypes import FLOAT32

# Independent errors add in squares. A sum that is 4 deviations beyond that has one sign throughout.
_COHERENT = 16
NOT_FINITE = 1e30  # the error of a source that causes a NaN
_COARSEST = 0.05  # with fp8's own spacing, even a result that is half noise would pass


class Limits(NamedTuple):
    """Relative errors that are well beyond ordinary rounding."""

    smooth: float
    # A gradient jumps wherever rounding flips a ReLU, so its error goes as the root of the spacing.
    rough: float

    @classmethod
    def of(cls, sources: Sequence[Source], *, is_gradient: bool) -> "Limits":
        spacing = max((dtypes_lib.spacing(source.dtype) for source in sources), default=0.0)
        spacing = min(spacing, _COARSEST)
        smooth = max(4 * spacing, 0.01)
        if is_gradient:
            return cls(2 * smooth, max(2 * spacing**0.5, 2 * smooth))
        return cls(smooth, smooth)


class Blame(NamedTuple):
    errors: dict[Source, float]  # relative, of each source alone. Their squares add up, roughly
    culprits: list[Source]  # those beyond the limits, worst first

    def shares(self) -> dict[Source, float]:
        parts = _normalised(np.square(list(self.errors.values())))
        return dict(zip(self.errors, map(float, parts), strict=True))


def find(reference: Reference, args: Sequence[Array], error: float, limits: Limits) -> Blame:
    """`error` is the policy's real one, and `args` are the arguments that it ran on."""
    sources, run = list(reference.sources), reference.run._replace(args=args)
    if not sources or not error or not reference.is_finite:
        return Blame({}, [])
    linear = _to_first_order(reference, run)
    if linear is None:
        errors = _measured(reference, run, np.zeros(len(sources)), error, 0)
        is_culprit = errors > limits.rough
    elif np.isinf(linear).any() and error == math.inf:  # an overflow, which the report names
        errors, is_culprit = linear, np.zeros(len(sources), bool)
    elif error == math.inf:  # rounding has taken a value out of a function's domain
        errors = _measured(reference, run, linear, error, NOT_FINITE)
        is_culprit = errors >= NOT_FINITE
    else:
        limit = np.where(linear > limits.smooth, limits.smooth, limits.rough)
        errors = _measured(reference, run, linear, error, limit.min())
        is_culprit = errors > limit
    worst_first = [sources[n] for n in np.argsort(-errors) if is_culprit[n]]
    # Within a group the errors are only estimates, and a rewrite's error is in no source at all.
    if worst_first:
        switches = jnp.asarray(_switches(reference, np.flatnonzero(is_culprit)))
        results = reference.counted(reference.simulated(Simulation, run, switches))
        alone = comparison.distance(results, reference.counted(reference.results))
        if min(alone or 0, NOT_FINITE) < min(math.hypot(*errors[is_culprit]), NOT_FINITE) / 2:
            worst_first = []
    by_source = dict(zip(sources, map(float, errors), strict=True))
    return Blame(by_source, worst_first)


def _traced(kind: type[Simulation], reference: Reference, run: Run) -> ClosedJaxpr:
    """A jaxpr from the switches to the floating results."""

    def simulate(switches: Array) -> list[Array]:
        return reference.counted(reference.simulated(kind, run, switches))

    return jax.make_jaxpr(simulate)(_switches(reference, []))


def _switches(reference: Reference, on: Sequence[int] | np.ndarray) -> np.ndarray:
    switches = np.zeros((len(reference.sources), 2), FLOAT32)
    switches[on] = 1
    return switches


@jax.jit
def _projection(signs: Array, result: Array) -> Array:
    return jnp.sum(signs * jnp.real(result).astype(FLOAT32))


def _to_first_order(reference: Reference, run: Run) -> np.ndarray | None:
    """`None` if the program has a step that JAX cannot differentiate, such as a callback."""
    size = comparison.norm(reference.counted(reference.results)) or 1.0
    random = np.random.default_rng(0)

    def projections(switches: Array, *signs: Array) -> list[Array]:
        return list(map(_projection, signs, jax_internals.evaluate(jaxpr, switches)))

    def total(*args: Array) -> Array | float:
        return sum(jax_internals.evaluate(projected, *args)) / size

    try:
        jaxpr, off = _traced(Linearization, reference, run), _switches(reference, [])
        signs = [random.integers(2, size=x.shape, dtype=np.int8) * 2 - 1 for x in jaxpr.out_avals]
        projected = interpreter.checkpointed(jax.make_jaxpr(projections)(off, *signs))
        gradient = jax.make_jaxpr(jax.grad(total))(off, *signs)
    except (NotImplementedError, TypeError, ValueError, AssertionError):
        return None
    (found,) = jax_internals.evaluate(gradient, off, *signs)
    sums, squares = np.nan_to_num(np.asarray(found, np.float64), nan=np.inf, posinf=np.inf).T
    with np.errstate(over="ignore"):
        return np.sqrt(np.where(sums**2 > _COHERENT * squares, sums**2, squares))


def _measured(
    reference: Reference, run: Run, linear: np.ndarray, error: float, limit: float
) -> np.ndarray:
    """Shares out the error, after splitting the groups above `limit` in O(log n) runs."""
    groups = [(error, np.argsort(-linear, kind="stable"))]
    simulation = functools.cache(lambda: _traced(Simulation, reference, run))
    expected = reference.counted(reference.results)
    for _ in range(math.ceil(math.log2(len(linear))) + 3):
        worst = max(range(len(groups)), key=lambda n: groups[n][0] if len(groups[n][1]) > 1 else -1)
        if len(groups[worst][1]) == 1 or groups[worst][0] <= limit:
            break
        whole, members = groups.pop(worst)
        for part in np.split(members, [_middle(linear[members], whole)]):
            results = jax_internals.evaluate(simulation(), _switches(reference, part))
            found = comparison.distance(results, expected) or 0.0
            groups.append((found if found < math.inf else error, part))
    errors = np.zeros(len(linear))
    for whole, members in groups:
        errors[members] = min(whole, NOT_FINITE) * np.sqrt(_normalised(linear[members] ** 2))
    return errors


def _middle(linear: np.ndarray, measured: float) -> int:
    """By the estimates, worst first, if they explain what was measured. Otherwise by count."""
    if np.linalg.norm(linear) <= measured / 4:
        return len(linear) // 2
    return min(int(np.searchsorted(np.cumsum(_normalised(linear**2)), 0.5)) + 1, len(linear) - 1)


def _normalised(weights: np.ndarray) -> np.ndarray:
    """Parts that sum to one. Infinite weights share the whole, and so do weights of zero alone."""
    if np.isinf(weights).any() or not weights.any():
        weights = weights == weights.max(initial=0)
    return weights / weights.sum()
