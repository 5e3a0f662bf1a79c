"""The layers of `flax.linen`."""

import flax.linen as nn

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


def layer(cls, *args, **options):
    return Case(lambda n: cls(*args, **options))


def conv(cls, kernel, **options):
    return Case(lambda n: cls(n.o, kernel, **options), axes="btf" if len(kernel) == 1 else "btsf")


def masked(cls, *args, **options):
    return Case(lambda n: cls(*args, **options), lambda m, x: m(x, mask=pattern(*x.shape)))


def attention(call=lambda m, x: m(x), cls=nn.MultiHeadDotProductAttention, **options):
    return Case(lambda n: cls(n.h, qkv_features=n.h * n.d, out_features=n.o, **options), call)


def cell(cls, call=step, **options):
    return Case(lambda n: cls(n.f, **options), call, "bf")


def rnn(cls, call=lambda m, x: m(x), **options):
    return Case(lambda n: nn.RNN(cls(n.o), **options), call)


def fp8(cls, *also):
    return Case(lambda n: nn.Dense(n.o, dot_general_cls=cls), also=also)


def with_mask(attention, x):
    return attention(x, mask=pattern(*scores_of(x)))


def with_lengths(rnn, x):
    return rnn(x, seq_lengths=lengths(x))


def decode_twice(attention, x):
    """The cache takes the length of what `init` sees."""
    return attention(x) if attention.is_initializing() else decode(attention, x)


FP8 = ("f8E4M3FN", "f8E5M2", "f32")  # the CPU widens operands of two different fp8 types
CASES = {
    "Dense": Case(lambda n: nn.Dense(n.o)),
    "Dense-no-bias": Case(lambda n: nn.Dense(n.o, use_bias=False, dtype="float32")),
    "DenseGeneral": Case(lambda n: nn.DenseGeneral(n.o)),
    "DenseGeneral-axes": Case(lambda n: nn.DenseGeneral((n.h, n.d), axis=(0, 2))),
    "DenseGeneral-batch": Case(lambda n: nn.DenseGeneral(n.o, batch_dims=(0,))),
    "Einsum": Case(lambda n: nn.Einsum((n.f, n.h, n.d), "btf,fhd->bthd")),
    "Einsum-batch": Case(lambda n: nn.Einsum((n.o, n.t, n.f), "btf,otf->tbo", use_bias=False)),
    "Embed": Case(lambda n: nn.Embed(n.o, n.f), lambda m, x: m(tokens(x)) + x),
    "Embed-attend": Case(lambda n: nn.Embed(n.o, n.f), lambda m, x: m.attend(m(tokens(x)) * x)),
    "Conv": conv(nn.Conv, (3, 3)),
    "Conv-strides": conv(nn.Conv, (3, 2), strides=(2, 1), padding="VALID"),
    "Conv-pointwise": conv(nn.Conv, (1, 1), use_bias=False),
    "Conv-causal": conv(nn.Conv, (3,), padding="CAUSAL", kernel_dilation=2),
    "Conv-circular": conv(nn.Conv, (3,), padding="CIRCULAR"),
    "Conv-reflect": conv(nn.Conv, (3,), padding="REFLECT"),
    "Conv-input-dilation": conv(nn.Conv, (3,), padding=[(2, 1)], input_dilation=2),
    "Conv-groups": conv(nn.Conv, (3,), feature_group_count=2),
    "Conv-depthwise": Case(lambda n: nn.Conv(n.f, (5,), feature_group_count=n.f)),
    "Conv-mask": Case(lambda n: nn.Conv(n.o, (3,), mask=pattern(3, n.f, n.o))),
    "Conv-unbatched": Case(lambda n: nn.Conv(n.o, (3, 3)), axes="tsf"),
    "ConvLocal": conv(nn.ConvLocal, (5,)),
    "ConvLocal-strides": conv(nn.ConvLocal, (2, 3), strides=2, padding="VALID"),
    "ConvTranspose": conv(nn.ConvTranspose, (3,)),
    "ConvTranspose-strides": conv(nn.ConvTranspose, (3, 2), strides=(2, 1), padding="VALID"),
    "ConvTranspose-kernel": conv(nn.ConvTranspose, (3,), transpose_kernel=True, kernel_dilation=2),
    "ConvTranspose-circular": conv(nn.ConvTranspose, (3,), strides=(2,), padding="CIRCULAR"),
    "BatchNorm": layer(nn.BatchNorm, use_running_average=False),
    "BatchNorm-running": layer(nn.BatchNorm, use_running_average=True),
    "BatchNorm-axis": layer(nn.BatchNorm, False, axis=1, momentum=0.5, use_fast_variance=False),
    "BatchNorm-mask": masked(nn.BatchNorm, False, momentum=0.5, use_scale=False, use_bias=False),
    "LayerNorm": layer(nn.LayerNorm),
    "LayerNorm-axes": layer(nn.LayerNorm, reduction_axes=(0, 1), feature_axes=1),
    "LayerNorm-mask": masked(nn.LayerNorm, 0.1, use_bias=False, use_fast_variance=False),
    "RMSNorm": layer(nn.RMSNorm),
    "RMSNorm-axes": layer(nn.RMSNorm, reduction_axes=1, use_scale=False),
    "RMSNorm-mask": masked(nn.RMSNorm, 0.1),
    "GroupNorm": layer(nn.GroupNorm, 2),
    "GroupNorm-size": masked(nn.GroupNorm, None, group_size=3),
    "InstanceNorm": layer(nn.InstanceNorm),
    "InstanceNorm-axes": layer(nn.InstanceNorm, feature_axes=1),
    "SpectralNorm": Case(
        lambda n: nn.SpectralNorm(nn.Dense(n.o)), lambda m, x: m(x, update_stats=True)
    ),
    "SpectralNorm-conv": Case(
        lambda n: nn.SpectralNorm(nn.Conv(n.o, (3,)), n_steps=2),
        lambda m, x: m(x, update_stats=False),
    ),
    "WeightNorm": Case(lambda n: nn.WeightNorm(nn.Dense(n.o))),
    "WeightNorm-conv": Case(lambda n: nn.WeightNorm(nn.Conv(n.o, (3,)), feature_axes=None)),
    "Dropout": layer(nn.Dropout, 0.25, deterministic=False),
    "Dropout-broadcast": layer(nn.Dropout, 0.25, broadcast_dims=(1,), deterministic=False),
    "Dropout-off": layer(nn.Dropout, 0.25, deterministic=True),
    "PReLU": layer(nn.PReLU),
    "Sequential": Case(lambda n: nn.Sequential([nn.Dense(n.o), nn.gelu, nn.Dense(n.d)])),
    "MultiHeadDotProductAttention": attention(),
    "MultiHeadDotProductAttention-mask": attention(with_mask),
    "MultiHeadDotProductAttention-causal": attention(
        lambda m, x: m(x, mask=nn.make_causal_mask(x[..., 0]))
    ),
    "MultiHeadDotProductAttention-cross": attention(lambda m, x: m(x, x[:, :5], other(x)[:, :5])),
    "MultiHeadDotProductAttention-dropout": attention(dropout_rate=0.25, deterministic=False),
    "MultiHeadDotProductAttention-norm": attention(normalize_qk=True, use_bias=False),
    "MultiHeadDotProductAttention-fp32": attention(force_fp32_for_softmax=True),
    "MultiHeadDotProductAttention-sow": attention(lambda m, x: m(x, sow_weights=True)),
    "MultiHeadDotProductAttention-decode": attention(decode_twice, decode=True),
    "MultiHeadAttention": attention(cls=nn.MultiHeadAttention),
    "SelfAttention": attention(cls=nn.SelfAttention),
    "SimpleCell": cell(nn.SimpleCell),
    "SimpleCell-residual": cell(nn.SimpleCell, residual=True),
    "GRUCell": cell(nn.GRUCell),
    "MGUCell": cell(nn.MGUCell),
    "MGUCell-no-reset": cell(nn.MGUCell, reset_gate=False),
    "LSTMCell": cell(nn.LSTMCell, step_of_pair),
    "OptimizedLSTMCell": cell(nn.OptimizedLSTMCell, step_of_pair),
    "ConvLSTMCell": Case(lambda n: nn.ConvLSTMCell(n.f, (3,)), step_of_pair),
    "RNN": rnn(nn.SimpleCell),
    "RNN-reverse": rnn(nn.GRUCell, with_lengths, reverse=True, keep_order=True),
    "RNN-carry": rnn(
        nn.OptimizedLSTMCell, lambda m, x: m(x)[::-1], time_major=True, return_carry=True, unroll=2
    ),
    "Bidirectional": Case(
        lambda n: nn.Bidirectional(nn.RNN(nn.SimpleCell(n.o)), nn.RNN(nn.SimpleCell(n.d)))
    ),
    "Fp8DotGeneral": fp8(nn.Fp8DotGeneral, *FP8),
    "Fp8DirectDotGeneralOp": fp8(nn.Fp8DirectDotGeneralOp, *FP8),
    # The derivatives of these two ask for HIGHEST.
    "Fp8DotGeneralOp": fp8(nn.Fp8DotGeneralOp, "f32"),
    "NANOOFp8DotGeneralOp": fp8(nn.NANOOFp8DotGeneralOp, "f32"),
    "Fp8Einsum": Case(lambda n: nn.Fp8Einsum(), lambda m, x: m("btf,of->bto", x, x[0]), also=FP8),
}
