"""Matching the leaves of an optimizer's state with those of the parameters."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import GetAttrKey, KeyPath

from mpjax._dtypes import PyTree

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
