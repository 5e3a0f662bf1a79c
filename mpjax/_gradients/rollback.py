"""Undoing what the forward pass of a bad step did to NNX objects."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from mpjax._gradients import paths
from mpjax._gradients.paths import Path
from mpjax._scaling import good_steps

# `nnx.SpectralNorm` and `nnx.WeightNorm` write to Params. Random streams must move on, or the next
# step would draw what this one did; other Variables may be counters or logs.
_GUARDED = (nnx.BatchStat, nnx.Param)


def snapshot(objects: list[Any]) -> dict[Path, Any]:
    """By path, since a call may replace a Variable as well as write to it."""
    return {path: _read(variable) for path, variable in _guarded(objects).items()}


def changes(objects: list[Any], before: dict[Path, Any]) -> list[tuple[Any, Any]]:
    """Each Variable that may have been written, with its old value."""
    found = []
    for path, variable in _guarded(objects).items():
        if path not in before:
            continue
        values = _read(variable), before[path]
        new, old = map(jax.tree.leaves, values)
        is_alike = _layout(values[0]) == _layout(values[1])
        if is_alike and any(a is not b for a, b in zip(new, old, strict=True)):
            found.append((variable, before[path]))
    return found


def undo_unless(is_good: jax.Array, changed: list[tuple[Any, Any]]) -> None:
    for variable, old in changed:
        value = jax.tree.map(functools.partial(good_steps.select, is_good), _read(variable), old)
        if isinstance(ref := variable.get_raw_value(), jax.Ref):
            ref[...] = value
        else:
            variable.set_raw_value(value)


def _guarded(objects: list[Any]) -> dict[Path, Any]:
    return {
        path: variable
        for path, variable in paths.contents(objects).items()
        if isinstance(variable, _GUARDED)
    }


def _read(variable: Any) -> Any:
    value = variable.get_raw_value()
    return value[...] if isinstance(value, jax.Ref) else value


def _layout(value: Any) -> Any:
    return jax.tree.structure(value), [jnp.shape(leaf) for leaf in jax.tree.leaves(value)]
