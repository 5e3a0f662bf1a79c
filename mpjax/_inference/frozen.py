"""The result of `for_inference`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from mpjax import _text
from mpjax._compat.jax_internals import AnyJaxpr
from mpjax._dtypes import PyTree
from mpjax._engine import convert
from mpjax._engine.jaxprs import regions
from mpjax._engine.jaxprs.graph import Place
from mpjax._inference import known
from mpjax._inference.interpreter import Plan, Runner
from mpjax._inference.model import Model, Skeleton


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
        return f"{summary}\n{_text.table(kept, '<<')}" if kept else summary


def interpret(
    interpreter: Runner, model: Model, jaxpr: AnyJaxpr, arrays: Sequence[Array]
) -> list[Array]:
    weights = [known.weight(index, shape) for index, shape in enumerate(model.shapes)]
    return interpreter.run(jaxpr, [*weights, *arrays], Place())


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(
    recipe: Recipe, call: Skeleton, stored: Sequence[Array], arrays: Sequence[Array]
) -> object:
    jaxpr, outputs = recipe.model.trace(call, arrays)

    def run() -> list[Array]:
        evaluator = known.Evaluator(dict(zip(recipe.keys, stored, strict=True)))
        return interpret(Runner(recipe.plan, evaluator), recipe.model, jaxpr, arrays)

    return outputs.unflatten(run() if regions.mode().deferred else convert.run(run))


jax.tree_util.register_pytree_node(Frozen, lambda self: (self._arrays, self._recipe), Frozen)
jax.export.register_pytree_node_serialization(
    Frozen,
    serialized_name="mpjax.Frozen",
    serialize_auxdata=lambda recipe: recipe.token.encode(),
    deserialize_auxdata=lambda token: Recipe(bytes(token).decode()),
)
