"""Identities that stop XLA from storing fp32 values around a costly function such as GELU."""

from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Var
from jax.interpreters import ad, batching, partial_eval

from mpjax._dtypes import FLOAT32, HALF
from mpjax._engine import equations, primitive


def keep_in_half(
    inputs: list[Var], stretch: list[JaxprEqn], size: int
) -> tuple[list[Var], list[JaxprEqn]]:
    """New inputs and equations for a stretch, to be checkpointed, whose large values have `size`."""
    binders, eqns = list(inputs), []
    for index, var in enumerate(inputs):
        if equations.size(var) == size and equations.dtype(var) in (*HALF, FLOAT32):
            binders[index] = Var(var.aval)
            eqns.append(equations.beside(stretch[0], _fence_p, [binders[index]], var, up=False))
    widened = {
        eqn.outvars[0]: equations.dtype(eqn.invars[0])
        for eqn in stretch
        if equations.is_conversion(eqn) and equations.dtype(eqn.invars[0]) in HALF
    }
    for eqn in stretch:
        if (half := _dtype_before_bias(eqn, widened)) is None:
            eqns.append(eqn)
        else:
            biased = Var(eqn.outvars[0].aval)
            eqns.append(eqn.replace(outvars=[biased]))
            eqns.append(
                equations.beside(eqn, _half_cotangent_p, [biased], eqn.outvars[0], half=half)
            )
    return binders, eqns


def _dtype_before_bias(eqn: JaxprEqn, widened: dict[Var, Any]) -> Any:
    if eqn.primitive.name != "add" or equations.dtype(eqn.outvars[0]) != FLOAT32:
        return None
    value, bias = eqn.invars
    is_bias = isinstance(bias, Var) and equations.size(bias) < equations.size(value)
    return widened.get(value) if is_bias and isinstance(value, Var) else None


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

# Makes a bias gradient sum, in fp32, the half cotangent that its matmul needs anyway.
_half_cotangent_p = primitive.define("half_cotangent", lambda _, x, half: x, lambda x, half: x)
ad.deflinear2(_half_cotangent_p, lambda ct, _, half: [primitive.as_stored(primitive.to(ct, half))])
batching.defvectorized(_half_cotangent_p)
