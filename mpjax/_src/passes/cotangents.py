"""Storing the cotangent before a costly activation function, such as GELU, in half.

    z = add y bias          z = half_cotangent (add y bias)
    h = gelu z        ->    h = gelu z

Both the bias gradient's sum and the matmul's transpose read the cotangent of `z`, so XLA would
store it in fp32. By default the pass applies only if matmuls alone read the activation's result.
The cotangent of `z` is then a cotangent that is already rounded, times the activation's derivative.

If the bias is the last step of a norm, the norm's last steps become one `normalise` primitive,
which sums the cotangent as it is computed.
"""

from collections.abc import Sequence

from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.interpreters import ad, batching

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_dtypes import STORED_FLOAT16, format_of
from mpjax._src.compat.jax_internals import Atom
from mpjax._src.fp16 import Scaler, scaler
from mpjax._src.ir import define, equations, kinds, rounding
from mpjax._src.ir.define import Linear, Tangent, as_stored, to
from mpjax._src.ir.graph import Graph, Role, Use
from mpjax._src.ir.kinds import Kind
from mpjax._src.ir.view import Op, match
from mpjax._src.rewrite.editor import Editor
from mpjax._src.util.dtypes import DType

_MAX_STEPS = 32  # the most equations that an activation function may have
_NORM = Op("add", Op("mul", Op("sub", "x", "mean"), "factor"), "bias")


def run(graph: Graph, edit: Editor) -> None:
    for eqn in graph.eqns:
        if not _ends_a_layer(graph, eqn):
            continue
        (out,) = eqn.outvars
        steps = _function_after(graph, out)
        costly = [step for step in steps if kinds.is_a(step, Kind.COSTLY)]
        if not costly:
            continue
        region = graph.region(costly[0])
        follows_matmul = graph.treatment(graph.producer(eqn.invars[0])) is not None
        if not all(graph.region(step).is_half for step in steps):
            edit.note(eqn, "code under an fp32 policy or full_precision reads it")
        elif not (follows_matmul or all(kinds.is_a(step, Kind.BOUNDED) for step in costly)):
            edit.note(eqn, "the activation function's derivative is not bounded")
        elif not (region.policy.half_activations or _feeds_only_matmuls(graph, out, steps)):
            edit.note(eqn, "its gradient would not otherwise be rounded")
        else:
            absorbed, norm = _norm(graph, out)
            new = edit.replace(eqn, absorbs=absorbed)
            half = graph.storage(costly[0], region.compute)
            made = equations.new_eqn(eqn, normalise_p, norm) if norm else eqn
            new.add(made.replace(outvars=[biased := new.like(out)]))
            new.emit(half_cotangent_p, [biased], out, half=half, is_cotangent=False)


def _norm(graph: Graph, out: Atom) -> tuple[list[JaxprEqn], list[Atom]]:
    """The equations and the operands of `(x - mean) * factor + bias`, if that computes `out`.

    The three small operands must sum their gradients over the same axes.
    """
    found = match(graph, out, _NORM)
    if found is None or jax_internals.has_typed_sharding(out.aval):
        return [], []
    operands = [found[name] for name in ("x", "mean", "factor", "bias")]
    whole, mean, factor, bias = shapes = [equations.shape(x) for x in operands]
    fits = (
        operands[0].aval == out.aval
        and all(map(equations.is_float32, operands))
        and len(set(map(len, shapes))) == 1
        and lax.broadcast_shapes(mean, factor, bias) == factor != whole
    )
    return (found["steps"], operands) if fits else ([], [])


def _is_spread(eqn: JaxprEqn | None) -> bool:
    """Whether an equation applies a bias or a scale: a smaller array that is broadcast."""
    if eqn is None or not kinds.is_a(eqn, Kind.SUM | Kind.PRODUCT):
        return False
    return equations.size(eqn.invars[0]) > equations.size(eqn.invars[1]) > 1


def _ends_a_layer(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether an equation adds a layer's bias, or is the last step of a norm without one."""
    if eqn.primitive.name not in ("add", "mul"):
        return False
    (value, other), (out,) = eqn.invars, eqn.outvars
    role = graph.role(out)
    is_norm = Role.STATISTIC in graph.role(other) and not any(map(_is_spread, graph.readers(out)))
    return (
        rounding.is_activation(value, graph.role(value))
        and (_is_spread(eqn) if eqn.primitive.name == "add" else is_norm)
        and Role.ROUNDED in role
        and Role.WIDE not in role
        and not graph.region(eqn).wants_float32
    )


def _feeds_only_matmuls(graph: Graph, value: Atom, steps: list[JaxprEqn]) -> bool:
    """Whether every value that leaves `steps` goes to half matmuls, or is an output that does.

    Such an output may be a loop's carry, which a matmul reads in the next iteration.
    """
    return all(
        Use.MATMUL in graph.use(x) if reader is None else _rounds(graph, reader, x)
        for x in (value, *equations.producers(steps))
        for reader in graph.readers(x)
        if reader not in steps
    )


def _rounds(graph: Graph, reader: JaxprEqn, value: Atom) -> bool:
    """Whether this reader rounds the value to half."""
    treatment = graph.treatment(reader)
    return bool(treatment.half if treatment else graph.use(value).shared_half)


def _function_after(graph: Graph, value: Atom) -> list[JaxprEqn]:
    """The elementwise steps after a value, up to a result that all its readers round to half."""
    steps: list[JaxprEqn] = []
    todo = [value]
    while todo and len(steps) < _MAX_STEPS:
        for reader in filter(None, graph.readers(todo.pop())):
            if reader not in steps and kinds.is_a(reader, Kind.ELEMENTWISE | Kind.LAYOUT):
                steps.append(reader)
                todo += (x for x in reader.outvars if not graph.use(x).shared_half)
    return steps


def _normalise_jvp(primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, Array]:
    (x, mean, factor, _), (dx, *others) = primals, tangents
    terms = [] if isinstance(dx, ad.Zero) else [dx * factor]
    if not all(isinstance(each, ad.Zero) for each in others):
        dmean, dfactor, dbias = map(ad.instantiate_zeros, others)
        terms.append(normalise_p.bind(x, mean, dfactor, dbias - dmean * factor))
    return normalise_p.bind(*primals), sum(terms[1:], terms[0])


def _normalise_transpose(cotangent: Tangent, *operands: Linear) -> list[Array | None]:
    """Sums the gradients of a norm's factor and bias, on a GPU in one reduction."""
    (x, mean, factor, _), whole = operands, ad.instantiate_zeros(cotangent)
    if not isinstance(factor, ad.UndefinedPrimal):
        return define.unbroadcast(operands, [whole * factor, -whole * factor, whole, whole])
    if isinstance(x, ad.UndefinedPrimal) or isinstance(mean, ad.UndefinedPrimal):
        raise NotImplementedError("A norm cannot be transposed, as it is not linear. Use jax.vjp.")

    def together(*pair: Array) -> list[Array]:
        # XLA fuses the cotangent's computation into one reduction, but not into two. So both sums
        # are packed into one complex sum.
        both = define.summed_to(factor.aval, lax.complex(*pair))
        return [both.real, both.imag]

    def apart(*pair: Array) -> list[Array]:
        return [define.summed_to(factor.aval, each) for each in pair]

    sums = lax.platform_dependent(whole * (x - mean), whole, cuda=together, default=apart)
    return [None, None, *define.unbroadcast(operands[2:], sums)]


# The last steps of a norm. On a GPU, the transpose takes both of its sums in one reduction. The
# operands are fp32 and of one rank. `x` has the result's shape, and `mean` and `bias` broadcast to
# the shape of `factor`.
normalise_p = define.define(
    "normalise", lambda _, x, mean, factor, bias: (x - mean) * factor + bias
)
ad.primitive_jvps[normalise_p] = _normalise_jvp
ad.primitive_transposes[normalise_p] = _normalise_transpose
define.batch_in_front(normalise_p)


def with_half_cotangent(
    tangent: Array, *_: Array, half: DType, is_cotangent: bool = False
) -> Array:
    """The same tangent, marked so that its cotangent will be rounded to half.

    In fp16 that happens only under a loss scale.
    """
    is_unscaled = half is STORED_FLOAT16 and (is_cotangent or scaler.value is not Scaler.NONE)
    return tangent if is_unscaled else half_cotangent_p.bind(tangent, half=half, is_cotangent=False)


def _round_cotangent(ct: Tangent, _: object, *, half: DType, is_cotangent: bool) -> list[Tangent]:
    may_not_fit = half is STORED_FLOAT16 and (is_cotangent or scaler.value is not Scaler.LOSS)
    if may_not_fit or isinstance(ct, ad.Zero):
        return [ct]
    return [half_cotangent_p.bind(ct, half=half, is_cotangent=True)]


# An identity whose cotangent is stored in half. The sums that read the cotangent, for a bias or a
# norm, are still fp32.
half_cotangent_p = define.define(
    "half_cotangent",
    lambda _, x, half, is_cotangent: as_stored(to(x, format_of(half))) if is_cotangent else x,
)
ad.defjvp(half_cotangent_p, with_half_cotangent)
ad.primitive_transposes[half_cotangent_p] = _round_cotangent
batching.defvectorized(half_cotangent_p)
