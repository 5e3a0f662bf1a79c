"""Lending NNX objects to a call, perhaps one inside a trace, and taking its changes back.

The call works on copies, whose half parameters and state may be widened. So the originals are safe
from other threads and from errors, and are written only where something changed: a model that
`jax.jit` has closed over may be called, as long as it changes nothing.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import jax
import jmp
from flax import errors, nnx

from mpjax import _subclasses
from mpjax._boundary import widening
from mpjax._compat import flax_internals
from mpjax._compat.flax_internals import attributes_of, copy_variable, is_nnx_object
from mpjax._dtypes import PyTree, is_array, is_half
from mpjax._engine.jaxprs import regions
from mpjax._frameworks import Loan
from mpjax._nnx import graph
from mpjax._trees import Pairs, map_leaves

# Whether to widen a Variable or array, given the nodes that hold it, outermost first.
Widens: TypeAlias = Callable[[object, Sequence[object]], bool]
_Flat: TypeAlias = tuple[list[object], object]
_REMOVED = object()


def asked_by_owners(default: bool) -> Widens:
    """As the policy says under which each module will run."""
    inherited_policies_begin = widening.is_on() is None

    def widens(_: object, owners: Sequence[object]) -> bool:
        for tag in filter(None, map(_subclasses.tag_of, reversed(owners))):
            if tag.policy and (inherited_policies_begin or not tag.is_inherited):
                return widening.is_asked_by(tag.policy)
        return default

    return widens


class ObjectLoan(Loan):
    def __init__(self, policy: jmp.Policy | None, widens: Widens | None = None) -> None:
        self._keeps_dtypes = widening.keeps_dtypes(policy)
        self._widens = widens or (
            asked_by_owners(self._keeps_dtypes) if policy else lambda *_: False
        )
        self._copier = graph.Copier(self._variable, leaf=self._leaf)
        self._before: dict[int, dict[str, _Flat]] = {}
        self._widened: set[int] = set()
        self._stored_values: Pairs = {}
        self._changed: list[PyTree] = []
        self._changes: list[dict[str, object]] = []
        self._created: list[PyTree] = []
        self._clones: list[tuple[nnx.Variable[PyTree], object]] = []

    def lend(self, leaf: object, pairs: Pairs) -> object:
        self._copier.changed = pairs
        return self._copier(leaf) if is_nnx_object(leaf) else leaf

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.originals = {id(copy): original for original, copy in self._copier.pairs}
        self._before = {id(copy): _flattened(copy) for _, copy in self._copier.pairs}
        yield

    def collect(self, returned: Callable[[object, object], object]) -> object:
        for original, copy in self._copier.pairs:
            before, after, now = self._before[id(copy)], _flattened(copy), _contents(copy)
            if names := [n for n in before | after if not _same(before.get(n), after.get(n))]:
                self._changed.append(original)
                self._changes.append(
                    {n: self._stored(original, n, now.get(n, _REMOVED), returned) for n in names}
                )
        return self._changes

    def note_reached(self, objects: Sequence[object]) -> None:
        self._created = list(filter(flax_internals.belongs_to_this_trace, objects))
        # A new Variable that holds a widened value, as a clone does, gets the stored one.
        values = ((x, id(x.get_raw_value())) for x in self._created if graph.is_variable(x))
        self._clones = [
            (x, self._stored_values[n][1]) for x, n in values if n in self._stored_values
        ]

    def take_back(self) -> None:
        for item in self._created:
            flax_internals.move_to_this_trace(item)
        for variable, stored in self._clones:
            variable.set_raw_value(stored)
        for original, changes in zip(self._changed, self._changes, strict=True):
            for name, value in changes.items() if _may_write(original) else ():
                if graph.is_variable(original):
                    _write_variable(original, name, value)
                elif value is _REMOVED:
                    del vars(original)[name]
                else:
                    vars(original)[name] = value

    def _variable(self, variable: nnx.Variable[PyTree]) -> object:
        raw, owners = variable.get_raw_value(), self._copier.owners
        owner, widens = owners[-1] if owners else None, self._widens(variable, owners)
        tag = _subclasses.tag_of(owner)
        if isinstance(owner, nnx.bridge.ToNNX) and tag and tag.policy:
            return copy_variable(variable, raw)  # Linen's adapter will see to it
        read = raw[...] if isinstance(raw, jax.Ref) and raw.dtype.itemsize == 2 else raw
        if isinstance(variable, nnx.Param):
            value = map_leaves(lambda x: widening.of_parameter(x, widens), read)
        elif isinstance(owner, nnx.BatchNorm):  # whose guard must know what the statistics can hold
            value = read
        else:
            value = map_leaves(lambda x: widening.of_state(x, widens, owner), read)
        is_same = _same(jax.tree.flatten(read), jax.tree.flatten(value))
        value = raw if is_same else value
        if isinstance(variable, nnx.Param):
            value = map_leaves(regions.as_parameters, value, keep_unchanged=False)
        if is_same:
            return copy_variable(variable, value)
        self._widened.add(id(variable))
        self._stored_values.update({id(value): (value, raw)} if is_half(raw) else {})
        return copy_variable(variable, value) if read is raw else variable.copy(value, ref=False)

    def _leaf(self, array: object) -> object:
        """One that a module holds without a Variable."""
        if not is_half(array):
            return array
        owners = self._copier.owners
        seen = widening.of_state(array, self._widens(array, owners), owners[-1])
        if seen is not array:
            self._widened.add(id(array))
        return seen

    def _stored(
        self, original: object, name: str, new: object, returned: Callable[[object, object], object]
    ) -> object:
        old = _contents(original).get(name)
        if not isinstance(original, nnx.Variable):
            was_widened = any(id(x) in self._widened for x in jax.tree.leaves(old, is_nnx_object))
            return returned(new, old) if was_widened or is_array(new) else new
        casts = name == "value" and (self._keeps_dtypes or id(original) in self._widened)
        old = jax.numpy.zeros((), old.dtype) if isinstance(old, jax.Ref) else old
        return widening.stored_like(old, new, is_nnx_object) if casts else new


def _contents(item: PyTree) -> dict[str, PyTree]:
    if isinstance(item, nnx.Variable):
        return {"value": item.get_raw_value(), "metadata": dict(item.get_metadata())}
    return attributes_of(item)


def _flattened(item: object) -> dict[str, _Flat]:
    """A Variable's is flat, so that changes inside a list or dict show too."""
    is_leaf = is_nnx_object if isinstance(item, nnx.Variable) else lambda _: True
    return {name: jax.tree.flatten(value, is_leaf) for name, value in _contents(item).items()}


def _same(before: _Flat | None, after: _Flat | None) -> bool:
    if before is None or after is None or before[1] != after[1]:
        return False
    return all(a is b for a, b in zip(before[0], after[0], strict=True))


def _write_variable(variable: nnx.Variable[PyTree], name: str, value: PyTree) -> None:
    if name == "metadata":
        variable.set_metadata({**value, "ref": variable.ref})
    else:
        graph.write(variable, value)


def _may_write(item: PyTree) -> bool:
    if flax_internals.may_change(item):
        return True
    if regions.mode().inspecting:
        return False
    raise errors.TraceContextError(
        f"Cannot mutate {type(item).__name__} from a different trace level. Pass the model as an "
        "argument of the transformed function, in place of closing over it."
    )
