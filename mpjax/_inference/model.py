"""A function and the structure of its weights, which can be traced without their values."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import flax
import flax.linen as nn
import jax
import jmp
from flax import nnx

from mpjax import _nnx_graph, _objects
from mpjax._boundary import region, widening
from mpjax._boundary.call import on_loan
from mpjax._dtypes import is_array, is_tree_node, map_leaves
from mpjax._engine.jaxprs import regions
from mpjax._engine.jaxprs.regions import Origin

_COLLECTIONS = ("params", "batch_stats")
_TRAINING = (
    "for_inference needs a model in evaluation mode, but {}. For NNX, call model.eval() first; for "
    "Linen, have the function pass train=False (use_running_average=True, deterministic=True)."
)
_STATEFUL = _TRAINING + " A model that writes a cache cannot be frozen: serve it under with_policy."


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A tree without its arrays."""

    treedef: Any
    statics: tuple[tuple[int, Any, type], ...]  # or jit would take 1, 1.0 and True for one key
    orders: tuple[tuple[Any, ...], ...]  # of each mapping's keys, which a treedef has sorted
    template: Any = dataclasses.field(compare=False)  # with a marker for each leaf

    @classmethod
    def of(cls, tree: Any) -> tuple["Skeleton", list[Any]]:
        leaves, treedef = jax.tree.flatten(tree)
        statics = tuple(
            (n, leaf, type(leaf)) for n, leaf in enumerate(leaves) if not _is_array_like(leaf)
        )
        template = map_leaves(lambda _: object(), tree, keep_unchanged=False)
        nodes = _objects.reachable(
            template, lambda x: _objects.contents(x) if is_tree_node(x) else {}
        )
        orders = tuple(tuple(node) for node, _ in nodes if isinstance(node, dict))
        return cls(treedef, statics, orders, template), list(filter(_is_array_like, leaves))

    def fill(self, arrays: Sequence[Any]) -> Any:
        leaves = list(arrays)
        for index, leaf, _ in self.statics:
            leaves.insert(index, leaf)
        by_marker = dict(zip(jax.tree.leaves(self.template), leaves, strict=True))
        return map_leaves(by_marker.get, self.template, keep_unchanged=False)


def _is_array_like(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


class Weight(NamedTuple):
    value: Any
    module: str
    is_parameter: bool


@dataclasses.dataclass(frozen=True)
class Model:
    fn: Callable[..., Any]
    policy: jmp.Policy
    graphdef: Any
    skeleton: Skeleton
    shapes: list[jax.ShapeDtypeStruct]

    @classmethod
    def of(
        cls, fn: Callable[..., Any], weights: Any, policy: jmp.Policy
    ) -> tuple["Model", list[Weight]]:
        graphdef = None
        if any(isinstance(item, nnx.Pytree) for item in _nnx_graph.objects_in(weights)):
            graphdef, weights = nnx.split(weights, graph=True)
        skeleton, arrays = Skeleton.of(weights)
        shapes = [
            jax.ShapeDtypeStruct(
                a.shape, jax.dtypes.canonicalize_dtype(a.dtype, allow_extended_dtype=True)
            )
            for a in arrays
        ]
        return cls(fn, policy, graphdef, skeleton, shapes), list(_described(weights))

    def trace(self, call: Skeleton, arrays: Sequence[Any]) -> tuple[Any, Any]:
        """The fp32 jaxpr of (*weights, *arrays), with its regions marked, and its output tree."""

        def run(leaves: list[Any], arrays: list[Any]) -> Any:
            weights = self.skeleton.fill(leaves)
            if self.graphdef is not None:
                weights = nnx.merge(self.graphdef, weights)
            args, kwargs = call.fill(arrays)
            before = _variable_values(weights)
            result = on_loan(self._call, [(weights, *args), kwargs], self.policy)
            after = _variable_values(weights)
            for path in (path for path, value in before.items() if after.get(path) is not value):
                raise ValueError(_STATEFUL.format(f"the call changes {path!r}"))
            return result

        def traced() -> Any:
            with regions.deferring(), nn.intercept_methods(_refuse_training):
                return jax.make_jaxpr(run, return_shape=True)(self.shapes, list(arrays))

        try:
            jaxpr, outputs = widening.trying_half_state(traced)
        except flax.errors.InvalidRngError as error:
            raise ValueError(
                _TRAINING.format("it draws random numbers, as dropout does")
            ) from error
        except (flax.errors.ModifyScopeVariableError, flax.errors.TraceContextError) as error:
            raise ValueError(_STATEFUL.format("the call changes its state")) from error
        return jaxpr, jax.tree.structure(outputs)

    def _call(self, args: Any, kwargs: Any) -> Any:
        return region.call_in_region(
            self.fn, args, kwargs, self.policy, Origin.INFERENCE, self.policy.output_dtype
        )


def _variable_values(weights: Any) -> dict[str, Any]:
    if not _nnx_graph.objects_in(weights):
        return {}
    # These layers write the normalised kernel back in each call, and a second call changes nothing.
    normalised = {
        id(node)
        for layer in _nnx_graph.nodes(weights)
        if isinstance(layer, nnx.WeightNorm | nnx.SpectralNorm)
        for node in _nnx_graph.nodes(layer.layer_instance)
        if isinstance(node, nnx.Param)
    }
    return {
        "/".join(map(str, path)): node.get_raw_value()
        for path, node in nnx.iter_graph(weights, graph=True)
        if isinstance(node, nnx.Variable) and id(node) not in normalised
    }


def _refuse_training(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    module = context.module
    if isinstance(module, nn.BatchNorm) and module.has_variable("batch_stats", "mean"):
        before: Any = module.get_variable("batch_stats", "mean")
        result = method(*args, **kwargs)
        if module.get_variable("batch_stats", "mean") is not before:
            raise ValueError(_TRAINING.format(f"{'/'.join(module.path)!r} updates its statistics"))
        return result
    return method(*args, **kwargs)


def _described(weights: Any) -> Iterator[Weight]:
    """In the order of `Skeleton.of`."""
    held = jax.tree.leaves_with_path(
        weights, is_leaf=lambda x: isinstance(x, nnx.Variable | nn.meta.AxisMetadata)
    )
    paths = [[jax.tree_util.keystr((key,), simple=True) for key in keys] for keys, _ in held]
    has_collections = any(path[:1] == ["params"] for path in paths)
    for path, (_, holder) in zip(paths, held, strict=True):
        if isinstance(holder, nnx.Variable):
            is_parameter = isinstance(holder, nnx.Param)
        else:
            is_parameter = path[:1] == ["params"] or not has_collections
        module = "/".join(path[path[0] in _COLLECTIONS : -1] or path) if path else ""
        for leaf in filter(_is_array_like, jax.tree.leaves(holder)):
            yield Weight(leaf, module, is_parameter)
