"""Deciding which matmuls run in fp8, under a policy that asks for it."""

from collections.abc import Sequence

from jax import lax
from jax.extend.core import JaxprEqn

from mpjax._compat import jax_internals
from mpjax._dtypes import FLOAT32, HALF
from mpjax._engine import devices
from mpjax._engine.jaxprs import equations, kinds, matmuls
from mpjax._engine.jaxprs.flags import Role, Use
from mpjax._engine.jaxprs.kinds import Kind
from mpjax._engine.jaxprs.regions import Region
from mpjax._engine.jaxprs.view import View
from mpjax._engine.primitives import float8
from mpjax._engine.primitives.half_matmul import free_axes

NO_UNITS = "the device has no units for it"
COMBINED = "its weight is made from several arrays, and a small change would be rounded away"
SECOND_DERIVATIVE = "it is differentiated twice"
OWN_RULE = "it has a custom derivative rule"


def weight_of(eqn: JaxprEqn, roles: Sequence[Role]) -> int | None:
    """The operand that is the layer's weight, if that can be told without looking at its size."""
    lhs, rhs = roles[:2]
    if lhs.is_parameter or rhs.is_parameter:
        return None if lhs.is_parameter == rhs.is_parameter else int(rhs.is_parameter)
    if lhs.is_activation or rhs.is_activation:
        return None if lhs.is_activation == rhs.is_activation else int(lhs.is_activation)
    # The first layer of a function, whose parameters are not marked.
    (_, summed), _ = matmuls.dot_dimensions(eqn)
    ranks = [len(equations.shape(operand)) for operand in eqn.invars[:2]]
    if ranks.count(2) == 1 and len(summed) == 1 and 1 in ranks:
        return ranks.index(2)
    return 1 if 0 in summed else None


def with_merged_weight(view: View, eqn: JaxprEqn, roles: Sequence[Role]) -> Sequence[Role]:
    """In `x @ (w + a @ b)`, an adapter that is not marked would pass for an earlier layer."""
    made = view.producer(view.source(eqn.invars[1]))
    if any(role.is_parameter for role in roles) or roles[0].is_activation or made is None:
        return roles
    sizes = {equations.size(view.source(term)) for term in made.invars}
    is_merged = kinds.is_a(made, Kind.SUM) and sizes == {equations.size(made.outvars[0])}
    return [roles[0], roles[1] & ~Role.LAYERS] if is_merged else roles


def obstacle(eqn: JaxprEqn, region: Region, roles: Sequence[Role], use: Use) -> str | None:
    """Why a matmul that may run in bf16 may not run in fp8."""
    if eqn.primitive is not lax.dot_general_p:
        return "it is a convolution" if matmuls.is_convolution(eqn) else "it is a ragged_dot"
    side = weight_of(eqn, roles)
    must_be_marked = region.knows_parameters or matmuls.is_batched(eqn)
    if side is None or (must_be_marked and not roles[side].is_parameter):
        is_attention = matmuls.is_batched(eqn) and not any(role.is_parameter for role in roles)
        return "it is attention or a like product" if is_attention else "it has no one weight"
    if Use.LAYER not in use:
        return "it is the output layer"
    if use & (Use.DECISION | Use.SOFTMAX):
        return "it feeds a choice or a softmax, as a router does"
    if Role.COMBINED in roles[side]:
        return COMBINED
    if reason := _shape_obstacle(eqn, side):
        return reason
    if any(equations.dtype(operand) not in (*HALF, FLOAT32) for operand in eqn.invars):
        return "an operand holds integers"
    if any(jax_internals.defers_a_sum(equations.aval(x)) for x in (*eqn.invars, *eqn.outvars)):
        return "its shardings are reduced or unreduced"
    if jax_internals.is_in_a_backward_pass(eqn):
        return "it belongs to a gradient that is taken inside the policy"
    device = devices.of(equations.aval(eqn.invars[side]))
    # A CPU emulates fp8, so that its numerics can be tried anywhere.
    has_no_units = device.platform != "cpu" and not float8.has_units(device)
    return region.why_not_quantized or (NO_UNITS if has_no_units else None)


def _shape_obstacle(eqn: JaxprEqn, side: int) -> str | None:
    dimensions, shape = matmuls.dot_dimensions(eqn), equations.shape(eqn.invars[side])
    inputs = equations.count(shape[n] for n in dimensions[0][side])
    outputs = equations.count(shape[n] for n in free_axes(dimensions, side, len(shape)))
    if not inputs * outputs or 2 * inputs * outputs < float8.LEAST_WIDTH * (inputs + outputs):
        return "its weight is too narrow to gain"
    if inputs % float8.TILE or outputs % float8.TILE:
        return f"its weight's sizes are not multiples of {float8.TILE}"
    return None
