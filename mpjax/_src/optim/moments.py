"""Which arrays of an optimizer's state are moments that may be stored in 8 bits.

The type of an optax state names the candidates. But any optimizer may borrow that type, and later
steps may do anything with the result. So the update is traced once, and a state qualifies only if
the data flow shows that it is used as Adam uses its own:

- A signed moment decays, so that rounding errors fade, and no weight is subtracted from it.
- A variance goes under a root, or is itself a maximum, so it is not negative.
- Neither is updated from the other. AdaBelief's variance would fill with the momentum's rounding.
- No root or divisor is a difference of moments, which would be mostly rounding error.
- They meet only elementwise steps and reductions. Muon's matmuls lift noise to the signal's size.

The check does not read hyperparameters, and a momentum that decays unusually slowly keeps more
rounding error.
"""

import enum
import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import optax
from jax.extend.core import JaxprEqn

from mpjax._src.compat import optax_internals
from mpjax._src.ir import equations, kinds
from mpjax._src.ir.calls import propagate, union
from mpjax._src.ir.kinds import Kind
from mpjax._src.optim.states import TracedUpdate
from mpjax._src.util.dtypes import PyTree

_LINEAR = "complex", "conj", "imag", "optimization_barrier", "real"  # beside those in `kinds`


class Fields(NamedTuple):
    """The names of the moments in one type of optax state."""

    signed: tuple[str, ...] = ()
    positive: tuple[str, ...] = ()
    is_wide: bool = False  # never qualifies, but version 0.2.0 has stored it in 8 bits

    def get(self, node: PyTree) -> list[PyTree]:
        return [getattr(node, name) for name in self.positive + self.signed]

    def replace(self, node: PyTree, values: Sequence[PyTree]) -> PyTree:
        return node._replace(**dict(zip(self.positive + self.signed, values, strict=True)))


FIELDS = {
    optax.ScaleByAdamState: Fields(("mu",), ("nu",)),
    optax.ScaleByAmsgradState: Fields(("mu",), ("nu", "nu_max")),
    optax.ScaleByBeliefState: Fields(("mu",), ("nu",), is_wide=True),
    optax.ScaleByAdanState: Fields(("m", "v"), ("n",)),
    optax.contrib.ScaleByAdemamixState: Fields(("m1",), ("nu",)),  # `m2` changes too slowly
    optax.ScaleByLionState: Fields(("mu",)),
    optax.ScaleByNovogradState: Fields(("mu",)),
    optax.contrib.MuonState: Fields(("mu",), is_wide=True),
    optax.TraceState: Fields(("trace",)),
    optax.ScaleByRmsState: Fields(positive=("nu",)),
    optax_internals.ScaleByRmsWithCountState: Fields(positive=("nu",)),
}


class _Flow(enum.Flag):
    """What a value has to do with the old moments of one state."""

    NONE = 0
    SIGNED = enum.auto()  # it depends on a signed moment
    POSITIVE = enum.auto()  # it depends on a variance
    # It is such a moment times a scalar, plus other terms.
    LINEAR_IN_SIGNED = enum.auto()
    LINEAR_IN_POSITIVE = enum.auto()
    WEIGHT = enum.auto()  # it is a parameter
    # What has happened on the way to it.
    DECAYED = enum.auto()
    ROOTED = enum.auto()
    MAXIMUM = enum.auto()
    DIFFERENCE = enum.auto()
    MAGNIFIED = enum.auto()  # the moments' rounding errors may have grown

    MOMENT = SIGNED | POSITIVE
    LINEAR = LINEAR_IN_SIGNED | LINEAR_IN_POSITIVE


def qualifying(traced: TracedUpdate, state: PyTree) -> list[bool]:
    """For each node of `state` whose type is in `FIELDS`, whether its moments may have 8 bits."""
    return [_qualifies(traced, n) for n in range(len(states_in(state)))]


def has_moments(node: object) -> bool:
    return type(node) in FIELDS


def states_in(state: PyTree) -> list[PyTree]:
    """The optax states in a tree that have moments."""
    return list(filter(has_moments, jax.tree.leaves(state, has_moments)))


def _qualifies(traced: TracedUpdate, index: int) -> bool:
    def moments(state: PyTree, names: Sequence[str]) -> list[PyTree]:
        return jax.tree.leaves([getattr(states_in(state)[index], name) for name in names])

    flows = [_Flow.NONE] * traced.inputs.num_leaves
    _, state, params = traced.inputs.unflatten(range(len(flows)))
    fields = FIELDS[type(states_in(state)[index])]
    for places, flow in (
        (moments(state, fields.signed), _Flow.SIGNED | _Flow.LINEAR_IN_SIGNED),
        (moments(state, fields.positive), _Flow.POSITIVE | _Flow.LINEAR_IN_POSITIVE),
        (jax.tree.leaves(params), _Flow.WEIGHT),
    ):
        for n in places:
            flows[n] = flow
    outputs = propagate(traced.jaxpr, flows, _Flow.NONE, _step)
    updates, new = traced.outputs.unflatten(outputs)
    signed, positive = moments(new, fields.signed), moments(new, fields.positive)
    is_rooted = _Flow.ROOTED in union(jax.tree.leaves(updates), _Flow.NONE)
    return (
        _Flow.MAGNIFIED not in union(outputs, _Flow.NONE)
        and all(_Flow.DECAYED in x and _Flow.POSITIVE not in x for x in signed)
        and all(_Flow.SIGNED not in x and (is_rooted or _Flow.MAXIMUM in x) for x in positive)
    )


def _step(eqn: JaxprEqn, operands: list[_Flow]) -> list[_Flow]:
    flow, name = union(operands, _Flow.NONE), eqn.primitive.name
    factors = eqn.invars[name == "div" :] if kinds.is_a(eqn, Kind.PRODUCT) else []
    is_scaled, is_root = any(not equations.shape(x) for x in factors), name in ("sqrt", "rsqrt")
    is_plain = kinds.is_a(eqn, Kind.ELEMENTWISE | Kind.LAYOUT | Kind.REDUCTION)
    is_plain |= name in (*_LINEAR, "elementwise")
    events = {
        _Flow.DECAYED: is_scaled and _Flow.LINEAR_IN_SIGNED in flow,
        _Flow.ROOTED: is_root and _Flow.LINEAR_IN_POSITIVE in flow,
        _Flow.MAXIMUM: name == "max" and _Flow.LINEAR_IN_POSITIVE in flow,
        _Flow.DIFFERENCE: name == "sub"
        and _Flow.SIGNED in flow
        and all(x & _Flow.MOMENT for x in operands),
        _Flow.MAGNIFIED: ((is_root or name == "div") and _Flow.DIFFERENCE in operands[-1])
        or (name == "sub" and _Flow.LINEAR_IN_SIGNED | _Flow.WEIGHT in flow)
        or (flow & _Flow.MOMENT and not is_plain and any(map(equations.shape, eqn.outvars))),
    }
    if kinds.is_a(eqn, Kind.SELECTION):  # `max(x, 0)` says that `x` may be negative
        flow &= functools.reduce(operator.and_, operands[name == "select_n" :]) | ~_Flow.LINEAR
    elif not (is_scaled or name in _LINEAR or kinds.is_a(eqn, Kind.LINEAR | Kind.LAYOUT)):
        flow &= ~_Flow.LINEAR
    if not (kinds.is_a(eqn, Kind.LAYOUT) or equations.is_conversion(eqn)):
        flow &= ~_Flow.WEIGHT
    return [union((event for event, is_met in events.items() if is_met), flow)] * len(eqn.outvars)
