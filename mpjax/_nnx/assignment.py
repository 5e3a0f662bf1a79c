"""Choosing the policy of each module in an NNX graph, and the dtype of each parameter."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import TypeGuard

import flax.linen as nn
import jax
import jax.numpy as jnp
import jmp
from flax import nnx
from jax.typing import DTypeLike

from mpjax import _subclasses
from mpjax._boundary import region, widening
from mpjax._compat import flax_internals
from mpjax._dtypes import HALF, PyTree, is_half, stored_as
from mpjax._nnx import graph
from mpjax._nnx.methods import Label, Resolved
from mpjax._rules import Carried, InForce, Path
from mpjax._trees import map_leaves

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
        copier = graph.Copier(self._variable, class_of)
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
        for names, child in graph.children(node):
            if isinstance(child, nnx.Variable):
                variables[names] = child
            elif id(child) not in self._ancestors:
                self._visit(child, _subclasses.carried_by(child), here.below(names))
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
        tag = _subclasses.tag_of(module)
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
        region.require_available(policy)
        if in_batchnorm and isinstance(variable, nnx.Param | nnx.BatchStat):
            is_double = getattr(variable.get_raw_value(), "dtype", None) == jnp.float64
            self._dtypes[id(variable)] = jnp.float64 if is_double else jnp.float32
        elif isinstance(variable, nnx.Param) and (overrules or id(variable) not in self._dtypes):
            self._dtypes[id(variable)] = policy.param_dtype

    def _variable(self, variable: nnx.Variable[PyTree]) -> object:
        if (dtype := self._dtypes.get(id(variable))) is None:
            return variable
        raw, old = variable.get_raw_value(), graph.read(variable)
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
        earlier = _subclasses.tag_of(node)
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
