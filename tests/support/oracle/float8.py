"""An fp8 layer as fp8/quantization.py describes it, in plain JAX and without any of its code."""

import jax
import jax.numpy as jnp
from jax import lax


def layer(matmul, x, w, *, in_reverse):
    """`matmul(x, w)` for tokens with their features last. Forward mode quantises no tangent."""
    tokens = _quantised(_through_bfloat16(x), jnp.float8_e4m3fn, 240.0, -1)
    weight = _quantised(w, jnp.float8_e4m3fn, 240.0, None)
    result = matmul(_standing_for(x, tokens), _standing_for(w, weight))
    return _with_quantised_cotangent(result) if in_reverse else result


def _quantised(x, dtype, largest, axis):
    x = lax.stop_gradient(x)
    size = abs(x).max(axis, keepdims=True)
    scale = jnp.exp2(jnp.ceil(jnp.log2(jnp.where(size > 0, size, 1) / largest)))
    return (x / scale).astype(dtype).astype(x.dtype) * scale


def _through_bfloat16(x):
    return x.astype(jnp.bfloat16).astype(x.dtype)


def _standing_for(x, value):
    return value + (x - lax.stop_gradient(x))


# The weight's gradient has one scale for all tokens. A power of two changes only what underflows.
_with_quantised_cotangent = jax.custom_vjp(lambda y: y)
_with_quantised_cotangent.defvjp(
    lambda y: (y, None),
    lambda _, g: (_quantised(_through_bfloat16(g), jnp.float8_e5m2, 57344.0, -1),),
)
