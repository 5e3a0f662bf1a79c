"""Equinox, whose modules are immutable pytrees and pass their state explicitly."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jmp

from mpjax import _frameworks, _rules
from mpjax._dtypes import PyTree
from mpjax._equinox import wrap
from mpjax._frameworks import Adapter
from mpjax._rules import Carried, RulesLike
from mpjax._subclasses import class_of
from mpjax._trees import Args, Function, Kwargs


class Equinox(Adapter):
    name = "an Equinox module"

    def owns(self, model: object) -> bool:
        return issubclass(class_of(model), eqx.Module)

    def with_policy(self, model: PyTree, policy: jmp.Policy, rules: RulesLike | None) -> object:
        return wrap.with_policy(model, Carried(policy, _rules.parse_rules(rules, (eqx.Module,))))

    def value_and_grad(
        self, fn: Function, argnums: PyTree, args: Args, kwargs: Kwargs, *, widens: bool
    ) -> PyTree | None:
        """As `eqx.filter_value_and_grad`, for any of the arguments."""
        positions = argnums if isinstance(argnums, Sequence) else [argnums]
        if any(map(_frameworks.is_lent, jax.tree.leaves((args, kwargs), _frameworks.is_lent))):
            return None  # their own framework must carry their writes
        chosen = {n: x for n, x in enumerate(args) if n in positions or n - len(args) in positions}
        parts = {
            n: _partition(x)
            for n, x in chosen.items()
            if any(map(_is_module, jax.tree.leaves(x, _is_module)))
        }
        if not parts:
            return None

        def combined(*args: object, **kwargs: object) -> object:
            whole = (eqx.combine(x, parts[n][1]) if n in parts else x for n, x in enumerate(args))
            return fn(*whole, **kwargs)

        floats = (parts[n][0] if n in parts else arg for n, arg in enumerate(args))
        return jax.value_and_grad(combined, argnums, has_aux=True, allow_int=True)(
            *floats, **kwargs
        )


def _is_module(value: object) -> bool:
    """Unlike `tags.is_module`, true of what `autocast` makes of one too."""
    return isinstance(value, eqx.Module)


def _partition(tree: PyTree) -> tuple[PyTree, PyTree]:
    """A number beside the modules is differentiated, as under `jax.grad`."""

    def wanted(node: object) -> PyTree:
        return (
            jax.tree.map(eqx.is_inexact_array, node)
            if _is_module(node)
            else eqx.is_array_like(node)
        )

    return eqx.partition(tree, jax.tree.map(wanted, tree, is_leaf=_is_module))


ADAPTERS = (Equinox(),)
