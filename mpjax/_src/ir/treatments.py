"""Deciding whether each matmul runs in half precision. Audit and inference read this too."""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_internals import Atom
from mpjax._src.ir import dots, equations, kinds
from mpjax._src.ir.graph import Graph, Role, Treatment, Use
from mpjax._src.ir.kinds import Kind
from mpjax._src.ir.regions import Region
from mpjax._src.util.dtypes import FLOAT16, FLOAT32, HALF, DType

ALREADY_HALF = "the model casts its operands to half"
FEW_TERMS = 4
PLAIN_PRECISIONS = (None, lax.Precision.DEFAULT, lax.Precision.HIGH, lax.DotAlgorithmPreset.DEFAULT)
# An fp16 operand can give up this much of its range, which covers attention's scale.
_SMALLEST_PRESCALE = 2.0**-5


def decide(graph: Graph, eqn: JaxprEqn, roles: list[Role]) -> Treatment:
    """The treatment of a matmul whose operands have these roles."""
    region, use = graph.region(eqn), graph.use(eqn.outvars[0])
    reason = obstacle(eqn, region, use)
    if reason is None and region.knows_parameters and _is_geometry(eqn, roles):
        reason = f"it sums at most {FEW_TERMS} terms, and no parameter takes part"
    if reason is not None:
        return Treatment(None, reason)
    prescale = _prescale(graph, eqn) if region.compute == FLOAT16 else 1.0
    needs_float32 = region.scales_operands or not any(Role.PER_ITERATION in role for role in roles)
    if prescale is None or needs_float32 or _is_not_worth_rounding(eqn, use):
        return Treatment(
            region.compute, None, weight_operands(eqn, *roles[:2]), has_float32_result=True
        )
    return Treatment(region.compute, None, weight_operands(eqn, *roles[:2]), prescale=prescale)


def obstacle(eqn: JaxprEqn, region: Region, use: Use) -> str | None:
    """Why a matmul runs as it was written, whatever the roles of its operands."""
    operands = [equations.dtype(atom) for atom in eqn.invars[:2]]
    if all(dtype in HALF for dtype in operands):
        return ALREADY_HALF
    # Half precision holds every integer of 8 bits.
    floats = [dtype for dtype in operands if not _is_small_integer(dtype)] or operands
    for dtype in (*floats, equations.dtype(eqn.outvars[0])):
        if dtype not in (*HALF, FLOAT32):
            return f"it works in {jnp.dtype(dtype).name}"
    if not region.is_half:
        return "no half policy applies"
    return why_full_precision(eqn, region, use)


def why_full_precision(eqn: JaxprEqn, region: Region, use: Use) -> str | None:
    """Why a matmul needs the digits of fp32, or `None` if half precision will do."""
    for precision in precisions(eqn):
        if precision not in PLAIN_PRECISIONS:
            return f"it asks for precision={getattr(precision, 'name', 'an algorithm')}"
    if eqn.params.get("reduction_order") is not None:
        return "it fixes its reduction_order"
    if region.in_solver:
        return "it is inside a linear solver"
    terms = dots.contraction_length(eqn)
    if terms == 1:
        return "it is an outer product"
    if Use.INDEX in use:
        return "its result is cast to an integer"
    if terms <= FEW_TERMS and Use.PHASE in use:
        return f"it sums at most {FEW_TERMS} terms, and feeds a sine or cosine"
    return None


def precisions(eqn: JaxprEqn) -> tuple[object, ...]:
    """The `precision` parameter of a matmul, always as a tuple."""
    precision = eqn.params["precision"]
    return precision if type(precision) is tuple else (precision,)


def _is_small_integer(dtype: DType) -> bool:
    return dtype == jnp.bool_ or (jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize == 1)


def _is_geometry(eqn: JaxprEqn, roles: list[Role]) -> bool:
    """Whether a matmul is a tiny product of data, such as a camera, pose or colour matrix.

    Quantised weights count as parameters, though they are not marked.
    """
    return dots.contraction_length(eqn) <= FEW_TERMS and not any(
        role.is_parameter or equations.dtype(atom) in (jnp.int8, jnp.int4)
        for atom, role in zip(eqn.invars[:2], roles, strict=False)
    )


def _is_not_worth_rounding(eqn: JaxprEqn, use: Use) -> bool:
    """Whether a matmul's result should stay fp32, as a head's or a router's does."""
    (result,) = eqn.outvars
    if jax_internals.is_unreduced(result.aval):  # its parts are yet to be summed
        return True
    is_small = equations.size(result) <= sum(map(equations.size, eqn.invars[:2]))
    return is_small and (Use.MATMUL not in use or Use.DECISION in use)


def weight_operands(eqn: JaxprEqn, lhs: Role, rhs: Role) -> tuple[bool, bool]:
    """Which of a matmul's operands are weights, and so get fp32 gradients."""
    if lhs.is_parameter or rhs.is_parameter:
        return lhs.is_parameter, rhs.is_parameter
    if lhs.is_activation and rhs.is_activation:
        # Unless it is batched, as attention is, either may be a computed kernel: LoRA's, say.
        return (not dots.is_batched(eqn),) * 2
    return not lhs.is_activation, not rhs.is_activation


def _prescale(graph: Graph, eqn: JaxprEqn) -> float | None:
    """The power of two in the scalar factors that follow an fp16 matmul, such as 1/sqrt(d).

    An operand is multiplied by it first, so that the result cannot overflow before it is scaled
    down. `None` if no operand can take it: the result is then fp32. bf16 has the range of fp32, so
    there the order makes no difference.
    """
    value: Atom = eqn.outvars[0]
    factor = 1.0
    while len(readers := graph.readers(value)) == 1 and (reader := readers[0]) is not None:
        if kinds.is_a(reader, Kind.PRODUCT):
            is_division = reader.primitive.name == "div"
            other = reader.invars[1 if is_division or reader.invars[0] is value else 0]
            if other is value or equations.size(graph.source(other)) != 1:
                break
            number = graph.constant(other)
            if not number or not math.isfinite(number):
                return None
            factor *= abs(1 / number if is_division else number)
        elif not kinds.is_a(reader, Kind.LAYOUT) or len(reader.invars + reader.outvars) != 2:
            break
        value = reader.outvars[0]
    is_scaled_later = graph.use(value) & (Use.SCALED | Use.UNSCALED) is Use.SCALED
    if is_scaled_later or not _SMALLEST_PRESCALE <= factor < 2:
        return None
    prescale = 2.0 ** math.floor(math.log2(factor))
    return prescale if prescale == 1 or all(map(equations.is_float32, eqn.invars[:2])) else None
