"""Identities that matter only in the backward pass."""

import functools
from collections.abc import Sequence

from jax import Array, lax
from jax.extend.core import JaxprEqn, Var
from jax.interpreters import ad, batching, partial_eval

from mpjax._compat.jax_dtypes import STORED_FLOAT16, format_of
from mpjax._compat.jax_internals import AxisData, batched_in_front
from mpjax._dtypes import DType
from mpjax._engine.primitives.define import Dims, Tangent, as_stored, batch_with, define, to
from mpjax._engine.primitives.scalers import Scaler, scaler


def _raise_in_recomputation(
    _policy: object, unknown: Sequence[bool], present: Sequence[bool], eqn: JaxprEqn
) -> tuple[JaxprEqn | None, JaxprEqn, list[bool], list[bool], list[Var]]:
    raised = eqn.replace(params={"raised": True})
    residuals = [] if present[0] else [x for x in eqn.invars if isinstance(x, Var)]
    return (None if unknown[0] else eqn), raised, list(unknown), [True], residuals


# Keeps XLA from merging a recomputation with the original. `jax.checkpoint`'s own barrier would
# hold the fp32 cotangents too, and so put them in memory.
remat_barrier_p = define(
    "remat_barrier",
    lambda _, x, raised: lax.optimization_barrier(x) if raised else x,
    lambda x, raised: x,
)
ad.defjvp(remat_barrier_p, lambda tangent, _, raised: tangent)
ad.primitive_transposes[remat_barrier_p] = lambda cotangent, _, raised: [cotangent]
batching.defvectorized(remat_barrier_p)
partial_eval.partial_eval_jaxpr_custom_rules[remat_barrier_p] = _raise_in_recomputation


def with_half_cotangent(
    tangent: Array, *_: Array, half: DType, is_cotangent: bool = False
) -> Array:
    """The same tangent, whose cotangent will be rounded. In fp16, that takes a loss scale."""
    is_unscaled = half is STORED_FLOAT16 and (is_cotangent or scaler.value is not Scaler.NONE)
    return tangent if is_unscaled else half_cotangent_p.bind(tangent, half=half, is_cotangent=False)


def _round_cotangent(ct: Tangent, _: object, *, half: DType, is_cotangent: bool) -> list[Tangent]:
    may_not_fit = half is STORED_FLOAT16 and (is_cotangent or scaler.value is not Scaler.LOSS)
    if may_not_fit or isinstance(ct, ad.Zero):
        return [ct]
    return [half_cotangent_p.bind(ct, half=half, is_cotangent=True)]


# Stores a cotangent in half. The sums that read it, a bias's or a norm's, are still fp32.
half_cotangent_p = define(
    "half_cotangent",
    lambda _, x, half, is_cotangent: as_stored(to(x, format_of(half))) if is_cotangent else x,
    lambda x, **_: x,
)
ad.defjvp(half_cotangent_p, with_half_cotangent)
ad.primitive_transposes[half_cotangent_p] = _round_cotangent
batching.defvectorized(half_cotangent_p)


def _batch(axis: AxisData, args: Sequence[Array], dims: Dims) -> tuple[Array, int | None]:
    if dims[0] is None:  # then the lanes of the second are all equal
        return with_tangent_p.bind(args[0], args[1].mean(dims[1])), None
    return with_tangent_p.bind(*map(functools.partial(batched_in_front, axis), args, dims)), 0


# (a value, the same again, as in fp32) -> the first, with the derivative of the second
with_tangent_p = define("with_tangent", lambda _, value, __: value, lambda value, _: value)
ad.defjvp(with_tangent_p, None, lambda tangent, value, _: to(tangent, value.dtype))
ad.primitive_transposes[with_tangent_p] = lambda cotangent, _, wide: [
    None,
    to(ad.instantiate_zeros(cotangent), wide.aval.dtype),
]
batch_with(with_tangent_p, _batch)
