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


def test_a_resized_and_joined_skip_connection_needs_no_scatter():
    def fn(kernel, x):
        small = jax.image.resize(conv(x[..., ::2, ::2], kernel), x.shape, "nearest")
        return conv(jnp.concatenate([small, conv(x, kernel)], 1), jnp.tile(kernel, (1, 2, 1, 1)))

    converted = mpjax.autocast(fn, BF16)
    assert outcomes("selections", converted, KERNEL, IMAGES) == [None]
    assert outcomes("repeats", converted, KERNEL, IMAGES) == [None] * 2
    expected = gradients(fn, KERNEL, IMAGES)
    assert relative_error(gradients(converted, KERNEL, IMAGES), expected) < 0.01


@pytest.mark.parametrize(
    "rows",
    [
        lambda: jnp.arange(1024) % 512,
        lambda: jnp.arange(1023) // 2,
        lambda: (jnp.arange(1024) + 1) // 2 % 512,
        lambda: (jnp.arange(1024) // 2).reshape(512, 2),
        lambda: jnp.arange(1024) // 2 + (X[0, 0] > 0),
    ],
    ids=["tiled", "cut short", "shifted", "on two axes", "from data"],
)
def test_look_alikes_of_repeats(rows):
    def fn(rows):
        return mpjax.autocast(lambda w, x: (x @ w)[rows()] @ w, BF16)

    assert outcomes("repeats", fn(lambda: lax.div(jnp.arange(1024), 2)), W, X) == [None]
    assert outcomes("repeats", fn(rows), W, X) == []


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [((3, 3), (2, 2), "SAME"), ((2, 2), (2, 2), "VALID"), ((1, 3), (1, 1), ((0, 0), (2, 1)))],
)
def test_a_pool_sends_its_gradient_where_jax_does(window, strides, padding):
    """The operand has ties, and more of them once it is rounded."""

    def fn(offset, kernel, x):
        z = conv(x, kernel) + offset
        edges = padding if isinstance(padding, str) else ((0, 0), (0, 0), *padding)
        top = lax.reduce_window(z, -jnp.inf, lax.max, (1, 1, *window), (1, 1, *strides), edges)
        return conv(top, kernel)

    args = 300 + jnp.round(IMAGES) / 8, jnp.round(4 * KERNEL) / 4, jnp.round(IMAGES[::-1])
    converted, minimal = (mpjax.autocast(fn, BF16 + each) for each in ("", ",passes=minimal"))
    assert outcomes("pools", converted, *args) == [None]
    assert relative_error(gradients(converted, *args)[0][0], gradients(minimal, *args)[0][0]) < 1e-6
    assert jnp.array_equal(jax.jit(converted)(*args), minimal(*args))
    # Not against XLA's pool, which on a CPU may drop a NaN.
    assert jnp.isnan(jax.jit(converted)(args[0].at[0, 0, 3, 3].set(jnp.nan), *args[1:])).any()


@pytest.mark.parametrize(
    "cell",
    [lambda h, z: h + 1e-4 * jnp.tanh(z), lambda h, z: jnp.where(X[:8] > 9, jnp.tanh(z), h)],
    ids=["small steps", "padded"],
)
def test_a_long_loop_sums_its_carrys_cotangent_in_float32(cell):
    def fn(w, x):
        return lax.scan(lambda h, _: (cell(h, z := h @ w), z), x @ w, length=600)[1].mean()

    found, exact = (jax.grad(f, 1)(W, X[:8]) for f in (mpjax.autocast(fn, ALL_HALF), fn))
    assert relative_error(found, exact) < 0.02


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


def with_a_phase(w, x):
    angles = 100 * (x @ w)
    return (jnp.sin(angles) @ w + jnp.cos(angles + norm(angles) @ w)) @ w


def read_by_an_island(w, x):
    stream = block(w, x @ w)
    return (stream + mpjax.full_precision(norm)(stream) @ w) @ w


def after_an_island(w, x):
    return block(w, x @ w + mpjax.full_precision(jnp.matmul)(x, w)) @ w


@pytest.mark.parametrize(
    ("policy", "fn", "args", "reason"),
    [
        (ALL_HALF, with_a_phase, (W, X), "sine or cosine"),
        (ALL_HALF, read_by_an_island, (W, X), "fp32 policy or full_precision"),
        (ALL_HALF, after_an_island, (W, X), "fp32 policy or full_precision"),
    ],
)
def test_look_alikes_of_streams(policy, fn, args, reason):
    found = outcomes("streams", mpjax.autocast(fn, policy), *args)
    assert found and all(reason in str(each) for each in found)


@pytest.mark.parametrize("policy", [BF16, FP16])
def test_the_default_stores_no_stream(policy):
    default, minimal = (
        jax.jit(mpjax.autocast(conv_stream, policy + each))(KERNEL, IMAGES)
        for each in ("", ",passes=minimal")
    )
    assert relative_error(default, minimal) < 1e-5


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
    assert "float16 under activations=half" in mpjax.audit(converted, jnp.eye(16), x).advice[0]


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


def test_a_wide_pool_is_left_as_it_is():
    def fn(w, x):
        hidden = jnp.where(PADDED[:, :16], x @ w, -1e9)
        pooled = lax.reduce_window(hidden, -jnp.inf, lax.max, (1, 16), (1, 1), "SAME")
        return pooled[16:] @ w

    found = outcomes("pools", mpjax.autocast(fn, FP16), W, X[:32])
    assert found == ["its window has more than 9 elements"]


def queue(w, x):
    def turn(rows, _):
        return jnp.roll(rows, 1, 0), (rows @ w).sum(0)

    return lax.scan(turn, x[:4] @ w, length=2048)[1].mean(0, keepdims=True) @ w


def read_by_many_stretches(w, x):
    h = x[:4] @ w
    return sum(jnp.tanh(h * (1 + n / 1024)) @ w for n in range(300))


def joined_many_times(w, x):
    return (jnp.concatenate([x[:4] @ w] * 1024) @ w).reshape(1024, 4, 16).mean(0) @ w


@pytest.mark.parametrize("policy", [BF16, ALL_HALF])
@pytest.mark.parametrize("fn", [queue, joined_many_times, read_by_many_stretches])
@pytest.mark.sampled(3)
def test_no_cotangent_is_summed_in_half(fn, policy):
    ours, minimal = (mpjax.autocast(fn, each) for each in (policy, BF16 + ",passes=minimal"))
    assert relative_error(gradients(ours, W, X)[0], gradients(minimal, W, X)[0]) < 0.005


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
