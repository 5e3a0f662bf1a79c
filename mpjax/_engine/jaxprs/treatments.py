"""Deciding what becomes of each matmul. The engine, audit and inference all read the result."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from mpjax._compat import jax_internals
from mpjax._dtypes import FLOAT16, FLOAT32, HALF, DType
from mpjax._engine.jaxprs import equations, kinds, matmuls, quantized_layers
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.flags import Role, Use
from mpjax._engine.jaxprs.kinds import Kind
from mpjax._engine.jaxprs.regions import Region

if TYPE_CHECKING:
    from mpjax._engine.jaxprs.graph import Graph

ALREADY_HALF = "the model casts its operands to half"
FEW_TERMS = 4
PLAIN_PRECISIONS = (None, lax.Precision.DEFAULT, lax.Precision.HIGH, lax.DotAlgorithmPreset.DEFAULT)
# An fp16 operand can give up this much of its range, which covers attention's scale.
_SMALLEST_PRESCALE = 2.0**-5


class Treatment(NamedTuple):
    half: DType | None  # the dtype of its operands, or `None` if it is left alone
    reason: str | None = None  # why it is
    weights: tuple[bool, bool] = (False, False)  # the operands whose gradients are wanted in fp32
    has_float32_result: bool = False
    prescale: float = 1.0  # a power of two by which the result is smaller while it is half
    quantized_weight: int | None = None  # if it runs in fp8, the operand that is its weight
    why_not_quantized: str | None = None  # if its policy asks for fp8

    @property
    def prescales(self) -> tuple[float, float]:
        """The factor of each operand. A weight takes none."""
        return (1.0, self.prescale) if self.weights == (True, False) else (self.prescale, 1.0)


def decide(graph: Graph, eqn: JaxprEqn, roles: list[Role]) -> Treatment:
    region, use = graph.region(eqn), graph.use(eqn.outvars[0])
    treatment = _in_half(graph, eqn, roles)
    # fp8 is a step below half, also for a matmul that the model's own casts have made half.
    if region.policy.format is None or treatment.reason not in (None, ALREADY_HALF):
        return treatment
    seen = quantized_layers.with_merged_weight(graph, eqn, roles)
    if reason := _need_of_digits(eqn, region, use) or quantized_layers.obstacle(
        eqn, region, seen, use
    ):
        return treatment._replace(why_not_quantized=reason)
    weight = quantized_layers.weight_of(eqn, seen)
    return treatment._replace(weights=_weights(eqn, *roles[:2]), quantized_weight=weight)


def _in_half(graph: Graph, eqn: JaxprEqn, roles: list[Role]) -> Treatment:
    region, use = graph.region(eqn), graph.use(eqn.outvars[0])
    reason = obstacle(eqn, region, use)
    if reason is None and region.knows_parameters and _is_geometry(eqn, roles):
        reason = f"it sums at most {FEW_TERMS} terms, and no parameter takes part"
    if reason is not None:
        return Treatment(None, reason)
    prescale = _prescale(graph, eqn) if region.compute == FLOAT16 else 1.0
    needs_float32 = region.scales_operands or not any(Role.PER_TURN in role for role in roles)
    if prescale is None or needs_float32 or _is_not_worth_rounding(eqn, use):
        return Treatment(region.compute, None, _weights(eqn, *roles[:2]), has_float32_result=True)
    return Treatment(region.compute, None, _weights(eqn, *roles[:2]), prescale=prescale)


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
    return _need_of_digits(eqn, region, use)


def _need_of_digits(eqn: JaxprEqn, region: Region, use: Use) -> str | None:
    for precision in precisions(eqn):
        if precision not in PLAIN_PRECISIONS:
            return f"it asks for precision={getattr(precision, 'name', 'an algorithm')}"
    if eqn.params.get("reduction_order") is not None:
        return "it fixes its reduction_order"
    if region.in_solver:
        return "it is inside a linear solver"
    terms = matmuls.contraction_length(eqn)
    if terms == 1:
        return "it is an outer product"
    if Use.INDEX in use:
        return "its result is cast to an integer"
    if terms <= FEW_TERMS and Use.PHASE in use:
        return f"it sums at most {FEW_TERMS} terms, and feeds a sine or cosine"
    return None


def precisions(eqn: JaxprEqn) -> tuple[object, ...]:
    precision = eqn.params["precision"]
    return precision if type(precision) is tuple else (precision,)


def _is_small_integer(dtype: DType) -> bool:
    return dtype == jnp.bool_ or (jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize == 1)


def _is_geometry(eqn: JaxprEqn, roles: list[Role]) -> bool:
    """Cameras, poses and colour matrices. Quantised weights are parameters, though unmarked."""
    return matmuls.contraction_length(eqn) <= FEW_TERMS and not any(
        role.is_parameter or equations.dtype(atom) in (jnp.int8, jnp.int4)
        for atom, role in zip(eqn.invars[:2], roles, strict=False)
    )


def _is_not_worth_rounding(eqn: JaxprEqn, use: Use) -> bool:
    (result,) = eqn.outvars
    if jax_internals.is_unreduced(result.aval):  # its parts are yet to be summed
        return True
    is_small = equations.size(result) <= sum(map(equations.size, eqn.invars[:2]))
    return is_small and (Use.MATMUL not in use or Use.DECISION in use)


def _weights(eqn: JaxprEqn, lhs: Role, rhs: Role) -> tuple[bool, bool]:
    if lhs.is_parameter or rhs.is_parameter:
        return lhs.is_parameter, rhs.is_parameter
    if lhs.is_activation and rhs.is_activation:
        # Unless it is batched, as attention is, either may be a computed kernel: LoRA's, say.
        return (not matmuls.is_batched(eqn),) * 2
    return not lhs.is_activation, not rhs.is_activation


def _prescale(graph: Graph, eqn: JaxprEqn) -> float | None:
    """The power of two in the scalar factors after a matmul; `None` if no operand can take it.

    bf16 has the range of fp32, so there the order of scaling and rounding makes no difference.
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
