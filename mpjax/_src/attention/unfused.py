"""What the kernels compute, in plain JAX. It runs on CPUs, and gives the derivatives they lack."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from mpjax._src.attention.operands import Attention, KernelMask, Scores
from mpjax._src.compat.jax_dtypes import STORED_FLOAT16
from mpjax._src.ir.define import to
from mpjax._src.passes import matmuls
from mpjax._src.passes.matmuls import Matmul
from mpjax._src.util.dtypes import FLOAT32, DType


def forward(
    attention: Attention, query: Array, key: Array, value: Array, mask: KernelMask
) -> list[Array]:
    """The result, and each row's logsumexp."""
    weights, logsumexp = _softmax(_logits(attention, query, key, mask))
    return [
        to(_dot("...hgqk,...khf->...qhgf", weights, value, value.dtype), value.dtype),
        logsumexp,
    ]


def backward(attention: Attention, of_bias: bool, mask: KernelMask, *arrays: Array) -> list[Array]:
    """The gradients of the query, key and value, and with `of_bias` of the bias."""
    query, key, value, result, _, cotangent = arrays  # a kernel's logsumexp leaves out some rows
    dot = functools.partial(_dot, half=query.dtype)
    weights, _ = _softmax(_logits(attention, query, key, mask))
    mean = jnp.moveaxis((to(result, FLOAT32) * to(cotangent, FLOAT32)).sum(-1), -3, -1)
    of_logits = weights * (dot("...qhgf,...khf->...hgqk", cotangent, value) - mean[..., None])
    if mask.empty is not None and attention.when_empty is Scores.REPLACED:
        of_logits = jnp.where(mask.empty, 0, of_logits)
    gradients = [
        attention.scale * dot("...hgqk,...khf->...qhgf", of_logits, key),
        attention.scale * dot("...hgqk,...qhgf->...khf", of_logits, query),
        dot("...hgqk,...qhgf->...khf", weights, cotangent),
    ]
    if of_bias and mask.dense is not None:
        repeated = tuple(n for n, size in enumerate(mask.dense.shape) if size == 1)
        gradients.append(of_logits.sum(repeated, keepdims=True))
    return [to(gradient, query.dtype) for gradient in gradients]


def _softmax(logits: Array) -> tuple[Array, Array]:
    top = lax.stop_gradient(logits.max(-1, keepdims=True))
    terms = jnp.exp(logits - top)
    total = terms.sum(-1, keepdims=True)
    return terms / total, (top + jnp.log(total))[..., 0]


def _logits(attention: Attention, query: Array, key: Array, mask: KernelMask) -> Array:
    scores = attention.scale * _dot("...qhgf,...khf->...hgqk", query, key, query.dtype)
    lost = scores - lax.stop_gradient(scores)
    logits = scores if mask.lost is None else jnp.where(mask.lost, lost, scores)
    if mask.dense is not None and mask.has_bias:
        logits += to(mask.dense, FLOAT32)
    kept = mask.kept()
    if attention.window.is_limited:
        near = attention.window.kept(scores.ndim, scores.shape[-1])
        kept.append(near if mask.strays is None else near | mask.strays)
    for each in kept:
        logits = jnp.where(each, logits, -jnp.inf)
    if mask.empty is None:
        return logits
    whole = {Scores.REPLACED: jnp.zeros_like(scores), Scores.LOST: lost, Scores.SHIFTED: scores}
    return jnp.where(mask.empty, whole[attention.when_empty], logits)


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
        eqn = jax.make_jaxpr(stock)(lhs, rhs).eqns[-1]
        return matmuls.half_matmul(Matmul.from_eqn(eqn, FLOAT32, (False, False)), half, lhs, rhs)

    lhs, rhs = (to(x, FLOAT32) if x.dtype is STORED_FLOAT16 else x for x in (lhs, rhs))
    return jnp.einsum(
        subscripts, lhs, rhs, preferred_element_type=FLOAT32, _dot_general=dot_general
    )
