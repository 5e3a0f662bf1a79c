"""The equations that must run where, and as often as, the model says.

They are those with an effect or a custom rule. A rule may be no true derivative, and may have an
effect of its own that its equation does not show.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import TypeAlias, TypeVar

import jax
from jax.extend.core import JaxprEqn

from mpjax._compat import jax_internals
from mpjax._compat.jax_internals import AnyJaxpr
from mpjax._engine.jaxprs import calls, kinds
from mpjax._engine.jaxprs.kinds import Kind

Nesting: TypeAlias = tuple[str, ...]  # a primitive, after the loops, branches and calls around it
F = TypeVar("F", bound=Callable[..., object])

_OURS = "mpjax.rule"
_RULES = frozenset({*jax_internals.JAXPR_RULES, *jax_internals.PYTHON_RULES})
# JAX's own rules for these are pure, and true derivatives.
_PLAIN_FUNCTIONS = "_softmax", "logaddexp", "relu", "relu6"
_cache: weakref.WeakKeyDictionary[AnyJaxpr, tuple[Nesting, ...]] = weakref.WeakKeyDictionary()


def with_our_rule(fn: F) -> F:
    """For a function that a pass splices in, and whose custom rule is a true derivative."""
    return jax.named_scope(_OURS)(fn)


def has_own_rule(eqn: JaxprEqn) -> bool:
    """Whether the equation itself has a rule of the model's."""
    return not (
        _RULES.isdisjoint(eqn.params)
        or _OURS in jax_internals.scope_names(eqn)
        or any(jax_internals.is_jax_function(eqn, name) for name in _PLAIN_FUNCTIONS)
    )


def of(eqns: Iterable[JaxprEqn]) -> tuple[Nesting, ...]:
    """In order, at any depth."""
    return tuple(anchor for eqn in eqns for anchor in _of_equation(eqn))


def _of_equation(eqn: JaxprEqn) -> Iterable[Nesting]:
    if not kinds.is_a(eqn, Kind.CALL):
        may_hide_one = kinds.is_a(eqn, Kind.SOLVER | Kind.KERNEL | Kind.OPAQUE)
        return [(kinds.name_of(eqn),)] if eqn.effects or may_hide_one or has_own_rule(eqn) else []
    call = () if kinds.is_a(eqn, Kind.PLAIN) else (kinds.name_of(eqn),)
    inner = [(*call, *anchor) for body in calls.bodies(eqn) for anchor in _of_jaxpr(body.jaxpr)]
    return [call, *inner] if has_own_rule(eqn) else inner


def _of_jaxpr(jaxpr: AnyJaxpr) -> tuple[Nesting, ...]:
    if jaxpr not in _cache:
        _cache[jaxpr] = of(jax_internals.body_of(jaxpr).eqns)
    return _cache[jaxpr]
