"""Inlining calls, so that a convolution and its BatchNorm stand in one list of equations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Var

from mpjax._compat import jax_internals
from mpjax._engine import equations, matmuls

_CALLS = frozenset({"closed_call", "core_call", "jit", "remat2"})
_WITH_RULES = frozenset({"custom_jvp_call", "custom_vjp_call"})


class Flat(NamedTuple):
    consts: dict[Var, Any]
    eqns: list[JaxprEqn]
    outvars: list[Any]


def flatten(jaxpr: Any) -> Flat:
    """The inputs stay those of `jaxpr`."""
    flat = Flat({}, [], [])
    inputs = jax_internals.body_of(jaxpr).invars
    flat.outvars.extend(_inline(jaxpr, inputs, source_info_util.new_name_stack(), flat))
    return flat


def _inline(jaxpr: Any, inputs: Sequence[Any], scopes: Any, flat: Flat) -> list[Any]:
    body = jax_internals.body_of(jaxpr)
    renamed: dict[Var, Any] = dict(zip(body.invars, inputs, strict=True))
    for var, value in zip(body.constvars, jax_internals.consts_of(jaxpr), strict=True):
        renamed[var] = Var(var.aval)
        flat.consts[renamed[var]] = value

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [renamed[atom] if isinstance(atom, Var) else atom for atom in atoms]

    for eqn in body.eqns:
        source = eqn.source_info.replace(name_stack=scopes + eqn.source_info.name_stack)
        name = eqn.primitive.name
        if name in _CALLS or (name in _WITH_RULES and _has_matmul(eqn)):
            callee = next(filter(jax_internals.is_jaxpr, eqn.params.values()))
            outputs = _inline(callee, read(eqn.invars), source.name_stack, flat)
        else:
            outputs = [Var(var.aval) for var in eqn.outvars]
            flat.eqns.append(
                eqn.replace(invars=read(eqn.invars), outvars=outputs, source_info=source)
            )
        renamed.update(zip(eqn.outvars, outputs, strict=True))
    return read(body.outvars)


def _has_matmul(eqn: JaxprEqn) -> bool:
    inner = (step for jaxpr in equations.inner_jaxprs(eqn) for step in jaxpr.eqns)
    return matmuls.is_matmul(eqn) or any(map(_has_matmul, inner))
