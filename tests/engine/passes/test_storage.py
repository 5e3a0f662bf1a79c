"""What is stored in half, and the look-alikes that must stay in fp32."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support.engine import (
    ALL_HALF,
    BF16,
    FP16,
    IMAGES,
    KERNEL,
    KEY,
    W,
    X,
    block,
    conv,
    conv_stream,
    dense_stream,
    gradients,
    norm,
    outcomes,
    pooled,
    without,
)
from support.helpers import (
    normal,
    relative_error,
)

import mpjax


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda w, x: (h := jax.nn.relu(x @ w)) @ w + jnp.log1p(h), "its result is read in fp32"),
        (lambda w, x: jnp.maximum(x @ w, 0.3) @ w, None),
        (lambda w, x: jax.nn.relu(x) @ w, None),
        (lambda w, x: mpjax.full_precision(jax.nn.relu)(x @ w) @ w, None),
        (lambda w, x: (x @ w)[jnp.arange(4096) // 4096] @ w, None),
    ],
    ids=["read-in-fp32", "another-floor", "of-an-input", "in-an-island", "many-repeats"],
)
def test_look_alikes_of_selections(fn, reason):
    assert outcomes("selections", mpjax.autocast(fn, BF16), W, X) == ([reason] if reason else [])


@pytest.mark.parametrize("axis", [0, 2])
def test_a_half_pool_under_vmap_and_a_second_derivative(axis):
    def second(fn):
        def loss(kernel):
            return jnp.sum(jax.vmap(fn, (None, axis))(kernel, images) ** 2)

        return jax.jit(lambda kernel: jax.jvp(jax.grad(loss), (kernel,), (kernel,)))(kernel)

    # On this grid the first convolution is exact, so no maximum changes its place.
    kernel, images = jnp.round(16 * KERNEL) / 16, jnp.stack([jnp.round(IMAGES)] * 2, axis)
    assert relative_error(second(mpjax.autocast(pooled, FP16)), second(pooled)) < 2e-3


def test_a_resized_and_joined_skip_connection_is_selected_in_half():
    def fn(kernel, x):
        small = jax.image.resize(conv(x[..., ::2, ::2], kernel), x.shape, "nearest")
        return conv(jnp.concatenate([small, conv(x, kernel)], 1), jnp.tile(kernel, (1, 2, 1, 1)))

    assert outcomes("selections", mpjax.autocast(fn, BF16), KERNEL, IMAGES) == [None] * 3
    expected = gradients(fn, KERNEL, IMAGES)
    assert relative_error(gradients(mpjax.autocast(fn, BF16), KERNEL, IMAGES), expected) < 0.01


class Euler(nn.Module):
    """Forty small steps. By hand an fp32 factor keeps the stream in fp32."""

    step: object
    activation: object = lambda h: h
    dtype: object = None

    @nn.compact
    def __call__(self, x, dt):
        gamma = self.param("gamma", nn.initializers.constant(2e-3), (8,))
        h, field = nn.Conv(8, (3,), dtype=self.dtype)(x), nn.Conv(8, (3,), dtype=self.dtype)
        for _ in range(40):
            h = self.activation(self.step(h, field(h), dt[:, None, None], gamma))
        return nn.Conv(8, (1,), dtype=self.dtype)(h).astype(jnp.float32)


STEPS = {
    "per-example": lambda h, f, dt, gamma: h + dt * f,
    "per-channel": lambda h, f, dt, gamma: gamma * f + h,
    "per-element": lambda h, f, dt, gamma: h + jnp.broadcast_to(dt, f.shape) * f,
    "divided": lambda h, f, dt, gamma: h - f / (1 / dt),
    "root": lambda h, f, dt, gamma: h + jnp.sqrt(dt * dt) * f,
    "after-a-norm": lambda h, f, dt, gamma: h + gamma * norm(f),
    "within-a-norm": lambda h, f, dt, gamma: (
        h + f * (dt * lax.rsqrt((f * f).mean(-1, keepdims=True)))
    ),
    "inside-a-function": lambda h, f, dt, gamma: h + jnp.tanh(dt * f),
    "gated": lambda h, f, dt, gamma: h + f * (gamma * jax.nn.sigmoid(f)),
    "per-channel-within-a-norm": lambda h, f, dt, gamma: (
        h + f * (lax.rsqrt((f * f).mean(-1, keepdims=True)) * gamma)
    ),
    "shut-gate": lambda h, f, dt, gamma: h + f * jax.nn.sigmoid(f / 3 + jnp.log(gamma)),
    "learned-step": lambda h, f, dt, gamma: h + jax.nn.softplus(f / 3 + jnp.log(gamma)) * f,
    "blended": lambda h, f, dt, gamma: (1 - dt) * h + dt * f,
}


@pytest.mark.parametrize(
    ("name", "activation"), [*((name, lambda h: h) for name in STEPS), ("per-channel", nn.relu)]
)
@pytest.mark.sampled(3)
def test_small_steps_are_not_dropped(name, activation):
    args = normal(0, 8, 8, 8), jnp.full(8, 2e-3, jnp.float32)
    plain = Euler(STEPS[name], activation)
    variables = plain.init(KEY, *args)
    expected, by_hand, actual = (
        model.apply(variables, *args)
        for model in (plain, plain.clone(dtype=jnp.bfloat16), mpjax.with_policy(plain, BF16))
    )
    assert relative_error(actual, expected) < 1.3 * relative_error(by_hand, expected)


OFFSET = jnp.linspace(200, 900, 8)[:, None, None]


def with_offset(kernel, x):
    stream = conv(x, kernel) + OFFSET
    stream = stream + conv(jnp.tanh(stream - OFFSET), kernel)
    return conv(stream - OFFSET, kernel)


def read_by_an_island(w, x):
    stream = block(w, x @ w)
    return (stream + mpjax.full_precision(norm)(stream) @ w) @ w


def after_an_island(w, x):
    return block(w, x @ w + mpjax.full_precision(jnp.matmul)(x, w)) @ w


@pytest.mark.parametrize(
    ("policy", "fn", "args", "reason"),
    [
        (BF16, dense_stream, (W, X), "does not come from a convolution"),
        (FP16, conv_stream, (KERNEL, IMAGES), "might overflow"),
        (BF16, lambda k, x: conv_stream(k, x, lambda f: 1e-3 * f), (KERNEL, IMAGES), "small steps"),
        (BF16, lambda k, x: conv_stream(k, x, lambda f: f + x), (KERNEL, IMAGES), "fp32 data"),
        (BF16, with_offset, (KERNEL, IMAGES), "more than half matmuls"),
        (ALL_HALF, read_by_an_island, (W, X), "island"),
        (ALL_HALF, after_an_island, (W, X), "island"),
    ],
)
def test_look_alikes_of_streams(policy, fn, args, reason):
    found = outcomes("streams", mpjax.autocast(fn, policy), *args)
    assert found and all(reason in str(each) for each in found)


@pytest.mark.parametrize(
    ("step", "is_stored"),
    [
        (lambda f: jax.nn.silu(f + KERNEL[0, :, :1, :1]), True),
        (lambda f: jax.nn.gelu(f + KERNEL[0, :, :1, :1]), True),
        (lambda f: f * jax.nn.sigmoid(f + KERNEL[0, :, :1, :1]), False),
        (lambda f: f * jax.nn.sigmoid(conv(f, KERNEL)), False),
    ],
    ids=["silu", "gelu", "gate-with-a-bias", "gate"],
)
def test_a_gate_may_be_shut_but_an_activation_function_is_no_gate(step, is_stored):
    fn = mpjax.autocast(lambda k, x: conv_stream(k, x, step), BF16)
    found = outcomes("streams", fn, KERNEL, IMAGES)
    assert found and any("small steps" in str(each) for each in found) != is_stored


def test_inputs_statistics_and_totals_cross_a_loop_exactly():
    def fn(w, x, time):
        def turn(carry, _):
            state, time, mean, total = carry
            out = jnp.tanh(state + time) @ w
            return (state + out, time + 1e-3, mean + out.mean(0, keepdims=True), total + out), None

        return lax.scan(turn, (x, time, jnp.zeros((1, 16)), 0 * x), length=3)[0]

    state, *others = mpjax.autocast(fn, ALL_HALF)(W, X, 1000 + X)
    is_half = [(x.astype(jnp.bfloat16) == x).all() for x in (state, *others)]
    assert is_half == [True, False, False, False]
    assert (others[0] == fn(W, X, 1000 + X)[1]).all()


def test_a_while_loop_carries_half_only_on_request():
    def fn(w, x):
        return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, block(w, c[1])), (0, x @ w))[
            1
        ]

    for policy, is_half in [(BF16, False), (ALL_HALF, True)]:
        out = mpjax.autocast(fn, policy)(W, X)
        assert (out.astype(jnp.bfloat16) == out).all() == is_half
        assert relative_error(out, fn(W, X)) < 0.01


@pytest.mark.slow
def test_audit_finds_a_stream_that_overflows_when_stored():
    def fn(w, x):
        def layer(x, _):
            return x + norm(x) @ (2e4 * jnp.eye(16)), None

        return norm(lax.scan(layer, x @ w, length=4)[0]) @ w

    x = jnp.sign(X)
    assert not mpjax.audit(mpjax.autocast(fn, FP16), jnp.eye(16), x).overflows
    converted = mpjax.autocast(fn, "mixed_float16,activations=half")
    assert not jnp.isfinite(converted(jnp.eye(16), x)).all()
    assert "activations=half stores" in mpjax.audit(converted, jnp.eye(16), x).advice[0]


@pytest.mark.slow
def test_audit_finds_an_input_of_a_checkpoint_that_overflows():
    def fn(w, x):
        return jax.checkpoint(lambda h: norm(h) @ w)(jnp.exp(x @ w)) @ w

    assert not mpjax.audit(mpjax.autocast(fn, FP16), W, 4 * X).overflows
    assert mpjax.audit(mpjax.autocast(fn, "mixed_float16,activations=half"), W, 4 * X).overflows


LOWEST = jnp.finfo(jnp.float32).min
PADDED = jnp.tri(32, k=-1, dtype=bool)  # its first row is masked whole


def shared_position_bias(w, x, mask):
    bias = w[jnp.arange(32) % 16] @ x.T + mask
    for _ in range(2):
        x = x + jax.nn.softmax(x @ x.T / 16 + bias) @ x
    return x @ w


def masked_scores(w, x, _):
    scores = jnp.where(PADDED, (x @ w) @ x.T / 4, LOWEST)
    return jax.checkpoint(lambda s: jax.nn.softmax(s) @ x)(scores) @ w


def masked_maximum(w, x, _):
    features = jnp.where(PADDED[:, :16], x @ w, LOWEST)
    return jax.checkpoint(lambda f: jnp.maximum(f - f.max(1, keepdims=True), -1) @ w)(features) @ w


def joined_input(w, x, _):
    joined = jnp.concatenate([x @ w, 1000 + x], 1)
    return jax.checkpoint(lambda h: h[:, :16] @ w + (h[:, 16:] - 1000))(joined) @ w


@pytest.mark.parametrize("policy", [ALL_HALF, "mixed_float16,activations=half"])
@pytest.mark.parametrize("fn", [shared_position_bias, masked_scores, masked_maximum, joined_input])
def test_masks_and_inputs_are_never_stored_in_half(fn, policy):
    args = W, X[:32], jnp.where(PADDED, 0, LOWEST)
    assert relative_error(jax.jit(mpjax.autocast(fn, policy))(*args), fn(*args)) < 0.02


def test_a_pool_of_masked_values_stays_float32():
    def fn(w, x):
        hidden = jnp.where(PADDED[:, :16], x @ w, -1e9)
        pooled = lax.reduce_window(hidden, -jnp.inf, lax.max, (1, 16), (1, 1), "SAME")
        return pooled[16:] @ w

    found = outcomes("selections", mpjax.autocast(fn, FP16), W, X[:32])
    assert found == ["a mask's fill value may not fit"]


def test_the_cotangent_before_gelu_is_stored_in_half():
    def bias_gradient():
        fn = mpjax.autocast(lambda bias: (jax.nn.gelu(X[:2] @ W + bias) @ W)[0].sum(), BF16)
        gradient = jax.grad(fn)(W[0])
        return (gradient.astype(jnp.bfloat16) == gradient).all()

    assert bias_gradient()
    with without("cotangents"):
        assert not bias_gradient()


@pytest.mark.parametrize("rule", ["first", "norm"])
def test_a_float32_rule_keeps_its_cotangent(rule):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Dense(16, name="first")(x)
            x = nn.LayerNorm(name="norm", scale_init=nn.initializers.constant(3e4))(x)
            return nn.Dense(8)(jnp.tanh(x / 3e4))

    def gradient(model):
        return jax.grad(lambda v: (model.apply(v, x) ** 2).mean())(variables)["params"]["norm"]

    x = normal(0, 256, 8)
    variables = Net().init(KEY, x)
    rules = dict.fromkeys({rule, "norm"}, "float32")
    assert (
        relative_error(gradient(mpjax.with_policy(Net(), FP16, rules=rules)), gradient(Net()))
        < 3e-3
    )
