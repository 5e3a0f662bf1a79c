"""The sum of a matmul's result and other terms, as a half value."""

import functools
import operator
from collections.abc import Sequence

from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad

from mpjax._compat.jax_dtypes import STORED_FLOAT16, format_of
from mpjax._dtypes import DType
from mpjax._engine.primitives.define import Linear, batch_in_front, define, pinned, to
from mpjax._engine.primitives.identities import with_half_cotangent


def _sum(platform: str, *terms: Array, half: DType) -> Array:
    half = format_of(half)
    if platform == "gpu" and len(terms) > 1:
        # cuDNN and cuBLAS add half terms to their fp32 accumulator, and no kernel is left over.
        return functools.reduce(operator.add, (to(term, half) for term in terms))
    return pinned(to(functools.reduce(operator.add, terms), half))


def _abstract_eval(first: ShapedArray, *_: ShapedArray, half: DType) -> ShapedArray:
    return first.update(dtype=half, weak_type=False)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array | ad.Zero], *, half: DType
) -> tuple[Array, Array]:
    first, *others = tangents
    terms = [ad.instantiate_zeros(first), *(t for t in others if not isinstance(t, ad.Zero))]
    total = functools.reduce(lax.add, terms)
    if half is STORED_FLOAT16:
        total = with_half_cotangent(total, half=half)
    else:
        total = pinned(to(total, half))
    return half_sum_p.bind(*primals, half=half), total


def summed_to(aval: ShapedArray, value: Array) -> Array:
    return value.sum([n for n, size in enumerate(aval.shape) if size == 1], keepdims=True)


def gradients(operands: Sequence[Linear], values: Sequence[Array]) -> list[Array | None]:
    """For each operand that is transposed, its value summed over the axes that it is spread on."""
    return [
        summed_to(x.aval, to(value, x.aval.dtype)) if isinstance(x, ad.UndefinedPrimal) else None
        for x, value in zip(operands, values, strict=True)
    ]


def _transpose(cotangent: Array | ad.Zero, *terms: Linear, half: DType) -> list[Array | None]:
    return gradients(terms, [ad.instantiate_zeros(cotangent)] * len(terms))


# fp32 terms of one rank, of which the first has the result's shape -> their sum in half
half_sum_p = define("half_sum", _sum, _abstract_eval)
ad.primitive_jvps[half_sum_p] = _jvp
ad.primitive_transposes[half_sum_p] = _transpose
batch_in_front(half_sum_p)
