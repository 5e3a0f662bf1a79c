"""Which arrays of an optimizer's state are moments that may be stored in 8 bits.

The type of an optax state names the candidates. But any optimizer may borrow that type, and later
steps may do anything with the result. So the update is traced once, and a state qualifies only if
the data flow shows that it is used as Adam uses its own:

- A signed moment decays, so that rounding errors fade. A copy of the weights would not.
- A variance goes under a root or into a maximum, so it is not negative.
- Neither is updated from the other. AdaBelief's variance would fill with the momentum's rounding.
- They meet only elementwise steps and reductions. Muon's matmuls lift noise to the signal's size.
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
from mpjax._src.ir import calls, equations, kinds
from mpjax._src.ir.kinds import Kind
from mpjax._src.optim.states import find_nodes, traced_update
from mpjax._src.util.dtypes import PyTree

_PLAIN = "elementwise", "optimization_barrier"  # beside those that `kinds` knows


class Fields(NamedTuple):
    """The names of the moments in one type of optax state."""

    signed: tuple[str, ...] = ()
    positive: tuple[str, ...] = ()
    is_wide: bool = False  # never qualifies, but version 0.2.0 has stored it in 8 bits

    @property
    def names(self) -> tuple[str, ...]:
        return *self.positive, *self.signed

    def get(self, node: PyTree) -> list[PyTree]:
        return [getattr(node, name) for name in self.names]

    def replace(self, node: PyTree, values: Sequence[PyTree]) -> PyTree:
        return node._replace(**dict(zip(self.names, values, strict=True)))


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
    # What has happened on the way to it.
    DECAYED = enum.auto()
    ROOTED = enum.auto()
    MIXED = enum.auto()

    LINEAR = LINEAR_IN_SIGNED | LINEAR_IN_POSITIVE


def qualifying(tx: optax.GradientTransformation, params: PyTree, state: PyTree) -> list[bool]:
    """For each node of `state` whose type is in `FIELDS`, whether its moments may have 8 bits."""
    count = len(find_nodes(tuple(FIELDS), state))
    if (traced := traced_update(tx, params, state)) is None:
        return [False] * count
    return [_qualifies(*traced, state, n) for n in range(count)]


def _qualifies(jaxpr: PyTree, results: PyTree, state: PyTree, index: int) -> bool:
    def moments(state: PyTree, names: Sequence[str]) -> list[PyTree]:
        node = find_nodes(tuple(FIELDS), state)[index]
        return jax.tree.leaves([getattr(node, name) for name in names])

    fields = FIELDS.get(type(find_nodes(tuple(FIELDS), state)[index]), Fields(is_wide=True))
    inputs = dict.fromkeys(range(len(jaxpr.in_avals)), _Flow.NONE)
    places = jax.tree.unflatten(jax.tree.structure(state), range(len(jax.tree.leaves(state))))
    for names, flow in ((fields.signed, _Flow.SIGNED), (fields.positive, _Flow.POSITIVE)):
        linear = _Flow[f"LINEAR_IN_{flow.name}"]
        inputs |= dict.fromkeys(moments(places, names), flow | linear)
    outputs = calls.propagate(jaxpr, list(inputs.values()), _Flow.NONE, _step)
    updates, new = results.unflatten(outputs)
    signed, positive = moments(new, fields.signed), moments(new, fields.positive)
    return (
        not (fields.is_wide or _Flow.MIXED in _union(outputs))
        and all(_Flow.DECAYED in x and _Flow.POSITIVE not in x for x in signed)
        and _Flow.SIGNED not in _union(positive)
        and (not positive or _Flow.ROOTED in _union(jax.tree.leaves(updates)))
    )


def _union(flows: Sequence[_Flow]) -> _Flow:
    return functools.reduce(operator.or_, flows, _Flow.NONE)


def _step(eqn: JaxprEqn, operands: list[_Flow]) -> list[_Flow]:
    flow, name = _union(operands), eqn.primitive.name
    factors = eqn.invars[name == "div" :] if kinds.is_a(eqn, Kind.PRODUCT) else []
    is_scaled = any(not equations.shape(x) for x in factors)
    if is_scaled and _Flow.LINEAR_IN_SIGNED in flow:
        flow |= _Flow.DECAYED
    if name in ("sqrt", "rsqrt", "max") and _Flow.LINEAR_IN_POSITIVE in flow:
        flow |= _Flow.ROOTED
    if not (is_scaled or kinds.is_a(eqn, Kind.LINEAR | Kind.LAYOUT | Kind.SELECTION)):
        flow &= ~_Flow.LINEAR
    is_plain = kinds.is_a(eqn, Kind.ELEMENTWISE | Kind.LAYOUT | Kind.REDUCTION) or name in _PLAIN
    if flow and not is_plain and any(map(equations.shape, eqn.outvars)):
        flow |= _Flow.MIXED
    return [flow] * len(eqn.outvars)
