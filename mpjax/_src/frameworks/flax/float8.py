"""Restores the variables of Flax's own fp8 layers after a step with bad gradients.

The "gradient" of such a variable is its next value. That value bypasses the optimizer, so it would
be applied even in a step that the optimizer skips.
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT

from mpjax._src.optim import good_steps
from mpjax._src.rules import Path
from mpjax._src.util.dtypes import PyTree
from mpjax._src.util.trees import named_leaves, path_of

# A module with all of these variables is one of Flax's fp8 operations, even if the path lacks the
# name of the fp8 collection.
_NAMES = frozenset(
    f"{tensor}_{kind}"
    for tensor in ("input", "kernel", "output_grad")
    for kind in ("scale", "amax_history")
)


class Float8State:
    """The fp8 variables among the differentiated arguments, as they are before the step.

    Args:
      leaves: the paths and leaves of those arguments.
      box: the class in which a framework keeps each variable, if it has one.
      marked: a subclass of `box` that only fp8 variables have.
    """

    def __init__(
        self, leaves: Iterable[tuple[Path, PyTree]], box: Any = (), marked: Any = ()
    ) -> None:
        held, self._is_leaf = dict(leaves), lambda node: isinstance(node, box)
        named = {path[: n + 1] for path in held for n, name in enumerate(path) if name in _NAMES}
        whole = {path for path in named if all((*path[:-1], name) in named for name in _NAMES)}
        self.old = {
            path: jax.tree.leaves(value)
            for path, value in held.items()
            if OVERWRITE_WITH_GRADIENT in path
            or isinstance(value, marked)
            or any(path[: n + 1] in whole for n in range(len(path)))
        }

    def true_gradients(self, grads: PyTree) -> list[tuple[Path, PyTree]]:
        """Returns the gradients of the variables that are not fp8 state, with their paths."""
        return [each for each in named_leaves(grads, self._is_leaf) if each[0] not in self.old]

    def old_unless(self, is_good: jax.Array, grads: PyTree) -> PyTree:
        """Returns the gradients, with the old value for each fp8 variable if the step is bad."""

        def chosen(keys: jax.tree_util.KeyPath, new: PyTree) -> object:
            if (old := self.old.get(path_of(keys))) is None:
                return new
            leaves, layout = jax.tree.flatten(new)
            # Quantising clips an inf, so a history can overflow in a step whose gradients are good.
            finite = (jnp.isfinite(x).all() for x in leaves)
            is_kept = functools.reduce(jnp.logical_and, finite, is_good)
            pairs = zip(leaves, old, strict=True)
            return jax.tree.unflatten(layout, [good_steps.select(is_kept, *pair) for pair in pairs])

        return jax.tree.map_with_path(chosen, grads, is_leaf=self._is_leaf)
