"""The result of `for_inference`.

Deciding what to fold and what to store, and computing it.
"""

import dataclasses
import functools
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from mpjax._src import pipeline
from mpjax._src.call import callables
from mpjax._src.compat.jax_internals import AnyJaxpr
from mpjax._src.inference import expressions, folding
from mpjax._src.inference.expressions import Evaluator, Known
from mpjax._src.inference.interpreter import Plan, Runner, Survey
from mpjax._src.inference.model import Model, Skeleton, Weight
from mpjax._src.ir import regions
from mpjax._src.ir.graph import Place
from mpjax._src.policy import PolicyLike, get_policy
from mpjax._src.util.dtypes import HALF, PyTree
from mpjax._src.util.text import table


class BatchNormOutcome(NamedTuple):
    path: str
    folded: bool
    reason: str | None  # why not


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All but the arrays. Its token stands for it in jit's cache and in exported functions."""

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
        call, arrays = Skeleton.of((args, kwargs))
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


def interpret(
    interpreter: Runner, model: Model, jaxpr: AnyJaxpr, arrays: Sequence[Array]
) -> list[Array]:
    weights = [expressions.weight(index, shape) for index, shape in enumerate(model.shapes)]
    return interpreter.run(jaxpr, [*weights, *arrays], Place())


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(
    recipe: Recipe, call: Skeleton, stored: Sequence[Array], arrays: Sequence[Array]
) -> object:
    jaxpr, outputs = recipe.model.trace(call, arrays)

    def run() -> list[Array]:
        evaluator = expressions.Evaluator(dict(zip(recipe.keys, stored, strict=True)))
        return interpret(Runner(recipe.plan, evaluator), recipe.model, jaxpr, arrays)

    return outputs.unflatten(run() if regions.mode().deferred else pipeline.run(run))


jax.tree_util.register_pytree_node(Frozen, lambda self: (self._arrays, self._recipe), Frozen)
jax.export.register_pytree_node_serialization(
    Frozen,
    serialized_name="mpjax.Frozen",
    serialize_auxdata=lambda recipe: recipe.token.encode(),
    deserialize_auxdata=lambda token: Recipe(bytes(token).decode()),
)

Shapes: TypeAlias = list[jax.ShapeDtypeStruct]
Trace: TypeAlias = tuple[AnyJaxpr, Shapes]


def for_inference(
    fn: Callable[..., object], weights: PyTree, /, *example_args: object, policy: PolicyLike
) -> Frozen:
    """Returns `frozen`, with `frozen(*args)` equal to `fn(weights, *args)` under the policy.

    All that depends on the weights alone is computed once, in fp32. BatchNorm is folded into the
    kernel before it where that is right; only then are kernels and embedding tables rounded, and
    no fp32 copy is kept. The result is a pytree that takes any input shape that `fn` takes. Print
    it, or read its `batch_norms`, to see what was folded.

    Args:
      fn: runs the model in evaluation mode: `model.apply`, or `lambda model, x: model(x)` for NNX.
      weights: Linen variables, an NNX module, or any pytree of arrays. They are not changed.
      *example_args: the other arguments of one call. Only the shapes and dtypes of arrays matter.
      policy: anything that `get_policy` takes. Policies and rules that modules carry win over it.

    >>> model = nn.Sequential([nn.Dense(4), nn.BatchNorm(use_running_average=True)])
    >>> x = jnp.ones((2, 3))
    >>> frozen = for_inference(model.apply, model.init(jax.random.key(0), x), x, policy="c=f16")
    >>> frozen
    Frozen model: 2 arrays, 0.00 MiB, 1 of 1 BatchNorms folded
    >>> frozen(jnp.ones((5, 3))).shape
    (5, 4)
    """
    callables.require_function(fn, "for_inference")
    model, leaves = Model.of(fn, weights, get_policy(policy))
    if any(isinstance(leaf.value, jax.core.Tracer | jax.ShapeDtypeStruct) for leaf in leaves):
        raise TypeError(
            "for_inference reads the values of the weights, so they cannot be traced or abstract. "
            "Call it outside jax.jit, and jit its result."
        )
    call, arrays = Skeleton.of((example_args, {}))
    shapes = [jax.eval_shape(lambda x: x, array) for array in arrays]
    traces = [(model.trace(call, shapes)[0], shapes), *_other_shapes(model, call, shapes)]
    table = {
        expressions.weight(n, model.shapes[n]).key: leaf.value for n, leaf in enumerate(leaves)
    }

    def compute(value: Known) -> jax.Array:
        return Evaluator(table).for_all_steps(value)

    plan, outcomes = _plan([_survey(model, Plan(), trace) for trace in traces], leaves, compute)
    stored = _worth_storing([_survey(model, plan, trace).needed for trace in traces])
    # Copies, so that the caller may donate or delete the weights.
    arrays = [jnp.array(compute(value)) for value in stored.values()]
    return Frozen(Recipe(uuid.uuid4().hex, model, plan, tuple(stored), outcomes), arrays)


def _other_shapes(model: Model, call: Skeleton, shapes: Shapes) -> Iterator[Trace]:
    """Traces with each size changed in turn, which show what depends on the input's shape."""
    places = [(n, axis) for n, each in enumerate(shapes) for axis in range(len(each.shape))]
    groups = dict.fromkeys(
        frozenset(
            (m, a)
            for m, a in places
            if shapes[m].shape[a] == shapes[n].shape[axis] and (a == axis or any_axis)
        )
        for n, axis in places
        for any_axis in (False, True)
    )
    for group in groups:
        for resize in (lambda n: 2 * n, lambda n: n // 2):
            sizes = [list(each.shape) for each in shapes]
            for n, axis in group:
                sizes[n][axis] = resize(sizes[n][axis])
            other = [each.update(shape=tuple(new)) for each, new in zip(shapes, sizes, strict=True)]
            if any(0 in each.shape for each in other):
                continue
            try:
                jaxpr, _ = model.trace(call, other)
            except Exception:  # the model does not take this shape, and may say so in any way
                continue
            yield jaxpr, other


def _survey(model: Model, plan: Plan, trace: Trace) -> Survey:
    interpreter = Runner(plan, None)
    jax.eval_shape(functools.partial(interpret, interpreter, model, trace[0]), trace[1])
    return interpreter.survey


def _plan(
    surveys: Sequence[Survey], leaves: Sequence[Weight], compute: Callable[[Known], jax.Array]
) -> tuple[Plan, tuple[BatchNormOutcome, ...]]:
    folded, rebalanced, outcomes = set(), set(), {}
    for survey in surveys:
        for norm, kernel, half in survey.norms:
            scaled = kernel and folding.scaled(kernel, norm.kernel_axis, norm.scale)
            identity = norm.scale.key, scaled and scaled.key, half, norm.obstacle
            if identity in outcomes:
                continue
            reason = norm.obstacle
            if kernel is not None and scaled is not None:
                has_other_uses = len(survey.uses[kernel.without_layout().key]) > 1
                if has_other_uses or norm.scale.loops - kernel.loops:
                    reason = "its kernel is shared"
                elif half is not None and half not in HALF:
                    reason = "its kernel is quantised, as in fp8, with one scale for all channels"
                elif half is None or folding.fits(
                    compute(scaled), compute(kernel), _summed_axes(kernel, norm.kernel_axis), half
                ):
                    folded.add((scaled.key, half))
                else:
                    reason = f"the folded kernel would not fit {half.name}"
                    rebalanced.add((scaled.key, half))
            path = leaves[min(norm.scale.weights)].module
            outcomes[identity] = BatchNormOutcome(path, reason is None, reason)
    tables = {(table.key, half): table for survey in surveys for table, half in survey.tables}
    half_tables = frozenset(
        (key, half)
        for (key, half), table in tables.items()
        if all(leaves[n].is_parameter for n in table.weights)
        and folding.survives(compute(table), (-1,), half).all()
    )
    plan = Plan(frozenset(folded), frozenset(rebalanced), half_tables)
    return plan, tuple(dict.fromkeys(outcomes.values()))


def _summed_axes(kernel: Known, channel_axis: int) -> tuple[int, ...]:
    """Counted from the end, since a scanned kernel is computed with leading axes."""
    rank = len(kernel.shape)
    return tuple(axis - rank for axis in range(rank) if axis != channel_axis)


def _worth_storing(needs: Sequence[list[Known]]) -> dict[str, Known]:
    """The last values, on the way to those needed, that are the same for every input shape."""
    common = set.intersection(*({value.key for value in _ancestry(needed)} for needed in needs))
    stored: dict[str, Known] = {}

    def is_stored(value: Known) -> bool:
        is_plain = not value.is_view and value.op not in ("step", "widen")
        source = value.inputs[0] if value.op == "cast" else value
        return source.compute is None or (is_plain and value.key in common)

    for needed in needs:
        for value in _ancestry(needed, stop=is_stored):
            if is_stored(value):
                stored.setdefault(value.key, value)
    # If an fp32 reader needs a kernel too, one copy serves both.
    return {key: x for key, x in stored.items() if x.op != "cast" or x.inputs[0].key not in stored}


def _ancestry(
    values: list[Known], stop: Callable[[Known], bool] = lambda _: False
) -> Iterator[Known]:
    seen, todo = set(), values[::-1]
    while todo:
        if (value := todo.pop()) not in seen and value.weights:
            seen.add(value)
            yield value
            if not stop(value):
                todo.extend(value.inputs)
