"""A max pool of half values. A CPU pools fp32 values faster, and the result is the same."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad, batching

from mpjax._dtypes import FLOAT32
from mpjax._engine.primitives.define import define, to


def _pool(platform: str, x: Array, **window: object) -> Array:
    pooled = lax.reduce_window_max_p.bind(to(x, FLOAT32) if platform == "cpu" else x, **window)
    return to(pooled, x.dtype)


def _abstract_eval(x: ShapedArray, **window: object) -> ShapedArray:
    return lax.reduce_window_max_p.abstract_eval(x, **window)[0]


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], **window: Any) -> tuple[Array, Array]:
    cpu, others = (functools.partial(_pool, platform, **window) for platform in ("cpu", "gpu"))
    anywhere = functools.partial(lax.platform_dependent, cpu=cpu, default=others)
    # Under remat, its only residual is the half operand, whichever branch runs.
    pool = jax.checkpoint(anywhere, prevent_cse=False)
    return half_max_pool_p.bind(*primals, **window), jax.jvp(pool, primals, tangents)[1]


def _batch(
    args: Sequence[Array], dims: Sequence[int], **window: Sequence[object]
) -> tuple[Array, int]:
    spanning = {
        name: ((0, 0) if name == "padding" else 1, *values) for name, values in window.items()
    }
    return half_max_pool_p.bind(jax.numpy.moveaxis(args[0], dims[0], 0), **spanning), 0


half_max_pool_p = define("half_max_pool", _pool, _abstract_eval)
ad.primitive_jvps[half_max_pool_p] = _jvp
batching.primitive_batchers[half_max_pool_p] = _batch
