"""A matmul whose three products run in fp8. The primitive's operands are

    lhs, rhs, lhs_values, rhs_values, lhs_exponent, rhs_exponent

As with `half_matmul`, values come from the copies, and derivatives flow through `lhs` and `rhs`.
Its tangent is a second primitive, with tangents in their place. That one's transpose gives both
gradients, and its residuals are the copies alone.

Its result lacks the scales, which `rescale` must apply next. So the backward pass can keep what the
matmul's kernel wrote, and no scaled copy. Its tangent has them already, since a row of zeros has a
tangent but no useful scale.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad

from mpjax._compat import jax_internals
from mpjax._compat.jax_internals import AxisData
from mpjax._dtypes import BFLOAT16, FLOAT32, DType
from mpjax._engine.primitives import float8, scaled
from mpjax._engine.primitives.define import (
    Dims,
    Tangent,
    batch_in_front,
    batch_with,
    define,
    no_tangent,
    pinned,
    refusal,
    to,
)
from mpjax._engine.primitives.half_matmul import Matmul
from mpjax._engine.primitives.scaled import Scaled

Sides = tuple[int, ...]  # 0 is the left operand


def _copies(operands: Sequence[Array]) -> tuple[Scaled, Scaled]:
    return Scaled(*operands[-4::2]), Scaled(*operands[-3::2])


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Tangent], *, matmul: Matmul, sides: Sides
) -> tuple[Array, Tangent]:
    exponents = list(map(_last_derivative_p.bind, primals[4:], primals[:2]))
    copies = *primals[2:4], *exponents
    # JAX's own primitive, which checkpoint policies recognise
    out = functools.reduce(_last_derivative_p.bind, primals[:2], matmul(*copies[:2]))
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
    gradients = iter(float8.gradients(matmul, avals, stored := pinned(cotangent), _copies(args)))
    return [
        _last_derivative_p.bind(next(gradients), stored) if ad.is_undefined_primal(x) else None
        for x in args
    ]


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
    "A quantised matmul has no second derivative. mpjax uses bf16 where it sees both derivatives, "
    "but here a jit, scan or checkpoint around the model hides one. Move that outside both, "
    "or use the policy 'mixed_bfloat16'."
)
_refuse_transpose = refusal(
    "A quantised matmul cannot be transposed, and nor can its gradient: quantising is not linear. "
    "Use jax.vjp or jax.jvp, or the policy 'mixed_bfloat16'."
)

quantized_matmul_p = define(
    "quantized_matmul", lambda _, *args, matmul, sides: matmul(*args[2:4]), _abstract_eval
)
_tangent_p = define("quantized_tangent", _tangent, _abstract_eval)
ad.primitive_jvps[quantized_matmul_p] = _jvp
ad.primitive_transposes[quantized_matmul_p] = _refuse_transpose
ad.primitive_jvps[_tangent_p] = _refuse
ad.primitive_transposes[_tangent_p] = _transpose
for _each in (quantized_matmul_p, _tangent_p):
    batch_with(_each, functools.partial(_batch, _each))


def _rescale_jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, dtype: DType
) -> tuple[Array, Array]:
    return rescale_p.bind(*primals, dtype=dtype), to(tangents[0], dtype)


rescale_p = define(
    "rescale",
    lambda _, x, exponent, dtype: to(scaled.rescaled(to(x, FLOAT32), exponent), dtype),
    lambda x, _, dtype: x.update(dtype=dtype),
)
ad.primitive_jvps[rescale_p] = _rescale_jvp
ad.primitive_transposes[rescale_p] = _refuse_transpose
batch_in_front(rescale_p)

# Returns its first operand, which comes from quantising the second. The values carry no
# tangent, so if that tensor were differentiated again, a term would be silently missing.
_last_derivative_p = define("last_derivative", lambda _, x, __: x, lambda x, _: x)
ad.primitive_jvps[_last_derivative_p] = _refuse
ad.primitive_transposes[_last_derivative_p] = _refuse_transpose
batch_with(_last_derivative_p, lambda _, args, dims: (_last_derivative_p.bind(*args), dims[0]))
