"""Giving an NNX module or class a policy."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import jmp
from flax import nnx

from mpjax import _boundary, _rules, _subclasses
from mpjax._compat import flax_internals
from mpjax._dtypes import cast, is_float
from mpjax._nnx import graph
from mpjax._nnx.methods import Label, Resolved, covered
from mpjax._rules import Carried, Path, RuleSet

_CONTAINERS = (nnx.List, nnx.Dict)
_NOT_COMPUTING = frozenset({"set_view", "set_mode"})


def carried_by(module: Any) -> Carried | None:
    tag = _subclasses.tag_of(module)
    return tag and tag.carried


def with_policy(module: Any, carried: Carried) -> Any:
    if isinstance(module, type):
        return _subclass(module, Resolved(carried.policy, False, carried))
    return _Plan(module, carried).copy(module)


def with_paths(value: Any) -> Any:
    """For audit: an NNX module without a policy, made to report its paths."""
    is_plain = isinstance(value, nnx.Module) and _subclasses.tag_of(value) is None
    return _Plan(value, None).copy(value) if is_plain else value


@dataclasses.dataclass(frozen=True)
class _Visit:
    node: Any
    path: Path
    tag: Resolved


class _Plan:
    """The policy of each module in a graph, and the dtype of each parameter."""

    def __init__(self, root: Any, carried: Carried | None) -> None:
        self._chosen: dict[int, _Visit] = {}
        self._dtypes: dict[int, Any] = {}
        self._visit(root, (), (), None, carried, frozenset())

    def copy(self, root: Any, into: Any = None) -> Any:
        known = None if into is None else {id(root): into}
        copier = graph.Copier(self._variable, self._class, known)
        if into is not None:
            vars(into).update(copier(flax_internals.attributes_of(root)))
        copy = copier(root)
        for visit in self._chosen.values():
            if _is_covered(visit.node):
                label = Label("/".join(visit.path))
                flax_internals.set_label(copier.copies[id(visit.node)], label)
        return copy

    def _visit(
        self,
        node: Any,
        path: Path,
        rule_sets: tuple[RuleSet, ...],
        inherited: jmp.Policy | None,
        carried: Carried | None,
        ancestors: frozenset[int],
    ) -> list[tuple[Path, type]]:
        rule_sets = _rules.enter(rule_sets, carried)
        own = _rules.choose(rule_sets, type(node), carried)
        policy = own or inherited
        # A module at several paths is one object: the first path that gives it a policy decides.
        earlier = self._chosen.get(id(node))
        decides = earlier is None or (earlier.tag.is_inherited and own is not None)
        if decides:
            self._chosen[id(node)] = _Visit(node, path, Resolved(policy, own is None, carried))
        modules: list[tuple[Path, type]] = [((), type(node))]
        for names, child in graph.children(node):
            if isinstance(child, nnx.Variable):
                if policy is not None:
                    self._choose_dtype(child, node, policy, decides and earlier is not None)
            elif id(child) not in ancestors | {id(node)}:
                below = tuple(rule_set.below(names) for rule_set in rule_sets)
                found = self._visit(
                    child, path + names, below, policy, carried_by(child), ancestors | {id(node)}
                )
                modules += [(names + rest, cls) for rest, cls in found]
        for selector in _rules.unmatched(carried.rules if carried else (), modules):
            raise _rules.unmatched_error(selector, type(node), modules)
        return modules

    def _choose_dtype(self, variable: Any, owner: Any, policy: jmp.Policy, overrule: bool) -> None:
        _boundary.require_available(policy)
        if isinstance(owner, nnx.BatchNorm) and isinstance(variable, nnx.Param | nnx.BatchStat):
            is_double = getattr(variable.get_raw_value(), "dtype", None) == jnp.float64
            self._dtypes[id(variable)] = jnp.float64 if is_double else jnp.float32
        elif isinstance(variable, nnx.Param) and (overrule or id(variable) not in self._dtypes):
            self._dtypes[id(variable)] = policy.param_dtype

    def _class(self, node: Any) -> type:
        if not _is_covered(node):
            return type(node)
        return _subclass(type(node), self._chosen[id(node)].tag)

    def _variable(self, variable: Any) -> Any:
        if (dtype := self._dtypes.get(id(variable))) is None:
            return variable
        raw = variable.get_raw_value()
        old = raw[...] if isinstance(raw, jax.Ref) else raw
        new = jax.tree.map(lambda leaf: _stored_as(leaf, dtype), old)
        is_same = all(
            a is b for a, b in zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
        )
        return variable if is_same else variable.copy(new)


def _stored_as(value: Any, dtype: Any) -> Any:
    is_abstract = isinstance(value, jax.ShapeDtypeStruct)  # from `nnx.eval_shape`
    if is_abstract and value.dtype != dtype and is_float(jnp.zeros((), value.dtype)):
        return value.update(dtype=dtype)
    return cast(value, dtype)


def _is_covered(node: Any) -> bool:
    return isinstance(node, nnx.Module) and type(node) not in _CONTAINERS


def _subclass(cls: type, tag: Resolved) -> type:
    return _subclasses.subclass(cls, tag, _populate, **flax_internals.pytree_class_kwargs(cls))


def _populate(cls: Any, base: Any) -> None:
    _cover_methods(cls)

    def init_subclass(subclass: Any, **kwargs: Any) -> None:
        super(cls, subclass).__init_subclass__(**kwargs)
        _cover_methods(subclass)

    cls.__init_subclass__ = classmethod(init_subclass)


def _cover_methods(cls: Any) -> None:
    for name, method in _model_methods(cls):
        if not hasattr(method, "mpjax_covers"):
            setattr(cls, name, covered(method))
    construct = cls.__init__

    @functools.wraps(construct)
    def init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        tag = _subclasses.tag_of(self)
        if type(self) is cls and tag.policy:  # the outermost `__init__` has ended
            _Plan(self, tag.carried or Carried(tag.policy)).copy(self, into=self)

    cls.__init__ = init


def _model_methods(cls: type) -> Iterator[tuple[str, Any]]:
    library = {
        name for base in (nnx.Module, *_CONTAINERS) if issubclass(cls, base) for name in dir(base)
    }
    for name in dir(cls):
        method = inspect.getattr_static(cls, name)
        is_special = name.startswith("__") and name.endswith("__")
        if name != "__call__" and (is_special or name in library or name in _NOT_COMPUTING):
            continue
        if _binds_like_a_function(method) and not inspect.isgeneratorfunction(method):
            yield name, method


def _binds_like_a_function(attribute: Any) -> bool:
    """True for plain methods, and for those decorated with `jax.jit` or `nnx.jit`."""
    return inspect.isfunction(attribute) or (
        callable(attribute)
        and hasattr(attribute, "__get__")
        and hasattr(attribute, "__wrapped__")
        and not isinstance(attribute, staticmethod | classmethod | type)
    )
