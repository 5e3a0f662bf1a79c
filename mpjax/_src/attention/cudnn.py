"""cuDNN's attention kernel, for NVIDIA GPUs, and the shapes that it handles correctly.

cuDNN has modes for a causal mask, a causal window and lengths. Segment ids and any other window
become a dense mask: its compact form for packed documents is not used. It applies a mask by adding
-32,768 in fp16, or -2.2e12 in bf16. So a key that is hidden from only some queries must be finite,
and its scores with them must be smaller than that. The causal mode and its window have no such
limit.

A trained bias beside a mask that differs between examples becomes a bias for each example, as large
as the scores. A cuDNN that cannot differentiate that leaves the backward pass unfused, which can be
slower than not fusing at all.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from mpjax._src.attention import signature
from mpjax._src.attention.signature import Attention, Inputs, KernelMask, Window
from mpjax._src.compat import jax_cudnn
from mpjax._src.ir.define import summed_to, to
from mpjax._src.util.devices import Device
from mpjax._src.util.dtypes import FLOAT32

# The limit on examples and on heads, which are dimensions of the kernel's CUDA grid. With more, the
# kernel compiles and then fails to launch.
_MAX_BLOCKS = 2**16 - 1
# The first cuDNN versions that support a window together with a bias, two head sizes, and the
# gradient of a bias for each example.
_WINDOW_BESIDE_BIAS, _TWO_HEAD_SIZES, _BIAS_FOR_EACH = 91002, 91000, 91800


def obstacle(device: Device, attention: Attention, inputs: Inputs) -> str | None:
    """Why cuDNN cannot take this attention on this GPU, or `None` if it can."""
    query, key, value, _ = inputs
    sizes, generation = (query.shape[-1], value.shape[-1]), int(device.compute_capability)
    if generation < 8:
        return f"cuDNN's kernel needs an Ampere GPU or a later one, not {device.kind}"
    if odd := [size for size in sizes if size % 8 or size > 256]:
        return f"cuDNN takes head sizes that are multiples of 8 up to 256, not {odd[0]}"
    if max(sizes) > 128 and generation != 9:
        return f"cuDNN trains a head size of {max(sizes)} only on a Hopper GPU"
    if sizes[0] != sizes[1] and (generation < 9 or 0 < jax_cudnn.version() < _TWO_HEAD_SIZES):
        return "keys and values of different head sizes need cuDNN 9.10, and Hopper or a later GPU"
    if min(query.shape[-4], key.shape[-3]) == 1:
        return "it has one query or one key, so fusing would gain nothing"
    if math.prod(query.shape[-3:-1]) > _MAX_BLOCKS:
        return f"cuDNN takes at most {_MAX_BLOCKS:,} heads"
    return None


def has_gradient_for(mask: KernelMask) -> bool:
    """Whether cuDNN can differentiate this mask's bias."""
    is_shared = mask.dense is None or math.prod(mask.dense.shape[:-4]) == 1
    return is_shared or not 0 < jax_cudnn.version() < _BIAS_FOR_EACH


def forward(attention: Attention, inputs: Inputs, training: bool) -> list[Array]:
    """Returns the attention's result and each row's logsumexp, which is zero unless `training`."""
    query, key, value, mask = inputs
    call = _CudnnCall(attention, query, key, mask, bias_grad=False)
    run = functools.partial(call.run, jax_cudnn.forward, training)
    parts = _in_parts(run, *call.inputs(query, key, value))
    result, *saved = map(jnp.concatenate, parts)
    rows = *query.shape[:-4], *query.shape[-3:-1], query.shape[-4]
    logsumexp = saved[0][..., : rows[-1]].reshape(rows) if training else jnp.zeros(rows, FLOAT32)
    return [call.unpadded(result, (*query.shape[:-1], -1)), logsumexp]


def backward(attention: Attention, inputs: Inputs, bias_grad: bool, *outputs: Array) -> list[Array]:
    """The gradients of the query, key and value, and with `bias_grad` of the bias."""
    (query, key, value, mask), (result, logsumexp, cotangent) = inputs, outputs
    call = _CudnnCall(attention, query, key, mask, bias_grad=bias_grad)
    result, cotangent = (call.padded(x, call.queries) for x in (result, cotangent))
    logsumexp = logsumexp.reshape(len(result), -1, query.shape[-4])
    logsumexp = _padded(logsumexp, -1, call.queries, signature.LEFT_OUT)
    run = functools.partial(call.run, jax_cudnn.backward, bias_grad)
    parts = _in_parts(run, *call.inputs(query, key, value), logsumexp, result, cotangent)
    pairs = zip(parts, (query, key, value), strict=False)
    gradients = [call.unpadded(jnp.concatenate(each), x.shape) for each, x in pairs]
    if mask.lengths is not None:  # the kernel may leave the gradients of the padding unwritten
        is_key = lax.broadcasted_iota(jnp.int32, key.shape, key.ndim - 3) < mask.lengths[..., 0]
        gradients[1:] = [jnp.where(is_key[..., :1], x, 0) for x in gradients[1:]]
    if bias_grad and mask.dense is not None:
        batch, total = query.shape[:-4], jnp.concatenate(parts[3]).astype(FLOAT32)
        if math.prod(mask.dense.shape[:-4]) == 1:
            batch, total = mask.dense.shape[:-4], total.sum(0)
        total = total.reshape(*batch, *query.shape[-3:-1], call.queries, -1)
        total = total[..., : query.shape[-4], : key.shape[-3]]
        # The kernel skips the scores outside the window, and may leave their gradient unwritten.
        for near in mask.near(attention.window, total.ndim, key.shape[-3]):
            total = jnp.where(near, total, 0)
        gradients.append(to(summed_to(mask.dense, total), query.dtype))
    return gradients


class _CudnnCall:
    """Prepares a cuDNN call: its options, bias and sequence lengths, and the padding of arrays."""

    def __init__(
        self, attention: Attention, query: Array, key: Array, mask: KernelMask, *, bias_grad: bool
    ) -> None:
        self._rank, queries, keys = query.ndim - 4, query.shape[-4], key.shape[-3]
        kept, window = mask.kept(), attention.window
        own = _native_window(window, has_bias=bool(kept))
        near = mask.near(window, query.ndim, keys)
        # The model's own bias is kept. Masks that no cuDNN mode covers are merged into the bias.
        needs_window = own != window and mask.unwindowed is None
        added = [*kept[: len(kept) - mask.has_bias], *(near if needs_window else [])]
        has_bias = mask.has_bias or bool(added)
        self.keys = _safe_length(keys)
        self.queries = self.keys if own.is_causal else queries + queries % 2
        self._is_seen = None
        if mask.empty is not None:
            parts = [*kept, *near] if mask.unwindowed is None else kept
            seen = functools.reduce(operator.and_, parts, ~mask.empty)
            self._is_seen = seen.any((-3, -2)).mT[..., None]
        self._bias = self._lengths = None
        if has_bias:
            bias = jnp.asarray(mask.dense if mask.has_bias else 0, query.dtype)
            for each in added:
                bias = jnp.where(each, bias, signature.lowest_bias(query.dtype))
            # Every version of cuDNN differentiates a shared bias only if each head has its own.
            bias = signature.flattened_mask(bias, query.shape, per_head=bias_grad)
            bias = jnp.broadcast_to(bias, (*bias.shape[:2], queries, keys))
            bias = _padded(bias, -2, self.queries)
            self._bias = _padded(bias, -1, self.keys, signature.lowest_bias(query.dtype))
        elif mask.lengths is not None or (self.keys != keys and not own.is_causal):
            counts = self.queries, keys if mask.lengths is None else mask.lengths[..., 0, 0, 0, 0]
            self._lengths = jnp.stack(
                [jnp.full(query.shape[:-4], n, jnp.int32).ravel() for n in counts], 1
            )
        length = None if own.behind is None else own.behind + 1
        self._options = jax_cudnn.Options(attention.scale, own.is_causal, length)
        self._unwindowed = mask.unwindowed if own.is_causal else None

    def run(self, kernel: Callable[..., list[Array]], *args: object) -> list[Array]:
        """Calls a kernel, in its causal mode unless a row reaches beyond the window."""
        windowed = functools.partial(kernel, self._options, *args)
        if self._unwindowed is None:
            return windowed()
        whole = self._options._replace(is_causal=False, window=None)
        return lax.cond(self._unwindowed.any(), functools.partial(kernel, whole, *args), windowed)

    def inputs(self, query: Array, key: Array, value: Array) -> list[Array | None]:
        if self._is_seen is not None:
            # cuDNN masks by adding a bias, which cannot hide a NaN or a huge score, as from a stale
            # KV cache. So keys that no query sees are zeroed.
            key = jnp.where(self._is_seen, key, 0)
        key, value = (self.padded(x, self.keys) for x in (key, value))
        return [self.padded(query, self.queries), key, value, self._bias, self._lengths]

    def padded(self, x: Array, length: int) -> Array:
        return _padded(signature.flattened(x, self._rank), 1, length)

    def unpadded(self, x: Array, shape: Sequence[int]) -> Array:
        return x[:, : shape[self._rank]].reshape(shape)


def _native_window(window: Window, *, has_bias: bool) -> Window:
    """The part of a window that cuDNN has a mode for: causal, with a limit on looking back."""
    if not window.is_causal:
        return Window()
    return Window(ahead=0) if has_bias and 0 < jax_cudnn.version() < _WINDOW_BESIDE_BIAS else window


def _safe_length(keys: int) -> int:
    """The number of keys to pad to.

    JAX differentiates the kernel only for even lengths. On Hopper, a key count that is 64 more than
    a multiple of 128 gives NaN gradients to a row whose scores are all very low, with a mask or
    without one (PyTorch's issue 196678).
    """
    even = keys + keys % 2
    return even + 8 if even % 128 == 64 else even


def _padded(x: Array, axis: int, length: int, fill: float = 0) -> Array:
    widths = [(0, length - size if n == axis % x.ndim else 0) for n, size in enumerate(x.shape)]
    return x if x.shape[axis] == length else jnp.pad(x, widths, constant_values=fill)


def _in_parts(run: Callable[..., Sequence[Array]], *arrays: Array | None) -> list[list[Array]]:
    """Calls `run` on as many examples at a time as cuDNN takes. Returns each result's parts."""
    examples = len(jax.tree.leaves(arrays)[0])

    def part(start: int) -> Sequence[Array]:
        rows = slice(start, start + _MAX_BLOCKS)
        return run(*jax.tree.map(lambda x: x[rows] if len(x) == examples else x, arrays))

    return [*map(list, zip(*map(part, range(0, examples, _MAX_BLOCKS)), strict=True))]
