"""Finding the values of a convolutional network that bf16 can carry past a branch.

Such a network's residual stream is as large as its other activations, so keeping it in fp32 would
cost a third more traffic. A transformer's is small and stays in fp32. So does any stream under
fp16, where a running sum may overflow.
"""

from typing import Any

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var

from mpjax._engine import equations, matmuls, provenance
from mpjax._engine.regions import Region

BFLOAT16 = jnp.dtype(jnp.bfloat16)


def find(
    jaxpr: Jaxpr, outer: Region, halves: dict[JaxprEqn, Any], readers: dict[Var, list[Any]]
) -> dict[Var, JaxprEqn]:
    """Each such value, with the equation where its branch rejoins it."""
    sources = {
        eqn for eqn, half in halves.items() if half == BFLOAT16 and matmuls.is_convolution(eqn)
    }
    if not sources:
        return {}
    computed = provenance.computed_from(jaxpr, sources)
    producers = equations.producers(jaxpr.eqns)
    feeding = _feeding_only_half_matmuls(jaxpr, outer, halves, readers)

    def rejoins(eqn: JaxprEqn, var: Var) -> bool:
        if eqn.primitive.name != "mul":
            return provenance.is_sum_of(eqn, computed)
        # Squeeze-and-excitation gates an activation with one number for each channel.
        is_gated = any(1 < equations.size(atom) < equations.size(var) for atom in eqn.invars)
        return is_gated and producers[var].primitive.name in ("custom_jvp_call", "jit", "mul")

    return {
        var: eqn
        for eqn in jaxpr.eqns
        for var in equations.variables(eqn.invars)
        if var in computed
        and len(readers[var]) > 1
        and feeding.issuperset(readers[var])
        and rejoins(eqn, var)
        and equations.size(var) == equations.size(eqn.outvars[0])
    }


def _feeding_only_half_matmuls(
    jaxpr: Jaxpr, outer: Region, halves: dict[JaxprEqn, Any], readers: dict[Var, list[Any]]
) -> set[JaxprEqn]:
    feeding = set(halves)
    bookkeeping: set[JaxprEqn] = set()
    for eqn in reversed(jaxpr.eqns):
        region = outer.of(eqn)
        if matmuls.is_matmul(eqn) or (region.from_function and not region.is_half):
            continue
        others = {reader for var in eqn.outvars for reader in readers[var]} - bookkeeping
        if others and others <= feeding:
            feeding.add(eqn)
        elif not region.is_half and all(map(provenance.is_vector, (*eqn.invars, *eqn.outvars))):
            bookkeeping.add(eqn)  # BatchNorm's running averages
    return feeding
