"""Checks and takes apart the functions that users pass, and wraps those that are pytrees."""

import functools
import inspect
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, Protocol, Self

import jax
import jmp

from mpjax._src.frameworks import interface
from mpjax._src.util.dtypes import PyTree
from mpjax._src.util.trees import Args, Function, Kwargs

_USAGE = {
    "autocast": "autocast(fn, policy)(x)",
    "full_precision": "full_precision(fn)(x)",
    "audit": "audit(fn, x)",
    "for_inference": "for_inference(fn, weights, x, policy=policy)",
}


def require_function(fn: object, name: str) -> None:
    """Raises a `TypeError` with the repair, if `fn` is no function for the API called `name`."""
    adapter = interface.owner_of(fn)
    if problem := adapter and adapter.why_not_callable(fn):
        repair = " For a policy on the model, use mpjax.with_policy." if name == "autocast" else ""
        raise TypeError(f"{name} takes a function, and {problem}{repair}")
    if isinstance(fn, type):
        raise TypeError(
            f"{name} takes a function, not the class {fn.__name__}. For a policy on a module "
            "class, use mpjax.with_policy(cls, policy)."
        )
    if not callable(fn):
        raise TypeError(
            f"{name} takes a function first, not a {type(fn).__name__}. Write {_USAGE[name]}."
        )


class Callee(NamedTuple):
    """A function taken apart, to expose the stateful objects that a method or partial holds."""

    fn: Function
    args: Args
    kwargs: Kwargs

    @classmethod
    def of(cls, fn: Function) -> "Callee":
        if type(fn) is functools.partial:
            inner, args, kwargs = cls.of(fn.func)
            return cls(inner, (*args, *fn.args), {**kwargs, **fn.keywords})
        if inspect.ismethod(fn) and interface.is_lent(fn.__self__):
            return cls(fn.__func__, (fn.__self__,), {})
        return cls(fn, (), {})

    def joined(self) -> Function:
        return functools.partial(self.fn, *self.args, **self.kwargs)


class Runner(Protocol):
    """Calls any function under one policy."""

    @property
    def policy(self) -> jmp.Policy: ...

    def __call__(self, fn: Function, args: Args, kwargs: Kwargs) -> PyTree: ...


@jax.tree_util.register_pytree_with_keys_class
class WrappedPytree:
    """What `autocast` and `full_precision` make of a callable pytree, such as a layer.

    It has the leaves, key paths and attributes of `fn`, and runs its methods through `runner`. A
    stateful object is kept whole as its only child, since its framework finds it by identity.
    """

    def __init__(self, fn: Function, runner: Runner) -> None:
        self._fn, self._runner = fn, runner

    def __call__(self, /, *args: object, **kwargs: object) -> PyTree:
        return self._runner(self._fn, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Function:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name not in ("__name__", "__qualname__", "__doc__"):
            raise AttributeError(name)
        value = getattr(self._fn, name)
        if getattr(value, "__self__", None) is not self._fn or not hasattr(value, "__func__"):
            return value
        return WrappedPytree(jax.tree_util.Partial(value.__func__, self._fn), self._runner)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A container may choose by `isinstance` how to call a layer, such as one with state."""
        return WrappedPytree if interface.is_lent(self._fn) else self._fn.__class__

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._fn)

    def __repr__(self) -> str:
        return f"WrappedPytree({self._fn!r}, {self._runner!r})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Hashable, PyTree]], object]:
        if interface.is_lent(fn := self._fn):
            return [(jax.tree_util.GetAttrKey("fn"), fn)], (None, self._runner)
        children, treedef = jax.tree.flatten_with_path(fn, lambda node: node is not fn)
        return [(key, child) for (key,), child in children], (treedef, self._runner)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, Runner], children: Iterable[PyTree]) -> Self:
        treedef, runner = static
        return cls(next(iter(children)) if treedef is None else treedef.unflatten(children), runner)


def map_wrapped(fn: Callable[[Function, jmp.Policy], Function], wrapped: WrappedPytree) -> Function:
    """Replaces the pytree inside a wrapper by `fn(pytree, the wrapper's policy)`."""
    new = fn(wrapped._fn, wrapped._runner.policy)
    return wrapped if new is wrapped._fn else WrappedPytree(new, wrapped._runner)
