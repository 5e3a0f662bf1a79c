"""Walking and copying graphs of NNX objects."""

from collections.abc import Callable, Iterator

import jax
from flax import nnx

from mpjax._compat import flax_internals
from mpjax._compat.flax_internals import attributes_of, is_nnx_object
from mpjax._dtypes import PyTree
from mpjax._frameworks import Variable
from mpjax._rules import Path
from mpjax._trees import Pairs, is_tree_node, map_leaves, path_of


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
