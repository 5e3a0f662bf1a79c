"""Carrying policies and rules across Flax's two bridges, from one adapter to the other."""

import dataclasses
import functools
from collections.abc import Callable

import flax.linen as nn
from flax import nnx

from mpjax._src.compat import flax_internals
from mpjax._src.frameworks.flax import (
    linen_modules,
    linen_rules,
    nnx_methods,
    nnx_modules,
    nnx_state,
)
from mpjax._src.frameworks.flax.linen_rules import Anchor, Position, Step
from mpjax._src.frameworks.flax.linen_state import shadowing
from mpjax._src.frameworks.flax.nnx_modules import Assignment
from mpjax._src.ir import regions
from mpjax._src.ir.regions import Origin
from mpjax._src.policy import FLOAT32_POLICY
from mpjax._src.rules import InForce
from mpjax._src.util import subclasses
from mpjax._src.util.trees import Function


def is_bridged(module: object) -> bool:
    """Whether a module or class is known, before it runs, to hold modules of the other kind."""
    if isinstance(module, type):
        return issubclass(module, nnx.bridge.ToLinen | nnx.bridge.ToNNX)
    if isinstance(module, nn.Module):
        return any(
            isinstance(each, nnx.bridge.ToLinen)
            for each in flax_internals.with_field_modules(module)
        )
    return any(isinstance(each, nnx.bridge.ToNNX) for _, each in nnx_state.walk(module))


@linen_modules.adapted.register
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
        assignment = Assignment(model, subclasses.carried_by(model), start)
        for path, cls in () if position.is_separate else assignment.modules:
            linen_rules.note_run(Step(path, cls or object))
        return assignment.copy(nnx_modules.subclass)


@nnx_methods.adapted.register
def _to_nnx(module: nnx.bridge.ToNNX, method: Function) -> Function:
    """It applies its Linen module."""
    tag, label = subclasses.tag_of(module), flax_internals.label_of(module).names
    anchors = tuple(Anchor(rule_set, ()) for rule_set in tag.rule_sets)

    def run(*args: object, **kwargs: object) -> object:
        start = Position(tag.policy, tag.rule_sets, anchors, prefix=label)
        with linen_modules.intercepting(start):
            return method(module, *args, **kwargs)

    return run if method.__name__ == "__call__" else functools.partial(method, module)
