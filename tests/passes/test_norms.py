"""Norms before an activation function, and the scaled sums between them."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support.engine import ALL_HALF, BF16, FP16, IMAGES, KERNEL, conv, gradients, outcomes
from support.helpers import normal, relative_error

import mpjax

SCALE, BIAS = 1 + normal(4, 1, 8, 1, 1, std=0.2), normal(5, 1, 8, 1, 1)


def normed(kernel, scale, bias, x, axes=(2, 3)):
    x = conv(x, kernel)
    mean = x.mean(axes, keepdims=True)
    factor = lax.rsqrt(x.var(axes, keepdims=True) + 1e-6) * scale
    return conv(jax.nn.silu((x - mean) * factor + bias), kernel)


def lowered_gradient(fn, *args, platform="cuda"):
    step = jax.grad(lambda *a: mpjax.autocast(fn, BF16)(*a).sum(), range(len(args)))
    return jax.jit(step).trace(*args).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    ("axes", "bias", "platform", "is_one_sum"),
    [
        ((2, 3), BIAS, "cuda", True),
        ((0, 2, 3), BIAS, "cuda", True),
        ((2, 3), BIAS, "tpu", False),
        ((2, 3), BIAS, "cpu", False),
        (1, BIAS, "cuda", False),  # the factor is as large as the activation
        ((2, 3), normal(6, 1, 1, 1, 16), "cuda", False),  # the bias is summed over other axes
    ],
)
def test_a_norms_sums_are_one_reduction_on_a_gpu(axes, bias, platform, is_one_sum):
    args = KERNEL, SCALE, bias, IMAGES
    text = lowered_gradient(lambda *a: normed(*a, axes), *args, platform=platform)
    assert ("complex<f32>" in text) == is_one_sum


@pytest.mark.parametrize("axes", [(2, 3), (0, 2, 3)])
@pytest.mark.parametrize("branch", ["cuda", "default"])
def test_each_gradient_of_a_norm_is_right(axes, branch, monkeypatch):
    def fn(*args):
        return normed(*args, axes)

    monkeypatch.setattr(lax, "platform_dependent", lambda *args, **ways: ways[branch](*args))
    args = KERNEL, SCALE, BIAS, IMAGES + 1
    actual, expected = (gradients(f, *args)[0] for f in (mpjax.autocast(fn, FP16), fn))
    assert all(relative_error(*pair) < 2e-3 for pair in zip(actual, expected, strict=True))


@pytest.mark.parametrize(
    ("after", "count"), [(lambda z: z, 1), (lambda z: z + BIAS, 1), (lambda z: z * SCALE, 0)]
)
def test_only_the_last_step_of_a_norm_stores_its_cotangent(after, count):
    def fn(kernel, x):
        x = conv(x, kernel)
        factor = lax.rsqrt((x * x).mean(1, keepdims=True) + 1e-6) * SCALE
        return conv(jax.nn.silu(after(x * factor)), kernel)

    assert outcomes("cotangents", mpjax.autocast(fn, BF16), KERNEL, IMAGES) == [None] * count


def scaled_stream(scale, read=jnp.tanh):
    def fn(kernel, x):
        x = conv(x, kernel)
        x = scale(x + conv(jnp.tanh(x), kernel))
        return conv(x + conv(read(x), kernel), kernel)

    return fn


@pytest.mark.parametrize(
    ("policy", "fn", "count"),
    [
        (ALL_HALF, scaled_stream(lambda x: x * 0.5**0.5), 2),
        (ALL_HALF, scaled_stream(lambda x: x / jnp.sqrt(2.0)), 2),
        (BF16, scaled_stream(lambda x: x * 0.5**0.5), 0),
        (ALL_HALF, scaled_stream(lambda x: x * 1e-3), 1),  # unscaled, it might not fit fp16
        (ALL_HALF, scaled_stream(lambda x: x * 0.5**0.5, mpjax.full_precision(jnp.tanh)), 0),
    ],
    ids=["multiplied", "divided", "not-on-request", "small-factor", "read-by-an-island"],
)
def test_a_sum_is_stored_before_its_factor_too(policy, fn, count):
    converted = mpjax.autocast(fn, policy)
    assert outcomes("streams", converted, KERNEL, IMAGES).count(None) == count
    assert (
        relative_error(gradients(converted, KERNEL, IMAGES), gradients(fn, KERNEL, IMAGES)) < 0.01
    )
