"""Finding the activations that can be stored once, in half, for all their readers.

A residual block's output is read by the next convolution and by the next skip connection. An fp32
copy for the second reader would double the memory. The half copy serves both if the value

- holds nothing but matmul results and per-channel vectors, so no coordinates, time or ODE state;
- and leads only to half matmuls, by steps that cannot magnify its rounding.
"""

from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters import ad, batching

from mpjax._compat import jax_internals
from mpjax._engine import equations, primitive, provenance
from mpjax._engine.regions import Region

_HARMLESS = frozenset({
    "concatenate", "pad", "reduce_sum", "reduce_window_sum", "reshape", "slice", "squeeze",
    "transpose",
})  # fmt: skip


def stored_in_half(
    jaxpr: Jaxpr, outer: Region, halves: dict[JaxprEqn, Any], readers: dict[Var, list[Any]]
) -> dict[JaxprEqn, Any]:
    """The ReLUs and max pools to run on half values. Rounding commutes with both."""
    computed = provenance.computed_from(jaxpr, halves)
    chosen: dict[JaxprEqn, Any] = {}
    tolerant: dict[JaxprEqn, Any] = dict(halves)
    for eqn in reversed(jaxpr.eqns):
        if eqn in halves or len(eqn.outvars) != 1 or not _keeps_error_small(eqn, computed):
            continue
        out, region = eqn.outvars[0], outer.of(eqn)
        if region.is_half and all(tolerant.get(r) == region.compute for r in readers[out]):
            tolerant[eqn] = region.compute
            rounded_anyway = any(r in halves or r in chosen for r in readers[out])
            if _selects(eqn) and rounded_anyway and out in computed:
                chosen[eqn] = region.compute
    return chosen


def in_half(eqn: JaxprEqn, operands: list[Any], result: Var) -> JaxprEqn:
    if jax_internals.is_jax_function(eqn, "relu"):
        return equations.beside(eqn, half_relu_p, operands, result)
    return eqn.replace(invars=operands, outvars=[result])


def _selects(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "max":
        return any(isinstance(atom, Literal) and atom.val == 0 for atom in eqn.invars)
    return eqn.primitive.name == "reduce_window_max" or jax_internals.is_jax_function(eqn, "relu")


def _keeps_error_small(eqn: JaxprEqn, computed: set[Var]) -> bool:
    return (
        eqn.primitive.name in _HARMLESS
        or _selects(eqn)
        or provenance.scales(eqn)
        or provenance.is_sum_of(eqn, computed)
    )


# `jax.nn.relu` for any dtype, differentiated through its output, which is stored anyway.
half_relu_p = primitive.define("half_relu", lambda _, x: jax.nn.relu(x), lambda x: x)
ad.defjvp2(half_relu_p, lambda t, out, _: lax.select(out > 0, t, lax.full_like(t, 0)))
batching.defvectorized(half_relu_p)
