"""Casting the floating leaves of a tree."""

import collections
import copy
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

DType: TypeAlias = np.dtype[Any]
Pairs: TypeAlias = dict[int, tuple[Any, Any]]  # objects and their copies, by the objects' ids

BFLOAT16, FLOAT16 = HALF = (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16))
FLOAT32 = jnp.dtype(jnp.float32)
E4M3, E5M2 = jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float8_e5m2)
_FLOATS = (*HALF, FLOAT32, jnp.dtype(jnp.float64))
_DICTS = (dict, collections.defaultdict, collections.OrderedDict)


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic) and not isinstance(value, jax.Ref)


def is_float(value: Any) -> bool:
    """True for the arrays that policies apply to, which leaves out fp8."""
    return is_array(value) and value.dtype in _FLOATS


def is_half(value: Any) -> bool:
    return is_array(value) and value.dtype in HALF


def cast(value: Any, dtype: Any) -> Any:
    """A floating array in `dtype`; anything else as it is."""
    if not is_float(value) or value.dtype == dtype:
        return value
    return jax.lax.convert_element_type(value, dtype)


def widen(value: Any) -> Any:
    return cast(value, FLOAT32) if is_half(value) else value


def is_tree_node(value: Any) -> bool:
    return jax.tree_util.is_tree_node(type(value))


def map_leaves(
    fn: Callable[[Any], Any],
    tree: Any,
    is_leaf: Callable[[Any], bool] | None = None,
    *,
    keep_unchanged: bool = True,
    changed: Pairs | None = None,
) -> Any:
    """`jax.tree.map` that keeps the order of mappings, and the identity of unchanged containers.

    With `keep_unchanged=False`, lists and dicts are copied all the same. `changed` collects each
    changed node and leaf with its result, by id, and one that stands twice is then mapped once.
    """

    enclosing: set[int] = set()

    def visit(node: Any) -> Any:
        if changed is not None and id(node) in changed:
            return changed[id(node)][1]
        if id(node) in enclosing:  # a container that holds itself
            return node
        enclosing.add(id(node))
        new = mapped(node)
        enclosing.remove(id(node))
        if changed is not None and new is not node:
            changed[id(node)] = node, new
        return new

    def mapped(node: Any) -> Any:
        treedef: Any = None
        if type(node) in _DICTS:  # whose keys JAX would sort, or fail to
            children = list(node.values())
        elif type(node) is list:
            children = list(node)
        elif not is_tree_node(node):
            return fn(node)
        else:
            children, treedef = jax.tree.flatten(
                node, is_leaf=lambda x: x is not node or (is_leaf is not None and is_leaf(x))
            )
            if len(children) == 1 and children[0] is node:
                return fn(node)
        new = list(map(visit, children))
        may_keep = keep_unchanged or type(node) not in (list, dict)
        if may_keep and all(a is b for a, b in zip(new, children, strict=True)):
            return node
        if type(node) is list:
            return new
        if treedef is None:
            twin = copy.copy(node)
            twin.update(zip(node, new, strict=True))
        else:
            _copy_order(node, twin := treedef.unflatten(new))
        return twin

    return visit(tree)


def _copy_order(source: Any, twin: Any) -> None:
    """Gives a rebuilt pytree node, and the dicts in its attributes, the order of the original."""
    own = _attributes(source)
    for old, new in [(source, twin), *((own.get(n), x) for n, x in _attributes(twin).items())]:
        if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
            base: Any = (
                collections.OrderedDict if isinstance(new, collections.OrderedDict) else dict
            )
            items = {key: dict.__getitem__(new, key) for key in old}
            if list(items) != list(new):
                base.clear(new)  # past the subclass, which may be frozen
                for key, item in items.items():
                    base.__setitem__(new, key, item)


def _attributes(value: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(value)  # a pair, if it has slots
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}
