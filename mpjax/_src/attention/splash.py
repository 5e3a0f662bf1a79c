"""Splash attention, JAX's Pallas kernel for TPUs."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Var

from mpjax._src.attention import signature
from mpjax._src.attention.signature import Attention, Inputs, KernelMask, Window
from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_internals import AnyJaxpr, Atom
from mpjax._src.ir.define import to
from mpjax._src.util.devices import Device
from mpjax._src.util.dtypes import FLOAT32

_LANES, _MAX_KEY_BLOCKS = 128, 8


def obstacle(device: Device, attention: Attention, inputs: Inputs) -> str | None:
    """Why splash attention cannot take this attention, or `None` if it can."""
    query, key, value, mask = inputs
    queries, keys = query.shape[-4], key.shape[-3]
    if queries % _LANES or keys % _LANES:
        return f"splash attention takes lengths that are multiples of 128, not {queries} and {keys}"
    if mask.has_bias:
        return "splash attention takes no bias"
    if query.dtype != jnp.bfloat16:
        return "splash attention takes only bfloat16"
    if max(query.shape[-1], value.shape[-1]) > 256:
        return "splash attention takes head sizes up to 256"
    return None


def forward(
    attention: Attention, inputs: Inputs, training: bool, interpret: bool = False
) -> list[Array]:
    """Returns the attention's result and each row's logsumexp, which is zero unless `training`."""
    query, key, value, mask = inputs
    run = functools.partial(_attend, attention, mask, query.shape, interpret)
    arrays = [_heads_first(x, query.ndim - 4) for x in (query, key, value)]
    rows = *query.shape[:-4], *query.shape[-3:-1], query.shape[-4]
    if training:
        result, pullback = jax.vjp(run, *arrays)
        (logsumexp,) = filter(_is_logsumexp, jax.tree.leaves(pullback))
    else:
        result, logsumexp = run(*arrays), jnp.zeros(rows, FLOAT32)
    return [result.swapaxes(1, 2).reshape(*query.shape[:-1], -1), logsumexp.reshape(rows)]


def backward(
    attention: Attention, inputs: Inputs, bias_grad: bool, *outputs: Array, interpret: bool = False
) -> list[Array]:
    """The gradients of the query, key and value. The kernel takes no bias."""
    (query, key, value, mask), (result, logsumexp, cotangent) = inputs, outputs
    run = functools.partial(_attend, attention, mask, query.shape, interpret)
    *arrays, result, cotangent = (
        _heads_first(x, query.ndim - 4) for x in (query, key, value, result, cotangent)
    )
    pairs = zip(
        _pullback(run, arrays, result, logsumexp)(cotangent), (query, key, value), strict=True
    )
    return [gradient.swapaxes(1, 2).reshape(x.shape) for gradient, x in pairs]


def _heads_first(x: Array, batch_rank: int) -> Array:
    return signature.flattened(x, batch_rank).swapaxes(1, 2)


def _attend(
    attention: Attention, mask: KernelMask, shape: Sequence[int], interpret: bool, *arrays: Array
) -> Array:
    """Calls the kernel on a query, key and value. `shape` is the query's before flattening."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # slow to import

    (query, key, value), window = arrays, attention.window
    (examples, heads, queries, _), keys = query.shape, key.shape[2]
    rows, columns = (math.gcd(length, 4 * _LANES) for length in (queries, keys))
    # The fused backward kernel keeps a copy of the query's gradient for each block of keys, so it
    # is used only if there are few blocks.
    is_one = keys <= _MAX_KEY_BLOCKS * columns
    query_blocks = {} if is_one else {"block_q_dq": rows, "block_kv_dq": columns}
    sizes: dict[str, Any] = {"block_q_dkv": rows, "block_kv_dkv": columns, **query_blocks}
    blocks = splash.BlockSizes(rows, columns, **sizes, use_fused_bwd_kernel=is_one)

    def make(pattern: Array | splash.MultiHeadMask) -> Callable[..., Array]:
        made = splash.make_splash_mha_single_device(
            pattern, block_sizes=blocks, interpret=interpret
        )
        # Splash has turned this flag into a tracer, and would branch on it to name a profiler
        # scope.
        made.fwd_mask_info = made.fwd_mask_info._replace(is_dynamic_mask=None)
        return made

    query = to(to(query, FLOAT32) * attention.scale, query.dtype)
    if mask.dense is not None and math.prod(mask.dense.shape[-4:-1]) > 1:
        near = mask.near(window, len(shape), keys)
        kept = signature.flattened_mask(functools.reduce(operator.and_, mask.kept() + near), shape)
        kept = jnp.broadcast_to(kept, (*kept.shape[:2], queries, keys))
        if len(kept) == 1:
            return jax.vmap(make(kept[0]))(query, key, value)
        return jax.vmap(lambda kept, *arrays: make(kept)(*arrays))(kept, query, key, value)
    pattern: splash.Mask = splash.LocalMask((queries, keys), (window.behind, window.ahead), 0)
    if window in (Window(), Window(ahead=0)):
        pattern = (splash.CausalMask if window.is_causal else splash.FullMask)((queries, keys))
    segments = None
    if ids := _segment_ids(mask, shape):
        pairs = zip(ids, (queries, keys), strict=True)
        segments = splash.SegmentIds(*(jnp.broadcast_to(x, (examples, n)) for x, n in pairs))
    return jax.vmap(make(splash.MultiHeadMask([pattern] * heads)))(query, key, value, segments)


def _segment_ids(mask: KernelMask, shape: Sequence[int]) -> list[Array]:
    """The segment ids of the queries and keys. A padding key gets an id that no query has."""

    def flat(x: Array) -> Array:
        x = signature.flattened_mask(x, shape)
        return x.reshape(len(x), -1)

    ids = [flat(x) for x in (mask.query_ids, mask.key_ids) if x is not None]
    if mask.dense is None:
        return ids
    query_ids, key_ids = ids or [jnp.zeros((1, 1), jnp.int32)] * 2
    return [query_ids, jnp.where(flat(mask.dense), key_ids, _unused_id(query_ids))]


def _unused_id(ids: Array) -> Array:
    """An id that no token has, for each example. n tokens cannot use all the ids from 0 to n."""
    numbers = jnp.arange(ids.shape[-1] + 1)
    return (numbers[:, None] == ids[:, None]).any(-1).argmin(-1, keepdims=True)


def _is_logsumexp(residual: Array) -> bool:
    return jnp.ndim(residual) == 3 and residual.dtype == FLOAT32


def _pullback(
    run: Callable[..., Array], arrays: list[Array], result: Array, logsumexp: Array
) -> Callable[[Array], Sequence[Array]]:
    """The kernel's own pullback, on a result and a logsumexp that were saved earlier.

    These two arrays replace the pullback's residuals, so that XLA drops the repeated forward pass.
    """
    trace = jax.make_jaxpr(functools.partial(jax.vjp, run), return_shape=True)
    traced, (_, abstract) = trace(*arrays)
    output, *residuals = (_origin(traced, var) for var in jax_internals.body_of(traced).outvars)
    values = jax_internals.evaluate(traced, *arrays)[1:]
    saved = [
        result if origin is output else logsumexp.reshape(x.shape) if _is_logsumexp(x) else x
        for origin, x in zip(residuals, values, strict=True)
    ]
    return jax.tree.unflatten(jax.tree.structure(abstract), saved)


def _origin(jaxpr: AnyJaxpr, var: Atom) -> Atom:
    """The variable that `var` stands for, inside any jitted functions that return it."""
    for eqn in jax_internals.body_of(jaxpr).eqns:
        if eqn.primitive.name == "jit" and isinstance(var, Var) and var in eqn.outvars:
            inner = eqn.params["jaxpr"]
            return _origin(inner, jax_internals.body_of(inner).outvars[eqn.outvars.index(var)])
    return var
