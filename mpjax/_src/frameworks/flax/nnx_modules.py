"""Gives each module of an NNX graph its policy, and runs its methods under that policy.

An `Assignment` walks the graph and chooses each module's policy and each parameter's dtype. It then
copies the graph into generated classes. Variables that keep their dtype are shared.

The outermost method traces the call on a copy of the model (see `nnx_state`). Each method that it
calls marks its equations if a new policy begins there.
"""

import contextvars
import dataclasses
import functools
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import jmp
from flax import nnx
from jax.typing import DTypeLike

from mpjax._src import batchnorm, pickles
from mpjax._src.call import tracing, upcasting
from mpjax._src.call.arguments import call_in_region, require_available
from mpjax._src.compat import nnx_internals
from mpjax._src.frameworks import common, tags
from mpjax._src.frameworks.flax import nnx_state
from mpjax._src.frameworks.tags import Label, Tag
from mpjax._src.ir import regions
from mpjax._src.policy import FLOAT32_POLICY
from mpjax._src.rules import GivenPolicy, InForce, Path, patterns, require_matched
from mpjax._src.util import subclasses
from mpjax._src.util.context import TraceContext, setting
from mpjax._src.util.dtypes import HALF, PyTree, cast, is_half, stored_as
from mpjax._src.util.objects import shadowing
from mpjax._src.util.trees import Args, Function, Kwargs, map_leaves

_running = TraceContext(common.Running())


def run(module: nnx.Module, method: Function, args: Args, kwargs: Kwargs) -> object:
    """Runs a wrapped method. The outermost one traces and converts the whole call."""
    if nnx_internals.label_of(module) is None:  # the module is still in `__init__`
        return method(module, *args, **kwargs)
    inputs, policy = (module, method, args, kwargs), subclasses.tag_of(module).policy
    if policy and not regions.mode().deferred:
        return common.convert_method(_call, *inputs)
    if _running.value.on_copies:
        return _call(*inputs)
    return tracing.call_on_copies(_call, inputs, policy)


def _call(module: nnx.Module, method: Function, args: Args, kwargs: Kwargs) -> object:
    label = nnx_internals.label_of(module)
    upcasting.note_parameter(label.was_half)
    is_inner_call = _running.value.innermost == (type(module), label.names)
    if is_inner_call and not isinstance(module, nnx.bridge.ToNNX):
        return method(module, *args, **kwargs)
    bound, on_copies = adapted(module, method), not isinstance(module, nnx.bridge.Module)
    with common.entering_method(_running, module, label.names, on_copies=on_copies) as policy:
        if policy is None:
            return bound(*args, **kwargs)
        output_dtype = tags.output_dtype(module)
        return call_in_region(bound, args, kwargs, policy, regions.Origin.MODULE, output_dtype)


def inheriting(policy: jmp.Policy | None) -> AbstractContextManager[object]:
    """Returns a context for modules that are made under a policy which Linen has begun."""
    return _running(common.Running(frozenset([policy])))


@functools.singledispatch
def adapted(module: nnx.Module, method: Function) -> Function:
    """Returns the bound method as it is to run under a policy. `bridges` adds a case."""
    return functools.partial(method, module)


@adapted.register
def _batch_norm(module: nnx.BatchNorm, method: Function) -> Function:
    tag = subclasses.tag_of(module)
    if method.__name__ != "__call__" or not tag.policy:
        return functools.partial(method, module)

    def in_float32(*args: object, **kwargs: object) -> object:
        own = [tag.half] if tag.half else nnx_state.variable_dtypes(module)

        def call(wide: nnx.BatchNorm) -> object:
            bound = functools.partial(_with_finite_statistics, method, wide)
            return batchnorm.call_in_float32(bound, args, kwargs, module.dtype, own)

        state = nnx_state.GraphState(FLOAT32_POLICY, lambda *_: True)
        return tracing.call_with_states(call, [module], [state])

    return in_float32


def _with_finite_statistics(
    method: Function, layer: nnx.BatchNorm, /, *args: object, **kwargs: object
) -> object:
    """Calls a BatchNorm without its half `dtype`. A statistic keeps its last finite value."""
    statistics = [v for v in vars(layer).values() if isinstance(v, nnx.BatchStat)]
    before = [(v.get_raw_value(), v.get_value()) for v in statistics]
    with shadowing(layer, dtype=batchnorm.without_half(layer.dtype)):
        result = method(layer, *args, **kwargs)
    for variable, (raw, old) in zip(statistics, before, strict=True):
        if isinstance(raw, jax.Ref) or variable.get_raw_value() is not raw:
            variable.set_value(batchnorm.last_finite(cast(variable.get_value(), old.dtype), old))
    return result


_CONTAINERS = (nnx.List, nnx.Dict)
# Flax's base classes, whose own methods compute nothing and are not wrapped.
_LIBRARY = (nnx.Module, nnx.bridge.Module, *_CONTAINERS)
_Variable = nnx.Variable[PyTree]


def with_policy(model: PyTree, given: GivenPolicy) -> object:
    """Returns a copy of a module, or a subclass of a class, that has the policy."""
    if isinstance(model, type):
        return subclass(model, Tag(given.policy, False, given))
    if isinstance(model, nnx.bridge.Module) and model.scope is not None:
        raise TypeError(
            f"This {type(model).__name__} is already attached to its parent, which would not store "
            "the variables of a copy. Wrap its class: with_policy(cls, policy)(...)."
        )
    return _checked_assignment(model, given).apply()


def with_paths(leaf: PyTree) -> object:
    """Makes an NNX module that has no policy mark its submodules' paths, for `audit`."""
    is_plain = isinstance(leaf, nnx.Module) and subclasses.tag_of(leaf) is None
    return Assignment(leaf, None, InForce()).apply() if is_plain else leaf


def _checked_assignment(module: nnx.Module, given: GivenPolicy) -> "Assignment":
    """Returns the `Assignment` for a module, and raises if a rule matches nothing."""
    assignment = Assignment(module, given, InForce())
    if isinstance(module, nnx.bridge.Module):  # it checks its rules after it has run
        return assignment
    # Rules for Linen classes are not checked: the classes inside a bridged model are unknown until
    # it runs.
    rules = tuple(rule for rule in given.rules if not _is_linen_class(rule[0]))
    try:
        require_matched(rules, type(module).__name__, assignment.modules)
    except ValueError as error:
        if any(cls and issubclass(cls, nnx.bridge.ToNNX) for _, cls in assignment.modules):
            error.add_note(
                "Inside a ToNNX, a pattern must name a module that has variables: call "
                "lazy_init first."
            )
        raise
    return assignment


# Choosing policies and dtypes


class _Choice(NamedTuple):
    path: Path
    tag: Tag


class Assignment:
    """The policy of each module below `root`, and the dtype of each parameter.

    `modules` lists each module's path and class. For the submodules of a Linen module in a `ToNNX`,
    the class is `None`.
    """

    def __init__(self, root: nnx.Pytree, given: GivenPolicy | None, start: InForce) -> None:
        self.modules: list[tuple[Path, type | None]] = []
        self._root = root
        self._chosen: dict[int, _Choice] = {}  # by the id of a node
        self._dtypes: dict[int, DTypeLike | None] = {}  # by the id of a Variable
        self._revisits: set[Hashable] = set()
        self._has_upcast = False
        self._visit(root, given, start, frozenset())

    def apply(self, *, in_place: bool = False) -> PyTree:
        """Returns a copy of the graph. With `in_place`, the root is changed instead of copied."""
        copier = nnx_state.Copier(self._stored, self._class_for)
        copy = copier.into_itself(self._root) if in_place else copier(self._root)
        for key, (_, node) in copier.copies.items():
            if _has_methods(node):
                label = Label("/".join(self._chosen[key].path), self._has_upcast)
                nnx_internals.set_label(node, label)
        return copy

    def _class_for(self, node: nnx.Pytree) -> type:
        cls = type(node)
        return subclass(cls, self._chosen[id(node)].tag) if _has_methods(node) else cls

    def _stored(self, variable: _Variable) -> object:
        """Returns the Variable in its chosen dtype. It is copied only if its dtype changes."""
        if (dtype := self._dtypes.get(id(variable))) is None:
            return variable
        raw, old = variable.get_raw_value(), nnx_state.read(variable)
        new = map_leaves(lambda leaf: stored_as(leaf, dtype), old)
        if isinstance(variable, nnx.Param) and jnp.dtype(dtype) not in HALF:
            self._has_upcast |= any(map(is_half, jax.tree.leaves(old)))
        if new is old:
            return variable
        return nnx_internals.copy_variable(variable, new) if old is raw else variable.copy(new)

    def _visit(
        self, node: nnx.Pytree, given: GivenPolicy | None, above: InForce, ancestors: frozenset[int]
    ) -> None:
        here, is_inherited = above.enter(type(node), given)
        self.modules.append((here.path, type(node)))
        # A module at several paths is one object: the first path that gives it a policy decides.
        earlier = self._chosen.get(id(node))
        overrules = earlier is not None and earlier.tag.is_inherited and not is_inherited
        if earlier is None or overrules:
            self._chosen[id(node)] = _Choice(here.path, _tag(node, here, is_inherited, given))
        else:  # A shared module may have very many paths, so skip repeats of the same rule state.
            key = id(node), here.policy, tuple(rule_set.progress() for rule_set in here.rule_sets)
            if key in self._revisits:
                return
            self._revisits.add(key)
        variables, ancestors = {}, ancestors | {id(node)}
        for names, child in nnx_state.children(node):
            if isinstance(child, nnx.Variable):
                variables[names] = child
            elif id(child) not in ancestors:
                self._visit(child, tags.given_policy(child), here.below(names), ancestors)
        if isinstance(node, nnx.bridge.ToNNX):
            self._visit_linen(nnx_internals.bridged_module(node), variables, here, overrules)
        else:
            for variable in variables.values():
                self._choose(variable, here.policy, isinstance(node, nnx.BatchNorm), overrules)

    def _visit_linen(
        self, module: nn.Module, variables: dict[Path, _Variable], start: InForce, overrules: bool
    ) -> None:
        """Visits the Linen module inside a `ToNNX`.

        Its submodules exist only while it runs, so their paths are read from the paths of its
        variables.
        """
        top, _ = start.enter(type(module), tags.given_policy(module))
        self.modules.append((top.path, type(module)))
        for (*names, _), variable in variables.items():
            here = top
            for name in names:
                here, _ = here.below((name,)).enter(None, None)
                self.modules.append((here.path, None))
            statistics = (variables.get((*names, name)) for name in ("mean", "var"))
            is_batch_norm = all(isinstance(each, nnx.BatchStat) for each in statistics)
            self._choose(variable, here.policy, is_batch_norm, overrules)
            if names and isinstance(variable, nnx.Param) and not is_batch_norm and here.policy:
                _require_same_param_dtype(here, here.policy)

    def _choose(
        self, variable: _Variable, policy: jmp.Policy | None, in_batch_norm: bool, overrules: bool
    ) -> None:
        if policy is None:
            return
        require_available(policy)
        if in_batch_norm and isinstance(variable, nnx.Param | nnx.BatchStat):
            is_double = getattr(variable.get_raw_value(), "dtype", None) == jnp.float64
            self._dtypes[id(variable)] = jnp.float64 if is_double else jnp.float32
        elif isinstance(variable, nnx.Param) and (overrules or id(variable) not in self._dtypes):
            self._dtypes[id(variable)] = policy.param_dtype


def _tag(node: nnx.Pytree, here: InForce, is_inherited: bool, given: GivenPolicy | None) -> Tag:
    tag = Tag(here.policy, is_inherited, given)
    if isinstance(node, nnx.bridge.ToNNX | nnx.bridge.Module):  # they make submodules as they run
        return dataclasses.replace(tag, rule_sets=here.rule_sets)
    if isinstance(node, nnx.BatchNorm) and here.policy and not upcasting.applies_to(here.policy):
        dtype, earlier = jnp.result_type(*nnx_state.variable_dtypes(node)), subclasses.tag_of(node)
        return dataclasses.replace(tag, half=dtype if dtype in HALF else earlier and earlier.half)
    return tag


def _has_methods(node: object) -> bool:
    return isinstance(node, nnx.Module) and type(node) not in _CONTAINERS


def _is_linen_class(selector: object, base: type = nn.Module) -> bool:
    return isinstance(selector, type) and issubclass(selector, base)


def _require_same_param_dtype(here: InForce, policy: jmp.Policy) -> None:
    """Raises if a rule for a Linen class might store the parameter at this path differently."""
    for selector, rule in (rule for rule_set in here.rule_sets for rule in rule_set.rules):
        may_match = _is_linen_class(selector) and not _is_linen_class(selector, nn.BatchNorm)
        if may_match and rule.param_dtype != policy.param_dtype:
            raise ValueError(
                f"The rule for {selector} has another param dtype than {'/'.join(here.path)!r}, "
                "and the classes inside a ToNNX are not known until it runs. Use a path pattern "
                "for that rule, or wrap the Linen module before you bridge it."
            )


# The generated classes


def subclass(cls: type, tag: Tag) -> type:
    """Returns the generated class with this tag."""
    return subclasses.subclass(cls, tag, _populate, **nnx_internals.pytree_class_kwargs(cls))


def _populate(cls: Any, base: Any) -> None:
    def init_subclass(derived: Any, **kwargs: object) -> None:
        super(cls, derived).__init_subclass__(**kwargs)
        _wrap_methods(derived)

    if issubclass(base, nnx.bridge.Module):
        _populate_bridge_module(cls, base)
    _wrap_methods(cls)
    cls.__init_subclass__ = classmethod(init_subclass)
    pickles.make_picklable(cls)


def _wrap_methods(cls: Any) -> None:
    """Makes the model's own methods run under its policy, and `__init__` assign the policies."""
    library = (base for base in _LIBRARY if issubclass(cls, base))
    excluded = {"set_view", "set_mode", *(name for base in library for name in dir(base))}
    excluded |= {"setup"} if issubclass(cls, nnx.bridge.Module) else set()
    common.wrap_methods(cls, subclasses.model_methods(cls, excluded), run, ["__dict__"])
    construct = cls.__init__

    @functools.wraps(construct)
    def init(self: nnx.Module, /, *args: object, **kwargs: object) -> None:
        construct(self, *args, **kwargs)
        tag = subclasses.tag_of(self)
        if type(self) is cls and tag.policy:  # the outermost `__init__` has ended
            _require_own_name(self)
            _checked_assignment(self, tag.given or GivenPolicy(tag.policy)).apply(in_place=True)

    cls.__init__ = init


# `nnx.bridge.Module`, which makes its parameters and submodules as it runs, as Linen does

_made = contextvars.ContextVar[list[tuple[Path, type | None]]]("made")  # during one `apply`


def _populate_bridge_module(cls: Any, base: Any) -> None:
    tag: Tag = subclasses.tag_of(cls)

    def attach(parent: nnx.bridge.Module, name: str, value: object) -> None:
        if (label := nnx_internals.label_of(parent)) is None or parent.scope is None:
            return
        here = InForce(label.names, tag.rule_sets, tag.policy)
        for names, child in nnx_state.objects_in_attribute(name, value):
            if isinstance(child, nnx.Module):
                assignment = Assignment(child, tags.given_policy(child), here.below(names))
                assignment.apply(in_place=True)
                _made.get([]).extend(assignment.modules)

    def param(self: Any, name: str, init_fn: Function, *args: object, **kwargs: object) -> PyTree:
        draw = common.initializer(init_fn, tag.policy and tag.policy.param_dtype)
        variable = base.param(self, name, draw, *args, **kwargs)
        # Parameters that existed when the call began were upcast when the module was copied.
        is_set_up = not hasattr(self, "setup") or nnx_internals.has_run_setup(self)
        if upcasting.is_on() and is_half(raw := variable.get_raw_value()) and is_set_up:
            return nnx_internals.copy_variable(variable, upcasting.read_parameter(raw, True))
        return variable

    def apply(self: nnx.bridge.Module, *args: object, **kwargs: object) -> object:
        run = functools.partial(base.apply, self, *args, **kwargs)
        is_init = nnx_internals.is_initialising(kwargs)
        with setting(_made, Assignment(self, None, InForce()).modules) as made:
            result = common.run_init(run, (args, kwargs)) if is_init else run()
        if (given := tags.given_policy(self)) and kwargs.get("method", "__call__") == "__call__":
            rules = given.rules if is_init else patterns(given.rules)
            require_matched(rules, type(self).__name__, made)
        return result

    cls.__init__, cls.__eq__ = base.__init__, base.__eq__  # Flax has made a dataclass of `cls`
    cls.param, cls.apply = param, apply
    nnx_internals.before_setattr(cls, attach)


def _require_own_name(module: nnx.Module) -> None:
    """Raises if a `bridge.Module` would share its automatic name with another module.

    Flax numbers automatic names separately for each class, and a generated class has the name of
    its base.
    """
    cls, is_named = type(module), isinstance(module, nnx.bridge.Module)
    if is_named and not nnx_internals.share_automatic_names(cls, subclasses.original(cls)):
        raise ValueError(
            f"This {cls.__name__} would share its automatic name, and so its variables, with "
            "one that has another policy. Give it a `name=`."
        )
