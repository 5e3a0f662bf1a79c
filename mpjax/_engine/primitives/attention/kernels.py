"""JAX's two kernels, cuDNN's and splash attention, behind the signatures of `unfused`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Var

from mpjax._compat import jax_internals
from mpjax._compat.jax_internals import AnyJaxpr, Atom
from mpjax._dtypes import FLOAT32
from mpjax._engine.devices import Device
from mpjax._engine.primitives.attention import unfused
from mpjax._engine.primitives.attention.unfused import Attention, lowest_bias
from mpjax._engine.primitives.define import to

Shaped: TypeAlias = Array | ShapedArray

_LANES, _MOST_KEY_BLOCKS = 128, 8


def obstacle(device: Device, *operands: Shaped) -> str | None:
    """Why the device's kernel cannot take operands of these types. A CPU stands in for both."""
    if device.platform == "cpu":
        return _for_splash(*operands) and _for_cudnn(Device("cuda"), *operands)
    if device.platform == "tpu":
        return _for_splash(*operands)
    if device.platform != "cuda":
        return f"{device.platform} devices have no kernel for it"
    return _for_cudnn(device, *operands) if jax_internals.has_cudnn() else "cuDNN is not installed"


def _for_cudnn(device: Device, query: Shaped, key: Shaped, value: Shaped, *_: Shaped) -> str | None:
    queries, keys, size = query.shape[-4], key.shape[-3], query.shape[-1]
    capability = device.compute_capability
    largest = 256 if capability >= 9 else 128
    if capability < 8:
        return f"cuDNN's kernel needs an Ampere GPU or a later one, not {device.kind}"
    if size % 8 or size > largest:
        return f"cuDNN takes head sizes that are multiples of 8 up to {largest}, not {size}"
    if value.shape[-1] != size:
        return "its values have another head size than its keys"
    if min(queries, keys) == 1:
        return "it has one query or one key, and so few scores"
    return None


def _for_splash(query: Shaped, key: Shaped, value: Shaped, *mask: Shaped) -> str | None:
    queries, keys = query.shape[-4], key.shape[-3]
    if queries % _LANES or keys % _LANES:
        return f"splash attention takes lengths that are multiples of 128, not {queries} and {keys}"
    if mask and mask[0].dtype != bool:
        return "splash attention takes no bias"
    if query.dtype != jnp.bfloat16:
        return "splash attention takes only bfloat16"
    if max(query.shape[-1], value.shape[-1]) > 256:
        return "splash attention takes head sizes up to 256"
    return None


class Kernel(NamedTuple):
    """`function(attention, query, key, *mask)` gives a function of arrays in its own layout."""

    function: Callable[..., Callable[[Array, Array, Array], Array]]
    has_heads_first: bool

    def to_own(self, x: Array, batch_rank: int) -> Array:
        x = x.reshape(math.prod(x.shape[:batch_rank]), x.shape[batch_rank], -1, x.shape[-1])
        return x.swapaxes(1, 2) if self.has_heads_first else _even(x, 1)

    def from_own(self, x: Array, shape: Sequence[int], batch_rank: int) -> Array:
        x = x.swapaxes(1, 2) if self.has_heads_first else x
        return x[:, : shape[batch_rank]].reshape(shape)


def _even(x: Array, axis: int, fill: float = 0) -> Array:
    """JAX refuses to train cuDNN's kernel on an odd length, such as the 197 of a ViT."""
    widths = [(0, size % 2 if n == axis % x.ndim else 0) for n, size in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=fill) if x.shape[axis] % 2 else x


def forward(kernel: Kernel, attention: Attention, saves: bool, *operands: Array) -> list[Array]:
    """Only if it `saves` is the second result the logsumexp."""
    query, key, value, *mask = _without_lost_scores(*operands)
    rank, queries = query.ndim - 4, query.shape[-4]
    run = kernel.function(attention, query, key, *mask)
    arrays = [kernel.to_own(x, rank) for x in (query, key, value)]
    rows = *query.shape[:rank], *query.shape[-3:-1], queries
    if saves:
        result, pullback = jax.vjp(run, *arrays)
        (logsumexp,) = (x[..., :queries] for x in jax.tree.leaves(pullback) if _is_logsumexp(x))
    else:
        result, logsumexp = run(*arrays), jnp.zeros(rows, FLOAT32)
    return [kernel.from_own(result, (*query.shape[:-1], -1), rank), logsumexp.reshape(rows)]


def backward(kernel: Kernel, attention: Attention, of_bias: bool, *operands: Array) -> list[Array]:
    *inputs, result, logsumexp, cotangent = operands
    if of_bias and math.prod(inputs[3].shape[:-4]) > 1:  # cuDNN may not have that gradient
        return unfused.backward(attention, of_bias, *operands)
    operands = *_without_lost_scores(*inputs), result, logsumexp, cotangent
    gradients = _backward(kernel, attention, of_bias, *operands)
    if len(inputs) > 4:
        gradients[1] = _with_lost_rows(kernel, attention, gradients[1], cotangent, *inputs)
    return gradients


def _without_lost_scores(query: Array, *others: Array) -> list[Array]:
    """The operands of a kernel. Of the gradients, only the keys' notices a query of zero."""
    for lost in others[3:]:
        query = jnp.where(lost, 0, query)
    return [query, *others[:3]]


def _with_lost_rows(
    kernel: Kernel, attention: Attention, of_keys: Array, cotangent: Array, *inputs: Array
) -> Array:
    """Their part of the keys' gradient takes a second run, with keys of zero, if there are any."""
    query, key, value, mask, lost = inputs

    def run() -> Array:
        operands = jnp.where(lost, query, 0), jnp.zeros_like(key), value, mask
        saved = forward(kernel, attention, True, *operands)
        return _backward(kernel, attention, False, *operands, *saved, cotangent)[1]

    return of_keys + lax.cond(lost.any(), run, lambda: jnp.zeros_like(of_keys))


def _backward(kernel: Kernel, attention: Attention, of_bias: bool, *operands: Array) -> list[Array]:
    query, key, value, *mask, result, logsumexp, cotangent = operands
    rank = query.ndim - 4

    def run(*arrays: Array) -> Array:
        return kernel.function(attention, query, key, *(arrays[3:] or mask))(*arrays[:3])

    *arrays, result, cotangent = (
        kernel.to_own(x, rank) for x in (*operands[:3], result, cotangent)
    )
    varied = [*arrays, *mask] if of_bias else arrays
    gradients = _pullback(run, varied, result, _even(logsumexp, -1))(cotangent)
    pairs = zip(gradients, (query, key, value), strict=False)
    return [*(kernel.from_own(gradient, x.shape, rank) for gradient, x in pairs), *gradients[3:]]


def _is_logsumexp(residual: Array) -> bool:
    return jnp.ndim(residual) == 3 and residual.dtype == FLOAT32


def _pullback(
    run: Callable[..., Array], arrays: list[Array], result: Array, logsumexp: Array
) -> Callable[[Array], Sequence[Array]]:
    """The kernel's own, with these two among its residuals. Its forward pass is then unread."""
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
    """The variable that it is, inside any jitted functions that return it."""
    for eqn in jax_internals.body_of(jaxpr).eqns:
        if eqn.primitive.name == "jit" and isinstance(var, Var) and var in eqn.outvars:
            inner = eqn.params["jaxpr"]
            return _origin(inner, jax_internals.body_of(inner).outvars[eqn.outvars.index(var)])
    return var


def _in_four_dimensions(mask: Array, query_shape: Sequence[int], per_head: bool) -> Array:
    """(batch or 1, heads or 1, queries, keys)"""
    *batch, queries, heads, group, _ = query_shape
    batch = batch if math.prod(mask.shape[:-4]) > 1 else [1] * len(batch)
    heads, group = (heads, group) if per_head or math.prod(mask.shape[-4:-2]) > 1 else (1, 1)
    mask = jnp.broadcast_to(mask, (*batch, heads, group, queries, mask.shape[-1]))
    return mask.reshape(math.prod(batch), heads * group, queries, -1)


def _cudnn(attention: Attention, query: Array, key: Array, *mask: Array) -> Callable[..., Array]:
    options: dict[str, Any] = {"scale": attention.scale, "is_causal": attention.is_causal}
    for each in mask:
        name, kept = ("mask", True) if each.dtype == bool else ("bias", 0)
        masked = False if each.dtype == bool else lowest_bias(each.dtype)
        # The form in which every version of cuDNN has a gradient for a bias.
        per_head = name == "bias" and math.prod(each.shape[:-4]) == 1
        each = _in_four_dimensions(each, query.shape, per_head)
        options[name] = _even(_even(each, -2, kept), -1, masked)
    if key.shape[-3] % 2 and not (mask or attention.is_causal):
        examples = math.prod(key.shape[:-3])
        options["key_value_seq_lengths"] = jnp.full(examples, key.shape[-3], jnp.int32)
    return functools.partial(jax.nn.dot_product_attention, **options, implementation="cudnn")


def _splash(
    attention: Attention, like: Array, _: Array, *mask: Array, interpret: bool = False
) -> Callable[..., Array]:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # slow to import

    def run(query: Array, key: Array, value: Array) -> Array:
        (_, heads, queries, _), keys = query.shape, key.shape[2]
        rows, columns = (math.gcd(length, 4 * _LANES) for length in (queries, keys))
        # One kernel for all three gradients keeps a copy of the query's for each block of keys.
        is_one = keys <= _MOST_KEY_BLOCKS * columns
        backward = {} if is_one else {"block_q_dq": rows, "block_kv_dq": columns}
        sizes: dict[str, Any] = {"block_q_dkv": rows, "block_kv_dkv": columns, **backward}
        blocks = splash.BlockSizes(rows, columns, **sizes, use_fused_bwd_kernel=is_one)

        def make(pattern: Array | splash.MultiHeadMask) -> Callable[..., Array]:
            made = splash.make_splash_mha_single_device(
                pattern, block_sizes=blocks, interpret=interpret
            )
            # It has traced this flag, and would branch on it to name a profiler's scope.
            made.fwd_mask_info = made.fwd_mask_info._replace(is_dynamic_mask=None)
            return made

        query = to(to(query, FLOAT32) * attention.scale, query.dtype)
        if not mask:
            kind = splash.CausalMask if attention.is_causal else splash.FullMask
            pattern = kind((queries, keys))
            return jax.vmap(make(splash.MultiHeadMask([pattern] * heads)))(query, key, value)
        kept = _in_four_dimensions(mask[0], like.shape, per_head=False)
        if len(kept) == 1:
            return jax.vmap(make(kept[0]))(query, key, value)
        return jax.vmap(lambda kept, *arrays: make(kept)(*arrays))(kept, query, key, value)

    return run


KERNELS = {
    "cuda": Kernel(_cudnn, has_heads_first=False),
    "tpu": Kernel(_splash, has_heads_first=True),
}
