"""What a bad step must leave alone: NNX's statistics, and the variables of Flax's fp8 layers.

The "gradients" of the latter are their next values, and bypass the optimizer.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT

from mpjax._src.frameworks.flax import nnx_state
from mpjax._src.frameworks.interface import Guard
from mpjax._src.optim import good_steps
from mpjax._src.rules import Path
from mpjax._src.util.dtypes import PyTree
from mpjax._src.util.trees import Args, path_of

# `nnx.SpectralNorm` and `nnx.WeightNorm` write to Params. Random streams must move on, or the next
# step would draw what this one did; other Variables may be counters or logs.
_GUARDED = (nnx.BatchStat, nnx.Param)
# Together, these mark one of Flax's fp8 operations even when it is cut from its collection.
_FLOAT8_NAMES = frozenset(
    f"{tensor}_{kind}"
    for tensor in ("input", "kernel", "output_grad")
    for kind in ("scale", "amax_history")
)


def guard_for(state: object, primals: Args, inputs: PyTree) -> Guard:
    overwritten = _overwritten(primals)
    objects = nnx_state.objects_in(inputs)
    # By path, since a call may replace a Variable as well as write to it.
    before = {path: nnx_state.read(variable) for path, variable in _guarded(objects).items()}

    def guard(grads: PyTree, judge: Callable[[PyTree], jax.Array]) -> object:
        changed = [
            (variable, before[path])
            for path, variable in _guarded(objects).items()
            if path in before and _was_written(nnx_state.read(variable), before[path])
        ]
        if not (changed or overwritten):
            return grads
        is_good = judge(_for_optimizer(grads, state, overwritten))
        for variable, old in changed:
            select = functools.partial(good_steps.select, is_good)
            nnx_state.write(variable, jax.tree.map(select, nnx_state.read(variable), old))

        def chosen(keys: jax.tree_util.KeyPath, gradient: PyTree) -> object:
            old = overwritten.get(path_of(keys))
            return gradient if old is None else _next_value(is_good, gradient, old)

        return jax.tree.map_with_path(chosen, grads, is_leaf=nnx_state.is_variable)

    return guard


def _guarded(objects: object) -> dict[Path, nnx.Variable[PyTree]]:
    return {path: x for path, x in nnx_state.variables(objects).items() if isinstance(x, _GUARDED)}


def _was_written(new: PyTree, old: PyTree) -> bool:
    """And keeps its layout, without which nothing could be selected."""
    if len({jax.tree.structure(new), jax.tree.structure(old)}) > 1:
        return False
    pairs = list(zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True))
    return all(jnp.shape(a) == jnp.shape(b) for a, b in pairs) and any(a is not b for a, b in pairs)


def _overwritten(primals: Args) -> dict[Path, list[jax.Array]]:
    """The present arrays of each fp8 variable."""
    held = dict(nnx_state.walk(primals))
    named = {path[: n + 1] for path in held for n, name in enumerate(path) if name in _FLOAT8_NAMES}
    whole = {path for path in named if all((*path[:-1], name) in named for name in _FLOAT8_NAMES)}
    bridged = _bridged_types()
    return {
        path: jax.tree.leaves(value)
        for path, value in held.items()
        if not isinstance(value, nnx.Pytree)
        and (
            OVERWRITE_WITH_GRADIENT in path
            or isinstance(value, bridged)
            or any(path[: n + 1] in whole for n in range(len(path)))
        )
    }


def _bridged_types() -> tuple[type, ...]:
    try:
        return (nnx.variable_type_from_name(OVERWRITE_WITH_GRADIENT),)
    except ValueError:  # the bridge registers the type when it first meets the collection
        return ()


def _next_value(is_good: jax.Array, new: PyTree, old: list[jax.Array]) -> object:
    """Quantising clips an inf, so a history can overflow in a step whose gradients are good."""
    leaves, layout = jax.tree.flatten(new)
    is_good = functools.reduce(jnp.logical_and, (jnp.isfinite(x).all() for x in leaves), is_good)
    kept = [good_steps.select(is_good, a, b) for a, b in zip(leaves, old, strict=True)]
    return jax.tree.unflatten(layout, kept)


def _for_optimizer(grads: PyTree, state: object, bypassing: dict[Path, PyTree]) -> list[PyTree]:
    """Those gradients that the wrapper will judge. `grads` has one item for each argument."""
    leaves = jax.tree.leaves_with_path(grads, is_leaf=nnx_state.is_variable)
    found = [(path, leaf) for keys, leaf in leaves if (path := path_of(keys)) not in bypassing]
    wanted = [
        leaf
        for path, leaf in found
        if isinstance(state, nnx.Optimizer)
        and nnx_state.is_variable(leaf)
        and nnx_state.is_selected(state.wrt, path[1:], leaf)
    ]
    return wanted or [leaf for _, leaf in found]
