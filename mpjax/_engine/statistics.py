"""Finding the running statistics among a loss function's results, and their values before it ran.

They may have passed through `jit`, `vmap`, a loop or a mean over devices on the way. So the
function is traced again, with each update giving its old value, and only those results are kept.
"""

import enum
import functools
import operator
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.interpreters import partial_eval

from mpjax._compat import jax_internals
from mpjax._compat.jax_internals import AnyJaxpr
from mpjax._context import TraceContext
from mpjax._dtypes import PyTree, cast, is_array
from mpjax._engine.jaxprs import calls, kinds
from mpjax._engine.jaxprs.kinds import Kind

_SCOPE = "mpjax.statistic"

frozen = TraceContext(False)
_has_met_one = False  # in this process. Outside `jit`, nothing shows what a cached call has done


class _Ancestry(enum.Flag):
    NONE = 0
    STATISTIC = enum.auto()
    LAYER = enum.auto()  # a matmul, a kernel or an effect, which must not run again


def updated(new: PyTree, old: PyTree) -> PyTree:
    """Marks the new value of an array of statistics. While they are `frozen`, it gives the old."""
    global _has_met_one
    if not (is_array(new) and is_array(old) and new.shape == old.shape):
        return new
    _has_met_one = True
    with jax.named_scope(_SCOPE):
        return lax.copy_p.bind(jnp.asarray(cast(old, new.dtype) if frozen.value else new))


def may_have_changed() -> bool:
    """Whether the code that has run so far may have updated any."""
    eqns = jax_internals.staged_equations()
    return _has_met_one and (eqns is None or _holds_an_update(eqns))


def among_results(jaxpr: AnyJaxpr) -> dict[int, Array]:
    """Computes those results of a `frozen` trace that are statistics, each under its index."""
    body = jax_internals.body_of(jaxpr)
    sources = calls.propagate(body, [], _Ancestry.NONE, _ancestry_of)
    wanted = [source is _Ancestry.STATISTIC for source in sources]
    needed, _ = partial_eval.dce_jaxpr(jax_internals.body_of(_as_pure(jaxpr)), wanted)
    values = jax_internals.evaluate(needed, consts=jax_internals.consts_of(jaxpr))
    return dict(zip((n for n, is_wanted in enumerate(wanted) if is_wanted), values, strict=True))


def _is_an_update(eqn: JaxprEqn) -> bool:
    return _SCOPE in jax_internals.scope_names(eqn)


def _holds_an_update(eqns: Iterable[JaxprEqn]) -> bool:
    return any(_is_an_update(eqn) or _holds_an_update(calls.held_by(eqn)) for eqn in eqns)


def _ancestry_of(eqn: JaxprEqn, operands: list[_Ancestry]) -> list[_Ancestry]:
    source = functools.reduce(operator.or_, operands, _Ancestry.NONE)
    is_layer = kinds.is_a(eqn, Kind.MATMUL | Kind.KERNEL | Kind.OPAQUE)
    if is_layer or jax_internals.has_side_effects(eqn):
        source |= _Ancestry.LAYER
    return [source | _Ancestry.STATISTIC if _is_an_update(eqn) else source] * len(eqn.outvars)


def _as_pure(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """With no effect declared, so that dead code elimination drops the callbacks too."""
    body = jax_internals.body_of(jaxpr)
    inner = (calls.map_bodies(eqn, lambda each: _as_pure(each.jaxpr)) for eqn in body.eqns)
    eqns = [eqn.replace(effects=jax_internals.without_side_effects(eqn.effects)) for eqn in inner]
    effects = jax_internals.without_side_effects(body.effects)
    return jax_internals.with_body(jaxpr, body.replace(eqns=eqns, effects=effects))
