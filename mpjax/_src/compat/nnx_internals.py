"""What mpjax needs of Flax NNX beyond its public interface, named by purpose."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
from flax import nnx
from flax.nnx import pytreelib, tracers, variablelib
from flax.nnx.bridge import module as bridge_module

from mpjax._src.util.dtypes import PyTree
from mpjax._src.util.trees import Kwargs

STATEFUL_TYPES = nnx.Pytree, nnx.Variable
# Flax skips attributes with the prefix `_pytree__` when it lists a module's attributes. Pickles
# store this name.
LABEL = "_pytree__mpjax_label"


def is_nnx_object(value: object) -> bool:
    return isinstance(value, STATEFUL_TYPES)


def is_users_attribute(name: str) -> bool:
    return name != "scope" and not name.startswith("_pytree__")


def is_hijax(variable: nnx.Variable[PyTree]) -> bool:
    return isinstance(variable, variablelib.HijaxVariable) or bool(variable.hijax)


def attributes_of(node: nnx.Pytree) -> dict[str, PyTree]:
    return {name: value for name, value in vars(node).items() if name != "_pytree__state"}


def empty_node(like: nnx.Pytree, cls: type) -> nnx.Pytree:
    """Returns a node of class `cls` with no attributes, mutable at the current trace level."""
    node: nnx.Pytree = object.__new__(cls)
    state = like._pytree__state
    vars(node)["_pytree__state"] = pytreelib.PytreeState(state.initializing, state.is_setup)
    return node


def copy_variable(variable: nnx.Variable[PyTree], value: object) -> nnx.Variable[PyTree]:
    """Copies a Variable with a new value, mutable at the current trace level. Refs are shared."""
    return variable.from_metadata(value, variable.get_metadata())


def may_change(item: nnx.Pytree | nnx.Variable[PyTree]) -> bool:
    """False for an object that a transformation closed over, which NNX forbids writing to."""
    if isinstance(item, nnx.Variable):
        return item._can_update
    return item._pytree__state.trace_state.is_valid()


def belongs_to_this_trace(item: PyTree) -> bool:
    """True for an NNX object that was made at the current trace level."""
    if issubclass(type(item), nnx.Variable):
        return item._trace_state.is_valid()
    return issubclass(type(item), nnx.Pytree) and may_change(item)


def move_to_this_trace(item: nnx.Pytree | nnx.Variable[PyTree]) -> None:
    """Lets an object that was made in an inner trace be changed at the current level."""
    holder = item if isinstance(item, nnx.Variable) else item._pytree__state
    object.__setattr__(holder, "_trace_state", tracers.TraceState())


def pytree_class_kwargs(cls: type[nnx.Pytree]) -> dict[str, PyTree]:
    """Returns the class keywords that make a subclass a pytree only if its base is one."""
    return {} if issubclass(cls, nnx.bridge.Module) else {"pytree": cls._pytree__is_pytree}


def label_of(node: object) -> Any:
    """Returns the `Label` of a wrapped module, or `None` while it is in `__init__`."""
    return vars(node).get(LABEL)


def set_label(node: Any, label: object) -> None:
    """Stores a label as a static attribute, which Flax does not show."""
    vars(node)[LABEL] = label
    vars(node)["_pytree__nodes"] = node._pytree__nodes.update({LABEL: False})


# The bridges


def bridged_module(bridge: nnx.bridge.ToNNX) -> nn.Module:
    return bridge.to_nnx__module


def is_unclaimed_state(value: object) -> bool:
    """Whether a value is the state that a `bridge.Module` holds for a submodule not yet built."""
    return isinstance(value, bridge_module.ModuleState)


def has_run_setup(module: nnx.bridge.Module) -> bool:
    return module._pytree__state.is_setup


def is_initialising(apply_kwargs: Kwargs) -> bool:
    """Whether a `bridge.Module`'s `apply` has been called by its `init`."""
    return bool(apply_kwargs.get("_initialize"))


def before_setattr(cls: Any, hook: Callable[[nnx.bridge.Module, str, object], None]) -> None:
    """Calls `hook` before a `bridge.Module` loads and sets up a submodule that it is assigned."""

    def _setattr(self: nnx.bridge.Module, name: str, value: object) -> None:
        hook(self, name, value)
        super(cls, self)._setattr(name, value)

    cls._setattr = _setattr


def share_automatic_names(cls: type, base: type) -> bool:
    """Makes `cls` and `base` share one counter for the automatic names of `bridge.Module`s.

    Call it while a module is being built. Returns False if that module's automatic name is already
    taken.
    """
    context = bridge_module.current_context()
    if context is None or (count := context.type_counter.get(cls, 0)) == 0:
        return True
    counters: dict[Any, int] = context.type_counter
    if counters.get((cls,), 0) == count:  # this one was given a name
        return True
    is_free = counters[base] < count
    counters[base] = counters[cls,] = count
    return is_free
