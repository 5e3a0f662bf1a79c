"""Matching the leaves of an optimizer's state with those of the parameters.

The state of `with_loss_scaling`, and finding it in whatever holds it.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import GetAttrKey, KeyPath

from mpjax._src.util.dtypes import PyTree

Names: TypeAlias = tuple[str, ...]


def is_absent(node: object) -> bool:
    return node is None or isinstance(node, optax.MaskedNode)


def nodes_of(cls: type, tree: PyTree) -> list[PyTree]:
    """The outermost nodes of that class."""
    return [x for x in jax.tree.leaves(tree, lambda x: isinstance(x, cls)) if isinstance(x, cls)]


def _names(path: KeyPath) -> Names:
    """The same for a model and for its state, whether or not each array is in a box."""
    unboxed = path[:-1] if path[-1:] == (GetAttrKey("value"),) else path
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in unboxed)


def by_names(tree: PyTree) -> dict[Names, PyTree]:
    return {_names(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def map_with_names(fn: Callable[[Names, PyTree], PyTree], tree: PyTree) -> PyTree:
    return jax.tree.map_with_path(lambda path, leaf: fn(_names(path), leaf), tree)


def sharded_like(params: PyTree, state: PyTree) -> PyTree:
    """Under `jax.jit`, zeros do not take the sharding of the array that they are like.

    XLA spreads shardings through a `where` before it sees that one side is never chosen.
    """
    known = by_names(params)

    def tie(names: Names, leaf: jax.Array) -> jax.Array:
        owners = (known[names[n:]] for n in range(len(names) + 1) if names[n:] in known)
        owner = next((x for x in owners if jnp.ndim(x) and x.shape == jnp.shape(leaf)), None)
        return leaf if owner is None else jnp.where(True, leaf, owner.astype(leaf.dtype))

    return map_with_names(tie, state)


class LossScalingState(NamedTuple):
    """Checkpoints hold these fields by name, so they are a stored format."""

    loss_scale: jax.Array  # not `scale`, which `optax.tree.get` would confuse with a norm's
    steps_since_change: jax.Array
    grads_finite: jax.Array
    applied_steps: jax.Array
    skipped_steps: jax.Array
    consecutive_skips: jax.Array
    skips_at_floor: jax.Array
    inner_state: optax.OptState


class RestoredAsDictError(TypeError, ValueError):
    """Both, since `update` refuses a state with the one and `grad` with the other."""


class ScalingMetrics(NamedTuple):
    scale: jax.Array
    grads_finite: jax.Array
    applied_steps: jax.Array
    skipped_steps: jax.Array
    consecutive_skips: jax.Array
    skips_at_floor: jax.Array


def scaling_metrics(state: object) -> ScalingMetrics:
    """Returns the loss scaler's figures as arrays, so it works under `jax.jit`.

    Args:
      state: anything that holds the state of `with_loss_scaling`: the optax state, a `TrainState`
        or an `nnx.Optimizer`.

    Returns:
      A named tuple, to be read by name. `scale` is the scale for the next step, and `grads_finite`
      says whether the last one was applied. `applied_steps`, `skipped_steps` and
      `consecutive_skips` count steps. `skips_at_floor` counts the skips since the last good step
      for which the scale could go no lower: if it keeps rising, the run is stuck.

    >>> tx = mpjax.with_loss_scaling(optax.sgd(0.1))
    >>> float(scaling_metrics(tx.init(jnp.zeros(3))).scale)
    32768.0
    """
    found = find_state(state)
    fields = (found.loss_scale, *(getattr(found, name) for name in ScalingMetrics._fields[1:]))
    # Its holder may keep each array in a box.
    return ScalingMetrics(*(_array(field) for field in fields))


def _array(field: PyTree) -> jax.Array:
    (leaf,) = jax.tree.leaves(field)
    return leaf[...] if isinstance(leaf, jax.Ref) else leaf


def find_state(holder: object) -> LossScalingState:
    found = list(_search(getattr(holder, "opt_state", holder)))
    if not found and hasattr(holder, "opt_state"):
        found = list(_search(holder))
    if len(found) == 1:
        return found[0]
    if found:
        raise ValueError(
            f"`state` holds {len(found)} states of with_loss_scaling, so several scales. Wrap each "
            "optimizer once, outermost; with several optimizers, pass the state of one."
        )
    refuse_restored_dict(holder)
    if isinstance(holder, optax.GradientTransformation):
        raise ValueError(
            "`state` is the with_loss_scaling transformation or another optimizer, not its state. "
            "Pass the result of tx.init(params), a TrainState or an nnx.Optimizer."
        )
    raise ValueError(
        f"`state` ({type(holder).__name__}) holds no state of with_loss_scaling. Wrap the "
        "optimizer, tx = mpjax.with_loss_scaling(tx), and pass its state, a TrainState or an "
        "nnx.Optimizer."
    )


def require_state(
    state: object, cls: type[NamedTuple], wrapper: str, repair: str = "_replace(inner_state=state)"
) -> None:
    """For a wrapper's `update`. The right state is a `cls`, which has the method `repair`."""
    if not isinstance(state, cls):
        refuse_restored_dict(state, wrapper, cls._fields[0])
        raise TypeError(
            f"This optimizer was wrapped by {wrapper}, but its state is a {type(state).__name__}. "
            f"To go on from a state made without the wrapper, use tx.init(params).{repair}."
        )


def refuse_restored_dict(
    tree: PyTree, wrapper: str = "with_loss_scaling", field: str = "loss_scale"
) -> None:
    def is_restored(node: object) -> bool:
        return isinstance(node, Mapping) and field in node and "inner_state" in node

    if any(map(is_restored, jax.tree.leaves(tree, is_leaf=is_restored))):
        raise RestoredAsDictError(
            f"The state of {wrapper} has become a plain dict, as it does when a checkpoint "
            "is restored without a target. Restore it into a fresh state, which has the right "
            "types: checkpointer.restore(path, target) for Orbax, or "
            "flax.serialization.from_state_dict(target, restored), where `target` is "
            "tx.init(params) or whatever was saved."
        )


def _search(tree: PyTree) -> Iterator[LossScalingState]:
    wanted = LossScalingState | optax.MultiStepsState
    for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, wanted)):
        if isinstance(node, LossScalingState):
            yield node
            yield from _search(node.inner_state)
        elif isinstance(node, optax.MultiStepsState) and any(_search(node.inner_opt_state)):
            raise ValueError(
                "optax.MultiSteps encloses with_loss_scaling, so one overflow would spoil its "
                "accumulator for good. Put the wrapper outermost: "
                "mpjax.with_loss_scaling(optax.MultiSteps(tx, k))."
            )
