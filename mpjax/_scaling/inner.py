"""Calling the wrapped optimizer on parameters and arguments that it was not written for."""

import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from mpjax._dtypes import PyTree, cast, is_half, widen
from mpjax._scaling import trees
from mpjax._scaling.good_steps import is_float0
from mpjax._scaling.master.state import is_master, masters_in, refuse_later_changes, remainders_in


def adapted(
    tx: optax.GradientTransformation, wrapper: str
) -> optax.GradientTransformationExtraArgs:
    """What was given to `wrapper`, working in fp32 on half parameters and leaving integers alone.

    The gradients of half parameters are fp32, so a state that began in half would change its dtype
    at the first step, and one kept in fp16 would lose Adam's second moments. A
    `with_master_weights` inside `tx` gets its parameters as they are, and its updates stay exact.
    """
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(
            f"`tx` must be an optax optimizer, not {type(tx).__name__}. For example: "
            f"{wrapper}(optax.adam(1e-3)). Wrap it before making a TrainState or an "
            "nnx.Optimizer."
        )
    takes = _keywords_taken(tx)

    def init(params: PyTree) -> PyTree:
        if not any(map(is_half, jax.tree.leaves(params))):
            return tx.init(params)
        has_master = bool(masters_in(tx.init(params)))
        return around_masters(params) if has_master else tx.init(_widened(params))

    @jax.jit  # so that only the parts that are kept ever exist
    def around_masters(params: PyTree) -> PyTree:
        states = tx.init(params), tx.init(_widened(params))
        state = jax.tree.map(lambda a, b: a if is_master(a) else b, *states, is_leaf=is_master)
        refuse_later_changes(state)
        return trees.sharded_like(params, state)

    def update(
        grads: PyTree, state: PyTree, params: PyTree = None, **extra_args: object
    ) -> tuple[PyTree, PyTree]:
        extra_args = {name: value for name, value in extra_args.items() if takes(name)}
        usable = jax.tree.map(lambda g: _no_update(g) if is_float0(g) else widen(g), grads)
        if kept := remainders_in(state):
            params = trees.map_with_names(lambda k, x: x if k in kept else widen(x), params)
            grads = trees.map_with_names(lambda k, x: widen(x) if k in kept else x, grads)
        else:
            params = _widened(params)
        updates, new_state = tx.update(usable, state, params, **extra_args)
        if any(is_half(leaf) or is_float0(leaf) for leaf in jax.tree.leaves(grads)):
            updates = _map_beside(_like_gradient, grads, updates)
        if any(map(is_float0, jax.tree.leaves(grads))):
            new_state = _map_beside(
                lambda grad, new, old: old if is_float0(grad) else new, grads, new_state, state
            )
        return updates, new_state

    return optax.GradientTransformationExtraArgs(init, update)


def _keywords_taken(tx: optax.GradientTransformation) -> Callable[[str], bool]:
    """The type does not tell: `MultiSteps.gradient_transformation()` takes any, and says none."""
    if isinstance(tx, optax.GradientTransformationExtraArgs):
        return lambda _: True
    parameters = inspect.signature(tx.update).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return lambda name: takes_any or name in parameters


def _widened(tree: PyTree) -> PyTree:
    return jax.tree.map(widen, tree) if any(map(is_half, jax.tree.leaves(tree))) else tree


def _no_update(grad: jax.Array) -> jax.Array:
    """Integer parameters have float0 gradients, which optax cannot compute with."""
    return jnp.zeros(grad.shape, jnp.int32)


def _like_gradient(grad: jax.Array, update: jax.Array) -> jax.Array:
    if is_float0(grad):
        return _no_update(grad)
    return cast(update, grad.dtype) if is_half(grad) else update


def _map_beside(fn: Callable[..., jax.Array], grads: PyTree, tree: PyTree, *rest: PyTree) -> PyTree:
    """Maps over the parts of `tree` that mirror `grads`; lookahead's updates hold two."""
    structure: object = jax.tree.structure(grads)

    def mirrors(node: PyTree) -> bool:
        return structure == jax.tree.structure(node)

    def visit(node: PyTree, *others: PyTree) -> PyTree:
        return jax.tree.map(fn, grads, node, *others) if mirrors(node) else node

    return jax.tree.map(visit, tree, *rest, is_leaf=mirrors)
