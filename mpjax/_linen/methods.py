"""Running the methods of Linen modules under their policies."""

import contextlib
import functools
from collections.abc import Iterator

import flax.linen as nn
import jax.numpy as jnp

from mpjax import _subclasses
from mpjax._boundary import call, region
from mpjax._compat import flax_internals
from mpjax._context import TraceContext
from mpjax._engine.jaxprs import regions
from mpjax._engine.jaxprs.regions import Origin
from mpjax._linen import coverage, layers, lineage, state
from mpjax._linen.lineage import Step
from mpjax._linen.position import Position, carried_by, descend
from mpjax._trees import Args, Function, Kwargs

# `None` while the interceptor is not installed.
_position = TraceContext[Position | None](None)


def current_position() -> Position | None:
    return _position.value


@contextlib.contextmanager
def intercepting(start: Position | None = None) -> Iterator[None]:
    """`start` is for a model that an NNX bridge applies."""
    outer = _position.value
    interceptor = contextlib.nullcontext() if outer else nn.intercept_methods(_intercept)
    with _position(start or outer or Position()), interceptor:
        yield


def marking_paths() -> contextlib.AbstractContextManager[None]:
    """Where the model really runs, our own interceptor would change how it does."""
    return intercepting() if regions.mode().deferred else nn.intercept_methods(_mark_path)


def _mark_path(
    method: Function, args: Args, kwargs: Kwargs, context: nn.module.InterceptorContext
) -> object:
    if context.module.scope is None or _position.value is not None:
        return method(*args, **kwargs)
    with regions.mark_path("/".join(context.module.path)):
        return method(*args, **kwargs)


def enter(module: nn.Module, name: str, method: Function, args: Args, kwargs: Kwargs) -> object:
    """Calls a method of a module that has a policy. The outermost such call traces the rest."""
    if module.scope is None:
        return method(*args, **kwargs)
    if regions.mode().deferred or flax_internals.is_in_setup(module):
        with intercepting():
            return method(*args, **kwargs)
    return call.converted(
        lambda _, method, args, kwargs: method(*args, **kwargs),
        (module, method, args, kwargs),
        _subclasses.tag_of(module).policy,
        context=intercepting,
        is_part=not carried_by(module) or name != "__call__",
    )


def call_unintercepted(
    module: nn.Module, name: str, method: Function, args: Args, kwargs: Kwargs
) -> object:
    """For the methods that Linen does not show to interceptors."""
    context = nn.module.InterceptorContext(module, name, method)
    return enter(module, name, lambda *a, **k: _intercept(method, a, k, context), args, kwargs)


def _intercept(
    method: Function, args: Args, kwargs: Kwargs, context: nn.module.InterceptorContext
) -> object:
    module, outer = context.module, _position.value or Position()
    if module.scope is None:
        return method(*args, **kwargs)
    is_setup, is_inner_call = context.method_name == "setup", outer.is_at(module)
    position, begun = (outer, None) if is_inner_call else descend(outer, module)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_position(position))
        if not is_inner_call:
            stack.enter_context(regions.mark_path("/".join(position.label)))
        if not is_inner_call and not is_setup and position.rules:
            stack.enter_context(_checking_rules(module, outer, context.method_name))
        if (position.rules or regions.mode().inspecting) and not position.is_separate:
            note_made = functools.partial(coverage.note_made, position.prefix)
            stack.enter_context(lineage.flagging_children(module, note_made))
            if not is_setup:
                coverage.note_run(Step(position.label, type(module)), module)
        if position.policy is not None:
            is_batchnorm = isinstance(module, nn.BatchNorm)
            param_dtype = jnp.float32 if is_batchnorm else position.policy.param_dtype
            stack.enter_context(state.governing(module, param_dtype))
        method = layers.adapted(module, context.method_name, method, position)
        if position.policy and not is_inner_call:
            begun = regions.on_trial(position.label) or begun
        if begun is None:
            return method(*args, **kwargs)
        carried = carried_by(module)
        output_dtype = carried.policy.output_dtype if carried else None
        return region.call_in_region(method, args, kwargs, begun, Origin.MODULE, output_dtype)


@contextlib.contextmanager
def _checking_rules(module: nn.Module, outer: Position, method_name: str) -> Iterator[None]:
    """Checks the rules of the modules that this call enters, once it has ended."""
    owners = [
        (owner, carried.rules)
        for owner in lineage.ancestors(module)
        if (carried := carried_by(owner))
        and carried.rules
        and (owner is module or not outer.has_entered(owner.path))
    ]
    if not owners:
        yield
        return
    with coverage.logging_modules() as log:
        yield
    for owner, rules in owners:
        is_whole_call = owner is module and method_name == "__call__"
        coverage.check(owner, rules, log.below(outer.prefix), is_whole_call=is_whole_call)
