"""Defining primitives from plain JAX functions."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir


def define(
    name: str,
    run: Callable[..., Any],
    abstract_eval: Callable[..., Any],
    *,
    multiple_results: bool = False,
) -> Primitive:
    """`run(platform, *operands, **params)` is told its back end: "cpu", "tpu" or "gpu"."""
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results
    primitive.def_impl(lambda *args, **params: run(jax.default_backend(), *args, **params))
    primitive.def_abstract_eval(abstract_eval)
    for platform in ("cpu", "tpu", None):
        rule = mlir.lower_fun(functools.partial(run, platform or "gpu"), multiple_results)
        mlir.register_lowering(primitive, rule, platform=platform)
    return primitive


def to(value: Any, dtype: Any) -> Any:
    return value if value.dtype == dtype else lax.convert_element_type(value, dtype)


def as_stored(half_value: Any) -> Any:
    """Widens a half value. XLA would undo a plain cast to half and back, and keep the fp32 one."""
    # With fp16's own five exponent bits, this could flush subnormal numbers.
    kept = lax.reduce_precision(half_value, 8, jnp.finfo(half_value.dtype).nmant)
    return to(kept, jnp.float32)
