"""Calling the wrapped optimizer on parameters and arguments that it was not written for."""

import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from mpjax._dtypes import PyTree, cast, is_half, widen
from mpjax._scaling.good_steps import is_float0


def adapted(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`tx`, working in fp32 on half parameters and leaving integer ones alone.

    The gradients of half parameters are fp32, so a state that began in half would change its dtype
    at the first step, and one kept in fp16 would lose Adam's second moments.
    """
    takes = _keywords_taken(tx)

    def update(
        grads: PyTree, state: PyTree, params: PyTree = None, **extra_args: object
    ) -> tuple[PyTree, PyTree]:
        extra_args = {name: value for name, value in extra_args.items() if takes(name)}
        usable = jax.tree.map(lambda g: _no_update(g) if is_float0(g) else widen(g), grads)
        updates, new_state = tx.update(usable, state, _widened(params), **extra_args)
        if any(is_half(leaf) or is_float0(leaf) for leaf in jax.tree.leaves(grads)):
            updates = _map_beside(_like_gradient, grads, updates)
        if any(map(is_float0, jax.tree.leaves(grads))):
            new_state = _map_beside(
                lambda grad, new, old: old if is_float0(grad) else new, grads, new_state, state
            )
        return updates, new_state

    return optax.GradientTransformationExtraArgs(lambda params: tx.init(_widened(params)), update)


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
