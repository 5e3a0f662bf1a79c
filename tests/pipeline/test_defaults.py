"""Programs on which a guess about magnitudes gives a wrong answer.

Most first check a control, which shows that their tolerance can be met.
"""

import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import auto_axes
from support.helpers import make_mesh, normal, relative_error

import mpjax

BF16, FP16 = "mixed_bfloat16", "mixed_float16"
MINIMAL, SCALED = ",passes=minimal", FP16 + ",gradients=scaled"


def dense(seed, inputs, outputs, gain=1.0):
    return normal(seed, inputs, outputs, std=gain / inputs**0.5)


def kernel(seed, inputs, outputs, gain=1.0):
    return normal(seed, 3, inputs, outputs, std=gain / (3 * inputs) ** 0.5)


def abstract(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def conv(x, k):
    return lax.conv_general_dilated(x, k, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))


def error(got, want):
    """Of the worst leaf."""
    return np.max(jax.tree.leaves(jax.tree.map(relative_error, got, want)))


def gradient(fn):
    def loss(*args):
        out = fn(*args)
        return (out * normal(9, *out.shape)).sum() if out.shape else out

    return jax.jit(jax.grad(loss))


def assert_follows_float32(policy, cure, transform, fn, *args, tolerance=0.02):
    want = transform(fn)(*args)
    cured = error(transform(mpjax.autocast(fn, cure))(*args), want)
    assert cured < tolerance
    found = error(transform(mpjax.autocast(fn, policy))(*args), want)
    assert found < tolerance, f"error {found:.2g}, and {cured:.2g} under {cure}"


def temporary_mib(fn, *args):
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes / 2**20


@jax.custom_vjp
def clipping(x):
    """Limits each element of its cotangent to 1, as recurrent and world models do."""
    return x


clipping.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))


def test_a_latent_rollout_keeps_its_small_steps():
    """The steps are small because the last kernel is, so no factor shows it."""

    def rollout(p, x):

        def step(z, _):
            return (z + conv(jax.nn.gelu(conv(z, p[1])), p[2]), None)

        return conv(lax.scan(step, conv(x, p[0]), length=200)[0], p[3])

    p = kernel(0, 3, 8), kernel(1, 8, 8), kernel(2, 8, 8, 2e-3), kernel(3, 8, 3)
    assert_follows_float32(BF16, BF16 + MINIMAL, jax.jit, rollout, p, normal(4, 2, 256, 3))


def test_instance_denormalisation_keeps_its_digits():
    """RevIN on temperatures of 280 +- 5 K, where `conv * std + mean` crosses `nn.remat`."""

    class Stage(nn.Module):
        @nn.compact
        def __call__(self, x):
            mean, std = x.mean(1, keepdims=True), x.std(1, keepdims=True) + 1e-5
            return nn.Conv(4, 3)(nn.gelu(nn.Conv(16, 3)((x - mean) / std))) * std + mean

    class Cascade(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(3):
                x = nn.remat(Stage)()(x)
            return x

    model, x = Cascade(), 280 + 5 * normal(2, 4, 64, 4)
    variables = model.init(jax.random.key(0), x)

    def anomaly(model):
        return jax.jit(model.apply)(variables, x) - 280

    assert error(anomaly(mpjax.with_policy(model, BF16 + MINIMAL)), anomaly(model)) < 0.02
    assert error(anomaly(mpjax.with_policy(model, BF16)), anomaly(model)) < 0.02


def test_a_gather_that_repeats_one_row_sums_its_gradient_in_fp32():
    """A virtual node sends to all others. The result is only twice as large as the source."""

    def network(p, x):
        n = len(x)
        senders = jnp.concatenate([jnp.arange(n), jnp.zeros(n, int)])
        messages = jnp.tanh((x @ p[0])[senders] @ p[1])
        pooled = jax.ops.segment_sum(messages, jnp.tile(jnp.arange(n), 2), n)
        return ((pooled @ p[2] - 1) ** 2).mean()

    p = dense(0, 16, 16), dense(1, 16, 16), dense(5, 16, 16)
    assert_follows_float32(BF16, BF16 + MINIMAL, gradient, network, p, normal(2, 2048, 16))


@pytest.mark.parametrize("policy, count", [(SCALED, 4096), (FP16, 2**19)])
def test_a_softmax_that_is_scaled_to_a_mean_of_one(policy, count):
    """The weights' cotangent is `count` times the matmul's."""

    def reweight(p, x):
        out = jax.nn.softmax(x @ p[0], 0) * len(x) @ p[1]
        return ((out - 1) ** 2).mean() if policy == SCALED else out

    p = dense(0, 8, 8), dense(1, 8, 8)
    assert_follows_float32(policy, policy + MINIMAL, gradient, reweight, p, normal(2, count, 8))


def test_a_branch_reads_its_predicate_in_fp32():
    def fn(p, x, time):
        h = jnp.concatenate([x @ p[0], time], -1)
        return lax.cond(h[0, -1] > 1000.5, jnp.positive, jnp.negative, h @ p[1])

    p, time = (dense(0, 16, 15), dense(1, 16, 16)), jnp.full((64, 1), 1001.0)
    assert_follows_float32(BF16, BF16 + MINIMAL, jax.jit, fn, p, normal(2, 64, 16), time)


def test_forward_mode_through_a_scan_takes_constant_memory():
    def simulate(w, h):
        return lax.scan(lambda h, _: (h + 0.01 * jnp.tanh(h @ w), None), h, length=10_000)[0]

    def memory(fn):

        def tangent(w, h):
            return jax.jvp(lambda h: fn(w, h), (h,), (h,))

        return temporary_mib(tangent, abstract(256, 256), abstract(128, 256))

    limit = 10 * memory(simulate)
    assert memory(mpjax.autocast(simulate, BF16 + MINIMAL)) < limit
    assert memory(mpjax.autocast(simulate, BF16)) < limit


def test_gathered_rotary_angles_stay_in_fp32():
    def layer(x, w, angles):
        (a, b), cos, sin = jnp.split(x @ w, 2, -1), jnp.cos(angles), jnp.sin(angles)
        q = jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)
        return x + jax.nn.softmax(q @ q.T / 16) @ x

    def model(ws, x, positions):
        angles = (jnp.arange(4096.0)[:, None] * 1e4 ** (-jnp.arange(8) / 8))[positions]
        for w in ws:
            x = jax.checkpoint(layer)(x, w, angles)
        return x

    args = [dense(0, 16, 16), dense(1, 16, 16)], normal(2, 64, 16), 3000 + jnp.arange(64)
    assert_follows_float32(BF16 + ",activations=half", BF16, gradient, model, *args)


def test_scaled_gradients_of_a_merged_adapter_are_finite():
    """The cotangent of `a @ b` is a sum over 65,536 tokens."""

    def loss(p, x):
        return ((jax.nn.relu(x @ p[0]) @ (p[1] + p[2] @ p[3]) - 1) ** 2).mean()

    p = dense(0, 16, 16), dense(1, 16, 16), dense(2, 16, 8), dense(3, 8, 16, 0.1)
    assert_follows_float32(SCALED, FP16, gradient, loss, p, normal(4, 65536, 16))


def test_scaled_gradients_of_a_model_for_one_example():
    """Equinox's style. The residual stream is a vector, as a loss may be."""

    def block(p, x):
        h = jax.nn.standardize(x @ p[0], epsilon=1e-6)
        return h + 1e-3 * (jax.nn.gelu(h @ p[1]) @ p[2])

    p, x = (normal(0, 16, 16, std=0.005), dense(1, 16, 16), dense(2, 16, 16)), normal(3, 32, 16)
    batched = error(gradient(mpjax.autocast(block, SCALED))(p, x), gradient(block)(p, x))
    assert batched < 0.02, "the same function on the whole batch"
    assert_follows_float32(SCALED, FP16, lambda f: gradient(jax.vmap(f, (None, 0))), block, p, x)


def test_scaled_gradients_of_a_loop_that_gives_a_loss_for_each_step_and_example():
    """2^-18 stands for a mean over 2^28 values."""

    def rollout(axes):
        def loss(p, x, targets):
            def step(h, y):
                h = jnp.tanh(h @ p[0])
                return h, ((h @ p[1] - y) ** 2).mean(axes) * 2.0**-18

            return lax.scan(step, x, targets)[1].mean()

        return loss

    args = (dense(0, 16, 16), dense(1, 16, 16)), normal(2, 2, 64, 16), normal(3, 3, 2, 64, 16)
    want = gradient(rollout((1, 2)))(*args)
    assert error(gradient(mpjax.autocast(rollout((0, 1, 2)), SCALED))(*args), want) < 0.02
    assert error(gradient(mpjax.autocast(rollout((1, 2)), SCALED))(*args), want) < 0.02


def test_scaled_gradients_of_a_kept_fp16_model_are_right_or_warn():

    def model(p, x):
        return jnp.tanh(x @ p[0]) @ p[1]

    def grads(fn, dtype):
        p = [dense(n, 16, 16).astype(jnp.float16).astype(dtype) for n in (0, 1)]
        x = normal(2, 2**18, 16).astype(jnp.float16).astype(dtype)

        def loss(p, x):
            return (fn(p, x).astype(jnp.float32) ** 2).mean() / 16

        return jax.jit(jax.grad(loss))(p, x)

    policy, want = "params=keep,compute=float16,gradients=scaled", grads(model, jnp.float32)
    assert error(grads(mpjax.autocast(model, policy + ",output=float32"), jnp.float16), want) < 0.02
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = error(grads(mpjax.autocast(model, policy), jnp.float16), want)
    assert found < 0.02 or any("gradients=scaled" in str(each.message) for each in caught)


def test_a_linear_solve_is_no_gradient_inside_the_policy():
    def fn(p, x):
        h = jnp.tanh(x @ p[0])
        return jnp.linalg.solve(h.T @ h / 8 + jnp.eye(16), h.T).T @ p[1]

    args = (dense(0, 16, 16), dense(1, 16, 16)), normal(2, 8, 16)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert error(gradient(mpjax.autocast(fn, SCALED))(*args), gradient(fn)(*args)) < 0.02
    assert not [str(each.message) for each in caught if "mpjax" in str(each.message)]


def test_scaled_gradients_with_a_layer_in_auto_axes():
    def model(w, x):
        return jnp.tanh(auto_axes(jnp.matmul, out_sharding=jax.P("data"))(x, w)) @ w

    with jax.set_mesh(make_mesh((2,), ("data",))):
        w, x = jax.device_put((dense(0, 16, 16), normal(1, 4, 8, 16)), (jax.P(), jax.P("data")))
        assert_follows_float32(SCALED, FP16, gradient, model, w, x)


def test_kept_parameters_stay_half_under_a_jitted_loss():
    """If the model saw them widened, it would draw other random numbers."""

    def loss(p, x, key):
        mean = x @ p[0]
        sample = mean + jax.random.normal(key, mean.shape, mean.dtype)
        return (((sample @ p[1]).astype(jnp.float32) - x) ** 2).mean()

    p = [dense(n, 16, 16).astype(jnp.bfloat16) for n in (0, 1)]
    args = p, normal(2, 8, 16).astype(jnp.bfloat16), jax.random.key(0)
    state = mpjax.with_loss_scaling(mpjax.with_master_weights(optax.sgd(0.1))).init(p)
    kept, want = (
        mpjax.autocast(loss, "params=keep,compute=bfloat16"),
        jax.grad(jax.jit(loss))(*args),
    )
    assert error(mpjax.grad(kept, state)(*args), want) < 0.02
    assert error(mpjax.grad(jax.jit(kept), state)(*args), want) < 0.02


@pytest.mark.parametrize("policy", ["float32", BF16, FP16])
def test_a_rule_that_clips_sees_true_cotangents(policy):
    def loss(p, x):
        return ((clipping(jnp.tanh(x @ p[0])) @ p[1]) ** 2).mean()

    p, x = (dense(0, 16, 16), dense(1, 16, 4)), normal(2, 64, 16)
    state = mpjax.with_loss_scaling(optax.sgd(0.1)).init(p)
    assert (
        error(jax.jit(mpjax.grad(mpjax.autocast(loss, policy), state))(p, x), gradient(loss)(p, x))
        < 0.02
    )


@pytest.mark.parametrize("size", [2.0**-24, 2.0**24])
@pytest.mark.parametrize("policy", [FP16, FP16 + ",activations=half", FP16 + ",attention=fused"])
def test_fp16_needs_no_option_under_plain_grad(policy, size):
    def model(p, x):
        for w in p[:2]:
            q = x @ w
            x = x + jax.nn.softmax(q @ q.mT / 16) @ x
        return x @ p[2]

    p, x = [dense(n, 16, 16) for n in range(3)], normal(3, 4, 32, 16)

    def grads(fn):
        return jax.jit(jax.grad(lambda p: size * (fn(p, x) ** 2).mean()))(p)

    assert error(grads(mpjax.autocast(model, policy)), grads(model)) < 0.01


def test_fp16_keeps_the_gradient_of_a_faint_branch_under_plain_grad():
    """LayerScale begins at 1e-6 or less."""

    def loss(p, x):
        h = x @ p[0]
        return (((h + 1e-8 * (jax.nn.gelu(h @ p[1]) @ p[2])) @ p[3]) ** 2).mean()

    assert_follows_float32(
        FP16, BF16, gradient, loss, [dense(n, 16, 16) for n in range(4)], normal(4, 64, 16)
    )


def test_linens_statistics_survive_a_skipped_step_with_no_line_of_the_users():
    model, x = (
        mpjax.with_policy(nn.Sequential([nn.BatchNorm(False), nn.Dense(2)]), FP16),
        normal(0, 64, 16),
    )
    variables, tx = model.init(jax.random.key(0), x), mpjax.with_loss_scaling(optax.sgd(0.1))
    state = tx.init(variables["params"])

    @jax.jit
    def step(x, weight):
        def loss(params):
            y, new = model.apply({**variables, "params": params}, x, mutable="batch_stats")
            return weight * (y**2).mean(), new["batch_stats"]["layers_0"]["var"]

        grads, variance = mpjax.grad(loss, state, has_aux=True)(variables["params"])
        return mpjax.scaling_metrics(tx.update(grads, state)[1]).grads_finite, variance

    is_applied, variance = step(3 * x, 1e-3)
    assert is_applied and (variance > 1.02).all()
    is_applied, variance = step(x.at[0].set(1e6), jnp.inf)
    assert not is_applied
    assert (variance == 1).all()
