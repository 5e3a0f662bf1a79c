"""Passes policies and rules through Flax's two bridges, `ToLinen` and `ToNNX`.

Importing this module registers each bridge with the adapter of the module that holds it.

Patterns match the paths of the variable tree. A rule may name a class of the other kind only if
`bridged_types` sees the bridge. The inside of a `ToNNX` is known only from its variables, so
patterns need `lazy_init` first. A rule for a Linen class in there is not checked for a match, and
cannot change the param dtype.
"""

import dataclasses
import functools
from collections.abc import Callable

import flax.linen as nn
from flax import nnx

from mpjax._src.compat import nnx_internals
from mpjax._src.frameworks import common, tags
from mpjax._src.frameworks.flax import linen, linen_rules, nnx_modules
from mpjax._src.frameworks.flax.linen_rules import Position, Step
from mpjax._src.frameworks.flax.linen_state import with_field_modules
from mpjax._src.frameworks.flax.nnx_state import walk
from mpjax._src.rules import Anchor, InForce
from mpjax._src.util import subclasses
from mpjax._src.util.objects import shadowing
from mpjax._src.util.trees import Function


def bridged_types(model: object) -> tuple[type, ...]:
    """Returns Linen's and NNX's base classes if a model visibly holds a bridge, else `()`."""
    held = [model]
    if isinstance(model, nn.Module):
        held += with_field_modules(model)
    elif isinstance(model, nnx.Module):
        held += [node for _, node in walk(model)]
    bridges = nnx.bridge.ToLinen, nnx.bridge.ToNNX
    is_bridged = any(issubclass(subclasses.class_of(each), bridges) for each in held)
    return (nn.Module, nnx.Module) if is_bridged else ()


@linen.adapted.register
def _to_linen(module: nnx.bridge.ToLinen, name: str, method: Function, here: Position) -> Function:
    """Passes the policy to the NNX module that `ToLinen` builds anew in each call."""
    if name != "__call__" or isinstance(module.nnx_class, _Builder):
        return method

    def run(*args: object, **kwargs: object) -> object:
        builder = _Builder(module.nnx_class, module.path, here)
        with shadowing(module, nnx_class=builder), nnx_modules.inheriting(here.policy):
            return method(*args, **kwargs)

    return run


@dataclasses.dataclass(frozen=True)
class _Builder:
    """Builds an NNX module, and gives it the policy and rules of the `ToLinen` at `path`."""

    nnx_class: Callable[..., nnx.Module]
    path: tuple[str, ...]
    here: Position

    def __call__(self, *args: object, **kwargs: object) -> nnx.Module:
        model, here = common.initializer(self.nnx_class, None)(*args, **kwargs), self.here
        start = InForce(here.label, here.rule_sets(self.path), here.policy)
        assignment = nnx_modules.Assignment(model, tags.given_policy(model), start)
        for path, cls in () if here.is_separate else assignment.modules:
            linen_rules.log_run(Step(path, cls or object))
        return assignment.apply()


@nnx_modules.adapted.register
def _to_nnx(module: nnx.bridge.ToNNX, method: Function) -> Function:
    """Runs the Linen module in a `ToNNX` under the interceptor, with the bridge's policy."""
    tag, bound = subclasses.tag_of(module), functools.partial(method, module)
    anchors = tuple(Anchor(rule_set, ()) for rule_set in tag.rule_sets)
    prefix = nnx_internals.label_of(module).names
    start = Position(tag.policy, tag.rule_sets, anchors, prefix=prefix)
    return linen.intercepting(start)(bound) if method.__name__ == "__call__" else bound
