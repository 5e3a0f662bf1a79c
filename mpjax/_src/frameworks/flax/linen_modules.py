"""The stock Linen layers that need more than their policy: BatchNorm, WeightNorm, SpectralNorm.

Running the methods of Linen modules under their policies.

Giving a Linen module or class a policy.
"""

import contextlib
import functools
import inspect
from collections.abc import Hashable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from mpjax._src import batchnorm
from mpjax._src.call import tracing, widening
from mpjax._src.call.arguments import call_in_region
from mpjax._src.compat import flax_internals
from mpjax._src.frameworks import interface
from mpjax._src.frameworks.flax import linen_rules, linen_state
from mpjax._src.frameworks.flax.linen_rules import Inherited, Position, Step, carried_by, descend
from mpjax._src.frameworks.flax.linen_state import shadowing
from mpjax._src.frameworks.interface import Training
from mpjax._src.ir import regions
from mpjax._src.ir.regions import Origin
from mpjax._src.rules import Carried, is_within
from mpjax._src.util import subclasses
from mpjax._src.util.context import TraceContext
from mpjax._src.util.dtypes import PyTree
from mpjax._src.util.objects import Search, dict_of
from mpjax._src.util.trees import Args, Function, Kwargs, map_leaves


@functools.singledispatch
def adapted(module: nn.Module, name: str, method: Function, position: Position) -> Function:
    """The method of a module, as it is to run at a position. `bridges` adds a case."""
    return method


@adapted.register
def _batch_norm(module: nn.BatchNorm, name: str, method: Function, position: Position) -> Function:
    def run(*args: object, **kwargs: object) -> object:
        stored = jax.tree.leaves(module.variables.get("params", {}))
        own = [leaf.dtype for leaf in stored]
        if (module.use_scale or module.use_bias) and (not own or _is_half(module.param_dtype)):
            own = [module.param_dtype]
        result_dtype = batchnorm.result_dtype(module.dtype, (args, kwargs), own)
        with shadowing(
            module,
            dtype=batchnorm.without_half(module.dtype),
            param_dtype=batchnorm.without_half(module.param_dtype),
            force_float32_reductions=True,
        ):
            return batchnorm.call_in_float32(method, args, kwargs, result_dtype)

    return run if position.policy and name != "setup" else method


@adapted.register(nn.WeightNorm)
@adapted.register(nn.SpectralNorm)
def _weight_norm(module: nn.Module, name: str, method: Function, position: Position) -> Function:
    """These two read their layer's parameters past `param`, and at `init` store the results."""

    def normalise(path: PyTree, value: PyTree, *args: object, **kwargs: object) -> object:
        is_parameter = path[0].key == "params"
        return method(
            path, widening.read_parameters(value) if is_parameter else value, *args, **kwargs
        )

    def initialise(*args: object, **kwargs: object) -> object:
        with linen_state.rounding_afterwards(module):
            return method(*args, **kwargs)

    if position.policy and name in flax_internals.WEIGHT_NORMALISERS:
        return normalise
    return initialise if name == "__call__" and module.is_initializing() else method


def refuse_updated_statistics(
    method: Function, args: Args, kwargs: Kwargs, context: nn.module.InterceptorContext
) -> object:
    module = context.module
    if not (isinstance(module, nn.BatchNorm) and module.has_variable("batch_stats", "mean")):
        return method(*args, **kwargs)
    before: object = module.get_variable("batch_stats", "mean")
    result = method(*args, **kwargs)
    if module.get_variable("batch_stats", "mean") is not before:
        raise Training(f"{'/'.join(module.path)!r} updates its statistics", changes_state=False)
    return result


def _is_half(dtype: DTypeLike) -> bool:
    return batchnorm.without_half(dtype) is not dtype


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
    return tracing.converted(
        lambda _, method, args, kwargs: method(*args, **kwargs),
        (module, method, args, kwargs),
        subclasses.tag_of(module).policy,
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
            note_made = functools.partial(linen_rules.note_made, position.prefix)
            stack.enter_context(linen_rules.flagging_children(module, note_made))
            if not is_setup:
                linen_rules.note_run(Step(position.label, type(module)), module)
        if position.policy is not None:
            is_batchnorm = isinstance(module, nn.BatchNorm)
            param_dtype = jnp.float32 if is_batchnorm else position.policy.param_dtype
            stack.enter_context(linen_state.governing(module, param_dtype))
        method = adapted(module, context.method_name, method, position)
        if position.policy and not is_inner_call:
            begun = regions.on_trial(position.label) or begun
        if begun is None:
            return method(*args, **kwargs)
        carried = carried_by(module)
        output_dtype = carried.policy.output_dtype if carried else None
        return call_in_region(method, args, kwargs, begun, Origin.MODULE, output_dtype)


@contextlib.contextmanager
def _checking_rules(module: nn.Module, outer: Position, method_name: str) -> Iterator[None]:
    """Checks the rules of the modules that this call enters, once it has ended."""
    owners = [
        (owner, carried.rules)
        for owner in linen_rules.ancestors(module)
        if (carried := carried_by(owner))
        and carried.rules
        and (owner is module or not outer.has_entered(owner.path))
    ]
    if not owners:
        yield
        return
    with linen_rules.logging_modules() as log:
        yield
    for owner, rules in owners:
        is_whole_call = owner is module and method_name == "__call__"
        linen_rules.check(owner, rules, log.below(outer.prefix), is_whole_call=is_whole_call)


_HANDED_OUT = "_mpjax_handed_out"


def with_policy(module: nn.Module | type, carried: Carried) -> object:
    if isinstance(module, type):
        return subclasses.subclass(module, carried, _populate)
    return _recast(module, carried)


def _recast(module: nn.Module, tag: Hashable) -> nn.Module:
    new = flax_internals.recast(module, subclasses.subclass(type(module), tag, _populate))
    vars(new).pop(_HANDED_OUT, None)
    return new


def _populate(cls: Any, base: type[nn.Module]) -> None:
    # Linen has just generated these anew, over any that the model's author wrote.
    for name in ("__init__", "__eq__", "__hash__"):
        setattr(cls, name, getattr(base, name))
    flax_internals.route_method_calls(cls, _enter)
    cls.__getattribute__ = _getattribute
    cls.__getattr__ = _getattr(base)
    if base.init is nn.Module.init:
        cls.init = _init
    if base.apply is nn.Module.apply and not widening.is_asked_by(subclasses.tag_of(cls).policy):
        cls.apply = _apply_as_stored
    for name, method in inspect.getmembers(base, inspect.isfunction):
        is_static = isinstance(inspect.getattr_static(base, name), staticmethod)
        if flax_internals.escapes_interceptors(method) and not is_static:
            setattr(cls, name, _covered(name, method))


@functools.wraps(nn.Module.init)
def _init(self: nn.Module, *args: PyTree, **kwargs: PyTree) -> object:
    def initialise() -> object:
        # `init` drops the outputs. Converting nothing keeps data-dependent initial values exact.
        with regions.deferring():
            return nn.Module.init(self, *args, **kwargs)

    return tracing.untraced(initialise, (self, args, kwargs))


@functools.wraps(nn.Module.apply)
def _apply_as_stored(self: nn.Module, variables: PyTree, *args: PyTree, **kwargs: PyTree) -> object:
    return nn.Module.apply(self, widening.undo_grad(variables), *args, **kwargs)


def _enter(module: nn.Module, name: str, method: Function, args: Args, kwargs: Kwargs) -> object:
    return _returned(module, enter(module, name, method, args, kwargs))


def _covered(name: str, method: Function) -> Function:
    @functools.wraps(method)
    def covered(self: nn.Module, *args: object, **kwargs: object) -> object:
        if self.scope is None:
            return method(self, *args, **kwargs)
        bound = functools.partial(method, self)
        return _returned(self, call_unintercepted(self, name, bound, args, kwargs))

    return covered


def _getattribute(self: nn.Module, name: str) -> object:
    value = object.__getattribute__(self, name)
    return _handed_out(self, name, value) if name in dict_of(self) else value


def _getattr(base: type[nn.Module]) -> Function:
    def __getattr__(self: nn.Module, name: str) -> object:
        return _handed_out(self, name, base.__getattr__(self, name))

    return __getattr__


def _is_called_from_outside(owner: nn.Module) -> bool:
    """Within a call, the interceptor gives submodules their policies."""
    is_bound = dict_of(owner).get("scope") is not None
    return is_bound and current_position() is None and not flax_internals.is_in_setup(owner)


def _handed_out(owner: nn.Module, name: str, value: object) -> object:
    """An attribute of a bound module, with its submodules made to inherit when called directly."""
    if (
        name in (*flax_internals.LINKS, _HANDED_OUT)
        or not isinstance(value, nn.Module | tuple | list | dict | nn.FrozenDict)
        or not _is_called_from_outside(owner)
    ):
        return value
    return map_leaves(functools.partial(_inheriting, owner), value)


def _returned(owner: nn.Module, result: PyTree) -> object:
    """The result of a method, with the submodules in it made to inherit."""
    if not _is_called_from_outside(owner):
        return result

    def inheriting(leaf: PyTree) -> object:
        return _set_up_anew(owner, leaf) or _inheriting(owner, leaf) if _is_bound(leaf) else leaf

    results = [interface.map_arrays(inheriting, result)]
    search = Search(results, flax_internals.is_flax_object)
    if not search.sealed():
        search.replace({key: inheriting(target) for key, target in search.targets.items()})
    return results[0]


def _is_bound(value: object) -> bool:
    return isinstance(value, nn.Module) and value.scope is not None


def _set_up_anew(owner: nn.Module, old: nn.Module) -> nn.Module | None:
    """The module in the place of one that a traced `setup` made, and so has lost its parents."""
    scopes = (flax_internals.top_scope(flax_internals.scope_of(module)) for module in (owner, old))
    above = [each for each in linen_rules.ancestors(owner) if is_within(old.path, each.path)]
    if len({id(flax_internals.variables_of(scope)) for scope in scopes}) > 1 or not above:
        return None
    found = above[-1]
    for name in old.path[len(found.path) :]:
        if (child := flax_internals.child_named(found, name, run_setup=True)) is None:
            return None
        found = _inheriting(found, child)
    return found if issubclass(type(found), subclasses.original(type(old))) else None


def _inheriting(owner: nn.Module, child: PyTree) -> PyTree:
    if not _is_bound(child) or subclasses.tag_of(child):
        return child
    # The owner keeps the copy alive, since its own submodules hold it only weakly.
    made = dict_of(owner).setdefault(_HANDED_OUT, {})
    if child.path not in made or made[child.path][0] is not child:
        is_own = is_within(child.path, owner.path)
        position, _ = descend(descend(Position(), owner)[0] if is_own else Position(), child)
        if position.policy is None:
            return child
        tag = Inherited(position.policy, position.rule_sets(child.path))
        made[child.path] = child, _recast(child, tag)
    return made[child.path][1]
