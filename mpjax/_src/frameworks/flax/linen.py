"""The adapter for Flax Linen: the classes that `with_policy` generates, and their interceptor.

Only the module that is given a policy changes its class. Its outermost method traces the call with
`intercept` installed. The interceptor sees every method of every submodule, works out the
submodule's policy, and marks the equations wherever a new policy begins.

A user may take a submodule out of a bound model and call it directly, outside the interceptor. Such
a submodule is therefore returned as a copy whose class carries the policy.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import jmp
from flax import errors
from flax.linen.module import InterceptorContext

from mpjax._src import batchnorm, pickles
from mpjax._src.call import tracing, upcasting
from mpjax._src.call.arguments import call_in_region
from mpjax._src.compat import linen_internals
from mpjax._src.frameworks import common, interface, tags
from mpjax._src.frameworks.flax import linen_rules, linen_state
from mpjax._src.frameworks.flax.float8 import Float8State
from mpjax._src.frameworks.flax.linen_rules import Position, descend
from mpjax._src.frameworks.interface import CallState, ChangesState, Training, Variable
from mpjax._src.ir import regions
from mpjax._src.rules import GivenPolicy, is_within
from mpjax._src.util import subclasses
from mpjax._src.util.context import TraceContext
from mpjax._src.util.dtypes import HALF, PyTree
from mpjax._src.util.objects import ATTRIBUTE, Contents, Search, dict_of, shadowing
from mpjax._src.util.trees import Args, Function, Kwargs, map_leaves, named_leaves

position = TraceContext[Position | None](None)  # `None` while the interceptor is not installed


def run(module: nn.Module, name: str, method: Function, args: Args, kwargs: Kwargs) -> object:
    """Calls a method of a module that has a policy. The outermost such call traces the rest."""
    if module.scope is None:
        return method(*args, **kwargs)
    if regions.mode().deferred or linen_internals.is_in_setup(module):
        with intercepting():
            return method(*args, **kwargs)
    return tracing.converted(
        lambda _, method, args, kwargs: method(*args, **kwargs),
        (module, method, args, kwargs),
        subclasses.tag_of(module).policy,
        context=intercepting,
        is_part=not tags.given_policy(module) or name != "__call__",
    )


@contextlib.contextmanager
def intercepting(start: Position | None = None) -> Iterator[None]:
    """Installs the interceptor, unless an enclosing call has done so.

    `ToNNX` passes `start`, the policy and rules that its Linen module inherits.
    """
    outer = position.value
    interceptor = contextlib.nullcontext() if outer else nn.intercept_methods(intercept)
    with position(start or outer or Position()), interceptor:
        yield


def intercept(method: Function, args: Args, kwargs: Kwargs, context: InterceptorContext) -> object:
    """Runs one method of any module under the policy that holds for it."""
    module, name, outer = context.module, context.method_name, position.value or Position()
    if module.scope is None:
        return method(*args, **kwargs)
    is_inner_call = outer.is_at(module)
    here, begun = (outer, None) if is_inner_call else linen_rules.descend(outer, module)
    with contextlib.ExitStack() as stack:
        stack.enter_context(position(here))
        if not is_inner_call:
            stack.enter_context(regions.mark_path("/".join(here.label)))
            begun = (here.policy and regions.on_trial(here.label)) or begun
        if not is_inner_call and name != "setup" and here.rules:
            stack.enter_context(linen_rules.checking_rules(module, outer, name))
        if (here.rules or regions.mode().inspecting) and not here.is_separate:
            stack.enter_context(linen_rules.flagging_children(module, here.prefix))
            if name != "setup":
                linen_rules.log_run(linen_rules.Step(here.label, type(module)), module)
        if here.policy is not None:
            dtype = jnp.float32 if isinstance(module, nn.BatchNorm) else here.policy.param_dtype
            stack.enter_context(linen_state.casting_variables(module, dtype))
        interface.adapters()  # if the model has just imported NNX, this registers the bridges
        method = adapted(module, name, method, here)
        if begun is None:
            return method(*args, **kwargs)
        output_dtype = tags.output_dtype(module)
        return call_in_region(method, args, kwargs, begun, regions.Origin.MODULE, output_dtype)


def _mark_path(method: Function, args: Args, kwargs: Kwargs, context: InterceptorContext) -> object:
    if context.module.scope is None or position.value is not None:
        return method(*args, **kwargs)
    with regions.mark_path("/".join(context.module.path)):
        return method(*args, **kwargs)


# The stock layers that need more than their policy


@functools.singledispatch
def adapted(module: nn.Module, name: str, method: Function, here: Position) -> Function:
    """Returns a module's method as it is to run at a position. `bridges` adds a case."""
    return method


@adapted.register
def _batch_norm(module: nn.BatchNorm, name: str, method: Function, here: Position) -> Function:
    def in_float32(*args: object, **kwargs: object) -> object:
        dtype, param_dtype = module.dtype, module.param_dtype
        own = [leaf.dtype for leaf in jax.tree.leaves(module.variables.get("params", {}))]
        if (module.use_scale or module.use_bias) and (not own or jnp.dtype(param_dtype) in HALF):
            own = [param_dtype]
        with shadowing(
            module,
            dtype=batchnorm.without_half(dtype),
            param_dtype=batchnorm.without_half(param_dtype),
            force_float32_reductions=True,
        ):
            return batchnorm.call_in_float32(method, args, kwargs, dtype, own)

    return in_float32 if here.policy and name != "setup" else method


@adapted.register(nn.WeightNorm)
@adapted.register(nn.SpectralNorm)
def _weight_norm(module: nn.Module, name: str, method: Function, here: Position) -> Function:
    """Casts the parameters of the layer inside a `WeightNorm` or `SpectralNorm`.

    These modules read the layer's parameters without calling `param`, and during `init` they store
    the normalised values.
    """

    def normalise(path: PyTree, value: PyTree, *args: object, **kwargs: object) -> object:
        value = upcasting.read_parameters(value) if path[0].key == "params" else value
        return method(path, value, *args, **kwargs)

    if here.policy and name in linen_internals.WEIGHT_NORMALISERS:
        return normalise
    is_init = name == "__call__" and module.is_initializing()
    return linen_state.rounding_afterwards(module)(method) if is_init else method


_HANDED_OUT = "_mpjax_handed_out"  # where a bound module keeps the copies of its submodules


class LinenAdapter(interface.Adapter):
    name = "a Flax Linen or NNX module"
    module_type = nn.Module
    bound_types = linen_internals.BOUND_TYPES

    def with_policy(self, model: PyTree, given: GivenPolicy) -> object:
        tag = tags.Tag(given.policy, False, given)
        return self.subclass(model, tag) if isinstance(model, type) else _with_tag(model, tag)

    def subclass(self, cls: type, tag: tags.Tag) -> type:
        return subclasses.subclass(cls, tag, _populate)

    def why_not_callable(self, fn: object) -> str | None:
        problem = "an unbound Linen module cannot be called. Pass `model.apply`."
        return problem if isinstance(fn, nn.Module) and fn.scope is None else None

    def variables(self, node: object) -> Iterable[Variable] | None:
        return [Variable((), node)] if isinstance(node, nn.meta.AxisMetadata) else None

    def marking_paths(self) -> AbstractContextManager[object]:
        """Returns a context for `audit` in which each module marks its path on its equations.

        In the trace of the real run, `intercept` would change how the model runs, so a lighter
        interceptor is used that only marks paths.
        """
        return intercepting() if regions.mode().deferred else nn.intercept_methods(_mark_path)

    def contents(self, value: object, *, users_only: bool) -> Contents:
        """Returns only a module's fields and scope, because `setup` will remake the rest."""
        if not isinstance(value, nn.Module):
            return super().contents(value, users_only=users_only)
        names = linen_internals.field_names(value) + ([] if users_only else ["scope"])
        return {(ATTRIBUTE, name): vars(value)[name] for name in names if name in vars(value)}

    def call_state(self, inputs: Args, policy: jmp.Policy | None, *, is_traced: bool) -> CallState:
        return linen_state.ScopeState(inputs, policy) if is_traced else CallState()

    @contextlib.contextmanager
    def refusing_training(self) -> Iterator[None]:
        try:
            with nn.intercept_methods(_refuse_updated_statistics):
                yield
        except errors.InvalidRngError as error:
            raise Training("it draws random numbers, as dropout does") from error
        except (errors.ModifyScopeVariableError, errors.TraceContextError) as error:
            raise ChangesState("the call changes its state") from error

    def guard(self, state: object, primals: Args, inputs: PyTree) -> interface.Guard | None:
        fp8 = Float8State(named_leaves(primals))

        def guard(grads: PyTree, judge: Function) -> object:
            return fp8.old_unless(judge([leaf for _, leaf in fp8.true_gradients(grads)]), grads)

        return guard if fp8.old else None


ADAPTER = LinenAdapter()


def _refuse_updated_statistics(
    method: Function, args: Args, kwargs: Kwargs, context: InterceptorContext
) -> object:
    module = context.module
    if not (isinstance(module, nn.BatchNorm) and module.has_variable("batch_stats", "mean")):
        return method(*args, **kwargs)
    before: object = module.get_variable("batch_stats", "mean")
    result = method(*args, **kwargs)
    if module.get_variable("batch_stats", "mean") is not before:
        raise Training(f"{'/'.join(module.path)!r} updates its statistics")
    return result


# The generated classes


def _with_tag(module: nn.Module, tag: tags.Tag) -> nn.Module:
    new = linen_internals.copy_as(module, ADAPTER.subclass(type(module), tag))
    vars(new).pop(_HANDED_OUT, None)
    return new


def _populate(cls: Any, base: type[nn.Module]) -> None:
    """Adds the methods that apply the policy to the generated subclass `cls`."""
    # Linen has just generated these methods anew, hiding any that the model's author wrote.
    for name in ("__init__", "__eq__", "__hash__"):
        setattr(cls, name, getattr(base, name))
    linen_internals.route_method_calls(cls, _run_method)
    cls.__getattribute__ = _getattribute
    cls.__getattr__ = lambda self, name: _handed_out(self, name, base.__getattr__(self, name))
    if base.init is nn.Module.init:
        cls.init = _init
    if base.apply is nn.Module.apply and not upcasting.applies_to(subclasses.tag_of(cls).policy):
        cls.apply = _apply_as_stored
    for name, method in inspect.getmembers(base, inspect.isfunction):
        is_static = isinstance(inspect.getattr_static(base, name), staticmethod)
        if linen_internals.escapes_interceptors(method) and not is_static:
            setattr(cls, name, _intercepted(name, method))
    pickles.make_picklable(cls)


@functools.wraps(nn.Module.init)
def _init(self: nn.Module, *args: PyTree, **kwargs: PyTree) -> object:
    return common.run_init(lambda: nn.Module.init(self, *args, **kwargs), (self, args, kwargs))


@functools.wraps(nn.Module.apply)
def _apply_as_stored(self: nn.Module, variables: PyTree, *args: PyTree, **kwargs: PyTree) -> object:
    return nn.Module.apply(self, upcasting.undo_grad(variables), *args, **kwargs)


def _intercepted(name: str, method: Function) -> Function:
    """Wraps a method that Linen hides from interceptors, so that it goes through `intercept`."""

    @functools.wraps(method)
    def under_policy(self: nn.Module, *args: object, **kwargs: object) -> object:
        context = InterceptorContext(self, name, bound := functools.partial(method, self))
        return _run_method(
            self, name, lambda *a, **k: intercept(bound, a, k, context), args, kwargs
        )

    return under_policy


def _run_method(
    owner: nn.Module, name: str, method: Function, args: Args, kwargs: Kwargs
) -> object:
    """Calls a method under its policy. Submodules in the result inherit the policy."""
    result = run(owner, name, method, args, kwargs)
    if not _is_used_from_outside(owner):
        return result

    def inheriting(leaf: PyTree) -> object:
        return _set_up_anew(owner, leaf) or _inheriting(owner, leaf) if _is_bound(leaf) else leaf

    results = [interface.map_arrays(inheriting, result)]
    search = Search(results, interface.is_framework_object)
    if not search.sealed():
        search.replace({key: inheriting(target) for key, target in search.targets.items()})
    return results[0]


# Submodules that are taken out of a bound model


def _getattribute(self: nn.Module, name: str) -> object:
    value = object.__getattribute__(self, name)
    return _handed_out(self, name, value) if name in dict_of(self) else value


def _handed_out(owner: nn.Module, name: str, value: object) -> object:
    """Returns a bound module's attribute, with each submodule in it carrying its own policy."""
    is_link = name in (*linen_internals.LINKS, _HANDED_OUT)
    may_hold_modules = isinstance(value, nn.Module | tuple | list | dict | nn.FrozenDict)
    if is_link or not may_hold_modules or not _is_used_from_outside(owner):
        return value
    return map_leaves(functools.partial(_inheriting, owner), value)


def _is_used_from_outside(owner: nn.Module) -> bool:
    """Whether a bound module is being accessed from outside any call or `setup`.

    Inside a call, the interceptor gives submodules their policies.
    """
    is_idle = dict_of(owner).get("scope") is not None and position.value is None
    return is_idle and not linen_internals.is_in_setup(owner)


def _is_bound(value: object) -> bool:
    return isinstance(value, nn.Module) and value.scope is not None


def _inheriting(owner: nn.Module, child: PyTree) -> PyTree:
    """Returns a copy of a bound submodule whose class has the submodule's policy and rules."""
    if not _is_bound(child) or subclasses.tag_of(child):
        return child
    # The owner keeps the copy alive, because the copy's submodules refer to it only weakly.
    made = dict_of(owner).setdefault(_HANDED_OUT, {})
    if child.path not in made or made[child.path][0] is not child:
        is_own = is_within(child.path, owner.path)
        position, _ = descend(descend(Position(), owner)[0] if is_own else Position(), child)
        if position.policy is None:
            return child
        tag = tags.Tag(position.policy, rule_sets=position.rule_sets(child.path))
        made[child.path] = child, _with_tag(child, tag)
    return made[child.path][1]


def _set_up_anew(owner: nn.Module, old: nn.Module) -> nn.Module | None:
    """Returns the submodule of `owner`'s model that stands at the path of `old`, or `None`.

    `old` was made by a `setup` that ran inside a trace and was then undone, so it has lost its
    parents.
    """
    models = {linen_internals.model_id(linen_internals.scope_of(each)) for each in (owner, old)}
    above = [each for each in linen_rules.ancestors(owner) if is_within(old.path, each.path)]
    if len(models) > 1 or not above:
        return None
    found = above[-1]
    for name in old.path[len(found.path) :]:
        if (child := linen_internals.children(found, run_setup=True).get(name)) is None:
            return None
        found = _inheriting(found, child)
    return found if issubclass(type(found), subclasses.original(type(old))) else None
