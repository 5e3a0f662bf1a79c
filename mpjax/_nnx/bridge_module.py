"""`nnx.bridge.Module`, which makes its parameters and submodules as it runs, as Linen does."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import nnx

from mpjax import _rules, _subclasses
from mpjax._boundary import call, widening
from mpjax._compat import flax_internals
from mpjax._context import setting
from mpjax._dtypes import PyTree, cast, is_half
from mpjax._engine.jaxprs import regions
from mpjax._engine.jaxprs.regions import Origin
from mpjax._nnx import graph
from mpjax._nnx.assignment import Assignment
from mpjax._nnx.methods import Resolved
from mpjax._policy import FLOAT32_POLICY
from mpjax._rules import InForce, Path
from mpjax._trees import Function

_made = contextvars.ContextVar[list[tuple[Path, type | None]]]("made")


def populate(cls: Any, base: Any, subclass: Callable[[type, Resolved], type]) -> None:
    tag: Resolved = _subclasses.tag_of(cls)

    def attach(parent: nnx.bridge.Module, name: str, value: object) -> None:
        if (label := flax_internals.label_of(parent)) is None or parent.scope is None:
            return
        here = InForce(label.names, tag.rule_sets, tag.policy)
        for names, child in graph.held_as(name, value):
            if isinstance(child, nnx.Module):
                assignment = Assignment(child, _subclasses.carried_by(child), here.below(names))
                assignment.copy(subclass, in_place=True)
                _made.get([]).extend(assignment.modules)

    def param(
        self: nnx.bridge.Module, name: str, init_fn: Function, *args: object, **kwargs: object
    ) -> PyTree:
        def draw(*args: object, **kwargs: object) -> object:
            with regions.mark_policy(FLOAT32_POLICY, Origin.INITIALIZER):
                drawn, dtype = init_fn(*args, **kwargs), tag.policy and tag.policy.param_dtype
                return drawn if dtype is None else jax.tree.map(lambda x: cast(x, dtype), drawn)

        variable = base.param(self, name, draw, *args, **kwargs)
        # The loan has widened those that the module had when the call began.
        if widening.is_on() and is_half(raw := variable.get_raw_value()) and _is_set_up(self):
            return flax_internals.copy_variable(variable, widening.of_parameter(raw, True))
        return variable

    def apply(self: nnx.bridge.Module, *args: object, **kwargs: object) -> object:
        is_init = flax_internals.is_initialising(kwargs)

        def run() -> object:
            with regions.deferring() if is_init else contextlib.nullcontext():
                return base.apply(self, *args, **kwargs)

        with _checking_rules(self, is_init, kwargs.get("method", "__call__") == "__call__"):
            return call.untraced(run, (args, kwargs)) if is_init else run()

    flax_internals.before_setattr(cls, attach)
    cls.param, cls.apply = param, apply


def require_own_name(module: nnx.Module) -> None:
    """Flax counts automatic names for each class, and ours has the name of its base."""
    cls = type(module)
    if isinstance(module, nnx.bridge.Module) and not flax_internals.share_automatic_names(
        cls, _subclasses.original(cls)
    ):
        raise ValueError(
            f"This {cls.__name__} would share its automatic name, and so its variables, with "
            "one that has another policy. Give it a `name=`."
        )


def _is_set_up(module: nnx.bridge.Module) -> bool:
    return not hasattr(module, "setup") or flax_internals.has_run_setup(module)


@contextlib.contextmanager
def _checking_rules(
    module: nnx.bridge.Module, is_init: bool, is_whole_call: bool
) -> Iterator[None]:
    with setting(_made, Assignment(module, None, InForce()).modules) as made:
        yield
    carried = _subclasses.carried_by(module)
    if carried and is_whole_call:
        rules = carried.rules if is_init else _rules.patterns(carried.rules)
        _rules.require_matched(rules, type(module).__name__, made)
