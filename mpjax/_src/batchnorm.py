"""What the BatchNorms of all frameworks share: fp32 arithmetic, and guarded running statistics.

A running statistic never takes a value that is not finite. And after a step whose gradients are
bad, `mpjax.grad` puts the old statistics in place of the new ones among the loss function's
results. The new statistics may have passed through `jit`, `vmap`, a loop or a mean over devices on
their way there. So each update is marked, and the equations from the update to a result are staged
a second time, with the old value in place of the updated one.
"""

import enum
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var
from jax.interpreters import partial_eval
from jax.typing import DTypeLike

from mpjax._src.call import upcasting
from mpjax._src.call.arguments import call_in_region
from mpjax._src.compat import jax_internals
from mpjax._src.ir import calls, equations, kinds
from mpjax._src.ir.define import with_tangent_p
from mpjax._src.ir.kinds import Kind
from mpjax._src.ir.regions import Origin
from mpjax._src.policy import FLOAT32_POLICY
from mpjax._src.util.context import TraceContext
from mpjax._src.util.dtypes import HALF, PyTree, is_array, is_float, upcast
from mpjax._src.util.trees import Args, Function, Kwargs

_SCOPE = "mpjax.statistic"
_OUR_LAYERS = "attention", "half_matmul", "in_chunks", "quantized_matmul"

frozen = TraceContext(False)  # while true, `mark_statistic` returns the old value
# This flag is global to the process, since outside `jit` there is no trace to show whether a cached
# call has updated statistics.
_has_marked_any = False


def call_in_float32(
    method: Function,
    args: Args,
    kwargs: Kwargs,
    dtype: DTypeLike | None,
    own_dtypes: Sequence[DTypeLike],
    is_state: Callable[[object], bool] = lambda _: False,
) -> object:
    """Calls a BatchNorm in an fp32 region. Its result takes the layer's `dtype`, if that is set.

    Under `params=keep`, the result must have the dtype that it has without a policy. That is the
    input's dtype promoted with `own_dtypes`, the dtypes of the layer's arrays before wrapping.
    """
    first = next(filter(is_float, jax.tree.leaves((args, kwargs), is_state)), None)
    if dtype is None and not upcasting.is_on() and first is not None:
        dtype = functools.reduce(jnp.promote_types, own_dtypes, first.dtype)
    return call_in_region(method, args, kwargs, FLOAT32_POLICY, Origin.BATCHNORM, dtype, is_state)


def without_half(dtype: DTypeLike | None) -> DTypeLike | None:
    """Returns float32 for a half dtype, and any other dtype or `None` as it is."""
    return jnp.float32 if dtype is not None and jnp.dtype(dtype) in HALF else dtype


def last_finite(new: PyTree, old: PyTree) -> PyTree:
    """Returns the new statistic in fp32, with the old value wherever it is not finite."""
    if not is_float(new) or jnp.shape(new) != jnp.shape(old):
        return new
    new = upcast(new)
    return jnp.where(jnp.isfinite(new), new, upcast(old))


def marked(new: PyTree, old: PyTree, guard: Function = lambda new, _: new) -> PyTree:
    """Returns a model's new statistics, marked so that `mpjax.grad` can restore the old ones.

    Each array is first replaced by `guard(new, old)`. If the two trees differ in structure, `new`
    is returned unchanged.
    """
    if len({jax.tree.structure(new), jax.tree.structure(old)}) > 1:
        return new
    return jax.tree.map(mark_statistic, jax.tree.map(guard, new, old), old)


class _Ancestry(enum.Flag):
    """What a value has been computed from."""

    NONE = 0
    STATISTIC = enum.auto()
    LAYER = enum.auto()  # a matmul, a kernel or an effect, which must not run again


def mark_statistic(new: PyTree, old: PyTree) -> PyTree:
    """Returns `new`, marked as an update of the statistic `old`. While `frozen`, returns `old`."""
    global _has_marked_any
    if not (is_array(new) and is_array(old) and new.shape == old.shape):
        return new
    _has_marked_any = True
    with jax.named_scope(_SCOPE):
        return lax.select(not frozen.value, jnp.asarray(new), jnp.asarray(old, new.dtype))


def old_statistics(values: Sequence[object], start: int) -> list[Array | None] | None:
    """For each of `values`, its value before the update if it is a statistic, or else `None`.

    The old values come from the equations that have been staged since the index `start`. If those
    equations are not available, as outside `jit`, this returns `None` in place of the list, and the
    caller must run the loss function again under `frozen`.
    """
    olds: list[Array | None] = [None] * len(values)
    if (staged := jax_internals.staged_equations()) is None:
        return None if _has_marked_any else olds
    if not _holds_an_update(eqns := staged[start:]):
        return olds
    if (atoms := jax_internals.staged_atoms(values)) is None:
        return None
    made = equations.producers(eqns)
    outputs = {n: x for n, x in atoms.items() if isinstance(x, Var) and x in made}
    inputs = equations.inputs_of(eqns)
    whole = equations.jaxpr_of(inputs, [*outputs.values()], eqns)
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
    source = calls.union(operands, _Ancestry.NONE)
    is_layer = kinds.is_a(eqn, Kind.MATMUL | Kind.KERNEL | Kind.OPAQUE)
    if is_layer or eqn.primitive.name in _OUR_LAYERS or jax_internals.has_side_effects(eqn):
        source |= _Ancestry.LAYER
    return [source | _Ancestry.STATISTIC if _is_an_update(eqn) else source] * len(eqn.outvars)


def _without_updates(jaxpr: jax_internals.AnyJaxpr) -> jax_internals.AnyJaxpr:
    """A jaxpr in which each update gives its old value, and no callback counts as an effect."""
    body, eqns = jax_internals.body_of(jaxpr), []
    for eqn in body.eqns:
        if eqn.primitive is lax.select_n_p and _is_an_update(eqn):
            eqn = equations.new_eqn(eqn, lax.copy_p, eqn.invars[1:2], *eqn.outvars)
        # Its second operand is dropped, as it may come from a layer.
        elif eqn.primitive is with_tangent_p:
            eqn = equations.new_eqn(eqn, lax.copy_p, eqn.invars[:1], *eqn.outvars)
        eqn = calls.map_bodies(eqn, lambda each: _without_updates(each.jaxpr))
        eqns.append(eqn.replace(effects=jax_internals.without_side_effects(eqn.effects)))
    effects = jax_internals.without_side_effects(body.effects)
    return jax_internals.with_body(jaxpr, body.replace(eqns=eqns, effects=effects))
