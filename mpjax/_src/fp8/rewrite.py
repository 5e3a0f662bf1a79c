"""The pass that runs the matmuls of wide layers in fp8, and the choice of those matmuls.

                             x8, ex = quantize (convert x)
                             w8, ew = quantize w
    y = dot_general x w  ->  y16    = quantized_matmul x w x8 w8 ex ew
                             y      = rescale y16 (ex + ew)

A tensor is quantised once, for all the layers that read it.

`_obstacle` lists the matmuls that stay in bf16. The batch size plays no part. An output layer is
one whose result reaches no other matmul in the traced call, except a weighted sum. So if only each
block has the policy, the last layer of each counts as one.

Under `with_policy`, the weight is the operand that is computed from parameters alone. Under
`autocast` alone nothing is marked, so it is inferred. If just one operand comes from an earlier
matmul or a look-up, the other is the weight. In a first layer neither does, so the weight is the
matrix beside a vector, or else a right operand that is summed over its first axis. That is wrong
for `w @ x` with an example in each column, whose examples then share one scale. Any other first
layer stays in bf16. So does an unmarked batched matmul, such as a stack of experts or a `vmap` over
weights, since it looks like attention.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax import lax
from jax.extend.core import JaxprEqn

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_internals import Atom
from mpjax._src.fp8 import quantization
from mpjax._src.ir import equations, kinds, rounding
from mpjax._src.ir.define import pinned
from mpjax._src.ir.graph import Graph, Role, Use
from mpjax._src.ir.regions import Region
from mpjax._src.ir.rounding import ALREADY_HALF
from mpjax._src.ir.view import View
from mpjax._src.passes.half_matmul import Matmul
from mpjax._src.rewrite.editor import Editor, Note, Replacement
from mpjax._src.util import devices
from mpjax._src.util.dtypes import BFLOAT16, FLOAT32, HALF

NO_UNITS = "the device has no fp8 units"
COMBINED = "its weight is made from several arrays, and fp8 would round a small term away"

_warned_devices: set[devices.Device] = set()


class Choice(NamedTuple):
    """Whether a matmul runs in fp8. Both fields are `None` if its policy does not ask for that."""

    weight: int | None = None  # the index of the weight operand, if the matmul runs in fp8
    why_not: str | None = None


def run(graph: Graph, edit: Editor) -> None:
    copies: dict[tuple[int, quantization.Quantizer], list[Atom]] = {}
    for eqn in graph.eqns:
        weight, why_not = choose(graph, eqn)
        if why_not:
            edit.note(eqn, why_not)
        if weight is None:
            continue
        new, (out,), pairs = edit.replace(eqn), eqn.outvars, []
        for side, operand in enumerate(eqn.invars):
            is_weight = side == weight
            quantizer = quantization.operand_quantizer(eqn, side, is_weight=is_weight)
            if (key := (id(operand), quantizer)) not in copies:
                copies[key] = _quantized(edit, new, operand, quantizer, is_weight)
            pairs.append(copies[key])
        values, exponents = zip(*pairs, strict=True)
        result = equations.retyped(out, BFLOAT16)
        weights = rounding.weight_operands(eqn, *map(graph.role, eqn.invars))
        matmul = Matmul.from_eqn(eqn, BFLOAT16, weights)
        operands = [*eqn.invars, *values, *exponents]
        new.emit(quantization.quantized_matmul_p, operands, result, matmul=matmul, sides=(0, 1))
        combine = functools.partial(quantization.exponent_of_product, matmul, equations.aval(out))
        (exponent,) = new.call(combine, exponents)
        new.emit(quantization.rescale_p, [result, exponent], out, dtype=equations.dtype(out))


def choose(graph: Graph, eqn: JaxprEqn, roles: Sequence[Role] | None = None) -> Choice:
    """Decides whether an equation is a matmul that runs in fp8. `roles` override the graph's."""
    region, treatment = graph.region(eqn), graph.treatment(eqn)
    # fp8 applies only to matmuls that run in half, whether by the policy or by the model's casts.
    if not (treatment and region.policy.format and treatment.reason in (None, ALREADY_HALF)):
        return Choice()
    use = graph.use(eqn.outvars[0])
    roles = roles or list(map(graph.role, eqn.invars))
    roles = _with_merged_weight(graph.unedited or graph, eqn, roles)
    reason = rounding.why_full_precision(eqn, region, use) or _obstacle(eqn, region, roles, use)
    return Choice(why_not=reason) if reason else Choice(_weight_operand(eqn, roles))


def _weight_operand(eqn: JaxprEqn, roles: Sequence[Role]) -> int | None:
    """The index of the weight operand, or `None` if roles and dimensions do not identify it."""
    lhs, rhs = roles[:2]
    if lhs.is_parameter or rhs.is_parameter:
        return None if lhs.is_parameter == rhs.is_parameter else int(rhs.is_parameter)
    if lhs.is_activation or rhs.is_activation:
        return None if lhs.is_activation == rhs.is_activation else int(lhs.is_activation)
    # Neither role helps in the first layer of a function whose parameters are not marked.
    (_, summed), _ = equations.dot_dimensions(eqn)
    ranks = [equations.rank(operand) for operand in eqn.invars[:2]]
    if ranks.count(2) == 1 and len(summed) == 1 and 1 in ranks:
        return ranks.index(2)
    return 1 if 0 in summed else None


def _with_merged_weight(view: View, eqn: JaxprEqn, roles: Sequence[Role]) -> Sequence[Role]:
    """The operands' roles, corrected for a LoRA weight as in `x @ (w + a @ b)`.

    If parameters are not marked, `a @ b` would make that weight look like an earlier layer's
    result.
    """
    unedited = view.producer(eqn.outvars[0]) or eqn
    made = view.producer(view.source(unedited.invars[1]))
    if any(role.is_parameter for role in roles) or roles[0].is_activation or made is None:
        return roles
    sizes = {equations.size(view.source(term)) for term in made.invars}
    is_merged = kinds.is_a(made, kinds.Kind.SUM) and sizes == {equations.size(made.outvars[0])}
    return [roles[0], roles[1] & ~Role.LAYERS] if is_merged else roles


def _obstacle(eqn: JaxprEqn, region: Region, roles: Sequence[Role], use: Use) -> str | None:
    """Why a matmul that may run in bf16 may not run in fp8."""
    if eqn.primitive is not lax.dot_general_p:
        return "it is a convolution" if equations.is_convolution(eqn) else "it is a ragged_dot"
    side = _weight_operand(eqn, roles)
    must_be_marked = region.knows_parameters or equations.is_batched(eqn)
    if side is None or (must_be_marked and not roles[side].is_parameter):
        is_attention = equations.is_batched(eqn) and not any(role.is_parameter for role in roles)
        return "it is attention or similar" if is_attention else "no operand is clearly the weight"
    if Use.LAYER not in use:
        return "it is the output layer"
    if use & (Use.DECISION | Use.SOFTMAX):
        return "it feeds a top-k, argmax, sort or softmax, as a router does"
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
    device = devices.device_for(equations.aval(eqn.invars[side]))
    # A CPU emulates fp8, so that its numerics can be tried anywhere.
    has_no_units = device.platform != "cpu" and not quantization.has_units(device)
    return region.why_not_quantized or (NO_UNITS if has_no_units else None)


def _shape_obstacle(eqn: JaxprEqn, side: int) -> str | None:
    """Why a weight's shape rules out fp8, if it does."""
    dimensions, shape = equations.dot_dimensions(eqn), equations.shape(eqn.invars[side])
    inputs = equations.count(shape[n] for n in dimensions[0][side])
    outputs = equations.count(shape[n] for n in equations.free_axes(dimensions, side, len(shape)))
    if not inputs * outputs or 2 * inputs * outputs < quantization.MIN_WIDTH * (inputs + outputs):
        return "its weight is too narrow to gain"
    if inputs % quantization.TILE or outputs % quantization.TILE:
        return f"its weight's sizes are not multiples of {quantization.TILE}"
    return None


def _quantized(
    edit: Editor,
    new: Replacement,
    operand: Atom,
    quantizer: quantization.Quantizer,
    is_weight: bool,
) -> list[Atom]:
    """Adds the equations that quantise an operand. Returns its values and its exponents."""
    if made := edit.graph.made_by(operand, "dequantize"):
        return made.invars
    if not is_weight and equations.is_float32(operand):
        # An activation is read twice, for its scale and for its values, so XLA may store it in
        # between. Rounding it to bf16 first makes that copy smaller.
        (operand,) = new.call(pinned, [new.copy(operand, BFLOAT16)])
    return new.call(quantizer.__call__, [operand])


def fp8_warnings(notes: Sequence[Note], is_part: bool) -> Iterator[str]:
    """The warnings for a call with no fp8 matmul, or on a device without fp8 units."""
    considered = [note for note in notes if note.name == "quantize"]
    wide = [note for note in considered if note.reason in (None, NO_UNITS)]
    is_named = any("compute" not in note.region.policy.silent for note in considered)
    if is_named and not (wide or is_part):
        reasons = "; ".join(dict.fromkeys(str(note.reason) for note in considered))
        yield (
            f"mpjax runs no matmul of this call in fp8 ({reasons}). So 'mixed_float8' acts as "
            "'mixed_bfloat16' here. mpjax.audit gives the reason for each layer."
        )
    for device in {devices.device_for(equations.aval(note.eqn.invars[1])) for note in wide}:
        if not quantization.has_units(device) and device not in _warned_devices:
            _warned_devices.add(device)
            how = "is emulated, slowly" if device.platform == "cpu" else "runs as 'mixed_bfloat16'"
            yield f"This device ({device.kind}) has no fp8 units, so 'mixed_float8' {how}."
