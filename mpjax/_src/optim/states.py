"""The state of `with_loss_scaling`, and tools for searching and checking optimizer states.

Leaves of a state are matched with parameters by path, since the two trees may differ in structure:
a state has `optax.MaskedNode`s, and a framework may wrap each array in a box, such as an NNX
Variable.
"""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import ClosedJaxpr
from jax.tree_util import GetAttrKey, KeyPath

from mpjax._src.frameworks import interface
from mpjax._src.util.dtypes import PyTree, upcast
from mpjax._src.util.trees import Function, find_nodes, map_leaves, path_of

Names: TypeAlias = tuple[str, ...]  # the path of a leaf
Step: TypeAlias = tuple[optax.Updates, optax.OptState]  # what an optimizer's `update` returns

EARLIER_STEP = (
    "A chain has a transformation before with_loss_scaling, where it could hide an overflow or be "
    "corrupted by one. Wrap the whole chain: mpjax.optimizer(optax.chain(...)), or the same with "
    "with_loss_scaling."
)


class LossScalingState(NamedTuple):
    """The state of `with_loss_scaling`."""

    # not named `scale`, which `optax.tree.get` would confuse with a norm layer's
    loss_scale: jax.Array
    steps_since_change: jax.Array
    grads_finite: jax.Array
    applied_steps: jax.Array
    skipped_steps: jax.Array
    consecutive_skips: jax.Array
    skips_at_floor: jax.Array
    inner_state: optax.OptState


class RestoredAsDictError(TypeError, ValueError):
    """Raised if a wrapper's state has been restored from a checkpoint as a plain dict.

    It has both bases because, for a bad state, `update` raises `TypeError` and `grad` raises
    `ValueError`.
    """


class ScalingMetrics(NamedTuple):
    """The arrays that `scaling_metrics` returns. Read them by name.

    Attributes:
      scale: the loss scale for the next step.
      grads_finite: whether the last step was applied.
      applied_steps: the total of applied steps.
      skipped_steps: the total of skipped steps.
      consecutive_skips: the skips since the last applied step.
      skips_at_floor: those at the minimum scale. If it keeps rising, the run is stuck.
    """

    scale: jax.Array
    grads_finite: jax.Array
    applied_steps: jax.Array
    skipped_steps: jax.Array
    consecutive_skips: jax.Array
    skips_at_floor: jax.Array


def scaling_metrics(state: object) -> ScalingMetrics:
    """Returns the loss scale and the counts of skipped steps. It works under `jax.jit`.

    Args:
      state: as for `value_and_grad`.

    Examples:
      >>> tx = mpjax.with_loss_scaling(optax.sgd(0.1))
      >>> float(scaling_metrics(tx.init(jnp.zeros(3))).scale)
      32768.0
    """
    found = _find_state(state)
    fields = (found.loss_scale, *(getattr(found, name) for name in ScalingMetrics._fields[1:]))
    return ScalingMetrics(*map(_unboxed, fields))


def _unboxed(field: PyTree) -> jax.Array:
    """The array in a field, which its holder may keep in a box or a Ref."""
    (leaf,) = jax.tree.leaves(field)
    return leaf[...] if isinstance(leaf, jax.Ref) else leaf


def _find_state(holder: object) -> LossScalingState:
    """Returns the one `LossScalingState` in a holder, or raises an error that says what to do."""
    found = list(_scaling_states(getattr(holder, "opt_state", holder)))
    if not found and hasattr(holder, "opt_state"):
        found = list(_scaling_states(holder))
    if len(found) == 1:
        return found[0]
    if found:
        raise ValueError(
            f"`state` holds {len(found)} states of with_loss_scaling, and only one scale can be "
            "used. Wrap each optimizer once, outermost. With several optimizers, pass the state of "
            "one."
        )
    refuse_restored_dict(holder, "with_loss_scaling", "loss_scale")
    if isinstance(holder, optax.GradientTransformation):
        raise ValueError(
            "`state` is an optimizer, not its state. Pass the result of tx.init(params), a "
            "TrainState or an nnx.Optimizer."
        )
    raise ValueError(
        f"`state` ({type(holder).__name__}) holds no state of with_loss_scaling. Wrap the "
        "optimizer, tx = mpjax.optimizer(tx), and pass its state, a TrainState or an "
        "nnx.Optimizer."
    )


def refuse_earlier_steps(holder: object) -> None:
    """Raises if, by the look of a state, a chain has a step before `with_loss_scaling`."""

    def is_of_optax(node: object) -> bool:
        return type(node).__module__.startswith("optax.")

    def is_suspect(node: PyTree) -> bool:
        steps = [*node.values()] if type(node) is OrderedDict else node
        if type(steps) not in (tuple, list) or not find_nodes(LossScalingState, steps[1:]):
            return False
        # A tuple may also be the user's own, such as `(params, state)`.
        return any(map(is_of_optax, jax.tree.leaves(steps[0], is_of_optax)))

    if any(map(is_suspect, jax.tree.leaves(getattr(holder, "opt_state", holder), is_suspect))):
        raise ValueError(EARLIER_STEP)


def require_state(
    state: object, cls: type[NamedTuple], wrapper: str, repair: str = "_replace(inner_state=state)"
) -> None:
    """Raises unless `state` is a `cls`. The message suggests the call `repair` as the fix."""
    if not isinstance(state, cls):
        refuse_restored_dict(state, wrapper, cls._fields[0])
        raise TypeError(
            f"This optimizer was wrapped by {wrapper}, but its state is a {type(state).__name__}. "
            f"To resume from an unwrapped optimizer's state, use tx.init(params).{repair}."
        )


def refuse_restored_dict(tree: PyTree, wrapper: str, field: str) -> None:
    """Raises an error if the tree has a dict with this field of a wrapper's state."""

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


def _scaling_states(tree: PyTree) -> Iterator[LossScalingState]:
    """Yields all `LossScalingState`s, nested ones too, and refuses one inside `MultiSteps`."""
    for node in find_nodes((LossScalingState, optax.MultiStepsState), tree):
        if isinstance(node, LossScalingState):
            yield node
            yield from _scaling_states(node.inner_state)
        elif any(_scaling_states(node.inner_opt_state)):
            raise ValueError(
                "optax.MultiSteps wraps with_loss_scaling, so one overflow would corrupt its "
                "accumulator for good. Swap them: mpjax.with_loss_scaling(optax.MultiSteps(tx, k))."
            )


def _names(path: KeyPath) -> Names:
    """A path as strings, without the `.value` of a box around the array."""
    return path_of(path[:-1] if path[-1:] == (GetAttrKey("value"),) else path)


def by_names(tree: PyTree) -> dict[Names, PyTree]:
    """The leaves of a tree, by their paths."""
    return {_names(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def map_with_names(fn: Callable[[Names, PyTree], PyTree], tree: PyTree) -> PyTree:
    """As `jax.tree.map_with_path`, with the paths that `by_names` uses."""
    return jax.tree.map_with_path(lambda path, leaf: fn(_names(path), leaf), tree)


def with_placeholders(tree: PyTree) -> PyTree:
    """Puts `False` in each NNX Variable that holds no array, since trainers expect one in each."""

    def filled(node: object) -> object:
        is_empty = interface.is_stateful(node) and not jax.tree.leaves(node)
        return interface.new_variable(node, jnp.zeros((), bool)) if is_empty else node

    return jax.tree.map(filled, tree, is_leaf=interface.is_stateful)


def is_absent(node: PyTree) -> bool:
    """Whether a part of a state has only placeholders: `optax.MaskedNode`s, or `False` in NNX."""
    return all(leaf.dtype == bool for leaf in jax.tree.leaves(node))


def present(tree: PyTree) -> dict[Names, PyTree]:
    """As `by_names`, without the placeholders."""
    return {names: leaf for names, leaf in by_names(tree).items() if not is_absent(leaf)}


def as_arrays(params: PyTree) -> PyTree:
    """Replaces `ShapeDtypeStruct`s with zeros, since an optax `init` takes them for parameters."""
    return map_leaves(lambda x: jnp.zeros_like(x) if type(x) is jax.ShapeDtypeStruct else x, params)


class TracedUpdate(NamedTuple):
    """The jaxpr of an optimizer's update, and the structures of its arguments and results."""

    jaxpr: ClosedJaxpr
    inputs: PyTree  # of the gradients, the state and the parameters
    outputs: PyTree


def trace_update(update: Function, grads: PyTree, state: PyTree, params: PyTree) -> TracedUpdate:
    jaxpr, results = jax.make_jaxpr(update, return_shape=True)(grads, state, params)
    return TracedUpdate(jaxpr, *map(jax.tree.structure, ((grads, state, params), results)))


def try_update(update: Function, state: PyTree, params: PyTree) -> TracedUpdate | None:
    """Traces an update during `init`, unless it needs more, such as an argument of its own."""
    grads = jax.tree.map(upcast, trained_part(params))
    for extra_args in ({}, {"value": jnp.zeros(()), "grad": grads}):
        with contextlib.suppress(Exception):
            return trace_update(functools.partial(update, **extra_args), grads, state, params)
    return None


def trained_part(params: PyTree) -> PyTree:
    """The parameters that get gradients. `optax.lookahead` has a second set."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def sharded_like(params: PyTree, state: PyTree) -> PyTree:
    """Gives each array of a new state the sharding of its parameter.

    Under `jax.jit`, `zeros_like` does not copy the sharding. A `where` between the array and its
    parameter does, because XLA propagates shardings before it sees that one side is never chosen.
    """
    given = by_names(params)

    def tie(names: Names, leaf: jax.Array) -> jax.Array:
        owners = (given[names[n:]] for n in range(len(names) + 1) if names[n:] in given)
        owner = next((x for x in owners if jnp.ndim(x) and x.shape == jnp.shape(leaf)), None)
        return leaf if owner is None else jnp.where(True, leaf, owner.astype(leaf.dtype))

    return map_with_names(tie, state)
