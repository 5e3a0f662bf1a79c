"""Giving an NNX module or class a policy."""

import functools
from typing import Any

from flax import nnx

from mpjax import _rules, _subclasses
from mpjax._compat import flax_internals
from mpjax._dtypes import PyTree
from mpjax._nnx import bridge_module
from mpjax._nnx.assignment import CONTAINERS, Assignment, is_linen_class
from mpjax._nnx.methods import Resolved, covered
from mpjax._rules import Carried, InForce

_LIBRARY = (nnx.Module, nnx.bridge.Module, *CONTAINERS)
_NOT_COMPUTING = frozenset({"set_view", "set_mode"})


def with_policy(module: nnx.Module | type, carried: Carried) -> object:
    if isinstance(module, type):
        return subclass(module, Resolved(carried.policy, False, carried))
    if isinstance(module, nnx.bridge.Module) and module.scope is not None:
        raise TypeError(
            f"This {type(module).__name__} belongs to its parent already, which would not store "
            "the variables of a copy. Wrap its class: with_policy(cls, policy)(...)."
        )
    return _checked(module, carried).copy(subclass)


def with_paths(leaf: PyTree) -> object:
    """For audit: an NNX module without a policy, made to report its paths."""
    is_plain = isinstance(leaf, nnx.Module) and _subclasses.tag_of(leaf) is None
    return Assignment(leaf, None, InForce()).copy(subclass) if is_plain else leaf


def _checked(module: nnx.Module, carried: Carried) -> Assignment:
    assignment = Assignment(module, carried, InForce())
    if isinstance(module, nnx.bridge.Module):  # which checks its rules once it has run
        return assignment
    # As in Linen's own `apply`, nothing tells which classes a bridged model holds.
    rules = tuple(rule for rule in carried.rules if not is_linen_class(rule[0]))
    for selector in _rules.unmatched(rules, assignment.modules):
        error = _rules.unmatched_error(selector, type(module).__name__, assignment.modules)
        if any(cls and issubclass(cls, nnx.bridge.ToNNX) for _, cls in assignment.modules):
            error.add_note(
                "Inside a ToNNX, a pattern must name a module that has variables: call "
                "lazy_init first."
            )
        raise error
    return assignment


def subclass(cls: type, tag: Resolved) -> type:
    return _subclasses.subclass(cls, tag, _populate, **flax_internals.pytree_class_kwargs(cls))


def _populate(cls: Any, base: Any) -> None:
    if issubclass(base, nnx.bridge.Module):
        cls.__init__, cls.__eq__ = base.__init__, base.__eq__  # it has made a dataclass of `cls`
        bridge_module.populate(cls, base, subclass)
    _cover_methods(cls)

    def init_subclass(derived: Any, **kwargs: object) -> None:
        super(cls, derived).__init_subclass__(**kwargs)
        _cover_methods(derived)

    cls.__init_subclass__ = classmethod(init_subclass)


def _cover_methods(cls: Any) -> None:
    for name, method in _subclasses.model_methods(cls, _library_names(cls)):
        if not hasattr(method, "mpjax_covers"):
            setattr(cls, name, covered(method))
    construct = cls.__init__

    @functools.wraps(construct)
    def init(self: nnx.Module, /, *args: object, **kwargs: object) -> None:
        construct(self, *args, **kwargs)
        tag = _subclasses.tag_of(self)
        if type(self) is cls and tag.policy:  # the outermost `__init__` has ended
            bridge_module.require_own_name(self)
            assignment = _checked(self, tag.carried or Carried(tag.policy))
            assignment.copy(subclass, in_place=True)

    cls.__init__ = init


def _library_names(cls: type) -> set[str]:
    names = {name for base in _LIBRARY if issubclass(cls, base) for name in dir(base)}
    return names | _NOT_COMPUTING | ({"setup"} if issubclass(cls, nnx.bridge.Module) else set())
