"""Giving a Linen module or class a policy."""

import functools
import inspect
from collections.abc import Hashable
from typing import Any

import flax.linen as nn

from mpjax import _frameworks, _objects, _subclasses
from mpjax._boundary import call, widening
from mpjax._compat import flax_internals
from mpjax._dtypes import PyTree
from mpjax._engine.jaxprs import regions
from mpjax._linen import lineage, methods
from mpjax._linen.position import Inherited, Position, descend
from mpjax._rules import Carried, is_within
from mpjax._trees import Args, Function, Kwargs, map_leaves

_HANDED_OUT = "_mpjax_handed_out"


def with_policy(module: nn.Module | type, carried: Carried) -> object:
    if isinstance(module, type):
        return _subclasses.subclass(module, carried, _populate)
    return _recast(module, carried)


def _recast(module: nn.Module, tag: Hashable) -> nn.Module:
    new = flax_internals.recast(module, _subclasses.subclass(type(module), tag, _populate))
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
    if base.apply is nn.Module.apply and not widening.is_asked_by(_subclasses.tag_of(cls).policy):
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

    return call.untraced(initialise, (self, args, kwargs))


@functools.wraps(nn.Module.apply)
def _apply_as_stored(self: nn.Module, variables: PyTree, *args: PyTree, **kwargs: PyTree) -> object:
    return nn.Module.apply(self, widening.undo_grad(variables), *args, **kwargs)


def _enter(module: nn.Module, name: str, method: Function, args: Args, kwargs: Kwargs) -> object:
    return _returned(module, methods.enter(module, name, method, args, kwargs))


def _covered(name: str, method: Function) -> Function:
    @functools.wraps(method)
    def covered(self: nn.Module, *args: object, **kwargs: object) -> object:
        if self.scope is None:
            return method(self, *args, **kwargs)
        bound = functools.partial(method, self)
        return _returned(self, methods.call_unintercepted(self, name, bound, args, kwargs))

    return covered


def _getattribute(self: nn.Module, name: str) -> object:
    value = object.__getattribute__(self, name)
    return _handed_out(self, name, value) if name in _objects.dict_of(self) else value


def _getattr(base: type[nn.Module]) -> Function:
    def __getattr__(self: nn.Module, name: str) -> object:
        return _handed_out(self, name, base.__getattr__(self, name))

    return __getattr__


def _is_called_from_outside(owner: nn.Module) -> bool:
    """Within a call, the interceptor gives submodules their policies."""
    is_bound = _objects.dict_of(owner).get("scope") is not None
    return is_bound and methods.current_position() is None and not flax_internals.is_in_setup(owner)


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

    results = [_frameworks.map_arrays(inheriting, result)]
    search = _objects.Search(results, flax_internals.is_flax_object)
    if not search.sealed():
        search.replace({key: inheriting(target) for key, target in search.targets.items()})
    return results[0]


def _is_bound(value: object) -> bool:
    return isinstance(value, nn.Module) and value.scope is not None


def _set_up_anew(owner: nn.Module, old: nn.Module) -> nn.Module | None:
    """The module in the place of one that a traced `setup` made, and so has lost its parents."""
    scopes = (flax_internals.top_scope(flax_internals.scope_of(module)) for module in (owner, old))
    above = [each for each in lineage.ancestors(owner) if is_within(old.path, each.path)]
    if len({id(flax_internals.variables_of(scope)) for scope in scopes}) > 1 or not above:
        return None
    found = above[-1]
    for name in old.path[len(found.path) :]:
        if (child := flax_internals.child_named(found, name, run_setup=True)) is None:
            return None
        found = _inheriting(found, child)
    return found if issubclass(type(found), _subclasses.original(type(old))) else None


def _inheriting(owner: nn.Module, child: PyTree) -> PyTree:
    if not _is_bound(child) or _subclasses.tag_of(child):
        return child
    # The owner keeps the copy alive, since its own submodules hold it only weakly.
    made = _objects.dict_of(owner).setdefault(_HANDED_OUT, {})
    if child.path not in made or made[child.path][0] is not child:
        is_own = is_within(child.path, owner.path)
        position, _ = descend(descend(Position(), owner)[0] if is_own else Position(), child)
        if position.policy is None:
            return child
        tag = Inherited(position.policy, position.rule_sets(child.path))
        made[child.path] = child, _recast(child, tag)
    return made[child.path][1]
