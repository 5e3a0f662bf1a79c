"""Flax's fp8 variables, whose "gradients" are their next values and bypass the optimizer."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT

from mpjax._gradients import paths
from mpjax._gradients.paths import Path
from mpjax._scaling import good_steps

# Together, these mark one of Flax's fp8 operations even when it is cut from its collection.
_NAMES = frozenset(
    f"{tensor}_{kind}"
    for tensor in ("input", "kernel", "output_grad")
    for kind in ("scale", "amax_history")
)


def find(primals: Any) -> dict[Path, list[Any]]:
    """The present arrays of each such variable."""
    held = paths.contents(primals)
    named = {path[:n] for path in held for n in range(1, len(path) + 1) if path[n - 1] in _NAMES}
    whole = {path for path in named if all((*path[:-1], name) in named for name in _NAMES)}
    bridged = _bridged_types()
    return {
        path: jax.tree.leaves(value)
        for path, value in held.items()
        if OVERWRITE_WITH_GRADIENT in path
        or isinstance(value, bridged)
        or any(path[: n + 1] in whole for n in range(len(path)))
    }


def next_value(is_good: jax.Array, new: Any, old: list[Any]) -> Any:
    """Quantising clips an inf, so a history can overflow in a step whose gradients are good."""
    leaves, layout = jax.tree.flatten(new)
    is_good = functools.reduce(jnp.logical_and, (jnp.isfinite(x).all() for x in leaves), is_good)
    kept = [good_steps.select(is_good, a, b) for a, b in zip(leaves, old, strict=True)]
    return jax.tree.unflatten(layout, kept)


def _bridged_types() -> tuple[type, ...]:
    try:
        return (nnx.variable_type_from_name(OVERWRITE_WITH_GRADIENT),)
    except ValueError:  # the bridge registers the type when it first meets the collection
        return ()
