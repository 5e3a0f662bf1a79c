"""The functions of `jax.nn`, and Flax's pooling and attention functions."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from support.stock.case import Case, lengths, noise, other, pattern, scores_of, tokens

WITHOUT_A_CASE = {
    "get_scaled_dot_general_config": "it returns settings and computes nothing",
    "scaled_matmul": "it is a kernel for block-scaled fp8 and fp4 operands on NVIDIA GPUs",
}


def of(call, axes="btf"):
    return Case(None, lambda _, x: call(x), axes)


def given(function, axes="btf", **options):
    """An option that is a function is first called on the input."""
    return of(
        lambda x: function(x, **{k: v(x) if callable(v) else v for k, v in options.items()}), axes
    )


def attention(function=jax.nn.dot_product_attention, shared=1, keys=None, **options):
    def attend(x, **options):
        memory = x[:, :keys, ::shared]
        return function(x, other(memory) / 2, other(memory, 0), **options)

    return given(attend, "bthd", **options)


def mask(x):
    return pattern(*x.shape)


def scores_mask(x):
    return pattern(*scores_of(x))


def scores_bias(x):
    return x[None, 0, :, :, :1].swapaxes(1, 2) * noise(*scores_of(x))


ELEMENTWISE = [
    *("celu", "elu", "gelu", "hard_sigmoid", "hard_silu", "hard_swish", "hard_tanh", "identity"),
    *("leaky_relu", "log_sigmoid", "mish", "relu", "relu6", "selu", "sigmoid", "silu"),
    *("soft_sign", "softplus", "sparse_plus", "sparse_sigmoid", "squareplus", "swish", "tanh"),
]
CASES = {
    **{name: of(getattr(jax.nn, name)) for name in ELEMENTWISE},
    "celu-alpha": given(jax.nn.celu, alpha=0.5),
    "elu-alpha": given(jax.nn.elu, alpha=0.5),
    "gelu-exact": given(jax.nn.gelu, approximate=False),
    "leaky_relu-slope": given(jax.nn.leaky_relu, negative_slope=0.3),
    "squareplus-b": given(jax.nn.squareplus, b=1),
    "glu": of(lambda x: jax.nn.glu(jnp.concatenate([x, other(x)], -1))),
    "glu-axis": given(jax.nn.glu, "bft", axis=1),
    "log1mexp": of(lambda x: jax.nn.log1mexp(jnp.abs(x) + 0.25)),
    "one_hot": of(lambda x: jax.nn.one_hot(tokens(x), x.shape[-1]) * x),
    "one_hot-axis": of(lambda x: jax.nn.one_hot(tokens(x), x.shape[-1], axis=1) @ x),
    "softmax": of(jax.nn.softmax),
    "softmax-axis": given(jax.nn.softmax, axis=1),
    "softmax-first-axis": given(jax.nn.softmax, axis=0),
    "softmax-axes": given(jax.nn.softmax, axis=(0, 2)),
    "softmax-all-axes": given(jax.nn.softmax, axis=None),
    "softmax-where": given(jax.nn.softmax, where=mask),
    "softmax-where-axis": given(jax.nn.softmax, axis=1, where=mask),
    "log_softmax": of(jax.nn.log_softmax),
    "log_softmax-axis": given(jax.nn.log_softmax, axis=1),
    "log_softmax-where": of(lambda x: jnp.where(mask(x), jax.nn.log_softmax(x, where=mask(x)), 0)),
    "logsumexp": of(lambda x: x - jax.nn.logsumexp(x)),
    "logsumexp-axis": given(jax.nn.logsumexp, axis=-1),
    "logsumexp-where": given(jax.nn.logsumexp, axis=1, where=mask, keepdims=True),
    "logsumexp-b-sign": given(jax.nn.logsumexp, axis=0, b=jnp.cosh, return_sign=True),
    "logmeanexp": of(lambda x: x - jax.nn.logmeanexp(x)),
    "logmeanexp-where": given(jax.nn.logmeanexp, axis=1, where=mask, keepdims=True),
    "standardize": of(jax.nn.standardize),
    "standardize-axes": given(jax.nn.standardize, axis=(0, 1), algorithm="stable"),
    "standardize-where": given(jax.nn.standardize, axis=1, where=mask, epsilon=0.1),
    "standardize-given": given(jax.nn.standardize, mean=other, variance=jnp.cosh),
    "scaled_dot_general": of(
        lambda x: jax.nn.scaled_dot_general(x, other(x), (((2,), (2,)), ((0,), (0,))))
    ),
    "dot_product_attention": attention(),
    "dot_product_attention-unbatched": of(
        lambda x: jax.nn.dot_product_attention(x, other(x, 0) / 2, other(x)), "thd"
    ),
    "dot_product_attention-cross": attention(keys=5),
    "dot_product_attention-mask": attention(mask=scores_mask),
    "dot_product_attention-bias": attention(bias=scores_bias),
    "dot_product_attention-causal": attention(is_causal=True),
    "dot_product_attention-scale": attention(scale=0.15),
    "dot_product_attention-grouped": attention(shared=2),
    "dot_product_attention-multi-query": attention(shared=6, is_causal=True),
    "dot_product_attention-lengths": attention(
        query_seq_lengths=lengths, key_value_seq_lengths=lambda x: np.roll(lengths(x), 1)
    ),
    "dot_product_attention-window": attention(local_window_size=(2, 1)),
    "dot_product_attention-residual": attention(return_residual=True),
    "dot_product_attention-linen": attention(nn.dot_product_attention),
    "dot_product_attention-linen-mask": attention(
        nn.dot_product_attention, mask=scores_mask, bias=scores_bias
    ),
    "dot_product_attention-nnx": attention(nnx.dot_product_attention),
    "dot_product_attention-nnx-grouped": attention(nnx.dot_product_attention, shared=2),
    "max_pool": given(nn.max_pool, "btsf", window_shape=(2, 2), strides=(2, 2)),
    "max_pool-overlapping": given(nn.max_pool, window_shape=(3,), padding="SAME"),
    "min_pool": given(nnx.min_pool, window_shape=(2,), strides=(2,)),
    "avg_pool": given(nn.avg_pool, "btsf", window_shape=(2, 3), padding="SAME"),
}
