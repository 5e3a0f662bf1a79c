"""What the kernels compute, in plain JAX. It runs on CPUs, and gives the derivatives they lack.

    query     (*batch, queries, heads, group, features)
    key, value (*batch, keys, heads, features)
    mask      (*batch, heads, group, queries, keys), where all but the last may have the size 1
    lost      (*batch, queries, heads, group, 1)
    logsumexp (*batch, heads, group, queries)

A mask is boolean, or a half bias. Each of its rows keeps at least one key. It may be followed by
`lost`, which is true for the rows whose scores count as zero but keep their derivatives.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array

from mpjax._dtypes import FLOAT16, FLOAT32, DType
from mpjax._engine.primitives import half_matmul
from mpjax._engine.primitives.define import to
from mpjax._engine.primitives.half_matmul import Matmul


def lowest_bias(half: DType) -> float:
    """What JAX itself gives cuDNN for a masked score."""
    return -(2.0**15 if half == FLOAT16 else 2.0**41)


@dataclasses.dataclass(frozen=True)
class Attention:
    scale: float
    is_causal: bool


def forward(
    attention: Attention, query: Array, key: Array, value: Array, *mask: Array
) -> list[Array]:
    """The result, and each row's logsumexp."""
    logits = _logits(attention, query, key, *mask)
    top = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    total = jnp.exp(logits - top).sum(-1, keepdims=True)
    result = _dot("...hgqk,...khf->...qhgf", jnp.exp(logits - top) / total, value, value.dtype)
    return [to(result, value.dtype), (top + jnp.log(total))[..., 0]]


def backward(attention: Attention, of_bias: bool, *operands: Array) -> list[Array]:
    """The gradients of the query, key and value, and with `of_bias` of the mask."""
    query, key, value, *mask, result, logsumexp, cotangent = operands
    dot = functools.partial(_dot, half=query.dtype)
    weights = jnp.exp(_logits(attention, query, key, *mask) - logsumexp[..., None])
    mean = jnp.moveaxis((to(result, FLOAT32) * to(cotangent, FLOAT32)).sum(-1), -3, -1)
    of_logits = weights * (dot("...qhgf,...khf->...hgqk", cotangent, value) - mean[..., None])
    gradients = [
        attention.scale * dot("...hgqk,...khf->...qhgf", of_logits, key),
        attention.scale * dot("...hgqk,...qhgf->...khf", of_logits, query),
        dot("...hgqk,...qhgf->...khf", weights, cotangent),
    ]
    if of_bias:
        repeated = tuple(n for n, size in enumerate(mask[0].shape) if size == 1)
        gradients.append(of_logits.sum(repeated, keepdims=True))
    return [to(gradient, query.dtype) for gradient in gradients]


def _logits(attention: Attention, query: Array, key: Array, *mask: Array) -> Array:
    logits = attention.scale * _dot("...qhgf,...khf->...hgqk", query, key, query.dtype)
    for lost in mask[1:]:
        zeros = logits - jax.lax.stop_gradient(logits)
        logits = jnp.where(jnp.moveaxis(lost, -4, -2), zeros, logits)
    if attention.is_causal:
        mask = (jnp.broadcast_to(jnp.tri(logits.shape[-1], dtype=bool), logits.shape),)
    for each in mask[:1]:
        is_bias = each.dtype != bool
        logits = logits + to(each, FLOAT32) if is_bias else jnp.where(each, logits, -jnp.inf)
    return logits


def _dot(subscripts: str, lhs: Array, rhs: Array, half: DType) -> Array:
    """An einsum of half operands with an fp32 result."""

    def dot_general(
        lhs: Array,
        rhs: Array,
        dimension_numbers: jax.lax.DotDimensionNumbers,
        *_: object,
        **__: object,
    ) -> Array:
        stock = functools.partial(jax.lax.dot_general, dimension_numbers=dimension_numbers)
        eqn = jax.make_jaxpr(stock)(to(lhs, half), to(rhs, half)).eqns[-1]
        return half_matmul.bind(Matmul.of(eqn, FLOAT32, (False, False)), half, lhs, rhs)

    return jnp.einsum(
        subscripts, lhs, rhs, preferred_element_type=FLOAT32, _dot_general=dot_general
    )
