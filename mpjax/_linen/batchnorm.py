"""Forcing Linen's BatchNorm to fp32."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from flax.core.scope import Variable

from mpjax import _batchnorm
from mpjax._dtypes import widen
from mpjax._linen.state import shadowing


def run(module: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    layer_dtype = module.dtype
    with shadowing(
        module,
        dtype=_batchnorm.without_half(layer_dtype),
        param_dtype=_batchnorm.without_half(module.param_dtype),
        force_float32_reductions=True,
        variable=_guarded_variable(module),
    ):
        return _batchnorm.call_in_float32(method, args, kwargs, layer_dtype)


class _Statistic(Variable[Any]):
    """Reads as fp32, even from a checkpoint in half, and takes no value that is not finite."""

    @property
    def value(self) -> Any:
        return jax.tree.map(widen, Variable.value.fget(self))  # type: ignore[attr-defined]

    @value.setter
    def value(self, new: Any) -> None:
        kept = jax.tree.map(_batchnorm.last_finite, new, self.value)
        Variable.value.fset(self, kept)  # type: ignore[attr-defined]


def _guarded_variable(module: nn.Module) -> Callable[..., Any]:
    def variable(collection: str, *args: Any, **kwargs: Any) -> Any:
        found = type(module).variable(module, collection, *args, **kwargs)
        if collection == "batch_stats":
            found.__class__ = _Statistic
        return found

    return variable
