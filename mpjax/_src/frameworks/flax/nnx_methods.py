"""Runs the methods of NNX modules under their policies.

The outermost method traces the call on a copy of the model (`nnx_state`). Each method within it
marks the region where a new policy begins, if one does.
"""

import functools
from contextlib import AbstractContextManager

import jax
import jmp
from flax import nnx

from mpjax._src import batchnorm
from mpjax._src.call import tracing, widening
from mpjax._src.call.arguments import call_in_region
from mpjax._src.compat.nnx_internals import label_of
from mpjax._src.frameworks import common, tags
from mpjax._src.frameworks.flax import nnx_state
from mpjax._src.ir import regions
from mpjax._src.policy import FLOAT32_POLICY
from mpjax._src.util.context import TraceContext
from mpjax._src.util.dtypes import cast
from mpjax._src.util.objects import shadowing
from mpjax._src.util.subclasses import tag_of
from mpjax._src.util.trees import Args, Function, Kwargs

_running = TraceContext(common.Running())


def run(module: nnx.Module, method: Function, args: Args, kwargs: Kwargs) -> object:
    """Every wrapped method begins here. The outermost one traces and converts the rest."""
    if label_of(module) is None:  # it is still in `__init__`
        return method(module, *args, **kwargs)
    inputs, policy = (module, method, args, kwargs), tag_of(module).policy
    if policy and not regions.mode().deferred:
        return common.convert_method(_call, *inputs)
    return (
        _call(*inputs)
        if _running.value.on_copies
        else tracing.call_on_copies(_call, inputs, policy)
    )


def _call(module: nnx.Module, method: Function, args: Args, kwargs: Kwargs) -> object:
    label = label_of(module)
    widening.note_parameter(label.was_half)
    is_inner_call = _running.value.innermost == (type(module), label.names)
    if is_inner_call and not isinstance(module, nnx.bridge.ToNNX):
        return method(module, *args, **kwargs)
    bound, on_copies = adapted(module, method), not isinstance(module, nnx.bridge.Module)
    with common.entering_method(_running, module, label.names, on_copies=on_copies) as policy:
        if policy is None:
            return bound(*args, **kwargs)
        output_dtype = tags.output_dtype(module)
        return call_in_region(bound, args, kwargs, policy, regions.Origin.MODULE, output_dtype)


def inheriting(policy: jmp.Policy | None) -> AbstractContextManager[object]:
    """Returns a context for modules that are made under a policy which Linen has begun."""
    return _running(common.Running(frozenset([policy])))


@functools.singledispatch
def adapted(module: nnx.Module, method: Function) -> Function:
    """Returns the bound method as it is to run under a policy. `bridges` adds a case."""
    return functools.partial(method, module)


@adapted.register
def _batch_norm(module: nnx.BatchNorm, method: Function) -> Function:
    tag = tag_of(module)
    if method.__name__ != "__call__" or not tag.policy:
        return functools.partial(method, module)

    def in_float32(*args: object, **kwargs: object) -> object:
        own = [tag.half] if tag.half else nnx_state.variable_dtypes(module)

        def call(widened: nnx.BatchNorm) -> object:
            bound = functools.partial(_with_finite_statistics, method, widened)
            return batchnorm.call_in_float32(bound, args, kwargs, module.dtype, own)

        state = nnx_state.GraphState(FLOAT32_POLICY, lambda *_: True)
        return tracing.call_with_states(call, [module], [state])

    return in_float32


def _with_finite_statistics(
    method: Function, layer: nnx.BatchNorm, /, *args: object, **kwargs: object
) -> object:
    """Calls a BatchNorm without its half `dtype`. A statistic keeps its last finite value."""
    statistics = [v for v in vars(layer).values() if isinstance(v, nnx.BatchStat)]
    before = [(v.get_raw_value(), v.get_value()) for v in statistics]
    with shadowing(layer, dtype=batchnorm.without_half(layer.dtype)):
        result = method(layer, *args, **kwargs)
    for variable, (raw, old) in zip(statistics, before, strict=True):
        if isinstance(raw, jax.Ref) or variable.get_raw_value() is not raw:
            variable.set_value(batchnorm.last_finite(cast(variable.get_value(), old.dtype), old))
    return result
