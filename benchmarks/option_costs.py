"""Small models on which an option once lost, each beside a baseline. It fails if one loses again.

    SCRIPT=option_costs.py benchmarks/compile_for h100 [CASE...]

Each line has the temporary memory and the estimated time, over those of the baseline.
"""

import functools
import json
import sys
import warnings

import compilers
import jax
import jax.numpy as jnp
import optax
from jax.ad_checkpoint import checkpoint_name

import mpjax

PLAIN, TIE = "mixed_bfloat16", 1.03


def array(*shape, dtype="float32", sharding=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def step(loss, option, *args):
    """The figures of a loss's value and gradient in its first argument."""
    converted = mpjax.autocast(loss, f"{PLAIN},{option}")
    return compilers.figures("h100", jax.jit(jax.value_and_grad(converted)), *args)


def attend(q, k, v, adjust):
    weights = jax.nn.softmax(adjust(jnp.einsum("bqhd,bkhd->bhqk", q, k)))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def mask_that_is_an_input():
    """Over the same causal and padded mask, made under the policy."""

    def given(qkv, mask):
        return attend(*qkv, lambda s: jnp.where(mask[:, None], s, -1e30)).var()

    def made(qkv, is_token):
        return given(qkv, is_token[:, None] & jnp.tri(4096, dtype=bool))

    qkv, masks = [array(4, 4096, 16, 128)] * 3, [(4, 4096, 4096), (4, 4096)]
    pairs = zip((given, made), masks, strict=True)
    yield {}, *(step(fn, "attention=fused", qkv, array(*n, dtype=bool)) for fn, n in pairs)


def trained_bias_beside_a_mask():
    """Scanned layers of AlphaFold's triangle attention, over the same without the option."""

    def loss(weights, x, kept):
        @jax.checkpoint
        def layer(x, w):
            q, k, v = (jnp.einsum("bnc,chd->bnhd", x, each) for each in w[:3])
            bias = jnp.einsum("qkc,ch->hqk", x, w[3])
            mixed = attend(q, k, v, lambda s: jnp.where(kept[:, None, None], s + bias, -1e9))
            return x + mixed.reshape(x.shape), None

        return jax.lax.scan(layer, x, weights)[0].var()

    weights = [*[array(4, 128, 4, 32)] * 3, array(4, 128, 4)]
    args = weights, array(256, 256, 128), array(256, 256, dtype=bool)
    yield {}, step(loss, "attention=fused", *args), step(loss, "", *args)


def named_activations():
    """Gated layers with `checkpoint_name` and a barrier, over the same with neither."""

    def loss(mark, weights, x):
        @jax.checkpoint
        def layer(x, w):
            h = x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-6)
            return x + (jax.nn.silu(mark(h @ w[0])) * mark(h @ w[1])) @ w[2], None

        return jax.lax.scan(layer, x, weights)[0].var()

    args = [*[array(8, 1024, 3072)] * 2, array(8, 3072, 1024)], array(4, 4096, 1024)
    marks = {"name": lambda x: checkpoint_name(x, "wide"), "barrier": jax.lax.optimization_barrier}
    plain = step(functools.partial(loss, lambda x: x), "activations=half", *args)
    for name, mark in marks.items():
        yield {"mark": name}, step(functools.partial(loss, mark), "activations=half", *args), plain


def head(arrays, labels):
    logits = arrays["features"] @ arrays["weights"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def small_heads():
    """Output layers at the limits of `loss=fused`, over the same without the option."""
    for tokens, width, words in [
        (1024, 256, 32768),
        (2048, 4096, 131072),
        (3000, 2048, 50257),
        (65536, 256, 4096),
        (65536, 2048, 4096),
    ]:
        arrays = {"features": array(tokens, width), "weights": array(width, words)}
        pair = (step(head, x, arrays, array(tokens, dtype="int32")) for x in ("loss=fused", ""))
        yield {"tokens": tokens, "width": width, "words": words}, *pair


# The shape of a mesh with the axes x and y, and the specs of the weights and of the tokens.
SHARDINGS = {
    "data-parallel": ((8, 1), (), ("x",)),
    "fully sharded": ((8, 1), ("x",), ("x",)),
    "fully sharded by words": ((8, 1), (None, "x"), ("x",)),
    "tensor-parallel": ((2, 4), (None, "y"), ("x",)),
    "both": ((2, 4), ("x", "y"), ("x",)),
}


def sharded_heads():
    """An output layer on eight devices, over the same without `loss=fused`."""
    for name, (shape, of_weights, of_tokens) in SHARDINGS.items():
        mesh = jax.sharding.Mesh(compilers.mesh_of("h100", 8).devices.reshape(shape), ("x", "y"))
        specs = {"features": jax.P(*of_tokens), "weights": jax.P(*of_weights)}
        on = {key: jax.NamedSharding(mesh, spec) for key, spec in specs.items()}
        shapes = {"features": (2 * shape[0], 4096, 4096), "weights": (4096, 128256)}
        arrays = {key: array(*shapes[key], sharding=on[key]) for key in on}
        labels = array(2 * shape[0], 4096, dtype="int32", sharding=on["features"])
        pair = []
        for option in ("loss=fused", ""):
            fn = jax.jit(jax.grad(mpjax.autocast(head, f"{PLAIN},{option}")), out_shardings=on)
            pair.append(compilers.figures_of("h100", fn.lower(arrays, labels).compile()))
        assert pair[0]["sent_GiB"] <= TIE * pair[1]["sent_GiB"], name
        yield {"sharding": name}, *pair


CASES = (
    mask_that_is_an_input,
    trained_bias_beside_a_mask,
    named_activations,
    small_heads,
    sharded_heads,
)


def main(_target, *names):
    warnings.filterwarnings("error", "mpjax found")  # a case that fell back would show nothing
    worst = 0
    for case in (case for case in CASES if case.__name__ in names or not names):
        for row, ours, baseline in case():
            ratios = {key: ours[key] / baseline[key] for key in ("temp_MiB", "roofline_ms")}
            worst = max(worst, *ratios.values())
            shown = dict(
                zip(("memory", "time"), (round(x, 2) for x in ratios.values()), strict=True)
            )
            print(json.dumps({"case": case.__name__, **row, **shown}), flush=True)
    return worst > TIE


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
