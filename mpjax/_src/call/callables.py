"""Checks the functions that users pass, and wraps them for `autocast` and `full_precision`."""

import contextlib
import dataclasses
import functools
import inspect
import operator
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, Self

import jax
import jmp

from mpjax._src.call import tracing
from mpjax._src.call.arguments import call_in_region
from mpjax._src.frameworks import interface
from mpjax._src.ir import regions
from mpjax._src.util.dtypes import HALF, PyTree, is_half
from mpjax._src.util.trees import Args, Function, Kwargs, is_tree_node

_USAGE = {
    "autocast": "autocast(fn, policy)(x)",
    "full_precision": "full_precision(fn)(x)",
    "audit": "audit(fn, x)",
    "for_inference": "for_inference(fn, weights, x, policy=policy)",
}


def under_policy(fn: Function, policy: jmp.Policy, origin: regions.Origin) -> Function:
    """Returns `fn` under a policy: a function, or a `WrappedPytree` if `fn` holds arrays."""
    require_function(fn, origin.value)
    runner = PolicyRunner(policy, origin)
    if is_tree_node(fn) or interface.is_stateful(fn):
        return WrappedPytree(fn, runner)

    def run_under_policy(*args: object, **kwargs: object) -> object:
        return runner(fn, args, kwargs)

    if interface.is_bound(fn):
        return run_under_policy
    # A function's attributes may be a framework's marks; an object's are its state.
    updated = ["__dict__"] if inspect.isfunction(fn) else []
    return functools.update_wrapper(run_under_policy, fn, updated=updated)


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
    def split(cls, fn: Function) -> "Callee":
        if type(fn) is functools.partial:
            inner, args, kwargs = cls.split(fn.func)
            return cls(inner, (*args, *fn.args), {**kwargs, **fn.keywords})
        if inspect.ismethod(fn) and interface.is_stateful(fn.__self__):
            return cls(fn.__func__, (fn.__self__,), {})
        return cls(fn, (), {})

    def joined(self) -> Function:
        """Returns the function put together again."""
        return functools.partial(self.fn, *self.args, **self.kwargs)


@dataclasses.dataclass(frozen=True)
class PolicyRunner:
    """Calls any function under one policy, for `autocast` or `full_precision`."""

    policy: jmp.Policy
    origin: regions.Origin

    def __call__(self, fn: Function, args: Args, kwargs: Kwargs) -> PyTree:
        # A pytree's half leaves are inputs too. Others may be read as values, as a closure's are.
        if not interface.is_stateful(fn) and any(
            map(is_half, jax.tree.leaves(fn, interface.is_stateful))
        ):
            fn, args = operator.call, (fn, *args)
        inputs, policy = (Callee.split(fn), args, kwargs), self.policy
        if regions.mode().deferred:
            return tracing.call_on_copies(self._in_region, inputs, policy)
        if policy.compute_dtype in HALF:
            return tracing.converted(self._in_region, inputs, policy)
        # A policy that converts nothing needs no trace, so `fn` may read the values of arrays.
        run = functools.partial(tracing.call_on_copies, self._in_region, inputs, policy)
        is_island = self.origin is regions.Origin.ISLAND
        with regions.untraced_island() if is_island else contextlib.nullcontext():
            return tracing.untraced(run, inputs)

    def _in_region(self, callee: Callee, args: Args, kwargs: Kwargs) -> object:
        fn, policy = callee.joined(), self.policy
        return call_in_region(fn, args, kwargs, policy, self.origin, policy.output_dtype)


@jax.tree_util.register_pytree_with_keys_class
class WrappedPytree:
    """What `autocast` and `full_precision` make of a callable pytree, such as a layer.

    It has the leaves, key paths and attributes of `fn`, and runs its methods through `runner`. A
    stateful object is kept whole as its only child, since its framework finds it by identity.
    """

    def __init__(self, fn: Function, runner: PolicyRunner) -> None:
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
        return WrappedPytree if interface.is_stateful(self._fn) else self._fn.__class__

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._fn)

    def __repr__(self) -> str:
        return f"WrappedPytree({self._fn!r}, {self._runner!r})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Hashable, PyTree]], object]:
        if interface.is_stateful(fn := self._fn):
            return [(jax.tree_util.GetAttrKey("fn"), fn)], (None, self._runner)
        children, treedef = jax.tree.flatten_with_path(fn, lambda node: node is not fn)
        return [(key, child) for (key,), child in children], (treedef, self._runner)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, PolicyRunner], children: Iterable[PyTree]) -> Self:
        treedef, runner = static
        return cls(next(iter(children)) if treedef is None else treedef.unflatten(children), runner)


def map_wrapped(fn: Callable[[Function, jmp.Policy], Function], wrapped: WrappedPytree) -> Function:
    """Replaces the pytree inside a wrapper by `fn(pytree, the wrapper's policy)`."""
    new = fn(wrapped._fn, wrapped._runner.policy)
    return wrapped if new is wrapped._fn else WrappedPytree(new, wrapped._runner)
