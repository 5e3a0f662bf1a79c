"""The primitive for a half-precision matmul whose weight gradient comes out in fp32.

JAX's own transpose gives a gradient the dtype of the cotangent, so a weight gradient would be
rounded to half before it is summed over devices. The primitive's operands are

    lhs, rhs, lhs_half, rhs_half, *others

Values come from the half copies, which all matmuls that read a tensor share. Derivatives flow
through `lhs` and `rhs`, so that the cotangents of those matmuls are summed in fp32.

In fp16 the copies are `STORED_FLOAT16`, so tangents and cotangents are fp32, and may have any
magnitude. A tangent or cotangent operand has no half copy, and is passed in the copy's position
too. The lowering scales it, rounds it to fp16, and unscales the product. So the primitive is
bilinear, and no transformation sees a scale. `STORED_BFLOAT16` works alike, but needs no scale.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad

from mpjax._src import fp16
from mpjax._src.compat import jax_internals, jax_rules
from mpjax._src.compat.jax_dtypes import STORED_FLOAT16, format_of, tangent_dtype
from mpjax._src.compat.jax_internals import AnyJaxpr
from mpjax._src.fp16 import LossScale, exponent_for, exponent_of, largest, times
from mpjax._src.ir import evaluation
from mpjax._src.ir.define import Dims, as_stored, batch_with, define, no_tangent, to, with_tangent_p
from mpjax._src.ir.equations import free_axes
from mpjax._src.util.dtypes import BFLOAT16, FLOAT16, FLOAT32, HALF, DType

Copies: TypeAlias = tuple[DType, DType]

# The most terms that a gradient with an fp16 result may sum. With more, the bound on the sum would
# leave the cotangent little of fp16's range.
_MAX_TERMS = 8192


class Bounds(NamedTuple):
    """Upper bounds on the gradients of one matmul, from which its cotangent's scale is chosen.

    Attributes:
      axes: the axes of the cotangent to reduce first, or `None` if there are no bounds.
      terms: for each operand whose gradient is rounded to fp16, its side and the number of terms in
        an element of that gradient.
      are_sums: whether a term is the cotangent's whole sum along the axes, and not one element.
    """

    axes: tuple[int, ...] | None = None
    terms: tuple[tuple[int, int], ...] = ()
    are_sums: bool = False

    def largest(self, cotangent: Array, factors: Sequence[Array]) -> Array:
        """A bound on the cotangent and on the gradients. `factors` are the other operands."""
        sums = abs(cotangent).sum(self.axes) if self.are_sums else None
        term = largest(cotangent, self.axes or ()) if sums is None else largest(sums)
        return term * self._gain(factors)

    def lift(self, factors: Sequence[Array]) -> Array:
        """The exponent by which the first factor may be scaled up without breaking the bound."""
        share = self.terms[0][1] * largest(factors[0]) / self._gain(factors)
        return jnp.maximum(-exponent_of(share), 0)

    def _gain(self, factors: Sequence[Array]) -> Array:
        gains = (count * largest(x) for (_, count), x in zip(self.terms, factors, strict=True))
        return functools.reduce(jnp.maximum, gains, jnp.float32(1))


@dataclasses.dataclass(frozen=True)
class Matmul:
    """The parameter of a `half_matmul`: which of JAX's primitives it runs, and how."""

    op: Primitive
    params: tuple[tuple[str, Any], ...]
    result: DType
    weights: tuple[bool, bool]  # the operands whose gradients are wanted in fp32
    # Whether each operand may be the same in all iterations of a loop. JAX hoists the half copy of
    # such an operand, so a second derivative must flow to the fp32 original. Otherwise it would be
    # summed over the iterations in half.
    shared: tuple[bool, ...] = (False, False)
    half: Any = FLOAT16  # the dtype to which the lowering rounds an fp32 operand
    fractions: tuple[bool, ...] = (False, False)  # the operands that are known to be at most 1
    is_gradient: bool = False
    is_derivative: bool = False  # a gradient or a tangent
    loss_scale: LossScale = LossScale.ABSENT  # whether the fp32 operand has a loss scale
    bounds: Bounds = Bounds()  # noqa: RUF009

    @classmethod
    def from_eqn(cls, eqn: JaxprEqn, result: DType, weights: tuple[bool, bool]) -> "Matmul":
        params = {**eqn.params, "precision": None, "preferred_element_type": format_of(result)}
        return cls(eqn.primitive, tuple(params.items()), result, weights)

    def split(self, others: Sequence[Array]) -> tuple[Sequence[Array], Sequence[Array]]:
        """Splits the operands after the copies into those of `op` and those of the `bounds`."""
        count = len(others) - len(self.bounds.terms)
        return others[:count], others[count:]

    def with_params(self, **params: object) -> "Matmul":
        return dataclasses.replace(self, params=tuple({**dict(self.params), **params}.items()))

    def params_for(self, result: DType) -> dict[str, object]:
        return {**dict(self.params), "preferred_element_type": result}

    def __call__(self, *half_operands: Array) -> Array:
        return self.op.bind(*half_operands, **dict(self.params))

    def __repr__(self) -> str:
        return self.op.name


def bind(matmul: Matmul, half: DType | Copies, lhs: Array, rhs: Array, *others: Array) -> Array:
    """Makes the half copies and binds the primitive.

    `half` is the dtype of both copies, or a pair of dtypes. In a pair, fp32 marks an operand that
    the lowering must scale.
    """
    copies = map(to, (lhs, rhs), half if isinstance(half, tuple) else (half, half))
    return half_matmul_p.bind(lhs, rhs, *copies, *others, matmul=matmul)


def half_dot(numbers: Any, weights: tuple[bool, bool], half: DType, *operands: Array) -> Array:
    """`lax.dot_general` with these dimension numbers, on half copies and with an fp32 result."""
    eqn = jax.make_jaxpr(lambda x, y: lax.dot_general(x, y, numbers))(*operands).eqns[-1]
    matmul = Matmul.from_eqn(eqn, FLOAT32, weights)
    return bind(dataclasses.replace(matmul, half=format_of(half)), half, *operands)


def tangent_of(
    matmul: Matmul, side: int, tangent: Array, other: Array, copy: Array, *others: Array
) -> Array:
    """The tangent of a matmul's result, given that of the operand at `side`.

    `other` is the other operand, and `copy` is its half copy.
    """
    if (half := copy.dtype) not in HALF:
        is_first = half is STORED_FLOAT16 and not matmul.is_derivative
        loss_scale = LossScale.for_tangent() if is_first else LossScale.ABSENT
        matmul = dataclasses.replace(matmul, is_derivative=True, loss_scale=loss_scale)
    own = to(tangent, tangent_dtype(half))
    operands = (other, tangent, copy, own) if side else (tangent, other, own, copy)
    return half_matmul_p.bind(*operands, *others, matmul=matmul)


def _replay(
    jaxpr: AnyJaxpr, args: Sequence[Array], like: Matmul, half: Copies | None, *extra: Array
) -> Array:
    """Evaluates a trace of one of JAX's own rules, with its matmul replaced by a `half_matmul`.

    The new matmul takes its settings from `like`. The rule's other equations only move data, so
    they accept any dtype. If `half` is `None`, each operand serves as its own copy.
    """

    def apply(eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
        if eqn.primitive is lax.reshape_p and eqn.params["dimensions"] is not None:
            # JAX cannot lower a reshape that also transposes, for an extended dtype.
            operands = [lax.transpose(operands[0], eqn.params["dimensions"])]
            eqn = eqn.replace(params={**eqn.params, "dimensions": None})
        if "preferred_element_type" not in eqn.params:
            return jax_internals.apply_equation(eqn, operands)
        params = Matmul.from_eqn(eqn, like.result, like.weights).params
        matmul = dataclasses.replace(like, op=eqn.primitive, params=params)
        return [bind(matmul, half or (operands[0].dtype, operands[1].dtype), *operands, *extra)]

    return evaluation.evaluate(jaxpr, args, apply)[0]


def _run(platform: str, _lhs: Array, _rhs: Array, *operands: Array, matmul: Matmul) -> Array:
    """The lowering of `half_matmul`, with each back end's workarounds for an fp32 result."""
    (lhs, rhs, *others), result = operands, format_of(matmul.result)
    is_convolution = matmul.op is lax.conv_general_dilated_p
    if FLOAT32 in (lhs.dtype, rhs.dtype):
        if matmul.half != BFLOAT16:
            return _run_scaled(platform, matmul, [lhs, rhs], others)
        halves = to(lhs, BFLOAT16), to(rhs, BFLOAT16)  # bf16 has fp32's range, and needs no scale
        return to(_run(platform, *halves, *halves, *others, matmul=matmul), FLOAT32)
    if platform == "gpu" and is_convolution:
        result = lhs.dtype  # asking cuDNN for an fp32 result would make it an fp32 convolution
    elif (platform, lhs.dtype, result) == ("cpu", BFLOAT16, FLOAT32):
        if matmul.op is lax.dot_general_p and not matmul.is_gradient:
            return _dot_in_plain_layout(*operands, **dict(matmul.params))
        if not is_convolution:
            # The plain layout would slow a train step, and `ragged_dot` cannot use it. So these
            # matmuls give a bf16 result, which is then upcast.
            result = lhs.dtype
    return to(matmul.op.bind(*operands, **matmul.params_for(result)), format_of(matmul.result))


def _run_scaled(platform: str, matmul: Matmul, pair: list[Array], rest: list[Array]) -> Array:
    """Runs a matmul in fp16 that has an fp32 operand, such as a cotangent.

    Each such operand gets the largest scale at which neither it nor the product can overflow.
    """
    others, factors = matmul.split(rest)
    is_cudnn = platform == "gpu" and matmul.op is lax.conv_general_dilated_p
    is_bounded = matmul.is_gradient and matmul.bounds.axes is not None
    is_narrow = is_cudnn or (matmul.result != FLOAT32 and (is_bounded or matmul.loss_scale))
    numbers: Any = dict(matmul.params).get("dimension_numbers")
    inverses = []
    for side in (n for n in (0, 1) if pair[n].dtype == FLOAT32 and not matmul.loss_scale):
        value, other = pair[side], pair[1 - side]
        size = matmul.bounds.largest(value, factors) if is_bounded else largest(value)
        # A cuDNN convolution's result is fp16, so the product must fit too. If both operands are
        # fp32, the first is scaled to below 1.
        if is_cudnn and not is_bounded:
            terms = pair[1].size // pair[1].shape[numbers.rhs_spec[0]]
            size *= 2.0**15 if other.dtype == FLOAT32 else jnp.maximum(terms * largest(other), 1)
        inverses.append(-(exponent := exponent_for(size)))
        pair[side] = to(times(value, exponent), FLOAT16)
        if is_bounded and matmul.bounds.are_sums and side == 0:
            # The bound on the kernel's gradient has set the cotangent's scale, at which the input's
            # gradient might underflow. So the kernel is scaled up too.
            inverses.append(-(exponent := matmul.bounds.lift(factors)))
            # XLA recognises an input gradient by a `rev` as the last step on the kernel.
            axes = numbers.rhs_spec[2:]
            pair[1] = lax.rev(times(lax.rev(other, axes), exponent), axes)
    params = matmul.params_for(FLOAT16 if is_narrow else FLOAT32)
    product = matmul.op.bind(*(to(x, FLOAT16) for x in pair), *others, **params)
    return functools.reduce(times, inverses, as_stored(product) if is_narrow else product)


def _bounds(matmul: Matmul, copies: Sequence[Array], out: Array, active: Sequence[int]) -> Bounds:
    """How to bound the fp16 gradients of the `active` operands, those that have tangents."""
    numbers: Any = dict(matmul.params).get("dimension_numbers")
    if matmul.op is lax.conv_general_dilated_p:
        positions = tuple(n for n in range(out.ndim) if n != numbers.out_spec[1])
        channels = out.shape[numbers.out_spec[1]] // dict(matmul.params)["feature_group_count"]
        return Bounds(positions, tuple((n, 1 if n else channels) for n in active), are_sums=True)
    if matmul.op is not lax.dot_general_p or not all(isinstance(x.size, int) for x in copies):
        return Bounds()
    terms = []
    for side in active:
        other = copies[1 - side]
        count = math.prod([other.shape[n] for n in free_axes(numbers, 1 - side, other.ndim)])
        # Bounding a gradient reads the other operand again. If that operand is large, as attention
        # weights are, an fp32 result costs less.
        is_cheap = matmul.fractions[1 - side] or other.size <= 2 * copies[side].size
        if is_cheap and count <= _MAX_TERMS and not matmul.weights[side]:
            terms.append((side, count))
    # These axes let XLA fuse the maximum with a bias gradient's sum, or with the rows of a softmax
    # or activation function.
    columns = len(free_axes(numbers, 1, copies[1].ndim))
    axes = range(out.ndim)[-1:] if out.size > copies[0].size else range(out.ndim - columns)
    return Bounds(tuple(axes), tuple(terms))


def _dot_in_plain_layout(
    lhs: Array, rhs: Array, *, dimension_numbers: lax.DotDimensionNumbers, **params: object
) -> Array:
    """A dot into which XLA cannot fold a transpose.

    On a CPU, a bf16 x bf16 = f32 dot with one fails.
    """
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimension_numbers
    lhs_free, rhs_free = (free_axes(dimension_numbers, n, x.ndim) for n, x in enumerate((lhs, rhs)))
    lhs = lax.optimization_barrier(lax.transpose(lhs, (*lhs_batch, *lhs_free, *lhs_summed)))
    rhs = lax.optimization_barrier(lax.transpose(rhs, (*rhs_batch, *rhs_summed, *rhs_free)))
    batch, terms = tuple(range(len(lhs_batch))), len(lhs_summed)
    summed = tuple(range(lhs.ndim - terms, lhs.ndim)), tuple(range(len(batch), len(batch) + terms))
    result = lax.dot_general_p.bind(lhs, rhs, dimension_numbers=(summed, (batch, batch)), **params)
    return lax.optimization_barrier(result)


def _abstract_eval(*avals: ShapedArray, matmul: Matmul) -> ShapedArray:
    lhs, rhs, *others = avals[2 : len(avals) - len(matmul.bounds.terms)]
    is_scaled = FLOAT32 in (lhs.dtype, rhs.dtype)
    halves = (x.update(dtype=FLOAT16 if is_scaled else format_of(x.dtype)) for x in (lhs, rhs))
    result = matmul.op.abstract_eval(*halves, *others, **dict(matmul.params))[0]
    return result.update(dtype=FLOAT32 if is_scaled else matmul.result)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, matmul: Matmul
) -> tuple[Array, Array | ad.Zero]:
    _, _, lhs, rhs, *rest = primals
    others, _ = matmul.split(rest)
    known = [primals[n if is_shared else n + 2] for n, is_shared in enumerate(matmul.shared)]
    out = half_matmul_p.bind(*known, lhs, rhs, *rest, matmul=matmul)
    active = [side for side in (0, 1) if not isinstance(tangents[side], ad.Zero)]
    is_stored = lhs.dtype is rhs.dtype is STORED_FLOAT16
    bounds = _bounds(matmul, (lhs, rhs), out, active) if is_stored else Bounds()
    factors = [jnp.float32(1) if matmul.fractions[n] else x for n, x in enumerate((lhs, rhs))]
    others = *others, *(factors[1 - side] for side, _ in bounds.terms)
    matmul = dataclasses.replace(matmul, bounds=bounds)
    terms = [
        tangent_of(matmul, n, tangents[n], known[1 - n], primals[3 - n], *others) for n in active
    ]
    return out, functools.reduce(ad.add_tangents, terms) if terms else no_tangent(out)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)  # so that each is traced once
def jax_transpose(
    matmul: Matmul, side: int, aval: ShapedArray, cotangent: Array, *known: Array
) -> Array:
    """The gradient of the operand at `side`, by the transpose rule of JAX's own primitive."""
    operands = *known[:side], ad.UndefinedPrimal(aval), *known[side:]
    rule = ad.get_primitive_transpose(matmul.op)
    gradient = rule(cotangent, *operands, **matmul.params_for(aval.dtype))[side]
    return ad.instantiate_zeros(gradient)


def _transpose(cotangent: Array | ad.Zero, *args: Any, matmul: Matmul) -> list[Array | None]:
    """The transpose rule: an operand's gradient is a `half_matmul` too, laid out by JAX's rule."""
    gradients: list[Array | None] = [None] * len(args)
    if isinstance(cotangent, ad.Zero):
        return gradients
    if all(map(ad.is_undefined_primal, args[:2])):
        raise NotImplementedError(
            "A matmul cannot be transposed in both operands at once: it is not linear in them. "
            "Use jax.vjp."
        )
    side = 0 if ad.is_undefined_primal(args[0]) else 1
    others, factors = matmul.split(args[4:])
    aval, known = args[side].aval, args[3 - side]
    if matmul.shared[1 - side]:
        known = with_tangent_p.bind(known, args[1 - side])
    operands = [to(cotangent, tangent_dtype(half := known.dtype)), known, *others]
    jaxpr = jax_transpose.trace(matmul, side, _as_half(aval, half), *_types(operands, half)).jaxpr
    loss_scale = matmul.loss_scale.for_cotangent()
    # The bounds apply only when a tangent is transposed, and their factors must be known values.
    is_of_tangent = not (matmul.is_gradient or any(map(ad.is_undefined_primal, factors)))
    bounds = matmul.bounds if is_of_tangent and not loss_scale else Bounds()
    is_unbounded = bounds.axes is not None and side not in dict(bounds.terms)
    like = dataclasses.replace(
        matmul,
        result=FLOAT32 if matmul.weights[side] or is_unbounded else half,
        bounds=bounds,
        weights=(False, matmul.weights[1 - side]),
        shared=(False, False),
        fractions=(False, False),
        is_gradient=True,
        is_derivative=True,
        loss_scale=loss_scale,
    )
    gradient = _replay(jaxpr, operands, like, None, *factors[: len(bounds.terms)])
    gradients[side] = to(gradient, tangent_dtype(aval.dtype))
    return gradients


def _as_half(aval: ShapedArray, half: DType) -> ShapedArray:
    return aval.update(dtype=half if half in HALF else FLOAT16, weak_type=False)


def _types(operands: Sequence[Array], half: DType) -> list[ShapedArray]:
    """The types of some operands, with the first two in half, for tracing JAX's own rules."""
    types = list(map(jax.typeof, operands))
    return [*(_as_half(aval, half) for aval in types[:2]), *types[2:]]


def _batch(
    _axis: object, args: Sequence[Array], dims: Dims, *, matmul: Matmul
) -> tuple[Array, int | None]:
    """The batching rule. JAX's own rule for `op` decides the dimensions."""
    half = args[2].dtype, args[3].dtype
    others, _ = matmul.split(args[4:])
    operands, in_axes = [*args[:2], *others], (*dims[:2], *dims[4 : 4 + len(others)])
    # Batching may add terms to the gradients' sums, so the bounds no longer hold.
    matmul = dataclasses.replace(matmul, bounds=Bounds())
    if all(axis is None for axis in in_axes):
        return bind(matmul, half, *operands), None
    types = _types(operands, half[0])
    stock = functools.partial(matmul.op.bind, **matmul.params_for(types[0].dtype))
    jaxpr = jax.make_jaxpr(jax.vmap(stock, in_axes))(*types)

    def mapped(*operands: Array) -> list[Array]:
        return [_replay(jaxpr, operands, matmul, half)]

    side = int(half[0] != FLOAT32)
    is_scaled = matmul.is_gradient and half[side] == FLOAT32 and not matmul.loss_scale
    if is_scaled and matmul.half != BFLOAT16 and (dim := dims[side]) is not None:
        return fp16.in_each_lane(mapped, operands, side, dim)[0], 0
    return mapped(*operands)[0], 0


half_matmul_p = define("half_matmul", _run, _abstract_eval)
ad.primitive_jvps[half_matmul_p] = _jvp
ad.primitive_transposes[half_matmul_p] = _transpose
batch_with(half_matmul_p, _batch)
jax_rules.treat_as_stock(
    half_matmul_p, lambda matmul: (matmul.op, slice(2, None), dict(matmul.params))
)
