"""The primitives behind JAX's cuDNN attention.

JAX's public function is not used. It asks cuDNN for the gradient of any bias, which takes a
quadratic workspace, and it checks head sizes against the GPU that is present, not the one that is
compiled for.
"""

import inspect
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax._src.lib import cuda_versions


class Options(NamedTuple):
    """The modes of one call of cuDNN's attention kernel."""

    scale: float
    is_causal: bool
    window: int | None  # the window's length, including the query's own position


def version() -> int:
    """cuDNN's version, such as 91002 for 9.10.2, or zero if it is not installed."""
    return 0 if cuda_versions is None else cuda_versions.cudnn_get_version()


def forward(options: Options, training: bool, *inputs: Array | None) -> list[Array]:
    """Returns the attention result, and with `training` also the logsumexp.

    The inputs are a query, key and value, as (examples, length, heads, features); a bias, as
    (examples or 1, heads or 1, queries, keys); and the counts of queries and keys, as (examples,
    2). The last two may be `None`. The logsumexp is (examples, heads, queries).
    """
    operands, params = _call(options, False, *inputs)
    return fused._dot_product_attention_fwd_p_wrapper.bind(
        *operands, **params, is_training=training
    )


def backward(options: Options, bias_grad: bool, *arrays: Array | None) -> list[Array]:
    """Returns the inputs' gradients, given the inputs, logsumexp, result and its cotangent."""
    operands, params = _call(options, bias_grad, *arrays[:5])
    return fused._dot_product_attention_bwd_p_wrapper.bind(*operands, *arrays[5:], **params)


def _call(
    options: Options, bias_grad: bool, *inputs: Array | None
) -> tuple[list[Array | None], dict[str, object]]:
    """The operands and parameters that the forward and backward primitives share."""
    query, key, value, bias, lengths = inputs
    unused = jnp.zeros(0, jnp.result_type(query))
    kind = "_".join(["PADDING"] * (lengths is not None) + ["CAUSAL"] * options.is_causal)
    params = {
        "scale": options.scale,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (bias is not None, bias_grad),
        "mask_type": fused.MaskType[kind or "NO_MASK"],
        "layout": fused.AttentionLayout.BTNH.value,
        "sliding_window_length": options.window,
    }
    if "score_mod" in inspect.signature(fused.dot_product_attention).parameters:  # after JAX 0.10
        params["score_mod"] = None
    counts = [unused] * 2 if lengths is None else list(lengths.T)
    return [query, key, value, unused if bias is None else bias, *counts, *[unused] * 4], params
