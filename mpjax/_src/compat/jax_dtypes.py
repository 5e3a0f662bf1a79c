"""`STORED_FLOAT16`: fp16 values whose tangents and cotangents are fp32.

JAX gives an fp16 array fp16 cotangents, which lose whatever is below 6e-8. That would affect each
value that is saved for the backward pass, in a second derivative too. `STORED_FLOAT16` is an
extended dtype, like the dtype of PRNG keys, and XLA sees plain fp16.
`jax.experimental.primal_tangent_dtype` is the same idea, but its arrays cannot be sharded or leave
a `jit`.
"""

import functools
from typing import Any

from jax import Array, lax
from jax._src import core, dispatch, dtypes, earray, sharding_impls, tree_util
from jax._src.interpreters import mlir, pxla

from mpjax._src.util.dtypes import FLOAT16, FLOAT32


class _StoredArray(earray.EArray):
    """A residual that has left a `jit`, as under `jax.grad(jax.jit(f))`."""

    addressable_shards = property(lambda self: self._data.addressable_shards)  # for debug_nans
    nbytes = property(lambda self: self._data.nbytes)


class _Rules:
    """What JAX asks of an extended dtype."""

    allow_conversion = False

    @staticmethod
    def physical_element_aval(_: object) -> core.ShapedArray:
        return core.ShapedArray((1,), FLOAT16)  # JAX cannot shard an element with no axes

    @staticmethod
    def tangent_dtype(_: object) -> object:
        return FLOAT32

    @staticmethod
    def full(shape: tuple[int, ...], value: Array, _: object) -> Array:
        return from_float16(lax.full(shape, value, FLOAT16))

    @staticmethod
    def global_sharded_result_handler(aval: Any, sharding: Any, committed: bool) -> object:
        physical = core.physical_aval(aval), sharding_impls.physical_sharding(aval, sharding)
        handler = pxla.global_result_handlers[core.ShapedArray](*physical, committed)
        return handler.wrap(lambda data: _StoredArray(aval, data))


class _StoredFloat16(dtypes.ExtendedDType):
    name, type, itemsize, _rules = "float16", dtypes.extended, 2, _Rules

    def __repr__(self) -> str:
        return "stored_float16"


STORED_FLOAT16: Any = _StoredFloat16()


def format_of(dtype: Any) -> Any:
    """Returns fp16 for `STORED_FLOAT16`, and any other dtype unchanged."""
    return FLOAT16 if dtype is STORED_FLOAT16 else dtype


def tangent_dtype(dtype: Any) -> Any:
    return FLOAT32 if dtype is STORED_FLOAT16 else dtype


def from_float16(value: Array) -> Array:
    """Reinterprets an fp16 array as `STORED_FLOAT16`, without changing its bits."""
    return _view_p.bind(value, dtype=STORED_FLOAT16)


def plain(value: Array) -> Array:
    """Reinterprets a `STORED_FLOAT16` array as fp16, and returns any other value unchanged.

    Use it only in code that is never differentiated, such as a lowering.
    """
    is_stored = getattr(value, "dtype", None) is STORED_FLOAT16
    return _view_p.bind(value, dtype=FLOAT16) if is_stored else value


# Reinterprets the bits between fp16 and `STORED_FLOAT16`. JAX's own conversion does not accept a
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
