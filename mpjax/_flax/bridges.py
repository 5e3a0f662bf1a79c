"""Carrying policies and rules across Flax's two bridges, from one adapter to the other."""

import dataclasses
import functools
from collections.abc import Callable

import flax.linen as nn
from flax import nnx

from mpjax import _subclasses
from mpjax._compat import flax_internals
from mpjax._engine.jaxprs import regions
from mpjax._engine.jaxprs.regions import Origin
from mpjax._linen import coverage, layers
from mpjax._linen import methods as linen_methods
from mpjax._linen.lineage import Step
from mpjax._linen.position import Anchor, Position
from mpjax._linen.shadowing import shadowing
from mpjax._nnx import graph
from mpjax._nnx import methods as nnx_methods
from mpjax._nnx import wrap as nnx_wrap
from mpjax._nnx.assignment import Assignment
from mpjax._policy import FLOAT32_POLICY
from mpjax._rules import InForce
from mpjax._trees import Function


def is_bridged(module: object) -> bool:
    """Whether a module or class is known, before it runs, to hold modules of the other kind."""
    if isinstance(module, type):
        return issubclass(module, nnx.bridge.ToLinen | nnx.bridge.ToNNX)
    if isinstance(module, nn.Module):
        return any(
            isinstance(each, nnx.bridge.ToLinen)
            for each in flax_internals.with_field_modules(module)
        )
    return any(isinstance(each, nnx.bridge.ToNNX) for _, each in graph.walk(module))


@layers.adapted.register
def _to_linen(
    module: nnx.bridge.ToLinen, name: str, method: Function, position: Position
) -> Function:
    """It builds its NNX module anew in each call."""
    if name != "__call__" or isinstance(module.nnx_class, _Builder):
        return method

    def run(*args: object, **kwargs: object) -> object:
        builder = _Builder(module.nnx_class, module.path, position)
        with shadowing(module, nnx_class=builder), nnx_methods.inheriting(position.policy):
            return method(*args, **kwargs)

    return run


@dataclasses.dataclass(frozen=True)
class _Builder:
    nnx_class: Callable[..., nnx.Module]
    path: tuple[str, ...]
    position: Position

    def __call__(self, *args: object, **kwargs: object) -> nnx.Module:
        with regions.mark_policy(FLOAT32_POLICY, Origin.INITIALIZER):
            model = self.nnx_class(*args, **kwargs)
        position = self.position
        start = InForce(position.label, position.rule_sets(self.path), position.policy)
        assignment = Assignment(model, _subclasses.carried_by(model), start)
        for path, cls in () if position.is_separate else assignment.modules:
            coverage.note_run(Step(path, cls or object))
        return assignment.copy(nnx_wrap.subclass)


@nnx_methods.adapted.register
def _to_nnx(module: nnx.bridge.ToNNX, method: Function) -> Function:
    """It applies its Linen module."""
    tag, label = _subclasses.tag_of(module), flax_internals.label_of(module).names
    anchors = tuple(Anchor(rule_set, ()) for rule_set in tag.rule_sets)

    def run(*args: object, **kwargs: object) -> object:
        start = Position(tag.policy, tag.rule_sets, anchors, prefix=label)
        with linen_methods.intercepting(start):
            return method(module, *args, **kwargs)

    return run if method.__name__ == "__call__" else functools.partial(method, module)
