"""A softmax with a half result, differentiated through that result."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from mpjax._compat.jax_dtypes import format_of, tangent_dtype
from mpjax._dtypes import FLOAT32, DType
from mpjax._engine.primitives.define import Tangent, as_stored, batch_in_front, define, to

Axes = tuple[int, ...]


def _softmax(
    platform: str, logits: Array, *where: Array, axes: Axes, half: DType, rounds_logits: bool
) -> Array:
    half = format_of(half)
    for mask in where:
        logits = jnp.where(mask, logits, -jnp.inf)
    shifted = logits - jnp.max(logits, axes, keepdims=True, initial=-jnp.inf)
    # A TPU stores one value from which it computes the weights, and it should be a half one.
    if platform == "tpu" and rounds_logits:
        shifted = as_stored(to(shifted, half))
    weights = jnp.exp(shifted)
    weights = weights / jnp.sum(weights, axes, keepdims=True)
    for mask in where:
        weights = jnp.where(mask, weights, 0)
    return to(weights, half)


def _softmax_jvp(
    primals: Sequence[Array], tangents: Sequence[Tangent], *, axes: Axes, half: DType, **params: Any
) -> tuple[Array, Array]:
    stored = half_softmax_p.bind(*primals, axes=axes, half=half, **params)
    tangent = _jacobian_p.bind(stored, ad.instantiate_zeros(tangents[0]), axes=axes)
    return stored, to(tangent, tangent_dtype(half))


def _jacobian(platform: str, stored: Array, vector: Array, *, axes: Axes) -> Array:
    # Rounded weights do not sum to one, which would swamp the gradient of a saturated row.
    weights = as_stored(stored)
    total = jnp.sum(weights, axes, keepdims=True) + 1e-12  # `where=` may mask a whole row
    if platform == "tpu":  # the same value, in the form that each back end fuses best
        return weights * (vector - jnp.sum(weights * vector, axes, keepdims=True) / total)
    if platform == "cpu":
        # It changes nothing. But XLA 0.10, without excess precision, would fuse the cast before it
        # into this sum, and a row's gradients would no longer cancel.
        vector = jax.lax.reduce_precision(vector, 8, 23)
    weights = weights / total
    return weights * (vector - jnp.sum(weights * vector, axes, keepdims=True))


def _jacobian_jvp(stored_tangent: Array, stored: Array, vector: Array, *, axes: Axes) -> Array:
    def product(stored: Array) -> Array:
        weights = to(stored, FLOAT32)
        total = jnp.sum(weights, axes, keepdims=True)
        # In a row that is masked whole, the derivative of a tiny divisor would overflow.
        weights = weights / jnp.where(total == 0, 1, total)
        return weights * (vector - jnp.sum(weights * vector, axes, keepdims=True))

    return jax.jvp(product, (stored,), (stored_tangent,))[1]


def _transpose(cotangent: Tangent, stored: Array, _: object, *, axes: Axes) -> list[Array | None]:
    # The Jacobian is symmetric.
    return [None, _jacobian_p.bind(stored, ad.instantiate_zeros(cotangent), axes=axes)]


# (logits, and perhaps a mask of their shape) -> their softmax, rounded to half
half_softmax_p = define(
    "half_softmax",
    _softmax,
    lambda logits, *_, half, **__: logits.update(dtype=half, weak_type=False),
)
_jacobian_p = define("softmax_jacobian", _jacobian, lambda _, vector, axes: vector)
ad.primitive_jvps[half_softmax_p] = _softmax_jvp
ad.defjvp(
    _jacobian_p,
    _jacobian_jvp,
    lambda tangent, stored, _, axes: _jacobian_p.bind(stored, tangent, axes=axes),
)
ad.primitive_transposes[_jacobian_p] = _transpose
batch_in_front(half_softmax_p)
batch_in_front(_jacobian_p)
