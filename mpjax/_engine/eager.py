"""Keeping repeated eager calls from compiling their loops again.

JAX compiles a `scan`, `while` or `cond` once per jaxpr object, and a body defined inside a function
is a new object at each call. So an equation is swapped for an equal one from an earlier call.
"""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from mpjax._compat import jax_internals

_COMPILED_WHOLE = frozenset({"scan", "while", "cond"})


@dataclasses.dataclass(frozen=True)
class _Keyed:
    key: Hashable
    params: dict[str, Any] = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=128)
def _first_equal(keyed: _Keyed) -> dict[str, Any]:
    return keyed.params


def reuse_control_flow(jaxpr: Any) -> Any:
    body = jax_internals.body_of(jaxpr)
    return jax_internals.with_body(jaxpr, body.replace(eqns=[_reused(eqn) for eqn in body.eqns]))


def _reused(eqn: JaxprEqn) -> JaxprEqn:
    if eqn.primitive.name not in _COMPILED_WHOLE or eqn.effects:
        return eqn
    try:
        return eqn.replace(params=_first_equal(_Keyed(_equation_key(eqn), eqn.params)))
    except TypeError:  # a parameter that cannot be hashed
        return eqn


def _equation_key(eqn: JaxprEqn) -> Hashable:
    # Nothing differentiates an eager call.
    params = [(k, _key(v)) for k, v in eqn.params.items() if k not in jax_internals.RULE_PARAMS]
    return eqn.primitive, eqn.ctx, tuple(params)


def _key(value: Any) -> Hashable:
    if isinstance(value, tuple):
        return tuple(map(_key, value))
    if not jax_internals.is_jaxpr(value):
        return value
    body = jax_internals.body_of(value)
    numbers: dict[Any, int] = {}

    def atoms(*items: Any) -> Hashable:
        return tuple(
            (
                a.aval,
                np.asarray(a.val).tobytes()
                if isinstance(a, Literal)
                else numbers.setdefault(a, len(numbers)),
            )
            for a in items
        )

    return (
        tuple(map(id, jax_internals.consts_of(value))),  # the cache keeps them alive
        atoms(*body.constvars, *body.invars),
        tuple((_equation_key(eqn), atoms(*eqn.invars, *eqn.outvars)) for eqn in body.eqns),
        atoms(*body.outvars),
    )
