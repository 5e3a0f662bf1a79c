"""The equations that look for a maximum's own bits among other values.

XLA may compute a value in other bits the second time, by fusing it differently. Then no element
equals the maximum that was saved, and a gradient is silently lost. So these are never recomputed.
"""

from jax.extend.core import JaxprEqn, Var

from mpjax._engine.jaxprs import equations, kinds
from mpjax._engine.jaxprs.kinds import Kind
from mpjax._engine.jaxprs.view import View

_EXTREMES = frozenset({"reduce_max", "reduce_min"})
_COMPARISONS = frozenset({"eq", "ge", "gt", "le", "lt", "ne", "sign"})


def find(view: View) -> set[JaxprEqn]:
    return _differentiated_extremes(view) | _comparisons_with_extremes(view)


def _differentiated_extremes(view: View) -> set[JaxprEqn]:
    """Their derivative is such a search. A softmax stops the gradient of its maximum."""
    moving, found = set(equations.variables(view.outvars)), set()
    for eqn in reversed(view.eqns):
        is_read = any(var in moving and equations.is_inexact(var) for var in eqn.outvars)
        if (is_read or eqn.effects) and eqn.primitive.name != "stop_gradient":
            moving.update(equations.variables(eqn.invars))
            found.update([eqn] if eqn.primitive.name in _EXTREMES else [])
    return found


def _comparisons_with_extremes(view: View) -> set[JaxprEqn]:
    extremes, found = set[Var](), set()
    for eqn in view.eqns:
        name, operands = eqn.primitive.name, list(equations.variables(eqn.invars))
        if name in _EXTREMES or name == "reduce_window_max" or kinds.is_a(eqn, Kind.DECISION):
            extremes.update(filter(equations.is_inexact, eqn.outvars))
        elif not extremes.isdisjoint(operands):
            if name in _COMPARISONS or (name in ("clamp", "max", "min") and len(operands) > 1):
                found.add(eqn)
            if kinds.is_a(eqn, Kind.LAYOUT | Kind.ELEMENTWISE) and not kinds.is_a(eqn, Kind.COSTLY):
                extremes.update(filter(equations.is_inexact, eqn.outvars))
    return found
