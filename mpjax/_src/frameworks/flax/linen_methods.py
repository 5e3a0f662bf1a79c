"""Runs the methods of Linen modules under their policies.

The outermost method of a wrapped module traces the call with `intercept` installed. That sees every
method of every submodule, works out its policy, and marks the region where a new one begins.
"""

import contextlib
import functools
from collections.abc import Iterator

import flax.linen as nn
import jax
import jax.numpy as jnp

from mpjax._src import batchnorm
from mpjax._src.call import tracing, widening
from mpjax._src.call.arguments import call_in_region
from mpjax._src.compat import linen_internals
from mpjax._src.frameworks import interface, tags
from mpjax._src.frameworks.flax import linen_rules, linen_state
from mpjax._src.frameworks.flax.linen_rules import Position
from mpjax._src.ir import regions
from mpjax._src.util import subclasses
from mpjax._src.util.context import TraceContext
from mpjax._src.util.dtypes import HALF, PyTree
from mpjax._src.util.objects import shadowing
from mpjax._src.util.trees import Args, Function, Kwargs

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
    """Installs the interceptor, unless an enclosing call has. `start` is for `ToNNX`."""
    outer = position.value
    interceptor = contextlib.nullcontext() if outer else nn.intercept_methods(intercept)
    with position(start or outer or Position()), interceptor:
        yield


def intercept(
    method: Function, args: Args, kwargs: Kwargs, context: nn.module.InterceptorContext
) -> object:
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


def marking_paths() -> contextlib.AbstractContextManager[None]:
    """For audit. Where the model really runs, `intercept` would change how, so it only marks."""
    return intercepting() if regions.mode().deferred else nn.intercept_methods(_mark_path)


def _mark_path(
    method: Function, args: Args, kwargs: Kwargs, context: nn.module.InterceptorContext
) -> object:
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
    """These two read their layer's parameters past `param`, and at `init` store the results."""

    def normalise(path: PyTree, value: PyTree, *args: object, **kwargs: object) -> object:
        value = widening.read_parameters(value) if path[0].key == "params" else value
        return method(path, value, *args, **kwargs)

    if here.policy and name in linen_internals.WEIGHT_NORMALISERS:
        return normalise
    is_init = name == "__call__" and module.is_initializing()
    return linen_state.rounding_afterwards(module)(method) if is_init else method
