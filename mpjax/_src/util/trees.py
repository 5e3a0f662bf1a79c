"""Maps over pytrees without reordering their dicts or copying what does not change."""

import collections
import copy
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax

from mpjax._src.util.dtypes import PyTree
from mpjax._src.util.objects import attributes

IsLeaf: TypeAlias = Callable[[object], bool] | None
Function: TypeAlias = Callable[..., PyTree]
Args: TypeAlias = Sequence[PyTree]
Kwargs: TypeAlias = Mapping[str, PyTree]
Pairs: TypeAlias = dict[int, tuple[PyTree, PyTree]]  # objects and their copies, by the objects' ids

_DICTS = (dict, collections.defaultdict, collections.OrderedDict)


def path_of(keys: jax.tree_util.KeyPath) -> tuple[str, ...]:
    """Returns a key path as plain names, such as `("layers", "0")`."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def named_leaves(tree: PyTree, is_leaf: IsLeaf = None) -> list[tuple[tuple[str, ...], PyTree]]:
    """As `jax.tree.leaves_with_path`, with each path as plain names."""
    return [(path_of(keys), leaf) for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf)]


def find_nodes(cls: type | tuple[type, ...], tree: PyTree) -> list[PyTree]:
    """The outermost nodes in a tree that are instances of `cls`."""
    return [x for x in jax.tree.leaves(tree, lambda x: isinstance(x, cls)) if isinstance(x, cls)]


def is_tree_node(value: object) -> bool:
    return jax.tree_util.is_tree_node(type(value))


def map_leaves(
    fn: Callable[[PyTree], object],
    tree: PyTree,
    is_leaf: IsLeaf = None,
    *,
    keep_unchanged: bool = True,
    changed: Pairs | None = None,
) -> PyTree:
    """`jax.tree.map` that keeps the order of mappings, and the identity of unchanged containers.

    With `keep_unchanged=False`, lists and dicts are copied even if unchanged. `changed` collects
    each changed node and leaf with its result, by id. A changed node that occurs twice is then
    mapped once.
    """

    enclosing: set[int] = set()

    def visit(node: object) -> object:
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

    def mapped(node: PyTree) -> object:
        treedef = None
        if type(node) in _DICTS:  # JAX would sort the keys, or fail if they cannot be sorted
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


def with_leaves(tree: PyTree, leaves: Sequence[object], is_leaf: IsLeaf = None) -> PyTree:
    """`unflatten` that keeps the order of mappings, and the tree itself if no leaf is new."""
    if all(map(operator.is_, leaves, jax.tree.leaves(tree, is_leaf))):
        return tree
    # Give each position a unique marker, because one leaf may occur in several positions.
    places = map_leaves(lambda _: object(), tree, is_leaf)
    return map_leaves(dict(zip(jax.tree.leaves(places), leaves, strict=True)).get, places)


def _copy_order(source: object, twin: object) -> None:
    """Gives a rebuilt pytree node, and the dicts in its attributes, the order of the original."""
    own = attributes(source)
    for old, new in [(source, twin), *((own.get(n), x) for n, x in attributes(twin).items())]:
        if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
            is_ordered = isinstance(new, collections.OrderedDict)
            base: Any = collections.OrderedDict if is_ordered else dict
            items = {key: dict.__getitem__(new, key) for key in old}
            if list(items) != list(new):
                base.clear(new)  # bypass the subclass, which may be frozen
                for key, item in items.items():
                    base.__setitem__(new, key, item)


def partial_at(fn: Function, args: Sequence[object], chosen: Sequence[int]) -> Function:
    """`fn(*args)`, as a function of the arguments at the chosen positions alone."""

    def partial(*values: object) -> object:
        given = dict(zip(chosen, values, strict=True))
        return fn(*(given.get(n, x) for n, x in enumerate(args)))

    return partial
