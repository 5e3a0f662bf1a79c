"""Identities that matter only in the backward pass."""

from collections.abc import Sequence

import jax
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var
from jax.interpreters import ad, batching, partial_eval

from mpjax._engine.primitives.define import as_stored, batch_in_front, define, to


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

# Stores a cotangent in half. The sums that read it, a bias's or a norm's, are still fp32.
half_cotangent_p = define("half_cotangent", lambda _, x, half: x, lambda x, half: x)
ad.deflinear2(half_cotangent_p, lambda cotangent, _, half: [as_stored(to(cotangent, half))])
batching.defvectorized(half_cotangent_p)


def _with_tangent_jvp(
    primals: Sequence[Array], tangents: Sequence[Array | ad.Zero]
) -> tuple[Array, Array | ad.Zero]:
    value, wide = with_tangent_p.bind(*primals), tangents[1]
    if isinstance(wide, ad.Zero):
        return value, ad.Zero(jax.typeof(value).to_tangent_aval())
    return value, to(wide, value.dtype)


# (a half value, the same in fp32) -> the first, with the derivative of the second
with_tangent_p = define("with_tangent", lambda _, value, __: value, lambda value, _: value)
ad.primitive_jvps[with_tangent_p] = _with_tangent_jvp
ad.primitive_transposes[with_tangent_p] = lambda cotangent, _, wide: [
    None,
    to(ad.instantiate_zeros(cotangent), wide.aval.dtype),
]
batch_in_front(with_tangent_p)
