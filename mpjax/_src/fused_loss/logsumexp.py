"""Taking the maximum of the logits and the sum of their exponentials in one pass over them.

A chunk's logits are fp32, so two passes would take twice as long as they do over half logits. Both
reductions are rewritten to read the same pair of results, and XLA computes that pair once.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mpjax._src.ir.define import with_tangent_p

Pair = tuple[Array, Array]


def maximum(axes: Sequence[int], x: Array) -> list[Array]:
    """Returns `[x.max(axes)]`."""
    return [_on_a_gpu(_max_and_sum(axes, x)[0], x.max(axes))]


def sum_of_exp(axes: Sequence[int], x: Array, shift: Array) -> list[Array]:
    """Returns `[exp(x - shift).sum(axes)]`, for a shift that is constant along those axes."""
    (top, total), plain = _max_and_sum(axes, x), jnp.exp(x - shift).sum(axes)
    return [_on_a_gpu(total * jnp.exp(top - lax.stop_gradient(shift).squeeze(axes)), plain)]


def _on_a_gpu(fast: Array, plain: Array) -> Array:
    """`plain`, with the value `fast` on a GPU. Elsewhere a reduction with two results is slow."""
    values = fast, lax.stop_gradient(plain)
    value = lax.platform_dependent(*values, cuda=lambda x, _: x, default=lambda _, x: x)
    return with_tangent_p.bind(value, plain)


def _max_and_sum(axes: Sequence[int], x: Array) -> Pair:
    """The maximum, and the sum of `exp(x - maximum)`."""
    start = np.float32(-np.inf), np.float32(0)
    return lax.reduce((lax.stop_gradient(x), jnp.ones(x.shape, x.dtype)), start, _merged, axes)


def _merged(a: Pair, b: Pair) -> Pair:
    top = lax.max(a[0], b[0])
    shift = lax.select(lax.is_finite(top), top, lax.full_like(top, 0))
    return top, a[1] * lax.exp(a[0] - shift) + b[1] * lax.exp(b[0] - shift)
