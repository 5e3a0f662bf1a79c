"""What mpjax needs of Flax beyond its public interface, named by purpose."""

import collections
import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from flax import nnx
from flax.core import scope as linen_scope
from flax.linen import module as linen_module
from flax.nnx import pytreelib, tracers, variablelib
from flax.nnx.bridge import module as bridge_module


def is_flax_object(value: Any) -> bool:
    """True for modules and the holders of their variables, of either kind."""
    linen = nn.Module | linen_scope.Scope | linen_scope.Variable
    return issubclass(type(value), linen | nnx.Pytree | nnx.Variable)


def is_users_attribute(name: str) -> bool:
    return name != "scope" and not name.startswith("_pytree__")


# Linen

# The methods in which WeightNorm and SpectralNorm get a path and a variable of their layer.
WEIGHT_NORMALISERS = ("_l2_normalize", "_spectral_normalize")


def route_method_calls(cls: Any, around: Callable[..., Any]) -> None:
    """Runs `around(module, call, args, kwargs)` for each method, even one named through a base."""

    def call_method(self: nn.Module, fun: Any, args: Any, kwargs: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            return nn.Module._call_wrapped_method(self, fun, args, kwargs)

        return around(self, call, args, kwargs)

    cls._call_wrapped_method = call_method


def running_module() -> nn.Module | None:
    return linen_module._context.module_stack[-1]


def interceptors() -> list[Any]:
    return list(linen_module._global_interceptor_stack)


def is_in_setup(module: nn.Module) -> bool:
    return module._state.in_setup


def field_names(module: nn.Module) -> list[str]:
    return [field.name for field in dataclasses.fields(module)]


def fields_of(module: nn.Module) -> dict[str, Any]:
    """What it was built with, apart from its place."""
    names = (name for name in field_names(module) if name not in ("parent", "name"))
    return {name: vars(module).get(name) for name in names}


def with_field_modules(module: nn.Module) -> list[Any]:
    """The module, and those in its fields at any depth, each once."""
    found, seen = [module], {id(module)}
    for each in found:
        for leaf in jax.tree.leaves(list(fields_of(each).values()), is_leaf=is_flax_object):
            if isinstance(leaf, nn.Module) and id(leaf) not in seen:
                seen.add(id(leaf))
                found.append(leaf)
    return found


def child_named(module: nn.Module, name: str, *, run_setup: bool = False) -> nn.Module | None:
    if run_setup:
        module._try_setup()
    child = module._state.children.get(name)
    return child if isinstance(child, nn.Module) else None


def bound_children(module: nn.Module, *, run_setup: bool = False) -> list[Any]:
    if run_setup:
        module._try_setup()
    children = module._state.children.values()
    return [child for child in children if isinstance(child, nn.Module) and child.scope is not None]


def escapes_interceptors(method: Any) -> bool:
    """True for `nn.nowrap` methods, and for those that a lifted transform has wrapped."""
    if hasattr(method, "nowrap"):
        return not hasattr(method, "compact_name_scope")
    return hasattr(method, "method_handler_wrapped") and (
        method.__code__.co_name != "wrapped_module_method"
    )


def is_jitted(method: Any) -> bool:
    """True under `nn.jit`, which may answer from its cache and run nothing."""
    return escapes_interceptors(method) and "trafo_fn" in method.__code__.co_freevars


def recast(module: nn.Module, cls: type) -> Any:
    """A module of class `cls` with the same fields, name and variables, not yet set up."""
    new: Any = object.__new__(cls)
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
    return recast(module.clone(_deep_clone=True, _reset_names=True, name=None), cls)


def setup_undoer(module: Any) -> Callable[[], None]:
    """Call as `setup` begins. The result makes the module run `setup` again when next needed."""
    attributes, state = dict(vars(module)), module._state
    called, children = state.setup_called, dict(state.children)
    reservations = copy.deepcopy(module.scope.reservations)

    def undo() -> None:
        vars(module).clear()
        vars(module).update(attributes)
        state.setup_called, state.children = called, children
        module.scope.reservations = reservations

    return undo


def names_undoer(module: Any) -> Callable[[], None]:
    """The result frees the names that a module has since given to submodules and variables."""
    scope, state = module.scope, module._state
    taken = dict(zip(scope.reservations, map(set.copy, scope.reservations.values()), strict=True))
    cursor, children = dict(state.autoname_cursor), dict(state.children)

    def undo() -> None:
        scope.reservations = collections.defaultdict(set, taken)
        state.autoname_cursor, state.children = cursor, children

    return undo


def is_scope(value: Any) -> bool:
    return issubclass(type(value), linen_scope.Scope)


def top_scope(scope: Any) -> Any:
    while scope.parent is not None:
        scope = scope.parent
    return scope


def variables_of(scope: Any) -> dict[str, Any]:
    """The live collections of a scope without a parent, which its rewound copies share."""
    return scope._variables


# NNX

# Flax passes over attributes with this prefix when it lists those of a module.
LABEL = "_pytree__mpjax_label"


def is_nnx_object(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def is_hijax(variable: Any) -> bool:
    return isinstance(variable, variablelib.HijaxVariable) or bool(variable.hijax)


def attributes_of(node: nnx.Pytree) -> dict[str, Any]:
    return {name: value for name, value in vars(node).items() if name != "_pytree__state"}


def empty_node(like: Any, cls: type) -> Any:
    """A node without attributes that may be changed at the current trace level."""
    node: Any = object.__new__(cls)
    state = like._pytree__state
    vars(node)["_pytree__state"] = pytreelib.PytreeState(state.initializing, state.is_setup)
    return node


def copy_variable(variable: nnx.Variable[Any], value: Any) -> nnx.Variable[Any]:
    """A Variable that may be changed at the current trace level. A Ref stays shared."""
    return variable.from_metadata(value, variable.get_metadata())


def may_change(item: Any) -> bool:
    """False for an object that a transformation closed over."""
    if isinstance(item, nnx.Variable):
        return item._can_update
    return item._pytree__state.trace_state.is_valid()


def belongs_to_this_trace(item: Any) -> bool:
    """True for an NNX object that was made at the current trace level."""
    if issubclass(type(item), nnx.Variable):
        return item._trace_state.is_valid()
    return issubclass(type(item), nnx.Pytree) and may_change(item)


def move_to_this_trace(item: Any) -> None:
    holder = item if isinstance(item, nnx.Variable) else item._pytree__state
    object.__setattr__(holder, "_trace_state", tracers.TraceState())


def pytree_class_kwargs(cls: Any) -> dict[str, Any]:
    return {} if issubclass(cls, nnx.bridge.Module) else {"pytree": cls._pytree__is_pytree}


def label_of(node: Any) -> Any:
    """`None` while the node is in `__init__`."""
    return vars(node).get(LABEL)


def set_label(node: Any, label: Any) -> None:
    vars(node)[LABEL] = label
    vars(node)["_pytree__nodes"] = node._pytree__nodes.update({LABEL: False})


# The bridges


def bridged_module(bridge: nnx.bridge.ToNNX) -> nn.Module:
    return bridge.to_nnx__module


def is_unclaimed_state(value: Any) -> bool:
    """True for what a `bridge.Module` holds for a submodule that it has yet to make."""
    return isinstance(value, bridge_module.ModuleState)


def has_run_setup(module: nnx.bridge.Module) -> bool:
    return module._pytree__state.is_setup


def before_setattr(cls: Any, hook: Callable[[Any, str, Any], None]) -> None:
    """A `bridge.Module` loads and sets up a submodule when it is assigned."""

    def _setattr(self: Any, name: str, value: Any) -> None:
        hook(self, name, value)
        super(cls, self)._setattr(name, value)

    cls._setattr = _setattr


def share_automatic_names(cls: type, base: type) -> bool:
    """Call as a `bridge.Module` is built. False if the name that it has been given is taken."""
    context = bridge_module.current_context()
    if context is None or (count := context.type_counter.get(cls, 0)) == 0:
        return True
    counters: dict[Any, int] = context.type_counter
    if counters.get((cls,), 0) == count:  # this one was given a name
        return True
    is_free = counters[base] < count
    counters[base] = counters[cls,] = count
    return is_free
