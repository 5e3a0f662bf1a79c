"""Finding the running statistics among a loss function's results, and their values before it ran.

They may have passed through `jit`, `vmap`, a loop or a mean over devices on the way. So the
equations that lead to them are staged again, with each update giving its old value.
"""

import enum
import functools
import itertools
import operator
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var
from jax.interpreters import partial_eval

from mpjax._compat import jax_internals
from mpjax._compat.jax_internals import AnyJaxpr
from mpjax._context import TraceContext
from mpjax._dtypes import PyTree, is_array
from mpjax._engine.jaxprs import calls, equations, kinds
from mpjax._engine.jaxprs.kinds import Kind
from mpjax._engine.primitives.identities import with_tangent_p

_SCOPE = "mpjax.statistic"
_OUR_LAYERS = "attention", "half_matmul", "in_chunks", "quantized_matmul"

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
        return lax.select(not frozen.value, jnp.asarray(new), jnp.asarray(old, new.dtype))


def before(values: Sequence[object], start: int) -> list[Array | None] | None:
    """The old value of each that is a statistic, from the equations staged since that index.

    Returns `None` if they do not show it, as outside `jit`. The function must then run `frozen`.
    """
    olds: list[Array | None] = [None] * len(values)
    if (staged := jax_internals.staged_equations()) is None:
        return None if _has_met_one else olds
    if not _holds_an_update(eqns := staged[start:]):
        return olds
    if (atoms := jax_internals.staged_atoms(values)) is None:
        return None
    made = equations.producers(eqns)
    outputs = {n: x for n, x in atoms.items() if isinstance(x, Var) and x in made}
    inputs = equations.inputs_of(eqns)
    whole = equations.jaxpr_of(inputs, [*outputs.values()], eqns, jax_internals.staging().frame)
    jaxpr = jax_internals.body_of(_without_updates(whole))
    sources = calls.propagate(jaxpr, [_Ancestry.NONE] * len(inputs), _Ancestry.NONE, _ancestry_of)
    wanted = [source is _Ancestry.STATISTIC for source in sources]
    found = jax_internals.stage(partial_eval.dce_jaxpr(jaxpr, wanted)[0])
    for n, old in zip(itertools.compress(outputs, wanted), found, strict=True):
        olds[n] = jax_internals.mapped_like(values[n], old)
    return olds


def _is_an_update(eqn: JaxprEqn) -> bool:
    return _SCOPE in jax_internals.scope_names(eqn)


def _holds_an_update(eqns: Iterable[JaxprEqn]) -> bool:
    return any(_is_an_update(eqn) or _holds_an_update(calls.held_by(eqn)) for eqn in eqns)


def _ancestry_of(eqn: JaxprEqn, operands: list[_Ancestry]) -> list[_Ancestry]:
    source = functools.reduce(operator.or_, operands, _Ancestry.NONE)
    is_layer = kinds.is_a(eqn, Kind.MATMUL | Kind.KERNEL | Kind.OPAQUE)
    if is_layer or eqn.primitive.name in _OUR_LAYERS or jax_internals.has_side_effects(eqn):
        source |= _Ancestry.LAYER
    return [source | _Ancestry.STATISTIC if _is_an_update(eqn) else source] * len(eqn.outvars)


def _without_updates(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """It declares no effect either, so that dead code elimination drops the callbacks too."""
    body, eqns = jax_internals.body_of(jaxpr), []
    for eqn in body.eqns:
        if eqn.primitive is lax.select_n_p and _is_an_update(eqn):
            eqn = equations.beside(eqn, lax.copy_p, eqn.invars[1:2], *eqn.outvars)
        elif eqn.primitive is with_tangent_p:  # whose second operand may come from a layer
            eqn = equations.beside(eqn, lax.copy_p, eqn.invars[:1], *eqn.outvars)
        eqn = calls.map_bodies(eqn, lambda each: _without_updates(each.jaxpr))
        eqns.append(eqn.replace(effects=jax_internals.without_side_effects(eqn.effects)))
    effects = jax_internals.without_side_effects(body.effects)
    return jax_internals.with_body(jaxpr, body.replace(eqns=eqns, effects=effects))
