"""The layers of `flax.nnx`."""

import functools

import numpy as np
from flax import nnx

from support.stock.case import (
    Case,
    decode,
    lengths,
    other,
    pattern,
    scores_of,
    step,
    step_of_pair,
    tokens,
)

WITHOUT_A_CASE = {"Module": "a base class", "RNNCellBase": "a base class"}


def linear(n, rngs):
    return nnx.Linear(n.f, n.o, rngs=rngs)


def conv(cls, kernel, **options):
    axes = "btf" if len(kernel) == 1 else "btsf"
    return Case(lambda n, r: cls(n.f, n.o, kernel, rngs=r, **options), axes=axes)


def norm(cls, call=lambda m, x: m(x), features="f", **options):
    return Case(lambda n, r: cls(getattr(n, features), rngs=r, **options), call)


def masked(norm, x):
    return norm(x, mask=pattern(*x.shape))


def multi_head(n, rngs, decode=False, **options):
    layer = nnx.MultiHeadAttention(n.h, n.f, n.h * n.d, n.o, decode=decode, rngs=rngs, **options)
    if decode:
        layer.init_cache((n.b, n.t, n.f))
    return layer


def attention(call=lambda m, x: m(x), **options):
    return Case(functools.partial(multi_head, **options), call)


def cell(cls, call=step, **options):
    return Case(lambda n, r: cls(n.f, n.f, rngs=r, **options), call, "bf")


def recurrent(cls, n, rngs, **options):
    return nnx.RNN(cls(n.f, n.o, rngs=rngs), rngs=rngs, **options)


def rnn(cls, call=lambda m, x: m(x), **options):
    return Case(functools.partial(recurrent, cls, **options), call)


CASES = {
    "Linear": Case(linear),
    "Linear-no-bias": Case(
        lambda n, r: nnx.Linear(n.f, n.o, use_bias=False, dtype="float32", rngs=r)
    ),
    "LinearGeneral": Case(lambda n, r: nnx.LinearGeneral(n.f, n.o, rngs=r)),
    "LinearGeneral-axes": Case(
        lambda n, r: nnx.LinearGeneral((n.b, n.f), (n.h, n.d), axis=(0, 2), rngs=r)
    ),
    "LinearGeneral-batch": Case(
        lambda n, r: nnx.LinearGeneral(n.f, n.o, batch_axis={0: n.b}, rngs=r)
    ),
    "Einsum": Case(lambda n, r: nnx.Einsum("btf,fhd->bthd", (n.f, n.h, n.d), (n.h, n.d), rngs=r)),
    "Einsum-batch": Case(lambda n, r: nnx.Einsum("btf,otf->tbo", (n.o, n.t, n.f), rngs=r)),
    "Embed": Case(lambda n, r: nnx.Embed(n.o, n.f, rngs=r), lambda m, x: m(tokens(x)) + x),
    "Embed-attend": Case(
        lambda n, r: nnx.Embed(n.o, n.f, rngs=r), lambda m, x: m.attend(m(tokens(x)) * x)
    ),
    "LoRA": Case(lambda n, r: nnx.LoRA(n.f, n.d, n.o, rngs=r)),
    "LoRA-base": Case(lambda n, r: nnx.LoRA(n.f, n.d, n.o, base_module=linear(n, r), rngs=r)),
    "LoRALinear": Case(lambda n, r: nnx.LoRALinear(n.f, n.o, lora_rank=n.d, rngs=r)),
    "Conv": conv(nnx.Conv, (3, 3)),
    "Conv-strides": conv(nnx.Conv, (3, 2), strides=(2, 1), padding="VALID"),
    "Conv-pointwise": conv(nnx.Conv, (1, 1), use_bias=False),
    "Conv-causal": conv(nnx.Conv, (3,), padding="CAUSAL", kernel_dilation=2),
    "Conv-circular": conv(nnx.Conv, (3,), padding="CIRCULAR"),
    "Conv-reflect": conv(nnx.Conv, (3,), padding="REFLECT"),
    "Conv-input-dilation": conv(nnx.Conv, (3,), padding=[(2, 1)], input_dilation=2),
    "Conv-groups": conv(nnx.Conv, (3,), feature_group_count=2),
    "Conv-depthwise": Case(lambda n, r: nnx.Conv(n.f, n.f, (5,), feature_group_count=n.f, rngs=r)),
    "Conv-mask": Case(lambda n, r: nnx.Conv(n.f, n.o, (3,), mask=pattern(3, n.f, n.o), rngs=r)),
    "ConvTranspose": conv(nnx.ConvTranspose, (3,)),
    "ConvTranspose-strides": conv(nnx.ConvTranspose, (3, 2), strides=(2, 1), padding="VALID"),
    "ConvTranspose-kernel": conv(nnx.ConvTranspose, (3,), transpose_kernel=True, kernel_dilation=2),
    "ConvTranspose-circular": conv(nnx.ConvTranspose, (3,), strides=(2,), padding="CIRCULAR"),
    "BatchNorm": norm(nnx.BatchNorm),
    "BatchNorm-running": norm(nnx.BatchNorm, use_running_average=True),
    "BatchNorm-axis": norm(
        nnx.BatchNorm, features="t", axis=1, momentum=0.5, use_fast_variance=False
    ),
    "BatchNorm-mask": norm(nnx.BatchNorm, masked, momentum=0.5, use_scale=False, use_bias=False),
    "LayerNorm": norm(nnx.LayerNorm),
    "LayerNorm-axes": norm(nnx.LayerNorm, features="t", reduction_axes=(0, 1), feature_axes=1),
    "LayerNorm-mask": norm(nnx.LayerNorm, masked, epsilon=0.1, use_fast_variance=False),
    "RMSNorm": norm(nnx.RMSNorm),
    "RMSNorm-axes": norm(nnx.RMSNorm, reduction_axes=1, use_scale=False),
    "RMSNorm-mask": norm(nnx.RMSNorm, masked, epsilon=0.1),
    "GroupNorm": norm(nnx.GroupNorm, num_groups=2),
    "GroupNorm-size": norm(nnx.GroupNorm, masked, num_groups=None, group_size=3),
    "InstanceNorm": norm(nnx.InstanceNorm),
    "InstanceNorm-axes": norm(nnx.InstanceNorm, features="t", feature_axes=1),
    "SpectralNorm": Case(lambda n, r: nnx.SpectralNorm(linear(n, r), update_stats=True, rngs=r)),
    "SpectralNorm-conv": Case(
        lambda n, r: nnx.SpectralNorm(nnx.Conv(n.f, n.o, (3,), rngs=r), n_steps=2, rngs=r)
    ),
    "WeightNorm": Case(lambda n, r: nnx.WeightNorm(linear(n, r), rngs=r)),
    "WeightNorm-conv": Case(
        lambda n, r: nnx.WeightNorm(nnx.Conv(n.f, n.o, (3,), rngs=r), use_scale=False, rngs=r)
    ),
    "Dropout": Case(lambda n, r: nnx.Dropout(0.25, rngs=r)),
    "Dropout-broadcast": Case(lambda n, r: nnx.Dropout(0.25, broadcast_dims=(1,), rngs=r)),
    "Dropout-off": Case(lambda n, r: nnx.Dropout(0.25, deterministic=True)),
    "PReLU": Case(lambda n, r: nnx.PReLU()),
    "Sequential": Case(
        lambda n, r: nnx.Sequential(linear(n, r), nnx.gelu, nnx.Linear(n.o, n.d, rngs=r))
    ),
    "List": Case(lambda n, r: nnx.List([linear(n, r)]), lambda m, x: m[0](x)),
    "Dict": Case(lambda n, r: nnx.Dict({"only": linear(n, r)}), lambda m, x: m["only"](x)),
    "MultiHeadAttention": attention(),
    "MultiHeadAttention-mask": attention(lambda m, x: m(x, mask=pattern(*scores_of(x)))),
    "MultiHeadAttention-causal": attention(lambda m, x: m(x, mask=nnx.make_causal_mask(x[..., 0]))),
    "MultiHeadAttention-cross": attention(lambda m, x: m(x, x[:, :5], other(x)[:, :5])),
    "MultiHeadAttention-grouped": attention(num_kv_heads=2),
    "MultiHeadAttention-dropout": attention(dropout_rate=0.25, deterministic=False),
    "MultiHeadAttention-norm": attention(normalize_qk=True, use_bias=False),
    "MultiHeadAttention-sow": attention(lambda m, x: m(x, sow_weights=True)),
    "MultiHeadAttention-decode": attention(decode, decode=True),
    "SimpleCell": cell(nnx.SimpleCell),
    "SimpleCell-residual": cell(nnx.SimpleCell, residual=True),
    "GRUCell": cell(nnx.GRUCell),
    "LSTMCell": cell(nnx.LSTMCell, step_of_pair),
    "OptimizedLSTMCell": cell(nnx.OptimizedLSTMCell, step_of_pair),
    "RNN": rnn(nnx.SimpleCell),
    "RNN-reverse": rnn(
        nnx.GRUCell, lambda m, x: m(x, seq_lengths=lengths(x)), reverse=True, keep_order=True
    ),
    "RNN-carry": rnn(
        nnx.OptimizedLSTMCell, lambda m, x: m(x)[::-1], time_major=True, return_carry=True, unroll=2
    ),
    "Bidirectional": Case(
        lambda n, r: nnx.Bidirectional(
            recurrent(nnx.SimpleCell, n, r), recurrent(nnx.SimpleCell, n, r), rngs=r
        )
    ),
}
if hasattr(nnx, "RoPE"):  # newer than the oldest Flax that we support
    CASES |= {
        "RoPE": Case(lambda n, r: nnx.RoPE()),
        "RoPE-tables": Case(lambda n, r: nnx.RoPE(100.0, n.f, 2 * n.t)),
        "RoPE-positions": Case(
            lambda n, r: nnx.RoPE(), lambda m, x: m(x, 1001.0 + np.arange(x.shape[1]))
        ),
        "MultiHeadAttention-is-causal": attention(lambda m, x: m(x, is_causal=True)),
        "MultiHeadAttention-rope": attention(
            attention_fn=functools.partial(nnx.dot_product_attention_with_rope, rope=nnx.RoPE())
        ),
    }
