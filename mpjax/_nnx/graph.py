"""Walking and copying graphs of NNX objects."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import nnx

from mpjax._compat import flax_internals
from mpjax._compat.flax_internals import attributes_of, is_nnx_object
from mpjax._dtypes import map_leaves
from mpjax._rules import Path


def children(node: nnx.Pytree) -> Iterator[tuple[Path, Any]]:
    """The nodes and Variables that `node` holds, directly or in plain containers."""
    for name, value in attributes_of(node).items():
        if is_nnx_object(value):
            yield (name,), value
        elif isinstance(value, list | tuple | dict) or not jax.tree_util.all_leaves([value]):
            for keys, leaf in jax.tree.leaves_with_path(value, is_leaf=is_nnx_object):
                if is_nnx_object(leaf):
                    yield (name, *(jax.tree_util.keystr((k,), simple=True) for k in keys)), leaf


def objects_in(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree, is_leaf=is_nnx_object) if is_nnx_object(leaf)]


def require_supported(variable: Any) -> None:
    if flax_internals.is_hijax(variable):
        raise TypeError(
            "mpjax does not support NNX Variables with hijax=True. Convert the model first: "
            "nnx.with_vars(model, hijax=False)."
        )


class Copier:
    """Copies nodes, keeping what is shared or cyclic so. The caller picks classes and Variables."""

    def __init__(
        self,
        variable: Callable[[Any], Any],
        cls: Callable[[Any], type] = type,
        known: dict[int, Any] | None = None,
    ) -> None:
        self._variable, self._cls = variable, cls
        self.copies: dict[int, Any] = known or {}
        self.pairs: list[tuple[Any, Any]] = []

    def __call__(self, tree: Any) -> Any:
        return map_leaves(self._copy, tree, is_nnx_object, keep_unchanged=False)

    def _copy(self, item: Any) -> Any:
        if not is_nnx_object(item):
            return item
        if id(item) in self.copies:
            return self.copies[id(item)]
        if isinstance(item, nnx.Variable):
            require_supported(item)
            copy = self.copies[id(item)] = self._variable(item)
        else:
            copy = self.copies[id(item)] = flax_internals.empty_node(item, self._cls(item))
            vars(copy).update(self(attributes_of(item)))
        self.pairs.append((item, copy))
        return copy
