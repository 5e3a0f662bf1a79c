"""Checking and taking apart the functions that users pass."""

import functools
import inspect
from typing import NamedTuple

from mpjax import _frameworks
from mpjax._trees import Args, Function, Kwargs

_USAGE = {
    "autocast": "autocast(fn, policy)(x)",
    "full_precision": "full_precision(fn)(x)",
    "audit": "audit(fn, x)",
    "for_inference": "for_inference(fn, weights, x, policy=policy)",
}


def require_function(fn: object, name: str) -> None:
    adapter = _frameworks.owner_of(fn)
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
    """A function taken apart, which brings to light the lent objects that it is bound to."""

    fn: Function
    args: Args
    kwargs: Kwargs

    @classmethod
    def of(cls, fn: Function) -> "Callee":
        if type(fn) is functools.partial:
            inner, args, kwargs = cls.of(fn.func)
            return cls(inner, (*args, *fn.args), {**kwargs, **fn.keywords})
        if inspect.ismethod(fn) and _frameworks.is_lent(fn.__self__):
            return cls(fn.__func__, (fn.__self__,), {})
        return cls(fn, (), {})

    def joined(self) -> Function:
        return functools.partial(self.fn, *self.args, **self.kwargs)
