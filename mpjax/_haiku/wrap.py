"""Giving a transformed Haiku function a policy."""

import dataclasses
import functools

import haiku as hk
import jax

from mpjax._boundary import call, region, widening
from mpjax._context import TraceContext
from mpjax._dtypes import PyTree
from mpjax._engine.jaxprs import regions
from mpjax._engine.jaxprs.regions import Origin
from mpjax._haiku import methods
from mpjax._rules import Carried
from mpjax._trees import Args, Function, Kwargs

_WITH_STATE = hk.TransformedWithState, hk.MultiTransformedWithState
TRANSFORMED = hk.Transformed, hk.MultiTransformed, *_WITH_STATE
_MARK = "mpjax_mark"
# Those of the pairs that a running one was made from. Decorators may hide them, so they stay in it.
_replaced = TraceContext(frozenset["_Wrapping"]())


@dataclasses.dataclass(frozen=True, eq=False)
class _Wrapping:
    carried: Carried
    replaces: frozenset["_Wrapping"]


def with_policy(model: PyTree, carried: Carried) -> object:
    names = ("params", "state") if isinstance(model, _WITH_STATE) else ("params",)
    earlier = filter(None, (getattr(fn, _MARK, None) for fn in jax.tree.leaves(model)))
    mark = _Wrapping(carried, frozenset(each for old in earlier for each in (old, *old.replaces)))
    is_part = not callable(model.apply)  # `multi_transform` has several
    return type(model)(
        _marked(_initialising(model.init, carried), model.init, mark),
        jax.tree.map(
            lambda fn: _marked(_applying(fn, carried, names, is_part), fn, mark), model.apply
        ),
    )


def carried_by(model: object) -> Carried | None:
    mark = getattr(getattr(model, "init", None), _MARK, None)
    return mark and mark.carried


def _marked(converted: Function, original: Function, mark: _Wrapping) -> Function:
    @functools.wraps(original)
    def function(*args: object, **kwargs: object) -> object:
        if mark in _replaced.value:
            return original(*args, **kwargs)
        with _replaced(_replaced.value | mark.replaces):
            return converted(*args, **kwargs)

    setattr(function, _MARK, mark)
    return function


def _initialising(init: Function, carried: Carried) -> Function:
    def run(args: Args, kwargs: Kwargs) -> object:
        # `init` drops the outputs. Converting nothing keeps data-dependent initial values exact.
        with regions.deferring(), methods.carrying(carried, None):
            return region.call_in_region(init, args, kwargs, carried.policy, Origin.MODULE)

    return lambda *args, **kwargs: call.untraced(lambda: run(args, kwargs), (args, kwargs))


def _applying(apply: Function, carried: Carried, names: tuple[str, ...], is_part: bool) -> Function:
    def run(apply: Function, args: Args, kwargs: Kwargs) -> object:
        # Parameters and state are neither inputs nor outputs: the hooks see to them.
        leading, rest = list(args[: len(names)]), args[len(names) :]
        kwargs = dict(kwargs)
        leading += [kwargs.pop(name) for name in names[len(leading) :] if name in kwargs]
        if leading and not widening.is_asked_by(carried.policy):
            leading[0] = widening.undo_grad(leading[0])
        states = []

        def outputs(*args: object, **kwargs: object) -> object:
            result = apply(*leading, *args, **kwargs)
            if "state" not in names:
                return result
            states.append(result[1])
            return result[0]

        policy = carried.policy
        with methods.carrying(carried, leading):
            result = region.call_in_region(
                outputs, rest, kwargs, policy, Origin.MODULE, policy.output_dtype
            )
        return (result, *states) if states else result

    def under_policy(*args: object, **kwargs: object) -> object:
        if regions.mode().deferred:
            return call.on_loan(run, (apply, args, kwargs), carried.policy)
        return call.converted(run, (apply, args, kwargs), carried.policy, is_part=is_part)

    return under_policy
