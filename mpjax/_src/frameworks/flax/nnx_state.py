"""Walking and copying graphs of NNX objects.

Lending NNX objects to a call, perhaps one inside a trace, and taking its changes back.

The call works on copies, whose half parameters and state may be widened. So the originals are safe
from other threads and from errors, and are written only where something changed: a model that
`jax.jit` has closed over may be called, as long as it changes nothing.

Differentiating with respect to NNX objects.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import jax
import jmp
from flax import errors, nnx

from mpjax._src.call import tracing, widening
from mpjax._src.compat import flax_internals
from mpjax._src.compat.flax_internals import attributes_of, copy_variable, is_nnx_object
from mpjax._src.frameworks.interface import Loan, Variable
from mpjax._src.ir import regions
from mpjax._src.policy import FLOAT32_POLICY
from mpjax._src.rules import Path
from mpjax._src.util import subclasses
from mpjax._src.util.dtypes import PyTree, is_array, is_half
from mpjax._src.util.trees import Args, Function, Kwargs, Pairs, is_tree_node, map_leaves, path_of


def children(node: nnx.Pytree) -> Iterator[tuple[Path, PyTree]]:
    """The nodes and Variables that `node` holds, directly or in plain containers."""
    for name, value in attributes_of(node).items():
        yield from held_as(name, value)


def held_as(name: str, value: object) -> Iterator[tuple[Path, PyTree]]:
    """Those in one attribute."""
    if is_nnx_object(value):
        yield (name,), value
    elif isinstance(value, list | tuple | dict) or is_tree_node(value):
        for keys, leaf in jax.tree.leaves_with_path(value, is_leaf=is_nnx_object):
            if is_nnx_object(leaf):
                yield (name, *path_of(keys)), leaf


def walk(tree: PyTree) -> Iterator[tuple[Path, PyTree]]:
    """The nodes, Variables and other leaves in a tree, with the paths that their gradients have."""
    for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_nnx_object):
        found = nnx.iter_graph(leaf, graph=True) if isinstance(leaf, nnx.Pytree) else [((), leaf)]
        yield from (((*path_of(keys), *map(str, inner)), node) for inner, node in found)


def objects_in(tree: PyTree) -> list[PyTree]:
    return [leaf for leaf in jax.tree.leaves(tree, is_leaf=is_nnx_object) if is_nnx_object(leaf)]


def is_variable(value: object) -> bool:
    return isinstance(value, nnx.Variable)


def variables(tree: PyTree) -> dict[Path, nnx.Variable[PyTree]]:
    return {path: node for path, node in walk(tree) if is_variable(node)}


def described(root: object) -> Iterator[Variable]:
    found = list(walk(root))
    # These layers write the normalised kernel back in each call, and a second call changes nothing.
    norms = (x for _, x in found if isinstance(x, nnx.WeightNorm | nnx.SpectralNorm))
    layers = [norm.layer_instance for norm in norms]
    normalised = {id(x) for x in variables(layers).values() if isinstance(x, nnx.Param)}
    for path, node in found:
        if is_variable(node):
            is_parameter = isinstance(node, nnx.Param)
            yield Variable(path, node.get_raw_value(), is_parameter, id(node) not in normalised)


def is_selected(wanted: nnx.filterlib.Filter, path: Path, variable: object) -> bool:
    parts = tuple(int(part) if part.isdecimal() else part for part in path)
    return nnx.filterlib.to_predicate(wanted)(parts, variable)


def read(variable: nnx.Variable[PyTree]) -> object:
    raw = variable.get_raw_value()
    return raw[...] if isinstance(raw, jax.Ref) else raw


def write(variable: nnx.Variable[PyTree], value: object) -> None:
    if not isinstance(raw := variable.get_raw_value(), jax.Ref):
        variable.set_raw_value(value)
    elif value is not raw:
        raw[...] = value


def mapped(fn: Callable[[PyTree], object], variable: nnx.Variable[PyTree]) -> object:
    return flax_internals.copy_variable(variable, jax.tree.map(fn, variable.get_raw_value()))


def require_supported(variable: nnx.Variable[PyTree]) -> None:
    if flax_internals.is_hijax(variable):
        raise TypeError(
            "mpjax does not support NNX Variables with hijax=True. Convert the model first: "
            "nnx.with_vars(model, hijax=False)."
        )


class Copier:
    """Copies nodes, keeping what is shared or cyclic so.

    The caller picks the classes, the Variables, and the other leaves that nodes hold themselves.
    Meanwhile `owners` has the nodes on the way there, outermost first.
    """

    def __init__(
        self,
        variable: Callable[[nnx.Variable[PyTree]], object],
        cls: Callable[[nnx.Pytree], type] = type,
        leaf: Callable[[PyTree], object] = lambda leaf: leaf,
    ) -> None:
        self._variable, self._cls, self._leaf = variable, cls, leaf
        self.copies: dict[int, PyTree] = {}
        self.pairs: list[tuple[PyTree, PyTree]] = []
        self.owners: list[PyTree] = []
        self.changed: Pairs = {}  # containers and arrays too

    def __call__(self, tree: PyTree) -> PyTree:
        return map_leaves(self._copy, tree, _is_whole, keep_unchanged=False, changed=self.changed)

    def into_itself(self, node: nnx.Pytree) -> object:
        """Gives a node its new class, and copies of what it holds."""
        object.__setattr__(node, "__class__", self._cls(node))
        return self._fill(node, node)

    def _copy(self, item: PyTree) -> object:
        if not is_nnx_object(item):
            return self._leaf(item)
        if id(item) in self.copies:
            return self.copies[id(item)]
        if isinstance(item, nnx.Variable):
            require_supported(item)
            copy = self.copies[id(item)] = self._variable(item)
        else:
            copy = self._fill(flax_internals.empty_node(item, self._cls(item)), item)
        self.pairs.append((item, copy))
        return copy

    def _fill(self, copy: nnx.Pytree, node: nnx.Pytree) -> PyTree:
        self.copies[id(node)] = copy
        self.owners.append(node)
        vars(copy).update(self(attributes_of(node)))
        self.owners.pop()
        return copy


def _is_whole(value: object) -> bool:
    return is_nnx_object(value) or flax_internals.is_unclaimed_state(value)


# Whether to widen a Variable or array, given the nodes that hold it, outermost first.
Widens: TypeAlias = Callable[[object, Sequence[object]], bool]
_Flat: TypeAlias = tuple[list[object], object]
_REMOVED = object()


def asked_by_owners(default: bool) -> Widens:
    """As the policy says under which each module will run."""
    inherited_policies_begin = widening.is_on() is None

    def widens(_: object, owners: Sequence[object]) -> bool:
        for tag in filter(None, map(subclasses.tag_of, reversed(owners))):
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
        self._copier = Copier(self._variable, leaf=self._leaf)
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
        values = ((x, id(x.get_raw_value())) for x in self._created if is_variable(x))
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
                if is_variable(original):
                    _write_variable(original, name, value)
                elif value is _REMOVED:
                    del vars(original)[name]
                else:
                    vars(original)[name] = value

    def _variable(self, variable: nnx.Variable[PyTree]) -> object:
        raw, owners = variable.get_raw_value(), self._copier.owners
        owner, widens = owners[-1] if owners else None, self._widens(variable, owners)
        tag = subclasses.tag_of(owner)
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
        write(variable, value)


def _may_write(item: PyTree) -> bool:
    if flax_internals.may_change(item):
        return True
    if regions.mode().inspecting:
        return False
    raise errors.TraceContextError(
        f"Cannot mutate {type(item).__name__} from a different trace level. Pass the model as an "
        "argument of the transformed function, in place of closing over it."
    )


def value_and_grad(
    fn: Function, argnums: PyTree, args: Args, kwargs: Kwargs, *, widens: bool
) -> PyTree:
    def differentiate(args: Args, kwargs: Kwargs) -> object:
        names = list(kwargs)

        # NNX takes keyword arguments only if the signature says where they stand.
        def positional(*values: object) -> object:
            keywords = dict(zip(names, values[len(args) :], strict=True))
            loss, aux = fn(*values[: len(args)], **keywords)
            return loss, (aux, {path: ref[...] for path, ref in _refs(values).items()})

        values = (*args, *kwargs.values())
        transform = nnx.value_and_grad(positional, argnums=argnums, has_aux=True)
        (loss, (aux, written)), grads = transform(*values)
        # In graph mode NNX gives the function copies of the Refs, and drops what it writes there.
        for path, ref in _refs(values).items():
            if path in written:
                ref[...] = written[path]
        return (loss, aux), grads

    for variable in variables(args).values():
        require_supported(variable)
        if isinstance(variable, nnx.Param) and isinstance(variable.get_raw_value(), jax.Ref):
            raise TypeError(
                "mpjax cannot differentiate NNX parameters with ref=True. Convert the model first: "
                "nnx.with_vars(model, ref=False)."
            )
    if not (halves := widens and _half_parameters(args, argnums)):
        return differentiate(args, kwargs)
    is_asked = asked_by_owners(default=True)
    lent = ObjectLoan(FLOAT32_POLICY, lambda x, owners: id(x) in halves and is_asked(x, owners))
    return tracing.with_loans(differentiate, (args, kwargs), [lent])


def _half_parameters(args: Args, argnums: PyTree) -> set[int]:
    """The ids of those that are differentiated. Frozen ones are left as they are."""
    found = set()
    for choice in argnums if isinstance(argnums, Sequence) else [argnums]:
        chosen = choice if isinstance(choice, nnx.DiffState) else nnx.DiffState(choice, nnx.Param)
        for path, variable in variables(args[chosen.argnum :][:1]).items():
            is_parameter = isinstance(variable, nnx.Param) and is_half(variable.get_raw_value())
            if is_parameter and is_selected(chosen.filter, path[1:], variable):
                found.add(id(variable))
    return found


def _refs(values: Args) -> dict[Path, jax.Ref]:
    return {
        path: ref
        for path, variable in variables(values).items()
        if not isinstance(variable, nnx.Param)
        and isinstance(ref := variable.get_raw_value(), jax.Ref)
    }
