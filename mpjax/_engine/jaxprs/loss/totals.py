"""Finding a scalar that is affine in the tokens' results, and that the whole gradient passes."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from mpjax._dtypes import HALF
from mpjax._engine.jaxprs import equations, kinds
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.kinds import Kind


class Total(NamedTuple):
    var: Var
    eqns: list[JaxprEqn]  # that make it from the results and the others
    results: list[Var]
    others: list[Var]


def find(
    eqns: Sequence[JaxprEqn], outvars: Sequence[Atom], results: Collection[Var], later: set[Var]
) -> Total | None:
    """The loss is taken to be the first output with a derivative. `later` follows any result."""
    moving = _moved_by(eqns, results)
    loss = next((var for var in equations.variables(outvars) if var in moving), None)
    affine, steps = set(results), []
    for eqn in eqns:
        read = list(equations.variables(eqn.invars))
        is_clean = all(var in affine or var not in later for var in read)
        if is_clean and not affine.isdisjoint(read) and _is_affine(eqn, affine):
            affine.update(eqn.outvars)
            steps.append(eqn)
    for eqn in reversed(steps):
        var = eqn.outvars[0]
        if len(eqn.outvars) > 1 or equations.shape(var) or loss not in _moved_by(eqns, [var]):
            continue
        if loss in _moved_by([each for each in eqns if each is not eqn], results):
            return None
        own = equations.live(steps, [var])
        inputs = equations.inputs_of(own)
        read = [x for x in inputs if x in results]
        return Total(var, own, read, [x for x in inputs if x not in results])
    return None


def _moved_by(eqns: Sequence[JaxprEqn], start: Collection[Var]) -> set[Var]:
    moving = set(start)
    for eqn in eqns:
        reads = not moving.isdisjoint(equations.variables(eqn.invars))
        if reads and eqn.primitive.name != "stop_gradient":
            moving.update(filter(equations.is_inexact, eqn.outvars))
    return moving


def _is_affine(eqn: JaxprEqn, affine: set[Var]) -> bool:
    name, moves = eqn.primitive.name, [isinstance(x, Var) and x in affine for x in eqn.invars]
    is_real = all(jnp.issubdtype(equations.dtype(var), jnp.floating) for var in eqn.outvars)
    if name == "stop_gradient" or not is_real:
        return False
    if any(equations.dtype(atom) in HALF for atom in (*eqn.invars, *eqn.outvars)):
        return False  # a cotangent could underflow there, before the loss scale is known
    if kinds.is_a(eqn, Kind.PRODUCT):
        return not all(moves) and not (name == "div" and moves[1])
    is_plain = kinds.is_a(eqn, Kind.LAYOUT | Kind.ELEMENTWISE | Kind.REDUCTION)
    return is_plain and (kinds.is_a(eqn, Kind.LAYOUT | Kind.LINEAR) or name == "select_n")
