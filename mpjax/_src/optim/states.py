"""The state of `with_loss_scaling`, and tools for searching and checking optimizer states.

Leaves of a state are matched with parameters by path, since the two trees may differ in structure:
a state has `optax.MaskedNode`s, and a framework may wrap each array in a box, such as an NNX
Variable.
"""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import ClosedJaxpr
from jax.tree_util import GetAttrKey, KeyPath

from mpjax._src.frameworks import interface
from mpjax._src.util.dtypes import PyTree, is_inexact, upcast
from mpjax._src.util.trees import Function, find_nodes, map_leaves, path_of

Names: TypeAlias = tuple[str, ...]  # the path of a leaf
Step: TypeAlias = tuple[optax.Updates, optax.OptState]  # what an optimizer's `update` returns

EARLIER_STEP = (
    "A chain has a transformation before mpjax's wrapper, where it could hide an overflow or be "
    "corrupted by one. Wrap the whole chain: mpjax.optimizer(optax.chain(...))."
)
RESUME = (
    "To continue a run that began without the wrapper, move its fp32 weights and its optax state "
    "into a new state: params, opt_state = tx.init(params).with_weights(weights, old_opt_state). "
    "In NNX, call with_weights on a new optimizer's opt_state."
)
_OTHER_STATE = (
    "`inner_state` does not match the wrapped optimizer's state at {!r}. Pass the plain optax "
    "state of the same optimizer, for the same parameters."
)


class LossScalingState(NamedTuple):
    """The state of `optimizer` and `with_loss_scaling`."""

    # not named `scale`, which `optax.tree.get` would confuse with a norm layer's
    loss_scale: jax.Array
    steps_since_change: jax.Array
    grads_finite: jax.Array
    applied_steps: jax.Array
    skipped_steps: jax.Array
    consecutive_skips: jax.Array
    skips_at_floor: jax.Array
    inner_state: optax.OptState

    def with_weights(self, weights: PyTree, inner_state: PyTree = None) -> tuple[PyTree, Self]:
        """Moves a plain fp32 run into this new state. Returns the parameters and the state.

        Each parameter that has a master weight is returned in the half dtype that `tx.init` saw,
        and the state holds the rest of its bits. The others are returned as given, since the state
        does not know their dtypes. So with `weights="stochastic"`, cast them yourself.

        Args:
          weights: the fp32 parameters. The returned ones have the same structure.
          inner_state: the state of the optimizer without its wrappers. Its arrays are matched by
            path, and its moments are rounded if this state has them in 8 bits.

        Examples:
          >>> adam, weights = optax.adam(1e-3), jnp.float32(0.1)
          >>> state = mpjax.optimizer(adam).init(weights.astype(jnp.bfloat16))
          >>> params, state = state.with_weights(weights, adam.init(weights))
          >>> params.dtype.name, bool(mpjax.master_weights(state, params) == weights)
          ('bfloat16', True)
        """
        return with_weights(self, weights, inner_state)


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
    found = [*_scaling_states(getattr(holder, "opt_state", None))] or [*_scaling_states(holder)]
    if len(found) == 1:
        return found[0]
    if found:
        raise ValueError(
            f"`state` holds {len(found)} loss scales, and only one can be used. Wrap each "
            "optimizer once, outermost. With several optimizers, pass the state of one."
        )
    refuse_restored_dict(holder)
    if isinstance(holder, optax.GradientTransformation):
        raise ValueError(
            "`state` is an optimizer, not its state. Pass the result of tx.init(params), a "
            "TrainState or an nnx.Optimizer."
        )
    raise ValueError(
        f"`state` ({type(holder).__name__}) holds no state of with_loss_scaling or "
        "mpjax.optimizer. Wrap the optimizer before its state is made, tx = mpjax.optimizer(tx), "
        f"and pass that state, a TrainState or an nnx.Optimizer. {RESUME}"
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


def require_state(state: object, cls: type[NamedTuple]) -> None:
    """Raises unless `state` is a `cls`, the state of the wrapper that is about to read it."""
    if not isinstance(state, cls):
        refuse_restored_dict(state)
        raise TypeError(
            f"This optimizer was wrapped by mpjax, but its state has a {type(state).__name__} "
            f"where a {cls.__name__} belongs. {RESUME}"
        )


def refuse_restored_dict(tree: PyTree) -> None:
    """Raises an error if the tree has a dict with the fields of a wrapper's state."""

    def is_restored(node: object) -> bool:
        fields = node.keys() if isinstance(node, Mapping) else set()
        return "inner_state" in fields and bool(fields & {"loss_scale", "remainders", "roundings"})

    if any(map(is_restored, jax.tree.leaves(tree, is_leaf=is_restored))):
        raise RestoredAsDictError(
            "The optimizer's state has become a plain dict, as it does when a checkpoint "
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
                "optax.MultiSteps is outside mpjax's wrapper, so one overflow would corrupt its "
                "accumulator for good. Swap them, or use mpjax.optimizer(tx, accumulate=k)."
            )


def with_weights(state: PyTree, weights: PyTree, inner_state: PyTree) -> tuple[PyTree, PyTree]:
    """`LossScalingState.with_weights`, for the state of any wrapper.

    The other wrappers' modules import this one, so their states are known here by their fields.
    """
    given, is_moving = by_names(inner_state), inner_state is not None

    def is_ours(node: object) -> bool:
        return isinstance(node, tuple) and type(node).__module__.partition(".")[0] == "mpjax"

    def fill(above: Names, path: KeyPath, node: PyTree) -> PyTree:
        nonlocal weights
        names = (*above, *_names(path))  # in the plain state, which has no wrappers
        if not is_ours(node):
            return _take(given, names, node) if is_moving else node
        if hasattr(node, "codes"):  # an 8-bit moment, which the wrapper around it rounds
            return filled(node.codes, names) if is_moving else node
        if hasattr(node, "remainders"):
            weights, node = node.holding(weights)
        inner, rounds = filled(node.inner_state, names), is_moving and hasattr(node, "expanded")
        return node.with_inner_state(inner) if rounds else node._replace(inner_state=inner)

    def filled(tree: PyTree, above: Names) -> PyTree:
        return jax.tree.map_with_path(functools.partial(fill, above), tree, is_leaf=is_ours)

    state = filled(state, ())
    if given:
        raise ValueError(_OTHER_STATE.format("/".join(min(given))))
    return weights, state


def _take(given: dict[Names, PyTree], names: Names, like: jax.Array) -> jax.Array:
    """Removes an array from a plain optimizer's state, to put it in the place of `like`."""
    if names not in given or jnp.shape(given[names]) != jnp.shape(like):
        raise ValueError(_OTHER_STATE.format("/".join(names)))
    return jnp.asarray(given.pop(names), like.dtype if is_inexact(like) else None)


def _names(path: KeyPath) -> Names:
    """A path as strings, without the `.value` of a box around the array."""
    return path_of(path[:-1] if path[-1:] == (GetAttrKey("value"),) else path)


def by_names(tree: PyTree) -> dict[Names, PyTree]:
    """The leaves of a tree, by their paths."""
    return {_names(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def map_with_names(fn: Callable[[Names, PyTree], PyTree], tree: PyTree) -> PyTree:
    """As `jax.tree.map_with_path`, with the paths that `by_names` uses."""
    return jax.tree.map_with_path(lambda path, leaf: fn(_names(path), leaf), tree)


def map_nodes(is_wanted: Function, fn: Function, tree: PyTree, *rest: PyTree) -> PyTree:
    """Maps over the outermost nodes that pass a test, and leaves all else as it is in `tree`."""

    def visit(node: PyTree, *others: PyTree) -> PyTree:
        return fn(node, *others) if is_wanted(node) else node

    return jax.tree.map(visit, tree, *rest, is_leaf=is_wanted)


def with_placeholders(tree: PyTree) -> PyTree:
    """Puts `False` in each NNX Variable that holds no array, since trainers expect one in each."""

    def filled(node: object) -> object:
        return node if jax.tree.leaves(node) else interface.new_variable(node, jnp.zeros((), bool))

    return map_nodes(interface.is_stateful, filled, tree)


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
