"""A half-precision matmul whose weight gradient comes out in fp32.

JAX's own transpose gives a gradient the dtype of the cotangent, so a weight gradient would be
rounded to half before it is summed over devices. The primitive's operands are

    lhs, rhs, lhs_half, rhs_half, *others

Values come from the half copies, which all matmuls that read a tensor share. Derivatives flow
through `lhs` and `rhs`, so that the cotangents of those matmuls are summed in fp32.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad

from mpjax._compat import jax_internals, jax_rules
from mpjax._compat.jax_internals import AnyJaxpr
from mpjax._dtypes import BFLOAT16, FLOAT32, DType
from mpjax._engine import environment
from mpjax._engine.primitives.define import Dims, Tangent, batch_with, define, no_tangent, to


@dataclasses.dataclass(frozen=True)
class Matmul:
    op: Primitive
    params: tuple[tuple[str, Any], ...]
    result: DType
    weights: tuple[bool, bool]  # the operands whose gradients are wanted in fp32
    is_gradient: bool = False

    @classmethod
    def of(
        cls, eqn: JaxprEqn, result: DType, weights: tuple[bool, bool], is_gradient: bool = False
    ) -> "Matmul":
        params = {**eqn.params, "precision": None, "preferred_element_type": result}
        return cls(eqn.primitive, tuple(params.items()), result, weights, is_gradient)

    def with_params(self, **params: object) -> "Matmul":
        return dataclasses.replace(self, params=tuple({**dict(self.params), **params}.items()))

    def params_for(self, result: DType) -> dict[str, object]:
        return {**dict(self.params), "preferred_element_type": result}

    def __call__(self, *half_operands: Array) -> Array:
        return self.op.bind(*half_operands, **dict(self.params))

    def __repr__(self) -> str:
        return self.op.name


def bind(matmul: Matmul, half: DType, lhs: Array, rhs: Array, *others: Array) -> Array:
    return half_matmul_p.bind(lhs, rhs, to(lhs, half), to(rhs, half), *others, matmul=matmul)


def free_axes(dimensions: lax.DotDimensionNumbers, side: int, rank: int) -> list[int]:
    """Those of an operand that are neither summed nor batched."""
    summed, batch = dimensions
    return [n for n in range(rank) if n not in (*summed[side], *batch[side])]


def _replay(jaxpr: AnyJaxpr, args: Sequence[Array], half: DType, like: Matmul) -> list[Array]:
    """Runs a trace of one of JAX's own rules, with this primitive, as `like`, for its matmul.

    The rules' other equations only move data, so they take any dtype.
    """

    def apply(eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
        if "preferred_element_type" not in eqn.params:
            return jax_internals.apply_equation(eqn, operands)
        return [bind(Matmul.of(eqn, like.result, like.weights, like.is_gradient), half, *operands)]

    return environment.evaluate(jaxpr, args, apply)


def _run(platform: str, _lhs: Array, _rhs: Array, *operands: Array, matmul: Matmul) -> Array:
    half, result = operands[0].dtype, matmul.result
    if platform == "gpu" and matmul.op is lax.conv_general_dilated_p:
        result = half  # asking cuDNN for an fp32 result would make it an fp32 convolution
    elif (platform, half, result) == ("cpu", BFLOAT16, FLOAT32):
        if matmul.op is lax.dot_general_p and not matmul.is_gradient:
            return _dot_in_plain_layout(*operands, **dict(matmul.params))
        if matmul.op is not lax.conv_general_dilated_p:
            # That layout slows a train step, and `ragged_dot` cannot be given it.
            result = half
    return to(matmul.op.bind(*operands, **matmul.params_for(result)), matmul.result)


def _dot_in_plain_layout(
    lhs: Array, rhs: Array, *, dimension_numbers: lax.DotDimensionNumbers, **params: object
) -> Array:
    """On a CPU, bf16 x bf16 = f32 fails at run time if XLA folds a transpose into it."""
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimension_numbers
    lhs_free, rhs_free = (free_axes(dimension_numbers, n, x.ndim) for n, x in enumerate((lhs, rhs)))
    lhs = lax.optimization_barrier(lax.transpose(lhs, (*lhs_batch, *lhs_free, *lhs_summed)))
    rhs = lax.optimization_barrier(lax.transpose(rhs, (*rhs_batch, *rhs_summed, *rhs_free)))
    batch, terms = tuple(range(len(lhs_batch))), len(lhs_summed)
    summed = tuple(range(lhs.ndim - terms, lhs.ndim)), tuple(range(len(batch), len(batch) + terms))
    result = lax.dot_general_p.bind(lhs, rhs, dimension_numbers=(summed, (batch, batch)), **params)
    return lax.optimization_barrier(result)


def _abstract_eval(*avals: ShapedArray, matmul: Matmul) -> ShapedArray:
    return matmul.op.abstract_eval(*avals[2:], **dict(matmul.params))[0]


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Tangent], *, matmul: Matmul
) -> tuple[Array, Tangent]:
    _, _, lhs, rhs, *others = primals
    if matmul.result == lhs.dtype:
        out = matmul(lhs, rhs, *others)  # JAX's primitive, which checkpoint policies recognise
    else:
        out = half_matmul_p.bind(*primals, matmul=matmul)
    terms = [
        bind(matmul, lhs.dtype, left, right, *others)
        for left, right in ((tangents[0], rhs), (lhs, tangents[1]))
        if not isinstance(left, ad.Zero) and not isinstance(right, ad.Zero)
    ]
    return out, functools.reduce(ad.add_tangents, terms) if terms else no_tangent(out)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)  # so that each is traced once
def jax_transpose(
    matmul: Matmul, side: int, aval: ShapedArray, cotangent: Array, *known: Array
) -> Array:
    operands = *known[:side], ad.UndefinedPrimal(aval), *known[side:]
    rule = ad.get_primitive_transpose(matmul.op)
    gradient = rule(cotangent, *operands, **matmul.params_for(aval.dtype))[side]
    return ad.instantiate_zeros(gradient)


def _transpose(cotangent: Tangent, *args: Any, matmul: Matmul) -> list[Array | None]:
    gradients: list[Array | None] = [None] * len(args)
    if isinstance(cotangent, ad.Zero):
        return gradients
    if all(map(ad.is_undefined_primal, args[:2])):
        raise NotImplementedError(
            "A matmul cannot be transposed in both operands at once: it is not linear in them. "
            "Use jax.vjp."
        )
    side = 0 if ad.is_undefined_primal(args[0]) else 1
    known = [args[3 - side], *args[4:]]
    half, aval = known[0].dtype, args[side].aval
    operands = [to(cotangent, half), *known]
    narrow = aval.update(dtype=half, weak_type=False)
    jaxpr = jax_transpose.trace(matmul, side, narrow, *operands).jaxpr
    result = FLOAT32 if matmul.weights[side] else half
    weights = False, matmul.weights[1 - side]
    like = dataclasses.replace(matmul, result=result, weights=weights, is_gradient=True)
    (gradient,) = _replay(jaxpr, operands, half, like)
    gradients[side] = to(gradient, aval.dtype)
    return gradients


def _batch(
    _axis: object, args: Sequence[Array], dims: Dims, *, matmul: Matmul
) -> tuple[Array, int]:
    half = args[2].dtype
    operands, in_axes = [*args[:2], *args[4:]], (*dims[:2], *dims[4:])
    batched = jax.vmap(functools.partial(matmul.op.bind, **matmul.params_for(half)), in_axes)
    jaxpr = jax.make_jaxpr(batched)(to(args[0], half), to(args[1], half), *args[4:])
    return _replay(jaxpr, operands, half, matmul)[0], 0


half_matmul_p = define("half_matmul", _run, _abstract_eval)
ad.primitive_jvps[half_matmul_p] = _jvp
ad.primitive_transposes[half_matmul_p] = _transpose
batch_with(half_matmul_p, _batch)
jax_rules.stand_in(half_matmul_p, lambda matmul: (matmul.op, slice(2, None), dict(matmul.params)))
