"""A function and the structure of its weights, which can be traced without their values."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence

import jax
import jmp

from mpjax._src.call import widening
from mpjax._src.call.arguments import call_in_region
from mpjax._src.call.tracing import call_on_copies
from mpjax._src.compat.jax_internals import AnyJaxpr
from mpjax._src.frameworks import interface
from mpjax._src.frameworks.interface import Training
from mpjax._src.inference.expressions import Expression, weight
from mpjax._src.ir import regions
from mpjax._src.ir.regions import Origin
from mpjax._src.util.dtypes import PyTree, is_array
from mpjax._src.util.objects import contents, reachable
from mpjax._src.util.trees import Args, Function, Kwargs, is_tree_node

_COLLECTIONS = ("params", "batch_stats")
_TRAINING = (
    "for_inference needs a model in evaluation mode, but {}. For NNX, call model.eval() first; for "
    "Linen, have the function pass train=False (use_running_average=True, deterministic=True)."
)
_STATEFUL = _TRAINING + " A model that writes a cache cannot be frozen: serve it under with_policy."


@dataclasses.dataclass(frozen=True)
class _Hole:
    """Stands for the array with this index."""

    index: int


@dataclasses.dataclass(frozen=True, eq=False)
class Skeleton:
    """A tree with a hole for each array. It is hashable, and so can be a static argument."""

    template: PyTree

    def fill(self, arrays: Sequence[object]) -> PyTree:
        return interface.map_state(
            lambda leaf: arrays[leaf.index] if isinstance(leaf, _Hole) else leaf, self.template
        )

    @functools.cached_property
    def _key(self) -> Hashable:
        leaves, treedef = jax.tree.flatten(self.template)
        nodes = reachable(self.template, lambda x: contents(x) if is_tree_node(x) else {})
        # A treedef sorts a mapping's keys, and jit would take 1, 1.0 and True for one value.
        orders = tuple(tuple(node) for node, _ in nodes if isinstance(node, dict))
        return treedef, orders, tuple((leaf, type(leaf)) for leaf in leaves)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Skeleton) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def split_arrays(tree: PyTree) -> tuple[Skeleton, list[jax.Array]]:
    """Takes the arrays out of a tree. `Skeleton.fill` puts them back."""
    arrays: list[jax.Array] = []

    def take(leaf: PyTree) -> object:
        if not (is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)):
            return leaf
        arrays.append(leaf)
        return _Hole(len(arrays) - 1)

    return Skeleton(interface.map_state(take, tree)), arrays


@dataclasses.dataclass(frozen=True)
class Model:
    """The function given to `for_inference`, with the structure and shapes of its weights."""

    fn: Function
    policy: jmp.Policy
    skeleton: Skeleton
    shapes: list[jax.ShapeDtypeStruct]  # one for each hole

    @property
    def weights(self) -> list[Expression]:
        return [weight(n, shape) for n, shape in enumerate(self.shapes)]

    def describe_weights(self) -> tuple[dict[int, str], set[int]]:
        """Returns the path of each weight's module, and the weights that are parameters."""
        variables = list(interface.variables(self.skeleton.template))
        modules, parameters = dict[int, str](), set[int]()
        has_collections = any(each.path[:1] == ("params",) for each in variables)
        for path, value, is_parameter, _ in variables:
            if is_parameter is None:
                is_parameter = path[:1] == ("params",) or not has_collections
            module = "/".join(path[path[0] in _COLLECTIONS : -1] or path) if path else ""
            indices = [leaf.index for leaf in jax.tree.leaves(value) if isinstance(leaf, _Hole)]
            modules.update(dict.fromkeys(indices, module))
            parameters.update(indices if is_parameter else ())
        return modules, parameters

    def trace(self, call: Skeleton, arrays: Sequence[object]) -> tuple[AnyJaxpr, PyTree]:
        """Returns the marked fp32 jaxpr of `(*weights, *arrays)`, and the structure of its result.

        Raises:
          ValueError: if the model changes its state or draws random numbers.
        """

        def run(leaves: list[jax.Array], arrays: list[jax.Array]) -> object:
            weights, (args, kwargs) = self.skeleton.fill(leaves), call.fill(arrays)
            before = [each for each in interface.variables(weights) if each.is_state]
            result = call_on_copies(self._call, [(weights, *args), kwargs], self.policy)
            after = {each.path: each.value for each in before and interface.variables(weights)}
            for path in (each.path for each in before if after.get(each.path) is not each.value):
                raise Training(f"the call changes {'/'.join(path)!r}", changes_state=True)
            return result

        def traced() -> tuple[AnyJaxpr, PyTree]:
            shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in self.weights]
            with regions.deferring():
                return jax.make_jaxpr(run, return_shape=True)(shapes, list(arrays))

        try:
            with interface.entering(each.refusing_training() for each in interface.adapters()):
                jaxpr, outputs = widening.retrying_dtypes(traced)
        except Training as error:
            message = (_STATEFUL if error.changes_state else _TRAINING).format(error)
            raise ValueError(message) from error.__cause__
        return jaxpr, jax.tree.structure(outputs)

    def _call(self, args: Args, kwargs: Kwargs) -> object:
        policy = self.policy
        return call_in_region(self.fn, args, kwargs, policy, Origin.INFERENCE, policy.output_dtype)
