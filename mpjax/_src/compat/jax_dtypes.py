"""The stored dtypes: fp16 and bf16 values whose tangents and cotangents are fp32.

JAX gives an fp16 array fp16 cotangents, which lose whatever is below 6e-8. That would affect each
value that is saved for the backward pass, in a second derivative too. A bf16 cotangent loses terms
if it is summed over a long loop. A stored dtype is an extended dtype, like the dtype of PRNG keys,
and XLA sees plain fp16 or bf16.
`jax.experimental.primal_tangent_dtype` is the same idea, but its arrays cannot be sharded or leave
a `jit`.
"""

import functools
from typing import Any

from jax import Array, lax
from jax._src import core, dispatch, dtypes, earray, sharding_impls, tree_util
from jax._src.interpreters import mlir, pxla

from mpjax._src.util.dtypes import BFLOAT16, FLOAT16, FLOAT32


class _StoredArray(earray.EArray):
    """A residual that has left a `jit`, as under `jax.grad(jax.jit(f))`."""

    addressable_shards = property(lambda self: self._data.addressable_shards)  # for debug_nans
    nbytes = property(lambda self: self._data.nbytes)


class _Rules:
    """What JAX asks of an extended dtype."""

    allow_conversion = False

    @staticmethod
    def physical_element_aval(dtype: Any) -> core.ShapedArray:
        return core.ShapedArray((1,), dtype.format)  # JAX cannot shard an element with no axes

    @staticmethod
    def tangent_dtype(_: object) -> object:
        return FLOAT32

    @staticmethod
    def full(shape: tuple[int, ...], value: Array, dtype: Any) -> Array:
        return viewed(lax.full(shape, value, dtype.format), dtype)

    @staticmethod
    def global_sharded_result_handler(aval: Any, sharding: Any, committed: bool) -> object:
        physical = core.physical_aval(aval), sharding_impls.physical_sharding(aval, sharding)
        handler = pxla.global_result_handlers[core.ShapedArray](*physical, committed)
        return handler.wrap(lambda data: _StoredArray(aval, data))


class _Stored(dtypes.ExtendedDType):
    type, itemsize, _rules = dtypes.extended, 2, _Rules

    def __init__(self, format: Any) -> None:
        self.format, self.name = format, format.name

    def __repr__(self) -> str:
        return f"stored_{self.name}"


STORED_FLOAT16: Any = _Stored(FLOAT16)
STORED_BFLOAT16: Any = _Stored(BFLOAT16)


def is_stored(dtype: Any) -> bool:
    return isinstance(dtype, _Stored)


def format_of(dtype: Any) -> Any:
    """Returns fp16 or bf16 for a stored dtype, and any other dtype unchanged."""
    return dtype.format if is_stored(dtype) else dtype


def tangent_dtype(dtype: Any) -> Any:
    return FLOAT32 if is_stored(dtype) else dtype


def viewed(value: Array, dtype: Any) -> Array:
    """Reinterprets a plain array as `dtype` if that is a stored one, without changing its bits."""
    return _view_p.bind(value, dtype=dtype) if is_stored(dtype) else value


def plain(value: Array) -> Array:
    """Reinterprets an array of a stored dtype as a plain one. Any other value is unchanged.

    Use it only in code that is never differentiated, such as a lowering.
    """
    dtype = getattr(value, "dtype", None)
    return _view_p.bind(value, dtype=format_of(dtype)) if is_stored(dtype) else value


# Reinterprets the bits between a plain and a stored dtype. JAX's own conversion does not accept a
# reduced sharding.
_view_p = core.Primitive("view")
_view_p.def_impl(functools.partial(dispatch.apply_primitive, _view_p))
_view_p.def_abstract_eval(lambda x, dtype: x.update(dtype=dtype, weak_type=False))
mlir.register_lowering(_view_p, lambda ctx, x, dtype: [mlir.reshape(ctx, x, ctx.avals_out[0])])

pxla.shard_arg_handlers[_StoredArray] = pxla.shard_arg_handlers[earray.EArray]
core.pytype_aval_mappings[_StoredArray] = core.pytype_aval_mappings[earray.EArray]
dtypes.register_canonicalize_value_handler(_StoredArray, None)
tree_util.dispatch_registry.register_node(
    _StoredArray, lambda x: ((x._data,), x.aval), lambda aval, data: _StoredArray(aval, *data)
)
