"""Equinox, whose modules are immutable pytrees and pass their state explicitly."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jmp

from mpjax import _frameworks, _rules
from mpjax._dtypes import PyTree
from mpjax._equinox import tags, wrap
from mpjax._frameworks import Adapter
from mpjax._rules import Carried, RulesLike
from mpjax._trees import Args, Function, Kwargs


class Equinox(Adapter):
    name = "an Equinox module"

    def owns(self, model: object) -> bool:
        return issubclass(model if isinstance(model, type) else type(model), eqx.Module)

    def with_policy(self, model: PyTree, policy: jmp.Policy, rules: RulesLike | None) -> object:
        return wrap.with_policy(model, Carried(policy, _rules.parse_rules(rules, (eqx.Module,))))

    def carried_by(self, model: object) -> Carried | None:
        return tags.carried_by(model)

    def value_and_grad(
        self, fn: Function, argnums: PyTree, args: Args, kwargs: Kwargs, *, widens: bool
    ) -> PyTree | None:
        """As `eqx.filter_value_and_grad`, for any of the arguments."""
        positions = argnums if isinstance(argnums, Sequence) else [argnums]
        parts = {
            n: eqx.partition(arg, eqx.is_inexact_array)
            for n, arg in enumerate(args)
            if (n in positions or n - len(args) in positions) and _holds_a_module(arg)
        }
        if not parts:
            return None

        def combined(*args: object, **kwargs: object) -> object:
            whole = (eqx.combine(x, parts[n][1]) if n in parts else x for n, x in enumerate(args))
            return fn(*whole, **kwargs)

        floats = (parts[n][0] if n in parts else arg for n, arg in enumerate(args))
        return jax.value_and_grad(combined, argnums, has_aux=True)(*floats, **kwargs)


def _holds_a_module(tree: PyTree) -> bool:
    found = jax.tree.leaves(tree, lambda x: isinstance(x, eqx.Module) or _frameworks.is_lent(x))
    return any(isinstance(x, eqx.Module) for x in found) and not any(
        map(_frameworks.is_lent, found)
    )


ADAPTERS = (Equinox(),)
