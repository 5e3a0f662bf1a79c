"""`for_inference`, its result `Frozen`, and the `Model` that it traces without the weights' values.

Freezing takes two dry runs for each traced input shape. The first finds the BatchNorms and the
embedding tables, whose values decide the `Plan`: what to fold, and what to keep in half. The second
finds the arrays to store under that plan.
"""

import contextlib
import dataclasses
import functools
import itertools
import uuid
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import jmp
from jax import Array

from mpjax._src import pipeline
from mpjax._src.call import callables, upcasting
from mpjax._src.call.arguments import call_in_region
from mpjax._src.call.tracing import call_on_copies
from mpjax._src.compat.jax_internals import AnyJaxpr, warn
from mpjax._src.frameworks import interface
from mpjax._src.inference import folding
from mpjax._src.inference.expressions import Evaluator, Expression, ancestors, weight
from mpjax._src.inference.interpreter import PartialEvaluator, Plan, Usage
from mpjax._src.ir import regions, tables
from mpjax._src.ir.regions import Origin
from mpjax._src.policy import PolicyLike, get_policy
from mpjax._src.util.dtypes import HALF, PyTree, is_array
from mpjax._src.util.objects import contents, reachable
from mpjax._src.util.text import table
from mpjax._src.util.trees import Args, Function, Kwargs, is_tree_node

_COLLECTIONS = ("params", "batch_stats")
_TRAINING = (
    "for_inference needs a model in evaluation mode, but {}. For NNX, call model.eval() first; for "
    "Linen, have the function pass train=False (use_running_average=True, deterministic=True)."
)
_STATEFUL = _TRAINING + " A model that writes a cache cannot be frozen: serve it under with_policy."


def for_inference(
    fn: Callable[..., object], weights: PyTree, /, *example_args: object, policy: PolicyLike
) -> "Frozen":
    """Returns `frozen`, with `frozen(*args)` equal to `fn(weights, *args)` under the policy.

    Everything that depends only on the weights is computed once, in fp32. BatchNorm is folded into
    the preceding kernel where that is safe, and then kernels and embeddings are rounded. The result
    takes any input shape that `fn` takes.

    Args:
      fn: runs the model in evaluation mode: `model.apply`, or `lambda model, x: model(x)` for NNX.
      weights: Linen variables, an NNX module, or any pytree of arrays.
      *example_args: the other arguments of one call. Only the shapes and dtypes of arrays matter.
      policy: anything that `get_policy` takes. A module's own policy and rules override it.

    Examples:
      >>> model = nn.Sequential([nn.Dense(4), nn.BatchNorm(use_running_average=True)])
      >>> x = jnp.ones((2, 3))
      >>> frozen = for_inference(model.apply, model.init(jax.random.key(0), x), x, policy="c=f16")
      >>> frozen
      Frozen model: 2 arrays, 0.00 MiB, 1 of 1 BatchNorms folded
      >>> frozen(jnp.ones((5, 3))).shape
      (5, 4)
    """
    callables.require_function(fn, "for_inference")
    if not example_args and interface.owner_of(fn) and split_arrays(fn)[1]:
        raise TypeError(
            "for_inference takes a function and then the weights, but got a model and its input. "
            "Write for_inference(lambda model, x: model(x), model, x, policy=policy)."
        )
    skeleton, values = split_arrays(weights)
    chosen = get_policy(policy)
    if any(isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct) for value in values):
        raise TypeError(
            "for_inference reads the values of the weights, so they cannot be traced or abstract. "
            "Call it outside jax.jit, and jit its result."
        )
    model = Model(fn, chosen, skeleton, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in values])
    call, arrays = split_arrays((example_args, {}))
    traces = _traces(model, call, jax.eval_shape(lambda x: x, arrays))
    for message in tables.warnings_for(traces[0][0]):
        warn(message)
    by_key = {each.key: value for each, value in zip(model.weights, values, strict=True)}

    def compute(value: Expression) -> Array:
        return Evaluator(by_key).for_all_steps(value)

    plan, outcomes = _make_plan(model, list(_dry_runs(model, Plan(), traces)), compute)
    stored = _worth_storing([usage.needed for usage in _dry_runs(model, plan, traces)])
    # Copies, so that the caller may donate or delete the weights.
    arrays = [jnp.array(compute(value)) for value in stored.values()]
    return Frozen(Recipe(uuid.uuid4().hex, model, plan, tuple(stored), outcomes), arrays)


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
                raise interface.ChangesState(f"the call changes {'/'.join(path)!r}")
            return result

        def traced() -> tuple[AnyJaxpr, PyTree]:
            shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in self.weights]
            with regions.deferring():
                return jax.make_jaxpr(run, return_shape=True)(shapes, list(arrays))

        try:
            with interface.entering(each.refusing_training() for each in interface.adapters()):
                jaxpr, outputs = upcasting.retrying_dtypes(traced)
        except interface.Training as error:
            message = _STATEFUL if isinstance(error, interface.ChangesState) else _TRAINING
            raise ValueError(message.format(error)) from error.__cause__
        return jaxpr, jax.tree.structure(outputs)

    def _call(self, args: Args, kwargs: Kwargs) -> object:
        policy = self.policy
        return call_in_region(self.fn, args, kwargs, policy, Origin.INFERENCE, policy.output_dtype)


Shapes: TypeAlias = list[jax.ShapeDtypeStruct]
Trace: TypeAlias = tuple[AnyJaxpr, Shapes]


class BatchNormOutcome(NamedTuple):
    """Whether one BatchNorm was folded into its layer."""

    path: str
    folded: bool
    reason: str | None  # why it was not folded


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Everything in a `Frozen` except its arrays.

    Only the unique `token` identifies it in jit's cache and in exports.
    """

    token: str
    model: Any = dataclasses.field(default=None, compare=False)
    plan: Plan = dataclasses.field(default=Plan(), compare=False)
    keys: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    batch_norms: tuple[BatchNormOutcome, ...] = dataclasses.field(default=(), compare=False)


class Frozen:
    """A model ready to serve: a callable pytree whose leaves are the stored arrays."""

    def __init__(self, recipe: Recipe, arrays: Sequence[Array]) -> None:
        self._recipe, self._arrays = recipe, tuple(arrays)

    @property
    def batch_norms(self) -> tuple[BatchNormOutcome, ...]:
        """For each BatchNorm: its `path`, whether it was `folded`, and if not, the `reason`."""
        return self._recipe.batch_norms

    def __call__(self, *args: object, **kwargs: object) -> PyTree:
        call, arrays = split_arrays((args, kwargs))
        return _run(self._recipe, call, self._arrays, arrays)

    def __repr__(self) -> str:
        size = sum(getattr(array, "nbytes", 0) for array in self._arrays)
        kept = [(x.path, f"not folded: {x.reason}") for x in self.batch_norms if not x.folded]
        total = len(self.batch_norms)
        summary = (
            f"Frozen model: {len(self._arrays)} arrays, {size / 2**20:.2f} MiB, "
            f"{total - len(kept)} of {total} BatchNorms folded"
        )
        return f"{summary}\n{table(kept, '<<')}" if kept else summary


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(
    recipe: Recipe, call: Skeleton, stored: Sequence[Array], arrays: Sequence[Array]
) -> object:
    """Traces the model for one input shape, and runs it on the stored arrays under its policy."""
    jaxpr, outputs = recipe.model.trace(call, arrays)

    def run() -> list[Array]:
        evaluator = Evaluator(dict(zip(recipe.keys, stored, strict=True)))
        return PartialEvaluator(jaxpr, recipe.plan, evaluator)([*recipe.model.weights, *arrays])

    return outputs.unflatten(run() if regions.mode().deferred else pipeline.run(run))


jax.tree_util.register_pytree_node(Frozen, lambda self: (self._arrays, self._recipe), Frozen)
jax.export.register_pytree_node_serialization(
    Frozen,
    serialized_name="mpjax.Frozen",
    serialize_auxdata=lambda recipe: recipe.token.encode(),
    deserialize_auxdata=lambda token: Recipe(bytes(token).decode()),
)


def _traces(model: Model, call: Skeleton, shapes: Shapes) -> list[Trace]:
    """Traces the model on the example's shapes, and then with each size doubled and halved.

    A value that is the same in all these traces is taken not to depend on the input's shape. A
    later call that takes a path through the model which none of them took is an error.
    """
    traces = [(model.trace(call, shapes)[0], shapes)]
    sizes = {(n, axis): size for n, x in enumerate(shapes) for axis, size in enumerate(x.shape)}
    # Equal sizes may have to change together, so group them both by axis and across all axes.
    groups = dict.fromkeys(
        frozenset(at for at in sizes if sizes[at] == size and (any_axis or at[1] == axis))
        for (_, axis), size in sizes.items()
        for any_axis in (False, True)
    )
    for group, resize in itertools.product(groups, (lambda n: 2 * n, lambda n: n // 2)):
        new = sizes | {at: resize(sizes[at]) for at in group}
        other = [x.update(shape=[new[n, a] for a in range(x.ndim)]) for n, x in enumerate(shapes)]
        if 0 not in new.values():
            with contextlib.suppress(Exception):  # a model may refuse a shape in any way
                traces.append((model.trace(call, other)[0], other))
    return traces


def _dry_runs(model: Model, plan: Plan, traces: Sequence[Trace]) -> Iterator[Usage]:
    for jaxpr, shapes in traces:
        run = PartialEvaluator(jaxpr, plan)
        jax.eval_shape(lambda arrays, run=run: run([*model.weights, *arrays]), shapes)
        yield run.usage


def _make_plan(
    model: Model, usages: Sequence[Usage], compute: Callable[[Expression], Array]
) -> tuple[Plan, tuple[BatchNormOutcome, ...]]:
    """Decides from the weights' values which BatchNorms fold, and which tables fit in half."""
    modules, parameters = model.describe_weights()
    folded, rebalanced, outcomes = set(), set(), {}
    for usage in usages:
        for norm, kernel, half in usage.norms:
            reason, axis = norm.obstacle, norm.kernel_axis
            scaled = kernel and folding.scaled_kernel(kernel, axis, norm.scale)
            if (identity := (norm.scale.key, scaled and scaled.key, half, reason)) in outcomes:
                continue
            if kernel is not None and scaled is not None:
                # Counted from the end, since a scanned kernel is computed with leading axes.
                others = tuple(n - len(kernel.shape) for n in range(len(kernel.shape)) if n != axis)
                has_other_uses = len(usage.uses[kernel.without_layout().key]) > 1
                if has_other_uses or norm.scale.loops - kernel.loops:
                    reason = "its kernel is shared"
                elif half is not None and half not in HALF:
                    reason = "its kernel is quantised, as in fp8, with one scale for all channels"
                elif half is None or folding.fits(compute(scaled), compute(kernel), others, half):
                    folded.add((scaled.key, half))
                else:
                    reason = f"the folded kernel would overflow or underflow {half.name}"
                    rebalanced.add((scaled.key, half))
            path = modules.get(min(norm.scale.weights), "")
            outcomes[identity] = BatchNormOutcome(path, reason is None, reason)
    looked_up = {(table.key, half): table for usage in usages for table, half in usage.tables}
    half_tables = frozenset(
        (key, half)
        for (key, half), table in looked_up.items()
        if table.weights <= parameters and folding.survives(compute(table), (-1,), half).all()
    )
    plan = Plan(frozenset(folded), frozenset(rebalanced), half_tables)
    return plan, tuple(dict.fromkeys(outcomes.values()))


def _worth_storing(needs: Sequence[list[Expression]]) -> dict[str, Expression]:
    """Returns the expressions to store, by key.

    On the path from the weights to each needed value, it picks the last expression that is the same
    for every input shape.
    """
    common = set.intersection(*({value.key for value in ancestors(needed)} for needed in needs))
    stored: dict[str, Expression] = {}

    def is_stored(value: Expression) -> bool:
        is_plain = not value.is_view and value.op not in ("step", "widen")
        source = value.inputs[0] if value.op == "cast" else value
        return source.compute is None or (is_plain and value.key in common)

    for needed in needs:
        for value in filter(is_stored, ancestors(needed, stop=is_stored)):
            stored.setdefault(value.key, value)
    # If the fp32 kernel is stored anyway, its half copy is not stored too.
    return {key: x for key, x in stored.items() if x.op != "cast" or x.inputs[0].key not in stored}
