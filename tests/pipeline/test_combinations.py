"""Each pass beside JAX's other features. The generator crosses such cases at random."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.nn import softmax
from support.engine import BF16, FP16, outcomes
from support.helpers import make_mesh, normal, relative_error, residuals
from support.oracle.comparison import Reference, check, on_grid

import mpjax
from mpjax._src.rewrite import editor

FUSED = "mixed_bfloat16,attention=fused"
ROWS = jax.P("d")
Q, K, V, B = (normal(seed, 16, 16, std=0.5) for seed in range(4))
X, W, XS = normal(4, 8, 16), normal(5, 16, 16, std=0.25), normal(6, 6, 4, 16)

clipped = jax.custom_vjp(lambda w: w)
clipped.defvjp(lambda w: (w, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))
spike = jax.custom_vjp(jnp.tanh)
spike.defvjp(lambda x: (jnp.tanh(x), x), lambda x, g: (g / (1 + x * x),))
logged = jax.custom_jvp(lambda x: x)
logged.defjvp(lambda p, t: (io_callback(lambda _: None, None, p[0]) or p[0], t[0]))


def follows_float32(policy, fn, *args, around=lambda fn: fn):
    """In its result and each gradient."""
    plain, converted = (around(each) for each in (fn, mpjax.autocast(fn, policy)))
    check(lambda *a: (plain(*a), ()), lambda *a: (converted(*a), ()), args, policy, lower=False)


def gives_float32s_result(policy, fn, *args):
    Reference(fn, args).judge(mpjax.autocast(fn, policy), policy, lower=False)


def rnn(cell):
    return lambda xs, w: lax.scan(lambda h, x: (cell(h, x, w),) * 2, jnp.ones_like(xs[0]), xs)[1]


CELLS = {
    "rule-on-the-weight": lambda h, x, w: jnp.tanh(h @ clipped(w) + x),
    "rule-in-a-helper": lambda h, x, w: jnp.tanh(h @ jax.checkpoint(clipped)(w) + x),
    "surrogate-gradient": lambda h, x, w: spike(h @ w + x),
    "branch": lambda h, x, w: lax.cond(x[0, 0] > 0, jnp.tanh, jnp.sin, h @ w + x),
    "branch-in-a-loop": lambda h, x, w: lax.map(
        lambda row: lax.cond(x[0, 0] > 0, jnp.tanh, jnp.sin, row), h @ w + x
    ),
}


@pytest.mark.parametrize("name", CELLS)
def test_recurrent_cells_under_grad_and_vmap(name):
    fn = rnn(CELLS[name])
    follows_float32(BF16, fn, XS, W)
    follows_float32(BF16, fn, jnp.stack([XS, -XS]), W, around=lambda f: jax.vmap(f, (0, None)))


def test_an_effect_that_only_a_rule_has_runs_once():
    follows_float32(BF16, lambda x, w: logged(jnp.tanh(x @ w)) @ w, X, W)


def test_jaxs_own_rules_are_still_recomputed():
    fn = mpjax.autocast(lambda x, w: jax.nn.mish(x @ w) @ w, BF16)
    assert {x.dtype.name for x in residuals(fn, X, W) if x.shape == X.shape} == {"bfloat16"}


MOVES = {
    "concatenate": lambda x, t: jnp.concatenate([x, t], -1),
    "update": lambda x, t: lax.dynamic_update_slice(x, t, (0, 15)),
    "loop": lambda x, t: lax.fori_loop(0, 2, lambda _, x: x.at[:, -1:].set(t), x),
    "branch": lambda x, t: lax.cond(t[0, 0] > 0, lambda: x.at[:, -1:].set(t), lambda: x),
}


@pytest.mark.parametrize("name", MOVES)
def test_a_half_output_rounds_nothing_for_its_other_readers(name):
    def fn(x, t):
        joined = MOVES[name](x, t)
        return joined, jnp.sin(joined[:, -1])

    times = 1001 + jnp.arange(8.0)[:, None]
    _, read = mpjax.autocast(fn, BF16 + ",output=bf16")(X.astype(jnp.bfloat16), times)
    np.testing.assert_allclose(np.float32(read), np.sin(times[:, 0]), atol=4e-3)


@pytest.mark.parametrize(
    "attend",
    [
        lambda x, w, k, v: softmax((x @ w) * 0.125 @ k.T) @ v,
        lambda x, w, k, v: softmax(k @ ((x @ w) / 8).T) @ v,
        lambda x, w, k, v: softmax((x * 256) @ k.T / 8) @ v,
    ],
    ids=["query", "key", "scores"],
)
def test_fused_attention_rounds_nothing_in_fp16_that_fits_only_once_scaled(attend):
    args = Q * 400, B * 400, K * 2e-4, V
    for policy in (FP16, FP16 + ",attention=fused"):
        gives_float32s_result(policy, attend, *args)


def masked(q, k):
    return jnp.where(jnp.tri(16, k=-4, dtype=bool), q @ k.T, -1e30)


@pytest.mark.parametrize(
    ("logits", "reason"),
    [
        (lambda s, b: s - s.max(-1, keepdims=True) + b, "between two masks"),
        (lambda s, b: s - s.sum(-1, keepdims=True), "computed from its scores"),
        (lambda s, b: s - (2 * s).max(-1, keepdims=True), "computed from its scores"),
        (lambda s, b: s - logged(s.max(-1, keepdims=True)), "computed from its scores"),
    ],
    ids=["bias-after-it", "sum", "another-maximum", "rule"],
)
def test_look_alikes_of_a_harmless_shift(logits, reason):
    def attend(q, k, v, bias):
        return softmax(logits(masked(q, k), bias)) @ v

    with pytest.warns(match=reason):
        gives_float32s_result(FUSED, attend, Q, K, V, 3 * B)


@pytest.mark.parametrize("policy", [BF16, FUSED])
@pytest.mark.filterwarnings("ignore:mpjax found attention")
def test_a_rule_on_a_softmaxs_maximum_still_runs(policy):
    watched = jax.custom_vjp(lambda x: x)
    watched.defvjp(lambda x: (x, None), lambda _, g: (g + 1,))

    def attend(q, k, v):
        terms = jnp.exp((scores := q @ k.T) - watched(scores.max(-1, keepdims=True)))
        return terms / terms.sum(-1, keepdims=True) @ v

    follows_float32(policy, attend, Q, K, V)


def test_one_matmul_between_two_softmaxes():
    def fn(q, k, v, w):
        return softmax(softmax(q @ k.T) @ v) @ w

    assert outcomes("attention", mpjax.autocast(fn, FUSED), Q, K, V, B) == [
        None,
        editor.CLAIMED,
    ]
    follows_float32(FUSED, fn, Q, K, V, B)


@pytest.mark.parametrize(
    "around",
    [
        lambda f: lambda x: lax.scan(lambda h, _: (jax.jit(f)(h), None), x, length=2)[0],
        lambda f: lambda x: lax.cond(x[0, 0] > 0, jax.jit(f), jax.jit(f), x),
        lambda f: lambda x: jax.jit(lambda x: jax.checkpoint(jax.jit(f))(x))(x),
    ],
    ids=["scan", "cond", "jit"],
)
def test_an_eager_call_sees_a_numpy_array_that_was_changed_in_place(around):
    factor = np.ones(16, np.float32)

    def fn(x):
        return around(lambda h: h @ W * factor)(x)

    converted = mpjax.autocast(fn, BF16)
    converted(X).block_until_ready()
    factor[:] = 3
    np.testing.assert_allclose(converted(X), fn(X), rtol=0.05, atol=0.2)


@pytest.mark.parametrize("layer", [jnp.matmul, mpjax.full_precision(jnp.matmul)])
def test_a_tangent_that_is_the_same_on_every_device(layer):
    def along_ones(fn):
        def on_one_device(x):
            return jax.jvp(fn, [x], [np.ones(x.shape, np.float32)])[1]

        mesh = make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
        return jax.jit(jax.shard_map(on_one_device, mesh=mesh, in_specs=ROWS, out_specs=ROWS))(X)

    def fn(x):
        return jnp.tanh(layer(x, W)) @ W

    assert relative_error(along_ones(mpjax.autocast(fn, FP16)), along_ones(fn)) < 2e-3


def where_largest(scores, largest):
    return jnp.where(scores >= lax.stop_gradient(largest), jnp.exp(scores), 0)


TIES = {
    "maximum": lambda s: jnp.exp(s - s.max(0, keepdims=True)),
    "minimum": lambda s: jnp.tanh(s / s.min(-1, keepdims=True)),
    "one-hot": lambda s: where_largest(s, s.max(-1, keepdims=True)),
}


@pytest.mark.parametrize("name", TIES)
def test_a_maximum_is_not_sought_again_among_recomputed_values(name):
    """XLA may compute them in other bits, and then none equals the saved maximum."""

    def gradient(fn):
        step = jax.jit(jax.grad(lambda *args: fn(*args).var()))
        return step(
            on_grid(0, (64, 16), 1 / 2, 2), on_grid(1, (16, 16), 1 / 4, 2), normal(2, 64, 16)
        )

    def fn(x, w, bias):
        return TIES[name]((x @ w) * 0.35 + bias) @ w

    assert relative_error(gradient(mpjax.autocast(fn, FP16)), gradient(fn)) < 2e-3
