"""Checking and taking apart the functions that users pass."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn

from mpjax._compat.flax_internals import is_nnx_object

_USAGE = {
    "autocast": "autocast(fn, policy)(x)",
    "full_precision": "full_precision(fn)(x)",
    "audit": "audit(fn, x)",
    "for_inference": "for_inference(fn, weights, x, policy=policy)",
}


def require_function(fn: Any, name: str) -> None:
    if isinstance(fn, nn.Module) and fn.scope is None:
        repair = " For a policy on the model, use mpjax.with_policy." * (name == "autocast")
        raise TypeError(
            f"{name} takes a function, and an unbound Linen module cannot be called. Pass "
            f"`model.apply`.{repair}"
        )
    if isinstance(fn, type):
        raise TypeError(
            f"{name} takes a function, not the class {fn.__name__}. For a policy on a module "
            "class, use mpjax.with_policy(cls, policy)."
        )
    if not callable(fn):
        raise TypeError(
            f"{name} takes a function first, not a {type(fn).__name__}. Write {_USAGE[name]}."
        )


def split(fn: Any) -> tuple[Any, Any, Any]:
    """(function, args, kwargs), which brings to light the NNX objects that `fn` is bound to."""
    if type(fn) is functools.partial:
        inner, args, kwargs = split(fn.func)
        return inner, (*args, *fn.args), {**kwargs, **fn.keywords}
    if inspect.ismethod(fn) and is_nnx_object(fn.__self__):
        return fn.__func__, (fn.__self__,), {}
    return fn, (), {}


def join(callee: tuple[Any, Any, Any]) -> Callable[..., Any]:
    fn, args, kwargs = callee
    return functools.partial(fn, *args, **kwargs)
