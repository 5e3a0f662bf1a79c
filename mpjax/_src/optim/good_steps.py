"""Whether a step is good. It depends on the gradients alone, so `mpjax.grad` can foresee it."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mpjax._src.compat import jax_internals
from mpjax._src.util.dtypes import PyTree

AxisNames = tuple[Hashable, ...]

# Optimizers square gradients, their differences and their norms, and add those up over steps. So
# the squared global norm must stay this far below overflow: in fp32 the norm is at most 2**60.
_HEADROOM = 2.0**8
_AXES = "mpjax_axes"


def is_good(grads: PyTree, axes: AxisNames, scale: jax.Array) -> jax.Array:
    """The same on all devices along `axes`, and on all that share `scale`."""
    shares = [_share_of_range(leaf) for leaf in jax.tree.leaves(grads) if _is_inexact(leaf)]
    is_in_range = sum(shares, jnp.zeros((), jnp.float32)) <= 1  # false for NaN
    # A checked `shard_map` says which devices share one scale.
    differing = jax_internals.varying_axes(is_in_range) - jax_internals.varying_axes(scale)
    axes = (*axes, *sorted(differing.difference(axes), key=str))
    return jax.lax.pmin(is_in_range.astype(jnp.int32), axes).astype(bool) if axes else is_in_range


def select(is_good: jax.Array, new: Any, old: Any) -> Any:
    if new is old:
        return new
    if hasattr(new, "dtype") and getattr(old, "dtype", new.dtype) != new.dtype:
        old = old.astype(new.dtype)
    if (spec := jax.typeof(new).sharding.spec) != jax.typeof(old).sharding.spec and any(spec):
        old = jax.reshard(old, jax.typeof(new).sharding)  # state may start out replicated
    return jnp.where(is_good, new, old)


def record_axes(update: object, axes: AxisNames) -> None:
    """On the function, because the state is a stored format and holds no settings."""
    setattr(update, _AXES, axes)


def axes_of(holder: object, scale: jax.Array) -> AxisNames:
    """The axes along which the wrapper whose state is in `holder` makes devices agree."""
    axes = getattr(getattr(getattr(holder, "tx", None), "update", None), _AXES, None)
    if axes is not None:
        return tuple(filter(_is_bound, axes))
    # A bare state does not say. Agreeing in vain costs one update of some statistics, where
    # failing to agree would let replicas drift apart.
    separate = jax_internals.varying_axes(scale)
    return tuple(a for a in jax.sharding.get_abstract_mesh().manual_axes if a not in separate)


def is_float0(leaf: object) -> bool:
    return getattr(leaf, "dtype", None) == jax.dtypes.float0


def _is_inexact(leaf: ArrayLike) -> bool:
    return not is_float0(leaf) and jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)


def _share_of_range(leaf: ArrayLike) -> jax.Array:
    leaf = jnp.asarray(leaf)
    size = jnp.abs(leaf.astype(jnp.float32) if leaf.dtype.itemsize < 4 else leaf)
    share = jnp.square(size).sum() * (_HEADROOM / float(jnp.finfo(size.dtype).max))
    return share.astype(jnp.float32)


def _is_bound(axis: Hashable) -> bool:
    try:
        jax.lax.axis_size(axis)
    except NameError:
        return False
    return True
