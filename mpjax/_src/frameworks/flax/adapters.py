"""Flax's two kinds of module. Each may hold the other, so they are loaded together."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import flax.linen as nn
import jmp
from flax import errors, nnx

from mpjax._src.call.callables import StandIn
from mpjax._src.compat import flax_internals
from mpjax._src.frameworks.flax import bridges, linen_modules, linen_rules, nnx_modules, nnx_state
from mpjax._src.frameworks.flax.guard import guard_for
from mpjax._src.frameworks.flax.linen_state import ScopeLoan
from mpjax._src.frameworks.flax.nnx_state import ObjectLoan
from mpjax._src.frameworks.interface import Adapter, Loan, Training, Variable
from mpjax._src.rules import Carried, RulesLike, parse_rules
from mpjax._src.util.dtypes import PyTree
from mpjax._src.util.objects import ATTRIBUTE, Contents
from mpjax._src.util.subclasses import class_of
from mpjax._src.util.trees import Args, Function, Kwargs


class _Flax(Adapter):
    name = "a Flax Linen or NNX module"
    base: type
    wrap: Callable[[PyTree, Carried], object]
    guard = staticmethod(guard_for)

    def owns(self, model: object) -> bool:
        return issubclass(class_of(model), self.base)

    def with_policy(self, model: object, policy: jmp.Policy, rules: RulesLike | None) -> object:
        classes = (nn.Module, nnx.Module) if rules and bridges.is_bridged(model) else (self.base,)
        return self.wrap(model, Carried(policy, parse_rules(rules, classes)))


class Linen(_Flax):
    base = nn.Module
    bound_types = flax_internals.LINEN_TYPES
    wrap = staticmethod(linen_modules.with_policy)
    marking_paths = staticmethod(linen_modules.marking_paths)

    def carried_by(self, model: PyTree) -> Carried | None:
        return linen_rules.carried_by(model)

    def why_not_callable(self, fn: object) -> str | None:
        is_unbound = isinstance(fn, nn.Module) and fn.scope is None
        return (
            "an unbound Linen module cannot be called. Pass `model.apply`." if is_unbound else None
        )

    def variables(self, node: object) -> Iterable[Variable] | None:
        return [Variable((), node)] if isinstance(node, nn.meta.AxisMetadata) else None

    def contents(self, value: object, *, users_only: bool) -> Contents:
        """Of a module only its fields and scope, since its `setup` will run again."""
        if not isinstance(value, nn.Module):
            return super().contents(value, users_only=users_only)
        names = flax_internals.field_names(value) + ([] if users_only else ["scope"])
        own = vars(value)
        return {(ATTRIBUTE, name): own[name] for name in names if name in own}

    def loan(self, inputs: Args, policy: jmp.Policy | None, *, is_traced: bool) -> Loan:
        return ScopeLoan(inputs, policy) if is_traced else Loan()

    @contextlib.contextmanager
    def refusing_training(self) -> Iterator[None]:
        try:
            with nn.intercept_methods(linen_modules.refuse_updated_statistics):
                yield
        except errors.InvalidRngError as error:
            text = "it draws random numbers, as dropout does"
            raise Training(text, changes_state=False) from error
        except (errors.ModifyScopeVariableError, errors.TraceContextError) as error:
            raise Training("the call changes its state", changes_state=True) from error


class NNX(_Flax):
    base = nnx.Module
    lent_types = flax_internals.NNX_TYPES
    wrap = staticmethod(nnx_modules.with_policy)
    with_paths = staticmethod(nnx_modules.with_paths)

    def variables(self, node: object) -> Iterable[Variable] | None:
        return nnx_state.described(node) if flax_internals.is_nnx_object(node) else None

    def contents(self, value: object, *, users_only: bool) -> Contents:
        held = super().contents(value, users_only=users_only and isinstance(value, nnx.Variable))
        is_users = flax_internals.is_users_attribute
        return {key: item for key, item in held.items() if not users_only or is_users(key[1])}

    def copier(self, fn: Callable[[PyTree], object]) -> Callable[[object], object]:
        return nnx_state.Copier(lambda old: nnx_state.mapped(fn, old), leaf=fn)

    def loan(self, inputs: Args, policy: jmp.Policy | None, *, is_traced: bool) -> Loan:
        return ObjectLoan(policy)

    def value_and_grad(
        self, fn: Function, argnums: object, args: Args, kwargs: Kwargs, *, widens: bool
    ) -> PyTree | None:
        if not nnx_state.objects_in((args, kwargs)):
            return None
        return nnx_state.value_and_grad(fn, argnums, args, kwargs, widens=widens)


# Or a module would refuse `full_precision(layer)` as an attribute, for holding data.
nnx.register_data_type(StandIn)
ADAPTERS = Linen(), NNX()
