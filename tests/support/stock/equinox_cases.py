"""The layers of `equinox.nn`. They take one example, with its channels first."""

import equinox as eqx
import jax
import jax.numpy as jnp
from equinox import nn

from support.stock.case import Case, other, pattern, tokens

WITHOUT_A_CASE = {"StatefulLayer": "a base class", "StateIndex": "it computes nothing"}
KEY = jax.random.key(0)
AXES = {1: "bft", 2: "bfts", 3: "bfhts"}


def each(fn, times=1):
    return each(jax.vmap(fn), times - 1) if times else fn


def on_examples(layer, x):
    return jax.vmap(layer)(x)


def on_tokens(build):
    return Case(build, lambda layer, x: each(layer, 2)(x))


def conv(cls, dims, **options):
    first = (dims,) if cls in (nn.Conv, nn.ConvTranspose) else ()
    return Case(lambda n: cls(*first, n.f, n.o, 3, key=KEY, **options), on_examples, AXES[dims])


def pool(cls, dims, *args, **options):
    return Case(lambda _: cls(*args, **options), on_examples, AXES[dims])


def attention(call=lambda layer, x: layer(x, x, x), **options):
    def build(n):
        return nn.MultiheadAttention(n.h, n.f, qk_size=n.d, vo_size=n.d, key=KEY, **options)

    return Case(build, lambda layer, x: jax.vmap(lambda x: call(layer, x))(x))


def with_state(layer, x, then_evaluate=False):
    def run(layer, state):
        return jax.vmap(layer, (0, None), (0, None), axis_name="batch")(x, state)

    y, state = run(layer, nn.State(layer))
    if then_evaluate:
        y, state = run(nn.inference_mode(layer), state)
    return y, [leaf for leaf in jax.tree.leaves(state) if eqx.is_inexact_array(leaf)]


def batch_norm(mode, call=with_state):
    return Case(lambda n: nn.BatchNorm(n.f, "batch", mode=mode), call, "bft")


def linear(n):
    return nn.Linear(n.f, n.o, key=KEY)


def shared(n):
    pair = nn.Linear(n.f, n.f, key=KEY), nn.Linear(n.f, n.f, key=KEY)
    return nn.Shared(pair, lambda pair: pair[1].weight, lambda pair: pair[0].weight)


CASES = {
    "Linear": on_tokens(linear),
    "Linear-no-bias": on_tokens(lambda n: nn.Linear(n.f, n.o, use_bias=False, key=KEY)),
    "MLP": on_tokens(lambda n: nn.MLP(n.f, n.o, n.d, 2, jnp.tanh, key=KEY)),
    "MLP-scan": on_tokens(lambda n: nn.MLP(n.f, n.o, n.d, 3, jnp.tanh, scan=True, key=KEY)),
    "Identity": on_tokens(lambda _: nn.Identity()),
    "Lambda": on_tokens(lambda _: nn.Lambda(jax.nn.gelu)),
    "PReLU": on_tokens(lambda _: nn.PReLU()),
    "Sequential": on_tokens(lambda n: nn.Sequential([linear(n), nn.Lambda(jnp.tanh)])),
    "Shared": Case(shared, lambda layer, x: each(nn.Sequential(layer()), 2)(x)),
    "Dropout": Case(lambda _: nn.Dropout(0.5), lambda layer, x: layer(x, key=KEY)),
    "Embedding": Case(
        lambda n: nn.Embedding(6, n.f, key=KEY), lambda layer, x: x + each(layer, 2)(tokens(x))
    ),
    "RotaryPositionalEmbedding": Case(lambda n: nn.RotaryPositionalEmbedding(n.f), on_examples),
    "LayerNorm": on_tokens(lambda n: nn.LayerNorm(n.f)),
    "RMSNorm": on_tokens(lambda n: nn.RMSNorm(n.f)),
    "GroupNorm": Case(lambda n: nn.GroupNorm(2, n.f), on_examples, "bft"),
    "BatchNorm": batch_norm("batch"),
    "BatchNorm-ema": batch_norm("ema"),
    "BatchNorm-evaluation": batch_norm("batch", lambda layer, x: with_state(layer, x, True)),
    "WeightNorm": on_tokens(lambda n: nn.WeightNorm(linear(n))),
    "SpectralNorm": Case(lambda n: nn.SpectralNorm(linear(n), "weight", key=KEY), with_state, "bf"),
    "MultiheadAttention": attention(),
    "MultiheadAttention-biases": attention(use_query_bias=True, use_output_bias=True),
    "MultiheadAttention-mask": attention(
        lambda layer, x: layer(x, other(x, 0), x, mask=pattern(len(x), len(x)))
    ),
    "MultiheadAttention-dropout": attention(
        lambda layer, x: layer(x, x, x, key=KEY), dropout_p=0.5
    ),
    "GRUCell": Case(
        lambda n: nn.GRUCell(n.f, n.f, key=KEY), lambda m, x: each(m)(x, other(x, 0) / 2), "bf"
    ),
    "LSTMCell": Case(
        lambda n: nn.LSTMCell(n.f, n.f, key=KEY), lambda m, x: each(m)(x, (other(x, 0), -x)), "bf"
    ),
    "Conv": conv(nn.Conv, 2, padding="SAME"),
    "Conv-groups": conv(nn.Conv, 1, groups=2, stride=2),
    "Conv-circular": conv(nn.Conv, 1, padding="SAME", padding_mode="CIRCULAR"),
    "ConvTranspose": conv(nn.ConvTranspose, 1, stride=2),
    "Pool": pool(nn.Pool, 1, 0.0, jax.lax.add, 1, 2, 2),
    "AdaptivePool": pool(nn.AdaptivePool, 1, 3, 1, jnp.sum),
}
for dims in AXES:
    for name in ("Conv", "ConvTranspose"):
        CASES[f"{name}{dims}d"] = conv(getattr(nn, f"{name}{dims}d"), dims)
    for name in ("AvgPool", "MaxPool", "AdaptiveAvgPool", "AdaptiveMaxPool"):
        sizes = (3,) if name.startswith("Adaptive") else (2, 2)
        CASES[f"{name}{dims}d"] = pool(getattr(nn, f"{name}{dims}d"), dims, *sizes)
