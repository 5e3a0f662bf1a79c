"""The modules of `haiku`."""

import haiku as hk
import jax
import jax.numpy as jnp

from support.stock.case import Case, other, pattern, scores_of, tokens

WITHOUT_A_CASE = {"Module": "a base class", "RNNCore": "a base class"}
AXES = {1: "btf", 2: "btsf", 3: "bhtsf"}


def attention(call=lambda layer, x: layer(x, x, x)):
    start = hk.initializers.VarianceScaling()
    return Case(lambda n: hk.MultiHeadAttention(n.h, n.d, w_init=start, model_size=n.o), call)


def unrolled(core, x, inputs=lambda x: x):
    start = core.initial_state(len(x))
    return hk.dynamic_unroll(core, inputs(x), start, time_major=False)[0]


def with_resets(core, x):
    return unrolled(core, x, lambda x: (x, pattern(*x.shape[:2])))


def conv_lstm(cls, dims):
    def build(n):
        return cls([getattr(n, axis) for axis in AXES[dims][1:-1]], n.h, 2)

    return Case(build, lambda core, x: core(x, core.initial_state(len(x)))[0], AXES[dims])


def batch_norm(call):
    return Case(lambda _: hk.BatchNorm(True, True, 0.9), call)


def on_tree(layer, x):
    return layer({"layer": {"w": x}})["layer"]["w"]


CASES = {
    "Linear": Case(lambda n: hk.Linear(n.o)),
    "Linear-no-bias": Case(lambda n: hk.Linear(n.o, with_bias=False)),
    "Bias": Case(lambda _: hk.Bias()),
    "Sequential": Case(lambda n: hk.Sequential([hk.Linear(n.o), jnp.tanh, hk.Linear(n.d)])),
    "Flatten": Case(lambda _: hk.Flatten(-1)),
    "Reshape": Case(lambda n: hk.Reshape((-1, n.f))),
    "Embed": Case(lambda n: hk.Embed(6, n.f), lambda layer, x: x + layer(tokens(x))),
    "Embed-one-hot": Case(
        lambda n: hk.Embed(6, n.f, lookup_style="ONE_HOT", precision=jax.lax.Precision.DEFAULT),
        lambda layer, x: x + layer(tokens(x)),
    ),
    "MultiHeadAttention": attention(),
    "MultiHeadAttention-mask": attention(lambda m, x: m(x, other(x), x, pattern(*scores_of(x)))),
    "LayerNorm": Case(lambda _: hk.LayerNorm(-1, True, True)),
    "RMSNorm": Case(lambda _: hk.RMSNorm(-1)),
    "GroupNorm": Case(lambda _: hk.GroupNorm(2)),
    "InstanceNorm": Case(lambda _: hk.InstanceNorm(True, True)),
    "BatchNorm": batch_norm(lambda layer, x: layer(x, True)),
    "BatchNorm-evaluation": batch_norm(lambda layer, x: layer(layer(x, True), False)),
    "ExponentialMovingAverage": Case(lambda _: hk.ExponentialMovingAverage(0.5)),
    "EMAParamsTree": Case(lambda _: hk.EMAParamsTree(0.5), on_tree),
    "SpectralNorm": Case(lambda _: hk.SpectralNorm(), axes="bf", also=("f32",)),
    "SNParamsTree": Case(lambda _: hk.SNParamsTree(), on_tree, "bf", also=("f32",)),
    "AvgPool": Case(lambda _: hk.AvgPool((2, 2, 1), (2, 2, 1), "SAME"), axes="btsf"),
    "MaxPool": Case(lambda _: hk.MaxPool((2, 2, 1), (2, 2, 1), "SAME"), axes="btsf"),
    "ConvND": Case(lambda n: hk.ConvND(1, n.o, 3, feature_group_count=2)),
    "ConvNDTranspose": Case(lambda n: hk.ConvNDTranspose(1, n.o, 3, stride=2)),
    "SeparableDepthwiseConv2D": Case(lambda _: hk.SeparableDepthwiseConv2D(1, 3), axes="btsf"),
    "VanillaRNN": Case(
        lambda n: hk.VanillaRNN(n.o), lambda core, x: core(x, core.initial_state(len(x)))[0], "bf"
    ),
    "GRU": Case(lambda n: hk.GRU(n.o), unrolled),
    "LSTM": Case(lambda n: hk.LSTM(n.o), unrolled),
    "DeepRNN": Case(lambda n: hk.DeepRNN([hk.GRU(n.o), jnp.tanh, hk.LSTM(n.d)]), unrolled),
    "IdentityCore": Case(lambda _: hk.IdentityCore(), unrolled),
    "ResetCore": Case(lambda n: hk.ResetCore(hk.GRU(n.o)), with_resets),
}
for dims, axes in AXES.items():
    for name in (f"Conv{dims}D", f"Conv{dims}DTranspose"):
        CASES[name] = Case(lambda n, name=name: getattr(hk, name)(n.o, 2), axes=axes)
    name = f"DepthwiseConv{dims}D"
    CASES[name] = Case(lambda _, name=name: getattr(hk, name)(2, 3), axes=axes)
    CASES[f"Conv{dims}DLSTM"] = conv_lstm(getattr(hk, f"Conv{dims}DLSTM"), dims)
