"""What `autocast` and `full_precision` make of a callable pytree."""

import inspect
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Protocol

import jax
import jmp

from mpjax import _frameworks
from mpjax._dtypes import PyTree
from mpjax._trees import Args, Function, Kwargs

_SHOWN = "__name__", "__qualname__", "__doc__"


class Around(Protocol):
    @property
    def policy(self) -> jmp.Policy: ...

    def __call__(self, fn: Function, args: Args, kwargs: Kwargs) -> PyTree: ...


@jax.tree_util.register_pytree_with_keys_class
class StandIn:
    """It has the leaves, key paths and attributes of `fn`, and runs its methods through `around`.

    A lent object is a child of its own, since its framework finds it by identity. Pickles name
    this class.
    """

    def __init__(self, fn: Function, around: Around) -> None:
        self._fn, self._around = fn, around

    def __call__(self, /, *args: object, **kwargs: object) -> PyTree:
        return self._around(self._fn, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Function:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name not in _SHOWN:
            raise AttributeError(name)
        value = getattr(self._fn, name)
        if getattr(value, "__self__", None) is not self._fn or not hasattr(value, "__func__"):
            return value
        return StandIn(jax.tree_util.Partial(value.__func__, self._fn), self._around)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A container may choose by `isinstance` how to call a layer, such as one with state."""
        return StandIn if _frameworks.is_lent(self._fn) else self._fn.__class__

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._fn)

    def __reduce__(self) -> tuple[type, tuple[Function, Around]]:
        return StandIn, (self._fn, self._around)

    def __repr__(self) -> str:
        return f"StandIn({self._fn!r}, {self._around!r})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Hashable, PyTree]], object]:
        if _frameworks.is_lent(fn := self._fn):
            return [(jax.tree_util.GetAttrKey("fn"), fn)], (None, self._around)
        children, treedef = jax.tree.flatten_with_path(fn, lambda node: node is not fn)
        return [(key, child) for (key,), child in children], (treedef, self._around)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, Around], children: Iterable[PyTree]) -> "StandIn":
        treedef, around = static
        return cls(next(iter(children)) if treedef is None else treedef.unflatten(children), around)


def mapped(stand_in: StandIn, fn: Callable[[Function, jmp.Policy], Function]) -> StandIn:
    """For what `fn` makes of the pytree that it stands for, given the policy around that."""
    new = fn(stand_in._fn, stand_in._around.policy)
    return stand_in if new is stand_in._fn else StandIn(new, stand_in._around)
