"""Attention in plain JAX, for devices without a kernel and for derivatives that kernels lack."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from mpjax._src.attention.signature import Attention, Inputs, Scores
from mpjax._src.compat.jax_dtypes import is_stored
from mpjax._src.ir.define import summed_to, to
from mpjax._src.passes.half_matmul import half_dot
from mpjax._src.util.dtypes import FLOAT32, DType


def forward(attention: Attention, inputs: Inputs) -> list[Array]:
    """The result of attention, and the logsumexp of each row of its scores."""
    (weights, logsumexp), value = _softmax(_logits(attention, inputs)), inputs.value
    result = _dot("...hgqk,...khf->...qhgf", weights, value, value.dtype)
    return [to(result, value.dtype), logsumexp]


def backward(attention: Attention, inputs: Inputs, bias_grad: bool, *outputs: Array) -> list[Array]:
    """The gradients of the query, key and value, and with `bias_grad` of the bias."""
    (query, key, value, mask), (result, _, cotangent) = inputs, outputs
    # The softmax is computed again, since a kernel's logsumexp leaves out some rows.
    dot = functools.partial(_dot, half=query.dtype)
    weights, _ = _softmax(_logits(attention, inputs))
    mean = jnp.moveaxis((to(result, FLOAT32) * to(cotangent, FLOAT32)).sum(-1), -3, -1)
    dlogits = weights * (dot("...qhgf,...khf->...hgqk", cotangent, value) - mean[..., None])
    if mask.empty is not None and attention.when_empty is Scores.REPLACED:
        dlogits = jnp.where(mask.empty, 0, dlogits)
    gradients = [
        attention.scale * dot("...hgqk,...khf->...qhgf", dlogits, key),
        attention.scale * dot("...hgqk,...qhgf->...khf", dlogits, query),
        dot("...hgqk,...qhgf->...khf", weights, cotangent),
    ]
    if bias_grad and mask.dense is not None:
        gradients.append(summed_to(mask.dense, dlogits))
    return [to(gradient, query.dtype) for gradient in gradients]


def _softmax(logits: Array) -> tuple[Array, Array]:
    """The softmax over the last axis, and the logsumexp."""
    top = lax.stop_gradient(logits.max(-1, keepdims=True))
    terms = jnp.exp(logits - top)
    total = terms.sum(-1, keepdims=True)
    return terms / total, (top + jnp.log(total))[..., 0]


def _logits(attention: Attention, inputs: Inputs) -> Array:
    """The scaled scores, with the bias and all masks applied."""
    query, key, _, mask = inputs
    scores = attention.scale * _dot("...qhgf,...khf->...hgqk", query, key, query.dtype)
    lost = scores - lax.stop_gradient(scores)
    logits = scores if mask.lost is None else jnp.where(mask.lost, lost, scores)
    if mask.dense is not None and mask.has_bias:
        logits += to(mask.dense, FLOAT32)
    for each in (*mask.kept(), *mask.near(attention.window, scores.ndim, scores.shape[-1])):
        logits = jnp.where(each, logits, -jnp.inf)
    if mask.empty is None:
        return logits
    whole = {Scores.REPLACED: jnp.zeros_like(scores), Scores.LOST: lost, Scores.SHIFTED: scores}
    return jnp.where(mask.empty, whole[attention.when_empty], logits)


def _dot(subscripts: str, lhs: Array, rhs: Array, half: DType) -> Array:
    """An einsum of half operands with an fp32 result."""

    def dot(lhs: Array, rhs: Array, dimension_numbers: Any, *_: Any, **__: Any) -> Array:
        return half_dot(dimension_numbers, (False, False), half, lhs, rhs)

    lhs, rhs = (to(x, FLOAT32) if is_stored(x.dtype) else x for x in (lhs, rhs))
    return jnp.einsum(subscripts, lhs, rhs, preferred_element_type=FLOAT32, _dot_general=dot)
