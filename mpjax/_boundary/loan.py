"""Lending NNX objects to a call, perhaps one inside a trace, and taking its changes back.

The call works on copies, whose half parameters and state may be widened. So the originals are safe
from other threads and from errors, and are written only where something changed: a model that
`jax.jit` has closed over may be called, as long as it changes nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jmp
from flax import errors, nnx

from mpjax import _subclasses
from mpjax._boundary import widening
from mpjax._boundary.arguments import Arguments
from mpjax._compat import flax_internals
from mpjax._compat.flax_internals import attributes_of, copy_variable, is_nnx_object
from mpjax._dtypes import Pairs, is_array, is_half, map_leaves
from mpjax._engine.jaxprs import regions
from mpjax._nnx_graph import Copier

# Whether to widen a Variable or array, given the nodes that hold it, outermost first.
Choice: TypeAlias = Callable[[Any, Sequence[Any]], bool]
_REMOVED = object()


def asked_by_owners(default: bool) -> Choice:
    """As the policy says under which each module will run."""
    inherited_policies_begin = widening.is_on() is None

    def widens(_: Any, owners: Sequence[Any]) -> bool:
        for tag in filter(None, map(_subclasses.tag_of, reversed(owners))):
            if tag.policy and (inherited_policies_begin or not tag.is_inherited):
                return widening.is_asked_by(tag.policy)
        return default

    return widens


class Loan:
    """Call `lend` and `collect` inside the trace, and `take_back` outside it."""

    def __init__(self, policy: jmp.Policy, widens: Choice | None = None) -> None:
        self._keeps_dtypes = widening.is_asked_by(policy)
        self._widens = widens or asked_by_owners(self._keeps_dtypes)
        self._copier = Copier(self._variable, array=self._array)
        self._before: dict[int, dict[str, Any]] = {}
        self._widened: set[int] = set()
        self._stored_values: Pairs = {}
        self._changed: list[Any] = []
        self.originals: dict[int, Any] = {}  # by the id of each copy
        self.changes: list[dict[str, Any]] = []

    def lend(self, tree: Any) -> Any:
        copier = self._copier
        self._arguments = Arguments(
            lambda x: copier(x) if is_nnx_object(x) else x, tree, copier.changed
        )
        self.originals.update(self._arguments.containers)
        for original, copy in self._copier.pairs:
            self.originals[id(copy)], self._before[id(copy)] = original, _snapshot(copy)
        return self._arguments.lent

    def collect(self) -> None:
        """Fills `changes`, in which the caller must then replace tracers and copies."""
        self._arguments.write_back()
        for original, copy in self._copier.pairs:
            before, after, now = self._before[id(copy)], _snapshot(copy), _contents(copy)
            names = [n for n in before | after if not _same(before.get(n), after.get(n))]
            if names:
                self._changed.append(original)
                self.changes.append({n: self._stored(original, n, now) for n in names})

    def take_back(self) -> None:
        for original, changes in zip(self._changed, self.changes, strict=True):
            for name, value in changes.items() if _may_write(original) else ():
                if isinstance(original, nnx.Variable):
                    _write_variable(original, name, value)
                elif value is _REMOVED:
                    del vars(original)[name]
                else:
                    vars(original)[name] = value

    def cloned_values(self, created: Sequence[Any]) -> list[tuple[Any, Any]]:
        """Each new Variable that holds a widened value, as a clone does, with the stored one."""
        values = ((v, id(v.get_raw_value())) for v in created if isinstance(v, nnx.Variable))
        return [(v, self._stored_values[key][1]) for v, key in values if key in self._stored_values]

    def _variable(self, variable: Any) -> Any:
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

    def _array(self, array: Any) -> Any:
        """One that a module holds without a Variable."""
        owners = self._copier.owners
        seen = widening.of_state(array, self._widens(array, owners), owners[-1])
        if seen is not array:
            self._widened.add(id(array))
        return seen

    def _stored(self, original: Any, name: str, now: dict[str, Any]) -> Any:
        new, old = now.get(name, _REMOVED), _contents(original).get(name)
        if not isinstance(original, nnx.Variable):
            was_widened = any(id(x) in self._widened for x in jax.tree.leaves(old, is_nnx_object))
            return self._arguments.returned(new, old) if was_widened or is_array(new) else new
        casts = name == "value" and (self._keeps_dtypes or id(original) in self._widened)
        old = jax.numpy.zeros((), old.dtype) if isinstance(old, jax.Ref) else old
        return widening.stored_like(old, new, is_nnx_object) if casts else new


def _contents(item: Any) -> dict[str, Any]:
    if isinstance(item, nnx.Variable):
        return {"value": item.get_raw_value(), "metadata": dict(item.get_metadata())}
    return attributes_of(item)


def _snapshot(item: Any) -> dict[str, Any]:
    """A Variable's is flat, so that changes inside a list or dict show too."""
    is_leaf = is_nnx_object if isinstance(item, nnx.Variable) else lambda _: True
    return {name: jax.tree.flatten(value, is_leaf) for name, value in _contents(item).items()}


def _same(before: Any, after: Any) -> bool:
    if before is None or after is None or before[1] != after[1]:
        return False
    return all(a is b for a, b in zip(before[0], after[0], strict=True))


def _write_variable(variable: Any, name: str, value: Any) -> None:
    stored = variable.get_raw_value()
    if name == "metadata":
        variable.set_metadata({**value, "ref": variable.ref})
    elif not isinstance(stored, jax.Ref):
        variable.set_raw_value(value)
    elif value is not stored:
        stored[...] = value


def _may_write(item: Any) -> bool:
    if flax_internals.may_change(item):
        return True
    if regions.mode().inspecting:
        return False
    raise errors.TraceContextError(
        f"Cannot mutate {type(item).__name__} from a different trace level. Pass the model as an "
        "argument of the transformed function, in place of closing over it."
    )
