"""What may be rounded to half precision: which matmuls, and which fp32 values.

`decide` gives each matmul its `Treatment`, which the passes, `audit` and `for_inference` all read.
Four kinds of value may be rounded: a half matmul's result, a value that every reader would round
anyway, a value that was upcast from half, and an activation under `activations=half`. The passes
consult this module, and the editor uses it to check their replacements.

A program does not show how large its values are, so no default may assume that a value is safe to
store in half. By default only what a matmul would round anyway is rounded, and the results are
those of `passes=minimal`, up to fp32's own rounding.

A matmul sums in fp32, and its result is rounded unless:

- it is no larger than its two operands together, and either reaches no other matmul or decides a
  `top_k`, `argmax` or `sort`, as a classifier's logits and a router's scores do;
- it is the same in every iteration of a scan, over which a second derivative sums its cotangent;
- its sharding is unreduced;
- in fp16, its region holds derivatives, so that it scales its operands itself;
- in fp16, the model scales it afterwards by a factor that `_prescale` cannot move to an operand. `q
  @ k` may overflow although `(q @ k) / 8` does not.
"""

from __future__ import annotations

import math
import weakref

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_dtypes import format_of
from mpjax._src.compat.jax_internals import Atom
from mpjax._src.ir import equations, kinds
from mpjax._src.ir.graph import Graph, Port, Role, Treatment, Use
from mpjax._src.ir.kinds import Kind
from mpjax._src.ir.regions import MINIMAL, Origin, Region
from mpjax._src.util.dtypes import BFLOAT16, FLOAT16, FLOAT32, HALF, DType

ALREADY_HALF = "its operands are already in half precision"
FEW_TERMS = 4
PLAIN_PRECISIONS = (None, lax.Precision.DEFAULT, lax.Precision.HIGH, lax.DotAlgorithmPreset.DEFAULT)
# The smallest factor by which an fp16 operand may be scaled down. It covers attention's 1/sqrt(d).
_SMALLEST_PRESCALE = 2.0**-5


def decide(graph: Graph, eqn: JaxprEqn, roles: list[Role]) -> Treatment:
    """The treatment of a matmul whose operands have these roles."""
    region, use = graph.region(eqn), graph.use(eqn.outvars[0])
    reason = obstacle(eqn, region, use)
    if reason is None and region.knows_parameters and _is_geometry(eqn, roles):
        reason = f"it sums at most {FEW_TERMS} terms, and neither operand is a parameter"
    if reason is not None:
        return Treatment(None, reason)
    prescale = _prescale(graph, eqn) if region.compute == FLOAT16 else 1.0
    needs_float32 = region.scales_operands or not any(Role.PER_ITERATION in role for role in roles)
    weights = weight_operands(eqn, *roles[:2])
    if prescale is None or needs_float32 or _is_not_worth_rounding(eqn, use):
        return Treatment(region.compute, None, weights, has_float32_result=True)
    return Treatment(region.compute, None, weights, prescale=prescale)


def obstacle(eqn: JaxprEqn, region: Region, use: Use) -> str | None:
    """Why a matmul must run as written, or `None`. These reasons need no operand roles."""
    operands = [equations.dtype(atom) for atom in eqn.invars[:2]]
    if all(dtype in HALF for dtype in operands):
        return ALREADY_HALF
    # Half precision holds every integer of 8 bits.
    floats = [dtype for dtype in operands if not _is_small_integer(dtype)] or operands
    for dtype in (*floats, equations.dtype(eqn.outvars[0])):
        if dtype not in (*HALF, FLOAT32):
            return f"it works in {jnp.dtype(dtype).name}"
    if not region.is_half:
        return "no bf16 or fp16 policy applies"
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
    terms = equations.contraction_length(eqn)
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
    return equations.contraction_length(eqn) <= FEW_TERMS and not any(
        role.is_parameter or equations.dtype(atom) in (jnp.int8, jnp.int4)
        for atom, role in zip(eqn.invars[:2], roles, strict=False)
    )


def _is_not_worth_rounding(eqn: JaxprEqn, use: Use) -> bool:
    """Whether a matmul's result should stay fp32, as a head's or a router's does."""
    (result,) = eqn.outvars
    if jax_internals.is_unreduced(result.aval):  # the devices' partial results are yet to be summed
        return True
    is_small = equations.size(result) <= sum(map(equations.size, eqn.invars[:2]))
    return is_small and (Use.MATMUL not in use or Use.DECISION in use)


def weight_operands(eqn: JaxprEqn, lhs: Role, rhs: Role) -> tuple[bool, bool]:
    """Which of a matmul's operands are weights, and so get fp32 gradients."""
    if lhs.is_parameter or rhs.is_parameter:
        return lhs.is_parameter, rhs.is_parameter
    if lhs.is_activation and rhs.is_activation:
        # Either operand may be a computed kernel, such as LoRA's, unless the matmul is batched, as
        # in attention.
        return (not equations.is_batched(eqn),) * 2
    return not lhs.is_activation, not rhs.is_activation


def _prescale(graph: Graph, eqn: JaxprEqn) -> float | None:
    """The power of two in the scalar factors that follow an fp16 matmul, such as 1/sqrt(d).

    An operand is multiplied by this power first, so that the result cannot overflow before it is
    scaled down. Returns `None` if the scale cannot be moved to an operand, and the result is then
    fp32. bf16 has the range of fp32, so it needs no prescale.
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
    is_scaled_later = graph.use(value) & (Use.SCALED_LATER | Use.READ_UNSCALED) is Use.SCALED_LATER
    if is_scaled_later or not _SMALLEST_PRESCALE <= factor < 2:
        return None
    prescale = 2.0 ** math.floor(math.log2(factor))
    return prescale if prescale == 1 or all(map(equations.is_float32, eqn.invars[:2])) else None


_REARRANGING = "copy", "reshape", "sharding_constraint", "slice", "squeeze", "transpose"
_cache: weakref.WeakKeyDictionary[Graph, dict[Atom, DType | None]] = weakref.WeakKeyDictionary()


def is_activation(atom: Atom, role: Role) -> bool:
    """Whether a value is an fp32 activation: not a vector, from a layer, and `PER_ITERATION`."""
    return (
        isinstance(atom, Var)
        and equations.is_float32(atom)
        and not equations.is_vector(atom)
        and Role.INPUT in role
        and bool(role & (Role.ROUNDED | Role.EMBEDDED))
    )


def why_not_half(role: Role, use: Use, region: Region) -> str | None:
    """Why an activation must stay fp32, or `None` if `activations=half` stores it in half."""
    if region.is_minimal:
        return MINIMAL
    if not region.is_half or Role.WIDE in role or Use.BY_FLOAT32_REGION in use:
        return "code under an fp32 policy or full_precision computes or reads it"
    if not region.policy.half_activations:
        return "its policy does not have activations=half"
    if Use.MATMUL not in use:
        return "it reaches no matmul"
    if Role.MAY_OVERFLOW in role or Use.LOGITS in use:
        return "it may hold the large values of a mask, or a raw input"
    if Use.RUNNING_SUM in use:
        return "its gradient is summed over the iterations of a loop"
    if use & (Use.PHASE | Use.INDEX):
        return "it feeds a sine or cosine, or becomes an index"
    return None


def may_round_result(graph: Graph, eqn: JaxprEqn, index: int, half: DType) -> bool:
    """Whether a rewrite may round the result at this index of an equation."""
    out = eqn.outvars[index]
    if (treatment := graph.treatment(eqn)) is not None:
        return treatment.half == half or treatment.reason == ALREADY_HALF
    if half in (half_of_all_readers(graph, out), half_before_annotation(graph, eqn)):
        return True
    if not is_activation(out, graph.role(out)):
        return False
    region, obstacle = storing(graph, eqn, out)
    return obstacle is None and region.compute == half


def may_cross_in(graph: Graph, call: JaxprEqn, port: Port, half: DType) -> bool:
    """Whether an operand or a result of a call may be passed in half."""
    region, source = graph.region(call), graph.upcast_from(port.atom)
    was_half = half_behind(graph, port.atom) or (source and equations.dtype(source))
    if was_half and format_of(was_half) == half and not port.is_carried:
        return True
    if port.use.shared_half == half:
        return True
    is_stored = why_not_half(port.role, port.use, region) is None and region.compute == half
    return is_stored and is_activation(port.atom, port.role)


def half_behind(graph: Graph, atom: Atom) -> DType | None:
    """The dtype of the half array that a value was upcast from, if the value has one reader.

    With one reader, nothing is added to the value's cotangent, so the cotangent may be rounded as
    soon as it is computed. Returns `None` for any other value.
    """
    atom = before_rearranging(graph, atom)
    if not equations.is_float32(atom) or len(graph.readers(atom)) != 1:
        return None
    if source := graph.upcast_from(atom):
        return equations.aval(source).dtype
    return BFLOAT16 if isinstance(atom, Var) and atom in graph.place.upcast_by_grad else None


def half_before_annotation(graph: Graph, eqn: JaxprEqn) -> DType | None:
    """The half dtype that an annotation's fp32 operand is stored in, if only it reads that."""
    made: JaxprEqn | None = eqn
    if eqn.primitive.name not in kinds.ANNOTATIONS:
        return None
    while made and made.primitive.name in (*kinds.ANNOTATIONS, *_REARRANGING):
        if len(made.invars) > 1 or graph.readers(made.invars[0]) != [made]:
            return None
        made = graph.producer(made.invars[0])
    if made and equations.is_upcast(made):
        return equations.dtype(made.invars[0])
    if (
        made is None
        or (treatment := graph.treatment(made)) is None
        or graph.region(made).policy.format
    ):
        return None
    return None if treatment.has_float32_result or treatment.prescale != 1 else treatment.half


def before_rearranging(graph: Graph, atom: Atom) -> Atom:
    """Looks back through slices, reshapes and transposes, while each result has one reader.

    Returns the array at which that chain begins.
    """
    while len(graph.readers(atom)) == 1 and (eqn := graph.made_by(atom, *_REARRANGING)):
        atom = eqn.invars[0]
    return atom


def storing(graph: Graph, eqn: JaxprEqn, out: Var) -> tuple[Region, str | None]:
    """The region whose policy decides how `out` is stored, and any reason to keep it fp32."""
    region, use = graph.region(eqn), graph.use(out)
    # A BatchNorm is an fp32 region, but its result belongs to the module around it.
    if region.origin is Origin.BATCHNORM:
        around = [graph.region(reader) for reader in graph.readers(out) if reader] or [region]
        region = next((each for each in around if each.is_half), around[0])
    return region, why_not_half(graph.role(out), use, region)


def half_of_all_readers(graph: Graph, value: Atom) -> DType | None:
    """The half dtype to which all readers round a value, if there is one.

    The readers may round it after steps that commute with rounding, such as a ReLU.
    """
    if graph not in _cache:
        found = _cache[graph] = {}
        for var in (var for eqn in reversed(graph.eqns) for var in eqn.outvars):
            halves = {_reader_half(graph, reader, found) for reader in graph.readers(var)}
            half = halves.pop() if len(halves) == 1 else None
            found[var] = half or graph.use(var).shared_half
    return _cache[graph].get(value)


def _reader_half(
    graph: Graph, eqn: JaxprEqn | None, found: dict[Atom, DType | None]
) -> DType | None:
    """The half dtype to which one reader rounds its operand, if it does."""
    if eqn is None or len(eqn.outvars) != 1:
        return None
    if equations.is_conversion(eqn) or (eqn.primitive.name == "half_sum" and len(eqn.invars) == 1):
        return dtype if (dtype := equations.dtype(eqn.outvars[0])) in HALF else None
    commutes = eqn.primitive.name == "relu" or kinds.is_a(eqn, Kind.LAYOUT)
    return found[eqn.outvars[0]] if commutes and graph.region(eqn).is_half else None
