"""Telling activations from fp32 data, such as coordinates, time or an ODE state."""

from collections.abc import Container
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Var

from mpjax._dtypes import FLOAT32
from mpjax._engine import equations


def computed_from(jaxpr: Jaxpr, matmuls: Container[JaxprEqn]) -> set[Var]:
    """The fp32 values that hold nothing but results of these matmuls and per-channel vectors."""
    computed: set[Var] = set()
    for eqn in jaxpr.eqns:
        if eqn in matmuls or _combines(eqn, computed):
            computed.update(var for var in eqn.outvars if equations.dtype(var) == FLOAT32)
    return computed


def _combines(eqn: JaxprEqn, computed: set[Var]) -> bool:
    largest = max(map(equations.size, eqn.outvars), default=0)
    inputs = list(equations.variables(eqn.invars))
    large = [var for var in inputs if equations.size(var) >= largest]
    return (
        bool(large)
        and computed.issuperset(large)
        and all(var in computed or is_vector(var) for var in inputs)
        # In `state + dt * f(state)`, half precision could drop the steps.
        and not scales(eqn)
    )


def is_sum_of(eqn: JaxprEqn, computed: set[Var]) -> bool:
    """Each term has a rounding error of its own, so rounding the other exposes nothing new."""
    terms_are_computed = all(isinstance(atom, Var) and atom in computed for atom in eqn.invars)
    return eqn.primitive.name in ("add", "add_any") and terms_are_computed


def scales(eqn: JaxprEqn) -> bool:
    """Whether it multiplies or divides by one number."""
    factors = {"mul": eqn.invars, "div": eqn.invars[1:]}.get(eqn.primitive.name, ())
    return any(equations.size(atom) == 1 for atom in factors)


def is_vector(atom: Any) -> bool:
    return sum(n != 1 for n in getattr(atom.aval, "shape", ())) <= 1
