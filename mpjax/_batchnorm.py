"""What the BatchNorms of all frameworks share under a policy."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from mpjax._boundary import region, widening
from mpjax._dtypes import HALF, PyTree, is_float, widen
from mpjax._engine import statistics
from mpjax._engine.jaxprs.regions import Origin
from mpjax._policy import FLOAT32_POLICY
from mpjax._trees import Args, Function, Kwargs


def without_half(dtype: DTypeLike | None) -> DTypeLike | None:
    return jnp.float32 if dtype is not None and jnp.dtype(dtype) in HALF else dtype


def result_dtype(
    layer_dtype: DTypeLike | None, inputs: PyTree, own_dtypes: Sequence[DTypeLike]
) -> DTypeLike | None:
    """Under `params=keep`, the rest of the model must get what it gets without a policy."""
    if layer_dtype is not None or widening.is_on():
        return layer_dtype
    first = next(filter(is_float, jax.tree.leaves(inputs)), None)
    return None if first is None else functools.reduce(jnp.promote_types, own_dtypes, first.dtype)


def call_in_float32(
    method: Function,
    args: Args,
    kwargs: Kwargs,
    dtype: DTypeLike | None,
    is_held: Callable[[object], bool] = lambda _: False,
) -> object:
    return region.call_in_region(
        method, args, kwargs, FLOAT32_POLICY, Origin.BATCHNORM, dtype, is_held
    )


def last_finite(new: PyTree, old: PyTree) -> PyTree:
    if not is_float(new) or jnp.shape(new) != jnp.shape(old):
        return new
    new = widen(new)
    return jnp.where(jnp.isfinite(new), new, widen(old))


def marked(new: PyTree, old: PyTree, guard: Function = lambda new, _: new) -> PyTree:
    """New statistics that a model returns, marked so that `mpjax.grad` can give back the old.

    Each array is first replaced by `guard(new, old)`. A tree of another structure is left alone.
    """
    if len({jax.tree.structure(new), jax.tree.structure(old)}) > 1:
        return new
    return jax.tree.map(statistics.updated, jax.tree.map(guard, new, old), old)
