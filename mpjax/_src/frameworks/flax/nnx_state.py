"""Walks and copies graphs of NNX objects, and writes a call's changes back to the originals.

A call under a policy works on copies, whose half parameters and state may be upcast. The originals
are therefore safe from other threads and from errors. They are written only where something
changed, so a model that `jax.jit` has closed over may be called as long as the call changes
nothing.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jmp
from flax import errors, nnx

from mpjax._src.call import upcasting
from mpjax._src.compat import nnx_internals
from mpjax._src.compat.nnx_internals import attributes_of, copy_variable, is_nnx_object
from mpjax._src.frameworks.interface import CallState
from mpjax._src.ir import regions
from mpjax._src.rules import Path
from mpjax._src.util import subclasses
from mpjax._src.util.dtypes import DType, PyTree, is_array, is_half
from mpjax._src.util.trees import Pairs, is_tree_node, map_leaves, named_leaves


def children(node: nnx.Pytree) -> Iterator[tuple[Path, PyTree]]:
    """Yields the nodes and Variables that a node holds, directly or in plain containers."""
    for name, value in attributes_of(node).items():
        yield from objects_in_attribute(name, value)


def objects_in_attribute(name: str, value: object) -> Iterator[tuple[Path, PyTree]]:
    """Yields the nodes and Variables in one attribute's value, with their paths."""
    if is_nnx_object(value) or isinstance(value, list | tuple | dict) or is_tree_node(value):
        leaves = named_leaves(value, is_nnx_object)
        yield from (((name, *path), leaf) for path, leaf in leaves if is_nnx_object(leaf))


def walk(tree: PyTree) -> Iterator[tuple[Path, PyTree]]:
    """Yields a tree's nodes, Variables and other leaves, with the paths that gradients use."""
    for path, leaf in named_leaves(tree, is_nnx_object):
        found = nnx.iter_graph(leaf, graph=True) if isinstance(leaf, nnx.Pytree) else [((), leaf)]
        yield from (((*path, *map(str, inner)), node) for inner, node in found)


def variables(tree: PyTree, kind: Any = nnx.Variable) -> dict[Path, nnx.Variable[PyTree]]:
    return {path: node for path, node in walk(tree) if isinstance(node, kind)}


def variable_dtypes(node: nnx.Pytree) -> list[DType]:
    """Returns the dtypes of the Variables that a module holds directly."""
    held = (x.get_raw_value() for x in vars(node).values() if isinstance(x, nnx.Variable))
    return [value.dtype for value in held if hasattr(value, "dtype")]


def read(variable: nnx.Variable[PyTree]) -> object:
    """Returns a Variable's value without running its hooks. A Ref is dereferenced."""
    raw = variable.get_raw_value()
    return raw[...] if isinstance(raw, jax.Ref) else raw


def write(variable: nnx.Variable[PyTree], value: object) -> None:
    """Stores a Variable's value without running its hooks. A Ref is written in place."""
    if not isinstance(raw := variable.get_raw_value(), jax.Ref):
        variable.set_raw_value(value)
    elif value is not raw:
        raw[...] = value


def require_supported(variable: nnx.Variable[PyTree]) -> None:
    if nnx_internals.is_hijax(variable):
        raise TypeError(
            "mpjax does not support NNX Variables with hijax=True. Convert the model first: "
            "nnx.with_vars(model, hijax=False)."
        )


class Copier:
    """Copies graphs of NNX objects, preserving shared references and cycles.

    `variable` gives the copy of a Variable, `cls` the class of a node's copy, and `leaf` the copy
    of any other leaf. While these functions run, `owners` lists the nodes that enclose the object
    being copied, outermost first.
    """

    def __init__(
        self,
        variable: Callable[[nnx.Variable[PyTree]], object],
        cls: Callable[[nnx.Pytree], type] = type,
        leaf: Callable[[PyTree], object] = lambda leaf: leaf,
    ) -> None:
        self._variable, self._cls, self._leaf = variable, cls, leaf
        self.copies: Pairs = {}
        self.owners: list[PyTree] = []
        self.changed: Pairs = {}  # the plain containers and arrays that were copied

    def __call__(self, tree: PyTree) -> PyTree:
        return map_leaves(self._copy, tree, _is_leaf, keep_unchanged=False, changed=self.changed)

    def into_itself(self, node: nnx.Pytree) -> object:
        """Gives a node its new class in place, and replaces its attributes with copies."""
        object.__setattr__(node, "__class__", self._cls(node))
        return self._fill(node, node)

    def _copy(self, item: PyTree) -> object:
        if not is_nnx_object(item):
            return self._leaf(item)
        if id(item) in self.copies:
            return self.copies[id(item)][1]
        if not isinstance(item, nnx.Variable):
            return self._fill(nnx_internals.empty_node(item, self._cls(item)), item)
        require_supported(item)
        return self.copies.setdefault(id(item), (item, self._variable(item)))[1]

    def _fill(self, copy: nnx.Pytree, node: nnx.Pytree) -> PyTree:
        self.copies[id(node)] = node, copy
        self.owners.append(node)
        vars(copy).update(self(attributes_of(node)))
        self.owners.pop()
        return copy


def _is_leaf(value: object) -> bool:
    return is_nnx_object(value) or nnx_internals.is_unclaimed_state(value)


# Whether to upcast a Variable or array, given the nodes that hold it, outermost first.
Upcasts: TypeAlias = Callable[[object, Sequence[object]], bool]
_Flat: TypeAlias = tuple[list[object], object]
_REMOVED = object()


def upcasts(owners: Sequence[object], default: bool) -> bool:
    """Whether the innermost of these nested modules will run under a policy that upcasts."""
    inherited_policies_begin = upcasting.is_on() is None
    for tag in filter(None, map(subclasses.tag_of, reversed(owners))):
        if tag.policy and (inherited_policies_begin or not tag.is_inherited):
            return upcasting.applies_to(tag.policy)
    return default


class GraphState(CallState):
    """Gives a call copies of its NNX objects, and then applies their changes to the originals."""

    def __init__(self, policy: jmp.Policy | None, chooser: Upcasts | None = None) -> None:
        self._keeps_dtypes = default = upcasting.applies_to(policy)
        self._upcasts = chooser or (lambda _, owners: bool(policy) and upcasts(owners, default))
        self._has_policy = policy is not None
        self._copier = Copier(self._variable, leaf=self._leaf)
        self._before: dict[int, dict[str, _Flat]] = {}  # by the id of a copy
        self._upcast: set[int] = set()  # the ids of original Variables and arrays
        self._stored_values: Pairs = {}  # each upcast value, and the half one that it came from
        self._changed: list[PyTree] = []
        self._changes: list[dict[str, object]] = []  # the new attributes of each of `_changed`
        self._created: list[PyTree] = []
        self._clones: list[tuple[nnx.Variable[PyTree], object]] = []

    def copy_in(self, leaf: object, pairs: Pairs) -> object:
        self._copier.changed = pairs
        return self._copier(leaf) if is_nnx_object(leaf) else leaf

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.originals = {id(copy): original for original, copy in self._copier.copies.values()}
        self._before = {id(copy): _flattened(copy) for _, copy in self._copier.copies.values()}
        yield

    def collect(self, returned: Callable[[object, object], object]) -> object:
        for original, copy in self._copier.copies.values():
            before, after, now = self._before[id(copy)], _flattened(copy), _contents(copy)
            if names := [n for n in before | after if not _same(before.get(n), after.get(n))]:
                self._changed.append(original)
                self._changes.append(
                    {n: self._stored(original, n, now.get(n, _REMOVED), returned) for n in names}
                )
        return self._changes

    def note_reached(self, found: Sequence[object]) -> None:
        self._created = list(filter(nnx_internals.belongs_to_this_trace, found))
        # A new Variable that holds an upcast value, as a clone does, gets the original half value.
        values = ((x, id(x.get_raw_value())) for x in self._created if isinstance(x, nnx.Variable))
        self._clones = [
            (x, self._stored_values[n][1]) for x, n in values if n in self._stored_values
        ]

    def write_back(self) -> None:
        for item in self._created:
            nnx_internals.move_to_this_trace(item)
        for variable, stored in self._clones:
            variable.set_raw_value(stored)
        for original, changes in zip(self._changed, self._changes, strict=True):
            for name, value in changes.items() if _may_write(original) else ():
                _set(original, name, value)

    def _variable(self, variable: nnx.Variable[PyTree]) -> object:
        """Returns the call's copy of a Variable, upcast if the model is to see it in fp32."""
        raw, owners = variable.get_raw_value(), self._copier.owners
        owner, wide = owners[-1] if owners else None, self._upcasts(variable, owners)
        tag = subclasses.tag_of(owner)
        if isinstance(owner, nnx.bridge.ToNNX) and tag and tag.policy:
            return copy_variable(variable, raw)  # Linen's adapter will cast it
        read = raw[...] if isinstance(raw, jax.Ref) and raw.dtype.itemsize == 2 else raw
        if isinstance(variable, nnx.Param) and self._has_policy:
            value = map_leaves(lambda x: upcasting.read_parameter(x, wide), read)
        # Statistics are not upcast here: the check that they are finite needs their stored dtype.
        elif isinstance(owner, nnx.BatchNorm):
            value = read
        else:
            value = map_leaves(lambda x: upcasting.read_state_array(x, wide, owner), read)
        is_same = value is read
        value = raw if is_same else value
        if isinstance(variable, nnx.Param):
            value = map_leaves(regions.as_parameters, value, keep_unchanged=False)
        if is_same:
            return copy_variable(variable, value)
        self._upcast.add(id(variable))
        self._stored_values.update({id(value): (value, raw)} if is_half(raw) else {})
        return copy_variable(variable, value) if read is raw else variable.copy(value, ref=False)

    def _leaf(self, array: object) -> object:
        """Returns what the call sees for an array that a module holds outside any Variable."""
        if not is_half(array):
            return array
        owners = self._copier.owners
        seen = upcasting.read_state_array(array, self._upcasts(array, owners), owners[-1])
        if seen is not array:
            self._upcast.add(id(array))
        return seen

    def _stored(
        self, original: object, name: str, new: object, returned: Callable[[object, object], object]
    ) -> object:
        """The value to store when the call has changed an entry of `_contents`."""
        old = _contents(original).get(name)
        if not isinstance(original, nnx.Variable):
            was_upcast = any(id(x) in self._upcast for x in jax.tree.leaves(old, is_nnx_object))
            return returned(new, old) if was_upcast or is_array(new) else new
        casts = name == "value" and (self._keeps_dtypes or id(original) in self._upcast)
        old = jax.numpy.zeros((), old.dtype) if isinstance(old, jax.Ref) else old
        return upcasting.stored_like(old, new, is_nnx_object) if casts else new


def _contents(item: PyTree) -> dict[str, PyTree]:
    """Returns the parts of a node or a Variable that a call may change, by name."""
    if isinstance(item, nnx.Variable):
        return {"value": item.get_raw_value(), "metadata": dict(item.get_metadata())}
    return attributes_of(item)


def _flattened(item: object) -> dict[str, _Flat]:
    """Flattens `_contents` for comparison, so that changes in a Variable's list or dict show."""
    is_leaf = is_nnx_object if isinstance(item, nnx.Variable) else lambda _: True
    return {name: jax.tree.flatten(value, is_leaf) for name, value in _contents(item).items()}


def _same(before: _Flat | None, after: _Flat | None) -> bool:
    if before is None or after is None or before[1] != after[1]:
        return False
    return all(a is b for a, b in zip(before[0], after[0], strict=True))


def _set(item: PyTree, name: str, value: PyTree) -> None:
    """Writes one entry of `_contents`."""
    if isinstance(item, nnx.Variable) and name == "metadata":
        item.set_metadata({**value, "ref": item.ref})
    elif isinstance(item, nnx.Variable):
        write(item, value)
    elif value is _REMOVED:
        del item.__dict__[name]
    else:
        item.__dict__[name] = value


def _may_write(item: PyTree) -> bool:
    """Whether NNX allows a write to `item`.

    A forbidden write raises, except under `audit`, which gets False and drops the write.
    """
    if nnx_internals.may_change(item):
        return True
    if regions.mode().inspecting:
        return False
    raise errors.TraceContextError(
        f"Cannot mutate {type(item).__name__} from a different trace level. Pass the model as an "
        "argument of the transformed function, in place of closing over it."
    )
