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

from mpjax._src.util.dtypes import PyTree
from mpjax._src.util.trees import Function, Kwargs

# Modules, and the holders of their variables.
LINEN_TYPES = nn.Module, linen_scope.Scope, linen_scope.Variable
NNX_TYPES = nnx.Pytree, nnx.Variable


def is_flax_object(value: object) -> bool:
    return issubclass(type(value), (LINEN_TYPES, NNX_TYPES))


def is_users_attribute(name: str) -> bool:
    return name != "scope" and not name.startswith("_pytree__")


# Linen

# The methods in which WeightNorm and SpectralNorm get a path and a variable of their layer.
WEIGHT_NORMALISERS = ("_l2_normalize", "_spectral_normalize")
# The attributes by which Linen itself leads from one module to others.
LINKS = "parent", "_parent_ref", "_compact_name_scope_modules"
# They are compact, but make no submodules.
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
    """Runs `around(module, name, call, args, kwargs)` for each method, even one of a base."""

    def call_method(self: nn.Module, fun: Function, args: object, kwargs: object) -> object:
        def call(*args: object, **kwargs: object) -> object:
            return nn.Module._call_wrapped_method(self, fun, args, kwargs)

        return around(self, linen_module._get_fn_name(fun), call, args, kwargs)

    cls._call_wrapped_method = call_method


def running_module() -> nn.Module | None:
    return linen_module._context.module_stack[-1]


def interceptors() -> list[Function]:
    return list(linen_module._global_interceptor_stack)


def is_in_setup(module: nn.Module) -> bool:
    return module._state.in_setup


def field_names(module: nn.Module) -> list[str]:
    return [field.name for field in dataclasses.fields(module)]


def fields_of(module: nn.Module) -> dict[str, PyTree]:
    """What it was built with, apart from its place."""
    names = (name for name in field_names(module) if name not in ("parent", "name"))
    return {name: vars(module).get(name) for name in names}


def with_field_modules(module: nn.Module) -> list[nn.Module]:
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


def bound_children(module: nn.Module, *, run_setup: bool = False) -> list[nn.Module]:
    if run_setup:
        module._try_setup()
    children = module._state.children.values()
    return [child for child in children if isinstance(child, nn.Module) and child.scope is not None]


def escapes_interceptors(method: Function) -> bool:
    """True for `nn.nowrap` methods, and for those that a lifted transform has wrapped."""
    if hasattr(method, "nowrap"):
        return not hasattr(method, "compact_name_scope")
    is_wrapped = hasattr(method, "method_handler_wrapped")
    return is_wrapped and method.__code__.co_name != "wrapped_module_method"


def is_jitted(method: Function) -> bool:
    """True under `nn.jit`, which may answer from its cache and run nothing."""
    return escapes_interceptors(method) and "trafo_fn" in method.__code__.co_freevars


def recast(module: nn.Module, cls: type) -> nn.Module:
    """A module of class `cls` with the same fields, name and variables, not yet set up."""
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
    return recast(module.clone(_deep_clone=True, _reset_names=True, name=None), cls)


def setup_undoer(module: nn.Module) -> Callable[[], None]:
    """Call as `setup` begins. The result makes the module run `setup` again when next needed."""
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
    """The result frees the names that a module has since given to submodules and variables."""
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
    """The live collections of a scope without a parent, which its rewound copies share."""
    return scope._variables


# NNX

# Flax passes over attributes with this prefix when it lists those of a module.
LABEL = "_pytree__mpjax_label"


def is_nnx_object(value: object) -> bool:
    return isinstance(value, NNX_TYPES)


def is_hijax(variable: nnx.Variable[PyTree]) -> bool:
    return isinstance(variable, variablelib.HijaxVariable) or bool(variable.hijax)


def attributes_of(node: nnx.Pytree) -> dict[str, PyTree]:
    return {name: value for name, value in vars(node).items() if name != "_pytree__state"}


def empty_node(like: nnx.Pytree, cls: type) -> nnx.Pytree:
    """A node without attributes that may be changed at the current trace level."""
    node: nnx.Pytree = object.__new__(cls)
    state = like._pytree__state
    vars(node)["_pytree__state"] = pytreelib.PytreeState(state.initializing, state.is_setup)
    return node


def copy_variable(variable: nnx.Variable[PyTree], value: object) -> nnx.Variable[PyTree]:
    """A Variable that may be changed at the current trace level. A Ref stays shared."""
    return variable.from_metadata(value, variable.get_metadata())


def may_change(item: nnx.Pytree | nnx.Variable[PyTree]) -> bool:
    """False for an object that a transformation closed over."""
    if isinstance(item, nnx.Variable):
        return item._can_update
    return item._pytree__state.trace_state.is_valid()


def belongs_to_this_trace(item: PyTree) -> bool:
    """True for an NNX object that was made at the current trace level."""
    if issubclass(type(item), nnx.Variable):
        return item._trace_state.is_valid()
    return issubclass(type(item), nnx.Pytree) and may_change(item)


def move_to_this_trace(item: nnx.Pytree | nnx.Variable[PyTree]) -> None:
    holder = item if isinstance(item, nnx.Variable) else item._pytree__state
    object.__setattr__(holder, "_trace_state", tracers.TraceState())


def pytree_class_kwargs(cls: type[nnx.Pytree]) -> dict[str, PyTree]:
    return {} if issubclass(cls, nnx.bridge.Module) else {"pytree": cls._pytree__is_pytree}


def label_of(node: object) -> Any:
    """`None` while the node is in `__init__`."""
    return vars(node).get(LABEL)


def set_label(node: nnx.Pytree, label: object) -> None:
    vars(node)[LABEL] = label
    vars(node)["_pytree__nodes"] = node._pytree__nodes.update({LABEL: False})


# The bridges


def bridged_module(bridge: nnx.bridge.ToNNX) -> nn.Module:
    return bridge.to_nnx__module


def is_unclaimed_state(value: object) -> bool:
    """True for what a `bridge.Module` holds for a submodule that it has yet to make."""
    return isinstance(value, bridge_module.ModuleState)


def has_run_setup(module: nnx.bridge.Module) -> bool:
    return module._pytree__state.is_setup


def is_initialising(apply_kwargs: Kwargs) -> bool:
    """A `bridge.Module`'s `init` calls its `apply`."""
    return bool(apply_kwargs.get("_initialize"))


def before_setattr(cls: Any, hook: Callable[[nnx.bridge.Module, str, object], None]) -> None:
    """A `bridge.Module` loads and sets up a submodule when it is assigned."""

    def _setattr(self: nnx.bridge.Module, name: str, value: object) -> None:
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
