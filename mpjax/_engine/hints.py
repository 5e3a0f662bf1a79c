"""Identities that stop XLA from storing fp32 values around a costly function such as GELU."""

from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Var
from jax.interpreters import ad, batching, partial_eval

from mpjax._dtypes import FLOAT32, HALF
from mpjax._engine import equations, primitive


def keep_in_half(
    inputs: list[Var], stretch: list[JaxprEqn], size: int, is_activation: bool
) -> tuple[list[Var], list[JaxprEqn]]:
    """New inputs and equations for a stretch that is to be checkpointed.

    Args:
      size: of its large values.
      is_activation: whether it only feeds matmuls, through functions with bounded derivatives.
    """
    binders, eqns = list(inputs), []
    for index, var in enumerate(inputs):
        if equations.size(var) == size and equations.dtype(var) in (*HALF, FLOAT32):
            binders[index] = Var(var.aval)
            eqns.append(equations.beside(stretch[0], _fence_p, [binders[index]], var, up=False))
    # A cotangent may be rounded if it is about to be, or if it just was and has not grown.
    casts = [eqn for eqn in stretch if equations.is_conversion(eqn)]
    widened: dict[Any, Any] = {eqn.outvars[0]: equations.dtype(eqn.invars[0]) for eqn in casts}
    last_cast = equations.dtype(casts[-1].outvars[0]) if casts and is_activation else None
    for eqn in stretch:
        half = widened.get(eqn.invars[0], last_cast) if _adds_bias(eqn, size) else None
        if half is None or half not in HALF:
            eqns.append(eqn)
            continue
        out, biased = eqn.outvars[0], Var(eqn.outvars[0].aval)
        eqns.append(eqn.replace(outvars=[biased]))
        eqns.append(equations.beside(eqn, _half_cotangent_p, [biased], out, half=half))
    return binders, eqns


def _adds_bias(eqn: JaxprEqn, size: int) -> bool:
    return (
        eqn.primitive.name == "add"
        and equations.dtype(eqn.outvars[0]) == FLOAT32
        and equations.size(eqn.invars[0]) == size > equations.size(eqn.invars[1]) > 1
    )


def _raise_in_recomputation(_policy: Any, unknown: Any, present: Any, eqn: JaxprEqn) -> Any:
    raised = eqn.replace(params={"up": True})
    saved = [] if present[0] else list(equations.variables(eqn.invars))
    return (None if unknown[0] else eqn), raised, list(unknown), [True], saved


# Keeps XLA from merging a recomputation with the original. `jax.checkpoint`'s own barrier would
# hold the fp32 cotangents too, and so put them in memory.
_fence_p = primitive.define(
    "fence", lambda _, x, up: lax.optimization_barrier(x) if up else x, lambda x, up: x
)
ad.defjvp(_fence_p, lambda tangent, _, up: tangent)
ad.primitive_transposes[_fence_p] = lambda cotangent, _, up: [cotangent]
batching.defvectorized(_fence_p)
partial_eval.partial_eval_jaxpr_custom_rules[_fence_p] = _raise_in_recomputation

# Stores a cotangent in half. The sums that read it, a bias's or a norm's, are still fp32.
_half_cotangent_p = primitive.define("half_cotangent", lambda _, x, half: x, lambda x, half: x)
ad.deflinear2(_half_cotangent_p, lambda ct, _, half: [primitive.as_stored(primitive.to(ct, half))])
batching.defvectorized(_half_cotangent_p)
