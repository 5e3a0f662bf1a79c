"""Decides whether a step's gradients may be applied, and keeps the old values if not.

The decision depends on the gradients alone. So `mpjax.grad`, which has to restore BatchNorm's
statistics after a bad step, makes the same decision as the optimizer does later.
"""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mpjax._src.compat import jax_internals
from mpjax._src.optim.states import Step
from mpjax._src.util.dtypes import PyTree, is_inexact

AxisNames = tuple[Hashable, ...]

# Optimizers square gradients, their differences and their norms, and add those up over steps. So
# the squared global norm must stay this far below overflow: in fp32 the norm is at most 2**60.
_HEADROOM = 2.0**8
# The attribute of a wrapper's `update` that has its `axis_name`, since states hold no settings.
AXES = "mpjax_axes"


def is_good(grads: PyTree, axes: AxisNames, scale: jax.Array) -> jax.Array:
    """Whether the gradients are finite, and small enough to square.

    All devices along `axes` get the same answer, and so do all that share the loss `scale`.
    """
    shares = [_share_of_range(x) for x in jax.tree.leaves(grads) if is_inexact(jax.typeof(x))]
    is_in_range = sum(shares, jnp.zeros((), jnp.float32)) <= 1  # false for NaN
    # Under `shard_map` with `check_vma`, the types show which devices share one scale.
    differing = jax_internals.varying_axes(is_in_range) - jax_internals.varying_axes(scale)
    axes = (*axes, *sorted(differing.difference(axes), key=str))
    return jax.lax.pmin(is_in_range.astype(jnp.int32), axes).astype(bool) if axes else is_in_range


def select(is_good: jax.Array, new: Any, old: Any) -> Any:
    """Returns `new` after a good step, and otherwise `old` in the dtype and sharding of `new`."""
    if new is old:
        return new
    if hasattr(new, "dtype") and getattr(old, "dtype", new.dtype) != new.dtype:
        old = old.astype(new.dtype)
    if (spec := jax.typeof(new).sharding.spec) != jax.typeof(old).sharding.spec and any(spec):
        old = jax.reshard(old, jax.typeof(new).sharding)  # state may start out replicated
    return jnp.where(is_good, new, old)


def taken_if(is_taken: jax.Array, step: Step, old_state: PyTree) -> Step:
    """Returns an optimizer's updates and new state, or else no change and the old state.

    Selects fuse into the optimizer's kernels, where a `cond` would read every array again.
    """

    def or_no_change(update: jax.Array) -> jax.Array:
        # Adding -0.0 keeps every bit of a parameter, where 0.0 would flip the sign of a zero.
        return jnp.where(is_taken, update, jnp.asarray(-0.0).astype(jnp.result_type(update)))

    state = jax.tree.map(functools.partial(select, is_taken), step[1], old_state)
    return jax.tree.map(or_no_change, step[0]), state


def axes_of(holder: object, scale: jax.Array) -> AxisNames:
    """The axes along which the wrapper whose state is in `holder` makes devices agree."""
    axes = getattr(getattr(getattr(holder, "tx", None), "update", None), AXES, None)
    if axes is not None:
        return tuple(axis for axis in axes if axis in jax_internals.axis_names())
    # A bare optax state does not record its axes, so agree along every manual axis that shares the
    # scale. Agreeing needlessly costs one update of some statistics, whereas failing to agree would
    # let replicas drift apart.
    separate = jax_internals.varying_axes(scale)
    return tuple(a for a in jax.sharding.get_abstract_mesh().manual_axes if a not in separate)


def _share_of_range(leaf: ArrayLike) -> jax.Array:
    """A gradient's squared norm, as a share of the largest that is allowed."""
    leaf = jnp.asarray(leaf)
    size = jnp.abs(leaf.astype(jnp.float32) if leaf.dtype.itemsize < 4 else leaf)
    share = jnp.square(size).sum() * (_HEADROOM / float(jnp.finfo(size.dtype).max))
    return share.astype(jnp.float32)
