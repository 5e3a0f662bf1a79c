"""The stock Linen layers that need more than their policy: BatchNorm, WeightNorm, SpectralNorm."""

import functools

import flax.linen as nn
import jax
from jax.typing import DTypeLike

from mpjax import _batchnorm
from mpjax._boundary import widening
from mpjax._compat import flax_internals
from mpjax._dtypes import PyTree
from mpjax._frameworks import Training
from mpjax._linen import state
from mpjax._linen.position import Position
from mpjax._linen.shadowing import shadowing
from mpjax._trees import Args, Function, Kwargs


@functools.singledispatch
def adapted(module: nn.Module, name: str, method: Function, position: Position) -> Function:
    """The method of a module, as it is to run at a position. `bridges` adds a case."""
    return method


@adapted.register
def _batch_norm(module: nn.BatchNorm, name: str, method: Function, position: Position) -> Function:
    def run(*args: object, **kwargs: object) -> object:
        stored = jax.tree.leaves(module.variables.get("params", {}))
        own = [leaf.dtype for leaf in stored]
        if (module.use_scale or module.use_bias) and (not own or _is_half(module.param_dtype)):
            own = [module.param_dtype]
        result_dtype = _batchnorm.result_dtype(module.dtype, (args, kwargs), own)
        with shadowing(
            module,
            dtype=_batchnorm.without_half(module.dtype),
            param_dtype=_batchnorm.without_half(module.param_dtype),
            force_float32_reductions=True,
        ):
            return _batchnorm.call_in_float32(method, args, kwargs, result_dtype)

    return run if position.policy and name != "setup" else method


@adapted.register(nn.WeightNorm)
@adapted.register(nn.SpectralNorm)
def _weight_norm(module: nn.Module, name: str, method: Function, position: Position) -> Function:
    """These two read their layer's parameters past `param`, and at `init` store the results."""

    def normalise(path: PyTree, value: PyTree, *args: object, **kwargs: object) -> object:
        is_parameter = path[0].key == "params"
        return method(
            path, widening.read_parameters(value) if is_parameter else value, *args, **kwargs
        )

    def initialise(*args: object, **kwargs: object) -> object:
        with state.rounding_afterwards(module):
            return method(*args, **kwargs)

    if position.policy and name in flax_internals.WEIGHT_NORMALISERS:
        return normalise
    return initialise if name == "__call__" and module.is_initializing() else method


def refuse_updated_statistics(
    method: Function, args: Args, kwargs: Kwargs, context: nn.module.InterceptorContext
) -> object:
    module = context.module
    if not (isinstance(module, nn.BatchNorm) and module.has_variable("batch_stats", "mean")):
        return method(*args, **kwargs)
    before: object = module.get_variable("batch_stats", "mean")
    result = method(*args, **kwargs)
    if module.get_variable("batch_stats", "mean") is not before:
        raise Training(f"{'/'.join(module.path)!r} updates its statistics", changes_state=False)
    return result


def _is_half(dtype: DTypeLike) -> bool:
    return _batchnorm.without_half(dtype) is not dtype
