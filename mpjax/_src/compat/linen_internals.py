"""What mpjax needs of Flax Linen beyond its public interface, named by purpose."""

import collections
import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
from flax.core import scope as linen_scope
from flax.linen import module as linen_module

from mpjax._src.util.dtypes import PyTree
from mpjax._src.util.trees import Function

# Modules, and the holders of their variables.
BOUND_TYPES = nn.Module, linen_scope.Scope, linen_scope.Variable
# The methods in which WeightNorm and SpectralNorm get a path and a variable of their layer.
WEIGHT_NORMALISERS = ("_l2_normalize", "_spectral_normalize")
# The attributes in which Linen itself stores references to other modules.
LINKS = "parent", "_parent_ref", "_compact_name_scope_modules"
# The stock layers, which are compact but make no submodules.
LEAF_LAYERS = frozenset(
    cls
    for module in (nn.activation, nn.linear, nn.normalization, nn.stochastic)
    for cls in vars(module).values()
    if isinstance(cls, type) and issubclass(cls, nn.Module) and cls is not nn.Module
)


def is_compact(method: object) -> bool:
    return hasattr(method, "compact")


def scope_of(module: nn.Module) -> linen_scope.Scope:
    assert module.scope is not None
    return module.scope


def route_method_calls(cls: Any, around: Function) -> None:
    """Routes all method calls of `cls` through `around(module, name, call, args, kwargs)`."""

    def call_method(self: nn.Module, fun: Function, args: object, kwargs: object) -> object:
        def call(*args: object, **kwargs: object) -> object:
            return nn.Module._call_wrapped_method(self, fun, args, kwargs)

        return around(self, linen_module._get_fn_name(fun), call, args, kwargs)

    cls._call_wrapped_method = call_method


def running_module() -> nn.Module | None:
    """Returns the innermost module that is in a method, if any."""
    return linen_module._context.module_stack[-1]


def interceptors() -> list[Function]:
    return list(linen_module._global_interceptor_stack)


def is_in_setup(module: nn.Module) -> bool:
    return module._state.in_setup


def field_names(module: nn.Module) -> list[str]:
    return [field.name for field in dataclasses.fields(module)]


def fields_of(module: nn.Module) -> dict[str, PyTree]:
    """Returns what a module was built with, apart from its parent and name."""
    names = (name for name in field_names(module) if name not in ("parent", "name"))
    return {name: vars(module).get(name) for name in names}


def children(module: nn.Module, *, run_setup: bool = False) -> dict[str, nn.Module]:
    """Returns a module's submodules so far, by name. One under construction has no scope yet."""
    if run_setup:
        module._try_setup()
    return {name: x for name, x in module._state.children.items() if isinstance(x, nn.Module)}


def bound_children(module: nn.Module, *, run_setup: bool = False) -> list[nn.Module]:
    return [x for x in children(module, run_setup=run_setup).values() if x.scope is not None]


def escapes_interceptors(method: Function) -> bool:
    """True for `nn.nowrap` methods, and for those that a lifted transform has wrapped."""
    if hasattr(method, "nowrap"):
        return not hasattr(method, "compact_name_scope")
    is_wrapped = hasattr(method, "method_handler_wrapped")
    return is_wrapped and method.__code__.co_name != "wrapped_module_method"


def is_jitted(method: Function) -> bool:
    """Whether a method is wrapped in `nn.jit`, which runs no Python code on a cache hit."""
    return escapes_interceptors(method) and "trafo_fn" in method.__code__.co_freevars


def copy_as(module: nn.Module, cls: type) -> nn.Module:
    """Returns a module of class `cls` with the same fields, name and variables, not set up."""
    new: nn.Module = object.__new__(cls)
    attributes = vars(module)
    if module.scope is not None and module._state.setup_called:
        kept = {*field_names(module), "_parent_ref"}
        attributes = {name: value for name, value in attributes.items() if name in kept}
    vars(new).update(attributes)
    state = linen_module._ModuleInternalState(is_initialized=module._state.is_initialized)
    vars(new).update(_id=linen_module.uuid(), _state=state)
    if module.scope is not None:
        vars(new)["scope"] = module.scope.rewound()
    return new


def unbound_as(module: nn.Module, cls: type) -> nn.Module:
    """Returns an unbound, nameless copy of class `cls`."""
    return copy_as(module.clone(_deep_clone=True, _reset_names=True, name=None), cls)


def setup_undoer(module: nn.Module) -> Callable[[], None]:
    """Returns a function that undoes a module's `setup`, so that it runs again when needed.

    Call this just before `setup` runs.
    """
    attributes, state = dict(vars(module)), module._state
    called, children = state.setup_called, dict(state.children)
    reservations = copy.deepcopy(scope_of(module).reservations)

    def undo() -> None:
        vars(module).clear()
        vars(module).update(attributes)
        state.setup_called, state.children = called, children
        scope_of(module).reservations = reservations

    return undo


def names_undoer(module: nn.Module) -> Callable[[], None]:
    """Returns a function that frees the names that the module reserves after this call."""
    scope, state = scope_of(module), module._state
    taken = dict(zip(scope.reservations, map(set.copy, scope.reservations.values()), strict=True))
    cursor, children = dict(state.autoname_cursor), dict(state.children)

    def undo() -> None:
        scope.reservations = collections.defaultdict(set, taken)
        state.autoname_cursor, state.children = cursor, children

    return undo


def top_scope(scope: linen_scope.Scope) -> linen_scope.Scope:
    while scope.parent is not None:
        scope = scope.parent
    return scope


def variables_of(scope: linen_scope.Scope) -> dict[str, PyTree]:
    """Returns the live collections of a root scope, which its rewound copies share."""
    return scope._variables


def model_id(scope: linen_scope.Scope) -> int:
    """Returns a number that is the same for all the scopes of one running model."""
    return id(variables_of(top_scope(scope)))
