"""A matmul whose three products run in fp8. The primitive's operands are

    lhs, rhs, lhs_values, rhs_values, lhs_exponent, rhs_exponent

As with `half_matmul`, values come from the copies, and derivatives flow through `lhs` and `rhs`.
Its tangent is a second primitive, with tangents in their place. That one's transpose quantises the
cotangent once for both gradients, and its residuals are the copies alone.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad

from mpjax._compat import jax_internals
from mpjax._compat.jax_internals import AxisData
from mpjax._dtypes import BFLOAT16, E5M2, FLOAT32
from mpjax._engine.primitives import half_matmul, scaled
from mpjax._engine.primitives.define import (
    Dims,
    Tangent,
    batch_with,
    define,
    no_tangent,
    pinned,
    refusal,
    to,
)
from mpjax._engine.primitives.half_matmul import Matmul, free_axes
from mpjax._engine.primitives.scaled import Scaled, power_of_two

Sides = tuple[int, ...]  # 0 is the left operand


def _copies(operands: Sequence[Array]) -> tuple[Scaled, Scaled]:
    return Scaled(*operands[-4::2]), Scaled(*operands[-3::2])


class _ResultAxes:
    """Where the axes of each operand stand in the result."""

    def __init__(self, matmul: Matmul, copies: Sequence[Scaled]) -> None:
        self._summed, self._batch = dimensions = dict(matmul.params)["dimension_numbers"]
        self._free = [free_axes(dimensions, side, x.values.ndim) for side, x in enumerate(copies)]

    def free(self, side: int) -> tuple[int, ...]:
        first = len(self._batch[0]) + side * len(self._free[0])
        return tuple(range(first, first + len(self._free[side])))

    def in_result(self, exponent: Array, side: int) -> Array:
        order, kept = self._order(side)
        own = lax.squeeze(lax.transpose(exponent, order), range(kept, len(order)))
        return lax.expand_dims(own, self.free(1 - side))

    def in_operand(self, exponent: Array, side: int) -> Array:
        order, kept = self._order(side)
        own = lax.expand_dims(lax.squeeze(exponent, self.free(1 - side)), range(kept, len(order)))
        return lax.transpose(own, np.argsort(order).tolist())

    def _order(self, side: int) -> tuple[list[int], int]:
        kept = [*self._batch[side], *self._free[side]]
        return [*kept, *self._summed[side]], len(kept)


def product(matmul: Matmul, lhs: Scaled, rhs: Scaled) -> Array:
    """With JAX's own primitive, which checkpoint policies recognise."""
    axes = _ResultAxes(matmul, (lhs, rhs))
    exponent = axes.in_result(lhs.exponent, 0) + axes.in_result(rhs.exponent, 1)
    return _rescaled(matmul(lhs.values, rhs.values), exponent)


def _rescaled(result: Array, exponent: Array) -> Array:
    """In two steps, since the whole factor leaves the range of fp32 long before the result does."""
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        result *= to(power_of_two(part), result.dtype)
    return result


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Tangent], *, matmul: Matmul, sides: Sides
) -> tuple[Array, Tangent]:
    exponents = list(map(_last_derivative_p.bind, primals[4:], primals[:2]))
    copies = *primals[2:4], *exponents
    out = product(matmul, *_copies(copies))
    if not (moving := tuple(n for n in sides if not isinstance(tangents[n], ad.Zero))):
        return out, no_tangent(out)
    changes = [tangents[n] for n in moving]
    return out, _tangent_p.bind(*changes, *copies, matmul=matmul, sides=moving)


def _tangent(_platform: str, *operands: Array, matmul: Matmul, sides: Sides) -> Array:
    """Forward mode runs in bf16, which keeps it linear."""
    known = [scaled.dequantize(*each, BFLOAT16) for each in _copies(operands)]
    terms = [
        matmul(*known[:side], to(tangent, BFLOAT16), *known[side + 1 :])
        for side, tangent in zip(sides, operands, strict=False)
    ]
    return functools.reduce(operator.add, terms)


def _transpose(cotangent: Tangent, *args: Any, matmul: Matmul, sides: Sides) -> list[Array | None]:
    if any(map(ad.is_undefined_primal, args[-4:])):
        _refuse_transpose()
    if isinstance(cotangent, ad.Zero):
        return [None] * len(args)
    avals = tuple((sides[n], x.aval) for n, x in enumerate(args) if ad.is_undefined_primal(x))
    gradients = iter(_gradients(matmul, avals, cotangent, _copies(args)))
    return [next(gradients) if ad.is_undefined_primal(x) else None for x in args]


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)  # so that each is traced once
def _gradients(
    matmul: Matmul,
    avals: Sequence[tuple[int, ShapedArray]],
    cotangent: Array,
    copies: Sequence[Scaled],
) -> list[Array]:
    axes, cotangent = _ResultAxes(matmul, copies), pinned(cotangent)
    exponents = [axes.in_result(each.exponent, side) for side, each in enumerate(copies)]
    mapped = tuple(n for n in range(cotangent.ndim) if any(e.shape[n] != 1 for e in exponents))
    shared, gradients = scaled.quantize(cotangent, E5M2, mapped), []
    # With the default precision, cuBLASLt would accumulate in fewer bits than fp32's.
    exact = matmul.with_params(precision=(lax.Precision.HIGHEST,) * 2)
    for side, aval in avals:
        own, other, summed = shared, exponents[1 - side], axes.free(1 - side)
        if (kept := tuple(n for n in mapped if n not in summed)) != mapped:
            # The sum runs over examples with scales of their own, so those go into its terms.
            each, other = other, other.max(summed, keepdims=True)
            own = scaled.quantize(to(cotangent, FLOAT32) * power_of_two(each - other), E5M2, kept)
        dtype = FLOAT32 if matmul.weights[side] else BFLOAT16
        like = aval.update(dtype=dtype, weak_type=False)
        gradient = half_matmul.jax_transpose(exact, side, like, own.values, copies[1 - side].values)
        gradient = _rescaled(gradient, axes.in_operand(own.exponent + other, side))
        gradients.append(_last_derivative_p.bind(to(gradient, aval.dtype), cotangent))
    return gradients


def _batch(
    op: Primitive, axis: AxisData, args: Sequence[Array], dims: Dims, matmul: Matmul, sides: Sides
) -> tuple[Array, int]:
    owners = (*sides, 0, 1, 0, 1)
    mapped = {side for side, dim in zip(owners, dims, strict=True) if dim is not None}
    args = [
        jax_internals.batched_in_front(axis, arg, dim) if side in mapped else arg
        for side, arg, dim in zip(owners, args, dims, strict=True)
    ]
    (summed, batch), lhs = dict(matmul.params)["dimension_numbers"], args[-4]
    # Where JAX's own rule leaves the axis, so that its trace is one equation.
    place = 0 if len(mapped) == 2 else len(batch[0]) if 0 in mapped else lhs.ndim - len(summed[0])
    in_axes = tuple(0 if side in mapped else None for side in (0, 1))
    (eqn,) = jax.make_jaxpr(jax.vmap(matmul, in_axes, place))(*args[-4:-2]).eqns
    return op.bind(*args, matmul=matmul.with_params(**eqn.params), sides=sides), place


def _abstract_eval(*avals: ShapedArray, matmul: Matmul, sides: Sides) -> ShapedArray:
    return matmul.op.abstract_eval(*avals[-4:-2], **dict(matmul.params))[0]


_refuse = refusal(
    "An fp8 matmul has no second derivative. mpjax uses bf16 where it sees both derivatives, "
    "but here a jit, scan or checkpoint around the model hides one. Move that outside both, "
    "or use the policy 'mixed_bfloat16'."
)
_refuse_transpose = refusal(
    "An fp8 matmul cannot be transposed, and nor can its gradient: quantising is not linear. "
    "Use jax.vjp or jax.jvp, or the policy 'mixed_bfloat16'."
)

float8_matmul_p = define(
    "float8_matmul", lambda _, *args, matmul, sides: product(matmul, *_copies(args)), _abstract_eval
)
_tangent_p = define("float8_tangent", _tangent, _abstract_eval)
ad.primitive_jvps[float8_matmul_p] = _jvp
ad.primitive_transposes[float8_matmul_p] = _refuse_transpose
ad.primitive_jvps[_tangent_p] = _refuse
ad.primitive_transposes[_tangent_p] = _transpose
for _each in (float8_matmul_p, _tangent_p):
    batch_with(_each, functools.partial(_batch, _each))

# Returns its first operand, which comes from quantising the second. The fp8 values carry no
# tangent, so if that tensor were differentiated again, a term would be silently missing.
_last_derivative_p = define("last_derivative", lambda _, x, __: x, lambda x, _: x)
ad.primitive_jvps[_last_derivative_p] = _refuse
ad.primitive_transposes[_last_derivative_p] = _refuse_transpose
batch_with(_last_derivative_p, lambda _, args, dims: (_last_derivative_p.bind(*args), dims[0]))
