"""The dtypes that policies deal in, and casts between them."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

DType: TypeAlias = np.dtype[Any]
PyTree: TypeAlias = Any

BFLOAT16, FLOAT16 = HALF = (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16))
FLOAT32 = jnp.dtype(jnp.float32)
_FLOATS = (*HALF, FLOAT32, jnp.dtype(jnp.float64))


def is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic) and not isinstance(value, jax.Ref)


def is_float(value: PyTree) -> bool:
    """True for the arrays that policies apply to, which leaves out fp8."""
    return is_array(value) and value.dtype in _FLOATS


def is_inexact(value: PyTree) -> bool:
    """Whether an array or an abstract value is floating or complex, and so has derivatives."""
    return jnp.issubdtype(value.dtype, jnp.inexact)


def is_half(value: PyTree) -> bool:
    return is_array(value) and value.dtype in HALF


def spacing(dtype: DType) -> float:
    """Returns a dtype's `eps`: the gap between 1 and the next larger number."""
    return float(jnp.finfo(dtype).eps)


def cast(value: PyTree, dtype: DTypeLike) -> PyTree:
    """Casts a bf16, fp16, fp32 or fp64 array to `dtype`, and returns anything else unchanged."""
    if not is_float(value) or value.dtype == dtype:
        return value
    return jax.lax.convert_element_type(value, dtype)


def upcast(value: object) -> PyTree:
    return cast(value, FLOAT32) if is_half(value) else value


def stored_as(value: object, dtype: DTypeLike) -> object:
    """As `cast`, also for the shapes that stand for arrays in an abstract model."""
    if isinstance(value, jax.ShapeDtypeStruct) and value.dtype in _FLOATS and value.dtype != dtype:
        return value.update(dtype=dtype)
    return cast(value, dtype)
