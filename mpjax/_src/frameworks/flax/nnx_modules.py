"""Choosing the policy of each module in an NNX graph, and the dtype of each parameter.

`nnx.bridge.Module`, which makes its parameters and submodules as it runs, as Linen does.

Giving an NNX module or class a policy.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeGuard

import flax.linen as nn
import jax
import jax.numpy as jnp
import jmp
from flax import nnx
from jax.typing import DTypeLike

from mpjax._src.call import tracing, widening
from mpjax._src.call.arguments import require_available
from mpjax._src.compat import flax_internals
from mpjax._src.frameworks.flax import nnx_state
from mpjax._src.frameworks.flax.nnx_methods import Label, Resolved, covered
from mpjax._src.ir import regions
from mpjax._src.ir.regions import Origin
from mpjax._src.policy import FLOAT32_POLICY
from mpjax._src.rules import (
    Carried,
    InForce,
    Path,
    patterns,
    require_matched,
    unmatched,
    unmatched_error,
)
from mpjax._src.util import subclasses
from mpjax._src.util.context import setting
from mpjax._src.util.dtypes import HALF, PyTree, cast, is_half, stored_as
from mpjax._src.util.trees import Function, map_leaves

CONTAINERS = (nnx.List, nnx.Dict)
# These make their submodules as they run, so they keep the rules that are in force.
_LAZY = (nnx.bridge.ToNNX, nnx.bridge.Module)


@dataclasses.dataclass(frozen=True)
class _Visit:
    node: nnx.Pytree
    path: Path
    tag: Resolved


class Assignment:
    """`modules` has the path and class of each module; of Linen's, the class is not known."""

    def __init__(self, root: nnx.Pytree, carried: Carried | None, start: InForce) -> None:
        self.modules: list[tuple[Path, type | None]] = []
        self._root = root
        self._chosen: dict[int, _Visit] = {}
        self._dtypes: dict[int, DTypeLike | None] = {}
        self._revisits: set[Hashable] = set()
        self._ancestors: set[int] = set()
        self._has_widened = False
        self._visit(root, carried, start)

    def copy(self, subclass: Callable[[type, Resolved], type], *, in_place: bool = False) -> PyTree:
        """With `in_place` the root itself is changed, and only what it holds is copied."""

        def class_of(node: nnx.Pytree) -> type:
            if not _is_covered(node):
                return type(node)
            return subclass(type(node), self._chosen[id(node)].tag)

        root = self._root
        copier = nnx_state.Copier(self._variable, class_of)
        copy = copier.into_itself(root) if in_place else copier(root)
        for visit in self._chosen.values():
            if _is_covered(visit.node):
                label = Label("/".join(visit.path), self._has_widened)
                flax_internals.set_label(copier.copies[id(visit.node)], label)
        return copy

    def _visit(self, node: nnx.Pytree, carried: Carried | None, above: InForce) -> None:
        here, own = above.at(type(node), carried)
        self.modules.append((here.path, type(node)))
        # A module at several paths is one object: the first path that gives it a policy decides.
        earlier = self._chosen.get(id(node))
        decides = earlier is None or (earlier.tag.is_inherited and own is not None)
        if decides:
            self._chosen[id(node)] = _Visit(node, here.path, _tag(node, here, own, carried))
        elif self._is_nothing_new(node, here):
            return
        variables = {}
        self._ancestors.add(id(node))
        for names, child in nnx_state.children(node):
            if isinstance(child, nnx.Variable):
                variables[names] = child
            elif id(child) not in self._ancestors:
                self._visit(child, subclasses.carried_by(child), here.below(names))
        self._ancestors.remove(id(node))
        overrules = decides and earlier is not None
        if isinstance(node, nnx.bridge.ToNNX):
            self._visit_linen(flax_internals.bridged_module(node), variables, here, overrules)
        else:
            for variable in variables.values():
                self._choose(variable, here.policy, isinstance(node, nnx.BatchNorm), overrules)

    def _is_nothing_new(self, node: nnx.Pytree, here: InForce) -> bool:
        """Whether the rules stand as on an earlier path to it. There may be very many paths."""
        key = id(node), here.policy, tuple(rule_set.progress() for rule_set in here.rule_sets)
        is_known = key in self._revisits
        self._revisits.add(key)
        return is_known

    def _visit_linen(
        self,
        module: nn.Module,
        variables: dict[Path, nnx.Variable[PyTree]],
        start: InForce,
        overrules: bool,
    ) -> None:
        """Its submodules exist only while it runs, but its variables have their paths."""
        tag = subclasses.tag_of(module)
        top, _ = start.at(type(module), tag if isinstance(tag, Carried) else None)
        self.modules.append((top.path, type(module)))
        for (*names, _), variable in variables.items():
            here = top
            for name in names:
                here, _ = here.below((name,)).at(None, None)
                self.modules.append((here.path, None))
            statistics = (variables.get((*names, name)) for name in ("mean", "var"))
            is_batchnorm = all(isinstance(each, nnx.BatchStat) for each in statistics)
            self._choose(variable, here.policy, is_batchnorm, overrules)
            if names and isinstance(variable, nnx.Param) and not is_batchnorm and here.policy:
                _require_same_storage(here, here.policy)

    def _choose(
        self,
        variable: nnx.Variable[PyTree],
        policy: jmp.Policy | None,
        in_batchnorm: bool,
        overrules: bool,
    ) -> None:
        if policy is None:
            return
        require_available(policy)
        if in_batchnorm and isinstance(variable, nnx.Param | nnx.BatchStat):
            is_double = getattr(variable.get_raw_value(), "dtype", None) == jnp.float64
            self._dtypes[id(variable)] = jnp.float64 if is_double else jnp.float32
        elif isinstance(variable, nnx.Param) and (overrules or id(variable) not in self._dtypes):
            self._dtypes[id(variable)] = policy.param_dtype

    def _variable(self, variable: nnx.Variable[PyTree]) -> object:
        if (dtype := self._dtypes.get(id(variable))) is None:
            return variable
        raw, old = variable.get_raw_value(), nnx_state.read(variable)
        new = map_leaves(lambda leaf: stored_as(leaf, dtype), old)
        if isinstance(variable, nnx.Param) and jnp.dtype(dtype) not in HALF:
            self._has_widened |= any(map(is_half, jax.tree.leaves(old)))
        if new is old:
            return variable
        return flax_internals.copy_variable(variable, new) if old is raw else variable.copy(new)


def _tag(
    node: nnx.Pytree, here: InForce, own: jmp.Policy | None, carried: Carried | None
) -> Resolved:
    tag = Resolved(here.policy, own is None, carried)
    if isinstance(node, _LAZY):
        return dataclasses.replace(tag, rule_sets=here.rule_sets)
    if isinstance(node, nnx.BatchNorm) and here.policy and not widening.is_asked_by(here.policy):
        held = (v.get_raw_value() for v in vars(node).values() if isinstance(v, nnx.Variable))
        dtype = jnp.result_type(*(value.dtype for value in held if hasattr(value, "dtype")))
        earlier = subclasses.tag_of(node)
        return dataclasses.replace(tag, half=dtype if dtype in HALF else earlier and earlier.half)
    return tag


def is_linen_class(selector: object) -> TypeGuard[type]:
    return isinstance(selector, type) and issubclass(selector, nn.Module)


def _require_same_storage(here: InForce, policy: jmp.Policy) -> None:
    for rule_set in here.rule_sets:
        for selector, rule in rule_set.rules:
            if not is_linen_class(selector) or issubclass(selector, nn.BatchNorm):
                continue
            if rule.param_dtype != policy.param_dtype:
                raise ValueError(
                    f"The rule for {selector} has another param dtype than {'/'.join(here.path)!r}"
                    ", and the classes inside a ToNNX are not known until it runs. Use a path "
                    "pattern for that rule, or wrap the Linen module before you bridge it."
                )


def _is_covered(node: nnx.Pytree) -> bool:
    return isinstance(node, nnx.Module) and type(node) not in CONTAINERS


_made = contextvars.ContextVar[list[tuple[Path, type | None]]]("made")


def populate(cls: Any, base: Any, subclass: Callable[[type, Resolved], type]) -> None:
    tag: Resolved = subclasses.tag_of(cls)

    def attach(parent: nnx.bridge.Module, name: str, value: object) -> None:
        if (label := flax_internals.label_of(parent)) is None or parent.scope is None:
            return
        here = InForce(label.names, tag.rule_sets, tag.policy)
        for names, child in nnx_state.held_as(name, value):
            if isinstance(child, nnx.Module):
                assignment = Assignment(child, subclasses.carried_by(child), here.below(names))
                assignment.copy(subclass, in_place=True)
                _made.get([]).extend(assignment.modules)

    def param(
        self: nnx.bridge.Module, name: str, init_fn: Function, *args: object, **kwargs: object
    ) -> PyTree:
        def draw(*args: object, **kwargs: object) -> object:
            with regions.mark_policy(FLOAT32_POLICY, Origin.INITIALIZER):
                drawn, dtype = init_fn(*args, **kwargs), tag.policy and tag.policy.param_dtype
                return drawn if dtype is None else jax.tree.map(lambda x: cast(x, dtype), drawn)

        variable = base.param(self, name, draw, *args, **kwargs)
        # The loan has widened those that the module had when the call began.
        if widening.is_on() and is_half(raw := variable.get_raw_value()) and _is_set_up(self):
            return flax_internals.copy_variable(variable, widening.of_parameter(raw, True))
        return variable

    def apply(self: nnx.bridge.Module, *args: object, **kwargs: object) -> object:
        is_init = flax_internals.is_initialising(kwargs)

        def run() -> object:
            with regions.deferring() if is_init else contextlib.nullcontext():
                return base.apply(self, *args, **kwargs)

        with _checking_rules(self, is_init, kwargs.get("method", "__call__") == "__call__"):
            return tracing.untraced(run, (args, kwargs)) if is_init else run()

    flax_internals.before_setattr(cls, attach)
    cls.param, cls.apply = param, apply


def require_own_name(module: nnx.Module) -> None:
    """Flax counts automatic names for each class, and ours has the name of its base."""
    cls = type(module)
    if isinstance(module, nnx.bridge.Module) and not flax_internals.share_automatic_names(
        cls, subclasses.original(cls)
    ):
        raise ValueError(
            f"This {cls.__name__} would share its automatic name, and so its variables, with "
            "one that has another policy. Give it a `name=`."
        )


def _is_set_up(module: nnx.bridge.Module) -> bool:
    return not hasattr(module, "setup") or flax_internals.has_run_setup(module)


@contextlib.contextmanager
def _checking_rules(
    module: nnx.bridge.Module, is_init: bool, is_whole_call: bool
) -> Iterator[None]:
    with setting(_made, Assignment(module, None, InForce()).modules) as made:
        yield
    carried = subclasses.carried_by(module)
    if carried and is_whole_call:
        rules = carried.rules if is_init else patterns(carried.rules)
        require_matched(rules, type(module).__name__, made)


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
    is_plain = isinstance(leaf, nnx.Module) and subclasses.tag_of(leaf) is None
    return Assignment(leaf, None, InForce()).copy(subclass) if is_plain else leaf


def _checked(module: nnx.Module, carried: Carried) -> Assignment:
    assignment = Assignment(module, carried, InForce())
    if isinstance(module, nnx.bridge.Module):  # which checks its rules once it has run
        return assignment
    # As in Linen's own `apply`, nothing tells which classes a bridged model holds.
    rules = tuple(rule for rule in carried.rules if not is_linen_class(rule[0]))
    for selector in unmatched(rules, assignment.modules):
        error = unmatched_error(selector, type(module).__name__, assignment.modules)
        if any(cls and issubclass(cls, nnx.bridge.ToNNX) for _, cls in assignment.modules):
            error.add_note(
                "Inside a ToNNX, a pattern must name a module that has variables: call "
                "lazy_init first."
            )
        raise error
    return assignment


def subclass(cls: type, tag: Resolved) -> type:
    return subclasses.subclass(cls, tag, _populate, **flax_internals.pytree_class_kwargs(cls))


def _populate(cls: Any, base: Any) -> None:
    if issubclass(base, nnx.bridge.Module):
        cls.__init__, cls.__eq__ = base.__init__, base.__eq__  # it has made a dataclass of `cls`
        populate(cls, base, subclass)
    _cover_methods(cls)

    def init_subclass(derived: Any, **kwargs: object) -> None:
        super(cls, derived).__init_subclass__(**kwargs)
        _cover_methods(derived)

    cls.__init_subclass__ = classmethod(init_subclass)


def _cover_methods(cls: Any) -> None:
    for name, method in subclasses.model_methods(cls, _library_names(cls)):
        if not hasattr(method, "mpjax_covers"):
            setattr(cls, name, covered(method))
    construct = cls.__init__

    @functools.wraps(construct)
    def init(self: nnx.Module, /, *args: object, **kwargs: object) -> None:
        construct(self, *args, **kwargs)
        tag = subclasses.tag_of(self)
        if type(self) is cls and tag.policy:  # the outermost `__init__` has ended
            require_own_name(self)
            assignment = _checked(self, tag.carried or Carried(tag.policy))
            assignment.copy(subclass, in_place=True)

    cls.__init__ = init


def _library_names(cls: type) -> set[str]:
    names = {name for base in _LIBRARY if issubclass(cls, base) for name in dir(base)}
    return names | _NOT_COMPUTING | ({"setup"} if issubclass(cls, nnx.bridge.Module) else set())
